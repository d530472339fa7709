"""Takes a step again in more substeps, for those environments in which it raised one of its `finer_if` alarms."""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from difflab.errors import SimulationError
from difflab.program.state import State, fields_of, make_state
from difflab.simulation.dynamics import Dynamics
from difflab.simulation.job import Executor, Fields
from difflab.simulation.stage_executor import StageExecutor
from difflab.torch_ops.checkpoint import recomputed

_FACTOR, _MOST_PARTS = 8, 8**4  # into which a substep is divided: at each attempt, and in all
_MOST_BYTES = 2**30  # of one environment's history of such a step


class RefiningExecutor(Executor):
    """Every other step and environment gets the result that it would have had without the alarm."""

    def __init__(self, sim: Dynamics, plain: StageExecutor, alarms: Collection[str]) -> None:
        self._plain, self._alarms, self._variant = plain, alarms, functools.partial(plain.variant, sim)
        self.bytes_per_step, self.holds_until = plain.bytes_per_step, plain.holds_until
        self.policy_weights = plain.policy_weights

    def longest_launch(self, state: State, is_recorded: bool = False) -> int:
        return self._plain.longest_launch(state, is_recorded)

    def step(self, state: State, action: Tensor) -> Fields:
        try:
            return self._plain.step(state, action)
        except SimulationError as error:
            if error.field not in self._alarms:
                raise
        return self._refined_step(state, action, 0, len(action))

    def advance(self, state: State, actions: Tensor, every: int) -> Fields:
        """It ends before the frame in which an alarm is raised, unless that is the first."""
        frames, good = self._attempt(state, actions, every)
        if good == len(actions):
            return frames
        if good >= every:
            return self._plain.advance(state, actions[: good - good % every], every)
        return self._one_frame(state, actions[:every])

    def _attempt(self, state: State, actions: Tensor, every: int) -> tuple[Fields, int]:
        """The frames, or else nothing; and the number of steps before an alarm."""
        try:
            return self._plain.advance(state, actions, every), len(actions)
        except SimulationError as error:
            if error.field not in self._alarms or error.step is None:
                raise
            return {}, error.step - 1 - _clock(state)

    def _one_frame(self, state: State, actions: Tensor) -> Fields:
        taken, done, length = [], 0, len(actions)
        while done < len(actions):
            if length > 0:
                frames, length = self._attempt(state, actions[done : done + length], length)
                if not frames:
                    continue
            else:
                fields = self._refined_step(state, actions[done], 0, actions.shape[1])
                frames, length = {name: field[None] for name, field in fields.items()}, 1
            taken += [frames.pop("actions")] if "actions" in frames else []
            state = make_state({name: field[0] for name, field in frames.items()}, _clock(state) + length)
            done += length
            length = len(actions) - done
        return frames | ({"actions": torch.cat(taken)} if taken else {})

    def _refined_step(self, state: State, action: Tensor, start: int, stop: int, parts: int = 1) -> Fields:
        """For the environments `start..stop`, which are halved until each alarm has one to itself."""
        rows = slice(start, stop)
        group = make_state({name: field[rows] for name, field in fields_of(state).items()}, _clock(state))
        executor = self._variant(group, rows, parts)
        step = functools.partial(executor.step, group, action[rows])
        try:
            if parts > 1 and torch.is_grad_enabled():  # a rollout's checkpoints do not allow for so long a history
                return recomputed(step, [*fields_of(group).values(), action], [])
            return step()
        except SimulationError as error:
            is_finest = parts == _MOST_PARTS or _FACTOR * executor.bytes_per_step > _MOST_BYTES
            if error.field not in self._alarms or (is_finest and stop - start == 1):
                raise _renumbered(error, start) from None
        if stop - start == 1:
            return self._refined_step(state, action, start, stop, _FACTOR * parts)
        middle = (start + stop) // 2
        first, second = (self._refined_step(state, action, *ends) for ends in ((start, middle), (middle, stop)))
        return {name: torch.cat([first[name], second[name]]) for name in first}


def _clock(state: State) -> Any:
    """Also of one whose environments differ in age."""
    return vars(state)["clock"]


def _renumbered(error: SimulationError, start: int) -> SimulationError:
    """For the whole batch, from one for its environments after `start`."""
    if error.environment is None:
        return error
    environment = start + error.environment
    message = str(error).replace(f"environment {error.environment}", f"environment {environment}", 1)
    return SimulationError(message, error.step, environment, error.field)
