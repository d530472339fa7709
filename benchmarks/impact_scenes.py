"""Seeded scenes with an impact, each with one number that is varied and one that is the outcome."""

from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import mujoco
import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

_FLOOR = '<geom type="plane" size="5 5 1"/>'
Input = tuple[str, tuple[int, ...], float]  # an array's name, an entry, and how far that is varied to each side


class Scene(NamedTuple):
    model: Any
    qpos: Any
    qvel: Any
    ctrl: Any
    steps: int
    varied: str  # "qpos", "qvel", "ctrl" or a parameter
    entry: tuple[int, ...]
    span: float
    outcome: int  # an entry of the last qpos


class _Setting(NamedTuple):
    model: Any
    qpos: ArrayLike
    qvel: ArrayLike
    ctrl: ArrayLike
    duration: float
    inputs: Sequence[Input]
    outcomes: Sequence[int]


def _compile(rng: Generator, bodies: str, actuators: str = "") -> Any:
    """With a random cone, timestep, friction and softness."""
    solref = f"0.02 {rng.choice([1, 1, 0.5, 0.3])}"
    return mujoco.MjModel.from_xml_string(f"""<mujoco>
      <option cone="{rng.choice(["pyramidal", "elliptic"])}" timestep="{rng.choice([0.002, 0.002, 0.005])}"/>
      <default>
        <geom solref="{solref}" friction="{rng.uniform(0.3, 1)}"/><joint solreflimit="{solref}"/>
      </default>
      <worldbody>{bodies}</worldbody><actuator>{actuators}</actuator>
    </mujoco>""")


def _ball(rng: Generator) -> _Setting:
    model = _compile(rng, f'{_FLOOR}<body><freejoint/><geom size="0.05" priority="1"/></body>')
    qpos = 0, 0, rng.uniform(0.2, 0.4), 1, 0, 0, 0
    qvel = *rng.uniform([0.5, -1, -2], [3, 1, -0.5]), *rng.normal(0, 3, 3)
    inputs = [("qpos", (2,), 0.03), ("qvel", (0,), 0.15), ("qvel", (2,), 0.2), ("geom_solref", (1, 1), 0.06)]
    return _Setting(model, qpos, qvel, (), rng.uniform(0.3, 0.5), inputs, (0, 2))


def _box(rng: Generator) -> _Setting:
    size = " ".join(map(str, rng.uniform(0.04, 0.1, 3)))
    model = _compile(rng, f'{_FLOOR}<body><freejoint/><geom type="box" size="{size}" priority="1"/></body>')
    turn = np.array([1, *rng.normal(0, 0.15, 3)])
    qpos = 0, 0, rng.uniform(0.25, 0.4), *turn / np.linalg.norm(turn)
    qvel = *rng.uniform([1, -0.5, -1.5], [2.5, 0.5, -0.5]), *rng.normal(0, 1, 3)
    inputs = [("qpos", (2,), 0.02), ("qvel", (0,), 0.1), ("qvel", (2,), 0.15), ("qvel", (4,), 0.3)]
    return _Setting(model, qpos, qvel, (), rng.uniform(0.35, 0.55), [*inputs, ("geom_friction", (1, 0), 0.05)], (0, 2))


def _limit(rng: Generator) -> _Setting:
    link = '<geom type="capsule" fromto="0 0 0 0 0 -0.3" size="0.03" contype="0" conaffinity="0"/>'
    arm = f"""<body><joint name="shoulder" axis="0 1 0" range="-45 45"/>{link}
      <body pos="0 0 -0.3"><joint axis="0 1 0" range="-60 60" damping="0.02"/>{link}</body></body>"""
    model = _compile(rng, arm, '<motor joint="shoulder" gear="3"/>')
    inputs = [("qpos", (0,), 0.05), ("qvel", (0,), 0.2), ("ctrl", (0,), 0.1), ("body_mass", (2,), 0.1)]
    qpos, qvel = rng.uniform(-0.3, 0.3, 2), rng.uniform([3, -2], [6, 2])
    return _Setting(model, qpos, qvel, rng.uniform(0, 1, 1), rng.uniform(0.3, 0.5), inputs, (0, 1))


