"""The compiler's intermediate form: single numbers, each assigned once, in nested blocks.

A value that a branch changes is afterwards a `select` between its two versions, and so may be used outside its block.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

BOOL, INDEX = "u1", "i32"  # types have Taichi's names
COMPARISONS = ("lt", "le", "eq", "ne")
WRITES = ("store", "accumulate")
ACCESSES = ("load", *WRITES)
EFFECTS = (*WRITES, "fault")


class UnsupportedError(Exception):
    """The code has a construct that only Taichi's own compiler knows."""


def is_float(type: str) -> bool:
    return type[0] == "f"


def bits(type: str) -> int:
    return int(type[1:])


class Array(NamedTuple):
    """An argument of a kernel. Two with different `memory` do not overlap."""

    memory: str
    type: str
    sizes: tuple[int | str, ...]  # each a constant, or the name of an integer argument
    is_wide: bool = False  # each element is a vector, with one lane for each environment


class Place(NamedTuple):
    """An element of an array. Its flat index is the access's first argument plus `offset`."""

    array: Array
    indices: tuple["Value", ...]
    offset: int


@dataclasses.dataclass(eq=False, slots=True)
class Block:
    parent: "Block | None"
    loop: "Block | None" = None  # the body of the innermost loop around it
    depth: int = 0
    nodes: list["Node"] = dataclasses.field(default_factory=list)
    is_open: bool = True

    def is_within(self, outer: "Block") -> bool:
        block = self
        while block.depth > outer.depth and block.parent is not None:
            block = block.parent
        return block is outer


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Value:
    op: str
    type: str
    args: tuple["Value", ...]
    detail: Any  # a constant's number, an argument's name, an access's place or a fault's code
    block: Block
    number: int  # in the order of making

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    def equals(self, number: float) -> bool:
        return self.op == "constant" and self.detail == number


@dataclasses.dataclass(eq=False, slots=True)
class Branch:
    condition: Value
    yes: Block
    no: Block


@dataclasses.dataclass(eq=False, slots=True)
class Carried:
    """A variable that a loop changes."""

    current: Value
    first: Value
    following: Value


@dataclasses.dataclass(eq=False, slots=True)
class Loop:
    """Counts from `start` to below `stop`, for as long as `going`, if there is one, is true."""

    counter: Value
    start: Value
    stop: Value
    body: Block
    carried: list[Carried] = dataclasses.field(default_factory=list)
    going: Value | None = None  # one of the carried values
    is_backwards: bool = False


Node = Value | Branch | Loop


def written_memories(block: Block) -> set[str]:
    return {access.detail.array.memory for access in accesses(block) if access.op in WRITES}


def blocks_of(node: Node) -> tuple[Block, ...]:
    return () if isinstance(node, Value) else (node.yes, node.no) if isinstance(node, Branch) else (node.body,)


def walk(block: Block) -> Iterator[Node]:
    """Every node, in the order of the source."""
    for node in block.nodes:
        yield node
        if not isinstance(node, Value):
            for inner in blocks_of(node):
                yield from walk(inner)


def accesses(block: Block) -> list[Value]:
    return [node for node in walk(block) if isinstance(node, Value) and node.op in ACCESSES]


def operands(node: Node) -> tuple[Value, ...]:
    """The values that it uses where it stands."""
    if isinstance(node, Value):
        return node.args
    if isinstance(node, Branch):
        return (node.condition,)
    return (node.start, node.stop, *(carried.first for carried in node.carried))


def remove_dead_code(root: Block) -> None:
    """Keep only writes, faults and what leads to them."""
    live: set[Value] = set()

    def sweep(block: Block) -> list[Node]:
        kept: list[Node] = []
        for node in reversed(block.nodes):
            if isinstance(node, Value):
                is_kept = node.op in EFFECTS or node in live
            elif isinstance(node, Branch):
                node.no.nodes, node.yes.nodes = sweep(node.no), sweep(node.yes)
                is_kept = bool(node.yes.nodes or node.no.nodes)
            else:
                live.update(carried.following for carried in node.carried)
                node.body.nodes = sweep(node.body)
                is_kept = bool(node.body.nodes or node.carried)
            if is_kept:
                live.update(operands(node))
                kept.append(node)
        return kept[::-1]

    root.nodes = sweep(root)
