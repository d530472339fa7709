"""One launch of many steps, and its adjoint, as a node of torch's graph."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from difflab.compiler.frontend import runtime
from difflab.compiler.ir.nodes import UnsupportedError
from difflab.program.program import TIMELESS, Program, Slot, Workspace
from difflab.program.stages import Sweep
from difflab.runtime import buffers, divergence, planning
from difflab.runtime.array_group import ArrayGroup, finished_gradient
from difflab.runtime.element_group import ElementGroup
from difflab.runtime.implicit import SolveGroup
from difflab.runtime.kernels.kernel import Faults
from difflab.runtime.native_group import NativeGroup
from difflab.runtime.planning import Route
from difflab.runtime.rounds import Rounds, Substitution, in_rounds
from difflab.runtime.stages.stage_tracing import gradient_type
from difflab.runtime.stages.step_order import Survey, Trace
from difflab.torch_ops.bridge import Call, Primitive

_log = logging.getLogger("difflab")

Group = ElementGroup | NativeGroup | ArrayGroup
_Others = Callable[[bool], list[Group]]  # from whether they are for the adjoint
_Runner = TypeVar("_Runner", bound=Group | SolveGroup | Rounds | Substitution)


@dataclasses.dataclass(frozen=True)
class Advance(Primitive):
    """From state, actions (or goals) and parameters to the kept frames (and the actions); then the histories."""

    program: Program
    route: Route
    survey: Survey | None = None  # of the program before its revision. Without one, nothing is checked.

    @property
    def name(self) -> str:
        return f"the {'stepped' if self.route == 'stepped' else 'fused'} executor"

    @property
    def result_count(self) -> int:
        return len(self.program.advanced) + len(self.program.reported)

    def allocate(self, call: Call) -> list[Tensor]:
        program = self.program
        fields, given = call.inputs[: len(program.advanced)], call.inputs[len(program.state)]
        (batch, steps, _), (_, every) = given.shape, call.integers
        histories = program.history_types([(field.dtype, field.shape) for field in fields], given.dtype, steps)
        return [
            *(field.new_empty(steps // every, *field.shape) for field in fields),
            *(
                given.new_empty(steps, batch, *histories[program.history_slots.index(s)][1][1:])
                for s in program.reported
            ),
            *(buffers.zeros((batch, *shape), dtype, given) for dtype, shape in histories),
        ]

    def forward(self, call: Call, outputs: Sequence[Tensor]) -> None:
        try:
            self._forward(call, outputs)
        except UnsupportedError as error:
            self._by_taichi(error)._forward(call, [output.zero_() for output in outputs])

    def backward(
        self, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor]:
        try:
            return self._backward(call, outputs, seeds, wanted)
        except UnsupportedError as error:
            return self._by_taichi(error)._backward(call, outputs, seeds, wanted)

    def _by_taichi(self, error: UnsupportedError) -> "Advance":
        """For what the survey cannot see, such as a construct in a written adjoint."""
        _log.debug("Taichi compiles this launch, since it has %s.", error)
        return Advance(self.program, "fused", self.survey)

    def _forward(self, call: Call, outputs: Sequence[Tensor]) -> None:
        workspace = self.workspace(call, outputs)
        histories = self._histories(workspace.arrays)
        for history, field in zip(histories.values(), call.inputs, strict=False):
            history.select(1, 0).copy_(field)
        if workspace.actions.shape[0] == 0:
            return
        faults = Faults(device := workspace.actions.device)
        with runtime.serving(device) as started:
            groups = self.groups(workspace, faults, started, for_adjoint=False)
            launched = [group for group in groups if group.first.role != "substitute"]
            for group, start, stop in self._tape(in_rounds(launched, workspace), workspace):
                group.forward(start, stop)
        if self.survey is not None:
            self.survey.check_forward(_torch_traces(groups), bool(call.wants_gradient))
        divergence.check_run(histories, workspace, call.reals[1], faults)
        for result, view in zip(outputs, self._results(workspace.arrays, call), strict=False):
            assert view is not None
            result.copy_(view)

    def _backward(
        self, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor]:
        workspace = self.workspace(call, outputs)
        asked = [slot for slot, want in zip(self.program.input_slots, wanted, strict=True) if want]
        sizes = {slot: math.prod(array.shape[1:]) for slot, array in workspace.arrays.items() if slot.role in TIMELESS}
        needed = {*self.program.history_slots, *planning.prune(self.program, asked, sizes)}
        batch = workspace.actions.shape[0]
        own = {slot: _accumulator(slot, workspace.arrays[slot], batch) for slot in sizes if slot in needed}
        shared = [slot for slot in own if workspace.arrays[slot].shape[0] != batch]
        workspace = workspace._replace(arrays={**workspace.arrays, **own}, given=workspace.arrays)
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
                # A solve launches groups on gradients of its own, so it needs a second set.
                others = functools.cache(functools.partial(self.groups, workspace, faults, started))
                groups = self._adjoint_groups(workspace, faults, started, others)
                if self.survey is not None:
                    self.survey.check_adjoints()
                launched = self._with_substitutions(groups, workspace, gradients, others)
                for group, start, stop in reversed(self._tape(launched, workspace)):
                    group.backward(gradients, start, stop)
                if self.survey is not None:
                    adjoints = [trace for group in groups for trace in group.adjoint_traces(gradients)]
                    self.survey.check_backward(workspace.arrays, _torch_traces(groups), adjoints)
            if self.program.has_substitution:
                divergence.check_backward(workspace)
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
        plan, rewritten = self._plan(), self.survey.written_by_kernels if self.survey else frozenset()
        frozen = self.survey.frozen if self.survey else (None,) * len(self.program.sweeps)
        return [
            ArrayGroup(first, workspace, rewritten)
            if first.stage.kind == "array"
            else (NativeGroup if self.route == "native" else ElementGroup)(
                plan, number, first, workspace, frozen, faults, started
            )
            for number, ((first, *_), _) in enumerate(plan.backward if for_adjoint else plan.forward)
        ]

    def _adjoint_groups(
        self, workspace: Workspace, faults: Faults, started: object, others: _Others
    ) -> list[Group | SolveGroup]:
        groups = self.groups(workspace, faults, started, for_adjoint=True)

        def part(check: Sweep, role: str, for_adjoint: bool) -> list[Group]:
            return [
                group for group in others(for_adjoint) if (group.first.solve, group.first.role) == (check.solve, role)
            ]

        def solver(check: Sweep) -> SolveGroup:
            assert self.survey is not None
            written = self.survey.written_for(check.solve, _torch_traces(groups))
            inverse = in_rounds(part(check, "inverse", False), workspace)
            return SolveGroup(check, workspace, part(check, "residual", True), inverse, written)

        return [solver(g.first) if g.first.role == "check" and g.first.is_iterated else g for g in groups]

    def _with_substitutions(
        self,
        groups: Sequence[Group | SolveGroup],
        workspace: Workspace,
        gradients: Mapping[Slot, Tensor],
        others: _Others,
    ) -> Sequence[Group | SolveGroup | Substitution]:
        """One for each solve whose substitution is launches of its own, which are those of the forward plan."""
        if self.route == "native" or not self.program.has_substitution:
            return groups
        forward = [g for g in others(False) if isinstance(g, ElementGroup)]
        joined: list[Group | SolveGroup | Substitution] = []
        for (solve, role), some in itertools.groupby(groups, lambda group: (group.first.solve, group.first.role)):
            own = [group for group in forward if (group.first.solve, group.first.role) == (solve, role)]
            joined += [Substitution(own, workspace, gradients)] if role == "substitute" else some
        return joined

    def _plan(self) -> planning.Plan:
        return planning.plan(self.program, self.route)

    def _tape(self, groups: Sequence[_Runner], workspace: Workspace) -> list[tuple[_Runner, int, int]]:
        """The launches of the forward pass in order, each with its range of substeps."""
        substeps = workspace.actions.shape[1] * self.program.substeps
        groups = [group for group in groups if group.first.role != "inverse"]
        if self.route != "stepped" and len(groups) == 1 and isinstance(groups[0], ElementGroup | NativeGroup):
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
        return kept + [arrays[slot].transpose(0, 1) for slot in self.program.reported]


def _torch_traces(groups: Sequence[Group | SolveGroup]) -> list[Trace]:
    return [trace for group in groups if isinstance(group, ArrayGroup) for trace in group.traces()]


def _accumulator(slot: Slot, parameter: Tensor, batch: int) -> Tensor:
    """The parameter in the shape and precision of its gradient: each environment has its own, to run side by side."""
    parameter = parameter.to(gradient_type(slot, parameter.dtype, parameter.dim() - 1))
    return parameter if parameter.shape[0] == batch else parameter.expand(batch, *parameter.shape[1:]).contiguous()
