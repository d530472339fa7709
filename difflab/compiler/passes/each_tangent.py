"""Repeats code for each of several tangents, whose arrays have an axis for them first."""

from collections.abc import Collection

from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.copying import Copier
from difflab.compiler.ir.nodes import ACCESSES, Block, Value, written_memories

TANGENT_COUNT = "tangent count"  # an argument


def for_each_tangent(code: Block, memories: Collection[str]) -> Block:
    """Those `memories` have the axis. The code writes to no others."""
    b = Builder(written_memories(code))
    with b.loop(b.size(0), b.size(TANGENT_COUNT)) as loop:
        loop.is_parallel = True
        _Indexer(b, memories, loop.counter).block(code)
    return b.root


class _Indexer(Copier):
    def __init__(self, builder: Builder, memories: Collection[str], tangent: Value) -> None:
        super().__init__(builder)
        self._memories, self._tangent = memories, tangent

    def value(self, old: Value) -> Value | None:
        if old.op not in ACCESSES or old.detail.array.memory not in self._memories:
            return super().value(old)
        array = old.detail.array._replace(sizes=(TANGENT_COUNT, *old.detail.array.sizes))
        indices = [self._tangent, *self.indices(old)]
        if old.op == "load":
            return self.builder.load(array, indices)
        return self.builder.write(old.op, array, indices, self.new[old.args[-1]])
