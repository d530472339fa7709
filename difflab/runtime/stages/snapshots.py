"""A field that changes after a stage has read it is copied before that stage, and its generated adjoint reads the copy.

If the stage writes the field too, its adjoint replays those writes. It uses a second copy, so it can run again.
"""

import dataclasses
from collections.abc import Callable, Iterable

import torch

from difflab.compiler import helper_functions
from difflab.compiler.tasks import Memory, Task
from difflab.program.program import Scratch, Slot
from difflab.runtime.arrays import FrameType, Shaped
from difflab.runtime.stages.bound_stage import Arrays, BoundStage


def fields(number: int, label: str, type: FrameType, is_replayed: bool) -> list[Scratch]:
    """The scratch that the sweep with this number needs for one field."""
    is_integer, is_double = not type.dtype.is_floating_point, type.dtype == torch.float64
    snapshot = Scratch(_snapshot(number, label).name, type.shape, is_integer, is_double=is_double)
    work = Scratch(_work(label).name, type.shape, is_integer, is_transient=True, is_double=is_double)
    return [snapshot, work] if is_replayed else [snapshot]


def slots(number: int, label: str) -> list[Slot]:
    """Of all that `fields` may give."""
    return [_snapshot(number, label), _work(label)]


def take(stage: BoundStage, number: int, label: str, slot: Slot, arrays: Arrays) -> Task:
    source = arrays[slot, False].memory("next" if label.startswith("next.") else "now")
    return _copy(stage, arrays[_snapshot(number, label), False], source)


def bring_back(
    stage: BoundStage, number: int, labels: Iterable[str], arrays: Arrays
) -> tuple[list[Task], dict[str, Shaped]]:
    """The tasks that come before the adjoint, and the array that it then takes for each field."""
    return _bring_back(stage, number, labels, arrays, _work, _copy)


def field_for_tangents(label: str, type: FrameType, count: int) -> Scratch:
    """On which each of so many tangents replays a stage's writes."""
    work = fields(0, label, type._replace(shape=(count, *type.shape)), is_replayed=True)[-1]
    return dataclasses.replace(work, name=_work_of_tangents(label).name)


def bring_back_for_tangents(
    stage: BoundStage, number: int, labels: Iterable[str], arrays: Arrays
) -> tuple[list[Task], dict[str, Shaped]]:
    """As `bring_back`."""
    return _bring_back(stage, number, labels, arrays, _work_of_tangents, _repeat)


def _bring_back(
    stage: BoundStage,
    number: int,
    labels: Iterable[str],
    arrays: Arrays,
    work_slot: Callable[[str], Slot],
    fill: Callable[[BoundStage, Shaped, Memory], Task],
) -> tuple[list[Task], dict[str, Shaped]]:
    tasks, stand_ins = [], {}
    for label in labels:
        stand_ins[label] = snapshot = arrays[_snapshot(number, label), False]
        if label in stage.footprint.writes:
            stand_ins[label] = arrays[work_slot(label), False]
            tasks.append(fill(stage, stand_ins[label], snapshot.memory("now")))
    return tasks, stand_ins


def _work_of_tangents(label: str) -> Slot:
    return Slot("scratch", f"replays of {label}")


def _snapshot(number: int, label: str) -> Slot:
    return Slot("scratch", f"snapshot of {label} before stage {number}")


def _work(label: str) -> Slot:
    return Slot("scratch", f"replay of {label}")


def _copy(stage: BoundStage, array: Shaped, source: Memory) -> Task:
    target = array.memory("now")
    arguments: dict[str, float | Memory] = {"target": target, "tensor": source, "count": target.length}
    return Task(
        helper_functions.move("in", target.type, 0), arguments, target.length, *stage.schedule(), name="A snapshot"
    )


def _repeat(stage: BoundStage, array: Shaped, source: Memory) -> Task:
    target = array.memory("now")
    arguments: dict[str, float | Memory] = {"target": target, "tensor": source, "count": source.length}
    arguments["copies"] = array.frame[0]
    return Task(helper_functions.repeat(target.type), arguments, target.length, *stage.schedule())
