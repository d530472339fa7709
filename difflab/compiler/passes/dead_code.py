"""Removes what no write, fault or print depends on."""

import collections

from difflab.compiler.ir.nodes import EFFECTS, Block, Branch, Carried, Loop, Node, StackEntry, Value, blocks_of, walk


def remove_dead_code(code: Block) -> Block:
    """In place."""
    _sweep(code, _live_nodes(code))
    return code


def _live_nodes(code: Block) -> set[Node]:
    owners: dict[Block, Branch | Loop] = {}
    carried_of: dict[Value, Carried] = {}
    pushes: dict[StackEntry, Value] = {}
    terms = collections.defaultdict[Value, list[Value]](list)  # of each sum
    pending: list[Node] = []
    for node in walk(code):
        if not isinstance(node, Value):
            owners |= dict.fromkeys(blocks_of(node), node)
            if isinstance(node, Loop):
                carried_of |= {carried.current: carried for carried in node.carried}
        elif node.op in EFFECTS:
            pending.append(node)
        elif node.op == "push":
            pushes[node.detail] = node
        elif node.op == "add_to_sum":
            terms[node.args[0]].append(node)
    enclosing = {node: block for block in (code, *owners) for node in block.nodes if not isinstance(node, Value)}

    live: set[Node] = set()
    while pending:
        node = pending.pop()
        if node in live:
            continue
        live.add(node)
        block = node.block if isinstance(node, Value) else enclosing[node]
        if block in owners:
            pending.append(owners[block])
        if isinstance(node, Branch):
            pending.append(node.condition)
        elif isinstance(node, Loop):
            pending += [node.start, node.stop, *([node.condition] if node.condition else [])]
        elif node.op == "carried":
            pending += carried_of[node].initial, carried_of[node].updated
        elif node.op == "pop":
            pending.append(pushes[node.detail])
        elif node.op == "sum":
            pending += terms[node]
        else:
            pending += node.args
    return live


def _sweep(block: Block, live: set[Node]) -> None:
    block.nodes = [node for node in block.nodes if node in live]
    for node in block.nodes:
        if isinstance(node, Loop):
            node.carried = [carried for carried in node.carried if carried.current in live]
        for inner in blocks_of(node):
            _sweep(inner, live)
