"""Steps a staggered state (see `ages.py`) where Python code may ask for the time as one number."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from difflab.errors import SimulationError
from difflab.program.state import STARTED, NoOneClockError, State, fields_of
from difflab.simulation import ages
from difflab.simulation.job import Fields, Stepper


class StaggeredStepper(Stepper):
    """`together` takes all ages at once, unless it turns out to need one clock.

    `apart` makes a stepper for the plain state of some rows.
    """

    def __init__(self, together: Stepper, apart: Callable[[State, Tensor], Stepper], must_split: bool = False) -> None:
        self._together, self._apart, self._must_split = together, apart, must_split
        self._of_groups: dict[int, Stepper] = {}
        self.bytes_per_step, self.calls_simulator = together.bytes_per_step, together.calls_simulator

    def step(self, state: State, action: Tensor) -> Fields:
        if not self._must_split:
            with contextlib.suppress(NoOneClockError):  # each time: a checkpointed segment must repeat all it does
                return self._together.step(state, action)
        found, places = [], []
        for number, (rows, group) in enumerate(ages.by_age(state)):
            if number not in self._of_groups:
                with torch.autograd.graph.saved_tensors_hooks(_same, _same):  # which hide it from a checkpoint
                    self._of_groups[number] = self._apart(group, rows)
            try:
                found.append(self._of_groups[number].step(group, action.index_select(0, rows)))
            except SimulationError as error:
                if error.environment is not None:
                    error.environment = int(rows[error.environment])
                    error.add_note(f"That is environment {error.environment} of the batch, by its own clock.")
                raise
            places.append(rows)
        fields = {name: ages.in_order([part[name] for part in found], places, 0) for name in found[0]}
        return fields | {STARTED: fields_of(state)[STARTED]}


def _same(tensor: Tensor) -> Tensor:
    return tensor
