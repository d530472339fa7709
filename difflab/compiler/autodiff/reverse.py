"""Reverse-mode differentiation of loops whose turns hold no other loop.

Each turn of the adjoint computes its values again from memory, writing nothing, and then goes back through them.
A store hands over its element's gradient and zeroes it; a sum reads the gradient and leaves it; a load adds to it.
These rules, and those at kinks, are Taichi's, so that every device gives the same gradient.
"""

from collections.abc import Mapping, Sequence

from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.copying import Copier
from difflab.compiler.ir.nodes import (
    EFFECTS,
    WRITES,
    Array,
    Block,
    Branch,
    Loop,
    Node,
    UnsupportedError,
    Value,
    is_float,
)

_FLAT = ("floor", "ceil", "round", "constant", "argument", "reinterpret", "remainder")


def adjoint_of(code: Block, gradients: Mapping[Array, Array]) -> Block:
    """`gradients` has one for each array that is to pass any on."""
    reverser = _Reverser(gradients)
    reverser.nest(code, [])
    return reverser.b.root


class _Reverser(Copier):
    def __init__(self, gradients: Mapping[Array, Array]) -> None:
        super().__init__(Builder({gradient.memory for gradient in gradients.values()}))
        self._gradients = gradients
        self._adjoints: dict[Value, Value] = {}

    def nest(self, block: Block, outer: Sequence[Node]) -> None:
        """The values `outer`, from around the loops, are gone back through in each turn: the adjoint is linear."""
        loops = [node for node in block.nodes if isinstance(node, Loop)]
        own = [node for node in block.nodes if not isinstance(node, Loop)]
        self.block(Block(None, nodes=[*own]))
        if not loops:
            self._adjoints = {}
            return self._back([*outer, *own])
        if any(isinstance(node, Branch) or node.op in WRITES for node in own) or any(loop.carried for loop in loops):
            raise UnsupportedError("the adjoint of a statement beside a loop")
        for old in reversed(loops):
            with self.b.loop(self.new[old.start], self.new[old.stop]) as loop:
                self.new[old.counter], loop.is_backwards = loop.counter, True
                self.nest(old.body, [*outer, *own])

    def loop(self, old: Loop) -> None:
        raise UnsupportedError("the adjoint of an inner loop")

    def value(self, old: Value) -> Value | None:
        return None if old.op in EFFECTS else super().value(old)

    def _back(self, nodes: Sequence[Node]) -> None:
        b = self.b
        for node in reversed(nodes):
            if isinstance(node, Branch):
                self._back_through_branch(node)
            elif not isinstance(node, Value) or not is_float(node.type):
                continue
            elif node.op in WRITES:
                if gradient := self._gradients.get(node.detail.array):
                    self._add(node.args[1], b.cast(b.load(gradient, self.indices(node)), node.type))
                    if node.op == "store":
                        b.write("store", gradient, self.indices(node), b.constant(0, gradient.type))
            elif (seed := self._adjoints.pop(node, None)) is None or node.op in _FLAT:
                continue
            elif node.op == "load":
                if gradient := self._gradients.get(node.detail.array):
                    b.write("accumulate", gradient, self.indices(node), seed)
            else:
                for operand, share in zip(node.args, self._shares(node, seed), strict=True):
                    self._add(operand, share)

    def _back_through_branch(self, branch: Branch) -> None:
        """What a side adds to outer gradients counts only where it was taken. Elsewhere it may be NaN."""
        b, condition, before, ends, blocks = self.b, self.new[branch.condition], self._adjoints, [], []
        for side in (branch.yes, branch.no):
            self._adjoints = dict(before)
            with b.block() as block:
                self._back(side.nodes)
            blocks.append(block)
            ends.append(self._adjoints)
        b.branch(condition, *blocks)
        self._adjoints = {
            value: b.select(condition, ends[0].get(value) or b.constant(0, value.type), ends[1].get(value, 0))
            for value in ends[0] | ends[1]
            if not (value.block.is_within(branch.yes) or value.block.is_within(branch.no))
        }

    def _add(self, value: Value, share: Value | None) -> None:
        if share is not None and is_float(value.type) and value.op not in _FLAT:
            earlier = self._adjoints.get(value)
            self._adjoints[value] = share if earlier is None else self.b.op("add", earlier, share)

    def _shares(self, node: Value, g: Value) -> Sequence[Value | None]:
        """Each operand's part of `g`, the gradient of y = op(x, z)."""
        b, op, y = self.b, self.b.op, self.new[node]
        x, z = self.new[node.args[0]], self.new[node.args[-1]]

        def parted(condition: Value) -> list[Value]:
            return [b.select(condition, g, 0), b.select(condition, b.constant(0, g.type), g)]

        match node.op:
            case "add":
                return g, g
            case "sub":
                return g, op("neg", g)
            case "mul":
                return op("mul", g, z), op("mul", g, x)
            case "div":
                return (share := op("div", g, z)), op("neg", op("mul", share, y))
            case "select":
                return None, *parted(x)
            case "min" | "max":  # a tie goes to z
                return parted(op("lt", x, z) if node.op == "min" else op("lt", z, x))
            case "pow":
                by_base = op("mul", z, op("pow", x, op("sub", z, 1)))
                return op("mul", g, by_base), op("mul", g, op("mul", y, op("log", x)))
            case "atan2":
                share = op("div", g, op("add", op("mul", x, x), op("mul", z, z)))
                return op("mul", share, z), op("neg", op("mul", share, x))
            case "cast":
                return [b.cast(g, x.type) if is_float(x.type) else None]
            case "neg":
                return [op("neg", g)]
            case "abs":
                return [b.select(op("lt", 0, x), g, b.select(op("lt", x, 0), op("neg", g), 0))]
            case "sqrt":
                return [op("div", op("mul", g, 0.5), y)]
            case "rsqrt":
                return [op("mul", op("mul", g, -0.5), op("mul", y, op("mul", y, y)))]
            case "exp":
                return [op("mul", g, y)]
            case "log":
                return [op("div", g, x)]
            case "sin":
                return [op("mul", g, op("cos", x))]
            case "cos":
                return [op("neg", op("mul", g, op("sin", x)))]
            case "tanh":
                return [op("mul", g, op("sub", 1, op("mul", y, y)))]
            case "asin" | "acos":
                share = op("div", g, op("sqrt", op("sub", 1, op("mul", x, x))))
                return [share if node.op == "asin" else op("neg", share)]
        raise UnsupportedError(f"the adjoint of ti.{node.op}")
