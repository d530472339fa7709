"""A traced stage in one sweep: the fields that it touches there, and the launcher's task for it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

from difflab.compiler.analysis.footprint import Footprint
from difflab.compiler.analysis.linear_forms import Valuation, size_name
from difflab.compiler.cpu import machine
from difflab.compiler.cpu.emission.vector_loops import FEWEST_MASKED
from difflab.compiler.ir.nodes import Array
from difflab.compiler.passes.each_tangent import TANGENT_COUNT
from difflab.compiler.passes.specialise import component_axes
from difflab.compiler.pipeline import Binding, code_of
from difflab.compiler.tasks import STEP, SUBSTEP, Given, Memory, Options, Task, split_depth
from difflab.program.program import TANGENT, Slot, forbidden_write, marks_of
from difflab.program.stages import GRADIENT
from difflab.runtime.arrays import TYPE_NAMES, Shaped
from difflab.runtime.stages import frames
from difflab.runtime.stages.marking import MARK, marking_for
from difflab.runtime.stages.names import Field, Names
from difflab.runtime.stages.stage_tracing import TracedStage, trace_stage

Arrays = Mapping[tuple[Slot, bool], Shaped]  # by slot, and whether each is a gradient

_LONG_INNER_LOOP = 4  # vectors of iterations


class Tangents(NamedTuple):
    number: int  # of them
    array_of: Callable[[Field], Shaped | None]


class AdjointArrays(NamedTuple):
    """What an adjoint works on, or the tangents of that."""

    arrays: Arrays
    stand_ins: Mapping[str, Shaped] = {}  # some fields as they were before the stage, which replays its writes to them
    sums: Mapping[str, Shaped] = {}  # in place of some fields' gradients


class BoundStage:
    def __init__(self, names: Names, number: int, substeps: int, forward: "BoundStage | None" = None) -> None:
        """Given the `forward` one, this is the stage's hand-written adjoint."""
        self.names, self.sweep, self._number, self._substeps = names, names.sweep, number, substeps
        self.stage: TracedStage = trace_stage(names, forward.stage if forward else None)
        fields = ((label, names.field(label)) for label in self.stage.uses.kinds)
        self.fields = {label: field for label, field in fields if field is not None}
        self._numbers = {frames.SUBSTEPS: substeps, frames.NUMBER: number, MARK: 1 + number}
        self._numbers |= {size_name(frames.EXTENT, axis): size for axis, size in enumerate(self.sweep.extent)}
        self._numbers |= {f"p.{name}": value for name, value in names.integers.items()}
        for label in self.fields:
            self._numbers |= {size_name(label, axis): size for axis, size in enumerate(names.shape(label))}
            self._numbers[size_name(label, None)] = math.prod(names.shape(label))
        self._check_writes()

    @functools.cached_property
    def footprint(self) -> Footprint:
        """By the labels of the fields that it is bound to."""
        traced = self.stage.traced
        views = {a: Array(self.fields[a.memory].label, "", ("",) * len(a.sizes)) for a in traced.arrays}
        return traced.footprint.renamed(views)

    @functools.cached_property
    def valuation(self) -> Valuation:
        return self.stage.traced.footprint.valuation(self._numbers)

    @functools.cached_property
    def adjoint(self) -> "BoundStage":
        """The hand-written one."""
        return BoundStage(self.names, self._number, self._substeps, self)

    def forward_task(self, arrays: Arrays, marked: frozenset[str] = frozenset()) -> Task:
        """The fields that are `marked` have their marks among the arrays."""
        binder = _Binder(self, arrays)
        bound = ((array, self.fields[array.memory].label) for array in self.stage.traced.arrays)
        marks = {array: binder.marks(array, label) for array, label in bound if label in marked}
        marking = marking_for(self.sweep.stage) if marks else None
        return self._task(binder, Binding(binder.values(), self.constants, marks, marking), arrays)

    def generated_adjoint_task(self, given: AdjointArrays) -> Task:
        binder = _Binder(self, given.arrays, given.stand_ins)
        values = binder.values()
        replayed = self._replayed(values, given.stand_ins)
        binding = Binding(values, self.constants, gradients=binder.gradients(given.sums), replayed=replayed)
        return self._task(binder, binding, given.arrays)

    def tangent_task(self, arrays: Arrays, stand_ins: Mapping[str, Shaped], tangents: Tangents) -> Task:
        """As for an adjoint, but those of the `stand_ins` that it writes have a copy for each tangent."""
        binder = _Binder(self, arrays, stand_ins)
        values, pushed = binder.values(), binder.tangents(tangents.array_of)
        binding = Binding(values, self.constants, replayed=self._replayed(values, stand_ins), tangents=pushed)
        return self._for_each_tangent(binder, binding, arrays, tangents.number)

    def adjoint_tangent_task(self, values: AdjointArrays, tangents: AdjointArrays, unwanted: Container[Slot]) -> Task:
        """An adjoint and its tangent at once: this code if it is a hand-written one, and else the generated one.

        The gradients of `unwanted` parameters are left out, though not their tangents.
        """
        binder, of_tangents = _Binder(self, *values[:2]), _Binder(self, *tangents[:2], prefix=TANGENT)
        bound = binder.values()
        binding = Binding(bound, self.constants, tangents=_present(of_tangents.values()))
        if self.sweep.stage.is_generated:
            targets, read = binder.gradients(values.sums), frozenset[str]()
            binding = binding._replace(
                gradients=targets,
                gradient_tangents=of_tangents.gradients(tangents.sums),
                replayed=self._replayed(bound, values.stand_ins),
            )
        else:
            written, read = self.footprint.writes, self.footprint.reads
            targets = {
                array: own for array, own in _present(bound).items() if self.fields[array.memory].label in written
            }
        fields = ((self.fields[array.memory], own.memory) for array, own in targets.items())
        updated = {memory for field, memory in fields if field.slot not in unwanted or field.label in read}
        binding = binding._replace(updated=tuple(sorted(updated)))
        binder.memories |= of_tangents.memories
        task = self._task(binder, binding, values.arrays)
        return task._replace(name=f"The tangent of the adjoint of stage {self.sweep.stage.name}")

    def transposed_task(self, arrays: Arrays, tangents: Tangents) -> Task:
        """Of a hand-written adjoint that is linear in its gradients: its transpose, on their fields' tangents."""

        def in_place_of(field: Field) -> Shaped | None:
            return tangents.array_of(field._replace(is_gradient=False)) if field.is_gradient else None

        found = {(field.slot, True): in_place_of(field) for field in self.fields.values() if field.is_gradient}
        binder = _Binder(self, {**arrays, **{key: own for key, own in found.items() if own is not None}})
        binding = Binding(binder.values(), self.constants, gradients=binder.tangents(in_place_of))
        return self._for_each_tangent(binder, binding, arrays, tangents.number)

    def _replayed(self, values: Mapping[Array, Array | None], stand_ins: Mapping[str, Shaped]) -> tuple[str, ...]:
        written = self.footprint.writes & stand_ins.keys()
        memories = {own.memory for array, own in values.items() if own and self.fields[array.memory].label in written}
        return tuple(sorted(memories))

    def _for_each_tangent(self, binder: "_Binder", binding: Binding, arrays: Arrays, count: int) -> Task:
        memories = {own.memory for own in (binding.tangents or binding.gradients or {}).values()}
        task = self._task(binder, binding._replace(per_tangent=(*sorted(memories), *binding.replayed)), arrays)
        options = task.code.options
        options = options._replace(depths=tuple(1 + d for d in options.depths), split_depth=1 + options.split_depth)
        return task._replace(
            code=dataclasses.replace(task.code, options=options),
            arguments={**task.arguments, TANGENT_COUNT: count},
            elements=count * task.elements,
            name=f"The tangent of stage {self.sweep.stage.name}",
            extents=(count, *task.extents),
        )

    def memory(self, array: Shaped, frame: str) -> Memory:
        """What it sees of an array under the name `now`, `next` or `p`."""
        is_next = array.slot.role == "state" and (frame == "next" or self.sweep.looks_ahead)
        return array.memory("next" if is_next else "now")

    def schedule(self) -> tuple[int, int]:
        """In which substeps it runs, as a task's divisor and remainder."""
        return self._substeps, -self.sweep.looks_ahead % self._substeps if self.sweep.is_control else -1

    def _task(self, binder: "_Binder", binding: Binding, arrays: Arrays) -> Task:
        traced, is_across = self.stage.traced, any(shaped.lanes for shaped in arrays.values())
        is_across |= any(own.is_wide for own in (binding.tangents or binding.gradients or {}).values())  # tangents
        extents = traced.footprint.extents(self.valuation)
        depths = () if is_across else self._lane_depths(extents)
        outer = self.sweep.extent if math.prod(self.sweep.extent) > 1 else extents
        options = Options(self.names.precision, is_across, depths, split_depth(outer), self.sweep.is_vouched_parallel)
        options = options._replace(masks_the_rest=bool(depths) and self._has_long_rest())
        options = options._replace(lane_by_lane=is_across and self.sweep.stage.diverges not in (False, "gpu"))
        arguments: dict[str, float | Given | Memory] = {**self._numbers, **binder.memories}
        arguments |= {frames.DT: Given("dt"), frames.CLOCK: Given("clock")}
        elements = max(math.prod(self.sweep.extent), int(traced.footprint.iterations(self.valuation)))
        is_adjoint = self.stage.signature.is_adjoint or binding.gradients is not None
        own = self.sweep.extent or (1,)
        return Task(
            code_of(traced, binding, options, (SUBSTEP, STEP)),
            arguments,
            elements,
            *self.schedule(),
            name=f"{'The adjoint of stage' if is_adjoint else 'Stage'} {self.sweep.stage.name}",
            extents=(*own, *extents[len(own) :]),
        )

    def _has_long_rest(self) -> bool:
        """Whether much of each row of elements is left after whole vectors. Only AVX-512 has quick masks."""
        vectors, rest = divmod((self.sweep.extent or (1,))[-1], machine.lanes(self.names.precision))
        return machine.has_avx512() and vectors <= rest and rest >= FEWEST_MASKED

    def _lane_depths(self, extents: list[float]) -> tuple[int, ...]:
        """Its indices, the last first. Failing those, any long loops within an element."""
        width, own = machine.lanes(self.names.precision), self.sweep.extent or (1,)
        indices = [depth for depth, size in enumerate(own) if size >= width]
        inner = [depth for depth, size in enumerate(extents) if depth >= len(own) and size >= _LONG_INNER_LOOP * width]
        return *reversed(indices), *reversed(inner)

    @functools.cached_property
    def constants(self) -> dict[str, int]:
        """The sizes that are compiled in."""
        fixed = self.stage.uses.sizes
        known = ((label, component_axes(self.names.shape(label), 2) | fixed[label]) for label in self.fields)
        return {size_name(label, axis): size for label, sizes in known for axis, size in sizes.items()}

    def _check_writes(self) -> None:
        footprint = self.stage.traced.footprint
        for label in sorted(footprint.writes):
            field = self.fields[label]
            if not self.stage.signature.is_adjoint:
                problem = forbidden_write(self.sweep, field.slot, field.frame)
            else:
                problem = None if field.is_gradient else "writes to a field. An adjoint may write only to `grad`."
            if problem:
                raise ValueError(f"{footprint.first_write(label).position} {problem}")


