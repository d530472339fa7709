"""MuJoCo as the reference. `python -m tests.simulators.articulated.oracle 0 200` judges random models."""

import sys
from pathlib import Path

import gymnasium
import mujoco
import numpy as np
import torch

import difflab as dl
from difflab.simulators import Articulated
from tests.simulators.articulated.random_models import random_model

GYMNASIUM = Path(gymnasium.__file__).parent / "envs/mujoco/assets"
PLANE, HEIGHT_FIELD, SPHERE, CAPSULE, ELLIPSOID, CYLINDER, BOX, MESH = range(8)
# For the others, MuJoCo's search on a curved surface leaves an error in the normal.
EXACT = {(PLANE, kind) for kind in (SPHERE, CAPSULE, ELLIPSOID, CYLINDER, BOX, MESH)} | {(CAPSULE, CAPSULE)}
EXACT |= {(SPHERE, kind) for kind in (SPHERE, CAPSULE, CYLINDER, BOX)}
EXACT |= {(CAPSULE, BOX), (BOX, BOX), (BOX, MESH), (MESH, MESH)}
mujoco.set_mju_user_warning(lambda message: None)  # or it would write a log into the working directory


def converged(m):
    m.opt.solver, m.opt.tolerance, m.opt.iterations = mujoco.mjtSolver.mjSOL_NEWTON, 0, 200
    m.opt.ls_tolerance, m.opt.ls_iterations, m.opt.ccd_tolerance, m.opt.ccd_iterations = 1e-9, 100, 1e-10, 500
    m.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_WARMSTART) | int(mujoco.mjtDisableBit.mjDSBL_AUTORESET)
    return m


def gymnasium_model(name):
    return converged(mujoco.MjModel.from_xml_path(str(GYMNASIUM / f"{name}.xml")))


def has_exact_contacts(m, d):
    """A sphere's with a height field is exact if it has no other, and if MuJoCo's search has put it on its normal."""
    kinds = [tuple(sorted(pair)) for pair in m.geom_type[d.contact.geom].tolist()]
    on_terrain = [k for k, pair in enumerate(kinds) if pair == (HEIGHT_FIELD, SPHERE)]
    if not on_terrain:
        return set(kinds) <= EXACT
    spheres = d.contact.geom[on_terrain, 1]
    offsets = np.cross(d.geom_xpos[spheres] - d.contact.pos[on_terrain], d.contact.frame[on_terrain, :3])
    return (
        set(kinds) <= EXACT | {(HEIGHT_FIELD, SPHERE)}
        and len(set(spheres)) == len(spheres)
        and abs(offsets).max() < 1e-9
    )


def has_rounded_mesh(m, d):
    """Where a mesh and a solid overlap, MuJoCo searches on surfaces that their margin and gap have curved."""
    kinds, reach = m.geom_type[d.contact.geom], d.contact.includemargin + m.geom_gap[d.contact.geom].sum(1)
    return ((kinds == MESH).any(1) & (kinds != PLANE).all(1) & (reach > 0) & (d.contact.dist < 0)).any()


