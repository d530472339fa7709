"""Lays out a list of functions and their arguments for the launcher, and decides how threads share the work."""

import contextlib
import itertools
import math
import struct
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from difflab.compiler.cpu import chores, launcher
from difflab.compiler.cpu.functions import Function, Window
from difflab.compiler.ir.nodes import bits

# In operations, of which a core does several a nanosecond.
_WORTH_A_PART, _WORTH_A_THREAD, _COST_OF_MERGING = 2**13, 2**18, 1
_ALIGNMENT = 128  # bytes, so that no two threads' copies share a cache line


class Given(NamedTuple):
    """Stands for a number that each run gives."""

    key: Hashable


class Memory(NamedTuple):
    """One frame of an array whose address each run gives."""

    key: Hashable
    type: str
    length: int
    window: Window  # its base is from that address


class Loop(NamedTuple):
    """Ends with the task that has it, and runs again while any of the 32-bit integers in `flag` is not zero."""

    length: int  # in tasks
    flag: Memory


class Fault(Protocol):
    @property
    def error(self) -> type[Exception]: ...
    @property
    def message(self) -> str: ...


class Task(NamedTuple):
    function: Function
    arguments: Mapping[str, "float | Given | Memory"]
    elements: int
    divisor: int = 1  # a turn has this many substeps
    remainder: int = -1  # the only one of them in which it runs, if not all
    is_chore: bool = False  # neighbouring chores do not wait for each other
    loop: Loop | None = None
    name: str = ""  # starts a sentence about it
    faults: Sequence[Fault] = ()  # for the codes 1, 2, ... that its function may return

    @property
    def cost(self) -> int:
        return self.function.cost * self.elements


_NOTHING, _COPIES = object(), object()  # the keys of a 0, and of the memory for threads' copies
_placeholders: dict[int, Any] = {}  # for empty arrays, by size
_idle_copies: list[Any] = []  # at most one block, which is all zeros between launches


