"""Where the arrays of a streamed launch lie, and the chores that surround its stages.

All histories share one block of memory. The launcher copies the inputs into it and the results out of it, clears each
frame just before it is filled, and checks it just after. Gradients keep no history: one or two frames take turns.
A batch of small scenes is laid out in blocks with the environment last, so that environments are lanes.
"""

import functools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch

from difflab.compiler.cpu import chores, machine
from difflab.compiler.cpu.functions import Window
from difflab.compiler.cpu.schedule import Given, Memory, Schedule, Task
from difflab.compiler.frontend import runtime
from difflab.program.program import PER_STEP, TIMELESS, Program, Slot
from difflab.runtime import planning
from difflab.runtime.kernels.native_kernel import TYPES
from difflab.runtime.native_group import Stages, stages_of
from difflab.runtime.stages.native_stage import Shaped
from difflab.runtime.stages.stage_tracing import gradient_type
from difflab.runtime.stages.step_order import Survey

Type = tuple[torch.dtype, torch.Size]

IS_FILLED = 0  # the word of the memory, before its first array, that says whether a launch ran to its end

_LARGEST_BLOCK = 2**18  # values in the frames of one block of environments. More would not stay in the cache.
_LARGEST_SERIAL_BLOCK = 2**22  # where a third of the stages can have no other lanes, which costs more than the cache
_WORTH_WARMING = range(2**10, 2**16)  # values in a frame
_ONCE = 2**31 - 1  # substeps
_ALIGNMENT = 128  # bytes
_NUMBERS = "dt", "clock", "limit"


class _Arena:
    """Hands out the parts of one block of memory."""

    def __init__(self, key: str, lanes: int) -> None:
        self._key, self._lanes, self.size = key, lanes, _ALIGNMENT

    def part(self, slot: Slot, is_gradient: bool, dtype: torch.dtype, shape: Sequence[int]) -> Shaped:
        shape = (*shape, self._lanes) if self._lanes else tuple(shape)
        made = Shaped(slot, is_gradient, dtype, shape, self._lanes, self._key, self.size)
        self.size += math.prod(size or 1 for size in shape) * dtype.itemsize // _ALIGNMENT * _ALIGNMENT + _ALIGNMENT
        return made


