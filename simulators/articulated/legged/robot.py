"""`Legged`: a robot on a floor, with servos, pushes and drawn physics, and the readings of its gait."""

import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import difflab as dl
from difflab.language import Device, Quantity, ti
from difflab.simulators.articulated.legged import model as legged_model
from difflab.simulators.articulated.legged.model import FOOT_READINGS, STANCE, TRUNK_SENSORS, foot_sensors
from difflab.simulators.articulated.model.loading import import_mujoco
from difflab.simulators.articulated.model.poses import like
from difflab.simulators.articulated.robot import Articulated

_LONGEST_TIMESTEP = 0.005  # seconds
_REACH = 0.7  # of a servo's target from the stance, in radians
_FRICTION, _MASS, _DAMPING = (0.7, 1.25), (0.85, 1.15), (0.8, 1.2)  # the ranges of the drawn factors
Source = str | os.PathLike[str] | Any


class Gait(NamedTuple):
    """Each has the batch first, or the frames and then the batch. Those of the feet then have an axis of feet."""

    velocity: Tensor  # of the trunk, along its own axes
    spin: Tensor  # likewise
    up: Tensor  # the world's z axis, likewise
    rise: Tensor  # of the trunk above its stance
    foot_lift: Tensor  # above its place in the stance
    foot_offset: Tensor  # from the trunk, along that one's axes
    foot_velocity: Tensor  # along the world's axes
    foot_load: Tensor  # the normal force of its contacts, as a share of the robot's weight


