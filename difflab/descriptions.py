"""What some objects are, as plain data that a file can keep, and in what two such descriptions differ."""

import argparse
import bisect
import dataclasses
import dis
import functools
import hashlib
import inspect
import itertools
import math
import numbers
import os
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
_BOOKKEEPING = {*vars(nn.Module()), *_CACHES, "_fixed_shapes", "_parameter_names"}


def describe(objects: Mapping[str, object], left_out: Collection[Tensor] = ()) -> Description:
    """Their classes, attributes and tensors, and the user's code in them with the numbers that it reads from outside.

    Paths and the insides of other libraries' objects, such as loggers, are not part of it.
    """
    describer = _Describer({id(tensor) for tensor in left_out})
    return dict(entry for name, one in objects.items() for entry in describer.entries(name, one, ()))


def differences(one: Description, other: Description) -> list[str]:
    """The paths that both have, with other values."""
    return [path for path, value in one.items() if not _are_alike(value, other.get(path, value))]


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

    def entries(self, path: str, value: Any, owners: tuple[int, ...]) -> _Entries:
        if id(value) in self._left_out or id(value) in owners or len(owners) > _DEEPEST or _is_path(value):
            return
        if value is None or isinstance(value, bool | str):
            yield path, repr(value)
        elif isinstance(value, numbers.Real):
            yield path, [float(value)] if math.isfinite(value) and abs(float(value)) < 1 / _ROUNDING else str(value)
        elif isinstance(value, Tensor | np.ndarray):
            yield from _array_entries(path, value)
        elif not isinstance(value, types.ModuleType):
            value = _undecorated(value)
            yield path, _kind(value)
            if isinstance(value, types.FunctionType) and _is_users(value):
                yield f"{path}'s code in {_PYTHON}", _digest(value.__code__)
            for step, part in self._parts(value):
                yield from self.entries(path + step, part, (*owners, id(value)))

    def _parts(self, value: Any) -> Iterator[tuple[str, object]]:
        if isinstance(value, Mapping):
            items = ((f"[{key!r}]", item) for key, item in value.items() if isinstance(key, str | int))
            yield from itertools.islice(items, _MOST_ITEMS)
        elif isinstance(value, list | tuple):
            yield from ((f"[{number}]", item) for number, item in enumerate(value[:_MOST_ITEMS]))
        elif isinstance(value, functools.partial):
            yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
        elif isinstance(value, types.MethodType):
            yield from (("", value.__func__), (".__self__", value.__self__))
        elif isinstance(value, types.FunctionType):
            yield from self._outside_values(value)
        elif isinstance(value, nn.Module | types.SimpleNamespace) or _is_users(type(value)) or _is_own(type(value)):
            yield from ((f".{name}", part) for name, part in _attributes(value).items())

    def _outside_values(self, function: Any) -> Iterator[tuple[str, object]]:
        """Only numbers and functions: any other global is more likely a log than a setting."""
        if function in self._functions or not _is_users(function):
            return
        self._functions.add(function)
        outside = dict(function.__globals__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            outside[name] = cell.cell_contents if cell != types.CellType() else None
        found = dict(_named_values(function.__code__, outside))
        read = numbers.Real, Tensor, np.ndarray, tuple, types.FunctionType
        yield from ((f"'s {name}", value) for name, value in found.items() if isinstance(value, read))
        yield from ((f".{name}", getattr(function, name)) for name in ("__defaults__", "__kwdefaults__"))


def _attributes(value: object) -> dict[str, object]:
    """With those that the user's classes give it, which include methods."""
    inherited = (vars(kind) for kind in reversed(type(value).__mro__) if _is_users(kind))
    found = {name: part for own in inherited for name, part in own.items()}
    found |= getattr(value, "__dict__", {})
    found = {name: part for name, part in found.items() if name == "__call__" or not name.startswith("__")}
    if isinstance(value, nn.Module):
        found |= value._buffers | value._parameters | value._modules | {"children": list(value._modules)}
    return {name: part for name, part in found.items() if name not in _BOOKKEEPING}


def _array_entries(path: str, array: Tensor | np.ndarray[Any, Any]) -> _Entries:
    if isinstance(array, np.ndarray):
        if array.dtype.kind not in "biuf":
            return
        array = torch.from_numpy(array.astype(np.float64))
    elif nn.parameter.is_lazy(array) or array.is_complex() or array.is_quantized or array.layout != torch.strided:
        return
    yield f"{path}.shape", str(tuple(array.shape))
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
    return str(value.__name__) if inspect.isroutine(value) and hasattr(value, "__name__") else type(value).__name__


def _is_own(kind: type) -> bool:
    return kind.__module__.startswith("difflab.")


def _is_users(definition: Any) -> bool:
    """A library's code changes with its releases, and stands for the same thing."""
    name = definition.__module__ or ""
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return not (_is_own(definition) or name in sys.builtin_module_names or file.startswith(_INSTALLED))


def _is_path(value: object) -> bool:
    """Also a string that leads into a folder of this machine."""
    if isinstance(value, str):
        return os.sep in value and os.path.isdir(os.path.dirname(value))  # noqa: PTH112, PTH120 - never raises
    return isinstance(value, os.PathLike)


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    """Without those that only the layout of the source causes."""
    return [one for one in dis.get_instructions(code) if one.opname not in ("NOP", "EXTENDED_ARG")]


def _named_values(code: types.CodeType, outside: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """What the code reads from `outside`, as far as it spells that out, as in `options.weights["effort"]`."""
    instructions = _instructions(code)
    for place, first in enumerate(instructions):
        if first.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and first.argval in outside:
            name, value = first.argval, outside[first.argval]
            yield name, value
            for step in (one for one in instructions[place + 1 :] if one.opname != "BINARY_SUBSCR"):
                key = step.argval
                if step.opname == "LOAD_CONST" and isinstance(value, dict) and isinstance(key, str):
                    name, value = f"{name}[{key!r}]", value.get(key)
                elif step.opname == "LOAD_ATTR" and _is_record(value):
                    name, value = f"{name}.{key}", inspect.getattr_static(value, key, None)
                else:
                    break
                yield name, value
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _named_values(constant, outside)


def _is_record(value: object) -> bool:
    return isinstance(value, argparse.Namespace | types.SimpleNamespace) or dataclasses.is_dataclass(value)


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
