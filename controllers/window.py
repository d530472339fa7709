"""The steps that a batch takes between two cuts of the gradient, put together from the rollouts that took them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import difflab as dl
from difflab.controllers.cohort import Cohort, Rows, joined
from difflab.controllers.excerpts import ACTIONS, Excerpt, Lazy, has_finite_gradient
from difflab.controllers.ledger import Counts, Ledger, Timeline
from difflab.controllers.locality import local_cost
from difflab.controllers.physics import Physics
from difflab.controllers.setting import Setting
from difflab.interfaces import states
from difflab.torch_internals import pytree

_SHORTEST_PATH = 32  # intervals that a cost sees, unless the window has fewer
_Padding = Callable[[Counts, Counts], Counts]  # from a path's frame and a piece's length to the piece's frame


class Window:
    """Its tensors are (intervals, batch, ...).

    Args:
        starts: The environments of each episode in turn, where it began or entered the window.
        physics: With the values that all episodes share.
    """

    def __init__(
        self, setting: Setting, ledger: Ledger, paths: Sequence[dl.Trajectory], starts: Cohort, physics: Physics
    ) -> None:
        self._setting, self._ledger, self._paths, self._starts, self._shared = setting, ledger, paths, starts, physics
        self._batch = ledger.lengths.shape[1]
        self._columns, self._interval = np.arange(self._batch), min(setting.task.interval, len(paths[0].actions))
        self._is_one_path = len(paths) == 1 and len(paths[0]) - 1 == ledger.intervals == ledger.lengths[0].min()
        self._is_one_path &= len(starts.clocks) == self._batch

    @property
    def has_ended(self) -> Tensor:
        """By the task's `ends_episode`. On the CPU."""
        return torch.from_numpy(self._timeline.has_ended)

    @property
    def is_over(self) -> Tensor:
        """Or by its length."""
        return torch.from_numpy(self._timeline.is_over)

    @property
    def ends(self) -> Counts:
        """How many episodes of each environment are over."""
        return np.asarray(self._ledger.is_over.sum(0))

    def cost(self, hidden_extras: int) -> Tensor:
        """The task gets each environment's longest piece of an episode, then the next longest, and so on.

        It does not get the last `hidden_extras` of the policy's extras.
        """
        shown = slice(len(self._paths[0].extras) - hidden_extras)
        if self._is_one_path:
            (path,), starts = self._paths, self._starts
            ages = starts.clocks + (path.steps - path.steps[0])[:, None]
            series = {name: getattr(path, name) for name in (*starts.fields, ACTIONS)}
            excerpt = Excerpt(series, path.steps.tolist(), ages, starts.last_action, path.extras[shown], path.memory)
            goals = starts.as_given(starts.next_goals(len(path.actions)))
            return self._setting.cost(excerpt, goals, self._physics(None))
        if (cost := self._cost_in_one_call()) is not None:
            return cost
        lengths = self._ledger.pieces()[1]
        order = np.argsort(-lengths, 0, kind="stable")
        calls = order[: (lengths > 0).sum(0).max()]
        calls = np.where(lengths[calls, self._columns] > 0, calls, calls[0])  # an environment has no more
        costs = self._padded_costs(calls, shown, _resting) or self._padded_costs(calls, shown, _back_and_forth)
        firsts = np.cumsum([0, *map(len, costs)])
        ranks = order.argsort(0)[self._timeline.episodes, self._columns]
        return _rows(torch.cat(costs).flatten(), (firsts[ranks] + self._timeline.done) * self._batch + self._columns)

    def observations(self) -> tuple[Tensor, Tensor]:
        """With their goals, before and after each interval."""
        line, count = self._timeline, self._timeline.done.size
        is_first = line.done == 0
        rows = line.episodes * self._batch + self._columns
        rows = torch.from_numpy(np.append(rows, rows[is_first]))
        moments = torch.from_numpy(np.append(line.done + 1, line.done[is_first])) * self._interval
        places = np.append(line.after, line.before[is_first])
        fields = {name: _rows(frames, places) for name, frames in self._frames.items()}
        state = states.with_ages(fields, self._starts.clocks[rows] + moments, self._physics(rows).remembered())
        seen = self._setting.seen(state, self._starts.goals_at(rows, moments))
        before = np.arange(count).reshape(is_first.shape) - self._batch
        before[is_first] = np.arange(count, len(places))
        return _rows(seen, before), seen[:count].unflatten(0, is_first.shape)

    def extras(self, which: slice) -> tuple[Any, ...]:
        """What the policy returned at every step."""
        if self._is_one_path:
            return self._paths[0].extras[which]
        extras_at = self._extras_at(which)
        return () if extras_at is None else extras_at(self._timeline.source)

    def end(self, rows: Rows, memory: Any) -> Cohort:
        """Where the environments stand after it, given the `memory` that they have then."""
        if self._is_one_path:
            return self._starts.after(self._paths[0], torch.from_numpy(self._ledger.is_over[0]))
        line = Timeline(*(part[-1] for part in self._timeline))
        return rows.taken(self._starts, torch.from_numpy(line.episodes * self._batch + self._columns)).later(
            torch.from_numpy(line.done + 1) * self._interval,
            fields=self._last_fields(line.after),
            is_over=torch.from_numpy(line.is_over),
            memory=memory,
            last_action=self._last_actions(line.source),
        )

    @functools.cached_property
    def _timeline(self) -> Timeline:
        return self._ledger.timeline()

    @functools.cached_property
    def _frames(self) -> Lazy[Tensor]:
        """Of all rollouts, each flattened as (time, rows)."""
        paths = self._paths
        return Lazy(self._starts.fields, lambda name: joined(*(getattr(path, name).flatten(0, 1) for path in paths)))

    def _last_fields(self, places: Counts) -> dict[str, Tensor]:
        """Most lie in the last rollout, so the frames of earlier ones need no copy."""
        firsts = np.cumsum([0, *(len(path) * path.actions.shape[1] for path in self._paths)])
        skipped = int(np.searchsorted(firsts, places.min(), "right")) - 1
        tables = {name: [getattr(p, name).flatten(0, 1) for p in self._paths[skipped:]] for name in self._starts.fields}
        return {name: _rows(joined(*parts), places - firsts[skipped]) for name, parts in tables.items()}

    def _last_actions(self, source: Counts) -> Tensor:
        firsts = np.cumsum([0, *((len(path) - 1) * path.actions.shape[1] for path in self._paths)])
        skipped = int(np.searchsorted(firsts, source.min(), "right")) - 1
        return _rows(self._by_interval([p.actions for p in self._paths[skipped:]]), source - firsts[skipped])[:, -1]

    @functools.cached_property
    def _actions(self) -> Tensor:
        return self._by_interval([path.actions for path in self._paths])

    def _physics(self, rows: Tensor | None) -> Physics:
        """For these rows of `starts`, or all."""
        if rows is None:
            return self._shared._replace(values={**self._shared.values, **self._starts.values})
        shared = self._shared.of_rows(rows % self._batch)
        return shared._replace(values={**shared.values, **states.rows_of(self._starts.values, rows)})

    def _cost_in_one_call(self) -> Tensor | None:
        """On a path with each environment's episodes in turn, and one more interval from an end to the next start."""
        line, starts, batch, interval = self._timeline, self._starts, self._batch, self._interval
        if starts.values and batch == 1:  # whose one row passes for a shared value
            return None
        times = np.arange(len(line.done))[:, None] + np.cumsum(line.done == 0, 0) - 1
        places = times * batch + self._columns
        is_own = np.zeros((int(times[-1].max()) + 2, batch), bool)
        is_own.flat[places] = True
        intervals = is_own.cumsum(0) - is_own  # of the window: at each frame, the next that starts
        intervals = np.minimum(intervals, len(times) - 1) * batch + self._columns

        def gathered(name: str) -> Tensor:
            if name == ACTIONS:  # so before an episode's first action comes that action
                return _by_step(self._actions, line.source.take(intervals[:-1]))
            frames = line.after.take(intervals)
            frames.flat[places + batch], frames.flat[places] = line.after, line.before
            return _rows(self._frames[name], frames)

        rows = torch.from_numpy(line.episodes.take(intervals) * batch + self._columns)
        moments, goals = torch.from_numpy(line.done.take(intervals) * interval), starts.goals
        if goals is not None:
            goals = goals[:batch] if goals.dim() == 2 else starts.goals_at(rows[:-1], moments[:-1])
        clocks = list(range(0, len(intervals) * interval, interval))
        series, ages = Lazy([*starts.fields, ACTIONS], gathered), starts.clocks[rows] + moments
        excerpt = Excerpt(series, clocks, ages, starts.last_action[rows[0]])
        cost = local_cost(self._setting.task, excerpt, goals, self._physics(rows[0]), starts.values)
        return None if cost is None else _rows(cost.flatten(), places)

    def _padded_costs(self, calls: Counts, shown: slice, padding: _Padding) -> list[Tensor]:
        """Nothing, if the cost has no finite gradient at rest, as the root or the direction of a motion has none."""
        arguments = self._excerpts(calls, shown, padding)
        costs = [self._setting.cost(*one) for one in arguments]
        shortest = self._ledger.pieces()[1][calls, self._columns].min(1)
        padded = [number for number, cost in enumerate(costs) if shortest[number] < len(cost)]
        if padding is _resting and padded and not has_finite_gradient(costs[padded[-1]], arguments[padded[-1]][0]):
            return []
        return costs

    def _excerpts(self, calls: Counts, shown: slice, padding: _Padding) -> list[tuple[Excerpt, Tensor | None, Physics]]:
        """`calls` has an episode of each environment in each row."""
        line, interval, starts, batch = self._timeline, self._interval, self._starts, self._batch
        firsts, lengths = (table[calls, self._columns] for table in self._ledger.pieces())
        firsts = firsts * batch + self._columns  # in the flattened timeline
        sizes = np.maximum(lengths.max(1), min(_SHORTEST_PATH, self._ledger.intervals)).tolist()
        frames = [padding(np.arange(size + 1)[:, None], length) for size, length in zip(sizes, lengths, strict=True)]

        def intervals(call: int) -> Counts:
            earlier: Counts = np.minimum(np.minimum(frames[call][:-1], frames[call][1:]), lengths[call] - 1)
            return earlier

        def sources(call: int) -> Counts:
            return np.asarray(line.source.take(firsts[call] + intervals(call) * batch))

        def places(call: int) -> Counts:
            after = line.after.take(firsts[call] + (frames[call] - 1) * batch, mode="clip")
            return np.asarray(np.where(frames[call] > 0, after, line.before.take(firsts[call])))

        def gathered(name: str) -> Sequence[Tensor]:
            """For all calls at once, since each look-up has a gradient as large as its table."""
            if name == ACTIONS:
                actions = _by_step(self._actions, np.concatenate([sources(call) for call in range(len(calls))]))
                return actions.split_with_sizes([size * interval for size in sizes])
            field = _rows(self._frames[name], np.concatenate([places(call) for call in range(len(calls))]))
            return field.split_with_sizes([size + 1 for size in sizes])

        series, extras_at = Lazy([*starts.fields, ACTIONS], gathered), self._extras_at(shown)

        def arguments(call: int) -> tuple[Excerpt, Tensor | None, Physics]:
            rows, steps = torch.from_numpy(calls[call] * batch + self._columns), sizes[call] * interval
            ages = starts.clocks[rows] + torch.from_numpy(frames[call] * interval)
            youngest, oldest = map(int, ages[0].aminmax())
            clock = max(min(oldest, self._setting.task.steps - steps), youngest)
            own, clocks = Lazy(series, lambda name: series[name][call]), list(range(clock, clock + steps + 1, interval))
            extras, goals = () if extras_at is None else extras_at(sources(call)), None
            if starts.goals is not None:
                moments = intervals(call)[:, None] * interval + np.arange(interval)[:, None]
                goals = starts.as_given(starts.goals_at(rows, torch.from_numpy(moments).flatten(0, 1)))
            return Excerpt(own, clocks, ages, starts.last_action[rows], extras), goals, self._physics(rows)

        return list(map(arguments, range(len(calls))))

    def _extras_at(self, which: slice) -> Callable[[Counts], tuple[Any, ...]] | None:
        """From the `source` of some intervals to their steps' extras, if there are any."""
        widths = [path.actions.shape[1] for path in self._paths]

        def table(*series: Any) -> Callable[[Counts], Tensor]:
            if not isinstance(series[0], Tensor):
                raise TypeError(
                    f"The policy returns a {type(series[0][0]).__name__} beside its action, which cannot be divided "
                    "between episodes that end alone. Return tensors with the batch first."
                )
            if all(one.shape[1:2] == (width,) for one, width in zip(series, widths, strict=True)):
                return functools.partial(_by_step, self._by_interval(series))
            repeated = [one.unsqueeze(1).expand(-1, n, *one.shape[1:]) for one, n in zip(series, widths, strict=True)]
            shared = self._by_interval(repeated)  # by all environments
            return lambda source: _by_step(shared, source[:, :1])[:, 0]

        def is_series(node: object) -> bool:
            return isinstance(node, list) and not any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(node))

        if not self._paths[0].extras[which]:
            return None
        tables = pytree.tree_map(table, *(path.extras[which] for path in self._paths), is_leaf=is_series)
        return lambda source: pytree.tree_map(lambda look_up: look_up(source), tables)

    def _by_interval(self, series: Sequence[Tensor]) -> Tensor:
        """From each rollout's (steps, rows, ...) to (all their intervals and rows, steps of an interval, ...)."""
        return joined(*(one.unflatten(0, (-1, self._interval)).transpose(1, 2).flatten(0, 1) for one in series))


def _resting(frame: Counts, length: Counts) -> Counts:
    held: Counts = np.minimum(frame, length)
    return held


def _back_and_forth(frame: Counts, length: Counts) -> Counts:
    mirrored: Counts = length - np.abs(frame % (2 * length) - length)
    return mirrored


def _rows(table: Tensor, places: Counts) -> Tensor:
    rows = table.index_select(0, torch.from_numpy(places.ravel()).to(table.device))
    return torch.unflatten(rows, 0, places.shape)


def _by_step(table: Tensor, source: Counts) -> Tensor:
    """(steps, batch, ...), from a table of `_by_interval`."""
    return _rows(table, source).transpose(1, 2).flatten(0, 1)
