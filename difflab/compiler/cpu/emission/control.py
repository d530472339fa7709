"""Branches and loops. Where lanes disagree about a branch, both sides run, each under a mask of its lanes."""

from collections.abc import Iterator, Mapping

from difflab.compiler.cpu.assembly import Operand, constant
from difflab.compiler.cpu.emission.memory import Memory
from difflab.compiler.cpu.emission.values import Choices
from difflab.compiler.cpu.memory_access import runs_of
from difflab.compiler.ir.nodes import ACCESSES, INDEX, Block, Branch, Loop, Value, blocks_of, operands, walk

FAULT_SLOT, PART = Operand("%fault", "ptr"), Operand("%part", "i64")
SHARE = Operand("%low", "i64"), Operand("%high", "i64")
_SHORT_BRANCH = 24  # operations, which cost less than a jump that is mispredicted
_CHEAP = ("add", "sub", "mul", "div", "neg", "abs", "min", "max", "select", "cast", "sqrt", "floor")


class Control(Memory):
    def __init__(self, root: Block, choices: Choices, inputs: Mapping[str, Operand]) -> None:
        super().__init__(root, choices, inputs)
        self._escaping = set(_escaping(root))
        self._block(root)

    def _block(self, block: Block, done: frozenset[Value] = frozenset()) -> None:
        runs = runs_of(block)
        for node in block.nodes:
            if isinstance(node, Branch):
                self._branch(node)
            elif isinstance(node, Loop):
                self._loop(node)
            elif node.op == "load":
                if node is runs[node].members[0]:
                    self._load(runs[node].members)
            elif node.op in ACCESSES:
                if node is runs[node].members[-1]:
                    self._write(runs[node].members)
            elif node.op == "fault":
                self._fault(node)
            elif node not in done:
                self._made[node] = self._computed(node)

    def _fault(self, fault: Value) -> None:
        code, (report, after) = self.code, self.code.labels(2)
        is_varying = self._stride(fault.args[0]) != 0
        code.fork(
            code.any(self._within_mask(self._vector(fault.args[0]))) if is_varying else self._made[fault.args[0]],
            report,
            after,
        )
        code.store(constant(fault.detail, "i64"), FAULT_SLOT)
        code.jump(after)
        code.enter(after)

    def _branch(self, branch: Branch) -> None:
        code, condition = self.code, self._made[branch.condition]
        for block, is_yes in ((branch.yes, True), (branch.no, False)):
            is_short = len(block.nodes) <= (_SHORT_BRANCH if condition.width else 2)
            if is_short and all(isinstance(node, Value) and node.op in _CHEAP for node in block.nodes):
                self._block(block)
                continue
            is_taken = condition if is_yes else code.op("xor", condition, 1)
            mask = self._within_mask(is_taken) if condition.width else self._mask
            (inside, after), test = code.labels(2), code.any(mask) if mask and condition.width else is_taken
            before = code.label
            code.fork(test, inside, after)
            with self._scope(mask):
                self._block(block)
            end = code.label
            code.jump(after)
            code.enter(after)
            for value in (node for node in walk(block) if (node, block) in self._escaping):
                assert isinstance(value, Value)
                made = self._made[value]
                otherwise = "zeroinitializer" if made.type[0] != "f" else "undef"
                text = f"phi {made.kind} [{made.name}, %{end}], [{otherwise}, %{before}]"
                self._made[value] = code.value(made.type, made.width, text)

    def _loop(self, loop: Loop) -> None:
        is_vector = self._stride(loop.counter) != 0
        start, stop = (
            self._like(loop.start, is_vector),
            self._like(loop.stop, is_vector or self._stride(loop.stop) != 0),
        )
        if loop in self._choices.on_threads:
            unit = self._width if loop in self._choices.in_lanes else 1
            start, end = self._own_part(start, self.code.highest(stop), unit)
            stop = self.code.op("min", stop, self.code.splat(end, stop.width)) if stop.width else end
        with self._summing(loop):
            if loop in self._choices.in_lanes:
                self._loop_in_lanes(loop, start, stop)
            else:
                self._plain_loop(loop, start, stop)

    def _own_part(self, start: Operand, stop: Operand, unit: int) -> tuple[Operand, Operand]:
        code = self.code
        first, last = code.cast(start, "i64"), code.cast(stop, "i64")
        units = code.op("div", code.op("add", code.op("max", code.op("sub", last, first), 0), unit - 1), unit)
        ends = (code.op("shr", code.op("mul", units, share), 16) for share in SHARE)
        low, high = (code.op("min", code.op("add", first, code.op("mul", end, unit)), last) for end in ends)
        return code.cast(low, INDEX), code.cast(high, INDEX)

    def _plain_loop(self, loop: Loop, start: Operand, stop: Operand) -> None:
        code, (test, body, after) = self.code, self.code.labels(3)
        firsts = {c.current: self._like(c.first, self._stride(c.current) is None) for c in loop.carried}
        firsts[loop.counter] = code.op("sub", code.highest(stop), 1) if loop.is_backwards else start
        variables = {value: code.variable(first) for value, first in firsts.items()}
        code.jump(test)
        code.enter(test)
        self._made |= {value: code.load(variables[value], first.type, first.width) for value, first in firsts.items()}
        counter, diverges = self._made[loop.counter], self._strides is not None and self._strides.diverges(loop)
        with self._scope(self._mask):
            below = code.op(
                "lt",
                self._like(loop.counter, diverges),
                code.splat(stop, self._width) if diverges and not stop.width else stop,
            )
            going = code.op("and", below, self._like(loop.going, diverges)) if loop.going else below
            self._mask = self._within_mask(going) if diverges else self._mask
            is_left = code.any(self._mask) if diverges and self._mask else going
            if loop.is_backwards:  # a lane whose count is lower waits at first
                work, rest = code.labels(2)
                code.fork(code.op("le", start, counter), work, after)
                code.fork(is_left, body, rest)
                self._block(loop.body)
                code.jump(rest)
                code.enter(rest)
            else:
                code.fork(is_left, body, after)
                self._block(loop.body)
            for carried in loop.carried:
                current = self._made[carried.current]
                following = self._like(carried.following, bool(current.width))
                kept = code.select(self._mask, following, current) if diverges and self._mask else following
                code.store(kept, variables[carried.current])
        step = "sub" if loop.is_backwards else "add"
        code.store(
            code.value(INDEX, counter.width, f"{step} nsw {counter}, {constant(1, INDEX, counter.width).name}"),
            variables[loop.counter],
        )
        code.jump(test)
        code.enter(after)

    def _loop_in_lanes(self, loop: Loop, start: Operand, stop: Operand) -> None:
        raise NotImplementedError


def _escaping(block: Block) -> Iterator[tuple[Value, Block]]:
    """Each value that is used outside the branch that makes it, with each block that it has to leave."""
    for node in block.nodes:
        uses = [] if isinstance(node, Value) and node.op == "final" else [(value, block) for value in operands(node)]
        uses += [(carried.following, node.body) for carried in node.carried] if isinstance(node, Loop) else []
        for value, user in uses:
            left: Block | None = value.block
            while left is not None and not user.is_within(left):
                yield value, left
                left = left.parent
        for inner in blocks_of(node):
            yield from _escaping(inner)
