"""Builds intermediate code again, value by value, for a pass that changes some of it."""

from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.nodes import WRITES, Block, Branch, Carried, Loop, Value, remove_dead_code, written_memories
from difflab.compiler.passes.elementary import EXPANSIONS


class Copier:
    def __init__(self, builder: Builder) -> None:
        self.b = builder
        self.new: dict[Value, Value] = {}

    def block(self, block: Block) -> None:
        for node in block.nodes:
            if isinstance(node, Branch):
                self.branch(node)
            elif isinstance(node, Loop):
                self.loop(node)
            elif (made := self.value(node)) is not None:
                self.new[node] = made

    def branch(self, branch: Branch) -> None:
        if (condition := self.new[branch.condition]).is_constant:
            with self.b.block():  # a `select` still names its values
                self.block(branch.no if condition.detail else branch.yes)
            return self.block(branch.yes if condition.detail else branch.no)
        with self.b.block() as yes:
            self.block(branch.yes)
        with self.b.block() as no:
            self.block(branch.no)
        self.b.branch(condition, yes, no)

    def loop(self, old: Loop) -> None:
        new = self.new
        with self.b.loop(new[old.start], new[old.stop]) as loop:
            new[old.counter] = loop.counter
            new |= {carried.current: self.b.fresh("carried", carried.current.type) for carried in old.carried}
            self.block(old.body)
            loop.carried = [Carried(new[c.current], new[c.first], new[c.following]) for c in old.carried]
            loop.going, loop.is_backwards = old.going and new[old.going], old.is_backwards

    def value(self, old: Value) -> Value | None:
        b, op = self.b, old.op
        if op in ("constant", "argument"):
            return getattr(b, op)(old.detail, old.type)  # type: ignore[no-any-return]
        if op == "load":
            return b.load(old.detail.array, self.indices(old))
        if op in WRITES:
            b.write(op, old.detail.array, self.indices(old), self.new[old.args[1]])
            return None
        args = [self.new[arg] for arg in old.args]
        if op == "fault":
            b.fault(args[0], old.detail)
            return None
        if op == "select":
            return b.select(*args, is_guard=old.detail)
        if op in ("cast", "reinterpret"):
            return getattr(b, op)(args[0], old.type)  # type: ignore[no-any-return]
        return b.final(args[0]) if op == "final" else b.op(op, *args)

    def indices(self, access: Value) -> list[Value]:
        return [self.new[index] for index in access.detail.indices]


class _Finisher(Copier):
    def value(self, old: Value) -> Value | None:
        if old.op in EXPANSIONS and old.type == "f32":
            return EXPANSIONS[old.op](self.b, self.new[old.args[0]])
        return super().value(old)


def finished(code: Block) -> Block:
    """The same code, with elementary functions written out, and loops relieved of what they do not change."""
    (finisher := _Finisher(Builder(written_memories(code), lifts=True))).block(code)
    remove_dead_code(finisher.b.root)
    return finisher.b.root
