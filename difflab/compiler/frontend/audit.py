"""Watches Taichi translate a kernel: notes the elements that it touches, guards its indices and divisors, and finds
constructs whose generated adjoint is wrong or missing.

It sees what the compiler sees, so it follows `ti.func` calls and skips branches that `ti.static` removes.
"""

import ast
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from difflab.compiler.analysis.footprint import Access, Footprint, Kind, Loop
from difflab.compiler.analysis.symbols import Counter, Loaded, Named, Term
from difflab.compiler.frontend import hazards, internals, source
from difflab.compiler.frontend.following import Follower, Meaning
from difflab.compiler.frontend.guards import Guards
from difflab.compiler.frontend.internals.observing import Site
from difflab.compiler.frontend.journal import ZERO, Journal
from difflab.language import ti

_DIVISIONS = ("floordiv", "mod", "raw_div", "raw_mod")
_CHECK_INDEX = "Check the extent of its loop, and clamp any index that is computed from a float."


class Reference(internals.Assignable):
    """Part of an array that the engine lends a kernel. The audit resolves it once it knows how the source uses it."""

    @property
    def shape(self) -> tuple[Any, ...]:
        """Of what the indices so far leave."""
        raise NotImplementedError

    def select(self, indices: Sequence[Any]) -> "Reference":
        raise NotImplementedError

    def load(self) -> Any:
        raise NotImplementedError

    def element(self) -> Any:
        """Its one number, as the target of an atomic call."""
        raise NotImplementedError

    def note_write(self, kind: Kind, is_atomic: bool) -> None:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Rules:
    """For the code being traced: a whole kernel, or one stage of it."""

    footprint: Footprint = dataclasses.field(default_factory=Footprint)
    is_differentiated: bool = False  # by Taichi
    is_guarded: bool = False
    loop: Loop | None = None  # the outermost
    journal: Journal | None = None
    may_alias: bool = False  # whether two indices that differ in the source may meet in a value that changes
    depth: int = 0  # of run-time loops and branches


@dataclasses.dataclass(frozen=True)
class Write:
    """A target in memory. It is written after the rest of its statement or call has been evaluated."""

    read: Callable[[], Any]
    note: Callable[[Kind, bool, list[ast.expr]], None]  # also gets whether it is an update, and any components


@dataclasses.dataclass
class _Atomic:
    target: ast.expr
    is_fetched: bool  # whether the source uses the old value
    old: Any = None


