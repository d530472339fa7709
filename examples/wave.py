"""Find the first surface of a pool whose waves later form a picture (the DiffTaichi paper's heightfield)."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

import difflab as dl
from difflab import cli
from difflab.drawing import panels, plots
from difflab.examples import CAT
from difflab.experiments import experiment
from difflab.simulators import Water
from difflab.vision import load_photo


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    iterations: int = 180
    learning_rate: float = 0.5
    picture: Path | None = None
    """The picture to form. By default, a cat."""
    size: int = 256
    """The pool's side, in cells."""
    steps: int = 256
    """When the picture is to appear."""
    courant: float = 0.577
    """The wave speed, in cells a step. If waves cross exactly half the pool, many end at a node."""


class Wave(experiment.Experiment):
    inputs = ("picture",)
    target: Tensor

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.water, self.steps = Water(options.size, courant=options.courant), options.steps
        grey = load_photo(options.picture or CAT, options.size).mean(0)
        if grey.max() - grey.min() < 1e-3:
            raise ValueError("The picture is all one brightness, which still water has already. Choose another.")
        self.register_buffer("target", grey - grey.mean())
        self.start = nn.Parameter(torch.zeros_like(grey))

    def heights(self, every: int) -> Tensor:
        return dl.rollout(self.water, self.water.initial_state(height=self.start), self.steps, every=every).height[:, 0]

    def loss(self, generator: torch.Generator | None = None) -> Tensor:
        return (self.heights(max(self.steps, 1))[-1] - self.target).square().mean()

    def optimiser(self) -> torch.optim.Optimizer:
        # The loss is a quadratic whose curvature is at most 2 / cells, which suits plain momentum.
        return torch.optim.SGD([self.start], self.learning_rate * self.start.numel(), momentum=0.95, nesterov=True)

    def measure(self) -> experiment.Metrics:
        return {"mean_squared_error": float(self.loss())}

    def verdict(self, before: experiment.Metrics, after: experiment.Metrics) -> tuple[bool, str]:
        fall = before["mean_squared_error"] / max(after["mean_squared_error"], 1e-30)
        return fall >= 100, f"The loss fell {fall:,.0f}-fold (target: 100-fold)."

    def panel(self, height: Tensor, caption: str) -> Image.Image:
        reach = max(float(self.target.abs().max()), 2.5 * float(height.std(correction=0)), 1e-6)
        shades = plots.heat_map(height, -reach, reach)
        return panels.captioned(shades.resize((256, 256)), caption)

    def picture(self) -> Image.Image:
        last = self.heights(max(self.steps, 1))[-1]
        shown = {"step 0": self.start, f"step {self.steps} ": last, "target": self.target}
        return panels.in_a_row(*(self.panel(height, caption) for caption, height in shown.items()))

    def frames(self) -> Iterator[Image.Image]:
        every = max(1, self.steps // 128)
        return (self.panel(h, f"step {min(n * every, self.steps)}") for n, h in enumerate(self.heights(every)))


if __name__ == "__main__":
    cli.run_script(Wave)
