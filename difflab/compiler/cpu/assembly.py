"""Writes LLVM's text for one function: names, types, constants and each operation on numbers or vectors of them."""

import contextlib
import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from difflab.compiler.ir.nodes import BOOL, COMPARISONS, bits, is_float

_ARITHMETIC = "add", "sub", "mul", "and", "or", "xor"
_RARELY = ', !prof !{!"branch_weights", i32 1, i32 1000}'
_INTRINSICS = {"abs": "fabs", "fma": "fmuladd", "nearest": "rint"}


class Operand(NamedTuple):
    name: str
    type: str  # of one lane: a name as in `ir`, or "ptr"
    width: int = 0  # 0 for a single number

    @property
    def kind(self) -> str:
        return kind(self.type, self.width)

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


def kind(type: str, width: int = 0) -> str:
    single = {"f32": "float", "f64": "double", "ptr": "ptr"}.get(type) or f"i{type[1:]}"
    return f"<{width} x {single}>" if width else single


def constant(number: float, type: str, width: int = 0) -> Operand:
    text = f"0x{struct.pack('>d', number).hex()}" if is_float(type) else str(number)
    return Operand(f"splat ({kind(type)} {text})" if width else text, type, width)


def integers(numbers: Iterable[int], type: str = "i32") -> Operand:
    """A constant vector."""
    entries = [f"{kind(type)} {number}" for number in numbers]
    return Operand(f"<{', '.join(entries)}>", type, len(entries))


