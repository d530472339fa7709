"""For a back end that runs code with atomic operations on one thread: makes each a load and a write."""

from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.copying import Copier
from difflab.compiler.ir.nodes import ATOMICS, Block, Value, written_memories


def expand_atomics(code: Block) -> Block:
    return _Expander(Builder(written_memories(code))).copy(code)


class _Expander(Copier):
    def value(self, old: Value) -> Value | None:
        if old.op not in ATOMICS:
            return super().value(old)
        b, array, indices, operand = self.builder, old.detail.array, self.indices(old), self.new[old.args[-1]]
        held = b.load(array, indices)
        if old.op == "atomic_add":
            b.write("accumulate", array, indices, operand)
        else:
            b.write("store", array, indices, b.op(old.op.removeprefix("atomic_"), held, operand))
        return held
