"""Where the arrays of a launch lie.

All histories share one block of memory, an arena, and all gradients another. A gradient usually keeps no history: it
reuses one or two frames. A batch of small scenes lies in blocks with the environment last, so that those are lanes.
"""

import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from difflab.compiler.backend import Backend
from difflab.program.program import ACTION, PER_STEP, TIMELESS, Program, Slot, tangent_slot
from difflab.runtime.arrays import MAX_VALUES, TYPE_NAMES, FrameType, Shaped
from difflab.runtime.stages.traced_step import TracedStep

# The keys of the arenas. Every other tensor of a launch has a key of its own, such as ("input", slot).
HISTORIES, GRADIENTS = "histories", "gradients"
STEPS_TAKEN = 0  # the place in the arena of the histories, before any array, that says how far a stopped launch came

_LARGEST_BLOCK = 2**18  # values in the frames of one block of environments. More would not stay in the cache.
_LARGEST_SERIAL_BLOCK = 2**22  # where a third of the stages can have no other lanes, which costs more than the cache
_ALIGNMENT = 128  # bytes


class Sizes(NamedTuple):
    """Of one launch."""

    batch: int
    steps: int
    every: int  # so many steps lie between two states that come out
    shared: frozenset[Slot]  # the inputs that have one row for all environments


class Arena:
    """Hands out the parts of one block of memory, which is allocated as 32-bit words."""

    def __init__(self, key: str) -> None:
        self._key, self.words = key, _ALIGNMENT // 4

    def part(self, slot: Slot, is_gradient: bool, dtype: torch.dtype, shape: Sequence[int], lanes: int) -> Shaped:
        shape = (*shape, lanes) if lanes else tuple(shape)
        made = Shaped(slot, is_gradient, dtype, shape, lanes, self._key, 4 * self.words)
        self.words += padded_bytes(shape, dtype) // 4
        return made


