"""What some objects are, as plain data that a file can keep, and in what two such descriptions differ."""

import argparse
import bisect
import datetime
import dis
import enum
import functools
import hashlib
import inspect
import itertools
import math
import numbers
import os
import re
import sys
import sysconfig
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# From the path of each part, such as "task.steps", to a word, or to numbers that rounding may have touched.
Description = dict[str, str | list[float]]

_MOST_NUMBERS, _MOST_ITEMS, _DEEPEST = 256, 256, 12  # kept of an array, kept of a container, and levels of parts
_ROUNDING = 1e-6  # relative: another machine may build a scene with other last digits
_PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"  # each has its own bytecode
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_CACHES = "_allowed_values", "_assembled_steps", "_checked", "_exact", "traces"  # of simulators and stages
_BOOKKEEPING = {*vars(nn.Module()), *_CACHES, "_fixed_shapes", "_parameter_names", "_awaits_range", "_first_weights"}
_BOOKKEEPING |= {"_has_had_gradient"}
_RECORDING = "append", "extend", "add", "insert", "update"  # methods that fill a log
_DEVICE = re.compile(r"(cpu|cuda|mps)(:\d+)?")


def describe(objects: Mapping[str, object], left_out: Collection[Tensor] = ()) -> Description:
    """Their classes, attributes and tensors, and the user's code in them with the values that it reads from outside.

    All devices are alike. The insides of other libraries' objects, such as loggers, are not part of it.
    """
    describer = _Describer({id(tensor) for tensor in left_out})
    found = dict(entry for name, one in objects.items() for entry in describer.entries(name, one, ()))
    return found | dict(describer.named_options())


def differences(one: Description, other: Description) -> list[str]:
    """The paths that both have, with other values."""
    return [path for path, value in one.items() if not _are_alike(value, other.get(path, value))]


def unchanged(before: Description, now: Description) -> Description:
    """What is left of `before` without what differs `now`, and without the items of a container that does."""
    changed = set(differences(before, now))
    containers = tuple(f"{path}[" for path in changed)
    return {path: value for path, value in before.items() if path not in changed and not path.startswith(containers)}


def in_words(path: str, before: Description, now: Description) -> str:
    old, new = before[path], now[path]
    if isinstance(old, str) and isinstance(new, str) and _PYTHON not in path:
        return f"{path} was {old}, and is {new}"
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new) == 1:
        return f"{path} was {old[0]:.7g}, and is {new[0]:.7g}"
    return f"{path.removesuffix(f' in {_PYTHON}')} has changed"


def _are_alike(one: str | list[float], other: str | list[float]) -> bool:
    if isinstance(one, str) or isinstance(other, str) or len(one) != len(other):
        return one == other
    return all(math.isclose(a, b, rel_tol=_ROUNDING) for a, b in zip(one, other, strict=True))


_Entries = Iterator[tuple[str, str | list[float]]]


