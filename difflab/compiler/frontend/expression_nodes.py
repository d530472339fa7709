"""Expressions as Python evaluates them: from left to right, and no further than `and`, `or` and `if else` need."""

import ast
import functools
import importlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from difflab.compiler.frontend import operations, vectors
from difflab.compiler.frontend.arrays import WHOLE_ARRAY, ArrayView
from difflab.compiler.frontend.calls import Call
from difflab.compiler.frontend.expressions import Expression, unwrap, wrap
from difflab.compiler.frontend.internals import Expr, ops
from difflab.compiler.frontend.structures import items_of, map_leaves
from difflab.compiler.frontend.tracer import Tracer
from difflab.compiler.ir.nodes import BOOL, Value
from difflab.language import ti

_BINARY: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.BitAnd: operator.and_,
    ast.MatMult: operator.matmul,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_STATIC_ONLY: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}


def truth(tracer: Tracer, condition: object) -> Value | bool:
    """A bool if it is known while tracing."""
    _check_is_no_array(tracer, condition)
    if not isinstance(condition, Expr | ti.Matrix):
        return bool(condition)
    expression = unwrap(condition)
    if expression.shape:
        tracer.refuse(
            "tests a whole vector or matrix. Use all(...) or any(...), or ti.select for each entry.", TypeError
        )
    value = tracer.builder.cast(expression.read()[0], BOOL)
    return bool(value.detail) if value.is_constant else value


def _check_is_no_array(tracer: Tracer, *operands: object) -> None:
    if any(isinstance(operand, ArrayView) for operand in operands):
        tracer.refuse(f"uses {WHOLE_ARRAY}", TypeError)


def _as_named(value: Any, node: ast.Name | ast.Attribute | ast.Subscript) -> Any:
    """A location is read where the source names it, unless it is the target."""
    if isinstance(value, Expr) and value.ptr.is_assignable and isinstance(node.ctx, ast.Load):
        return wrap(value.ptr.snapshot())
    return value


def _name(call: Call, node: ast.Name) -> Any:
    return _as_named(call.get_var_by_name(node.id), node)


def _attribute(call: Call, node: ast.Attribute) -> Any:
    tracer, owner, name = call.tracer, call.translate(node.value), node.attr
    vars(node).pop("caller", None)
    if isinstance(owner, Expr) and not hasattr(owner, name):
        if name not in ti.Matrix._swizzle_to_keygroup:
            methods = importlib.import_module("taichi.lang.matrix_ops")
            if not hasattr(methods, name) or not owner.ptr.shape:
                tracer.refuse(f"takes .{name} of a value of shape {owner.ptr.shape}, which has none.", AttributeError)
            vars(node)["caller"] = owner  # the method's first argument
            return getattr(methods, name)
        offsets = [ti.Matrix._swizzle_to_keygroup[name].index(letter) for letter in name]
        if len(owner.ptr.shape) != 1 or max(offsets) >= owner.ptr.shape[0]:
            tracer.refuse(f"takes .{name} of a value of shape {owner.ptr.shape}, which has none.", AttributeError)
        return wrap(owner.ptr.part(tracer.builder, offsets, (len(name),) if len(name) > 1 else ()))
    value = getattr(owner, name)
    if isinstance(value, ArrayView):
        is_number = len(value.indices) == len(value.array.sizes)
        return _as_named(wrap(value.elements()), node) if is_number else value
    return _as_named(value, node) if isinstance(value, Expr) else tracer.outside.attribute(owner, name, value)


def _subscript(call: Call, node: ast.Subscript) -> Any:
    tracer = call.tracer
    vars(node.value)["is_subscripted"] = True
    whole, index = call.translate(node.value), call.translate(node.slice)
    indices = index if isinstance(index, tuple) else (index,)
    if isinstance(whole, ArrayView) and whole.indices and any(isinstance(part, slice) for part in indices):
        whole = whole.load()
    if isinstance(whole, ArrayView):
        view = whole.select(indices)
        has_more = getattr(node, "is_subscripted", False) and 0 < len(view.indices) < len(view.array.sizes)
        return view if has_more else _as_named(wrap(view.elements()), node)
    if isinstance(whole, ti.Field | ti.Ndarray):
        tracer.refuse("uses a Taichi field, which torch cannot see. Pass a tensor as an ndarray argument.")
    is_indexed_at_run_time = any(isinstance(part, Expr) for part in indices)
    if isinstance(whole, Expr | int | float) or (isinstance(whole, ti.Matrix) and is_indexed_at_run_time):
        return wrap(vectors.subscript(tracer, unwrap(whole), indices))
    if is_indexed_at_run_time:
        kind = "list" if isinstance(whole, list) else type(whole).__name__
        problem = f"indexes a Python {kind} at run time. Make it a ti.Vector, or loop with ti.static."
        tracer.refuse(problem, TypeError)
    value = whole[index]
    return _as_named(value, node) if isinstance(value, Expr) else tracer.outside.item(whole, index, value)


