"""Proves, from their indices, that accesses leave a generated adjoint right.

Taichi's adjoint reads memory as the kernel left it, and visits a parallel loop's elements in no particular order.
So it needs two things: no value is changed after it was read, and no element touches what another writes, sums aside.
Whatever cannot be proved is taken to be false. That costs time, and never changes a result: see `journal.py`.
"""

import enum
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from difflab.compiler.analysis.footprint import Access
from difflab.compiler.analysis.symbols import Atom, Linear, Valuation

_MOST_PAIRS = 20_000  # of accesses to compare for one proof, which keeps it under a second


class Meeting(enum.IntEnum):
    """When two accesses may touch the same place."""

    NEVER = 0
    IN_ONE_ELEMENT = 1
    ANY_TIME = 2


class Prover:
    def __init__(self, valuation: Callable[[Access], Valuation]) -> None:
        self._valuation, self._budget = valuation, _MOST_PAIRS

    def shared_write(self, accesses: Sequence[Access]) -> Access | None:
        """A write to a place that another element of the same loop may touch too."""
        for first, second in _pairs(accesses):
            commute = first.kind == second.kind != "assign"
            if not commute and self._may_collide(first, second):
                return first if second.kind == "read" else second
        return None

    def overwrites(self, accesses: Sequence[Access]) -> Iterator[tuple[Access, Access]]:
        """Each read, with a write that may change its value afterwards."""
        for first, second in _pairs(accesses):
            if first.kind == "read" != second.kind and self.meeting(first, second) != Meeting.NEVER:
                yield first, second
            elif second.kind == "read" != first.kind and self._may_collide(first, second):
                yield second, first

    def _may_collide(self, first: Access, second: Access) -> bool:
        """Whether they may touch one place from two elements of one loop."""
        return first.loop is second.loop and first.loop is not None and self.meeting(first, second) == Meeting.ANY_TIME

    def meeting(self, first: Access, second: Access) -> Meeting:
        self._budget -= 1
        if first.view != second.view or self._budget < 0:
            return Meeting.ANY_TIME
        linear, other = self._valuation(first).linear, self._valuation(second).linear
        equations = [(linear(a), other(b)) for a, b in zip(first.indices, second.indices, strict=False)]
        equal = _equal_atoms(equations)
        if equal is None:
            return Meeting.NEVER
        if first.loop is not second.loop or first.loop is None:
            return Meeting.ANY_TIME
        counters = (atom for counter in first.loop.counters for atom in linear(counter).weights)
        is_one = all(atom in equal or not atom.span for atom in counters)
        return Meeting.IN_ONE_ELEMENT if is_one else Meeting.ANY_TIME


def _pairs(accesses: Iterable[Access]) -> Iterator[tuple[Access, Access]]:
    """Accesses to one array that is written, the earlier first, and each with itself."""
    by_array: dict[str, list[Access]] = {}
    for access in accesses:
        by_array.setdefault(access.array, []).append(access)
    for group in by_array.values():
        if {access.kind for access in group} not in ({"read"}, {"add"}):
            yield from itertools.combinations_with_replacement(group, 2)


def _equal_atoms(equations: list[tuple[Linear, Linear]]) -> set[Atom] | None:
    """The atoms that two accesses must agree on if each left side equals its right. None if that cannot be.

    With d for the difference between an atom's two values, an equation says sum(weight * d) + rest = 0.
    Where the other terms together stay smaller than a weight, its d is zero, as with the digits of a number.
    """
    equal: set[Atom] = set()
    while True:
        before = len(equal)
        for left, right in equations:
            steps, (low, high), divisor = _difference(left, right, equal)
            reach = sum(abs(weight) * atom.span for atom, weight in steps.items())
            if low > reach or high < -reach or (divisor and (left.constant - right.constant) % divisor):
                return None
            for atom, weight in steps.items():
                others = sum(abs(w) * other.span for other, w in steps.items() if other is not atom)
                if max(-low, high) + others < abs(weight):
                    equal.add(atom)
        if len(equal) == before:
            return equal
        divisions = [atom.division for atom in equal if atom.division is not None]
        quotients = {(d.dividend.key, d.divisor) for d in divisions if d.operator == "floordiv"}
        for operator, dividend, divisor in divisions:
            # Equal remainders mean equal dividends if the quotients are equal too, or if no two differ by the divisor.
            if operator == "mod" and ((dividend.key, divisor) in quotients or dividend.span < divisor):
                equations = [*equations, (dividend, dividend)]


def _difference(left: Linear, right: Linear, equal: set[Atom]) -> tuple[dict[Atom, int], tuple[float, float], int]:
    """`left - right` as the weights of the differences d, the range of the rest, and a divisor of all weights."""
    steps: dict[Atom, int] = {}
    ours, theirs = dict(left.weights), dict(right.weights)
    for atom in ours.keys() & theirs.keys():
        if atom in equal or not atom.span:
            ours[atom] -= theirs.pop(atom)
        elif ours[atom] == theirs[atom]:
            steps[atom], _ = ours.pop(atom), theirs.pop(atom)
    ours = {atom: weight for atom, weight in ours.items() if weight}
    (low, high), (least, most) = Linear(left.constant, ours).bounds, Linear(right.constant, theirs).bounds
    return steps, (low - most, high - least), math.gcd(*steps.values(), *ours.values(), *theirs.values())
