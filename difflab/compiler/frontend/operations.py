"""Taichi's operators on single numbers, with its rules for types, as IR. Where Python differs, it is Python's."""

import math

from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.nodes import BOOL, INDEX, Value, bits, is_float
from difflab.compiler.passes.finish import integer_power

BITWISE = ("bit_and", "bit_or", "bit_xor", "bit_shl", "bit_sar", "bit_shr", "bit_not", "popcnt", "clz")
# Where a comparison counts as an integer, and not as one bit.
_COUNTING = ("add", "sub", "neg", "bit_shl", "bit_sar", "pow")
_RENAMED = {"bit_and": "and", "bit_or": "or", "bit_xor": "xor", "truediv": "div", "mod": "remainder"}
_KEEP_WHOLE = ("add", "sub", "mul", "neg", "abs", "min", "max", "select", "cast")
_LARGEST_UNROLLED_POWER = 32
_DEEPEST_SEARCH = 8  # operations


def promoted(*types: str) -> str:
    """A float wins over an integer, then the wider type, and then the unsigned one."""
    return max(types, key=lambda type: (is_float(type), bits(type), type[0] == "u"))


def unary(b: Builder, op: str, x: Value, precision: str) -> Value:
    if op == "logic_not":
        return b.negation(b.cast(x, BOOL))
    if op == "bit_not":
        return b.op("xor", x, -1)
    x = _counted(b, op, x)
    if op in ("neg", "abs", "popcnt", "clz"):
        return x if op == "abs" and x.type[0] == "u" else b.op(op, x)
    if op in ("floor", "ceil", "round") and not is_float(x.type):
        return x
    return b.op(op, x if is_float(x.type) else b.cast(x, precision))


def binary(b: Builder, op: str, x: Value, y: Value, precision: str) -> Value:
    x, y = _counted(b, op, x), _counted(b, op, y)
    if op in ("bit_shl", "bit_sar", "bit_shr"):
        shifted = b.cast(x, f"u{bits(x.type)}") if op == "bit_shr" else x
        return b.cast(b.op("shl" if op == "bit_shl" else "shr", shifted, b.cast(y, shifted.type)), x.type)
    if op == "pow" and y.is_constant and not is_float(y.type):
        return _constant_power(b, x, y, precision)
    if x.type == INDEX and y.type == "i64" and _keeps_32_bits(op, y):
        x = b.cast(x, "u32")  # so that a hash may wrap around
    type = promoted(x.type, y.type)
    if op in ("truediv", "atan2") and not is_float(type):
        type = precision
    x, y = b.cast(x, type), b.cast(y, type)
    if op in ("cmp_gt", "cmp_ge"):
        return b.op("lt" if op == "cmp_gt" else "le", y, x)
    if op.startswith("cmp_"):
        return b.op(op.removeprefix("cmp_"), x, y)
    if op.startswith("logical_"):
        return b.cast(b.op(op.removeprefix("logical_"), b.cast(x, BOOL), b.cast(y, BOOL)), type)
    if op == "pow" and y.is_constant:
        if abs(y.detail) <= _LARGEST_UNROLLED_POWER and y.detail % 1 == 0:
            return _constant_power(b, x, b.cast(y, INDEX), precision)
        if y.equals(0.5):
            return b.op("sqrt", x)
    if op in ("floordiv", "python_mod") and is_float(type):
        quotient, rest = _divide_floats(b, x, y)
        return quotient if op == "floordiv" else rest
    return b.op("mod" if op == "python_mod" else _RENAMED.get(op, op), x, y)


def select(b: Builder, condition: Value, yes: Value, no: Value) -> Value:
    type = promoted(yes.type, no.type)
    return b.select(b.cast(condition, BOOL), b.cast(yes, type), b.cast(no, type))


def is_whole(value: Value, depth: int = _DEEPEST_SEARCH) -> bool:
    """Whether it is sure to have no fraction."""
    if not is_float(value.type) or value.op in ("floor", "ceil", "round"):
        return True
    if value.is_constant:
        return math.isfinite(value.detail) and value.detail % 1 == 0 and abs(value.detail) < 2**31
    return depth > 0 and value.op in _KEEP_WHOLE and all(is_whole(arg, depth - 1) for arg in value.args)


def has_integer_power(value: Value, depth: int = _DEEPEST_SEARCH) -> bool:
    """Whether it may be a float only since it has a power of integers, whose exponent might be negative."""
    if value.op == "pow" and all(arg.is_constant or arg.op == "cast" for arg in value.args) and value.type == "f64":
        return True
    return depth > 0 and any(has_integer_power(arg, depth - 1) for arg in value.args if is_float(arg.type))


def _counted(b: Builder, op: str, x: Value) -> Value:
    return b.cast(x, INDEX) if x.type == BOOL and op in _COUNTING else x


def _keeps_32_bits(op: str, y: Value) -> bool:
    """At most, as in `x & 0xFFFFFFFF` and `x % 2**31`."""
    if not y.is_constant:
        return False
    return (op == "bit_and" and 0 <= y.detail < 2**32) or (op == "python_mod" and y.detail in (2**31, 2**32))


def _divide_floats(b: Builder, x: Value, y: Value) -> tuple[Value, Value]:
    """Python's `divmod`, to rounding. Only a ratio that may have been rounded to a whole number needs the slow way."""
    ratio = b.op("div", x, y)
    quotient = b.op("floor", ratio)
    rest = b.op("sub", x, b.op("mul", y, quotient))
    if y.is_constant and abs(math.frexp(y.detail)[0]) == 0.5:
        return quotient, rest
    is_clear = b.op("and", b.op("lt", quotient, ratio), b.op("lt", b.op("abs", rest), b.op("abs", y)))
    with b.block() as clear:
        pass
    with b.block() as doubtful:
        exact_quotient, exact_rest = _divide_exactly(b, x, y)
    b.branch(is_clear, clear, doubtful)
    return b.select(is_clear, quotient, exact_quotient), b.select(is_clear, rest, exact_rest)


def _divide_exactly(b: Builder, x: Value, y: Value) -> tuple[Value, Value]:
    rest = b.op("remainder", x, y)  # with the sign of x
    quotient = b.op("round", b.op("div", b.op("sub", x, rest), y))
    is_short = b.op("and", b.op("ne", rest, 0), b.op("xor", b.op("lt", rest, 0), b.op("lt", y, 0)))
    return b.select(is_short, b.op("sub", quotient, 1), quotient), b.select(is_short, b.op("add", rest, y), rest)


def _constant_power(b: Builder, x: Value, exponent: Value, precision: str) -> Value:
    if exponent.detail < 0:
        base = x if is_float(x.type) else b.cast(x, precision)
        return b.op("div", 1, integer_power(b, base, b.constant(-exponent.detail, "i64")))
    return integer_power(b, x, exponent) if is_float(x.type) else b.op("pow", x, b.cast(exponent, x.type))
