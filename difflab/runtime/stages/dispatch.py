"""Turns a kernel's loop indices into calls of stages, while the kernel compiles."""

import dataclasses
import functools
import math
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal

import torch

from difflab.compiler.analysis.footprint import Footprint, Loop
from difflab.compiler.analysis.symbols import Counter, Named
from difflab.compiler.frontend import internals
from difflab.compiler.frontend.audit import Audit
from difflab.compiler.frontend.frozen import Frozen
from difflab.compiler.frontend.journal import Journal
from difflab.language import ti
from difflab.program.program import PER_STEP, START, TIMELESS, Slot, locate, marks_of
from difflab.program.stages import IS_REPEATING, Sweep
from difflab.runtime.stages.frames import Context, FieldSet, Finder, Gradients, Storage

Mode = Literal["forward", "generated adjoint", "written adjoint"]


@dataclasses.dataclass(frozen=True)
class Layout:
    """All that a kernel depends on, but for the sizes of its vectors. Simulators of any size share it."""

    sweeps: tuple[Sweep, ...]  # without their sizes
    arrays: tuple[tuple[Slot, torch.dtype, int], ...]  # each with its rank
    differentiated: tuple[Slot, ...]
    options: tuple[tuple[str, Hashable], ...]
    dtype: torch.dtype
    mode: Mode
    # For Taichi's compiler. difflab's launcher sees to these.
    transient: frozenset[Slot] = frozenset()
    has_substeps: bool = False
    is_cuda: bool = False
    is_alone: bool = False  # one fused environment, which is not worth waking a worker thread for
    is_fused: bool = False

    def has_rows(self, slot: Slot) -> bool:
        """Whether the kernel indexes this array by environment first.

        A generated adjoint adds atomically, which is slow, unless Taichi can see that threads share nothing.
        """
        on_threads = self.is_fused and not self.is_alone and not self.is_cuda
        return on_threads and self.mode == "generated adjoint" and slot in self.differentiated


