"""Statements and branches. Where lanes disagree about a branch, both sides run, each under a mask of its lanes."""

from collections.abc import Callable, Container

from difflab.compiler.cpu import print_callback
from difflab.compiler.cpu.assembly import Assembly, constant
from difflab.compiler.cpu.emission import loop_storage, memory
from difflab.compiler.cpu.emission.context import EXIT, Context
from difflab.compiler.cpu.emission.loops import emit_loop
from difflab.compiler.cpu.memory_access import runs_of
from difflab.compiler.ir.nodes import ACCESSES, INDEX, Block, Branch, Loop, Value, is_float, walk

_SHORT_BRANCH = 24  # operations, which cost less than a jump that is mispredicted
_CHEAP = {"add", "sub", "mul", "div", "neg", "abs", "min", "max", "select", "cast", "sqrt", "floor"}
_CHEAP |= {"lt", "le", "eq", "ne", "is_zero", "and", "or", "xor"}


def emit_function(context: Context, root: Block) -> Assembly:
    loop_storage.open_stacks(context, root)
    (_emit_lane_by_lane if context.choices.lane_by_lane else emit_block)(context, root)
    context.code.jump(EXIT)
    context.code.enter(EXIT)
    loop_storage.free_stacks(context)
    return context.code


def _emit_lane_by_lane(context: Context, root: Block) -> None:
    code = context.code
    (test, body, after), counter = code.labels(3), code.variable(constant(0, "i64"))
    code.jump(test)
    code.enter(test)
    context.lane = code.load(counter, "i64")
    code.fork(code.op("ne", context.lane, context.width), body, after)
    emit_block(context, root)
    code.store(code.op("add", context.lane, 1), counter)
    code.jump(test)
    code.enter(after)


def emit_block(context: Context, block: Block, done: Container[Value] = ()) -> None:
    runs = runs_of(block)
    for node in block.nodes:
        if isinstance(node, Branch):
            _emit_branch(context, node)
        elif isinstance(node, Loop):
            emit_loop(context, node, emit_block)
        elif node.op == "load":
            if node is runs[node].members[0]:
                memory.emit_loads(context, runs[node].members)
        elif node.op == "checked_add":
            memory.emit_checked_add(context, node)
        elif node.op in ACCESSES:
            if node is runs[node].members[-1]:
                memory.emit_writes(context, runs[node].members)
        elif node.op in _STATEMENTS:
            _STATEMENTS[node.op](context, node)
        elif node not in done:
            context.operands[node] = context.compute(node)


def _emit_branch(context: Context, branch: Branch) -> None:
    code, condition = context.code, context.operands[branch.condition]
    for block, is_yes in ((branch.yes, True), (branch.no, False)):
        is_short = len(block.nodes) <= (_SHORT_BRANCH if condition.width else 2)
        if is_short and all(isinstance(node, Value) and node.op in _CHEAP for node in block.nodes):
            emit_block(context, block)
            continue
        is_taken = condition if is_yes else code.op("xor", condition, 1)
        mask = context.within_mask(is_taken) if condition.width else context.mask
        test, before = code.any(mask) if mask and condition.width else is_taken, code.label
        with code.only_if(test), context.masked(mask):
            emit_block(context, block)
            end = code.label
        for value in walk(block):
            if isinstance(value, Value) and (value, block) in context.escaping:
                made = context.operands[value]
                otherwise = "undef" if is_float(made.type) else "zeroinitializer"
                text = f"phi {made.kind} [{made.name}, %{end}], [{otherwise}, %{before}]"
                context.operands[value] = code.value(made.type, made.width, text)


def _emit_fault(context: Context, fault: Value) -> None:
    code, (condition,) = context.code, fault.args
    is_varying = context.stride(condition) != 0
    has_failed = code.any(context.within_mask(context.vector(condition))) if is_varying else context.operands[condition]
    with code.only_if(has_failed, is_rare=True):
        context.report(fault.detail)


def _emit_print(context: Context, statement: Value) -> None:
    """Code that prints has no lanes."""
    code, count = context.code, len(statement.args)
    words = code.variable(constant(0, "i64", count + 1))
    for number, value in enumerate(statement.args):
        wide = code.cast(context.operands[value], f"{value.type[0]}64")
        code.store(wide, code.pointer(words, "i64", constant(number, INDEX)))
    code.call(print_callback.SYMBOL, None, code.text(statement.detail), words, constant(count, "i64"))


_STATEMENTS: dict[str, Callable[[Context, Value], None]] = {
    "fault": _emit_fault,
    "print": _emit_print,
    "push": loop_storage.emit_push,
    "pop": loop_storage.emit_pop,
    "sum": loop_storage.emit_sum,
    "add_to_sum": loop_storage.emit_add_to_sum,
    "total": loop_storage.emit_total,
}
