"""The plan of a launch: a layout of memory, and the segments of its forward and backward passes.

A plan depends on types and sizes, and on no value or address. Set the logger "difflab" to DEBUG to see each new one.
"""

import functools
import logging
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from difflab.compiler.backend import Backend
from difflab.program.memo import Memo
from difflab.program.program import ACTION, RANDOM_KEY, TANGENT, TIMELESS, Program, Slot, is_policys
from difflab.program.stages import Solving
from difflab.runtime import helper_tasks, segments
from difflab.runtime.arrays import FrameType, Shaped
from difflab.runtime.helper_tasks import Seed, When
from difflab.runtime.layout import GRADIENTS, HISTORIES, GradientLayout, Layout, Sizes
from difflab.runtime.predicate import Predicate
from difflab.runtime.segments import HostTask, Item, Pass
from difflab.runtime.stages.traced_step import Touched, TracedStep

NUMBERS = "dt", "clock", "limit"  # the first words of every launch. Then come the addresses of its inputs.

_SMALL_PARAMETER = 1024  # values

_log = logging.getLogger("difflab")
_Variant = TypeVar("_Variant")


class Options(NamedTuple):
    """What a rollout asks of its launches, besides steps."""

    is_stepped: bool = False
    until: Predicate | None = None
    clipping: Literal["none", "fixed", "median"] = "none"


class Request(NamedTuple):
    """What tells one backward pass of a plan from another."""

    asked: tuple[Slot, ...]  # the inputs whose gradients are wanted
    seeds: tuple[Seed, ...]  # for each result
    keeps_history: bool = False  # of every gradient, and then it does not stop at one that is not finite


def frame_types(program: Program, inputs: Sequence[FrameType]) -> dict[Slot, FrameType]:
    """Of all the program's arrays, from those of its state, its action or goal, and its parameters."""
    types = {RANDOM_KEY: FrameType(torch.int64, ())} if RANDOM_KEY in program.input_slots else {}
    types |= zip(program.input_slots, inputs, strict=False)
    precision = inputs[len(program.state)].dtype
    fields = {Slot("scratch", field.name): field for field in program.scratch}
    fields |= {Slot("signal", signal.name): signal for signal in program.signals}
    fields |= {Slot("action", parameter.name): parameter for parameter in program.varying}
    for slot, field in fields.items():
        floats = torch.float64 if field.is_double else precision
        types[slot] = FrameType(torch.int32 if field.is_integer else floats, field.shape)
    types.setdefault(Slot("action", ACTION), FrameType(precision, (program.action_size,)))
    return types


class Planner:
    """Makes and keeps the plans of a program, for inputs of these types and any number of steps."""

    def __init__(
        self,
        traced: TracedStep,
        inputs: tuple[FrameType, ...],
        batch: int,
        shared: frozenset[Slot],
        options: Options,
        backend: Backend,
    ) -> None:
        self.traced, self.program, self.inputs, self.options = traced, traced.program, inputs, options
        self.batch, self.shared, self.backend, self._memo = batch, shared, backend, Memo()
        self.types = frame_types(self.program, inputs)
        # Torch code works on the arrays themselves, so they need the environment first, and every frame.
        self.may_have_lanes = not (self.program.is_seen_by_torch or options.is_stepped or traced.prints)
        # NVRTC 13.0 has miscompiled such a stage for a warp of lanes. With one thread at work in a warp, it cannot.
        self.may_have_lanes &= backend.has_vectors or not any(sweep.stage.diverges for sweep in self.program.sweeps)

    def variant(self, make: Callable[..., _Variant], *arguments: Hashable) -> _Variant:
        """`make(self, *arguments)`, which is kept for as long as this is."""
        return self._memo.call(make, self, *arguments)

    def plan(self, steps: int, every: int) -> "Plan":
        return self._memo.call(Plan, self, steps, every, self.backend.thread_count())


