"""Advances a staggered state: see `ages.py`."""

import contextlib
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from difflab.errors import SimulationError
from difflab.program.state import STARTED, NoOneClockError, State, fields_of, make_state
from difflab.simulation import ages
from difflab.simulation.executors.executors import Executor

Frames = dict[str, Tensor]


class StaggeredExecutor(Executor):
    """`together` takes all ages at once, from a state without `STARTED`, unless it turns out to need one clock.

    `apart` makes an executor for the plain state of some rows.
    """

    def __init__(self, together: Executor, apart: Callable[[State, Tensor], Executor], must_part: bool = False) -> None:
        self._together, self._apart, self._must_part = together, apart, must_part
        self._of_groups: dict[int, Executor] = {}
        self.bytes_per_step, self.longest_launch = together.bytes_per_step, together.longest_launch
        self.stops_itself = together.stops_itself

    def advance(self, state: State, actions: Tensor, every: int) -> Frames:
        frames = self._run(state, actions, 1, lambda executor, start, given: executor.advance(start, given, every))
        return frames | {STARTED: fields_of(state)[STARTED].expand(len(next(iter(frames.values()))), -1)}

    def step(self, state: State, action: Tensor) -> Frames:
        fields = self._run(state, action, 0, lambda executor, start, given: executor.step(start, given))
        return fields | {STARTED: fields_of(state)[STARTED]}

    def _run(
        self, state: State, actions: Tensor, axis: int, run: Callable[[Executor, State, Tensor], Frames]
    ) -> Frames:
        """`axis` is the batch's, in the actions and the results."""
        if not self._must_part:
            with contextlib.suppress(NoOneClockError):  # each time: a checkpointed segment must repeat all it does
                return run(self._together, make_state(ages.own_fields(state), int(vars(state)["clock"])), actions)
        found, places = [], []
        for number, (rows, group) in enumerate(ages.by_age(state)):
            if number not in self._of_groups:
                with torch.autograd.graph.saved_tensors_hooks(_same, _same):  # which hide it from a checkpoint
                    self._of_groups[number] = self._apart(group, rows)
            try:
                found.append(run(self._of_groups[number], group, actions.index_select(axis, rows)))
            except SimulationError as error:
                if error.environment is not None:
                    error.environment = int(rows[error.environment])
                    error.add_note(f"That is environment {error.environment} of the batch, by its own clock.")
                raise
            places.append(rows)
        return {name: ages.in_order([part[name] for part in found], places, axis) for name in found[0]}


def _same(tensor: Tensor) -> Tensor:
    return tensor


def rows_of(arrays: Mapping[str, Tensor], rows: Tensor | slice) -> dict[str, Tensor]:
    """Each has a leading axis of 1 or the batch."""
    return {name: array if len(array) == 1 else array[rows] for name, array in arrays.items()}
