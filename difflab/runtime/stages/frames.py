"""Calls a stage for each of its elements while it is traced, and gives it `now`, `next` and `p`."""

import dataclasses
import functools
from typing import Any

from difflab.compiler.analysis.linear_forms import size_name
from difflab.compiler.frontend import internals
from difflab.compiler.frontend.arrays import ArrayView
from difflab.compiler.frontend.expressions import wrap_value
from difflab.compiler.frontend.statement_nodes import nested_loops
from difflab.compiler.frontend.tracer import Tracer
from difflab.compiler.ir.nodes import INDEX, Array, Fault, Value
from difflab.compiler.passes.guards import guard_index
from difflab.compiler.tasks import STEP, SUBSTEP
from difflab.program.program import RANDOM_KEY, START, missing_field
from difflab.program.stages import GRADIENT, IS_REPEATING, REPETITIONS
from difflab.runtime.stages.names import COUNT, Kind, Names, Signature

# The arguments that every stage may read.
DT, CLOCK, SUBSTEPS, NUMBER, EXTENT = "dt", "clock", "substeps", "stage number", "extent"
RANDOM_KEY_LABEL = f"p.{RANDOM_KEY.name}"


@dataclasses.dataclass
class Uses:
    """What a trace has asked about fields, by their labels. It serves wherever the answers are the same."""

    kinds: dict[str, Kind | str] = dataclasses.field(default_factory=dict)
    sizes: dict[str, dict[int, int]] = dataclasses.field(default_factory=dict)  # of the axes that are loaded as vectors

    def answers(self, names: Names) -> "Uses":
        kinds = {label: names.kind(label) for label in self.kinds}
        shapes = {label: names.shape(label) for label in self.sizes}
        sizes = {label: {a: n for a, n in enumerate(shapes[label]) if a in axes} for label, axes in self.sizes.items()}
        return Uses(kinds, sizes)


class StageCall:
    def __init__(self, tracer: Tracer, names: Names, signature: Signature, uses: Uses) -> None:
        self._tracer, self._builder = tracer, tracer.builder
        self._names, self._signature, self._uses = names, signature, uses
        self._options = dict(signature.options)

    def trace(self) -> None:
        tracer, b, stage = self._tracer, self._builder, self._names.sweep.stage
        tracer.random_keys, tracer.has_atomics = self._random_keys, stage.in_any_order
        for option in self._options.values():
            tracer.outside.watch(option)
        extents = [b.size(size_name(EXTENT, axis)) for axis in range(stage.rank)] or [b.size(1)]
        extents[0] = self._first_extent(extents[0])
        with nested_loops(tracer, [(b.size(0), extent) for extent in extents]) as counters:
            for loop in tracer.scopes.loops:
                loop.is_parallel = True
            arguments = [*self._frames(""), *map(wrap_value, counters[: stage.rank])]
            if self._signature.is_adjoint and stage.adjoint is not None:
                stage.adjoint(*arguments, Gradients(*self._frames(GRADIENT)))
            else:
                stage.function(*arguments)

    def look_up(self, prefix: str, name: str) -> Any:
        """`prefix` is a frame, or its gradient."""
        b, signature, frame = self._builder, self._signature, prefix.removeprefix(GRADIENT)
        if frame == "p" and name in signature.integers:
            return wrap_value(b.size(f"p.{name}"))
        if frame == "p" and name in self._options:
            return self._options[name]
        if frame == "p" and name in signature.time_steps:
            dt = b.argument(DT, signature.precision)
            return wrap_value(b.op("mul", dt, b.cast(b.size(SUBSTEPS), dt.type)) if signature.is_control else dt)
        view, meaning = self._view(f"{prefix}.{name}"), self._names.meaning(name).removeprefix(GRADIENT)
        if view is not None:
            return view
        if frame == "p" and meaning in ("time", "clock", "substep"):
            return wrap_value(self._moment(meaning))
        types = self._names.types
        slots = [slot for slot in types if prefix == frame or types[slot].dtype.is_floating_point]
        self._tracer.refuse(missing_field(slots, frame, meaning))

    def _frames(self, start: str) -> list["Frame"]:
        return [Frame(self, start + frame) for frame in ("now", "next", "p")]

    def _view(self, label: str) -> ArrayView | None:
        kind = self._uses.kinds[label] = self._names.kind(label)
        if not isinstance(kind, Kind):
            return None
        array = Array(label, kind.type, tuple(size_name(label, axis) for axis in range(kind.rank)))
        fixed = self._uses.sizes.setdefault(label, {})
        return ArrayView(self._tracer, array, fixed, functools.partial(self._fix_size, label))

    def _fix_size(self, label: str, axis: int) -> int:
        return self._uses.sizes[label].setdefault(axis, self._names.shape(label)[axis])

    def _load(self, label: str) -> Value | None:
        view = self._view(label)
        return None if view is None else self._builder.load(view.array, [])

    def _first_extent(self, extent: Value) -> Value:
        b, count = self._builder, self._load(COUNT) if self._signature.count_field else None
        if count is not None:
            stage, name = self._names.sweep.stage.name, self._signature.count_field
            fault = Fault(IndexError, f"Stage {stage} has a count '{name}' outside its extent. Raise the extent.")
            extent = b.op("min", guard_index(b, b.cast(count, INDEX), b.op("add", extent, 1), fault), extent)
        is_going = self._load(IS_REPEATING) if self._signature.is_repeated else None
        return extent if is_going is None else b.select(b.op("ne", is_going, 0), extent, 0)

    def _moment(self, name: str) -> Value:
        b, position, ahead = self._builder, self._builder.position, int(self._signature.looks_ahead)
        b.position = None  # the engine's arithmetic needs no guards
        substep, substeps = b.op("add", b.size(SUBSTEP), ahead), b.size(SUBSTEPS)
        if name == "substep":
            moment = b.op("mod", substep, substeps)
        elif name == "clock":
            moment = b.op("add", b.op("add", self._age(), b.size(STEP)), ahead)
        else:
            age, substeps, substep = (b.cast(value, "i64") for value in (self._age(), substeps, substep))
            dt = b.argument(DT, self._signature.precision)
            moment = b.op("mul", b.cast(b.op("add", b.op("mul", age, substeps), substep), dt.type), dt)
        b.position = position
        return moment

    def _age(self) -> Value:
        """The environment's own clock at the start of the launch."""
        b, start = self._builder, self._load(f"p.{START.name}")
        start = self._load(f"now.{START.name}") if start is None else start  # in a launch that restarts environments
        return b.size(CLOCK) if start is None else b.op("sub", b.size(CLOCK), b.cast(start, INDEX))

    def _random_keys(self) -> list[Value]:
        b = self._builder
        substep = b.op(
            "add",
            b.op("mul", b.cast(b.size(CLOCK), "i64"), b.cast(b.size(SUBSTEPS), "i64")),
            b.cast(b.size(SUBSTEP), "i64"),
        )
        keys = [self._load(RANDOM_KEY_LABEL), substep, b.size(NUMBER)]
        keys += [self._load(f"now.{REPETITIONS}")] if self._signature.is_repeated else []
        return [key for key in keys if key is not None]


class Frame(internals.PassedByReference):
    """`now`, `next` or `p`, or the gradients of one of them."""

    def __init__(self, call: StageCall, prefix: str) -> None:
        self._call, self._prefix = call, prefix

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._call.look_up(self._prefix, name)


class Gradients(internals.PassedByReference):
    """`grad`, in a hand-written adjoint."""

    def __init__(self, now: object, next: object, p: object) -> None:
        self.now, self.next, self.p = now, next, p
