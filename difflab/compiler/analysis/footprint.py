"""Which elements of which arrays a kernel accesses, in the order of its source."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from difflab.compiler.analysis.linear_forms import UNBOUNDED, Interval, Valuation
from difflab.compiler.ir.nodes import ACCESSES, MAX_VALUES, Array, Block, Branch, Loop, Value

Kind = Literal["load", "store", "accumulate"]

_KINDS: dict[str, tuple[Kind, ...]] = {"load": ("load",), "store": ("store",), "accumulate": ("accumulate",)}
_KINDS |= {"checked_add": ("accumulate",), "atomic_add": ("load", "accumulate")}
_UNKNOWN_ITERATIONS = 16  # a guess, for a loop that ends where its data say
_SKEW = 64  # a guess at how much oftener than the mean one entry is read at computed indices


class Access(NamedTuple):
    memory: str
    kind: Kind
    position: object  # to start a message with
    indices: tuple[Value, ...] = ()  # of the first axes. It touches all of any others.
    loops: tuple[Loop, ...] = ()  # those around it, the outermost first
    view: Array | None = None  # indices into different views of one memory cannot be compared

    @property
    def is_write(self) -> bool:
        return self.kind != "load"


@dataclasses.dataclass(frozen=True, eq=False)
class Footprint:
    accesses: Sequence[Access]
    loops: Mapping[Value, Loop] = dataclasses.field(default_factory=dict)  # by their counters

    @staticmethod
    def of(code: Block) -> "Footprint":
        loops: dict[Value, Loop] = {}
        return Footprint(list(_accesses(code, (), loops)), loops)

    def renamed(self, views: Mapping[Array, Array]) -> "Footprint":
        """With a new view, and its memory, for each array."""
        renamed = ((access, views[access.view]) for access in self.accesses if access.view is not None)
        return Footprint([Access(view.memory, *access[1:5], view) for access, view in renamed], self.loops)

    def valuation(self, numbers: Mapping[str, int], contents: Callable[[str], Interval] | None = None) -> Valuation:
        return Valuation(self.loops, numbers, contents or (lambda _: UNBOUNDED))

    @functools.cached_property
    def reads(self) -> frozenset[str]:
        return frozenset(access.memory for access in self.accesses if access.kind == "load")

    @functools.cached_property
    def writes(self) -> frozenset[str]:
        return frozenset(access.memory for access in self.accesses if access.is_write)

    @functools.cached_property
    def assigns(self) -> frozenset[str]:
        return frozenset(access.memory for access in self.accesses if access.kind == "store")

    def first_write(self, memory: str) -> Access:
        return next(access for access in self.accesses if access.memory == memory and access.is_write)

    def index_bounds(self, memory: str, valuation: Valuation, *, is_written: bool) -> list[Interval]:
        """For each axis of an array, the range of the indices at which it is read, or written."""
        by_axis = ([*map(valuation.bounds, indices)] for indices in self._indices_by_axis[memory, is_written])
        return [(min(low for low, _ in bounds), max(high for _, high in bounds)) for bounds in by_axis]

    def reads_per_entry(self, memory: str, size: int, valuation: Valuation) -> float:
        """Roughly how often one of an array's `size` entries is read, and so how many terms its gradient has."""
        busiest = 0.0
        for access in self._distinct_reads.get(memory, ()):
            forms = [valuation.linear(index) for index in access.indices]
            reads = math.prod(likely_iterations(loop, valuation) for loop in access.loops)
            places = min(math.prod(high - low + 1 for low, high in (form.bounds for form in forms)), max(size, 1))
            if any(atom.is_computed for form in forms for atom in form.weights):
                places = max(places / _SKEW, 1)
            busiest = max(busiest, reads / max(places, 1))
        return busiest

    def iterations(self, valuation: Valuation) -> float:
        """Roughly how often an access in a loop runs, on average."""
        total = sum(
            count * math.prod(likely_iterations(loop, valuation) for loop in nest) for nest, count in self.nests.items()
        )
        return total / self.nests.total() if self.nests else 1

    def extents(self, valuation: Valuation) -> list[float]:
        """Roughly how many iterations each level of its busiest nest of loops has."""
        found = ([likely_iterations(loop, valuation) for loop in nest] for nest in self.nests)
        return max(found, key=math.prod, default=[])

    @functools.cached_property
    def distinct_writes(self) -> dict[str, list[Access]]:
        """By memory."""
        found: dict[str, dict[object, Access]] = {}
        for access in self.accesses:
            if access.is_write:
                found.setdefault(access.memory, {}).setdefault((access.kind, access.indices, access.view), access)
        return {memory: list(writes.values()) for memory, writes in found.items()}

    @functools.cached_property
    def nests(self) -> collections.Counter[tuple[Loop, ...]]:
        """How many accesses each nest of loops has."""
        return collections.Counter(access.loops for access in self.accesses if access.loops)

    @functools.cached_property
    def _indices_by_axis(self) -> dict[tuple[str, bool], list[set[Value]]]:
        """For each memory, as read and as written."""
        found: dict[tuple[str, bool], list[tuple[Value, ...]]] = {}
        for access in self.accesses:
            found.setdefault((access.memory, access.is_write), []).append(access.indices)
        return {key: [set(axis) for axis in zip(*indices, strict=False)] for key, indices in found.items()}

    @functools.cached_property
    def _distinct_reads(self) -> dict[str, list[Access]]:
        """One for all that differ only in constants."""
        found: dict[str, dict[object, Access]] = {}
        for access in self.accesses:
            if access.kind == "load":
                key = access.loops, *(None if index.is_constant else index for index in access.indices)
                found.setdefault(access.memory, {}).setdefault(key, access)
        return {memory: list(reads.values()) for memory, reads in found.items()}


def _accesses(block: Block, around: tuple[Loop, ...], loops: dict[Value, Loop]) -> Iterator[Access]:
    for node in block.nodes:
        if isinstance(node, Loop):
            loops[node.counter] = node
            yield from _accesses(node.body, (*around, node), loops)
        elif isinstance(node, Branch):
            yield from _accesses(node.yes, around, loops)
            yield from _accesses(node.no, around, loops)
        elif node.op in ACCESSES:
            array = node.detail.array
            for kind in _KINDS.get(node.op, ("load", "store")):
                yield Access(array.memory, kind, node.position, node.detail.indices, around, array)


def likely_iterations(loop: Loop, valuation: Valuation) -> float:
    _, most = valuation.iterations(loop)
    return most if most < MAX_VALUES else _UNKNOWN_ITERATIONS
