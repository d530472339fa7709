"""Wraps what could kill the process, an index or an integer divisor, so that the kernel reports it and goes on."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from difflab.compiler.frontend import internals
from difflab.language import ti

FAULT = "difflab_fault"  # the hidden argument in which a kernel leaves the number of a fault, from 1


class Fault(NamedTuple):
    error: type[Exception]
    message: str


class Guards:
    """Each guard is one expression and no statement, so that `i > 0 and x[i - 1]` still short-circuits."""

    def __init__(self, argument: Callable[[str], Any], is_silent: bool) -> None:
        """An adjoint `is_silent`, since the forward launch has reported already."""
        self.faults: list[Fault] = []
        self._argument, self._is_silent = argument, is_silent

    def index(self, index: Any, size: Any, message: str, conditions: Sequence[Any] = ()) -> Any:
        """`index`, or 0 in place of one out of range. That is reported if all the `conditions` hold."""
        index = ti.cast(index, ti.i32)
        inside = ti.cast(index, ti.u32) < ti.cast(size, ti.u32)
        return self._either(inside, index, 0, Fault(IndexError, message), conditions)

    def divisor(self, dividend: Any, divisor: Any, place: str, conditions: Sequence[Any] = ()) -> Any:
        """`divisor`, or 1 where the processor would trap: at zero, and for the one quotient that does not fit."""
        if shape := internals.shape_of(dividend) or internals.shape_of(divisor):
            pairs = zip(internals.entries(dividend, shape), internals.entries(divisor, shape), strict=True)
            return internals.shaped([self.divisor(*pair, place, conditions) for pair in pairs], shape)
        divisor, is_lowest = internals.expression(divisor), (dividend < 0) & (dividend + dividend == 0)
        is_safe = ti.select(divisor + 1 == 0, ti.select(is_lowest, 0, 1), divisor != 0)
        message = f"{place} divided an integer by zero, or the lowest integer by -1. Test the divisor with `if` first."
        return self._either(is_safe, divisor, 1, Fault(ZeroDivisionError, message), conditions)

    def _either(self, is_safe: Any, value: Any, stand_in: int, fault: Fault, conditions: Sequence[Any]) -> Any:
        if self._is_silent:
            return ti.select(is_safe, value, ti.cast(stand_in, value.element_type()))
        self.faults.append(fault)
        return internals.guarded(is_safe, value, stand_in, self._flag, len(self.faults), conditions)

    def _flag(self) -> Any:
        return internals.subscript(self._argument(FAULT), 0)
