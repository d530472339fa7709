"""All that launches of a kernel have in common, if they differ only in addresses, floats and shifts."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch

from difflab.compiler.analysis.linear_forms import Interval
from difflab.compiler.backend import Backend, Schedule
from difflab.runtime.kernels.aliases import Alias, ArrayType
from difflab.runtime.kernels.analysis import Analysis
from difflab.runtime.kernels.kernel_tracing import RANDOM_KEY, TracedKernel
from difflab.runtime.kernels.regions import Move, Region
from difflab.runtime.kernels.schedules import GRADIENT, MARKS, TANGENT, Request, make_schedule


class Variant(NamedTuple):
    """What to run, and on which further arrays: gradients, tangents or marks, whose addresses follow its words."""

    is_adjoint: bool = False
    dtypes: tuple[tuple[str, torch.dtype], ...] = ()  # of those, by name, or new ones for the kernel's own arrays
    aliases: tuple[Alias, ...] = ()  # among the further arrays
    is_tangent: bool = False


class Plan:
    """A launch's *words* are its numbers, its random key, and the addresses of its arrays."""

    def __init__(
        self,
        traced: TracedKernel,
        types: Mapping[str, ArrayType],
        integers: Mapping[str, int],
        contents: Mapping[str, Interval],
        aliases: tuple[Alias, ...],
        check_order: bool,
        backend: Backend,
    ) -> None:
        """`integers` are those of any one launch. See `Analysis` for `contents`."""
        self.traced, self.types, self.footprint = traced, types, traced.code.footprint
        shapes = {name: type.shape for name, type in types.items()}
        self.analysis = Analysis(traced.code, shapes, integers, contents, aliases)
        numbers = [parameter.name for parameter in traced.parameters if parameter.kind in ("int", "float")]
        self.columns = {name: column for column, name in enumerate([*numbers, RANDOM_KEY, *types])}  # of the words
        self._integers, self._aliases, self._check_order = integers, aliases, check_order
        self._backend = backend
        self._schedules: dict[tuple[Variant, int], Schedule] = {}

    @functools.cached_property
    def replayed(self) -> frozenset[str]:
        """The arrays that the generated adjoint needs as they were before the launch, and changes as the launch did."""
        return self.analysis.overwritten if self._check_order else frozenset()

    @functools.cached_property
    def read_regions(self) -> dict[str, Region]:
        return {name: self._region(name, is_written=False) for name in self.types if name in self.footprint.reads}

    @functools.cached_property
    def written_regions(self) -> dict[str, Region]:
        return {name: self._region(name, is_written=True) for name in self.types if name in self.footprint.writes}

    def schedule(self, variant: Variant) -> Schedule:
        key = variant, self._backend.thread_count()
        schedule = self._schedules.get(key)
        if schedule is None:
            request, shared = self._request(*key), self.traced.schedules
            schedule = shared.get(request) or shared.put(request, make_schedule(self.traced, request))
            self._schedules[key] = schedule
        return schedule

    def _request(self, variant: Variant, threads: int) -> Request:
        analysis, types = self.analysis, dict(self.types)
        for name, dtype in variant.dtypes:
            types[name] = ArrayType(
                dtype, types[name.removeprefix(TANGENT).removeprefix(GRADIENT).removeprefix(MARKS)].shape
            )
        threads = 1 if self.traced.code.prints else threads
        replayed = self.replayed if variant.is_adjoint or variant.is_tangent else None
        is_parallel = not self._check_order or (threads > 1 and not replayed and analysis.is_parallel)
        aliases = self._aliases + variant.aliases
        return Request(
            (*types.items(),),
            aliases,
            replayed,
            is_parallel,
            analysis.extents,
            analysis.iterations,
            self._backend,
            threads,
            variant.is_adjoint,
            variant.is_tangent,
        )

    def _region(self, name: str, *, is_written: bool) -> Region:
        moves = {
            axis: Move(self.columns[argument], self._integers[argument], weight)
            for argument, shift in self.traced.shifts.items()
            for (array, axis), weight in shift.weights.items()
            if array == name
        }
        bounds = self.analysis.index_bounds(name, is_written=is_written)
        return Region(self.types[name], self.columns[name], bounds, moves)
