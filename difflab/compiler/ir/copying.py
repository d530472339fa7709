"""The base of every pass: it builds the code again, node by node, and a subclass changes some of it."""

from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.nodes import WRITES, Block, Branch, Carried, Loop, Value

_IN_ORDER = ("print", "factors", "push", "pop", "sum", "add_to_sum", "total")  # never reused or moved


class Copier:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.new: dict[Value, Value] = {}  # for each old value

    def copy(self, code: Block) -> Block:
        self.block(code)
        return self.builder.root

    def block(self, block: Block) -> None:
        for node in block.nodes:
            if isinstance(node, Branch):
                self.branch(node)
            elif isinstance(node, Loop):
                self.loop(node)
            else:
                self.builder.position = node.position
                copy = self.value(node)
                if copy is not None:
                    self.new[node] = copy

    def branch(self, branch: Branch) -> None:
        condition = self.new[branch.condition]
        if condition.is_constant:
            taken, untaken = (branch.yes, branch.no) if condition.detail else (branch.no, branch.yes)
            self._stand_in_for(untaken)
            self.block(taken)
            return
        with self.builder.block() as yes:
            self.block(branch.yes)
        with self.builder.block() as no:
            self.block(branch.no)
        self.builder.branch(condition, yes, no)

    def _stand_in_for(self, untaken: Block) -> None:
        """Code that never runs is dropped, but a `select` may still name its values."""
        for node in untaken.nodes:
            if isinstance(node, Value):
                self.new[node] = self.builder.constant(0, node.type)
            elif isinstance(node, Branch):
                self._stand_in_for(node.yes)
                self._stand_in_for(node.no)

    def loop(self, old: Loop) -> None:
        self.builder.position = old.counter.position
        with self.builder.loop(self.new[old.start], self.new[old.stop]) as loop:
            self.loop_body(old, loop)

    def loop_body(self, old: Loop, loop: Loop) -> None:
        new = self.new
        changed = [carried for carried in old.carried if carried.updated is not carried.current]
        new[old.counter] = loop.counter
        new |= {carried.current: new[carried.initial] for carried in old.carried}
        new |= {carried.current: self.builder.create("carried", carried.current.type) for carried in changed}
        self.block(old.body)
        loop.carried += [Carried(new[c.current], new[c.initial], new[c.updated]) for c in changed]
        loop.is_reversed, loop.is_parallel = old.is_reversed, old.is_parallel
        if any(carried.current is old.condition for carried in changed):
            assert old.condition is not None
            loop.condition = new[old.condition]

    def value(self, old: Value) -> Value | None:
        b, op = self.builder, old.op
        if op == "constant":
            return b.constant(old.detail, old.type)
        if op == "argument":
            return b.argument(old.detail, old.type)
        if op == "load":
            return b.load(old.detail.array, self.indices(old))
        if op in WRITES:
            return b.write(op, old.detail.array, self.indices(old), self.new[old.args[-1]])
        args = [self.new[arg] for arg in old.args]
        if op == "fault":
            b.fault(args[0], old.detail)
            return None
        if op in _IN_ORDER:
            return b.append(op, old.type, tuple(args), old.detail)
        if op == "select":
            return b.select(*args, is_guard=old.detail)
        if op == "cast":
            return b.cast(args[0], old.type)
        if op == "reinterpret":
            return b.reinterpret(args[0], old.type)
        if op == "final":  # the loop may be gone, or may not change it after all
            is_carried = args[0].op == "carried" and not args[0].block.is_open
            return b.final(args[0]) if is_carried else args[0]
        return b.op(op, *args)

    def indices(self, access: Value) -> list[Value]:
        return [self.new[index] for index in access.detail.indices]
