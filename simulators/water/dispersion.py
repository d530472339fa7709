"""Linear gravity-capillary waves (Lamb, Hydrodynamics, §§ 267 and 348), solved exactly for a step of any length.

A standing wave of wavenumber k obeys h'' + 2 decay h' + frequency² (h - lift) = 0, where the decay is 2 viscosity k².
`lift` is the paddles' pressure, as the height at which it would hold still water.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import difflab as dl
from difflab.simulators.water import modes

PROPERTIES = "cell", "depth", "gravity", "tension", "density", "viscosity"
_SERIES_BELOW, _SERIES_TERMS = 0.25, 8
_LAUNCH_CELLS = 2**24


def squared_frequency(k: Tensor, p: Mapping[str, Tensor]) -> Tensor:
    restoring = p["gravity"] + p["tension"] / p["density"] * k.square()
    return restoring * k * torch.tanh(k * p["depth"])


def propagator(values: Mapping[str, Tensor], size: Sequence[int], is_walled: bool, dt: float) -> Tensor:
    """(1 or batch, 2, 2, ...): for each mode, the matrix that takes its height and velocity through `dt`."""
    p = {name: values[name].double()[:, None, None] for name in PROPERTIES}
    down, across = (modes.wavenumbers(cells, is_walled, p["cell"]) for cells in size)
    k = torch.hypot(across[:, None], down) / p["cell"]
    frequency_squared, decay = squared_frequency(k, p), 2 * p["viscosity"] * k**2
    even, odd = _damped_cosine_and_sinc(dt * decay, dt**2 * frequency_squared)
    entries = [even + dt * decay * odd, dt * odd, -frequency_squared * dt * odd, even - dt * decay * odd]
    matrices: Tensor = torch.stack(entries, 1).unflatten(1, (2, 2))
    return matrices.to(values["cell"].dtype)


def _damped_cosine_and_sinc(decay: Tensor, phase_squared: Tensor) -> tuple[Tensor, Tensor]:
    """exp(-decay) times cos(x) and sin(x) / x, where x² = phase_squared - decay² may have either sign."""
    square = phase_squared - decay**2
    is_small, oscillates = square.abs() < _SERIES_BELOW, square > 0
    x, small = torch.where(is_small, 1, square).abs().sqrt(), torch.where(is_small, square, 0)
    envelope = torch.exp(-decay)
    slow, fast = torch.exp(-phase_squared / (decay + x)), torch.exp(-decay - x)  # the two rates of a creeping mode
    far = (envelope * x.cos(), (slow + fast) / 2), (envelope * x.sin() / x, (slow - fast) / (2 * x))
    found = []
    for order, (swinging, creeping) in enumerate(far):
        series = torch.zeros_like(small)
        for term in reversed(range(_SERIES_TERMS)):
            series = 1 / math.factorial(2 * term + order) - small * series
        found.append(torch.where(is_small, envelope * series, torch.where(oscillates, swinging, creeping)))
    return found[0], found[1]


def _applied(matrix: Tensor, height: Tensor, velocity: Tensor) -> tuple[Tensor, Tensor]:
    return (
        torch.addcmul(matrix[:, 0, 0] * height, matrix[:, 0, 1], velocity),
        torch.addcmul(matrix[:, 1, 0] * height, matrix[:, 1, 1], velocity),
    )


def _product(first: Tensor, second: Tensor) -> Tensor:
    return (first[:, :, :, None] * second[:, None]).sum(2)


def _power(matrix: Tensor, exponent: int) -> Tensor:
    if exponent == 1:
        return matrix
    half = _power(_product(matrix, matrix), exponent // 2)
    return _product(half, matrix) if exponent % 2 else half


def evolve(now: Any, p: Any, actions: Tensor, every: int) -> dict[str, Tensor]:
    """The height and velocity after every so many of the steps of `actions`, time first."""
    size, has_paddles = now.height.shape[1:], actions.shape[2] > 0
    if not now.height.numel():  # which a Fourier transform refuses
        return {name: getattr(now, name).expand(len(actions) // every, -1, -1, -1) for name in ("height", "velocity")}
    height, velocity = modes.of_grid(torch.stack([now.height, now.velocity]), p.is_walled)
    matrix, kept = p.propagator if has_paddles else _power(p.propagator, every), []
    for held in actions.split(every):
        for action in held if has_paddles else ():
            lift = (p.across * action[:, :, None]).mT @ p.down
            height, velocity = _applied(matrix, height - lift, velocity)
            height = height + lift
        if not has_paddles:
            height, velocity = _applied(matrix, height, velocity)
        kept.append((height, velocity))
    heights, velocities = (modes.to_grid(torch.stack(field), size, p.is_walled) for field in zip(*kept, strict=True))
    return {"height": heights, "velocity": velocities}


@dl.array_stage
def advance(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    found = evolve(now, p, p.action[None], 1)
    next.height, next.velocity = found["height"][0], found["velocity"][0]


@dataclasses.dataclass(frozen=True)
class InModes(dl.Operation):
    """Many steps between one transform and its inverse."""

    def longest(self, now: Any) -> int:
        return max(_LAUNCH_CELLS // max(now.height.numel(), 1), 1)

    def forward(self, now: Any, p: Any, every: int) -> Mapping[str, Tensor]:
        return evolve(now, p, p.action, every)
