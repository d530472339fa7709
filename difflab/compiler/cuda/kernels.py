"""Writes a kernel: the text that runs some sections in each substep, with barriers between their phases.

Sizes, addresses and the substeps in which a task is due are not in the text, but in its slots.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import NamedTuple

from difflab.compiler.cuda.sections import Call, Section

_MOST_LOADED = 2048  # arguments in shared memory, unless one section needs more. That leaves space for many blocks.
_MOST_INLINED_LINES = 4000


class Source(NamedTuple):
    name: str  # of its kernel
    text: str


def calls_in(sections: Sequence[Section]) -> list[Call]:
    return [call for section in sections for call in section.calls]


def slot_count(sections: Sequence[Section]) -> int:
    return sum(call.slot_count for call in calls_in(sections))


def kernel_source(sections: Sequence[Section], has_time_inside: bool = False) -> Source:
    calls, batches = calls_in(sections), list(_batches(sections))
    name = _kernel_name(calls)
    lines = [
        f"#define KERNEL {name}",
        f"#define SLOTS {max(map(slot_count, batches), default=0)}",
        f"#define HAS_TIME_INSIDE {int(has_time_inside)}",
        _header(),
        *_definitions(calls),
        "INLINE bool run_substep(const Moment& at) {",
    ]
    first_slot = 0
    for batch in batches:
        lines.append(f"  if (!load_arguments(at, {first_slot}, {slot_count(batch)})) return false;")
        lines += (f"  {line}" for line in _batch_lines(batch))
        first_slot += slot_count(batch)
    return Source(name, "\n".join([*lines, "  return true;", "}", ""]))


def _definitions(calls: Sequence[Call]) -> Iterator[str]:
    """A call takes as long as a short function. But NVRTC takes far longer over one long function than over several."""
    is_short = len(calls) == 1 or sum(call.function.text.count("\n") for call in calls) <= _MOST_INLINED_LINES
    yield f"#define TASK {'INLINE' if is_short else 'static __device__ __noinline__'}"
    yield from dict.fromkeys(call.function.text for call in calls)


def _kernel_name(calls: Sequence[Call]) -> str:
    """For a profiler: after its first stage, and how many others it has."""
    names = [call.task.name for call in calls if call.task.name] or ["helper tasks"]
    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return "_".join(["difflab", *re.findall("[a-z0-9]+", f"{names[0]}{others}".lower())])


def _batch_lines(sections: Sequence[Section]) -> Iterator[str]:
    """The next `load_arguments`, or the kernel's end, is the barrier after the last."""
    slot = 0
    for number, section in enumerate(sections):
        yield from ["barrier(at.run);"] * (number > 0)
        yield from _section_lines(section, slot)
        slot += slot_count([section])


def _section_lines(section: Section, slot: int) -> Iterator[str]:
    yield from ["for (bool is_going = true; is_going;) {"] * section.is_repeated
    for phase in section.phases:
        for call in phase:
            called = f"{call.function.name}(at.run, ARGUMENTS + {slot + 1})"
            yield f"if (ARGUMENTS[{slot}]) report(at, ARGUMENTS[{slot}], {called});"
            slot += call.slot_count
            if call.task.repetition is not None:
                flags, is_flag_early = slot - 2, phase is section.phases[0]
        yield from ["barrier(at.run);"] * section.is_repeated
    if section.is_repeated:
        yield f"is_going = is_any_set(ARGUMENTS + {flags});"
        yield from ["barrier(at.run);"] * is_flag_early  # all must have read the flags before any writes them again
        yield "}"


def _batches(sections: Sequence[Section]) -> Iterator[list[Section]]:
    """The sections whose arguments are in shared memory together."""
    batch: list[Section] = []
    for section in sections:
        if batch and slot_count([*batch, section]) > _MOST_LOADED:
            yield batch
            batch = []
        batch.append(section)
    yield from [batch] * bool(batch)


@functools.cache
def _header() -> str:
    return resources.files(__package__).joinpath("kernel.cuh").read_text()
