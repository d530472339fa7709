"""Judges a robot's gradients through impacts by the slopes of lines fitted to MuJoCo's own outcomes.

`python -m benchmarks.impacts [tuning]` prints the table of the unseen half of the scenes, or of the other.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np
import torch

import difflab as dl
from benchmarks.impact_scenes import FAMILIES, Scene, draw_scene
from difflab.simulators import Articulated

SCENES_IN_FAMILY = 24  # in each half
_FIRST_UNSEEN_SEED = 5000
_OUTCOMES, _GRADIENTS = 48, 16  # how many of each are taken over a scene's range
_LEAST_EXPLAINED = 0.9  # of the outcomes' variance, by a line that fits
_MOST_BEND = 0.3  # between the slopes of the two halves of the range, over that of the whole


class Case(NamedTuple):
    family: str
    scene: Scene
    trend: float


def run_mujoco(scene: Scene, change: float) -> tuple[float, bool]:
    """The outcome, and whether a contact or a limit began on the way."""
    model = scene.model.__copy__()
    data = mujoco.MjData(model)
    data.qpos, data.qvel, data.ctrl = scene.qpos, scene.qvel, scene.ctrl
    getattr(data if hasattr(data, scene.varied) else model, scene.varied)[scene.entry] += change
    mujoco.mj_setConst(model, mujoco.MjData(model))
    counts = []
    for _ in range(scene.steps):
        mujoco.mj_step(model, data)
        counts.append(data.nefc)
    return float(data.qpos[scene.outcome]), bool((np.diff(counts) > 0).any())


def fit_trend(scene: Scene) -> float | None:
    """None if no line fits, or if there is no impact."""
    if not run_mujoco(scene, 0)[1]:
        return None
    changes, half = scene.span * np.linspace(-1, 1, _OUTCOMES), _OUTCOMES // 2
    outcomes = np.array([run_mujoco(scene, change)[0] for change in changes])
    if np.ptp(outcomes) < 1e-4:
        return None
    whole, lower, upper = (
        np.polyfit(changes[part], outcomes[part], 1)[0] for part in (slice(None), slice(half), slice(half, None))
    )
    fits = np.corrcoef(changes, outcomes)[0, 1] ** 2 >= _LEAST_EXPLAINED
    return float(whole) if fits and abs(upper - lower) <= _MOST_BEND * abs(whole) else None


def draw_cases(family: str, is_tuning: bool = True) -> Iterator[Case]:
    """The first scenes that a line fits, in one half of the family."""
    seed, found = 0 if is_tuning else _FIRST_UNSEEN_SEED, 0
    while found < SCENES_IN_FAMILY:
        scene, seed = draw_scene(family, seed), seed + 1
        trend = fit_trend(scene)
        if trend is not None:
            found += 1
            yield Case(family, scene, trend)


def find_slopes(scene: Scene, **options: Any) -> Any:
    """The gradients of the outcome at points across the range."""
    robot = Articulated(scene.model, dtype=torch.float64, **options)
    given = {"qpos": scene.qpos, "qvel": scene.qvel, "ctrl": scene.ctrl}
    if scene.varied not in given:
        given[scene.varied] = getattr(scene.model, scene.varied)
    values = {name: torch.tensor(np.stack([value] * _GRADIENTS)) for name, value in given.items()}
    varied = values[scene.varied]
    entries: Any = (slice(None), *scene.entry)
    varied[entries] += scene.span * torch.linspace(-0.97, 0.97, _GRADIENTS)
    for value in values.values():
        value.requires_grad_()
    start = robot.initial_state(qpos=values.pop("qpos"), qvel=values.pop("qvel"))
    actions = values.pop("ctrl").expand(scene.steps, -1, -1)
    path = dl.rollout(robot, start, scene.steps, actions=actions, parameters=values, every=scene.steps)
    (gradient,) = torch.autograd.grad(path.qpos[-1, :, scene.outcome].sum(), varied)
    return gradient[entries].numpy()


def summarise(ratios: Sequence[Any]) -> str:
    """Two cells, from each single gradient over its scene's trend."""
    joined = np.concatenate(ratios)
    return f"{(joined > 0).mean():.1%} | {np.median(abs(joined - 1)):.1%}"


def main(is_tuning: bool) -> None:
    cases = [case for family in FAMILIES for case in draw_cases(family, is_tuning)]
    settings = "trend", "exact"
    ratios = {
        impacts: [find_slopes(case.scene, impacts=impacts) / case.trend for case in cases] for impacts in settings
    }
    print("| Scenes | Right sign | Median error | Exact: right sign | Exact: median error |\n|---|---|---|---|---|")
    for family in (*FAMILIES, "All"):
        chosen = [k for k, case in enumerate(cases) if family in (case.family, "All")]
        cells = (summarise([ratios[impacts][k] for k in chosen]) for impacts in settings)
        print(f"| {family} ({len(chosen)}) | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(sys.argv[1:] == ["tuning"])
