"""What is known while one function is emitted: the operand that holds each value, and which lanes are on."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from difflab.compiler.analysis.values import escaping_values, is_smooth
from difflab.compiler.cpu.assembly import Assembly, Operand, constant, integers, kind
from difflab.compiler.cpu.strides import Strides
from difflab.compiler.ir.nodes import Block, Fault, Loop, Value

FAULT_SLOT, EXIT = Operand("%fault", "ptr"), "exit"


@dataclasses.dataclass(frozen=True)
class Choices:
    width: int
    across_environments: bool
    in_lanes: frozenset[Loop]
    on_threads: frozenset[Loop]
    masks_the_rest: bool
    lane_by_lane: bool


class Context:
    def __init__(self, root: Block, choices: Choices, inputs: Mapping[str, Operand], faults: Sequence[Fault]) -> None:
        """`inputs` has each argument and each memory, by name."""
        self.code, self.choices, self.inputs, self.width = Assembly(is_smooth(root)), choices, inputs, choices.width
        self.fault_codes = {fault: code for code, fault in enumerate(faults, 1)}
        self.escaping = set(escaping_values(root))
        has_lanes = choices.across_environments and not choices.lane_by_lane
        self.strides = Strides(root, None, self.width) if has_lanes else None  # None outside lanes
        self.lane: Operand | None = None  # of the environment, where those that lie in lanes run one at a time
        self.mask: Operand | None = None
        self.operands: dict[Value, Operand] = {}  # a value with a stride is lane 0's
        self.long_indices: dict[Value, Operand] = {}  # as 64 bits, in which form LLVM makes them running pointers
        self.running_sums: dict[tuple[str, Value, int], Operand] = {}  # by memory, index and offset
        self.stacks: dict[int, tuple[Operand, Operand, Operand]] = {}
        self._vectors: dict[Value, Operand] = {}

    def stride(self, value: Value) -> int | None:
        return 0 if self.strides is None else self.strides[value]

    def vector(self, value: Value) -> Operand:
        operand = self.operands[value]
        if operand.width:
            return operand
        if value not in self._vectors:
            vector, stride = self.code.splat(operand, self.width), self.stride(value)
            if stride:
                vector = self.code.op("add", vector, integers(range(0, stride * self.width, stride), value.type))
            self._vectors[value] = vector
        return self._vectors[value]

    def operand(self, value: Value, is_vector: bool) -> Operand:
        return self.vector(value) if is_vector else self.operands[value]

    @contextlib.contextmanager
    def masked(self, mask: Operand | None) -> Iterator[None]:
        """For code that may be skipped, so that nothing after it can use what it makes."""
        outside = self.mask, self._vectors
        self.mask, self._vectors = mask, dict(self._vectors)
        yield
        self.mask, self._vectors = outside

    def within_mask(self, condition: Operand) -> Operand:
        return condition if self.mask is None else self.code.select(self.mask, condition, 0)

    def compute(self, value: Value) -> Operand:
        """One that depends on its arguments alone."""
        code, op = self.code, value.op
        if op == "constant":
            return constant(value.detail, value.type)
        if op == "argument":
            return self.inputs[value.detail]
        is_vector = self.stride(value) is None
        if op == "select" and self.stride(value.args[0]) == 0:
            return code.select(self.operands[value.args[0]], *(self.operand(arg, is_vector) for arg in value.args[1:]))
        args = [self.operand(arg, is_vector) for arg in value.args]
        if op == "final":
            return args[0]
        if op == "reinterpret":
            return code.value(value.type, args[0].width, f"bitcast {args[0]} to {kind(value.type, args[0].width)}")
        if op == "select":
            return code.select(*args)
        return code.cast(args[0], value.type) if op == "cast" else code.op(op, *args)

    def report(self, fault: Fault) -> None:
        """The first is kept."""
        code = self.code
        earlier = code.load(FAULT_SLOT, "i64")
        code.store(code.select(code.op("ne", earlier, 0), earlier, self.fault_codes[fault]), FAULT_SLOT)
