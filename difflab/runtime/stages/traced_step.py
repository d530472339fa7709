"""A program whose stages have been traced: all that a launch plan asks of the compiler."""

import dataclasses
import functools
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from difflab.compiler.analysis.footprint import Access, Footprint
from difflab.compiler.autodiff.forward import is_linear_in
from difflab.compiler.autodiff.reverse import MOST_TERMS_IN_FLOAT32
from difflab.compiler.frontend.outside import OutsideValues
from difflab.compiler.tasks import Task
from difflab.program.blocks.solve import is_substitution
from difflab.program.program import (
    ACTION,
    RANDOM_KEY,
    TANGENT,
    TIMELESS,
    Program,
    Scratch,
    Slot,
    is_tangent,
    locate,
    marks_of,
)
from difflab.program.stages import GRADIENT, Solving
from difflab.runtime.arrays import TYPE_NAMES, FrameType, Shaped
from difflab.runtime.stages import declared, long_sums, snapshots, step_order
from difflab.runtime.stages.bound_stage import AdjointArrays, Arrays, BoundStage, Tangents
from difflab.runtime.stages.frames import RANDOM_KEY_LABEL
from difflab.runtime.stages.names import Names
from difflab.runtime.stages.step_order import Accesses, Replacement


class Touched(NamedTuple):
    """The fields that a stage reads and writes, by labels such as "now.x"."""

    reads: frozenset[str]
    writes: frozenset[str]


class _Findings(NamedTuple):
    refusal: str | None
    replacements: Sequence[Replacement]  # that only a run's marks can rule out


