"""The audit of a kernel that takes ndarrays, as an op's or a tape's does."""

import ast
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from difflab.compiler.analysis.footprint import Footprint, Kind
from difflab.compiler.analysis.symbols import Named
from difflab.compiler.frontend import hazards, internals, source
from difflab.compiler.frontend.audit import Audit, Rules, Write
from difflab.compiler.frontend.frozen import Frozen
from difflab.compiler.frontend.internals.observing import Site
from difflab.compiler.frontend.journal import Journal

JOURNAL, ROW_STEP = "difflab journal", "difflab row step"  # hidden arguments. A step of 0 keeps only the last row.


def marks_of(array: str) -> str:
    return f"marks of {array}"


def size_name(array: str, axis: int) -> str:
    return f"{array}.shape[{axis}]"


@dataclasses.dataclass(frozen=True)
class Treatment:
    """What is added to a kernel's source."""

    in_order: bool = False  # each loop runs on one thread, and backwards in the adjoint
    journaled: frozenset[str] = frozenset()  # arrays whose reads go through the journal
    marked: frozenset[str] = frozenset()  # arrays with a twin, in which each element that is assigned becomes 1


def _is_nest(site: Site, ranges: Any) -> bool:
    """Whether a loop over these is one that Taichi accepts, and has no `break`, which would end all its levels."""
    if not isinstance(ranges, list) or not all(
        len(pair) == 2 and all(map(internals.is_integer, pair)) for pair in ranges
    ):
        return False
    is_grouped, targets = site.wrapper(site.node.iter) == "grouped", len(getattr(site.node.target, "elts", [None]))
    return (
        bool(ranges)
        and targets == (1 if is_grouped else len(ranges))
        and not _has_break(site.node)
        and not site.node.orelse
    )


def _has_break(node: ast.AST) -> bool:
    """Other than in an inner loop."""
    inside = (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.For | ast.While))
    return isinstance(node, ast.Break) or any(map(_has_break, inside))