def padded_bytes(shape: Sequence[int], dtype: torch.dtype) -> int:
    """What an array takes in an arena. An empty axis has one element, since a stray index is sent to 0."""
    return (math.prod(length or 1 for length in shape) * dtype.itemsize // _ALIGNMENT + 1) * _ALIGNMENT


class Layout:
    """The arrays of a forward pass. An input is read where it is, unless it has to be copied into lanes."""

    def __init__(
        self, program: Program, types: Mapping[Slot, FrameType], sizes: Sizes, backend: Backend, may_have_lanes: bool
    ) -> None:
        self.backend = backend
        self.program, self.sizes, self.batch, self.steps = program, sizes, sizes.batch, sizes.steps
        self.precision = types[Slot("action", ACTION)].dtype
        width = backend.lanes(TYPE_NAMES[self.precision], sizes.batch) if may_have_lanes else 0
        self.lanes = width if _fits_the_cache(program, types, width) else 0
        self.rows = -(-self.batch // (self.lanes or 1))
        self.results = (*(Slot("state", name) for name in program.advanced), *program.reported)
        self.transient = frozenset(Slot("scratch", field.name) for field in program.scratch if field.is_transient)
        arena, self.arrays = Arena(HISTORIES), dict[Slot, Shaped]()
        for slot in dict.fromkeys([*program.history_slots, *program.input_slots]):
            dtype, frame = types[slot]
            shape = *self._time(slot), *frame
            _check_size(slot, math.prod(frame) * (self.lanes or 1))
            if slot in program.history_slots or (self.lanes and slot not in sizes.shared):
                self.arrays[slot] = arena.part(slot, False, dtype, (self.rows, *shape), self.lanes)
            else:
                shape = 1 if slot in sizes.shared else self.batch, *shape
                key = "input", slot
                self.arrays[slot] = Shaped(slot, False, dtype, shape, key=key, is_time_first=slot.role == "action")
        self.words = arena.words

    def _time(self, slot: Slot) -> tuple[int, ...]:
        if slot.role in TIMELESS:
            return ()
        if slot.role in PER_STEP:
            return (self.steps,)
        return (1 if slot in self.transient else self.steps * self.program.substeps + (slot.role == "state"),)

    def result_shape(self, slot: Slot) -> tuple[int, ...]:
        frames = self.steps // (self.sizes.every if slot.role == "state" else 1)
        return frames, self.batch, *self.arrays[slot].frame


class GradientLayout:
    """The gradients of a backward pass, for the `differentiated` slots. Those in `whole` keep their history.

    Each environment has its own gradient of a parameter, so that they run side by side. That of a parameter which is
    `asked` for is a tensor of its own.
    """

    def __init__(
        self,
        traced: TracedStep,
        layout: Layout,
        differentiated: Collection[Slot],
        whole: Collection[Slot],
        asked: Collection[Slot] = (),
    ) -> None:
        self.arena, self.arrays, self.whole = Arena(GRADIENTS), dict[Slot, Shaped](), whole
        for slot, array in layout.arrays.items():
            if slot not in differentiated or not array.dtype.is_floating_point:
                continue
            dtype = traced.gradient_dtype(array, layout.steps)
            if slot.role not in TIMELESS:
                frames = array.shape[1] if slot in whole else 2 if slot.role == "state" else 1
                shape = layout.rows, frames, *array.frame
                self.arrays[slot] = self.arena.part(slot, True, dtype, shape, layout.lanes)
                continue
            shape = layout.rows, *array.frame
            if slot in asked:
                shape = (*shape, layout.lanes) if layout.lanes else shape
                self.arrays[slot] = Shaped(slot, True, dtype, shape, layout.lanes, ("found", slot))
            else:
                self.arrays[slot] = self.arena.part(slot, True, dtype, shape, layout.lanes)


class NoHistoryError(Exception):
    """Torch code has asked for a gradient whose history the plan did not keep."""


class Views(Mapping[Slot, Tensor]):
    """Arrays as torch code sees them: environment first, and up to the end of the `steps` that were taken.

    `tensors` has the memory of each key. An array with lanes is seen as a copy. Only those in `whole` may be seen.
    """

    def __init__(
        self,
        layout: Layout,
        arrays: Mapping[Slot, Shaped],
        tensors: Mapping[Hashable, Tensor],
        steps: int,
        whole: Collection[Slot] | None = None,
    ) -> None:
        self._layout, self._arrays, self._tensors, self._steps = layout, arrays, tensors, steps
        self._whole = arrays if whole is None else whole
        self._made: dict[Slot, Tensor] = {}

    def __getitem__(self, slot: Slot) -> Tensor:
        if slot not in self._made:
            array = self._arrays[slot]
            if slot not in self._whole:
                raise NoHistoryError
            view = view_of(array, self._tensors[array.key])
            view = environment_first(view, self._layout.batch) if array.lanes else view
            if self._steps < self._layout.steps and slot.role not in TIMELESS:
                frames = self._steps * (1 if slot.role in PER_STEP else self._layout.program.substeps)
                view = view[:, : frames + (slot.role == "state")]
            self._made[slot] = view
        return self._made[slot]

    def __contains__(self, slot: object) -> bool:
        return slot in self._arrays

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


class OfTangents(Mapping[Slot, Tensor]):
    """Under each array's slot, what `arrays` has for its only tangent."""

    def __init__(self, arrays: Mapping[Slot, Tensor]) -> None:
        self._arrays = arrays

    def __getitem__(self, slot: Slot) -> Tensor:
        return self._arrays[tangent_slot(slot)].squeeze(1 if slot.role in TIMELESS else 2)

    def __contains__(self, slot: object) -> bool:
        return isinstance(slot, tuple) and tangent_slot(Slot(*slot)) in self._arrays

    def __iter__(self) -> Iterator[Slot]:
        return (slot for slot in self._arrays if slot in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def view_of(array: Shaped, memory: Tensor) -> Tensor:
    """Through `data`, or a second backward pass would find the arena edited by the first."""
    if array.key in (HISTORIES, GRADIENTS):
        return memory.data[array.offset // 4 :].view(array.dtype)[: math.prod(array.shape)].view(array.shape)
    if array.is_time_first:
        return memory.data.view(array.shape[1], array.shape[0], *array.frame).transpose(0, 1)
    return memory.data


def environment_first(blocks: Tensor, batch: int) -> Tensor:
    return blocks.movedim(-1, 1).flatten(0, 1)[:batch]


def _fits_the_cache(program: Program, types: Mapping[Slot, FrameType], width: int) -> bool:
    """Whether a block of so many environments does."""
    values = sum(math.prod(types[slot].shape) for slot in program.input_slots[: len(program.state)])
    values += sum(program.kept_sizes)
    serial = sum(sweep.in_order or not sweep.stage.rank for sweep in program.sweeps)
    largest = _LARGEST_SERIAL_BLOCK if 3 * serial >= len(program.sweeps) else _LARGEST_BLOCK
    return values * width <= largest


def _check_size(slot: Slot, values: int) -> None:
    """Of all that one index has to reach."""
    if values > MAX_VALUES:
        raise ValueError(
            f"One launch needs {values:,} values of '{slot.name}' or its gradient, and the limit is {MAX_VALUES:,}. "
            "Use a smaller batch."
        )
