"""Sums up, without tracing it, all that tracing a function could read: its source, and whatever its names lead to.

Only what can be summed up for certain counts: numbers, strings, tuples, modules, and other `ti.func`s. With anything
else in reach, such as an array, an object or a plain Python function, there is no fingerprint, and it has to be traced.
"""

import builtins
import dis
import hashlib
import inspect
import linecache
import re
import types
from collections.abc import Mapping
from typing import Any

from difflab.compiler.frontend import internals
from difflab.compiler.frontend.outside import OutsideValues, nested_codes

_PLAIN = (bool, int, float, str, type(None))
_PURE_BUILTINS = {"abs", "all", "any", "bool", "enumerate", "float", "int", "len", "list", "max", "min", "pow", "range"}
_PURE_BUILTINS |= {"print", "reversed", "round", "sum", "tuple", "zip"}
# Modules whose code the cache's key covers.
_FIXED = re.compile(r"(taichi|difflab\.compiler|difflab\..*\.(fields|layers))(\.|$)|(difflab(\.language)?|math)$")
_ANNOTATION = re.compile(r"^\s*\w+\s*:([^=]+)=")  # of a local, which Python does not compile, but Taichi evaluates


class _UncertainError(Exception):
    pass


def fingerprint(function: Any, constants: Mapping[str, object], outside: OutsideValues) -> str | None:
    """`constants` are its options. What is looked up goes through `outside`, as it does in a tracing."""
    walk = _Walk(outside)
    try:
        walk.visit((function, *constants.items()))
        walk.visit_attributes()
    except _UncertainError:
        return None
    return hashlib.sha256(repr(walk.facts).encode()).hexdigest()


class _Walk:
    def __init__(self, outside: OutsideValues) -> None:
        self.facts: list[object] = []
        self._outside, self._numbers = outside, dict[int, int]()
        self._names: set[str] = set()
        self._modules: list[types.ModuleType] = []
        self._files: set[str] = set()

    def visit(self, value: Any) -> None:
        if type(value) in _PLAIN:
            return self.facts.append(value)
        if type(value) is tuple:
            self.facts.append(("tuple", len(value)))
            for item in value:
                self.visit(item)
        elif name := internals.name_of_type(value):
            self.facts.append(("type", name))
        elif id(value) in self._numbers:
            self.facts.append(("again", self._numbers[id(value)]))
        else:
            self._numbers[id(value)] = len(self._numbers)
            self._visit_object(value)

    def _visit_object(self, value: Any) -> None:
        if type(value) is types.ModuleType:
            self.facts.append(("module", value.__name__))
            if not _FIXED.match(value.__name__):
                if "__getattr__" in vars(value):
                    raise _UncertainError
                self._modules.append(value)
            return
        function = internals.plain_function(value) if isinstance(value, types.FunctionType) else value
        is_closed = getattr(function, "__closure__", None) is None and "<" not in getattr(function, "__qualname__", "<")
        if inspect.isroutine(function) and is_closed and _FIXED.match(function.__module__ or ""):
            self.facts.append(("fixed", function.__module__, function.__qualname__, function is value))
        elif function is not value and internals.is_inlined_func(value):
            if internals.has_own_attributes(value):
                raise _UncertainError
            self._visit_function(function)
        else:
            raise _UncertainError

    def _visit_function(self, function: Any) -> None:
        code = function.__code__
        linecache.checkcache(code.co_filename)  # a trace reads the file as it is now
        lines = linecache.getlines(code.co_filename)
        if not lines:
            raise _UncertainError
        self.facts += code.co_filename, code.co_firstlineno, code.co_qualname, code.co_code
        self.facts += lines if code.co_filename not in self._files else ()
        self._files.add(code.co_filename)
        self.visit(function.__defaults__)
        self.visit(tuple(function.__annotations__.items()))
        last = max(line or 0 for inner in nested_codes(code) for _, _, line in inner.co_lines())
        annotations = " ".join(
            found for line in lines[code.co_firstlineno : last] for found in _ANNOTATION.findall(line)
        )
        annotated = set(re.findall(r"\w+", annotations))
        self._names |= annotated.union(*(inner.co_names for inner in nested_codes(code)))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.visit(self._outside.variable(function, name, cell.cell_contents))
        namespace = function.__globals__
        # Taichi takes a local for a global until it is first assigned.
        shadowed = [name for name in code.co_varnames if type(namespace.get(name, ())) in _PLAIN]
        self.facts += [(name, self._outside.variable(function, name, namespace[name])) for name in shadowed]
        for name in sorted(annotated | _globals_of(code)):
            if name in namespace:
                self.facts.append(name)
                self.visit(self._outside.variable(function, name, namespace[name]))
            elif hasattr(builtins, name) and name not in _PURE_BUILTINS:
                raise _UncertainError

    def visit_attributes(self) -> None:
        """Any name in any of the functions may be an attribute of any module that they reach."""
        done: set[tuple[int, str]] = set()
        while True:
            if any(name.startswith("__") for name in self._names):
                raise _UncertainError
            owners = [(module, vars(module)) for module in self._modules]
            found = [(owner, name, held[name]) for owner, held in owners for name in sorted(self._names & held.keys())]
            if not (left := [entry for entry in found if (id(entry[0]), entry[1]) not in done]):
                return
            for owner, name, value in left:
                done.add((id(owner), name))
                self._outside.watch(owner)
                self.facts.append(name)
                self.visit(self._outside.attribute(owner, name, value))


def _globals_of(code: types.CodeType) -> frozenset[str]:
    steps = (step for inner in nested_codes(code) for step in dis.get_instructions(inner))
    return frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
