"""A simulator and a task as a Gymnasium environment. Needs the extra `gym`.

The observation is the simulator's, then the goal. Actions lie in -1..1. The reward is minus the task's cost, paid
at the end of each of its intervals, and an episode is truncated after the task's steps.
"""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

import difflab as dl
from difflab import arguments
from difflab.controllers.tasks import Task
from difflab.engine.model.quantities import as_tensor
from difflab.engine.model.state import fields_of
from difflab.optimisation import seeded

__all__ = ["Env", "VectorEnv"]

Array = NDArray[Any]
Info = dict[str, Any]


class _Episodes:
    """A batch of episodes that begin and end together."""

    def __init__(self, sim: dl.Simulator, task: Task, batch: int) -> None:
        if not sim.action_size:
            raise ValueError(f"This {type(sim).__name__} takes no actions, so there is nothing to control.")
        self._sim, self._task, self._batch = sim, task, batch
        kind = np.float64 if sim.dtype == torch.float64 else np.float32
        self.observation_space = Box(-sim.limit, sim.limit, (sim.observation_size + task.goal_size,), kind)
        self.action_space = Box(-1, 1, (sim.action_size,), kind)
        self._taken: int | None = None

    @property
    def have_ended(self) -> bool:
        return self._taken == self._task.steps

    @torch.no_grad()
    def reset(self, random: np.random.Generator) -> Array:
        generator = seeded(int(random.integers(2**62)))
        self._state = self._scored = self._task.start(self._sim, self._batch, generator)
        self._goals = self._task.goal(self._sim, self._state, generator)
        self._actions: list[torch.Tensor] = []
        self._taken = 0
        return self._observe(0)

    @torch.no_grad()
    def step(self, actions: Array) -> tuple[Array, Array]:
        """The observations and the rewards."""
        if self._taken is None or self.have_ended:
            raise gymnasium.error.ResetNeeded("No episode is under way. Call reset() first.")
        sim, action = self._sim, as_tensor("action", np.array(actions), self._sim.dtype, self._sim.device).clamp(-1, 1)
        if action.shape != (self._batch, sim.action_size):
            raise ValueError(f"Each environment takes {sim.action_size} numbers. Got shape {tuple(action.shape)}.")
        self._state = sim(self._state, action)
        self._actions.append(action)
        self._taken += 1
        is_due = len(self._actions) == self._task.interval or self.have_ended
        return self._observe(self._taken), self._score(self._taken) if is_due else np.zeros(self._batch)

    def _score(self, taken: int) -> Array:
        ends = self._scored, self._state
        fields = {name: torch.stack([getattr(state, name) for state in ends]) for name in fields_of(self._state)}
        clocks = [state.clock for state in ends]
        goal = None if self._goals is None else self._goals[taken - len(self._actions) : taken]
        cost = self._task.cost(self._sim, dl.Trajectory(fields, clocks, torch.stack(self._actions), None), goal)
        self._scored, self._actions = self._state, []
        return -cost[0].double().cpu().numpy()

    def _observe(self, taken: int) -> Array:
        goal = [] if self._goals is None else [self._goals[min(taken, self._task.steps - 1)]]
        return torch.cat([self._sim.observe(self._state), *goal], dim=1).cpu().numpy()


class Env(gymnasium.Env[Array, Array]):
    def __init__(self, sim: dl.Simulator, task: Task) -> None:
        self._episodes = _Episodes(sim, task, batch=1)
        self.observation_space, self.action_space = self._episodes.observation_space, self._episodes.action_space

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Array, Info]:
        super().reset(seed=seed)
        return self._episodes.reset(self.np_random)[0], {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, Info]:
        observations, rewards = self._episodes.step(np.asarray(action)[None])
        return observations[0], float(rewards[0]), False, self._episodes.have_ended, {}


class VectorEnv(gymnasium.vector.VectorEnv[Array, Array, Array]):
    """`num_envs` environments in one batch. They end together, and the step after that resets them."""

    def __init__(self, sim: dl.Simulator, task: Task, num_envs: int) -> None:
        self.num_envs = arguments.count("num_envs", num_envs)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self._episodes = episodes = _Episodes(sim, task, self.num_envs)
        self.single_observation_space, self.single_action_space = episodes.observation_space, episodes.action_space
        self.observation_space = batch_space(episodes.observation_space, self.num_envs)
        self.action_space = batch_space(episodes.action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Array, Info]:
        if not np.all((options or {}).get("reset_mask", True)):
            raise ValueError("These environments share a clock, and only reset together. Leave reset_mask out.")
        super().reset(seed=seed)
        return self._episodes.reset(self.np_random), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, Info]:
        if self._episodes.have_ended:
            observations, rewards = self._episodes.reset(self.np_random), np.zeros(self.num_envs)
        else:
            observations, rewards = self._episodes.step(actions)
        never = np.zeros(self.num_envs, bool)
        return observations, rewards, never, never | self._episodes.have_ended, {}
