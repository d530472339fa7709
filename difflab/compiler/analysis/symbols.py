"""A kernel's integer expressions as data, and what can be said of their values before it runs."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, TypeAlias

MAX_VALUES = 2**30  # in an array, so that arithmetic on its indices cannot overflow
LARGEST = 2**31 - 1  # kernels count in 32 bits

Interval: TypeAlias = tuple[float, float]  # with both ends, which are whole numbers or infinite
ANY: Interval = (-math.inf, math.inf)


@dataclasses.dataclass(frozen=True)
class Named:
    """An argument or an array's size: the same for every element of a launch."""

    name: str


@dataclasses.dataclass(frozen=True, eq=False)
class Counter:
    """A loop's index."""

    start: "Term"
    stop: "Term"


@dataclasses.dataclass(frozen=True, eq=False)
class Loaded:
    """Some element of an integer array."""

    array: str


@dataclasses.dataclass(frozen=True, eq=False)
class Combined:
    operator: str  # as in Python's module of that name, or "min" or "max"
    left: "Term"
    right: "Term"


@dataclasses.dataclass(eq=False)
class Variable:
    """A local. It loses its `value` for the whole kernel if anything assigns to it again."""

    value: "Term"


Term: TypeAlias = int | Named | Counter | Loaded | Combined | Variable | None  # None may be any integer


class Division(NamedTuple):
    operator: str
    dividend: "Linear"
    divisor: int


@dataclasses.dataclass(eq=False)
class Atom:
    """An integer that is no weighted sum of others."""

    bounds: Interval = ANY
    is_uniform: bool = False  # the same for every element
    division: Division | None = None
    span: float = math.inf  # by how much it can differ between two elements

    def __post_init__(self) -> None:
        self.span = 0 if self.is_uniform else max(min(self.span, self.bounds[1] - self.bounds[0]), 0)


class Linear(NamedTuple):
    """`constant + sum(weight * atom)`. No weight is zero."""

    constant: int
    weights: Mapping[Atom, int]

    def plus(self, other: "Linear", factor: int = 1) -> "Linear":
        weights = dict(self.weights)
        for atom, weight in other.weights.items():
            weights[atom] = weights.get(atom, 0) + factor * weight
        return Linear(self.constant + factor * other.constant, {atom: w for atom, w in weights.items() if w})

    @property
    def bounds(self) -> Interval:
        low: float = self.constant
        high: float = self.constant
        for atom, weight in self.weights.items():
            low += weight * atom.bounds[weight < 0]
            high += weight * atom.bounds[weight > 0]
        return low, high

    @property
    def span(self) -> float:
        return sum(abs(weight) * atom.span for atom, weight in self.weights.items())

    @property
    def key(self) -> Hashable:
        return self.constant, frozenset(self.weights.items())


_ZERO = Linear(0, {})


class Valuation:
    """Terms as linear forms, given some of the named `numbers`, and the range of each integer array's `contents`."""

    def __init__(self, numbers: Mapping[str, int], contents: Callable[[str], Interval] = lambda _: ANY) -> None:
        self._numbers, self._contents = numbers, contents
        self._known: dict[Hashable, Linear] = {}
        self.has_overflowed = False  # whether some constant so far would not fit in 32 bits

    def linear(self, term: Term) -> Linear:
        while isinstance(term, Variable):
            term = term.value
        if isinstance(term, int):
            return Linear(term, {})
        if term is None:
            return _single(Atom())
        if term not in self._known:
            self._known[term] = self._evaluate(term)
        return self._known[term]

    def length(self, counter: Counter) -> Interval:
        """How many values a loop's index takes."""
        low, high = self.linear(counter.stop).plus(self.linear(counter.start), -1).bounds
        return max(low, 0), max(high, 0)

    def _evaluate(self, term: Named | Counter | Loaded | Combined) -> Linear:
        if isinstance(term, Named):
            is_given = term.name in self._numbers
            return Linear(self._numbers[term.name], {}) if is_given else _single(Atom(is_uniform=True))
        if isinstance(term, Loaded):
            return _single(Atom(self._contents(term.array)))
        if isinstance(term, Counter):
            start, stop = self.linear(term.start), self.linear(term.stop)
            bounds = start.bounds[0], max(stop.bounds[1] - 1, start.bounds[0])
            return Linear(0, {Atom(bounds, span=self.length(term)[1] - 1 + start.span): 1})
        result = self._combine(term.operator, self.linear(term.left), self.linear(term.right))
        if any(LARGEST < abs(end) < math.inf for end in result.bounds):  # it would wrap around
            self.has_overflowed |= not result.weights
            return _single(Atom())
        return result

    def _combine(self, operator: str, left: Linear, right: Linear) -> Linear:
        if operator in ("add", "sub"):
            return left.plus(right, 1 if operator == "add" else -1)
        if operator == "mul" and not (left.weights and right.weights):
            return _ZERO.plus(left, right.constant) if left.weights else _ZERO.plus(right, left.constant)
        key = operator, left.key, right.key
        if key not in self._known:
            is_division = operator in ("floordiv", "mod") and not right.weights and right.constant > 0
            atom = Atom(
                _bounds(operator, left.bounds, right.bounds),
                is_uniform=all(atom.is_uniform for atom in (*left.weights, *right.weights)),
                division=Division(operator, left, right.constant) if is_division else None,
            )
            self._known[key] = _single(atom)
        return self._known[key]


def _single(atom: Atom) -> Linear:
    low, high = atom.bounds
    return Linear(int(low), {}) if low == high else Linear(0, {atom: 1})


def _bounds(operator: str, left: Interval, right: Interval) -> Interval:
    if operator in ("min", "max"):
        pick = min if operator == "min" else max
        return pick(left[0], right[0]), pick(left[1], right[1])
    is_finite = all(map(math.isfinite, (*left, *right)))
    if operator == "mod" and right[0] > 0:
        if is_finite and right[0] == right[1] and left[0] // right[0] == left[1] // right[0]:
            return left[0] % right[0], left[1] % right[0]
        return 0, right[1] - 1
    if operator == "and_" and min(left[0], right[0]) >= 0 and is_finite:
        is_constant = left[0] == left[1] and right[0] == right[1]
        return (int(left[0]) & int(right[0]),) * 2 if is_constant else (0, min(left[1], right[1]))
    if is_finite and (operator == "mul" or (operator == "floordiv" and right[0] > 0)):
        corners = [a * b if operator == "mul" else a // b for a in left for b in right]
        return min(corners), max(corners)
    return ANY
