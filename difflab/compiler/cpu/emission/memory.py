"""Loads, stores and sums."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from difflab.compiler.cpu.assembly import Operand, constant, integers
from difflab.compiler.cpu.emission.values import Choices, Values
from difflab.compiler.cpu.memory_access import Lanes
from difflab.compiler.ir.nodes import Block, Loop, Value, accesses


class Memory(Values):
    def __init__(self, root: Block, choices: Choices, inputs: Mapping[str, Operand]) -> None:
        super().__init__(root, choices, inputs)
        self._sums: dict[tuple[str, Value, int], Operand] = {}  # by memory, index and offset; with the width of the sum

    def _pointer(self, access: Value, offset: int) -> Operand:
        """Of an access whose index is the same in all lanes."""
        code, array = self.code, access.detail.array
        index = code.op("add", code.cast(self._made[access.args[0]], "i64"), offset)
        return code.pointer(
            self._inputs[array.memory], array.type, code.op("mul", index, self._width) if array.is_wide else index
        )

    def _lanes(self, access: Value, offset: int = 0) -> Lanes:
        code, array, base = self.code, access.detail.array, access.args[0]
        index, stride = self._made[base], self._stride(base)
        if array.is_wide:
            index = code.op("mul", code.op("add", index, offset), self._width)
            index = code.op("add", index, integers(range(self._width)))
        index = self._long.get(base, index)
        return Lanes(code, self._width, self._inputs[array.memory], array.type, index, stride, self._mask)

    def _load(self, loads: list[Value]) -> None:
        first, array = loads[0], loads[0].detail.array
        if self._stride(first.args[0]) == 0:
            for load in loads:
                pointer = self._pointer(load, load.detail.offset)
                self._made[load] = self.code.load(pointer, array.type, self._width * array.is_wide)
        elif array.is_wide:
            self._made |= {load: self._lanes(load, load.detail.offset).load([0])[0] for load in loads}
        else:
            found = self._lanes(first).load([load.detail.offset for load in loads])
            self._made |= {load: found[load.detail.offset] for load in loads}

    def _write(self, writes: list[Value]) -> None:
        code, first, is_vector = self.code, writes[0], self._strides is not None
        op, array, values = first.op, first.detail.array, dict[int, Operand]()
        for write in writes:
            value, earlier = self._like(write.args[1], is_vector), values.get(write.detail.offset)
            values[write.detail.offset] = code.op("add", earlier, value) if earlier and op == "accumulate" else value
        if self._stride(first.args[0]) == 0 and (op == "accumulate" or array.is_wide or not is_vector):
            for offset, value in values.items():
                self._write_in_one_place(first, offset, value)
        elif array.is_wide:
            for offset, value in values.items():
                self._lanes(first, offset).write(op, {0: value})
        else:
            self._lanes(first).write(op, values)

    def _write_in_one_place(self, write: Value, offset: int, value: Operand) -> None:
        code, mask = self.code, self._mask
        running = self._sums.get((*_target(write), offset))
        pointer = running._replace(width=0) if running else self._pointer(write, offset)
        if write.op == "accumulate":
            value = value if mask is None else code.select(mask, value, 0)
            value = code.total(value) if value.width and not (running or write.detail.array.is_wide) else value
            value = code.padded(value, running.width) if running else value
            value = code.op("add", code.load(pointer, value.type, value.width), value)
        elif mask is not None:
            value = code.select(mask, value, code.load(pointer, value.type, value.width))
        code.store(value, pointer)

    @contextlib.contextmanager
    def _summing(self, loop: Loop) -> Iterator[None]:
        """Keep in registers the sums whose place the loop does not change, and add them to memory after it."""
        code, found, opened = self.code, accesses(loop.body), dict[tuple[str, Value], dict[int, Value]]()
        others = {access.detail.array.memory for access in found if access.op != "accumulate"}
        has_lanes = any(inner.body.is_within(loop.body) for inner in self._choices.in_lanes)
        width = self._width if self._strides is not None or has_lanes else 0
        for write in found:
            base, key = write.args[0], (*_target(write), write.detail.offset)
            is_fixed = not base.block.is_within(loop.body) and self._stride(base) == 0
            if is_fixed and write.detail.array.memory not in others and key not in self._sums:
                self._sums[key] = code.variable(constant(0, write.type, width))._replace(width=width)
                opened.setdefault(_target(write), {})[write.detail.offset] = write
        yield
        for target, writes in opened.items():
            for offsets in self._neighbours(writes, width):
                variables = (self._sums.pop((*target, offset))._replace(width=0) for offset in offsets)
                write = writes[offsets[0]]
                self._add_totals(write, [code.load(variable, write.type, width) for variable in variables])

    def _neighbours(self, writes: Mapping[int, Value], width: int) -> list[list[int]]:
        """The offsets, in runs that are summed across their lanes together. A run is reached whole or not at all."""
        runs: list[list[int]] = []
        for offset, write in sorted(writes.items()):
            is_next = runs and runs[-1][-1] == offset - 1 and writes[offset - 1].block is write.block
            if is_next and len(runs[-1]) < width and not write.detail.array.is_wide:
                runs[-1].append(offset)
            else:
                runs.append([offset])
        return runs

    def _add_totals(self, write: Value, sums: Sequence[Operand]) -> None:
        code, (add, after) = self.code, self.code.labels(2)
        total = code.totals(sums) if sums[0].width and not write.detail.array.is_wide else sums[0]
        code.fork(code.any(code.op("ne", total, 0)), add, after)  # a place that was never reached may not exist
        pointer = self._pointer(write, write.detail.offset)
        code.store(code.op("add", code.load(pointer, total.type, total.width), total), pointer)
        code.jump(after)
        code.enter(after)


def _target(write: Value) -> tuple[str, Value]:
    return write.detail.array.memory, write.args[0]
