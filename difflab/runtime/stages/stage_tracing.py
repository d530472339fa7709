"""Traces one stage for difflab's own compiler, unless a tracing from this process or from the cache will serve."""

import dataclasses
import functools
import itertools
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from difflab.compiler import cache
from difflab.compiler.analysis.footprint import Footprint
from difflab.compiler.cpu.functions import TURN
from difflab.compiler.frontend import internals
from difflab.compiler.frontend.audit import Audit, Rules
from difflab.compiler.frontend.fingerprint import fingerprint
from difflab.compiler.frontend.frozen import Frozen
from difflab.compiler.frontend.guards import Fault
from difflab.compiler.frontend.internals.recording import Recorder
from difflab.compiler.frontend.record import Recording
from difflab.program.program import START, TIMELESS, Slot
from difflab.program.stages import GRADIENT
from difflab.runtime.kernels.kernel import Binary
from difflab.runtime.stages import loops
from difflab.runtime.stages.dispatch import Dispatcher, Layout, fits
from difflab.runtime.stages.frames import Finder, Storage


def gradient_type(slot: Slot, dtype: torch.dtype, rank: int) -> torch.dtype:
    """Every element of every step adds to a scalar parameter's gradient, where float32 would stop counting."""
    return torch.float64 if slot.role in TIMELESS and rank == 0 and dtype.is_floating_point else dtype


class View(NamedTuple):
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
    views: Mapping[str, View]
    fixed: Mapping[Slot, Mapping[int, int]]
    used: Mapping[Slot, object]  # the `_kinds` of the arrays that it looked up
    footprint: Footprint
    faults: Sequence[Fault]


class _StageDispatcher(Dispatcher):
    """Each frame of each array is an argument of its own, with the axes that the stage sees."""

    def __init__(self, layout: Layout, shapes: Mapping[Slot, tuple[int, ...]], frozen: Frozen, audit: Audit) -> None:
        super().__init__(layout, shapes, [frozen], audit)
        self._is_exclusive = False  # so that the compiler knows a sum for one
        self.views: dict[str, View] = {}
        self.examples: dict[str, object] = {}
        self.used: set[Slot] = set()

    def _storage(self, env: Any, t: Any, kind: str, frame: str, slot: Slot) -> Storage:
        self.used.add(slot)
        return super()._storage(env, t, kind, frame, slot)

    def _age(self, env: Any, t: Any) -> Any:
        self.used.add(START)  # its absence too
        return super()._age(env, t)

    def _moment(self, env: Any, t: Any, ahead: int, name: str) -> Any:
        self.used.add(Slot("parameter", name))  # which would take its place
        return super()._moment(env, t, ahead, name)

    def _step(self, t: Any) -> Any:
        return self._audit.argument(TURN)

    def _finder(self, env: Any, t: Any, kind: str, frame: str, slot: Slot, sizes: Sequence[Any]) -> Finder:
        dtype, rank = next((dtype, rank) for other, dtype, rank in self._layout.arrays if other == slot)
        dtype = gradient_type(slot, dtype, rank) if kind == "gradient" else dtype

        def find(sizes: Sequence[Any], indices: Sequence[Any], shape: tuple[int, ...]) -> list[Any]:
            view = View(frame, slot, kind == "gradient", len(sizes) != rank)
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
    """For a layout without its arrays: one for each mix of vector sizes and `_kinds`."""
    return []