class Dispatcher:
    def __init__(
        self, layout: Layout, shapes: Mapping[Slot, tuple[int, ...]], frozen: Sequence[Frozen], audit: Audit
    ) -> None:
        self._layout, self._shapes, self._audit = layout, shapes, audit
        self.stages = [sweep.stage for sweep in layout.sweeps]
        self.footprints = [Footprint(frozen=values) for values in frozen]
        self.fixed: dict[Slot, dict[int, int]] = {slot: {} for slot in shapes}
        # Elements that scatter need atomics: slow on CPU threads, and free in a serial loop.
        self.is_serial = layout.is_alone or (layout.mode != "forward" and not layout.is_fused and not layout.is_cuda)
        self._is_exclusive = (layout.is_fused or self.is_serial) and layout.mode != "generated adjoint"
        self.block = 32 if layout.is_cuda else 1

    @internals.inlined
    def substep(self, start: Any, stop: Any, count: Any) -> Any:
        return stop - 1 - count if self._layout.mode == "written adjoint" else start + count

    @internals.inlined
    def capacity(self, stage: int, axis: int) -> Any:
        return self._audit.argument(f"extent_{stage}_{axis}") if axis < self.stages[stage].rank else 1

    def _count(self, stage: int, axis: int, env: Any, t: Any) -> Any:
        extent, sweep = self.capacity(stage, axis), self._layout.sweeps[stage]
        if sweep.count is not None:
            slot = locate(list(self._shapes), "now", sweep.count)
            assert slot is not None
            (count,) = self._storage(env, t, "array", "next" if sweep.looks_ahead else "now", slot).elements(())
            overflow = f"Stage {sweep.stage.name} has a count '{sweep.count}' outside its extent. Raise the extent."
            extent = self._audit.guards.index(count, extent + 1, overflow)
        return extent

    @internals.inlined
    def extent(self, stage: int, axis: int, env: Any, t: Any) -> Any:
        extent, sweep = self._count(stage, axis, env, t), self._layout.sweeps[stage]
        if sweep.is_repeated:
            (is_going,) = self._storage(env, t, "array", "now", Slot("scratch", IS_REPEATING)).elements(())
            extent = ti.select(is_going != 0, extent, 0)
        if sweep.is_control and self._layout.has_substeps:
            return ti.select((t + int(sweep.looks_ahead)) % self._audit.argument("substeps") == 0, extent, 0)
        return extent

    @internals.inlined
    def call(self, number: int, env: Any, t: Any, *indices: Any) -> None:
        layout, stage, argument = self._layout, self.stages[number], self._audit.argument
        sweep, by_hand = layout.sweeps[number], layout.mode == "written adjoint"
        context = Context(
            self._audit, sweep, exclusive=self._is_exclusive, is_adjoint=by_hand, is_fused=layout.is_fused
        )
        if sweep.marked and layout.mode == "forward":
            marks = functools.partial(self._marks, env, t)
            context = dataclasses.replace(context, mark=argument(f"mark_{number}"), marks_of=marks)
        ahead = int(sweep.looks_ahead)
        constants = {
            **dict(layout.options + sweep.constants),
            "dt": argument("dt") * argument("substeps") if sweep.is_control else argument("dt"),
        }
        for _, option in layout.options + sweep.constants:
            self.footprints[number].frozen.admit(option)
        constants |= {name: argument(f"integer_{number}_{name}") for name, _ in sweep.integers}
        meanings = ((name, sweep.meaning(name)) for name in (*constants, *dict(sweep.aliases)))
        constants = {name: constants[meaning] for name, meaning in meanings if meaning in constants}

        def place(frame: str, is_gradient: bool, slot: Slot) -> Storage:
            return self._storage(env, t, "gradient" if is_gradient else "array", frame, slot)

        def frames(kind: str) -> list[FieldSet]:
            slots = [slot for slot, dtype, _ in layout.arrays if kind == "array" or dtype.is_floating_point]
            return [
                FieldSet(
                    context,
                    name,
                    slots,
                    functools.partial(place, "next" if ahead else name),
                    known,
                    kind == "gradient",
                    functools.partial(self._moment, env, t, ahead) if name == "p" else None,
                )
                for name, known in (("now", {}), ("next", {}), ("p", constants))
            ]

        arguments = [*frames("array"), *indices[: stage.rank], *([Gradients(*frames("gradient"))] if by_hand else [])]
        function = stage.adjoint if by_hand else stage.function
        assert function is not None
        indices, follower = indices[: stage.rank], self._audit.follower
        counters = tuple(Counter(0, follower.term(self.capacity(number, axis))) for axis in range(stage.rank))
        for index, counter in zip(indices, counters, strict=True):
            follower.name(index, counter)
        with self._audit.under(
            footprint=self.footprints[number],
            is_differentiated=stage.is_generated,
            is_guarded=stage.check_indices,
            loop=Loop(counters),
            journal=self._journal(number, env, t, indices) if sweep.journaled else None,
            may_alias=stage.check_order and bool(sweep.in_order or sweep.journaled),
            depth=1,
        ):
            function(*arguments)

    def _moment(self, env: Any, t: Any, ahead: int, name: str) -> Any:
        """`p.time`, `p.clock` or `p.substep`."""
        argument = self._audit.argument
        with self._audit.under(is_guarded=False, journal=None):
            if name == "substep":
                return (t + ahead) % argument("substeps")
            age = self._age(env, t)
            if name == "time":
                return ti.cast(age * argument("substeps") + t + ahead, float) * argument("dt")
            self._audit.follower.name(clock := age + self._step(t) + ahead, Named("p.clock"))
            return clock

    def _age(self, env: Any, t: Any) -> Any:
        """The environment's own clock at the start of the launch."""
        clock = self._audit.argument("clock")
        return clock - self._storage(env, t, "array", "p", START).elements(())[0] if START in self._shapes else clock

    def _journal(self, number: int, env: Any, t: Any, indices: Sequence[Any]) -> Journal:
        sweep, row = self._layout.sweeps[number], 0
        storage = self._storage(env, t, "array", "now", Slot("scratch", sweep.journal))
        for axis, index in enumerate(indices):
            row = row * self.capacity(number, axis) + index
        return Journal(sweep.journaled, lambda column: storage.elements([row, column])[0], self._audit.argument)

    def _marks(self, env: Any, t: Any, label: str) -> Storage:
        return self._storage(env, t, "array", "now", Slot("scratch", marks_of(label)))

    def _step(self, t: Any) -> Any:
        with self._audit.under(is_guarded=False, journal=None):
            return t // self._audit.argument("substeps") if self._layout.has_substeps else t

    def _storage(self, env: Any, t: Any, kind: str, frame: str, slot: Slot) -> Storage:
        dtype, rank = next((dtype, rank) for other, dtype, rank in self._layout.arrays if other == slot)
        frame = frame if slot.role == "state" else "p" if slot.role in ("parameter", "action") else "now"
        is_dropped = kind == "gradient" and slot not in self._layout.differentiated
        sizes = [self._audit.argument(size_name(slot, axis)) for axis in range(rank)]
        find = self._finder(env, t, "array" if is_dropped else kind, frame, slot, sizes)
        return Storage(find, sizes, self._shapes[slot], dtype.is_floating_point, self.fixed[slot], is_dropped)

    def _finder(self, env: Any, t: Any, kind: str, frame: str, slot: Slot, sizes: Sequence[Any]) -> Finder:
        """The kernel has the whole array, flat."""
        argument, layout = self._audit.argument, self._layout
        number = [array[0] for array in layout.arrays].index(slot)
        array, rows = argument(f"{kind}_{number}"), (env,) if layout.has_rows(slot) else ()
        moment = self._step(t) if slot.role in PER_STEP else t + 1 if frame == "next" else t
        moment = 0 if slot.role in TIMELESS or slot in layout.transient else moment
        start = (0 if rows else env * argument(f"stride_{number}")) + moment * functools.reduce(operator.mul, sizes, 1)

        def find(sizes: Sequence[Any], indices: Sequence[Any], shape: tuple[int, ...]) -> list[Any]:
            row: Any = 0
            for index, size in zip(indices, sizes, strict=False):
                row = row * size + index
            first = self._audit.disguised(start + row * math.prod(shape))
            first = internals.variable(first) if shape else first  # or Taichi would repeat it for each entry
            return [internals.subscript(array, *rows, first + k if k else first) for k in range(math.prod(shape))]

        return find


