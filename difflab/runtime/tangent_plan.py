"""The plan of a launch in forward mode: each stage, and just after it the code that carries tangents through it.

Several tangents share the stages' one run. Each float array has a second, whose frames have an axis for the tangents
first. That of a scratch field keeps no history.
"""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence

import torch

from difflab.compiler.tasks import Memory
from difflab.program.blocks.solve import is_substitution
from difflab.program.program import ACTION, TANGENT, Program, Scratch, Slot, tangent_slot
from difflab.program.stages import Solving, Sweep
from difflab.runtime import helper_tasks, segments, solve_fields
from difflab.runtime.arrays import FrameType, Shaped
from difflab.runtime.layout import GRADIENTS, HISTORIES, GradientLayout
from difflab.runtime.plan import Plan, Planner
from difflab.runtime.segments import HostTask, Item, Pass
from difflab.runtime.stages.bound_stage import Tangents
from difflab.runtime.stages.names import Field


class TangentPlanner(Planner):
    """For `count` tangents of the state, the actions and the `varied` parameters, in each of `batch` environments."""

    needs_residual_tangents = False  # of all that a solve's residual writes, and not only of the unknown

    def __init__(self, primal: Planner, varied: frozenset[Slot], batch: int, count: int) -> None:
        program, self.count = primal.program, count
        parameters = [slot for slot in program.input_slots if slot.role == "parameter"]
        shared = frozenset(parameters) if batch == 1 else primal.shared
        shared |= {tangent_slot(slot) for slot in shared & varied}
        super().__init__(primal.traced, primal.inputs, batch, shared, primal.options, primal.backend)
        floats = [slot for slot, type in self.types.items() if type.dtype.is_floating_point]
        pushed = [slot for slot in floats if (slot in varied if slot.role == "parameter" else self._may_vary(slot))]
        self.tangents = {slot: tangent_slot(slot) for slot in pushed}
        self.iterated = [names for names in solves_of(program) if not self.traced.has_tangent_in_launch(names)]
        self.may_have_lanes &= not self.iterated
        solving = ((sweep.solve, sweep) for sweep in program.sweeps if sweep.solve and not sweep.is_explicit)
        self.repeated = {names for names, sweep in solving if sweep.is_symmetric or self.needs_residual_tangents}
        added = {tangent_slot(slot): self._for_each(self.types[slot]) for slot in pushed}
        self.program = _with_arrays(program, added, self._work_fields(), self._with_history())
        self.types = {**self.types, **added}
        for field in self.program.scratch:
            dtype = torch.int32 if field.is_integer else torch.float64 if field.is_double else self._precision
            self.types.setdefault(Slot("scratch", field.name), FrameType(dtype, field.shape))

    @property
    def _precision(self) -> torch.dtype:
        return self.types[Slot("action", ACTION)].dtype

    def plan(self, steps: int, every: int) -> "TangentPlan":
        return self._memo.call(TangentPlan, self, steps, every, self.backend.thread_count())

    def _work_fields(self) -> list[Scratch]:
        types = {}
        for names in (names for names in solves_of(self.program) if names in self.repeated):
            for label in (f"now.{names.unknown}", *solve_fields.reused_labels(self.traced, names)):
                types[solve_fields.aside_slot(label)] = self._for_each(self.types[self.traced.slot_of(label)])
            if _is_symmetric(self.program, names):
                types |= {own: self.types[slot] for slot, own in solve_fields.work_slots(self.traced, names)}
        fields = [
            Scratch(slot.name, shape, not dtype.is_floating_point, is_transient=True, is_double=dtype == torch.float64)
            for slot, (dtype, shape) in types.items()
        ]
        return [*self.traced.scratch_for_tangents(self.count), *fields]

    def _with_history(self) -> set[str]:
        """The names of those tangents of scratch fields that keep one."""
        return set()

    def _may_vary(self, slot: Slot) -> bool:
        """What only bookkeeping writes has no tangent, unless a `Solve` finds it."""
        program = self.traced.program
        if slot.role != "scratch" or program.has_torch_stages:
            return True
        differentiated = (number for number, sweep in enumerate(program.sweeps) if _has_tangents(sweep))
        is_written = any(f"now.{slot.name}" in self.traced.touched_by(number).writes for number in differentiated)
        return is_written or any(slot.name in names[:2] for names in solves_of(program))

    def _for_each(self, type: FrameType) -> FrameType:
        return type._replace(shape=(self.count, *type.shape))


