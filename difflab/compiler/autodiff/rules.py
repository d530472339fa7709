"""The derivative of each operation, as one linear map for each operand.

Every operation is on single numbers, so the same map takes a tangent forward and an adjoint back.
"""

from collections.abc import Callable, Sequence

from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.nodes import Value, is_float

# Floats through which no gradient passes.
FLAT = ("floor", "ceil", "round", "constant", "argument", "reinterpret", "detach", "adjoint_only")

# From a builder, the seed, the result and the operands, to the seed times each partial derivative.
Rule = Callable[..., Sequence[Value | None]]


def differentiable_operands(value: Value) -> list[Value]:
    return [] if value.op in FLAT else [arg for arg in value.args if is_float(arg.type)]


def _unless_unused(b: Builder, seed: Value, share: Value) -> Value:
    """A value that nothing used passes nothing on, even where its slope is infinite or NaN."""
    return b.select(b.op("is_zero", seed), b.constant(0, share.type), share)


def _select(b: Builder, seed: Value, result: Value, condition: Value, *_: Value) -> Sequence[Value | None]:
    return None, b.select(condition, seed, 0), b.select(condition, b.constant(0, seed.type), seed)


def _shared_at_tie(b: Builder, seed: Value, first_wins: Value, second_wins: Value) -> Sequence[Value]:
    half, zero = b.op("mul", seed, 0.5), b.constant(0, seed.type)
    return (
        b.select(first_wins, seed, b.select(second_wins, zero, half)),
        b.select(second_wins, seed, b.select(first_wins, zero, half)),
    )


def _divide(b: Builder, seed: Value, result: Value, x: Value, y: Value) -> Sequence[Value]:
    share = b.op("div", seed, y)
    if y.is_constant:
        return share, b.constant(0, y.type)
    return _unless_unused(b, seed, share), _unless_unused(b, seed, b.op("neg", b.op("mul", share, result)))


def _power(b: Builder, seed: Value, result: Value, x: Value, y: Value) -> Sequence[Value]:
    """As in torch, x^0 has no slope in x, and 0^y none in y."""
    zero = b.constant(0, x.type)
    by_base = b.select(b.op("eq", y, 0), zero, b.op("mul", y, b.op("pow", x, b.op("sub", y, 1))))
    is_flat = b.op("and", b.op("eq", x, 0), b.op("le", 0, y))
    by_exponent = b.select(is_flat, zero, b.op("mul", result, b.op("log", x)))
    return [_unless_unused(b, seed, b.op("mul", seed, slope)) for slope in (by_base, by_exponent)]


def _atan2(b: Builder, seed: Value, result: Value, y: Value, x: Value) -> Sequence[Value]:
    share = _unless_unused(b, seed, b.op("div", seed, b.op("add", b.op("mul", x, x), b.op("mul", y, y))))
    return b.op("mul", share, x), b.op("neg", b.op("mul", share, y))


def _remainder(b: Builder, seed: Value, result: Value, x: Value, y: Value) -> Sequence[Value]:
    quotient = b.op("round", b.op("div", b.op("sub", x, result), y))
    return seed, b.op("neg", b.op("mul", seed, quotient))


def _absolute(b: Builder, seed: Value, result: Value, x: Value) -> Sequence[Value]:
    return [b.select(b.op("lt", 0, x), seed, b.select(b.op("lt", x, 0), b.op("neg", seed), 0))]


def _singular(share: Callable[[Builder, Value, Value, Value], Value]) -> Rule:
    """For a function of one operand whose slope may be infinite."""
    return lambda b, seed, result, x: [_unless_unused(b, seed, share(b, seed, result, x))]


def _arcsine(b: Builder, seed: Value, result: Value, x: Value) -> Value:
    return b.op("div", seed, b.op("sqrt", b.op("sub", 1, b.op("mul", x, x))))


RULES: dict[str, Rule] = {
    "add": lambda b, seed, result, x, y: (seed, seed),
    "sub": lambda b, seed, result, x, y: (seed, b.op("neg", seed)),
    "mul": lambda b, seed, result, x, y: (b.op("mul", seed, y), b.op("mul", seed, x)),
    "div": _divide,
    "remainder": _remainder,
    "pow": _power,
    "atan2": _atan2,
    "select": _select,
    "min": lambda b, seed, result, x, y: _shared_at_tie(b, seed, b.op("lt", x, y), b.op("lt", y, x)),
    "max": lambda b, seed, result, x, y: _shared_at_tie(b, seed, b.op("lt", y, x), b.op("lt", x, y)),
    "cast": lambda b, seed, result, x: [b.cast(seed, x.type) if is_float(x.type) else None],
    "neg": lambda b, seed, result, x: [b.op("neg", seed)],
    "abs": _absolute,
    "exp": lambda b, seed, result, x: [b.op("mul", seed, result)],
    "sin": lambda b, seed, result, x: [b.op("mul", seed, b.op("cos", x))],
    "cos": lambda b, seed, result, x: [b.op("neg", b.op("mul", seed, b.op("sin", x)))],
    "tan": lambda b, seed, result, x: [b.op("mul", seed, b.op("add", 1, b.op("mul", result, result)))],
    "tanh": lambda b, seed, result, x: [b.op("mul", seed, b.op("sub", 1, b.op("mul", result, result)))],
    "log": _singular(lambda b, seed, result, x: b.op("div", seed, x)),
    "sqrt": _singular(lambda b, seed, result, x: b.op("div", b.op("mul", seed, 0.5), result)),
    "rsqrt": _singular(lambda b, seed, y, x: b.op("mul", b.op("mul", seed, -0.5), b.op("mul", y, b.op("mul", y, y)))),
    "asin": _singular(_arcsine),
    "acos": _singular(lambda b, seed, result, x: b.op("neg", _arcsine(b, seed, result, x))),
}
