"""Makes the launcher's task for a traced stage, or for its adjoint."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from difflab.compiler.cpu import functions, machine
from difflab.compiler.cpu.schedule import Given, Task
from difflab.compiler.frontend import runtime
from difflab.compiler.ir.nodes import Array
from difflab.program.program import Slot
from difflab.program.stages import Sweep
from difflab.runtime.arrays import Shaped
from difflab.runtime.kernels.native_kernel import TYPES, component_axes
from difflab.runtime.stages.dispatch import size_name
from difflab.runtime.stages.stage_tracing import TracedStage, View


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
