"""Which elements of which arrays a kernel or a stage touches, in the order of its source."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Literal

from difflab.compiler.analysis.symbols import LARGEST, Counter, Term, Valuation
from difflab.compiler.frontend.frozen import Frozen

Kind = Literal["read", "assign", "add"]
Box = tuple[slice, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    counters: tuple[Counter, ...]
    place: str = ""

    def iterations(self, valuation: Valuation, end: int) -> float:
        """At least (`end` 0) or at most (1)."""
        lengths = [valuation.length(counter)[end] for counter in self.counters]
        return math.prod(lengths) if all(lengths) else 0


@dataclasses.dataclass(frozen=True, eq=False)
class Access:
    array: str
    kind: Kind
    place: str  # the file, line and source, to start a message with
    indices: tuple[Term, ...] = ()  # of the first axes. It touches all of any others.
    loop: Loop | None = None  # the outermost around it, whose iterations are the elements
    values: int = 1  # how many numbers
    view: str = ""  # indices into different views of one array cannot be compared


@dataclasses.dataclass(eq=False)
class Footprint:
    accesses: list[Access] = dataclasses.field(default_factory=list)
    loops: list[Loop] = dataclasses.field(default_factory=list)  # inner ones too
    hazard: str | None = None  # the first construct for which a generated adjoint would be wrong
    frozen: Frozen = dataclasses.field(default_factory=Frozen)

    @functools.cached_property
    def reads(self) -> frozenset[str]:
        return frozenset(access.array for access in self.accesses if access.kind == "read")

    @functools.cached_property
    def writes(self) -> frozenset[str]:
        return frozenset(access.array for access in self.accesses if access.kind != "read")

    @functools.cached_property
    def assigns(self) -> frozenset[str]:
        return frozenset(access.array for access in self.accesses if access.kind == "assign")

    def first_write(self, array: str) -> Access:
        return next(access for access in self.accesses if access.array == array and access.kind != "read")

    def values_read(self, arrays: frozenset[str]) -> int:
        return sum(access.values for access in self.accesses if access.kind == "read" and access.array in arrays)

    def check_counts(self, valuation: Valuation) -> None:
        """Refuse a loop whose count would wrap around. `valuation` must not have been used for anything else."""
        for loop in self.loops:
            if loop.iterations(valuation, 0) > LARGEST or valuation.has_overflowed:
                raise ValueError(
                    f"{loop.place} counts past {LARGEST:,}, where a kernel's integers end. Split the work."
                )

    def box(self, array: str, shape: Sequence[int], valuation: Valuation, *, written: bool) -> Box:
        """A part of an array that holds every element that is read, or written, by an index in range."""
        sides = []
        for terms, size in zip(self._terms[array, written], shape, strict=False):
            first, last = math.inf, -math.inf
            for term in terms:
                low, high = valuation.linear(term).bounds
                first, last = min(first, low), max(last, high)
                if first <= 0 and last >= size - 1:
                    break
            sides.append(slice(int(min(max(first, 0), size)), int(max(min(last + 1, size), 0))))
        return tuple(sides)

    @functools.cached_property
    def _terms(self) -> dict[tuple[str, bool], list[set[Term]]]:
        """For each array and direction, the indices on each axis."""
        found: dict[tuple[str, bool], list[tuple[Term, ...]]] = {}
        for access in self.accesses:
            found.setdefault((access.array, access.kind != "read"), []).append(access.indices)
        return {key: [set(axis) for axis in zip(*indices, strict=False)] for key, indices in found.items()}
