"""Builds IR. It folds constants and reuses equal values, and at higher levels simplifies more."""

import contextlib
import enum
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from difflab.compiler.ir.nodes import (
    BOOL,
    COMPARISONS,
    INDEX,
    STATEMENTS,
    Array,
    Block,
    Branch,
    Fault,
    Loop,
    Place,
    Position,
    Value,
    bits,
    integer_range,
    is_float,
    is_signed,
)

_COMMUTATIVE = ("add", "mul", "and", "or", "xor", "eq", "ne")
_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor", *COMPARISONS)},
    **{"and": operator.and_, "or": operator.or_, "min": min, "max": max},
}


class Level(enum.IntEnum):
    """How far a builder may depart from what it is told."""

    LITERAL = 0  # each operation stays where it is, for the guards. Arrays may turn out to overlap.
    SIMPLIFIED = 1  # identities are applied, loads are reused, and integer arithmetic leaves loops and branches
    FINAL = 2  # floats and loads leave loops too, and addresses are flattened


class Builder:
    def __init__(self, written: Collection[str] = (), level: Level = Level.SIMPLIFIED) -> None:
        """`written` names the memories that the code changes."""
        self.root = self.current = Block(None)
        self.position: Position | None = None  # given to each new value
        self._written, self._level, self._numbers = written, level, itertools.count()
        self._known: dict[tuple[Any, ...], Value] = {}
        self._versions: dict[str, int] = {}  # of each memory, which every write changes

    # Arithmetic

    def constant(self, number: float, type: str) -> Value:
        if type == "f32":
            with np.errstate(over="ignore"):
                number = float(np.float32(number))
        elif type == "f64":
            number = float(number)
        else:
            lowest, _ = integer_range(type)
            number = (int(number) - lowest) % 2 ** bits(type) + lowest
        return self._value("constant", type, (), number, self.root, key=repr(number))

    def argument(self, name: str, type: str) -> Value:
        return self._value("argument", type, (), name, self.root)

    def size(self, size: int | str) -> Value:
        return self.argument(size, INDEX) if isinstance(size, str) else self.constant(size, INDEX)

    def op(self, op: str, *given: Value | float) -> Value:
        """An operation on values of one type, which any plain numbers among them take."""
        type = next(value.type for value in given if isinstance(value, Value))
        args = [value if isinstance(value, Value) else self.constant(value, type) for value in given]
        if op in _COMMUTATIVE:
            args.sort(key=lambda value: (value.is_constant, value.number))
        result = BOOL if op in (*COMPARISONS, "is_zero") else type
        if op in _FOLDS and all(value.is_constant and math.isfinite(value.detail) for value in args):
            folded = _FOLDS[op](*(value.detail for value in args))
            if self._may_fold(folded, result):
                return self.constant(folded, result)
        may_simplify = len(args) == 2 and (self._level > Level.LITERAL or type == BOOL)
        return (self._simplified(op, *args) if may_simplify else None) or self._pure(op, result, tuple(args))

    def _may_fold(self, number: float, type: str) -> bool:
        """An overflow has to stay for its guard to find."""
        if self._level > Level.LITERAL or not is_signed(type):
            return True
        lowest, highest = integer_range(type)
        return lowest <= number <= highest

    def _simplified(self, op: str, a: Value, b: Value) -> Value | None:
        if (b.equals(0) and op in ("add", "sub", "or", "xor", "shl", "shr")) or (a is b and op in ("and", "or")):
            return a
        if b.equals(1) and (op in ("mul", "div") or (op == "floordiv" and not is_float(a.type))):
            return a
        if b.equals(0) and op in ("mul", "and"):  # even of a NaN: the zeros of a constant matrix must cost nothing
            return b
        if a.type == BOOL:
            if b.equals(1) and op == "xor" and a.op == "xor" and a.args[1].equals(1):
                return a.args[0]
            return {"and": a, "or": b}.get(op) if b.equals(1) else None
        return self._simplified_float(op, a, b) if is_float(a.type) else self._simplified_integer(op, a, b)

    def _simplified_float(self, op: str, a: Value, b: Value) -> Value | None:
        if op == "div" and b.is_constant and abs(math.frexp(b.detail)[0]) == 0.5 and 1e-30 < abs(b.detail) < 1e30:
            return self.op("mul", a, 1 / b.detail)
        if op in ("add", "sub") and b.op == "neg":
            return self.op("sub" if op == "add" else "add", a, b.args[0])
        return self.op("neg", b) if op == "sub" and a.equals(0) else None

    def _simplified_integer(self, op: str, a: Value, b: Value) -> Value | None:
        """A constant term moves outward, to become an address's offset."""
        if op in ("floordiv", "mod") and a.is_constant and b.is_constant and b.detail:
            return self.constant(getattr(operator, op)(a.detail, b.detail), a.type)
        if op == "sub" and b.is_constant:
            return self.op("add", a, -b.detail)
        if op == "shl" and b.is_constant and 0 <= b.detail < bits(a.type):
            return self.op("mul", a, 2**b.detail)
        (x, c), (y, d) = split_constant(a), split_constant(b)
        if op == "mul" and c and b.is_constant:
            return self.op("add", self.op("mul", x, b), c * b.detail)
        if op == "add" and c and b.is_constant:
            return self.op("add", x, c + b.detail)
        if op in ("add", "sub") and (c or d):
            return self.op("add", self.op(op, x, y), c + d if op == "add" else c - d)
        return None

    def negation(self, condition: Value) -> Value:
        return self.op("xor", condition, 1)

    def cast(self, value: Value, type: str) -> Value:
        if value.type == type:
            return value
        if type == BOOL:
            return value.args[0] if value.op == "cast" and value.args[0].type == BOOL else self.op("ne", value, 0)
        if value.is_constant:
            is_defined = is_float(type) or not is_float(value.type) or abs(value.detail) < 2**31
            if is_defined and (not is_signed(value.type) or self._may_fold(value.detail, type)):
                return self.constant(value.detail, type)
        return self._pure("cast", type, (value,))

    def reinterpret(self, value: Value, type: str) -> Value:
        return value if value.type == type else self._pure("reinterpret", type, (value,))

    def select(self, condition: Value, yes: Value, no: Value | float, *, is_guard: bool = False) -> Value:
        """A guard is a bounds check. Its false case raises an error later, so an analysis may assume the true one."""
        no = no if isinstance(no, Value) else self.constant(no, yes.type)
        if condition.is_constant or yes is no:
            return no if condition.equals(0) else yes
        if yes.type == BOOL and yes.is_constant and no.is_constant:
            return condition if yes.detail else self.negation(condition)
        return self._pure("select", yes.type, (condition, yes, no), is_guard)

    # Memory and other effects

    def load(self, array: Array, indices: Sequence[Value]) -> Value:
        address, place = self._address(array, indices)
        if self._level == Level.LITERAL:
            return self.append("load", array.type, address, place)
        pairs = zip(indices, array.sizes, strict=True)
        is_inside = all(i.is_constant and isinstance(size, int) and 0 <= i.detail < size for i, size in pairs)
        may_leave = self._level == Level.FINAL and is_inside and array.memory not in self._written
        key = array, place.offset, self._versions.get(array.memory)
        return self._value("load", array.type, address, place, self.root if may_leave else self.current, key=key)

    def write(self, op: str, array: Array, indices: Sequence[Value], value: Value) -> Value | None:
        """One of `WRITES`. One that is checked or atomic gives the old value."""
        if op == "accumulate" and value.equals(0) and self._level > Level.LITERAL:
            return None
        address, place = self._address(array, indices)
        written = self.append(op, array.type, (*address, self.cast(value, array.type)), place)
        self._versions[array.memory] = next(self._numbers)
        return None if op in STATEMENTS else written

    def fault(self, condition: Value, fault: Fault) -> None:
        if not condition.equals(0):
            self._value("fault", BOOL, (condition,), fault, self.current)

    def _address(self, array: Array, indices: Sequence[Value]) -> tuple[tuple[Value, ...], Place]:
        if self._level < Level.FINAL:
            return tuple(indices), Place(array, tuple(indices))
        flat = zero = self.constant(0, INDEX)
        for index, size in zip(indices, array.sizes, strict=True):
            flat = self.op("add", self.op("mul", flat, self.size(size)), index)
        flat = self.op("add", flat, self.size(array.start))
        base, offset = (zero, flat.detail) if flat.is_constant else split_constant(flat)
        return (base,), Place(array, tuple(indices), offset)

    # Control flow

    def open_block(self, *, is_loop: bool = False) -> Block:
        """Build into a new block, which after `close_block` is for a branch or a loop to place."""
        outer = self.current
        self.current = block = Block(outer, outer.loop, outer.depth + 1)
        if is_loop:
            block.loop = block
            self._versions |= dict.fromkeys(self._written, next(self._numbers))
        return block

    def close_block(self) -> None:
        assert self.current.parent is not None
        self.current.is_open = False
        self.current = self.current.parent

    @contextlib.contextmanager
    def block(self, *, is_loop: bool = False) -> Iterator[Block]:
        yield self.open_block(is_loop=is_loop)
        self.close_block()

    def branch(self, condition: Value, yes: Block, no: Block) -> None:
        if not all(isinstance(node, Value) and node.op == "fault" for node in yes.nodes + no.nodes):
            self.current.nodes.append(Branch(condition, yes, no))
            return
        for block, is_taken in ((yes, condition), (no, self.negation(condition))):
            for node in block.nodes:
                assert isinstance(node, Value)
                self.fault(self.op("and", is_taken, node.args[0]), node.detail)

    @contextlib.contextmanager
    def loop(self, start: Value, stop: Value) -> Iterator[Loop]:
        with self.block(is_loop=True) as body:
            loop = Loop(self.create("counter", INDEX), start, stop, body)
            yield loop
        self.current.nodes.append(loop)

    def final(self, carried: Value) -> Value:
        """What a loop that has just ended left in one of its variables."""
        return self._value("final", carried.type, (carried,), None, self.current)

    # Values

    def create(self, op: str, type: str, block: Block | None = None) -> Value:
        """A value that a loop defines, by default the current one."""
        return Value(op, type, (), None, block or self.current, next(self._numbers), self.position)

    def append(
        self, op: str, type: str, args: tuple[Value, ...] = (), detail: Any = None, block: Block | None = None
    ) -> Value:
        """A value that equals no other, at the end of a block: by default, the current one."""
        value = Value(op, type, args, detail, block or self.current, next(self._numbers), self.position)
        value.block.nodes.append(value)
        return value

    def _pure(self, op: str, type: str, args: tuple[Value, ...], detail: Any = None) -> Value:
        """No operation can trap, so it may go as far out as its arguments allow."""
        if self._level == Level.LITERAL:
            return self._value(op, type, args, detail, self.current)
        block = self.root
        for value in args:
            if not value.block.is_open:
                block = self.current
            elif value.block.depth > block.depth:
                block = value.block
        if is_float(type) and not (self._level == Level.FINAL and block.loop is not self.current.loop):
            block = self.current
        return self._value(op, type, args, detail, block)

    def _value(self, op: str, type: str, args: tuple[Value, ...], detail: Any, block: Block, key: Any = None) -> Value:
        identity = op, type, args, detail if key is None else key
        value = self._known.get(identity)
        if value is None or not value.block.is_open:
            value = self._known[identity] = Value(op, type, args, detail, block, next(self._numbers), self.position)
            block.nodes.append(value)
        return value


def split_constant(value: Value) -> tuple[Value, int]:
    """An integer as another and a constant term."""
    return (value.args[0], value.args[1].detail) if value.op == "add" and value.args[1].is_constant else (value, 0)
