"""The part of an array that a launch reads or writes."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from difflab.compiler.analysis.linear_forms import Interval
from difflab.runtime.kernels.aliases import ArrayType


class Box(NamedTuple):
    """Elements in memory, wherever the first of them lies."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    span: int  # in bytes, from the first element to the end of the last
    is_solid: bool  # it has all the elements in between

    @staticmethod
    def of(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> "Box":
        count = math.prod(shape)
        reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if count else 0
        return Box(dtype, tuple(shape), tuple(strides), reach * dtype.itemsize, reach == count)

    def onto(self, flat: Tensor, offset: int) -> Tensor:
        """Its elements of a flat tensor, from `offset` elements after the start."""
        return flat.as_strided(self.shape, self.strides, int(flat.storage_offset()) + offset)


class Move(NamedTuple):
    """An axis's indices have `weight * (words[column] - origin)` added to them."""

    column: int
    origin: int
    weight: int


class Region:
    """A box that holds every element which is accessed by an index in range. It moves with the launch's shifts."""

    def __init__(self, type: ArrayType, column: int, bounds: Sequence[Interval], moves: Mapping[int, Move]) -> None:
        """`column` is that of the array's address among a launch's words. `bounds` and `moves` are by axis."""
        self._type, self._column, self._moves = type, column, moves
        self._bounds = [(int(low), int(high)) for low, high in bounds]
        self._strides = [math.prod(type.shape[axis + 1 :]) for axis in range(len(type.shape))]
        sides = [
            range(low, high + 1) if axis in moves else _clipped(low, high, type.shape[axis])
            for axis, (low, high) in enumerate(self._bounds)
        ]
        self._box, self._offset = self._box_of(sides)
        self.size = math.prod(self._box.shape)
        self._slopes: list[tuple[int, int, int, int, int]] = []
        for axis, (own_column, origin, weight) in moves.items():
            slope = weight * self._strides[axis] * type.dtype.itemsize
            # The range of `weight * word` for which this side lies within the array:
            least, most = weight * origin - sides[axis].start, weight * origin + type.shape[axis] - sides[axis].stop
            self._slopes.append((own_column, slope, weight, least, most))
            self._offset -= slope * origin

    def locate(self, words: Sequence[int]) -> tuple[Box, int]:
        """For one launch: the box, and the address of its first element."""
        address = words[self._column] + self._offset
        for column, slope, weight, least, most in self._slopes:
            if not least <= weight * words[column] <= most:
                return self._locate_at_edge(words)
            address += slope * words[column]
        return self._box, address

    def _locate_at_edge(self, words: Sequence[int]) -> tuple[Box, int]:
        distances = {axis: move.weight * (words[move.column] - move.origin) for axis, move in self._moves.items()}
        sides = [
            _clipped(low + distances.get(axis, 0), high + distances.get(axis, 0), self._type.shape[axis])
            for axis, (low, high) in enumerate(self._bounds)
        ]
        box, offset = self._box_of(sides)
        return box, words[self._column] + offset

    def _box_of(self, sides: Sequence[range]) -> tuple[Box, int]:
        """And its offset in bytes."""
        box = Box.of(self._type.dtype, [max(side.stop - side.start, 0) for side in sides], self._strides)
        first = sum(side.start * stride for side, stride in zip(sides, self._strides, strict=True))
        return box, first * self._type.dtype.itemsize


def _clipped(low: int, high: int, size: int) -> range:
    return range(min(max(low, 0), size), max(min(high + 1, size), 0))
