"""Finds the variables to which a loop only adds, and whether the order of their terms matters."""

import collections
from collections.abc import Hashable

from difflab.compiler.ir.nodes import WRITES, Block, Branch, Carried, Loop, Value, is_decision, is_float, walk

# For each operation that can pass a partial sum on, which of its operands may be one.
_PASSING: dict[str, list[tuple[bool, ...]]] = {
    "add": [(True, False), (False, True)],
    "sub": [(True, False)],
    "select": [(False, True, True)],
    "final": [(True,)],
}


def is_only_summed(entry: Carried, loop: Loop) -> bool:
    """Whether it is a float to which each iteration adds terms, and which nothing else in the loop uses."""
    partial_sums = {entry.current}

    def passes_through(block: Block) -> bool:
        return all(map(passes, block.nodes))

    def passes(node: Value | Branch | Loop) -> bool:
        if isinstance(node, Branch):
            return passes_through(node.yes) and passes_through(node.no)
        if isinstance(node, Loop):
            partial_sums.update(inner.current for inner in node.carried if inner.initial in partial_sums)
            return passes_through(node.body) and ends_in_place(node)
        uses = tuple(arg in partial_sums for arg in node.args)
        if any(uses):
            partial_sums.add(node)
        return not any(uses) or uses in _PASSING.get(node.op, ())

    def ends_in_place(own: Loop) -> bool:
        return all((carried.current in partial_sums) == (carried.updated in partial_sums) for carried in own.carried)

    return is_float(entry.current.type) and passes_through(loop.body) and ends_in_place(loop)


def floats_that_decide(code: Block) -> set[Hashable]:
    """Those on which some decision depends, also by way of memory. An adjoint must round them as its kernel did."""
    sources = collections.defaultdict[Hashable, list[Hashable]](list)  # of values, memories and stack entries
    pending: list[Hashable] = []
    for node in walk(code):
        if isinstance(node, Loop):
            for carried in node.carried:
                sources[carried.current] += carried.initial, carried.updated
        elif isinstance(node, Value):
            sources[node] += [arg for arg in node.args if is_float(arg.type)]
            if is_decision(node):
                pending.append(node)
            elif node.op in ("load", "pop"):
                sources[node].append(_storage_of(node))
            elif node.op in (*WRITES, "push", "add_to_sum"):
                sources[_storage_of(node)].append(node)
    found = set(pending)
    while pending:
        new = set(sources[pending.pop()]) - found
        found |= new
        pending += new
    return found


def _storage_of(access: Value) -> Hashable:
    if access.op == "add_to_sum":
        return access.args[0]
    storage: Hashable = access.detail if access.op in ("push", "pop") else access.detail.array.memory
    return storage
