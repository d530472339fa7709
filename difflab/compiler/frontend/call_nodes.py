"""Calls, and Python's built-in functions where Taichi lacks them or gives them another meaning."""

import ast
import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from difflab.compiler.frontend.arrays import ArrayView
from difflab.compiler.frontend.calls import Call, Transformer
from difflab.compiler.frontend.expression_nodes import translate_each
from difflab.compiler.frontend.expressions import unwrap
from difflab.compiler.frontend.internals import Expr, entries_of, impl, ops
from difflab.compiler.frontend.structures import LocalList, copy_to_variables, is_numeric, items_of
from difflab.compiler.frontend.tracer import Tracer
from difflab.compiler.ir.nodes import is_float
from difflab.language import ti

_READS_A_LIST = ("copy", "count", "index")


def _call(call: Call, node: ast.Call) -> Any:
    tracer, function = call.tracer, call.translate(node.func)
    is_static = function is ti.static or function is ti.static_assert
    with call.static_scope_guard() if is_static else contextlib.nullcontext():
        arguments, keywords = translate_each(call, node.args), dict[str, Any]()
        for keyword in node.keywords:
            keywords |= call.translate(keyword)
    owner = getattr(function, "__self__", None)
    if function is ti.Matrix or function is ti.Vector:
        return ti.lang.matrix.make_matrix(*arguments, **keywords)
    if function is super and not arguments:
        return super(call.get_var_by_name("__class__"), call.argument_data[0])
    if isinstance(owner, str) and function.__name__ == "format":
        return impl.ti_format(*Transformer.canonicalize_formatted_string(owner, *arguments, **keywords))
    if isinstance(owner, LocalList) and function.__name__ not in _READS_A_LIST:
        if owner.scope is not tracer.scopes.current:
            tracer.refuse("changes a list in a loop or branch that is decided at run time. Use a ti.Vector.", TypeError)
        return function(*(copy_to_variables(tracer, own) if not isinstance(own, int) else own for own in arguments))
    if id(function) in _BUILT_INS:
        return _BUILT_INS[id(function)](tracer, *arguments, **keywords)
    if "caller" in vars(node.func):  # a method of a vector or matrix
        return function(vars(node.func)["caller"], *arguments, **keywords)
    if hasattr(function, "_is_taichi_function"):
        return function(*arguments, **keywords)
    for value in (owner, *arguments):
        if isinstance(value, Tensor):  # as in `float(tensor)`
            tracer.outside.watch_contents(value)
    for translate_special in (Transformer.build_call_if_is_builtin, Transformer.build_call_if_is_type):
        if translate_special(call, node, arguments, keywords):
            return vars(node)["ptr"]
    return _call_python(call, node, function, arguments, keywords)


def _call_python(call: Call, node: ast.Call, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    """It runs now, once. Taichi's own functions, and any that use only operators, build expressions as they do."""
    tracer, given = call.tracer, [*arguments, *keywords.values()]
    module = getattr(function, "__module__", None) or type(function).__module__
    if module not in ("builtins", "math"):
        Transformer.warn_if_is_external_func(call, node)
    try:
        result = function(*arguments, **keywords)
    except TypeError:
        if isinstance(function, np.ufunc) and any(isinstance(value, Expr) for value in given):
            tracer.refuse("gives NumPy a value that is known only at run time. Use ti.sin and the like.", TypeError)
        raise
    if not module.startswith("taichi."):
        tracer.outside.follow_call(function, given)
    return result


def _static(tracer: Tracer, *values: Any) -> Any:
    if any(isinstance(value, Expr) and not value.ptr.shape for value in values):
        tracer.refuse("has a value that is known only at run time. Drop ti.static, or pass a ti.template().", TypeError)
    return values[0] if len(values) == 1 else list(values)


def _extreme(pick: Callable[..., Any], tracer: Tracer, *values: Any) -> Any:
    """Of one vector or sequence, it is the extreme of its items."""
    is_single_number = len(values) == 1 and is_numeric(values[0]) and not unwrap(values[0]).shape
    return pick(*(items_of(tracer, values[0]) if len(values) == 1 and not is_single_number else values))


def _truth_of_items(join: Callable[[Any, Any], Any], of_none: bool, tracer: Tracer, value: Any) -> Any:
    items = entries_of(value) if isinstance(value, Expr) else items_of(tracer, value)
    return functools.reduce(join, (item != 0 for item in items), of_none)


def _length(tracer: Tracer, value: Any) -> Any:
    if isinstance(value, ArrayView) and value.shape:
        return value.shape[0]
    return len(items_of(tracer, value)) if isinstance(value, Expr | ArrayView) else len(value)


def _round(tracer: Tracer, number: Any, ndigits: int | None = None) -> Any:
    """An integer, and the even one at a tie."""
    if not isinstance(number, Expr):
        return round(number, ndigits)
    if ndigits is not None:
        tracer.refuse("rounds to decimal places. Write ti.round(x * 100) / 100.", TypeError)
    if not is_float(number.ptr.type):
        return number
    nearest = ops.round(number)
    return ops.cast(ops.select(abs(nearest - number) == 0.5, 2 * ops.round(number / 2), nearest), int)


def _unit_vector(tracer: Tracer, n: int, i: Any, dt: object = None) -> Any:
    if not isinstance(i, Expr):
        return ti.Vector.unit(n, i, dt)
    return ti.lang.matrix.make_matrix([i == axis for axis in range(n)], int if dt is None else dt)


def _over_items(function: Callable[..., Any], tracer: Tracer, *arguments: Any, **keywords: Any) -> Any:
    """A function of sequences, which may be vectors."""
    count = len(arguments) if function is zip else 1
    sequences = (items_of(tracer, own) if isinstance(own, Expr | ArrayView) else own for own in arguments[:count])
    return function(*sequences, *arguments[count:], **keywords)


_BUILT_INS: dict[int, Callable[..., Any]] = {
    id(ti.static): _static,
    id(ti.Vector.unit): _unit_vector,
    id(min): functools.partial(_extreme, ops.min),
    id(max): functools.partial(_extreme, ops.max),
    id(any): functools.partial(_truth_of_items, operator.or_, False),
    id(all): functools.partial(_truth_of_items, operator.and_, True),
    id(len): _length,
    id(round): _round,
    id(divmod): lambda tracer, x, y: (x // y, x % y),
    **{id(own): functools.partial(_over_items, own) for own in (sum, zip, enumerate, reversed, list, tuple)},
}

HANDLERS: dict[type[ast.AST], Callable[[Call, Any], Any]] = {ast.Call: _call}
