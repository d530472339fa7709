"""The last pass before a back end."""

import functools
from collections.abc import Callable, Mapping

from difflab.compiler.ir.builder import Builder, Level
from difflab.compiler.ir.copying import Copier
from difflab.compiler.ir.nodes import Block, Value, bits, is_float, written_memories
from difflab.compiler.passes.dead_code import remove_dead_code

Expansions = Mapping[str, Callable[[Builder, Value], Value]]


def finish(code: Block, expansions: Expansions) -> Block:
    """Flattens addresses, and lifts out of loops what they do not change.

    `expansions` write out as arithmetic the functions of a float32 that the target lacks.
    """
    builder = Builder(written_memories(code), Level.FINAL)
    return remove_dead_code(_Finisher(builder, expansions).copy(code))


class _Finisher(Copier):
    def __init__(self, builder: Builder, expansions: Expansions) -> None:
        super().__init__(builder)
        self._expansions = expansions

    def value(self, old: Value) -> Value | None:
        b = self.builder
        if old.op == "detach":
            return self.new[old.args[0]]
        if old.op == "sub" and old.args[1].op == "detach" and old.args[1].args[0] is old.args[0]:
            return b.constant(0, old.type)  # exactly, where a fused product would leave its rounding
        if old.op == "factors":
            return None
        if old.op == "adjoint_only":
            return b.constant(0, old.type)
        if old.op in self._expansions and old.type == "f32":
            return self._expansions[old.op](b, self.new[old.args[0]])
        if old.op == "pow" and not is_float(old.type):
            return integer_power(b, *(self.new[arg] for arg in old.args))
        if old.op == "mod":  # as Python's, with the divisor's sign
            x, y = (self.new[arg] for arg in old.args)
            return b.op("sub", x, b.op("mul", y, b.op("floordiv", x, y)))
        return super().value(old)


def integer_power(b: Builder, base: Value, exponent: Value) -> Value:
    """By repeated squaring. The exponent is an integer, and not negative."""
    one = b.constant(1, base.type)
    square, factors = base, list[Value]()
    for bit in range(exponent.detail.bit_length() if exponent.is_constant else bits(exponent.type) - 1):
        factor = b.select(b.op("ne", b.op("and", exponent, 2**bit), 0), square, one)
        factors += [factor] * (factor is not one)
        square = b.op("mul", square, square)
    return functools.reduce(functools.partial(b.op, "mul"), factors or [one])