class Plan:
    """A forward pass also gives the addresses of its results and its arena, and then the numbers of `until`."""

    def __init__(self, planner: Planner, steps: int, every: int, threads: int) -> None:
        traced, options, sizes = planner.traced, planner.options, Sizes(planner.batch, steps, every, planner.shared)
        self.traced, self.program, self.options = traced, planner.program, options
        self.threads = 1 if traced.prints else threads
        self.layout = Layout(self.program, planner.types, sizes, planner.backend, planner.may_have_lanes)
        self.keys: list[Hashable] = [*NUMBERS, *(("input", slot) for slot in self.program.input_slots)]
        self.results = [(self.layout.result_shape(s), self.layout.arrays[s].dtype) for s in self.layout.results]
        self.frames = [(shape[1:], dtype) for shape, dtype in self.results]  # the same, without time
        self._memo, self._passed = Memo(), set[bool]()

    @functools.cached_property
    def forward(self) -> Pass:
        return self._forward_pass(segments.forward_order(self.program))

    @functools.cached_property
    def forward_for_values(self) -> Pass:
        """Without the stages that only change derivatives."""
        order = segments.forward_order(self.program)
        needed = [number for number in order if self.program.sweeps[number].exact_by is None]
        return self.forward if needed == order else self._forward_pass(needed)

    def _forward_pass(self, order: Sequence[int]) -> Pass:
        layout, until = self.layout, self.options.until
        if _log.isEnabledFor(logging.DEBUG):
            transient = ", ".join(sorted(slot.name for slot in layout.transient)) or "nothing"
            _log.debug("Forward: %s. Without history: %s.", segments.described(self.program, order, False), transient)
        items: list[Item] = [
            *helper_tasks.before_forward(layout, self._left_idle_by(order)),
            *self._stage_items(order),
            *helper_tasks.after_forward(layout),
        ]
        keys = [*self.keys, *(("result", slot) for slot in layout.results), HISTORIES]
        if until is not None:  # last, so that any fault in its substep comes first
            items.append(until.task(layout))
            keys += until.keys
        return Pass(items, keys, layout, self.threads, is_backwards=False)

    def _left_idle_by(self, order: Sequence[int]) -> set[Slot]:
        """The scratch that only sweeps outside this order use, and no alarm."""
        if self.program.has_torch_stages:
            return set()
        others = set(segments.forward_order(self.program)) - set(order)
        watched = {Slot("scratch", alarm.name) for alarm in self.program.alarms}
        return self._scratch_of(others) - self._scratch_of(order) - watched

    def _scratch_of(self, numbers: Collection[int]) -> set[Slot]:
        touched = (self.traced.touched_by(number) for number in numbers)
        names = {label.partition(".")[2] for own in touched for label in own.reads | own.writes}
        names |= {count for number in numbers if (count := self.program.sweeps[number].count)}
        return {Slot("scratch", name) for name in names}

    def _stage_items(self, order: Sequence[int]) -> Iterator[Item]:
        return segments.items_of(self.traced, order, self.arrays_with({}), False, self.options.is_stepped)

    def check_forward(self, torch_stages: Mapping[int, Touched], wants_gradient: bool) -> None:
        """Refuse a step whose gradient would be wrong, or that leaves a field unwritten."""
        if torch_stages or wants_gradient not in self._passed:
            self.traced.check_forward(torch_stages, wants_gradient)
            self._passed.add(wants_gradient)

    def backward(self, request: Request) -> "BackwardPlan":
        return self._memo.call(BackwardPlan, self, request)

    def differentiated(self, asked: Sequence[Slot]) -> set[Slot]:
        """The arrays that have gradients in a backward pass."""
        slots = {*self.program.history_slots, *_differentiated_inputs(self.layout, asked)}
        return slots - {Slot("action", name) for name in self.program.without_gradient}

    def adjoint_items(
        self, order: Sequence[int], gradients: Mapping[Slot, Shaped], asked: Collection[Slot]
    ) -> Iterator[Item]:
        return segments.items_of(self.traced, order, self.arrays_with(gradients), True, self.options.is_stepped)

    def solve(self, names: Solving, written: Collection[str]) -> "SolvePlan":
        """`written` has the labels of the float fields that the residual's stages write."""
        return self._memo.call(SolvePlan, self, names, tuple(written))

    def arrays_with(self, gradients: Mapping[Slot, Shaped]) -> dict[tuple[Slot, bool], Shaped]:
        return {(array.slot, array.is_gradient): array for array in (*self.layout.arrays.values(), *gradients.values())}


