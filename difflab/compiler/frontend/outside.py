"""The Python values that a kernel took from outside itself when it was traced: globals, and their attributes and items.

They tell when a trace is out of date. A hand-written adjoint, which is traced later, gets the same values again.
"""

import copy
import inspect
import operator
import re
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Set
from typing import Any, NamedTuple

import numpy as np

from difflab.language import ti

_LIBRARY = re.compile(r"(taichi|difflab|math|numpy|builtins|operator|_operator|itertools)(\.|$)")
_COMPARED_BY_VALUE = (int, float, str, range, np.generic, types.MethodType, types.BuiltinMethodType)

Getter = Callable[[Any, Any], Any]


class _Lookup(NamedTuple):
    get: Getter
    owner: object
    key: Hashable
    value: object
    contents: object  # a copy, if the value can change in place


def is_library(module: str | None) -> bool:
    """Whether a module's globals never change, so that there is no need to watch them."""
    return _LIBRARY.match(module or "") is not None


class OutsideValues:
    def __init__(self, earlier: "OutsideValues | None" = None) -> None:
        """Any lookup that `earlier` has seen gives what it gave then."""
        self._earlier = earlier._lookups if earlier else {}
        self._lookups: dict[tuple[int, Getter, Hashable], _Lookup] = {}
        self._watched: dict[int, object] = {}  # held, so that no other object gets their ids
        self._checked: list[_Lookup] = []
        self.calls_python = False  # a function of the user's, which may read anything

    @property
    def is_empty(self) -> bool:
        return not self._checked

    def watch(self, outside: object) -> None:
        """Record the attributes and items that are taken from an object."""
        if not (isinstance(outside, types.ModuleType) and is_library(outside.__name__)):
            self._watched[id(outside)] = outside

    def variable(self, function: Any, name: str, current: object) -> Any:
        """A function's global, or a variable of a function around it."""
        if is_library(function.__module__):
            return current
        free = function.__code__.co_freevars
        if name in free:
            return self._record(getattr, function.__closure__[free.index(name)], "cell_contents", current)
        return self._record(operator.getitem, function.__globals__, name, current)

    def attribute(self, owner: object, name: str, current: object) -> Any:
        return self._record(getattr, owner, name, current) if id(owner) in self._watched else current

    def item(self, owner: object, key: object, current: object) -> Any:
        is_plain = all(isinstance(part, int | str) for part in (key if isinstance(key, tuple) else (key,)))
        return (
            self._record(operator.getitem, owner, key, current) if is_plain and id(owner) in self._watched else current
        )

    def follow_call(self, function: object) -> None:
        """A plain Python function has run. Record what its names lead to, and so on for the functions among those."""
        self.calls_python = True
        pending, followed = [getattr(function, "__func__", function)], set[int]()
        owners = [function.__self__] if isinstance(function, types.MethodType) else []
        while pending:
            called = pending.pop()
            if not isinstance(called, types.FunctionType) or is_library(called.__module__) or id(called) in followed:
                continue
            followed.add(id(called))
            names = {name for code in nested_codes(called.__code__) for name in code.co_names}
            given = {name: called.__globals__[name] for name in names & called.__globals__.keys()}
            given |= inspect.getclosurevars(called).nonlocals
            reached = [*owners, *(self.variable(called, name, value) for name, value in given.items())]
            pending += self._attributes_among(reached, names)

    def _attributes_among(self, owners: Iterable[object], names: Set[str]) -> list[object]:
        """The owners, and all that they lead to by attributes with those names."""
        found, pending = dict[int, object](), list(owners)
        while pending:
            owner = pending.pop()
            if id(owner) not in found:
                found[id(owner)] = owner
                self.watch(owner)
                held = getattr(owner, "__dict__", {}) if id(owner) in self._watched else {}
                pending += [self.attribute(owner, name, getattr(owner, name)) for name in names & held.keys()]
        return list(found.values())

    def is_current(self) -> bool:
        return all(map(_holds, self._checked))

    def is_current_beside(self, earlier: "OutsideValues | None") -> bool:
        """Whether a trace that followed `earlier` now would take these values."""
        for lookup in self._checked:
            known = earlier._lookups.get((id(lookup.owner), lookup.get, lookup.key)) if earlier else None
            if not (_holds(lookup) if known is None else _are_same(known[3:], lookup[3:])):
                return False
        return True

    def _record(self, get: Getter, owner: object, key: Hashable, current: object) -> object:
        identity = id(owner), get, key
        if identity not in self._lookups:
            lookup = self._earlier.get(identity) or _Lookup(get, owner, key, current, _contents(current))
            self._lookups[identity] = lookup
            self.watch(lookup.value)
            # A property or a slice may be new at each lookup.
            if not _is_immutable(owner) and _are_same(get(owner, key), current):
                self._checked.append(lookup)
        return self._lookups[identity].value


def nested_codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """A function's, and those of the comprehensions and functions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_codes(constant)


def _holds(lookup: _Lookup) -> bool:
    try:
        current = lookup.get(lookup.owner, lookup.key)
    except (LookupError, AttributeError, ValueError):
        return False
    if current is not lookup.value and not _are_same(current, lookup.value):
        return False
    return lookup.contents is None or _are_same(_contents(current), lookup.contents)


def _is_immutable(owner: object) -> bool:
    return isinstance(owner, tuple) or getattr(getattr(type(owner), "__dataclass_params__", None), "frozen", False)


def _contents(value: object) -> object:
    if isinstance(value, ti.Matrix):
        return _contents(value.to_list())
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if isinstance(value, dict):
        return _contents(list(value.items()))
    if isinstance(value, list | tuple):
        return tuple(_contents(item) or item for item in value)
    return copy.copy(value) if isinstance(value, set) else None


def _are_same(first: object, second: object) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_are_same, first, second))
    return isinstance(first, (*_COMPARED_BY_VALUE, bytes, set)) and bool(first == second)
