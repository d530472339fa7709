"""exp, log, tanh, sin and cos of a float32 as plain arithmetic, which runs in lanes. The C library takes one at a time.

Each reduces its argument to a short interval (Cody and Waite, 1980) and sums a Taylor series, to within 3 roundings.
"""

import math
from collections.abc import Callable, Sequence

from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.nodes import INDEX, Value

_LN2_HEAD = 0.693359375  # has 9 bits, so that its multiples are exact
_ROOT_OF_HALF = 0x3F3504F3  # its bits
_PI_TAIL = math.sin(math.pi)  # what the nearest float64 lacks


def _polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    total = b.constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = b.op("fma", total, x, coefficient)
    return total


def _limited(b: Builder, x: Value, low: float, high: float) -> Value:
    """Unlike min and max, it keeps a NaN."""
    x = b.select(b.op("lt", x, low), b.constant(low, x.type), x)
    return b.select(b.op("lt", high, x), b.constant(high, x.type), x)


def _reduced_exp(b: Builder, x: Value) -> tuple[Value, Value]:
    """n and e, with exp(x) = 2^n (1 + e)."""
    n = b.op("nearest", b.op("mul", x, 1 / math.log(2)))
    r = b.op("fma", n, _LN2_HEAD - math.log(2), b.op("fma", n, -_LN2_HEAD, x))
    rest = _polynomial(b, r, [1 / math.factorial(k) for k in range(2, 8)])
    return b.cast(n, INDEX), b.op("fma", b.op("mul", r, r), rest, r)


def _power_of_two(b: Builder, n: Value) -> Value:
    return b.reinterpret(b.op("shl", b.op("add", n, 127), 23), "f32")


def _exp(b: Builder, x: Value) -> Value:
    n, e = _reduced_exp(b, _limited(b, x, -105, 89))
    half = b.op("shr", n, 1)  # 2^n itself may be out of range
    return b.op("mul", b.op("mul", b.op("add", e, 1), _power_of_two(b, half)), _power_of_two(b, b.op("sub", n, half)))


def _log(b: Builder, x: Value) -> Value:
    """n log(2) + 2 atanh(s), where x = 2^n m, m is within a factor of √2 from 1, and s = (m - 1) / (m + 1)."""
    is_subnormal = b.op("lt", x, 2.0**-126)
    bits = b.reinterpret(b.select(is_subnormal, b.op("mul", x, 2.0**23), x), INDEX)
    exponent = b.op("shr", b.op("sub", bits, _ROOT_OF_HALF), 23)
    m = b.reinterpret(b.op("sub", bits, b.op("shl", exponent, 23)), "f32")
    n = b.cast(b.select(is_subnormal, b.op("sub", exponent, 23), exponent), "f32")
    s = b.op("div", b.op("sub", m, 1), b.op("add", m, 1))
    series = b.op("mul", s, _polynomial(b, b.op("mul", s, s), [2 / (2 * k + 1) for k in range(5)]))
    found = b.op("fma", n, _LN2_HEAD, b.op("fma", n, math.log(2) - _LN2_HEAD, series))
    outside = b.select(b.op("eq", x, 0), b.constant(-math.inf, "f32"), b.constant(math.nan, "f32"))
    return b.select(b.op("lt", 0, x), b.select(b.op("lt", x, math.inf), found, x), outside)


def _tanh(b: Builder, x: Value) -> Value:
    """m / (m + 2), with m = exp(2x) - 1."""
    n, e = _reduced_exp(b, _limited(b, b.op("add", x, x), -20, 20))
    scale = _power_of_two(b, n)
    m = b.op("fma", scale, e, b.op("sub", scale, 1))
    return b.op("div", m, b.op("add", m, 2))


def _sine(b: Builder, x: Value, quarter_turns: int) -> Value:
    """sin(x + quarter_turns π/2) = ±sin(r), where r is reduced in float64 by whole half turns."""
    wide = b.cast(x, "f64")
    k = b.op("nearest", b.op("fma", wide, 1 / math.pi, quarter_turns / 2))
    turns = b.op("sub", k, quarter_turns / 2)
    r = b.cast(b.op("fma", turns, -_PI_TAIL, b.op("fma", turns, -math.pi, wide)), "f32")
    r = _limited(b, r, -1.6, 1.6)  # which matters only where neighbouring floats are many turns apart
    half = b.op("mul", k, 0.5)  # k may not fit in an integer
    r = b.select(b.op("eq", b.op("nearest", half), half), r, b.op("neg", r))
    square = b.op("mul", r, r)
    rest = _polynomial(b, square, [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 7)])
    return b.op("fma", b.op("mul", r, square), rest, r)


EXPANSIONS: dict[str, Callable[[Builder, Value], Value]] = {
    "exp": _exp,
    "log": _log,
    "tanh": _tanh,
    "sin": lambda b, x: _sine(b, x, 0),
    "cos": lambda b, x: _sine(b, x, 1),
}
