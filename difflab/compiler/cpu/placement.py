"""Decides which loops of a function get lanes, and which one threads divide."""

import functools
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import NamedTuple

from difflab.compiler.analysis.dependence import Prover, by_memory
from difflab.compiler.analysis.footprint import Access, Footprint
from difflab.compiler.analysis.sums import floats_that_decide, is_only_summed
from difflab.compiler.ir.nodes import ACCESSES, Block, Branch, Loop, Value, loops_of, values_of, written_memories
from difflab.compiler.passes.dead_code import remove_dead_code

_CARRIES = "each iteration of its loop needs a variable from the last"


class Placement(NamedTuple):
    in_lanes: frozenset[Loop]
    lane_obstacle: str | None
    on_threads: frozenset[Loop] = frozenset()
    thread_obstacle: str | None = None
    shared: Sequence[str] = ()  # the memories to which several threads add
    thread_depth: int = 0  # of the loop that they divide


def place(code: Block, depths: Sequence[int], short: Container[int], split_depth: int, is_parallel: bool) -> Placement:
    """See `functions.Options`. An adjoint's loop whose order does not matter is also turned to run forwards."""
    judge = _Judge(code)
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
    placed, nest = Placement(frozenset(in_lanes), lane_obstacle), outer_nest(code)
    if not nest or _is_tied(code):
        return placed._replace(thread_obstacle="it is not one loop")
    for depth in reversed(range(min(split_depth + 1, len(nest)))):
        obstacle, shared = judge.thread_obstacle(nest[: depth + 1], is_vouched=False)
        if obstacle is None:
            return placed._replace(on_threads=frozenset([nest[depth]]), shared=shared, thread_depth=depth)
    vouched = [loop for loop in nest[: split_depth + 1] if loop.is_parallel and is_parallel]
    if vouched:
        obstacle, shared = judge.thread_obstacle(vouched, is_vouched=True)
    return placed._replace(
        on_threads=frozenset(() if obstacle else vouched[-1:]),
        thread_obstacle=obstacle,
        shared=shared,
        thread_depth=nest.index(vouched[-1]) if vouched else 0,
    )


class _Judge:
    def __init__(self, code: Block) -> None:
        footprint = Footprint.of(code)
        self.accesses, self._valuation = footprint.accesses, footprint.valuation({})
        self._code = code

    @functools.cached_property
    def _deciding(self) -> set[Hashable]:
        return floats_that_decide(self._code)

    def lane_obstacle(self, loop: Loop) -> str | None:
        """Why its iterations must run in order, if they must."""
        if not all(is_only_summed(entry, loop) and entry.current not in self._deciding for entry in loop.carried):
            return _CARRIES
        obstacle = _sequence_obstacle(loop)
        if obstacle:
            return obstacle
        prover = Prover(self._valuation)
        for memory, own in self._written_in(loop).items():
            if not (
                _is_sum(own) or _is_flag(memory, loop.body) or prover.are_independent(own, loop, may_share_sums=True)
            ):
                return _clash(memory)
        return None

    def wastes_lanes(self, loop: Loop) -> bool:
        """Whether a loop around it would use them better: its length varies, or its lanes must be added up."""
        length = self._valuation.linear(loop.stop).plus(self._valuation.linear(loop.start), -1)
        return _has_running_values(loop) or any(atom.block and atom.block.loop for atom in length.weights)

    def thread_obstacle(self, nest: Sequence[Loop], is_vouched: bool) -> tuple[str | None, Sequence[str]]:
        """For threads that each run all of these nested loops but the last, whose iterations they divide."""
        outermost, divided, shared = nest[0], nest[-1], []
        obstacle = next(filter(None, map(_order_obstacle, nest)), None)
        if obstacle:
            return obstacle, ()
        prover = Prover(self._valuation)
        for memory, own in self._written_in(outermost).items():
            if not all(divided in access.loops for access in own):
                return _clash(memory), ()
            if _is_flag(memory, outermost.body) or prover.are_independent(own, divided, outermost.body):
                continue
            if _is_sum(own):
                shared.append(memory)
            elif not is_vouched or any(access.kind == "accumulate" for access in own):
                return _clash(memory), ()
        return None, shared

    def _written_in(self, loop: Loop) -> dict[str, list[Access]]:
        """All the loop's accesses to each memory that it writes."""
        inside = by_memory(access for access in self.accesses if loop in access.loops)
        return {memory: own for memory, own in inside.items() if any(access.is_write for access in own)}


