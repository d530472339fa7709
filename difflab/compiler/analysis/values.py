"""What a back end must know of the values that it emits."""

from collections.abc import Iterator

from difflab.compiler.ir.nodes import Block, Loop, Value, blocks_of, is_decision, operands, walk


def is_smooth(code: Block) -> bool:
    """Whether no float decides anything. Otherwise an adjoint must round as its stage did, to decide the same."""
    return not any(isinstance(node, Value) and is_decision(node) for node in walk(code))


def escaping_values(block: Block) -> Iterator[tuple[Value, Block]]:
    """Each value that is used outside the branch that makes it, with each block that it has to leave."""
    for node in block.nodes:
        uses = [] if isinstance(node, Value) and node.op == "final" else [(value, block) for value in operands(node)]
        uses += [(carried.updated, node.body) for carried in node.carried] if isinstance(node, Loop) else []
        for value, user in uses:
            left: Block | None = value.block
            while left is not None and not user.is_within(left):
                yield value, left
                left = left.parent
        for inner in blocks_of(node):
            yield from escaping_values(inner)
