"""Adds the checks that Python makes: of indices and divisors, and that an integer does not wrap around.

A failed check reports a fault and lets the kernel go on, with index 0 in place of a bad one.
"""

from difflab.compiler.analysis.linear_forms import Valuation
from difflab.compiler.ir.builder import Builder, Level
from difflab.compiler.ir.copying import Copier
from difflab.compiler.ir.nodes import (
    ACCESSES,
    INDEX,
    Block,
    Fault,
    Loop,
    Value,
    bits,
    integer_range,
    is_float,
    is_signed,
    operands,
    values_of,
    walk,
)

_MAY_OVERFLOW = ("add", "sub", "mul", "neg", "abs", "shl", "pow")
_MODULAR = ("add", "sub", "mul", "neg", "and", "or", "xor")  # whose low bits depend only on their operands' low bits
_DIVISIONS = ("floordiv", "mod", "div", "remainder")

_BAD_INDEX = "Check the extent of its loop, and clamp any index that is computed from a float."
_BAD_DIVISOR = "divided an integer by zero, or the lowest integer by -1. Test the divisor with `if` first."
_OVERFLOW = "Cast an operand to ti.i64 or float first, or to ti.u32 if it is meant to wrap around."
_BAD_CAST = "Clamp it before it is converted."


def add_guards(code: Block) -> Block:
    """For code as it was traced. What has no position is the engine's, and is trusted."""
    return _Guards(code).copy(code)


def guard_index(b: Builder, index: Value, size: Value, fault: Fault) -> Value:
    """`index`, or 0 in place of one that is not in 0..size."""
    is_inside = b.op("lt", b.cast(index, "u32"), b.cast(size, "u32"))
    b.fault(b.negation(is_inside), fault)
    return b.select(is_inside, index, 0, is_guard=True)


def index_fault(position: object, name: str) -> Fault:
    return Fault(IndexError, f"{position} indexed '{name}' out of range. {_BAD_INDEX}")


