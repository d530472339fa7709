"""Kernel functions with torch's gradient at their kinks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from difflab.compiler.frontend import internals
from difflab.language import Value, func, ti


@func
def norm(vector: Value) -> Value:
    """The length of a vector. Exact, with gradient 0 at the origin."""
    squared = vector.norm_sqr()
    at_origin = squared == 0
    return ti.select(at_origin, 0, ti.sqrt(ti.select(at_origin, 1, squared)))


@internals.inlined
def minimum(*values: Any) -> Any:
    """The smallest argument, entry by entry, or the smallest entry of one vector. Ties share the gradient evenly."""
    return _extreme(ti.min, values)


@internals.inlined
def maximum(*values: Any) -> Any:
    """The largest argument, entry by entry, or the largest entry of one vector. Ties share the gradient evenly."""
    return _extreme(ti.max, values)


@internals.inlined
def clamp(x: Any, low: Any, high: Any) -> Any:
    """`x` limited to `low..high`, entry by entry. On a bound, `x` and the bound each get half the gradient."""
    return minimum(maximum(x, low), high)


def _extreme(pick: Callable[[Any, Any], Any], arguments: Sequence[Any]) -> Any:
    values = internals.entries_of(arguments[0]) if len(arguments) == 1 else [*map(internals.expression, arguments)]
    best = functools.reduce(pick, values)
    if len(values) <= 2 or best.element_type() not in (ti.f32, ti.f64):
        return best
    ties = [value == best for value in values]
    total = sum(ti.select(tie, value, 0) for tie, value in zip(ties, values, strict=True))
    return total / sum(ti.cast(tie, ti.i32) for tie in ties)
