"""Builds intermediate code. It folds constants, reuses equal values and lifts out of loops what they do not change."""

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from difflab.compiler.ir.nodes import BOOL, COMPARISONS, INDEX, Array, Block, Branch, Loop, Place, Value, bits, is_float

_COMMUTATIVE = ("add", "mul", "and", "or", "xor", "eq", "ne")
_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor", *COMPARISONS)},
    **{"and": operator.and_, "or": operator.or_, "min": min, "max": max},
}


class Builder:
    def __init__(self, written: Collection[str] = (), *, lifts: bool = False) -> None:
        """Only if it `lifts` do floats and loads leave a loop. `written` names the memories that the code changes."""
        self.root = self.current = Block(None)
        self._written, self._lifts, self._numbers = written, lifts, itertools.count()
        self._known: dict[tuple[Any, ...], Value] = {}
        self._versions: dict[str, int] = {}

    def constant(self, number: float, type: str) -> Value:
        if type == "f32":
            with np.errstate(over="ignore"):
                number = float(np.float32(number))
        elif type == "f64":
            number = float(number)
        else:
            lowest = -(2 ** (bits(type) - 1)) if type[0] == "i" else 0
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
        result = BOOL if op in COMPARISONS else type
        if op in _FOLDS and all(value.is_constant and math.isfinite(value.detail) for value in args):
            return self.constant(_FOLDS[op](*(value.detail for value in args)), result)
        return (self._simplified(op, *args) if len(args) == 2 else None) or self._pure(op, result, tuple(args))

    def _simplified(self, op: str, a: Value, b: Value) -> Value | None:
        """As in Taichi, 0 * x is 0 whatever x is. An integer's constant term moves outward, to become an offset."""
        if (b.equals(0) and op in ("add", "sub", "or", "xor", "shl", "shr")) or (a is b and op in ("and", "or")):
            return a
        if b.equals(1) and (op in ("mul", "div") or (op == "floordiv" and not is_float(a.type))):
            return a
        if b.equals(0) and op in ("mul", "and"):
            return b
        if a.type == BOOL:
            if b.equals(1) and op == "xor" and a.op == "xor" and a.args[1].equals(1):
                return a.args[0]
            return {"and": a, "or": b}.get(op) if b.equals(1) else None
        if is_float(a.type):
            if op == "div" and b.is_constant and abs(math.frexp(b.detail)[0]) == 0.5 and 1e-30 < abs(b.detail) < 1e30:
                return self.op("mul", a, 1 / b.detail)
            if op in ("add", "sub") and b.op == "neg":
                return self.op("sub" if op == "add" else "add", a, b.args[0])
            return self.op("neg", b) if op == "sub" and a.equals(0) else None
        if op == "sub" and b.is_constant:
            return self.op("add", a, -b.detail)
        if op == "shl" and b.is_constant and 0 <= b.detail < bits(a.type):
            return self.op("mul", a, 2**b.detail)
        (x, c), (y, d) = split(a), split(b)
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
        if value.is_constant and (is_float(type) or not is_float(value.type) or abs(value.detail) < 2**31):
            return self.constant(value.detail, type)
        return self._pure("cast", type, (value,))

    def reinterpret(self, value: Value, type: str) -> Value:
        return value if value.type == type else self._pure("reinterpret", type, (value,))

    def select(self, condition: Value, yes: Value, no: Value | float, *, is_guard: bool = False) -> Value:
        """If it `is_guard`, a run that takes `no` is void."""
        no = no if isinstance(no, Value) else self.constant(no, yes.type)
        if condition.is_constant or yes is no:
            return no if condition.equals(0) else yes
        if yes.type == BOOL and yes.is_constant and no.is_constant:
            return condition if yes.detail else self.negation(condition)
        return self._pure("select", yes.type, (condition, yes, no), is_guard)

    def load(self, array: Array, indices: Sequence[Value]) -> Value:
        base, place = self._place(array, indices)
        pairs = zip(indices, array.sizes, strict=True)
        is_inside = all(i.is_constant and isinstance(size, int) and 0 <= i.detail < size for i, size in pairs)
        block = self.root if self._lifts and is_inside and array.memory not in self._written else self.current
        key = array, place.offset, self._versions.get(array.memory)
        return self._value("load", array.type, (base,), place, block, key=key)

    def write(self, op: str, array: Array, indices: Sequence[Value], value: Value) -> None:
        """A "store", or an "accumulate"."""
        if op == "store" or not value.equals(0):
            base, place = self._place(array, indices)
            self.current.nodes.append(self.fresh(op, array.type, (base, self.cast(value, array.type)), place))
            self._versions[array.memory] = next(self._numbers)

    def fault(self, condition: Value, code: int) -> None:
        if not condition.equals(0):
            self._value("fault", BOOL, (condition,), code, self.current, key="")

    @contextlib.contextmanager
    def block(self, *, is_loop: bool = False) -> Iterator[Block]:
        """Build into a new block, which is then for `branch` or a loop to place."""
        outer = self.current
        self.current = block = Block(outer, outer.loop, outer.depth + 1)
        if is_loop:
            block.loop = block
            self._versions |= dict.fromkeys(self._written, next(self._numbers))
        yield block
        self.current, block.is_open = outer, False

    def branch(self, condition: Value, yes: Block, no: Block) -> None:
        if not all(isinstance(node, Value) and node.op == "fault" for node in yes.nodes + no.nodes):
            return self.current.nodes.append(Branch(condition, yes, no))
        for block, is_taken in ((yes, condition), (no, self.negation(condition))):
            for node in block.nodes:
                assert isinstance(node, Value)
                self.fault(self.op("and", is_taken, node.args[0]), node.detail)

    @contextlib.contextmanager
    def loop(self, start: Value, stop: Value) -> Iterator[Loop]:
        with self.block(is_loop=True) as body:
            yield (loop := Loop(self.fresh("counter", INDEX), start, stop, body))
        self.current.nodes.append(loop)

    def fresh(self, op: str, type: str, args: tuple[Value, ...] = (), detail: Any = None) -> Value:
        """A value of the current block, which is like no other, and is not listed there."""
        return Value(op, type, args, detail, self.current, next(self._numbers))

    def final(self, carried: Value) -> Value:
        """What a loop that has just ended left in one of its variables."""
        return self._value("final", carried.type, (carried,), None, self.current)

    def _place(self, array: Array, indices: Sequence[Value]) -> tuple[Value, Place]:
        flat = self.constant(0, INDEX)
        for index, size in zip(indices, array.sizes, strict=True):
            flat = self.op("add", self.op("mul", flat, self.size(size)), index)
        base, offset = (self.constant(0, INDEX), flat.detail) if flat.is_constant else split(flat)
        return base, Place(array, tuple(indices), offset)

    def _pure(self, op: str, type: str, args: tuple[Value, ...], detail: Any = None) -> Value:
        """No operation can trap, so it may go as far out as its arguments allow."""
        block = self.root
        for value in args:
            if not value.block.is_open:
                block = self.current
            elif value.block.depth > block.depth:
                block = value.block
        if is_float(type) and not (self._lifts and block.loop is not self.current.loop):
            block = self.current
        return self._value(op, type, args, detail, block)

    def _value(self, op: str, type: str, args: tuple[Value, ...], detail: Any, block: Block, key: Any = None) -> Value:
        known = self._known.get(whole := (op, type, args, detail if key is None else key))
        if known is None or not known.block.is_open:
            known = self._known[whole] = Value(op, type, args, detail, block, next(self._numbers))
            block.nodes.append(known)
        return known


def split(value: Value) -> tuple[Value, int]:
    """An integer as another and a constant term."""
    return (value.args[0], value.args[1].detail) if value.op == "add" and value.args[1].is_constant else (value, 0)