class Schedule:
    """All of a launch but the addresses and numbers of one run, which gives a word for each of `keys`."""

    def __init__(
        self, tasks: Sequence[Task], keys: Sequence[Hashable], environments: int, threads: int, is_backwards: bool
    ) -> None:
        self.is_split = [environments < threads and _is_worth_splitting(task, threads) for task in tasks]
        if not any(is_split and not task.is_chore for task, is_split in zip(tasks, self.is_split, strict=True)):
            self.is_split = [False] * len(tasks)
        self._parts, self._copy_bytes = threads if any(self.is_split) else 1, 0
        self._threads = max(self._parts, min(threads, environments))
        self._functions, self._available = [task.function for task in tasks], threads
        self._cost = environments * sum(task.cost for task in tasks)
        self._origins: list[int] = []  # the task that each row stands for
        order = {key: number for number, key in enumerate([_NOTHING, _COPIES, *keys])}
        rows, phases, slots, last = list[int](), list[list[int]](), list[int](), None
        # A loop is made of whole phases. For each task that starts or follows one, the number of its phase:
        ends = [(number + 1, task.loop.length) for number, task in enumerate(tasks) if task.loop]
        breaks = dict.fromkeys([place for end, length in ends for place in (end - length, end)], 0)
        for number, (task, is_split) in enumerate(zip(tasks, self.is_split, strict=True)):
            if number in breaks:
                breaks[number], last = len(phases), object()
            for own in self._with_merges(task) if is_split else [task]:
                # Chores go with chores, and a task's merges with each other.
                company = (
                    None if not is_split else object() if not own.is_chore else "chores" if task.is_chore else number
                )
                if not phases or company != last:
                    phases.append([len(self._origins), 0, is_split, 0, 0, 0])
                rows += own.function.address, own.divisor, own.remainder, len(slots) // 2
                slots += itertools.chain(*((value, order[key]) for value, key in _slots(own)))
                self._origins.append(number)
                phases[-1][1], last = len(self._origins), company
            if task.loop:
                (length, flag), window = task.loop, task.loop.flag.window
                phases[-1][3:] = len(phases) - breaks[number + 1 - length], len(slots) // 2, flag.length
                slots += window.base, order[flag.key], window.by_environment, order[_NOTHING]
        tables = rows, [*itertools.chain(*phases)], slots
        first, second, third = itertools.accumulate(map(len, tables[:2]), initial=len(launcher.HEADER))
        plan = [first, len(self._origins), second, len(phases), environments, self._parts, is_backwards]
        self._plan = np.array([*plan, third, len(slots) // 2, *itertools.chain(*tables)], np.int64).tobytes()
        self._pack, self._room = struct.Struct(f"{len(order)}q").pack, launcher.room(self._parts, len(slots) // 2)

    def run(self, words: Sequence[int], start: int, stop: int) -> tuple[int, int] | None:
        """Substeps `start..stop`. Returns the number of the first task that had a fault, and its code."""
        threads, copies, address = self._threads if self._cost * (stop - start) >= _WORTH_A_THREAD else 1, None, 0
        if self._copy_bytes:
            with contextlib.suppress(IndexError):
                copies = _idle_copies.pop()
            if copies is None or len(copies) < self._copy_bytes + _ALIGNMENT:
                copies = np.zeros(self._copy_bytes + _ALIGNMENT, np.uint8)
            address = copies.ctypes.data + -copies.ctypes.data % _ALIGNMENT
        fault = launcher.launch(self._plan, self._pack(0, address, *words), self._room(), start, stop, threads)
        if copies is not None:
            _idle_copies[:] = [copies]
        return (self._origins[fault >> 32], fault % 2**32) if fault else None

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

    def _with_merges(self, task: Task) -> Iterator[Task]:
        """Every task's copies lie in the same memory, which merging leaves as zeros."""
        arguments, merges, start = dict(task.arguments), [], 0
        for name in task.function.shared:
            memory = arguments[name]
            assert isinstance(memory, Memory)
            size = -(-memory.length * bits(memory.type) // 8 // _ALIGNMENT) * _ALIGNMENT
            arguments[name] = memory._replace(window=memory.window._replace(copies=start, copy_size=size))
            copies = {
                f"copy {k}": memory._replace(key=_COPIES, window=Window(start + k * size))
                for k in range(self._parts - 1)
            }
            merged: dict[str, Any] = {"target": memory, "count": memory.length, **copies}
            merges.append(
                task._replace(function=chores.merge(memory.type, len(copies)), arguments=merged, is_chore=True)
            )
            start += size * len(copies)
        self._copy_bytes = max(self._copy_bytes, start)
        yield from (task._replace(arguments=arguments), *merges)


def _slots(task: Task) -> Iterator[tuple[int, Hashable]]:
    """Each is a number, and the key of a word to add to it."""
    yield 0, _NOTHING
    for name in (*task.function.numbers, *task.function.memories):
        if isinstance(value := task.arguments[name], Memory):
            keys = {"base": value.key, "copies": _COPIES}
            yield from ((number, keys.get(field, _NOTHING)) for field, number in value.window._asdict().items())
        else:
            yield (0, value.key) if isinstance(value, Given) else (word(value), _NOTHING)


def address(tensor: Tensor) -> int:
    return tensor.data_ptr() or _placeholder(tensor.shape)


def _placeholder(shape: Sequence[int]) -> int:
    """A stray index is sent to 0, so that element of an empty axis must exist."""
    size = 2 ** math.prod([size or 1 for size in shape]).bit_length()
    if size not in _placeholders:
        _placeholders.setdefault(size, np.zeros(size))
    return int(_placeholders[size].__array_interface__["data"][0])


def word(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0]) if isinstance(number, float) else number


def _is_worth_splitting(task: Task, threads: int) -> bool:
    shared = [task.arguments[name] for name in task.function.shared]
    merging = _COST_OF_MERGING * sum(memory.length for memory in shared if isinstance(memory, Memory))
    saved = task.cost - task.cost // threads - merging
    return task.function.thread_obstacle is None and (task.is_chore or saved > _WORTH_A_PART)
