"""What Python does between the schedules of a pass: the host tasks of one launch."""

import functools
import math
from collections import ChainMap
from collections.abc import Callable, Container, Mapping, Sequence

import torch
from torch import Tensor

from difflab.compiler.tasks import Stop, address
from difflab.program.program import TIMELESS, Slot, Workspace, tangent_slot
from difflab.runtime import buffers, divergence
from difflab.runtime.implicit import SolveAdjoint, SolveParts
from difflab.runtime.layout import GRADIENTS, OfTangents, Views, view_of
from difflab.runtime.plan import BackwardPlan, Plan
from difflab.runtime.segments import HostTask, Pass
from difflab.runtime.tangent_plan import TangentPlan
from difflab.runtime.tangent_solves import TangentSolve, TangentSolveParts
from difflab.runtime.torch_stage import TangentOf, TorchStage, touched_in

Host = Callable[[int], None]  # called with the substep


class HostWork:
    """Torch stages and solves, on the arrays of `run`. `words` and `arena` are those of its launch."""

    def __init__(self, plan: Plan, run: Workspace, words: Sequence[int], arena: Tensor) -> None:
        self._plan, self._run, self._words, self._arena = plan, run, words, arena
        self.stages: dict[int, TorchStage] = {}  # by the numbers of their sweeps
        self._tangent_solves: dict[int, TangentSolve] = {}

    def of(
        self, segments: Pass, gradients: Mapping[Slot, Tensor] = {}, tangent_of: TangentOf | None = None
    ) -> dict[HostTask, Host]:
        hosts: dict[HostTask, Host] = {}
        for task in segments.host_tasks:
            if task.kind == "stage":
                hosts[task] = self._stage(task.number).forward
            elif task.kind == "adjoint":
                hosts[task] = functools.partial(self._stage(task.number).backward, gradients)
            elif task.kind == "solve":
                own = OfTangents(gradients) if task.is_for_tangents else gradients
                hosts[task] = functools.partial(self._solve(task.number).backward, own)
            elif task.kind == "adjoint's tangent":
                hosts[task] = functools.partial(self._stage(task.number).backward_with_tangents, gradients)
            elif task.kind == "tangent":
                hosts[task] = functools.partial(self._stage(task.number).push_forward, tangent_of or self._tangent_of)
            elif task.kind == "tangent solve":
                hosts[task] = functools.partial(self._push_through_solve, task.number)
        return hosts

    def _tangent_of(self, label: str, substep: int) -> Tensor | None:
        run, slot = self._run, tangent_slot(self._run.slot(label))
        return run.frame_of(run.arrays[slot], slot, label.partition(".")[0], substep) if slot in run.arrays else None

    def _push_through_solve(self, number: int, substep: int) -> None:
        """What the residual's torch stages write is known only once they have run."""
        if number not in self._tangent_solves:
            self._tangent_solves[number] = self._make_tangent_solve(number)
        self._tangent_solves[number].push_forward(substep)

    def _make_tangent_solve(self, number: int) -> TangentSolve:
        plan, run, names = self._plan, self._run, self._plan.program.sweeps[number].solve
        assert names is not None
        assert isinstance(plan, TangentPlan)
        residual = plan.residual_sweeps(names)
        by_torch = touched_in(run)
        written = {label for n in residual for label in by_torch.get(n, plan.traced.touched_by(n)).writes}
        own = plan.tangent_solve(names, sorted(label for label in written if self._tangent_of(label, 0) is not None))
        arena = buffers.zeros([own.arena.words], torch.int32, self._arena)
        probes = {label: view_of(array, arena)[:, 0] for label, array in own.probes.items()}
        gradients = {slot: view_of(array, arena) for slot, array in own.gradients.arrays.items()}

        def bound(segments: Pass) -> Callable[[int], None]:
            hosts = self.of(segments, tangent_of=lambda label, _: probes.get(label))
            return lambda substep: self._launch(segments, arena, hosts, substep, substep + 1)

        inverse = None if own.transposed_inverse is None else bound(own.transposed_inverse)
        return TangentSolve(names, run, TangentSolveParts(bound(own.product), probes, inverse, gradients))

    def _launch(self, segments: Pass, arena: Tensor, hosts: Mapping[HostTask, Host], start: int, stop: int) -> None:
        """A pass of a solve, which has an `arena` of its own."""
        stopped = segments.run([*self._words, address(self._arena), address(arena)], start, stop, hosts)
        if stopped is not None:
            raise_in_backward(self._run, stopped)

    def _stage(self, number: int) -> TorchStage:
        if number not in self.stages:
            self.stages[number] = TorchStage(number, self._run, self._plan.traced.written_by_kernels)
        return self.stages[number]

    def _solve(self, number: int) -> SolveAdjoint:
        plan, run, names = self._plan, self._run, self._plan.program.sweeps[number].solve
        assert names is not None
        written = plan.traced.written_for(names, touched_in(run))
        own = plan.solve(names, written)
        arena = buffers.zeros([own.probe.arena.words], torch.int32, self._arena)
        probe = Views(plan.layout, own.probe.arrays, {GRADIENTS: arena}, plan.layout.steps)

        def bound(segments: Pass) -> Callable[[int, int], None]:
            return functools.partial(self._launch, segments, arena, self.of(segments, probe))

        inverse = None if own.inverse is None else bound(own.inverse)
        parts = SolveParts(bound(own.residual_adjoint), inverse, probe, not own.residual_adjoint.host_tasks)
        return SolveAdjoint(names, run, parts, written)


def with_own_rows(run: Workspace, differentiated: Container[Slot]) -> Workspace:
    """Each environment has its own gradient of a parameter, so a torch stage's adjoint gets its own value too."""
    batch = len(run.actions)
    shared = (slot for slot in run.arrays if slot.role in TIMELESS and slot in differentiated)
    rows = {slot: run.arrays[slot].expand(batch, *run.arrays[slot].shape[1:]).contiguous() for slot in shared}
    return run._replace(arrays=ChainMap(rows, run.arrays))  # type: ignore[arg-type]


def median_bound(plan: Plan, back: BackwardPlan, arena: Tensor, largest: float, over_median: float) -> Host:
    """Sets the bound for clipping from the norms of all environments that are not zero. Of two medians, the lower."""
    squares = view_of(back.squares, arena).flatten()[: plan.layout.batch]
    bound = view_of(back.bound, arena)

    def set_bound(substep: int) -> None:
        if substep % plan.program.substeps == 0:
            median = squares.where(squares > 0, math.nan).nanmedian()
            bound.copy_((over_median * median.sqrt()).nan_to_num(math.inf, math.inf).clamp(max=largest))

    return set_bound


def raise_in_backward(run: Workspace, stop: Stop) -> None:
    """Returns only if the pass stopped for neither an alarm nor a fault."""
    divergence.check_backward_alarms(run, stop.substep)
    fault = stop.fault()
    if fault is not None:
        raise fault