class KernelAudit(Audit):
    def __init__(
        self,
        kinds: dict[str, internals.Kind],
        treatment: Treatment,
        frozen: Frozen,
        *,
        reverse: bool,
        hoists: bool,
        is_guarded: bool,
        nests: bool,
    ) -> None:
        """If it `hoists`, variables beside the loops are computed where they are used, as Taichi's adjoint needs.

        If it `nests`, each index of an outermost loop gets a loop of its own, as difflab's compiler needs.
        """
        rules = Rules(
            Footprint(frozen=frozen), is_differentiated=True, is_guarded=is_guarded, may_alias=treatment.in_order
        )
        super().__init__(reverse=reverse, rules=rules)
        self._kinds, self._treatment, self._hoists, self._nests = kinds, treatment, hoists, nests
        self._beside: str | None = None  # the place of the first statement that no adjoint can have beside a loop
        self._outer_variables: dict[int | None, Any] = {}  # by address
        self._columns = itertools.count()  # of the journal, which all loops share
        self.rules = dataclasses.replace(self.rules, journal=self._journal(0))

    def footprint(self) -> Footprint:
        """Once the kernel has been traced."""
        found = self.rules.footprint
        found.frozen.seal()
        if found.loops and self._beside and found.hazard is None:
            found.hazard = hazards.message(self._beside, hazards.BESIDE_LOOP)
        return found

    def on_Name(self, site: Site) -> Any:
        value = super().on_Name(site)
        kind = self._kinds.get(site.node.id) if site.is_in_kernel else None
        if kind == "int":
            self.argument(site.node.id)  # which names it
        elif kind == "static":
            self.rules.footprint.frozen.admit(value)
        return value

    def on_Attribute(self, site: Site) -> Any:
        result = super().on_Attribute(site)
        if site.node.attr == "shape" and internals.is_array(array := site.result(site.node.value)):
            return self._shape(array)
        return result

    def on_If(self, site: Site) -> Any:
        if not site.is_static(site.node.test):
            with self.position.at(site):
                self._note_if_beside()
        return super().on_If(site)

    def declare(self, value: Any, make: Callable[[Any], Any]) -> Any:
        is_outside = self.rules.loop is None and not self.position.is_in_loop_header
        if is_outside and self._hoists and internals.is_number(value):
            return internals.expression(value)
        variable = super().declare(value, make)
        if is_outside and internals.is_expression(variable):
            self._outer_variables[internals.address(variable)] = variable
        return variable

    def note_change(self, address: int) -> None:
        super().note_change(address)
        if not self.position.is_in_loop_header:
            self._note_if_beside(also=address in self._outer_variables)

    def _note_part(self, part: Any, whole: Any, index: object) -> None:
        super()._note_part(part, whole, index)
        if internals.address(whole) in self._outer_variables and internals.is_expression(part):
            self._outer_variables[internals.address(part)] = part

    def _note_if_beside(self, also: bool = False) -> None:
        if self._beside is None and (self.rules.loop is None or also) and self.position.site is not None:
            self._beside = self.position.place()

    def _run_time_loop(self, site: Site) -> None:
        def bounds(value_of: Callable[[ast.AST], Any]) -> Any:
            found = source.loop_bounds(site, value_of)
            return [(0, size) for size in self._shape(found)] if internals.is_array(found) else found

        def enter(ranges: Any, variables: Sequence[Any], row: Any = 0) -> None:
            loop = self._enter(variables, ranges or bounds(site.result))
            if self.rules.loop is None:  # `on_For` puts the rules back
                self.rules = dataclasses.replace(self.rules, loop=loop, journal=self._journal(row))

        if self._treatment.in_order and self.rules.loop is None:
            ranges = bounds(site.evaluate)
            site.translate_serial_loop(ranges, self.is_reverse, functools.partial(enter, ranges))
        elif self._nests and self.rules.loop is None and _is_nest(site, ranges := bounds(site.evaluate)):
            site.translate_nest(ranges, functools.partial(enter, ranges))
        else:
            site.translate_loop(functools.partial(enter, None))

    def _journal(self, row: Any) -> Journal | None:
        def cell(column: Any) -> Any:
            return internals.subscript(self.argument(JOURNAL), row * self.argument(ROW_STEP), column)

        arrays = self._treatment.journaled
        return Journal(arrays, cell, self.argument, self._columns) if arrays else None

    def _name(self, array: Any) -> str:
        name = next(
            (name for name, kind in self._kinds.items() if kind == "array" and self.argument(name) is array), None
        )
        if name is None:
            self.refuse("uses an array's .grad. An adjoint kernel takes gradients as further arguments.")
        return name

    def _shape(self, array: Any) -> list[Any]:
        sizes: list[Any] = array.shape
        for axis, size in enumerate(sizes):
            self.follower.name(size, Named(size_name(self._name(array), axis)))
        return sizes

    def _array_element(self, site: Site, array: Any, indices: list[Any]) -> Any:
        name, terms = self._name(array), [self.follower.term(index) for index in indices]
        if len(indices) == len(array.shape):  # Taichi reports any other count
            indices = [self.guard(index, size, name) for index, size in zip(indices, array.shape, strict=True)]
        indices = [*indices[:-1], *map(self.disguised, indices[-1:])]
        element = internals.subscript(array, *indices)
        if site.node not in self._targets:
            return self.read(name, terms, element)

        def read() -> Any:
            return self.read(name, terms, internals.subscript(array, *indices[:-1], *map(self.disguised, indices[-1:])))

        def note(kind: Kind, is_update: bool, parts: list[ast.expr]) -> None:
            self.touch(name, kind, terms)
            self.scatters |= is_update
            if kind == "assign" and name in self._treatment.marked:
                mark = internals.subscript(self.argument(marks_of(name)), *indices)
                internals.store(source.same_part(site, parts, mark), 1)

        self._target(site.node, Write(read, note))
        return element
