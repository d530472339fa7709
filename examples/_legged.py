"""A four-legged robot from a file, as MuJoCo judges it and as difflab trains it."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import difflab as dl
from difflab.language import ti
from difflab.simulators import Articulated

STEP, LONGEST_TIMESTEP = 0.02, 0.005  # seconds, between two actions and in training
PUSH, PUSH_STEPS = 0.5, 100  # a push adds up to so many m/s along x and along y, once in so many steps
TRUNK = "trunk velocity", "trunk spin", "trunk up"  # sensors, each along the trunk's own axes
FEET = tuple(f"foot {k} {what}" for what in ("place", "reach", "velocity") for k in range(4))
_REACH = 0.7  # of a servo's target from its keyframe, in radians
_SOFTNESS = 0.01  # the least depth over which a contact sets in while training, in metres


@dataclasses.dataclass(frozen=True)
class Legged:
    """Its `model` has a floor, and the sensors that the policy and the cost read."""

    model: Any
    feet: list[int]  # geoms
    observed: list[str]  # sensors
    standing: Any  # MuJoCo's data in the keyframe

    @staticmethod
    def load(path: Path) -> "Legged":
        try:
            import mujoco
        except ImportError as error:
            raise ImportError(f'{error}. This example needs an extra: pip install "difflab[robots]".') from error
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path}. Give --model the MJCF file of a four-legged robot.")
        spec = mujoco.MjSpec.from_file(str(path))
        if not any(geom.type == mujoco.mjtGeom.mjGEOM_PLANE for geom in spec.geoms):
            spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1])
        m = spec.compile()
        _check_model(mujoco, m, path)
        observed = _add_sensors(mujoco, spec, m, feet := _find_feet(mujoco, m, path))
        model = spec.compile()
        return Legged(model, feet, observed, _in_keyframe(mujoco, model))

    @property
    def height(self) -> float:
        return float(self.standing.qpos[2])

    def rest(self, *sensors: str) -> Tensor:
        """Their readings in the keyframe."""
        return torch.tensor(np.concatenate([self.standing.sensor(name).data for name in sensors]))

    def action_range(self) -> tuple[Tensor, Tensor]:
        home = torch.tensor(self.standing.actuator_length)
        return home - _REACH, home + _REACH

    def simulator(self) -> Articulated:
        """Only its feet touch, with plain friction, and gradually: no gradient sees a force that begins with a jump."""
        m = copy.copy(self.model)
        is_foot, is_floor = np.isin(np.arange(m.ngeom), self.feet), m.body_weldid[m.geom_bodyid] == 0
        m.geom_contype, m.geom_conaffinity = is_foot, is_floor & ((m.geom_contype | m.geom_conaffinity) != 0)
        m.body_contype = m.body_conaffinity = 1
        m.geom_condim, m.opt.cone, m.opt.impratio, m.opt.noslip_iterations = 3, 0, 1, 0
        m.geom_solimp[:, 0], m.geom_solimp[:, 2] = 0.015, m.geom_solimp[:, 2].clip(_SOFTNESS)
        substeps = math.ceil(STEP / LONGEST_TIMESTEP)
        return Pushed(
            m, substeps=substeps, timestep=STEP / substeps, integrator="implicitfast", observation=self.observed
        )

    def play(self, policy: Callable[[Tensor], Tensor], goals: Tensor, seed: int) -> dict[str, Tensor]:
        """In MuJoCo, with pushes: `qpos`, `qvel`, `trunk` and `feet` after each step, for (steps, batch, k) `goals`."""
        import mujoco

        m, draw, kept = copy.copy(self.model), np.random.default_rng(seed), []
        substeps = math.ceil(STEP / m.opt.timestep - 1e-6)
        m.opt.timestep = STEP / substeps
        runs = [_in_keyframe(mujoco, m) for _ in range(goals.shape[1])]

        def read(sensors: Any) -> Tensor:
            places = np.concatenate([m.sensor(name).adr + np.arange(m.sensor(name).dim[0]) for name in sensors])
            return torch.tensor(np.stack([d.sensordata[places] for d in runs]))

        for step, goal in enumerate(goals):
            with torch.no_grad():
                actions = policy(torch.cat([read(self.observed), goal], 1)).cpu().numpy()
            for d, action in zip(runs, actions, strict=True):
                d.ctrl = action
                d.qvel[:2] += draw.uniform(-PUSH, PUSH, 2) * (step % PUSH_STEPS == PUSH_STEPS // 2)
                mujoco.mj_step(m, d, substeps)
                mujoco.mj_forward(m, d)
            states = (torch.tensor(np.stack([getattr(d, name) for d in runs])) for name in ("qpos", "qvel"))
            kept.append((*states, read(TRUNK), read(FEET)))
        return dict(zip(("qpos", "qvel", "trunk", "feet"), map(torch.stack, zip(*kept, strict=True)), strict=True))


@dl.stage
def push_trunk(now: dl.Frame, next: dl.Frame, p: dl.Frame, axis: int) -> None:
    if (p.clock % PUSH_STEPS == PUSH_STEPS // 2) & (p.substep == 0):
        next.qvel[axis] += PUSH * (2 * ti.random(float) - 1)


class Pushed(Articulated):
    @dl.hook
    def build(self, shapes: Mapping[str, tuple[int, ...]]) -> dl.Step:
        return dl.Step([super().build(shapes), push_trunk.over(2)])


def _in_keyframe(mujoco: Any, m: Any) -> Any:
    d = mujoco.MjData(m)
    mujoco.mj_resetDataKeyframe(m, d, 0)
    mujoco.mj_forward(m, d)
    return d


def _check_model(mujoco: Any, m: Any, path: Path) -> None:
    is_servo = (m.actuator_biasprm[:, 1] < 0) & (m.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT)
    needs = {
        "a <freejoint/> as its first joint": m.njnt and m.jnt_type[0] == mujoco.mjtJoint.mjJNT_FREE,
        "a <keyframe> in which it stands": m.nkey,
        "a <position> servo on a joint as each of its actuators": m.nu and is_servo.all(),
    }
    if lacking := [what for what, has in needs.items() if not has]:
        raise ValueError(f"{path} needs {', and '.join(lacking)}. Add that to the file.")


def _find_feet(mujoco: Any, m: Any, path: Path) -> list[int]:
    """In each quarter around the trunk, the robot's geom that is nearest to the floor."""
    d, trunk = _in_keyframe(mujoco, m), m.jnt_bodyid[0]
    floor = np.flatnonzero(m.geom_type == mujoco.mjtGeom.mjGEOM_PLANE)[0]
    can_touch = ((m.geom_contype | m.geom_conaffinity) != 0) | np.isin(np.arange(m.ngeom), [m.pair_geom1, m.pair_geom2])
    geoms = np.flatnonzero(can_touch & (m.body_rootid[m.geom_bodyid] == trunk))
    gaps = np.array([mujoco.mj_geomDistance(m, d, floor, geom, 10, None) for geom in geoms])
    quarters = ((d.geom_xpos[geoms] - d.xpos[trunk]) @ d.xmat[trunk].reshape(3, 3) > 0) @ [2, 1, 0]
    gaps = np.where(quarters == np.arange(4)[:, None], gaps, np.inf)
    if not gaps.min(1, initial=np.inf).max() < 0.2 * d.qpos[2]:
        raise ValueError(f"In the first keyframe of {path}, the robot must stand on four feet. Correct its qpos.")
    feet: list[int] = geoms[gaps.argmin(1)].tolist()
    return feet


