"""Launches a kernel that takes ndarrays, or its generated adjoint, through difflab's own compiler."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from difflab.compiler.analysis.footprint import Footprint
from difflab.compiler.analysis.symbols import Valuation
from difflab.compiler.cpu import functions
from difflab.compiler.cpu.functions import Window
from difflab.compiler.cpu.launcher import thread_count
from difflab.compiler.cpu.schedule import Given, Memory, Schedule, Task, address, word
from difflab.compiler.frontend import runtime
from difflab.compiler.frontend.kernel_audit import size_name
from difflab.compiler.frontend.record import Recording
from difflab.compiler.ir.nodes import Array, UnsupportedError

TYPES = {torch.float32: "f32", torch.float64: "f64", torch.uint8: "u8"} | {
    getattr(torch, f"int{bits}"): f"i{bits}" for bits in (8, 16, 32, 64)
}
_COMPONENTS = range(2, 5)
_DEPTHS = 3, 2, 1, 0
_UNKNOWN_EXTENT = 2**20

_log = logging.getLogger("difflab")


@dataclasses.dataclass(frozen=True, eq=False)
class NativeKernel:
    name: str
    recording: Recording
    footprint: Footprint
    is_parallel: bool  # Taichi would give its loops to threads, whatever their indices

    def run(
        self,
        arguments: Mapping[str, Any],
        numbers: Mapping[str, int],
        precision: torch.dtype,
        gradients: Mapping[str, Tensor] | None,
    ) -> int | None:
        """Returns a fault's code or 0; or None, with nothing done, if Taichi has to launch it."""
        given = {name: arguments[name] for name in self.recording.names}
        tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        used = None if gradients is None else {name: gradients[name] for name in tensors if name in gradients}
        changed = used.values() if used is not None else [t for n, t in tensors.items() if n in self.footprint.writes]
        types = tuple([(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()])
        if _writes_an_alias([*tensors.values(), *(used or {}).values()], {id(tensor) for tensor in changed}):
            return None
        key = types, None if used is None else tuple(used), _extents(self.footprint, tuple(numbers.items()))
        if (schedule := _schedule(self, *key, precision, thread_count())) is None:
            return None
        words = [address(value) if name in tensors else word(value) for name, value in given.items()]
        fault = schedule.run([*words, *map(address, (used or {}).values())], 0, 1)
        return fault.code if fault else 0


def component_axes(shape: Sequence[int], most: int) -> dict[int, int]:
    """Short axes at the end, as of vectors. Their sizes are compiled in, so that neighbours have a known stride."""
    last = itertools.islice(range(len(shape) - 1, 0, -1), most)
    return {axis: shape[axis] for axis in itertools.takewhile(lambda axis: shape[axis] in _COMPONENTS, last)}


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two contiguous tensors share memory."""
    a, b = first.data_ptr(), second.data_ptr()
    return max(a, b) < min(a + first.nbytes, b + second.nbytes)


def _writes_an_alias(tensors: Iterable[Tensor], changed: Container[int]) -> bool:
    """Whether memory that is written is also part of another argument."""
    return any((id(a) in changed or id(b) in changed) and overlap(a, b) for a, b in itertools.combinations(tensors, 2))


@functools.lru_cache(maxsize=1024)
def _extents(footprint: Footprint, numbers: tuple[tuple[str, int], ...]) -> tuple[int, ...]:
    """Of the outermost loop, or the length of the longest of several, roughly."""
    valuation, loops = Valuation(dict(numbers)), {access.loop for access in footprint.accesses if access.loop}
    found = [[min(valuation.length(counter)[1], _UNKNOWN_EXTENT) for counter in loop.counters] for loop in loops]
    lengths = found[0] if len(found) == 1 else [max(map(math.prod, found), default=1)]
    return tuple(2 ** max(int(length), 1).bit_length() // 2 for length in lengths)


@functools.lru_cache(maxsize=1024)
def _schedule(
    kernel: NativeKernel,
    types: Sequence[tuple[str, torch.dtype, torch.Size]],
    differentiated: Sequence[str] | None,
    extents: Sequence[int],
    precision: torch.dtype,
    threads: int,
) -> Schedule | None:
    what = f"Kernel {kernel.name}" if differentiated is None else f"The adjoint of kernel {kernel.name}"
    arguments: dict[str, Any] = {name: Given(name) for name in kernel.recording.names}
    arrays, gradients = dict[str, Array](), dict[str, Array]()
    depth = functions.split_depth(extents)
    # A level of one turn may be unrolled, and then a loop at that depth is the element's own, which runs in order.
    is_parallel = kernel.is_parallel and differentiated is None and 1 not in extents[1:depth]
    options = functions.Options(TYPES[precision], False, _DEPTHS, depth, is_parallel)
    try:
        for name, dtype, shape in types:
            if dtype not in TYPES:
                raise UnsupportedError(f"an array of {dtype}")
            known = component_axes(shape, 1)
            sizes = [known.get(axis, size_name(name, axis)) for axis in range(len(shape))]
            arguments |= {size_name(name, axis): size for axis, size in enumerate(shape)}
            for found, memory in ((arrays, name), (gradients, f"grad.{name}"))[: 1 + (name in (differentiated or ()))]:
                found[name] = Array(memory, TYPES[dtype], tuple(sizes))
                arguments[memory] = Memory(memory, TYPES[dtype], math.prod(shape), Window())
        with runtime.uninterrupted():
            loops = functions.of_loops(kernel.recording, arrays, options, None if differentiated is None else gradients)
    except UnsupportedError as error:
        _log.debug("%s has no lanes: Taichi compiles it, since it has %s.", what, error)
        return None
    # Inner loops hide their work, which is taken to be at least a turn for each element of an array.
    largest = max((math.prod(shape) for _, _, shape in types), default=0)
    tasks = [Task(loop, arguments, max(math.prod(extents), largest * loop.has_inner_loops)) for loop in loops]
    made = Schedule(
        tasks, [*kernel.recording.names, *(array.memory for array in gradients.values())], 1, threads, False
    )
    for number in range(len(tasks)):
        _log.debug("%s has %s.", what, made.describe(number))
    return made
