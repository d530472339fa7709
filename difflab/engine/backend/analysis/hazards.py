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
    if is_cut and isinstance(target, ast.Name) and not in_memory:
        uses = (node for node in ast.walk(site.node.value) if isinstance(node, ast.Name) and node.id == target.id)
        if operator is not None or any(uses):
            return f"adds floats to the integer '{target.id}', which drops them. Start it as 0.0, or use int(...)"
    return of_atomic(site, target, in_memory)
