"""`python -m benchmarks.robots`: `Articulated` beside `mujoco.rollout` with Newton's solver, on the same cores."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gymnasium
import mujoco.rollout
import numpy as np
import torch

import difflab as dl
from benchmarks import measure
from difflab.simulators import Articulated

_BATCH, _STEPS, _PAIRS = 64, 160, 7
ROBOTS = {
    name: Path(gymnasium.__file__).parent / f"envs/mujoco/assets/{name}.xml"
    for name in ("half_cheetah", "ant", "humanoid")
}
_FIRST_GRADIENT = """
import sys, time, torch
started = time.perf_counter()
import difflab as dl
from difflab.simulators import Articulated
robot = Articulated(sys.argv[1], integrator="Euler")
ctrl = torch.rand(160, 64, robot.action_size, requires_grad=True)
dl.rollout(robot, robot.initial_state(64), 160, actions=ctrl - 0.5).qpos[-1].sum().backward()
print(time.perf_counter() - started)
"""


def _chain(links: int) -> Any:
    """It falls from level, and its links may hit each other."""
    link = '<body pos="0.1 0 0"><joint axis="0 {} {}" damping="0.05"/>'
    link += '<geom type="capsule" fromto="0 0 0 0.1 0 0" size="0.02"/>'
    bodies = "".join(link.format(k % 2, 1 - k % 2) for k in range(links)) + "</body>" * links
    return mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{bodies}</worldbody></mujoco>")


def _problem(m: Any) -> tuple[Any, Any, measure.GradientJob]:
    """The first velocities, the controls, and our job."""
    m.opt.integrator, m.opt.solver = mujoco.mjtIntegrator.mjINT_EULER, mujoco.mjtSolver.mjSOL_NEWTON
    draw, robot = np.random.default_rng(0), Articulated(m, dtype=torch.float32)
    qvel = 0.1 * draw.normal(size=(_BATCH, m.nv))
    ctrl = draw.uniform(-1, 1, (_BATCH, _STEPS, m.nu)) * m.actuator_ctrlrange[:, 1]
    leaves = [torch.tensor(given, dtype=torch.float32, requires_grad=True) for given in (qvel, ctrl.swapaxes(0, 1))]

    def loss() -> torch.Tensor:
        return dl.rollout(robot, robot.initial_state(qvel=leaves[0]), _STEPS, actions=leaves[1]).qpos[-1].sum()

    return qvel, ctrl, measure.GradientJob(loss, leaves)


def gradient_job(path: Path) -> measure.GradientJob:
    return _problem(mujoco.MjModel.from_xml_path(str(path)))[2]


def _race(name: str, m: Any) -> None:
    (qvel, ctrl, ours), threads = _problem(m), torch.get_num_threads()
    starts = np.c_[np.zeros(_BATCH), np.tile(m.qpos0, (_BATCH, 1)), qvel]
    data = [mujoco.MjData(m) for _ in range(threads)]
    with mujoco.rollout.Rollout(nthread=threads) as pool:

        def peer() -> measure.Result:
            return [pool.rollout(m, data, starts, ctrl if m.nu else None, nstep=_STEPS)[0][:, -1, 1 : 1 + m.nq].sum()]

        mismatch = measure.mismatch(ours()[:1], peer())
        (_, theirs, forward), (_, _, gradient) = (measure.race(job, peer, _PAIRS) for job in (ours.forward, ours))
    times = f"forward {1 / forward:.2f} and with its gradient {1 / gradient:.2f} times MuJoCo's forward"
    print(
        f"{name}: {times}, which takes {1e6 * theirs / _BATCH / _STEPS:.1f} µs a step. Losses differ by {mismatch:.0e}."
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, path) in enumerate(ROBOTS.items()):
            command, settings = (
                [sys.executable, "-c", _FIRST_GRADIENT, str(path)],
                {"TI_OFFLINE_CACHE_FILE_PATH": folder},
            )
            seconds = float(subprocess.check_output(command, env=os.environ | settings).split()[-1])
            print(
                f"{name}: a new process's first gradient takes {seconds:.1f} s{' from an empty cache' * (number == 0)}."
            )
    mujoco.set_mju_user_warning(lambda message: None)
    for name, path in ROBOTS.items():
        _race(name, mujoco.MjModel.from_xml_path(str(path)))
    for links in (10, 100):
        _race(f"{links} links", _chain(links))


if __name__ == "__main__":
    main()
