"""The Python values that a kernel took from outside itself when it was traced: globals, and their attributes and items.

They tell when a trace is out of date. A hand-written adjoint, which is traced later, gets the same values again.
"""

import copy
import functools
import inspect
import operator
import re
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
import torch

from difflab.language import ti

_LIBRARY = re.compile(r"(taichi|difflab|math|numpy|torch|builtins|operator|_operator|itertools)(\.|$)")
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
        """Record the attributes and items that are taken from an object, or from any that a loop over it gives."""
        is_fixed = isinstance(outside, types.ModuleType) and is_library(outside.__name__)
        if not is_fixed and not isinstance(outside, int | float | str) and id(outside) not in self._watched:
            self._watched[id(outside)] = outside
            for item in _items(outside):
                self.watch(item)

    def watch_contents(self, outside: object) -> None:
        """Of an array or tensor that the trace has read by some way of its own."""
        if _read_contents(outside, None) is not None:
            self._record(_read_contents, outside, None, _read_contents(outside, None))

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

    def follow_call(self, function: object, arguments: Sequence[Any]) -> None:
        """Plain Python has run. Record what its names lead to, and so on for the functions among those."""
        if function is getattr and id(arguments[0]) in self._watched and hasattr(arguments[0], arguments[1]):
            self.attribute(arguments[0], arguments[1], getattr(arguments[0], arguments[1]))
        if not is_library(getattr(function, "__module__", None) or type(function).__module__):
            self.calls_python = True
            self._follow(function, [value for value in arguments if id(value) in self._watched], set())

    def _follow(self, called: Any, given: Sequence[object], followed: set[tuple[int, ...]]) -> None:
        """`given` has the objects from outside that it may get as arguments."""
        if isinstance(called, types.MethodType):
            self._follow(called.__func__, [called.__self__, *given], followed)
        elif isinstance(called, functools.partial):
            self._follow(called.func, [*called.args, *called.keywords.values(), *given], followed)
        elif not isinstance(called, types.FunctionType):
            if isinstance(type(called).__call__, types.FunctionType):
                self._follow(type(called).__call__, [called, *given], followed)
        elif not is_library(called.__module__) and (id(called), *map(id, given[:1])) not in followed:
            followed.add((id(called), *map(id, given[:1])))
            names = {name for code in nested_codes(called.__code__) for name in code.co_names}
            variables = {name: called.__globals__[name] for name in names & called.__globals__.keys()}
            variables |= inspect.getclosurevars(called).nonlocals
            named = [self.variable(called, name, value) for name, value in variables.items()]
            for reached in self._reach([*given, *named, *(called.__defaults__ or ())], names):
                if isinstance(reached, torch.Tensor):
                    self.watch_contents(reached)
                if callable(reached):
                    self._follow(reached, given, followed)

    def _reach(self, owners: Iterable[object], names: Set[str]) -> list[object]:
        """The owners, and all that they lead to by items, and by attributes with those names."""
        found, pending = dict[int, object](), list(owners)
        while pending:
            owner = pending.pop()
            self.watch(owner)
            if id(owner) in found or id(owner) not in self._watched:
                continue
            found[id(owner)] = owner
            pending += _items(owner)
            for name in names:
                held = inspect.getattr_static(owner, name, self)
                if isinstance(held, property) and held.fget is not None:
                    pending.append(types.MethodType(held.fget, owner))
                elif held is not self and not inspect.isgetsetdescriptor(held) and hasattr(owner, name):
                    pending.append(self.attribute(owner, name, getattr(owner, name)))
        return list(found.values())

    def is_current(self) -> bool:
        return all(map(_holds, self._checked))

    def is_current_beside(self, earlier: "OutsideValues | None") -> bool:
        """Whether a trace that followed `earlier` now would take these values."""
        for lookup in self._checked:
            known = earlier._lookups.get((id(lookup.owner), lookup.get, lookup.key)) if earlier else None
            if not (_holds(lookup) if known is None else _agrees(known.value, known.contents, lookup)):
                return False
        return True

    def _record(self, get: Getter, owner: object, key: Hashable, current: object) -> object:
        identity = id(owner), get, key
        if identity not in self._lookups:
            lookup = self._earlier.get(identity) or _Lookup(get, owner, key, current, _contents(current))
            self._lookups[identity] = lookup
            self.watch(lookup.value)
            # A property may give a new object at each lookup.
            is_fixed = _is_immutable(owner) and get is not _read_contents and lookup.contents is None
            if not is_fixed and _holds(_Lookup(get, owner, key, current, _contents(current))):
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
    return _agrees(current, None if lookup.contents is None else _contents(current), lookup)


def _agrees(value: object, contents: object, lookup: _Lookup) -> bool:
    if lookup.contents is None:
        return _are_same(value, lookup.value)
    return type(value) is type(lookup.value) and _are_same(contents, lookup.contents)


def _items(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    return value if isinstance(value, list | tuple | set | frozenset) else ()


def _read_contents(value: object, _: object) -> object:
    """Elsewhere a tensor's are not compared: a kernel may name one that changes all the time, just for its shape."""
    if isinstance(value, torch.Tensor):
        return _contents(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return _contents(value)


def _is_immutable(owner: object) -> bool:
    return isinstance(owner, tuple) or getattr(getattr(type(owner), "__dataclass_params__", None), "frozen", False)


def _contents(value: object) -> object:
    if isinstance(value, ti.Matrix):
        return _contents(value.to_list())
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.str, value.tobytes()
    if isinstance(value, ti.Struct):
        return _contents(value.entries)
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
    if isinstance(first, float):  # which tells -0.0 from 0.0, and takes one NaN for another
        return repr(first) == repr(second)
    return isinstance(first, (*_COMPARED_BY_VALUE, bytes, set)) and bool(first == second)
