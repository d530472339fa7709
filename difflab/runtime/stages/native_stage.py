"""Makes the launcher's task for a traced stage, or for its adjoint."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from difflab.compiler.cpu import functions, machine
from difflab.compiler.cpu.functions import Window
from difflab.compiler.cpu.schedule import Given, Memory, Task
from difflab.compiler.frontend import runtime
from difflab.compiler.ir.nodes import Array
from difflab.program.program import PER_STEP, TIMELESS, Slot
from difflab.program.stages import Sweep
from difflab.runtime.kernels.native_kernel import TYPES, component_axes
from difflab.runtime.stages.dispatch import size_name
from difflab.runtime.stages.stage_tracing import TracedStage, View


class Shaped(NamedTuple):
    """An array of a run or its gradient, but for its address."""

    slot: Slot
    is_gradient: bool
    dtype: torch.dtype
    shape: Sequence[int]  # with the environments and any time first. If it has lanes, those are last.
    lanes: int = 0
    key: Hashable = None  # of the address from which it lies at `offset` bytes
    offset: int = 0

    @property
    def frame(self) -> tuple[int, ...]:
        return tuple(self.shape[1 if self.slot.role in TIMELESS else 2 : -1 if self.lanes else None])

    def memory(self, frame: str) -> Memory:
        """An array that has too few frames for a history uses them over and over."""
        count, frames = math.prod(self.frame) * (self.lanes or 1), 1 if self.slot.role in TIMELESS else self.shape[1]
        size, is_next = count * self.dtype.itemsize, frame == "next"
        window = Window(self.offset + size * is_next, size * frames if self.shape[0] > 1 else 0)
        if self.slot.role == "state" and frames == 2:
            window = window._replace(by_parity=-size if is_next else size)
        elif frames > 1:
            window = window._replace(by_turn=size) if self.slot.role in PER_STEP else window._replace(by_substep=size)
        return Memory(self.key, TYPES[self.dtype], count, window)


def task_of(
    stage: TracedStage,
    sweep: Sweep,
    arrays: Mapping[tuple[Slot, bool], Shaped],
    integers: Mapping[str, int],
    precision: torch.dtype,
    is_adjoint: bool,
) -> Task:
    """`arrays` are by slot and whether they are gradients. `is_adjoint` asks for the generated one."""
    arguments: dict[str, Any] = {"dt": Given("dt"), "clock": Given("clock"), **integers}
    known = [(view.slot, component_axes(arrays[view.slot, False].frame, 2)) for view in stage.views.values()]
    constants = {size_name(slot, axis): n for slot, axes in (*known, *stage.fixed.items()) for axis, n in axes.items()}

    def array(view: View) -> Array:
        shaped = arrays[view.slot, view.is_gradient]
        arguments[view.memory], arguments[flat := f"size of {view.slot}"] = (
            shaped.memory(view.frame),
            math.prod(shaped.frame),
        )
        names = [flat] if view.is_flat else [size_name(view.slot, axis) for axis in range(len(shaped.frame))]
        return Array(view.memory, TYPES[shaped.dtype], tuple(constants.get(n, n) for n in names), shaped.lanes > 0)

    own = {name: array(view) for name, view in stage.views.items()}
    wanted = {name: view for name, view in stage.views.items() if is_adjoint and (view.slot, True) in arrays}
    gradients = {name: array(view._replace(is_gradient=True)) for name, view in wanted.items()}
    width = machine.lanes(TYPES[precision])
    depths = tuple(axis for axis, size in reversed(list(enumerate(sweep.extent))) if size >= width)
    is_across = any(shaped.lanes for shaped in arrays.values())
    options = functions.Options(
        TYPES[precision], is_across, () if is_across else depths, functions.split_depth(sweep.extent)
    )
    substeps = integers["substeps"]
    with runtime.uninterrupted():
        function = functions.of_recording(stage.recording, own, constants, options, gradients if is_adjoint else None)
    return Task(
        function,
        arguments,
        math.prod(sweep.extent),
        substeps,
        -sweep.looks_ahead % substeps if sweep.is_control else -1,
    )
