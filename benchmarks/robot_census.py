"""`python -m benchmarks.robot_census`: which real models load, how near MuJoCo they move, and in what time.

Each takes 100 steps in float64 under random controls, beside MuJoCo with its solver converged. The error is the
largest of `qpos`. The time is that of one environment in float32, over that of MuJoCo with the model's own options.
"""

import copy
import functools
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import mujoco.rollout
import numpy as np
import torch
import tyro

import difflab as dl
from benchmarks.robot_packages import package_folder
from difflab.simulators import Articulated

_STEPS, _TIMED_STEPS, _HOLD = 100, 300, 10  # a control is held for `_HOLD` steps
_TOLERANCE = 1e-3
_NUDGE = 1e-6  # a run is sensitive if this much more velocity moves MuJoCo's own by the tolerance, or that diverges
_URDFS = "share/example-robot-data/robots"
_FILES = {
    "mjlab": ("asset_zoo/robots/*/xmls/*.xml", "tasks/cartpole/*.xml"),
    "metaworld": ("assets/sawyer_xyz/*.xml",),
    "myo_sim": ("models/legacy/*/*.xml",),
    "gymnasium_robotics": (
        *(f"envs/assets/{name}.xml" for name in ("adroit_hand/*", "fetch/*", "hand/*", "point/*")),
        "envs/assets/kitchen_franka/kitchen_assets/*.xml",
    ),
    "dm_control": ("suite/*.xml",),
    "robosuite": ("models/assets/robots/*/robot.xml",),
    "pybullet_data": (
        *(f"{name}.urdf" for name in ("a1/a1", "cartpole", "franka_panda/panda", "husky/husky", "kuka_iiwa/model")),
        *(f"{name}.urdf" for name in ("mini_cheetah/mini_cheetah", "r2d2", "racecar/racecar", "xarm/xarm6_robot")),
    ),
    "cmeel.prefix": tuple(
        f"{_URDFS}/*/*/{name}.urdf"
        for name in ("allegro_right_hand", "bolt", "g1_29dof_rev_1_0", "go2", "solo12", "so101", "ur5_robot", "z1")
    ),
}
_MOBILE = {"a1", "bolt", "g1_29dof_rev_1_0", "go2", "husky", "mini_cheetah", "r2d2", "racecar", "solo12"}


class Verdict(NamedTuple):
    error: float
    is_sensitive: bool
    time: float  # over MuJoCo's


def _paths() -> Iterator[tuple[str, Path]]:
    for package, patterns in _FILES.items():
        folder = package_folder(package)
        for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
            yield f"{package}/{path.parent.name}/{path.name}", path


def _compile(path: Path) -> Any:
    """None for a part of a model, and for one with no joint, a plugin or a flex. A URDF is as difflab reads it."""
    if path.suffix == ".urdf":
        robot = Articulated(path, free_base=path.stem in _MOBILE, floor=path.stem in _MOBILE)
        with tempfile.TemporaryDirectory() as folder:
            return mujoco.MjModel.from_xml_path(str(robot.save(Path(folder, "robot.xml"))))
    try:
        m = mujoco.MjModel.from_xml_path(str(path))
    except ValueError:
        return None
    return m if m.nv and not m.nplugin and not m.nflex else None


def _controls(m: Any) -> Any:
    """Within a tenth of their range from its middle, or from 0."""
    least, most = np.where(m.actuator_ctrllimited[:, None], m.actuator_ctrlrange, (-1, 1)).T
    shares = np.random.default_rng(0).uniform(-0.1, 0.1, (_TIMED_STEPS // _HOLD, m.nu)).repeat(_HOLD, 0)
    return (least + most) / 2 + shares * (most - least)


def _converged_qpos(m: Any, ctrl: Any, nudge: float) -> Any:
    """NaN if MuJoCo diverges."""
    m = copy.copy(m)
    m.opt.solver, m.opt.tolerance, m.opt.iterations = mujoco.mjtSolver.mjSOL_NEWTON, 1e-14, 200
    m.opt.ls_tolerance, m.opt.ls_iterations, m.opt.ccd_tolerance, m.opt.ccd_iterations = 1e-6, 100, 1e-10, 200
    d = mujoco.MjData(m)
    d.qvel = nudge * np.random.default_rng(0).normal(size=m.nv)
    for d.ctrl in ctrl:
        mujoco.mj_step(m, d)
    return d.qpos * (np.nan if d.warning[mujoco.mjtWarning.mjWARN_BADQACC].number else 1)


def _rollout(robot: Articulated, ctrl: Any) -> dl.Trajectory:
    return dl.rollout(robot, robot.initial_state(), len(ctrl), actions=torch.tensor(ctrl[:, None], dtype=robot.dtype))


def _cpu_seconds(job: Callable[[], object]) -> float:
    """The best of three, of which the first may compile."""
    times = []
    for _ in range(3):
        start = time.process_time()
        job()
        times.append(time.process_time() - start)
    return min(times)


def _judge(m: Any) -> Verdict:
    ctrl, d = _controls(m), mujoco.MjData(m)
    robot = Articulated(m, dtype=torch.float64)
    expected, nudged = (_converged_qpos(m, ctrl[:_STEPS], nudge) for nudge in (0, _NUDGE))
    if np.isnan(expected).any():
        return Verdict(np.nan, True, np.nan)
    found = _rollout(robot, ctrl[:_STEPS]).qpos[-1, 0].numpy()
    start = np.empty(mujoco.mj_stateSize(m, mujoco.mjtState.mjSTATE_FULLPHYSICS))
    mujoco.mj_getState(m, d, start, mujoco.mjtState.mjSTATE_FULLPHYSICS)
    theirs = _cpu_seconds(lambda: mujoco.rollout.rollout(m, d, start, ctrl if m.nu else None, nstep=len(ctrl)))
    ours = _cpu_seconds(functools.partial(_rollout, Articulated(m, dtype=torch.float32), ctrl))
    return Verdict(np.abs(found - expected).max(), np.abs(nudged - expected).max() > _TOLERANCE, ours / theirs)


def main(words: tyro.conf.Positional[tuple[str, ...]] = ()) -> None:
    """Judge every model, or those whose names have any of these words."""
    torch.set_num_threads(1)
    mujoco.set_mju_user_warning(lambda message: None)
    logging.getLogger("difflab").setLevel(logging.ERROR)
    verdicts, failures = list[Verdict](), 0
    for name, path in _paths():
        if words and not any(word in name for word in words):
            continue
        try:
            if (m := _compile(path)) is not None:
                verdicts.append(own := _judge(m))
                print(
                    f"{name}: error {own.error:.0e}{' (sensitive)' * int(own.is_sensitive)}, time {own.time:.1f}",
                    flush=True,
                )
        except (ValueError, OSError, dl.SimulationError) as error:
            failures += 1
            print(f"{name} FAILS: {error}", flush=True)
    errors, times = [own.error for own in verdicts if not own.is_sensitive], [own.time for own in verdicts]
    print(f"{len(verdicts)} of {len(verdicts) + failures} models load.")
    print(f"{sum(error <= _TOLERANCE for error in errors)} of the {len(errors)} that are not sensitive agree.")
    print(f"Time over MuJoCo's: median {np.nanmedian(times):.1f}, worst {np.nanmax(times):.1f}.")


if __name__ == "__main__":
    tyro.cli(main)
