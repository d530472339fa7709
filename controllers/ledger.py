"""Which episodes fill a window in each environment, and which of them each rollout advances.

An episode does not depend on when it starts. So a rollout need not stop where one ends: it may run on, and the steps
past the end are dropped. It may also run an environment's next few episodes side by side. Everything here counts
intervals, and is indexed [episode, environment], where episode 0 is the one under way at the window's start.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]
Flags = NDArray[np.bool_]


class Slots(NamedTuple):
    """What the rows of one rollout hold, (copies, batch). An idle one repeats the start of episode 0."""

    episodes: Counts
    done: Counts  # the intervals that it had taken in this window
    is_active: Flags

    @property
    def rows(self) -> Counts:
        """In a table of each episode's environments."""
        batch = self.episodes.shape[1]
        return np.ravel(self.episodes * batch + np.arange(batch))


class Timeline(NamedTuple):
    """What each interval of the window was, (intervals, batch)."""

    episodes: Counts
    done: Counts  # the intervals of that episode before it, in this window
    source: Counts  # its place among the intervals of all rollouts, each flattened as (time, rows)
    before: Counts  # the places of its first and last states, among their frames
    after: Counts
    has_ended: Flags
    is_over: Flags


class _Entry(NamedTuple):
    slots: Slots
    kept: Counts  # of the rollout's intervals, those up to the end of each slot's episode
    has_ended: Flags  # (intervals, copies, batch)


class Ledger:
    def __init__(self, intervals: int, first_limits: Counts, later_limit: int) -> None:
        """The limits are the intervals that an episode has left, at most."""
        self.intervals, self.later_limit = intervals, later_limit
        self.lengths, self._limits = np.zeros_like(first_limits)[None], first_limits[None]
        self.is_over = np.zeros_like(self.lengths, bool)
        self._last_row = np.zeros_like(self.lengths)  # in the latest rollout that ran it
        self._entries: list[_Entry] = []
        self._columns = np.arange(len(first_limits))

    @property
    def remaining(self) -> int:
        """The intervals that the slowest environment lacks. An episode counts once all before it are over."""
        is_open = ~self.is_over
        return int(self.intervals - (self.lengths * (is_open.cumsum(0) == is_open)).sum(0).min())

    @property
    def least_remaining(self) -> int:
        """The same, if those that are under way were to end at once."""
        return int(self.intervals - self.lengths.sum(0).min())

    def choose(self, copies: int) -> Slots:
        """Each environment's first unfinished episodes. There are more than `copies` while more are under way."""
        self._reserve(2 ** (int((self.lengths > 0).sum(0).max()) + copies - 1).bit_length())
        is_wanted = ~self.is_over & (self._rooms() > 0)
        is_wanted &= (is_wanted.cumsum(0) <= copies) | (self.lengths > 0)
        count = 1 << (int(is_wanted.sum(0).max()) - 1).bit_length()  # each width of a launch needs a plan
        episodes = np.argsort(~is_wanted, 0, kind="stable")[:count]
        is_active = is_wanted[episodes, self._columns]
        return Slots(episodes * is_active, self.lengths[episodes, self._columns] * is_active, is_active)

    def rooms(self, slots: Slots) -> Counts:
        """The intervals from each active slot to the window's end."""
        return self._rooms()[slots.episodes, self._columns][slots.is_active]

    def stops(self, slots: Slots) -> Counts:
        """The same, or to its episode's limit."""
        return np.minimum(self.rooms(slots), self._left(slots)[slots.is_active])

    def last_rows(self, slots: Slots) -> Counts:
        return self._last_row[slots.episodes, self._columns].ravel()

    def record(self, slots: Slots, has_ended: Flags) -> None:
        """`has_ended` is what the task says after each interval of the rollout, (intervals, copies, batch)."""
        is_over = has_ended | (np.arange(1, len(has_ended) + 1)[:, None, None] >= self._left(slots))
        is_closed = np.asarray(is_over.any(0))
        kept = np.where(is_closed, is_over.argmax(0) + 1, len(has_ended)) * slots.is_active
        copies, columns = slots.is_active.nonzero()
        active = slots.episodes[copies, columns], columns
        self.lengths[active] += kept[copies, columns]
        self.is_over[active] = is_closed[copies, columns]
        self._last_row[active] = copies * len(self._columns) + columns
        self._entries.append(_Entry(slots, kept, has_ended))

    def pieces(self) -> tuple[Counts, Counts]:
        """Where each episode starts in the full window, and how many of its intervals lie in there."""
        starts = self.lengths.cumsum(0) - self.lengths
        return starts, np.clip(self.intervals - starts, 0, self.lengths)

    def timeline(self) -> Timeline:
        starts, shape = self.pieces()[0], (self.intervals, len(self._columns))
        episodes, source, before, after = np.zeros((4, *shape), np.int64)
        ended, intervals, frames = np.zeros(shape, bool), 0, 0
        for slots, kept, has_ended in self._entries:
            steps = np.arange(len(has_ended))[:, None, None]
            times = starts[slots.episodes, self._columns] + slots.done + steps
            is_used = (steps < kept) & (times < self.intervals)
            places = np.flatnonzero(is_used)
            where = times[is_used], places % shape[1]
            episodes[where], ended[where] = slots.episodes.ravel()[places % kept.size], has_ended[is_used]
            source[where], before[where], after[where] = (
                intervals + places,
                frames + places,
                frames + places + kept.size,
            )
            intervals, frames = intervals + has_ended.size, frames + has_ended.size + kept.size
        own = episodes, self._columns
        done = np.arange(self.intervals)[:, None] - starts[own]
        is_over = self.is_over[own] & (done + 1 == self.lengths[own])
        return Timeline(episodes, done, source, before, after, ended, is_over)

    def _rooms(self) -> Counts:
        """An earlier episode that has yet to start will take at least one interval."""
        least = np.maximum(self.lengths, 1)
        rooms: Counts = self.intervals - (least.cumsum(0) - least) - self.lengths
        return rooms

    def _left(self, slots: Slots) -> Counts:
        left: Counts = self._limits[slots.episodes, self._columns] - slots.done
        return left

    def _reserve(self, episodes: int) -> None:
        if episodes > len(self.lengths):
            more = np.zeros((max(episodes, 2 * len(self.lengths)) - len(self.lengths), len(self._columns)), np.int64)
            self.lengths, self._last_row = np.vstack([self.lengths, more]), np.vstack([self._last_row, more])
            self.is_over = np.vstack([self.is_over, more > 0])
            self._limits = np.vstack([self._limits, more + self.later_limit])
