"""Reads an integer of the IR as `constant + sum(weight * atom)`, and bounds it.

Arithmetic is taken to be exact: where it overflows, a guard voids the run, or the kernel's author has vouched for it.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, TypeAlias

from difflab.compiler.ir.nodes import MAX_VALUES, Block, Loop, Value, bits, integer_range, is_float, is_signed, loops_of

Interval: TypeAlias = tuple[float, float]  # with both ends, which are whole numbers or infinite
UNBOUNDED: Interval = (-math.inf, math.inf)

_OPERATORS = ("add", "sub", "neg", "mul", "shl", "shr", "floordiv", "mod", "min", "max", "and", "abs", "select", "cast")
_IS_SIZE = re.compile(r".*\.(shape\[\d+\]|size)$")


def size_name(array: str, axis: int | None) -> str:
    """The argument that holds an array's size along an axis, or its number of elements."""
    return f"{array}.size" if axis is None else f"{array}.shape[{axis}]"


class Division(NamedTuple):
    operator: str  # "floordiv" or "mod"
    dividend: "Linear"
    divisor: int


@dataclasses.dataclass(eq=False)
class Atom:
    """An integer that is no weighted sum of others."""

    bounds: Interval
    block: Block | None  # the innermost that it depends on: it is the same in all iterations of any loop within that
    division: Division | None = None
    span: float = math.inf  # by how much two of its values can differ
    is_computed: bool = True  # from what was loaded or carried, and not from counters and arguments alone

    def __post_init__(self) -> None:
        self.span = max(min(self.span, self.bounds[1] - self.bounds[0]), 0)

    def varies_in(self, block: Block) -> bool:
        return self.block is not None and self.block.is_within(block)


class Linear(NamedTuple):
    """No weight is zero."""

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
    def key(self) -> Hashable:
        return self.constant, frozenset(self.weights.items())


_ZERO = Linear(0, {})


