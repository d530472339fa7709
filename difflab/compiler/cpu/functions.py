"""Compiles IR to a function that the launcher can call.

A function takes (slots, environment, substep, step, part, low, high). It returns a fault's code, or 0.
Where threads take whole environments, `part` is the thread's number.
`slots` are 64-bit words: one that is the launcher's own, one for each number that it reads, then a `Window`
for each memory. It runs its outermost loop from `low` to `high`, which are in 65,536ths.
"""

import dataclasses
import math
import weakref
from collections.abc import Container, Mapping, Sequence
from typing import Any

from difflab.compiler.cpu import machine
from difflab.compiler.cpu.assembly import Assembly, Operand, constant, kind
from difflab.compiler.cpu.emission.blocks import emit_function
from difflab.compiler.cpu.emission.context import FAULT_SLOT, Choices, Context
from difflab.compiler.cpu.emission.loops import SHARE
from difflab.compiler.cpu.placement import place
from difflab.compiler.ir.nodes import (
    ACCESSES,
    ATOMICS,
    INDEX,
    Block,
    Fault,
    Value,
    faults_of,
    is_float,
    values_of,
    walk,
)
from difflab.compiler.passes.atomics import expand_atomics
from difflab.compiler.passes.elementary import EXPANSIONS
from difflab.compiler.passes.finish import finish
from difflab.compiler.passes.one_loop import keep_loop
from difflab.compiler.tasks import ENVIRONMENT, STEP, SUBSTEP, Code, Options, Window

_PART = Operand("%part", "i64")


@dataclasses.dataclass(frozen=True)
class Function:
    library: machine.Library
    numbers: Sequence[str]
    memories: Sequence[str]
    shared: Sequence[str]  # the memories that need copies
    cost: int  # of one iteration of its innermost loop, in operations
    loop_count: int  # of the functions that make up its kernel
    lanes: str  # what they are
    lane_obstacle: str | None
    thread_obstacle: str | None
    thread_depth: int  # of the loop that threads divide

    @property
    def address(self) -> int:
        return self.library.address


_loaded = weakref.WeakValueDictionary[str, Function]()


def function_of(code: Code) -> Function:
    description = repr((code.key, code.options, code.counted))
    function = _loaded.get(description)
    if function is None:
        library, facts = machine.build(
            description, lambda: _written(code.build(), code.options, code.counted, code.faults)
        )
        function = _loaded[description] = Function(library, **facts)
    return code.keep(function)


def _written(
    code: Block, options: Options, counted: Container[str], faults: Sequence[Fault]
) -> tuple[str, dict[str, Any]]:
    """LLVM's text, and the other fields of its `Function`."""
    if values_of(code, *ATOMICS):  # its iterations do use what others write
        code, options = expand_atomics(code), options._replace(is_parallel=False)
    code = finish(code, EXPANSIONS)
    loop_count = 1 if options.loop is None else keep_loop(code, options.loop)
    depths = () if options.across_environments else options.depths
    placed = place(code, depths, options.short_depths, options.split_depth, options.is_parallel)
    values = [node for node in walk(code) if isinstance(node, Value)]
    numbers = {value.detail: value.type for value in values if value.op == "argument"}
    memories = list(dict.fromkeys(access.detail.array.memory for access in values_of(code, *ACCESSES)))
    inputs = {name: Operand(f"%in{k}", numbers.get(name, "ptr")) for k, name in enumerate([*numbers, *memories])}
    choices = Choices(
        machine.lanes(options.precision),
        options.across_environments,
        placed.in_lanes,
        placed.on_threads,
        options.masks_the_rest,
        options.lane_by_lane,
    )
    body = emit_function(Context(code, choices, inputs, faults or faults_of(code)), code)
    obstacle = None if options.across_environments else placed.lane_obstacle
    facts = {
        "numbers": [name for name in numbers if name not in counted],
        "memories": memories,
        "shared": placed.shared,
        "cost": math.ceil(sum(value.block.loop is not None for value in values) / (3 if placed.in_lanes else 1)),
        "loop_count": loop_count,
        "lanes": "environments" if options.across_environments else "elements",
        "lane_obstacle": "it diverges" if options.lane_by_lane else obstacle,
        "thread_obstacle": placed.thread_obstacle,
        "thread_depth": placed.thread_depth,
    }
    return _module(body, inputs, placed.shared, counted), facts


def _module(body: Assembly, inputs: Mapping[str, Operand], shared: Sequence[str], counted: Container[str]) -> str:
    """The code is a function of its own, so that LLVM can be told that its memories do not overlap."""
    code, slots, given = Assembly(), iter(range(1, 2**31)), list[Operand]()
    environment, substep, step = (Operand(f"%{name}", "i64") for name in (ENVIRONMENT, SUBSTEP, STEP))

    def slot(type: str = "i64") -> Operand:
        return code.load(code.pointer(Operand("%slots", "ptr"), "i64", constant(next(slots), INDEX)), type)

    for name, parameter in inputs.items():
        if name in counted:
            given.append(code.cast(Operand(f"%{name}", "i64"), parameter.type))
        elif parameter.type != "ptr":
            given.append(code.cast(slot("f64" if is_float(parameter.type) else "i64"), parameter.type))
        else:
            address, *strides, copies, copy_size = (slot() for _ in Window._fields)
            parity = code.op("and", substep, 1)
            for stride, count in zip(strides, (environment, substep, step, parity, _PART), strict=True):
                address = code.op("add", address, code.op("mul", stride, count))
            if name in shared:
                copy = code.op("add", copies, code.op("mul", copy_size, code.op("sub", _PART, 1)))
                address = code.select(code.op("eq", code.op("mul", _PART, copy_size), 0), address, copy)
            given.append(code.value("ptr", 0, f"inttoptr {address} to ptr"))
    parameters = [f"{kind(p.type)} {'noalias ' * (p.type == 'ptr')}{p.name}" for p in (*inputs.values(), FAULT_SLOT)]
    counts = ", ".join(map(str, (environment, substep, step, _PART, *SHARE)))
    return "\n".join(
        [
            f"define internal void @body({', '.join([*parameters, *map(str, SHARE)])}) alwaysinline {{\nstart:",
            *body.allocations,
            *body.lines,
            f"ret void\n}}\ndefine i64 @{machine.ENTRY}(ptr %slots, {counts}) {machine.ATTRIBUTES} {{",
            "%fault = alloca i64\nstore i64 0, ptr %fault",
            *code.lines,
            f"call void @body({', '.join(map(str, [*given, FAULT_SLOT, *SHARE]))})",
            "%code = load i64, ptr %fault\nret i64 %code\n}",
            *body.declarations,
        ]
    )