class Assembly:
    def __init__(self, may_fuse: bool = False) -> None:
        """If it `may_fuse`, a product that is added to something can go unrounded."""
        self._flags = " contract" * may_fuse
        self.lines: list[str] = []
        self.allocations: list[str] = []
        self.declarations: dict[str, None] = {}
        self.label, self._numbers = "start", itertools.count()

    def name(self) -> str:
        return f"%v{next(self._numbers)}"

    def value(self, type: str, width: int, text: str) -> Operand:
        self.lines.append(f"{(name := self.name())} = {text}")
        return Operand(name, type, width)

    def labels(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]

    def enter(self, label: str) -> None:
        self.label = label
        self.lines.append(f"{label}:")

    def jump(self, label: str) -> None:
        self.lines.append(f"br label %{label}")

    def fork(self, condition: Operand, yes: str, no: str, *, is_rare: bool = False) -> None:
        """Goes on in `yes`."""
        self.lines.append(f"br {condition}, label %{yes}, label %{no}{_RARELY * is_rare}")
        self.enter(yes)

    @contextlib.contextmanager
    def only_if(self, condition: Operand, *, is_rare: bool = False) -> Iterator[None]:
        inside, after = self.labels(2)
        self.fork(condition, inside, after, is_rare=is_rare)
        yield
        self.jump(after)
        self.enter(after)

    def variable(self, first: Operand, *, is_volatile: bool = False) -> Operand:
        self.allocations.append(f"{(name := self.name())} = alloca {first.kind}")
        self.lines.append(f"store {'volatile ' * is_volatile}{first}, ptr {name}")
        return Operand(name, "ptr")

    def pointer(self, base: Operand, type: str, index: Operand) -> Operand:
        return self.value("ptr", index.width, f"getelementptr {kind(type)}, {base}, {index}")

    def load(self, pointer: Operand, type: str, width: int = 0) -> Operand:
        return self.value(type, width, f"load {kind(type, width)}, {pointer}, align 1")

    def store(self, value: Operand, pointer: Operand) -> None:
        self.lines.append(f"store {value}, {pointer}, align 1")

    def intrinsic(self, name: str, type: str | None, width: int, *operands: Operand) -> Operand:
        """LLVM completes the name from the types."""
        suffix = ".".join(f"v{operand.width}{operand.type}" for operand in operands)
        return self.call(f"llvm.{name}.{suffix}", type, *operands, width=width)

    def call(self, name: str, type: str | None, *operands: Operand, width: int = 0) -> Operand:
        returned = "void" if type is None else kind(type, width)
        self.declarations[f"declare {returned} @{name}({', '.join(operand.kind for operand in operands)})"] = None
        call = f"call {returned} @{name}({', '.join(map(str, operands))})"
        if type is None:
            self.lines.append(call)
        return operands[0] if type is None else self.value(type, width, call)

    def text(self, text: str) -> Operand:
        """A C string."""
        name, content = f"@text{next(self._numbers)}", text.encode() + b"\0"
        escaped = "".join(f"\\{byte:02X}" for byte in content)
        self.declarations[f'{name} = private constant [{len(content)} x i8] c"{escaped}"'] = None
        return Operand(name, "ptr")

    def shuffle(self, first: Operand, second: Operand | None, places: Iterable[int]) -> Operand:
        order = integers(places)
        return self.value(
            first.type, order.width, f"shufflevector {first}, {second or f'{first.kind} poison'}, {order}"
        )

    def joined(self, parts: Sequence[Operand]) -> Operand:
        """Vectors of one width, end to end. The result may have more lanes after theirs."""
        while len(parts) > 1:
            pairs = itertools.zip_longest(parts[::2], parts[1::2])
            parts = [self.shuffle(first, second, range(2 * first.width)) for first, second in pairs]
        return parts[0]

    def lane(self, vector: Operand, lane: int | Operand) -> Operand:
        return self.value(vector.type, 0, f"extractelement {vector}, {'i32 ' * isinstance(lane, int)}{lane}")

    def splat(self, single: Operand, width: int) -> Operand:
        if not single.name.startswith("%"):
            return Operand(f"splat ({single})", single.type, width)
        first = self.value(single.type, 1, f"insertelement {kind(single.type, 1)} poison, {single}, i32 0")
        return self.shuffle(first, None, [0] * width)

    def as_bits(self, mask: Operand) -> Operand:
        return self.value(f"u{mask.width}", 0, f"bitcast {mask} to i{mask.width}")

    def any(self, mask: Operand) -> Operand:
        return self.op("ne", self.as_bits(mask), 0) if mask.width else mask

    def highest(self, count: Operand) -> Operand:
        return self.intrinsic("vector.reduce.umax", count.type, 0, count) if count.width else count

    def total(self, vector: Operand) -> Operand:
        return self.lane(self.totals([vector]), 0)

    def totals(self, vectors: Sequence[Operand]) -> Operand:
        """The sum of each one's lanes, side by side. Each round folds two vectors into alternate lanes of one."""
        count, width, span = len(vectors), vectors[0].width, 1
        while len(vectors) > 1:
            own = [k + width * bool(k & span) for k in range(width)]
            pairs = itertools.zip_longest(vectors[::2], vectors[1::2], fillvalue=vectors[-1])
            halves = ((self.shuffle(*pair, own), self.shuffle(*pair, [k ^ span for k in own])) for pair in pairs)
            vectors, span = [self.op("add", *both) for both in halves], 2 * span
        (vector,) = vectors
        while vector.width > span:
            half = vector.width // 2
            vector = self.op("add", *(self.shuffle(vector, None, range(k, k + half)) for k in (0, half)))
        return self.shuffle(vector, None, range(count))

    def padded(self, value: Operand, width: int) -> Operand:
        """A single number as lane 0, among zeros."""
        if value.width == width:
            return value
        return self.value(value.type, width, f"insertelement {constant(0, value.type, width)}, {value}, i32 0")

    def select(self, condition: Operand, yes: Operand, no: Operand | float) -> Operand:
        no = no if isinstance(no, Operand) else constant(no, yes.type, yes.width)
        return self.value(yes.type, yes.width, f"select {condition}, {yes}, {no}")

    def cast(self, x: Operand, type: str) -> Operand:
        if x.type == type:
            return x
        if is_float(x.type) != is_float(type):
            op = f"fpto{'s' if type[0] == 'i' else 'u'}i" if is_float(x.type) else f"{x.type[0].replace('i', 's')}itofp"
        elif bits(x.type) == bits(type):
            return x._replace(type=type)
        elif bits(x.type) > bits(type):
            op = "fptrunc" if is_float(type) else "trunc"
        else:
            op = {"f": "fpext", "i": "sext", "u": "zext"}[x.type[0]]
        result = self.value(type, x.width, f"{op} {x} to {kind(type, x.width)}")
        # LLVM would take a NaN's integer for whatever suits it, and drop the clamp that follows.
        return self.value(type, x.width, f"freeze {result}") if op.startswith("fpto") else result

    def op(self, op: str, x: Operand, *others: Operand | float) -> Operand:
        type, width = x.type, x.width
        rest = [other if isinstance(other, Operand) else constant(other, type, width) for other in others]
        sign = {"f": "o", "i": "s", "u": "u"}[type[0]]

        def plain(instruction: str, result: str = type) -> Operand:
            return self.value(result, width, f"{instruction} {x}, {rest[0].name}")

        if op in COMPARISONS:
            if is_float(type):
                return plain("fcmp une" if op == "ne" else f"fcmp o{op}", BOOL)
            return plain(f"icmp {op}" if op in ("eq", "ne") else f"icmp {sign}{op}", BOOL)
        if is_float(type):
            if op in ("add", "sub", "mul", "div", "remainder"):
                return plain(f"f{op[:3]}{self._flags}")
            if op in ("min", "max"):
                return self._extreme(op, x, rest[0])
            if op == "is_zero":
                return self.op("eq", x, 0)
            if op == "rsqrt":
                return self.op("div", constant(1, type, width), self.op("sqrt", x))
            if op == "neg":
                return self.value(type, width, f"fneg {x}")
            return self.intrinsic(_INTRINSICS.get(op, op), type, width, x, *rest)
        if op in _ARITHMETIC:
            return plain(op)
        if op in ("neg", "abs"):
            opposite = self.op("sub", constant(0, type, width), x)
            return opposite if op == "neg" else self.op("max", x, opposite)
        if op in ("min", "max"):
            return self.intrinsic(sign + op, type, width, x, *rest)
        if op == "popcnt":
            return self.intrinsic("ctpop", type, width, x)
        if op == "clz":
            return self.intrinsic("ctlz", type, width, x, constant(0, BOOL))
        if op in ("shl", "shr"):
            rest = [self.op("and", rest[0], bits(type) - 1)]
            return plain("shl" if op == "shl" else "ashr" if sign == "s" else "lshr")
        return self._divided(op, x, rest[0])

    def _extreme(self, op: str, x: Operand, y: Operand) -> Operand:
        """NaN if either is. One comparison passes on the NaN of one side, which suffices beside a constant."""
        x, y = (x, y) if x.name.startswith("%") else (y, x)
        is_other = self.op("lt", y, x) if op == "min" else self.op("lt", x, y)
        extreme = self.select(is_other, y, x)
        is_number = not y.name.startswith("%") and "0x7ff8" not in y.name and "0xfff8" not in y.name
        return extreme if is_number else self.select(self.op("ne", y, y), y, extreme)

    def _divided(self, op: str, x: Operand, y: Operand) -> Operand:
        """It never traps, since idle lanes hold anything."""
        is_signed, one = x.type[0] == "i", constant(1, x.type, x.width)
        traps = self.op("eq", y, 0)
        if is_signed:
            overflows = self.op("and", self.op("eq", y, -1), self.op("eq", x, -(2 ** (bits(x.type) - 1))))
            traps = self.op("or", traps, overflows)
        y = self.value(y.type, y.width, f"freeze {self.select(traps, one, y)}")
        quotient = self.value(x.type, x.width, f"{'s' if is_signed else 'u'}div {x}, {y.name}")
        remainder = self.op("sub", x, self.op("mul", quotient, y))
        if op == "floordiv" and is_signed:
            rounded_up = self.op("and", self.op("ne", remainder, 0), self.op("lt", self.op("xor", remainder, y), 0))
            return self.op("sub", quotient, self.cast(rounded_up, x.type))
        return remainder if op == "remainder" else quotient
