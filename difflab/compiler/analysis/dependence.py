"""The prover: whether two accesses can touch one element, from the linear forms of their indices.

It decides which loops get lanes and threads, and which arrays an adjoint needs as they were. Whatever it cannot prove
is taken to be false, which costs time and never changes a result.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from difflab.compiler.analysis.footprint import Access
from difflab.compiler.analysis.linear_forms import Atom, Linear, Valuation
from difflab.compiler.ir.nodes import Block, Loop

Equation = tuple[Linear, Linear]

_MOST_PAIRS = 20_000  # of accesses that one prover compares, which keeps it under a second


class Prover:
    def __init__(self, valuation: Valuation) -> None:
        self.valuation, self._budget = valuation, _MOST_PAIRS

    def may_meet(self, first: Access, second: Access, other: Valuation | None = None) -> bool:
        """At any time. `other` is the valuation of the second, if it is in another kernel."""
        if _are_apart(first, second):
            return False
        equations = self._equations(first, second, other or self.valuation)
        return equations is None or _equal_atoms(equations, None) is not None

    def may_collide(self, first: Access, second: Access, loop: Loop, scope: Block | None = None) -> bool:
        """In two different iterations of a loop around both.

        What is computed outside `scope`, by default the loop's body, is the same for both.
        """
        if _are_apart(first, second):
            return False
        equations = self._equations(first, second, self.valuation)
        if equations is None:
            return True
        equal = _equal_atoms(equations, scope or loop.body)
        if equal is None:
            return False
        counter = self.valuation.linear(loop.counter)
        return any(atom not in equal and _span(atom, scope or loop.body) for atom in counter.weights)

    def are_independent(
        self, accesses: Sequence[Access], loop: Loop, scope: Block | None = None, *, may_share_sums: bool = False
    ) -> bool:
        """Whether no iteration writes what another accesses. The accesses are to one memory, and within the loop.

        If they `may_share_sums`, several may add to an element that no other reads or assigns.
        """
        harmless = ("load", "accumulate") if may_share_sums else ("load",)
        for distinct in _coarse_then_fine(accesses):
            pairs = itertools.combinations_with_replacement(distinct, 2)
            if not any(
                self.may_collide(a, b, loop, scope) for a, b in pairs if a.kind != b.kind or a.kind not in harmless
            ):
                return True
        return False

    def overwritten_reads(self, accesses: Sequence[Access]) -> Iterator[tuple[Access, Access]]:
        """For each memory that has one: a read, and a write in the same kernel that may change its element later."""
        for own in by_memory(accesses).values():
            writes = [(place, access) for place, access in enumerate(own) if access.is_write]
            last_writes = {(write.indices, write.loops, write.view): (place, write) for place, write in writes}
            first_reads: dict[object, tuple[int, Access]] = {}
            for place, read in enumerate(own if writes else ()):
                if not read.is_write:
                    first_reads.setdefault((read.indices, read.loops, read.view), (place, read))
            for (read_place, read), (write_place, write) in itertools.product(
                first_reads.values(), last_writes.values()
            ):
                if self._may_overwrite(read, write, is_later=write_place > read_place):
                    yield read, write
                    break

    def _may_overwrite(self, read: Access, write: Access, is_later: bool) -> bool:
        """`is_later` if the write follows the read in the source."""
        if is_later:
            return self.may_meet(read, write)
        common = (loop for loop, other in zip(read.loops, write.loops, strict=False) if loop is other)
        return any(self.may_collide(read, write, loop) and not self._reads_behind(read, write, loop) for loop in common)

    def _reads_behind(self, read: Access, write: Access, loop: Loop) -> bool:
        """Whether the read is of what an earlier iteration wrote, as in `y[i] = y[i - 1]`."""
        counter = self.valuation.linear(loop.counter)
        for left, right in self._equations(read, write, self.valuation) or ():
            varying = [atom for atom in right.weights if atom.varies_in(loop.body)]
            if left.weights == right.weights and len(varying) == 1 and varying[0] in counter.weights:
                return (right.constant - left.constant) * right.weights[varying[0]] > 0 and not loop.is_reversed
        return False

    def _equations(self, first: Access, second: Access, other: Valuation) -> list[Equation] | None:
        """None if the indices cannot be compared."""
        self._budget -= 1
        if first.view != second.view or self._budget < 0:
            return None
        pairs = zip(first.indices, second.indices, strict=False)
        return [(self.valuation.linear(a), other.linear(b)) for a, b in pairs]


def by_memory(accesses: Iterable[Access]) -> dict[str, list[Access]]:
    found: dict[str, list[Access]] = {}
    for access in accesses:
        found.setdefault(access.memory, []).append(access)
    return found


def distinct(accesses: Iterable[Access]) -> list[Access]:
    """Without those that repeat an earlier one's indices and kind."""
    found: dict[object, Access] = {}
    for access in accesses:
        found.setdefault((access.memory, access.indices, access.kind, access.view), access)
    return list(found.values())