def _order_obstacle(loop: Loop) -> str | None:
    """Apart from memory."""
    return _CARRIES if _has_running_values(loop) else _sequence_obstacle(loop)


def _has_running_values(loop: Loop) -> bool:
    sums = (addition.args[0] for addition in values_of(loop.body, "add_to_sum"))
    return bool(loop.carried) or not all(own.block.is_within(loop.body) for own in sums)


def _sequence_obstacle(loop: Loop) -> str | None:
    """What it prints has an order, and so has what it leaves on a stack."""
    if values_of(loop.body, "print"):
        return "it prints"
    pushes, pops = ({value.detail for value in values_of(loop.body, op)} for op in ("push", "pop"))
    return _CARRIES if pushes != pops else None


def _clash(memory: str) -> str:
    return f"one element may write a place in {memory} that another uses"


def _is_sum(accesses: Sequence[Access]) -> bool:
    return all(access.kind == "accumulate" for access in accesses)


def _is_flag(memory: str, body: Block) -> bool:
    """Whether every iteration that accesses it stores the same value in the same place."""
    first, *others = (access for access in values_of(body, *ACCESSES) if access.detail.array.memory == memory)
    is_alike = all((access.op, access.args) == ("store", first.args) for access in (first, *others))
    return is_alike and not any(value.block.is_within(body) for value in first.args)


def keep_loop(code: Block, number: int) -> int:
    """Remove all outermost loops but one, if nothing around them depends on any. Returns how many there are to keep."""
    loops = _loops_in(code)
    is_plain = all(isinstance(node, Loop) or (isinstance(node, Value) and node.op != "print") for node in code.nodes)
    if len(loops) < 2 or not is_plain or _is_tied(code) or any(map(_order_obstacle, loops)):
        return 1
    code.nodes = [node for node in code.nodes if node is loops[number] or not isinstance(node, Loop)]
    remove_dead_code(code)
    return len(loops)


def outer_nest(code: Block) -> list[Loop]:
    """The outermost loop, if there is just one, and each only loop inside the last whose bounds never change."""
    nest, loops = list[Loop](), _loops_in(code)
    while len(loops) == 1 and all(end.block is code for end in (loops[0].start, loops[0].stop)):
        nest.append(loops[0])
        loops = _loops_in(loops[0].body)
    return nest


def _is_tied(code: Block) -> bool:
    """Whether anything outside the outermost loops prints, or uses memory that changes. Each thread would do it."""
    written = written_memories(code)
    outside = (value for value in values_of(code, "print", *ACCESSES) if value.block.loop is None)
    is_in_branch = any(
        loops_of(block) for node in code.nodes if isinstance(node, Branch) for block in (node.yes, node.no)
    )
    return is_in_branch or any(value.op == "print" or value.detail.array.memory in written for value in outside)


def _is_nested_with(loop: Loop, others: Sequence[Loop]) -> bool:
    """Whether it lies in one of the others, or one of them in it."""
    return any(loop.body.is_within(other.body) or other.body.is_within(loop.body) for other in others)


def _loops_in(block: Block) -> list[Loop]:
    return [node for node in block.nodes if isinstance(node, Loop)]


def _outermost_loops(block: Block) -> list[Loop]:
    """Also those in its branches."""
    return [loop for loop in loops_of(block) if loop.body.parent is not None and loop.body.parent.loop is block.loop]


def _loops_at(loop: Loop, depth: int) -> Iterator[Loop]:
    if depth == 0:
        yield loop
    for inner in _outermost_loops(loop.body) if depth else ():
        yield from _loops_at(inner, depth - 1)
