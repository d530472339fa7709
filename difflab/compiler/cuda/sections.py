"""Orders a substep's tasks into as few phases as their memories allow. Threads wait for each other only between those.

Two tasks share a phase if neither writes what the other uses, or if each such place falls to the same thread in both.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from difflab.compiler.cuda.functions import Function
from difflab.compiler.cuda.ownership import Size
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


class Touch(NamedTuple):
    """What a call does with one frame."""

    memory: Memory
    span: tuple[int, int]
    is_written: bool
    has_lanes: bool
    part: int | None  # so many entries fall to each thread in turn, if that is how they are divided
    is_overwritten: bool


def sections_of(calls: Sequence[Call]) -> list[Section]:
    """A repetition, or a call with barriers of its own, is a section by itself."""
    touches = {call.number: list(touches_of(call)) for call in calls}
    needed = [call for k, call in enumerate(calls) if not _is_overwritten_later(call, calls[k + 1 :], touches)]
    runs = {call.number: call.number if call.function.has_barriers else 0 for call in calls}
    for call in calls:
        if call.task.repetition is not None:
            runs |= {call.number - back: call.number for back in range(call.task.repetition.length)}
    sections = list[Section]()
    for last, run in itertools.groupby(needed, lambda call: runs[call.number]):
        phases = _phases(run, touches)
        if last:
            sections.append(Section(phases, is_repeated=calls[last - 1].task.repetition is not None))
        else:
            sections += [Section([phase]) for phase in phases]
    return sections


def _phases(calls: Iterable[Call], touches: Mapping[int, Sequence[Touch]]) -> list[Phase]:
    """Each call goes in the earliest that it can. What prints stays in order."""
    phases: dict[int, list[Call]] = {}
    latest: dict[Touch, int] = {}  # the last phase that has each
    last_print = 0
    for call in calls:
        own = touches[call.number]
        earliest = (
            phase + (not _are_divided_alike(touch, other))
            for touch in own
            for other, phase in latest.items()
            if (touch.is_written or other.is_written) and _overlap(touch, other)
        )
        phase = max(earliest, default=0)
        if call.function.templates:
            phase = last_print = max(phase, last_print)
        phases.setdefault(phase, []).append(call)
        latest |= {touch: max(phase, latest.get(touch, 0)) for touch in own}
    return list(phases.values())


def _is_overwritten_later(call: Call, later: Sequence[Call], touches: Mapping[int, Sequence[Touch]]) -> bool:
    """Whether it only fills a frame, all of which is stored again before anything else uses it."""
    if not call.task.is_helper or [touch.is_overwritten for touch in touches[call.number]] != [True]:
        return False
    (filled,) = touches[call.number]
    for other in later:
        meeting = [touch for touch in touches[other.number] if _overlap(touch, filled)]
        if meeting:
            is_due = other.task.remainder < 0 or other.task.divisor == 1 or _when(other.task) == _when(call.task)
            return is_due and all(touch.is_overwritten and touch.memory == filled.memory for touch in meeting)
    return False


def _when(task: Task) -> tuple[int, int]:
    return task.divisor, task.remainder


def _overlap(first: Touch, second: Touch) -> bool:
    return first.span[0] < second.span[1] and second.span[0] < first.span[1] and first.memory.key == second.memory.key


def _are_divided_alike(first: Touch, second: Touch) -> bool:
    is_alike = (first.memory, first.has_lanes, first.part) == (second.memory, second.has_lanes, second.part)
    return is_alike and first.part is not None


def touches_of(call: Call) -> Iterator[Touch]:
    task, function, _ = call
    extents = [_number(task, size) for size in function.extents]
    for name, use in function.uses.items():
        memory, sizes = task.arguments[name], [_number(task, size) for size in use.sizes or ()]
        assert isinstance(memory, Memory)
        share = _share_of_an_element(sizes, extents) if function.depths else memory.length
        part, has_lanes = share and share * function.run, task.code.options.across_environments
        is_overwritten = use.is_overwritten and share is not None and extents[0] == sizes[0]
        yield Touch(memory, span_of(memory), use.is_written, has_lanes, part, is_overwritten)


def _share_of_an_element(sizes: Sequence[int | None], extents: Sequence[int | None]) -> int | None:
    """How many entries of an array each has, if those follow each other without a gap."""
    known = [size for size in sizes if size is not None]
    if not sizes or known != sizes or extents[1:] != sizes[1 : len(extents)]:
        return None
    return math.prod(known[len(extents) :])


def _number(task: Task, size: Size | None) -> int | None:
    found = task.arguments.get(size) if isinstance(size, str) else size
    return found if isinstance(found, int) else None
