"""Chooses between the two schedules, and how many blocks and threads each kernel gets."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from difflab.compiler.cuda.driver import Properties
from difflab.compiler.cuda.kernels import calls_in
from difflab.compiler.cuda.sections import Call, Section

# Measured on an H100, in nanoseconds: of a kernel's start within a graph, and of an operation on a multiprocessor.
_KERNEL_TIME, _OPERATION_TIME = 1200, 0.02
_ENTRIES_PER_HELPER = 8
_MOST_GRID_ROWS = 2**16 - 1


class Grid(NamedTuple):
    blocks: int  # for one row
    rows: int  # at a time
    block: int  # threads

    @property
    def threads(self) -> int:
        return self.blocks * self.rows * self.block


def is_quicker_in_blocks(sections: Sequence[Section], rows: int, device: Properties) -> bool:
    """With a block for each row, than with a kernel for each section, which all multiprocessors share."""
    calls = calls_in(sections)
    if len(calls) == 1:
        return threads_for(calls[0]) <= device.block
    work = _OPERATION_TIME * sum(map(_shared_work, calls))
    in_blocks = work * math.ceil(rows / device.multiprocessors)
    return in_blocks <= _KERNEL_TIME * len(sections) + work * rows / device.multiprocessors


def _shared_work(call: Call) -> float:
    """The operations in a mean substep, if threads share them."""
    task, function, _ = call
    work = function.cost * task.elements if function.depths else 0
    return work if task.remainder < 0 else work / task.divisor


def has_lanes(calls: Sequence[Call]) -> bool:
    return any(call.task.code.options.across_environments for call in calls)


def threads_for(call: Call) -> int:
    """Roughly how many threads could share a task in one environment."""
    extents = call.task.extents or [call.task.elements]
    return int(math.prod(extents[depth] for depth in call.function.depths if depth < len(extents))) // call.function.run


def grid_for(calls: Sequence[Call], rows: int, device: Properties, is_one_block: bool) -> Grid:
    """If it `is_one_block`, a row has no more than that."""
    lanes = device.warp if has_lanes(calls) else 1
    # A helper task is short, and its elements already count each lane. So it asks only for threads that would be idle.
    stages = [lanes * threads_for(call) for call in calls if not call.task.is_helper]
    helping = max((threads_for(call) for call in calls if call.task.is_helper), default=0)
    idle = 0 if is_one_block and stages else device.multiprocessors * device.block // rows
    wanted = max([*stages, helping // _ENTRIES_PER_HELPER, min(helping, idle), 1])
    if is_one_block:  # where the rows fill the device, more threads for each would only wait at barriers
        wanted = min(wanted, max(device.useful_blocks * device.warp // rows, 1))
    # A small scene is spread over all multiprocessors, each of which then has fewer loads and stores to make.
    spread = wanted if is_one_block else max(wanted * rows / device.multiprocessors, 2 * device.warp)
    block = min(math.ceil(min(wanted, spread) / device.warp) * device.warp, device.block)
    most = max(device.useful_blocks // rows, 1)
    return Grid(1 if is_one_block else min(math.ceil(wanted / block), most), min(rows, _MOST_GRID_ROWS), block)


def with_rows_resident(grid: Grid, resident_blocks: Callable[[int], int], device: Properties) -> Grid:
    """Smaller blocks, where registers would make rows take turns. Code in order then keeps more warps busy."""
    block = grid.block
    while block > device.warp:
        half = math.ceil(block / 2 / device.warp) * device.warp
        if resident_blocks(block) >= min(grid.rows, resident_blocks(half)):
            break
        block = half
    return grid._replace(block=block)


def with_most_blocks(grid: Grid, most: int) -> Grid:
    """Rows take turns before a row loses blocks."""
    blocks = min(grid.blocks, most)
    return grid._replace(blocks=blocks, rows=min(grid.rows, most // blocks))
