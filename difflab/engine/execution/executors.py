"""Advances a state by running a program's stages: fused into few launches, or stepped with one each."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from difflab.engine.autograd.bridge import Call, Operation
from difflab.engine.backend import runtime
from difflab.engine.backend.analysis.symbols import LARGEST
from difflab.engine.backend.kernel import Faults
from difflab.engine.backend.lanes import MAX_VALUES
from difflab.engine.codegen.element_group import ElementGroup
from difflab.engine.codegen.step_order import Survey, Trace
from difflab.engine.execution import buffers, divergence
from difflab.engine.execution.array_group import ArrayGroup, finished_gradient
from difflab.engine.execution.implicit import SolveGroup
from difflab.engine.model import planning
from difflab.engine.model.program import ACTION, TIMELESS, Program, Slot, Workspace
from difflab.engine.model.stages import Sweep
from difflab.engine.model.state import State, fields_of

# A launch is cut short by either: Ctrl-C waits for it, and without gradients its history is all the memory used.
_LAUNCH_BYTES = {"cpu": 2**25, "cuda": 2**28}
_LAUNCH_ELEMENTS = 2**24

Group = ElementGroup | ArrayGroup
_Runner = TypeVar("_Runner", bound=Group | SolveGroup)


class Executor(Protocol):
    """Advances states for one rollout."""

    @property
    def bytes_per_step(self) -> int:
        """Kept for the backward pass."""

    @property
    def longest_launch(self) -> int:
        """In steps."""

    def advance(self, state: State, actions: Tensor, every: int) -> dict[str, Tensor]:
        """Take a step for each of `actions`. Returns each field after every `every`-th, time first.

        An executor that holds the policy takes goals in their place, and returns every step's "actions" too.
        """


class StageExecutor:
    def __init__(
        self, program: Program, state: State, parameters: Mapping[str, Tensor], dt: float, limit: float, is_fused: bool
    ) -> None:
        fields = list(fields_of(state).values())
        batch, self._reals = max(len(fields[0]), 1), (dt, limit)
        sizes = _sizes(program, fields, batch, is_fused)

        def surveyed(program: Program) -> Survey:
            tensors = *fields, *(parameters[name] for name in program.parameters)
            inputs = tuple([(tensor.dtype, tensor.shape[1:]) for tensor in tensors])
            return _survey(program, is_fused, inputs, fields[0].device, min(batch, 2))

        if program.is_observation:  # which runs at every step, and reads few parameters
            program = _without_unread(program, surveyed(program))
        self._parameters, survey = [parameters[name] for name in program.parameters], surveyed(program)
        if survey.is_revised:
            program = survey.program
            sizes = _sizes(program, fields, batch, is_fused)
        self._operation = Advance(program, is_fused, survey)
        self.bytes_per_step = max(sum(sizes) * program.substeps * max(field.element_size() for field in fields), 1)
        elements = batch * program.substeps * program.elements
        by_memory = _LAUNCH_BYTES[fields[0].device.type] // self.bytes_per_step
        self.longest_launch = max(1, min(by_memory, _LAUNCH_ELEMENTS // max(elements, 1)) if is_fused else by_memory)

    def advance(self, state: State, actions: Tensor, every: int) -> dict[str, Tensor]:
        fields = fields_of(state)
        inputs = *fields.values(), actions.transpose(0, 1), *self._parameters
        results = self._operation(*inputs, integers=(state.clock, every), reals=self._reals)
        return dict(zip([*self._operation.program.advanced, "actions"], results, strict=False))


@functools.lru_cache(maxsize=1024)
def _without_unread(program: Program, survey: Survey) -> Program:
    read = tuple(name for name in program.parameters if f"p.{name}" in survey.read_by_kernels)
    return dataclasses.replace(program, parameters=read)


def _sizes(program: Program, fields: Sequence[Tensor], batch: int, is_fused: bool) -> list[int]:
    """Of one frame of each array with a history. Refuses what a kernel could not count."""
    sizes = [field.numel() for field in fields] + [batch * size for size in program.kept_sizes]
    if max(sizes) * (program.substeps + 1) > MAX_VALUES:
        raise ValueError(
            f"One step holds {max(sizes) * (program.substeps + 1):,} values of one field, and the limit is "
            f"{MAX_VALUES:,}. Use a smaller batch, or fewer substeps."
        )
    for sweep in program.sweeps if not is_fused and batch * program.elements > LARGEST else ():
        if (elements := batch * math.prod(sweep.extent)) > LARGEST and not sweep.in_order:
            raise ValueError(
                f"Stage {sweep.stage.name} has {elements:,} elements in the whole batch, and one launch can count "
                f'{LARGEST:,}. Use a smaller batch, or executor="fused".'
            )
    return sizes


@functools.lru_cache(maxsize=1024)
def _survey(
    program: Program,
    is_fused: bool,
    inputs: tuple[tuple[torch.dtype, torch.Size], ...],
    device: torch.device,
    batch: int,
) -> Survey:
    """Traces the stages for state fields and parameters of these types. A run that needs no revision reuses that."""
    tensors = [torch.empty(batch, *shape, dtype=dtype, device=device) for dtype, shape in inputs]
    precision = next((dtype for dtype, _ in inputs if dtype.is_floating_point), torch.float32)
    actions = torch.empty(batch, 1, program.action_size, dtype=precision, device=device)
    call = Call([*tensors[: len(program.state)], actions, *tensors[len(program.state) :]], (0, 1), (1.0, math.inf))
    # Not an equal copy, which would get into caches, and have to be compared at every launch.
    brief = Advance(program if program.substeps <= 2 else dataclasses.replace(program, substeps=2), is_fused)
    example, traces = brief.workspace(call, brief.allocate(call)), list[Trace | None]()
    with runtime.serving(device) as started:
        for group in brief.groups(example, Faults(device), started, for_adjoint=False):
            traces += group.traces() if isinstance(group, ElementGroup) else [None]
    return Survey(example, program, traces)


@dataclasses.dataclass(frozen=True)
class Advance(Operation):
    """From state, actions (or goals) and parameters to the kept frames (and the actions); then the histories."""

    program: Program
    is_fused: bool
    survey: Survey | None = None  # of the program before its revision. Without one, nothing is checked.

    @property
    def name(self) -> str:
        return f"the {'fused' if self.is_fused else 'stepped'} executor"

    @property
    def result_count(self) -> int:
        return len(self.program.advanced) + self.program.is_closed

    def allocate(self, call: Call) -> list[Tensor]:
        program = self.program
        fields, given = call.inputs[: len(program.advanced)], call.inputs[len(program.state)]
        (batch, steps, _), (_, every) = given.shape, call.integers
        substeps = steps * program.substeps

        def zeros(frames: int, shape: Sequence[int], is_integer: bool) -> Tensor:
            return buffers.zeros((batch, frames, *shape), torch.int32 if is_integer else given.dtype, given)

        return [
            *(field.new_empty(steps // every, *field.shape) for field in fields),
            *([given.new_empty(steps, batch, program.action_size)] if program.is_closed else []),
            *(zeros(substeps + 1, field.shape[1:], not field.is_floating_point()) for field in fields),
            *(zeros(1 if field.is_transient else substeps, field.shape, field.is_integer) for field in program.scratch),
            *(zeros(steps, signal.shape, signal.is_integer) for signal in program.signals),
            *([zeros(steps, [program.action_size], False)] if program.is_closed else []),
        ]

    def forward(self, call: Call, outputs: Sequence[Tensor]) -> None:
        workspace = self.workspace(call, outputs)
        histories = self._histories(workspace.arrays)
        for history, field in zip(histories.values(), call.inputs, strict=False):
            history.select(1, 0).copy_(field)
        if workspace.actions.shape[0] == 0:
            return
        faults = Faults(device := workspace.actions.device)
        with runtime.serving(device) as started:
            groups = self.groups(workspace, faults, started, for_adjoint=False)
            for group, start, stop in self._tape(groups, workspace):
                group.forward(start, stop)
        if self.survey is not None:
            self.survey.check_forward(_torch_traces(groups), bool(call.wants_gradient))
        divergence.check_run(histories, workspace, call.reals[1], faults)
        for result, view in zip(outputs, self._results(workspace.arrays, call), strict=False):
            assert view is not None
            result.copy_(view)

    def backward(
        self, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor]:
        workspace = self.workspace(call, outputs)
        asked = [slot for slot, want in zip(self.program.input_slots, wanted, strict=True) if want]
        sizes = {slot: math.prod(array.shape[1:]) for slot, array in workspace.arrays.items() if slot.role in TIMELESS}
        needed = {*self.program.history_slots, *planning.prune(self.program, asked, sizes)}
        batch = workspace.actions.shape[0]
        own = {slot: _accumulator(workspace.arrays[slot], batch) for slot in sizes if slot in needed}
        shared = [slot for slot in own if workspace.arrays[slot].shape[0] != batch]
        workspace = workspace._replace(arrays={**workspace.arrays, **own})
        gradients = {
            slot: buffers.zeros(array.shape, array.dtype, array)
            if slot not in asked or slot.role == "state"
            else torch.zeros_like(array)
            for slot, array in workspace.arrays.items()
            if slot in needed and array.is_floating_point()
        }
        for view, seed in zip(self._results(gradients, call), seeds, strict=True):
            if view is not None:
                view.copy_(seed)
        if batch:
            faults = Faults(device := workspace.actions.device)
            with runtime.serving(device) as started:
                groups = self._adjoint_groups(workspace, faults, started)
                if self.survey is not None:
                    self.survey.check_adjoints()
                for group, start, stop in reversed(self._tape(groups, workspace)):
                    group.backward(gradients, start, stop)
                if self.survey is not None:
                    adjoints = [trace for group in groups for trace in group.adjoint_traces(gradients)]
                    self.survey.check_backward(workspace, _torch_traces(groups), adjoints)
            faults.check()
        gradients |= {slot: gradients[slot].sum(0, keepdim=True) for slot in shared if slot in asked}
        for slot, sweep, finish in (entry for entry in self.program.finishes if entry[0] in asked):
            part = finished_gradient(finish, sweep, slot, workspace, gradients)
            gradients[slot] = gradients[slot] + part if slot in gradients else part
        found = [gradients[slot].select(1, 0).clone() if slot.role == "state" else gradients[slot] for slot in asked]
        found = [gradient.to(workspace.actions.dtype) if gradient.dim() == 1 else gradient for gradient in found]
        if not divergence.within(found) and divergence.within(seeds):
            divergence.report_gradient(self._histories(gradients), workspace.clock, self.program.substeps)
        return found

    def workspace(self, call: Call, outputs: Sequence[Tensor]) -> Workspace:
        fields = len(self.program.advanced)
        arrays = dict(zip(self.program.history_slots, outputs[self.result_count :], strict=True))
        arrays.update(zip(self.program.input_slots[fields:], call.inputs[fields:], strict=True))
        return Workspace(self.program, arrays, call.integers[0], call.reals[0] / self.program.substeps, call.notes)

    def groups(self, workspace: Workspace, faults: Faults, started: object, for_adjoint: bool) -> list[Group]:
        plan, rewritten = self._plan(workspace), self.survey.written_by_kernels if self.survey else frozenset()
        frozen = self.survey.frozen if self.survey else (None,) * len(self.program.sweeps)
        return [
            ArrayGroup(first, workspace, rewritten)
            if first.stage.kind == "array"
            else ElementGroup(plan, number, first, workspace, frozen, faults, started)
            for number, ((first, *_), _) in enumerate(plan.backward if for_adjoint else plan.forward)
        ]

    def _adjoint_groups(self, workspace: Workspace, faults: Faults, started: object) -> list[Group | SolveGroup]:
        groups = self.groups(workspace, faults, started, for_adjoint=True)

        def part(check: Sweep, role: str, for_adjoint: bool) -> list[Group]:
            groups = self.groups(workspace, faults, started, for_adjoint)
            return [group for group in groups if (group.first.solve, group.first.role) == (check.solve, role)]

        def solver(check: Sweep) -> SolveGroup:
            assert self.survey is not None
            written = self.survey.written_for(check.solve, _torch_traces(groups))
            return SolveGroup(check, workspace, part(check, "residual", True), part(check, "inverse", False), written)

        return [solver(group.first) if group.first.role == "check" else group for group in groups]

    def _plan(self, workspace: Workspace) -> planning.Plan:
        return planning.plan(self.program, self.is_fused, workspace.actions.is_cuda)

    def _tape(self, groups: Sequence[_Runner], workspace: Workspace) -> list[tuple[_Runner, int, int]]:
        """The launches of the forward pass in order, each with its range of substeps."""
        substeps = workspace.actions.shape[1] * self.program.substeps
        groups = [group for group in groups if group.first.role != "inverse"]
        if self.is_fused and len(groups) == 1 and isinstance(groups[0], ElementGroup):
            return [(groups[0], 0, substeps)]
        return [(group, t, t + 1) for t, group in itertools.product(range(substeps), groups)]

    def _histories(self, arrays: Mapping[Slot, Tensor]) -> dict[str, Tensor]:
        return {slot.name: array for slot, array in arrays.items() if slot.role == "state"}

    def _results(self, arrays: Mapping[Slot, Tensor], call: Call) -> list[Tensor | None]:
        """Where each result lies in the histories, or in their gradients, which integers lack."""
        stride, histories = call.integers[1] * self.program.substeps, self._histories(arrays)
        kept = [
            histories[name][:, stride::stride].transpose(0, 1) if name in histories else None
            for name in self.program.advanced
        ]
        return [*kept, arrays[Slot("action", ACTION)].transpose(0, 1)] if self.program.is_closed else kept


def _torch_traces(groups: Sequence[Group | SolveGroup]) -> list[Trace]:
    return [trace for group in groups if isinstance(group, ArrayGroup) for trace in group.traces()]


def _accumulator(parameter: Tensor, batch: int) -> Tensor:
    """The parameter in the shape and precision of its gradient.

    Each environment has its own, so that they can run side by side. Every element of every step adds to a scalar's,
    where float32 would stop counting.
    """
    if parameter.dim() == 1 and parameter.is_floating_point():
        parameter = parameter.double()
    return parameter if parameter.shape[0] == batch else parameter.expand(batch, *parameter.shape[1:]).contiguous()
