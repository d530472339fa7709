"""An experiment that trains a policy for a task."""

import dataclasses
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

import difflab as dl
from difflab import arguments
from difflab.controllers import saving
from difflab.controllers.tasks import Task
from difflab.controllers.trainer import Trainer
from difflab.experiments import experiment, run_folder


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    batch: int = 2
    """Episodes in each iteration."""
    hidden: int = 32
    """The width of the network's hidden layer."""
    truncate: int | None = None
    """Cut the gradient after every so many steps."""

    def check(self) -> None:
        super().check()
        arguments.count("--batch", self.batch)
        arguments.count("--hidden", self.hidden)


class PolicyExperiment(experiment.Experiment):
    inputs: ClassVar[tuple[str, ...]] = ("scene",)
    outputs = (saving.FILE, run_folder.TRAJECTORY)
    clip, decay, splits_batch = 1.0, 0.1, True

    def __init__(self, options: Options, sim: dl.Simulator, policy: nn.Module, task: Task) -> None:
        super().__init__(options)
        self.sim, self.policy, self.task, self.is_noisy = sim, policy, task, task.is_noisy
        self.trainer = Trainer(
            sim, policy, task, batch=options.batch, truncate=options.truncate, seed=options.seed, distributed=True
        )

    def loss(self, generator: torch.Generator) -> experiment.Loss:
        return self.trainer.losses(generator)

    def shown_goal(self) -> Tensor | None:
        """(steps, 1, k), for the episode that is drawn and saved."""
        return None

    def shown(self) -> dl.Trajectory:
        goal = self.shown_goal()
        steps = self.task.steps if goal is None else len(goal)
        return dl.rollout(self.sim, self.sim.initial_state(), steps, policy=self.policy, goal=goal)

    def save(self, folder: Path) -> None:
        saving.save_policy(self.policy, folder / saving.FILE)
        path = self.shown()
        fields = {name: getattr(path, name)[:, 0] for name in ("x", "angle") if hasattr(path, name)}
        run_folder.write_trajectory(folder, self.sim.dt, **fields)


def fell_fivefold(what: str, before: experiment.Metrics, after: experiment.Metrics) -> tuple[bool, str]:
    """The verdict on the metric "error"."""
    share = after["error"] / max(before["error"], 1e-30)
    figures = f"fell from {before['error']:.3g} to {after['error']:.3g}"
    return share <= 0.2, f"On unseen goals, {what} {figures}: to {share:.1%} (target: 20%)."
