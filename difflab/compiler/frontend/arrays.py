"""An array as kernel source sees it: an op's ndarray, or a field of a simulator."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from difflab.compiler.analysis.linear_forms import size_name
from difflab.compiler.frontend import operations
from difflab.compiler.frontend.expressions import (
    Expression,
    Location,
    Offset,
    Shape,
    choose,
    taichi_type,
    unwrap,
    wrap,
    wrap_value,
)
from difflab.compiler.frontend.internals import PassedByReference
from difflab.compiler.frontend.tracer import Tracer
from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.nodes import ATOMICS, BOOL, INDEX, Array, Value, is_float
from difflab.language import ti

WHOLE_ARRAY = "a whole array as a number. Index it, or load it as a vector with [:]."
_MAX_VECTOR_ENTRIES = 256


@dataclasses.dataclass(frozen=True, eq=False)
class ArrayView(ti.lang.any_array.AnyArray, PassedByReference):  # type: ignore[misc]
    """An array, with the indices that it has been given so far."""

    tracer: Tracer
    array: Array
    fixed_sizes: Mapping[int, int]  # by axis: those that the trace depends on so far
    fix_size: Callable[[int], int]  # gives the size of an axis, on which the trace then depends
    element_rank: int | None = None  # of an ndarray. A field's elements are whatever its indices leave.
    clamps_indices: bool = False
    is_boolean: bool = False  # with a byte for each
    indices: tuple[Value, ...] = ()

    @property
    def shape(self) -> tuple[Any, ...]:
        b, sizes = self.tracer.builder, self.array.sizes
        axes = range(len(self.indices), len(sizes) - (self.element_rank or 0))
        return tuple(self.fixed_sizes.get(axis) or wrap_value(b.size(sizes[axis])) for axis in axes)

    @property
    def grad(self) -> None:
        self.tracer.refuse("uses an array's .grad. An adjoint takes gradients as further arguments.")

    @property
    def flat(self) -> "ArrayView":
        """The whole array with one axis."""
        array = self.array._replace(sizes=(size_name(self.array.memory, None),))
        return dataclasses.replace(self, array=array, fixed_sizes={}, element_rank=0, indices=())

    def __getattr__(self, name: str) -> "ArrayView":
        if name not in ("x", "y", "z", "w"):
            raise AttributeError(f"{self.array.memory} has no attribute {name!r}. Index it first, or load it with [:].")
        return self.select(["xyzw".index(name)])

    def select(self, indices: Sequence[Any]) -> "ArrayView":
        """Each index is a number or a vector of them. `None`, and `:` at the end, select nothing."""
        tracer, b, rank = self.tracer, self.tracer.builder, len(self.array.sizes)
        given = list(itertools.takewhile(lambda index: not isinstance(index, slice), indices))
        if any(not isinstance(index, slice) or index != slice(None) for index in indices[len(given) :]):
            problem = "slices an array, where only a `:` at the end may stand. Load the element, and slice that."
            tracer.refuse(problem, IndexError)
        entries = [entry for index in given if index is not None for entry in unwrap(index).read()]
        values = [b.cast(tracer.integer(entry, "an index"), INDEX) for entry in entries]
        count = len(self.indices) + len(values)
        if count > rank:
            tracer.refuse(f"has too many indices: {self.array.memory} has {rank} axes.", IndexError)
        if self.element_rank is not None and not self.indices and count != rank - self.element_rank:
            problem = f"has {count} indices, and {self.array.memory} takes {rank - self.element_rank}. Give it so many."
            tracer.refuse(problem, IndexError)
        if self.clamps_indices:
            lasts = (b.op("sub", b.size(size), 1) for size in self.array.sizes[len(self.indices) :])
            values = [b.op("max", b.op("min", value, last), 0) for value, last in zip(values, lasts, strict=False)]
        return dataclasses.replace(self, indices=(*self.indices, *values))

    def elements(self) -> Expression:
        """All that the indices leave, as a number, vector or matrix."""
        b, axes = self.tracer.builder, range(len(self.indices), len(self.array.sizes))
        shape = tuple(map(self.fix_size, axes))
        if shape == (0,) and self.array.memory == "p.action":
            self.tracer.refuse("uses p.action, which is empty. Give the step an action_size.")
        if len(shape) > 2 or not 0 < math.prod(shape) <= _MAX_VECTOR_ENTRIES:
            self.tracer.refuse(f"treats an array of shape {shape} as one vector or matrix. Give more indices.")
        rests = itertools.product(*([b.constant(k, INDEX) for k in range(size)] for size in shape))
        return _Elements(self, [(*self.indices, *rest) for rest in rests], shape)

    def load(self) -> Any:
        return wrap(self.elements().snapshot())

    # What Taichi's Python layer asks of an array, or of the target of an assignment

    def get_type(self) -> Any:
        rank = len(self.array.sizes)
        shape = tuple(map(self.fix_size, range(rank - (self.element_rank or 0), rank)))
        return ti.types.ndarray_type.NdarrayTypeMetadata(taichi_type(self.array.type, shape), self.shape, True)

    def _assign(self, value: Any) -> None:
        wrap(self.elements())._assign(value)


class _Elements(Location):
    def __init__(self, view: ArrayView, indices: Sequence[tuple[Value, ...]], shape: Shape) -> None:
        super().__init__(shape)
        self._view, self._indices, self._builder = view, indices, view.tracer.builder

    @property
    def type(self) -> str:
        return BOOL if self._view.is_boolean else self._view.array.type

    def read(self) -> Sequence[Value]:
        b = self._builder
        return [b.cast(b.load(self._view.array, indices), self.type) for indices in self._indices]

    def part(self, b: Builder, offsets: Sequence[Offset], shape: Shape) -> Expression:
        axes = list(zip(*self._indices, strict=True))
        return _Elements(self._view, [tuple(choose(b, axis, offset) for axis in axes) for offset in offsets], shape)

    def write(self, entries: Sequence[Value]) -> None:
        for indices, entry in zip(self._indices, entries, strict=True):
            self._builder.write("store", self._view.array, indices, self._builder.cast(entry, self.type))

    def add(self, terms: Sequence[Value]) -> bool:
        if self._view.is_boolean:
            return False
        if not is_float(self.type) and not all(map(operations.is_whole, terms)):
            problem = f"adds floats to the integers of {self._view.array.memory}. Round them with int(...) first."
            self._view.tracer.refuse(problem, TypeError)
        for indices, term in zip(self._indices, terms, strict=True):
            self._builder.write("accumulate", self._view.array, indices, term)
        return True

    def update_atomically(self, op: str, operands: Sequence[Value]) -> Sequence[Value] | None:
        tracer, b, atomic = self._view.tracer, self._builder, f"atomic_{op.removeprefix('bit_')}"
        is_sum_of_floats = op == "add" and any(is_float(type) for type in (self.type, operands[0].type))
        if not tracer.has_atomics or is_sum_of_floats:
            return None
        if is_float(self.type) or atomic not in ATOMICS:
            tracer.refuse("is no atomic operation. In any order, add to floats, and do not multiply integers.")
        pairs = zip(self._indices, operands, strict=True)
        return [b.write(atomic, self._view.array, indices, operand) or operand for indices, operand in pairs]
