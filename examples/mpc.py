"""Swing a cart-pole up and run a cheetah by model predictive control, with iLQR, and MuJoCo as the plant."""

import copy
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import tyro
from PIL.Image import Image
from torch import Tensor
from tqdm.auto import tqdm

import difflab as dl
from difflab import cli
from difflab.controllers import ILQR
from difflab.drawing import film, panels, plots
from difflab.examples._gymnasium_robots import PROBLEMS
from difflab.experiments import experiment, run_folder
from difflab.experiments.survey import Ledger, Row, Survey
from difflab.simulators import Articulated

SUBSTEPS, DT = 5, 0.05  # of a step, for which an action is held
PLOT = "control.png"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    task: Literal["both", "cart-pole", "cheetah"] = "both"
    """What to control."""
    iterations: int = 3
    """The most of iLQR before each action."""
    seconds: float = 10.0
    """How long each robot moves. The targets are for 10."""
    learning_rate: tyro.conf.Suppress[float] = 1.0

    def check(self) -> None:
        super().check()
        if not DT <= self.seconds < 3600:
            raise ValueError(f"--seconds must be from one step, {DT}, to below 3600, not {self.seconds}.")


class Problem:
    """A robot in MuJoCo, what it is to do, and how that is judged."""

    name: ClassVar[str]
    shown: ClassVar[str]  # what `curve` gives
    horizon: ClassVar[int]
    effort: ClassVar[float]  # the weight of the action's square
    plant: Any

    def model(self) -> Any:
        """With which to plan."""
        return self.plant

    def start(self) -> Any:
        return self.plant.qpos0

    def state_cost(self, state: dl.State) -> Tensor:
        raise NotImplementedError

    def cost(self, state: dl.State, action: Tensor) -> Tensor:
        return self.state_cost(state) + self.effort * action.square().sum(1)

    def curve(self, qpos: Any) -> Any:
        raise NotImplementedError

    def judge(self, qpos: Any) -> tuple[dict[str, Any], bool, str]:
        """Its metrics, whether they reach the target, and a sentence."""
        raise NotImplementedError


class CartPole(Problem):
    name, shown, horizon, effort = "cart-pole", "degrees from upright", 30, 0.05
    most_degrees, latest_seconds = 3, 5

    def __init__(self) -> None:
        self.plant = _mujoco().MjModel.from_xml_path(str(Path(__file__).parent / "data" / "cart_pole.xml"))

    def start(self) -> Any:
        return np.array([0, math.pi])

    def state_cost(self, state: dl.State) -> Tensor:
        (place, angle), (speed, spin) = state.qpos.unbind(1), state.qvel.unbind(1)
        return 10 * (1 - angle.cos()) + place**2 + place**4 + 0.05 * speed**2 + 0.01 * spin**2

    def curve(self, qpos: Any) -> Any:
        return np.degrees(np.arccos(np.cos(qpos[:, 1])))

    def judge(self, qpos: Any) -> tuple[dict[str, Any], bool, str]:
        degrees = self.curve(qpos)
        up = (
            DT * (int(np.flatnonzero(degrees > self.most_degrees)[-1]) + 1)
            if degrees[-1] <= self.most_degrees
            else None
        )
        outcome = f"ends {degrees[-1]:.0f}° from upright" if up is None else f"stays upright from {up:.2f} s on"
        sentence = f"The pole {outcome} (target: within {self.most_degrees}° from {self.latest_seconds} s on)."
        return {"upright_from": up, "last_degrees": degrees[-1]}, up is not None and up <= self.latest_seconds, sentence


class Cheetah(Problem):
    name, shown, horizon, effort = "cheetah", "metres", 12, 0.1
    least_speed, least_seconds, steepest = 3, 10, 60  # the last in degrees, past which it has fallen

    def __init__(self) -> None:
        with PROBLEMS["HalfCheetah-v5"].environments(1) as (env,):
            self.plant = env.unwrapped.model

    def model(self) -> Any:
        """Its contact begins 3 cm early and hardens over 10, so that a Jacobian sees a footfall coming."""
        softer = copy.copy(self.plant)
        softer.geom_margin[1:], softer.geom_solimp[:, 2] = 0.03, 0.1
        return softer

    def state_cost(self, state: dl.State) -> Tensor:
        return (state.qvel[:, 0] - 8) ** 2 + 30 * state.qpos[:, 2] ** 2

    def curve(self, qpos: Any) -> Any:
        return qpos[:, 0]

    def judge(self, qpos: Any) -> tuple[dict[str, Any], bool, str]:
        seconds, pitch = DT * (len(qpos) - 1), np.degrees(np.abs(qpos[:, 2]).max())
        speed = (qpos[-1, 0] - qpos[0, 0]) / seconds
        sentence = (
            f"From rest, the cheetah averages {speed:.1f} m/s for {seconds:g} s, and tilts by at most {pitch:.0f}° "
            f"(targets: {self.least_speed} m/s for {self.least_seconds} s, and {self.steepest}°)."
        )
        is_reached = speed >= self.least_speed and seconds >= self.least_seconds and pitch <= self.steepest
        return {"speed": speed, "steepest_degrees": pitch}, bool(is_reached), sentence


