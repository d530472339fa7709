"""All that built-in simulators and policies use and users cannot: the helpers for SIMD that is written by hand."""

import dataclasses

from difflab.engine.backend.kernel import Faults, Kernel
from difflab.engine.backend.lanes import anywhere, at, is_columns, run, spread, to_integer, total
from difflab.engine.execution.buffers import zeros as aligned_zeros
from difflab.engine.model.capacity import Size
from difflab.engine.model.program import Scratch
from difflab.engine.model.stages import Sweep


def in_columns(sweep: Sweep, margin: int) -> Sweep:
    """Its last index may be `lanes.Columns`, but for `margin` at each end."""
    return dataclasses.replace(sweep, margin=margin)


def with_whole_vectors(sweep: Sweep) -> Sweep:
    """Its own adjoint compiles with vectors kept whole, which rules out -v and abs(v)."""
    return dataclasses.replace(sweep, is_wide=True)


def with_twin(sweep: Sweep, twin: Sweep) -> Sweep:
    """`twin` computes the same in a form whose adjoint vectorises, and is differentiated in its place."""
    return dataclasses.replace(sweep, twin=twin)


def vectors(*shape: Size) -> Scratch:
    """A scratch field whose last axis, a power of two, is one SIMD vector. Stages use that axis only whole."""
    return dataclasses.replace(Scratch.of("", shape), is_wide=True)


__all__ = [
    "Faults", "Kernel", "aligned_zeros", "anywhere", "at", "in_columns", "is_columns", "run", "spread", "to_integer",
    "total", "vectors", "with_twin", "with_whole_vectors",
]  # fmt: skip
