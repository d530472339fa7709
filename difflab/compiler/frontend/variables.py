"""Local variables, and how branches and loops turn them into values that are assigned once.

After a branch, a variable that it changed is a `select`. In a loop, a variable from outside is carried from its first
use on. If the loop never assigns to it, the next pass drops that again.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

from difflab.compiler.frontend import operations
from difflab.compiler.frontend.expressions import Expression, Location, Offset, Shape, choose
from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.nodes import BOOL, INDEX, Carried, Loop, Value, is_float

_Result = TypeVar("_Result")
_Entries = Sequence[Value]


class WidenedInLoopError(Exception):
    """A loop has used a variable as an integer, and then given it a fraction. Trace again, with it of this type."""

    def __init__(self, declaration: Hashable, type: str) -> None:
        self.declaration, self.type = declaration, type


@dataclasses.dataclass(eq=False)
class Scope:
    """One side of a branch, or a loop's body."""

    parent: "Scope | None"
    loop: Loop | None = None
    is_open: bool = True
    before: dict["Variable", _Entries] = dataclasses.field(default_factory=dict)  # for outer variables that it uses
    carried: dict["Variable", _Entries] = dataclasses.field(default_factory=dict)


class Scopes:
    def __init__(self, builder: Builder, is_meant_as_index: Callable[["Variable"], bool]) -> None:
        """`is_meant_as_index` says whether the statement being traced means to cut the float that it assigns."""
        self.builder, self.is_meant_as_index = builder, is_meant_as_index
        self.current = Scope(None)
        self.loops: list[Loop] = []  # that are being traced, the outermost first
        self.has_idle_carries = False

    def branch(self, condition: Value, *sides: Callable[[], _Result]) -> list[_Result]:
        """Trace the side where the condition holds, and then the other. Returns what each returns."""
        b, position = self.builder, self.builder.position
        results, blocks, ends = [], [], []
        for side in sides:
            with self._scope(None) as scope, b.block() as block:
                results.append(side())
            blocks.append(block)
            ends.append({variable: variable.entries for variable in scope.before})
            for variable, entries in scope.before.items():
                variable.entries = entries
        b.position = position
        b.branch(condition, *blocks)
        for variable in ends[0] | ends[1]:
            pairs = zip(*(end.get(variable, variable.entries) for end in ends), strict=True)
            variable.replace([operations.select(b, condition, *pair) for pair in pairs])
        return results

    @contextlib.contextmanager
    def loop(self, start: Value, stop: Value, is_going: "Variable") -> Iterator[Value]:
        """Yields its counter. It ends early once `is_going` is false."""
        b = self.builder
        with b.loop(start, stop) as loop, self._scope(loop) as scope:
            self.loops.append(loop)
            yield loop.counter
            self.loops.pop()
        for variable, currents in scope.carried.items():
            initial, updated = scope.before[variable], variable.entries
            loop.carried += map(Carried, currents, initial, updated)
            variable.entries = initial
            is_kept = [new is current for new, current in zip(updated, currents, strict=True)]
            self.has_idle_carries |= any(is_kept)
            if not all(is_kept):
                ends = zip(is_kept, initial, currents, strict=True)
                variable.replace([old if kept else b.final(current) for kept, old, current in ends])
                loop.condition = currents[0] if variable is is_going else loop.condition

    @contextlib.contextmanager
    def _scope(self, loop: Loop | None) -> Iterator[Scope]:
        outer = self.current
        self.current = scope = Scope(outer, loop)
        yield scope
        self.current, scope.is_open = outer, False

    def carry_in(self, variable: "Variable") -> bool:
        """Carry it through each loop that began since its declaration. Returns whether there is one."""
        while not variable.scope.is_open and variable.scope.parent is not None:
            variable.scope = variable.scope.parent
        scope, loops = self.current, []
        while scope is not variable.scope and scope.parent is not None:
            if scope.loop is not None:
                loops.append((scope, scope.loop))
            scope = scope.parent
        for scope, loop in reversed(loops):
            if variable not in scope.carried:
                scope.before[variable] = variable.entries
                currents = [self.builder.create("carried", entry.type, block=loop.body) for entry in variable.entries]
                scope.carried[variable] = variable.entries = currents
        return bool(loops)


class Variable(Location):
    def __init__(self, scopes: Scopes, entries: _Entries, shape: Shape = (), declaration: Hashable = None) -> None:
        super().__init__(shape)
        self._scopes, self._declaration = scopes, declaration
        self.entries, self.scope = entries, scopes.current

    def read(self) -> _Entries:
        if self.scope is not self._scopes.current:
            self._scopes.carry_in(self)
        return self.entries

    def part(self, b: Builder, offsets: Sequence[Offset], shape: Shape) -> Expression:
        return _Part(self, offsets, shape, b)

    def write(self, entries: _Entries) -> None:
        self.write_part(range(len(entries)), entries)

    def write_part(self, offsets: Sequence[Offset], given: _Entries) -> None:
        b, type = self._scopes.builder, self._type_to_hold(given)
        self.widen(type)
        entries = list(self.read())
        for offset, value in zip(offsets, given, strict=True):
            if isinstance(offset, int):
                entries[offset] = b.cast(value, type)
            else:
                entries = [b.select(b.op("eq", offset, k), b.cast(value, type), old) for k, old in enumerate(entries)]
        self.replace(entries)

    def widen(self, type: str) -> None:
        if type != self.type:
            if self._scopes.carry_in(self):
                raise WidenedInLoopError(self._declaration, type)
            self.replace([self._scopes.builder.cast(entry, type) for entry in self.entries])

    def replace(self, entries: _Entries) -> None:
        self._scopes.carry_in(self)
        if self.scope is not self._scopes.current:
            self._scopes.current.before.setdefault(self, self.entries)
        self.entries = entries

    def _type_to_hold(self, given: _Entries) -> str:
        """A variable keeps its type, unless that would lose a fraction, or count in one bit."""
        if is_float(self.type) or all(value.type == self.type for value in given):
            return self.type
        if not all(map(operations.is_whole, given)) and not self._scopes.is_meant_as_index(self):
            return given[0].type
        if self.type == BOOL and not all(value.equals(0) or value.equals(1) for value in given):
            return operations.promoted(INDEX, given[0].type)
        return self.type


class _Part(Location):
    def __init__(self, variable: Variable, offsets: Sequence[Offset], shape: Shape, builder: Builder) -> None:
        super().__init__(shape)
        self._variable, self._offsets, self._builder = variable, offsets, builder

    @property
    def type(self) -> str:
        return self._variable.type

    def read(self) -> _Entries:
        entries = self._variable.read()
        return [choose(self._builder, entries, offset) for offset in self._offsets]

    def part(self, b: Builder, offsets: Sequence[Offset], shape: Shape) -> Expression:
        def within(offset: Offset) -> Offset:
            if isinstance(offset, int):
                return self._offsets[offset]
            return choose(b, [b.size(own) if isinstance(own, int) else own for own in self._offsets], offset)

        return _Part(self._variable, [within(offset) for offset in offsets], shape, b)

    def write(self, entries: _Entries) -> None:
        self._variable.write_part(self._offsets, entries)
