"""Traces one stage for difflab's own compiler, and makes the launcher's task for it or for its adjoint."""

import dataclasses
import functools
import itertools
import math
import pickle
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from difflab.engine.backend import internals, runtime
from difflab.engine.backend.analysis.audit import Audit, Rules
from difflab.engine.backend.analysis.fingerprint import fingerprint
from difflab.engine.backend.analysis.footprint import Footprint
from difflab.engine.backend.analysis.frozen import Frozen
from difflab.engine.backend.analysis.guards import Fault
from difflab.engine.backend.internals.recording import Recorder
from difflab.engine.backend.kernel import Binary
from difflab.engine.backend.native import cache, functions, machine
from difflab.engine.backend.native.functions import TURN, Window
from difflab.engine.backend.native.ir import Array
from difflab.engine.backend.native.schedule import Given, Memory, Task
from difflab.engine.backend.native_kernel import TYPES, component_axes
from difflab.engine.backend.record import Recording
from difflab.engine.codegen import loops
from difflab.engine.codegen.dispatch import Dispatcher, Layout, fits, size_name
from difflab.engine.codegen.frames import GRADIENT, Finder
from difflab.engine.model.program import PER_STEP, TIMELESS, Slot
from difflab.engine.model.stages import Sweep


def gradient_type(slot: Slot, dtype: torch.dtype, rank: int) -> torch.dtype:
    """Every element of every step adds to a scalar parameter's gradient, where float32 would stop counting."""
    return torch.float64 if slot.role in TIMELESS and rank == 0 and dtype.is_floating_point else dtype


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


class _View(NamedTuple):
    """What an array argument of a stage stands for."""

    frame: str
    slot: Slot
    is_gradient: bool
    is_flat: bool

    @property
    def memory(self) -> str:
        return f"{GRADIENT * self.is_gradient}{self.frame}.{self.slot.name}"


@dataclasses.dataclass(frozen=True, eq=False)
class TracedStage:
    recording: Recording
    views: Mapping[str, _View]
    fixed: Mapping[Slot, Mapping[int, int]]
    footprint: Footprint
    faults: Sequence[Fault]


class _StageDispatcher(Dispatcher):
    """Each frame of each array is an argument of its own, with the axes that the stage sees."""

    def __init__(self, layout: Layout, shapes: Mapping[Slot, tuple[int, ...]], frozen: Frozen, audit: Audit) -> None:
        super().__init__(layout, shapes, [frozen], audit)
        self._is_exclusive = False  # so that the compiler knows a sum for one
        self.views: dict[str, _View] = {}
        self.examples: dict[str, object] = {}

    def _step(self, t: Any) -> Any:
        return self._audit.argument(TURN)

    def _finder(self, env: Any, t: Any, kind: str, frame: str, slot: Slot, sizes: Sequence[Any]) -> Finder:
        dtype, rank = next((dtype, rank) for other, dtype, rank in self._layout.arrays if other == slot)
        dtype = gradient_type(slot, dtype, rank) if kind == "gradient" else dtype

        def find(sizes: Sequence[Any], indices: Sequence[Any], shape: tuple[int, ...]) -> list[Any]:
            view = _View(frame, slot, kind == "gradient", len(sizes) != rank)
            self.views[name := view.memory + ".flat" * view.is_flat] = view
            self.examples.setdefault(name, _example(dtype, len(sizes)))
            array = self._audit.argument(name)
            return [internals.subscript(array, *indices, *rest) for rest in itertools.product(*map(range, shape))]

        return find


@functools.cache
def _example(dtype: torch.dtype, rank: int) -> torch.Tensor:
    return torch.empty([0] * rank, dtype=dtype, device="cpu")


@functools.lru_cache(maxsize=4096)
def _variants(layout: Layout, started: object) -> list[TracedStage]:
    """One for each mix of vector sizes."""
    return []


def traced(
    layout: Layout,
    shapes: Mapping[Slot, tuple[int, ...]],
    integers: Mapping[str, int],
    frozen: Frozen | None,
    started: object,
) -> TracedStage:
    """The layout's one stage, or its written adjoint. `frozen` is None for a first tracing."""
    known = _variants(layout, started)
    for variant in known:
        if fits(variant.fixed, [variant.footprint], shapes, [frozen]):
            return variant
    frozen, (sweep,) = frozen or Frozen(), layout.sweeps
    function = sweep.stage.adjoint if layout.mode == "written adjoint" else sweep.stage.function

    def pickled() -> cache.Entry:
        return pickle.dumps(_with_frozen(_traced(layout, shapes, integers, frozen), Frozen())), {}

    if (source := fingerprint(function, dict(layout.options + sweep.constants), frozen)) is None:
        known.append(_traced(layout, shapes, integers, frozen))
    else:
        kept, _ = cache.fetch(repr((source, _described(layout), shapes, internals.front_end_settings())), pickled)
        known.append(_with_frozen(pickle.loads(kept), frozen))
    frozen.seal()
    return known[-1]


def _described(layout: Layout) -> object:
    """All of it but the stage's function and its options."""
    (sweep,) = layout.sweeps
    stage = {
        name: getattr(sweep.stage, name)
        for name in ("name", "kind", "rank", "check_indices", "check_order", "is_generated")
    }
    fields = {name: sorted(value) if isinstance(value, frozenset) else value for name, value in vars(sweep).items()}
    return fields | {"stage": stage, "constants": ()}, dataclasses.replace(layout, sweeps=(), options=())


def _with_frozen(stage: TracedStage, frozen: Frozen) -> TracedStage:
    return dataclasses.replace(stage, footprint=dataclasses.replace(stage.footprint, frozen=frozen))


def _traced(
    layout: Layout, shapes: Mapping[Slot, tuple[int, ...]], integers: Mapping[str, int], frozen: Frozen
) -> TracedStage:
    audit, recorder = Audit(reverse=False, rules=Rules()), Recorder()
    step = _StageDispatcher(layout, shapes, frozen, audit)
    step.examples |= {"dt": 0.0, "clock": 0, TURN: 0, **integers}
    Binary(
        loops.single,
        [step, 0],
        step.examples,
        audit,
        differentiated=None,
        dtype=layout.dtype,
        settings={},
        name=f"stage {layout.sweeps[0].stage.name}",
        recorder=recorder,
    )
    fixed = {slot: axes for slot, axes in step.fixed.items() if axes}
    return TracedStage(recorder.recording(), step.views, fixed, step.footprints[0], audit.guards.faults)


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

    def array(view: _View) -> Array:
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
