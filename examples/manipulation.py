"""Teach Meta-World's arm one of the ten tasks of MT10, and score it in Meta-World itself."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

import difflab as dl
from difflab import arguments, cli
from difflab.controllers import Trainer, saving
from difflab.drawing import film
from difflab.examples._handling import RECIPES, Handling
from difflab.examples._meta_world import PROBLEMS, STATE, Name, episode
from difflab.examples._sawyer import Sawyer, SawyerPolicy
from difflab.experiments import experiment
from difflab.experiments.experiment import Metrics
from difflab.simulators import Articulated

TARGET = 0.8  # of the unseen goals
TEST_SEED, TRAINING_SEEDS = 0, range(1, 5)  # Meta-World's, each of which gives 50 goals
FILM_STEPS = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    task: Name = "pick-place-v3"
    """Meta-World's name for it."""
    iterations: int | None = None  # type: ignore[assignment]
    """The most optimiser steps to take. By default, the task's own number."""
    learning_rate: float = 0.004
    """The optimiser's step size."""
    batch: int = 32
    """The episodes of one iteration."""

    def __post_init__(self) -> None:
        """A run folder records the number, so that it resumes as it began."""
        arguments.one_of("task", self.task, RECIPES)
        if self.iterations is None:
            vars(self)["iterations"] = RECIPES[self.task].iterations


class Manipulation(experiment.Experiment):
    outputs = (saving.FILE,)
    clip, decay, is_noisy, splits_batch, frame_rate = 1.0, 0.05, True, True, 20

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.problem = PROBLEMS[options.task]
        with self.problem.environment(TRAINING_SEEDS[0]) as (env, _):
            sawyer = Sawyer(self.problem, env)
        task = Handling(sawyer, RECIPES[options.task], self.problem.draw_starts(TRAINING_SEEDS))
        self.sim, self.policy = sawyer.sim, SawyerPolicy(sawyer, hidden=(64, 64))
        self.trainer = Trainer(
            self.sim,
            self.policy,
            task,
            batch=options.batch,
            truncate=32,
            clip_to_median=2,
            parameters=task.draw_parameters,
            on_divergence="end",
            seed=options.seed,
            distributed=True,
        )

    def optimiser(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.policy.parameters(), self.learning_rate, (0.7, 0.95), fused=True)

    def loss(self, generator: torch.Generator) -> Iterator[Tensor]:
        return self.trainer.losses(generator)

    def measure(self) -> Metrics:
        return {"success_rate": self.problem.success_rate(self.policy.for_meta_world(), TEST_SEED)}

    def verdict(self, before: Metrics, after: Metrics) -> tuple[bool, str]:
        return after["success_rate"] >= TARGET, (
            f"Meta-World reports success for {after['success_rate']:.0%} of 50 unseen goals of {self.problem.name} "
            f"(target: {TARGET:.0%})."
        )

    def save(self, folder: Path) -> None:
        saving.save_policy(self.policy.for_meta_world(), folder / saving.FILE)

    def shown(self) -> tuple[Articulated, dl.Trajectory]:
        """The first unseen goal's scene, and what Meta-World simulates in it."""
        with self.problem.environment(TEST_SEED) as (env, goals):
            steps = itertools.islice(episode(env, goals[0], self.policy.for_meta_world()), FILM_STEPS)
            kept = [{name: getattr(env.data, name).copy() for name in STATE} for _ in steps]
            sim = Articulated(env.model, substeps=env.frame_skip)
        fields = {name: torch.from_numpy(np.stack([own[name] for own in kept]))[:, None].float() for name in STATE}
        return sim, dl.Trajectory(fields, range(FILM_STEPS), torch.empty(0), None)

    def picture(self) -> Image:
        *_, last = film.frames(*self.shown(), most=2)
        return last

    def frames(self) -> Iterator[Image]:
        return film.frames(*self.shown(), most=FILM_STEPS // 2)


if __name__ == "__main__":
    cli.run_script(Manipulation)
