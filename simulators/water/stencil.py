"""The free waves of `physics.py` again: in place, and with no history.

Without its velocities, Verlet's method is passes of one form, `y = a x + b (y - x) + c laplacian(x)`, after each of
which `x` and `y` swap. The first turns (height, velocity) into two heights, and the last turns them back.
The Laplacian is symmetric, so the adjoint is passes of that form too, and needs no saved state.
The two scalar parameters get their gradients from a tangent that is carried forward beside the state.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.simulators.water import cell_passes, passes

_MOST_PASSES, _LAUNCH_CELLS = 256, 2**26
_SLIGHT_DAMPING = 3e-3
_SCALARS = "courant", "damping"
_LARGE_POOL_CELLS, _MOST_PASSES_IF_LARGE = 2**17, 64  # threads share such a pool, and each pass widens their halos


@dataclasses.dataclass(frozen=True)
class Stencil(dl.Operation):
    boundary: str
    substeps: int

    is_linear = True

    def longest(self, now: Any) -> int:
        """The stages check their own sizes."""
        cells = max(len(now.height), 1) * math.prod(passes.padded(now.height.shape[1:]))
        if 4 * cells > arguments.MOST or self.substeps > _MOST_PASSES:
            return 0
        if not now.height.is_cpu:
            return min(_MOST_PASSES // self.substeps, arguments.MOST // cells)
        is_large = math.prod(now.height.shape[1:]) >= _LARGE_POOL_CELLS
        most_passes = _MOST_PASSES_IF_LARGE if is_large else _MOST_PASSES
        return max(1, min(most_passes, _LAUNCH_CELLS // cells) // self.substeps)

    def forward(self, now: Any, p: Any, every: int) -> Mapping[str, Tensor]:
        height, velocity = self._forward(now, p, every, [self._weights(p, every)])
        return {"height": height, "velocity": velocity}

    def tangents(self, now: Any, p: Any, every: int, tangents: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        weights, terms = self._weights(p, every), []
        names = [name for name in _SCALARS if f"p.{name}" in tangents]
        if names:
            rates = [np.array(tangents[f"p.{name}"].tolist()).reshape(-1, 1, 1) for name in names]
            change = np.sum(
                [rate * self._weights(p, every, by=name) for rate, name in zip(rates, names, strict=True)], 0
            )
            terms.append(self._forward(now, p, every, [weights, change]))
        if "now.height" in tangents or "now.velocity" in tangents or not terms:
            start = {name: tangents.get(f"now.{name}", torch.zeros_like(own)) for name, own in vars(now).items()}
            terms.append(self._forward(SimpleNamespace(**start), p, every, [weights]))
        height, velocity = (functools.reduce(torch.add, field) for field in zip(*terms, strict=True))
        return {"height": height, "velocity": velocity}

    def backward(
        self, now: Any, p: Any, every: int, seeds: Mapping[str, Tensor], wanted: Collection[str]
    ) -> Mapping[str, Tensor]:
        found, by_field = {"p.action": torch.zeros_like(p.action)}, [seeds["height"], seeds["velocity"]]
        if {"now.height", "now.velocity"} & set(wanted):
            # Each pass takes the factor of y from the one after it in time, and the first pass's is left over.
            a, b, c = np.moveaxis(self._weights(p, every)[:, ::-1], 2, 0)
            later = np.concatenate([np.ones_like(b[:, :1]), b[:, :-1]], axis=1)
            transposed = now.height.new_tensor(np.stack([a - b + later, later, c], axis=2)[:, None])
            scales = now.height.new_tensor(b[:, -1].copy())
            by_height, by_velocity, level = *by_field, self._level_at_risk(p, seeds["velocity"][-1])
            if level is not None:
                by_velocity = torch.cat([by_velocity[:-1], by_velocity[-1:] - level])
            starts = [by_velocity, by_height]
            velocity, height = _op_for(scales)(self.boundary, starts, transposed, scales, len(by_height), 1)
            if level is not None:
                velocity = velocity + level * torch.exp(-len(p.action) * p.damping).view(-1, 1, 1)
            found |= {"now.height": height[0], "now.velocity": velocity[0]}
        for name in (name for name in _SCALARS if f"p.{name}" in wanted):
            tangents = self._forward(now, p, every, [self._weights(p, every), self._weights(p, every, by=name)])
            products = [(seed * tangent).sum((0, 2, 3)) for seed, tangent in zip(by_field, tangents, strict=True)]
            found[f"p.{name}"] = products[0] + products[1]
        return found

    def _level_at_risk(self, p: Any, gradient: Tensor) -> Tensor | None:
        """The mean of the velocity's gradient, if it must go round the passes.

        It only decays, and grows so large that a slight damping of it would be lost in float32's rounding.
        """
        if gradient.dtype != torch.float32 or self.boundary == "fixed":
            return None
        return gradient.mean((1, 2), keepdim=True) if ((p.damping > 0) & (p.damping < _SLIGHT_DAMPING)).any() else None

    def _forward(self, now: Any, p: Any, every: int, weights: Sequence[NDArray[np.float64]]) -> Sequence[Tensor]:
        layers, frames = now.height.new_tensor(np.stack(weights, axis=1)), len(p.action) // every
        starts, scales = [now.height[None], now.velocity[None]], now.height.new_ones(len(now.height))
        return _op_for(scales)(self.boundary, starts, layers, scales, frames, frames)

    def _weights(self, p: Any, every: int, by: str | None = None) -> NDArray[np.float64]:
        """(batch, passes, 3), or their derivative `by` a parameter. A middle pass joins two substeps' kicks."""
        dt, batch, tables = 1 / self.substeps, p.action.shape[1], []
        decay = torch.exp(p.damping / (-2 * self.substeps))
        distinct = batch if max(decay.numel(), p.courant.numel()) > 1 else 1
        for d, courant in zip(decay.expand(distinct).tolist(), p.courant.expand(distinct).tolist(), strict=True):
            k = courant**2 * dt / 2  # with d, the kick and the decay of half a substep
            factor, table = {
                None: (1, [[1 + dt * d, dt * d, dt * k], [1, -d * d, dt * (1 + d * d) * k], [0, -d / dt, d * k]]),
                "damping": (-d * dt / 2, [[dt, dt, 0], [0, -2 * d, dt * 2 * d * k], [0, -1 / dt, k]]),
                "courant": (courant * dt, [[0, 0, dt], [0, 0, dt * (1 + d * d)], [0, 0, d]]),
            }[by]
            tables.append(factor * np.array(table))
        weights = np.array(tables).reshape(-1, 3, 3)
        if by is None and p.action.dtype == torch.float32:
            # Where a = 1 + b must hold, rounding them apart would push level water ever higher.
            weights[:, :, :2] = np.round(weights[:, :, :2] * 2**22) / 2**22
        weights = weights if distinct == batch else weights.repeat(batch, axis=0)
        return weights.repeat([1, every * self.substeps - 1, 1], axis=1)


def _op_for(example: Tensor) -> Callable[..., Sequence[Tensor]]:
    return passes.run_frames if example.is_cpu else cell_passes.run_frames
