"""A simulator and a task as a Gymnasium environment. Needs the extra `gym`.

The observation is the simulator's, then the goal. Actions are clipped to the simulator's range. The reward is minus the
task's cost, paid at the end of each of its intervals. The task may then terminate the episode, which is truncated after
its steps.
"""

import collections
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray
from PIL import ImageOps
from torch import Tensor

import difflab as dl
from difflab import arguments, migration
from difflab.controllers.draws import Parameters
from difflab.controllers.episodes import Episodes
from difflab.controllers.excerpts import ACTIONS, Excerpt
from difflab.controllers.physics import Physics
from difflab.controllers.setting import OnDivergence, Setting
from difflab.controllers.tasks import Task
from difflab.drawing import film
from difflab.interfaces import states
from difflab.interfaces.policies import action_range_of, in_own_range
from difflab.optimisation import seeded
from difflab.quantities import as_tensor

__all__ = ["Env", "VectorEnv"]

_PICTURE = 640, 480
Array = NDArray[Any]
Info = dict[str, Any]
Observe = Callable[[dl.State], Tensor] | None


class _Batch:
    """`Episodes`, a step at a time. Each is scored when its own interval is over."""

    def __init__(self, setting: Setting, size: int) -> None:
        sim, self._setting, self._size = setting.sim, setting.checked(), size
        setting.check_actions()
        kind = np.float64 if sim.dtype == torch.float64 else np.float32
        seen = sim.observation_size if setting.observe is None else setting.seen(sim.initial_state(), None).shape[1]
        self.observation_space = Box(-sim.limit, sim.limit, (seen + setting.task.goal_size,), kind)
        low, high = action_range_of(sim).numpy().astype(kind)
        self.action_space = Box(low, high, dtype=kind)
        self._running: Episodes | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migration.batch_state(state))

    @property
    def episodes(self) -> Episodes:
        if self._running is None:
            raise gymnasium.error.ResetNeeded("No episode is under way. Call reset() first.")
        return self._running

    @torch.no_grad()
    def reset(self, random: np.random.Generator) -> None:
        self._running = Episodes(self._setting, self._size, seeded(int(random.integers(2**62))))
        self._first = self._scored = self._running.cohort.fields
        self._scored_action = self._running.cohort.last_action
        self._given: collections.deque[tuple[Tensor, Tensor | None]] = collections.deque(
            maxlen=self._setting.task.interval
        )

    @torch.no_grad()
    def restart(self, mask: Tensor) -> None:
        self.episodes.restart(mask)
        self._note_scored(mask)

    @torch.no_grad()
    def observations(self) -> Array:
        return self.episodes.seen().cpu().numpy().copy()

    @torch.no_grad()
    def step(self, actions: Array) -> tuple[Array, Array, Array, Array]:
        """The rewards, and which have terminated, been truncated and diverged. Those that were over start again."""
        setting, episodes, before = self._setting, self.episodes, self.episodes.cohort
        action = as_tensor("action", np.array(actions), setting.sim.dtype, setting.sim.device)
        if action.shape != (self._size, setting.sim.action_size):
            raise ValueError(
                f"Each environment takes {setting.sim.action_size} numbers. Got shape {tuple(action.shape)}."
            )
        action = in_own_range(setting.sim, action, is_copy=True)
        action = action.clamp(*action.new_tensor(np.stack([self.action_space.low, self.action_space.high])))
        diverged = episodes.step(action)
        self._given.append((action, before.next_goals(1)))
        cohort, has_moved = episodes.cohort, ~before.is_over & ~diverged
        is_truncated, lengths = has_moved & cohort.is_over, (cohort.taken - 1) % setting.task.interval + 1
        is_due = is_truncated | has_moved & (lengths == setting.task.interval)
        rewards, has_ended = torch.zeros(self._size, dtype=torch.float64, device="cpu"), diverged
        if is_due.any():
            physics, frame = episodes.physics(), {name: field[None] for name, field in cohort.fields.items()}
            for length in lengths[is_due].unique().tolist():
                rewards = torch.where(is_due & (lengths == length), -self._cost(length, physics), rewards)
            has_ended = has_ended | is_due & setting.ended(frame, cohort.clocks[None], physics)[0]
            episodes.cohort = cohort._replace(is_over=cohort.is_over | has_ended)
            self._note_scored(is_due)
        if before.is_over.any():
            self.restart(before.is_over)
        return rewards.numpy(), has_ended.numpy(), is_truncated.numpy(), diverged.numpy()

    def picture(self, environment: int) -> Array:
        """The view takes in the first state of all, so that it does not jump about."""
        now = self.episodes.cohort
        fields = {name: torch.stack([self._first[name], field]) for name, field in now.fields.items()}
        remembered = self.episodes.physics().remembered()
        path = dl.Trajectory(fields, [0, int(now.taken[environment])], torch.empty(0), None, (), remembered)
        *_, picture = film.frames(self._setting.sim, path, environment)
        return np.array(ImageOps.pad(picture.convert("RGB"), _PICTURE, color="white"))

    def _cost(self, length: int, physics: Physics) -> Tensor:
        """Of the last `length` steps, which is right for the environments whose interval that was."""
        end, (actions, goals) = self.episodes.cohort, zip(*list(self._given)[-length:], strict=True)
        fields = {name: torch.stack([self._scored[name], field]) for name, field in end.fields.items()}
        ages, clock = torch.stack([(end.clocks - length).clamp(min=0), end.clocks]), int(end.clocks.max())
        excerpt = Excerpt(fields | {ACTIONS: torch.stack(actions)}, [clock - length, clock], ages, self._scored_action)
        goal = end.as_given(None if goals[0] is None else torch.cat(goals))
        return self._setting.cost(excerpt, goal, physics)[0].double().cpu()

    def _note_scored(self, mask: Tensor) -> None:
        now = self.episodes.cohort
        self._scored = {name: states.chosen(mask, now.fields[name], field) for name, field in self._scored.items()}
        self._scored_action = states.chosen(mask, now.last_action, self._scored_action)


