"""Forward-mode differentiation: from a kernel to the code that carries tangents through it.

That code runs just after its kernel. Like an adjoint, it computes the kernel's values again from memory, and repeats
the writes to memories that are *replayed*. Beside each load, operation and write of a float, it has its tangent's.

Second derivatives are the tangent of an adjoint. That code replays the adjoint's writes, and so runs in its place.
"""

import functools
from collections.abc import Collection, Container, Mapping

from difflab.compiler.autodiff import factors
from difflab.compiler.autodiff.activity import active_values
from difflab.compiler.autodiff.rules import RULES
from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.copying import Copier
from difflab.compiler.ir.nodes import (
    ACCESSES,
    BOOL,
    EFFECTS,
    WRITES,
    Array,
    Block,
    Carried,
    Loop,
    StackEntry,
    Value,
    loops_of,
    values_of,
    walk,
)
from difflab.compiler.passes.dead_code import remove_dead_code

_LINEAR = ("add", "sub", "neg", "select", "final", "second_order_term", "store", "accumulate")
_STORAGE = ("push", "pop", "sum", "add_to_sum", "total")


def tangent_of(code: Block, tangents: Mapping[Array, Array], replayed: Collection[str] = ()) -> Block:
    """`tangents` has one for each array that has any."""
    builder = Builder({*replayed, *(tangent.memory for tangent in tangents.values())})
    return remove_dead_code(_Pusher(builder, code, tangents, replayed).copy(code))


class _Pusher(Copier):
    def __init__(self, builder: Builder, code: Block, arrays: Mapping[Array, Array], replayed: Collection[str]) -> None:
        super().__init__(builder)
        self._code, self._arrays, self._replayed = code, arrays, replayed
        self._active = active_values(code, arrays)
        self._active_entries = {value.detail for value in self._active if value.op == "pop"}
        self._tangents: dict[Value, Value] = {}

    def value(self, old: Value) -> Value | None:
        if old.op in WRITES:
            return self._write(old)
        if old.op == "factors" and factors.is_stored_apart(old, self._code, self._arrays):
            factors.refuse_where_values_meet(self.builder, old, self.new[old.args[0]], self._tangents)
        if old.op in EFFECTS:
            return None
        if old.op in _STORAGE:
            return self._store(old)
        result = self.new[old.args[0]] if old.op == "adjoint_only" else super().value(old)
        if result is not None and old.op == "is_zero":  # a seed is unused only if its tangent is zero too
            return self.builder.op("and", result, self._is_zero(self._tangent(old.args[0])))
        if result is not None and old in self._active:
            self._tangents[old] = self._differentiate(old, result)
        return result

    def loop_body(self, old: Loop, loop: Loop) -> None:
        varied = [carried for carried in old.carried if carried.current in self._active]
        initials = [self._tangent(carried.initial) for carried in varied]
        self._tangents |= {carried.current: self.builder.create("carried", carried.current.type) for carried in varied}
        super().loop_body(old, loop)
        for carried, initial in zip(varied, initials, strict=True):
            loop.carried.append(Carried(self._tangents[carried.current], initial, self._tangent(carried.updated)))

    def _write(self, old: Value) -> Value | None:
        array = old.detail.array
        if array in self._arrays:
            self.builder.write(old.op, self._arrays[array], self.indices(old), self._tangent(old.args[-1]))
        return super().value(old) if array.memory in self._replayed else self.builder.constant(0, old.type)

    def _store(self, old: Value) -> Value | None:
        """For an adjoint's stacks and sums. A tangent lies on its value's stack, just above it."""
        b = self.builder
        if old.op == "pop" and old in self._active:
            self._tangents[old] = b.append("pop", old.type, (), _entry_of_tangent(old.detail))
        result = super().value(old)
        if old.op == "push" and old.detail in self._active_entries:
            b.append("push", old.type, (self._tangent(old.args[0]),), _entry_of_tangent(old.detail))
        elif old.op in ("sum", "total") and old in self._active:
            self._tangents[old] = b.append(old.op, old.type, tuple(map(self._tangent, old.args)))
        elif old.op == "add_to_sum" and old.args[0] in self._active:
            b.append(old.op, old.type, tuple(map(self._tangent, old.args)))
        return result

    def _is_zero(self, value: Value) -> Value:
        return self.builder.constant(1, BOOL) if value.equals(0) else self.builder.op("is_zero", value)

    def _tangent(self, old: Value) -> Value:
        return self._tangents.get(old) or self.builder.constant(0, old.type)

    def _differentiate(self, old: Value, result: Value) -> Value:
        b = self.builder
        match old.op:
            case "load":
                return b.cast(b.load(self._arrays[old.detail.array], self.indices(old)), old.type)
            case "final":
                return b.final(self._tangents[old.args[0]])
            case "cast":
                return b.cast(self._tangent(old.args[0]), old.type)
            case "select":
                return b.select(self.new[old.args[0]], *map(self._tangent, old.args[1:]))
        operands = [self.new[arg] for arg in old.args]
        varied = [(place, self._tangents[arg]) for place, arg in enumerate(old.args) if arg in self._tangents]
        shares = (RULES[old.op](b, tangent, result, *operands)[place] for place, tangent in varied)
        terms = [share for share in shares if share is not None]
        return functools.reduce(functools.partial(b.op, "add"), terms) if terms else b.constant(0, old.type)


def _entry_of_tangent(entry: StackEntry) -> StackEntry:
    return entry._replace(number=-1 - entry.number)


def is_linear_in(code: Block, memories: Container[str]) -> bool:
    """Whether it only adds and scales what it loads from them. Its adjoint is then its transpose, at any values."""
    sources = {load for load in values_of(code, "load") if load.detail.array.memory in memories}
    carried = [entry for loop in loops_of(code) for entry in loop.carried]
    values, varied, size = [node for node in walk(code) if isinstance(node, Value)], set(sources), -1
    while size < len(varied):
        size = len(varied)
        varied.update(value for value in values if varied.intersection(value.args))
        varied.update(entry.current for entry in carried if {entry.initial, entry.updated} & varied)

    def is_linear(value: Value) -> bool:
        are_varied = [arg in varied for arg in value.args]
        if value.op in ACCESSES and value.detail.array.memory not in memories:
            return False
        if value.op == "cast":
            return value.type[0] == "f"
        return value.op in _LINEAR or (value.op, are_varied) in (
            ("mul", [True, False]),
            ("mul", [False, True]),
            ("div", [True, False]),
        )

    return all(is_linear(value) for value in values if value in varied and value not in sources)
