"""Gathers the writes to one vector or matrix, so that they are made together.

A load that follows a store to its cache line waits for that store. And neighbouring sums can be one atomic operation.
"""

from collections.abc import Iterable, Iterator

from difflab.compiler.ir.nodes import ACCESSES, Node, Value

Writes = dict[int, Value]  # all stores or all sums, at one address, by their offsets from it

_MOST_WRITES = 16  # whose values wait in registers


def with_writes_grouped(nodes: Iterable[Node]) -> Iterator[Node | Writes]:
    """A write is put off only past what cannot touch its place."""
    waiting: Writes = {}
    for node in nodes:
        if waiting and not _may_pass(node, waiting):
            yield waiting
            waiting = {}
        if isinstance(node, Value) and node.op in ("store", "accumulate"):
            waiting[node.detail.offset] = node
        else:
            yield node
    if waiting:
        yield waiting


def _may_pass(node: Node, waiting: Writes) -> bool:
    """Or join them, if it is a write."""
    if not isinstance(node, Value):
        return False
    if node.op not in ACCESSES:
        return True
    first = next(iter(waiting.values()))
    is_at_same_address = node.detail.array == first.detail.array and node.args[0] is first.args[0]
    is_beside = is_at_same_address and node.detail.offset not in waiting
    if node.op == "load":
        return is_beside or node.detail.array.memory != first.detail.array.memory
    return is_beside and node.op == first.op and len(waiting) < _MOST_WRITES
