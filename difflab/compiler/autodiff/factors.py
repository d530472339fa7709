"""Refuses the one gradient of a decomposition that cannot be known.

Where two singular values meet, the gradient of U f(Σ) Vᵀ needs the slope of f. An adjoint finds it if f is in its own
kernel (see `frontend/decompositions.py`). It cannot if the kernel stores the factors, and other code combines them.
"""

import functools
from collections.abc import Container, Mapping, Sequence

from difflab.compiler.autodiff.activity import dependants, users_on_the_way_to, written_floats
from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.nodes import BOOL, Array, Block, Value


def is_stored_apart(factors: Value, code: Block, differentiated: Container[Array]) -> bool:
    """Whether the kernel stores something that depends on U alone, or on V alone."""
    written = written_floats(code, differentiated)
    users = users_on_the_way_to(code, written)
    values, left, right = (dependants(group, users) for group in _groups(factors))
    return any(value not in values and (value in left) != (value in right) for value in written)


def refuse_where_values_meet(b: Builder, factors: Value, do_meet: Value, adjoints: Mapping[Value, Value]) -> None:
    """If a gradient arrives both for the values and for the vectors."""

    def has_gradient(group: Sequence[Value]) -> Value:
        tests = (b.op("ne", adjoints[value], 0) for value in group if value in adjoints)
        return functools.reduce(functools.partial(b.op, "or"), tests, b.constant(0, BOOL))

    values, left, right = _groups(factors)
    b.fault(b.op("and", do_meet, b.op("and", has_gradient(values), has_gradient([*left, *right]))), factors.detail)


def _groups(factors: Value) -> list[list[Value]]:
    entries = factors.args[1:]
    size = len(entries) // 3
    return [[value for value in entries[k * size : (k + 1) * size] if not value.is_constant] for k in range(3)]
