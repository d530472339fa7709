"""Chooses each task's function: how threads divide its work."""

import math
from collections.abc import Sequence

from difflab.compiler.cuda.functions import function_of
from difflab.compiler.cuda.geometry import threads_for
from difflab.compiler.cuda.sections import Call, touches_of
from difflab.compiler.tasks import Memory, Task

_WORTH_BARRIERS = 64  # times the threads
_LONGEST_RUN = 16  # entries


def calls_of(tasks: Sequence[Task]) -> list[Call]:
    """A helper task takes a frame in the same parts as the stage that wrote it, so that it need not wait for that."""
    calls, parts = list[Call](), dict[Memory, int | None]()
    for number, task in enumerate(tasks, 1):
        if task.is_helper:
            found = (parts.get(own) for own in task.arguments.values() if isinstance(own, Memory))
            run = next((part for part in found if part and part <= _LONGEST_RUN and task.elements % part == 0), 1)
            calls.append(Call(task, function_of(task.code, run=run), number))
        else:
            calls.append(_call_of(task, number))
            written = (touch for touch in touches_of(calls[-1]) if touch.is_written and not touch.has_lanes)
            parts |= {touch.memory: touch.part for touch in written}
    return calls


def _call_of(task: Task, number: int) -> Call:
    """Threads divide its inner loops if far more of them then have work."""
    plain = Call(task, function_of(task.code), number)
    enough = _WORTH_BARRIERS * max(threads_for(plain), 1)
    if task.code.options.across_environments or math.prod(task.extents) < enough:
        return plain
    within = Call(task, function_of(task.code, divides_within=True), number)
    return within if threads_for(within) >= enough else plain