class _Guards(Copier):
    def __init__(self, code: Block) -> None:
        super().__init__(Builder(level=Level.LITERAL))
        self._valuation = Valuation.of(code)
        self._exact = _values_needed_exactly(code, self._valuation)
        self._indexed = _accesses_by_index_term(code)

    def indices(self, access: Value) -> list[Value]:
        indices, array = super().indices(access), access.detail.array
        if access.position is None:
            return indices
        fault = index_fault(access.position, array.memory)
        return [
            guard_index(self.builder, index, self.builder.size(size), fault)
            for index, size in zip(indices, array.sizes, strict=True)
        ]

    def value(self, old: Value) -> Value | None:
        if old.op in ("accumulate", "atomic_add") and is_signed(old.type) and old.position is not None:
            return self._add_checked(old)
        result = super().value(old)
        if result is None or old.position is None or is_float(old.type):
            return result
        args = [self.new[arg] for arg in old.args]
        if old.op in _DIVISIONS:
            self._check_divisor(old, *args)
        elif old.op in ("shl", "shr"):
            self._check_shift(old, args[1])
        if old.op == "cast" and is_float(args[0].type):
            self._check_float_fits(old, args[0])
        elif is_signed(old.type) and old in self._exact and not self._is_sure_to_fit(old):
            fault = Fault(OverflowError, f"{old.position} does not fit in {bits(old.type)} bits. {_OVERFLOW}")
            self.builder.fault(self._has_overflowed(old.op, args, result), fault)
        return result

    def _add_checked(self, old: Value) -> Value | None:
        b, array, term = self.builder, old.detail.array, self.new[old.args[-1]]
        held = b.write("checked_add" if old.op == "accumulate" else old.op, array, self.indices(old), term)
        assert held is not None
        message = f"{old.position} makes a sum in '{array.memory}' that does not fit in {bits(old.type)} bits."
        has_overflowed = self._has_overflowed("add", [held, term], b.op("add", held, term))
        b.fault(has_overflowed, Fault(OverflowError, f"{message} Give the array a wider type, or make it float."))
        return held

    def _check_divisor(self, old: Value, dividend: Value, divisor: Value) -> None:
        b = self.builder
        low, _ = self._valuation.bounds(old.args[1])
        if low > 0:
            return
        is_bad = b.op("eq", divisor, 0)
        if is_signed(old.type) and low < 0:
            is_lowest = b.op("eq", dividend, integer_range(old.type)[0])
            is_bad = b.op("or", is_bad, b.op("and", is_lowest, b.op("eq", divisor, -1)))
        b.fault(is_bad, Fault(ZeroDivisionError, f"{old.position} {_BAD_DIVISOR}"))

    def _check_shift(self, old: Value, count: Value) -> None:
        b, width = self.builder, bits(old.type)
        message = f"{old.position} shifts by a count that is not in 0..{width - 1}. Clamp the count."
        b.fault(b.op("le", width, b.cast(count, f"u{width}")), Fault(ValueError, message))

    def _check_float_fits(self, old: Value, x: Value) -> None:
        b = self.builder
        lowest, highest = integer_range(old.type)
        is_high_enough = b.op("le", lowest, x) if is_signed(old.type) else b.op("lt", -1, x)
        fits = b.op("and", is_high_enough, b.op("lt", x, highest + 1))
        message = f"{old.position} makes an integer of NaN, or of a float that is too large for one. {_BAD_CAST}"
        access = self._indexed.get(old)
        fault = index_fault(access.position, access.detail.array.memory) if access else Fault(OverflowError, message)
        b.fault(b.negation(fits), fault)

    def _is_sure_to_fit(self, old: Value) -> bool:
        is_narrowing = old.op == "cast" and bits(old.args[0].type) > bits(old.type)
        if old.op not in _MAY_OVERFLOW and not is_narrowing:
            return True
        low, high = self._valuation.unwrapped_bounds(old)
        lowest, highest = integer_range(old.type)
        return lowest <= low and high <= highest

    def _has_overflowed(self, op: str, args: list[Value], result: Value) -> Value:
        b = self.builder
        if op == "cast":
            return b.op("ne", b.cast(result, args[0].type), args[0])
        if op == "shl":
            return b.op("ne", b.op("shr", result, args[1]), args[0])
        if op == "pow" or bits(result.type) > bits(INDEX):  # a wrapped result is off by more than any rounding
            estimate = b.op(op, *(b.cast(arg, "f64") for arg in args))
            error = b.op("abs", b.op("sub", estimate, b.cast(result, "f64")))
            return b.op("lt", 2.0 ** (bits(result.type) - 1), error)
        exact = b.op(op, *(b.cast(arg, "i64") for arg in args))
        above_lowest = b.cast(b.op("add", exact, 2 ** (bits(result.type) - 1)), "u64")
        return b.negation(b.op("lt", above_lowest, 2 ** bits(result.type)))


def _accesses_by_index_term(code: Block) -> dict[Value, Value]:
    """For each value that is an index or a term of one, the first access that has it."""
    found: dict[Value, Value] = {}
    for access in values_of(code, *ACCESSES):
        pending = list(access.detail.indices) if access.position else []
        while pending:
            term = pending.pop()
            if term not in found:
                found[term] = access
                pending += term.args if term.op in ("add", "sub", "mul") else ()
    return found


def _values_needed_exactly(code: Block, valuation: Valuation) -> set[Value]:
    """All but those of which only low bits are used, as in a hash: there, wrapping around gives Python's result."""
    needed: set[Value] = set()
    for node in reversed(list(walk(code))):
        if not isinstance(node, Value):
            needed.update(operands(node))
            needed.update(carried.updated for carried in (node.carried if isinstance(node, Loop) else ()))
        elif is_float(node.type):
            needed.update(node.args)
        elif node.op == "and":
            masks = [arg for arg in node.args if valuation.bounds(arg)[0] >= 0]
            if masks:
                needed.add(min(masks, key=lambda mask: valuation.bounds(mask)[1]))
            elif node in needed:
                needed.update(node.args)
        elif node.op == "mod" and node.args[1].is_constant and node.args[1].detail.bit_count() == 1:
            needed.update(() if node.args[1].detail > 0 else node.args)
        elif node.op in _MODULAR:
            needed.update(node.args if node in needed else ())
        elif node.op == "shl":
            needed.update(node.args if node in needed else node.args[1:])
        elif node.op != "cast" or is_signed(node.type) or bits(node.type) > bits(node.args[0].type):
            needed.update(node.args)
    return needed
