"""`python -m benchmarks.robot_meshes`: robots with meshes, and many free bodies, over MuJoCo's forward time."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mujoco.rollout
import numpy as np
import torch
import tyro

import difflab as dl
from benchmarks import measure
from benchmarks.robot_packages import package_folder
from difflab.simulators import Articulated

_STEPS, _PAIRS, _HOLD = 160, 5, 10  # a control is held for `_HOLD` steps
_G1 = "share/example-robot-data/robots/g1_description/urdf/g1_29dof_rev_1_0.urdf"


def _g1() -> Any:
    """Unitree's URDF, whose meshes all collide, with a position servo at each joint."""
    robot = Articulated(package_folder("cmeel.prefix") / _G1, free_base=True, floor=True)
    with tempfile.TemporaryDirectory() as folder:
        spec = mujoco.MjSpec.from_file(str(robot.save(Path(folder, "g1.xml"))))
        spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
        for actuator in spec.actuators:
            joint = spec.joint(actuator.target)
            joint.armature, actuator.ctrlrange = 0.01, joint.range
            actuator.set_to_position(kp=500, dampratio=1)
        return spec.compile()


def _hand() -> Any:
    path = package_folder("gymnasium_robotics") / "envs/assets/hand/manipulate_block.xml"
    return mujoco.MjModel.from_xml_path(str(path))


def _boxes(count: int, layers: int = 1) -> Any:
    """They fall a little way onto a floor, or onto each other, and tumble."""
    draw, side = np.random.default_rng(0), int(np.ceil((count / layers) ** 0.5))
    spec = mujoco.MjSpec()
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1])
    for k in range(count):
        place = 0.2 * np.array([k % side, k // side % side, 0.5 + k // side**2]) + draw.uniform(-0.01, 0.01, 3)
        body = spec.worldbody.add_body(pos=place, quat=draw.normal(size=4))
        body.add_freejoint()
        body.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=[0.05] * 3)
    return spec.compile()


# Each has its model, its batch, and whether its time includes the gradient.
SCENES: dict[str, tuple[Callable[[], Any], int, bool]] = {
    "g1": (_g1, 64, True),
    "hand": (_hand, 64, True),
    "boxes": (lambda: _boxes(100), 1, False),
    "more-boxes": (lambda: _boxes(300), 1, False),
    "many-boxes": (lambda: _boxes(1000), 1, False),
    "heap": (lambda: _boxes(100, layers=4), 1, False),
}


def problem(m: Any, batch: int) -> tuple[Any, measure.GradientJob]:
    """Random controls over their whole ranges, and our job."""
    least, most = m.actuator_ctrlrange.T
    ctrl = np.random.default_rng(0).uniform(least, most, (batch, _STEPS // _HOLD, m.nu)).repeat(_HOLD, 1)
    robot = Articulated(m, dtype=torch.float32)
    leaf = torch.tensor(ctrl.swapaxes(0, 1), dtype=torch.float32, requires_grad=True)

    def loss() -> torch.Tensor:
        return dl.rollout(robot, robot.initial_state(batch), _STEPS, actions=leaf).qpos[-1].sum()

    return ctrl, measure.GradientJob(loss, [leaf])


def _race(name: str) -> None:
    make, batch, has_gradient = SCENES[name]
    m, threads = make(), min(batch, torch.get_num_threads())
    ctrl, job = problem(m, batch)
    starts = np.tile(np.r_[0, m.qpos0, np.zeros(m.nv)], (batch, 1))
    data = [mujoco.MjData(m) for _ in range(threads)]
    with mujoco.rollout.Rollout(nthread=threads) as pool:

        def peer() -> measure.Result:
            return [pool.rollout(m, data, starts, ctrl if m.nu else None, nstep=_STEPS)[0]]

        jobs: list[tuple[str, measure.Job]] = [("forward", job.forward), ("with the gradient", job)]
        for what, ours in jobs[: 1 + has_gradient]:
            ours()
            _, theirs, ratio = measure.race(ours, peer, _PAIRS)
            print(f"{name}, {what}: {1 / ratio:.2f} times MuJoCo's {1e6 * theirs / batch / _STEPS:.1f} µs a step")


def main(scenes: tyro.conf.Positional[tuple[str, ...]] = tuple(SCENES)) -> None:
    mujoco.set_mju_user_warning(lambda message: None)
    for name in scenes:
        _race(name)


if __name__ == "__main__":
    tyro.cli(main)
