"""Branches, loops, comprehensions, `break`, `continue` and `assert`.

A `break`, `continue` or `return` sets a flag, and what it would skip goes into a branch on that flag.
"""

import ast
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from difflab.compiler.frontend import operations
from difflab.compiler.frontend.arrays import ArrayView
from difflab.compiler.frontend.assignment_nodes import bind_names
from difflab.compiler.frontend.calls import Call, ExitFlags, Transformer
from difflab.compiler.frontend.expression_nodes import translate_each, truth
from difflab.compiler.frontend.expressions import Expression, unwrap, wrap
from difflab.compiler.frontend.structures import items_of
from difflab.compiler.frontend.tracer import Tracer
from difflab.compiler.frontend.variables import Variable
from difflab.compiler.ir.nodes import BOOL, INDEX, Value, integer_range, is_float
from difflab.language import ti

_Range = tuple[Value, Value]  # its start and stop


def translate_block(call: Call, statements: Sequence[ast.stmt]) -> None:
    with call.variable_scope_guard():
        _statements(call, statements)


def _statements(call: Call, statements: Sequence[ast.stmt]) -> None:
    flag = call.exits[-1].is_skipping
    for number, statement in enumerate(statements, 1):
        call.translate(statement)
        if not flag.entries[0].equals(0):
            if statements[number:] and not flag.entries[0].equals(1):
                _unless_skipping(call, flag, statements[number:])
            return


def _unless_skipping(call: Call, flag: Variable, statements: Sequence[ast.stmt]) -> None:
    def go_on() -> None:
        _set(call.tracer, flag, False)
        _statements(call, statements)

    call.tracer.scopes.branch(flag.entries[0], functools.partial(_set, call.tracer, flag, True), go_on)


@contextlib.contextmanager
def exit_flags(call: Call, is_going: Variable | None = None) -> Iterator[ExitFlags]:
    """For the body of a function, or for one iteration."""
    call.exits.append(ExitFlags(is_going or _flag(call.tracer, True), _flag(call.tracer, False)))
    yield call.exits[-1]
    call.exits.pop()


def leave(tracer: Tracer, flags: ExitFlags) -> None:
    _set(tracer, flags.is_skipping, True)
    _set(tracer, flags.is_going, False)


def _flag(tracer: Tracer, value: bool) -> Variable:
    return Variable(tracer.scopes, [tracer.builder.constant(value, BOOL)])


def _set(tracer: Tracer, flag: Variable, value: bool) -> None:
    flag.replace([tracer.builder.constant(value, BOOL)])


def _if(call: Call, node: ast.If) -> None:
    condition = truth(call.tracer, call.translate(node.test))
    if isinstance(condition, bool):
        translate_block(call, node.body if condition else node.orelse)
        return
    sides = (functools.partial(translate_block, call, side) for side in (node.body, node.orelse))
    call.tracer.scopes.branch(condition, *sides)


def _break(call: Call, node: ast.Break) -> None:
    leave(call.tracer, call.exits[-1])


def _continue(call: Call, node: ast.Continue) -> None:
    _set(call.tracer, call.exits[-1].is_skipping, True)


@contextlib.contextmanager
def nested_loops(tracer: Tracer, ranges: Sequence[_Range], is_going: Variable | None = None) -> Iterator[list[Value]]:
    """One in another. Yields their counters."""
    is_going = is_going or _flag(tracer, True)
    with contextlib.ExitStack() as loops:
        yield [loops.enter_context(tracer.scopes.loop(start, stop, is_going)) for start, stop in ranges]


@contextlib.contextmanager
def _loop(call: Call, node: ast.For | ast.While, ranges: Sequence[_Range], is_going: Variable) -> Iterator[list[Value]]:
    _check_has_no_else(call, node)
    with (
        call.variable_scope_guard(),
        nested_loops(call.tracer, ranges, is_going) as counters,
        exit_flags(call, is_going),
    ):
        yield counters


def _check_has_no_else(call: Call, node: ast.For | ast.While) -> None:
    if node.orelse:
        call.tracer.refuse("has an `else`, which a kernel's loop cannot have. Set a flag before `break`.", SyntaxError)


def _while(call: Call, node: ast.While) -> None:
    tracer, b, is_going = call.tracer, call.tracer.builder, _flag(call.tracer, True)
    _, most = integer_range(INDEX)
    with _loop(call, node, [(b.size(0), b.size(most))], is_going):
        condition = truth(tracer, call.translate(node.test))
        sides = functools.partial(translate_block, call, node.body), functools.partial(_set, tracer, is_going, False)
        if isinstance(condition, bool):
            sides[not condition]()
        else:
            tracer.scopes.branch(condition, *sides)
    if tracer.is_guarded:
        tracer.fault(is_going.read()[0], f"has not ended after {most:,} iterations. Check its condition.", RuntimeError)


def _for(call: Call, node: ast.For) -> None:
    tracer, b, wrapper = call.tracer, call.tracer.builder, call.wrapper_of(node.iter)
    if wrapper == "static":
        _unroll(call, node)
        return
    names = Transformer.get_for_loop_targets(node)
    over = node.iter.args[0] if isinstance(node.iter, ast.Call) and wrapper == "grouped" else node.iter
    ranges, index_of = _ranges(call, over)
    if len(names) != (1 if wrapper == "grouped" else len(ranges)):
        tracer.refuse(f"names {len(names)} indices for a loop that has {len(ranges)}. Name each, or use ti.grouped.")
    for name in names if call.wrapper_of(over) != "ndrange" else ():
        if call.is_var_declared(name) and name in call.source.read_names:
            tracer.refuse(f"counts with '{name}', which is a variable already. Rename one of them.", SyntaxError)
    is_parallel = tracer.scopes.current.parent is None and not tracer.is_next_loop_serial
    tracer.is_next_loop_serial = False
    with _loop(call, node, ranges, _flag(tracer, True)) as counters:
        for loop in tracer.scopes.loops if is_parallel else ():
            loop.is_parallel = True
        indices = [index_of(b.cast(counter, INDEX)) for counter in counters]
        values = [Expression(indices, (len(indices),))] if wrapper == "grouped" else [Expression([i]) for i in indices]
        for name, value in zip(names, values, strict=True):
            call.create_variable(name, wrap(tracer.declare(value)))
        translate_block(call, node.body)


