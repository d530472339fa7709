"""Runs a list of tasks on a GPU, for every environment and substep. The host waits once, for the earliest stop.

A small scene is one kernel with time inside, and a block for each row. A large one is a kernel for each section, and a
graph of those for several substeps is replayed. A repetition is then one cooperative kernel, which decides by itself.
"""

import functools
import io
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from difflab.compiler.cuda import geometry
from difflab.compiler.cuda.arguments import ArgumentTable, Header
from difflab.compiler.cuda.calls import calls_of
from difflab.compiler.cuda.driver import Kernel, Launch, Resource
from difflab.compiler.cuda.emission import STACK_IS_FULL, template_key
from difflab.compiler.cuda.geometry import Grid
from difflab.compiler.cuda.kernels import calls_in, kernel_source, slot_count
from difflab.compiler.cuda.loading import Loader
from difflab.compiler.cuda.sections import Section, sections_of
from difflab.compiler.ir.nodes import STACK_FAULT
from difflab.compiler.printing import print_words
from difflab.compiler.tasks import StackOutgrownError, Stop, Task, decode_stop

_MOST_REPLAYS, _MOST_GRAPH_KERNELS = 8, 2**12
_FIRST_STACK_WORDS, _STACK_GROWTH, _MOST_STACK_WORDS = 2**6, 8, 2**29  # the last for all threads together
_LOG_WORDS = 2**20


class _Part(NamedTuple):
    """One kernel of a schedule."""

    kernel: Kernel
    grid: Grid
    first_slot: int
    stack_count: int
    is_cooperative: bool

    def launch(self, table: int, offset: int, count: int) -> Launch:
        grid, parameters = self.grid, (table, self.first_slot, offset, count)
        return Launch(self.kernel, grid[:2], grid.block, parameters, self.is_cooperative, may_start_early=True)


class _Stacks(NamedTuple):
    words: int  # in each
    all_words: int
    parts: Sequence[_Part]  # with no more threads than there are stacks for


class _Workspace:
    """What one run at a time can use."""

    def __init__(self, blank: NDArray[np.int64], device: torch.device) -> None:
        with torch.inference_mode(False):
            self.words, self.host_table = blank, torch.from_numpy(blank)
            self.table = torch.empty(len(blank), dtype=torch.int64, device=device)
            self.outcome = self.table[:2]
        self.launches: dict[tuple[int, int], list[Launch]] = {}  # both by substeps and stack words
        self.graphs: dict[tuple[int, int], Resource] = {}


