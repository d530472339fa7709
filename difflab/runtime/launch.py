"""Runs a plan on the tensors of one call, forward and backward, and says what went wrong if it stops."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from difflab.compiler.tasks import address, word
from difflab.program.program import TIMELESS, Slot, Workspace
from difflab.runtime import buffers, divergence, predicate
from difflab.runtime.finishing import finished_gradients
from difflab.runtime.helper_tasks import Seed
from difflab.runtime.host_work import HostWork, median_bound, raise_in_backward, with_own_rows
from difflab.runtime.layout import GRADIENTS, HISTORIES, STEPS_TAKEN, NoHistoryError, Views, environment_first, view_of
from difflab.runtime.plan import NUMBERS, BackwardPlan, Plan, Planner, Request
from difflab.runtime.segments import HostTask
from difflab.runtime.torch_stage import TorchStage, touched_in


class Numbers(NamedTuple):
    """Those of a rollout that a plan does not depend on."""

    dt: float  # of a step
    limit: float  # the magnitude that counts as a blow-up
    largest_norm: float = math.inf  # of the gradient that a step passes back
    over_median: float = math.inf  # the same, as a multiple of the batch's median
    of_until: Sequence[float] = ()


class Binding:
    """A planner, and the inputs that are the same in all its launches. Nobody may edit those."""

    def __init__(self, planner: Planner, constants: Mapping[Slot, Tensor]) -> None:
        self.planner, self.constants, slots = planner, constants, planner.program.input_slots
        self.variables = [slot for slot in slots if slot not in constants]
        self._places = [place for place, slot in enumerate(slots, len(NUMBERS)) if slot not in constants]
        self._words = [0] * len(NUMBERS) + [address(constants[slot]) if slot in constants else 0 for slot in slots]
        self._variants: dict[Planner, Binding] = {}

    def variant(self, planner: Planner) -> "Binding":
        """Of the same constants, which is kept for as long as this is."""
        return self._variants.get(planner) or self._variants.setdefault(planner, Binding(planner, self.constants))

    def words(self, variables: Sequence[Tensor], clock: int, numbers: Numbers) -> list[int]:
        """For a plan's `keys`."""
        words = self._words.copy()
        words[: len(NUMBERS)] = word(numbers.dt / self.planner.program.substeps), clock, word(float(numbers.limit))
        for place, tensor in zip(self._places, variables, strict=True):
            words[place] = address(tensor)
        return words


