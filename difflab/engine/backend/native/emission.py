"""Turns intermediate code into LLVM's, for one element at a time or in lanes.

Lanes are either environments, for the whole of the code, or the turns of one loop. Where lanes disagree about a branch,
both sides run, each under a mask of the lanes that take it.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping

from difflab.engine.backend.native.assembly import Assembly, Operand, constant, integers, kind
from difflab.engine.backend.native.ir import (
    ACCESSES,
    BOOL,
    INDEX,
    Block,
    Branch,
    Loop,
    Value,
    accesses,
    blocks_of,
    is_float,
    operands,
    walk,
)
from difflab.engine.backend.native.memory_access import Lanes, runs_of
from difflab.engine.backend.native.strides import Assumption, Strides

FAULT_SLOT, PART = Operand("%fault", "ptr"), Operand("%part", "i64")
SHARE = Operand("%low", "i64"), Operand("%high", "i64")
_LONGEST_SPAN = 2**16  # turns, so that a stride times that does not overflow
_SHORT_BRANCH = 24  # operations, which cost less than a jump that is mispredicted
_DECIDING = ("min", "max", "abs", "floor", "ceil", "round", "remainder")
_CHEAP = ("add", "sub", "mul", "div", "neg", "abs", "min", "max", "select", "cast", "sqrt", "floor")


@dataclasses.dataclass(frozen=True)
class Choices:
    width: int
    across_environments: bool
    in_lanes: frozenset[Loop]
    on_threads: frozenset[Loop]


class Emitter:
    def __init__(self, root: Block, choices: Choices, inputs: Mapping[str, Operand]) -> None:
        """`inputs` has each argument and each memory, by name."""
        self.code, self._choices, self._inputs, self._width = Assembly(_is_smooth(root)), choices, inputs, choices.width
        self._strides = Strides(root, None, self._width) if choices.across_environments else None
        self._mask: Operand | None = None
        self._made: dict[Value, Operand] = {}  # a value with a stride is lane 0's
        self._spread: dict[Value, Operand] = {}
        self._long: dict[Value, Operand] = {}  # indices as 64 bits, in which form LLVM makes them running pointers
        self._sums: dict[tuple[str, Value, int, int], Operand] = {}  # by memory, index, offset and width
        self._escaping = set(_escaping(root))
        self._block(root)

    def _stride(self, value: Value) -> int | None:
        return 0 if self._strides is None else self._strides[value]

    def _vector(self, value: Value) -> Operand:
        made = self._made[value]
        if not made.width and value not in self._spread:
            spread = self.code.splat(made, self._width)
            if stride := self._stride(value):
                spread = self.code.op("add", spread, integers(range(0, stride * self._width, stride), value.type))
            self._spread[value] = spread
        return made if made.width else self._spread[value]

    def _like(self, value: Value, is_vector: bool) -> Operand:
        return self._vector(value) if is_vector else self._made[value]

    @contextlib.contextmanager
    def _scope(self, mask: Operand | None) -> Iterator[None]:
        outside = self._mask, self._spread
        self._mask, self._spread = mask, dict(self._spread)
        yield
        self._mask, self._spread = outside

    def _block(self, block: Block, done: frozenset[Value] = frozenset()) -> None:
        runs = runs_of(block)
        for node in block.nodes:
            if isinstance(node, Branch):
                self._branch(node)
            elif isinstance(node, Loop):
                self._loop(node)
            elif node.op == "load":
                if node is runs[node].members[0]:
                    self._load(runs[node].members)
            elif node.op in ACCESSES:
                if node is runs[node].members[-1]:
                    self._write(runs[node].members)
            elif node.op == "fault":
                self._fault(node)
            elif node not in done:
                self._made[node] = self._computed(node)

    def _computed(self, value: Value) -> Operand:
        code, op = self.code, value.op
        if op == "constant":
            return constant(value.detail, value.type)
        if op == "argument":
            return self._inputs[value.detail]
        is_vector = self._stride(value) is None
        if op == "select" and self._stride(value.args[0]) == 0:
            return code.select(self._made[value.args[0]], *(self._like(arg, is_vector) for arg in value.args[1:]))
        args = [self._like(arg, is_vector) for arg in value.args]
        if op == "final":
            return args[0]
        if op == "reinterpret":
            return code.value(value.type, args[0].width, f"bitcast {args[0]} to {kind(value.type, args[0].width)}")
        return (
            code.select(*args)
            if op == "select"
            else code.cast(args[0], value.type)
            if op == "cast"
            else code.op(op, *args)
        )

    def _within_mask(self, condition: Operand) -> Operand:
        return condition if self._mask is None else self.code.select(self._mask, condition, 0)

    def _fault(self, fault: Value) -> None:
        code, (report, after) = self.code, self.code.labels(2)
        is_varying = self._stride(fault.args[0]) != 0
        code.fork(
            code.any(self._within_mask(self._vector(fault.args[0]))) if is_varying else self._made[fault.args[0]],
            report,
            after,
        )
        code.store(constant(fault.detail, "i64"), FAULT_SLOT)
        code.jump(after)
        code.enter(after)

    # Memory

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
        return Lanes(
            code, self._width, self._inputs[array.memory], array.type, self._long.get(base, index), stride, self._mask
        )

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
        running = self._sums.get((*_target(write), offset, value.width))
        pointer = running or self._pointer(write, offset)
        if write.op == "accumulate":
            value = value if mask is None else code.select(mask, value, 0)
            value = code.total(value) if value.width and not (running or write.detail.array.is_wide) else value
            value = code.op("add", code.load(pointer, value.type, value.width), value)
        elif mask is not None:
            value = code.select(mask, value, code.load(pointer, value.type, value.width))
        code.store(value, pointer)

    @contextlib.contextmanager
    def _summing(self, loop: Loop) -> Iterator[None]:
        """Keep in registers the sums whose place the loop does not change, and add them to memory after it."""
        code, found, opened = self.code, accesses(loop.body), {}
        others = {access.detail.array.memory for access in found if access.op != "accumulate"}
        has_lanes = any(inner.body.is_within(loop.body) for inner in self._choices.in_lanes)
        widths = [self._width] if self._strides is not None else [0, self._width] if has_lanes else [0]
        for write in found:
            base = write.args[0]
            if (
                write.detail.array.memory not in others
                and not base.block.is_within(loop.body)
                and not self._stride(base)
            ):
                for width in widths if self._stride(base) == 0 else ():
                    if (key := (*_target(write), write.detail.offset, width)) not in self._sums:
                        self._sums[key], opened[key] = code.variable(constant(0, write.type, width)), write
        yield
        for key, write in opened.items():
            total, (add, after) = code.load(self._sums.pop(key), write.type, key[-1]), code.labels(2)
            total = code.total(total) if total.width and not write.detail.array.is_wide else total
            code.fork(code.any(code.op("ne", total, 0)), add, after)  # a place that was never reached may not exist
            pointer = self._pointer(write, write.detail.offset)
            code.store(code.op("add", code.load(pointer, total.type, total.width), total), pointer)
            code.jump(after)
            code.enter(after)

    # Control

    def _branch(self, branch: Branch) -> None:
        code, condition = self.code, self._made[branch.condition]
        for block, is_yes in ((branch.yes, True), (branch.no, False)):
            is_short = len(block.nodes) <= (_SHORT_BRANCH if condition.width else 2)
            if is_short and all(isinstance(node, Value) and node.op in _CHEAP for node in block.nodes):
                self._block(block)
                continue
            is_taken = condition if is_yes else code.op("xor", condition, 1)
            mask = self._within_mask(is_taken) if condition.width else self._mask
            (inside, after), test = code.labels(2), code.any(mask) if mask and condition.width else is_taken
            before = code.label
            code.fork(test, inside, after)
            with self._scope(mask):
                self._block(block)
            end = code.label
            code.jump(after)
            code.enter(after)
            for value in (node for node in walk(block) if (node, block) in self._escaping):
                assert isinstance(value, Value)
                made = self._made[value]
                otherwise = "zeroinitializer" if made.type[0] != "f" else "undef"
                text = f"phi {made.kind} [{made.name}, %{end}], [{otherwise}, %{before}]"
                self._made[value] = code.value(made.type, made.width, text)

    def _loop(self, loop: Loop) -> None:
        is_vector = self._stride(loop.counter) != 0
        start, stop = (
            self._like(loop.start, is_vector),
            self._like(loop.stop, is_vector or self._stride(loop.stop) != 0),
        )
        if loop in self._choices.on_threads:
            unit = self._width if loop in self._choices.in_lanes else 1
            start, end = self._own_part(start, self.code.highest(stop), unit)
            stop = self.code.op("min", stop, self.code.splat(end, stop.width)) if stop.width else end
        with self._summing(loop):
            if loop in self._choices.in_lanes:
                self._loop_in_lanes(loop, start, stop)
            else:
                self._plain_loop(loop, start, stop)

    def _own_part(self, start: Operand, stop: Operand, unit: int) -> tuple[Operand, Operand]:
        code = self.code
        first, last = code.cast(start, "i64"), code.cast(stop, "i64")
        units = code.op("div", code.op("add", code.op("max", code.op("sub", last, first), 0), unit - 1), unit)
        ends = (code.op("shr", code.op("mul", units, share), 16) for share in SHARE)
        low, high = (code.op("min", code.op("add", first, code.op("mul", end, unit)), last) for end in ends)
        return code.cast(low, INDEX), code.cast(high, INDEX)

    def _plain_loop(self, loop: Loop, start: Operand, stop: Operand) -> None:
        code, (test, body, after) = self.code, self.code.labels(3)
        firsts = {c.current: self._like(c.first, self._stride(c.current) is None) for c in loop.carried}
        firsts[loop.counter] = code.op("sub", code.highest(stop), 1) if loop.is_backwards else start
        variables = {value: code.variable(first) for value, first in firsts.items()}
        code.jump(test)
        code.enter(test)
        self._made |= {value: code.load(variables[value], first.type, first.width) for value, first in firsts.items()}
        counter, diverges = self._made[loop.counter], self._strides is not None and self._strides.diverges(loop)
        with self._scope(self._mask):
            below = code.op(
                "lt",
                self._like(loop.counter, diverges),
                code.splat(stop, self._width) if diverges and not stop.width else stop,
            )
            going = code.op("and", below, self._like(loop.going, diverges)) if loop.going else below
            self._mask = self._within_mask(going) if diverges else self._mask
            is_left = code.any(self._mask) if diverges and self._mask else going
            if loop.is_backwards:  # a lane whose count is lower waits at first
                work, rest = code.labels(2)
                code.fork(code.op("le", start, counter), work, after)
                code.fork(is_left, body, rest)
                self._block(loop.body)
                code.jump(rest)
                code.enter(rest)
            else:
                code.fork(is_left, body, after)
                self._block(loop.body)
            for carried in loop.carried:
                current = self._made[carried.current]
                following = self._like(carried.following, bool(current.width))
                kept = code.select(self._mask, following, current) if diverges and self._mask else following
                code.store(kept, variables[carried.current])
        step = "sub" if loop.is_backwards else "add"
        code.store(
            code.value(INDEX, counter.width, f"{step} nsw {counter}, {constant(1, INDEX, counter.width).name}"),
            variables[loop.counter],
        )
        code.jump(test)
        code.enter(after)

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

        def at_both_ends(op: str, order: int = 1) -> Operand:
            return code.op("and", code.op(op, *firsts[::order]), code.op(op, *lasts[::order]))

        if value.op in ("min", "max"):
            return at_both_ends("le", 1 if (value.op == "min") == (assumption.kind == "first operand") else -1)
        if value.op in ("eq", "ne"):
            is_same = code.op("eq", *firsts) if self._stride(value.args[0]) == self._stride(value.args[1]) else None
            firsts, lasts = ([end._replace(type=f"i{end.type[1:]}") for end in ends] for ends in (firsts, lasts))
            apart = code.op("or", at_both_ends("lt"), at_both_ends("lt", -1))
            return code.op("or", apart, is_same) if is_same else apart
        if firsts[0].type[0] == "u" and value.op != "floordiv":  # it may wrap around between the ends
            return at_both_ends(value.op)
        return code.op("eq", code.op(value.op, *firsts), code.op(value.op, *lasts))


def _is_smooth(code: Block) -> bool:
    """Whether no float decides anything. Otherwise an adjoint must round as its stage did, to decide the same."""
    values = (node for node in walk(code) if isinstance(node, Value) and node.args and is_float(node.args[0].type))
    return all(is_float(value.type) and value.op not in _DECIDING for value in values)


def _target(write: Value) -> tuple[str, Value]:
    return write.detail.array.memory, write.args[0]


def _escaping(block: Block) -> Iterator[tuple[Value, Block]]:
    """Each value that is used outside the branch that makes it, with each block that it has to leave."""
    for node in block.nodes:
        uses = [] if isinstance(node, Value) and node.op == "final" else [(value, block) for value in operands(node)]
        uses += [(carried.following, node.body) for carried in node.carried] if isinstance(node, Loop) else []
        for value, user in uses:
            left: Block | None = value.block
            while left is not None and not user.is_within(left):
                yield value, left
                left = left.parent
        for inner in blocks_of(node):
            yield from _escaping(inner)
