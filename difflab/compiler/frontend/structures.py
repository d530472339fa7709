"""Tuples, lists, dicts and structs. They exist only while a kernel is traced: their numbers and vectors remain."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from difflab.compiler.frontend.arrays import ArrayView
from difflab.compiler.frontend.expressions import Expression, unwrap, wrap, wrap_value
from difflab.compiler.frontend.internals import Expr
from difflab.compiler.frontend.tracer import Tracer
from difflab.compiler.frontend.variables import Scope
from difflab.language import ti


class LocalList(list[Any]):
    """A list that a kernel has made. Only code that runs whenever its scope does may change its length."""

    def __init__(self, items: Iterable[Any], scope: Scope) -> None:
        super().__init__(items)
        self.scope = scope


def is_numeric(value: object) -> bool:
    """A number, vector or matrix: what a variable can hold."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf" and value.ndim <= 2
    return isinstance(value, Expr | int | float | ti.Matrix)


def map_leaves(tracer: Tracer, apply: Callable[..., Any], first: Any, *others: Any) -> Any:
    """A structure like the first. `apply` gets what each one has in the same place, where that is no structure."""
    if not isinstance(first, tuple | list | dict | ti.Struct) or any(_form(own) != _form(first) for own in others):
        return apply(first, *others)
    keys = range(len(first)) if isinstance(first, tuple | list) else _form(first)
    parts = {key: map_leaves(tracer, apply, first[key], *(other[key] for other in others)) for key in keys}
    if isinstance(first, ti.Struct):
        struct = ti.Struct({**dict.fromkeys(parts, 0), "__struct_methods": first.methods})
        struct.entries.update(parts)  # its constructor would copy them
        return struct
    if isinstance(first, list):
        return LocalList(parts.values(), tracer.scopes.current)
    return parts if isinstance(first, dict) else getattr(first, "_make", tuple)(parts.values())


def _form(value: Any) -> Any:
    """What two structures must share to be taken part by part."""
    if isinstance(value, tuple | list):
        return len(value)
    return value.entries.keys() if isinstance(value, ti.Struct) else value.keys() if isinstance(value, dict) else None


def copy_to_variables(tracer: Tracer, value: object) -> Any:
    """Its numbers and vectors in new variables. Anything else, as an array, a function or None, stays what it is."""
    return map_leaves(tracer, lambda leaf: wrap(tracer.declare(unwrap(leaf))) if is_numeric(leaf) else leaf, value)


def items_of(tracer: Tracer, value: Any) -> list[Any]:
    """What Python would get by iterating over it. A matrix gives its rows."""
    if isinstance(value, Expr) and value.ptr.shape:
        entries, (count, *row) = value.ptr.read(), value.ptr.shape
        if not row:
            return [wrap_value(entry) for entry in entries]
        return [wrap(Expression(entries[k * row[0] : (k + 1) * row[0]], (row[0],))) for k in range(count)]
    if isinstance(value, ArrayView):
        tracer.refuse("takes an array apart. Index it, or load it as a vector with [:].", TypeError)
    if isinstance(value, ti.Struct) or not isinstance(value, Iterable):
        tracer.refuse("takes apart what is no vector, tuple or list. Give it one.", TypeError)
    return value.to_list() if isinstance(value, ti.Matrix) else list(value)
