"""Decides which loops of a function a GPU's threads divide, and which sums must then be atomic."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from difflab.compiler.analysis.parallel import LoopJudge, divisible_nest, nest_from
from difflab.compiler.ir.nodes import ACCESSES, SUMS, WRITES, Block, Branch, Loop, bits, values_of, written_memories


class Nest(NamedTuple):
    """Each thread takes one iteration of each of the `loops` at a time."""

    outermost: Loop
    loops: Sequence[Loop]
    depths: Sequence[int]  # of each
    atomic: frozenset[str]  # the memories to which several threads add


class Placement(NamedTuple):
    """Without any `nests`, one thread does all. Otherwise every thread runs the code around them."""

    nests: Sequence[Nest] = ()
    obstacle: str | None = None
    has_barriers: bool = False  # one after each nest
    run: int = 1  # so many consecutive iterations fall to one thread. It must divide their number.


def place(code: Block, is_vouched: bool, has_lanes: bool) -> Placement:
    """If it `is_vouched`, no iteration of a loop that `is_parallel` uses what another stores."""
    found = _Divider(code, is_vouched, has_lanes).divide(divisible_nest(code), 0)
    return Placement([found]) if isinstance(found, Nest) else Placement(obstacle=found)


def place_within(code: Block) -> Placement:
    """All threads take the outer loops in order, and divide those within, as the sweeps of an iteration."""
    is_possible = not values_of(code, "print", "push")
    nests = _Divider(code, is_vouched=False, has_lanes=False).nests_within(code, 0) if is_possible else None
    return Placement(nests, has_barriers=True) if nests else Placement(obstacle="it has no inner loop to divide")


class _Divider:
    def __init__(self, code: Block, is_vouched: bool, has_lanes: bool) -> None:
        self._judge, self._is_vouched, self._has_lanes = LoopJudge(code), is_vouched, has_lanes
        self._narrow = {write.detail.array.memory for write in values_of(code, *SUMS) if bits(write.type) < 32}
        self._written = written_memories(code)

    def divide(self, loops: Sequence[Loop], depth: int) -> Nest | str:
        """Or says why not. A loop within an element is divided too, unless that takes more atomic sums.

        With lanes a row has few threads, and that holds for any inner loop.
        """
        levels, atomic, obstacles = list[int](), set[str](), list[str]()
        for level, loop in enumerate(loops):
            obstacle, shared = self._judged(loops[: level + 1])
            if obstacle is not None:
                obstacles.append(obstacle)
            elif not levels or (loop.is_parallel and not self._has_lanes) or atomic.issuperset(shared):
                atomic.update(shared)
                if _may_be_long(loop):
                    levels.append(level)
        if not levels:
            return next(iter(obstacles), "it has one element" if loops else "it is not one loop")
        return Nest(
            loops[0], [loops[level] for level in levels], [depth + level for level in levels], frozenset(atomic)
        )

    def _judged(self, loops: Sequence[Loop]) -> tuple[str | None, Sequence[str]]:
        if self._is_vouched and loops[-1].is_parallel:
            obstacle, shared = self._judge.shared_sums(loops)
        else:
            obstacle, shared = self._judge.thread_obstacle(loops, is_vouched=False)
        if self._narrow.intersection(shared):
            obstacle = f"a GPU has no atomic sum for the type of {min(self._narrow.intersection(shared))}"
        return obstacle, shared

    def nests_within(self, block: Block, depth: int) -> list[Nest] | None:
        """Those that hold every access to memory that changes, if all threads can run the rest of the block alike."""
        found: list[list[Nest] | None] = []
        for node in block.nodes:
            if isinstance(node, Branch):
                found += self.nests_within(node.yes, depth), self.nests_within(node.no, depth)
            elif isinstance(node, Loop):
                found.append(self._nests_of(node, depth))
            elif node.op in ACCESSES and node.detail.array.memory in self._written:
                return None
        return None if None in found else list(itertools.chain.from_iterable(filter(None, found)))

    def _nests_of(self, loop: Loop, depth: int) -> list[Nest] | None:
        nest = self.divide(nest_from(loop), depth) if depth and values_of(loop.body, *WRITES) else None
        if isinstance(nest, Nest):
            return [nest]
        inner = self.nests_within(loop.body, depth + 1)
        return None if inner and loop.condition is not None else inner  # a fault would end it for one thread alone


def _may_be_long(loop: Loop) -> bool:
    return not (loop.start.is_constant and loop.stop.is_constant and loop.stop.detail - loop.start.detail <= 1)
