"""Turns a kernel's loop indices into calls of stages, while the kernel compiles."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal

import torch

from difflab.engine.backend import internals
from difflab.engine.backend.analysis.audit import Audit
from difflab.engine.backend.analysis.footprint import Footprint, Loop
from difflab.engine.backend.analysis.frozen import Frozen
from difflab.engine.backend.analysis.journal import Journal
from difflab.engine.backend.analysis.symbols import Counter, Named
from difflab.engine.backend.lanes import COLUMNS, Columns
from difflab.engine.codegen.frames import Context, FieldSet, Gradients, Storage
from difflab.engine.model.program import PER_STEP, TIMELESS, Slot, locate, marks_of
from difflab.engine.model.stages import Sweep
from difflab.language import ti

Mode = Literal["forward", "generated adjoint", "written adjoint"]


@dataclasses.dataclass(frozen=True)
class Layout:
    """All that a kernel depends on, but for the sizes of its vectors. Simulators of any size share it."""

    sweeps: tuple[Sweep, ...]  # without their sizes
    arrays: tuple[tuple[Slot, torch.dtype, int, int], ...]  # each with its rank and its lanes
    transient: frozenset[Slot]
    differentiated: tuple[Slot, ...]
    options: tuple[tuple[str, Hashable], ...]
    dtype: torch.dtype
    has_substeps: bool
    is_cuda: bool
    is_alone: bool  # one fused environment, which is not worth waking a worker thread for
    is_fused: bool
    mode: Mode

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
        self.margins = [sweep.margin for sweep in layout.sweeps]
        self.block = 32 if layout.is_cuda else 1

    @internals.inlined
    def substep(self, start: Any, stop: Any, count: Any) -> Any:
        return stop - 1 - count if self._layout.mode == "written adjoint" else start + count

    @internals.inlined
    def capacity(self, stage: int, axis: int) -> Any:
        return self._audit.argument(f"extent_{stage}_{axis}") if axis < self.stages[stage].rank else 1

    @internals.inlined
    def extent(self, stage: int, axis: int, env: Any, t: Any) -> Any:
        extent, sweep = self.capacity(stage, axis), self._layout.sweeps[stage]
        if sweep.count is not None:
            slot = locate(list(self._shapes), "now", sweep.count)
            assert slot is not None
            storage, offset = self._place(env, t, "array", slot)
            overflow = f"Stage {sweep.stage.name} has a count '{sweep.count}' outside its extent. Raise the extent."
            extent = self._audit.guards.index(internals.subscript(storage.array, offset), extent + 1, overflow)
        if sweep.is_control and self._layout.has_substeps:
            return ti.select(t % self._audit.argument("substeps") == 0, extent, 0)
        return extent

    @internals.inlined
    def has_lanes(self, stage: int) -> bool:
        return self.margins[stage] is not None

    @internals.inlined
    def blocks(self, stage: int) -> Any:
        """How many runs of columns fit between the margins."""
        return ti.max(self.capacity(stage, 1) - 2 * self.margins[stage], 0) // COLUMNS  # type: ignore[operator]

    @internals.inlined
    def block_of(self, stage: int, block: Any) -> Columns:
        return Columns(internals.variable(self.margins[stage] + block * COLUMNS))

    @internals.inlined
    def left_over(self, stage: int, count: Any) -> Any:
        """The columns that are in no run, in order."""
        return ti.select(count < self.margins[stage], count, count + self.blocks(stage) * COLUMNS)

    @internals.inlined
    def call(self, number: int, env: Any, t: Any, *indices: Any) -> None:
        layout, stage, argument = self._layout, self.stages[number], self._audit.argument
        sweep, by_hand = layout.sweeps[number], layout.mode == "written adjoint"
        is_exclusive = (layout.is_fused or self.is_serial) and layout.mode != "generated adjoint"
        context = Context(self._audit, sweep, exclusive=is_exclusive, is_adjoint=by_hand, is_fused=layout.is_fused)
        if sweep.marked and layout.mode == "forward":
            marks = functools.partial(self._marks, env, t)
            context = dataclasses.replace(context, mark=argument(f"mark_{number}"), marks_of=marks)
        time = ti.cast(argument("clock") * argument("substeps") + t, float) * argument("dt")
        constants = {
            **dict(layout.options + sweep.constants),
            "dt": argument("dt") * argument("substeps") if sweep.is_control else argument("dt"),
            "time": time,
            "clock": argument("clock") + self._step(t),
        }
        for _, option in layout.options + sweep.constants:
            self.footprints[number].frozen.admit(option)
        self._audit.follower.name(constants["clock"], Named("p.clock"))
        constants |= {name: argument(f"integer_{number}_{name}") for name, _ in sweep.integers}
        meanings = ((name, sweep.meaning(name)) for name in (*constants, *dict(sweep.aliases)))
        constants = {name: constants[meaning] for name, meaning in meanings if meaning in constants}

        def frames(kind: str) -> list[FieldSet]:
            slots = [slot for slot, dtype, _, _ in layout.arrays if kind == "array" or dtype.is_floating_point]
            return [
                FieldSet(context, name, slots, functools.partial(self._place, env, at, kind), known, kind == "gradient")
                for name, at, known in (("now", t, {}), ("next", t + 1, {}), ("p", t, constants))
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

    def _journal(self, number: int, env: Any, t: Any, indices: Sequence[Any]) -> Journal:
        sweep, row = self._layout.sweeps[number], 0
        storage, offset = self._place(env, t, "array", Slot("scratch", sweep.journal))
        for axis, index in enumerate(indices):
            row = row * self.capacity(number, axis) + index

        def cell(column: Any) -> Any:
            return internals.subscript(storage.array, *storage.row, offset + row * storage.sizes[1] + column)

        return Journal(sweep.journaled, cell, self._audit.argument)

    def _marks(self, env: Any, t: Any, label: str) -> tuple[Storage, Any]:
        return self._place(env, t, "array", Slot("scratch", marks_of(label)))

    def _step(self, t: Any) -> Any:
        with self._audit.under(is_guarded=False, journal=None):
            return t // self._audit.argument("substeps") if self._layout.has_substeps else t

    def _place(self, env: Any, t: Any, kind: str, slot: Slot) -> tuple[Storage, Any]:
        """An array, and where this environment's frame starts in it."""
        argument, layout = self._audit.argument, self._layout
        number = [array[0] for array in layout.arrays].index(slot)
        _, dtype, rank, width = layout.arrays[number]
        is_dropped = kind == "gradient" and slot not in layout.differentiated
        source = "array" if is_dropped else kind
        storage = Storage(
            array=argument(f"{source}_{number}"),
            sizes=[argument(f"size_{number}_{axis}") for axis in range(rank)],
            example=self._shapes[slot],
            is_float=dtype.is_floating_point,
            fixed=self.fixed[slot],
            lanes=argument(f"{source}_lanes_{number}") if width else None,
            width=width,
            row=(env,) if layout.has_rows(slot) else (),
            is_dropped=is_dropped,
        )
        frame = self._step(t) if slot.role in PER_STEP else t
        frame = 0 if slot.role in TIMELESS or slot in layout.transient else frame
        return storage, (0 if storage.row else env * argument(f"stride_{number}")) + frame * storage.frame_size()
