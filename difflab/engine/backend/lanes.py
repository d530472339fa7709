"""Lets a stage's last index stand for several neighbouring columns, so that its arithmetic is SIMD.

Taichi vectorises no loop, but LLVM does join the entries of one vector. A stage that runs this way has a written
adjoint and no `if` on a value; a number in it becomes a vector, so it keeps components in tuples.
"""

import dataclasses
from typing import Any

from difflab.engine.backend import internals
from difflab.language import Static, Value, func, ti

COLUMNS = 8
MAX_VALUES = 2**30  # in an array that is indexed through `bounded`


@internals.inlined
def bounded(index: Any) -> Any:
    """The mask changes nothing, but shows LLVM that the next indices do not overflow, and so are neighbours.

    Without the variable Taichi repeats the index for each entry, and takes long to find that out.
    """
    return internals.variable(index & (MAX_VALUES - 1))


@func
def run(array: Static, start: Value, length: Static) -> Value:
    """Neighbouring values of a 1-D array, in one load that need not be aligned."""
    first = bounded(start)
    return ti.Vector([array[first + k] for k in ti.static(range(length))])


@dataclasses.dataclass(frozen=True)
class Columns(internals.PassedByReference):
    """`COLUMNS` indices from `first`. They are at least the sweep's margin from both ends of their axis."""

    first: Any

    def __add__(self, shift: Any) -> "Columns":
        return Columns(internals.variable(self.first + shift))

    def __sub__(self, shift: Any) -> "Columns":
        return self.__add__(-shift)


@dataclasses.dataclass(frozen=True)
class Scattered(internals.PassedByReference):
    """An index for each lane. The audit would take a bare vector for one index an axis."""

    indices: Any


@internals.inlined
def is_columns(index: Any) -> bool:
    return isinstance(index, Columns)


@internals.inlined
def spread(index: Any) -> Any:
    """The index as a number, or as a vector of them."""
    return index.first + ti.Vector(list(range(COLUMNS))) if isinstance(index, Columns) else index


@internals.inlined
def at(*indices: Any) -> tuple[Any, ...]:
    """Wraps indices of which some may be vectors."""
    return tuple(Scattered(index) if internals.shape_of(index) else index for index in indices)


@internals.inlined
def to_integer(value: Any) -> Any:
    """Lane by lane: with vectors kept whole, casting one aborts Taichi's compiler."""
    value = internals.variable(value)
    if not internals.shape_of(value):
        return ti.cast(value, ti.i32)
    return internals.matrix([ti.cast(internals.subscript(value, k), ti.i32) for k in range(COLUMNS)])


@internals.inlined
def total(value: Any) -> Any:
    """The sum over the lanes, if there are any."""
    value = internals.variable(value)
    return sum(internals.subscript(value, k) for k in range(COLUMNS)) if internals.shape_of(value) else value


@internals.inlined
def anywhere(condition: Any) -> Any:
    return total(ti.select(condition, 1, 0)) > 0
