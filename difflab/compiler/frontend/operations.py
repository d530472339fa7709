"""Taichi's operators on single numbers, with its rules for types, as intermediate code."""

import functools

from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.nodes import BOOL, Value, bits, is_float

_PLAIN = {"bit_and": "and", "bit_or": "or", "bit_xor": "xor", "mod": "remainder"} | {
    name: name for name in ("add", "sub", "mul", "div", "min", "max", "atan2")
}
_LARGEST_UNROLLED_POWER = 32


def promoted(*types: str) -> str:
    """A float wins over an integer, then the wider type, and then the unsigned one."""
    return max(types, key=lambda type: (is_float(type), bits(type), type[0] == "u"))


def unary(b: Builder, op: str, x: Value, precision: str) -> Value:
    if op == "logic_not":
        return b.negation(b.cast(x, BOOL))
    if op == "bit_not":
        return b.op("xor", x, -1)
    if op in ("neg", "abs"):
        return x if op == "abs" and x.type[0] == "u" else b.op(op, x)
    return b.op(op, x if is_float(x.type) else b.cast(x, precision))


def binary(b: Builder, op: str, x: Value, y: Value, precision: str) -> Value:
    if op in ("bit_shl", "bit_sar", "bit_shr"):
        shifted = b.cast(x, "u" + x.type[1:]) if op == "bit_shr" else x
        return b.cast(b.op("shl" if op == "bit_shl" else "shr", shifted, b.cast(y, shifted.type)), x.type)
    if op == "pow" and not is_float(y.type):
        return _whole_power(b, x, y)
    if op in ("truediv", "atan2"):
        x, y = (v if is_float(v.type) else b.cast(v, precision if op == "truediv" else "f32") for v in (x, y))
    type = promoted(x.type, y.type)
    x, y = b.cast(x, type), b.cast(y, type)
    if op in ("cmp_gt", "cmp_ge"):
        return b.op("lt" if op == "cmp_gt" else "le", y, x)
    if op.startswith("cmp_"):
        return b.op(op[4:], x, y)
    if op.startswith("logical_"):
        return b.cast(b.op(op[8:], b.cast(x, BOOL), b.cast(y, BOOL)), type)
    if op == "pow":
        if y.is_constant and abs(y.detail) <= _LARGEST_UNROLLED_POWER and y.detail % 1 == 0:
            return _whole_power(b, x, b.cast(y, "i32"))
        return b.op("sqrt", x) if y.equals(0.5) else b.op("pow", x, y)
    if op == "floordiv":
        return b.op("floor", b.op("div", x, y)) if is_float(type) else b.op(op, x, y)
    return b.op("div" if op == "truediv" else _PLAIN[op], x, y)


def _whole_power(b: Builder, x: Value, exponent: Value) -> Value:
    """By repeated squaring."""
    if not exponent.is_constant and is_float(x.type):
        return b.op("pow", x, b.cast(exponent, x.type))
    size, square, factors = b.op("abs", exponent), x, [one := b.constant(1, x.type)]
    for bit in range(size.detail.bit_length() if size.is_constant else bits(exponent.type) - 1):
        factors.append(b.select(b.op("ne", b.op("and", size, 2**bit), 0), square, one))
        square = b.op("mul", square, square)
    power = functools.reduce(functools.partial(b.op, "mul"), factors)
    return b.select(b.op("lt", exponent, 0), b.op("div", 1, power), power)
