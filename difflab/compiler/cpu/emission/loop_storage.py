"""What the adjoint of a loop keeps: stacks, which grow on the heap as they need to, and sums."""

from difflab.compiler.cpu.assembly import Operand, constant
from difflab.compiler.cpu.emission.context import EXIT, Context
from difflab.compiler.ir.nodes import BOOL, MOST_STACK_BYTES, STACK_FAULT, Block, Value, bits, values_of

_FIRST_BYTES = 2**15
_NULL = Operand("null", "ptr")


def open_stacks(context: Context, root: Block) -> None:
    """Each is its memory, its top and its capacity."""
    for stack in sorted({push.detail.stack for push in values_of(root, "push")}):
        memory, top, capacity = map(context.code.variable, (_NULL, constant(0, "i64"), constant(0, "i64")))
        context.stacks[stack] = memory, top, capacity


def free_stacks(context: Context) -> None:
    for memory, _, _ in context.stacks.values():
        context.code.call("free", None, context.code.load(memory, "ptr"))


def emit_push(context: Context, push: Value) -> None:
    code, (memory, top, capacity) = context.code, context.stacks[push.detail.stack]
    value = context.operand(push.args[0], context.stride(push.args[0]) != 0)
    value = code.cast(value, _stored_type(value.type))
    start = code.load(top, "i64")
    end = code.op("add", start, bits(value.type) // 8 * (value.width or 1))
    with code.only_if(code.op("lt", code.load(capacity, "i64"), end), is_rare=True):
        _grow(context, memory, capacity)
    code.store(value, code.pointer(code.load(memory, "ptr"), "u8", start))
    code.store(end, top)


def emit_pop(context: Context, pop: Value) -> None:
    code, (memory, top, _) = context.code, context.stacks[pop.detail.stack]
    type, width = _stored_type(pop.type), 0 if context.stride(pop) == 0 else context.width
    start = code.op("sub", code.load(top, "i64"), bits(type) // 8 * (width or 1))
    code.store(start, top)
    context.operands[pop] = code.cast(
        code.load(code.pointer(code.load(memory, "ptr"), "u8", start), type, width), pop.type
    )


def emit_sum(context: Context, sum: Value) -> None:
    has_lanes = any(loop.body.is_within(sum.block) and loop.body is not sum.block for loop in context.choices.in_lanes)
    context.operands[sum] = open_sum(context, sum.type, has_lanes or context.strides is not None)


def emit_add_to_sum(context: Context, addition: Value) -> None:
    add_to_sum(context, context.operands[addition.args[0]], addition.args[1])


def emit_total(context: Context, total: Value) -> None:
    context.operands[total] = total_of(context, context.operands[total.args[0]], total.type)


def open_sum(context: Context, type: str, has_lanes: bool) -> Operand:
    """A pointer to a zero, with the width of what it points to."""
    width = context.width * has_lanes
    return context.code.variable(constant(0, type, width))._replace(width=width)


def add_to_sum(context: Context, sum: Operand, value: Value) -> None:
    code, pointer = context.code, sum._replace(width=0)
    term = code.padded(context.operand(value, context.strides is not None), sum.width)
    term = term if context.mask is None else code.select(context.mask, term, 0)
    code.store(code.op("add", code.load(pointer, term.type, term.width), term), pointer)


def total_of(context: Context, sum: Operand, type: str) -> Operand:
    """Outside lanes, it is that of all the lanes which have added to it."""
    total = context.code.load(sum._replace(width=0), type, sum.width)
    return context.code.total(total) if sum.width and context.strides is None else total


def _stored_type(type: str) -> str:
    return "u8" if type == BOOL else type


def _grow(context: Context, memory: Operand, capacity: Operand) -> None:
    code = context.code
    size = code.op("max", code.op("mul", code.load(capacity, "i64"), 2), _FIRST_BYTES)
    wanted = code.select(code.op("le", size, MOST_STACK_BYTES), size, 2**63 - 1)  # which no allocator grants
    grown = code.call("realloc", "ptr", code.load(memory, "ptr"), wanted)
    failed, succeeded = code.labels(2)
    code.fork(code.value(BOOL, 0, f"icmp eq {grown}, null"), failed, succeeded)
    context.report(STACK_FAULT)
    code.jump(EXIT)
    code.enter(succeeded)
    code.store(grown, memory)
    code.store(size, capacity)
