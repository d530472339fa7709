"""The plan of a launch with one tangent that keeps its history, and so has a backward pass: the second derivative.

Each float array then has two gradients. That of its tangent obeys the ordinary adjoint, which is linear. The array's
own gradient is the tangent of that one, and gains the curvature of each stage. So the backward pass runs the tangent of
each adjoint, hand-written ones too.

The search of a `Solve` is not differentiated, so its tangents are found apart. Forward, the tangents of its residual's
stages run again once the unknown has its own. Backward, they leave a further gradient on the unknown, and a second,
ordinary backward pass through the solve takes that on to the inputs.
"""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

from difflab.program.program import ACTION, TANGENT, TIMELESS, Slot, is_tangent, tangent_slot
from difflab.program.stages import GRADIENT, Solving
from difflab.runtime import helper_tasks, segments, solve_fields
from difflab.runtime.arrays import Shaped
from difflab.runtime.plan import Planner
from difflab.runtime.segments import HostTask, Item
from difflab.runtime.stages.second_order import check_second_order
from difflab.runtime.tangent_plan import TangentPlan, TangentPlanner

CLIPPED = "A clipped gradient is the gradient of nothing, so it has no second derivative. Leave out clip= for that."


class SecondOrderPlanner(TangentPlanner):
    """The parameters that are to have gradients must be among the `varied`."""

    needs_residual_tangents = True

    def __init__(self, primal: Planner, varied: frozenset[Slot]) -> None:
        if primal.options.clipping != "none":
            raise RuntimeError(CLIPPED)
        self._stands_for = dict(primal.traced.adjoint_work_fields())
        self._varied = varied
        super().__init__(primal, varied, primal.batch, count=1)
        check_second_order(self.traced, self.tangents)

    def plan(self, steps: int, every: int) -> "SecondOrderPlan":
        return self._memo.call(SecondOrderPlan, self, steps, every, self.backend.thread_count())

    def _may_vary(self, slot: Slot) -> bool:
        if slot in self._stands_for:
            field = self._stands_for[slot]
            return field in self._varied if field.role == "parameter" else self._may_vary(field)
        return super()._may_vary(slot) or slot in self._worked_on_backwards

    @functools.cached_property
    def _worked_on_backwards(self) -> set[Slot]:
        """By hand-written code: the fields whose gradients it touches, and the work fields of an explicit solve."""
        traced, labels = self.traced, set[str]()
        for number, sweep in enumerate(traced.program.sweeps):
            labels |= traced.gradients_touched_by(number) | solve_fields.gradients_among(
                solve_fields.adjoint_footprint(traced, number).writes
            )
            if sweep.is_explicit:
                labels |= {label.removeprefix(GRADIENT) for label in traced.touched_by(number).writes}
        return set(map(traced.slot_of, labels))

    def _with_history(self) -> set[str]:
        return {TANGENT + field.name for field in self.traced.program.scratch if not field.is_transient}


class SecondOrderPlan(TangentPlan):
    def differentiated(self, asked: Sequence[Slot]) -> set[Slot]:
        slots = {*self.program.history_slots, *asked, Slot("action", ACTION)} & self._tangents.keys()
        slots -= {Slot("action", name) for name in self.program.without_gradient}
        slots -= {slot for slot, _, _ in self.program.finishes}
        return slots | set(map(tangent_slot, slots))

    def adjoint_items(
        self, order: Sequence[int], gradients: Mapping[Slot, Shaped], asked: Collection[Slot]
    ) -> Iterator[Item]:
        own = {slot: array for slot, array in gradients.items() if not is_tangent(slot)}
        arrays = self.arrays_with({}) | {(slot, True): gradients[tangent_slot(slot)] for slot in own}
        tangents = self._tangent_arrays | {(slot, True): array for slot, array in own.items()}
        unwanted = {slot for slot in own if slot.role in TIMELESS and tangent_slot(slot) not in asked}

        def of_sweep(number: int) -> Sequence[Item]:
            if self.program.sweeps[number].stage.kind == "array":
                return [HostTask("adjoint's tangent", number)]
            return self.traced.adjoint_tangent_tasks(number, arrays, tangents, unwanted)

        def with_tangents(numbers: Sequence[int]) -> Iterator[Item]:
            return segments.items_of(self.traced, numbers, arrays, True, self.options.is_stepped, of_sweep)

        for names, group in itertools.groupby(order, self._implicit_solve_of):
            numbers = list(group)
            if names is None:
                yield from with_tangents(numbers)
                continue
            residual = self.residual_sweeps(names)[::-1]
            inverting = [number for number in numbers if number not in residual]
            for item in segments.items_of(self.traced, inverting, arrays, True):
                yield item._replace(is_for_tangents=True) if isinstance(item, HostTask) else item
            if not names.solution:  # a substitute assigns the residual's gradient, which may be transient
                yield helper_tasks.clear(own[Slot("scratch", names.residual)].memory("now"))
            yield from with_tangents(residual)
            yield from self._second_pass(names, inverting, own)

    def _second_pass(
        self, names: Solving, inverting: Sequence[int], gradients: Mapping[Slot, Shaped]
    ) -> Iterator[Item]:
        """What the first pass has left in the residual's own fields is set aside. A substitute may still look at it."""
        labels = solve_fields.reused_labels(self.traced, names)
        reused = solve_fields.frames_and_asides(self.traced, self.layout, labels, gradients)
        clearing = {label: helper_tasks.clear(frame) for label, (frame, _) in reused.items()}
        inverse = list(super().adjoint_items(inverting, gradients, ()))
        yield from (helper_tasks.copy(aside, frame) for frame, aside in reused.values())
        yield clearing.pop(f"now.{names.residual}")
        yield from [*clearing.values(), *inverse] if names.solution else [*inverse, *clearing.values()]
        yield from super().adjoint_items(self.residual_sweeps(names)[::-1], gradients, ())
        yield from (helper_tasks.copy(frame, aside, "add") for frame, aside in reused.values())

    def _tangent_items(self, number: int) -> list[Item]:
        return [*self.traced.snapshot_tasks(number, self._tangent_arrays), *super()._tangent_items(number)]

    @functools.cached_property
    def _tangent_arrays(self) -> dict[tuple[Slot, bool], Shaped]:
        return {(slot, False): self.layout.arrays[own] for slot, own in self._tangents.items()}

    def _implicit_solve_of(self, number: int) -> Solving | None:
        return None if self.program.sweeps[number].is_explicit else self._solve_of(number)
