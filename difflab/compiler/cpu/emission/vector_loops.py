"""Runs the iterations of a loop as lanes."""

import functools
from collections.abc import Callable, Container, Sequence

from difflab.compiler.cpu.assembly import Operand, constant, integers
from difflab.compiler.cpu.emission.context import Context
from difflab.compiler.cpu.emission.loop_storage import add_to_sum, open_sum, total_of
from difflab.compiler.cpu.strides import Assumption, Strides
from difflab.compiler.ir.nodes import BOOL, INDEX, Block, Loop, Value

EmitBlock = Callable[[Context, Block, Container[Value]], None]  # but for some values that are done
_EmitBody = Callable[[Container[Value], Operand | None], None]  # under a mask

FEWEST_MASKED = 3  # iterations. Fewer are quicker one by one.
_LONGEST_SPAN = 2**16  # iterations, so that a stride times that does not overflow


def emit_in_lanes(context: Context, loop: Loop, start: Operand, stop: Operand, emit_block: EmitBlock) -> None:
    """The loop only adds to what it carries. So each iteration starts those from zero, and ends with their terms."""
    sums = {carried: open_sum(context, carried.current.type, has_lanes=True) for carried in loop.carried}
    context.operands |= {carried.current: constant(0, carried.current.type) for carried in loop.carried}

    def emit_body(done: Container[Value], mask: Operand | None) -> None:
        with context.masked(mask):
            emit_block(context, loop.body, done)
            for carried, sum in sums.items():
                add_to_sum(context, sum, carried.updated)

    _emit_iterations(context, loop, start, stop, emit_body)
    for carried, sum in sums.items():
        total = total_of(context, sum, carried.current.type)
        context.operands[carried.current] = context.code.op("add", context.operands[carried.initial], total)


def _emit_iterations(context: Context, loop: Loop, start: Operand, stop: Operand, emit_body: _EmitBody) -> None:
    """Whole vectors of iterations for as far as the assumptions hold, and otherwise one iteration."""
    code, width, strides = context.code, context.width, Strides(loop.body, loop.counter, context.width)
    (test, attempt, wide, tail, single, after), variable = code.labels(6), code.variable(start)
    code.jump(test)
    code.enter(test)
    counter = context.operands[loop.counter] = code.load(variable, INDEX)
    left = code.op("sub", code.cast(stop, "i64"), code.cast(counter, "i64"))
    code.fork(code.op("le", constant(width, "i64"), left), attempt, tail)
    _enter_lanes(context, strides)
    code.fork(_all_hold(context, strides, constant(width, INDEX)), wide, single)
    most = code.op("and", code.cast(code.op("min", left, _LONGEST_SPAN), INDEX), -width)
    span = _longest_span(context, strides, most)
    _emit_vectors(context, strides, loop, span, emit_body)
    code.store(code.op("add", counter, span), variable)
    code.jump(test)
    context.strides, context.operands[loop.counter] = None, counter
    code.enter(tail)
    if context.choices.masks_the_rest:
        _emit_masked_vector(context, strides, code.cast(left, INDEX), emit_body, after)
    code.fork(code.op("lt", counter, stop), single, after)
    emit_body((), None)
    code.store(code.op("add", counter, 1), variable)
    code.jump(test)
    code.enter(after)


def _enter_lanes(context: Context, strides: Strides) -> None:
    context.strides = strides
    for value in _with_strides(strides):
        context.operands[value] = context.compute(value)


def _with_strides(strides: Strides) -> dict[Value, None]:
    """The early values that have one, in their order."""
    return dict.fromkeys(value for value in strides.early if strides[value] is not None)


def _emit_masked_vector(context: Context, strides: Strides, left: Operand, emit_body: _EmitBody, after: str) -> None:
    """Ends the loop with the iterations that are left, unless those are few, or the assumptions fail."""
    code = context.code
    attempt, masked, otherwise = code.labels(3)
    code.fork(code.op("le", constant(FEWEST_MASKED, INDEX), left), attempt, otherwise)
    _enter_lanes(context, strides)
    code.fork(_all_hold(context, strides, left), masked, otherwise)
    mask = code.op("lt", integers(range(context.width)), code.splat(left, context.width))
    emit_body(_with_strides(strides), mask)
    code.jump(after)
    context.strides = None
    code.enter(otherwise)