class _Describer:
    def __init__(self, left_out: set[int]) -> None:
        self._left_out = left_out
        self._functions = set[object]()  # that are described already
        self._names = set[str]()  # that their code mentions
        self._options: list[tuple[str, dict[str, object], tuple[int, ...]]] = []  # which count only if it does

    def entries(self, path: str, value: Any, owners: tuple[int, ...], is_outside: bool = False) -> _Entries:
        is_too_deep = len(owners) > _DEEPEST and not isinstance(value, nn.Module | Tensor)
        if id(value) in self._left_out or id(value) in owners or is_too_deep:
            return
        if isinstance(value, torch.device) or (isinstance(value, str) and _DEVICE.fullmatch(value)):
            yield path, "a device"
        elif isinstance(value, str | os.PathLike):
            yield path, repr(os.fspath(value))
        elif value is None or isinstance(value, bool | complex | enum.Enum | range | torch.dtype | datetime.date):
            yield path, str(value)
        elif isinstance(value, numbers.Real):
            yield path, [float(value)] if math.isfinite(value) and abs(float(value)) < 1 / _ROUNDING else str(value)
        elif isinstance(value, Tensor | np.ndarray):
            yield from _array_entries(path, value)
        elif isinstance(value, argparse.Namespace) or (is_outside and _is_record(value)):
            self._options.append((path, _attributes(value), (*owners, id(value))))
        elif not isinstance(value, types.ModuleType):
            value = _undecorated(value)
            yield path, _kind(value)
            if isinstance(value, types.FunctionType) and _is_users(value):
                yield f"{path}'s code in {_PYTHON}", _digest(value.__code__)
                yield from self._outside_entries(path, value, (*owners, id(value)))
            parts = (self.entries(path + step, part, (*owners, id(value))) for step, part in _parts(value))
            is_container = isinstance(value, Mapping | list | tuple)
            yield from itertools.chain.from_iterable(itertools.islice(parts, _MOST_ITEMS if is_container else None))
            yield from _folded(f"{path}[{_MOST_ITEMS}:]", itertools.chain.from_iterable(parts))

    def named_options(self) -> _Entries:
        """After all else. A program's options also say how it runs, as `resume` does, which its task never reads."""
        while named := [(one, name) for one in self._options for name in one[1] if name in self._names]:
            for (path, attributes, owners), name in named:
                yield from self.entries(f"{path}.{name}", attributes.pop(name), owners, is_outside=True)

    def _outside_entries(self, path: str, function: Any, owners: tuple[int, ...]) -> _Entries:
        if function in self._functions:
            return
        self._functions.add(function)
        self._names.update(_mentioned_names(function.__code__))
        outside = {name: value for name, value in function.__globals__.items() if not name.startswith("__")}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            outside[name] = cell.cell_contents if cell != types.CellType() and name != "__class__" else None
        for name, value in dict(_named_values(function.__code__, outside)).items():
            yield from self.entries(f"{path}'s {name}", value, owners, is_outside=True)
        for name in ("__defaults__", "__kwdefaults__"):
            yield from self.entries(f"{path}.{name}", getattr(function, name), owners)


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        yield from ((f"[{key!r}]", item) for key, item in value.items() if isinstance(key, str | int))
    elif isinstance(value, list | tuple):
        yield from ((f"[{number}]", item) for number, item in enumerate(value))
    elif isinstance(value, functools.partial):
        yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif isinstance(value, types.MethodType):
        yield from (("", value.__func__), (".__self__", value.__self__))
    elif isinstance(value, nn.Module | types.SimpleNamespace) or _is_users(type(value)) or _is_own(type(value)):
        yield from ((f".{name}", part) for name, part in _attributes(value).items())


def _attributes(value: object) -> dict[str, object]:
    """With those that the user's classes give it, which include methods."""
    kinds = (value if isinstance(value, type) else type(value)).__mro__
    inherited = (vars(kind) for kind in reversed(kinds) if _is_users(kind))
    found = {name: part for own in inherited for name, part in own.items()}
    slots = [name for name, part in found.items() if isinstance(part, types.MemberDescriptorType)]
    found |= {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))
    found = {name: part for name, part in found.items() if name == "__call__" or not name.startswith("__")}
    if isinstance(value, nn.Module):
        found |= value._buffers | value._parameters | value._modules | {"children": list(value._modules)}
    return {name: part for name, part in found.items() if name not in _BOOKKEEPING}


def _folded(path: str, entries: _Entries) -> _Entries:
    """Very many as few."""
    values = [value for _, value in entries]
    if values:
        yield (
            f"{path}'s words",
            hashlib.sha256(repr([own for own in values if isinstance(own, str)]).encode()).hexdigest(),
        )
        yield from _array_entries(path, np.array([x for own in values if not isinstance(own, str) for x in own]))


def _array_entries(path: str, array: Tensor | np.ndarray[Any, Any]) -> _Entries:
    if isinstance(array, np.ndarray):
        if array.dtype.kind not in "biuf":
            return
        array = torch.from_numpy(array.astype(np.float64))
    elif nn.parameter.is_lazy(array) or array.is_quantized or array.layout != torch.strided:
        return
    yield f"{path}.shape", str(tuple(array.shape))
    array = torch.stack([array.real, array.imag]) if array.is_complex() else array
    flat = array.detach().cpu().double().flatten().nan_to_num(math.pi, 1e300, -1e300)
    if len(flat) > _MOST_NUMBERS:  # sums, with weights that tell their terms apart
        rows = nn.functional.pad(flat, (0, -len(flat) % _MOST_NUMBERS)).view(-1, _MOST_NUMBERS)
        flat = torch.linspace(1, 2, len(rows), dtype=torch.float64, device="cpu") @ rows
    yield path, flat.tolist()