class Launch:
    """`arena` is the memory of the histories. `notes` last from the forward pass to the backward one."""

    def __init__(
        self,
        binding: Binding,
        plan: Plan,
        variables: Sequence[Tensor],
        clock: int,
        numbers: Numbers,
        arena: Tensor,
        notes: dict[Any, Any],
    ) -> None:
        self._binding, self._plan, self._variables, self._arena = binding, plan, variables, arena
        self._clock, self._numbers, self._notes = clock, numbers, notes
        self.words = binding.words(variables, clock, numbers)

    def forward(self, results: Sequence[Tensor], wants_gradient: bool | None) -> None:
        """Fills the results. If `until` stops it, only up to `STEPS_TAKEN`. With None, a gradient may be wanted."""
        plan, layout, substeps = self._plan, self._plan.layout, self._plan.program.substeps
        stop = None
        if layout.batch:
            words = [*self.words, *map(address, results), address(self._arena), *map(word, self._numbers.of_until)]
            forward = plan.forward_for_values if wants_gradient is False else plan.forward
            hosts = HostWork(plan, self.workspace(), self.words, self._arena).of(forward) if forward.host_tasks else {}
            stop = forward.run(words, 0, layout.steps * substeps, hosts)
            touched = touched_in(self.workspace()) if plan.program.has_torch_stages else {}
            plan.check_forward(touched, bool(wants_gradient))
        if stop is not None and stop.task.name != predicate.NAME:
            divergence.raise_for_substep(self.workspace(), stop.substep, self._numbers.limit, stop.fault())
        if plan.program.has_tangents and plan.program.is_judged_by_runs and layout.batch:
            plan.traced.check_tangents(self.workspace().arrays, touched_in(self.workspace()))
        if plan.options.until is not None:
            self._arena[STEPS_TAKEN] = layout.steps if stop is None else (stop.substep + 1) // substeps

    def backward(self, seeds: Sequence[Tensor | None], asked: tuple[Slot, ...]) -> list[Tensor]:
        """The gradients of the `asked` inputs, from those of the results."""
        if not self._plan.layout.batch:
            return [torch.zeros_like(self._inputs()[slot]) for slot in asked]
        kinds = tuple([_kind_of(seed) for seed in seeds])
        given = [_compact(seed, kind) for seed, kind in zip(seeds, kinds, strict=True) if seed is not None]
        try:
            return self._backward(self._plan.backward(Request(asked, kinds)), given)
        except NoHistoryError:
            pass
        return self._backward(self._plan.backward(Request(asked, kinds, keeps_history=True)), given)

    def _backward(self, back: BackwardPlan, seeds: Sequence[Tensor]) -> list[Tensor]:
        plan, layout = self._plan, self._plan.layout
        steps = layout.steps if plan.options.until is None else int(self._arena[STEPS_TAKEN])
        arena = buffers.zeros([back.gradients.arena.words], torch.int32, self._arena)
        found = {slot: self._new_gradient(back, slot) for slot in back.found}
        memory: dict[Hashable, Tensor] = {GRADIENTS: arena, **{("found", slot): found[slot] for slot in found}}
        gradients = Views(layout, back.gradients.arrays, memory, layout.steps, back.gradients.whole)
        if plan.options.clipping != "none":
            view_of(back.bound, arena).fill_(self._numbers.largest_norm)
        words = [*self.words, *map(address, (self._arena, arena, *seeds, *found.values()))]
        hosts: dict[HostTask, Callable[[int], None]] = {}
        adjoints: dict[int, TorchStage] = {}
        if plan.program.is_seen_by_torch:
            work = HostWork(plan, with_own_rows(self.workspace(), gradients), self.words, self._arena)
            hosts, adjoints = work.of(back.segments, gradients), work.stages
        if plan.options.clipping == "median":
            hosts[HostTask("median")] = median_bound(
                plan, back, arena, self._numbers.largest_norm, self._numbers.over_median
            )
        stop = back.segments.run(words, 0, steps * plan.program.substeps, hosts)
        if stop is not None:
            raise_in_backward(self.workspace(), stop)
            raise NoHistoryError  # a gradient is not finite, and only its history can say since when
        if not back.is_checked:
            touched = {number: stage.touched_by_adjoint for number, stage in adjoints.items()}
            run = self.workspace(steps)
            back.check(run.arrays, touched_in(run), touched)
        if steps < layout.steps:
            gradients = Views(layout, back.gradients.arrays, memory, steps, back.gradients.whole)
        results = self._completed(back, found, gradients, steps)
        if back.keeps_history and not divergence.within(results) and divergence.within(seeds):
            histories = {slot.name: gradients[slot] for slot in gradients if slot.role == "state"}
            divergence.report_gradient(histories, self._clock, plan.program.substeps)
        return results

    def _new_gradient(self, back: BackwardPlan, slot: Slot) -> Tensor:
        if slot.role in TIMELESS:
            array = back.gradients.arrays[slot]
            return self._arena.new_zeros(array.shape, dtype=array.dtype)
        return torch.zeros_like(self._variables[self._binding.variables.index(slot)])

    def _completed(self, back: BackwardPlan, found: dict[Slot, Tensor], gradients: Views, steps: int) -> list[Tensor]:
        """Each gradient in the shape and type of its input, with what finishing steps add."""
        layout, found = self._plan.layout, dict(found)
        for slot in (slot for slot in found if slot.role in TIMELESS):
            if slot in layout.sizes.shared and layout.batch > 1:
                found[slot] = found[slot].sum((0, -1) if layout.lanes else 0).unsqueeze(0)
            elif layout.lanes:
                found[slot] = environment_first(found[slot], layout.batch)
            if found[slot].dtype != layout.precision:
                found[slot] = found[slot].to(layout.precision)
        for slot, sweep, finish in back.finishes:
            for own, part in finished_gradients(finish, sweep, slot, self.workspace(steps), gradients).items():
                found[own] = found.get(own, 0) + part.to(layout.precision)
                if not back.keeps_history and not divergence.is_finite(found[own]):
                    raise NoHistoryError
        return [found[slot] for slot in back.asked]

    def _inputs(self) -> dict[Slot, Tensor]:
        return {**self._binding.constants, **dict(zip(self._binding.variables, self._variables, strict=True))}

    def workspace(self, steps: int | None = None) -> Workspace:
        """The forward arrays as torch code sees them, for all steps or the first so many."""
        plan, layout = self._plan, self._plan.layout
        memory: dict[Hashable, Tensor] = {("input", slot): tensor for slot, tensor in self._inputs().items()}
        memory[HISTORIES] = self._arena
        arrays = Views(layout, layout.arrays, memory, layout.steps if steps is None else steps)
        return Workspace(plan.program, arrays, self._clock, self._numbers.dt / plan.program.substeps, self._notes)


def _kind_of(seed: Tensor | None) -> Seed:
    if seed is None:
        return "zero"
    return "uniform" if seed.dim() > 2 and not any(seed.stride()) else "dense"


def _compact(seed: Tensor, kind: Seed) -> Tensor:
    return (seed[:1, :1] if kind == "uniform" else seed).contiguous()