class TracedStep:
    """`types` has each of the program's input and history slots. A sweep is named by its place in the program.

    Only a run shows what torch stages touch. So the checks take that, for each such sweep by its number.
    """

    def __init__(self, program: Program, types: Mapping[Slot, FrameType]) -> None:
        self._types = {**types, RANDOM_KEY: FrameType(torch.int64, ())}
        precision = TYPE_NAMES[types[Slot("action", ACTION)].dtype]
        self._stages = [
            None
            if sweep.stage.kind == "array"
            else BoundStage(Names(sweep, program, self._types, precision), number, program.substeps)
            for number, sweep in enumerate(program.sweeps)
        ]
        stages = [stage for stage in self._stages if stage is not None]
        self._accesses = [Accesses(stage.footprint, stage.valuation) if stage else None for stage in self._stages]
        self._slots = {
            f"{frame}.{slot.name}": slot
            for slot in self._types
            for frame in ("now", "next", "p")
            if locate([slot], frame, slot.name)
        }
        self._floats = frozenset(
            label for label, slot in self._slots.items() if self._types[slot].dtype.is_floating_point
        )
        self._outside: list[OutsideValues] = []
        for stage in stages:
            self._watch(stage)
        self._findings: dict[object, _Findings] = {}
        self.read_by_kernels = frozenset(field.label for stage in stages for field in stage.fields.values())  # or named
        self.written_by_kernels = frozenset(label for stage in stages for label in stage.footprint.writes)
        self.prints = any(stage.stage.traced.prints for stage in stages)  # so everything must run in order
        self.draws_random_numbers = RANDOM_KEY_LABEL in self.read_by_kernels  # `program` then has `RANDOM_KEY`
        declared.check_roles(program, [stage.footprint if stage else None for stage in self._stages], self._slots)
        self._snapshots: dict[int, list[str]] = {}  # the fields that are copied before a sweep, for its adjoint
        for number, read, _ in step_order.overwrites(program, self._accesses):
            if program.sweeps[number].stage.is_generated and program.sweeps[number].is_differentiated:
                self._snapshots.setdefault(number, []).append(read.memory)
        generated = (
            (number, stage) for number, stage in enumerate(self._stages) if stage and stage.sweep.stage.is_generated
        )
        self._long_sums = {number: long_sums.labels_in(stage) for number, stage in generated}
        self.program = self._revised(program)

    def _revised(self, program: Program) -> Program:
        """With the scratch that gradients need."""
        marked = {found.store.memory for found in step_order.replacements(program, self._accesses, self._floats)}
        scratch = [Scratch(marks_of(label), self._type(label).shape, is_integer=True) for label in sorted(marked)]
        sweeps = list(program.sweeps)
        for number, (sweep, own) in enumerate(zip(program.sweeps, self._accesses, strict=True)):
            if own is not None:
                is_checked = sweep.stage.is_generated and sweep.stage.check_order
                in_order = sweep.in_order or (is_checked and step_order.runs_in_order(own))
                sweeps[number] = dataclasses.replace(sweep, in_order=in_order, marked=own.footprint.writes & marked)
                for label in self._snapshots.get(number, ()):
                    scratch += snapshots.fields(number, label, self._type(label), label in own.footprint.writes)
                scratch += [
                    long_sums.field(label, self._type(label).shape) for label in self._long_sums.get(number, ())
                ]
        parameters = (*program.parameters, *[RANDOM_KEY.name] * self.draws_random_numbers)
        scratch = [*program.scratch, *dict.fromkeys(scratch)]
        return dataclasses.replace(program, sweeps=tuple(sweeps), scratch=tuple(scratch), parameters=parameters)

    def _type(self, label: str) -> FrameType:
        return self._types[self._slots[label]]

    def _watch(self, stage: BoundStage) -> None:
        outside = stage.stage.outside
        if not outside.is_empty and outside not in self._outside:
            self._outside.append(outside)

    def is_current(self) -> bool:
        """Whether the Python values that the stages and their written adjoints read are still the same."""
        return not self._outside or all(outside.is_current() for outside in self._outside)

    def gradient_dtype(self, array: Shaped, steps: int) -> torch.dtype:
        """float64 where entries each get many terms, and float32 would stop counting."""
        slot = array.slot._replace(name=array.slot.name.removeprefix(TANGENT))
        shape = array.frame[is_tangent(array.slot) :]
        if slot.role not in TIMELESS:
            return torch.float64 if long_sums.is_sum(slot) else array.dtype
        label, size = f"{'p' if slot.role == 'parameter' else 'now'}.{slot.name}", math.prod(shape)
        readers = (stage for stage in self._stages if stage is not None and stage.sweep.is_differentiated)
        terms = sum(stage.footprint.reads_per_entry(label, size, stage.valuation) for stage in readers)
        is_long = not shape or terms * steps * self.program.substeps > MOST_TERMS_IN_FLOAT32
        return torch.float64 if is_long else array.dtype

    def tasks(self, number: int, arrays: Arrays, is_adjoint: bool) -> list[Task]:
        """What runs a sweep, or its adjoint, on these arrays: by slot, and whether each is a gradient.

        A sweep whose role is "substitute" runs as it is in the backward pass: it is asked for with the gradients.
        """
        sweep, stage = self.program.sweeps[number], self._stages[number]
        if stage is None or (is_adjoint and sweep.stage.kind != "element"):
            return []
        if not is_adjoint:
            return [*self.snapshot_tasks(number, arrays), stage.forward_task(arrays, sweep.marked)]
        if not sweep.stage.is_generated:
            self._watch(stage.adjoint)
            return [stage.adjoint.forward_task(arrays)]
        before, given, after = self._around_adjoint(stage, number, arrays)
        return [*before, stage.generated_adjoint_task(given), *after]

    def snapshot_tasks(self, number: int, arrays: Arrays) -> list[Task]:
        stage, labels = self._stages[number], self._snapshotted(number, arrays)
        return [snapshots.take(stage, number, label, self._slots[label], arrays) for label in labels if stage]

    def adjoint_tangent_tasks(
        self, number: int, arrays: Arrays, tangents: Arrays, unwanted: Container[Slot]
    ) -> list[Task]:
        """What runs the adjoint of a sweep of elements, and its tangent. `tangents` has those of the `arrays`."""
        stage = self._stages[number]
        assert stage is not None
        if not stage.sweep.stage.is_generated:
            written = stage if stage.sweep.role == "substitute" else stage.adjoint
            self._watch(written)
            return [written.adjoint_tangent_task(AdjointArrays(arrays), AdjointArrays(tangents), unwanted)]
        before, given, after = self._around_adjoint(stage, number, arrays)
        more_before, of_tangents, more_after = self._around_adjoint(stage, number, tangents)
        return [*before, *more_before, stage.adjoint_tangent_task(given, of_tangents, unwanted), *after, *more_after]

    def _snapshotted(self, number: int, arrays: Arrays) -> list[str]:
        return [label for label in self._snapshots.get(number, ()) if (self._slots[label], False) in arrays]

    def _around_adjoint(
        self, stage: BoundStage, number: int, arrays: Arrays
    ) -> tuple[list[Task], AdjointArrays, list[Task]]:
        """The tasks before a generated adjoint, its arrays, and the tasks after it."""
        before, stand_ins = snapshots.bring_back(stage, number, self._snapshotted(number, arrays), arrays)
        after, sums = [], {}
        for label in self._long_sums[number]:
            gradient, total = arrays.get((self._slots[label], True)), arrays.get((long_sums.slot(label), True))
            if gradient is not None and total is not None:
                target = stage.memory(gradient, label.partition(".")[0])
                clear, add = long_sums.tasks_around(stage, target, total.memory("now"))
                before.append(clear)
                after.append(add)
                sums[label] = total
        return before, AdjointArrays(arrays, stand_ins, sums), after

    def adjoint_work_fields(self) -> Iterator[tuple[Slot, Slot]]:
        """The scratch that `program` has gained for generated adjoints, each with the field that it stands for."""
        for number, labels in self._snapshots.items():
            yield from ((slot, self._slots[label]) for label in labels for slot in snapshots.slots(number, label))
        for labels in self._long_sums.values():
            yield from ((long_sums.slot(label), self._slots[label]) for label in labels)

    def stage(self, number: int) -> BoundStage | None:
        """None for a torch stage."""
        return self._stages[number]

    def tangent_tasks(self, number: int, arrays: Arrays, tangents: Tangents) -> list[Task]:
        """What carries tangents through a sweep of elements, which has just run."""
        stage = self._stages[number]
        assert stage is not None
        if number in self._transposable:
            return [stage.adjoint.transposed_task(arrays, tangents)]
        if is_substitution(stage.sweep):  # whose solve iterates instead
            return []
        if stage.sweep.stage.tangent_from_adjoint:
            raise ValueError(
                f"The adjoint of stage {stage.sweep.stage.name} does more than add and scale gradients, so it has no "
                "transpose. Leave out tangent_from_adjoint."
            )
        if not any(tangents.array_of(stage.fields[label]) for label in stage.stage.traced.footprint.writes):
            return []
        labels = self._snapshots.get(number, ())
        before, stand_ins = snapshots.bring_back_for_tangents(stage, number, labels, arrays)
        return [*before, stage.tangent_task(arrays, stand_ins, tangents)]

    def scratch_for_tangents(self, count: int) -> list[Scratch]:
        """What the tasks for so many tangents need, besides the tangents."""
        fields = []
        for number, labels in self._snapshots.items():
            written = self.touched_by(number).writes.intersection(labels)
            fields += [snapshots.field_for_tangents(label, self._type(label), count) for label in sorted(written)]
        return list(dict.fromkeys(fields))

    @functools.cached_property
    def _transposable(self) -> set[int]:
        """The sweeps whose tangent is to be the transpose of their adjoint, and can be."""
        found = set()
        for number, stage in enumerate(self._stages):
            if stage and stage.sweep.stage.tangent_from_adjoint:
                self._watch(stage.adjoint)
                gradients = {label for label in stage.adjoint.fields if label.startswith(GRADIENT)}
                found |= {number} if is_linear_in(stage.adjoint.stage.traced.code, gradients) else set()
        return found

    def transposed_inverse(self, solve: Solving) -> list[int]:
        """The sweeps of a solve's `inverse` or `substitute`."""
        return [
            number
            for number, sweep in enumerate(self.program.sweeps)
            if is_substitution(sweep, solve) or (sweep.solve == solve and sweep.role in ("inverse", "substitute"))
        ]

    def has_tangent_in_launch(self, solve: Solving) -> bool:
        sweeps = {number: self.program.sweeps[number] for number in self.transposed_inverse(solve)}
        return any(
            number in self._transposable or own.is_explicit or own.is_symmetric for number, own in sweeps.items()
        )

    def gradients_touched_by(self, number: int) -> set[str]:
        """The labels of the fields whose gradients a sweep is bound to."""
        labels = frozenset.union(*self.touched_by(number))
        return {label.removeprefix(GRADIENT) for label in labels if label.startswith(GRADIENT)}

    def slot_of(self, label: str) -> Slot:
        return self._slots[label]

    def touched_by(self, number: int) -> Touched:
        """Nothing, for a torch stage."""
        stage = self._stages[number]
        return Touched(stage.footprint.reads, stage.footprint.writes) if stage else Touched(frozenset(), frozenset())

    def written_for(self, solve: object, torch_stages: Mapping[int, Touched]) -> dict[str, bool]:
        """The float fields that the stages of a solve's residual write, and whether each may get a gradient besides."""
        written, read = set[str](), set[str]()
        for sweep, (footprint, _) in zip(self.program.sweeps, self._with_torch(torch_stages), strict=True):
            if (sweep.solve, sweep.role) == (solve, "residual"):
                written |= footprint.writes & self._floats
            elif sweep.is_differentiated:
                read |= footprint.reads
        return {label: label in read or label.startswith("next.") for label in sorted(written)}

    def check_forward(self, torch_stages: Mapping[int, Touched], wants_gradient: bool) -> None:
        """After a forward pass. Without torch stages, the answer never changes."""
        declared.check_advanced(
            self.program, self.written_by_kernels.union(*(own.writes for own in torch_stages.values()))
        )
        refusal = self._judged(torch_stages, None).refusal if wants_gradient else None
        if refusal:
            raise ValueError(refusal)

    def check_backward(
        self, arrays: Mapping[Slot, Tensor], torch_stages: Mapping[int, Touched], torch_adjoints: Mapping[int, Touched]
    ) -> None:
        """After a backward pass. `arrays` gives the forward histories, environment first, when asked for one."""
        refusal, replacements = self._judged(torch_stages, torch_adjoints)
        if refusal:
            raise ValueError(refusal)
        self._check_replacements(replacements, arrays)

    def check_tangents(self, arrays: Mapping[Slot, Tensor], torch_stages: Mapping[int, Touched]) -> None:
        """After a pass with tangents, which bookkeeping leaves as they were."""
        found, sweeps = self._judged(torch_stages, None).replacements, self.program.sweeps
        self._check_replacements([own for own in found if sweeps[own.sweep].stage.kind == "bookkeeping"], arrays)

    def _check_replacements(self, replacements: Sequence[Replacement], arrays: Mapping[Slot, Tensor]) -> None:
        for number, store, earlier in replacements:
            stage, before = (self.program.sweeps[place].stage for place in (number, earlier))
            marks = arrays.get(Slot("scratch", marks_of(store.memory)))
            if before.kind == "array" or marks is None or (marks < 0).any():
                is_bookkeeping = stage.kind == "bookkeeping"
                cure = "Make it a @dl.stage" if is_bookkeeping else f"Set {GRADIENT}{store.memory} to 0 there"
                raise ValueError(
                    f"{store.position} assigns over a value of {store.memory} that stage {before.name} wrote, and "
                    f"stage {stage.name} does not stop its gradient. {cure}, or write to another field."
                )

    def _with_torch(self, torch_stages: Mapping[int, Touched]) -> list[Accesses]:
        def of_torch(number: int) -> Accesses:
            footprint = self._torch_footprint(number, torch_stages[number])
            return Accesses(footprint, footprint.valuation({}))

        return [own or of_torch(number) for number, own in enumerate(self._accesses)]

    def _torch_footprint(self, number: int, touched: Touched) -> Footprint:
        position = f"Stage {self.program.sweeps[number].stage.name}"
        reads = [Access(label, "load", position) for label in sorted(touched.reads)]
        return Footprint(reads + [Access(label, "store", position) for label in sorted(touched.writes)])

    def _judged(self, torch_stages: Mapping[int, Touched], torch_adjoints: Mapping[int, Touched] | None) -> _Findings:
        """Hand-written adjoints count once there has been a backward pass."""
        key = tuple(torch_stages.items()), None if torch_adjoints is None else tuple(torch_adjoints.items())
        if key not in self._findings:
            adjoints: list[Footprint | None] = [None] * len(self._stages)
            for number, stage in enumerate(self._stages if torch_adjoints is not None else ()):
                if torch_adjoints and number in torch_adjoints:
                    adjoints[number] = self._torch_footprint(number, torch_adjoints[number])
                elif stage is not None and stage.sweep.stage.adjoint is not None:
                    adjoints[number] = stage.adjoint.footprint
            self._findings[key] = self._judge(self._with_torch(torch_stages), adjoints)
        return self._findings[key]

    def _judge(self, sweeps: Sequence[Accesses], adjoints: Sequence[Footprint | None]) -> _Findings:
        program = self.program
        seen = [
            (sweep, own.footprint, adjoint)
            for sweep, own, adjoint in zip(program.sweeps, sweeps, adjoints, strict=True)
        ]
        problems = list(declared.broken_declarations(program, seen, self._floats, self._snapshots.keys()))
        for number, read, write in step_order.overwrites(program, sweeps, adjoints):
            if read.memory not in self._snapshots.get(number, ()):
                problems.append(
                    f"{write.position} writes {write.memory}, which stage {program.sweeps[number].stage.name} has read "
                    f"({read.position}) and its adjoint still needs. Finish writing a field before it is read: add a "
                    "scratch field."
                )
        replacements = []
        for found in step_order.replacements(program, sweeps, self._floats):
            adjoint, (memory, _, position, *_) = adjoints[found.sweep], found.store
            if program.sweeps[found.sweep].stage.kind == "array":
                problems.append(f"{position} replaces {memory}, which an earlier stage wrote. Assign to another field.")
            elif adjoint is None or GRADIENT + memory not in adjoint.assigns:
                replacements.append(found)
        return _Findings(next(iter(problems), None), replacements)
