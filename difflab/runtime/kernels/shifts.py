"""Finds the integer arguments that only move a kernel's accesses along, as the time `t` does in `x[t + 1, i]`.

All that the prover finds for one value of such a shift holds for the others, so their launches share a plan.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from difflab.compiler.analysis.linear_forms import Atom, Valuation
from difflab.compiler.ir.nodes import values_of
from difflab.compiler.pipeline import TracedCode

Axis = tuple[str, int]  # of the array with this name


class Shift(NamedTuple):
    period: int  # only values that differ by a multiple of it are alike: 2 for `x[t % 2, i]`, and mostly 1
    weights: Mapping[Axis, int]  # which it has in every index of those axes


def find_shifts(code: TracedCode, names: Iterable[str]) -> dict[str, Shift]:
    """Among the integer arguments with these names. No two of them move the same axis."""
    footprint = code.footprint
    valuation = footprint.valuation({})
    indices = {index for access in footprint.accesses for index in access.indices}
    for value in (*footprint.loops, *indices):
        valuation.linear(value)
    shifts: dict[str, Shift] = {}
    moved: set[Axis] = set()
    for name in names:
        arguments = [value for value in values_of(code.code, "argument") if value.detail == name]
        if not arguments:
            shifts[name] = Shift(1, {})
        elif len(arguments) == 1:
            (atom,) = valuation.linear(arguments[0]).weights
            period, weights = valuation.period(atom), _common_weights(code, valuation, atom)
            if period is not None and weights is not None and moved.isdisjoint(weights):
                shifts[name] = Shift(period, weights)
                moved.update(weights)
    return shifts


def _common_weights(code: TracedCode, valuation: Valuation, atom: Atom) -> dict[Axis, int] | None:
    """None if two indices of one axis differ in it."""
    weights: dict[Axis, int] = {}
    for access in code.footprint.accesses:
        for axis, index in enumerate(access.indices):
            weight = valuation.linear(index).weights.get(atom, 0)
            if weights.setdefault((access.memory, axis), weight) != weight:
                return None
    return {axis: weight for axis, weight in weights.items() if weight}
