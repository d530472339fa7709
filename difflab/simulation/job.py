"""The checked arguments of a rollout, and the two kinds of thing that can take its steps."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from torch import Tensor

from difflab.program.control import StagedPolicy
from difflab.program.run_parameters import RunParameters
from difflab.program.state import State
from difflab.simulation.dynamics import Dynamics

ExecutorName = Literal["auto", "fused", "stepped"]
Checkpoint = int | Literal["auto"] | None
Fields = dict[str, Tensor]


class Settings(NamedTuple):
    name: ExecutorName = "auto"
    largest_norm: float = math.inf  # `clip`
    over_median: float = math.inf  # `clip_to_median`
    copies: int = 1  # so many environments in a row are one, with several tangents

    @property
    def clipping(self) -> Literal["none", "fixed", "median"]:
        if self.over_median < math.inf:
            return "median"
        return "fixed" if self.largest_norm < math.inf else "none"


@dataclasses.dataclass
class Job:
    sim: Dynamics
    state: State
    steps: int
    values: Mapping[str, Tensor]
    settings: Settings
    every: int
    checkpoint: Checkpoint
    actions: Tensor | None  # (steps, batch, action_size), in an open loop
    policy: Callable[..., Any] | None = None
    goals: Tensor | None = None  # (steps, batch, k)
    observe: Callable[[State], Tensor] | None = None
    memory: Any = None
    until: Callable[[State], Tensor | bool] | None = None
    remembered: RunParameters | None = None  # for the trajectory, and each state that the user's code sees

    @property
    def has_plain_policy(self) -> bool:
        """One with no memory, which sees the simulator's observation. A launch may hold it."""
        return self.policy is not None and self.observe is None and self.memory is None

    @property
    def has_built_in_policy(self) -> bool:
        return isinstance(self.policy, StagedPolicy) and self.policy._plain_layers() is not None

    def kept_clocks(self, steps_taken: int) -> list[int]:
        end = self.state.clock + steps_taken
        return [*range(self.state.clock, end, self.every), end]


class Stepper:
    """Takes the steps of one rollout, one at a time."""

    bytes_per_step: int  # kept for the backward pass
    calls_simulator = False  # so that its own `forward` and its hooks count

    def step(self, state: State, action: Tensor) -> Fields:
        """The next state's fields. One that looks ahead adds their observation."""
        raise NotImplementedError


class Executor(Stepper):
    """Also takes many steps in one launch."""

    policy_weights: Mapping[str, Tensor] | None = None  # if it holds the policy
    holds_until = False

    def longest_launch(self, state: State, is_recorded: bool = False) -> int:
        """In steps. It `is_recorded` if its history is kept for a backward pass."""
        raise NotImplementedError

    def advance(self, state: State, actions: Tensor, every: int) -> Fields:
        """Take a step for each of `actions`. Returns each field after every `every`-th, time first.

        One that holds the policy takes goals in their place, and returns every step's "actions" too. One that holds
        `until` ends with the first of those states for which that is true. If it returns fewer, or none, ask again.
        """
        raise NotImplementedError
