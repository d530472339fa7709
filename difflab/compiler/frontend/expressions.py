"""The expressions that stand in for Taichi's: a number, vector or matrix, as the IR's values for its entries."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from difflab.compiler.frontend.internals import Expr, core
from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.nodes import Value
from difflab.language import ti

Shape = tuple[int, ...]
Offset = int | Value  # of an entry in a vector or matrix, row by row


class Expression:
    """Its entries are computed already."""

    is_assignable = False

    def __init__(self, entries: Sequence[Value], shape: Shape = ()) -> None:
        self.entries, self.shape = entries, shape

    @property
    def type(self) -> str:
        return self.entries[0].type if self.entries else "i32"

    def read(self) -> Sequence[Value]:
        return self.entries

    def spread(self, shape: Shape) -> Sequence[Value]:
        """A number stands for each entry."""
        return self.read() if self.shape else [*self.read()] * math.prod(shape)

    def part(self, b: Builder, offsets: Sequence[Offset], shape: Shape) -> "Expression":
        entries = self.read()
        return Expression([choose(b, entries, offset) for offset in offsets], shape)

    def snapshot(self) -> "Expression":
        """As it is now, whatever is assigned later."""
        return self

    def frozen(self) -> "Expression":
        """Its entries, with no tie to where they came from."""
        return Expression(self.read(), self.shape)

    def write(self, entries: Sequence[Value]) -> None:
        raise NotImplementedError

    def add(self, terms: Sequence[Value]) -> bool:
        """Add without reading, if it is in memory. Returns whether it is."""
        return False

    def update_atomically(self, op: str, operands: Sequence[Value]) -> Sequence[Value] | None:
        """If other threads may share it. Returns what it held."""
        return None

    # What Taichi's Python layer asks of its core's expressions

    def is_tensor(self) -> bool:
        return bool(self.shape)

    def is_struct(self) -> bool:
        return False

    def is_lvalue(self) -> bool:
        return self.is_assignable

    def get_shape(self) -> Shape:
        return self.shape

    def get_rvalue_type(self) -> Any:
        return taichi_type(self.type, self.shape)

    def get_raw_address(self) -> int:
        return id(self)

    def type_check(self, config: object) -> None:
        pass

    def set_dbg_info(self, info: object) -> None:
        pass


class Location(Expression):
    """Something that can be assigned to: a variable, elements of an array, or a part of either."""

    is_assignable = True

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def snapshot(self) -> Expression:
        return Snapshot(self, self.read())


class Snapshot(Expression):
    """A location with what it held where the source named it, which is when Python would have read it."""

    is_assignable = True

    def __init__(self, location: Expression, entries: Sequence[Value]) -> None:
        super().__init__(entries, location.shape)
        self.location = location

    def part(self, b: Builder, offsets: Sequence[Offset], shape: Shape) -> Expression:
        return Snapshot(self.location.part(b, offsets, shape), super().part(b, offsets, shape).entries)

    def snapshot(self) -> Expression:
        return self.location.snapshot()

    def write(self, entries: Sequence[Value]) -> None:
        self.location.write(entries)

    def add(self, terms: Sequence[Value]) -> bool:
        return self.location.add(terms)

    def update_atomically(self, op: str, operands: Sequence[Value]) -> Sequence[Value] | None:
        return self.location.update_atomically(op, operands)


def choose(b: Builder, options: Sequence[Value], offset: Offset) -> Value:
    if isinstance(offset, int):
        return options[offset]
    chosen = options[0]
    for number, option in enumerate(options):
        chosen = b.select(b.op("eq", offset, number), option, chosen)
    return chosen


def wrap(expression: Expression) -> Any:
    """As the object that kernel source works with."""
    wrapped = Expr.__new__(Expr)
    wrapped.ptr, wrapped.dbg_info, wrapped.ptr_type_checked = expression, None, True
    return wrapped


def wrap_value(value: Value) -> Any:
    return wrap(Expression([value]))


def unwrap(value: object) -> Expression:
    """Of anything that kernel source takes for a number, vector or matrix."""
    given = value.tolist() if isinstance(value, np.ndarray) else value
    expression: Expression = given.ptr if isinstance(given, Expr) else Expr(given).ptr
    return expression


@functools.cache
def taichi_type(type: str, shape: Shape = ()) -> Any:
    element = getattr(ti, type)
    return core.get_type_factory_instance().get_tensor_type(shape, element) if shape else element
