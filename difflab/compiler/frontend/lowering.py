"""Turns the record of a translation into intermediate code."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from difflab.compiler.frontend import operations
from difflab.compiler.frontend.record import BLOCKS, Record
from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.nodes import BOOL, INDEX, Array, Block, Carried, UnsupportedError, Value

_GOING, _SKIPPING = -1, -2  # the variables that `break` and `continue` set
_UNROLLED_TURNS, _UNROLLED_DEPTH = 4, 3


class _Tensor(NamedTuple):
    """A number, a vector or a matrix, row by row."""

    entries: Sequence[Any]
    shape: tuple[int, ...] = ()


class _Element(NamedTuple):
    array: Array
    indices: tuple[Value, ...]


class _Entry(NamedTuple):
    """Of a local variable."""

    variable: int
    position: Value


@dataclasses.dataclass
class _Statement:
    number: int
    blocks: list[list["_Statement"]] = dataclasses.field(default_factory=list)
    assigned: set[int] = dataclasses.field(default_factory=set)  # variables and arrays, in it and in its blocks


def lower(record: Record, arrays: Mapping[str, Array], constants: Mapping[str, int], precision: str) -> Block:
    """`constants` are integer arguments whose values the code may rely on."""
    return _Lowering(record, arrays, constants, precision).root


class _Lowering:
    def __init__(
        self, record: Record, arrays: Mapping[str, Array], constants: Mapping[str, int], precision: str
    ) -> None:
        self._record, self._arrays, self._constants, self._precision = record, arrays, constants, precision
        self._variables: dict[int, _Tensor] = {}
        self._evaluated: dict[int, _Tensor] = {}  # within one statement
        self._unrolled = 0
        statements = self._parsed(iter(range(len(record))))
        targets = {record[target] for statement in statements for target in statement.assigned if target >= 0}
        self._b = Builder({arrays[target[1]].memory for target in targets if target[0] == "array"})
        self._run(statements)
        self.root = self._b.root

    def _parsed(self, numbers: Iterator[int]) -> list[_Statement]:
        """Up to the end of the current block."""
        statements, assigned = [], set[int]()
        for number in numbers:
            kind, *fields = self._record[number]
            if kind == "end":
                break
            if kind == "atomic":  # an expression, which the next statement holds
                assigned.add(self._root(fields[1]))
            elif kind in ("variable", "assign", "if", "for", "while", "break", "continue"):
                blocks = [self._parsed(numbers) for _ in range(BLOCKS.get(kind, 0))]
                inner = {target for block in blocks for statement in block for target in statement.assigned}
                assigned |= inner - {_GOING, _SKIPPING} if kind in ("for", "while") else inner
                assigned |= {self._root(fields[0])} if kind == "assign" else set()
                assigned |= {"break": {_GOING, _SKIPPING}, "continue": {_SKIPPING}}.get(kind, set())
                statements.append(_Statement(number, blocks, assigned))
                assigned = set()
        return statements

    def _root(self, target: int) -> int:
        kind, *fields = self._record[target]
        return self._root(fields[0]) if kind in ("index", "entry", "slice") else target

    # Statements

    def _run(self, statements: Sequence[_Statement]) -> None:
        for place, statement in enumerate(statements):
            kind, *fields = self._record[statement.number]
            self._evaluated = {}
            getattr(self, f"_do_{kind}")(statement, *fields)
            if _SKIPPING in statement.assigned and (rest := statements[place + 1 :]):
                self._either(self._variables[_SKIPPING].entries[0], lambda: None, functools.partial(self._run, rest))
                return

    def _do_variable(self, statement: _Statement, first: int, type: str) -> None:
        value = self._variables[statement.number] = self._value(first)
        if value.entries and value.entries[0].type != type:
            raise UnsupportedError(f"an expression of type {type}, which difflab takes for {value.entries[0].type}")

    def _do_assign(self, statement: _Statement, target: int, source: int) -> None:
        value, places = self._value(source), self._places(target)
        if value.shape not in ((), places.shape):  # for Taichi to refuse, with the line
            raise UnsupportedError(f"an assignment of shape {value.shape} to shape {places.shape}")
        for place, entry in zip(places.entries, _spread(value, places.shape), strict=True):
            self._store(place, entry)

    def _do_if(self, statement: _Statement, condition: int) -> None:
        self._either(self._truth(condition), *(functools.partial(self._run, block) for block in statement.blocks))

    def _do_break(self, statement: _Statement) -> None:
        self._set_flag(_GOING, False)
        self._set_flag(_SKIPPING, True)

    def _do_continue(self, statement: _Statement) -> None:
        self._set_flag(_SKIPPING, True)

    def _do_for(self, statement: _Statement, counter: int, *bounds: int) -> None:
        start, stop = (self._b.cast(self._value(bound).entries[0], INDEX) for bound in bounds)
        leaves = any(_SKIPPING in inner.assigned for inner in statement.blocks[0])
        is_short = start.is_constant and stop.is_constant and stop.detail - start.detail <= _UNROLLED_TURNS
        if leaves or not is_short or self._unrolled == _UNROLLED_DEPTH or self._b.current.loop is None:
            return self._loop(statement, counter, start, stop)
        self._unrolled += 1
        for turn in range(start.detail, stop.detail):
            self._variables[counter] = _Tensor([self._b.constant(turn, INDEX)])
            self._run(statement.blocks[0])
        self._unrolled -= 1

    def _do_while(self, statement: _Statement) -> None:
        """Taichi writes its condition as a `break`."""
        self._loop(statement, statement.number, self._b.constant(0, INDEX), self._b.constant(2**31 - 1, INDEX))

    def _loop(self, statement: _Statement, counter: int, start: Value, stop: Value) -> None:
        b, body, outside = self._b, statement.blocks[0], self._variables
        self._variables = dict(outside)
        self._set_flag(_GOING, True)
        self._set_flag(_SKIPPING, False)
        assigned = {target for inner in body for target in inner.assigned} - {_SKIPPING}
        before = {variable: self._variables[variable] for variable in sorted(assigned & self._variables.keys())}
        with b.loop(start, stop) as loop:
            during = {
                variable: _Tensor([b.fresh("carried", entry.type) for entry in value.entries], value.shape)
                for variable, value in before.items()
            }
            self._variables |= during | {counter: _Tensor([loop.counter])}
            self._set_flag(_GOING, True)
            self._run(body)
            for variable, value in during.items():
                versions = value.entries, before[variable].entries, self._variables[variable].entries
                loop.carried += map(Carried, *versions)
            loop.going = during.pop(_GOING).entries[0] if _GOING in during else None
        self._variables = outside | {v: _Tensor([*map(b.final, t.entries)], t.shape) for v, t in during.items()}

    def _set_flag(self, flag: int, value: bool) -> None:
        self._variables[flag] = _Tensor([self._b.constant(value, BOOL)])

    def _either(self, condition: Value, *sides: Callable[[], Any]) -> list[Any]:
        """Build both sides of a branch, and return what they return."""
        if condition.is_constant:
            return [sides[not condition.detail]()] * 2
        b, before, evaluated, ends, blocks, results = self._b, self._variables, self._evaluated, [], [], []
        for side in sides:
            self._variables, self._evaluated = dict(before), dict(evaluated)
            with b.block() as block:
                results.append(side())
            blocks.append(block)
            ends.append(self._variables)
        b.branch(condition, *blocks)
        self._variables, self._evaluated = before, evaluated
        for variable, old in before.items():
            if (yes := ends[0][variable]) is not old or ends[1][variable] is not old:
                pairs = zip(yes.entries, ends[1][variable].entries, strict=True)
                before[variable] = _Tensor([b.select(condition, *pair) for pair in pairs], old.shape)
        return results

    # Places

    def _places(self, number: int) -> _Tensor:
        """Where an expression's entries are kept. One that is no variable or element is kept in a new variable."""
        kind, *fields = self._record[number]
        if kind == "index" and self._record[fields[0]][0] == "array":
            _, name, shape = self._record[fields[0]]
            indices, b = self._indices(fields[1]), self._b
            inner = ([b.constant(i, INDEX) for i in _unravelled(flat, shape)] for flat in range(math.prod(shape)))
            return _Tensor([_Element(self._arrays[name], (*indices, *rest)) for rest in inner], shape)
        if kind in ("index", "entry", "slice"):
            whole = self._places(fields[0])
            if kind == "entry":
                return _Tensor([whole.entries[fields[1]]])
            groups, shape = ([fields[1]], ()) if kind == "index" else fields[1:]
            return _Tensor([self._part(whole, self._indices(group)) for group in groups], shape)
        if kind != "variable":
            self._variables[number] = self._value(number)
        value = self._variables[number]
        return _Tensor([_Entry(number, self._b.constant(k, INDEX)) for k in range(len(value.entries))], value.shape)

    def _indices(self, group: Sequence[int]) -> list[Value]:
        return [self._b.cast(entry, INDEX) for index in group for entry in self._value(index).entries]

    def _part(self, whole: _Tensor, indices: Sequence[Value]) -> _Element | _Entry:
        b, flat, first = self._b, self._b.constant(0, INDEX), whole.entries[0]
        for index, size in zip(indices, whole.shape, strict=False):
            flat = b.op("add", b.op("mul", flat, size), index)
        if flat.is_constant and 0 <= flat.detail < len(whole.entries):
            return whole.entries[flat.detail]  # type: ignore[no-any-return]

        def chosen(options: Sequence[Value]) -> Value:
            is_straight = all(option.equals(k) for k, option in enumerate(options))
            return flat if is_straight else self._chosen(options, flat)

        if isinstance(first, _Entry):
            return _Entry(first.variable, chosen([entry.position for entry in whole.entries]))
        axes = zip(*(element.indices for element in whole.entries), strict=True)
        return _Element(first.array, tuple(self._chosen(options, flat) for options in axes))

    def _chosen(self, options: Sequence[Value], index: Value) -> Value:
        if index.is_constant and 0 <= index.detail < len(options):
            return options[int(index.detail)]
        found: Value = options[0]
        for k, option in enumerate(options):
            found = self._b.select(self._b.op("eq", index, k), option, found)
        return found

    def _load(self, place: _Element | _Entry) -> Value:
        if isinstance(place, _Element):
            return self._b.load(*place)
        return self._chosen(self._variables[place.variable].entries, place.position)

    def _store(self, place: _Element | _Entry, value: Value) -> None:
        b = self._b
        if isinstance(place, _Element):
            return b.write("store", *place, value)
        entries, shape = self._variables[place.variable]
        entries, value = list(entries), b.cast(value, entries[0].type)
        is_known = place.position.is_constant and 0 <= place.position.detail < len(entries)
        for k in [place.position.detail] if is_known else range(len(entries)):
            entries[k] = b.select(b.op("eq", place.position, k), value, entries[k])
        self._variables[place.variable] = _Tensor(entries, shape)

    # Expressions

    def _value(self, number: int) -> _Tensor:
        kind, *fields = self._record[number]
        if kind in ("variable", "counter"):
            return self._variables[number]
        if number not in self._evaluated:
            if kind in ("index", "entry", "slice"):
                places = self._places(number)
                found = _Tensor([*map(self._load, places.entries)], places.shape)
            else:
                found = getattr(self, f"_of_{kind}")(*fields)
            self._evaluated[number] = found if isinstance(found, _Tensor) else _Tensor([found])
        return self._evaluated[number]

    def _truth(self, number: int) -> Value:
        return self._b.cast(self._value(number).entries[0], BOOL)

    def _each(self, apply: Callable[..., Value], *operands: int) -> _Tensor:
        values = [self._value(operand) for operand in operands]
        shape = max(value.shape for value in values)
        return _Tensor([*map(apply, *(_spread(value, shape) for value in values))], shape)

    def _of_constant(self, number: float, type: str) -> Value:
        return self._b.constant(number, type)

    def _of_argument(self, name: str, type: str) -> Value:
        return (
            self._b.constant(self._constants[name], type) if name in self._constants else self._b.argument(name, type)
        )

    def _of_size(self, array: int, axis: int) -> Value:
        return self._b.size(self._arrays[self._record[array][1]].sizes[axis])

    def _of_matrix(self, entries: Sequence[int], shape: tuple[int, ...], type: str) -> _Tensor:
        return _Tensor([self._b.cast(value, type) for entry in entries for value in self._value(entry).entries], shape)

    def _of_cast(self, operand: int, type: str) -> _Tensor:
        return self._each(lambda x: self._b.cast(x, type), operand)

    def _of_reinterpret(self, operand: int, type: str) -> _Tensor:
        return self._each(lambda x: self._b.reinterpret(x, type), operand)

    def _of_unary(self, op: str, operand: int) -> _Tensor:
        return self._each(lambda x: operations.unary(self._b, op, x, self._precision), operand)

    def _of_binary(self, op: str, left: int, right: int) -> _Tensor:
        return self._each(lambda x, y: operations.binary(self._b, op, x, y, self._precision), left, right)

    def _of_short_circuit(self, op: str, left: int, right: int) -> Value:
        condition, sides = self._truth(left), (right, left) if op == "logical_and" else (left, right)
        return self._lazily(condition, *sides)

    def _of_select(self, *operands: int) -> _Tensor:
        return self._each(self._select, *operands)

    def _of_ifte(self, condition: int, yes: int, no: int) -> Value:
        return self._lazily(self._truth(condition), yes, no)

    def _of_guard(self, is_safe: int, value: int, stand_in: int, code: int, conditions: Sequence[int]) -> Value:
        b, condition, wanted = self._b, self._truth(is_safe), self._value(value).entries[0]

        def report(rest: Sequence[int]) -> None:
            if not rest:
                return b.fault(b.negation(condition), code)
            self._either(self._truth(rest[-1]), lambda: report(rest[:-1]), lambda: None)

        if conditions:
            self._either(condition, lambda: None, lambda: report(conditions))
        else:
            report(())
        return b.select(condition, wanted, stand_in, is_guard=not conditions)

    def _lazily(self, condition: Value, *sides: int) -> Value:
        if condition.is_constant:  # the other side still has a say in the type
            with self._b.block():
                kept = self._variables, self._evaluated
                self._variables, self._evaluated = map(dict, kept)
                other = self._b.constant(0, self._value(sides[condition.detail]).entries[0].type)
                self._variables, self._evaluated = kept
            return self._select(self._b.constant(1, BOOL), self._value(sides[not condition.detail]).entries[0], other)
        yes, no = self._either(condition, *(functools.partial(self._value, side) for side in sides))
        return self._select(condition, yes.entries[0], no.entries[0])

    def _select(self, condition: Value, yes: Value, no: Value) -> Value:
        b, type = self._b, operations.promoted(yes.type, no.type)
        return b.select(b.cast(condition, BOOL), b.cast(yes, type), b.cast(no, type))

    def _of_atomic(self, op: str, target: int, operand: int) -> _Tensor:
        """Loops whose turns could clash run on one thread, so no update has to be atomic."""
        b, value, places = self._b, self._value(operand), self._places(target)
        before = [*map(self._load, places.entries)]
        for place, old, entry in zip(places.entries, before, _spread(value, places.shape), strict=True):
            entry = b.cast(entry, old.type)
            if isinstance(place, _Element) and op in ("add", "sub"):
                b.write("accumulate", *place, entry if op == "add" else b.op("neg", entry))
            else:
                self._store(place, operations.binary(b, op, old, entry, self._precision))
        return _Tensor(before, places.shape)


def _spread(value: _Tensor, shape: tuple[int, ...]) -> Sequence[Value]:
    return value.entries if value.shape or not shape else [value.entries[0]] * math.prod(shape)


def _unravelled(flat: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return divmod(flat, shape[1]) if len(shape) == 2 else (flat,) * len(shape)
