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
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import torch

from difflab.compiler.analysis.footprint import Footprint
from difflab.compiler.tasks import Memory
from difflab.program.blocks.solve import is_substitution
from difflab.program.program import ACTION, TANGENT, TIMELESS, Scratch, Slot, is_tangent, tangent_slot
from difflab.program.stages import GRADIENT, Solving
from difflab.runtime import helper_tasks, segments
from difflab.runtime.arrays import Shaped
from difflab.runtime.plan import Planner
from difflab.runtime.segments import HostTask, Item
from difflab.runtime.stages.second_order import check_second_order
from difflab.runtime.stages.traced_step import TracedStep
from difflab.runtime.tangent_plan import TangentPlan, TangentPlanner, solves_of

CLIPPED = "A clipped gradient is the gradient of nothing, so it has no second derivative. Leave out clip= for that."


class SecondOrderPlanner(TangentPlanner):
    """The parameters that are to have gradients must be among the `varied`."""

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
            labels |= traced.gradients_touched_by(number) | _gradients_among(_adjoint_footprint(traced, number).writes)
            if sweep.is_explicit:
                labels |= {label.removeprefix(GRADIENT) for label in traced.touched_by(number).writes}
        return set(map(traced.slot_of, labels))

    def _with_history(self) -> set[str]:
        return {TANGENT + field.name for field in self.traced.program.scratch if not field.is_transient}

    def _work_fields(self) -> list[Scratch]:
        fields = super()._work_fields()
        for label in sorted({label for names in solves_of(self.program) for label in _reused_by(self.traced, names)}):
            dtype, shape = self.types[self.traced.slot_of(label)]
            if dtype.is_floating_point:
                fields.append(Scratch(_set_aside(label).name, shape, False, True, is_double=dtype == torch.float64))
        return fields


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
            residual, reused = self.residual_sweeps(names)[::-1], self._reused(names, own)
            for item in segments.items_of(self.traced, [n for n in numbers if n not in residual], arrays, True):
                yield item._replace(is_for_tangents=True) if isinstance(item, HostTask) else item
            if not names.solution:  # a substitute assigns the residual's gradient, which may be transient
                yield helper_tasks.clear(own[Slot("scratch", names.residual)].memory("now"))
            yield from with_tangents(residual)
            yield from (helper_tasks.copy(aside, frame) for frame, aside in reused)
            yield from (helper_tasks.clear(frame) for frame, _ in reused)
            yield from super().adjoint_items(numbers, own, asked)
            yield from (helper_tasks.copy(frame, aside, "add") for frame, aside in reused)

    def _items_after(self, number: int) -> list[Item]:
        names, items = self._implicit_solve_of(number), super()._items_after(number)
        if names is None:
            return items
        residual = self.residual_sweeps(names)
        reused = self._reused(names, {slot: array for (slot, _), array in self._tangent_arrays.items()})
        if number == residual[0]:
            items[:0] = [helper_tasks.copy(aside, frame) for frame, aside in reused]
        is_solved = number == residual[-1] if names in self._iterated else is_substitution(self.program.sweeps[number])
        if is_solved:
            items += [helper_tasks.copy(frame, aside) for frame, aside in reused]
            items += [item for own in residual for item in self._tangent_items(own)]
        return items

    def _tangent_items(self, number: int) -> list[Item]:
        return [*self.traced.snapshot_tasks(number, self._tangent_arrays), *super()._tangent_items(number)]

    @functools.cached_property
    def _tangent_arrays(self) -> dict[tuple[Slot, bool], Shaped]:
        return {(slot, False): self.layout.arrays[own] for slot, own in self._tangents.items()}

    def _implicit_solve_of(self, number: int) -> Solving | None:
        sweep = self.program.sweeps[number]
        found = sweep.solve or next((own for own in solves_of(self.program) if is_substitution(sweep, own)), None)
        return None if sweep.is_explicit else found

    def _reused(self, names: Solving, arrays: Mapping[Slot, Shaped]) -> list[tuple[Memory, Memory]]:
        """The frames of `arrays` that a second pass through a residual would spoil, and where each is set aside."""
        return [
            (arrays[slot].memory(label.partition(".")[0]), self.layout.arrays[_set_aside(label)].memory("now"))
            for label in sorted(_reused_by(self.traced, names))
            if (slot := self.traced.slot_of(label)) in arrays
        ]


def _set_aside(label: str) -> Slot:
    return Slot("scratch", f"set aside of {label}")


def _reused_by(traced: TracedStep, names: Solving) -> set[str]:
    """The fields, but for the unknown, whose tangents or gradients a pass through a solve's residual may replace."""
    labels = {f"now.{names.residual}"}
    for number, sweep in enumerate(traced.program.sweeps):
        if (sweep.solve, sweep.role) == (names, "residual"):
            adjoint = _adjoint_footprint(traced, number)
            labels |= traced.touched_by(number).writes | _gradients_among(adjoint.reads | adjoint.assigns)
    return {label for label in labels if not label.startswith("p.")} - {f"now.{names.unknown}"}


def _adjoint_footprint(traced: TracedStep, number: int) -> Footprint:
    """Of a hand-written one in Taichi."""
    stage = traced.stage(number)
    return Footprint([]) if stage is None or stage.sweep.stage.adjoint is None else stage.adjoint.footprint


def _gradients_among(labels: Iterable[str]) -> set[str]:
    """By the labels of their fields."""
    return {label.removeprefix(GRADIENT) for label in labels if label.startswith(GRADIENT)}
