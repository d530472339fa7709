"""Finds the arguments of a launch that share memory which it writes."""

from collections.abc import Container, Mapping
from typing import NamedTuple

from torch import Tensor


class Alias(NamedTuple):
    """A tensor that lies in one memory with others, which is named after the first of them."""

    name: str
    memory: str
    start: int  # in elements
    is_same_view: bool  # as the first


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two contiguous tensors share memory."""
    a, b = first.data_ptr(), second.data_ptr()
    return max(a, b) < min(a + first.nbytes, b + second.nbytes)


def find_aliases(tensors: Mapping[str, Tensor], written: Container[str]) -> tuple[Alias, ...]:
    groups: list[list[str]] = []
    end = 0
    for start, size, name in sorted((tensor.data_ptr(), tensor.nbytes, name) for name, tensor in tensors.items()):
        if start < end and size:
            groups[-1].append(name)
        elif size:
            groups.append([name])
        end = max(end, start + size)
    shared = (names for names in groups if len(names) > 1 and any(name in written for name in names))
    return tuple(_alias(tensors, name, names[0]) for names in shared for name in names)


def _alias(tensors: Mapping[str, Tensor], name: str, memory: str) -> Alias:
    tensor, first = tensors[name], tensors[memory]
    start, rest = divmod(tensor.data_ptr() - first.data_ptr(), tensor.element_size())
    if tensor.dtype != first.dtype or rest:
        raise TypeError(f"'{name}' and '{memory}' are the same memory as {tensor.dtype} and {first.dtype}. Clone one.")
    return Alias(name, memory, start, start == 0 and tensor.shape == first.shape)
