"""What an element stage sees while it compiles: `now`, `next` and `p`, for one environment at one step."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from difflab.compiler.analysis.footprint import Kind
from difflab.compiler.analysis.symbols import Term
from difflab.compiler.frontend import internals
from difflab.compiler.frontend.audit import Audit, Reference
from difflab.language import ti
from difflab.program.program import Slot, forbidden_write, locate, missing_field
from difflab.program.stages import GRADIENT, Sweep

_MAX_VECTOR_ENTRIES = 256

# From the sizes of a view, its first indices and the shape that those leave, to the elements there.
Finder = Callable[[Sequence[Any], Sequence[Any], tuple[int, ...]], list[Any]]


@dataclasses.dataclass
class Storage:
    """One frame of one array, in the kernel being compiled."""

    find: Finder
    sizes: list[Any]  # of its axes: run-time values, so that a new size needs no new kernel
    example: tuple[int, ...]
    is_float: bool
    fixed: dict[int, int]  # the axes that were loaded as vectors, whose sizes the kernel does depend on
    is_dropped: bool = False  # a gradient that nobody wants, so that what leads to it is compiled away

    def fix(self, axis: int) -> int:
        self.sizes[axis] = self.fixed[axis] = self.example[axis]
        return self.example[axis]

    def elements(self, indices: Sequence[Any], shape: tuple[int, ...] = ()) -> list[Any]:
        return self.find(self.sizes, indices, shape)

    def flattened(self) -> "Storage":
        return dataclasses.replace(self, sizes=[functools.reduce(operator.mul, self.sizes, 1)], example=(0,), fixed={})


@dataclasses.dataclass(frozen=True)
class Context:
    """What all the fields of one call of a stage share."""

    audit: Audit
    sweep: Sweep
    exclusive: bool  # no other thread touches this environment, so `+=` need not be atomic
    is_adjoint: bool  # a hand-written one
    is_fused: bool
    # If the stage leaves marks (see `step_order.py`): its own number, and where the marks of a field are.
    mark: Any = None
    marks_of: Callable[[str], Storage] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Field(Reference):
    """A field of one frame, with the indices given so far."""

    _context: Context
    _storage: Storage
    _slot: Slot
    _frame: str
    _is_gradient: bool
    _indices: tuple[Any, ...] = ()
    _terms: tuple[Term, ...] = ()  # what the indices stand for
    _view: str = ""

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self._storage.sizes[len(self._indices) :])

    @property
    def flat(self) -> "Field":
        """The whole field with one axis."""
        return dataclasses.replace(self, _storage=self._storage.flattened(), _view="flat")

    def __getattr__(self, name: str) -> "Field":
        if name not in ("x", "y", "z", "w"):
            raise AttributeError(f"{self._label} has no attribute {name!r}. Index it first, or load it with [:].")
        return self.select(["xyzw".index(name)])

    @property
    def _label(self) -> str:
        return f"{GRADIENT * self._is_gradient}{self._frame}.{self._slot.name}"

    def select(self, indices: Sequence[Any]) -> "Field":
        audit = self._context.audit
        if len(indices) > len(self.shape):
            audit.refuse(f"has too many indices: {self._label} has {len(self._storage.sizes)} axes.", IndexError)
        guarded = (audit.guard(index, size, self._label) for index, size in zip(indices, self.shape, strict=False))
        terms = map(audit.follower.term, indices)
        return dataclasses.replace(self, _indices=(*self._indices, *guarded), _terms=(*self._terms, *terms))

    def load(self) -> Any:
        return self._context.audit.read(self._label, self._terms, self._value(), self._view)

    def element(self) -> Any:
        return internals.variable(0.0) if self._storage.is_dropped else self._elements(())[0]

    def _value(self) -> Any:
        shape = self._vector_shape()
        if self._storage.is_dropped:
            return ti.Matrix.zero(float, *shape) if shape else 0.0
        return internals.shaped([self._load(element) for element in self._elements(shape)], shape)

    def store(self, value: Any, operator: str | None) -> None:
        if operator not in (None, "Add", "Sub"):
            self._context.audit.touch(self._label, "read", self._terms, view=self._view)
        self.note_write("add" if operator in ("Add", "Sub") else "assign", is_atomic=operator is not None)
        shape, value = self._vector_shape(), internals.variable(value)
        if self._storage.is_dropped:
            return
        if isinstance(value, list | tuple):
            value = internals.matrix(list(value))
        if internals.shape_of(value) not in ((), shape):
            self._context.audit.refuse(f"writes a value of shape {internals.shape_of(value)} to one of shape {shape}.")
        # Indices are evaluated where they are used, and one entry's store may change what they read.
        place = dataclasses.replace(self, _indices=tuple(map(internals.variable, self._indices))) if shape else self
        for entry, target in zip(itertools.product(*map(range, shape)), place._elements(shape), strict=True):
            part = internals.subscript(value, *entry) if entry and internals.shape_of(value) else value
            if self._context.exclusive and operator in ("Add", "Sub"):
                internals.store(target, target + part if operator == "Add" else target - part)
            else:
                internals.store(target, part, operator)

    def note_write(self, kind: Kind, is_atomic: bool) -> None:
        context = self._context
        if not context.is_adjoint:
            problem = forbidden_write(context.sweep, self._slot, self._frame, self._storage.is_float)
        else:
            problem = None if self._is_gradient else "writes to a field. An adjoint may write only to `grad`."
        if problem:
            context.audit.refuse(problem)
        context.audit.touch(self._label, kind, self._terms, view=self._view)
        context.audit.scatters |= is_atomic and not context.is_fused
        if context.marks_of is not None and self._label in context.sweep.marked:
            self._mark(kind, context.marks_of(self._label))

    def _mark(self, kind: Kind, marks: Storage) -> None:
        stage, own = self._context.sweep.stage, self._context.mark
        left = own if stage.kind == "element" else 0
        for mark in marks.find(self._storage.sizes, self._indices, self._vector_shape()):
            if kind == "add":
                internals.store(mark, ti.select((mark < 0) | (left == 0), mark, own))
            elif stage.is_generated:
                internals.store(mark, ti.select(mark < 0, mark, own))
            else:
                internals.store(mark, ti.select((mark == 0) | (mark == own), left, -own))

    def _vector_shape(self) -> tuple[int, ...]:
        given, storage = len(self._indices), self._storage
        rest = storage.example[given:]
        if self._slot.role == "action" and rest == (0,):
            self._context.audit.refuse("uses p.action, which is empty. Give the step an action_size.")
        if len(rest) > 2 or not 0 < functools.reduce(operator.mul, rest, 1) <= _MAX_VECTOR_ENTRIES:
            self._context.audit.refuse(f"treats an array of shape {rest} as one vector or matrix. Give more indices.")
        return tuple(storage.fix(axis) for axis in range(given, len(storage.example)))

    def _elements(self, shape: tuple[int, ...]) -> list[Any]:
        return self._storage.elements(self._indices, shape)

    def _load(self, element: Any) -> Any:
        # An adjoint holds scalar parameters as float64, so that their gradients add up accurately.
        return ti.cast(element, float) if self._storage.is_float else element


class FieldSet(internals.PassedByReference):
    """`now`, `next` or `p`, or the gradients of one of them."""

    def __init__(
        self,
        context: Context,
        name: str,
        slots: Sequence[Slot],
        place: Callable[[bool, Slot], Storage],
        constants: Mapping[str, object],
        is_gradient: bool = False,
        moment: Callable[[str], Any] | None = None,
    ) -> None:
        """`place` finds a field, or its gradient.

        `moment` gives "time", "clock" or "substep" when read, so that a stage without them serves any state.
        """
        self._moment = moment
        self._context, self._name, self._slots, self._is_gradient = context, name, slots, is_gradient
        self._place = functools.cache(place)
        vars(self).update(constants)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        meaning = self._context.sweep.meaning(name)
        is_gradient, meaning = self._is_gradient or meaning.startswith(GRADIENT), meaning.removeprefix(GRADIENT)
        slot = locate(self._slots, self._name, meaning)
        if slot is None and self._moment is not None and meaning in ("time", "clock", "substep"):
            return self._moment(meaning)
        if slot is None:
            self._context.audit.refuse(missing_field(self._slots, self._name, meaning))
        return Field(self._context, self._place(is_gradient, slot), slot, self._name, is_gradient)


class Gradients(internals.PassedByReference):
    """`grad`, in a hand-written adjoint."""

    def __init__(self, now: object, next: object, p: object) -> None:
        self.now, self.next, self.p = now, next, p