class StreamLayout:
    """For inputs of these types. A launch gives `_NUMBERS`, and the addresses of its inputs, results and memory."""

    def __init__(self, program: Program, survey: Survey, inputs: Sequence[Type], every: int, threads: int) -> None:
        self.program, self.survey, self.every, self.threads = program, survey, every, threads
        self.inputs = dict(zip(program.input_slots, inputs, strict=True))
        self.precision, (self.batch, self.steps, _) = inputs[len(program.state)]
        self.substeps, width = self.steps * program.substeps, machine.lanes(TYPES[self.precision])
        values = sum(math.prod(shape[1:]) for _, shape in inputs[: len(program.state)]) + sum(program.kept_sizes)
        serial = sum(sweep.in_order or not sweep.stage.rank for sweep in program.sweeps)
        largest = _LARGEST_SERIAL_BLOCK if 3 * serial >= len(program.sweeps) else _LARGEST_BLOCK
        self.lanes = width if self.batch >= width // 2 and values * width <= largest else 0
        self.rows = -(-self.batch // (self.lanes or 1))
        arena, self.arrays = _Arena("memory", self.lanes), dict[Slot, Shaped]()
        types = program.history_types([inputs[k] for k in range(len(program.advanced))], self.precision, self.steps)
        for slot, (dtype, shape) in zip(program.history_slots, types, strict=True):
            self.arrays[slot] = arena.part(slot, False, dtype, (self.rows, *shape))
        for slot, (dtype, shape) in self.inputs.items():
            if slot not in self.arrays and self.lanes and shape[0] > 1:
                self.arrays[slot] = arena.part(slot, False, dtype, (self.rows, *shape[1:]))
            self.arrays.setdefault(slot, Shaped(slot, False, dtype, shape, key=("input", slot)))
        self.memory_bytes = arena.size
        self.kept = [Slot("state", name) for name in program.advanced] + list(program.reported)
        self.keys = [*_NUMBERS, *(("input", slot) for slot in self.inputs)]

    @functools.cached_property
    def results(self) -> list[tuple[torch.dtype, tuple[int, ...]]]:
        """Time first."""
        frames = [self.steps // (self.every if slot.role == "state" else 1) for slot in self.kept]
        arrays = (self.arrays[slot] for slot in self.kept)
        return [(array.dtype, (n, self.batch, *array.frame)) for n, array in zip(frames, arrays, strict=True)]

    def stages(self, gradients: Sequence[Shaped] | None = None) -> Stages:
        plan, arrays = planning.plan(self.program, "native"), (*self.arrays.values(), *(gradients or ()))
        with runtime.serving(torch.device("cpu")) as started:
            return stages_of(plan, 0, self.program, self.survey.frozen, arrays, gradients is not None, started)

    @functools.cached_property
    def forward(self) -> Schedule:
        before, after, limit = list[Task](), list[Task](), Given("limit")
        for slot, array in self.arrays.items():
            now, when = array.memory("now"), self.start_of(slot)
            if slot in self.inputs and array.key == "memory":
                before.append(self.move("in", array, now, self.outside(("input", slot), array), *when))
            if slot.role == "state":
                before += [chore("check", now, *when, limit=limit)] * array.dtype.is_floating_point
                before.append(chore("clear", following := array.memory("next")))
                after += [chore("check", following, limit=limit)] * array.dtype.is_floating_point
            elif slot not in self.inputs:
                before.append(chore("clear", now, *when))
        after += self.alarms()
        for slot in self.kept:
            array, result = self.arrays[slot], self.in_results(("result", slot), slot)
            after.append(
                self.move(
                    "out", array, array.memory("next" if slot.role == "state" else "now"), result, *self.end_of(slot)
                )
            )
        return self.stages().schedule(
            self.threads, [*self.keys, *(("result", s) for s in self.kept), "memory"], before, after
        )

    def alarms(self) -> list[Task]:
        found = ((self.arrays[Slot("scratch", alarm.name)], alarm.room or 0) for alarm in self.program.alarms)
        return [chore("check", array.memory("now"), limit=room + 0.5) for array, room in found]

    def start_of(self, slot: Slot) -> tuple[int, int]:
        """When an array is filled, as a task's divisor and remainder."""
        if slot.role in ("state", *TIMELESS) or slot in planning.plan_memory(self.program):
            return _ONCE, 0
        return self.program.substeps, 0 if slot.role in PER_STEP else -1

    def end_of(self, slot: Slot) -> tuple[int, int]:
        """When a result is complete."""
        stride = self.program.substeps * (self.every if slot.role == "state" else 1)
        return stride, stride - 1

    def outside(self, key: Hashable, array: Shaped) -> tuple[Hashable, int, int]:
        """An input or its gradient: its key, and how many values lie between its environments and its steps."""
        count = math.prod(array.frame)
        return (key, count * self.steps, count) if array.slot.role == "action" else (key, count, 0)

    def in_results(self, key: Hashable, slot: Slot) -> tuple[Hashable, int, int]:
        count = math.prod(self.arrays[slot].frame)
        return key, count, count * self.batch

    def move(self, way: str, array: Shaped, inside: Memory, outside: tuple[Hashable, int, int], *when: int) -> Task:
        """Copy a frame "in" from a tensor or "out" to one, or "add" one to it."""
        (key, by_environment, by_turn), count, size = outside, math.prod(array.frame), array.dtype.itemsize
        window = Window(by_environment=by_environment * size * (self.lanes or 1), by_turn=by_turn * size)
        arguments: dict[str, Any] = {
            "target": inside,
            "tensor": Memory(key, inside.type, count, window),
            "count": count,
        }
        arguments |= {"stride": by_environment, "batch": self.batch}
        return Task(
            chores.move(way, inside.type, self.lanes), arguments, count, when[0], when[1], is_chore=not self.lanes
        )

    @functools.lru_cache(maxsize=1024)  # noqa: B019  (layouts are cached too)
    def backward(self, wanted: tuple[bool, ...], is_uniform: tuple[bool, ...]) -> "BackwardLayout":
        return BackwardLayout(self, wanted, is_uniform)


class BackwardLayout:
    """A launch also gives the addresses of the seeds, of the `found` gradients and of zeroed memory for the others."""

    def __init__(self, layout: StreamLayout, wanted: Sequence[bool], is_uniform: Sequence[bool]) -> None:
        """A seed that `is_uniform` has one frame for all times and environments."""
        program, arena = layout.program, _Arena("gradients", layout.lanes)
        self.asked = [slot for slot, want in zip(layout.inputs, wanted, strict=True) if want]
        sizes = {slot: math.prod(shape[1:]) for slot, (_, shape) in layout.inputs.items() if slot.role in TIMELESS}
        needed = {*program.history_slots, *planning.prune(program, self.asked, sizes)}
        self.finishes = [entry for entry in program.finishes if entry[0] in self.asked]
        labels = (label for _, sweep, _ in self.finishes for label in layout.survey.written_by(sweep))
        self.whole = {slot for label in labels for slot in layout.arrays if slot.name == label.partition(".")[2]}
        self.arrays: dict[Slot, Shaped] = {}
        self.found: dict[Slot, tuple[torch.dtype, Sequence[int]]] = {}  # of a parameter, for each environment
        for slot, array in layout.arrays.items():
            if slot not in needed or not array.dtype.is_floating_point:
                continue
            frames = array.shape[1] if slot in self.whole else 2 if slot.role == "state" else 1
            shape = layout.rows, *[frames] * (slot.role not in TIMELESS), *array.frame
            dtype = gradient_type(slot, array.dtype, len(array.frame))
            if slot.role in TIMELESS and slot in self.asked:
                shape += (layout.lanes,) * bool(layout.lanes)
                self.arrays[slot] = Shaped(slot, True, dtype, shape, layout.lanes, ("found", slot))
                self.found[slot] = dtype, shape
            else:
                self.arrays[slot] = arena.part(slot, True, dtype, shape)
                self.found |= {slot: layout.inputs[slot]} if slot in self.asked else {}
        self.memory_bytes = arena.size
        layout.survey.check_adjoints()
        self.stages = layout.stages(list(self.arrays.values()))
        keys = [
            *layout.keys,
            *(("seed", s) for s in layout.kept),
            "memory",
            *(("found", s) for s in self.found),
            "gradients",
        ]
        uniform = {slot for slot, is_so in zip(layout.kept, is_uniform, strict=True) if is_so}
        before, after = list(_seeding(layout, self.arrays, uniform)), layout.alarms() * program.has_substitution
        if program.may_grow:  # whose lists are read at computed places, where each miss waits for memory alone
            scratch = (array.memory("now") for slot, array in layout.arrays.items() if slot.role == "scratch")
            before += [chore("warm", frame, limit=0.0) for frame in scratch if frame.length in _WORTH_WARMING]
        for slot in self.found:
            array, when = self.arrays[slot], layout.start_of(slot)
            after.append(chore("check", array.memory("now"), *when, limit=math.inf))
            if slot.role not in TIMELESS:
                after.append(
                    layout.move("out", array, array.memory("now"), layout.outside(("found", slot), array), *when)
                )
        self.schedule = self.stages.schedule(layout.threads, keys, before, after)


def _seeding(layout: StreamLayout, gradients: Mapping[Slot, Shaped], uniform: Collection[Slot]) -> Iterator[Task]:
    substeps = layout.program.substeps
    for slot, array in gradients.items():
        if slot.role not in TIMELESS and slot not in planning.plan_memory(layout.program):
            yield chore("clear", array.memory("now"), substeps, substeps - 1 if slot.role in PER_STEP else -1)
        if slot in layout.kept:
            seed = (("seed", slot), 0, 0) if slot in uniform else layout.in_results(("seed", slot), slot)
            yield layout.move(
                "add", array, array.memory("next" if slot.role == "state" else "now"), seed, *layout.end_of(slot)
            )


def chore(name: str, target: Memory, divisor: int = 1, remainder: int = -1, **more: float | Given) -> Task:
    arguments = {"target": target, "count": target.length, **more}
    return Task(getattr(chores, name)(target.type), arguments, target.length, divisor, remainder, is_chore=True)


layout_of = functools.lru_cache(maxsize=1024)(StreamLayout)
