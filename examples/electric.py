"""Train one policy to steer a charged ball, by eight electrodes, along paths that it never saw."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

import difflab as dl
from difflab import cli
from difflab.controllers import MLP, FollowPath
from difflab.drawing import canvas, panels
from difflab.experiments import policy_experiment
from difflab.experiments.experiment import Metrics
from difflab.optimisation import held_out
from difflab.simulators import Electric


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(policy_experiment.Options):
    iterations: int = 300
    batch: int = 16
    """Episodes in each iteration."""
    scene: str = "ring"
    """ring, or a TOML file."""
    steps: int = 300
    """The length of a path."""


class ElectricPaths(policy_experiment.PolicyExperiment):
    sim: Electric

    def __init__(self, options: Options) -> None:
        table = Electric.from_scene(options.scene)
        self.room = float((table.electrodes - table.default_x).norm(dim=1).max())
        task = FollowPath(options.steps, reach=self.room / 2)
        policy = MLP(table.observation_size + task.goal_size, table.action_size, options.hidden)
        with torch.no_grad():
            for weight in policy.layers[-1].parameters():
                weight.mul_(0.1)  # a ball that is flung past the electrodes teaches nothing
        super().__init__(options, table, policy, task)

    def shown_goal(self) -> Tensor:
        """Three times as long as any path of the training."""
        goal = FollowPath(3 * self.task.steps, reach=self.room / 2).goal(
            self.sim, self.sim.initial_state(), held_out(self.seed)
        )
        assert goal is not None
        return goal

    def measure(self) -> Metrics:
        return {"error": self.trainer.evaluate(64)}

    def verdict(self, before: Metrics, after: Metrics) -> tuple[bool, str]:
        return policy_experiment.fell_fivefold("the distance from the path", before, after)

    def picture(self) -> Image:
        return self.draw(self.shown(), self.shown_goal(), 3 * self.task.steps)

    def frames(self) -> Iterator[Image]:
        path, goal = self.shown(), self.shown_goal()
        return (self.draw(path, goal, step) for step in range(1, len(path), 1 + len(path) // 300))

    def draw(self, path: dl.Trajectory, goal: Tensor, step: int) -> Image:
        """A red electrode repels, and a blue one attracts."""
        ball, wanted = path.x[: step + 1, 0, 0].cpu().numpy(), goal[:, 0, :2].cpu().numpy()
        page = canvas.Canvas((400, 400), centre=ball[0], width=2.3 * self.room)
        for place, charge in zip(self.sim.electrodes.tolist(), path.actions[step - 1, 0].tolist(), strict=True):
            page.disc(place, 12 * page.pixel, canvas.signed(charge, canvas.PAPER), canvas.INK)
        page.line(wanted, canvas.mixed(canvas.PAPER, canvas.GREEN, 0.4), 6)
        page.line(ball, canvas.INK, 1.5)
        page.disc(wanted[step - 1], 10 * page.pixel, None, canvas.GREEN)
        page.disc(ball[-1], 6 * page.pixel, canvas.GOLD, canvas.INK)
        error = np.linalg.norm(ball[1:] - wanted[:step], axis=1).mean()
        return panels.captioned(page.picture(), f"mean distance from the goal: {error:.3f}")


if __name__ == "__main__":
    cli.run_script(ElectricPaths)
