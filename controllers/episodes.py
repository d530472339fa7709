"""A batch of episodes, each of which ends and starts again alone."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

import difflab as dl
from difflab import migration
from difflab.controllers.cohort import Cohort, Rows, each_tensor, joined
from difflab.controllers.draws import Draws
from difflab.controllers.exploring import Exploring
from difflab.controllers.ledger import Counts
from difflab.controllers.physics import Physics
from difflab.controllers.playing import Player
from difflab.controllers.setting import Setting
from difflab.controllers.tasks import Task
from difflab.controllers.window import Window
from difflab.interfaces import states
from difflab.torch_internals import pytree

_Result = TypeVar("_Result")


class Played(NamedTuple):
    rows: Tensor  # the environments that did not diverge, and are in the rest
    cost: Tensor  # (intervals, rows)
    windows: list[Window]  # a short last interval has one of its own, if episodes may end before it


class Episodes:
    """An episode that is over keeps its last state until more steps are asked for."""

    def __init__(self, setting: Setting, batch: int, generator: torch.Generator, part: slice | None = None) -> None:
        self._setting, self._part = setting, part or slice(0, batch)
        self._draws = Draws(setting.sim, setting.task, setting.parameters, batch, self._part, generator)
        self._rows = torch.arange(self._part.stop - self._part.start, device="cpu")
        self.key = 0  # of the next draw. It counts steps, which are the same in every process.
        self.cohort, self._is_fresh = self._fresh(0), True
        self.diverged, self.cause = 0, ""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migration.episodes_state(state))

    def are_of(self, sim: dl.Simulator, task: Task) -> bool:
        return self._setting.sim is sim and self._setting.task is task

    def physics(self) -> Physics:
        """Of the episodes that are under way."""
        return self._draws.physics(self._draws.fixed_values() | self.cohort.values)

    def run(self, policy: Callable[..., Any], steps: int, **keywords: Any) -> Played:
        """Take these steps in every environment but those that diverge, with `keywords` for `rollout`.

        No gradient reaches an earlier call.
        """
        setting, first_key, is_careful = self._setting, self.key, False
        if not self._is_fresh:
            self._cut()
        self._is_fresh, shared = False, self._draws.physics(self._draws.fixed_values())
        keywords = {"policy": policy, "observe": setting.observe} | keywords
        is_exploring = isinstance(policy, Exploring)
        short = steps % setting.task.interval if setting.can_end else 0

        def play_window(cohort: Cohort, rows: Tensor, key: int, length: int) -> tuple[Window, Cohort]:
            nonlocal is_careful
            physics = shared.of_rows(rows)
            player = Player(
                setting,
                self._mapper,
                cohort,
                length,
                lambda n, count: self._fresh(key + n, rows, count),
                physics,
                keywords,
            )
            try:
                return player.play(key, self._ends[rows.numpy()], is_exploring, is_careful)
            except Exception:
                if not player.has_run_on:
                    raise
            is_careful = True  # the error may have come from a step that belongs to no episode
            return play_window(cohort, rows, key, length)

        def play(cohort: Cohort, rows: Tensor) -> tuple[Cohort, Played]:
            windows, costs = [], []
            for key, length in ((first_key, steps - short), (first_key + steps - short, short)):
                if length:
                    window, cohort = play_window(self._restarted(cohort, cohort.is_over, rows, key), rows, key, length)
                    windows.append(window)
                    costs.append(window.cost(Exploring.OWN_EXTRAS * is_exploring))
            return cohort, Played(rows, torch.cat(costs), windows)

        self.key += steps
        _, played = self._surviving(play, self._rows)
        if played is None:
            raise dl.SimulationError(f"Every environment diverged. {self.cause}")
        if setting.can_end:
            self._ends[played.rows.numpy()] += sum(window.ends for window in played.windows)
        return played

    def step(self, actions: Tensor) -> Tensor:
        """One step in each episode that is not over, without asking the task. Returns which have diverged."""
        fixed, before = self._draws.fixed_values(), self.cohort.is_over

        def play(cohort: Cohort, rows: Tensor) -> tuple[Cohort, None]:
            values = states.rows_of(fixed, rows) | cohort.values or None
            path = dl.rollout(self._setting.sim, cohort.state(), 1, actions=actions[None, rows], parameters=values)
            return cohort.after(path, cohort.is_over), None

        self.key += 1
        return (~before).index_fill(0, self._surviving(play, self._rows[~before])[0], False)

    def seen(self) -> Tensor:
        """What a policy would see next."""
        goals = self.cohort.next_goals(1)
        return self._setting.seen(self.cohort.state(self.physics().remembered()), None if goals is None else goals[0])

    def restart(self, mask: Tensor) -> None:
        self.key += 1
        self.cohort = self._restarted(self.cohort, mask, self._rows, self.key)

    def snapshot(self) -> dict[str, Any]:
        """All that cannot be drawn again."""
        cohort = self.cohort._replace(goals=None, values={}, memory=pytree.tree_leaves(self.cohort.memory))
        kept = pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), cohort._asdict())
        return {"cohort": kept, "key": self.key, "diverged": self.diverged}

    def restore(self, snapshots: Sequence[Mapping[str, Any]]) -> None:
        """From those of all processes, in order. There may have been another number of them."""
        layout, sim = pytree.tree_structure(self.cohort.memory), self._setting.sim
        parts = [migration.with_last_action(Cohort(**snapshot["cohort"]), sim) for snapshot in snapshots]
        parts = [part._replace(memory=pytree.tree_unflatten(part.memory, layout)) for part in parts]
        cohort = self._mapper.mapped(lambda *rows: torch.cat(rows)[self._part], *parts)
        self.cohort = cohort._replace(goals=self.cohort.goals, values=self.cohort.values)
        self._convert(lambda tensor: tensor.to(sim.device))
        self.key, self._is_fresh = snapshots[0]["key"], False
        self.diverged = sum(snapshot["diverged"] for snapshot in snapshots) * (self._part.start == 0)
        self._draw_again()

    @functools.cached_property
    def _ends(self) -> Counts:
        """Of each environment so far, which only tell how long a launch should be."""
        return np.zeros(len(self._rows), np.int64)

    @functools.cached_property
    def _mapper(self) -> Rows:
        return Rows(self._setting.memory)

    def _surviving(
        self, play: Callable[[Cohort, Tensor], tuple[Cohort, _Result]], rows: Tensor
    ) -> tuple[Tensor, _Result | None]:
        """Plays these rows, and again without each that diverges: then nothing of it is in the others' graph."""
        while len(rows):
            is_whole = len(rows) == len(self._rows)
            try:
                cohort, result = play(self.cohort if is_whole else self._mapper.taken(self.cohort, rows), rows)
            except dl.SimulationError as error:
                if self._setting.on_divergence == "raise" or error.environment is None:
                    raise
                failed = rows[error.environment]
                self.cohort = self.cohort._replace(is_over=self.cohort.is_over.index_fill(0, failed, True))
                rows, self.diverged, self.cause = rows[rows != failed], self.diverged + 1, str(error)
                continue
            self.cohort = (
                cohort if is_whole else self._mapper.mapped(functools.partial(_put, rows), self.cohort, cohort)
            )
            return rows, result
        return rows, None

    def _fresh(self, key: int, rows: Tensor | None = None, count: int = 1) -> Cohort:
        """The environments of so many draws in turn, from `key` on."""
        with torch.enable_grad():  # so that `_cut` can tell what depends on learned weights
            draws = [self._draws[key + n] for n in range(count)]
        setting, batch, first = self._setting, len(self._rows), draws[0]
        fields = {name: joined(*(getattr(one.start, name) for one in draws)) for name in states.own_fields(first.start)}
        goals = None if first.goals is None else joined(*(one.goals for one in draws))
        values = {name: joined(*(one.values[name] for one in draws)) for name in first.values}
        keys = torch.arange(count * batch, device="cpu") // batch + key
        clocks, none = joined(*(dl.age(one.start) for one in draws)).cpu().long(), torch.zeros_like(keys)
        memory = setting.memory and setting.memory(batch)
        if setting.memory and count > 1:
            memory = self._mapper.mapped_memory(joined, memory, *(setting.memory(batch) for _ in draws[1:]))
        no_action = setting.sim._example.new_full((len(keys), setting.sim._step_sizes(first.start).action), math.nan)
        cohort = Cohort(
            fields, clocks, none, none + setting.task.steps, keys, none.bool(), goals, values, memory, no_action
        )
        if rows is None or len(rows) == batch:
            return cohort
        return self._mapper.taken(cohort, (rows + batch * torch.arange(count, device="cpu")[:, None]).flatten())

    def _restarted(self, cohort: Cohort, mask: Tensor, rows: Tensor, key: int) -> Cohort:
        if not mask.any():
            return cohort
        fresh = self._fresh(key, rows)
        return fresh if mask.all() else self._mapper.chosen(mask, fresh, cohort)

    def _cut(self) -> None:
        """A backward pass has freed the graph, and a step may have changed the weights that it started from."""
        self._convert(Tensor.detach)
        if any(
            drawn is not None and drawn.requires_grad for drawn in (self.cohort.goals, *self.cohort.values.values())
        ):
            self._draw_again()

    def _convert(self, function: Callable[[Tensor], Tensor]) -> None:
        """What the steps have left."""
        left = {name: getattr(self.cohort, name) for name in ("fields", "memory", "last_action")}
        self.cohort = self.cohort._replace(**pytree.tree_map_only(Tensor, function, left))

    def _draw_again(self) -> None:
        cohort, drawn = self.cohort, None
        with torch.enable_grad():
            for key in cohort.keys.unique().tolist():
                found, mask = self._draws[key][1:], cohort.keys == key
                drawn = found if drawn is None else each_tensor(functools.partial(states.chosen, mask), found, drawn)
        assert drawn is not None
        self.cohort = cohort._replace(goals=drawn[0], values=drawn[1])


def _put(rows: Tensor, whole: Tensor, part: Tensor) -> Tensor:
    return whole.index_copy(0, rows.to(whole.device), part.to(whole.dtype))
