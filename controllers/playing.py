"""Takes the steps of one window, in as few rollouts as pays."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

import difflab as dl
from difflab.controllers.cohort import Cohort, Rows
from difflab.controllers.ledger import Counts, Flags, Ledger, Slots
from difflab.controllers.pacing import Pace, Pacer, stride_in_turn
from difflab.controllers.physics import Physics
from difflab.controllers.setting import Setting
from difflab.controllers.window import Window
from difflab.interfaces import rollouts, states


class Player:
    """For one window, whose `steps` are whole intervals, or only its last one is short and nothing ends before that.

    Args:
        draw: Gives the starts of each environment's new episodes: from the n-th on, so many.
        physics: With the values that all episodes share.
        keywords: For `rollout`.
    """

    def __init__(
        self,
        setting: Setting,
        rows: Rows,
        cohort: Cohort,
        steps: int,
        draw: Callable[[int, int], Cohort],
        physics: Physics,
        keywords: Mapping[str, Any],
    ) -> None:
        self._setting, self._rows, self._steps, self._draw = setting, rows, steps, draw
        self._shared, self._keywords, self._interval = physics, keywords, setting.task.interval
        self._first = self._starts = cohort
        self._batch, self._memory = len(cohort.clocks), cohort.memory
        limits = -((cohort.taken - cohort.limits).numpy() // self._interval)
        self._ledger = Ledger(self._intervals(steps), limits, self._intervals(setting.task.steps))
        self._has_no_limits = bool((cohort.limits - cohort.taken).min() >= steps)  # within the window
        self._paths: list[dl.Trajectory] = []
        self.has_run_on = False  # past the end of an episode or the window, perhaps

    def play(
        self, earlier_steps: int, earlier_ends: Counts, calls_policy: bool, is_careful: bool
    ) -> tuple[Window, Cohort]:
        """If it `is_careful`, it takes no step that is dropped.

        Before, the cohort has taken `earlier_steps`, in which each environment had `earlier_ends`.
        """
        ledger, setting = self._ledger, self._setting
        is_uncut = not setting.can_end and self._has_no_limits
        calls_policy = calls_policy or setting.memory is not None or self._keywords["observe"] is not None
        if not (is_careful or calls_policy) and self._may_restart_in_launch():
            self._play_in_turn(earlier_steps // self._interval, earlier_ends)
        is_paced = ledger.remaining > 0 and not (is_careful or is_uncut)
        pacer = self._pacer(earlier_steps, calls_policy) if is_paced else None
        while ledger.remaining > 0:
            pace = self._to_next_end() if pacer is None else pacer.next(ledger)
            if setting.memory is not None:  # which a rollout gives only at its end
                pace = pace._replace(intervals=min(pace.intervals, int(ledger.rooms(pace.slots).min())))
            self.has_run_on |= not pace.stops_at_ends
            self._advance(pace)
        window = Window(setting, ledger, self._paths, self._starts, self._shared)
        return window, window.end(self._rows, self._memory)

    def _intervals(self, steps: int) -> int:
        return math.ceil(steps / self._interval)

    def _to_next_end(self) -> Pace:
        slots = self._ledger.choose(1)
        return Pace(slots, int(self._ledger.stops(slots).min()), stops_at_ends=True)

    def _may_restart_in_launch(self) -> bool:
        is_regular = self._has_no_limits and not self._steps % self._interval
        return self._setting.can_end and is_regular and self._traced_ending is not None

    def _play_in_turn(self, earlier_intervals: int, earlier_ends: Counts) -> None:
        """The whole window, unless the launch cannot hold the policy or the simulator."""
        ledger, sim, none = self._ledger, self._setting.sim, torch.zeros_like(self._first.taken)
        state, progress = self._first.state(), rollouts.Progress(none, none.bool(), none)
        if not earlier_ends.any():  # so that a task whose episodes seldom end pays nothing
            self._advance(self._to_next_end())
            state, substeps = self._paths[0][-1], len(self._paths[0].actions) * sim.substeps
            progress = rollouts.Progress(none, torch.tensor(ledger.is_over[0], device="cpu"), none + substeps)
        while ledger.remaining > 0:
            lifetime = earlier_intervals + int(ledger.lengths.sum()) // self._batch
            intervals, count = stride_in_turn(ledger, earlier_ends + ledger.is_over.sum(0), lifetime)
            restarts, are_drawn, self.has_run_on = self._restarts(progress, count), bool(self._first.values), True
            values = (self._physics(self._starts) if are_drawn else self._shared).values or None
            steps, policy = intervals * self._interval, self._keywords["policy"]
            found = rollouts.rollout_with_restarts(
                sim, state, steps, restarts, policy, values, self._interval, are_drawn
            )
            if found is None:
                return
            path, progress = found
            ledger.record_in_turn(progress.episode.numpy(), progress.is_idle.numpy())
            self._paths.append(path)
            state = states.with_ages({name: getattr(path, name)[-1] for name in self._first.fields}, dl.age(path[-1]))
            progress = rollouts.Progress(*(part[-1] for part in progress))

    def _restarts(self, progress: rollouts.Progress, count: int) -> rollouts.Restarts:
        """With at least so many more for each environment."""
        self._draw_up_to(int(progress.episode.max()) + count)
        starts, shape, goals = self._starts, (-1, self._batch), self._starts.goals
        if goals is not None and goals.dim() == 2:
            goals = goals.unflatten(0, shape)[:, :, None]
        elif goals is not None and (ahead := self._first.next_goals(self._steps)) is not None:
            goals = torch.cat([ahead.transpose(0, 1), goals[self._batch :, : self._steps]]).unflatten(0, shape)
        fields = {name: field.unflatten(0, shape)[1:] for name, field in starts.fields.items()}
        assert self._traced_ending is not None
        return rollouts.Restarts(self._traced_ending, progress, fields, starts.clocks.view(shape)[1:], goals)

    def _earlier(self, earlier_steps: int) -> tuple[int, int]:
        """Ends before this window, and in how many intervals. An episode that is younger than the run follows one."""
        return int((self._first.taken < earlier_steps).sum()), int(self._first.taken.sum()) // self._interval

    def _pacer(self, earlier_steps: int, calls_policy: bool) -> Pacer:
        setting, cohort, physics = self._setting, self._first, self._physics(self._first)
        state, (earlier_ends, earlier_intervals) = cohort.state(), self._earlier(earlier_steps)
        return Pacer(
            bytes_per_interval=rollouts.bytes_per_step(setting.sim, state, physics.values or None) * self._interval,
            called_steps=self._interval * calls_policy,
            can_end=setting.can_end,
            may_stop=not setting.can_end or calls_policy or self._traced_ending is not None,
            may_widen=setting.memory is None and setting.observe is None,
            earlier_ends=earlier_ends,
            earlier_intervals=earlier_intervals,
        )

    @functools.cached_property
    def _traced_ending(self) -> rollouts.TracedPredicate | None:
        """`ends_episode`, if a launch can evaluate it: it then reads no parameter that differs between episodes."""

        def traced(sim: dl.Simulator) -> rollouts.TracedPredicate | None:
            return rollouts.trace_predicate(functools.partial(self._setting.task.ends_episode, sim), state)

        physics, state = self._physics(self._first), self._first.state()
        if self._first.values and self._batch == 1:  # whose one row passes for a shared value
            return None
        return physics.call(traced, lambda *_: None, lambda _: None)

    def _until(self, physics: Physics) -> Callable[[dl.State], Tensor] | None:
        setting = self._setting
        if not setting.can_end:
            return None

        def until(state: dl.State) -> Tensor:
            fields = {name: field[None] for name, field in states.own_fields(state).items()}
            return setting.ended(fields, dl.age(state)[None].cpu(), physics)

        return until if self._traced_ending is None else functools.partial(setting.task.ends_episode, physics.view())

    def _physics(self, cohort: Cohort) -> Physics:
        shared, copies = self._shared, len(cohort.clocks) // self._batch
        shared = shared if copies == 1 else shared.of_rows(torch.arange(self._batch, device="cpu").repeat(copies))
        return shared._replace(values={**shared.values, **cohort.values})

    def _advance(self, pace: Pace) -> None:
        cohort = self._cohort(pace.slots)
        physics, steps = self._physics(cohort), pace.intervals * self._interval
        steps = min(steps, self._steps) if self._steps % self._interval else steps
        path = dl.rollout(
            self._setting.sim,
            cohort.state(),
            steps,
            goal=cohort.next_goals(steps),
            memory=cohort.memory,
            parameters=physics.values or None,
            every=self._interval,
            until=self._until(physics) if pace.stops_at_ends else None,
            **self._keywords,
        )
        is_watched = pace.stops_at_ends and self._setting.can_end and self._traced_ending is not None
        self._ledger.record(pace.slots, self._ended(path, cohort, physics, len(path) - 1 if is_watched else 1))
        self._paths.append(path)
        if self._setting.memory is not None:
            keep = functools.partial(states.chosen, torch.from_numpy(pace.slots.is_active[0]))
            is_whole = pace.slots.is_active.all()
            self._memory = path.memory if is_whole else self._rows.mapped_memory(keep, path.memory, self._memory)

    def _draw_up_to(self, episode: int) -> None:
        first = len(self._starts.clocks) // self._batch
        if episode >= first:
            drawn = self._draw(first, episode + 1 - first)
            self._starts = self._rows.mapped(lambda *parts: torch.cat(parts), self._starts, drawn)

    def _cohort(self, slots: Slots) -> Cohort:
        """The rows of the next rollout."""
        if not self._paths and len(slots.episodes) == 1:
            return self._first
        self._draw_up_to(int(slots.episodes.max()))
        cohort, done = (
            self._rows.taken(self._starts, torch.from_numpy(slots.rows)),
            torch.from_numpy(slots.done.ravel()),
        )
        if not slots.done.any():
            return cohort
        last, goes_on = self._paths[-1], done > 0
        places = torch.from_numpy(self._ledger.last_rows(slots)) * goes_on

        def continued(latest: Tensor, first: Tensor) -> Tensor:
            return states.chosen(goes_on, latest.index_select(0, places.to(latest.device)), first)

        fields = {name: continued(getattr(last, name)[-1], first) for name, first in cohort.fields.items()}
        memory = self._rows.mapped_memory(continued, last.memory, cohort.memory)
        return cohort.later(done * self._interval, fields=fields, memory=memory)

    def _ended(self, path: dl.Trajectory, cohort: Cohort, physics: Physics, first: int) -> Flags:
        """(intervals, copies, batch), where nothing has ended before the `first` frame.

        The task is always asked about the batch's environments, in their order.
        """
        setting, batch, shape = self._setting, self._batch, (len(path) - first, len(cohort.clocks) // self._batch)
        ended = np.zeros((len(path) - 1, shape[1], batch), bool)
        if not setting.can_end:
            return ended
        fields = {name: getattr(path, name).detach()[first:].unflatten(1, (-1, batch)) for name in cohort.fields}
        ages = (cohort.clocks + (path.steps[first:] - path.steps[0])[:, None]).unflatten(1, (-1, batch))
        if not cohort.values:
            frames = {name: field.flatten(0, 1) for name, field in fields.items()}
            ended[first - 1 :] = setting.ended(frames, ages.flatten(0, 1), self._shared).reshape(*shape, batch).numpy()
            return ended
        for copy in range(shape[1]):
            frames, rows = (
                {name: field[:, copy] for name, field in fields.items()},
                slice(copy * batch, (copy + 1) * batch),
            )
            ended[first - 1 :, copy] = setting.ended(frames, ages[:, copy], physics.of_rows(rows)).numpy()
        return ended
