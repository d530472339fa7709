"""What the episodes of a trainer or an environment have in common, and every call of their task's cost and ending."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.controllers.draws import Parameters
from difflab.controllers.excerpts import Excerpt
from difflab.controllers.physics import Physics
from difflab.controllers.tasks import Task
from difflab.interfaces import states

OnDivergence = Literal["raise", "end"]


class Setting(NamedTuple):
    sim: dl.Simulator
    task: Task
    parameters: Parameters
    observe: Callable[[dl.State], Tensor] | None
    on_divergence: OnDivergence
    memory: Callable[[int], Any] | None = None

    def checked(self) -> "Setting":
        arguments.one_of("on_divergence", self.on_divergence, ("raise", "end"))
        if not hasattr(self.task, "steps") or not hasattr(self.task, "interval"):
            raise TypeError(
                f"{type(self.task).__name__} has no steps. A task's __init__ must call super().__init__(steps)."
            )
        return self

    def check_actions(self) -> None:
        if not self.sim.action_size:
            raise ValueError(f"This {type(self.sim).__name__} takes no actions, so there is nothing to control.")

    def seen(self, state: dl.State, goal: Tensor | None) -> Tensor:
        """The observation, flat, and then the goal."""
        observation = states.observed(self.observe or self.sim.observe, state).flatten(1)
        return observation if goal is None else torch.cat([observation, goal.to(observation)], 1)

    def cost(self, excerpt: Excerpt, goal: Tensor | None, physics: Physics) -> Tensor:
        """(intervals, batch)."""

        def together(sim: dl.Simulator) -> Tensor:
            return self._checked_cost(sim, excerpt, goal, physics)

        def alone(sim: dl.Simulator, row: int) -> Tensor:
            rows = slice(row, row + 1)
            own_goal = None if goal is None else goal[..., rows, :]
            return self._checked_cost(sim, excerpt.of_environment(row), own_goal, physics.of_rows(rows))

        return physics.call(together, alone, _side_by_side)

    def _checked_cost(self, sim: dl.Simulator, excerpt: Excerpt, goal: Tensor | None, physics: Physics) -> Tensor:
        cost, wanted = self.task.cost(sim, excerpt.path(physics), goal), tuple(excerpt.ages[1:].shape)
        if cost.shape != wanted:
            raise ValueError(
                f"{type(self.task).__name__}.cost must have shape (intervals, batch) = {wanted}, "
                f"not {tuple(cost.shape)}."
            )
        return cost

    @property
    def can_end(self) -> bool:
        method = getattr(self.task, "ends_episode", None)
        return method is not None and getattr(method, "__func__", None) is not Task.ends_episode

    @torch.no_grad()
    def ended(self, fields: Mapping[str, Tensor], ages: Tensor, physics: Physics) -> Tensor:
        """For each of some states of the batch, (states, batch), on the CPU."""
        if not self.can_end:
            return torch.zeros_like(ages, dtype=torch.bool)

        def together(sim: dl.Simulator) -> Tensor:
            return self._ended_in(sim, fields, ages, physics.remembered())

        def alone(sim: dl.Simulator, row: int) -> Tensor:
            rows = slice(row, row + 1)
            own = {name: field[:, rows] for name, field in fields.items()}
            return self._ended_in(sim, own, ages[:, rows], physics.of_rows(rows).remembered())

        return physics.call(together, alone, _side_by_side).cpu()

    def _ended_in(
        self, sim: dl.Simulator, fields: Mapping[str, Tensor], ages: Tensor, remembered: states.RunParameters | None
    ) -> Tensor:
        """In one call if `vmap` can follow the task's code, which is then all that the answer depends on."""
        ask = functools.partial(self._checked_ending, sim)

        def ask_of_frame(frame: dict[str, Tensor], age: Tensor) -> Tensor:
            return ask(states.without_clock(frame, age, remembered))

        if len(ages) > 1:
            with contextlib.suppress(Exception):  # if it is the task's own, the calls below raise it again
                detached = {name: field.detach() for name, field in fields.items()}
                found: Tensor = torch.vmap(ask_of_frame, randomness="different")(detached, ages.to(sim.device))
                if found.stride(0):  # or else it came from outside torch, as NumPy's random numbers do
                    return found
        frames = [dict(zip(fields, frame, strict=True)) for frame in zip(*fields.values(), strict=True)]
        each = (states.with_ages(frame, age, remembered) for frame, age in zip(frames, ages, strict=True))
        return torch.stack([states.observed(ask, state) for state in each])

    def _checked_ending(self, sim: dl.Simulator, state: dl.State) -> Tensor:
        found, wanted = self.task.ends_episode(sim, state), (states.batch_of(state),)
        if not isinstance(found, Tensor) or found.dtype != torch.bool or found.shape != wanted:
            given = f"{found.dtype} of shape {tuple(found.shape)}" if isinstance(found, Tensor) else repr(found)
            raise ValueError(
                f"{type(self.task).__name__}.ends_episode must give booleans of shape {wanted}, not {given}."
            )
        return found


def _side_by_side(environments: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(environments), 1)
