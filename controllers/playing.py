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
from difflab.controllers.ledger import Flags, Ledger, Slots
from difflab.controllers.pacing import Pace, Pacer
from difflab.controllers.physics import Physics
from difflab.controllers.setting import Setting
from difflab.controllers.window import Window
from difflab.interfaces import rollouts, states


class Player:
    """For one window, whose `steps` are whole intervals, or only its last one is short and nothing ends before that.

    Args:
        draw: Gives the starts of each environment's first, second and later new episodes.
        physics: With the values that all episodes share.
        keywords: For `rollout`.
    """

    def __init__(
        self,
        setting: Setting,
        rows: Rows,
        cohort: Cohort,
        steps: int,
        draw: Callable[[int], Cohort],
        physics: Physics,
        keywords: Mapping[str, Any],
    ) -> None:
        self._setting, self._rows, self._steps, self._draw = setting, rows, steps, draw
        self._shared, self._keywords, self._interval = physics, keywords, setting.task.interval
        self._first = self._starts = cohort
        self._batch, self._memory = len(cohort.clocks), cohort.memory
        limits = -((cohort.taken - cohort.limits).numpy() // self._interval)
        self._ledger = Ledger(self._intervals(steps), limits, self._intervals(setting.task.steps))
        self._paths: list[dl.Trajectory] = []
        self.has_run_on = False  # past the end of an episode or the window, perhaps

    def play(self, earlier_steps: int, calls_policy: bool, is_careful: bool) -> tuple[Window, Cohort]:
        """If it `is_careful`, it takes no step that is dropped. The cohort has taken `earlier_steps` before."""
        ledger, setting = self._ledger, self._setting
        is_uncut = not setting.can_end and bool((self._first.limits - self._first.taken).min() >= self._steps)
        pacer = None if is_careful or is_uncut else self._pacer(earlier_steps, calls_policy)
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

    def _pacer(self, earlier_steps: int, calls_policy: bool) -> Pacer:
        """An episode that is younger than the run has followed an end, and its age tells how often those come."""
        setting, cohort, physics = self._setting, self._first, self._physics(self._first)
        state = cohort.state()
        calls_policy = calls_policy or setting.memory is not None or self._keywords["observe"] is not None
        return Pacer(
            bytes_per_interval=rollouts.bytes_per_step(setting.sim, state, physics.values or None) * self._interval,
            called_steps=self._interval * calls_policy,
            can_end=setting.can_end,
            may_stop=not setting.can_end or calls_policy or self._traceable_ending is not None,
            may_widen=setting.memory is None and setting.observe is None,
            earlier_ends=int((cohort.taken < earlier_steps).sum()),
            earlier_intervals=int(cohort.taken.sum()) // self._interval,
        )

    @functools.cached_property
    def _traceable_ending(self) -> Callable[[dl.State], Tensor] | None:
        """`ends_episode`, if a launch can evaluate it. That would read the simulator's own parameters."""
        ending, has_own_values = (
            functools.partial(self._setting.task.ends_episode, self._setting.sim),
            not self._physics(self._first).values,
        )
        return ending if has_own_values and rollouts.trace_predicate(ending, self._first.state()) else None

    def _until(self, physics: Physics) -> Callable[[dl.State], Tensor] | None:
        setting = self._setting
        if not setting.can_end:
            return None

        def until(state: dl.State) -> Tensor:
            fields = {name: field[None] for name, field in states.own_fields(state).items()}
            return setting.ended(fields, dl.age(state)[None].cpu(), physics)

        return self._traceable_ending or until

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
        self._ledger.record(pace.slots, self._ended(path, cohort, physics))
        self._paths.append(path)
        if self._setting.memory is not None:
            keep = functools.partial(states.chosen, torch.from_numpy(pace.slots.is_active[0]))
            is_whole = pace.slots.is_active.all()
            self._memory = path.memory if is_whole else self._rows.mapped_memory(keep, path.memory, self._memory)

    def _cohort(self, slots: Slots) -> Cohort:
        """The rows of the next rollout."""
        if not self._paths and len(slots.episodes) == 1:
            return self._first
        drawn = [self._draw(n) for n in range(len(self._starts.clocks) // self._batch, int(slots.episodes.max()) + 1)]
        if drawn:
            self._starts = self._rows.mapped(lambda *parts: torch.cat(parts), self._starts, *drawn)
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

    def _ended(self, path: dl.Trajectory, cohort: Cohort, physics: Physics) -> Flags:
        """(intervals, copies, batch). The task is always asked about the batch's environments, in their order."""
        setting, batch, shape = self._setting, self._batch, (len(path) - 1, len(cohort.clocks) // self._batch)
        if not setting.can_end:
            return np.zeros((*shape, batch), bool)
        fields = {name: getattr(path, name).detach()[1:].unflatten(1, (-1, batch)) for name in cohort.fields}
        ages = (cohort.clocks + (path.steps[1:] - path.steps[0])[:, None]).unflatten(1, (-1, batch))
        if not cohort.values:
            frames = {name: field.flatten(0, 1) for name, field in fields.items()}
            return setting.ended(frames, ages.flatten(0, 1), self._shared).reshape(*shape, batch).numpy()
        found = []
        for copy in range(shape[1]):
            frames = {name: field[:, copy] for name, field in fields.items()}
            found.append(setting.ended(frames, ages[:, copy], physics.of_rows(slice(copy * batch, (copy + 1) * batch))))
        return torch.stack(found, 1).numpy()