def _unroll(call: Call, node: ast.For) -> None:
    def iterate(item: object) -> None:
        with call.variable_scope_guard(), exit_flags(call, is_going):
            bind_names(call, node.target, item)
            translate_block(call, node.body)

    _check_has_no_else(call, node)
    tracer, is_going = call.tracer, _flag(call.tracer, True)
    for item in items_of(tracer, call.translate(node.iter)):
        if is_going.entries[0].equals(1):
            iterate(item)
        elif not is_going.entries[0].equals(0):
            tracer.scopes.branch(is_going.entries[0], functools.partial(iterate, item), lambda: None)


def _comprehension(call: Call, node: ast.ListComp | ast.GeneratorExp | ast.DictComp) -> Any:
    """It is unrolled. A generator expression gives a list."""

    def results(clauses: Sequence[ast.comprehension]) -> list[Any]:
        if not clauses:
            if isinstance(node, ast.DictComp):
                return [(call.translate(node.key), call.translate(node.value))]
            return [call.translate(node.elt)]
        with call.static_scope_guard():
            items = items_of(call.tracer, call.translate(clauses[0].iter))
        found = []
        for item in items:
            with call.variable_scope_guard():
                bind_names(call, clauses[0].target, item)
                with call.static_scope_guard():
                    is_kept = all(map(call.translate, clauses[0].ifs))
                found += results(clauses[1:]) if is_kept else []
        return found

    found = results(node.generators)
    return dict(found) if isinstance(node, ast.DictComp) else found


def _ranges(call: Call, over: ast.expr) -> tuple[list[_Range], Callable[[Value], Value]]:
    """Those of a run-time `for`, and the way from a counter to its index."""
    tracer = call.tracer
    is_range = isinstance(over, ast.Call) and isinstance(over.func, ast.Name) and over.func.id == "range"
    if isinstance(over, ast.Call) and (is_range or call.wrapper_of(over) == "ndrange"):
        given = translate_each(call, over.args)
        if is_range and len(given) == 3:
            return _stepped_range(tracer, *(_bound(tracer, end) for end in given))
        sides = [given if len(given) != 1 else given[0]] if is_range else given
    else:
        iterable = call.translate(over)
        if isinstance(iterable, ti.Field):
            tracer.refuse("uses a Taichi field, which torch cannot see. Pass a tensor as an ndarray argument.")
        if not isinstance(iterable, ArrayView | ti.lang._ndrange._Ndrange):
            tracer.refuse("loops over what is no range or array. Unroll it with ti.static(...).", TypeError)
        sides = list(iterable.shape if isinstance(iterable, ArrayView) else iterable.bounds)
    pairs = [
        items_of(tracer, side) if isinstance(side, list | tuple) or unwrap(side).shape else [0, side] for side in sides
    ]
    if any(len(pair) != 2 for pair in pairs):
        tracer.refuse("has a range that is neither a stop nor a start and a stop.", TypeError)
    return [(_bound(tracer, start), _bound(tracer, stop)) for start, stop in pairs], lambda counter: counter


def _stepped_range(
    tracer: Tracer, start: Value, stop: Value, step: Value
) -> tuple[list[_Range], Callable[[Value], Value]]:
    b = tracer.builder
    is_falling = step.is_constant and step.detail < 0  # the prover bounds only a quotient by what is positive
    first, last, stride = (stop, start, b.op("neg", step)) if is_falling else (start, stop, step)
    count = b.op("neg", b.op("floordiv", b.op("sub", first, last), stride))
    return [(b.size(0), count)], lambda counter: b.op("add", start, b.op("mul", counter, step))


def _bound(tracer: Tracer, end: object) -> Value:
    expression = unwrap(end)
    if expression.shape:
        tracer.refuse("has a vector as the end of a range. Give it a number.", TypeError)
    value = expression.read()[0]
    if is_float(value.type) and not operations.is_whole(value):
        value = tracer.integer(value, "a range's end")
    if value.type == "u32":  # so that one past the largest index is an overflow
        value = tracer.builder.cast(value, "i64")
    return tracer.builder.cast(value, INDEX)


def _assert(call: Call, node: ast.Assert) -> None:
    if call.source.is_library:  # Taichi's own hold only in its debug mode
        return
    condition = truth(call.tracer, call.translate(node.test))
    b = call.tracer.builder
    has_failed = b.constant(not condition, BOOL) if isinstance(condition, bool) else b.negation(condition)
    call.tracer.fault(has_failed, "failed.", AssertionError)


HANDLERS: dict[type[ast.AST], Callable[[Call, Any], Any]] = {
    ast.If: _if,
    ast.For: _for,
    ast.While: _while,
    ast.ListComp: _comprehension,
    ast.GeneratorExp: _comprehension,
    ast.DictComp: _comprehension,
    ast.Break: _break,
    ast.Continue: _continue,
    ast.Assert: _assert,
}
