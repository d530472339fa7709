"""Writes a kernel: the text that runs some tasks in each substep, with barriers between them.

It depends on their functions alone. Sizes, addresses and the substeps in which a task is due are in its slots.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import NamedTuple

from difflab.compiler.cuda.functions import Function
from difflab.compiler.tasks import Task, barriers_before

_MOST_LOADED = 2048  # arguments in shared memory, unless one section needs more. That leaves space for many blocks.


class Source(NamedTuple):
    name: str  # of its kernel
    text: str


class Call(NamedTuple):
    """A task, with its function. Its slots are: whether it is due, its arguments, and its repetition's flags."""

    task: Task
    function: Function

    @property
    def slot_count(self) -> int:
        return 1 + len(self.function.numbers) + len(self.function.memories) + 2 * (self.task.repetition is not None)


Section = Sequence[Call]  # one task, helper tasks with no barrier between, or all the tasks of a repetition


def sections_of(calls: Sequence[Call]) -> list[Section]:
    groups = list(itertools.accumulate(map(int, barriers_before([call.task for call in calls]))))
    for end, call in enumerate(calls, 1):
        if call.task.repetition is not None:
            length = call.task.repetition.length
            groups[end - length : end] = [-end] * length
    runs = itertools.groupby(zip(groups, calls, strict=True), lambda pair: pair[0])
    return [[call for _, call in run] for _, run in runs]


def is_repeated(section: Section) -> bool:
    return section[-1].task.repetition is not None


def kernel_source(sections: Sequence[Section], has_time_inside: bool = False) -> Source:
    """A function that several tasks use, or one among many, is compiled apart: that takes far less time."""
    functions = {call.function.name: call.function.text for section in sections for call in section}
    is_inlined = sum(map(len, sections)) == 1
    batches = list(_batches(sections))
    name = _kernel_name(sections)
    lines = [
        f"#define KERNEL {name}",
        f"#define SLOTS {max(map(_slot_count, batches), default=0)}",
        f"#define IS_ONE_CALL {int(is_inlined and not has_time_inside and not is_repeated(sections[0]))}",
        _header(),
        f"#define TASK {'INLINE' if is_inlined else 'static __device__ __noinline__'}",
        *functions.values(),
        "INLINE bool run_substep(const Moment& at) {",
    ]
    first_slot, tasks = 0, itertools.count()
    for batch in batches:
        lines.append(f"  if (!load_arguments(at, {first_slot}, {_slot_count(batch)})) return false;")
        lines += (f"  {line}" for line in _batch_lines(batch, tasks))
        first_slot += _slot_count(batch)
    return Source(name, "\n".join([*lines, "  return true;", "}", ""]))


def _kernel_name(sections: Sequence[Section]) -> str:
    """For a profiler: after its first stage, and how many others it has."""
    names = [call.task.name for section in sections for call in section if call.task.name] or ["helper tasks"]
    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return "_".join(["difflab", *re.findall("[a-z0-9]+", f"{names[0]}{others}".lower())])


def _batch_lines(sections: Sequence[Section], tasks: Iterator[int]) -> Iterator[str]:
    """The next `load_arguments`, or the kernel's end, is the barrier after the last."""
    slot = 0
    for number, section in enumerate(sections):
        yield from ["barrier(at);"] * (number > 0)
        yield from ["for (bool is_going = true; is_going;) {"] * is_repeated(section)
        for call in section:
            called = f"{call.function.name}(at.run, ARGUMENTS + {slot + 1})"
            yield f"if (ARGUMENTS[{slot}]) report(at, {next(tasks)}, {called});"
            yield from ["barrier(at);"] * is_repeated(section)
            slot += call.slot_count
        if is_repeated(section):  # all must have read the flags before any writes them again
            yield from (f"is_going = is_any_set(ARGUMENTS + {slot - 2});", "barrier(at);", "}")


def _batches(sections: Sequence[Section]) -> Iterator[list[Section]]:
    """The sections whose arguments are in shared memory together."""
    batch: list[Section] = []
    for section in sections:
        if batch and _slot_count([*batch, section]) > _MOST_LOADED:
            yield batch
            batch = []
        batch.append(section)
    yield from [batch] * bool(batch)


def _slot_count(sections: Sequence[Section]) -> int:
    return sum(call.slot_count for section in sections for call in section)


@functools.cache
def _header() -> str:
    return resources.files(__package__).joinpath("kernel.cuh").read_text()
