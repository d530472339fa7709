"""What an example defines: its options, its loss, and how to measure and draw its current weights."""

import dataclasses
import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
import tyro
from PIL.Image import Image
from torch import Tensor, nn

from difflab import arguments
from difflab.drawing import plots
from difflab.experiments import run_folder
from difflab.interfaces.kernels import usable_device
from difflab.optimisation import Companion, Ending

Metrics = Mapping[str, Any]
Estimates = Mapping[str, tuple[float, float]]  # values and their standard errors
Loss = Tensor | Iterable[Tensor]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    iterations: int = 100
    """The most optimiser steps to take."""
    learning_rate: float = 0.01
    """The optimiser's step size."""
    seed: int = 0
    """Decides every random number of the run."""
    out: Path | None = None
    """The run folder. By default, a new one under runs/."""
    device: str = "cpu"
    """cpu or cuda."""
    no_video: tyro.conf.FlagCreatePairsOff[bool] = False
    """Write no video."""

    def check(self) -> None:
        """Refuse values that make no sense, before any work is done."""
        arguments.count("--iterations", self.iterations, least=0)
        arguments.count("--seed", self.seed, least=0, most=arguments.MOST_SEED)
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"--learning-rate must be a positive number, not {self.learning_rate}.")
        usable_device(self.device)


class Example:
    """What `difflab run` starts. Its constructor takes `options`, whose annotation gives the command line."""

    inputs: ClassVar[tuple[str, ...]] = ()  # the options that may name a file
    outputs: ClassVar[tuple[str, ...]] = ()  # the files of its own that it writes
    splits_batch = False  # between the processes of torchrun

    @classmethod
    def files_named_in(cls, path: Path) -> list[Path]:
        """The pictures that a scene among `inputs` needs, from its own folder."""
        return []

    @classmethod
    def copy_input(cls, option: str, source: Path, folder: Path) -> Path:
        """Write what a run needs of one of `inputs`, and no more, into `folder`. Any but "scene" is a picture."""
        if option == "scene":
            return run_folder.copy_scene(source, cls.files_named_in(source), folder)
        return run_folder.copy_picture(source, folder)

    @classmethod
    def name(cls) -> str:
        return Path(inspect.getfile(cls)).stem.replace("_", "-")

    @classmethod
    def options_type(cls) -> type[Options]:
        declared: type[Options] = inspect.get_annotations(cls.__init__)["options"]
        return declared


class Experiment(Example, nn.Module):
    """Built on the CPU from its options and the seed, then moved to the device. Its parameters are trained."""

    milestones: tuple[int, ...] = ()  # the iterations after which to measure as well
    chosen_by: str | None = None  # a metric of those, and of the end: the weights with the highest are the result
    full_ending: Ending = "finished"  # after any other, a fit may be far from its optimum, and reports no errors
    # As for `Optimisation`:
    clip: float | None = None
    decay = 1.0
    is_noisy = False
    frame_rate = 30

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.learning_rate, self.seed, self.device = options.learning_rate, options.seed, torch.device(options.device)

    def optimiser(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([weight for weight in self.parameters() if weight.requires_grad], self.learning_rate)

    def loss(self, generator: torch.Generator) -> Loss:
        raise NotImplementedError

    def companion(self) -> Companion | None:
        """As for `Optimisation`."""
        return None

    def is_solved(self) -> bool:
        """Whether to stop early, at the weights whose loss was just computed."""
        return False

    def measure(self) -> Metrics:
        raise NotImplementedError

    def measure_on_the_way(self) -> Metrics:
        """At each of `milestones`."""
        return self.measure()

    def fitted_parameters(self) -> Estimates:
        """What a fit has found. An error is infinite where the data do not determine the value."""
        return {}

    def plot(self, losses: Sequence[float], before: Metrics, after: Metrics) -> Image:
        return plots.loss_plot(losses, self.name())

    def verdict(self, before: Metrics, after: Metrics) -> tuple[bool, str]:
        """Whether the run reached its target, and a sentence that gives the figure and the target."""
        raise NotImplementedError

    def picture(self) -> Image:
        raise NotImplementedError

    def frames(self) -> Iterable[Image]:
        raise NotImplementedError

    def save(self, folder: Path) -> None:
        """Write `outputs`."""
