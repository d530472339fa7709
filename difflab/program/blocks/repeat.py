"""`dl.Repeat`: bookkeeping stages that run again and again inside a step, as an iterative solver's do."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from difflab import arguments
from difflab.program.program import integers, transient
from difflab.program.stages import IS_REPEATING, REPETITIONS, Frame, Stage, Sweep, bookkeeping
from difflab.program.step import Block, Step


class Repeat(Block):
    """Iterates bookkeeping stages until one of them sets a flag. Each environment stops by itself.

    A loop inside one stage has one thread and no lanes. Here every stage has its own, and the step is still one launch.

    Args:
        stages: One iteration.
        until: Names the flag, an integer field of shape () that this block declares, and clears at the start.
        most: After so many iterations without it, `SimulationError` is raised.
        alarm: What that error should say.
    """

    def __init__(self, stages: Sequence[Sweep | Stage], *, until: str, most: int = 100, alarm: str = "") -> None:
        sweeps = [entry.over() if isinstance(entry, Stage) else entry for entry in stages]
        for sweep in sweeps:
            if not isinstance(sweep, Sweep) or sweep.stage.kind != "bookkeeping":
                what = sweep.stage.name if isinstance(sweep, Sweep) else f"A {type(sweep).__name__}"
                raise TypeError(
                    f"{what} cannot be repeated: a Repeat holds only @dl.bookkeeping stages, which have no gradient. "
                    "For the gradient of what they find, put the Repeat in a Solve."
                )
        if not sweeps or not isinstance(until, str):
            raise ValueError("A Repeat needs at least one stage, and in until= the name of the flag that ends it.")
        most, self._until, self._is_overdue = arguments.count("most", most), until, f"{until}_is_overdue"
        self._alarm = alarm or f"'{until}' was not set in time. Raise its Repeat's most=, or ask for less accuracy."
        sweeps.append(_end_round.bind(is_done=until, is_overdue=self._is_overdue, most_rounds=most))
        self._sweeps = [_begin.bind(is_done=until), *(dataclasses.replace(s, is_repeated=True) for s in sweeps)]

    def _step(self, shapes: Mapping[str, Sequence[Any]], state: Mapping[str, Sequence[int]]) -> Step:
        flags = dict.fromkeys([self._until, IS_REPEATING, REPETITIONS], transient(integers()))
        return Step(
            self._sweeps,
            scratch={**flags, self._is_overdue: integers()},
            alarms={self._is_overdue: (self._alarm, self._until)},
        )


@bookkeeping(check_indices=False)
def _begin(now: Frame, next: Frame, p: Frame) -> None:
    now.is_done, now.repeat_rounds, now.repeat_is_going = 0, 0, 1


@bookkeeping(check_indices=False)
def _end_round(now: Frame, next: Frame, p: Frame) -> None:
    now.repeat_rounds += 1
    if now.is_done != 0:
        now.repeat_is_going = 0
    elif now.repeat_rounds >= p.most_rounds:
        now.repeat_is_going, now.is_overdue = 0, 1
