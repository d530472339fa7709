"""Small functions that a launch runs between stages, on frames that are still in the cache.

Each goes over `count` numbers of the memory "target".
"""

import functools
from collections.abc import Callable

from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.nodes import INDEX, Array, Block, Fault, Value, is_float
from difflab.compiler.tasks import ENVIRONMENT, Code, Options

STOP = Fault(RuntimeError, "A check stopped the launch.")  # for whoever launched it to look into
_Body = Callable[[Builder, Array, Value], object]


def _elementwise(key: object, type: str, body: _Body, depths: tuple[int, ...] = (0,)) -> Code:
    def build() -> Block:
        b = Builder()
        with b.loop(b.constant(0, INDEX), b.size("count")) as loop:
            body(b, Array("target", type, ("count",)), loop.counter)
        return b.root

    return Code((key, type), build, Options(type, depths=depths), (ENVIRONMENT,))


@functools.cache
def clear(type: str) -> Code:
    return _elementwise("clear", type, lambda b, target, n: b.write("store", target, [n], b.constant(0, type)))


@functools.cache
def check(type: str) -> Code:
    """Reports a fault unless every magnitude is below "limit"."""

    def body(b: Builder, target: Array, n: Value) -> None:
        value = b.load(target, [n]) if is_float(type) else b.cast(b.load(target, [n]), "f64")
        b.fault(b.negation(b.op("lt", b.op("abs", value), b.argument("limit", value.type))), STOP)

    return _elementwise("check", type, body)


@functools.cache
def prefetch(type: str) -> Code:
    """Reads the target into the cache. So that LLVM keeps the loads, it reports a magnitude below "limit": give 0."""

    def body(b: Builder, target: Array, n: Value) -> None:
        value = b.cast(b.load(target, [n]), "f64" if type == "f64" else "f32")
        b.fault(b.op("lt", b.op("abs", value), b.argument("limit", value.type)), STOP)

    return _elementwise("prefetch", type, body)


@functools.cache
def move(way: str, type: str, lanes: int) -> Code:
    """Copies "in" from the memory "tensor" or "out" to it, or does "add" it to the target.

    With `lanes`, the target is a block of so many environments, which lie "stride" apart in the tensor. Lanes past the
    end of the "batch" repeat its last environment, so that they trip no check, but nothing is added to them.
    """

    target, tensor = Array("target", type, ("count",)), Array("tensor", type, ("count",))

    def transfer(b: Builder, inside: Value, outside: Value) -> None:
        if way == "out":
            b.write("store", tensor, [outside], b.load(target, [inside]))
        else:
            b.write("store" if way == "in" else "accumulate", target, [inside], b.load(tensor, [outside]))

    def build() -> Block:
        """The inner loop is the one whose writes are contiguous."""
        b = Builder()
        zero, count, width = b.constant(0, INDEX), b.size("count"), b.constant(lanes, INDEX)
        used = b.op("min", b.op("sub", b.size("batch"), b.op("mul", b.size(ENVIRONMENT), lanes)), width)
        ends = {"out": (used, count), "in": (count, width), "add": (count, used)}[way]
        with b.loop(zero, ends[0]) as outer, b.loop(zero, ends[1]) as inner:
            outer.is_parallel = inner.is_parallel = True
            lane, n = (outer.counter, inner.counter) if way == "out" else (inner.counter, outer.counter)
            row = b.op("min", lane, b.op("sub", used, 1)) if way == "in" else lane
            transfer(b, b.op("add", b.op("mul", n, lanes), lane), b.op("add", n, b.op("mul", row, b.size("stride"))))
        return b.root

    if not lanes:
        return _elementwise(way, type, lambda b, _, n: transfer(b, n, n))
    return Code((way, lanes, type), build, Options(type, depths=(1,), is_parallel=True), (ENVIRONMENT,))


@functools.cache
def repeat(type: str) -> Code:
    """Fills the target with so many "copies" of the memory "tensor", which has "count" numbers."""

    def build() -> Block:
        b, target = Builder(), Array("target", type, ("copies", "count"))
        with b.loop(b.size(0), b.size("copies")) as copy, b.loop(b.size(0), b.size("count")) as entry:
            value = b.load(Array("tensor", type, ("count",)), [entry.counter])
            b.write("store", target, [copy.counter, entry.counter], value)
        return b.root

    return Code(("repeat", type), build, Options(type, depths=(1,), split_depth=1))


def _by_environment(key: object, type: str, lanes: int, body: Callable[[Builder, Array, Value, Value], None]) -> Code:
    """`body` also gets the lane. Here "count" is of one environment's numbers."""

    def build() -> Block:
        b, target = Builder(), Array("target", type, ("length",))
        with b.loop(b.constant(0, INDEX), b.size("count")) as loop:
            for lane in range(lanes or 1):
                body(b, target, b.op("add", b.op("mul", loop.counter, lanes or 1), lane), b.constant(lane, INDEX))
        return b.root

    return Code((key, type, lanes), build, Options(type, depths=() if lanes else (0,)))


@functools.cache
def add_squares(type: str, lanes: int) -> Code:
    """Adds each environment's squares to its place in the memory "squares", in float64, where they do not overflow."""

    def body(b: Builder, target: Array, n: Value, lane: Value) -> None:
        value = b.cast(b.load(target, [n]), "f64")
        b.write("accumulate", Array("squares", "f64", (lanes or 1,)), [lane], b.op("mul", value, value))

    return _by_environment("add squares", type, lanes, body)


@functools.cache
def clip(type: str, lanes: int) -> Code:
    """Scales each environment whose "squares" have a root above the number in the memory "bound" down to that."""

    def body(b: Builder, target: Array, n: Value, lane: Value) -> None:
        norm = b.op("sqrt", b.load(Array("squares", "f64", (lanes or 1,)), [lane]))
        bound = b.load(Array("bound", "f64", (1,)), [b.constant(0, INDEX)])
        scale = b.select(b.op("lt", bound, norm), b.op("div", bound, norm), 1)
        b.write("store", target, [n], b.op("mul", b.load(target, [n]), b.cast(scale, type)))

    return _by_environment("clip", type, lanes, body)


@functools.cache
def merge(type: str, copies: int) -> Code:
    """Moves into the target what threads have added to the memories "copy 0", "copy 1", ..., in that order."""

    def body(b: Builder, target: Array, n: Value) -> None:
        total = b.load(target, [n])
        for copy in (target._replace(memory=f"copy {number}") for number in range(copies)):
            total = b.op("add", total, b.load(copy, [n]))
            b.write("store", copy, [n], b.constant(0, type))
        b.write("store", target, [n], total)

    return _elementwise(("merge", copies), type, body)
