"""Compiles and launches consecutive element and bookkeeping stages as one kernel."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from difflab.engine import internals, loops, runtime
from difflab.engine.audit import Accesses, Audit
from difflab.engine.frames import LANES, Context, Frame, Gradients, Storage
from difflab.engine.kernel import Binary, Faults
from difflab.engine.language import ti
from difflab.engine.program import PER_STEP, Slot, Workspace, is_policys, locate
from difflab.engine.stages import Sweep

Mode = Literal["forward", "generated adjoint", "written adjoint"]


@dataclasses.dataclass(frozen=True)
class Layout:
    """All that a kernel depends on, but for the sizes of its vectors. Simulators of any size share it."""

    sweeps: tuple[Sweep, ...]  # without their sizes
    arrays: tuple[tuple[Slot, torch.dtype, int], ...]
    wide: tuple[Slot, ...]
    differentiated: tuple[Slot, ...]
    options: tuple[tuple[str, Hashable], ...]
    dtype: torch.dtype
    has_substeps: bool
    is_cuda: bool
    is_alone: bool  # one fused environment, which is not worth waking a worker thread for
    is_fused: bool
    mode: Mode


class Scene:
    """Turns a kernel's loop indices into calls of stages, while the kernel compiles."""

    def __init__(self, layout: Layout, shapes: Mapping[Slot, tuple[int, ...]], audit: Audit) -> None:
        self._layout, self._shapes, self._audit = layout, shapes, audit
        self.stages = [sweep.stage for sweep in layout.sweeps]
        self.accesses = [Accesses() for _ in layout.sweeps]
        self.fixed: dict[Slot, dict[int, int]] = {slot: {} for slot in shapes}
        # A generated adjoint scatters with atomics: slow on CPU threads, and free in a serial loop.
        self.is_serial = (layout.mode != "forward" or layout.is_alone) and not layout.is_cuda
        self.block = 32 if layout.is_cuda else 1

    @internals.inlined
    def substep(self, start: Any, stop: Any, count: Any) -> Any:
        return stop - 1 - count if self._layout.mode == "written adjoint" else start + count

    @internals.inlined
    def capacity(self, stage: int, axis: int) -> Any:
        return self._audit.argument(f"extent_{stage}_{axis}") if axis < self.stages[stage].rank else 1

    @internals.inlined
    def extent(self, stage: int, axis: int, env: Any, t: Any) -> Any:
        capacity, name = self.capacity(stage, axis), self._layout.sweeps[stage].count
        if self._layout.sweeps[stage].is_control and self._layout.has_substeps:
            return ti.select(t % self._audit.argument("substeps") == 0, capacity, 0)
        if name is None:
            return capacity
        slot = locate(list(self._shapes), "now", name)
        assert slot is not None
        storage, offset = self._places(env, t, 0, "array")[slot]
        count = internals.subscript(storage.array, offset)
        overflow = f"Stage {self.stages[stage].name} has a count '{name}' outside its extent. Raise the extent."
        return self._audit.guard_with(count, capacity + 1, overflow)

    @internals.inlined
    def call(self, number: int, env: Any, t: Any, *indices: Any) -> None:
        layout, stage, argument = self._layout, self.stages[number], self._audit.argument
        sweep, by_hand = layout.sweeps[number], layout.mode == "written adjoint"
        context = Context(
            self._audit, sweep, exclusive=layout.is_fused and layout.mode == "forward", is_adjoint=by_hand
        )
        time = ti.cast(argument("clock") * argument("substeps") + t, float) * argument("dt")
        constants = {
            **dict(layout.options),
            "dt": argument("dt"),
            "time": time,
            "clock": argument("clock") + self._step(t),
        }
        constants |= {name: argument(f"integer_{number}_{name}") for name, _ in sweep.integers}

        def frames(kind: str) -> list[Frame]:
            return [
                Frame(context, name, self._places(env, t, name == "next", kind), known, kind == "gradient")
                for name, known in (("now", {}), ("next", {}), ("p", constants))
            ]

        arguments = [*frames("array"), *indices[: stage.rank], *([Gradients(*frames("gradient"))] if by_hand else [])]
        function = stage.adjoint if by_hand else stage.function
        assert function is not None
        is_generated = stage.kind == "element" and stage.adjoint is None
        with self._audit.inside_stage(self.accesses[number], is_generated, stage.check_indices):
            function(*arguments)

    def _step(self, t: Any) -> Any:
        return t // self._audit.argument("substeps") if self._layout.has_substeps else t

    def _places(self, env: Any, t: Any, ahead: int, kind: str) -> dict[Slot, tuple[Storage, Any]]:
        """Each array, and where this environment's frame starts in it."""
        argument, places = self._audit.argument, {}
        for number, (slot, dtype, rank) in enumerate(self._layout.arrays):
            if kind == "gradient" and not dtype.is_floating_point:
                continue
            sizes = [argument(f"size_{number}_{axis}") for axis in range(rank)]
            lanes = argument(f"lanes_{number}") if slot in self._layout.wide and kind == "array" else None
            array, is_float = argument(f"{kind}_{number}"), dtype.is_floating_point
            storage = Storage(array, sizes, self._shapes[slot], is_float, self.fixed[slot], lanes)
            frame = self._step(t) if slot.role in PER_STEP else 0 if slot.role == "parameter" else t + ahead
            places[slot] = storage, env * argument(f"stride_{number}") + frame * storage.frame_size()
        return places


@dataclasses.dataclass(frozen=True)
class _Variant:
    binary: Binary
    fixed: Mapping[Slot, Mapping[int, int]]
    accesses: list[Accesses]


