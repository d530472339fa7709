"""Compiles IR to a function that the launcher can call.

A function takes (slots, environment, substep, step, part, low, high). It returns a fault's code, or 0.
`slots` are 64-bit words: one that is the launcher's own, one for each number that it reads, then a `Window`
for each memory. It runs its outermost loop from `low` to `high`, which are in 65,536ths.
"""

import dataclasses
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from difflab.compiler.cpu import machine
from difflab.compiler.cpu.assembly import Assembly, Operand, constant, kind
from difflab.compiler.cpu.emission.blocks import emit_function
from difflab.compiler.cpu.emission.context import FAULT_SLOT, Choices, Context
from difflab.compiler.cpu.emission.loop_storage import STACK_FAULT
from difflab.compiler.cpu.emission.loops import SHARE
from difflab.compiler.cpu.placement import keep_loop, place
from difflab.compiler.ir.nodes import ACCESSES, INDEX, Block, Fault, Value, faults_of, is_float, values_of, walk
from difflab.compiler.passes.finish import finish
from difflab.compiler.pipeline import Binding, TracedCode, lower

ENVIRONMENT, SUBSTEP, STEP = "environment", "substep", "step"  # the arguments that the launcher counts
_PART = Operand("%part", "i64")


class Window(NamedTuple):
    """Where a memory lies, in bytes: at the base, plus each stride times its count.

    Of a memory that several threads add to, each part but the first has a copy of its own.
    """

    base: int = 0
    by_environment: int = 0
    by_substep: int = 0
    by_step: int = 0
    by_parity: int = 0  # of the substep
    copies: int = 0
    copy_size: int = 0


_ENOUGH_ITERATIONS = 64


class Options(NamedTuple):
    precision: str
    across_environments: bool = False  # as lanes
    depths: tuple[int, ...] = (0,)  # of the loops whose iterations may be lanes, the best first
    split_depth: int = 0  # of the loop that threads should divide
    is_parallel: bool = False  # in a loop that `is_parallel`, no iteration uses what another stores
    short_depths: tuple[int, ...] = ()  # of loops that seem too short for lanes, which get them only if no others can
    loop: int | None = None  # the only outermost loop to run, if they can be run apart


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


def of_traced(traced: TracedCode, binding: Binding, options: Options) -> Function:
    """It reports each of `faults_of_traced` by its place there."""
    key = traced.digest, binding.key
    counted = {name: name for name in (SUBSTEP, STEP) if options.loop is None}
    function = of_code(key, lambda: lower(traced, binding), options, counted, faults_of_traced(traced))
    traced.compiled[id(function)] = function
    return function


def faults_of_traced(traced: TracedCode) -> tuple[Fault, ...]:
    return *traced.faults, STACK_FAULT


def of_loops(traced: TracedCode, binding: Binding, options: Options) -> list[Function]:
    """A function for each outermost loop, so that threads can wait for each other in between."""
    first = of_traced(traced, binding, options._replace(loop=0))
    return [
        first,
        *(of_traced(traced, binding, options._replace(loop=number)) for number in range(1, first.loop_count)),
    ]


def of_code(
    key: object, build: Callable[[], Block], options: Options, counted: Mapping[str, str], faults: Sequence[Fault] = ()
) -> Function:
    """The `repr` of `key` must settle what `build` returns. `counted` names the launcher's counts in it."""
    description = repr((key, options, counted))
    function = _loaded.get(description)
    if function is None:
        library, facts = machine.build(description, lambda: _written(finish(build()), options, counted, faults))
        function = _loaded[description] = Function(library, **facts)
    return function


def split_depth(extents: Sequence[float]) -> int:
    """Which of some nested loops threads should divide."""
    if math.prod(extents) < _ENOUGH_ITERATIONS**2:  # where any will do, the same one saves compiling again
        return 0
    return max(range(len(extents)), key=lambda depth: min(extents[depth], _ENOUGH_ITERATIONS), default=0)


def _written(
    code: Block, options: Options, counted: Mapping[str, str], faults: Sequence[Fault]
) -> tuple[str, dict[str, Any]]:
    """LLVM's text, and the other fields of its `Function`."""
    loop_count = 1 if options.loop is None else keep_loop(code, options.loop)
    depths = () if options.across_environments else options.depths
    placed = place(code, depths, options.short_depths, options.split_depth, options.is_parallel)
    values = [node for node in walk(code) if isinstance(node, Value)]
    numbers = {value.detail: value.type for value in values if value.op == "argument"}
    memories = list(dict.fromkeys(access.detail.array.memory for access in values_of(code, *ACCESSES)))
    inputs = {name: Operand(f"%in{k}", numbers.get(name, "ptr")) for k, name in enumerate([*numbers, *memories])}
    choices = Choices(machine.lanes(options.precision), options.across_environments, placed.in_lanes, placed.on_threads)
    body = emit_function(Context(code, choices, inputs, faults or faults_of(code)), code)
    facts = {
        "numbers": [name for name in numbers if name not in counted],
        "memories": memories,
        "shared": placed.shared,
        "cost": math.ceil(sum(value.block.loop is not None for value in values) / (3 if placed.in_lanes else 1)),
        "loop_count": loop_count,
        "lanes": "environments" if options.across_environments else "elements",
        "lane_obstacle": None if options.across_environments else placed.lane_obstacle,
        "thread_obstacle": placed.thread_obstacle,
        "thread_depth": placed.thread_depth,
    }
    return _module(body, inputs, placed.shared, counted), facts


def _module(body: Assembly, inputs: Mapping[str, Operand], shared: Sequence[str], counted: Mapping[str, str]) -> str:
    """The code is a function of its own, so that LLVM can be told that its memories do not overlap."""
    code, slots, given = Assembly(), iter(range(1, 2**31)), list[Operand]()
    environment, substep, step = (Operand(f"%{name}", "i64") for name in (ENVIRONMENT, SUBSTEP, STEP))

    def slot(type: str = "i64") -> Operand:
        return code.load(code.pointer(Operand("%slots", "ptr"), "i64", constant(next(slots), INDEX)), type)

    for name, parameter in inputs.items():
        if name in counted:
            given.append(code.cast(Operand(f"%{counted[name]}", "i64"), parameter.type))
        elif parameter.type != "ptr":
            given.append(code.cast(slot("f64" if is_float(parameter.type) else "i64"), parameter.type))
        else:
            address, *strides, copies, copy_size = (slot() for _ in Window._fields)
            for stride, count in zip(strides, (environment, substep, step, code.op("and", substep, 1)), strict=True):
                address = code.op("add", address, code.op("mul", stride, count))
            if name in shared:
                copy = code.op("add", copies, code.op("mul", copy_size, code.op("sub", _PART, 1)))
                address = code.select(code.op("eq", _PART, 0), address, copy)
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
