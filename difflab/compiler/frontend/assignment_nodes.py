"""Assignments. A number, vector, matrix or struct is copied, as in Taichi. A name may stand for anything else."""

import ast
from collections.abc import Callable, Iterator
from typing import Any

from difflab.compiler.frontend.arrays import ArrayView
from difflab.compiler.frontend.calls import Call
from difflab.compiler.frontend.expression_nodes import apply_operator
from difflab.compiler.frontend.expressions import Snapshot, unwrap, wrap
from difflab.compiler.frontend.internals import Expr, is_number_type, ops
from difflab.compiler.frontend.structures import copy_to_variables, is_numeric, items_of, map_leaves
from difflab.compiler.frontend.tracer import Tracer
from difflab.language import ti


def unpack(tracer: Tracer, target: ast.expr, value: Any) -> Iterator[tuple[ast.expr, Any]]:
    """Each name, item or attribute in a target, with its part of the value."""
    if not isinstance(target, ast.Tuple | ast.List):
        yield target, value
        return
    parts, items = list(target.elts), items_of(tracer, value)
    for start, part in enumerate(parts):
        if isinstance(part, ast.Starred) and len(items) >= len(parts) - 1:
            rest = slice(start, start + len(items) - len(parts) + 1)
            parts[start], items[rest] = part.value, [items[rest]]
    if len(items) != len(parts):
        tracer.refuse(f"has {len(parts)} targets for {len(items)} values. Give each value one.")
    for part, item in zip(parts, items, strict=True):
        yield from unpack(tracer, part, item)


def bind_names(call: Call, target: ast.expr, value: Any) -> None:
    """With no copy, as `ti.static` and an unrolled loop do."""
    for name, part in unpack(call.tracer, target, value):
        if not isinstance(name, ast.Name):
            call.tracer.refuse("gives a static value to an item or attribute. Give it to a name.", SyntaxError)
        call.create_variable(name.id, part)


def convert(tracer: Tracer, value: Any, annotation: object) -> Any:
    """A value as what its annotation says. A vector or matrix keeps the type of its entries, as in Taichi."""
    if is_number_type(annotation):
        return ops.cast(wrap(unwrap(value)), annotation)
    if isinstance(annotation, ti.lang.matrix.MatrixType):
        shape, wanted = unwrap(value).shape, annotation.get_shape()
        if len(shape) != len(wanted) or any(size not in (None, own) for size, own in zip(wanted, shape, strict=True)):
            tracer.refuse(f"has a value of shape {shape} for an annotation of shape {wanted}. Change one.", TypeError)
        return wrap(unwrap(value))
    return value


def _assign_to(call: Call, target: ast.expr, value: Any) -> None:
    tracer = call.tracer
    if isinstance(target, ast.Name) and not call.is_var_declared(target.id):
        call.create_variable(target.id, copy_to_variables(tracer, value))
        return
    held = call.translate(target)
    if (
        not isinstance(target, ast.Name)
        or _can_hold(held, value)
        or (_is_location(held) and call.is_reference(target.id))
    ):
        _write(tracer, held, value)
    elif not call.rebind(target.id, copy_to_variables(tracer, value)) and target.id in call.source.read_names:
        tracer.refuse(
            f"gives '{target.id}' another shape or kind of value, in a loop or branch that is decided at run time. "
            "Start it with one like this, such as 0.0 or ti.Vector([0.0, 0.0]), or use another name."
        )


def _is_location(held: object) -> bool:
    return isinstance(held, ArrayView | ti.Struct) or (isinstance(held, Expr) and held.ptr.is_assignable)


def _can_hold(held: Any, value: Any) -> bool:
    if isinstance(held, tuple | list):  # of variables, and not of arrays or of other variables' values
        if not isinstance(value, tuple | list) or len(held) != len(value):
            return False
        is_own = (not isinstance(getattr(part, "ptr", part), ArrayView | Snapshot) for part in held)
        return all(is_own) and all(map(_can_hold, held, value))
    if isinstance(held, ti.Struct):
        return isinstance(value, ti.Struct | dict)
    if not _is_location(held) or not _is_tensor_like(value):
        return False
    return isinstance(held, ArrayView) or unwrap(value).shape in ((), held.ptr.shape)


def _is_tensor_like(value: object) -> bool:
    """Taichi takes numbers in lists or tuples for a vector or matrix."""
    if not isinstance(value, tuple | list):
        return is_numeric(value)
    return all(_is_tensor_like(item) and not (isinstance(item, Expr) and item.ptr.shape) for item in value)


def _write(tracer: Tracer, held: Any, value: Any) -> None:
    def write_leaf(place: Any, part: Any) -> None:
        _check_is_location(tracer, place)
        place._assign(part if isinstance(place, ti.Struct) else wrap(unwrap(part)))

    map_leaves(tracer, write_leaf, held, value)


def _check_is_location(tracer: Tracer, target: object) -> None:
    if not _is_location(target):
        tracer.refuse("changes a Python value, or a result that no variable holds. Copy it to a variable first.")


def _assign(call: Call, node: ast.Assign) -> None:
    tracer, value = call.tracer, call.translate(node.value)
    if call.wrapper_of(node.value) == "static":
        for target in node.targets:
            bind_names(call, target, value)
        return
    if not isinstance(value, Expr):  # as it is before any of its parts is assigned
        value = map_leaves(tracer, lambda leaf: wrap(leaf.ptr.frozen()) if isinstance(leaf, Expr) else leaf, value)
    for target in node.targets:
        for part, item in unpack(tracer, target, value):
            _assign_to(call, part, item)


def _annotated(call: Call, node: ast.AnnAssign) -> None:
    if node.value is not None:
        value = call.translate(node.value)
        _assign_to(call, node.target, convert(call.tracer, value, call.translate(node.annotation)))


def _named(call: Call, node: ast.NamedExpr) -> Any:
    value = call.translate(node.value)
    _assign_to(call, node.target, value)
    return wrap(value.ptr.frozen()) if isinstance(value, Expr) else value


def _augmented(call: Call, node: ast.AugAssign) -> None:
    tracer, held, value = call.tracer, call.translate(node.target), call.translate(node.value)
    is_local = isinstance(node.target, ast.Name) and call.is_var_declared(node.target.id)
    if isinstance(held, ArrayView):
        held = wrap(held.elements())
    elif is_local and not (isinstance(held, Expr) and _can_hold(held, value)):
        _assign_to(call, node.target, apply_operator(tracer, node.op, held, value))
        return
    _check_is_location(tracer, held)
    if isinstance(node.op, ast.MatMult) or isinstance(held, ti.Struct):
        _write(tracer, held, apply_operator(tracer, node.op, held, value))
    else:
        held._augassign(wrap(unwrap(value)), type(node.op).__name__)


HANDLERS: dict[type[ast.AST], Callable[[Call, Any], Any]] = {
    ast.Assign: _assign,
    ast.AnnAssign: _annotated,
    ast.NamedExpr: _named,
    ast.AugAssign: _augmented,
}
