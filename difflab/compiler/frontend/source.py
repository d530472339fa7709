"""Where Taichi is in a kernel's source while it translates it, and what the source around there says."""

import ast
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from difflab.compiler.frontend import internals
from difflab.compiler.frontend.internals.observing import Site
from difflab.language import ti

_TAICHI = str(Path(ti.__file__).parent)


class Position:
    """The nodes that are being translated, the outermost first, through every inlined call."""

    def __init__(self) -> None:
        self._sites: list[Site] = []
        self._places: dict[tuple[object, ...], str] = {}

    @contextlib.contextmanager
    def at(self, site: Site) -> Iterator[None]:
        self._sites.append(site)
        yield
        self._sites.pop()

    @property
    def site(self) -> Site | None:
        return self._sites[-1] if self._sites else None

    @property
    def is_in_loop_header(self) -> bool:
        """Whether Taichi itself is working out a loop's indices."""
        return self.site is not None and isinstance(self.site.node, ast.For)

    def place(self) -> str:
        """The innermost of the user's own, to start a message with."""
        site = next(site for site in reversed(self._sites) if not site.file.startswith(_TAICHI))
        key = site.file, site.line, site.node.col_offset, site.node.end_col_offset
        if key not in self._places:
            self._places[key] = f"{site.file}, line {site.line}: `{ast.unparse(site.node).splitlines()[0]}`"
        return self._places[key]

    def conditions(self) -> list[Any]:
        """What `and`, `or` and `if else` need to be true to evaluate the current node at all, the innermost first."""
        found: list[Any] = []
        here = self._sites[-1]
        for site in reversed(self._sites):
            if site.scope is not here.scope:
                break
            if isinstance(site.node, ast.BoolOp):
                earlier = [site.result(value) for value in site.node.values if _end(value) <= _start(here.node)]
                found += reversed(earlier if isinstance(site.node.op, ast.And) else list(map(_negated, earlier)))
            elif isinstance(site.node, ast.IfExp):
                if _end(here.node) <= _end(site.node.body):
                    found.append(site.result(site.node.test))
                elif _start(here.node) >= _start(site.node.orelse):
                    found.append(_negated(site.result(site.node.test)))
        return found


def chain(node: ast.expr) -> list[ast.expr]:
    """`a.b[i]`, then `a.b`, then `a`."""
    return [node, *chain(node.value)] if isinstance(node, ast.Subscript | ast.Attribute) else [node]


def same_part(site: Site, parts: list[ast.expr], whole: Any) -> Any:
    """What the translated `parts`, from the start of a `chain`, select if they are applied to `whole` instead."""
    for part in reversed(parts):
        inner = ast.copy_location(ast.Constant(whole), part)
        node: ast.expr
        if isinstance(part, ast.Subscript):
            node = ast.Subscript(inner, ast.copy_location(ast.Constant(site.result(part.slice)), part))
        else:
            assert isinstance(part, ast.Attribute)
            node = ast.Attribute(inner, part.attr)
        whole = site.evaluate(ast.copy_location(node, part))
    return whole


def loop_bounds(site: Site, value_of: Callable[[ast.AST], Any]) -> list[tuple[Any, Any]] | Any:
    """The start and stop of each index of a run-time `for`, or else the array or other thing that it runs over."""
    over = site.node.iter.args[0] if site.wrapper(site.node.iter) == "grouped" else site.node.iter
    is_range = isinstance(over, ast.Call) and isinstance(over.func, ast.Name) and over.func.id == "range"
    if not is_range and site.wrapper(over) != "ndrange":
        return value_of(over)
    given: list[Any] = []
    for argument in over.args:
        value = value_of(argument)
        if shape := internals.shape_of(value):
            value = internals.entries(value, shape)
        given += value if isinstance(argument, ast.Starred) else [value]
    return [
        tuple(side) if isinstance(side, list | tuple) else (0, side)
        for side in ([([0, *given])[-2:]] if is_range else given)
    ]


def _negated(condition: Any) -> Any:
    return condition == 0 if internals.is_expression(condition) else not condition


def _start(node: ast.expr) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _end(node: ast.expr) -> tuple[int, int]:
    return node.end_lineno or node.lineno, node.end_col_offset or node.col_offset
