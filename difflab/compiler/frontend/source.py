"""A function's source as a syntax tree, and where a node of it lies."""

import ast
import functools
import re
from pathlib import Path
from typing import Any

from difflab.compiler.frontend.internals import kernels
from difflab.compiler.ir.nodes import Position
from difflab.language import ti

# Messages name the line that called into these.
_LIBRARY_FOLDERS = str(Path(ti.__file__).parent), str(Path(__file__).parents[1])
_CONVERSIONS = ("int", "i32", "i64", "cast", "floor", "ceil", "round")


class Source:
    """Of one function, for one trace."""

    def __init__(self, function: Any) -> None:
        code = function.__code__
        is_library = code.co_filename.startswith(_LIBRARY_FOLDERS)
        self.file, self.lines, self.first_line = (_read_once if is_library else _read)(function)
        self.is_library = is_library
        self.local_names = {*code.co_varnames, *code.co_cellvars}
        self._idle_trees: list[ast.FunctionDef] = []

    def take_tree(self) -> ast.FunctionDef:
        """Taichi keeps its results in the nodes, so calls that overlap need a tree each."""
        return self._idle_trees.pop() if self._idle_trees else self._parse()

    def return_tree(self, tree: ast.FunctionDef) -> None:
        self._idle_trees.append(tree)

    def position(self, node: Any) -> Position:
        if not hasattr(node, "position"):
            line = self.lines[node.lineno - 1].encode()
            end = node.end_col_offset if node.end_lineno == node.lineno else None
            text = line[node.col_offset : end].decode().strip()
            node.position = Position(self.file, self.first_line + node.lineno - 1, text)
        position: Position = node.position
        return position

    @functools.cached_property
    def index_names(self) -> set[str]:
        """Those that stand in an index or a range somewhere, and are not converted there."""
        nodes = list(ast.walk(self._parse()))
        indices = [node.slice for node in nodes if isinstance(node, ast.Subscript)]
        ranges = [node.iter for node in nodes if isinstance(node, ast.For)]
        return {name for node in (*indices, *ranges) for name in _unconverted_names(node)}

    @functools.cached_property
    def read_names(self) -> set[str]:
        """Unlike `_`, as a rule."""
        names = (node for node in ast.walk(self._parse()) if isinstance(node, ast.Name))
        return {name.id for name in names if isinstance(name.ctx, ast.Load)}

    def _parse(self) -> ast.FunctionDef:
        text = "".join(line if line.endswith("\n") else f"{line}\n" for line in self.lines)
        if text[0].isspace():  # a method, or a function in another
            block: Any = ast.increment_lineno(ast.parse(f"if True:\n{text}"), -1).body[0]
        else:
            block = ast.parse(text)
        definition: ast.FunctionDef = block.body[0]
        return definition


def _read(function: Any) -> tuple[str, list[str], int]:
    """Its file, its lines, and the number of the first."""
    code = function.__code__
    place = f"{code.co_filename}, line {code.co_firstlineno}"
    if code.co_name == "<lambda>":
        raise TypeError(f"{place}: a kernel's function needs a def, not a lambda.")
    try:
        lines, first_line = kernels.getsourcelines(function)
    except OSError:
        lines, first_line = [], 0
    if not re.search(rf"\bdef\s+{re.escape(code.co_name)}\b", "".join(lines)):
        raise OSError(
            f"The source of {code.co_name} ({place}) cannot be found, and a kernel is compiled from its source. "
            "Define it in a file or a notebook's cell, and start again if you have edited that file."
        )
    return kernels.getsourcefile(function), lines, first_line


_read_once = functools.lru_cache(maxsize=256)(_read)


def names_in(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _unconverted_names(node: ast.AST) -> set[str]:
    is_conversion = isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in _CONVERSIONS
    if is_conversion or isinstance(node, ast.Compare):
        return set()
    if isinstance(node, ast.Name):
        return {node.id}
    return {name for child in ast.iter_child_nodes(node) for name in _unconverted_names(child)}


def root_of(target: ast.expr) -> ast.expr:
    """`a`, of `a.b[i]`."""
    return root_of(target.value) if isinstance(target, ast.Subscript | ast.Attribute) else target