@dl.stage
def push_trunk(now: dl.Frame, next: dl.Frame, p: dl.Frame, axis: int) -> None:
    if (p.clock % p.push_steps == p.push_steps // 2) & (p.substep == 0):
        next.qvel[axis] += p.push * (2 * ti.random(float) - 1)


class Legged(Articulated):
    """A robot on legs, for learning to walk by gradients. Only its feet touch, and softly.

    Action: each servo's target, within 0.7 rad of the stance. Observation: the trunk's velocity, spin and tilt, and the
    joints' positions and velocities.

    Args:
        model: The path of an MJCF or URDF file, or a `mujoco.MjSpec`. Motors become position servos of their strength.
        keyframe: The name or number of one in which it stands. By default the first. With none, it bends its legs.
        dt: The seconds between two actions.
        push, push_interval: Once in so many seconds, the trunk gains a random velocity of up to `push` along x and y.
        impacts: As for `Articulated`.

    Attributes:
        observed: The names of the observation's sensors.
        height, weight: Of the trunk over the floor in the stance, and of the whole robot.
        footholds: For each foot, its `foot_offset` in the stance. The right feet come first, each side's from the rear.
    """

    def __init__(
        self,
        model: Source,
        *,
        keyframe: str | int | None = None,
        dt: float = 0.02,
        push: float = 0.5,
        push_interval: float = 2.0,
        impacts: str = "trend",
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        dt = _checked("dt", dt, dl.Allowed(above=0))
        self._push = _checked("push", push, dl.Allowed(least=0))
        self._push_steps = max(round(_checked("push_interval", push_interval, dl.Allowed(above=0)) / dt), 1)
        prepared = legged_model.prepare(model, keyframe)
        m, feet = prepared.model, len(prepared.feet)
        self.observed, self.height, self.weight = prepared.observed, prepared.height, legged_model.weight_of(m)
        d = _in_stance(m)
        self.footholds = [d.sensor(name).data.tolist() for name in foot_sensors("offset", feet)]
        self._stance_z = float(d.qpos[2])
        self._foot_z = [float(d.sensor(name).data[2]) for name in foot_sensors("place", feet)]
        substeps = math.ceil(dt / _LONGEST_TIMESTEP - 1e-9)
        super().__init__(
            legged_model.softened(prepared),
            substeps=substeps,
            timestep=dt / substeps,
            integrator="implicitfast",
            observation=self.observed,
            impacts=impacts,
            dtype=dtype,
            device=device,
        )

    @property
    def push(self) -> float:
        return self._push

    @property
    def push_steps(self) -> int:
        """Between two pushes. The first comes after half as many."""
        return self._push_steps

    @staticmethod
    def mujoco_model(model: Source, keyframe: str | int | None = None) -> Any:
        """An `MjModel` to try a policy on: the same servos, sensors and keyframe "stance", but the file's contacts."""
        return legged_model.prepare(model, keyframe).model

    def initial_state(self, batch: int = 1, *, keyframe: str | int | None = None, **fields: Quantity) -> dl.State:
        """By default in the stance."""
        return super().initial_state(batch, keyframe=STANCE if keyframe is None else keyframe, **fields)

    def gait(self, run: dl.State | dl.Trajectory, action: Quantity | None = None) -> Gait:
        """The loads depend on the `action`. By default a trajectory takes its own, and a state that of the stance."""
        if action is None and isinstance(run, dl.State):
            action = self.neutral_action(run)
        feet = len(self.footholds)
        names = [name for reading in FOOT_READINGS for name in foot_sensors(reading, feet)]
        readings = self.measure(run, action).sensor(*TRUNK_SENSORS, *names)
        trunk, vectors, forces = readings.split([9, 9 * feet, feet], -1)
        velocity, spin, up = trunk.split(3, -1)
        places, offsets, velocities = torch.unflatten(vectors, -1, (3, feet, 3)).unbind(-3)
        lifts = places[..., 2] - like(places, self._foot_z)
        rise = run.qpos[..., 2] - self._stance_z
        return Gait(velocity, spin, up, rise, lifts, offsets, velocities, forces / self.weight)

    def has_fallen(self, qpos: Tensor) -> Tensor:
        """Below half its height, or tilted by 60°."""
        return (qpos[..., 2] < self._stance_z - self.height / 2) | (qpos[..., 4] ** 2 + qpos[..., 5] ** 2 > 0.25)

    def draw_parameters(self, batch: int, generator: torch.Generator) -> dict[str, Tensor]:
        """For a trainer's `parameters=`: each episode's friction, masses and damping."""

        def factors(bounds: tuple[float, float], *shape: int) -> Tensor:
            return torch.empty(batch, *shape, device="cpu").uniform_(*bounds, generator=generator).to(self.gravity)

        friction = factors(_FRICTION, 1, 1)
        masses = factors(_MASS, len(self.body_mass))
        return {
            "geom_friction": friction * self.geom_friction,
            "pair_friction": friction * self.pair_friction,
            "body_mass": masses * self.body_mass,
            "body_inertia": masses[..., None] * self.body_inertia,
            "dof_damping": factors(_DAMPING, 1) * self.dof_damping,
        }

    @dl.hook
    def action_range(self) -> tuple[Quantity, Quantity]:
        m, home = self._model, self.keyframe_action(STANCE)
        reach = like(home, _REACH * np.abs(m.actuator_gear[:, 0] * m.actuator_biasprm[:, 1] / m.actuator_gainprm[:, 0]))
        return home - reach, home + reach

    @dl.hook
    def neutral_action(self, state: dl.State) -> Quantity:
        """That of the stance."""
        return self.keyframe_action(STANCE)[None]

    @dl.hook
    def build(self, shapes: Mapping[str, tuple[int, ...]]) -> dl.Step:
        return dl.Step([super().build(shapes), *[push_trunk.over(2)] * (self._push > 0)])

    @dl.hook(cache=True)
    def derive(self, values: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Any]:
        pushes = {"push": like(values["gravity"], [self._push]), "push_steps": torch.tensor([self._push_steps]).int()}
        return {**super().derive(values, shapes), **pushes}


def _checked(name: str, value: float, allowed: dl.Allowed) -> float:
    number = dl.constant(name, value, "Pass a number")
    allowed.check(name, number[None])
    return float(value)


def _in_stance(m: Any) -> Any:
    mujoco = import_mujoco()
    d = mujoco.MjData(m)
    mujoco.mj_resetDataKeyframe(m, d, m.key(STANCE).id)
    mujoco.mj_forward(m, d)
    return d
