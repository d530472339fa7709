"""Has a kernel mark the elements that it writes, in arrays of the same shapes."""

from collections.abc import Callable, Mapping

from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.copying import Copier
from difflab.compiler.ir.nodes import WRITES, Array, Block, Value, written_memories

# From a builder, a write's op and a way to load the element's mark, to its new mark. None leaves it.
Marking = Callable[[Builder, str, Callable[[], Value]], Value | None]


def add_marks(code: Block, marks: Mapping[Array, Array], marking: Marking) -> Block:
    written = written_memories(code) | {array.memory for array in marks.values()}
    return _Marker(Builder(written), marks, marking).copy(code)


def mark_stores(b: Builder, op: str, load_mark: Callable[[], Value]) -> Value | None:
    """With a 1."""
    return b.constant(1, "u8") if op == "store" else None


class _Marker(Copier):
    def __init__(self, builder: Builder, marks: Mapping[Array, Array], marking: Marking) -> None:
        super().__init__(builder)
        self._marks, self._marking = marks, marking

    def value(self, old: Value) -> Value | None:
        if old.op in WRITES and old.detail.array in self._marks:
            b, marks, indices = self.builder, self._marks[old.detail.array], self.indices(old)
            mark = self._marking(b, old.op, lambda: b.load(marks, indices))
            if mark is not None:
                b.write("store", marks, indices, mark)
        return super().value(old)