def traced(
    layout: Layout,
    shapes: Mapping[Slot, tuple[int, ...]],
    integers: Mapping[str, int],
    frozen: Frozen | None,
    started: object,
) -> TracedStage:
    """The layout's one stage, or its written adjoint. `frozen` is None for a first tracing."""
    (sweep,), kinds = layout.sweeps, _kinds(layout)
    bare = dataclasses.replace(
        layout, sweeps=(dataclasses.replace(sweep, solve=None, role=None),), arrays=(), differentiated=()
    )

    def serves(stage: TracedStage, frozen: Frozen | None) -> bool:
        is_alike = all(kinds.get(slot) == kind for slot, kind in stage.used.items())
        return is_alike and fits(stage.fixed, [stage.footprint], shapes, [frozen])

    known = _variants(bare, started)
    if (found := next((variant for variant in known if serves(variant, frozen)), None)) is not None:
        return found
    values = frozen or Frozen()
    function = sweep.stage.adjoint if layout.mode == "written adjoint" else sweep.stage.function

    def pickled() -> cache.Entry:
        return pickle.dumps(_with_frozen(_traced(layout, shapes, integers, values), Frozen())), {}

    if (source := fingerprint(function, dict(layout.options + sweep.constants), values)) is None:
        found = _traced(layout, shapes, integers, values)
    key = [source, _described(bare), internals.front_end_settings()]
    while found is None:  # only a tracing shows which arrays matter, so each that does not serve leads to the next
        kept = pickle.loads(cache.fetch(repr(key), pickled)[0])
        sizes = [
            [n for axis, n in enumerate(shapes.get(slot, ())) if axis in axes] for slot, axes in kept.fixed.items()
        ]
        key += [[kinds.get(slot) for slot in kept.used], sizes]
        found = _with_frozen(kept, values) if serves(kept, None) else None
    values.seal()
    known.append(found)
    return found


def _kinds(layout: Layout) -> dict[Slot, object]:
    differentiated = set(layout.differentiated)
    return {slot: (str(dtype), rank, slot in differentiated) for slot, dtype, rank in layout.arrays}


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
    used = {slot: _kinds(layout).get(slot) for slot in sorted(step.used)}  # None for one that must be absent
    return TracedStage(recorder.recording(), step.views, fixed, used, step.footprints[0], audit.guards.faults)


def traced_for_twins(
    layout: Layout,
    shapes: Mapping[Slot, tuple[int, ...]],
    integers: Mapping[str, int],
    frozen: Frozen | None,
    started: object,
) -> tuple[TracedStage, Mapping[Slot, Slot]]:
    """A stage that is bound to scratch fields just like those that it names needs no tracing of its own.

    Returns a tracing, and the fields that stand in for those that it knows.
    """
    (sweep,), kinds = layout.sweeps, _kinds(layout)
    twins = {Slot("scratch", name): Slot("scratch", meaning) for name, meaning in sweep.aliases}
    are_alike = all(
        one in kinds and other in kinds and (kinds[one], shapes[one]) == (kinds[other], shapes[other])
        for one, other in twins.items()
    )
    in_p = {slot.name for slot in kinds if slot.role != "scratch"}.union(
        dict(layout.options + sweep.constants + sweep.integers)
    )
    are_apart = len({slot.name for slot in (*twins, *twins.values())} - in_p) == 2 * len(twins)
    if twins and are_alike and are_apart and not (sweep.marked or sweep.journaled or sweep.stage.check_indices):
        count = next((name for name, meaning in sweep.aliases if meaning == sweep.count), sweep.count)
        plain = dataclasses.replace(layout, sweeps=(dataclasses.replace(sweep, aliases=(), count=count),))
        if count not in dict(sweep.aliases) or count != sweep.count:
            stage = traced(plain, shapes, integers, frozen, started)
            if stage.used.keys().isdisjoint(twins.values()):
                return dataclasses.replace(stage, footprint=_renamed(stage.footprint, sweep.aliases)), twins
    return traced(layout, shapes, integers, frozen, started), {}


@functools.lru_cache(maxsize=4096)
def _renamed(footprint: Footprint, aliases: tuple[tuple[str, str], ...]) -> Footprint:
    labels = {f"{start}now.{name}": f"{start}now.{meaning}" for name, meaning in aliases for start in ("", GRADIENT)}
    accesses = [dataclasses.replace(a, array=labels.get(a.array, a.array)) for a in footprint.accesses]
    return dataclasses.replace(footprint, accesses=accesses)