def control(problem: Problem, options: Options, planner_type: Callable[..., ILQR] = ILQR) -> Row:
    """The plant's `qpos` at each step, and the seconds for which each action was `planned`."""
    mujoco, plant = _mujoco(), problem.plant
    robot = Articulated(problem.model(), substeps=SUBSTEPS, dtype=torch.float64, device=options.device)
    planner = planner_type(
        robot, problem.cost, problem.horizon, final_cost=problem.state_cost, iterations=options.iterations
    )
    data, qpos, planned = mujoco.MjData(plant), [problem.start()], []
    data.qpos, data.qvel = qpos[0], 0.1 * np.random.default_rng(options.seed).normal(size=plant.nv)
    for _ in range(2):  # which compiles all that planning needs
        planner(robot.initial_state(qpos=data.qpos, qvel=data.qvel))
    planner.reset()
    for _ in tqdm(range(round(options.seconds / DT)), problem.name, leave=False, unit="step"):
        started = time.perf_counter()
        data.ctrl = planner(robot.initial_state(qpos=data.qpos, qvel=data.qvel))[0].cpu().numpy()
        planned.append(time.perf_counter() - started)
        mujoco.mj_step(plant, data, SUBSTEPS)
        qpos.append(data.qpos.copy())
    return {"task": problem.name, "qpos": np.array(qpos).tolist(), "planned": planned}


class PredictiveControl(Survey):
    outputs = (PLOT,)

    def __init__(self, options: Options) -> None:
        self.options = options
        self.problems = [kind() for kind in (CartPole, Cheetah) if options.task in ("both", kind.name)]

    def finish(self, folder: Path) -> None:
        ledger = Ledger(folder)
        for problem in self.problems[len(ledger.rows) :]:
            ledger.add([control(problem, self.options)])
        runs = [
            (problem, np.array(row["qpos"]), row["planned"])
            for problem, row in zip(self.problems, ledger.rows, strict=True)
        ]
        metrics, are_reached, sentences = zip(*(_judged(*run) for run in runs), strict=True)
        result = {
            "example": self.name(),
            "config": run_folder.recorded_config(folder),
            "reached_target": all(are_reached),
            "verdict": " ".join(sentences),
            "metrics": {problem.name: own for problem, own in zip(self.problems, metrics, strict=True)},
        }
        run_folder.write_json(folder / run_folder.RESULT, result)
        panels.save(panels.in_a_row(*(_plot(problem, qpos) for problem, qpos, _ in runs)), folder / PLOT)
        if not self.options.no_video:
            frames = (frame for problem, qpos, _ in runs for frame in _frames(problem, qpos))
            panels.save_video(frames, folder / run_folder.VIDEO, 1 / DT)
        print(
            f"Target {'reached' if all(are_reached) else 'missed'}.", *sentences, f"Results are in {folder}", sep="\n"
        )


def _judged(problem: Problem, qpos: Any, planned: Sequence[float]) -> tuple[dict[str, Any], bool, str]:
    """The plant waits for each plan, so the time of planning is reported, and is no part of the target."""
    metrics, is_reached, sentence = problem.judge(qpos)
    share, late = sum(planned) / (DT * len(planned)), sum(seconds > DT for seconds in planned)
    timing = f"Planning takes {share:.2f} of real time, and {late} of {len(planned)} plans take longer than their step."
    metrics |= {"planning_over_real_time": share, "late_plans": late, "longest_plan_seconds": max(planned)}
    return metrics, is_reached, f"{sentence} {timing}"


def _plot(problem: Problem, qpos: Any) -> Image:
    axes = plots.new_axes(f"The {problem.name} in MuJoCo", "seconds", problem.shown)
    axes.plot(DT * np.arange(len(qpos)), problem.curve(qpos))
    axes.grid(alpha=0.3)
    return plots.picture_of(axes)


def _frames(problem: Problem, qpos: Any) -> Iterator[Image]:
    robot, places = Articulated(problem.plant, dtype=torch.float64), torch.tensor(qpos)[:, None]
    path = dl.Trajectory({"qpos": places, "qvel": torch.zeros_like(places)}, range(len(qpos)), torch.empty(0), None)
    for step, (frame, value) in enumerate(
        zip(film.frames(robot, path, most=len(qpos)), problem.curve(qpos), strict=True)
    ):
        yield panels.captioned(frame, f"{DT * step:.1f} s: {value:.1f} {problem.shown}")


def _mujoco() -> Any:
    try:
        import mujoco
    except ImportError as error:
        raise ImportError(f'{error}. This example needs two extras: pip install "difflab[gym,robots]".') from error
    return mujoco


if __name__ == "__main__":
    cli.run_script(PredictiveControl)
