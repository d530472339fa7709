"""Makes a generated adjoint right for code that overwrites what it has read.

Each such read first copies its value to a cell of the journal, and then uses the copy. A cell is written once, so the
adjoint finds the value as it was, and the copy's own adjoint takes the gradient back to where it came from. Code
with a generated adjoint has no inner loops, so a row for each element and a column for each read are enough.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from difflab.compiler.frontend import internals

ZERO = "difflab_zero"  # a hidden argument, so that the compiler cannot tell a cell from its neighbour


@dataclasses.dataclass(frozen=True)
class Journal:
    """For one kernel or stage, while it compiles."""

    arrays: frozenset[str]
    cell: Callable[[Any], Any]  # of the current element, by column
    argument: Callable[[str], Any]
    columns: Iterator[int] = dataclasses.field(default_factory=itertools.count)  # those not yet taken

    def kept(self, value: Any) -> Any:
        """A number, vector or matrix as it is now."""
        if shape := internals.shape_of(value):
            entries = [self.kept(internals.subscript(value, *index)) for index in itertools.product(*map(range, shape))]
            return internals.shaped(entries, shape)
        column = next(self.columns)
        internals.store(self.cell(column), value)
        # If the compiler saw that this is the same cell, it would put `value` in its place.
        return self.cell(column + self.argument(ZERO))