def _undecorated(value: Any) -> Any:
    value = value.fget if isinstance(value, property) else value
    value = value.__func__ if isinstance(value, staticmethod | classmethod) else value
    return inspect.unwrap(value) if isinstance(value, types.FunctionType) else value


def _kind(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict of {sorted(key for key in value if isinstance(key, str))[:_MOST_ITEMS]}"
    if isinstance(value, list | tuple):
        return f"{len(value)} items"
    if isinstance(value, set | frozenset):
        return f"a set of {sorted(repr(item) for item in value if isinstance(item, str | int))[:_MOST_ITEMS]}"
    has_name = isinstance(value, type) or (inspect.isroutine(value) and hasattr(value, "__name__"))
    return str(value.__name__) if has_name else type(value).__name__


def _module_of(definition: Any) -> str:
    return (definition.__name__ if isinstance(definition, types.ModuleType) else definition.__module__) or ""


def _is_own(definition: Any) -> bool:
    return _module_of(definition).partition(".")[0] == "difflab"


def _is_users(definition: Any) -> bool:
    """A library's code changes with its releases, and stands for the same thing."""
    name = _module_of(definition)
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return not (_is_own(definition) or name in sys.builtin_module_names or file.startswith(_INSTALLED))


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    """Without those that only the layout of the source causes."""
    return [one for one in dis.get_instructions(code) if one.opname not in ("NOP", "EXTENDED_ARG")]


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)


def _mentioned_names(code: types.CodeType) -> Iterator[str]:
    """Also as strings, which `getattr` may get."""
    for one in (one for part in _with_inner(code) for one in _instructions(part)):
        if one.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST") and isinstance(one.argval, str):
            yield one.argval


def _named_values(code: types.CodeType, outside: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """What the code reads from `outside`, as far as it spells that out, as in `options.weights["effort"]`."""
    for instructions in map(_instructions, _with_inner(code)):
        for place, first in enumerate(instructions):
            if first.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and first.argval in outside:
                yield from _followed(first.argval, outside[first.argval], instructions[place + 1 :])


def _followed(name: str, value: object, later: list[dis.Instruction]) -> Iterator[tuple[str, object]]:
    """Where the next instructions lead from `value`. Nothing, if they write to it."""
    (step, key), after = (later[0].opname, later[0].argval), later[1].opname if later[1:] else ""
    is_attribute, is_item = step in ("LOAD_ATTR", "LOAD_METHOD"), step == "LOAD_CONST" and after == "BINARY_SUBSCR"
    is_container = isinstance(value, dict | list | set)
    if isinstance(value, dict) and is_item and isinstance(key, str):
        yield from _followed(f"{name}[{key!r}]", value.get(key), later[2:])
    elif isinstance(value, dict) and is_attribute and key == "get" and after == "LOAD_CONST":
        yield f"{name}[{later[1].argval!r}]", value.get(later[1].argval)
    elif is_attribute and _is_record(value) and key in vars(value):
        yield from _followed(f"{name}.{key}", vars(value)[key], later[1:])
    elif not (is_container and (after == "STORE_SUBSCR" or (is_attribute and key in _RECORDING))):
        yield name, value


def _is_record(value: object) -> bool:
    """A namespace, or the user's module, class or plain object."""
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return True
    if isinstance(value, types.ModuleType | type):
        return _is_users(value)
    is_plain = hasattr(value, "__dict__") and not callable(value) and not isinstance(value, Mapping | enum.Enum)
    return is_plain and _is_users(type(value))


def _digest(code: types.CodeType) -> str:
    """Comments, the docstring, layout and the place in a file do not count."""
    instructions = _instructions(code)
    offsets = [one.offset for one in instructions]

    def operand(one: dis.Instruction) -> object:
        if one.opcode in dis.hasjrel:
            return bisect.bisect_left(offsets, one.argval)
        if one.opcode not in dis.hasconst:
            return one.argval if one.opcode in dis.hasname else one.arg
        constant = code.co_consts[one.arg or 0]
        if isinstance(constant, types.CodeType):
            return _digest(constant)
        return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant

    return hashlib.sha256(repr([(one.opname, operand(one)) for one in instructions]).encode()).hexdigest()
