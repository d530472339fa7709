"""Finds how each value differs from lane to lane: not at all, by a constant stride, or freely.

Where lanes are neighbouring elements, an index with a stride needs one load for all of them. Edges would spoil that,
as in `max(j - 1, 0)`. So a run of elements takes lanes only if some assumptions hold, such as that none of them is
at an edge, and otherwise goes one by one.
"""

from typing import Literal, NamedTuple

from difflab.compiler.ir.nodes import (
    COMPARISONS,
    EFFECTS,
    Block,
    Branch,
    Loop,
    StackEntry,
    Value,
    bits,
    is_float,
    is_signed,
)

_LARGEST_STRIDE = 2**12
_IN_ORDER = ("load", "push", "pop", *EFFECTS)


class Assumption(NamedTuple):
    value: Value
    kind: Literal["same in all lanes", "first operand", "second operand"]  # the last two of a choice


class Strides:
    """For the code in `block`, whose lanes are iterations of the loop with `counter`, or else environments."""

    def __init__(self, block: Block, counter: Value | None, width: int) -> None:
        self._block, self._width = block, width
        self._strides: dict[Value, int | None] = {} if counter is None else {counter: 1}
        self._known_early = set(self._strides)
        self._pushed: dict[StackEntry, Value] = {}
        self.early: list[Value] = []  # integers that follow from the counter alone, on which assumptions rest
        self.assumptions: list[Assumption] = []
        for node in block.nodes if counter is not None else ():
            is_plain = isinstance(node, Value) and not is_float(node.type) and node.op not in _IN_ORDER
            if isinstance(node, Value) and is_plain and all(map(self._is_early, node.args)):
                self._known_early.add(node)
                self._strides[node] = self._stride(node, may_assume=True)
                self.early.append(node)
        self._visit(block)

    def __getitem__(self, value: Value) -> int | None:
        return self._strides.get(value, 0)

    def counts_differ(self, loop: Loop) -> bool:
        """Whether the lanes' ranges may have different lengths."""
        return self[loop.start] is None or self[loop.start] != self[loop.stop]

    def diverges(self, loop: Loop) -> bool:
        """Whether its lanes may take different numbers of iterations."""
        return self.counts_differ(loop) or (loop.condition is not None and self[loop.condition] != 0)

    def _is_early(self, value: Value) -> bool:
        return value in self._known_early or not value.block.is_within(self._block)

    def _visit(self, block: Block) -> None:
        for node in block.nodes:
            if isinstance(node, Branch):
                self._visit(node.yes)
                self._visit(node.no)
            elif isinstance(node, Loop):
                self._visit_loop(node)
            elif node not in self._known_early:
                self._strides[node] = self._stride(node, may_assume=False)

    def _visit_loop(self, loop: Loop) -> None:
        self._strides[loop.counter] = self[loop.start]
        while True:
            self._visit(loop.body)
            alike = [carried for carried in loop.carried if self[carried.current] == 0]
            parted = [c for c in alike if self.diverges(loop) or self[c.initial] != 0 or self[c.updated] != 0]
            if not parted:
                return
            self._strides |= dict.fromkeys(carried.current for carried in parted)

    def _stride(self, value: Value, may_assume: bool) -> int | None:
        op, strides = value.op, [self[arg] for arg in value.args]
        if op == "push":
            self._pushed[value.detail] = value.args[0]
        if op == "pop":
            return 0 if self[self._pushed[value.detail]] == 0 else None
        if op in ("sum", "checked_add") or (op == "load" and value.detail.array.is_wide):
            return None
        if all(stride == 0 for stride in strides):
            return 0
        known = [stride for stride in strides if stride is not None]
        if len(known) < len(strides) or is_float(value.type) or op in _IN_ORDER:
            return None
        first, last, operand = known[0], known[-1], value.args[-1]
        if op in ("add", "sub", "neg") or (op == "mul" and operand.is_constant):
            stride = (
                first * operand.detail if op == "mul" else {"add": first + last, "sub": first - last, "neg": -first}[op]
            )
            return stride if abs(stride) <= _LARGEST_STRIDE else None
        if op == "cast":
            is_widened = is_signed(operand.type) and bits(value.type) > bits(operand.type) >= 32
            return first if is_widened or bits(value.type) == bits(operand.type) >= 32 else None
        if op == "select" and known[1] == known[2]:
            return last
        if not may_assume:
            return None
        if op in ("select", "min", "max"):
            if known[-2] == last:
                return last
            if known[-2] and last:
                return None
            self.assumptions.append(Assumption(value, "second operand" if last else "first operand"))
            return last or known[-2]
        is_long_run = op == "floordiv" and not last and not (operand.is_constant and operand.detail < 4 * self._width)
        if op in COMPARISONS or is_long_run:
            self.assumptions.append(Assumption(value, "same in all lanes"))
            return 0
        return None
