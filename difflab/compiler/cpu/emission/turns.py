"""Runs the turns of a loop as lanes."""

import functools

from difflab.compiler.cpu.assembly import Operand, constant
from difflab.compiler.cpu.emission.control import Control
from difflab.compiler.cpu.strides import Assumption, Strides
from difflab.compiler.ir.nodes import BOOL, INDEX, Loop

_LONGEST_SPAN = 2**16  # turns, so that a stride times that does not overflow


class Emitter(Control):
    def _loop_in_lanes(self, loop: Loop, start: Operand, stop: Operand) -> None:
        """Whole vectors of turns for as far as the assumptions hold, and otherwise one turn."""
        code, width, strides = self.code, self._width, Strides(loop.body, loop.counter, self._width)
        (test, attempt, wide, tail, single, after), variable = code.labels(6), code.variable(start)
        code.jump(test)
        code.enter(test)
        counter = self._made[loop.counter] = code.load(variable, INDEX)
        left = code.op("sub", code.cast(stop, "i64"), code.cast(counter, "i64"))
        code.fork(code.op("le", constant(width, "i64"), left), attempt, tail)
        self._strides = strides
        for value in strides.early:
            if strides[value] is not None:
                self._made[value] = self._computed(value)
        code.fork(self._all_hold(constant(width, INDEX)), wide, single)
        span = self._longest_span(code.op("and", code.cast(code.op("min", left, _LONGEST_SPAN), INDEX), -width))
        self._vectors_of_turns(loop, span)
        code.store(code.op("add", counter, span), variable)
        code.jump(test)
        self._strides, self._made[loop.counter] = None, counter
        code.enter(tail)
        code.fork(code.op("lt", counter, stop), single, after)
        with self._scope(None):
            self._block(loop.body)
        code.store(code.op("add", counter, 1), variable)
        code.jump(test)
        code.enter(after)

    def _longest_span(self, most: Operand) -> Operand:
        """Mostly only the last vector meets an edge. If dropping that is not enough, halve the span."""
        code, (attempt, shorten, found), width = self.code, self.code.labels(3), self._width
        variable = code.variable(most)
        code.jump(attempt)
        code.enter(attempt)
        span = code.load(variable, INDEX)
        code.fork(code.op("xor", self._all_hold(span), 1), shorten, found)
        half = code.op("max", code.op("and", code.op("shr", span, 1), -width), width)
        code.store(code.select(code.op("eq", span, most), code.op("sub", span, width), half), variable)
        code.jump(attempt)
        code.enter(found)
        return span

    def _vectors_of_turns(self, loop: Loop, span: Operand) -> None:
        assert self._strides is not None
        code, (body, after), early = self.code, self.code.labels(2), self._strides.early
        variable = code.variable(constant(0, "i64"))
        code.jump(body)
        code.enter(body)
        done = code.load(variable, "i64")
        for value in (loop.counter, *early):
            if stride := self._stride(value):
                first, travelled = self._made[value], code.op("mul", done, stride)
                self._made[value] = code.op("add", first, code.cast(travelled, value.type))
                self._long[value] = code.op("add", code.cast(first, "i64"), travelled)
        with self._scope(None):
            self._block(loop.body, frozenset(value for value in early if self._stride(value) is not None))
        code.store(done := code.op("add", done, self._width), variable)
        code.fork(code.op("le", code.cast(span, "i64"), done), after, body)
        self._long = {}

    def _all_hold(self, span: Operand) -> Operand:
        assert self._strides is not None
        last = self.code.op("sub", span, 1)
        checks = [self._holds(assumption, last) for assumption in self._strides.assumptions]
        return functools.reduce(functools.partial(self.code.op, "and"), checks, constant(1, BOOL))

    def _holds(self, assumption: Assumption, last_turn: Operand) -> Operand:
        """A value with a stride is monotonic, so the first and the last turn speak for all."""
        code, value = self.code, assumption.value
        if value.op == "select":
            condition = self._made[value.args[0]]
            return condition if assumption.kind == "first operand" else code.op("xor", condition, 1)
        firsts = [self._made[arg] for arg in value.args]
        lasts = [
            code.op("add", self._made[a], code.op("mul", code.cast(last_turn, a.type), self._stride(a) or 0))
            for a in value.args
        ]

        if value.op not in ("eq", "ne") and firsts[0].type[0] == "u":  # which wraps around at zero
            ends = zip(firsts, lasts, map(self._stride, value.args), strict=True)
            in_order = [code.op("le", *((a, b) if stride > 0 else (b, a))) for a, b, stride in ends if stride]
            return functools.reduce(
                functools.partial(code.op, "and"), in_order, self._at_ends(assumption, firsts, lasts)
            )
        return self._at_ends(assumption, firsts, lasts)

    def _at_ends(self, assumption: Assumption, firsts: list[Operand], lasts: list[Operand]) -> Operand:
        code, value = self.code, assumption.value

        def at_both_ends(op: str, order: int = 1) -> Operand:
            return code.op("and", code.op(op, *firsts[::order]), code.op(op, *lasts[::order]))

        if value.op in ("min", "max"):
            return at_both_ends("le", 1 if (value.op == "min") == (assumption.kind == "first operand") else -1)
        if value.op in ("eq", "ne"):
            is_same = code.op("eq", *firsts) if self._stride(value.args[0]) == self._stride(value.args[1]) else None
            firsts, lasts = ([end._replace(type=f"i{end.type[1:]}") for end in ends] for ends in (firsts, lasts))
            apart = code.op("or", at_both_ends("lt"), at_both_ends("lt", -1))
            return code.op("or", apart, is_same) if is_same else apart
        if firsts[0].type[0] == "u" and value.op != "floordiv":  # a check of an index, which is best taken to pass
            return at_both_ends(value.op)
        return code.op("eq", code.op(value.op, *firsts), code.op(value.op, *lasts))