class _Binder:
    """Gives each traced array the memory that it has in a launch. Labels that stand for one field get one memory."""

    def __init__(
        self, bound: BoundStage, arrays: Arrays, stand_ins: Mapping[str, Shaped] = {}, prefix: str = ""
    ) -> None:
        """`prefix` starts the name of each memory."""
        self._prefix = prefix
        self._bound, self._fields, self._arrays, self._stand_ins = bound, bound.fields, arrays, stand_ins
        self._first_labels = {field: label for label, field in reversed(bound.fields.items())}
        self.memories: dict[str, Memory] = {}

    def values(self) -> dict[Array, Array | None]:
        return {array: self._value(array) for array in self._bound.stage.traced.arrays}

    def gradients(self, sums: Mapping[str, Shaped]) -> dict[Array, Array]:
        return _present({array: self._gradient(array, sums) for array in self._bound.stage.traced.arrays})

    def _gradient(self, array: Array, sums: Mapping[str, Shaped]) -> Array | None:
        field = self._fields[array.memory]
        return self._bind(array, GRADIENT, sums.get(field.label) or self._arrays.get((field.slot, True)), field.frame)

    def tangents(self, array_of: Callable[[Field], Shaped | None]) -> dict[Array, Array]:
        fields = {array: self._fields[array.memory] for array in self._bound.stage.traced.arrays}
        bound = {array: self._bind(array, TANGENT, array_of(field), field.frame) for array, field in fields.items()}
        return _present(bound)

    def marks(self, array: Array, label: str) -> Array:
        marks = self._bind(array, marks_of(""), self._arrays[Slot("scratch", marks_of(label)), False], "now")
        assert marks is not None
        return marks

    def _value(self, array: Array) -> Array | None:
        field = self._fields[array.memory]
        if field.label in self._stand_ins:
            return self._bind(array, "", self._stand_ins[field.label], "now")
        return self._bind(array, "", self._arrays.get((field.slot, field.is_gradient)), field.frame)

    def _bind(self, array: Array, prefix: str, shaped: Shaped | None, frame: str) -> Array | None:
        if shaped is None:
            return None
        label, prefix = self._first_labels[self._fields[array.memory]], self._prefix + prefix
        self.memories[prefix + label] = self._bound.memory(shaped, frame)
        constants = self._bound.constants
        names = [label + str(size).removeprefix(array.memory) for size in array.sizes]
        sizes = tuple(constants.get(name, name) for name in names)
        return Array(prefix + label, TYPE_NAMES[shaped.dtype], sizes, shaped.lanes > 0)


def _present(bound: Mapping[Array, Array | None]) -> dict[Array, Array]:
    return {array: own for array, own in bound.items() if own is not None}
