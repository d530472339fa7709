"""Each operation of the IR as an expression of CUDA C. `kernel.cuh` gives the types the IR's names."""

import math
import struct
from collections.abc import Sequence

from difflab.compiler.ir.nodes import BOOL, Value, bits, is_float

_ANY_TYPE = {
    "final": "{0}",
    "select": "{0} ? {1} : {2}",
    "reinterpret": "bits_as<{type}>({0})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "is_zero": "{0} == 0",
    "min": "minimum({0}, {1})",
    "max": "maximum({0}, {1})",
}
_FLOATS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "fabs({0})",
    "rsqrt": "1 / sqrt({0})",
    "remainder": "fmod({0}, {1})",
    "pow": "pow({0}, {1})",
    "atan2": "atan2({0}, {1})",
    **{op: f"{op}({{0}})" for op in ("sqrt", "floor", "ceil", "round", "exp", "log", "tanh")},
    **{op: f"{op}({{0}})" for op in ("sin", "cos", "tan", "asin", "acos")},
}
# Signed arithmetic goes by way of an unsigned type, in which C lets it wrap around.
_INTEGERS = {
    "add": "({unsigned}){0} + ({unsigned}){1}",
    "sub": "({unsigned}){0} - ({unsigned}){1}",
    "mul": "({unsigned}){0} * ({unsigned}){1}",
    "neg": "0 - ({unsigned}){0}",
    "abs": "{0} < 0 ? 0 - ({unsigned}){0} : ({unsigned}){0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shl": "({unsigned}){0} << ({1} & ({bits} - 1))",
    "shr": "{0} >> ({1} & ({bits} - 1))",
    "div": "divide({0}, {1})",
    "floordiv": "floor_divide({0}, {1})",
    "remainder": "remainder_of({0}, {1})",
    "popcnt": "__popcll((u{bits}){0})",
    "clz": "__clzll((u{bits}){0}) - (64 - {bits})",
}
_UNFUSED_PRODUCTS = {"f32": "__fmul_rn({0}, {1})", "f64": "__dmul_rn({0}, {1})"}


def expression(value: Value, operands: Sequence[str], may_fuse: bool) -> str:
    """If it `may_fuse`, a product that is added to something can go unrounded."""
    op, type = value.op, value.type
    if op == "cast":
        return cast(operands[0], value.args[0].type, type)
    if op == "mul" and is_float(type) and not may_fuse:
        return _UNFUSED_PRODUCTS[type].format(*operands)
    form = _ANY_TYPE.get(op) or (_FLOATS if is_float(type) else _INTEGERS)[op]
    return form.format(*operands, type=type, bits=bits(type), unsigned=f"u{max(bits(type), 32)}")


def cast(operand: str, source: str, target: str) -> str:
    """C leaves the integer of a NaN or a large float undefined. PTX's conversions give some integer."""
    if is_float(target) or not is_float(source):
        return f"({target}){operand}"
    integer = "u" * (target[0] == "u") + ("ll" if bits(target) == 64 else "int")
    return f"({target})__{'float' if source == 'f32' else 'double'}2{integer}_rz({operand})"


def constant(number: float, type: str) -> str:
    if type == BOOL:
        return "true" if number else "false"
    if not is_float(type):
        return f"({type}){number}" if abs(number) < 2**31 else f"({type}){int(number) % 2**64:#x}ull"
    if math.isfinite(number):
        return f"({number!r}{'f' * (type == 'f32')})"
    return f"({type})bits_as<f64>(0x{struct.pack('>d', number).hex()}ull)"
