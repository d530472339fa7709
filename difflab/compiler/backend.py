"""All that the runtime asks of a device's back end."""

from collections.abc import Hashable, Sequence
from typing import Protocol

from difflab.compiler.tasks import Code, Stop, Task


class Schedule(Protocol):
    """All of a launch but the addresses and numbers of one run."""

    def run(self, words: Sequence[int], start: int, stop: int) -> Stop | None:
        """Substeps `start..stop`, or up to the first in which a task returns a code."""

    def describe(self, number: int) -> str:
        """How a task runs, and why."""


class Backend(Hashable, Protocol):
    @property
    def wants_prefetching(self) -> bool:
        """Whether it pays to read a frame into the cache before stages index it indirectly."""

    @property
    def drops_needless_clears(self) -> bool:
        """Whether it leaves out the clearing of a frame that is then stored whole. Each frame is then cleared apart."""

    @property
    def has_vectors(self) -> bool:
        """Whether lanes are one thread's, so that they may be tangents, and threads may have memory of their own."""

    def thread_count(self) -> int:
        """How many may run at once, as things are now."""

    def lanes(self, precision: str, batch: int) -> int:
        """How many environments make a block, or 0 if the batch is too small for that."""

    def loop_count(self, code: Code) -> int:
        """Into how many tasks its outermost loops can be parted, so that threads may wait for each other between."""

    def schedule(
        self, tasks: Sequence[Task], keys: Sequence[Hashable], rows: int, threads: int, is_backwards: bool
    ) -> Schedule:
        """A row is an environment, or a block of them. Each run gives a word for each of `keys`."""
