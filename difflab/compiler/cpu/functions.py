"""Compiles intermediate code to a function that the launcher can call, and decides where it gets lanes and threads.

A function takes (slots, environment, substep, turn, part, low, high). It returns a fault's code, or 0.
`slots` are 64-bit words: one that is the launcher's own, one for each number that it reads, then `WINDOW`
for each memory. It runs its outermost loop from `low` to `high`, which are in 65,536ths.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from difflab.compiler import cache
from difflab.compiler.autodiff.reverse import adjoint_of
from difflab.compiler.cpu import machine
from difflab.compiler.cpu.assembly import Assembly, Operand, constant, kind
from difflab.compiler.cpu.emission.control import FAULT_SLOT, PART, SHARE
from difflab.compiler.cpu.emission.turns import Emitter
from difflab.compiler.cpu.emission.values import Choices
from difflab.compiler.cpu.placement import keep_loop, place
from difflab.compiler.frontend.lowering import lower
from difflab.compiler.frontend.record import Recording, alias
from difflab.compiler.ir.copying import finished
from difflab.compiler.ir.nodes import INDEX, Array, Block, UnsupportedError, Value, accesses, is_float, walk

ENVIRONMENT, SUBSTEP, TURN = "environment", "substep", "turn"  # the arguments that the launcher counts


class Window(NamedTuple):
    """Where a memory lies, in bytes: at the base, plus each stride times its count.

    Of a memory that several threads add to, each part but the first has a copy of its own.
    """

    base: int = 0
    by_environment: int = 0
    by_substep: int = 0
    by_turn: int = 0
    by_parity: int = 0  # of the substep
    copies: int = 0
    copy_size: int = 0


WINDOW = len(Window._fields)
_ENOUGH_TURNS = 64


class Options(NamedTuple):
    precision: str
    across_environments: bool = False  # as lanes
    depths: tuple[int, ...] = (0,)  # of the loops whose turns may be lanes, the best first
    split_depth: int = 0  # of the loop that threads should divide
    is_parallel: bool = False  # its author vouches that threads may do that
    loop: int | None = None  # the only outermost loop to run, if they can be run apart


@dataclasses.dataclass(frozen=True)
class Function:
    address: int
    numbers: Sequence[str]
    memories: Sequence[str]
    shared: Sequence[str]  # the memories that need copies
    cost: int  # of one turn of its innermost loop, in operations
    has_inner_loops: bool
    loop_count: int  # of the functions that make up its kernel
    lanes: str  # what they are
    lane_obstacle: str | None
    thread_obstacle: str | None


def of_recording(
    recording: Recording,
    arrays: Mapping[str, Array],
    constants: Mapping[str, int],
    options: Options,
    gradients: Mapping[str, Array] | None = None,
) -> Function:
    """The recorded kernel, or with `gradients` its adjoint. Kernels that differ only in names share their code."""
    names = {name: alias(number) for number, name in enumerate(recording.names)}

    def renamed(given: Mapping[str, Array]) -> dict[str, Array]:
        def new(name: Any) -> Any:
            return names.setdefault(name, alias(len(names))) if isinstance(name, str) else name

        used = ((names[name], given[name]) for name in recording.names if name in given)
        return {name: a._replace(memory=new(a.memory), sizes=tuple(map(new, a.sizes))) for name, a in used}

    own, adjoints = renamed(arrays), None if gradients is None else renamed(gradients)
    known = {names[name]: constants[name] for name in recording.names if name in constants}
    counted = {names[name]: name for name in (SUBSTEP, TURN) if name in recording.names and options.loop is None}

    def build() -> Block:
        code = lower(recording.record, own, known, options.precision)
        return code if adjoints is None else adjoint_of(code, {own[name]: adjoints[name] for name in adjoints})

    found = of_code((recording.digest, own, adjoints, known), build, options, counted)

    def named(text: Any) -> Any:
        return text and text.format(*names)

    lists: dict[str, Any] = {name: [*map(named, getattr(found, name))] for name in ("numbers", "memories", "shared")}
    reasons = {name: named(getattr(found, name)) for name in ("lane_obstacle", "thread_obstacle")}
    return dataclasses.replace(found, **lists, **reasons)


def of_loops(
    recording: Recording, arrays: Mapping[str, Array], options: Options, gradients: Mapping[str, Array] | None
) -> list[Function]:
    """A function for each outermost loop, so that threads can wait for each other in between."""
    if recording.obstacle:
        raise UnsupportedError(recording.obstacle)
    first = of_recording(recording, arrays, {}, options._replace(loop=0), gradients)
    rest = (options._replace(loop=number) for number in range(1, first.loop_count))
    return [first, *(of_recording(recording, arrays, {}, own, gradients) for own in rest)]


def split_depth(extents: Sequence[int]) -> int:
    """Which of some nested loops threads should divide."""
    if math.prod(extents) < _ENOUGH_TURNS**2:  # where any will do, the same one saves compiling again
        return 0
    return max(range(len(extents)), key=lambda depth: min(extents[depth], _ENOUGH_TURNS), default=0)


_loaded: dict[str, Function] = {}  # machine code stays for as long as the process


def of_code(key: object, build: Callable[[], Block], options: Options, counted: Mapping[str, str]) -> Function:
    """The `repr` of `key` must settle what `build` returns."""
    if (text := repr((key, options, counted))) not in _loaded:
        image, facts = cache.fetch(text, lambda: _compiled(finished(build()), options, counted))
        _loaded[text] = Function(machine.load(image), **facts)
    return _loaded[text]


def _compiled(code: Block, options: Options, counted: Mapping[str, str]) -> tuple[bytes, dict[str, Any]]:
    loop_count = 1 if options.loop is None else keep_loop(code, options.loop)
    placed = place(
        code, () if options.across_environments else options.depths, options.split_depth, options.is_parallel
    )
    values = [node for node in walk(code) if isinstance(node, Value)]
    numbers = {value.detail: value.type for value in values if value.op == "argument"}
    memories = list(dict.fromkeys(access.detail.array.memory for access in accesses(code)))
    inputs = {name: Operand(f"%in{k}", numbers.get(name, "ptr")) for k, name in enumerate([*numbers, *memories])}
    choices = Choices(machine.lanes(options.precision), options.across_environments, placed.in_lanes, placed.on_threads)
    text = _module(Emitter(code, choices, inputs).code, inputs, placed.shared, counted)
    facts = {
        "numbers": [name for name in numbers if name not in counted],
        "memories": memories,
        "shared": placed.shared,
        "cost": math.ceil(sum(value.block.loop is not None for value in values) / (3 if placed.in_lanes else 1)),
        "has_inner_loops": placed.has_inner_loops,
        "loop_count": loop_count,
        "lanes": "environments" if options.across_environments else "elements",
        "lane_obstacle": None if options.across_environments else placed.lane_obstacle,
        "thread_obstacle": placed.thread_obstacle,
    }
    return machine.compile(text), facts


def _module(body: Assembly, inputs: Mapping[str, Operand], shared: Sequence[str], counted: Mapping[str, str]) -> str:
    """The code is a function of its own, so that LLVM can be told that its memories do not overlap."""
    code, slots, given = Assembly(), iter(range(1, 2**31)), list[Operand]()
    environment, substep, turn = (Operand(f"%{name}", "i64") for name in (ENVIRONMENT, SUBSTEP, TURN))

    def slot(type: str = "i64") -> Operand:
        return code.load(code.pointer(Operand("%slots", "ptr"), "i64", constant(next(slots), INDEX)), type)

    for name, parameter in inputs.items():
        if name in counted:
            given.append(code.cast(Operand(f"%{counted[name]}", "i64"), parameter.type))
        elif parameter.type != "ptr":
            given.append(code.cast(slot("f64" if is_float(parameter.type) else "i64"), parameter.type))
        else:
            address, *strides, copies, copy_size = (slot() for _ in range(WINDOW))
            for stride, count in zip(strides, (environment, substep, turn, code.op("and", substep, 1)), strict=True):
                address = code.op("add", address, code.op("mul", stride, count))
            if name in shared:
                copy = code.op("add", copies, code.op("mul", copy_size, code.op("sub", PART, 1)))
                address = code.select(code.op("eq", PART, 0), address, copy)
            given.append(code.value("ptr", 0, f"inttoptr {address} to ptr"))
    parameters = [f"{kind(p.type)} {'noalias ' * (p.type == 'ptr')}{p.name}" for p in (*inputs.values(), FAULT_SLOT)]
    counts = ", ".join(map(str, (environment, substep, turn, PART, *SHARE)))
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