def _longest_span(context: Context, strides: Strides, most: Operand) -> Operand:
    """Mostly only the last vector meets an edge. If dropping that is not enough, halve the span."""
    code, width = context.code, context.width
    (attempt, shorten, found), variable = code.labels(3), code.variable(most)
    code.jump(attempt)
    code.enter(attempt)
    span = code.load(variable, INDEX)
    code.fork(code.op("xor", _all_hold(context, strides, span), 1), shorten, found)
    half = code.op("max", code.op("and", code.op("shr", span, 1), -width), width)
    code.store(code.select(code.op("eq", span, most), code.op("sub", span, width), half), variable)
    code.jump(attempt)
    code.enter(found)
    return span


def _emit_vectors(context: Context, strides: Strides, loop: Loop, span: Operand, emit_body: _EmitBody) -> None:
    code = context.code
    (body, after), variable = code.labels(2), code.variable(constant(0, "i64"))
    code.jump(body)
    code.enter(body)
    done = code.load(variable, "i64")
    for value in (loop.counter, *strides.early):
        stride = strides[value]
        if stride:
            first, travelled = context.operands[value], code.op("mul", done, stride)
            context.operands[value] = code.op("add", first, code.cast(travelled, value.type))
            context.long_indices[value] = code.op("add", code.cast(first, "i64"), travelled)
    emit_body(_with_strides(strides), None)
    done = code.op("add", done, context.width)
    code.store(done, variable)
    code.fork(code.op("le", code.cast(span, "i64"), done), after, body)
    context.long_indices = {}


def _all_hold(context: Context, strides: Strides, span: Operand) -> Operand:
    last = context.code.op("sub", span, 1)
    checks = [_holds(context, assumption, last) for assumption in strides.assumptions]
    return functools.reduce(functools.partial(context.code.op, "and"), checks, constant(1, BOOL))


def _holds(context: Context, assumption: Assumption, last_iteration: Operand) -> Operand:
    """A value with a stride is monotonic, so the first and the last iteration speak for all."""
    code, value = context.code, assumption.value
    if value.op == "select":
        condition = context.operands[value.args[0]]
        return condition if assumption.kind == "first operand" else code.op("xor", condition, 1)
    firsts, steps = [context.operands[arg] for arg in value.args], [context.stride(arg) or 0 for arg in value.args]
    lasts = [
        code.op("add", first, code.op("mul", code.cast(last_iteration, first.type), step))
        for first, step in zip(firsts, steps, strict=True)
    ]
    holds = _holds_at_ends(context, assumption, firsts, lasts)
    if value.op not in ("eq", "ne") and firsts[0].type[0] == "u":  # which wraps around at zero
        for first, last, step in zip(firsts, lasts, steps, strict=True):
            if step:
                holds = code.op("and", holds, code.op("le", *((first, last) if step > 0 else (last, first))))
    return holds


def _holds_at_ends(
    context: Context, assumption: Assumption, firsts: Sequence[Operand], lasts: Sequence[Operand]
) -> Operand:
    code, value = context.code, assumption.value

    def at_both_ends(op: str, order: int = 1) -> Operand:
        return code.op("and", code.op(op, *firsts[::order]), code.op(op, *lasts[::order]))

    if value.op in ("min", "max"):
        return at_both_ends("le", 1 if (value.op == "min") == (assumption.kind == "first operand") else -1)
    if value.op in ("eq", "ne"):
        is_same = code.op("eq", *firsts) if context.stride(value.args[0]) == context.stride(value.args[1]) else None
        firsts, lasts = ([end._replace(type=f"i{end.type[1:]}") for end in ends] for ends in (firsts, lasts))
        apart = code.op("or", at_both_ends("lt"), at_both_ends("lt", -1))
        return code.op("or", apart, is_same) if is_same else apart
    if firsts[0].type[0] == "u" and value.op != "floordiv":  # a check of an index, which is best taken to pass
        return at_both_ends(value.op)
    return code.op("eq", code.op(value.op, *firsts), code.op(value.op, *lasts))
