"""Follows integers through a kernel while it compiles, so that each index is known as a `Term`."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from difflab.compiler.analysis.symbols import Combined, Term, Variable
from difflab.compiler.frontend import internals

Meaning: TypeAlias = Term | tuple[Term, ...]  # of an integer, or of a vector of them

_OPERATORS = ("add", "sub", "mul", "floordiv", "mod", "min", "max", "and_")
_DEEPEST = 100  # of a term, which is evaluated by recursion


class _Entry(NamedTuple):
    expression: Any  # held, so that no other gets its address
    meaning: Meaning
    variables: Sequence[Variable] = ()  # those that an assignment to it may change
    depth: int = 0


class Follower:
    def __init__(self) -> None:
        self._entries: dict[int | None, _Entry] = {}

    def meaning(self, value: Any) -> Meaning:
        if isinstance(value, numbers.Integral):
            return int(value)
        entry = self._entries.get(internals.address(value))
        return None if entry is None else entry.meaning

    def term(self, value: Any) -> Term:
        meaning = self.meaning(value)
        return None if isinstance(meaning, tuple) else meaning

    def name(self, expression: Any, meaning: Meaning, sources: Sequence[Any] = ()) -> None:
        """Say what an expression that cannot be assigned to stands for."""
        depth = self._depth(sources)
        if internals.is_expression(expression) and meaning is not None and depth < _DEEPEST:
            self._entries[internals.address(expression)] = _Entry(expression, meaning, (), depth)

    def declare(self, variable: Any, meaning: Meaning, sources: Sequence[Any] = ()) -> None:
        """Say what a new local starts as."""
        if internals.is_expression(variable) and meaning is not None:
            cells = tuple(map(Variable, meaning if isinstance(meaning, tuple) else (meaning,)))
            held = cells if isinstance(meaning, tuple) else cells[0]
            self._entries[internals.address(variable)] = _Entry(variable, held, cells, self._depth(sources))

    def forget(self, address: int | None) -> None:
        """The expression at this address is assigned to."""
        for variable in self._entries[address].variables if address in self._entries else ():
            variable.value = None

    def combine(self, result: Any, operator: str, left: Any, right: Any) -> None:
        a, b = self.meaning(left), self.meaning(right)
        if operator not in _OPERATORS or (a is None and b is None) or not internals.is_integer(result):
            return
        if len(shape := internals.shape_of(result)) == 1:
            pairs = zip(*(side if isinstance(side, tuple) else (side,) * shape[0] for side in (a, b)), strict=True)
            self.name(result, tuple(Combined(operator, *pair) for pair in pairs), (left, right))
        elif not shape:
            self.name(result, Combined(operator, self.term(left), self.term(right)), (left, right))

    def gather(self, vector: Any, entries: Sequence[Any]) -> None:
        if internals.is_integer(vector) and internals.shape_of(vector) == (len(entries),):
            self.name(vector, tuple(map(self.term, entries)), entries)

    def select(self, part: Any, vector: Any, index: object) -> None:
        """`part` is `vector[index]`, or any of its entries if `index` is no number."""
        entry = self._entries.get(internals.address(vector))
        if entry is None or not internals.is_expression(part):
            return
        is_known = isinstance(entry.meaning, tuple) and isinstance(index, int) and 0 <= index < len(entry.meaning)
        meaning = entry.meaning[index] if is_known else None  # type: ignore[index, call-overload]
        self._entries[internals.address(part)] = _Entry(part, meaning, entry.variables, entry.depth)

    def _depth(self, sources: Sequence[Any]) -> int:
        entries = (self._entries.get(internals.address(source)) for source in sources)
        return 1 + max((entry.depth for entry in entries if entry is not None), default=0)
