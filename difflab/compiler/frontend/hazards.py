"""Constructs for which Taichi generates a wrong adjoint, or none, each with its safe form."""

import ast
from typing import Any

from difflab.compiler.frontend import internals, source
from difflab.compiler.frontend.internals.observing import Site
from difflab.language import ti

INNER_LOOP = (
    "is a run-time inner loop, whose adjoint Taichi gets wrong. Unroll it with ti.static(range(n)), "
    "or make each of its iterations an element of the outer loop"
)
WHILE = "has no adjoint. Run a fixed number of rounds with ti.static(range(n))"
BREAK = "has no adjoint. Put the rest of the loop's body under an `if`"
BESIDE_LOOP = (
    "stands beside a loop, where only a variable that is set once can be differentiated. "
    "Keep it inside a top-level loop, such as `for _ in range(1):`"
)

_CALLS = {
    "atomic_min": "is differentiated as a sum. Reduce with torch.amin",
    "atomic_max": "is differentiated as a sum. Reduce with torch.amax",
    "atomic_mul": "has no adjoint. Reduce with torch.prod",
    "random": "has no adjoint. Draw the numbers with torch and pass them in",
    "randn": "has no adjoint. Draw the numbers with torch and pass them in",
    "tan": "has no adjoint. Write ti.sin(x) / ti.cos(x)",
    "round": "has no adjoint. Write ti.floor(x + 0.5)",
    "svd": "has a wrong adjoint at diagonal matrices, and none in 3-D. Use ti.polar_decompose in 2-D",
    "sym_eig": "has a wrong adjoint. Use torch.linalg.eigh",
}
_COMPONENT = "adds to one component of an element, which has no adjoint. Add a whole vector"


def message(place: str, problem: str) -> str:
    return f"{place} {problem}, or give it an adjoint of its own."


def of_call(site: Site, function: Any) -> str | None:
    if function is ti.polar_decompose and internals.shape_of(site.result(site.node.args[0])) != (2, 2):
        return "has no adjoint in 3-D. Use torch.linalg.svd"
    if function is ti.raw_mod and any(
        internals.is_expression(x) and internals.is_float(x) for x in map(site.result, site.node.args)
    ):
        return "has no adjoint for floats. Write x % y"
    return next((problem for name, problem in _CALLS.items() if function is getattr(ti, name)), None)


def _of_target(site: Site, target: ast.expr, in_memory: bool) -> str | None:
    chain = source.chain(target)
    if in_memory:
        return _COMPONENT if internals.is_array(site.result(chain[-1])) and len(chain) > 2 else None
    root, index = site.result(chain[-1]), site.result(target.slice) if isinstance(target, ast.Subscript) else None
    is_moving = any(map(internals.is_expression, index if isinstance(index, tuple) else [index]))
    if is_moving and not (internals.is_expression(root) and internals.is_integer(root)):
        return "writes to a local vector at a run-time index. Loop over ti.static(range(n))"
    return None


def of_write(site: Site, target: ast.expr, in_memory: bool) -> str | None:
    """For an assignment, plain or augmented, that has been translated."""
    operator = getattr(site.node, "op", None)
    if in_memory and operator is None:
        return None
    if in_memory and not isinstance(operator, ast.Add | ast.Sub):
        return "has no adjoint in this form. Write it out, as in `y[i] = y[i] * factor`"
    value = site.node.value
    for whole in getattr(site.node, "targets", ()) if isinstance(value, ast.Tuple) else ():
        value = dict(zip(getattr(whole, "elts", ()), site.node.value.elts, strict=False)).get(target, value)
    return of_update(site, target, in_memory, value, operator)


def of_update(site: Site, target: ast.expr, in_memory: bool, value: ast.expr, operator: object) -> str | None:
    """For any write of `value`, by a statement or an atomic call. A local keeps the type of its first value."""
    variable, held = source.chain(target)[-1], site.result(target)
    if isinstance(variable, ast.Name) and not in_memory and internals.is_expression(held):
        is_own = variable is target and variable.id in _names_in(value)
        if internals.is_truth(held) and isinstance(operator or getattr(value, "op", None), ast.Add | ast.Sub):
            return f"counts in '{variable.id}', which began as a comparison and has one bit. Start it with int(...)"
        is_cut = internals.is_integer(held) and _has_fraction(site, value)
        if is_cut and (operator is not None or is_own or not _is_index(variable.id, site.function)):
            return f"adds floats to the integer '{variable.id}', which drops them. Start it as 0.0, or use int(...)"
    return _of_target(site, target, in_memory)


def _names_in(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _has_fraction(site: Site, node: ast.expr) -> bool:
    """Whether it may, for all that its source shows."""
    if not internals.is_expression(value := site.result(node)):
        return isinstance(value, float) and not value.is_integer()
    match node:
        case _ if not internals.is_float(value):
            return False
        case ast.Call(func=function):
            return ast.unparse(function).rpartition(".")[2] not in ("floor", "ceil", "round", "sign")
        case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult(), left=left, right=right):
            return _has_fraction(site, left) or _has_fraction(site, right)
    return not isinstance(getattr(node, "op", None), ast.FloorDiv)


def _is_index(name: str, function: ast.AST) -> bool:
    """Whether it stands in an index or a range somewhere, and so is meant to be cut."""
    indices = [node.slice for node in ast.walk(function) if isinstance(node, ast.Subscript)]
    ranges = [node.iter for node in ast.walk(function) if isinstance(node, ast.For)]
    return any(name in _names_in(node) for node in (*indices, *ranges))