def _add_sensors(mujoco: Any, spec: Any, m: Any, feet: list[int]) -> list[str]:
    """Returns the names of those that the policy sees."""
    objects, joints = mujoco.mjtObj, list[str]()
    geoms = {geom.id: geom for geom in spec.geoms}  # an edit wipes those numbers

    def add(name: str, kind: str, objtype: Any, objname: str, **more: Any) -> None:
        spec.add_sensor(
            name=name, type=getattr(mujoco.mjtSensor, f"mjSENS_{kind}"), objtype=objtype, objname=objname, **more
        )

    spec.bodies[m.jnt_bodyid[0]].add_site(name="trunk frame")
    in_trunk = {"reftype": objects.mjOBJ_SITE, "refname": "trunk frame"}
    add(TRUNK[0], "VELOCIMETER", objects.mjOBJ_SITE, "trunk frame")
    add(TRUNK[1], "GYRO", objects.mjOBJ_SITE, "trunk frame")
    add(TRUNK[2], "FRAMEZAXIS", objects.mjOBJ_XBODY, "world", **in_trunk)
    for kind in ("JOINTPOS", "JOINTVEL"):
        for number in m.actuator_trnid[:, 0]:
            joints.append(f"{kind.lower()} of {m.joint(number).name}")
            add(joints[-1], kind, objects.mjOBJ_JOINT, m.joint(number).name)
    for k, number in enumerate(feet):
        geom = geoms[number]
        geom.name = geom.name or f"foot {k}"
        add(f"foot {k} place", "FRAMEPOS", objects.mjOBJ_GEOM, geom.name)
        add(f"foot {k} reach", "FRAMEPOS", objects.mjOBJ_GEOM, geom.name, **in_trunk)
        add(f"foot {k} velocity", "FRAMELINVEL", objects.mjOBJ_GEOM, geom.name)
    return [*TRUNK, *joints]
