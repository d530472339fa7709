"""Lays out a list of functions and their arguments for the launcher, and decides how threads share the work."""

import contextlib
import itertools
import math
import struct
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from difflab.compiler import helper_functions
from difflab.compiler.cpu.functions import Function, function_of
from difflab.compiler.cpu.launcher import Launcher
from difflab.compiler.ir.nodes import bits
from difflab.compiler.tasks import MOST_TASKS, Given, Memory, Stop, Task, Window, decode_stop, span_of, word

# In operations, of which a core does several a nanosecond.
_WORTH_A_PART, _WORTH_A_THREAD, _COST_OF_MERGING = 2**13, 2**18, 1
_ALIGNMENT = 128  # bytes, so that no two threads' copies share a cache line


_NOTHING, _COPIES = object(), object()  # the keys of a 0, and of the memory for threads' copies
_idle_copies: list[Any] = []  # at most one block, which is all zeros between launches


class Schedule:
    """All of a launch but the addresses and numbers of one run, which gives a word for each of `keys`."""

    def __init__(
        self, tasks: Sequence[Task], keys: Sequence[Hashable], rows: int, threads: int, is_backwards: bool
    ) -> None:
        self._functions = [function_of(task.code) for task in tasks]
        pairs = list(zip(tasks, self._functions, strict=True))
        self.is_split = [rows < threads and _is_worth_splitting(*pair, threads) for pair in pairs]
        if not any(is_split and not task.is_helper for task, is_split in zip(tasks, self.is_split, strict=True)):
            self.is_split = [False] * len(tasks)
        self._parts, self._copy_bytes = threads if any(self.is_split) else 1, 0
        self._threads = max(self._parts, min(threads, rows))
        self._tasks, self._available, self._is_backwards = tasks, threads, is_backwards
        self._cost = rows * sum(function.cost * task.elements for task, function in pairs)
        self._called: list[Function] = []  # each row's, whose code lives only as long as something holds it
        self._origins: list[int] = []  # the task that each row stands for
        self._words: dict[Hashable, int] = {key: number for number, key in enumerate([_COPIES, *keys])}
        self._pack = struct.Struct(f"{len(self._words)}q").pack
        self._launcher = Launcher(*self._tables(), rows, self._parts, is_backwards)

    def _tables(self) -> tuple[list[list[int]], list[list[int]], list[tuple[int, int | None]]]:
        """The launcher's tasks, phases and slots."""
        rows, phases, slots = list[list[int]](), list[list[int]](), list[tuple[int, Hashable]]()
        last_group, barriers = None, list(itertools.accumulate(barriers_before(self._tasks)))
        # A loop is made of whole phases. For each task that starts or follows one, the number of its phase:
        ends = [(number + 1, task.repetition.length) for number, task in enumerate(self._tasks) if task.repetition]
        breaks = dict.fromkeys([place for end, length in ends for place in (end - length, end)], 0)
        for number, (task, is_split) in enumerate(zip(self._tasks, self.is_split, strict=True)):
            if number in breaks:
                breaks[number], last_group = len(phases), object()
            for place, own in enumerate(self._with_merges(task, self._functions[number]) if is_split else [task]):
                function, group = function_of(own.code), (barriers[number], place > 0) if is_split else None
                if not phases or group != last_group:
                    phases.append([len(rows), 0, is_split, 0, 0, 0])
                rows.append([function.address, own.divisor, own.remainder, len(slots)])
                slots += _slots(own, function)
                self._called.append(function)
                self._origins.append(number)
                phases[-1][1], last_group = len(rows), group
            if task.repetition:
                length, flag = task.repetition
                phases[-1][3:] = len(phases) - breaks[number + 1 - length], len(slots), flag.length
                slots += (flag.window.base, flag.key), (flag.window.by_environment, _NOTHING)
        if len(rows) > MOST_TASKS:
            raise ValueError(f"A launch has {len(rows):,} tasks, and the limit is {MOST_TASKS:,}. Join stages.")
        return rows, phases, [(number, None if key is _NOTHING else self._words[key]) for number, key in slots]

    def run(self, words: Sequence[int], start: int, stop: int) -> Stop | None:
        """Substeps `start..stop`, or up to the first in which a task returns a code."""
        threads = self._threads if self._cost * (stop - start) >= _WORTH_A_THREAD else 1
        copies, address = None, 0
        if self._copy_bytes:
            with contextlib.suppress(IndexError):
                copies = _idle_copies.pop()
            if copies is None or len(copies) < self._copy_bytes + _ALIGNMENT:
                copies = np.zeros(self._copy_bytes + _ALIGNMENT, np.uint8)
            address = copies.ctypes.data + -copies.ctypes.data % _ALIGNMENT
        found = self._launcher.launch(self._pack(address, *words), start, stop, threads)
        if copies is not None:
            _idle_copies[:] = [copies]
        if found == -1:
            return None
        taken, row, code = decode_stop(found)
        return Stop(stop - 1 - taken if self._is_backwards else start + taken, self._tasks[self._origins[row]], code)

    def describe(self, number: int) -> str:
        """How a task runs, and why."""
        function = self._functions[number]
        lanes = (
            f"no lanes, since {function.lane_obstacle}" if function.lane_obstacle else f"lanes across {function.lanes}"
        )
        if self.is_split[number] or (self._threads > 1 and self._parts == 1):
            return f"{lanes}; and {self._threads} threads across {'elements' if self._parts > 1 else 'environments'}"
        reason = function.thread_obstacle or "it is too little work" if self._available > 1 else "torch has one"
        return f"{lanes}; and one thread, since {reason}"

    def _with_merges(self, task: Task, function: Function) -> Iterator[Task]:
        """Every task's copies lie in the same memory, which merging leaves as zeros."""
        arguments, merges, start = dict(task.arguments), [], 0
        for name in function.shared:
            memory = arguments[name]
            assert isinstance(memory, Memory)
            size = -(-memory.length * bits(memory.type) // 8 // _ALIGNMENT) * _ALIGNMENT
            arguments[name] = memory._replace(window=memory.window._replace(copies=start, copy_size=size))
            copies = {
                f"copy {k}": memory._replace(key=_COPIES, window=Window(start + k * size))
                for k in range(self._parts - 1)
            }
            merged: dict[str, Any] = {"target": memory, "count": memory.length, **copies}
            merge = helper_functions.merge(memory.type, len(copies))
            merges.append(task._replace(code=merge, arguments=merged, is_helper=True))
            start += size * len(copies)
        self._copy_bytes = max(self._copy_bytes, start)
        yield from (task._replace(arguments=arguments), *merges)


def _slots(task: Task, function: Function) -> Iterator[tuple[int, Hashable]]:
    """Each is a number, and the key of a word to add to it."""
    yield 0, _NOTHING
    for name in (*function.numbers, *function.memories):
        value = task.arguments[name]
        if isinstance(value, Memory):
            keys = {"base": value.key, "copies": _COPIES}
            yield from ((number, keys.get(field, _NOTHING)) for field, number in value.window._asdict().items())
        else:
            yield (0, value.key) if isinstance(value, Given) else (word(value), _NOTHING)


def _is_worth_splitting(task: Task, function: Function, threads: int) -> bool:
    shared = [task.arguments[name] for name in function.shared]
    merging = _COST_OF_MERGING * sum(memory.length for memory in shared if isinstance(memory, Memory))
    iterations = task.extents[function.thread_depth] if function.thread_depth < len(task.extents) else math.inf
    saved = function.cost * task.elements * (1 - 1 / max(min(threads, iterations), 1)) - merging
    return function.thread_obstacle is None and (task.is_helper or saved > _WORTH_A_PART)


def barriers_before(tasks: Sequence[Task]) -> list[bool]:
    """For each task, whether threads that share it must first wait for each other.

    Consecutive helper tasks need no barrier as long as each entry falls to the same thread in all of them.
    """
    found, last_is_helper = [], False
    spans: dict[Hashable, set[tuple[int, int]]] = {}  # since the last barrier, by their arrays' keys
    for task in tasks:
        own = [(memory.key, span_of(memory)) for memory in task.arguments.values() if isinstance(memory, Memory)]
        is_shifted = any(
            span != other and max(span[0], other[0]) < min(span[1], other[1])
            for key, span in own
            for other in spans.get(key, ())
        )
        found.append(is_shifted or not (task.is_helper and last_is_helper))
        spans, last_is_helper = {} if found[-1] else spans, task.is_helper
        for key, span in own:
            spans.setdefault(key, set()).add(span)
    return found
