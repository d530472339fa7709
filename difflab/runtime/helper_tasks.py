"""The tasks that surround a launch's stages, and work on frames while those are in the cache.

They copy inputs into the arena and results out of it, clear each frame just before it is filled, and check it just
after. In the backward pass they add the seeds, and clip.
"""

import itertools
import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from difflab.compiler import helper_functions
from difflab.compiler.tasks import Code, Given, Memory, Task, Window
from difflab.program.program import ACTION, PER_STEP, TIMELESS, Slot, is_tangent
from difflab.runtime.arrays import Shaped
from difflab.runtime.layout import HISTORIES, Layout, padded_bytes

# What the gradient of a result is: zeros, one frame for all times and environments, or a tensor of the result's shape.
Seed = Literal["zero", "uniform", "dense"]

_WORTH_PREFETCHING = range(2**10, 2**16)  # values in a frame
_SMALL_FRAME, _SMALL_HISTORY = 2**7, 2**17  # values. Such a history is cleared at once, which saves a call a substep.


class When(NamedTuple):
    """A task runs in each substep that leaves this remainder, or in all if that is -1."""

    divisor: int = 1
    remainder: int = -1


_ALWAYS, _FIRST = When(), When(2**31 - 1, 0)


class _Tensor(NamedTuple):
    """A tensor outside the arena, and how many values lie between its environments and between its frames."""

    key: Hashable
    by_environment: int
    by_frame: int


def before_forward(layout: Layout, idle: Collection[Slot] = ()) -> Iterator[Task]:
    """`idle` scratch is not cleared."""
    reused = {slot: array for slot, array in layout.arrays.items() if slot in layout.transient and is_tangent(slot)}
    yield from map(clear, _joined_frames(reused.values()))
    for slot, array in layout.arrays.items():
        is_input, when = slot in layout.program.input_slots, _when_begun(layout, slot)
        if slot in layout.program.history_slots and slot not in reused and slot not in idle:
            frame = array.memory(_completed_frame(slot))
            values = frame.length * array.shape[1]
            if frame.length <= _SMALL_FRAME and values <= _SMALL_HISTORY and not layout.backend.drops_needless_clears:
                yield clear(array.memory("now")._replace(length=values), _FIRST)
            else:
                yield clear(frame, _ALWAYS if slot.role == "state" else when)
        if is_input and array.key == HISTORIES:
            given = _time_first(("input", slot), layout, array)
            given = given._replace(by_environment=0) if slot in layout.sizes.shared else given
            yield _move("in", layout, array, "now", given, when)


def after_forward(layout: Layout) -> Iterator[Task]:
    for slot, array in layout.arrays.items():
        if slot.role == "state" and array.dtype.is_floating_point:
            limit = math.inf if is_tangent(slot) else Given("limit")
            yield _check(array.memory("now"), limit, _FIRST)
            yield _check(array.memory("next"), limit, when_completed(layout, slot) if is_tangent(slot) else _ALWAYS)
    yield from alarms(layout)
    for slot in layout.results:
        array = layout.arrays[slot]
        result = _time_first(("result", slot), layout, array)
        yield _move("out", layout, array, _completed_frame(slot), result, when_completed(layout, slot))


def alarms(layout: Layout) -> Iterator[Task]:
    for alarm in layout.program.alarms:
        yield _check(layout.arrays[Slot("scratch", alarm.name)].memory("now"), (alarm.capacity or 0) + 0.5)


def before_backward(layout: Layout, gradients: Mapping[Slot, Shaped]) -> Iterator[Task]:
    substeps = layout.program.substeps
    timed = [array for slot, array in gradients.items() if slot.role not in TIMELESS and slot not in layout.transient]
    for is_per_step, arrays in itertools.groupby(timed, lambda array: array.slot.role in PER_STEP):
        for frame in _joined_frames(arrays):
            yield clear(frame, When(substeps, substeps - 1) if is_per_step else _ALWAYS)
    # Steps that may grow index indirectly. With lanes, each index has a whole line of the cache, and most go unused.
    if layout.program.may_grow and layout.backend.wants_prefetching and not layout.lanes:
        scratch = (array.memory("now") for slot, array in layout.arrays.items() if slot.role == "scratch")
        for frame in (frame for frame in scratch if frame.length in _WORTH_PREFETCHING):
            yield _helper(helper_functions.prefetch(frame.type), frame, _ALWAYS, limit=0.0)


