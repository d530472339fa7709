"""Teach one of Gymnasium's robots to run, and score it in Gymnasium's own environment."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

import difflab as dl
from difflab import arguments, cli
from difflab.controllers import Actor, ActorCritic, saving
from difflab.drawing import film, panels, plots
from difflab.examples._gymnasium_robots import PROBLEMS, Name
from difflab.examples._running import RECIPES, Running, robot_for
from difflab.experiments import experiment
from difflab.experiments.experiment import Metrics

EPISODES, EPISODES_ON_THE_WAY = 20, 5  # of the score, and others for each point of the curve, whose best is kept
FILM_SECONDS = 6


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    task: Name = "HalfCheetah-v5"
    """The environment that gives the score."""
    iterations: int | None = None  # type: ignore[assignment]
    """The most optimiser steps to take. By default, as many as fit in a million steps of the environments."""
    learning_rate: float | None = None  # type: ignore[assignment]
    """The optimiser's step size. By default, the task's own."""
    batch: int | None = None
    """The environments that run side by side. By default, the task's own."""
    horizon: int | None = None
    """The steps that one gradient passes through. By default, the task's own."""

    def __post_init__(self) -> None:
        """A run folder records the numbers, so that it resumes as it began."""
        arguments.one_of("task", self.task, RECIPES)
        recipe = RECIPES[self.task]
        sizes = {
            name: recipe.trainer[name] if (given := getattr(self, name)) is None else given
            for name in ("batch", "horizon")
        }
        window = arguments.count("--batch", sizes["batch"]) * arguments.count("--horizon", sizes["horizon"])
        # The last weights' loss takes one more window.
        defaults = sizes | {"iterations": max(recipe.steps // window - 1, 0), "learning_rate": recipe.learning_rate}
        vars(self).update({name: value for name, value in defaults.items() if getattr(self, name) is None})


class Locomotion(experiment.Experiment):
    outputs = (saving.FILE,)
    chosen_by = "return"
    clip, decay, is_noisy, splits_batch = 1.0, 0.05, True, True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.problem, self.recipe = PROBLEMS[options.task], RECIPES[options.task]
        with self.problem.environments(1) as (env,):
            self.sim = robot_for(env.unwrapped.model, env.unwrapped.dt, self.recipe)
            (inputs,), limits = env.observation_space.shape, env.action_space.high
        self.policy = Actor(inputs, len(limits), hidden=(128, 128), limit=float(limits[0]))
        settings: dict[str, Any] = self.recipe.trainer | {"batch": options.batch, "horizon": options.horizon}
        task = Running(self.problem, self.recipe)
        self.trainer = ActorCritic(
            self.sim, self.policy, task, observe=self.problem.observe, seed=options.seed, distributed=True, **settings
        )
        self.frame_rate = min(30, round(1 / self.sim.dt))
        self.milestones = tuple((options.iterations or 0) * tenth // 10 for tenth in range(1, 10))

    def optimiser(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.policy.parameters(), self.learning_rate, self.recipe.betas, fused=True)

    def loss(self, generator: torch.Generator) -> Iterator[Tensor]:
        return self.trainer.losses(generator)

    def companion(self) -> ActorCritic:
        return self.trainer

    def measure(self, episodes: int = EPISODES, first_seed: int = 0) -> Metrics:
        returns, is_trained = (
            self.problem.returns(self.policy, episodes, first_seed),
            bool(self.policy.normaliser.count),
        )
        return {
            "return": statistics.fmean(returns),
            "lowest_return": min(returns),
            "environment_steps": self.trainer.environment_steps * is_trained,
            "diverged_episodes": self.trainer.diverged * is_trained,
        }

    def measure_on_the_way(self) -> Metrics:
        return self.measure(EPISODES_ON_THE_WAY, first_seed=EPISODES)

    def verdict(self, before: Metrics, after: Metrics) -> tuple[bool, str]:
        return after["return"] >= self.recipe.target, (
            f"The mean return of {EPISODES} episodes in Gymnasium's {self.problem.name} is {after['return']:,.0f} "
            f"(target: {self.recipe.target:,}), after {after['environment_steps']:,} steps in difflab."
        )

    def plot(self, losses: Sequence[float], before: Metrics, after: Metrics) -> Image:
        points = [before, *(point for point in after.values() if isinstance(point, dict))]
        axes = plots.new_axes(self.problem.name, "environment steps", "return in Gymnasium")
        axes.plot([point["environment_steps"] for point in points], [point["return"] for point in points], marker=".")
        axes.axhline(self.recipe.target, color="0.6", linestyle="--", linewidth=1)
        return panels.in_a_row(plots.picture_of(axes), super().plot(losses, before, after))

    def save(self, folder: Path) -> None:
        saving.save_policy(self.policy, folder / saving.FILE)

    def shown(self) -> dl.Trajectory:
        """What Gymnasium simulates."""
        steps = round(FILM_SECONDS / self.sim.dt)
        fields = {
            name: kept.to(self.sim.device, self.sim.dtype)
            for name, kept in self.problem.replay(self.policy, steps).items()
        }
        return dl.Trajectory(fields, range(steps), torch.empty(0), None)

    def picture(self) -> Image:
        *_, last = film.frames(self.sim, self.shown(), most=2)
        return last

    def frames(self) -> Iterator[Image]:
        return film.frames(self.sim, self.shown(), most=FILM_SECONDS * self.frame_rate)


if __name__ == "__main__":
    cli.run_script(Locomotion)
