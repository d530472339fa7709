"""An experiment that recovers a simulator's positive parameters from its motion."""

import dataclasses
import math
from collections.abc import Iterator, Mapping

import torch
from PIL.Image import Image
from torch import Tensor, nn

import difflab as dl
from difflab.drawing import plots
from difflab.experiments import experiment
from difflab.experiments.experiment import Experiment, Metrics


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    iterations: int = 200
    learning_rate: float = 0.05


class Fit(Experiment):
    """The simulator's own values are the truth, which only the recorded motion gives away."""

    decay, frame_rate = 0.1, 10
    recorded: Tensor

    def __init__(self, options: Options, sim: dl.Simulator, guess: Mapping[str, float]) -> None:
        super().__init__(options)
        self.sim, self._names = sim, list(guess)
        self.logarithms = nn.Parameter(torch.tensor([math.log(value) for value in guess.values()]))
        self.register_buffer("recorded", self.motion({}))

    def motion(self, parameters: dict[str, Tensor]) -> Tensor:
        """(frames, n) with these parameters replaced."""
        raise NotImplementedError

    def estimates(self) -> dict[str, Tensor]:
        return dict(zip(self._names, self.logarithms.exp(), strict=True))

    def loss(self, generator: torch.Generator) -> Tensor:
        return (self.motion(self.estimates()) - self.recorded).square().mean()

    def measure(self) -> Metrics:
        found = {name: float(value) for name, value in self.estimates().items()}
        return found | {
            "relative_error": max(abs(value / float(getattr(self.sim, name)) - 1) for name, value in found.items())
        }

    def verdict(self, before: Metrics, after: Metrics) -> tuple[bool, str]:
        found = ", ".join(f"{name} {after[name]:.4g}" for name in self._names)
        return after["relative_error"] <= 0.01, f"Found {found}: within {after['relative_error']:.3%} (target: 1%)."

    def picture(self) -> Image:
        return self._plot(self.motion(self.estimates()))

    def frames(self) -> Iterator[Image]:
        motion = self.motion(self.estimates())
        return (self._plot(motion[: len(motion) * part // 25]) for part in range(1, 26))

    def _plot(self, motion: Tensor) -> Image:
        title = ", ".join(f"{name} {float(value):.4g}" for name, value in self.estimates().items())
        return plots.curves(f"{title} (dashed: recorded)", "step", "position", self.recorded, motion)
