"""What Taichi's front end built for a kernel, as plain data.

A record is a list of tuples, each a kind and its fields. An expression is named by its place in the list, and is
evaluated anew by each statement that uses it. "if" is followed by two blocks, a loop by one, and a block ends at "end".
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

Record = Sequence[tuple[Any, ...]]


class Recording(NamedTuple):
    record: Record
    names: Sequence[str]  # of its arguments, which the record knows by `alias`
    digest: str  # of the record
    obstacle: str | None  # a construct that could not be recorded


def alias(number: int) -> str:
    """A field for `str.format`, so that messages can be given the real names."""
    return f"{{{number}}}"