class Run:
    """MuJoCo's states, (steps + 1, n); and for each step its constraints, and whether all its pairs are `EXACT`.

    A row of `ctrl` is made of the `inputs`. `rest` has the first state's other fields.
    """

    def __init__(self, m, qpos, qvel, ctrl, inputs=("ctrl",), **rest):
        d = mujoco.MjData(m)
        d.qpos, d.qvel, d.act = qpos, qvel, rest.get("act", d.act)
        history = rest.get("ctrl_history", np.zeros((m.nu, m.actuator_history[:, 0].max(initial=0))))
        for k in np.flatnonzero(m.actuator_delay):
            samples = m.actuator_history[k, 0]
            own = history[m.actuator_ctrladr[k] :][: m.actuator_ctrlnum[k], :samples]
            d.history[m.actuator_historyadr[k] + 2 + samples :][: own.size] = own.T[::-1].ravel()
        states, histories, self.constraints, exact = [np.r_[qpos, qvel, d.act]], [history], [], []
        for action in ctrl:
            parts = [getattr(d, name).reshape(-1) for name in inputs]
            for part, own in zip(parts, np.split(action, np.cumsum([len(part) for part in parts])), strict=False):
                part[:] = own
            mujoco.mj_step(m, d)
            states.append(np.r_[d.qpos, d.qvel, d.act])
            histories.append(np.c_[d.ctrl, histories[-1]][:, :-1])
            geoms = d.contact.geom[d.contact.efc_address >= 0]
            self.constraints.append(
                (d.efc_type.tobytes(), d.efc_id.tobytes(), (d.efc_force == 0).tobytes(), geoms.tobytes())
            )
            exact.append(has_exact_contacts(m, d) and not has_rounded_mesh(m, d))
        self.states, self.ctrl, self.is_exact = np.array(states), ctrl, np.array(exact)
        self.qpos, self.qvel, act = np.split(self.states, [m.nq, m.nq + m.nv], 1)
        self.inputs, self._rest = inputs, {"act": act} if m.na else {}
        self._rest |= {"ctrl_history": np.array(histories)} if m.actuator_delay.any() else {}

    def rest(self, steps):
        """The other fields at some steps, but for the poses of mocap bodies, which either stay or are inputs."""
        return {name: field[steps] for name, field in self._rest.items()}


