"""Launches consecutive element and bookkeeping stages, compiled by difflab, with one call."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from difflab.compiler.cpu.launcher import thread_count
from difflab.compiler.cpu.schedule import Loop, Schedule, Task, address, word
from difflab.compiler.frontend.frozen import Frozen
from difflab.compiler.frontend.journal import ZERO
from difflab.compiler.ir.nodes import UnsupportedError
from difflab.program.program import ACTION, Program, Slot
from difflab.program.stages import IS_REPEATING, Sweep
from difflab.runtime import planning
from difflab.runtime.group import KernelGroup, check_size
from difflab.runtime.stages.dispatch import Layout, Mode, integers_of, size_name, without_sizes
from difflab.runtime.stages.native_stage import Shaped, task_of
from difflab.runtime.stages.stage_tracing import TracedStage, traced_for_twins
from difflab.runtime.stages.step_order import Trace

_log = logging.getLogger("difflab")


class _Stage(NamedTuple):
    sweep: Sweep
    traced: TracedStage
    trace: Trace
    is_generated_adjoint: bool
    twins: Mapping[Slot, Slot]


@dataclasses.dataclass(eq=False)
class Stages:
    """The stages of one launch, or their adjoints in reverse, traced for arrays of certain shapes."""

    stages: Sequence[_Stage]
    arrays: Mapping[tuple[Slot, bool], Shaped]
    is_backwards: bool
    written: Sequence[Trace | None]  # what each stage's own adjoint touches, in the forward order

    @functools.cached_property
    def run(self) -> list[_Stage]:
        """A substitution is traced with the rest, and runs only in the backward pass."""
        return [stage for stage in self.stages if self.is_backwards or stage.sweep.role != "substitute"]

    @functools.cached_property
    def tasks(self) -> list[Task]:
        precision = self.arrays[Slot("action", ACTION), False].dtype

        def task(stage: _Stage) -> Task:
            pairs = ((known, (own, kind)) for known, own in stage.twins.items() for kind in (False, True))
            twins = {(known, own[1]): self.arrays[own] for known, own in pairs if own in self.arrays}
            arrays = {**self.arrays, **twins}
            return task_of(
                stage.traced, stage.sweep, arrays, stage.trace.numbers, precision, stage.is_generated_adjoint
            )

        tasks = list[Task]()
        for is_repeated, stages in itertools.groupby(self.run, lambda stage: stage.sweep.is_repeated):
            tasks += (own := list(map(task, stages)))
            if is_repeated:
                flag = self.arrays[Slot("scratch", IS_REPEATING), False].memory("now")
                tasks[-1] = tasks[-1]._replace(loop=Loop(len(own), flag))
        return tasks

    def schedule(
        self, threads: int, keys: Sequence[Hashable], before: Sequence[Task] = (), after: Sequence[Task] = ()
    ) -> Schedule:
        actions = self.arrays[Slot("action", ACTION), False]
        made = Schedule([*before, *self.tasks, *after], keys, actions.shape[0], threads, self.is_backwards)
        for number, stage in enumerate(self.run if _log.isEnabledFor(logging.DEBUG) else (), len(before)):
            what = f"{'The adjoint of s' if self.is_backwards else 'S'}tage {stage.sweep.stage.name}"
            _log.debug("%s has %s.", what, made.describe(number))
        return made


@functools.lru_cache(maxsize=1024)
def stages_of(
    plan: planning.Plan,
    number: int,
    program: Program,
    frozen: tuple[Frozen | None, ...],
    arrays: tuple[Shaped, ...],
    is_backwards: bool,
    started: object,
) -> Stages:
    """For the launch that is `number` in the plan. Raises `UnsupportedError` if Taichi has to compile one of them."""
    launches, values = plan.backward if is_backwards else plan.forward, [a for a in arrays if not a.is_gradient]
    shapes, by_slot = {array.slot: array.frame for array in values}, {(a.slot, a.is_gradient): a for a in arrays}
    sizes = {size_name(slot, axis): size for slot, shape in shapes.items() for axis, size in enumerate(shape)}
    for array in arrays:
        check_size(array.slot, (*array.frame, array.lanes or 1))
    stages, written = [], list[Trace | None]()
    for in_step, sweep in enumerate(launches[number].sweeps, sum(len(other.sweeps) for other in launches[:number])):
        written.append(None)
        if is_backwards and sweep.stage.kind != "element" and sweep.role != "substitute":
            continue
        mode: Mode = "written adjoint" if is_backwards and sweep.stage.adjoint else "forward"
        layout = Layout(
            sweeps=(without_sizes(sweep),),
            arrays=tuple((array.slot, array.dtype, len(array.frame)) for array in values),
            differentiated=tuple(
                a.slot for a in arrays if a.is_gradient and (mode != "forward" or sweep.sees_gradients)
            ),
            options=program.options,
            dtype=by_slot[Slot("action", ACTION), False].dtype,
            mode=mode,
        )
        integers = {"substeps": program.substeps, ZERO: 0, **sizes, **integers_of(0, in_step, sweep)}
        stage, twins = traced_for_twins(layout, shapes, integers, frozen[in_step], started)
        if stage.recording.obstacle:
            raise UnsupportedError(f"{stage.recording.obstacle}, in stage {sweep.stage.name}")
        is_generated_adjoint = is_backwards and sweep.stage.is_generated
        stages.append(_Stage(sweep, stage, Trace(stage.footprint, integers), is_generated_adjoint, twins))
        written[-1] = None if mode == "forward" else stages[-1].trace
    return Stages(_reversed(stages) if is_backwards else stages, by_slot, is_backwards, written)


def _reversed(stages: Sequence[_Stage]) -> list[_Stage]:
    """But for the stages of each substitution, which keep their order."""
    runs = itertools.groupby(reversed(stages), lambda stage: stage.sweep.role == "substitute")
    return [stage for keeps_order, run in runs for stage in list(run)[:: -1 if keeps_order else 1]]


@functools.lru_cache(maxsize=1024)
def _schedule(stages: Stages, threads: int) -> Schedule:
    return stages.schedule(threads, ["dt", "clock", *(array.key for array in stages.arrays.values())])


@dataclasses.dataclass(eq=False)
class NativeGroup(KernelGroup):
    _stages: dict[bool, Stages] = dataclasses.field(default_factory=dict)  # by whether they run backwards
    _bound: dict[bool, tuple[Schedule, list[int]]] = dataclasses.field(default_factory=dict)
    is_fused = True

    def __post_init__(self) -> None:
        self._workspace = self._workspace._replace(arrays=self._workspace.given or self._workspace.arrays)

    def forward(self, start: int, stop: int) -> None:
        self._launch(None, start, stop)

    def backward(self, gradients: Mapping[Slot, Tensor], start: int, stop: int) -> None:
        """Every call must give the same gradients."""
        self._launch(gradients, start, stop)

    def traces(self) -> Sequence[Trace]:
        """What each stage touches. Nothing is launched, or compiled to machine code."""
        return [stage.trace for stage in self._traced(None).stages]

    def adjoint_traces(self, gradients: Mapping[Slot, Tensor]) -> Sequence[Trace | None]:
        """What each stage's own adjoint touches, in the forward order."""
        return self._traced(gradients).written

    def _traced(self, gradients: Mapping[Slot, Tensor] | None) -> Stages:
        run, is_backwards = self._workspace, gradients is not None
        if is_backwards not in self._stages:
            arrays = [Shaped(slot, False, array.dtype, array.shape, key=slot) for slot, array in run.arrays.items()]
            arrays += [
                Shaped(slot, True, array.dtype, array.shape, key=("gradient", slot))
                for slot, array in (gradients or {}).items()
            ]
            key = self._plan, self._number, run.program, self._frozen, tuple(arrays)
            self._stages[is_backwards] = stages_of(*key, is_backwards, self._started)
        return self._stages[is_backwards]

    def _launch(self, gradients: Mapping[Slot, Tensor] | None, start: int, stop: int) -> None:
        if (is_backwards := gradients is not None) not in self._bound:
            run, schedule = self._workspace, _schedule(self._traced(gradients), thread_count())
            addresses = map(address, [*run.arrays.values(), *(gradients or {}).values()])
            self._bound[is_backwards] = schedule, [word(float(run.dt)), run.clock, *addresses]
        schedule, words = self._bound[is_backwards]
        if fault := schedule.run(words, start, stop):
            self._faults.report(self._traced(gradients).run[fault[0]].traced.faults[fault[1] - 1])
