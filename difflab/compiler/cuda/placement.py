"""Decides which loops of a function a GPU's threads divide, and which sums must then be atomic."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from difflab.compiler.analysis.parallel import LoopJudge, divisible_nest
from difflab.compiler.ir.nodes import SUMS, Block, Loop, bits, values_of


class Placement(NamedTuple):
    """Each thread takes one iteration of each of the `loops` at a time. Without any, one thread does all."""

    loops: Sequence[Loop] = ()
    depths: Sequence[int] = ()  # of each
    atomic: frozenset[str] = frozenset()  # the memories to which several threads add
    obstacle: str | None = None


def place(code: Block, is_vouched: bool) -> Placement:
    """If it `is_vouched`, no iteration of a loop that `is_parallel` uses what another stores.

    A loop within an element is divided too, unless that takes more atomic sums.
    """
    nest = divisible_nest(code)
    if not nest:
        return Placement(obstacle="it is not one loop")
    judge, depths, atomic, obstacles = LoopJudge(code), list[int](), set[str](), list[str]()
    narrow = {write.detail.array.memory for write in values_of(code, *SUMS) if bits(write.type) < 32}
    for depth, loop in enumerate(nest):
        if is_vouched and loop.is_parallel:
            obstacle, shared = judge.shared_sums(nest[: depth + 1])
        else:
            obstacle, shared = judge.thread_obstacle(nest[: depth + 1], is_vouched=False)
        if narrow.intersection(shared):
            obstacle = f"a GPU has no atomic sum for the type of {min(narrow.intersection(shared))}"
        is_only_loop = not any(map(_may_be_long, (nest[outer] for outer in depths)))
        if obstacle is not None:
            obstacles.append(obstacle)
        elif loop.is_parallel or is_only_loop or atomic.issuperset(shared):
            depths.append(depth)
            atomic.update(shared)
    depths = list(itertools.compress(depths, (_may_be_long(nest[depth]) for depth in depths)))
    if not depths:
        return Placement(obstacle=next(iter(obstacles), "it has one element"))
    return Placement([nest[depth] for depth in depths], depths, frozenset(atomic))


def _may_be_long(loop: Loop) -> bool:
    return not (loop.start.is_constant and loop.stop.is_constant and loop.stop.detail - loop.start.detail <= 1)
