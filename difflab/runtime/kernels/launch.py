"""One call of a kernel, which runs it or its generated adjoint on the tensors' own memory."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from difflab.compiler.analysis.footprint import Footprint
from difflab.compiler.analysis.linear_forms import Interval
from difflab.compiler.cpu.launcher import thread_count
from difflab.compiler.cpu.schedule import address, word
from difflab.runtime.kernels.aliases import Alias, find_aliases
from difflab.runtime.kernels.analysis import Analysis
from difflab.runtime.kernels.kernel_tracing import TracedKernel
from difflab.runtime.kernels.schedules import GRADIENT, MARKS, Request, make_schedule

_NONE: Mapping[str, Tensor] = {}
_LARGEST_INSPECTED = 64  # elements of an integer array, whose range the prover then knows


@dataclasses.dataclass
class Launch:
    """It holds no copies."""

    traced: TracedKernel
    arguments: tuple[Any, ...]
    check_order: bool
    random_key: int | None = None  # drawn from torch's generator when it first runs, if it needs one

    def __post_init__(self) -> None:
        named = list(zip(self.traced.parameters, self.arguments, strict=True))
        self.tensors: dict[str, Tensor] = {own.name: value for own, value in named if own.kind == "array"}
        self._numbers = {
            own.name: (int if own.kind == "int" else float)(value)
            for own, value in named
            if own.kind in ("int", "float")
        }

    @property
    def footprint(self) -> Footprint:
        return self.traced.code.footprint

    @functools.cached_property
    def aliases(self) -> tuple[Alias, ...]:
        return find_aliases(self.tensors, self.footprint.writes)

    @functools.cached_property
    def analysis(self) -> Analysis:
        """It looks into small integer arrays, so use it before anything changes them."""
        shapes = {name: tensor.shape for name, tensor in self.tensors.items()}
        integers = {name: value for name, value in self._numbers.items() if isinstance(value, int)}
        contents = self._contents()
        key = *shapes.values(), *integers.values(), *contents.items(), self.aliases
        found: Analysis | None = self.traced.analyses.get(key)
        return found or self.traced.analyses.put(
            key, Analysis(self.traced.code, shapes, integers, contents, self.aliases)
        )

    @property
    def replayed(self) -> frozenset[str]:
        """The arrays that its generated adjoint needs as they were before the launch, and changes as the launch did."""
        return self.analysis.overwritten if self.check_order else frozenset()

    def run(self, marks: Mapping[str, Tensor] = _NONE) -> None:
        """`marks` get a 1 where their arrays are assigned."""
        if self.traced.draws_random_numbers and self.random_key is None:
            self.random_key = int(torch.randint(2**62, (), device="cpu"))
        self._launch({MARKS + name: tensor for name, tensor in marks.items()}, None)

    def run_adjoint(self, gradients: Mapping[str, Tensor]) -> None:
        """Carry `gradients`, by the names of their arrays, back through this launch."""
        busy = self.analysis.busy_arrays & gradients.keys() if self.traced.precision == "f32" else ()
        sums = {name: torch.zeros_like(gradients[name], dtype=torch.float64) for name in busy}
        self._launch({GRADIENT + name: sums.get(name, tensor) for name, tensor in gradients.items()}, self.replayed)
        for name, total in sums.items():
            gradients[name].add_(total)

    def _launch(self, more: Mapping[str, Tensor], replayed: frozenset[str] | None) -> None:
        traced, analysis, tensors = self.traced, self.analysis, self.tensors | dict(more)
        threads = 1 if traced.code.prints else thread_count()
        request = Request(
            tuple([(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]),
            self.aliases + find_aliases(more, more),
            replayed,
            not self.check_order or (threads > 1 and not replayed and analysis.is_parallel),
            analysis.extents,
            analysis.iterations,
            threads,
        )
        schedule = traced.schedules.get(request) or traced.schedules.put(request, make_schedule(traced, request))
        stop = schedule.run(
            [*map(word, self._numbers.values()), self.random_key or 0, *map(address, tensors.values())], 0, 1
        )
        if stop is not None:
            raise stop.fault()

    def _contents(self) -> dict[str, Interval]:
        changing: Collection[str] = self.footprint.writes | {alias.name for alias in self.aliases}
        found: dict[str, Interval] = {}
        for name, tensor in self.tensors.items():
            if not tensor.is_floating_point() and 0 < tensor.numel() <= _LARGEST_INSPECTED and name not in changing:
                values = tensor.flatten().tolist()
                found[name] = min(values), max(values)
        return found
