"""Compares a gradient with finite differences along random directions."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Values = Mapping[str, Tensor]
Evaluate = Callable[[Values], Sequence[Tensor]]
Pullback = Callable[[Sequence[Tensor]], Values]

# Relative steps, tried in turn: chaos and kinks need small ones, rounding large ones.
_STEPS = (1e-6, 1e-7, 1e-5, 1e-8, 1e-4, 1e-9, 1e-3, 3e-7, 3e-8, 3e-6, 3e-9, 1e-11, 1e-13)
SMOOTH_BELOW = 100 * min(_STEPS)
_SHORT_STEPS, _AGREEING = (1e-7, -1e-7, 1e-8, -1e-8), 0.1
_DIRECTIONS = 2
_NEGLIGIBLE = 1e-4  # a derivative below this share of the outputs is judged as if it were that large


class Comparison(NamedTuple):
    error: float
    derivative: float
    estimate: float
    is_smooth: bool = True  # false where a kink or a jump at this very point could explain the error


def compare(
    evaluate: Evaluate, values: Values, tolerance: float, pullback: Pullback | None = None
) -> dict[str, Comparison]:
    """The worst direction for each of `values`. The gradient comes from `pullback`, or else from autograd."""
    generator = torch.Generator().manual_seed(0)

    def random_like(tensor: Tensor) -> Tensor:
        return torch.randn(tensor.shape, generator=generator, dtype=torch.float64, device="cpu").to(tensor.device)

    values = {name: value.detach() for name, value in values.items()}
    with torch.no_grad():
        outputs = evaluate(values)
    seeds = [random_like(output) for output in outputs]
    gradients = pullback(seeds) if pullback else _autograd(evaluate, values, seeds)
    floor = _NEGLIGIBLE * math.hypot(*(float(output.norm()) for output in outputs))

    def changed(name: str, direction: Tensor, step: float) -> list[Tensor]:
        return _change(lambda by: evaluate({**values, name: values[name] + by * direction}), step, outputs)

    def along(name: str, direction: Tensor) -> Comparison:
        derivative = float((gradients[name] * direction).sum())
        best = Comparison(math.inf, derivative, math.nan)
        for step in _STEPS:
            try:
                change = changed(name, direction, step)
            except ValueError:  # several entries are on a bound, and the direction leads some in and others out
                leads_in = (direction > 0) != (values[name] == values[name].max())  # the highest may be on another
                parts = (changed(name, direction * some, step) for some in (leads_in, ~leads_in))
                change = [a + b for a, b in zip(*parts, strict=True)]
            estimate = sum(float((seed * part).sum()) for seed, part in zip(seeds, change, strict=True))
            error = abs(derivative - estimate) / max(abs(derivative), abs(estimate), floor, 1e-300)
            if error < best.error:
                best = Comparison(error, derivative, estimate)
            if best.error <= tolerance:
                return best
        return best._replace(is_smooth=is_smooth(name, direction, derivative))

    @torch.no_grad()
    def is_smooth(name: str, direction: Tensor, derivative: float) -> bool:
        """Whether the one-sided slopes over short steps agree with each other far better than with `derivative`."""
        slopes = []
        for step in _SHORT_STEPS:
            with contextlib.suppress(ValueError):  # past a bound
                moved = zip(seeds, evaluate({**values, name: values[name] + step * direction}), outputs, strict=True)
                slopes.append(sum(float((seed * (after - before)).sum()) for seed, after, before in moved) / step)
        return not slopes or max(slopes) - min(slopes) < _AGREEING * min(abs(slope - derivative) for slope in slopes)

    worst = {}
    for name, value in values.items():
        finite = value.isfinite()
        if finite.any():
            scale = float(value[finite & (value != 0)].abs().median())  # one huge entry must not set it; NaN if none
            directions = [random_like(value) * finite * (scale if scale > 1e-6 else 1) for _ in range(_DIRECTIONS)]
            worst[name] = max(along(name, direction) for direction in directions)
    return worst


def _autograd(evaluate: Evaluate, values: Values, seeds: Sequence[Tensor]) -> Values:
    leaves = {name: value.clone().requires_grad_() for name, value in values.items()}
    with torch.enable_grad():
        parts = [(seed * output).sum() for seed, output in zip(seeds, evaluate(leaves), strict=True)]
        total = torch.stack(parts).sum()
    if not total.requires_grad:
        return {name: torch.zeros_like(value) for name, value in values.items()}
    return dict(zip(leaves, torch.autograd.grad(total, list(leaves.values()), materialize_grads=True), strict=True))


@torch.no_grad()
def _change(moved: Callable[[float], Sequence[Tensor]], step: float, centre: Sequence[Tensor]) -> list[Tensor]:
    """The outputs' rate of change, to second order: from both sides, or from one at a parameter's bound."""
    try:
        return [(ahead - behind) / (2 * step) for ahead, behind in zip(moved(step), moved(-step), strict=True)]
    except ValueError:
        try:
            near = moved(step)
        except ValueError:
            step = -step
            near = moved(step)
    return [(4 * (a - at) - (b - at)) / (2 * step) for a, b, at in zip(near, moved(2 * step), centre, strict=True)]
