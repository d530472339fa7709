"""What Taichi's front end built for a kernel, as plain data.

A record is a list of tuples, each a kind and its fields. An expression is named by its place in the list, and is
evaluated anew by each statement that uses it. Some are followed by `BLOCKS`, each of which ends at an "end".
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

Record = Sequence[tuple[Any, ...]]
BLOCKS = {"if": 2, "for": 1, "while": 1}


class Recording(NamedTuple):
    record: Record
    names: Sequence[str]  # of its arguments, which the record knows by `alias`
    digest: str  # of the record
    obstacle: str | None  # a construct that could not be recorded


def alias(number: int) -> str:
    """A field for `str.format`, so that messages can be given the real names."""
    return f"{{{number}}}"
