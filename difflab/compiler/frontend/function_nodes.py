"""A function's parameters, and what it returns.

A `return` that is certain to be the first hands on its value as it is. Any other assigns variables of the call's own.
"""

import ast
import math
from collections.abc import Callable
from typing import Any

from difflab.compiler.frontend import operations
from difflab.compiler.frontend.arrays import ArrayView
from difflab.compiler.frontend.assignment_nodes import convert
from difflab.compiler.frontend.calls import Call
from difflab.compiler.frontend.expressions import Expression, unwrap, wrap
from difflab.compiler.frontend.internals import Expr, is_number_type
from difflab.compiler.frontend.statement_nodes import exit_flags, leave, translate_block
from difflab.compiler.frontend.structures import copy_to_variables, is_numeric, items_of, map_leaves
from difflab.language import ti


def _definition(call: Call, node: ast.FunctionDef) -> None:
    tracer = call.tracer
    if call.exits:
        tracer.refuse("defines a function inside another. Make it a ti.func outside.", SyntaxError)
    for parameter, value in zip(call.func.arguments, call.argument_data, strict=True):
        call.create_variable(parameter.name, _passed(call, parameter.name, parameter.annotation, value))
    with exit_flags(call) as flags:
        translate_block(call, node.body)
    if call.result is not None:
        has_fallen_through = tracer.builder.negation(flags.is_skipping.read()[0])
        tracer.fault(has_fallen_through, f"calls {node.name}, which ended without a return. Add one.", TypeError)
    elif call.func.return_type:
        tracer.refuse(f"calls {node.name}, which has a return type and returns nothing. Return a value.", TypeError)


def _passed(call: Call, name: str, annotation: Any, value: Any) -> Any:
    """Arrays and templates go by reference, and all else by value."""
    if isinstance(annotation, ti.template):
        return value
    if isinstance(annotation, ti.types.ndarray_type.NdarrayType):
        if not isinstance(value, ArrayView):
            call.tracer.refuse(f"gives '{name}' what is no array. Pass one, or drop the annotation.", TypeError)
        annotation.check_matched(value.get_type(), name)
        return value
    return copy_to_variables(call.tracer, convert(call.tracer, value, annotation))


def _return(call: Call, node: ast.Return) -> None:
    tracer = call.tracer
    value = None if node.value is None else _as_annotated(call, call.translate(node.value))
    if call.has_result or tracer.scopes.current is not call.scope:
        if not call.has_result:
            call.result = map_leaves(tracer, lambda leaf: _declare_result(call, leaf), value)
        map_leaves(tracer, lambda held, leaf: _assign_result(call, held, leaf), call.result, value)
    else:
        call.result = value
    call.has_result = True
    for flags in call.exits:
        leave(tracer, flags)


def _as_annotated(call: Call, value: Any) -> Any:
    """Only numbers are converted, as in Taichi."""
    types = [own if is_number_type(own) else None for own in call.func.return_type or ()]
    if value is None or not any(own is not None for own in types):
        return value
    if len(types) == 1:
        return convert(call.tracer, value, types[0])
    items = items_of(call.tracer, value)
    if len(items) != len(types):
        call.tracer.refuse(f"returns {len(items)} values, and its annotation has {len(types)}. Change one.", TypeError)
    return tuple(convert(call.tracer, *pair) for pair in zip(items, types, strict=True))


def _declare_result(call: Call, value: Any) -> Any:
    """A variable like the value, which has been zero since the call began."""
    if not is_numeric(value):
        return value
    like = unwrap(value)
    zeros = [call.tracer.builder.constant(0, like.type)] * math.prod(like.shape)
    variable = call.tracer.declare(Expression(zeros, like.shape))
    variable.scope = call.scope
    return wrap(variable)


def _assign_result(call: Call, held: Any, value: Any) -> None:
    if isinstance(held, Expr) and is_numeric(value) and unwrap(value).shape == held.ptr.shape:
        given = unwrap(value)
        held.ptr.widen(operations.promoted(held.ptr.type, given.type))
        held.ptr.write(given.read())
    elif held is not value:
        problem = "returns another shape or kind of value than an earlier `return`. Give them all the same."
        call.tracer.refuse(problem, TypeError)


HANDLERS: dict[type[ast.AST], Callable[[Call, Any], Any]] = {ast.FunctionDef: _definition, ast.Return: _return}
