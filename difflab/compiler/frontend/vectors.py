"""Indexing, slicing and multiplying the vectors and matrices that a kernel holds in variables."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from difflab.compiler.frontend.expressions import Expression, Offset, unwrap
from difflab.compiler.frontend.tracer import Tracer
from difflab.compiler.ir.nodes import INDEX, Value
from difflab.compiler.passes.guards import guard_index, index_fault


def subscript(tracer: Tracer, whole: Expression, indices: Sequence[Any]) -> Expression:
    """Each index is a number, a vector of them, or a slice."""
    if not whole.shape:
        tracer.refuse("indexes a single number. Drop the index, or give each element a value.", TypeError)
    spread = [
        entry
        for index in indices
        for entry in ([index] if isinstance(index, slice | int | np.integer) else unwrap(index).read())
    ]
    if len(spread) != len(whole.shape):
        tracer.refuse(f"has {len(spread)} indices for a value of shape {whole.shape}. Give one an axis.", IndexError)
    axes = [_along_axis(tracer, index, size) for index, size in zip(spread, whole.shape, strict=True)]
    shape = tuple(len(axis) for axis, index in zip(axes, spread, strict=True) if isinstance(index, slice))
    offsets = [_flattened(tracer, entry, whole.shape[-1]) for entry in itertools.product(*axes)]
    return whole.part(tracer.builder, offsets, shape)


def _along_axis(tracer: Tracer, index: slice | int | np.integer | Value, size: int) -> Sequence[Offset]:
    b = tracer.builder
    if isinstance(index, slice):
        if not all(isinstance(end, int | np.integer | None) for end in (index.start, index.stop, index.step)):
            tracer.refuse("has a slice whose ends are known only at run time. Use constants.", TypeError)
        if (index.stop or 0) > size or not range(size)[index]:
            tracer.refuse(f"slices past the end of an axis of size {size}.", IndexError)
        return range(size)[index]
    if not isinstance(index, Value):
        if index < 0:
            tracer.refuse("has a negative index. Count from the start.", IndexError)
        if index < size:
            return [int(index)]
        index = b.constant(int(index), INDEX)  # in a branch that may never run
    value = b.cast(tracer.integer(index, "an index"), INDEX)
    if value.is_constant and 0 <= value.detail < size:
        return [int(value.detail)]
    if tracer.is_guarded:
        name = b.position.text.rpartition("[")[0] if b.position else ""
        value = guard_index(b, value, b.size(size), index_fault(b.position, name))
    return [value]


def _flattened(tracer: Tracer, entry: Sequence[Offset], columns: int) -> Offset:
    if len(entry) == 1:
        return entry[0]
    b, (row, column) = tracer.builder, entry
    if isinstance(row, int) and isinstance(column, int):
        return row * columns + column
    return b.op("add", b.op("mul", b.size(row) if isinstance(row, int) else row, columns), column)


def matrix_product(tracer: Tracer, left: Expression, right: Expression) -> Expression:
    """As plain sums. Taichi's own starts from a zero matrix, and takes many times as long to trace."""
    if not left.shape or not right.shape or left.shape[-1] != right.shape[0]:
        tracer.refuse(
            f"has a matrix product of the shapes {left.shape} and {right.shape}, which do not fit.", TypeError
        )
    inner, first, second = right.shape[0], left.read(), right.read()
    rows = [first[start : start + inner] for start in range(0, len(first), inner)]
    count = len(second) // inner
    columns = [second[start::count] for start in range(count)]
    add, multiply = functools.partial(tracer.binary, "add"), functools.partial(tracer.binary, "mul")
    entries = [functools.reduce(add, map(multiply, row, column)) for row in rows for column in columns]
    return Expression(entries, (*left.shape[:-1], *right.shape[1:]))