class Audit:
    """The observer of one compilation. What it does with ndarray arguments is in `KernelAudit`."""

    def __init__(self, *, reverse: bool, rules: Rules) -> None:
        self.rules, self.position, self.follower = rules, source.Position(), Follower()
        self.guards = Guards(self.argument, is_silent=reverse)
        self.failure: Exception | None = None  # Taichi rewraps whatever is raised while it traces
        self.is_reverse = self.scatters = reverse
        self._disguises = itertools.count(2)
        self._targets: set[ast.expr] = set()
        self._writes: dict[ast.expr, Write] = {}
        self._atomics: list[_Atomic] = []
        self._discarded: ast.expr | None = None
        self._loaded: dict[int | None, Any] = {}  # by address

    def begin(self, argument: Callable[[str], Any]) -> None:
        self._argument = argument

    def argument(self, name: str) -> Any:
        value = self._argument(name)
        if internals.is_index_type(value):
            self.follower.name(value, Named(name))
        return value

    @contextlib.contextmanager
    def under(self, **changes: Any) -> Iterator[None]:
        """Trace with other rules for a while."""
        outside, self.rules = self.rules, dataclasses.replace(self.rules, **changes)
        yield
        self.rules = outside

    def refuse(self, problem: str, error: type[Exception] = ValueError) -> NoReturn:
        self.failure = error(f"{self.position.place()} {problem}")
        raise self.failure

    def distrust(self, problem: str | None) -> None:
        footprint = self.rules.footprint
        if problem and self.rules.is_differentiated and footprint.hazard is None:
            footprint.hazard = hazards.message(self.position.place(), problem)

    def guard(self, index: Any, size: Any, name: str) -> Any:
        """An index that is safe to use."""
        if not self._is_guarding:
            return index
        if isinstance(index, float) or (internals.is_expression(index) and internals.is_float(index)):
            self.refuse("has an index that is not an integer. Convert it with int(...).", TypeError)
        message = f"{self.position.place()} indexed '{name}' out of range. {_CHECK_INDEX}"
        return self.guards.index(index, size, message, self._conditions())

    def disguised(self, index: Any) -> Any:
        """The same index, which the compiler takes for no other.

        Given `a[i]`, then `a[j] += 1`, then `a[i]` again, Taichi reuses the first value even where j is i.
        """
        return index + self.argument(ZERO) * next(self._disguises) if self.rules.may_alias else index

    def touch(self, array: str, kind: Kind, indices: Sequence[Term], values: int = 1, view: str = "") -> None:
        place = self.position.place()
        self.rules.footprint.accesses.append(Access(array, kind, place, tuple(indices), self.rules.loop, values, view))

    def read(self, array: str, indices: Sequence[Term], value: Any, view: str = "") -> Any:
        """Note that `value` is loaded from an array. Returns what to use in its place."""
        self.touch(array, "read", indices, math.prod(shape := internals.shape_of(value)), view)
        if self.rules.journal is not None and array in self.rules.journal.arrays:
            journal = self.rules.journal
            with self.under(is_guarded=False, journal=None):
                value = journal.kept(value)
        if internals.is_expression(value):
            if internals.is_index_type(value):
                self.follower.name(value, tuple(Loaded(array) for _ in range(shape[0])) if shape else Loaded(array))
            self._loaded[internals.address(value)] = value
        return value

    @property
    def _is_guarding(self) -> bool:
        # A journal reads at once what `and` might have skipped, so its indices are never left unchecked.
        site = self.position.site
        is_wanted = self.rules.is_guarded or self.rules.journal is not None
        return is_wanted and site is not None and not site.is_compiled_apart

    def _conditions(self) -> list[Any]:
        return [] if self.rules.journal is None else self.position.conditions()

    # Operations, wherever they are made

    def combine(self, operator: str, left: Any, right: Any, apply: Callable[[Any, Any], Any]) -> Any:
        divisor = right
        if operator in _DIVISIONS and self._is_guarding and not self.position.is_in_loop_header:
            divisor = self._divisor(left, right)
        result = apply(left, divisor)
        if internals.is_expression(result):
            self.follower.combine(result, operator, left, right)
        return result

    def _divisor(self, left: Any, right: Any) -> Any:
        if not (internals.is_expression(left) or internals.is_expression(right)):
            return right
        if isinstance(right, int) and right > 0:
            return right
        left, right = internals.expression(left), internals.expression(right)
        if not (internals.is_integer(left) and internals.is_integer(right)):
            return right
        return self.guards.divisor(left, right, self.position.place(), self._conditions())

    def declare(self, value: Any, make: Callable[[Any], Any]) -> Any:
        self.follower.declare(variable := make(value), self.follower.meaning(value), [value])
        return variable

    def note_cast(self, result: Any, value: Any) -> None:
        if (meaning := self.follower.meaning(value)) is not None and internals.is_index_type(result):
            self.follower.name(result, meaning, [value])

    def note_vector(self, result: Any, entries: Sequence[Any]) -> None:
        self.follower.gather(result, entries)

    def note_change(self, address: int) -> None:
        self.follower.forget(address)

    # Statements

    def on_For(self, site: Site) -> Any:
        with self.position.at(site):
            if site.is_static(site.node.iter):
                return site.translate()
            self.distrust(hazards.INNER_LOOP if self.rules.depth else None)
            with self.under(depth=self.rules.depth + 1):
                return self._run_time_loop(site)

    def _run_time_loop(self, site: Site) -> None:
        site.translate_loop(lambda variables: self._enter(variables, source.loop_bounds(site, site.result)))

    def _enter(self, variables: Sequence[Any], bounds: Any) -> Loop:
        """Name a loop's variables. If `bounds` is no list of pairs, nothing is known of them."""
        is_grouped = bool(internals.shape_of(variables[0]))
        rank = internals.shape_of(variables[0])[0] if is_grouped else len(variables)
        pairs = bounds if isinstance(bounds, list) else [(None, None)] * rank
        counters = tuple(Counter(*map(self.follower.term, pair)) for pair in pairs)
        meanings: Sequence[Meaning] = [counters] if is_grouped else counters
        for variable, meaning in zip(variables, meanings, strict=True):
            self.follower.declare(variable, meaning)
        self.rules.footprint.loops.append(loop := Loop(counters, self.position.place()))
        return loop

    def on_If(self, site: Site) -> Any:
        with self.position.at(site), self.under(depth=self.rules.depth + (not site.is_static(site.node.test))):
            return site.translate()

    def on_While(self, site: Site) -> Any:
        with self.position.at(site), self.under(depth=self.rules.depth + 1):
            self.distrust(hazards.WHILE)
            return site.translate()

    def on_Break(self, site: Site) -> Any:
        with self.position.at(site):
            self.distrust(None if site.is_in_static_loop() else hazards.BREAK)
            return site.translate()

    on_Continue = on_Break

    def on_Expr(self, site: Site) -> Any:
        self._discarded = site.node.value
        return site.translate()

    def on_Assign(self, site: Site) -> Any:
        return self._statement(site, [part for whole in site.node.targets for part in getattr(whole, "elts", [whole])])

    def on_AugAssign(self, site: Site) -> Any:
        return self._statement(site, [site.node.target])

    on_AnnAssign = on_NamedExpr = on_AugAssign

    def _statement(self, site: Site, targets: list[ast.expr]) -> Any:
        operator = getattr(site.node, "op", None)
        kind: Kind = "add" if isinstance(operator, ast.Add | ast.Sub) else "assign"
        with self.position.at(site), self._writing(targets):
            result = site.translate()
            for target in targets:
                in_memory = self._finish_write(site, target, kind, is_update=operator is not None)
                self.distrust(hazards.of_write(site, target, in_memory))
            return result

    @contextlib.contextmanager
    def _writing(self, targets: Sequence[ast.expr]) -> Iterator[None]:
        nodes = {node for target in targets for node in source.chain(target)}
        self._targets |= nodes
        yield
        self._targets -= nodes

    def _finish_write(self, site: Site, target: ast.expr, kind: Kind, is_update: bool) -> bool:
        """Note a write that has been translated. Returns whether it is to memory."""
        chain = source.chain(target)
        if internals.address(site.result(chain[-1])) in self._loaded:
            self.refuse("writes to an array element that was passed by reference. Pass the array and the index.")
        for depth, node in enumerate(chain):
            if (write := self._writes.pop(node, None)) is not None:
                if is_update and kind == "assign":
                    write.read()
                write.note(kind, is_update, chain[:depth])
                return True
        return isinstance(site.result(target), Reference)  # which notes its own

    # Expressions

    def on_Name(self, site: Site) -> Any:
        site.replace_outer(self.rules.footprint.frozen.variable)
        return site.translate()

    def _frozen(self, part: Any, whole: Any, key: object) -> Any:
        return part if internals.is_expression(part) else self.rules.footprint.frozen.part(whole, key, part)

    def on_Call(self, site: Site) -> Any:
        node, chain = site.node, source.chain(site.node.func)
        with self.position.at(site):
            is_named = isinstance(chain[-1], ast.Name) and not any(isinstance(n, ast.Subscript) for n in chain)
            function = site.evaluate(node.func) if is_named else None
            if node.args and any(function is getattr(ti, f"atomic_{name}") for name in internals.ATOMICS):
                result = self._atomic(site, "add" if function in (ti.atomic_add, ti.atomic_sub) else "assign")
            else:
                result = site.translate()
            if function is ti.cast and node.args:
                self.note_cast(result, site.result(node.args[0]))
            self.distrust(hazards.of_call(site, function))
            return result

    def _atomic(self, site: Site, kind: Kind) -> Any:
        atomic = _Atomic(site.node.args[0], is_fetched=site.node is not self._discarded)
        self._atomics.append(atomic)
        with self._writing([atomic.target]):
            result = site.translate()
        self._atomics.pop()
        in_memory = self._finish_write(site, atomic.target, kind, is_update=True)
        self.distrust(hazards.of_update(site, atomic.target, in_memory, site.node.args[-1], ast.Add()))
        # An adjoint makes no atomic call, so it can only have the old value from the journal.
        return atomic.old if atomic.old is not None and self.rules.journal is not None else result

    def _target(self, node: ast.expr, write: Write) -> None:
        self._writes[node] = write
        atomic = self._atomics[-1] if self._atomics else None
        if atomic is not None and atomic.is_fetched and node in source.chain(atomic.target):
            atomic.old = write.read()

    def on_BoolOp(self, site: Site) -> Any:
        with self.position.at(site):
            return site.translate()

    on_IfExp = on_BoolOp

    def on_BinOp(self, site: Site) -> Any:
        with self.position.at(site):
            try:
                if isinstance(site.node.op, ast.MatMult):
                    return internals.matrix_product(site.evaluate(site.node.left), site.evaluate(site.node.right))
                return site.translate()
            except Exception:
                if any(isinstance(site.result(side), Reference) for side in (site.node.left, site.node.right)):
                    self.refuse("uses a whole array as a number. Index it, or load it as a vector with [:].", TypeError)
                raise

    def on_Attribute(self, site: Site) -> Any:
        with self.position.at(site):
            result, name = site.translate(), site.node.attr
            if isinstance(result, Reference):
                return result if result.shape and site.node not in self._targets else self._resolve(site, result)
            self._note_part(result, site.result(site.node.value), "xyzw".find(name) if len(name) == 1 else None)
            return self._frozen(result, site.result(site.node.value), name)

    def on_Subscript(self, site: Site) -> Any:
        with self.position.at(site):
            value, index = site.evaluate(site.node.value), site.evaluate(site.node.slice)
            indices = index if isinstance(index, tuple) else (index,)
            if isinstance(value, Reference):
                return self._resolve(site, value.select(self._components(indices)))
            if internals.is_array(value):
                return self._array_element(site, value, self._components(indices))
            if isinstance(value, ti.Field):
                self.refuse("uses a Taichi field, which torch cannot see. Pass a tensor as an ndarray argument.")
            if shape := internals.shape_of(value):
                indices = tuple(self._local_indices(site, indices, shape))
            elif internals.is_number(value):
                self.refuse("indexes a single number. Drop the index, or give each element a value.", TypeError)
            self._note_part(result := internals.subscript(value, *indices), value, index)
            return self._frozen(result, value, index)

    def _local_indices(self, site: Site, indices: Sequence[Any], shape: Sequence[int]) -> Sequence[Any]:
        """Into a vector or matrix, made safe."""
        spread = indices if any(isinstance(index, slice) for index in indices) else self._components(indices)
        if len(spread) != len(shape):  # Taichi reports that
            return indices
        safe = []
        for index, size in zip(spread, shape, strict=True):
            if isinstance(index, slice) and isinstance(index.stop, int) and index.stop > size:
                self.refuse(f"slices past the end of an axis of size {size}.", IndexError)
            is_plain = isinstance(index, slice) or (isinstance(index, int) and index < size) or not self._is_guarding
            safe.append(index if is_plain else self.guard(index, size, ast.unparse(site.node.value)))
        return safe

    def _note_part(self, part: Any, whole: Any, index: object) -> None:
        if internals.is_expression(whole) and internals.is_expression(part):
            self.follower.select(part, whole, index)
            if internals.address(whole) in self._loaded:
                self._loaded[internals.address(part)] = part

    def _resolve(self, site: Site, reference: Reference) -> Any:
        if site.node not in self._targets:
            return reference.load()
        if self._atomics and site.node is self._atomics[-1].target and not reference.shape:
            self._target(site.node, Write(reference.load, lambda kind, *_: reference.note_write(kind, True)))
            return reference.element()
        return reference

    def _array_element(self, site: Site, array: Any, indices: list[Any]) -> Any:
        self.refuse("uses an array that is no field of its simulator.")

    def _components(self, indices: Sequence[Any]) -> list[Any]:
        """One scalar an axis: vectors are spread out, and `None` and `:` select nothing."""
        slices = [index for index in indices if isinstance(index, slice)]
        if any(part != slice(None) for part in slices) or not all(
            isinstance(i, slice) for i in indices[len(indices) - len(slices) :]
        ):
            self.refuse(
                "slices an array, where only a `:` at the end may stand. Load the element, and slice that.", IndexError
            )
        flat: list[Any] = []
        for index in indices:
            if shape := internals.shape_of(index):
                for axis in range(shape[0]):
                    flat.append(internals.subscript(index, axis))
                    self.follower.select(flat[-1], index, axis)
            elif index is not None and not (isinstance(index, slice) and index == slice(None)):
                flat.append(index)
        return flat
