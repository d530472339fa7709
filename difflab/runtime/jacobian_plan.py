"""The plan for columns of a step's Jacobian: many tangents, which start the same in every environment.

On a CPU the tangents are the lanes. The stages then run once for an environment, and the code for its tangents computes
their values again once for a whole vector. It needs no masks and no gathers, since all lanes take the same branches.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from difflab import arguments
from difflab.program.program import Slot, tangent_slot
from difflab.runtime import buffers, helper_tasks, segments
from difflab.runtime.arrays import TYPE_NAMES, FrameType, Shaped
from difflab.runtime.layout import HISTORIES, padded_bytes
from difflab.runtime.plan import Planner
from difflab.runtime.segments import Item
from difflab.runtime.stages.bound_stage import Tangents
from difflab.runtime.stages.names import Field
from difflab.runtime.tangent_plan import TangentPlan, TangentPlanner

# Those that have columns, in order: the state's float fields, the action, and any parameters. The shape of a parameter
# lacks its first axes if one value stands for all elements.
Inputs = tuple[tuple[Slot, tuple[int, ...]], ...]


class JacobianPlanner(TangentPlanner):
    """A frame of tangents is (`count`, the field's shape, `lanes`), so `count` is that of the vectors."""

    def __init__(self, primal: Planner, inputs: Inputs, columns: int) -> None:
        self.lanes, self._inputs, self._columns = lanes_for(primal, columns), inputs, columns
        self._latest_units: tuple[int, dict[Slot, Tensor]] | None = None
        varied = frozenset(slot for slot, _ in inputs if slot.role == "parameter")
        super().__init__(primal, varied, primal.batch, -(-columns // (self.lanes or 1)))
        self.shared |= {self.tangents[slot] for slot in primal.program.input_slots if slot in self.tangents}
        self.may_have_lanes &= not self.lanes
        self.work: dict[Slot, FrameType] = {}  # of the scratch fields' tangents, which the plan places by itself
        if self.lanes:
            self.work = {own: self.types[own] for own in self.tangents.values() if own.role == "scratch"}
            kept = (field for field in self.program.scratch if Slot("scratch", field.name) not in self.work)
            self.program = dataclasses.replace(self.program, scratch=tuple(kept))

    @property
    def reaches(self) -> dict[Slot, int]:
        """For each input, how many vectors may hold a tangent of it that is not zero.

        That is all of them, unless these are all the columns, and no earlier substep has mixed them.
        """
        ends = list(itertools.accumulate(math.prod(shape) for _, shape in self._inputs))
        if self._columns < ends[-1] or self.program.substeps > 1:
            return {slot: self.count for slot, _ in self._inputs}
        return {slot: -(-end // self.lanes) for (slot, _), end in zip(self._inputs, ends, strict=True)}

    def plan(self, steps: int, every: int) -> TangentPlan:
        threads = self.backend.thread_count()
        if not self.lanes:
            return super().plan(steps, every)
        return self._memo.call(
            _PlanWithLanes, self, steps, every, min(threads, self.batch) if self.batch > 1 else threads
        )

    def units(self, first: int, device: torch.device) -> dict[Slot, Tensor]:
        """The inputs' tangents, for the columns from the `first` on. The latest are kept."""
        kept = self._latest_units
        if kept is None or kept[0] != first:
            sizes = [math.prod(shape) for _, shape in self._inputs]
            units = torch.zeros(self.count * (self.lanes or 1), sum(sizes), device=device)
            units[: self._columns].diagonal(first).fill_(1)
            parts = zip(self._inputs, units.split(sizes, dim=1), strict=True)
            kept = (
                first,
                {tangent_slot(slot): self._packed(slot, part.view(len(part), *shape)) for (slot, shape), part in parts},
            )
            self._latest_units = kept
        return kept[1]

    def _packed(self, slot: Slot, tangents: Tensor) -> Tensor:
        dtype, shape = self.types[slot]
        whole = arguments.each(tangents.to(dtype), *shape).reshape(self.count, self.lanes or 1, math.prod(shape))
        return whole.transpose(1, 2).contiguous()

    def joined(self, fields: Sequence[Tensor]) -> Tensor:
        """(batch, the fields' values, columns), from a frame of each for each environment."""
        lanes = self.lanes or 1
        sizes = [math.prod(field.shape[2:]) // lanes for field in fields]
        found = buffers.empty((self.batch, sum(sizes), self.count, lanes), fields[0].dtype, fields[0])
        for field, size, rows in zip(fields, sizes, found.split(sizes, dim=1), strict=True):
            rows.copy_(field.view(self.batch, self.count, size, lanes).transpose(1, 2))
        return found.flatten(2)[..., : self._columns]

    def _for_each(self, type: FrameType) -> FrameType:
        return type._replace(shape=(self.count, *type.shape, self.lanes)) if self.lanes else super()._for_each(type)


def lanes_for(primal: Planner, columns: int) -> int:
    """Or 0, as where Python works within a substep, or a tangent has to repeat its stage's writes."""
    if not primal.backend.has_vectors or not primal.may_have_lanes or primal.traced.scratch_for_tangents(1):
        return 0
    solves = {sweep.solve for sweep in primal.program.sweeps if sweep.solve}
    if primal.program.has_substitution or not all(map(primal.traced.has_tangent_in_launch, solves)):
        return 0
    return primal.backend.lanes(TYPE_NAMES[primal.inputs[len(primal.program.state)].dtype], columns)


class _PlanWithLanes(TangentPlan):
    """The tangents of scratch fields stay in the cache.

    A thread uses the same memory for all its environments, and a field takes the place of any that is done with.
    """

    def __init__(self, planner: JacobianPlanner, steps: int, every: int, threads: int) -> None:
        super().__init__(planner, steps, every, threads)
        self._lanes, self._work = planner.lanes, dict[Slot, Shaped]()
        for slot, (dtype, shape) in planner.work.items():
            self._work[slot] = Shaped(slot, False, dtype, (1, 1, *shape), key=HISTORIES)
        self._counts, users = self._follow_tangents(planner.reaches)
        self._lives = {slot: range(numbers[0], numbers[-1] + 1) for slot, numbers in users.items()}
        for slot, numbers in users.items():
            needed = max(self._counts[number] for number in numbers)
            self._work[slot] = self._work[slot]._replace(shape=(1, 1, needed, *self._work[slot].shape[3:]))
        sizes = {slot: padded_bytes(self._work[slot].shape, self._work[slot].dtype) for slot in self._lives}
        offsets = _overlaid(sizes, self._lives)
        size = max((offsets[slot] + sizes[slot] for slot in sizes), default=0)
        copies = threads if planner.batch > 1 else 1  # threads share the work of a single environment
        for slot, offset in offsets.items():
            place = 4 * self.layout.words + offset
            self._work[slot] = self._work[slot]._replace(offset=place, by_thread=size * (copies > 1))
        self.layout.words += copies * size // 4

    def _follow_tangents(self, reaches: Mapping[Slot, int]) -> tuple[dict[int, int], dict[Slot, list[int]]]:
        """How many vectors of tangents each sweep has to carry, and the sweeps that touch each work array.

        It need carry only as many as may not be zero in a field that it touches.
        """
        counts, users, reached = dict[int, int](), dict[Slot, list[int]](), dict[str, int]()
        for number in segments.forward_order(self.program):
            fields, written = self._fields_with_tangents(number), self.traced.touched_by(number).writes
            given = (reaches.get(field.slot, 0) for field in fields if field.frame != "next")
            counts[number] = max([1, *given, *(reached.get(field.label, 0) for field in fields)])
            is_transposed = self.program.sweeps[number].stage.tangent_from_adjoint  # and may write any of them
            reached |= {field.label: counts[number] for field in fields if is_transposed or field.label in written}
            for slot in {tangent_slot(field.slot) for field in fields} & self._work.keys():
                users.setdefault(slot, []).append(number)
        return counts, dict(sorted(users.items()))

    def _fields_with_tangents(self, number: int) -> list[Field]:
        """Those that the code for a sweep's tangents is bound to."""
        asked = []

        def noted(field: Field) -> Shaped | None:
            asked.append(field)
            return self._tangent_of(field)

        return asked if self.items_for(number, Tangents(self.count, noted)) else []

    def _items_after(self, number: int) -> list[Item]:
        fresh = (self._work[slot].memory("now") for slot, life in self._lives.items() if life.start == number)
        tangents = Tangents(self._counts[number], self._tangent_of)
        return [*map(helper_tasks.clear, fresh), *self.items_for(number, tangents)]

    def _tangent_of(self, field: Field) -> Shaped | None:
        array = self._work.get(tangent_slot(field.slot)) or super()._tangent_of(field)
        return array and array._replace(lanes=self._lanes)


def _overlaid(sizes: Mapping[Slot, int], lives: Mapping[Slot, range]) -> dict[Slot, int]:
    """The lowest offset for each, the largest first, at which it meets none whose life meets its own."""
    offsets: dict[Slot, int] = {}
    for slot in sorted(sizes, key=lambda slot: -sizes[slot]):
        life, offset = lives[slot], 0
        others = (other for other in offsets if lives[other].start < life.stop and life.start < lives[other].stop)
        for other in sorted(others, key=offsets.__getitem__):
            if offsets[other] < offset + sizes[slot]:
                offset = max(offset, offsets[other] + sizes[other])
        offsets[slot] = offset
    return offsets
