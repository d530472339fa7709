"""Decides which loops of a function get lanes, and which one threads divide."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from difflab.compiler.analysis import independence
from difflab.compiler.ir.nodes import Block, Branch, Loop, accesses, remove_dead_code, walk, written_memories


class Placement(NamedTuple):
    in_lanes: frozenset[Loop]
    lane_obstacle: str | None
    on_threads: frozenset[Loop]
    thread_obstacle: str | None
    shared: Sequence[str]
    has_inner_loops: bool  # other than in one nest


def place(code: Block, depths: Sequence[int], split_depth: int, is_parallel: bool) -> Placement:
    """See `functions.Options`. An adjoint's loop whose order does not matter is also turned to run forwards."""
    obstacles = {node: independence.lane_obstacle(node) for node in walk(code) if isinstance(node, Loop)}
    for loop, obstacle in obstacles.items():
        loop.is_backwards &= obstacle is not None
    outermost, in_lanes, reasons = _loops_in(code), set[Loop](), list[str | None]()
    for loop in outermost:
        levels = [list(_loops_at(loop, depth)) for depth in depths]
        in_lanes.update(chosen := next(filter(None, ([n for n in level if not obstacles[n]] for level in levels)), []))
        reasons += [] if chosen else [obstacles[inner] for level in reversed(levels) for inner in level]
    lane_obstacle = None if in_lanes or not accesses(code) else next(iter(reasons), "it has too few elements")
    nest = _nest(code)
    has_inner_loops = len(obstacles) > len(nest)
    if not nest or _is_tied(code):
        return Placement(frozenset(in_lanes), lane_obstacle, frozenset(), "it is not one loop", (), has_inner_loops)
    for depth in reversed(range(min(split_depth + 1, len(nest)))):
        if (sharing := independence.sharing(nest[: depth + 1])).obstacle is None:
            return Placement(frozenset(in_lanes), lane_obstacle, frozenset([nest[depth]]), *sharing, has_inner_loops)
    if is_parallel and not any(loop.carried for loop in nest[: split_depth + 1]):  # lanes could spoil others' elements
        divided = frozenset(nest[: split_depth + 1][-1:])
        return Placement(frozenset(), sharing.obstacle, divided, None, (), has_inner_loops)
    return Placement(frozenset(in_lanes), lane_obstacle, frozenset(), *sharing, has_inner_loops)


def keep_loop(code: Block, number: int) -> int:
    """Remove all outermost loops but one, if nothing around them depends on any. Returns how many there are to keep."""
    loops = _loops_in(code)
    if _is_tied(code) or len(loops) < 2 or any(loop.carried for loop in loops) or Branch in map(type, code.nodes):
        return 1
    code.nodes = [node for node in code.nodes if node is loops[number] or not isinstance(node, Loop)]
    remove_dead_code(code)
    return len(loops)


def _is_tied(code: Block) -> bool:
    """Whether memory that changes is used outside the outermost loops, where each thread would use it again."""
    written, bodies = written_memories(code), [loop.body for loop in _loops_in(code)]
    return any(a.detail.array.memory in written and not any(map(a.block.is_within, bodies)) for a in accesses(code))


def _loops_in(block: Block) -> list[Loop]:
    return [node for node in block.nodes if isinstance(node, Loop)]


def _nest(code: Block) -> list[Loop]:
    """The outermost loop, if there is just one, and each only loop inside the last whose bounds never change."""
    nest, block = list[Loop](), code
    while len(loops := _loops_in(block)) == 1 and all(end.block is code for end in (loops[0].start, loops[0].stop)):
        nest, block = [*nest, loops[0]], loops[0].body
    return nest


def _loops_at(loop: Loop, depth: int) -> Iterator[Loop]:
    if depth == 0:
        yield loop
    for inner in walk(loop.body) if depth else ():
        if isinstance(inner, Loop) and inner.body.parent is not None and inner.body.parent.loop is loop.body:
            yield from _loops_at(inner, depth - 1)