@functools.lru_cache(maxsize=1024)
def _variants(layout: Layout, started: object) -> list[_Variant]:
    """The kernels compiled so far for a layout: one for each mix of vector sizes."""
    return []


@functools.lru_cache(maxsize=1024)
def _without_sizes(sweep: Sweep) -> Sweep:
    return dataclasses.replace(sweep, extent=(), integers=tuple((name, 0) for name, _ in sweep.integers))


class ElementGroup:
    """Some consecutive stages, bound to the arrays of one run."""

    def __init__(self, sweeps: Sequence[Sweep], workspace: Workspace, faults: Faults, is_fused: bool) -> None:
        self.sweeps, self._workspace, self._faults, self._is_fused = sweeps, workspace, faults, is_fused
        self._shapes = {
            slot: tuple(array.shape[1 if slot.role == "parameter" else 2 :]) for slot, array in workspace.arrays.items()
        }
        self._prepared: dict[Mode, tuple[Layout, dict[str, object], dict[int, Tensor]]] = {}
        self.accesses: list[Accesses] = []

    def forward(self, start: int, stop: int) -> None:
        self.accesses = self._launch("forward", {}, start, stop).accesses

    def backward(self, gradients: Mapping[Slot, Tensor], start: int, stop: int) -> None:
        stages = [sweep.stage for sweep in self.sweeps if sweep.stage.kind == "element"]
        if stages:
            self._launch(
                "generated adjoint" if stages[0].adjoint is None else "written adjoint", gradients, start, stop
            )

    def _launch(self, mode: Mode, gradients: Mapping[Slot, Tensor], start: int, stop: int) -> _Variant:
        if mode not in self._prepared:
            self._prepared[mode] = self._prepare(mode, gradients)
        layout, extras, buffers = self._prepared[mode]
        actions = self._workspace.actions
        with runtime.serving(actions.device) as started:
            known = _variants(layout, started)
            variant = next(filter(self._fits, known), None)
            if variant is None:
                variant = self._compile(layout, extras, buffers)
                known.append(variant)
            variant.binary.launch([None, len(actions), start, stop, *extras.values()], self._faults, buffers)
        return variant

    def _fits(self, variant: _Variant) -> bool:
        return all(
            self._shapes[slot][axis] == size for slot, axes in variant.fixed.items() for axis, size in axes.items()
        )

    def _prepare(
        self, mode: Mode, gradients: Mapping[Slot, Tensor]
    ) -> tuple[Layout, dict[str, object], dict[int, Tensor]]:
        """The kernel's layout, its arguments after the four it declares, and their gradients by position."""
        workspace, program = self._workspace, self._workspace.program
        sweeps = self.sweeps if mode == "forward" else [s for s in reversed(self.sweeps) if s.stage.kind == "element"]
        extras: dict[str, object] = {"dt": float(workspace.dt), "clock": workspace.clock, "substeps": program.substeps}
        # Taichi takes two arguments for two memories. The engine's own stages never mix the views in one loop.
        wide = [slot for slot, shape in self._shapes.items() if is_policys(slot) and shape[1:][-1:] == (LANES,)]
        buffers = {}
        for number, (slot, array) in enumerate(workspace.arrays.items()):
            views = {"array": array.view(-1)} | ({"lanes": array.view(-1, LANES)} if slot in wide else {})
            for kind, view in views.items():
                if mode == "generated adjoint" and slot in gradients:
                    buffers[4 + len(extras)] = gradients[slot]
                extras[f"{kind}_{number}"] = view
            if mode == "written adjoint" and array.is_floating_point():
                gradient = gradients[slot] if slot in gradients else torch.zeros_like(array)
                extras[f"gradient_{number}"] = gradient.view(-1)
            extras[f"stride_{number}"] = math.prod(array.shape[1:]) if array.shape[0] > 1 else 0
            extras |= {f"size_{number}_{axis}": size for axis, size in enumerate(self._shapes[slot])}
        for number, sweep in enumerate(sweeps):
            extras |= {f"extent_{number}_{axis}": size for axis, size in enumerate(sweep.extent)}
            extras |= {f"integer_{number}_{name}": value for name, value in sweep.integers}
        layout = Layout(
            sweeps=tuple(map(_without_sizes, sweeps)),
            arrays=tuple((slot, array.dtype, len(self._shapes[slot])) for slot, array in workspace.arrays.items()),
            wide=tuple(wide),
            differentiated=tuple(
                slot for slot in workspace.arrays if slot in gradients and mode == "generated adjoint"
            ),
            options=program.options,
            dtype=workspace.actions.dtype,
            has_substeps=program.substeps > 1,
            is_cuda=workspace.actions.is_cuda,
            is_alone=self._is_fused and mode == "forward" and len(workspace.actions) == 1,
            is_fused=self._is_fused,
            mode=mode,
        )
        return layout, extras, buffers

    def _compile(self, layout: Layout, extras: Mapping[str, object], buffers: Mapping[int, Tensor]) -> _Variant:
        is_reverse = layout.mode == "generated adjoint"
        audit = Audit([], reverse=is_reverse, check_indices=True, differentiable=False)
        scene = Scene(layout, self._shapes, audit)
        binary = Binary(
            loops.fused if layout.is_fused else loops.stepped,
            [scene, 0, 0, 0],
            extras,
            audit,
            differentiated=list(buffers) if is_reverse else None,
            dtype=layout.dtype,
            # Taichi would otherwise give a batch of under 512 environments to one thread.
            settings={"make_cpu_multithreading_loop": False} if layout.is_fused else {},
        )
        if binary.hazard:
            raise ValueError(binary.hazard)
        return _Variant(binary, {slot: axes for slot, axes in scene.fixed.items() if axes}, scene.accesses)
