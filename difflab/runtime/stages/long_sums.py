"""A field with an entry that a stage reads very often gets its gradient by way of float64.

A float32 sum stops growing once it is 2^24 times its terms. A parameter's gradient is simply kept in float64.
"""

import functools
import math

import torch

from difflab.compiler import helper_functions
from difflab.compiler.autodiff.reverse import MOST_TERMS_IN_FLOAT32
from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.nodes import Array, Block
from difflab.compiler.tasks import Code, Memory, Options, Task
from difflab.program.program import TIMELESS, Scratch, Slot
from difflab.runtime.stages.bound_stage import BoundStage

_PREFIX = "long sum of "


def labels_in(stage: BoundStage) -> list[str]:
    """Of the fields that need it, in a stage with a generated adjoint."""
    found = set()
    for name, field in stage.fields.items() if stage.names.precision == "f32" else ():
        dtype, shape = stage.names.types[field.slot]
        if dtype == torch.float32 and field.slot.role not in TIMELESS and field.label not in stage.footprint.writes:
            reads = stage.stage.traced.footprint.reads_per_entry(name, math.prod(shape), stage.valuation)
            found |= {field.label} if reads > MOST_TERMS_IN_FLOAT32 else set()
    return sorted(found)


def field(label: str, shape: tuple[int, ...]) -> Scratch:
    """Only its gradient is used."""
    return Scratch(slot(label).name, shape, is_integer=False, is_transient=True)


def slot(label: str) -> Slot:
    return Slot("scratch", _PREFIX + label)


def is_sum(slot: Slot) -> bool:
    return slot.name.startswith(_PREFIX)


def tasks_around(stage: BoundStage, target: Memory, total: Memory) -> tuple[Task, Task]:
    """One clears the sum before the adjoint, and the other adds it to the field's gradient afterwards."""
    cleared: dict[str, float | Memory] = {"target": total, "count": total.length}
    added = cleared | {"target": target, "sum": total}
    return (
        Task(helper_functions.clear("f64"), cleared, total.length, *stage.schedule(), name="A long sum"),
        Task(_add_rounded(), added, total.length, *stage.schedule(), name="A long sum"),
    )


@functools.cache
def _add_rounded() -> Code:
    def build() -> Block:
        b = Builder()
        with b.loop(b.size(0), b.size("count")) as loop:
            total = b.load(Array("sum", "f64", ("count",)), [loop.counter])
            b.write("accumulate", Array("target", "f32", ("count",)), [loop.counter], total)
        return b.root

    return Code("add a long sum", build, Options("f32"))
