"""The minimum over a sliding window, and its adjoint, on images that are padded already.

A window's cells are fixed distances apart in flat memory, so every kernel here is 1-D, whatever the image's rank.
It also computes the windows that wrap round an edge, and those are cut off afterwards.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from difflab.errors import RangeError
from difflab.interfaces.kernels import Call, Direction, Kernel, Primitive, gradient_tangents_of
from difflab.language import Array, Static, Value, func, ti

MAX_VALUES = 2**29  # in the padded images
_COLUMNS = 16
_GROUPS, _MOST_SUMS = 256, 2**20  # partial sums of one height's gradient, and of all


@func
def _claim(value: Value, least: Value, softness: Value, is_smooth: Static) -> Value:
    """A cell's part in a window's result: each tie counts 1, and the parts in a soft minimum add up to 1."""
    if ti.static(is_smooth):
        return ti.exp(ti.min(least - value, 0) / softness)
    else:
        return ti.select(value == least, 1.0, 0.0)


def _minimum(
    source: Array, offsets: Array, heights: Array, first: int, softness: float, is_smooth: Static, least: Array
) -> None:
    for n in range(first, least.shape[0] - first):
        best = source[n + offsets[0]] - heights[0]
        for k in range(1, offsets.shape[0]):
            value = source[n + offsets[k]] - heights[k]
            best = ti.select(value < best, value, best)
        if ti.static(is_smooth):
            total = 0.0
            for k in range(offsets.shape[0]):
                total += _claim(source[n + offsets[k]] - heights[k], best, softness, True)
            best -= softness * ti.log(total)
        least[n] = best


def _count(source: Array, least: Array, counts: Array, offsets: Array, heights: Array, first: int, ties: Array) -> None:
    """How many cells of the image tie for each minimum, if each of `source` stands for `counts` of them."""
    for n in range(first, ties.shape[0] - first):
        best, total = least[n], 0.0
        for k in range(offsets.shape[0]):
            total += _claim(source[n + offsets[k]] - heights[k], best, 1.0, False) * counts[n + offsets[k]]
        ties[n] = total


def _push(
    source: Array,
    least: Array,
    rates: Array,
    offsets: Array,
    heights: Array,
    rises: Array,
    first: int,
    softness: float,
    is_smooth: Static,
    sums: Array,
) -> None:
    """Adds up the tangents of the cells that claim each minimum: the source's `rates` less the heights' `rises`."""
    for n in range(first, sums.shape[0] - first):
        best, total = least[n], 0.0
        for k in range(offsets.shape[0]):
            claim = _claim(source[n + offsets[k]] - heights[k], best, softness, is_smooth)
            total += claim * (rates[n + offsets[k]] - rises[k])
        sums[n] = total


def _collect(
    source: Array,
    least: Array,
    seeds: Array,
    offsets: Array,
    heights: Array,
    first: int,
    softness: float,
    is_smooth: Static,
    gradient: Array,
) -> None:
    """Each cell asks the windows that it is in, so that no two threads add to one place."""
    for n in range(first, gradient.shape[0] - first):
        own, total = source[n], 0.0
        for k in range(offsets.shape[0]):
            total += _claim(own - heights[k], least[n - offsets[k]], softness, is_smooth) * seeds[n - offsets[k]]
        gradient[n] = total


def _collect_heights(
    source: Array,
    least: Array,
    seeds: Array,
    offsets: Array,
    heights: Array,
    first: int,
    softness: float,
    is_smooth: Static,
    sums: Array,
) -> None:
    """Each sum takes every `_COLUMNS`-th cell of one group, so that neighbouring sums read neighbouring cells."""
    for group, k, column in ti.ndrange(sums.shape[0], sums.shape[1], _COLUMNS):
        rows, total = (source.shape[0] - 2 * first) // _COLUMNS, 0.0
        length, offset, height = (rows + sums.shape[0] - 1) // sums.shape[0], offsets[k], heights[k]
        for row in range(group * length, ti.min((group + 1) * length, rows)):
            n = first + row * _COLUMNS + column
            total += _claim(source[n + offset] - height, least[n], softness, is_smooth) * seeds[n]
        sums[group, k, column] = total


_MINIMUM, _COUNT, _PUSH, _COLLECT, _COLLECT_HEIGHTS = (
    Kernel(function, check_indices=False, check_order=False)
    for function in (_minimum, _count, _push, _collect, _collect_heights)
)


class _Layout:
    """Flat copies of the padded images, with room before and after them for any window."""

    def __init__(self, padded: Tensor, window: Sequence[int]) -> None:
        self._example = padded
        self.strides = [math.prod(padded.shape[axis + 1 :]) for axis in range(2, padded.dim())]
        reach = sum((size - 1) * stride for size, stride in zip(window, self.strides, strict=True))
        self.first, self.rows = math.ceil(reach / _COLUMNS) * _COLUMNS, math.ceil(padded.numel() / _COLUMNS)
        self.valid: Any = (..., *(slice(side - size + 1) for side, size in zip(padded.shape[2:], window, strict=True)))

    def new(self, value: float = 0) -> Tensor:
        return self._example.new_full([2 * self.first + self.rows * _COLUMNS], value)

    def images(self, flat: Tensor) -> Tensor:
        return flat[self.first : self.first + self._example.numel()].view_as(self._example)


@dataclasses.dataclass(frozen=True)
class SlidingMinimum(Primitive):
    """From padded images, a window's heights and its footprint to the least of image less height in each window.

    Its one real number is the softness, where 0 is the true minimum.
    """

    is_flat: bool  # the heights are zeros that need no gradient

    name = "the sliding minimum"
    input_names = ("image", "structure", "footprint")
    result_count = 1

    def allocate(self, call: Call) -> list[Tensor]:
        padded, heights, _ = call.inputs
        sides = (side - size + 1 for side, size in zip(padded.shape[2:], heights.shape, strict=True))
        return [padded.new_empty(*padded.shape[:2], *sides)]

    def forward(self, call: Call, outputs: Sequence[Tensor]) -> None:
        padded, heights, footprint = call.inputs
        if not footprint.any() or not heights[footprint].isfinite().all():
            raise ValueError("The footprint must keep at least one cell, and the structure must be finite on it.")
        if padded.numel():
            if padded.amin().isnan() or (call.reals[0] and not padded.isfinite().all()):
                raise RangeError("The image or cval is NaN, or is infinite under a softness. Replace those values.")
            layout = _Layout(padded, heights.shape)
            outputs[0].copy_(layout.images(self._levels(call, layout)[-1])[layout.valid])

    def backward(
        self, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor]:
        (padded, structure, footprint), (softness,) = call.inputs, call.reals
        by_structure, layout = torch.zeros_like(structure), _Layout(padded, structure.shape)
        flat = layout.new()
        if padded.numel():
            steps, ties = self._steps_and_ties(call, layout)
            torch.div(seeds[0], layout.images(ties)[layout.valid], out=layout.images(flat)[layout.valid])
            for source, least, *window in reversed(steps):
                given = source, least, flat, *window, layout.first, softness, softness > 0
                if wanted[1]:
                    sums = padded.new_empty(
                        min(math.ceil(_MOST_SUMS / len(window[0])), _GROUPS), len(window[0]), _COLUMNS
                    )
                    _COLLECT_HEIGHTS.run(*given, sums)
                    by_structure[footprint] = -sums.sum((0, 2))
                if wanted[0]:
                    flat = layout.new()
                    _COLLECT.run(*given, flat)
        found = layout.images(flat), by_structure
        return [gradient.clone() for gradient, want in zip(found, wanted, strict=False) if want]

    def tangents(self, call: Call, outputs: Sequence[Tensor], tangents: Sequence[Tensor | None]) -> list[Tensor]:
        (padded, structure, footprint), (softness,), (of_image, of_structure, _) = call.inputs, call.reals, tangents
        if not padded.numel():
            return [torch.zeros_like(outputs[0])]
        layout = _Layout(padded, structure.shape)
        (steps, ties), rates = self._steps_and_ties(call, layout), layout.new()
        if of_image is not None:
            layout.images(rates).copy_(of_image)
        for source, least, offsets, heights in steps:
            rises = torch.zeros_like(heights) if self.is_flat or of_structure is None else of_structure[footprint]
            given, rates = (source, least, rates, offsets, heights, rises), layout.new()
            _PUSH.run(*given, layout.first, softness, softness > 0, rates)
        return [layout.images(rates)[layout.valid] / layout.images(ties)[layout.valid]]

    def gradient_tangents(
        self, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool], along: Direction
    ) -> tuple[Sequence[Tensor | None], list[Tensor]]:
        if call.reals[0]:
            return gradient_tangents_of(
                functools.partial(_soft_minimum, call.reals[0]), call.inputs, seeds, wanted, along
            )
        seed = torch.zeros_like(outputs[0]) if along.seeds[0] is None else along.seeds[0]
        return self.tangents(call, outputs, along.inputs), self.backward(call, outputs, [seed], wanted)  # it is flat

    def _steps_and_ties(self, call: Call, layout: _Layout) -> tuple[list[tuple[Tensor, ...]], Tensor]:
        """The source, result, offsets and heights of each pass; and how many cells share each minimum at the end."""
        levels, ties = self._levels(call, layout), layout.new(1)
        steps = [(*levels[n : n + 2], *window) for n, window in enumerate(self._passes(call, layout))]
        for source, least, *window in steps if not call.reals[0] else ():
            counts, ties = ties, layout.new()
            _COUNT.run(source, least, counts, *window, layout.first, ties)
        return steps, ties

    def _passes(self, call: Call, layout: _Layout) -> list[tuple[Tensor, Tensor]]:
        """Offsets and heights. A flat box is a line along each axis in turn."""
        _, heights, footprint = call.inputs
        if self.is_flat and footprint.all():
            lines = zip(heights.shape, layout.strides, strict=True)
            return [
                (stride * torch.arange(size, dtype=torch.int32, device=heights.device), heights.new_zeros(size))
                for size, stride in lines
            ]
        offsets = (footprint.nonzero() * torch.tensor(layout.strides, device=heights.device)).sum(1)
        return [(offsets.int(), heights[footprint])]

    def _levels(self, call: Call, layout: _Layout) -> list[Tensor]:
        """The images before the first pass, and after each."""
        levels, (softness,) = [layout.new()], call.reals
        layout.images(levels[0]).copy_(call.inputs[0])
        for window in self._passes(call, layout):
            levels.append(layout.new())
            given = levels[-2], *window, layout.first, softness, softness > 0, levels[-1]
            _MINIMUM.run(*given)
        return levels


def _soft_minimum(softness: float, inputs: Sequence[Tensor]) -> list[Tensor]:
    """In torch, for its second derivatives."""
    windows, heights, footprint = inputs
    for axis, size in enumerate(heights.shape, 2):
        windows = windows.unfold(axis, size, 1)
    return [-softness * ((heights[footprint] - windows[..., footprint]) / softness).logsumexp(-1)]
