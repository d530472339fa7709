"""Arithmetic, and which operand holds each value."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

from difflab.compiler.cpu.assembly import Assembly, Operand, constant, integers, kind
from difflab.compiler.cpu.strides import Strides
from difflab.compiler.ir.nodes import Block, Loop, Value, is_float, walk

_DECIDING = ("min", "max", "abs", "floor", "ceil", "round", "remainder")


@dataclasses.dataclass(frozen=True)
class Choices:
    width: int
    across_environments: bool
    in_lanes: frozenset[Loop]
    on_threads: frozenset[Loop]


class Values:
    def __init__(self, root: Block, choices: Choices, inputs: Mapping[str, Operand]) -> None:
        """`inputs` has each argument and each memory, by name."""
        self.code, self._choices, self._inputs, self._width = Assembly(_is_smooth(root)), choices, inputs, choices.width
        self._strides = Strides(root, None, self._width) if choices.across_environments else None
        self._mask: Operand | None = None
        self._made: dict[Value, Operand] = {}  # a value with a stride is lane 0's
        self._spread: dict[Value, Operand] = {}
        self._long: dict[Value, Operand] = {}  # indices as 64 bits, in which form LLVM makes them running pointers

    def _stride(self, value: Value) -> int | None:
        return 0 if self._strides is None else self._strides[value]

    def _vector(self, value: Value) -> Operand:
        made = self._made[value]
        if not made.width and value not in self._spread:
            spread = self.code.splat(made, self._width)
            if stride := self._stride(value):
                spread = self.code.op("add", spread, integers(range(0, stride * self._width, stride), value.type))
            self._spread[value] = spread
        return made if made.width else self._spread[value]

    def _like(self, value: Value, is_vector: bool) -> Operand:
        return self._vector(value) if is_vector else self._made[value]

    @contextlib.contextmanager
    def _scope(self, mask: Operand | None) -> Iterator[None]:
        outside = self._mask, self._spread
        self._mask, self._spread = mask, dict(self._spread)
        yield
        self._mask, self._spread = outside

    def _computed(self, value: Value) -> Operand:
        code, op = self.code, value.op
        if op == "constant":
            return constant(value.detail, value.type)
        if op == "argument":
            return self._inputs[value.detail]
        is_vector = self._stride(value) is None
        if op == "select" and self._stride(value.args[0]) == 0:
            return code.select(self._made[value.args[0]], *(self._like(arg, is_vector) for arg in value.args[1:]))
        args = [self._like(arg, is_vector) for arg in value.args]
        if op == "final":
            return args[0]
        if op == "reinterpret":
            return code.value(value.type, args[0].width, f"bitcast {args[0]} to {kind(value.type, args[0].width)}")
        return (
            code.select(*args)
            if op == "select"
            else code.cast(args[0], value.type)
            if op == "cast"
            else code.op(op, *args)
        )

    def _within_mask(self, condition: Operand) -> Operand:
        return condition if self._mask is None else self.code.select(self._mask, condition, 0)


def _is_smooth(code: Block) -> bool:
    """Whether no float decides anything. Otherwise an adjoint must round as its stage did, to decide the same."""
    values = (node for node in walk(code) if isinstance(node, Value) and node.args and is_float(node.args[0].type))
    return all(is_float(value.type) and value.op not in _DECIDING for value in values)
