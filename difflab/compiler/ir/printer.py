"""IR as text, for people to read and for the cache to hash."""

import math
from collections.abc import Iterator
from pathlib import PurePath

from difflab.compiler.ir.nodes import REPORTS, STATEMENTS, WRITES, Array, Block, Branch, Fault, Loop, Position, Value

_COMMENT_COLUMN = 60


def format_code(code: Block, *, is_exact: bool = False) -> str:
    """If it `is_exact`, the text has all that the code does, and nothing of where it came from."""
    return "\n".join(_Printer(is_exact).block(code, ""))


class _Printer:
    def __init__(self, is_exact: bool) -> None:
        self._is_exact = is_exact
        self._names: dict[Value, str] = {}
        self._faults: dict[Fault, int] = {}
        self._line: tuple[str, int] | None = None  # the last one that a comment named

    def block(self, block: Block, indent: str) -> Iterator[str]:
        inner = indent + "  "
        for node in block.nodes:
            if isinstance(node, Branch):
                yield f"{indent}if {self._name(node.condition)}:"
                yield from self.block(node.yes, inner)
                if node.no.nodes:
                    yield f"{indent}else:"
                    yield from self.block(node.no, inner)
            elif isinstance(node, Loop):
                yield self._commented(indent + self._loop_header(node), node.counter.position)
                yield from self.block(node.body, inner)
                if node.carried:
                    pairs = (f"{self._name(c.current)} = {self._name(c.updated)}" for c in node.carried)
                    yield f"{inner}next {', '.join(pairs)}"
            elif node.op not in ("constant", "argument"):
                yield self._commented(indent + self._value(node), node.position)

    def _name(self, value: Value) -> str:
        if value.op in ("constant", "argument"):
            is_typed = self._is_exact or (value.is_constant and not math.isfinite(value.detail))
            return f"{value.detail}:{value.type}" if is_typed else str(value.detail)
        if value not in self._names:
            self._names[value] = f"%{len(self._names)}"
        return self._names[value]

    def _loop_header(self, loop: Loop) -> str:
        span = f"{self._name(loop.start)}..{self._name(loop.stop)}"
        text = f"for {self._name(loop.counter)} in {span}{' reversed' * loop.is_reversed}"
        text += " parallel" * (loop.is_parallel and self._is_exact)
        if loop.carried:
            pairs = (f"{self._name(c.current)} = {self._name(c.initial)}" for c in loop.carried)
            text += f" with {', '.join(pairs)}"
        if loop.condition is not None:
            text += f" while {self._name(loop.condition)}"
        return text + ":"

    def _value(self, value: Value) -> str:
        parts = [self._name(arg) for arg in value.args]
        if value.op in ("load", *WRITES):
            indices = ", ".join(map(self._name, value.detail.indices))
            parts = [f"{self._array(value.detail.array)}[{indices}]", *(parts[-1:] if value.op in WRITES else ())]
        elif value.op in REPORTS:
            number = self._faults.setdefault(value.detail, len(self._faults) + 1)
            parts.append(f"#{number}" if self._is_exact else value.detail.error.__name__)
        elif value.op in ("push", "pop"):
            parts.append(f"#{value.detail.number}")
        elif value.op == "print":
            parts.append(value.detail)
        op = "guard" if value.op == "select" and value.detail else value.op
        text = f"{op} {', '.join(parts)}".rstrip()
        return text if value.op in STATEMENTS else f"{self._name(value)}: {value.type} = {text}"

    def _array(self, array: Array) -> str:
        return repr(tuple(array)) if self._is_exact else array.memory

    def _commented(self, text: str, position: Position | None) -> str:
        if self._is_exact or position is None or position[:2] == self._line:
            return text
        self._line = position[:2]
        return f"{text:<{_COMMENT_COLUMN}}# {PurePath(position.file).name}:{position.line}"
