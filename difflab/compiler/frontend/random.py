"""`ti.random`, as a hash of a key, the loops' counters and the call. So any launch that is repeated draws the same.

The hash is the finaliser of SplitMix64 (Steele, Lea and Flood, 2014).
"""

from difflab.compiler.frontend.tracer import Tracer
from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.nodes import BOOL, Value, is_float

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_SIGNIFICANT_BITS = {"f32": 24, "f64": 53}


def draw(tracer: Tracer, type: str) -> Value:
    """A float in [0, 1), or an integer from its type's whole range."""
    b, position = tracer.builder, tracer.builder.position
    b.position = None  # so that no guard takes its wrapping around for a fault
    counters = [loop.counter for loop in tracer.scopes.loops]
    state = b.constant(0, "u64")
    for part in (*tracer.random_keys(), *counters, b.constant(next(tracer.random_draws), "u64")):
        state = _mix(b, b.op("add", state, b.op("mul", b.op("add", b.cast(part, "u64"), 1), _GOLDEN_GAMMA)))
    if is_float(type):
        bits = _SIGNIFICANT_BITS[type]
        whole = b.cast(b.op("shr", state, 64 - bits), "i32" if type == "f32" else "i64")
        drawn = b.op("mul", b.cast(whole, type), 2.0**-bits)
    else:
        drawn = b.cast(b.op("shr", state, 63) if type == BOOL else state, type)
    b.position = position
    return drawn


def _mix(b: Builder, x: Value) -> Value:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = b.op("mul", b.op("xor", x, b.op("shr", x, shift)), factor)
    return b.op("xor", x, b.op("shr", x, 31))
