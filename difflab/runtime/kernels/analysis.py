"""What the prover finds out about a launch, once its sizes and integer arguments are known."""

import functools
import math
from collections.abc import Mapping, Sequence

from difflab.compiler.analysis.dependence import Prover, by_memory
from difflab.compiler.analysis.linear_forms import UNBOUNDED, Interval, size_name
from difflab.compiler.pipeline import TracedCode
from difflab.runtime.kernels.aliases import Alias

_SMALLEST_FOR_THREADS = 2**10  # iterations. Below that, a proof for threads would cost more than they gain.


class Analysis:
    def __init__(
        self,
        code: TracedCode,
        shapes: Mapping[str, Sequence[int]],
        integers: Mapping[str, int],
        contents: Mapping[str, Interval],
        aliases: Sequence[Alias],
    ) -> None:
        """`contents` has the range of the values in some integer arrays."""
        self._own, self._shapes, self._aliases = code.footprint, shapes, aliases
        sizes = {size_name(name, axis): size for name, shape in shapes.items() for axis, size in enumerate(shape)}
        numbers = {**sizes, **integers}
        self._valuation = self._own.valuation(numbers, lambda name: contents.get(name, UNBOUNDED))
        self._by_memory = self._own
        if aliases:
            memories = {alias.name: alias for alias in aliases}
            views = {array: array for array in code.arrays}
            for array in (array for array in code.arrays if array.memory in memories):
                alias = memories[array.memory]
                sizes_or_name = tuple(shapes[alias.name]) if alias.is_same_view else (alias.name,)
                views[array] = array._replace(memory=alias.memory, sizes=sizes_or_name)
            self._by_memory = self._own.renamed(views)

    @functools.cached_property
    def overwritten(self) -> frozenset[str]:
        """The arrays in which the launch may overwrite what it has read."""
        found = {read.memory for read, _ in Prover(self._valuation).overwritten_reads(self._by_memory.accesses)}
        return frozenset(found | {alias.name for alias in self._aliases if alias.memory in found})

    @functools.cached_property
    def is_parallel(self) -> bool:
        """Whether the iterations of each loop that the source calls parallel share only what they add to."""
        if self.iterations < _SMALLEST_FOR_THREADS:
            return False
        prover, footprint = Prover(self._valuation), self._by_memory
        for nest in {tuple(loop for loop in loops if loop.is_parallel) for loops in footprint.nests} - {()}:
            for own in by_memory(access for access in footprint.accesses if nest[0] in access.loops).values():
                is_plain = len({access.kind for access in own}) == 1 and own[0].kind != "store"
                if not is_plain and not all(prover.are_independent(own, loop, nest[0].body) for loop in nest):
                    return False
        return True

    @functools.cached_property
    def iterations(self) -> int:
        """Roughly, as a power of two, so that launches of like size share a schedule."""
        return _rounded(self._own.iterations(self._valuation))

    @functools.cached_property
    def extents(self) -> tuple[int, ...]:
        return tuple(map(_rounded, self._own.extents(self._valuation)))

    @functools.cached_property
    def reads_per_entry(self) -> dict[str, float]:
        """For each array that is read: roughly how many terms the launch adds to one entry of its gradient."""
        sizes = {name: math.prod(self._shapes[name]) for name in self._own.reads}
        return {name: self._own.reads_per_entry(name, size, self._valuation) for name, size in sizes.items()}

    def index_bounds(self, name: str, *, is_written: bool) -> list[Interval]:
        return self._own.index_bounds(name, self._valuation, is_written=is_written)


def _rounded(count: float) -> int:
    return int(2 ** (max(int(count), 1).bit_length() - 1))
