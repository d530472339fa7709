"""One pass over the substeps of a launch, as segments: native schedules, and host tasks between them."""

import functools
import itertools
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from difflab.compiler.backend import Schedule
from difflab.compiler.tasks import Repetition, Stop, Task
from difflab.program.program import Program, Slot
from difflab.program.stages import IS_REPEATING, Sweep
from difflab.runtime.arrays import Shaped
from difflab.runtime.layout import Layout
from difflab.runtime.stages.traced_step import TracedStep

_log = logging.getLogger("difflab")


class HostTask(NamedTuple):
    """Work that Python does in each substep: a torch stage or a derivative of it or of a solve, or a median."""

    kind: Literal["stage", "adjoint", "tangent", "solve", "tangent solve", "adjoint's tangent", "median"]
    number: int = 0  # of its sweep
    is_for_tangents: bool = False  # it works on the gradients of the arrays' tangents


Hosts = Mapping[HostTask, Callable[[int], None]]  # each is called with the substep
Item = Task | HostTask | None  # None ends a schedule


class Pass:
    """Without host tasks it is one schedule, whose launch holds the loop over time."""

    def __init__(
        self, items: Iterable[Item], keys: Sequence[Hashable], layout: Layout, threads: int, is_backwards: bool
    ) -> None:
        """Each run gives a word for each of `keys`."""
        self._is_backwards, self._segments = is_backwards, list[Schedule | HostTask]()
        for is_native, group in itertools.groupby(items, lambda item: isinstance(item, Task)):
            if is_native:
                tasks = [task for task in group if isinstance(task, Task)]
                schedule = layout.backend.schedule(tasks, keys, layout.rows, threads, is_backwards)
                self._segments.append(_logged(schedule, tasks))
            else:
                self._segments += [task for task in group if isinstance(task, HostTask)]
        self.host_tasks = [segment for segment in self._segments if isinstance(segment, HostTask)]
        self._only = schedule if len(self._segments) == 1 and not self.host_tasks else None

    def run(self, words: Sequence[int], start: int, stop: int, hosts: Hosts) -> Stop | None:
        """Substeps `start..stop`, or up to the end of the first in which a task returns a code."""
        if self._only is not None:
            return self._only.run(words, start, stop)
        for substep in reversed(range(start, stop)) if self._is_backwards else range(start, stop):
            first = None
            for segment in self._segments:
                if isinstance(segment, HostTask):
                    hosts[segment](substep)
                else:
                    found = segment.run(words, substep, substep + 1)
                    first = first or found
            if first is not None:
                return first
        return None


def _logged(schedule: Schedule, tasks: Sequence[Task]) -> Schedule:
    for number, task in enumerate(tasks if _log.isEnabledFor(logging.DEBUG) else ()):
        if task.name:
            _log.debug("%s has %s.", task.name, schedule.describe(number))
    return schedule


def forward_order(program: Program) -> list[int]:
    """The numbers of the sweeps that a forward pass runs."""
    return [number for number, sweep in enumerate(program.sweeps) if sweep.role not in ("inverse", "substitute")]


def backward_order(program: Program) -> list[int]:
    """Those of a backward pass: the last first, but for the stages of each substitution, which keep their order."""
    sweeps, order = program.sweeps, list[int]()
    for is_substitution, group in itertools.groupby(range(len(sweeps)), lambda n: sweeps[n].role == "substitute"):
        run = list(group)
        order[:0] = run if is_substitution else reversed([n for n in run if _has_adjoint(sweeps[n])])
    return order


def _has_adjoint(sweep: Sweep) -> bool:
    return sweep.is_differentiated or (sweep.role == "check" and sweep.is_iterated)


def items_of(
    traced: TracedStep,
    numbers: Iterable[int],
    arrays: Mapping[tuple[Slot, bool], Shaped],
    is_backwards: bool,
    is_stepped: bool = False,
    of_sweep: Callable[[int], Sequence[Item]] | None = None,
) -> Iterator[Item]:
    """What runs these sweeps, or their adjoints. If it `is_stepped`, each stage or `Repeat` is a launch of its own.

    `of_sweep` takes the place of `items_of_sweep`.
    """
    sweeps, of_sweep = (
        traced.program.sweeps,
        of_sweep or functools.partial(items_of_sweep, traced, arrays, is_backwards),
    )
    for is_repeated, run in itertools.groupby(numbers, lambda number: sweeps[number].is_repeated):
        if is_repeated:
            *tasks, last = (task for number in run for task in of_sweep(number) if isinstance(task, Task))
            flag = arrays[Slot("scratch", IS_REPEATING), False].memory("now")
            yield from (*tasks, last._replace(repetition=Repetition(len(tasks) + 1, flag)))
            yield from [None] * is_stepped
            continue
        for number in run:
            yield from of_sweep(number)
            yield from [None] * is_stepped


def items_of_sweep(
    traced: TracedStep, arrays: Mapping[tuple[Slot, bool], Shaped], is_backwards: bool, number: int
) -> list[Item]:
    sweep = traced.program.sweeps[number]
    host = _host_task(sweep, number, is_backwards)
    is_adjoint = is_backwards and sweep.role != "substitute" and not sweep.is_repeated
    return [host] if host else [*traced.tasks(number, arrays, is_adjoint)]


def _host_task(sweep: Sweep, number: int, is_backwards: bool) -> HostTask | None:
    if is_backwards and sweep.role == "check":
        return HostTask("solve", number)
    if sweep.stage.kind == "array":
        return HostTask("adjoint" if is_backwards else "stage", number)
    return None


def described(program: Program, numbers: Iterable[int], is_backwards: bool) -> str:
    """The stages' names, with a bar on each side of a host task."""

    def name(number: int) -> str:
        sweep = program.sweeps[number]
        return sweep.stage.name + " (in order)" * sweep.in_order

    groups = itertools.groupby(numbers, lambda number: _host_task(program.sweeps[number], number, is_backwards))
    return " | ".join(", ".join(map(name, group)) for _, group in groups)