class Schedule:
    def __init__(
        self,
        loader: Loader,
        tasks: Sequence[Task],
        keys: Sequence[Hashable],
        rows: int,
        is_in_order: bool,
        is_backwards: bool,
    ) -> None:
        """Each run gives a word for each of `keys`. If it `is_in_order`, one row runs after another."""
        self._loader, self._driver = loader, loader.driver
        self._tasks, self._rows, self._is_backwards = tasks, rows, is_backwards
        self._calls = calls_of(tasks)
        sections = sections_of(self._calls)
        needs_blocks = is_in_order or geometry.has_lanes(self._calls)
        self.is_small = needs_blocks or geometry.is_quicker_in_blocks(sections, rows, self._driver.properties)
        self._parts = self._load([sections] if self.is_small else [[section] for section in sections], is_in_order)
        self._table = ArgumentTable(
            calls_in(sections), keys, max(part.grid.rows * part.is_cooperative for part in self._parts)
        )
        self._templates = {template_key(text): text for call in self._calls for text in call.function.templates}
        self._stacks = _stacks_for(self._parts, _FIRST_STACK_WORDS)
        self._idle: list[_Workspace] = []

    def _load(self, kernels: Sequence[Sequence[Section]], is_in_order: bool) -> list[_Part]:
        parts, first_slot = [], 0
        sources = [kernel_source(sections, self.is_small) for sections in kernels]
        for sections, kernel in zip(kernels, self._loader.load_all(sources), strict=True):
            calls = calls_in(sections)
            grid = geometry.grid_for(calls, self._rows, self._driver.properties, self.is_small)
            if self.is_small and not is_in_order:
                grid = geometry.with_rows_resident(
                    grid, functools.partial(self._driver.resident_blocks, kernel), self._driver.properties
                )
            is_cooperative = grid.blocks > 1 and sections[0].has_barriers
            if is_in_order or is_cooperative:
                most = 1 if is_in_order else self._driver.resident_blocks(kernel, grid.block)
                grid = geometry.with_most_blocks(grid, most)
            stack_count = max(call.function.stack_count for call in calls)
            parts.append(_Part(kernel, grid, first_slot, stack_count, is_cooperative))
            first_slot += slot_count(sections)
        return parts

    def run(self, words: Sequence[int], start: int, stop: int) -> Stop | None:
        """Substeps `start..stop`, or up to the first in which a task returns a code."""
        device, (stack_words, all_stack_words, parts) = self._driver.device, self._stacks
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self._table.blank(), device)
        stacks = torch.empty(all_stack_words, dtype=torch.int32, device=device) if all_stack_words else None
        log = torch.zeros(_LOG_WORDS, dtype=torch.int64, device=device) if self._templates else None
        header = Header(
            stop=-1,
            printed=0,
            taken=0,
            length=stop - start,
            first_substep=stop - 1 if self._is_backwards else start,
            direction=-1 if self._is_backwards else 1,
            rows=self._rows,
            slot_count=self._table.slot_count,
            stacks=0 if stacks is None else stacks.data_ptr(),
            stack_words=stack_words,
            log=0 if log is None else log.data_ptr(),
            log_words=_LOG_WORDS,
        )
        self._table.fill(workspace.words, header, words)
        workspace.table.copy_(workspace.host_table, non_blocking=True)
        self._enqueue(workspace, parts, stop - start, stack_words)
        found, printed = self._driver.read(workspace.outcome)
        self._idle.append(workspace)
        if log is not None:
            self._print(log, printed)
        if found == -1:
            return None
        taken, task, code = decode_stop(found)
        if code == STACK_IS_FULL:
            self._grow_stacks(stack_words)
        return Stop(stop - 1 - taken if self._is_backwards else start + taken, self._tasks[task], code)

    def _enqueue(self, workspace: _Workspace, parts: Sequence[_Part], length: int, stack_words: int) -> None:
        def launches(offset: int, count: int) -> list[Launch]:
            table = workspace.table.data_ptr()
            return [part.launch(table, offset, count) for part in parts]

        if self.is_small or length <= 1:
            if (length, stack_words) not in workspace.launches:
                workspace.launches = {(length, stack_words): launches(0, length)}
            self._driver.launch(workspace.launches[length, stack_words])
            return
        substeps = min(math.ceil(length / _MOST_REPLAYS), max(_MOST_GRAPH_KERNELS // len(parts), 1))
        if (substeps, stack_words) not in workspace.graphs:
            advance = Launch(self._loader.advance, (1, 1), 1, (workspace.table.data_ptr(), 0, 0, substeps))
            every = [launch for offset in range(substeps) for launch in launches(offset, 1)]
            workspace.graphs = {(substeps, stack_words): self._driver.graph_of([*every, advance])}
        self._driver.replay(workspace.graphs[substeps, stack_words], math.ceil(length / substeps))

    def _print(self, log: Tensor, words: int) -> None:
        stream = io.BytesIO(log[:words].cpu().numpy().tobytes())
        for key in iter(lambda: int.from_bytes(stream.read(8), "little"), 0):
            print_words(self._templates[key], stream.read)
        if words > len(log):
            print(f"difflab: a launch on a GPU prints at most {len(log):,} numbers. The rest were dropped.")

    def _grow_stacks(self, words: int) -> None:
        smallest = max(part.grid.block * part.stack_count for part in self._parts)
        if words * 2 * smallest > _MOST_STACK_WORDS:
            raise STACK_FAULT.error(STACK_FAULT.message)
        self._stacks = _stacks_for(self._parts, min(words * _STACK_GROWTH, _MOST_STACK_WORDS // smallest))
        raise StackOutgrownError

    def describe(self, number: int) -> str:
        """How a task runs, and why."""
        task, function, _ = self._calls[number]
        if function.has_barriers:
            threads = "threads across its inner loops"
        elif function.thread_obstacle is None:
            threads = "threads across elements"
        else:
            threads = f"one thread for each environment, since {function.thread_obstacle}"
        lanes = "lanes across environments; and " * task.code.options.across_environments
        return f"{lanes}{threads}; in {'the one kernel of its launch' if self.is_small else 'a graph'}"


def _stacks_for(parts: Sequence[_Part], words: int) -> _Stacks:
    fitted = [_fitted_to_stacks(part, words) for part in parts]
    return _Stacks(words, words * max(part.grid.threads * part.stack_count for part in fitted), fitted)


def _fitted_to_stacks(part: _Part, words: int) -> _Part:
    """Where stacks are deep, fewer threads run at a time."""
    if not part.stack_count:
        return part
    most = max(_MOST_STACK_WORDS // (words * part.stack_count * part.grid.block), 1)
    return part._replace(grid=geometry.with_most_blocks(part.grid, most))
