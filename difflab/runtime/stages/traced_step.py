"""A program whose stages have been traced: all that a launch plan asks of the compiler."""

import functools
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from difflab.compiler.analysis.footprint import Access, Footprint
from difflab.compiler.cpu.schedule import Task
from difflab.compiler.frontend import runtime
from difflab.compiler.frontend.frozen import Frozen
from difflab.compiler.frontend.journal import ZERO
from difflab.program.program import ACTION, TIMELESS, Program, Scratch, Slot, Workspace
from difflab.program.stages import Sweep
from difflab.runtime.arrays import FrameType, Shaped
from difflab.runtime.stages.dispatch import Layout, Mode, integers_of, size_name, without_sizes
from difflab.runtime.stages.native_stage import task_of
from difflab.runtime.stages.stage_tracing import TracedStage, gradient_type, traced_for_twins
from difflab.runtime.stages.step_order import Survey, Trace


class Touched(NamedTuple):
    """The fields that a stage reads and writes, by labels such as "now.x"."""

    reads: frozenset[str]
    writes: frozenset[str]


class TracedStep:
    """`types` has each of the program's input and history slots. A sweep is named by its place in the program.

    Only a run shows what torch stages touch. So the checks take that, for each such sweep by its number.
    """

    prints = False  # if a stage does, its environments and elements must run in order
    draws_random_numbers = False  # if a stage does, `program` has the parameter `RANDOM_KEY`

    def __init__(self, program: Program, types: Mapping[Slot, FrameType]) -> None:
        self.program, self._types = program, dict(types)
        self._precision = types[Slot("action", ACTION)].dtype
        self._traces = [
            None if sweep.stage.kind == "array" else self._trace(number, sweep, "forward", (), None)[1]
            for number, sweep in enumerate(program.sweeps)
        ]
        shapes = {slot: (1,) * (1 if slot.role in TIMELESS else 2) + own.shape for slot, own in types.items()}
        arrays = {slot: torch.empty(shapes[slot], dtype=own.dtype, device="meta") for slot, own in types.items()}
        self._survey = Survey(Workspace(program, arrays, 0, 1.0, {}), program, self._traces)
        self.program = self._survey.program  # with the scratch that gradients need
        self._types |= {Slot("scratch", field.name): self._type_of(field) for field in self.program.scratch}
        self.read_by_kernels = self._survey.read_by_kernels
        self.written_by_kernels = self._survey.written_by_kernels
        self._adjoint_traces: dict[frozenset[Slot], list[Trace | None]] = {}

    def is_current(self) -> bool:
        """Whether the Python values that the stages read are still the same."""
        runtime.check_not_forked()
        return True

    def gradient_dtype(self, slot: Slot, steps: int) -> torch.dtype:
        """float64 where many small terms are summed."""
        return gradient_type(slot, self._types[slot].dtype, len(self._types[slot].shape))

    def tasks(self, number: int, arrays: Mapping[tuple[Slot, bool], Shaped], is_adjoint: bool) -> list[Task]:
        """What runs a sweep, or its adjoint, on these arrays: by slot, and whether each is a gradient.

        A sweep whose role is "substitute" runs as it is in the backward pass: it is asked for with the gradients.
        """
        sweep = self.program.sweeps[number]
        if is_adjoint and sweep.stage.kind != "element":
            return []
        mode: Mode = "written adjoint" if is_adjoint and sweep.stage.adjoint else "forward"
        differentiated = [slot for slot, is_gradient in arrays if is_gradient]
        stage, trace, twins = self._trace(number, sweep, mode, differentiated, self._survey.frozen[number])
        pairs = ((known, (own, kind)) for known, own in twins.items() for kind in (False, True))
        arrays = {**arrays, **{(known, own[1]): arrays[own] for known, own in pairs if own in arrays}}
        task = task_of(stage, sweep, arrays, trace.numbers, self._precision, is_adjoint and sweep.stage.is_generated)
        name = f"{'The adjoint of stage' if is_adjoint else 'Stage'} {sweep.stage.name}"
        return [task._replace(name=name, faults=stage.faults)]

    def touched_by(self, number: int) -> Touched:
        """Nothing, for a torch stage."""
        trace = self._traces[number]
        return Touched(trace.footprint.reads, trace.footprint.writes) if trace else Touched(frozenset(), frozenset())

    def written_for(self, solve: object, torch_stages: Mapping[int, Touched]) -> dict[str, bool]:
        """The float fields that the stages of a solve's residual write, and whether each may get a gradient besides."""
        return self._survey.written_for(solve, self._torch_traces(torch_stages))

    def check_forward(self, torch_stages: Mapping[int, Touched], wants_gradient: bool) -> None:
        """After a forward pass. Without torch stages, the answer never changes."""
        self._survey.check_forward(self._torch_traces(torch_stages), wants_gradient)

    def check_adjoints(self) -> None:
        """Before any adjoint's tasks are asked for."""
        self._survey.check_adjoints()

    def check_backward(
        self,
        arrays: Mapping[Slot, Tensor],
        differentiated: Collection[Slot],
        torch_stages: Mapping[int, Touched],
        torch_adjoints: Mapping[int, Touched],
    ) -> None:
        """After a backward pass. `arrays` gives the forward histories, environment first, when asked for one."""
        if (key := frozenset(differentiated)) not in self._adjoint_traces:
            self._adjoint_traces[key] = [
                self._trace(number, sweep, "written adjoint", differentiated, self._survey.frozen[number])[1]
                if sweep.stage.kind == "element" and sweep.stage.adjoint
                else None
                for number, sweep in enumerate(self.program.sweeps)
            ]
        adjoints = list(self._adjoint_traces[key])
        for number, touched in torch_adjoints.items():
            adjoints[number] = _torch_trace(self.program.sweeps[number].stage.name, touched)
        self._survey.check_backward(arrays, self._torch_traces(torch_stages), adjoints)

    def _torch_traces(self, torch_stages: Mapping[int, Touched]) -> list[Trace]:
        return [_torch_trace(self.program.sweeps[n].stage.name, torch_stages[n]) for n in sorted(torch_stages)]

    def _type_of(self, field: Scratch) -> FrameType:
        return FrameType(torch.int32 if field.is_integer else self._precision, field.shape)

    def _trace(
        self, number: int, sweep: Sweep, mode: Mode, differentiated: Collection[Slot], frozen: Frozen | None
    ) -> tuple[TracedStage, Trace, Mapping[Slot, Slot]]:
        layout = Layout(
            sweeps=(without_sizes(sweep),),
            arrays=tuple((slot, own.dtype, len(own.shape)) for slot, own in self._types.items()),
            differentiated=tuple(differentiated) if mode != "forward" or sweep.sees_gradients else (),
            options=self.program.options,
            dtype=self._precision,
            mode=mode,
        )
        shapes = {slot: own.shape for slot, own in self._types.items()}
        sizes = {size_name(slot, axis): size for slot, shape in shapes.items() for axis, size in enumerate(shape)}
        integers = {"substeps": self.program.substeps, ZERO: 0, **sizes, **integers_of(0, number, sweep)}
        with runtime.serving(torch.device("cpu")) as started:
            stage, twins = traced_for_twins(layout, shapes, integers, frozen, started)
        if stage.recording.obstacle:
            raise NotImplementedError(
                f"Stage {sweep.stage.name} has {stage.recording.obstacle}, which cannot be compiled."
            )
        return stage, Trace(stage.footprint, integers), twins


@functools.lru_cache(maxsize=1024)
def _torch_trace(stage: str, touched: Touched) -> Trace:
    reads = [Access(label, "read", f"Stage {stage}") for label in sorted(touched.reads)]
    return Trace(Footprint(reads + [Access(label, "assign", f"Stage {stage}") for label in sorted(touched.writes)]))