class Valuation:
    """The linear forms of one kernel's integers, given some of its arguments' `numbers`.

    `contents` may give the range of the values in an integer array, by its memory's name.
    """

    def __init__(
        self,
        loops: Mapping[Value, Loop],
        numbers: Mapping[str, int],
        contents: Callable[[str], Interval] = lambda _: UNBOUNDED,
    ) -> None:
        """`loops` are by their counters."""
        self._loops, self._numbers, self._contents = loops, numbers, contents
        self._forms: dict[Value, Linear] = {}
        self._atoms: dict[Hashable, Linear] = {}  # of operations, by their operands' forms

    @staticmethod
    def of(code: Block) -> "Valuation":
        """For any arguments."""
        return Valuation({loop.counter: loop for loop in loops_of(code)}, {})

    def linear(self, value: Value) -> Linear:
        pending = [value]  # no recursion: an unrolled loop makes a chain of any length
        while value not in self._forms:
            missing = [arg for arg in self._inputs(pending[-1]) if arg not in self._forms]
            if missing:
                pending += missing
            else:
                current = pending.pop()
                if current not in self._forms:
                    self._forms[current] = self._evaluate(current)
        return self._forms[value]

    def bounds(self, value: Value) -> Interval:
        low, high = self.linear(value).bounds
        lowest, highest = integer_range(value.type)
        return max(low, lowest), min(high, highest)

    def unwrapped_bounds(self, value: Value) -> Interval:
        """Of what an operation would give with integers of any size."""
        if value.op == "cast":
            return self.bounds(value.args[0])
        if value.op not in _OPERATORS:
            return UNBOUNDED
        return _bounds_of(value.op, self.bounds(value.args[0]), self.bounds(value.args[-1]))

    def iterations(self, loop: Loop) -> Interval:
        """If it does not break."""
        low, high = self.linear(loop.stop).plus(self.linear(loop.start), -1).bounds
        return max(low, 0), max(high, 0)

    def period(self, atom: Atom) -> int | None:
        """How much must be added to an atom for all other atoms so far to be as they were, if any amount will do."""
        period = 1
        for value, form in self._forms.items():
            given = {own for arg in self._inputs(value) for own in self._forms[arg].weights}
            for made in form.weights.keys() - given if atom in given else ():
                if made.division is None or made.division.operator != "mod":
                    return None
                period = math.lcm(period, made.division.divisor)
        return period

    def _inputs(self, value: Value) -> tuple[Value, ...]:
        if value.op == "counter" and value in self._loops:
            return self._loops[value].start, self._loops[value].stop
        is_read = value.op in _OPERATORS and is_signed(value.type) and not is_float(value.args[-1].type)
        return value.args[value.op == "select" :] if is_read else ()

    def _evaluate(self, value: Value) -> Linear:
        op, inputs = value.op, [self._forms[arg] for arg in self._inputs(value)]
        if op == "constant":
            return Linear(value.detail, {})
        if op == "argument":
            if value.detail in self._numbers:
                return Linear(self._numbers[value.detail], {})
            bounds = (0, MAX_VALUES) if _IS_SIZE.match(value.detail) else integer_range(value.type)
            return _single(Atom(bounds, None, is_computed=False))
        if op == "counter" and inputs:
            return self._of_counter(self._loops[value])
        if op == "load":
            low, high = self._contents(value.detail.array.memory)
            lowest, highest = integer_range(value.type)
            return _single(Atom((max(low, lowest), min(high, highest)), value.block))
        if not inputs or (op == "cast" and bits(value.args[0].type) >= bits(value.type) and not self._fits(value)):
            return _single(Atom(integer_range(value.type), value.block))
        if op == "cast" or (op == "select" and value.detail):
            return inputs[0]
        if op == "select":
            return _single(Atom(_bounds_of(op, *(self.bounds(arg) for arg in value.args[1:])), value.block))
        return self._combine(value, inputs[0], inputs[-1])

    def _fits(self, cast: Value) -> bool:
        """A narrowing of a signed integer is guarded, or vouched for."""
        return is_signed(cast.args[0].type) or self.bounds(cast.args[0])[1] <= integer_range(cast.type)[1]

    def _of_counter(self, loop: Loop) -> Linear:
        """Its start, plus the number of its iteration, if that says more than an atom of its own."""
        start, (_, most) = self._forms[loop.start], self.iterations(loop)
        low, high = self.bounds(loop.start)[0], self.bounds(loop.stop)[1] - 1
        if start.weights and most - 1 <= (high - low) / 2:
            return start.plus(Linear(0, {Atom((0, max(most - 1, 0)), loop.body, is_computed=False): 1}))
        is_computed = any(atom.is_computed for atom in start.weights)
        return Linear(0, {Atom((low, max(high, low)), loop.body, is_computed=is_computed): 1})

    def _combine(self, value: Value, left: Linear, right: Linear) -> Linear:
        op = value.op
        if op in ("add", "sub"):
            return left.plus(right, 1 if op == "add" else -1)
        if op == "neg":
            return _ZERO.plus(left, -1)
        if op == "mul" and not (left.weights and right.weights):
            return _ZERO.plus(left, right.constant) if left.weights else _ZERO.plus(right, left.constant)
        is_short_shift = not right.weights and 0 <= right.constant < bits(value.type)
        if op == "shl" and is_short_shift:
            return _ZERO.plus(left, 2**right.constant)
        key = op, left.key, right.key
        if key not in self._atoms:
            atoms = [*left.weights, *right.weights]
            blocks = [atom.block for atom in atoms if atom.block is not None]
            is_division = op in ("floordiv", "mod") and not right.weights and right.constant > 0
            atom = Atom(
                _bounds_of(op, self.bounds(value.args[0]), self.bounds(value.args[-1])),
                _innermost(blocks, value.block),
                Division(op, left, right.constant) if is_division else None,
                is_computed=any(atom.is_computed for atom in atoms),
            )
            self._atoms[key] = _single(atom)
        return self._atoms[key]


def _innermost(blocks: list[Block], fallback: Block) -> Block | None:
    """Blocks of both sides of a branch have none."""
    deepest = max(blocks, key=lambda block: block.depth, default=None)
    return deepest if deepest is None or all(map(deepest.is_within, blocks)) else fallback


def _single(atom: Atom) -> Linear:
    low, high = atom.bounds
    return Linear(int(low), {}) if low == high else Linear(0, {atom: 1})


def _bounds_of(op: str, left: Interval, right: Interval) -> Interval:
    """Both are finite. For one operand, they are the same."""
    (a, b), (c, d) = map(int, left), map(int, right)
    match op:
        case "add":
            return a + c, b + d
        case "sub":
            return a - d, b - c
        case "neg":
            return -b, -a
        case "abs":
            return max(a, -b, 0), max(-a, b)
        case "min":
            return min(a, c), min(b, d)
        case "max":
            return max(a, c), max(b, d)
        case "select":
            return min(a, c), max(b, d)
        case "mod" if c == d > 0 and a // c == b // c:
            return a % c, b % c
        case "mod" if c >= 0:  # a divisor of 0 is a fault
            return 0, max(d - 1, 0)
        case "and" if a == b and c == d:
            return a & c, a & c
        case "and" if max(a, c) >= 0:
            return 0, min(high for low, high in ((a, b), (c, d)) if low >= 0)
        case "mul":
            corners = [x * y for x in (a, b) for y in (c, d)]
        case "floordiv" if c >= 0:
            corners = [x // max(y, 1) for x in (a, b) for y in (c, d)]
        case "shl" if c >= 0 and d < 64:
            corners = [x << y for x in (a, b) for y in (c, d)]
        case "shr" if c >= 0 and d < 64:
            corners = [x >> y for x in (a, b) for y in (c, d)]
        case _:
            return UNBOUNDED
    return min(corners), max(corners)
