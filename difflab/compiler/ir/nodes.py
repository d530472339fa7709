"""The IR: operations on single numbers, each value assigned once, in nested blocks.

A variable that a branch changes is afterwards a `select` between its two versions, so a value may be used outside the
branch that computes it. A variable that a loop changes is `Carried`, and is afterwards a `final`.

| Op | Arguments | Detail |
|---|---|---|
| constant, argument | | The number; the name |
| counter, carried | | Their `Loop` defines them, and no block lists them |
| final | A carried value | |
| load | The address | A `Place` |
| store, accumulate | The address, then the value | A `Place` |
| checked_add | The same, to a signed integer, in any order. It gives what was there, for a check alone | A `Place` |
| atomic_add, ... | The same. It gives the integer that was there. Only code without an adjoint has any | A `Place` |
| fault | The condition on which it is reported | A `Fault` |
| print | The numbers | Their template, as JSON |
| select | The condition, and the two values | Whether it is a bounds check |
| detach | A value, to which no gradient passes | |
| adjoint_only | A value, which counts as 0 outside an adjoint | |
| second_order_term | A value. It counts as 0, and has that value's derivatives only in a second derivative | |
| factors | Whether two singular values meet, then the entries of Σ, U and V | A `Fault`, for an adjoint |
| push, pop | For a push, the value | A `StackEntry`, which pairs them |
| sum, add_to_sum, total | None; the sum and a term; the sum | Adds up terms in any order |
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

BOOL, INDEX = "u1", "i32"  # types have Taichi's names
COMPARISONS = ("lt", "le", "eq", "ne")
ATOMICS = tuple(f"atomic_{op}" for op in ("add", "min", "max", "and", "or", "xor"))
SUMS = ("accumulate", "checked_add")
WRITES = ("store", *SUMS, *ATOMICS)
ACCESSES = ("load", *WRITES)
REPORTS = ("fault", "factors")
EFFECTS = (*WRITES, *REPORTS, "print")  # needed even though nothing uses their values
STATEMENTS = ("store", "accumulate", *REPORTS, "print", "push", "add_to_sum")  # they have no value
MAX_VALUES = 2**30  # in an array, and so the largest size or extent


def is_float(type: str) -> bool:
    return type[0] == "f"


def is_signed(type: str) -> bool:
    return type[0] == "i"


def bits(type: str) -> int:
    return int(type[1:])


def integer_range(type: str) -> tuple[int, int]:
    """The lowest and the highest value."""
    lowest = -(2 ** (bits(type) - 1)) if is_signed(type) else 0
    return lowest, lowest + 2 ** bits(type) - 1


class Position(NamedTuple):
    """A piece of the user's source."""

    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: `{self.text}`"


class Fault(NamedTuple):
    """An error that a kernel may report while it runs."""

    error: type[Exception]
    message: str


MOST_STACK_BYTES = 2**31
STACK_FAULT = Fault(
    MemoryError,
    f"The gradient of a loop needs over {MOST_STACK_BYTES // 2**30} GB for the values that it carries from each "
    "iteration to the next. Split the loop over several steps or kernels, or give it an adjoint of its own.",
)


class StackEntry(NamedTuple):
    stack: int
    number: int


class Array(NamedTuple):
    """A view of memory. Two with different `memory` do not overlap."""

    memory: str
    type: str
    sizes: tuple[int | str, ...]  # each a constant, or the name of an integer argument
    is_wide: bool = False  # each element is a vector, with one lane for each environment
    start: int | str = 0  # of its first element within the memory


class Place(NamedTuple):
    """An element of an array.

    An access's address is these indices, until the last pass flattens them. Then it is one index, plus `offset`.
    """

    array: Array
    indices: tuple["Value", ...]
    offset: int = 0


@dataclasses.dataclass(eq=False, slots=True)
class Block:
    parent: "Block | None"
    loop: "Block | None" = None  # the body of the innermost loop around it
    depth: int = 0
    nodes: list["Node"] = dataclasses.field(default_factory=list)
    is_open: bool = True  # still being built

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
    detail: Any
    block: Block
    number: int  # in the order of creation
    position: Position | None = None  # None for what the engine adds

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

    current: Value  # at the start of an iteration
    initial: Value
    updated: Value  # at its end


@dataclasses.dataclass(eq=False, slots=True)
class Loop:
    """Counts from `start` to below `stop`, for as long as `condition`, if there is one, is true."""

    counter: Value
    start: Value
    stop: Value
    body: Block
    carried: list[Carried] = dataclasses.field(default_factory=list)
    condition: Value | None = None  # the `current` of one that is carried
    is_reversed: bool = False  # it counts down, over the same range
    is_parallel: bool = False  # in Taichi: it is one level of a kernel's outermost `for`, or an index of a stage


Node = Value | Branch | Loop


def is_decision(value: Value) -> bool:
    """Whether the least change of a float operand can make it, or its slope, jump."""
    if not value.args or not is_float(value.args[0].type) or value.op == "is_zero":
        return False
    return not is_float(value.type) or value.op in ("min", "max", "abs", "floor", "ceil", "round", "remainder")


def blocks_of(node: Node) -> tuple[Block, ...]:
    if isinstance(node, Value):
        return ()
    return (node.yes, node.no) if isinstance(node, Branch) else (node.body,)


def walk(block: Block) -> Iterator[Node]:
    """Every node, in the order of the source."""
    for node in block.nodes:
        yield node
        if not isinstance(node, Value):
            for inner in blocks_of(node):
                yield from walk(inner)


def values_of(block: Block, *ops: str) -> list[Value]:
    """Those with any of these ops, at any depth."""
    return [node for node in walk(block) if isinstance(node, Value) and node.op in ops]


def loops_of(block: Block) -> list[Loop]:
    """At any depth."""
    return [node for node in walk(block) if isinstance(node, Loop)]


def faults_of(block: Block) -> tuple[Fault, ...]:
    """A compiled function reports one by its place here, from 1."""
    return tuple(dict.fromkeys(fault.detail for fault in values_of(block, *REPORTS)))


def written_memories(block: Block) -> set[str]:
    return {write.detail.array.memory for write in values_of(block, *WRITES)}


def operands(node: Node) -> tuple[Value, ...]:
    """The values that a node uses where it stands."""
    if isinstance(node, Value):
        return node.args
    if isinstance(node, Branch):
        return (node.condition,)
    return (node.start, node.stop, *(carried.initial for carried in node.carried))