def _has_tangents(sweep: Sweep) -> bool:
    return sweep.is_differentiated or (sweep.is_explicit and sweep.role == "find")


def solves_of(program: Program) -> list[Solving]:
    return list(dict.fromkeys(sweep.solve for sweep in program.sweeps if sweep.solve))


def _is_symmetric(program: Program, names: Solving) -> bool:
    return any(sweep.is_symmetric for sweep in program.sweeps if sweep.solve == names)


def _with_arrays(
    program: Program, added: Mapping[Slot, FrameType], scratch: Sequence[Scratch], with_history: Collection[str]
) -> Program:
    def names(*roles: str) -> list[str]:
        return [slot.name for slot in added if slot.role in roles]

    def fields(role: str) -> Iterator[Scratch]:
        for slot, (dtype, shape) in added.items():
            if slot.role == role:
                is_transient = role == "scratch" and slot.name not in with_history
                yield Scratch(slot.name, shape, False, is_transient, is_double=dtype == torch.float64)

    of_varying = {TANGENT + parameter.name for parameter in program.varying}
    return dataclasses.replace(
        program,
        state=(*program.state, *names("state", "observed")),
        scratch=(*program.scratch, *scratch, *fields("scratch")),
        parameters=(*program.parameters, *names("parameter")),
        signals=(*program.signals, *fields("signal")),
        varying=(*program.varying, *(field for field in fields("action") if field.name in of_varying)),
        has_tangents=True,
    )


class TangentPlan(Plan):
    def __init__(self, planner: TangentPlanner, steps: int, every: int, threads: int) -> None:
        super().__init__(planner, steps, every, threads)
        self.count, self._tangents, self._iterated = planner.count, planner.tangents, planner.iterated
        self._repeated = planner.repeated

    def tangent_solve(self, names: Solving, written: Collection[str]) -> "TangentSolvePlan":
        return self._memo.call(TangentSolvePlan, self, names, tuple(written))

    def residual_sweeps(self, names: Solving) -> list[int]:
        return [n for n, sweep in enumerate(self.program.sweeps) if (sweep.solve, sweep.role) == (names, "residual")]

    def items_for(self, number: int, tangents: Tangents) -> list[Item]:
        """What carries tangents through a sweep that has run."""
        sweep = self.program.sweeps[number]
        if not _has_tangents(sweep):
            return []
        if sweep.stage.kind == "array":
            return [HostTask("tangent", number)]
        return [*self.traced.tangent_tasks(number, self.arrays_with({}), tangents)]

    def _stage_items(self, order: Sequence[int]) -> Iterator[Item]:
        arrays = self.arrays_with({})

        def with_tangents(number: int) -> list[Item]:
            return segments.items_of_sweep(self.traced, arrays, False, number) + self._items_after(number)

        return segments.items_of(self.traced, order, arrays, False, self.options.is_stepped, with_tangents)

    def _items_after(self, number: int) -> list[Item]:
        """A repeated solve takes its residual's tangents again, once the unknown has its own."""
        names, items = self._solve_of(number), self._tangent_items(number)
        if names is None:
            return items
        residual, is_solved = self.residual_sweeps(names), is_substitution(self.program.sweeps[number])
        if number == residual[-1] and names in self._iterated:
            items, is_solved = [*items, HostTask("tangent solve", number)], True
        elif number == residual[-1] and _is_symmetric(self.program, names):
            items, is_solved = [*items, *self._substitution_items(names)], True
        if names not in self._repeated or (names in self._iterated and number not in residual):
            return items
        reused = self._frames_and_asides(solve_fields.reused_labels(self.traced, names))
        if number == residual[0]:
            items[:0] = [helper_tasks.copy(aside, frame) for frame, aside in reused]
        if is_solved:
            items += [helper_tasks.copy(frame, aside) for frame, aside in reused]
            items += [item for own in residual for item in self._tangent_items(own)]
        return items

    def _substitution_items(self, names: Solving) -> Iterator[Item]:
        """Those of a symmetric solve take the residual's tangent to the unknown's, as they take gradients back."""
        arrays, (unknown, residual) = self.arrays_with({}), (Slot("scratch", name) for name in names[:2])
        arrays |= {(slot, False): arrays[own, False] for slot, own in solve_fields.work_slots(self.traced, names)}
        tangents = {slot: self.layout.arrays[own] for slot, own in self._tangents.items()}
        tangents[unknown], tangents[residual] = tangents[residual], tangents[unknown]
        ((frame, aside),) = self._frames_and_asides([f"now.{names.unknown}"])
        yield from (helper_tasks.copy(aside, frame), helper_tasks.clear(frame))
        for column in range(self.count):
            gradients = {(slot, True): own._replace(part=(column, self.count)) for slot, own in tangents.items()}
            yield from segments.items_of(self.traced, self.traced.transposed_inverse(names), arrays | gradients, False)
        yield helper_tasks.copy(frame, aside, "add")

    def _frames_and_asides(self, labels: Iterable[str]) -> list[tuple[Memory, Memory]]:
        tangents = {slot: self.layout.arrays[own] for slot, own in self._tangents.items()}
        return [*solve_fields.frames_and_asides(self.traced, self.layout, labels, tangents).values()]

    def _solve_of(self, number: int) -> Solving | None:
        sweep = self.program.sweeps[number]
        return sweep.solve or next((own for own in solves_of(self.program) if is_substitution(sweep, own)), None)

    def _tangent_items(self, number: int) -> list[Item]:
        return self.items_for(number, Tangents(self.count, self._tangent_of))

    def _tangent_of(self, field: Field) -> Shaped | None:
        slot = self._tangents.get(field.slot)
        return None if slot is None else self.layout.arrays[slot]