def _joined_frames(arrays: Iterable[Shaped]) -> list[Memory]:
    """The frame "now" of each. Neighbours in an arena that have no other frame become one."""
    frames, end = list[Memory](), -1
    for array in arrays:
        frame, is_alone = array.memory("now"), array.shape[:2] == (1, 1)
        if is_alone and array.offset == end and frames[-1].type == frame.type:
            start = frames[-1].window.base
            frames[-1] = frames[-1]._replace(length=(end - start) // array.dtype.itemsize + frame.length)
        else:
            frames.append(frame)
        end = array.offset + padded_bytes(array.shape, array.dtype) if is_alone else -1
    return frames


def add_seed(layout: Layout, gradient: Shaped, seed: Seed, when: When) -> Task:
    key = "seed", gradient.slot
    tensor = _Tensor(key, 0, 0) if seed == "uniform" else _time_first(key, layout, gradient)
    return _move("add", layout, gradient, _completed_frame(gradient.slot), tensor, when)


def after_backward(layout: Layout, gradient: Shaped, is_checked: bool) -> Iterator[Task]:
    """For the gradient of an input."""
    when = _when_begun(layout, gradient.slot)
    if is_checked:
        yield _check(gradient.memory("now"), math.inf, when)
    if gradient.slot.role not in TIMELESS:
        yield _move("out", layout, gradient, "now", _time_first(("found", gradient.slot), layout, gradient), when)


def clipping(
    layout: Layout, gradients: Mapping[Slot, Shaped], asked: Collection[Slot], squares: Shaped, bound: Shaped
) -> tuple[list[Task], list[Task]]:
    """The tasks that measure what a step passes back to its state and action, and those that scale it.

    An input whose gradient is not `asked` for does not count.
    """
    lanes, when = layout.lanes, When(layout.program.substeps, 0)
    sums, has_action = squares.memory("now"), layout.program.is_closed or Slot("action", ACTION) in asked
    states = [slot for slot in gradients if slot.role == "state"]
    measuring = [clear(sums, when), *(clear(gradients[s].memory("now"), _FIRST) for s in states if s not in asked)]
    scaling = []
    for slot in [*states, Slot("action", ACTION)] if has_action else states:
        target, count = gradients[slot].memory("now"), math.prod(gradients[slot].frame)
        arguments: dict[str, float | Memory] = {"target": target, "length": target.length, "count": count}
        arguments |= {"squares": sums, "bound": bound.memory("now")}
        measuring.append(Task(helper_functions.add_squares(target.type, lanes), arguments, count, *when))
        scaling.append(Task(helper_functions.clip(target.type, lanes), arguments, count, *when))
    return measuring, scaling


def when_completed(layout: Layout, slot: Slot) -> When:
    """The substeps that end with a frame of this result."""
    stride = layout.program.substeps * (layout.sizes.every if slot.role == "state" else 1)
    return When(stride, stride - 1)


def _when_begun(layout: Layout, slot: Slot) -> When:
    """The substeps that start with a new frame of this array, other than one that the last substep has left."""
    if slot.role in ("state", *TIMELESS) or slot in layout.transient:
        return _FIRST
    return When(layout.program.substeps, 0) if slot.role in PER_STEP else _ALWAYS


def _completed_frame(slot: Slot) -> str:
    return "next" if slot.role == "state" else "now"


def _time_first(key: Hashable, layout: Layout, array: Shaped) -> _Tensor:
    count = math.prod(array.frame)
    return _Tensor(key, count, count * layout.batch)


def _move(way: str, layout: Layout, array: Shaped, frame: str, tensor: _Tensor, when: When) -> Task:
    """Copy a frame "in" from a tensor or "out" to one, or "add" one to it."""
    target, count, size = array.memory(frame), math.prod(array.frame), array.dtype.itemsize
    window = Window(by_environment=tensor.by_environment * size * (layout.lanes or 1), by_step=tensor.by_frame * size)
    arguments: dict[str, float | Memory] = {
        "target": target,
        "tensor": Memory(tensor.key, target.type, count, window),
        "count": count,
        "stride": tensor.by_environment,
        "batch": layout.batch,
    }
    code, extents = helper_functions.move(way, target.type, layout.lanes), [count, layout.lanes or 1]
    return Task(code, arguments, count, *when, is_helper=not layout.lanes, extents=extents)


def copy(target: Memory, source: Memory, way: Literal["in", "add"] = "in") -> Task:
    """In every substep. Both frames have one layout."""
    arguments: dict[str, float | Memory] = {"target": target, "tensor": source, "count": target.length}
    return Task(helper_functions.move(way, target.type, 0), arguments, target.length, is_helper=True)


def clear(target: Memory, when: When = _ALWAYS) -> Task:
    return _helper(helper_functions.clear(target.type), target, when)


def _check(target: Memory, limit: float | Given, when: When = _ALWAYS) -> Task:
    return _helper(helper_functions.check(target.type), target, when, limit=limit)


def _helper(code: Code, target: Memory, when: When, **numbers: float | Given) -> Task:
    return Task(code, {"target": target, "count": target.length, **numbers}, target.length, *when, is_helper=True)
