"""The types of a run's arrays, and where each lies in memory."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import torch

from difflab.compiler.tasks import Memory, Window
from difflab.program.program import PER_STEP, TIMELESS, Slot

MAX_VALUES = 2**30  # in an array, so that arithmetic on its indices cannot overflow
PRECISIONS = (torch.float32, torch.float64)
TYPE_NAMES = {torch.float32: "f32", torch.float64: "f64", torch.int32: "i32", torch.int64: "i64"}


class FrameType(NamedTuple):
    """Of one environment's values at one moment."""

    dtype: torch.dtype
    shape: tuple[int, ...]


class Shaped(NamedTuple):
    """An array of a run, or its gradient: all but its address, which each launch gives for `key`."""

    slot: Slot
    is_gradient: bool
    dtype: torch.dtype
    shape: tuple[int, ...]  # the environments or blocks of them, any time, the frame, and any lanes
    lanes: int = 0  # environments in a block
    key: Hashable = None
    offset: int = 0  # in bytes
    is_time_first: bool = False  # in memory, though not in `shape`
    by_thread: int = 0  # bytes, if each thread has its own
    part: tuple[int, int] = (0, 1)  # which of so many equal parts of a frame its tasks see, such as one of its tangents

    @property
    def frame(self) -> tuple[int, ...]:
        return tuple(self.shape[1 if self.slot.role in TIMELESS else 2 : -1 if self.lanes else None])

    def memory(self, frame: str) -> Memory:
        """What a task sees as "now" or "next". An array with too few frames for a history reuses them."""
        count = math.prod(self.frame) * (self.lanes or 1)
        size, is_next = count * self.dtype.itemsize, frame == "next"
        rows, frames = self.shape[0], 1 if self.slot.role in TIMELESS else self.shape[1]
        by_row, by_frame = (size, size * rows) if self.is_time_first else (size * frames, size)
        part, parts = self.part
        base = self.offset + size * is_next + part * size // parts
        window = Window(base, by_row if rows > 1 else 0, by_thread=self.by_thread)
        if self.slot.role == "state" and frames == 2:
            window = window._replace(by_parity=-size if is_next else size)
        elif frames > 1 and self.slot.role in PER_STEP:
            window = window._replace(by_step=by_frame)
        elif frames > 1:
            window = window._replace(by_substep=by_frame)
        return Memory(self.key, TYPE_NAMES[self.dtype], count // parts, window)