class TangentSolvePlan:
    """The passes of a solve whose tangent is found by iteration. Their own arrays lie in a second arena.

    `product` takes the *probe* of the unknown, which is a trial tangent, to those of what the residual's stages write.
    `transposed_inverse` is the solve's `inverse` or `substitute`, on gradients and work fields of its own.
    """

    def __init__(self, plan: TangentPlan, names: Solving, written: tuple[str, ...]) -> None:
        self._plan, self._names, layout = plan, names, plan.layout
        self._keys: list[Hashable] = [*plan.keys, HISTORIES, GRADIENTS]
        self._inverting = plan.traced.transposed_inverse(names)
        labels = [label for number in self._inverting for label in plan.traced.gradients_touched_by(number)]
        slots = {plan.traced.slot_of(label) for label in (*labels, f"now.{names.unknown}", f"now.{names.residual}")}
        self.gradients = GradientLayout(plan.traced, layout, slots, whole=())
        self.arena = self.gradients.arena
        self.probes = {
            label: self._own_array(layout.arrays[tangent_slot(plan.traced.slot_of(label))])
            for label in dict.fromkeys([f"now.{names.unknown}", f"now.{names.residual}", *written])
        }
        work = solve_fields.work_slots(plan.traced, names)
        self._work = {(slot, False): self._own_array(layout.arrays[slot]) for slot, _ in work}

    @functools.cached_property
    def product(self) -> Pass:
        plan, tangents = self._plan, Tangents(self._plan.count, lambda field: self.probes.get(field.label))
        items = [item for number in plan.residual_sweeps(self._names) for item in plan.items_for(number, tangents)]
        return Pass(items, self._keys, plan.layout, plan.threads, is_backwards=False)

    @functools.cached_property
    def transposed_inverse(self) -> Pass | None:
        plan = self._plan
        if not self._inverting:
            return None
        arrays = plan.arrays_with(self.gradients.arrays) | self._work
        is_an_adjoint = plan.program.sweeps[self._inverting[0]].role is None
        items = segments.items_of(plan.traced, self._inverting, arrays, is_an_adjoint)
        return Pass(items, self._keys, plan.layout, plan.threads, is_backwards=False)

    def _own_array(self, like: Shaped) -> Shaped:
        shape = self._plan.layout.rows, 1, *like.frame
        return self.arena.part(Slot("scratch", like.slot.name), False, like.dtype, shape, lanes=0)