def translate_each(call: Call, nodes: Sequence[ast.expr]) -> list[Any]:
    """With `*` taken apart."""
    values = []
    for node in nodes:
        value = call.translate(node)
        values += items_of(call.tracer, value) if isinstance(node, ast.Starred) else [value]
    return values


def apply_operator(tracer: Tracer, op: ast.AST, left: Any, right: Any) -> Any:
    _check_is_no_array(tracer, left, right)
    is_traced = isinstance(left, Expr) or isinstance(right, Expr)
    if type(op) in _STATIC_ONLY:
        items = right if isinstance(right, tuple | list) else ()
        if isinstance(op, ast.In | ast.NotIn) and (is_traced or any(isinstance(item, Expr) for item in items)):
            tracer.refuse("tests with `in` at run time. Compare with == and `or`.", TypeError)
        return _STATIC_ONLY[type(op)](left, right)
    if is_traced:  # NumPy would take the other for an object, and give an array of expressions
        left, right = (wrap(unwrap(side)) if isinstance(side, np.ndarray) else side for side in (left, right))
    if isinstance(op, ast.MatMult) and is_traced:
        return wrap(vectors.matrix_product(tracer, unwrap(left), unwrap(right)))
    return _BINARY[type(op)](left, right)


def _binary(call: Call, node: ast.BinOp) -> Any:
    return apply_operator(call.tracer, node.op, call.translate(node.left), call.translate(node.right))


def _unary(call: Call, node: ast.UnaryOp) -> Any:
    operand = call.translate(node.operand)
    _check_is_no_array(call.tracer, operand)
    if isinstance(node.op, ast.Not):
        return ops.logical_not(operand) if isinstance(operand, Expr | ti.Matrix) else not operand
    return operand if isinstance(node.op, ast.UAdd) else -operand if isinstance(node.op, ast.USub) else ~operand


def _compare(call: Call, node: ast.Compare) -> Any:
    def rest(left: Any, ops: Sequence[ast.cmpop], comparators: Sequence[ast.expr]) -> Any:
        right = call.translate(comparators[0])
        result = apply_operator(call.tracer, ops[0], left, right)
        if len(ops) == 1:
            return result
        return _short_circuit(call.tracer, result, True, lambda: rest(right, ops[1:], comparators[1:]))

    return rest(call.translate(node.left), node.ops, node.comparators)


def _boolean(call: Call, node: ast.BoolOp) -> Any:
    def rest(operands: Sequence[ast.expr]) -> Any:
        first = call.translate(operands[0])
        if len(operands) == 1:
            return first
        return _short_circuit(call.tracer, first, isinstance(node.op, ast.And), lambda: rest(operands[1:]))

    return rest(node.values)


def _short_circuit(tracer: Tracer, left: Any, is_and: bool, right: Callable[[], Any]) -> Any:
    if isinstance(left, Expr) and left.ptr.shape:  # entry by entry, as in Taichi
        return (ops.logical_and if is_and else ops.logical_or)(left, right())
    sides = right, lambda: left
    return _either(tracer, left, *(sides if is_and else reversed(sides)))


def _conditional(call: Call, node: ast.IfExp) -> Any:
    sides = (functools.partial(call.translate, side) for side in (node.body, node.orelse))
    return _either(call.tracer, call.translate(node.test), *sides)


def _either(tracer: Tracer, test: object, *sides: Callable[[], Any]) -> Any:
    condition = truth(tracer, test)
    if isinstance(condition, bool):
        return sides[not condition]()
    yes, no = tracer.scopes.branch(condition, *sides)
    return map_leaves(tracer, functools.partial(_merged, tracer, condition), yes, no)


def _merged(tracer: Tracer, condition: Value, yes: Any, no: Any) -> Any:
    if yes is no:
        return yes
    _check_is_no_array(tracer, yes, no)
    if yes is None or no is None:  # calls that are made for what they do
        return None
    select = functools.partial(operations.select, tracer.builder)
    return wrap(tracer.each(select, Expression([condition]), unwrap(yes), unwrap(no)))


HANDLERS: dict[type[ast.AST], Callable[[Call, Any], Any]] = {
    ast.Name: _name,
    ast.Attribute: _attribute,
    ast.Subscript: _subscript,
    ast.Tuple: lambda call, node: tuple(translate_each(call, node.elts)),
    ast.List: lambda call, node: translate_each(call, node.elts),
    ast.BinOp: _binary,
    ast.UnaryOp: _unary,
    ast.Compare: _compare,
    ast.BoolOp: _boolean,
    ast.IfExp: _conditional,
}
