"""Orders a substep's tasks into as few phases as their memories allow. Threads wait for each other only between those.

Two tasks share a phase if neither writes what the other uses, or if each such place falls to the same thread in both.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from difflab.compiler.cuda.functions import Function
from difflab.compiler.cuda.ownership import Size, Use
from difflab.compiler.tasks import Memory, Task, span_of


class Call(NamedTuple):
    """A task, with its function. Its slots are: its number if it is due, its arguments, and its repetition's flags."""

    task: Task
    function: Function
    number: int  # among the tasks as they were given, from 1

    @property
    def slot_count(self) -> int:
        return 1 + len(self.function.numbers) + len(self.function.uses) + 2 * (self.task.repetition is not None)


Phase = Sequence[Call]


class Section(NamedTuple):
    """One phase, or all those of a repetition."""

    phases: Sequence[Phase]
    is_repeated: bool = False

    @property
    def calls(self) -> list[Call]:
        return [call for phase in self.phases for call in phase]

    @property
    def has_barriers(self) -> bool:
        return self.is_repeated or any(call.function.has_barriers for call in self.calls)


class _Touch(NamedTuple):
    """What a call does with one frame."""

    memory: Memory
    is_written: bool
    division: Hashable | None  # two that are equal give each thread the same part of it
    is_overwritten: bool


def sections_of(calls: Sequence[Call]) -> list[Section]:
    needed = [call for place, call in enumerate(calls) if not _is_overwritten_later(call, calls[place + 1 :])]
    repeated_from = {
        call.number - call.task.repetition.length + 1: call.number for call in calls if call.task.repetition is not None
    }
    sections, free, repeated, last = list[Section](), list[Call](), list[Call](), 0
    for call in needed:
        last = repeated_from.get(call.number, last)
        if call.number > last and not call.function.has_barriers:
            free.append(call)
            continue
        sections += [Section([phase]) for phase in _phases(free)]
        free, repeated = [], [*repeated, call]
        if call.number >= last:
            sections.append(Section(_phases(repeated), is_repeated=call.number == last))
            repeated = []
    return sections + [Section([phase]) for phase in _phases(free)]


def _phases(calls: Sequence[Call]) -> list[Phase]:
    """Each call goes in the earliest that it can. What prints stays in order."""
    phases: list[list[Call]] = []
    earlier: dict[Hashable, list[tuple[_Touch, int]]] = {}  # by their arrays' keys, with their phases
    last_print = 0
    for call in calls:
        touches = list(_touches(call))
        after = (
            phase + (not _are_divided_alike(touch, other))
            for touch in touches
            for other, phase in earlier.get(touch.memory.key, ())
            if (touch.is_written or other.is_written) and _overlap(touch.memory, other.memory)
        )
        phase = max(after, default=0)
        if call.function.templates:
            phase = last_print = max(phase, last_print)
        phases += [[]] * (phase == len(phases))
        phases[phase].append(call)
        for touch in touches:
            earlier.setdefault(touch.memory.key, []).append((touch, phase))
    return list(phases)


def _is_overwritten_later(call: Call, later: Sequence[Call]) -> bool:
    """Whether it only fills a frame, all of which is stored again before anything else uses it."""
    own = list(_touches(call)) if call.task.is_helper else []
    if len(own) != 1 or not own[0].is_overwritten:
        return False
    for other in later:
        touches = [touch for touch in _touches(other) if _overlap(touch.memory, own[0].memory)]
        if touches:
            is_due = other.task.remainder < 0 or other.task.divisor == 1 or _when(other.task) == _when(call.task)
            return is_due and all(touch.is_overwritten and touch.memory == own[0].memory for touch in touches)
    return False


def _when(task: Task) -> tuple[int, int]:
    return task.divisor, task.remainder


def _overlap(first: Memory, second: Memory) -> bool:
    (start, end), (other_start, other_end) = span_of(first), span_of(second)
    return first.key == second.key and max(start, other_start) < min(end, other_end)


def _are_divided_alike(first: _Touch, second: _Touch) -> bool:
    return first.division is not None and (first.division, first.memory) == (second.division, second.memory)


def _touches(call: Call) -> Iterator[_Touch]:
    for name, use in call.function.uses.items():
        memory = call.task.arguments[name]
        assert isinstance(memory, Memory)
        yield _Touch(memory, use.is_written, *_division(call, use, memory))


def _division(call: Call, use: Use, memory: Memory) -> tuple[Hashable | None, bool]:
    """Whether the threads are lanes, and how many entries fall to each in turn. Then, whether all are overwritten."""
    has_lanes = call.task.code.options.across_environments
    if not call.function.depths:
        return (has_lanes, memory.length), False
    sizes = [_number(call.task, size) for size in use.sizes or ()]
    extents = [_number(call.task, size) for size in call.function.extents]
    known = [size for size in sizes if size is not None]
    if not sizes or known != sizes or extents[1:] != sizes[1 : len(extents)]:
        return None, False
    return (has_lanes, math.prod(known[len(extents) :])), use.is_overwritten and extents[0] == sizes[0]


def _number(task: Task, size: Size | None) -> int | None:
    found = task.arguments.get(size) if isinstance(size, str) else size
    return found if isinstance(found, int) else None
