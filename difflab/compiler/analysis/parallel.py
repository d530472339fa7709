"""Finds the loops whose iterations may run at once, as lanes or on threads, and says why others may not."""

import functools
from collections.abc import Hashable, Sequence

from difflab.compiler.analysis.dependence import Prover, by_memory
from difflab.compiler.analysis.footprint import Access, Footprint
from difflab.compiler.analysis.sums import floats_that_decide, is_only_summed
from difflab.compiler.ir.nodes import ACCESSES, Block, Branch, Loop, Value, loops_of, values_of, written_memories

_CARRIES = "each iteration of its loop needs a variable from the last"


class LoopJudge:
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

    def shared_sums(self, nest: Sequence[Loop]) -> tuple[str | None, Sequence[str]]:
        """The same, for a loop that is vouched for, and threads that have atomic sums."""
        prover, written = Prover(self._valuation), self._written_in(nest[0])
        for memory, own in written.items():
            if not all(nest[-1] in access.loops for access in own):
                return _clash(memory), ()
        summed = {memory: own for memory, own in written.items() if any(access.kind == "accumulate" for access in own)}
        shared = [memory for memory, own in summed.items() if not prover.are_independent(own, nest[-1], nest[0].body)]
        return next(filter(None, map(_order_obstacle, nest)), None), shared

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


def separable_loops(code: Block) -> list[Loop]:
    """The outermost loops, if there are several and nothing around them depends on any."""
    loops = _loops_in(code)
    is_plain = all(isinstance(node, Loop) or (isinstance(node, Value) and node.op != "print") for node in code.nodes)
    return [] if len(loops) < 2 or not is_plain or _is_tied(code) or any(map(_order_obstacle, loops)) else loops


def divisible_nest(code: Block) -> list[Loop]:
    """The nest from the outermost loop, if there is just one."""
    loops = [] if _is_tied(code) else _loops_in(code)
    return nest_from(loops[0]) if len(loops) == 1 else []


def nest_from(outermost: Loop) -> list[Loop]:
    """That loop, and each only loop inside the last whose bounds do not change within it."""
    nest, loops, around = list[Loop](), [outermost], outermost.body.parent
    assert around is not None
    while len(loops) == 1 and all(around.is_within(end.block) for end in (loops[0].start, loops[0].stop)):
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


def _loops_in(block: Block) -> list[Loop]:
    return [node for node in block.nodes if isinstance(node, Loop)]
