"""Turns an `until=` predicate into arithmetic on one environment's state, by running it on stand-ins."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from difflab.program.state import State, batch_of
from difflab.runtime.predicate import Predicate, Term
from difflab.simulation.ages import own_fields
from difflab.simulation.policies.network import Traced, UntraceableError, refusal, unwrapped
from difflab.simulation.policies.tracing import call_confined

_MOST_TERMS = 1024  # each is an instruction. A scene with more takes long enough to hide a call.
_EXACT_INTEGERS = 2**24  # below this, comparing in float32 is exact
_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"
_LOGIC = "and", "or", "xor", "not"
# After a reduction over the batch, the operations after which it is still enough to ask each environment by itself.
_AFTER_REDUCTION = {"max": ("gt", "ge"), "min": ("lt", "le"), "or": ("or",)}

_Kind = Literal["float", "integer", "bool"]
_Places = NDArray[np.intp]
_Axes = int | Sequence[int] | None

_log = logging.getLogger("difflab")


class TracedPredicate(NamedTuple):
    predicate: Predicate
    numbers: tuple[float, ...]  # that it took from outside. They can change without compiling again.


def trace_predicate(until: Callable[[State], Tensor | bool], state: State) -> TracedPredicate | None:
    """None if it has to be called after each kept step, which is also how any mistake in it is reported."""
    terms = _Terms(batch_of(state))
    try:
        answer = call_confined(until, _StateStandIn(terms, state))
        if not isinstance(answer, _Entries) or answer._kind != "bool":
            raise UntraceableError("it returns something else than booleans that depend on the state")
        last = int(answer.any()._places)
    except UntraceableError as error:
        _log.debug("until= is called after each kept step, since %s.", error)
        return None
    return TracedPredicate(Predicate(tuple(terms.terms[: last + 1]), len(terms.numbers)), tuple(terms.numbers))


class _Terms:
    def __init__(self, batch: int) -> None:
        self.batch, self.terms, self.numbers = batch, list[Term](), list[float]()

    def add(self, op: str, *operands: _Places, field: str = "") -> _Places:
        """A term for each entry of the operands, which are broadcast. Returns their places."""
        rows, start = np.broadcast(*operands), len(self.terms)
        if start + rows.size > _MOST_TERMS:
            raise UntraceableError("it works on too many numbers")
        self.terms += [Term(op, tuple(map(int, row)), field) for row in rows]
        return np.arange(start, len(self.terms)).reshape(rows.shape)

    def add_numbers(self, numbers: NDArray[np.float64]) -> _Places:
        start = len(self.numbers)
        places = self.add("number", np.arange(start, start + numbers.size).reshape(numbers.shape))
        self.numbers += numbers.ravel().tolist()
        return places


class _StateStandIn:
    def __init__(self, terms: _Terms, state: State) -> None:
        self.__terms, self.__fields = terms, own_fields(state)

    def _age(self) -> "_Entries":
        return _Entries(self.__terms, self.__terms.add("age", np.zeros(1, np.intp)), "integer", torch.int32)

    def __getattr__(self, name: str) -> "_Entries":
        if name not in self.__fields:
            raise UntraceableError(f"it uses state.{name}")
        field = self.__fields[name]
        indices = np.arange(math.prod(field.shape[1:])).reshape(1, *field.shape[1:])
        return _Entries(self.__terms, indices, "float" if field.is_floating_point() else "integer", field.dtype, name)


def _operation(op: str, is_reflected: bool = False) -> Any:
    def method(self: "_Entries", *others: object) -> "_Entries":
        return self._apply(op, others, is_reflected)

    return method


def _reduction(op: str) -> Any:
    def method(self: "_Entries", dim: _Axes = None, keepdim: bool = False) -> "_Entries":
        return self._reduce(op, dim, keepdim)

    return method


class _Indices:
    __bool__ = __eq__ = __ne__ = refusal("uses the place of an extreme")


class _Extreme(NamedTuple):
    values: "_Entries"
    indices: _Indices


class _Entries(Traced):
    """Stands for a tensor, by the place of each entry's term. One row stands for all environments.

    Until a `field` is computed with, `places` are flat indices into it. In a batch of several, `reduced_by` is the
    operation that has reduced the axis of the batch.
    """

    def __init__(
        self, terms: _Terms, places: _Places, kind: _Kind, dtype: torch.dtype, field: str = "", reduced_by: str = ""
    ) -> None:
        self._terms, self._places, self._kind, self._dtype = terms, np.asarray(places), kind, dtype
        self._field, self._reduced_by = field, reduced_by

    def __getattr__(self, name: str) -> NoReturn:
        raise UntraceableError(f"it uses a tensor's .{name}")

    def __getitem__(self, index: Any) -> "_Entries":
        parts = index if type(index) is tuple else (index,)
        for place, part in enumerate(parts):
            if isinstance(part, list | tuple) and all(type(n) is int for n in part):
                return self._listed(parts, place)
        slices = [part for part in parts if isinstance(part, slice)]
        is_basic = all(part is None or part is ... or type(part) in (int, slice) for part in parts)
        if not is_basic or any(part.step is not None and part.step < 1 for part in slices):
            raise UntraceableError("it indexes with something else than integers and slices")
        indexed = sum(type(part) in (int, slice) for part in parts)
        keeps_batch = parts[0] == slice(None) or (parts[0] is ... and indexed < self._places.ndim)
        if self._terms.batch > 1 and (self._reduced_by or not keeps_batch):
            raise UntraceableError("it picks environments")
        return _Entries(self._terms, self._places[parts], self._kind, self._dtype, self._field)

    def _listed(self, parts: tuple[Any, ...], place: int) -> "_Entries":
        """For an index that has a list of integers in this place."""
        each = [self[*parts[:place], slice(n, n + 1 or None), *parts[place + 1 :]] for n in parts[place]]
        if any(isinstance(part, list | tuple) for part in parts[place + 1 :]) or not all(
            one._places.size for one in each
        ):
            raise UntraceableError("it indexes with several lists, or beyond an axis")
        before = sum(type(part) is not int for part in parts[:place])
        after = sum(type(part) is not int for part in parts[place + 1 :])
        axis = -1 - after if ... in parts[:place] else before
        places = np.concatenate([one._places for one in each], axis)
        return _Entries(self._terms, places, self._kind, self._dtype, self._field)

    __bool__ = __float__ = __index__ = refusal("takes a tensor's value into Python")
    __iter__ = __len__ = refusal("counts or loops over a tensor")
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = refusal("changes a tensor in place")
    __iand__ = __ior__ = __ixor__ = refusal("changes a tensor in place")

    __add__, __sub__, __mul__, __truediv__ = map(_operation, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_operation(op, True) for op in ("add", "sub", "mul", "div"))
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_operation, _COMPARISONS)
    __and__, __or__, __xor__, __invert__ = map(_operation, _LOGIC)
    logical_and, logical_or, logical_xor, logical_not = map(_operation, _LOGIC)
    __neg__, __abs__, abs, sqrt, sin, cos = map(_operation, ("neg", "abs", "abs", "sqrt", "sin", "cos"))
    exp, log, tanh, minimum, maximum = map(_operation, ("exp", "log", "tanh", "min", "max"))
    sum, amin, amax, any, all = map(_reduction, ("add", "min", "max", "or", "and"))

    def square(self) -> "_Entries":
        return self._apply("mul", [self])

    def __pow__(self, exponent: object) -> "_Entries":
        if exponent != 2:
            raise UntraceableError("it takes another power than the square")
        return self.square()

    def min(self, dim: int | None = None, keepdim: bool = False) -> "_Entries | _Extreme":
        least = self._reduce("min", dim, keepdim)
        return least if dim is None else _Extreme(least, _Indices())

    def max(self, dim: int | None = None, keepdim: bool = False) -> "_Entries | _Extreme":
        greatest = self._reduce("max", dim, keepdim)
        return greatest if dim is None else _Extreme(greatest, _Indices())

    def clamp(self, min: object = None, max: object = None) -> "_Entries":
        raised = self if min is None else self._apply("max", [min])
        return raised if max is None else raised._apply("min", [max])

    clip = clamp

    def isfinite(self) -> "_Entries":
        return self._apply("abs", [])._apply("le", [torch.finfo(self._dtype).max])

    def isnan(self) -> "_Entries":
        return self._apply("abs", [])._apply("ge", [0])._apply("not", [])

    def flatten(self, start_dim: int = 0) -> "_Entries":
        if start_dim < 1 or self._reduced_by:
            raise UntraceableError("it combines environments")
        places = self._places.reshape(*self._places.shape[:start_dim], -1)
        return _Entries(self._terms, places, self._kind, self._dtype, self._field)

    def mean(self, dim: _Axes = None, keepdim: bool = False) -> "_Entries":
        total = self._reduce("add", dim, keepdim)
        return total._apply("div", [self._places.size // total._places.size])

    def norm(self, p: object = 2, dim: _Axes = None, keepdim: bool = False) -> "_Entries":
        if p != 2:
            raise UntraceableError("it takes another norm than the Euclidean one")
        return self.square()._reduce("add", dim, keepdim)._apply("sqrt", [])

    def _computed(self) -> _Places:
        if self._field:
            self._places, self._field = self._terms.add("entry", self._places, field=self._field), ""
        return self._places

    def _apply(self, op: str, others: Sequence[object], is_reflected: bool = False) -> "_Entries":
        if self._reduced_by and op not in _AFTER_REDUCTION[self._reduced_by]:
            raise UntraceableError("it combines environments")
        if (self._kind == "bool") != (op in _LOGIC) or (self._kind == "integer" and op not in _COMPARISONS):
            raise UntraceableError(f"it applies {op} to a tensor of type {self._kind}")
        operands = [self._computed(), *map(self._operand, others)]
        places = self._terms.add(op, *(reversed(operands) if is_reflected else operands))
        kind: _Kind = "bool" if op in _COMPARISONS else self._kind
        return _Entries(self._terms, places, kind, self._dtype, reduced_by=self._reduced_by and "or")

    def _operand(self, other: object) -> _Places:
        is_batched = self._terms.batch > 1
        if isinstance(other, _Entries):
            if other._kind != self._kind or self._kind == "integer":
                raise UntraceableError(f"it combines tensors of types {self._kind} and {other._kind}")
            is_aligned = other._places.ndim == self._places.ndim and other._reduced_by == self._reduced_by
            if is_batched and (not is_aligned or self._reduced_by in ("min", "max")):
                raise UntraceableError("it combines environments")
            return other._computed()
        given = unwrapped(other)
        if self._kind == "float" and isinstance(given, Tensor) and given.dtype == self._dtype and given.is_cpu:
            extra_axes = given.dim() - self._places.ndim
            if is_batched and given.dim() and (extra_axes > 0 or (extra_axes == 0 and len(given) != 1)):
                raise UntraceableError("it has a number for each environment")
            return self._terms.add_numbers(given.detach().double().numpy())
        is_exact = type(given) is int and abs(given) < _EXACT_INTEGERS
        if (self._kind == "float" and type(given) in (int, float)) or (self._kind == "integer" and is_exact):
            return self._terms.add_numbers(np.array(given, np.float64))
        raise UntraceableError(f"it combines a tensor of type {self._kind} with a {type(given).__name__}")

    def _reduce(self, op: str, dim: _Axes, keepdim: bool) -> "_Entries":
        rank = self._places.ndim
        if self._kind != ("bool" if op in _LOGIC else "float") or not self._places.size or dim in ((), []):
            raise UntraceableError(f"it reduces a tensor of type {self._kind} by {op}")
        axes = range(rank) if dim is None else [range(rank)[axis] for axis in np.atleast_1d(dim)]
        reduced_by = self._reduced_by
        if self._terms.batch > 1 and (reduced_by or 0 in axes):
            if op not in _AFTER_REDUCTION or reduced_by not in ("", op) or len(axes) < rank:
                raise UntraceableError("it combines environments")
            reduced_by = op
        rest = [size for axis, size in enumerate(self._places.shape) if axis not in axes]
        first, *rows = np.moveaxis(self._computed(), axes, range(len(axes))).reshape(-1, *rest)
        for row in rows:
            first = self._terms.add(op, first, row)
        places = np.expand_dims(first, tuple(axes)) if keepdim else first
        return _Entries(self._terms, places, self._kind, self._dtype, reduced_by=reduced_by)