def wander(m, seed, steps=300, inputs=("ctrl",)):
    """Under random inputs, each held for ten steps, and some controls out of range."""
    draw = np.random.default_rng(seed)
    reach = np.where(m.actuator_ctrllimited, np.abs(m.actuator_ctrlrange).max(1), 1)
    ctrl = (1.2 * reach * draw.uniform(-1, 1, (steps // 10, m.nu))).repeat(10, 0)
    qvel, d, spreads = 0.3 * draw.normal(size=m.nv), mujoco.MjData(m), {"mocap_pos": 0.005, "mocap_quat": 0.02}

    def drawn(name):
        usual = getattr(d, name).ravel()
        return (usual + spreads.get(name, 0.1) * draw.normal(size=(steps // 10, len(usual)))).repeat(10, 0)

    actions = [ctrl if name == "ctrl" else drawn(name) for name in inputs]
    return Run(m, m.qpos0, qvel, np.concatenate([ctrl[:, :0], *actions], 1), inputs)


def random_inputs(m, seed):
    """For some of the models that have spatial tendons: any inputs, in any order."""
    if not (m.tendon_type == mujoco.mjtTendon.mjTENDON_SPATIAL).any() or seed % 2:
        return ("ctrl",)
    draw = np.random.default_rng(seed)
    names = ["ctrl", "qfrc_applied", "xfrc_applied", *["mocap_pos", "mocap_quat"] * bool(m.nmocap)]
    return tuple(str(name) for name in draw.permutation(names) if draw.random() < 0.8)


def states_of(robot, qpos, qvel, ctrl, **rest):
    path = dl.rollout(robot, robot.initial_state(qpos=qpos, qvel=qvel, **rest), len(ctrl), actions=ctrl)
    return torch.cat([getattr(path, name) for name in ("qpos", "qvel", "act") if hasattr(path, name)], -1)


def distance(found, expected):
    return np.abs(found - expected).max(-1) / np.maximum(np.abs(expected).max(-1), 1)


def step_errors(robot, run):
    """From each state that has only `EXACT` pairs nearby."""
    kept = np.flatnonzero(run.is_exact & np.r_[True, run.is_exact[:-1]] & (np.abs(run.states[1:]).max(1) < 1e3))
    ends = states_of(robot, run.qpos[kept], run.qvel[kept], run.ctrl[None, kept], **run.rest(kept))[-1].cpu().numpy()
    return dict(zip(kept.tolist(), distance(ends, run.states[kept + 1]), strict=True))


def windows(run, steps):
    """The starts of stretches that have only `EXACT` pairs, the latest first."""
    starts = range(len(run.ctrl) - steps, -1, -25)
    return [
        k for k in starts if run.is_exact[k : k + steps].all() and np.abs(run.states[k : k + steps + 1]).max() < 1e3
    ]


def long_error(m, robot, run, steps=100):
    """None if MuJoCo's own run makes 1e-7 of a change of 1e-12 in every window."""
    for k in windows(run, steps):
        ctrl, end = run.ctrl[k : k + steps], run.states[k + steps]
        if distance(Run(m, run.qpos[k], run.qvel[k] + 1e-12, ctrl, run.inputs, **run.rest(k)).states[-1], end) < 1e-7:
            found = states_of(robot, run.qpos[k], run.qvel[k], ctrl[:, None], **run.rest(k))
            return distance(found[-1, 0].cpu().numpy(), end)
    return None


def gradient_error(m, robot, run, steps=50, most_bend=2e-5):
    """The worst of qpos, qvel, the actions and any other fields, each along a random direction.

    None if no window keeps its constraints, with a second difference below `most_bend` of the first.
    """
    draw = np.random.default_rng(0)
    weights = draw.normal(size=m.nq + m.nv + m.na)

    def named(given):
        return dict(zip(run.rest(0), given[3:], strict=True))

    def error(given, end, which, gradient):
        """At the best step for the differences: MuJoCo's solver leaves up to 1e-9, and its runs are not linear."""
        direction, errors, is_smooth = draw.normal(size=gradient.shape), [], False
        for size in (1e-6, 1e-7, 1e-5, 1e-4, 1e-3):
            pushed = ([x + by * direction if i == which else x for i, x in enumerate(given)] for by in (size, -size))
            up, down = (Run(m, *own[:3], run.inputs, **named(own)) for own in pushed)
            change, bend = up.states[-1] - down.states[-1], up.states[-1] + down.states[-1] - 2 * end
            if up.constraints == down.constraints:
                is_smooth |= np.abs(bend).max() < 1e-13 + most_bend * np.abs(change).max()
                found, expected = (gradient * direction).sum(), change @ weights / (2 * size)
                errors.append(abs(found - expected) / max(abs(expected), 0.1 * np.linalg.norm(gradient), 0.01))
            if is_smooth and min(errors) < 1e-6:
                break
        return min(errors) if is_smooth else None

    for k in windows(run, steps):
        given = run.qpos[k], run.qvel[k], run.ctrl[k : k + steps], *run.rest(k).values()
        leaves = [torch.tensor(value, requires_grad=True) for value in given]
        loss = states_of(robot, *leaves[:2], leaves[2][:, None], **named(leaves))[-1, 0].cpu() @ torch.tensor(weights)
        gradients = enumerate(torch.autograd.grad(loss, leaves, materialize_grads=True))
        found = [error(given, run.states[k + steps], i, own.numpy()) for i, own in gradients]
        if None not in found:
            return max(found)
    return None


def judge(m, seed=0):
    """The worst error of one step, of 100 steps and of the gradient, or None where there is nothing to compare."""
    inputs = random_inputs(m, seed)
    robot, run = (
        Articulated(converged(m), inputs=inputs, impacts="exact", dtype=torch.float64),
        wander(m, seed, inputs=inputs),
    )
    gradient = None if m.opt.noslip_iterations else gradient_error(m, robot, run)  # it is that of soft friction
    return max(step_errors(robot, run).values(), default=None), long_error(m, robot, run), gradient


TOLERANCES = 1e-6, 1e-5, 1e-4

if __name__ == "__main__":
    found = []
    for seed in range(*map(int, sys.argv[1:])):
        found.append(errors := judge(random_model(seed), seed))
        if any((error or 0) > tolerance for error, tolerance in zip(errors, TOLERANCES, strict=True)):
            print(f"seed {seed}: {errors}", flush=True)
    for what, errors in zip(("one step", "100 steps", "gradient"), zip(*found, strict=True), strict=True):
        judged = [error for error in errors if error is not None]
        print(f"{what}: {len(judged)} models, median {np.median(judged):.1e}, worst {max(judged):.1e}")
