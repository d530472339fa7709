"""What Python does between the schedules of a pass: the host tasks of one launch."""

import functools
import math
from collections import ChainMap
from collections.abc import Callable, Container, Mapping, Sequence

import torch
from torch import Tensor

from difflab.compiler.tasks import Stop, address
from difflab.program.program import TIMELESS, Slot, Workspace
from difflab.runtime import buffers, divergence
from difflab.runtime.implicit import SolveAdjoint, SolveParts
from difflab.runtime.layout import GRADIENTS, Views, view_of
from difflab.runtime.plan import BackwardPlan, Plan
from difflab.runtime.segments import HostTask, Pass
from difflab.runtime.torch_stage import TorchStage, touched_in

Host = Callable[[int], None]  # called with the substep


class HostWork:
    """Torch stages and solves, on the arrays of `run`. `words` and `arena` are those of its launch."""

    def __init__(self, plan: Plan, run: Workspace, words: Sequence[int], arena: Tensor) -> None:
        self._plan, self._run, self._words, self._arena = plan, run, words, arena
        self.stages: dict[int, TorchStage] = {}  # by the numbers of their sweeps

    def of(self, segments: Pass, gradients: Mapping[Slot, Tensor] = {}) -> dict[HostTask, Host]:
        hosts: dict[HostTask, Host] = {}
        for task in segments.host_tasks:
            if task.kind == "stage":
                hosts[task] = self._stage(task.number).forward
            elif task.kind == "adjoint":
                hosts[task] = functools.partial(self._stage(task.number).backward, gradients)
            elif task.kind == "solve":
                hosts[task] = functools.partial(self._solve(task.number).backward, gradients)
        return hosts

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
        words = [*self._words, address(self._arena), address(arena)]

        def bound(segments: Pass) -> Callable[[int, int], None]:
            hosts = self.of(segments, probe)

            def launch(start: int, stop: int) -> None:
                stopped = segments.run(words, start, stop, hosts)
                if stopped is not None:
                    raise_in_backward(run, stopped)

            return launch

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