class BackwardPlan:
    """It also gives the addresses of both arenas, of the seeds that are not zero, and of the `found` gradients."""

    def __init__(self, plan: Plan, request: Request) -> None:
        program, layout, self._plan = plan.program, plan.layout, plan
        self.keeps_history = request.keeps_history or program.is_seen_by_torch or plan.options.is_stepped
        self.asked, self.is_checked = request.asked, False
        self.finishes = [entry for entry in program.finishes if entry[0] in self.asked]
        differentiated = plan.differentiated(self.asked)
        whole = differentiated if self.keeps_history else self._written_for_finishes()
        self.gradients = GradientLayout(plan.traced, layout, differentiated, whole, self.asked)
        self.found = [slot for slot in self.asked if slot in self.gradients.arrays]
        # For clipping: each environment's sum of squares, and the largest norm.
        part = self.gradients.arena.part
        self.squares = part(Slot("parameter", "squares"), True, torch.float64, [layout.rows], layout.lanes)
        self.bound = part(Slot("parameter", "bound"), True, torch.float64, [1], 0)
        seeds = {slot: seed for slot, seed in zip(layout.results, request.seeds, strict=True) if seed != "zero"}
        keys = [*plan.keys, HISTORIES, GRADIENTS, *(("seed", s) for s in seeds), *(("found", s) for s in self.found)]
        self.segments = Pass(self._items(seeds), keys, layout, plan.threads, is_backwards=True)

    def check(
        self, arrays: Mapping[Slot, Tensor], torch_stages: Mapping[int, Touched], torch_adjoints: Mapping[int, Touched]
    ) -> None:
        """Refuse the gradients of a pass that has run. Once is enough, unless that depends on what the pass did."""
        program = self._plan.program
        self._plan.traced.check_backward(arrays, torch_stages, torch_adjoints)
        self.is_checked = not program.is_judged_by_runs

    def _items(self, seeds: Mapping[Slot, Seed]) -> list[Item]:
        plan, gradients = self._plan, self.gradients.arrays
        program, layout, order = plan.program, plan.layout, segments.backward_order(plan.program)
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("Backward: %s.", segments.described(program, order, True))
        of_policy = [n for n in order if program.sweeps[n].is_control and not program.sweeps[n].looks_ahead]
        of_step = [number for number in order if number not in of_policy]
        items: list[Item] = [*helper_tasks.before_backward(layout, gradients)]
        for slot in (slot for slot in seeds if slot in gradients and slot.role != "action"):
            when = helper_tasks.when_completed(layout, slot)
            items.append(helper_tasks.add_seed(layout, gradients[slot], seeds[slot], when))
        items += plan.adjoint_items(of_step, gradients, self.asked)
        if plan.options.clipping != "none":
            measuring, scaling = helper_tasks.clipping(layout, gradients, self.asked, self.squares, self.bound)
            median = [HostTask("median")] if plan.options.clipping == "median" else []
            items += [*measuring, *median, *scaling]
        for slot in (slot for slot in seeds if slot.role == "action"):  # not what the step passes back, so not clipped
            items.append(helper_tasks.add_seed(layout, gradients[slot], seeds[slot], When(program.substeps, 0)))
        items += plan.adjoint_items(of_policy, gradients, self.asked)
        if program.has_substitution:
            items += helper_tasks.alarms(layout)
        for slot in self.found:
            items += helper_tasks.after_backward(layout, gradients[slot], is_checked=not self.keeps_history)
        return items

    def _written_for_finishes(self) -> set[Slot]:
        """A finishing step reads the gradients of what its stage wrote."""
        program, traced = self._plan.program, self._plan.traced
        numbers = (program.sweeps.index(sweep) for _, sweep, _ in self.finishes)
        names = {label.partition(".")[2] for number in numbers for label in traced.touched_by(number).writes}
        return {slot for slot in program.history_slots if slot.name.removeprefix(TANGENT) in names}


class SolvePlan:
    """The stages that an iterated solve's adjoint runs many times. They also give the addresses of two arenas."""

    def __init__(self, plan: Plan, names: Solving, written: tuple[str, ...]) -> None:
        sweeps, layout, keys = plan.program.sweeps, plan.layout, [*plan.keys, HISTORIES, GRADIENTS]
        fields = {names.unknown, names.residual, *(label.partition(".")[2] for label in written)}
        slots = [slot for slot in plan.program.history_slots if slot.name in fields and slot.role != "action"]
        self.probe = GradientLayout(plan.traced, layout, slots, whole=slots)

        def made(numbers: Sequence[int], role: str, gradients: Mapping[Slot, Shaped], is_backwards: bool) -> Pass:
            own = [number for number in numbers if (sweeps[number].solve, sweeps[number].role) == (names, role)]
            items = segments.items_of(plan.traced, own, plan.arrays_with(gradients), is_backwards)
            return Pass(items, keys, layout, plan.threads, is_backwards)

        self.residual_adjoint = made(segments.backward_order(plan.program), "residual", self.probe.arrays, True)
        has_inverse = any((sweep.solve, sweep.role) == (names, "inverse") for sweep in sweeps)
        self.inverse = made(range(len(sweeps)), "inverse", {}, False) if has_inverse else None


def _differentiated_inputs(layout: Layout, asked: Sequence[Slot]) -> set[Slot]:
    """The adjoint work that leads only to other inputs is compiled away.

    Each mix compiles an adjoint of its own, so cheap inputs come along although nobody asked for them.
    """
    sizes = {slot: math.prod(array.frame) for slot, array in layout.arrays.items() if slot.role in TIMELESS}
    physical = [slot for slot in sizes if slot.role == "parameter" and not is_policys(slot)]
    small = [slot for slot in physical if sizes[slot] <= _SMALL_PARAMETER] if set(physical) & set(asked) else []
    kept = {*asked, *small, Slot("action", ACTION)} - {slot for slot, _, _ in layout.program.finishes}
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug("Adjoints leave out: %s.", ", ".join(slot.name for slot in sizes if slot not in kept) or "nothing")
    return kept
