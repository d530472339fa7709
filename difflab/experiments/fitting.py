"""Experiments that fit a simulator's parameters by least squares."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

import difflab as dl
from difflab.drawing import plots
from difflab.experiments import experiment
from difflab.experiments.experiment import Estimates, Experiment, Metrics

Values = dict[str, Tensor]
_STEPS = 15  # of the solver, between two checkpoints


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    iterations: int = 10
    """The most rounds of the solver, each of up to 15 steps. The run ends when one converges."""
    learning_rate: float = 1.0
    """The share by which a round's first step may change a value."""


class _Rounds(torch.optim.Optimizer):
    """Lets the optimisation loop run a solver, which keeps nothing from one round to the next."""

    needs_gradient = False

    def __init__(self, weights: Iterable[Tensor], learning_rate: float, improve: Callable[[], bool]) -> None:
        super().__init__(weights, {"lr": learning_rate})
        self._improve = improve

    @property
    def has_converged(self) -> bool:
        return bool(self.param_groups[0].get("has_converged"))  # there, a checkpoint keeps it

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        self.param_groups[0]["has_converged"] = self._improve()


class LeastSquares(Experiment):
    """Each iteration is a round of `dl.least_squares`. The loss only records how that goes."""

    full_ending, tolerance = "solved", 1e-4

    def improve(self) -> bool:
        """Move the weights to the result of `solve`, and return whether it has converged."""
        raise NotImplementedError

    def solve(self, residuals: Callable[[Values], Tensor], guess: Values, **keywords: Any) -> tuple[Values, bool]:
        keywords = {"tolerance": self.tolerance, "first_step": self.learning_rate} | keywords
        fit = dl.least_squares(residuals, guess, iterations=_STEPS, errors=False, **keywords)
        return fit.values, fit.has_converged

    def optimiser(self) -> torch.optim.Optimizer:
        self._rounds = _Rounds(self.parameters(), self.learning_rate, self.improve)
        return self._rounds

    def is_solved(self) -> bool:
        return self._rounds.has_converged


def estimates_at(
    residuals: Callable[[Values], Tensor], values: Values, reported: Callable[[Values], Values], **keywords: Any
) -> Estimates:
    """The numbers that `reported` computes from `values`, with their standard errors."""
    errors = dl.least_squares(residuals, values, iterations=0, **keywords).errors_of(reported)
    return {name: (float(value), float(errors[name])) for name, value in reported(values).items()}


class Fit(LeastSquares):
    """Recovers positive parameters. The simulator's own are the truth, which only the recorded motion gives away."""

    frame_rate = 10
    recorded: Tensor

    def __init__(self, options: Options, sim: dl.Simulator, guess: Mapping[str, float]) -> None:
        super().__init__(options)
        self.sim, self._names = sim, list(guess)
        self._bounds = dict.fromkeys(guess, (0, math.inf))
        self.logarithms = nn.Parameter(torch.tensor([math.log(value) for value in guess.values()]))
        self.register_buffer("recorded", self.motion({}))

    def motion(self, parameters: dict[str, Tensor]) -> Tensor:
        """(frames, n) with these parameters replaced."""
        raise NotImplementedError

    def estimates(self) -> dict[str, Tensor]:
        return dict(zip(self._names, self.logarithms.exp(), strict=True))

    def residuals(self, parameters: Values) -> Tensor:
        return (self.motion(parameters) - self.recorded)[:, None]  # one recording

    def loss(self, generator: torch.Generator) -> Tensor:
        return self.residuals(self.estimates()).square().mean()

    def improve(self) -> bool:
        found, has_converged = self.solve(self.residuals, self.estimates(), bounds=self._bounds)
        self.logarithms.copy_(torch.stack(list(found.values())).log())
        return has_converged

    def fitted_parameters(self) -> Estimates:
        return estimates_at(self.residuals, self.estimates(), dict, bounds=self._bounds)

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