def size_name(slot: Slot, axis: int) -> str:
    return f"size {axis} of {slot.role} {slot.name}"


def without_sizes(sweep: Sweep) -> Sweep:
    return dataclasses.replace(sweep, extent=(), integers=tuple((name, 0) for name, _ in sweep.integers))


def integers_of(number: int, in_step: int, sweep: Sweep) -> dict[str, int]:
    """The arguments of the stage that is `number` in its kernel, and `in_step` in the whole step."""
    extents = {f"extent_{number}_{axis}": size for axis, size in enumerate(sweep.extent)}
    return (
        extents
        | {f"integer_{number}_{name}": value for name, value in sweep.integers}
        | {f"mark_{number}": 1 + in_step}
    )


def fits(
    fixed: Mapping[Slot, Mapping[int, int]],
    footprints: Sequence[Footprint],
    shapes: Mapping[Slot, Sequence[int]],
    frozen: Sequence[Frozen | None],
) -> bool:
    """Whether a tracing serves arrays of these shapes, and took these values from outside, where any are given."""
    sizes = (shapes[slot][axis] == size for slot, axes in fixed.items() for axis, size in axes.items())
    return all(sizes) and all(
        own in (None, footprint.frozen) for own, footprint in zip(frozen, footprints, strict=True)
    )
