"""Finds the memories of which each element of a function touches only a part of its own."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from difflab.compiler.cuda.placement import Nest, Placement
from difflab.compiler.ir.nodes import ACCESSES, Block, Loop, Value, values_of

Size = int | str  # a constant, or the name of an argument


class Use(NamedTuple):
    """How a function uses one memory."""

    is_written: bool
    sizes: Sequence[Size] | None = None  # of its array, if the first indices are always the divided loops' counters
    is_overwritten: bool = False  # each element stores all of its part, and does nothing else with it


def uses_of(code: Block, placed: Placement) -> dict[str, Use]:
    accesses: dict[str, list[Value]] = {}
    for access in values_of(code, *ACCESSES):
        accesses.setdefault(access.detail.array.memory, []).append(access)
    nest = _only_nest(placed)
    return {memory: _use(own, nest) for memory, own in accesses.items()}


def extents_of(placed: Placement) -> list[Size | None]:
    """Of the divided loops. None for one that the code computes."""
    nest = _only_nest(placed)
    return [_extent(loop) for loop in nest.loops] if nest else []


def _only_nest(placed: Placement) -> Nest | None:
    if placed.has_barriers or not placed.nests:
        return None
    return placed.nests[0] if all(loop.start.equals(0) for loop in placed.nests[0].loops) else None


def _extent(loop: Loop) -> Size | None:
    return loop.stop.detail if loop.stop.op in ("constant", "argument") else None


def _use(accesses: Sequence[Value], nest: Nest | None) -> Use:
    is_written, array = any(access.op != "load" for access in accesses), accesses[0].detail.array
    if nest is None or array.start != 0 or any(access.detail.array != array for access in accesses):
        return Use(is_written)
    counters = tuple(loop.counter for loop in nest.loops)
    if any(tuple(map(_unguarded, access.detail.indices[: len(counters)])) != counters for access in accesses):
        return Use(is_written)
    return Use(is_written, array.sizes, _is_overwritten(accesses, nest))


def _unguarded(index: Value) -> Value:
    """One that fails its check stops the launch, so where it then lands does not matter."""
    return index.args[1] if index.op == "select" and index.detail else index


def _is_overwritten(accesses: Sequence[Value], nest: Nest) -> bool:
    rank, body = len(nest.loops), nest.loops[-1].body
    shape = accesses[0].detail.array.sizes[rank:]
    if nest.depths[-1] != rank - 1 or any(access.op != "store" for access in accesses):
        return False
    if not all(isinstance(size, int) for size in shape):
        return False
    entries = {access.detail.indices[rank:] for access in accesses if access.block is body}
    stored = {tuple(index.detail for index in entry) for entry in entries if _is_known(entry, shape)}
    return len(stored) == math.prod(shape)


def _is_known(entry: Sequence[Value], shape: Sequence[int]) -> bool:
    return all(index.is_constant and 0 <= index.detail < size for index, size in zip(entry, shape, strict=True))
