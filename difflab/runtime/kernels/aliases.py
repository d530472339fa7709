"""Finds the arrays of a launch that share memory."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class ArrayType(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Alias(NamedTuple):
    """An array that lies in one memory with others, which is named after the first of them."""

    name: str
    memory: str
    start: int  # in elements
    is_same_view: bool  # as the first


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two contiguous tensors share memory."""
    a, b = first.data_ptr(), second.data_ptr()
    return max(a, b) < min(a + first.nbytes, b + second.nbytes)


def any_overlap(addresses: Sequence[int], sizes: Sequence[int]) -> bool:
    end = 0
    for start, size in sorted(zip(addresses, sizes)):  # noqa: B905, since a keyword makes `zip` slow
        if start < end:
            return True
        end = start + size
    return False


def overlapping_groups(types: Mapping[str, ArrayType], addresses: Mapping[str, int]) -> list[list[str]]:
    """Each is in the order of its addresses."""
    groups: list[list[str]] = []
    end = 0
    for start, size, name in sorted((start, types[name].nbytes, name) for name, start in addresses.items()):
        if start < end and size:
            groups[-1].append(name)
        elif size:
            groups.append([name])
        end = max(end, start + size)
    return [names for names in groups if len(names) > 1]


def find_aliases(
    types: Mapping[str, ArrayType], addresses: Mapping[str, int], written: Container[str]
) -> tuple[Alias, ...]:
    """Of the arrays that have `addresses`. Memory that none of them writes may be shared freely."""

    def alias(name: str, memory: str) -> Alias:
        own, first = types[name], types[memory]
        start, rest = divmod(addresses[name] - addresses[memory], own.dtype.itemsize)
        if own.dtype != first.dtype or rest:
            raise TypeError(f"'{name}' and '{memory}' are the same memory as {own.dtype} and {first.dtype}. Clone one.")
        return Alias(name, memory, start, start == 0 and own.shape == first.shape)

    shared = (names for names in overlapping_groups(types, addresses) if any(name in written for name in names))
    return tuple(alias(name, names[0]) for names in shared for name in names)
