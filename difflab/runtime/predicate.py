"""A condition on one environment's state, as arithmetic that a launch can evaluate to stop by itself."""

from collections.abc import Hashable
from typing import NamedTuple

from difflab.compiler.helper_functions import STOP
from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.nodes import BOOL, INDEX, Array, Block, Value
from difflab.compiler.tasks import STEP, Code, Given, Memory, Options, Task
from difflab.program.program import START, Slot
from difflab.runtime.arrays import TYPE_NAMES
from difflab.runtime.helper_tasks import when_completed
from difflab.runtime.layout import Layout

NAME = "The until= predicate"

_MIRRORED = {"gt": "lt", "ge": "le"}


class Term(NamedTuple):
    """One number or truth value.

    It is an "entry" of a field, by the field's name and a flat index; a "number" that each launch gives, by its place;
    the environment's "age"; or an operation on earlier terms, by their places.
    """

    op: str
    operands: tuple[int, ...]
    field: str = ""


class Predicate(NamedTuple):
    """True where its last term is."""

    terms: tuple[Term, ...]
    number_count: int

    @property
    def keys(self) -> list[Hashable]:
        return [("until", place) for place in range(self.number_count)]

    def task(self, layout: Layout) -> Task:
        """Returns a code after a step that leads to a kept state for which the predicate holds."""
        precision, lanes = TYPE_NAMES[layout.precision], layout.lanes or 1
        slots = {term.field: Slot("state", term.field) for term in self.terms if term.op == "entry"}
        memories = {f"field {name}": layout.arrays[slot].memory("next") for name, slot in slots.items()}
        reads_age = any(term.op == "age" for term in self.terms)
        started = layout.arrays.get(START) if reads_age else None
        memories |= {} if started is None else {"started": started.memory("now")}
        arrays = {name: Array(name, memory.type, (memory.length,)) for name, memory in memories.items()}

        def build() -> Block:
            b, values = Builder(), list[Value]()
            with b.loop(b.constant(0, INDEX), b.size("lanes")) as loop:
                for term in self.terms:
                    if term.op == "entry":
                        place = b.op("add", loop.counter, term.operands[0] * lanes)
                        values.append(b.cast(b.load(arrays[f"field {term.field}"], [place]), precision))
                    elif term.op == "age":
                        age = b.op("add", b.op("add", b.size("clock"), b.size(STEP)), 1)
                        if started is not None:
                            start = b.load(arrays["started"], [loop.counter if started.lanes else b.size(0)])
                            age = b.op("sub", age, b.cast(start, INDEX))
                        values.append(age)
                    else:
                        values.append(_value_of(b, term, values, precision))
                b.fault(values[-1], STOP)
            return b.root

        options = Options(precision, depths=(0,) if layout.lanes else ())
        code = Code(("until", self.terms, arrays, lanes), build, options, (STEP,) * reads_age)
        arguments: dict[str, float | Given | Memory] = {"lanes": lanes, "clock": Given("clock"), **memories}
        arguments |= {f"number {place}": Given(key) for place, key in enumerate(self.keys)}
        return Task(code, arguments, 1, *when_completed(layout, layout.results[0]), name=NAME)


def _value_of(b: Builder, term: Term, values: list[Value], precision: str) -> Value:
    if term.op == "number":
        return b.argument(f"number {term.operands[0]}", precision)
    operands = [values[place] for place in term.operands]
    if term.op == "not":
        return b.negation(b.cast(operands[0], BOOL))
    if term.op in ("and", "or", "xor"):
        return b.op(term.op, *(b.cast(operand, BOOL) for operand in operands))
    floats = [b.cast(operand, precision) for operand in operands]
    if term.op in _MIRRORED:
        return b.op(_MIRRORED[term.op], *reversed(floats))
    return b.op(term.op, *floats)