def _coarse_then_fine(accesses: Sequence[Access]) -> Iterator[list[Access]]:
    """The entries of a vector or matrix are first taken together, which mostly suffices, and spares most pairs."""
    rank = len(accesses[0].indices)
    while rank and all(len(a.indices) >= rank and a.indices[rank - 1].is_constant for a in accesses):
        rank -= 1
    if rank < len(accesses[0].indices):
        yield distinct(access._replace(indices=access.indices[:rank]) for access in accesses)
    yield distinct(accesses)


def _are_apart(first: Access, second: Access) -> bool:
    """By constant indices alone."""
    pairs = zip(first.indices, second.indices, strict=False)
    return first.view == second.view and any(a.is_constant and b.is_constant and a.detail != b.detail for a, b in pairs)


def _span(atom: Atom, scope: Block | None) -> float:
    """By how much an atom can differ between two accesses in `scope`, which None makes the whole launch."""
    varies = atom.block is not None if scope is None else atom.varies_in(scope)
    return atom.span if varies else 0


def _equal_atoms(equations: list[Equation], scope: Block | None) -> set[Atom] | None:
    """The atoms that two accesses must agree on if each left side equals its right. None if that cannot be.

    With d for the difference between an atom's two values, an equation says sum(weight * d) + rest = 0.
    Where the other terms together stay smaller than a weight, its d is zero, as with the digits of a number.
    """
    equal: set[Atom] = set()
    while True:
        known = len(equal)
        for left, right in equations:
            steps, (low, high), divisor = _difference(left, right, equal, scope)
            reach = sum(abs(weight) * atom.span for atom, weight in steps.items())
            if low > reach or high < -reach or (divisor and (left.constant - right.constant) % divisor):
                return None
            for atom, weight in steps.items():
                others = sum(abs(w) * other.span for other, w in steps.items() if other is not atom)
                if max(-low, high) + others < abs(weight):
                    equal.add(atom)
        if len(equal) == known:
            return equal
        divisions = [atom.division for atom in equal if atom.division is not None]
        quotients = {(d.dividend.key, d.divisor) for d in divisions if d.operator == "floordiv"}
        for operator, dividend, divisor in divisions:
            # Equal remainders mean equal dividends if the quotients are equal too, or if no two differ by the divisor.
            span = sum(abs(weight) * _span(atom, scope) for atom, weight in dividend.weights.items())
            if operator == "mod" and ((dividend.key, divisor) in quotients or span < divisor):
                equations = [*equations, (dividend, dividend)]


def _difference(
    left: Linear, right: Linear, equal: set[Atom], scope: Block | None
) -> tuple[dict[Atom, int], tuple[float, float], int]:
    """`left - right` as the weights of the differences d, the range of the rest, and a divisor of all weights."""
    steps: dict[Atom, int] = {}
    ours, theirs = dict(left.weights), dict(right.weights)
    for atom in ours.keys() & theirs.keys():
        if atom in equal or not _span(atom, scope):
            ours[atom] -= theirs.pop(atom)
        elif ours[atom] == theirs[atom]:
            steps[atom] = ours.pop(atom)
            del theirs[atom]
    ours = {atom: weight for atom, weight in ours.items() if weight}
    low, high = Linear(left.constant, ours).bounds
    least, most = Linear(right.constant, theirs).bounds
    return steps, (low - most, high - least), math.gcd(*steps.values(), *ours.values(), *theirs.values())
