"""Loads, stores, and sums into memory."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from difflab.compiler.cpu.assembly import Operand, constant, integers
from difflab.compiler.cpu.emission.context import Context
from difflab.compiler.cpu.memory_access import Lanes
from difflab.compiler.ir.nodes import ACCESSES, Loop, Value, values_of


def emit_loads(context: Context, loads: Sequence[Value]) -> None:
    """Of one run."""
    first, array = loads[0], loads[0].detail.array
    if context.stride(first.args[0]) == 0:
        for load in loads:
            pointer, is_vector = _pointer(context, load, load.detail.offset), array.is_wide and context.lane is None
            context.operands[load] = context.code.load(pointer, array.type, context.width * is_vector)
    elif array.is_wide:
        context.operands |= {load: _lanes(context, load, load.detail.offset).load([0])[0] for load in loads}
    else:
        found = _lanes(context, first).load([load.detail.offset for load in loads])
        context.operands |= {load: found[load.detail.offset] for load in loads}


def emit_writes(context: Context, writes: Sequence[Value]) -> None:
    """Of one run."""
    first, is_vector = writes[0], context.strides is not None
    op, array, values = first.op, first.detail.array, dict[int, Operand]()
    for write in writes:
        value, earlier = context.operand(write.args[-1], is_vector), values.get(write.detail.offset)
        values[write.detail.offset] = (
            context.code.op("add", earlier, value) if earlier and op == "accumulate" else value
        )
    if context.stride(first.args[0]) == 0 and (op == "accumulate" or array.is_wide or not is_vector):
        for offset, value in values.items():
            _write_in_one_place(context, first, offset, value)
    elif array.is_wide:
        for offset, value in values.items():
            _lanes(context, first, offset).write(op, {0: value})
    else:
        _lanes(context, first).write(op, values)


def emit_checked_add(context: Context, write: Value) -> None:
    code, offset = context.code, write.detail.offset
    if context.strides is not None:
        is_wide = write.detail.array.is_wide
        lanes = _lanes(context, write, offset * is_wide)
        context.operands[write] = lanes.add_in_turn(0 if is_wide else offset, context.vector(write.args[-1]))
        return
    pointer = _pointer(context, write, offset)
    held = context.operands[write] = code.load(pointer, write.type)
    code.store(code.op("add", held, context.operands[write.args[-1]]), pointer)


@contextlib.contextmanager
def sums_in_registers(context: Context, loop: Loop) -> Iterator[None]:
    """Keep in registers the sums whose place the loop does not change, and add them to memory after it."""
    code, accesses = context.code, values_of(loop.body, *ACCESSES)
    opened: dict[tuple[str, Value], dict[int, Value]] = {}
    others = {access.detail.array.memory for access in accesses if access.op != "accumulate"}
    has_lanes = any(inner.body.is_within(loop.body) for inner in context.choices.in_lanes)
    width = context.width if context.strides is not None or has_lanes else 0
    for write in accesses:
        base, key = write.args[0], (*_target(write), write.detail.offset)
        is_fixed = not base.block.is_within(loop.body) and context.stride(base) == 0
        if is_fixed and write.detail.array.memory not in others and key not in context.running_sums:
            context.running_sums[key] = code.variable(constant(0, write.type, width))._replace(width=width)
            opened.setdefault(_target(write), {})[write.detail.offset] = write
    yield
    for target, writes in opened.items():
        for offsets in _neighbours(writes, width):
            variables = (context.running_sums.pop((*target, offset))._replace(width=0) for offset in offsets)
            write = writes[offsets[0]]
            _add_totals(context, write, [code.load(variable, write.type, width) for variable in variables])


def _pointer(context: Context, access: Value, offset: int) -> Operand:
    """Of an access whose index is the same in all lanes."""
    code, array = context.code, access.detail.array
    index = code.op("add", code.cast(context.operands[access.args[0]], "i64"), offset)
    index = code.op("mul", index, context.width) if array.is_wide else index
    index = code.op("add", index, context.lane) if array.is_wide and context.lane else index
    return code.pointer(context.inputs[array.memory], array.type, index)


def _lanes(context: Context, access: Value, offset: int = 0) -> Lanes:
    code, width, array, base = context.code, context.width, access.detail.array, access.args[0]
    index = context.operands[base]
    if array.is_wide:
        index = code.op(
            "add", code.op("mul", code.op("add", context.vector(base), offset), width), integers(range(width))
        )
    index = context.long_indices.get(base, index)
    return Lanes(code, width, context.inputs[array.memory], array.type, index, context.stride(base), context.mask)


def _write_in_one_place(context: Context, write: Value, offset: int, value: Operand) -> None:
    code, mask = context.code, context.mask
    running = context.running_sums.get((*_target(write), offset))
    pointer = running._replace(width=0) if running else _pointer(context, write, offset)
    if write.op == "accumulate":
        value = value if mask is None else code.select(mask, value, 0)
        value = code.total(value) if value.width and not (running or write.detail.array.is_wide) else value
        value = code.padded(value, running.width) if running else value
        value = code.op("add", code.load(pointer, value.type, value.width), value)
    elif mask is not None:
        value = code.select(mask, value, code.load(pointer, value.type, value.width))
    code.store(value, pointer)


def _neighbours(writes: Mapping[int, Value], width: int) -> list[list[int]]:
    """The offsets, in runs that are summed across their lanes together. A run is reached whole or not at all."""
    runs: list[list[int]] = []
    for offset, write in sorted(writes.items()):
        is_next = runs and runs[-1][-1] == offset - 1 and writes[offset - 1].block is write.block
        if is_next and len(runs[-1]) < width and not write.detail.array.is_wide:
            runs[-1].append(offset)
        else:
            runs.append([offset])
    return runs


def _add_totals(context: Context, write: Value, sums: Sequence[Operand]) -> None:
    code = context.code
    total = code.totals(sums) if sums[0].width and not write.detail.array.is_wide else sums[0]
    with code.only_if(code.any(code.op("ne", total, 0))):  # a place that was never reached may not exist
        pointer = _pointer(context, write, write.detail.offset)
        code.store(code.op("add", code.load(pointer, total.type, total.width), total), pointer)


def _target(write: Value) -> tuple[str, Value]:
    return write.detail.array.memory, write.args[0]