_Episodes = migration.FirstEpisodes  # the name that pickles give it


def _default_batch(sim: dl.Simulator, task: Task, size: int) -> _Batch:
    return _Batch(Setting(sim, task, None, None, "raise"), size)


def _metadata(sim: dl.Simulator, render_mode: str | None) -> Info:
    if render_mode is not None:
        arguments.one_of("render_mode", render_mode, Env.metadata["render_modes"])
    return Env.metadata | {"render_fps": max(round(1 / sim.dt), 1)}


class Env(gymnasium.Env[Array, Array]):
    """`observe`, `parameters` and `on_divergence` are as for `Trainer`.

    An episode that is ended for diverging terminates in its last good state, with `info["diverged"]` true.
    """

    metadata: Info = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        sim: dl.Simulator,
        task: Task,
        *,
        observe: Observe = None,
        parameters: Parameters = None,
        on_divergence: OnDivergence = "raise",
        render_mode: str | None = None,
    ) -> None:
        self._batch = _Batch(Setting(sim, task, parameters, observe, on_divergence), 1)
        self.observation_space, self.action_space = self._batch.observation_space, self._batch.action_space
        self.metadata, self.render_mode = _metadata(sim, render_mode), render_mode

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migration.environment_state(state, _default_batch))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Array, Info]:
        super().reset(seed=seed)
        self._batch.reset(self.np_random)
        return self._batch.observations()[0], {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, Info]:
        if self._batch.episodes.cohort.is_over.any():
            raise gymnasium.error.ResetNeeded("The episode is over. Call reset() first.")
        reward, terminated, truncated, diverged = (part.item() for part in self._batch.step(np.asarray(action)[None]))
        return self._batch.observations()[0], reward, terminated, truncated, {"diverged": True} if diverged else {}

    def render(self) -> Any:
        """As `dl.film` draws the state: (480, 640, 3) bytes, if `render_mode` is "rgb_array"."""
        return None if self.render_mode is None else self._batch.picture(0)


class VectorEnv(gymnasium.vector.VectorEnv[Array, Array, Array]):
    """`num_envs` of `Env` in one batch. The step after an environment's last ignores its action, and resets it."""

    def __init__(
        self,
        sim: dl.Simulator,
        task: Task,
        num_envs: int,
        *,
        observe: Observe = None,
        parameters: Parameters = None,
        on_divergence: OnDivergence = "raise",
        render_mode: str | None = None,
    ) -> None:
        self.num_envs, self.render_mode = arguments.count("num_envs", num_envs), render_mode
        self.metadata = _metadata(sim, render_mode) | {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self._batch = batch = _Batch(Setting(sim, task, parameters, observe, on_divergence), self.num_envs)
        self.single_observation_space, self.single_action_space = batch.observation_space, batch.action_space
        self.observation_space = batch_space(batch.observation_space, self.num_envs)
        self.action_space = batch_space(batch.action_space, self.num_envs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migration.environment_state(state, _default_batch))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Array, Info]:
        """`options["reset_mask"]` chooses some environments, and the others go on."""
        mask = np.asarray((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        if mask.dtype != bool or (mask.shape != (self.num_envs,) and not mask.all()):
            raise ValueError(f"reset_mask must be {self.num_envs} booleans, not {mask.dtype} of shape {mask.shape}.")
        if seed is not None and not mask.all():
            raise ValueError("A seed decides the episodes of all environments. Leave out either it or reset_mask.")
        super().reset(seed=seed)
        if mask.all():
            self._batch.reset(self.np_random)
        else:
            self._batch.restart(torch.tensor(mask, device="cpu"))
        return self._batch.observations(), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, Info]:
        rewards, terminated, truncated, diverged = self._batch.step(actions)
        info = {"diverged": diverged, "_diverged": diverged.copy()} if diverged.any() else {}
        return self._batch.observations(), rewards, terminated, truncated, info

    def render(self) -> Any:
        return None if self.render_mode is None else tuple(map(self._batch.picture, range(self.num_envs)))
