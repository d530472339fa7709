"""How long and how wide the next rollout of a window should be.

Times are estimated from sizes, in units of what a rollout costs besides its steps. They are never measured, so that a
run repeats. A poor estimate costs time, and changes no episode.
"""

import math
from typing import NamedTuple

import numpy as np

from difflab.controllers.ledger import Counts, Ledger, Slots

_BYTES_PER_ROLLOUT = 2**19  # of history, whose steps take about as long as one more rollout
_TRACING = 3  # times that, if the rollout traces its policy and is then asked for its ends
_CALL = 0.5  # of a step that calls its policy
_COPIES = np.array([1, 2, 4, 8, 16, 32])
_WIDEST = 256  # environments, beyond which a launch gains nothing from more
_ENOUGH_ENDS = 8  # to tell how often they come
_MOST_GUESSED, _SHORTEST_TRIAL = 10, 16  # restarts and intervals, of a rollout before that


class Pace(NamedTuple):
    slots: Slots
    intervals: int
    stops_at_ends: bool  # so that it takes no step which is dropped


class Pacer(NamedTuple):
    bytes_per_interval: int  # of the whole batch
    called_steps: int  # in an interval: all of them if Python calls the policy, and else none
    can_end: bool
    may_stop: bool  # whether a rollout can watch for ends at little cost
    may_widen: bool
    earlier_ends: int  # that were seen before this window
    earlier_intervals: int  # and in how many intervals, of all environments together

    def next(self, ledger: Ledger) -> Pace:
        slots = ledger.choose(1)
        seen = self.earlier_intervals + int(ledger.lengths.sum())
        ends = self.earlier_ends + int(ledger.is_over.sum())
        rate = ends / max(seen, 1) if self.can_end else 0
        copies, intervals, time = self._running_on(ledger, min(max(rate, 1 / ledger.later_limit), 1), seen, ends)
        if self.may_stop and len(slots.episodes) == 1 and self._stopping(ledger, slots, rate) <= time:
            intervals = int(ledger.stops(slots).min())
            is_usual = self.called_steps or not ledger.is_over.any()  # each length of a launch needs a plan
            return Pace(slots, intervals if is_usual else 1 << (intervals.bit_length() - 1), True)
        slots = slots if copies == 1 else ledger.choose(copies)
        room = int(ledger.rooms(slots).max())
        return Pace(slots, min(intervals, 1 << (room - 1).bit_length() if ledger.is_over.any() else room), False)

    @property
    def _work(self) -> float:
        return self.bytes_per_interval / _BYTES_PER_ROLLOUT / (1 if self.called_steps else _TRACING)

    def _stopping(self, ledger: Ledger, slots: Slots, rate: float) -> float:
        """The time for the rest of the window, if each end cuts a rollout."""
        remaining, batch = ledger.remaining, slots.episodes.shape[1]
        rate = max(rate, 1 / ledger.later_limit if ledger.later_limit < remaining else 0)
        rollouts = min(len(np.unique(ledger.stops(slots))) + batch * rate * remaining, remaining)
        return rollouts + remaining * (self._work + _CALL * self.called_steps) - 1

    def _running_on(self, ledger: Ledger, rate: float, seen: int, ends: int) -> tuple[int, int, float]:
        """The best copies and intervals if episodes end at this `rate`, and the time for the rest of the window."""
        remaining = max(ledger.least_remaining, min(ledger.remaining, math.ceil(1 / rate)))
        batch = ledger.lengths.shape[1]
        trusted = max(
            2 * _BYTES_PER_ROLLOUT / self.bytes_per_interval, (2 if ends else 4) * seen / batch, 1
        )  # as far as what was seen can foretell
        lengths = 1 << np.arange(min(int(trusted), 2 * remaining).bit_length())
        copies = _COPIES[_COPIES * batch <= max(batch, _WIDEST if self.may_widen and ends else 0), None]
        expected = rate * remaining if ends else 0
        most_ends = min(batch * expected, expected + math.sqrt(2 * expected * math.log(batch)))  # in one environment
        dropped = most_ends * (lengths / (1 - (1 - rate) ** lengths) - 1 / rate)  # past their ends
        dropped = dropped + 2 * (copies - 1) * min(1 / rate, remaining)  # and in episodes that turn out too many
        rollouts = np.ceil(remaining / (copies * lengths)) + dropped / (copies * lengths)
        steps = lengths if ends else np.minimum(lengths, remaining / rollouts)
        times = rollouts * (1 + steps * (copies * self._work + _CALL * self.called_steps))
        best = np.unravel_index(times.argmin(), times.shape)
        return int(copies[best[0], 0]), int(lengths[best[1]]), float(times[best])


def stride_in_turn(ledger: Ledger, counts: Counts, lifetime: int) -> tuple[int, int]:
    """The intervals of a rollout that restarts its environments itself, and the most restarts that one will need.

    So far, each environment has had these `counts` of ends, in so many intervals.
    """
    batch, ends, remaining, lifetime = len(counts), int(counts.sum()), ledger.remaining, max(lifetime, 1)
    if ends < min(batch, _ENOUGH_ENDS):  # then no episode is taken to be much shorter than the time so far
        remaining = min(remaining, max(_MOST_GUESSED * lifetime, _SHORTEST_TRIAL))
        most = remaining / lifetime
    else:
        expected = ends / batch * remaining / lifetime
        is_known = ends >= batch >= _ENOUGH_ENDS  # or else they are taken to come at random
        variance = expected * (min(float(counts.var() / counts.mean()), 1) if is_known else 1)
        most = expected + math.sqrt(2 * variance * (1 + is_known * remaining / lifetime) * math.log(batch))
    restarts = min(math.ceil(most) + 1, remaining)
    unit = 1 << max((remaining + restarts).bit_length() - 4, 2)  # each length of a launch needs a plan
    return math.ceil((remaining + restarts) / unit) * unit, restarts
