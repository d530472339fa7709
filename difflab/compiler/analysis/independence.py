"""Proves that the turns of a loop may run at once, in lanes or on threads, or says why they may not.

A turn owns an element if one of its indices is `scale * counter + the same for all turns + a constant`, where the
constants differ by less than the scale. Turns are independent if each array that they write is either owned in
every access, or only added to.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from difflab.compiler.ir.nodes import Block, Loop, Value, accesses

_CARRIED = "each turn of its loop needs a variable from the last"


class Sharing(NamedTuple):
    obstacle: str | None  # why threads may not share the turns
    shared: Sequence[str] = ()  # the memories to which several of them would add


def lane_obstacle(loop: Loop) -> str | None:
    """Why its turns must run in order, if they must."""
    if loop.carried:
        return _CARRIED
    for memory, found in _written(loop.body).items():
        if not (_is_flag(found, loop.body) or _is_sum(found) or _owned_axes(found, loop, loop.body)):
            return _clash(memory)
    return None


def sharing(nest: Sequence[Loop]) -> Sharing:
    """For threads that each run all of these nested loops but the last, whose turns they divide."""
    outermost, loop, shared = nest[0].body, nest[-1], []
    if any(level.carried for level in nest):
        return Sharing(_CARRIED)
    for memory, found in _written(outermost).items():
        if not all(access.block.is_within(loop.body) for access in found):
            return Sharing(_clash(memory))
        # Lanes rewrite the gaps between their elements, so a thread must own whole rows.
        axes = _owned_axes(found, loop, outermost)
        has_rows = axes and not any(i.block.is_within(loop.body) for a in found for i in a.detail.indices[: axes[0]])
        if not (has_rows or _is_flag(found, outermost)):
            if not _is_sum(found):
                return Sharing(_clash(memory))
            shared.append(memory)
    return Sharing(None, shared)


def _clash(memory: str) -> str:
    return f"one element may write a place in {memory} that another uses"


def _written(block: Block) -> dict[str, list[Value]]:
    """All the accesses to each memory that is written."""
    by_memory = collections.defaultdict[str, list[Value]](list)
    for access in accesses(block):
        by_memory[access.detail.array.memory].append(access)
    return {memory: found for memory, found in by_memory.items() if any(access.op != "load" for access in found)}


def _is_sum(found: Sequence[Value]) -> bool:
    return all(access.op == "accumulate" for access in found)


def _is_flag(found: Sequence[Value], body: Block) -> bool:
    """Whether every turn that writes stores the same value in the same place."""
    is_alike = all(a.op == "store" and a.args == found[0].args for a in found)
    return is_alike and not any(value.block.is_within(body) for value in found[0].args)


def _owned_axes(found: Sequence[Value], loop: Loop, scope: Block) -> list[int]:
    if len({access.detail.array for access in found}) > 1:
        return []
    owned = []
    for axis, indices in enumerate(zip(*(access.detail.indices for access in found), strict=True)):
        forms = [_linear(index) for index in indices]
        constants = [form.pop(None, 0) for form in forms]
        scale, is_alike = forms[0].get(loop.counter, 0), all(form == forms[0] for form in forms)
        is_fixed = all(term is loop.counter or not (term and term.block.is_within(scope)) for term in forms[0])
        if is_alike and is_fixed and max(constants) - min(constants) < abs(scale):
            owned.append(axis)
    return owned


def _linear(index: Value) -> dict[Value | None, int]:
    """The factor of each term, and under None the constant."""
    if index.is_constant:
        return {None: index.detail}
    if index.op == "select" and index.detail:
        return _linear(index.args[1])
    if index.op == "mul" and index.args[1].is_constant:
        return {term: factor * index.args[1].detail for term, factor in _linear(index.args[0]).items()}
    if index.op in ("add", "sub"):
        form = _linear(index.args[0])
        for term, factor in _linear(index.args[1]).items():
            form[term] = form.get(term, 0) + (factor if index.op == "add" else -factor)
        return form
    return {index: 1}
