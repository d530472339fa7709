"""The state of one trace: the IR so far, the variables, and where in the source it is."""

import ast
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn

from difflab.compiler.analysis.linear_forms import Valuation
from difflab.compiler.frontend import operations, source
from difflab.compiler.frontend.expressions import Expression, Shape
from difflab.compiler.frontend.outside import OutsideValues
from difflab.compiler.frontend.variables import Scopes, Variable
from difflab.compiler.ir.builder import Builder, Level
from difflab.compiler.ir.nodes import INDEX, Fault, Value, is_float, is_signed

_INEXACT_POWER = "takes the remainder of a power that is too large to be exact. Take it after each product."


class RefusalError(Exception):
    """Carries an error past Taichi, which rewords some kinds."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@dataclasses.dataclass(slots=True)
class Site:
    """A node of the source that is being traced."""

    call: Any  # Taichi's context for one call of a function
    node: Any
    declarations: int = 0  # of variables, so far


class Tracer:
    def __init__(
        self, precision: str, is_guarded: bool, outside: OutsideValues, widened: Mapping[Hashable, str]
    ) -> None:
        """`widened` has the types of any variables that an earlier attempt declared too narrow."""
        self.precision, self.is_guarded, self.outside = precision, is_guarded, outside
        self.builder = Builder(level=Level.LITERAL)
        self.scopes = Scopes(self.builder, self._is_meant_as_index)
        self.sites: list[Site] = []  # the outermost first, through every call
        self.random_keys: Callable[[], Sequence[Value]] = list  # integers that tell one launch's numbers from another's
        self.random_draws = itertools.count()
        self.is_next_loop_serial = False
        self.has_atomics = False  # its iterations may clash, and still run at once
        self._widened = widened

    def refuse(self, problem: str, error: type[Exception] = ValueError) -> NoReturn:
        raise RefusalError(error(f"{self.builder.position} {problem}"))

    def fault(self, condition: Value, problem: str, error: type[Exception]) -> None:
        """Refuse while the kernel runs, if the condition holds then."""
        self.builder.fault(condition, Fault(error, f"{self.builder.position} {problem}"))

    def declare(self, value: Expression) -> Variable:
        entries, declaration = value.read(), None
        if self.sites:
            self.sites[-1].declarations += 1
            declaration = (
                self.sites[-1].declarations,
                *((site.node.lineno, site.node.col_offset) for site in self.sites),
            )
            if declaration in self._widened:
                type = operations.promoted(value.type, self._widened[declaration])
                entries = [self.builder.cast(entry, type) for entry in entries]
        return Variable(self.scopes, entries, value.shape, declaration)

    def common_shape(self, *operands: Expression) -> Shape:
        shapes = {operand.shape for operand in operands} - {()}
        if len(shapes) > 1:
            self.refuse(f"mixes the shapes {' and '.join(map(str, sorted(shapes)))}. Give them one.", TypeError)
        return shapes.pop() if shapes else ()

    def each(self, apply: Callable[..., Value], *operands: Expression) -> Expression:
        """Entry by entry."""
        shape = self.common_shape(*operands)
        return Expression(list(map(apply, *(operand.spread(shape) for operand in operands))), shape)

    def binary(self, op: str, x: Value, y: Value) -> Value:
        b = self.builder
        if op in operations.BITWISE:
            x, y = self.integer(x, "an operand"), self.integer(y, "an operand")
        elif op == "pow" and not (is_float(x.type) or y.is_constant) and self._may_be_negative(y):
            x, y = b.cast(x, "f64"), b.cast(y, "f64")  # as in Python, 2 ** -1 is a float
        elif op == "python_mod" and self.is_guarded and operations.has_integer_power(x):
            self.fault(b.op("lt", 2.0**53, b.op("abs", x)), _INEXACT_POWER, OverflowError)
        return operations.binary(b, op, x, y, self.precision)

    def integer(self, value: Value, role: str) -> Value:
        """Where Python takes no float."""
        if not is_float(value.type):
            return value
        if not operations.has_integer_power(value):
            self.refuse(f"has {role} that is not an integer. Convert it with int(...).", TypeError)
        b = self.builder
        self.fault(b.op("ne", b.op("floor", value), value), f"has {role} that is a fraction.", TypeError)
        return b.cast(value, INDEX)

    def _may_be_negative(self, value: Value) -> bool:
        valuation = Valuation({loop.counter: loop for loop in self.scopes.loops}, {})
        return is_signed(value.type) and valuation.bounds(value)[0] < 0

    def _is_meant_as_index(self, variable: Variable) -> bool:
        """As in `cell = 0`, then `cell = x / dx`, then `grid[cell]`. That has no other meaning."""
        site = self.sites[-1] if self.sites else None
        if site is None or not isinstance(site.node, ast.Assign):
            return False
        targets = [part for whole in site.node.targets for part in getattr(whole, "elts", [whole])]
        names = {root.id for root in map(source.root_of, targets) if isinstance(root, ast.Name)}
        names = (names & site.call.source.index_names) - source.names_in(site.node.value)
        held = (scope[name] for scope in site.call.local_scopes for name in names & scope.keys())
        return any(getattr(value, "ptr", None) is variable for value in held)
