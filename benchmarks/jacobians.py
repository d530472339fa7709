"""`python -m benchmarks.jacobians`: `dl.linearise` beside `mjd_transitionFD`, in float64 on one thread."""

from typing import Any

import mujoco
import numpy as np
import torch

import difflab as dl
from benchmarks import measure
from benchmarks.robots import ROBOTS
from difflab.simulators import Articulated

_STATES, _APART, _PAIRS = 50, 10, 15


def _visited(m: Any) -> list[tuple[Any, ...]]:
    """States of a fall under random controls, each with its control and the warm start for MuJoCo's solver."""
    data, draw, found = mujoco.MjData(m), np.random.default_rng(0), []
    for _ in range(_STATES):
        data.ctrl = draw.uniform(*m.actuator_ctrlrange.T)
        mujoco.mj_step(m, data, _APART)
        found.append((data.qpos.copy(), data.qvel.copy(), data.ctrl.copy(), data.qacc_warmstart.copy()))
    return found


def _race(name: str, m: Any) -> None:
    """MuJoCo has no differences for RK4. They are one-sided, which is its faster kind."""
    m.opt.integrator, m.opt.solver = mujoco.mjtIntegrator.mjINT_EULER, mujoco.mjtSolver.mjSOL_NEWTON
    robot, data, visited = Articulated(m, impacts="exact", dtype=torch.float64), mujoco.MjData(m), _visited(m)
    qpos, qvel, ctrl, _ = (torch.tensor(np.stack(part)) for part in zip(*visited, strict=True))
    state, A, B = (
        robot.initial_state(qpos=qpos, qvel=qvel),
        np.zeros((_STATES, 2 * m.nv, 2 * m.nv)),
        np.zeros((_STATES, 2 * m.nv, m.nu)),
    )

    def ours() -> measure.Result:
        return [own.numpy() for own in dl.linearise(robot, state, ctrl, tangent_space=True)]

    def peer() -> measure.Result:
        for number, point in enumerate(visited):
            data.qpos, data.qvel, data.ctrl, data.qacc_warmstart = point
            mujoco.mjd_transitionFD(m, data, 1e-7, False, A[number], B[number], None, None)
        return [A, B]

    mismatch = measure.mismatch(ours(), peer())
    if not mismatch <= measure.AGREEMENT:
        raise SystemExit(f"{name} differs from MuJoCo by {mismatch:.1%}, so its time does not count.")
    mine, theirs, ratio = measure.race(ours, peer, _PAIRS)
    times = f"{1e3 * mine:.2f} ms against {1e3 * theirs:.2f}, or {1 / ratio:.2f} times MuJoCo's"
    print(f"{name}: {_STATES} Jacobians take {times}. They differ by {mismatch:.0e}.")


def main() -> None:
    torch.set_num_threads(1)
    mujoco.set_mju_user_warning(lambda message: None)
    for name, path in ROBOTS.items():
        _race(name, mujoco.MjModel.from_xml_path(str(path)))


if __name__ == "__main__":
    main()
