"""`dl.capacity`: a size that the engine raises when a step needs more."""

import dataclasses
from collections.abc import Callable

from difflab import arguments
from difflab.program.state import State

Expected = int | Callable[[State], int]


@dataclasses.dataclass(frozen=True)
class Capacity:
    """`scale * n + offset`, where n is at least what the field `count` holds at the end of any substep."""

    count: str
    expected: Expected = 0
    scale: int = 1
    offset: int = 0

    def __add__(self, more: int) -> "Capacity":
        return dataclasses.replace(self, offset=self.offset + arguments.count("What a capacity gains", more, least=0))

    def __mul__(self, factor: int) -> "Capacity":
        factor = arguments.count("A capacity's factor", factor)
        return dataclasses.replace(self, scale=self.scale * factor, offset=self.offset * factor)

    __radd__, __rmul__ = __add__, __mul__


Size = int | Capacity


def capacity(count: str, expected: Expected = 0) -> Capacity:
    """A size that grows, for `over` and for the shapes of scratch fields. `2 * size + 1` is such a size too.

    Args:
        count: Names a new integer scratch field of shape (), in which bookkeeping counts what it needs, even
            past the end of the arrays. Steps that needed more than there were are run again with more.
            A stage `.over(size)` stops at the count.
        expected: The count to allocate for at first, or a function that finds it from a rollout's first state.
    """
    return Capacity(count, expected if callable(expected) else arguments.count("expected", expected, least=0))


def checked_size(name: str, size: object) -> Size:
    return size if isinstance(size, Capacity) else arguments.count(name, size, least=0)
