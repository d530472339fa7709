"""Loops. Where lanes need different numbers of iterations, all go on, masked, until the last has finished."""

from difflab.compiler.cpu.assembly import Operand, constant
from difflab.compiler.cpu.emission.context import FAULT_SLOT, Context
from difflab.compiler.cpu.emission.memory import sums_in_registers
from difflab.compiler.cpu.emission.vector_loops import EmitBlock, emit_in_lanes
from difflab.compiler.ir.nodes import BOOL, INDEX, Loop, values_of

SHARE = Operand("%low", "i64"), Operand("%high", "i64")  # this thread's part of a loop, in 65,536ths


def emit_loop(context: Context, loop: Loop, emit_block: EmitBlock) -> None:
    code, counts_differ = context.code, context.strides is not None and context.strides.counts_differ(loop)
    start, stop = context.operand(loop.start, counts_differ), context.operand(loop.stop, counts_differ)
    count = code.cast(code.op("sub", code.op("max", stop, start), start), "u32")
    first = constant(0, "u32")
    last = code.highest(count if context.mask is None or not count.width else code.select(context.mask, count, 0))
    if loop in context.choices.on_threads:
        first, last = _own_part(context, last, context.width if loop in context.choices.in_lanes else 1)
    with sums_in_registers(context, loop):
        if loop in context.choices.in_lanes:
            low, high = (code.op("add", start, code.cast(end, INDEX)) for end in (first, last))
            emit_in_lanes(context, loop, low, high, emit_block)
        else:
            _emit_in_order(context, loop, count, first, last, emit_block)


def _own_part(context: Context, count: Operand, unit: int) -> tuple[Operand, Operand]:
    """The numbers of the iterations that this thread takes, which start at a multiple of `unit`."""
    code, whole = context.code, context.code.cast(count, "i64")
    units = code.op("div", code.op("add", whole, unit - 1), unit)
    ends = (code.op("shr", code.op("mul", units, share), 16) for share in SHARE)
    first, last = (code.cast(code.op("min", code.op("mul", end, unit), whole), "u32") for end in ends)
    return first, last


def _emit_in_order(
    context: Context, loop: Loop, count: Operand, first: Operand, last: Operand, emit_block: EmitBlock
) -> None:
    """The iterations with the numbers `first..last`. Each lane has `count` of them."""
    code, start = context.code, context.operands[loop.start]
    first_number = code.op("sub", last, 1) if loop.is_reversed else first
    initial = {c.current: context.operand(c.initial, context.stride(c.current) is None) for c in loop.carried}
    steps = code.cast(first_number, INDEX)
    initial[loop.counter] = code.op("add", start, code.splat(steps, start.width) if start.width else steps)
    variables = {value: code.variable(operand) for value, operand in initial.items()}
    (test, body, after), remaining = code.labels(3), code.variable(code.op("sub", last, first))
    code.jump(test)
    code.enter(test)
    context.operands |= {value: code.load(variables[value], own.type, own.width) for value, own in initial.items()}
    left, counter = code.load(remaining, "u32"), context.operands[loop.counter]
    with context.masked(context.mask):
        if count.width:
            number = code.op("sub", left, 1) if loop.is_reversed else code.op("sub", last, left)
            context.mask = context.within_mask(code.op("lt", code.splat(number, count.width), count))
        code.fork(code.op("and", code.op("ne", left, 0), _may_go_on(context, loop)), body, after)
        emit_block(context, loop.body, ())
        mask = context.mask if context.strides is not None and context.strides.diverges(loop) else None
        for carried in loop.carried:
            current = context.operands[carried.current]
            updated = context.operand(carried.updated, bool(current.width))
            code.store(updated if mask is None else code.select(mask, updated, current), variables[carried.current])
    step = constant(-1 if loop.is_reversed else 1, INDEX, counter.width)
    cannot_wrap = context.stride(loop.start) == 0  # otherwise an idle lane may start anywhere
    code.store(
        code.value(INDEX, counter.width, f"add {'nsw ' * cannot_wrap}{counter}, {step.name}"), variables[loop.counter]
    )
    code.store(code.op("sub", left, 1), remaining)
    code.jump(test)
    code.enter(after)


def _may_go_on(context: Context, loop: Loop) -> Operand:
    """By the loop's condition, which also turns off the lanes where it is false."""
    if loop.condition is None:
        return constant(1, BOOL)
    code, is_going = context.code, context.operands[loop.condition]
    if is_going.width:
        context.mask = context.within_mask(is_going)
        is_going = code.any(context.mask)
    if values_of(loop.body, "fault"):  # after one, the condition may never turn false
        return code.op("and", is_going, code.op("eq", code.load(FAULT_SLOT, "i64"), 0))
    return is_going
