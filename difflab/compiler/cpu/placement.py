"""Decides which loops of a function get lanes, and which one threads divide."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from difflab.compiler.analysis.parallel import LoopJudge, divisible_nest
from difflab.compiler.ir.nodes import Block, Loop, loops_of, values_of


class Placement(NamedTuple):
    in_lanes: frozenset[Loop]
    lane_obstacle: str | None
    on_threads: frozenset[Loop] = frozenset()
    thread_obstacle: str | None = None
    shared: Sequence[str] = ()  # the memories to which several threads add
    thread_depth: int = 0  # of the loop that they divide


def place(code: Block, depths: Sequence[int], short: Container[int], split_depth: int, is_parallel: bool) -> Placement:
    """See `tasks.Options`. An adjoint's loop whose order does not matter is also turned to run forwards."""
    judge = LoopJudge(code)
    obstacles = {loop: judge.lane_obstacle(loop) for loop in loops_of(code)}
    for loop, obstacle in obstacles.items():
        loop.is_reversed &= obstacle is not None
    in_lanes, reasons = set[Loop](), list[str | None]()
    for loop in _outermost_loops(code):
        levels = {depth: list(_loops_at(loop, depth)) for depth in depths}
        is_poor = {depth: any(obstacles[own] or judge.wastes_lanes(own) for own in levels[depth]) for depth in depths}
        chosen: list[Loop] = []
        for depth in sorted(depths, key=lambda depth: (depth in short, is_poor[depth])):
            chosen += [inner for inner in levels[depth] if not obstacles[inner] and not _is_nested_with(inner, chosen)]
        in_lanes.update(chosen)
        reasons += [] if chosen else [obstacles[inner] for depth in reversed(depths) for inner in levels[depth]]
    lane_obstacle = None if in_lanes or not judge.accesses else next(iter(reasons), "it has too few elements")
    placed, nest = Placement(frozenset(in_lanes), lane_obstacle), divisible_nest(code)
    if not nest:
        return placed._replace(thread_obstacle="it is not one loop")
    for depth in reversed(range(min(split_depth + 1, len(nest)))):
        obstacle, shared = _thread_obstacle(judge, nest[: depth + 1], is_vouched=False)
        if obstacle is None:
            return placed._replace(on_threads=frozenset([nest[depth]]), shared=shared, thread_depth=depth)
    vouched = [loop for loop in nest[: split_depth + 1] if loop.is_parallel and is_parallel]
    if vouched:
        obstacle, shared = _thread_obstacle(judge, vouched, is_vouched=True)
    return placed._replace(
        on_threads=frozenset(() if obstacle else vouched[-1:]),
        thread_obstacle=obstacle,
        shared=shared,
        thread_depth=nest.index(vouched[-1]) if vouched else 0,
    )


def _thread_obstacle(judge: LoopJudge, nest: Sequence[Loop], is_vouched: bool) -> tuple[str | None, Sequence[str]]:
    """Each thread adds to a copy of a shared array, so none sees whether the whole sum overflows."""
    obstacle, shared = judge.thread_obstacle(nest, is_vouched)
    checked = {write.detail.array.memory for write in values_of(nest[0].body, "checked_add")}.intersection(shared)
    if checked:
        return f"several elements add to one signed integer in {min(checked)}, whose sum is checked", ()
    return obstacle, shared


def _is_nested_with(loop: Loop, others: Sequence[Loop]) -> bool:
    """Whether it lies in one of the others, or one of them in it."""
    return any(loop.body.is_within(other.body) or other.body.is_within(loop.body) for other in others)


def _outermost_loops(block: Block) -> list[Loop]:
    """Also those in its branches."""
    return [loop for loop in loops_of(block) if loop.body.parent is not None and loop.body.parent.loop is block.loop]


def _loops_at(loop: Loop, depth: int) -> Iterator[Loop]:
    if depth == 0:
        yield loop
    for inner in _outermost_loops(loop.body) if depth else ():
        yield from _loops_at(inner, depth - 1)
