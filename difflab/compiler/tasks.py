"""A launch as data, which any back end can run: a list of tasks, for each environment and each substep."""

import dataclasses
import math
import struct
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from difflab.compiler.ir.nodes import Block, Fault, bits

ENVIRONMENT, SUBSTEP, STEP = "environment", "substep", "step"  # the arguments that a launch counts
MOST_TASKS = 2**17  # that the word for a stop can tell apart

_ENOUGH_ITERATIONS = 64
_Function = TypeVar("_Function")
_pack_float = struct.Struct("d").pack
_placeholders: dict[tuple[int, torch.device], Tensor] = {}  # for empty arrays, by size


class Options(NamedTuple):
    """What is known of how code will be launched. The depths are advice for a CPU."""

    precision: str
    across_environments: bool = False  # as lanes
    depths: tuple[int, ...] = (0,)  # of the loops whose iterations may be lanes, the best first
    split_depth: int = 0  # of the loop that threads should divide
    is_parallel: bool = False  # in a loop that `is_parallel`, no iteration uses what another stores, but atomically
    short_depths: tuple[int, ...] = ()  # of loops that seem too short for lanes, which get them only if no others can
    masks_the_rest: bool = False  # what is left after whole vectors is worth a masked one, and its code
    loop: int | None = None  # the only outermost loop to run, if they can be run apart
    lane_by_lane: bool = False  # environments that lie in lanes would diverge, so a CPU takes one at a time


@dataclasses.dataclass(frozen=True, eq=False)
class Code:
    """What a back end compiles to a function. That returns a fault's code, from 1, or else 0."""

    key: object  # its `repr` must settle what `build` returns
    build: Callable[[], Block]
    options: Options
    counted: Collection[str] = ()  # those of the launch's counts that are arguments of it
    faults: Sequence[Fault] = ()  # to raise for its codes. Without any, a code only stops the launch.
    functions: dict[int, object] = dataclasses.field(default_factory=dict)  # which stay loaded while this dict lives

    def keep(self, function: _Function) -> _Function:
        self.functions[id(function)] = function
        return function

    def with_loop(self, number: int) -> "Code":
        return dataclasses.replace(self, options=self.options._replace(loop=number))


class Given(NamedTuple):
    """Stands for a number that each run gives."""

    key: Hashable


class Window(NamedTuple):
    """Where a memory lies, in bytes: at the base, plus each stride times its count.

    Of a memory that a CPU's threads add to, each part but the first has a copy of its own.
    """

    base: int = 0
    by_environment: int = 0
    by_substep: int = 0
    by_step: int = 0
    by_parity: int = 0  # of the substep
    by_thread: int = 0  # of a CPU's, which must each take whole environments
    copies: int = 0
    copy_size: int = 0


class Memory(NamedTuple):
    """One frame of an array whose address each run gives."""

    key: Hashable
    type: str
    length: int
    window: Window  # its base is from that address


class Repetition(NamedTuple):
    """Ends with the task that has it, and runs again while any of the 32-bit integers in `flag` is not zero."""

    length: int  # in tasks
    flag: Memory


class Task(NamedTuple):
    code: Code
    arguments: Mapping[str, "float | Given | Memory"]
    elements: int  # roughly, the iterations of its innermost loop
    divisor: int = 1  # it counts steps of this many substeps
    remainder: int = -1  # the only one of them in which it runs, if not all
    is_helper: bool = False  # it has one loop, whose iteration n touches only entry n of each memory
    repetition: Repetition | None = None
    name: str = ""  # starts a sentence about it
    extents: Sequence[float] = ()  # roughly, the iterations of its outer loops, if it has several


class Stop(NamedTuple):
    """The earliest substep in which a task returned a code, and the first such task in it."""

    substep: int
    task: Task
    code: int

    def fault(self) -> Exception | None:
        """The error to raise, if the task's code has faults."""
        if not self.task.code.faults:
            return None
        fault = self.task.code.faults[self.code - 1]
        return fault.error(fault.message)


class StackOutgrownError(Exception):
    """A backward pass is void, since the adjoint of a loop needed a larger stack. The next one will have it."""


def decode_stop(word: int) -> tuple[int, int, int]:
    """The substeps that were taken before it, its task's number, and the code."""
    return word % 2**64 >> 33, (word >> 16) % MOST_TASKS, word % 2**16


def span_of(memory: Memory) -> tuple[int, int]:
    """Its bytes in the first substep of the first environment."""
    return memory.window.base, memory.window.base + memory.length * bits(memory.type) // 8


def split_depth(extents: Sequence[float]) -> int:
    """Which of some nested loops a CPU's threads should divide."""
    if math.prod(extents) < _ENOUGH_ITERATIONS**2:  # where any will do, the same one saves compiling again
        return 0
    return max(range(len(extents)), key=lambda depth: min(extents[depth], _ENOUGH_ITERATIONS), default=0)


def word(number: float) -> int:
    """A float's bits."""
    return int.from_bytes(_pack_float(number), sys.byteorder, signed=True) if isinstance(number, float) else number


def address(tensor: Tensor) -> int:
    return tensor.data_ptr() or _placeholder(tensor)


def _placeholder(empty: Tensor) -> int:
    """A stray index is sent to 0, so that element of an empty axis must exist."""
    key = 2 ** math.prod([size or 1 for size in empty.shape]).bit_length(), empty.device
    if key not in _placeholders:
        _placeholders.setdefault(key, torch.zeros(key[0], dtype=torch.float64, device=empty.device))
    return _placeholders[key].data_ptr()
