"""Compares a function's derivatives with finite differences along random directions."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from difflab.torch_internals import tangent_of
from difflab.torch_modes import quiet_forward_mode

Values = Mapping[str, Tensor]
Evaluate = Callable[[Values], Sequence[Tensor]]
Pullback = Callable[[Sequence[Tensor]], Values]

# Relative steps, tried in turn: chaos and kinks need small ones, rounding large ones.
_STEPS = (1e-6, 1e-7, 1e-5, 1e-8, 1e-4, 1e-9, 1e-3, 3e-7, 3e-8, 3e-6, 3e-9, 1e-11, 1e-13)
SMOOTH_BELOW = 100 * min(_STEPS)
_SHORT_STEPS, _AGREEING = (1e-7, -1e-7, 1e-8, -1e-8), 0.1
_DIRECTIONS = 2
_TINY = 1e-150
_NEGLIGIBLE = 1e-4  # a derivative below this share of the outputs is judged as if it were that large


class Comparison(NamedTuple):
    error: float
    derivative: float
    estimate: float
    is_smooth: bool = True  # false where a kink or a jump at this very point could explain the error


class RefusalError(Exception):
    """A kind of derivative cannot be taken. The cause says why."""


class Differences:
    """Of a random weighted sum of the outputs. Its gradient comes from `pullback`, or else from autograd."""

    def __init__(self, evaluate: Evaluate, values: Values, tolerance: float, pullback: Pullback | None = None) -> None:
        self._evaluate, self._tolerance, generator = evaluate, tolerance, torch.Generator().manual_seed(0)
        self._values = {name: value.detach() for name, value in values.items()}
        with torch.no_grad():
            self._outputs = evaluate(self._values)
        self._seeds = [random_like(output, generator) for output in self._outputs]
        self._floor = max(_NEGLIGIBLE * math.hypot(*(float(output.norm()) for output in self._outputs)), _TINY)
        gradients = pullback(self._seeds) if pullback else self._by_autograd()
        self._slopes: dict[str, list[tuple[float, Tensor]]] = {}  # by the gradient, each with its direction
        for name, value in self._values.items():
            if (finite := value.isfinite()).any():
                directions = [random_like(value, generator) * finite * scale_of(value) for _ in range(_DIRECTIONS)]
                self._slopes[name] = [(float((gradients[name] * own).sum()), own) for own in directions]

    def wrong(self, found: Mapping[str, Comparison]) -> dict[str, Comparison]:
        return {name: comparison for name, comparison in found.items() if comparison.error > self._tolerance}

    def of_gradients(self, is_one_sided: bool = False) -> dict[str, Comparison]:
        """The worst direction for each of the values."""
        return {
            name: max(self._along(name, direction, slope, is_one_sided) for slope, direction in slopes)
            for name, slopes in self._slopes.items()
        }

    def wrong_tangents(self) -> dict[str, Comparison]:
        """If the gradient is right. A tangent that differs from it may still be as near the differences."""
        found = self.tangents_against_gradients().items()
        return self.wrong({name: self._along(name, self._steepest(name)[1], own.derivative) for name, own in found})

    def tangents_against_gradients(self) -> dict[str, Comparison]:
        """Those that differ. One run has a tangent for all values, each of which should add as much."""
        steepest = {name: self._steepest(name) for name in self._slopes}
        shares = {name: 1 / max(abs(slope), self._floor) for name, (slope, _) in steepest.items()}
        together = self._by_tangent({name: shares[name] * direction for name, (_, direction) in steepest.items()})
        if abs(together - sum(shares[name] * slope for name, (slope, _) in steepest.items())) <= self._tolerance:
            return {}
        found = {}
        for name, (slope, direction) in steepest.items():
            tangent = self._by_tangent({name: direction})
            found[name] = Comparison(abs(tangent - slope) * shares[name], tangent, slope)
        return self.wrong(found)

    def _steepest(self, name: str) -> tuple[float, Tensor]:
        return max(self._slopes[name], key=lambda pair: abs(pair[0]))

    def _by_autograd(self) -> Values:
        leaves = {name: value.clone().requires_grad_() for name, value in self._values.items()}
        with torch.enable_grad():
            pairs = zip(self._seeds, self._evaluate(leaves), strict=True)
            total = torch.stack([(seed * output).sum() for seed, output in pairs]).sum()
        if not total.requires_grad:
            return {name: torch.zeros_like(value) for name, value in leaves.items()}
        return dict(zip(leaves, torch.autograd.grad(total, list(leaves.values()), materialize_grads=True), strict=True))

    @torch.no_grad()
    def _by_tangent(self, directions: Values) -> float:
        """Other values have a tangent of zeros, so that all runs share their compiled code."""
        values = self._values.items()
        changes = {name: directions.get(name, torch.zeros_like(own)).clone() for name, own in values}
        try:
            with quiet_forward_mode(), forward_ad.dual_level():
                duals = {name: forward_ad.make_dual(own.contiguous(), changes[name]) for name, own in values}
                tangents = [tangent_of(output) for output in self._evaluate(duals)]
        except Exception as error:  # code that was written for reverse mode may fail in any way
            raise RefusalError(str(error)) from error
        slope = self._weighted([torch.zeros(()) if tangent is None else tangent for tangent in tangents])
        if not math.isfinite(slope):
            raise RefusalError("A tangent is not finite, as that of a root at zero is not.")
        return slope

    def _weighted(self, outputs: Sequence[Tensor]) -> float:
        return sum(float((seed * output).sum()) for seed, output in zip(self._seeds, outputs, strict=True))

    def _along(self, name: str, direction: Tensor, derivative: float, is_one_sided: bool = False) -> Comparison:
        best, value = Comparison(math.inf, derivative, math.nan), self._values[name]
        for step in _STEPS:
            try:
                estimate = self._difference(name, direction, step, is_one_sided)
            except ValueError:  # several entries are on a bound, and the direction leads some in and others out
                leads_in = (direction > 0) != (value == value.max())  # the highest may be on another
                estimate = sum(self._difference(name, direction * some, step, False) for some in (leads_in, ~leads_in))
            error = abs(derivative - estimate) / max(abs(derivative), abs(estimate), self._floor)
            if error < best.error:
                best = Comparison(error, derivative, estimate)
            if best.error <= self._tolerance:
                return best
        return best._replace(is_smooth=self._is_smooth(name, direction, derivative))

    def _difference(self, name: str, direction: Tensor, step: float, is_one_sided: bool) -> float:
        """To second order: from both sides, or from one at a parameter's bound."""
        if not is_one_sided:
            with contextlib.suppress(ValueError):
                return (self._change(name, step * direction) - self._change(name, -step * direction)) / (2 * step)
        try:
            near = self._change(name, step * direction)
        except ValueError:
            step = -step
            near = self._change(name, step * direction)
        return (4 * near - self._change(name, 2 * step * direction)) / (2 * step)

    def _is_smooth(self, name: str, direction: Tensor, derivative: float) -> bool:
        """Whether the one-sided slopes over short steps agree with each other far better than with `derivative`."""
        slopes = []
        for step in _SHORT_STEPS:
            with contextlib.suppress(ValueError):  # past a bound
                slopes.append(self._change(name, step * direction) / step)
        return not slopes or max(slopes) - min(slopes) < _AGREEING * min(abs(slope - derivative) for slope in slopes)

    @torch.no_grad()
    def _change(self, name: str, shift: Tensor) -> float:
        moved = self._evaluate({**self._values, name: self._values[name] + shift})
        return self._weighted([after - before for after, before in zip(moved, self._outputs, strict=True)])


def random_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(tensor.shape, generator=generator, dtype=torch.float64, device="cpu").to(tensor.device)


def scale_of(value: Tensor) -> float:
    """One huge entry must not set it."""
    median = float(value[value.isfinite() & (value != 0)].detach().abs().median())  # NaN if there is none
    return median if median > 1e-6 else 1.0
