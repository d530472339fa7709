"""Constructs for which Taichi generates a wrong adjoint, or none, each with its safe form."""

import ast
from typing import Any

from difflab.engine.backend import internals
from difflab.engine.backend.analysis import source
from difflab.engine.backend.internals.observing import Site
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


def of_atomic(site: Site, target: ast.expr, in_memory: bool) -> str | None:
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
    operator, value = getattr(site.node, "op", None), site.result(site.node.value)
    if in_memory and operator is None:
        return None
    if in_memory and not isinstance(operator, ast.Add | ast.Sub):
        return "has no adjoint in this form. Write it out, as in `y[i] = y[i] * factor`"
    is_cut = internals.is_integer(site.result(target)) and internals.is_expression(value) and internals.is_float(value)
    variable = source.chain(target)[-1]
    if is_cut and isinstance(variable, ast.Name) and not in_memory:
        is_sum = operator is not None or (variable is target and variable.id in _names_in(site.node.value))
        if is_sum or not (_is_rounded(site.node.value) or _may_index(variable.id, site.function)):
            return f"adds floats to the integer '{variable.id}', which drops them. Start it as 0.0, or use int(...)"
    return of_atomic(site, target, in_memory)


def _names_in(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _is_rounded(value: ast.expr) -> bool:
    if isinstance(value, ast.Call):
        return ast.unparse(value.func).rpartition(".")[2] in ("floor", "ceil", "round")
    return isinstance(value, ast.BinOp) and isinstance(value.op, ast.FloorDiv)


def _may_index(name: str, function: ast.AST) -> bool:
    """Whether it stands in an index, or is passed to a plain name such as `range`. Then it is meant to be cut."""
    indices = [node.slice for node in ast.walk(function) if isinstance(node, ast.Subscript)]
    calls = [node for node in ast.walk(function) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]
    passed = [given for call in calls if ast.unparse(call.func) not in ("abs", "min", "max") for given in call.args]
    return any(name in _names_in(node) for node in (*indices, *passed))