def _push(rng: Generator) -> _Setting:
    shape = rng.choice(['size="0.05"', 'type="box" size="0.06 0.08 0.05"'])
    bodies = f"""{_FLOOR}
      <body pos="0 0 0.045"><joint name="ram" type="slide" axis="1 0 0" damping="4"/><geom size="0.03" mass="1"/></body>
      <body><freejoint/><geom {shape} mass="0.5"/></body>"""
    model = _compile(rng, bodies, '<motor joint="ram" gear="3"/>')
    qpos = 0, rng.uniform(0.18, 0.25), rng.uniform(-0.02, 0.02), 0.0498, 1, 0, 0, 0
    qvel = rng.uniform(1.2, 2.5), *[0] * 6
    inputs = [("qpos", (0,), 0.02), ("qvel", (0,), 0.15), ("ctrl", (0,), 0.3), ("body_mass", (2,), 0.08)]
    return _Setting(model, qpos, qvel, rng.uniform(0, 1, 1), rng.uniform(0.3, 0.5), inputs, (0, 1))


def _foot(rng: Generator) -> _Setting:
    leg = f"""{_FLOOR}<body pos="0 0 0.5"><joint type="slide" axis="1 0 0"/><joint type="slide" axis="0 0 1"/>
      <geom size="0.08" mass="3"/>
      <body><joint name="hip" axis="0 1 0" stiffness="30" damping="0.5"/>
        <geom type="capsule" fromto="0 0 0 0.1 0 -0.22" size="0.03"/>
        <body pos="0.1 0 -0.22"><joint name="knee" axis="0 1 0" stiffness="30" damping="0.5" range="-40 40"/>
          <geom type="capsule" fromto="0 0 0 -0.1 0 -0.22" size="0.025"/>
    </body></body></body>"""
    model = _compile(rng, leg, '<motor joint="hip" gear="5"/><motor joint="knee" gear="5"/>')
    qpos, qvel = rng.uniform([0, 0.05, -0.2, -0.2], [0, 0.2, 0.2, 0.2]), rng.uniform([0, -1.5, 0, 0], [1, -0.3, 0, 0])
    inputs = [("qpos", (1,), 0.02), ("qvel", (0,), 0.1), ("qvel", (1,), 0.2), ("ctrl", (1,), 0.2)]
    return _Setting(model, qpos, qvel, rng.uniform(-0.5, 0.5, 2), rng.uniform(0.25, 0.4), inputs, (0, 1))


def _hopper(rng: Generator) -> _Setting:
    """Gymnasium's, with its Runge-Kutta integrator."""
    model = mujoco.MjModel.from_xml_path(str(files("gymnasium") / "envs/mujoco/assets/hopper.xml"))
    qpos = rng.uniform([0, 1.3, -0.1, -0.3, -0.4, -0.2], [0, 1.45, 0.1, -0.1, -0.1, 0.2])
    qvel = *rng.uniform([0, -1.5], [1.5, -0.3]), 0, 0, 0, 0
    inputs = [("qpos", (1,), 0.02), ("qvel", (0,), 0.1), ("qvel", (1,), 0.2), ("ctrl", (1,), 0.02)]
    return _Setting(model, qpos, qvel, rng.uniform(-0.05, 0.05, 3), rng.uniform(0.25, 0.4), inputs, (0, 1, 2))


FAMILIES: dict[str, Callable[[Generator], _Setting]] = {
    "Balls": _ball,
    "Tossed boxes": _box,
    "Joint limits": _limit,
    "Pushes": _push,
    "Feet": _foot,
    "A hopper's landing": _hopper,
}


def draw_scene(family: str, seed: int) -> Scene:
    rng = np.random.default_rng([list(FAMILIES).index(family), seed])
    setting = FAMILIES[family](rng)
    qpos, qvel, ctrl = (np.array(array, float) for array in (setting.qpos, setting.qvel, setting.ctrl))
    steps = round(setting.duration / setting.model.opt.timestep)
    varied, entry, span = setting.inputs[int(rng.integers(len(setting.inputs)))]
    return Scene(setting.model, qpos, qvel, ctrl, steps, varied, entry, span, int(rng.choice(setting.outcomes)))
