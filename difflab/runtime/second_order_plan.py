"""The plan of a launch with one tangent that keeps its history, and so has a backward pass: the second derivative.

Each float array then has two gradients. That of its tangent obeys the ordinary adjoint, which is linear. The array's
own gradient is the tangent of that one, and gains the curvature of each stage. So the backward pass runs the tangent of
each adjoint, hand-written ones too.

A `Solve` is not differentiated, so its tangents are found apart. Forward, the tangents of its residual's stages run
again once the unknown has its own. Backward, they leave a further gradient on the unknown, and a second, ordinary
backward pass through the solve takes that on to the inputs.
"""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch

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
        return super()._may_vary(slot) or slot in self._with_written_gradients

    @functools.cached_property
    def _with_written_gradients(self) -> set[Slot]:
        """Hand-written code may work in the gradient of a field that has no tangent."""
        traced, numbers = self.traced, range(len(self.traced.program.sweeps))
        labels = {label for number in numbers for label in traced.gradients_touched_by(number)}
        labels |= {label for number in numbers for label in _gradients_of_adjoint(traced, number, "writes")}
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

        def with_tangents(numbers: Sequence[int]) -> Iterator[Item]:
            for number in numbers:
                if self.program.sweeps[number].stage.kind == "array":
                    yield HostTask("adjoint's tangent", number)
                else:
                    yield from self.traced.adjoint_tangent_tasks(number, arrays, tangents, unwanted)
                yield from [None] * self.options.is_stepped

        for names, group in itertools.groupby(order, self._solve_of):
            numbers = list(group)
            if names is None:
                yield from with_tangents(numbers)
                continue
            residual = self.residual_sweeps(names)[::-1]
            inverting = segments.items_of(self.traced, [n for n in numbers if n not in residual], arrays, True)
            yield from (
                item._replace(is_for_tangents=True) if isinstance(item, HostTask) else item for item in inverting
            )
            if not names.solution:  # a substitute assigns the residual's gradient, which may be transient
                yield helper_tasks.clear(own[Slot("scratch", names.residual)].memory("now"))
            yield from with_tangents(residual)
            reused = self._reused(names, own)
            yield from (helper_tasks.copy(aside, frame) for frame, aside in reused)
            yield from (helper_tasks.clear(frame) for frame, _ in reused)
            yield from super().adjoint_items(numbers, own, asked)
            yield from (helper_tasks.copy(frame, aside, "add") for frame, aside in reused)

    def _items_after(self, number: int) -> list[Item]:
        names, items = self._solve_of(number), super()._items_after(number)
        if names is None:
            return items
        residual = self.residual_sweeps(names)
        reused = self._reused(
            names, {slot: array for (slot, _), array in self._tangent_arrays.items()}, is_forward=True
        )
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

    def _solve_of(self, number: int) -> Solving | None:
        sweep = self.program.sweeps[number]
        return sweep.solve or next((own for own in solves_of(self.program) if is_substitution(sweep, own)), None)

    def _reused(
        self, names: Solving, arrays: Mapping[Slot, Shaped], is_forward: bool = False
    ) -> list[tuple[Memory, Memory]]:
        """The frames of `arrays` that a second pass through a residual would spoil, and where each is set aside."""
        labels = _written_by(self.traced, names) if is_forward else _reused_by(self.traced, names)
        return [
            (arrays[slot].memory(label.partition(".")[0]), self.layout.arrays[_set_aside(label)].memory("now"))
            for label in sorted(labels)
            if (slot := self.traced.slot_of(label)) in arrays
        ]


def _set_aside(label: str) -> Slot:
    return Slot("scratch", f"set aside of {label}")


def _residual_numbers(traced: TracedStep, names: Solving) -> list[int]:
    return [n for n, sweep in enumerate(traced.program.sweeps) if (sweep.solve, sweep.role) == (names, "residual")]


def _written_by(traced: TracedStep, names: Solving) -> set[str]:
    """By the Taichi stages of a solve's residual."""
    return {label for number in _residual_numbers(traced, names) for label in traced.touched_by(number).writes}


def _reused_by(traced: TracedStep, names: Solving) -> set[str]:
    """Those, the residual, and the fields whose gradients their hand-written adjoints assign. Not the unknown."""
    numbers = _residual_numbers(traced, names)
    assigned = {label for number in numbers for label in _gradients_of_adjoint(traced, number, "assigns")}
    labels = _written_by(traced, names) | {label for label in assigned if not label.startswith("p.")}
    return (labels | {f"now.{names.residual}"}) - {f"now.{names.unknown}"}


def _gradients_of_adjoint(traced: TracedStep, number: int, how: str) -> set[str]:
    """The labels of the fields whose gradients a hand-written adjoint "writes" or "assigns"."""
    stage = traced.stage(number)
    if stage is None or stage.sweep.stage.adjoint is None:
        return set()
    return {label.removeprefix(GRADIENT) for label in getattr(stage.adjoint.footprint, how)}
