"""Which episodes fill a window in each environment, and which of them each rollout advances.

An episode does not depend on when it starts. So a rollout need not stop where one ends: it may run on, and the steps
past the end are dropped. It may also run an environment's next few episodes side by side, or in turn. Everything here
counts intervals, and is indexed [episode, environment], where episode 0 is the one under way at the window's start.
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
    """What each interval of one rollout was, (intervals, copies, batch)."""

    episodes: Counts
    done: Counts
    is_kept: Flags  # it is neither idle nor past the end of its episode
    has_ended: Flags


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
        steps = np.arange(len(has_ended))[:, None, None]
        episodes = np.broadcast_to(slots.episodes, has_ended.shape)
        self._entries.append(_Entry(episodes, slots.done + steps, steps < kept, has_ended))

    def record_in_turn(self, episodes: Counts, is_idle: Flags) -> None:
        """Of a rollout that ran each environment's episodes one after another, and did so in the whole window so far.

        Both are (frames, batch). An environment is idle after the frame that ends its episode.
        """
        episodes, is_kept, batch = episodes[:-1], ~is_idle[:-1], len(self._columns)
        times = self.lengths.sum(0) + is_kept.cumsum(0) - 1
        is_kept &= times < self.intervals
        has_ended, places = is_kept & is_idle[1:], episodes * batch + self._columns
        self._reserve(int(episodes.max()) + 1)
        self.lengths += np.bincount(places[is_kept], minlength=self.lengths.size).reshape(self.lengths.shape)
        self.is_over.flat[places[has_ended]] = True
        self.is_over |= self.lengths >= self._limits
        done = times - self.pieces()[0].take(places)
        self._entries.append(_Entry(episodes[:, None], done[:, None], is_kept[:, None], has_ended[:, None]))

    def pieces(self) -> tuple[Counts, Counts]:
        """Where each episode starts in the full window, and how many of its intervals lie in there."""
        starts = self.lengths.cumsum(0) - self.lengths
        return starts, np.clip(self.intervals - starts, 0, self.lengths)

    def timeline(self) -> Timeline:
        starts, shape = self.pieces()[0], (self.intervals, len(self._columns))
        episodes, source, before, after = np.zeros((4, *shape), np.int64)
        ended, intervals, frames = np.zeros(shape, bool), 0, 0
        for entry in self._entries:
            times = starts[entry.episodes, self._columns] + entry.done
            is_used = entry.is_kept & (times < self.intervals)
            places, size, width = np.flatnonzero(is_used), is_used.size, is_used[0].size
            where = times[is_used], places % shape[1]
            episodes[where], ended[where] = entry.episodes[is_used], entry.has_ended[is_used]
            source[where], before[where] = intervals + places, frames + places
            after[where] = frames + places + width
            intervals, frames = intervals + size, frames + size + width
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
