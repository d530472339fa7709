"""Uses fewer threads for a while when other processes hold the cores. That never changes a result.

A thread that the system puts to sleep in the middle of a part holds up all the others, for milliseconds.
"""

import time

# In seconds:
_WAKE_UP = 1e-4  # what an idle machine may take to start a thread
_WINDOW = 0.06  # of launches, after which they are judged
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 4.0  # before all threads are tried again

_MOST_STALLED = 0.35  # of the time. Beyond that, half as many threads are quicker.


class ThreadLimit:
    """Python's threads may share one: a lost update only delays a decision."""

    def __init__(self) -> None:
        self._seconds = self._stalled = 0.0
        self._limit, self._expiry, self._pause = 1, -_LONGEST_PAUSE, _SHORTEST_PAUSE

    def apply(self, threads: int) -> int:
        return min(threads, self._limit) if time.perf_counter() < self._expiry else threads

    def record(self, threads: int, seconds: float, running: float) -> None:
        """A launch took `seconds`, and the thread that decided its length had a core for `running` of them."""
        self._seconds += seconds
        self._stalled += max(seconds - running - _WAKE_UP, 0)
        if self._seconds < _WINDOW:
            return
        if self._stalled > _MOST_STALLED * self._seconds:
            self._limit, self._expiry = threads // 2, time.perf_counter() + self._pause
            self._pause = min(4 * self._pause, _LONGEST_PAUSE)
        elif time.perf_counter() >= self._expiry:
            self._pause = max(self._pause / 2, _SHORTEST_PAUSE)
        self._seconds = self._stalled = 0.0
