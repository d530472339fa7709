"""Fits a traced kernel to the arrays of a launch: where they lie, their types, and any sizes that are compiled in."""

import itertools
from collections.abc import Mapping, Sequence

from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.copying import Copier
from difflab.compiler.ir.nodes import INDEX, WRITES, Array, Block, Loop, Value, values_of
from difflab.compiler.passes.dead_code import remove_dead_code

_UNROLLED_ITERATIONS, _UNROLLED_DEPTH = 4, 3
_COMPONENTS = range(2, 5)


def specialise(
    code: Block, arrays: Mapping[Array, Array | None], constants: Mapping[str, int], is_second_order: bool = False
) -> Block:
    """`arrays` has a replacement for each traced one. In place of None, loads give 0 and writes are dropped.

    `constants` are integer arguments whose values the code may rely on. Short inner loops are unrolled.
    Second-order terms are dropped unless it `is_second_order`.
    """
    targets = (arrays[write.detail.array] for write in values_of(code, *WRITES))
    builder = Builder({array.memory for array in targets if array is not None})
    return remove_dead_code(_Specialiser(builder, arrays, constants, is_second_order).copy(code))


def component_axes(shape: Sequence[int], most: int) -> dict[int, int]:
    """Short axes at the end, as of vectors. With their sizes compiled in, neighbours have a known stride."""
    last = itertools.islice(range(len(shape) - 1, 0, -1), most)
    return {axis: shape[axis] for axis in itertools.takewhile(lambda axis: shape[axis] in _COMPONENTS, last)}


class _Specialiser(Copier):
    def __init__(
        self, builder: Builder, arrays: Mapping[Array, Array | None], constants: Mapping[str, int], keeps_terms: bool
    ) -> None:
        super().__init__(builder)
        self._arrays, self._constants, self._keeps_terms = arrays, constants, keeps_terms
        self._unrolled_depth = 0

    def value(self, old: Value) -> Value | None:
        b = self.builder
        if old.op == "argument" and old.detail in self._constants:
            return b.constant(self._constants[old.detail], old.type)
        if old.op == "second_order_term":
            term = self.new[old.args[0]]
            return b.op("sub", term, b.op("detach", term)) if self._keeps_terms else b.constant(0, old.type)
        if old.op == "load":
            array = self._arrays[old.detail.array]
            return b.constant(0, old.type) if array is None else b.cast(b.load(array, self.indices(old)), old.type)
        if old.op in WRITES:
            array = self._arrays[old.detail.array]
            if array is None:
                return b.constant(0, old.type)
            return b.write(old.op, array, self.indices(old), self.new[old.args[-1]])
        return super().value(old)

    def loop(self, old: Loop) -> None:
        new, start, stop = self.new, self.new[old.start], self.new[old.stop]
        is_short = start.is_constant and stop.is_constant and stop.detail - start.detail <= _UNROLLED_ITERATIONS
        is_inner = self.builder.current.loop is not None
        if not (is_short and is_inner) or old.condition is not None or self._unrolled_depth == _UNROLLED_DEPTH:
            super().loop(old)
            return
        self._unrolled_depth += 1
        new |= {carried.current: new[carried.initial] for carried in old.carried}
        for iteration in range(start.detail, stop.detail):
            new[old.counter] = self.builder.constant(iteration, INDEX)
            self.block(old.body)
            new |= {carried.current: new[carried.updated] for carried in old.carried}
        self._unrolled_depth -= 1
