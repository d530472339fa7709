"""Runs the code of a policy or a predicate once, on stand-ins, where it can have no side effect.

Whatever the code takes from outside, as a global or as an attribute, is replaced by a stand-in that offers only pure
operations. So a policy that counts its calls, draws noise or keeps a log is refused before it has done so.
"""

import builtins
import dis
import functools
import inspect
import itertools
import math
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from difflab import torch_internals
from difflab.program.control import StagedPolicy
from difflab.simulation.ages import age
from difflab.simulation.policies.network import Constant, Signal, Traced, UntraceableError, concatenated

_SCALAR_TYPES = (bool, int, float, str, type(None))
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ParameterList, nn.ModuleDict)
_BUILTINS = {
    name: getattr(builtins, name)
    for name in ("len", "range", "enumerate", "zip", "reversed", "sum", "list", "tuple", "abs", "min", "max")
}
_METHODS = (  # which torch also has as functions
    *("tanh", "sigmoid", "relu", "sin", "cos", "abs", "clamp", "clip", "exp", "sqrt", "square", "norm"),
    *("sum", "mean", "min", "max", "amin", "amax", "any", "all", "logical_and", "logical_or", "logical_not"),
    *("log", "minimum", "maximum", "isfinite", "isnan"),
)
_HARMLESS_SPECIAL_NAMES = frozenset(  # what classes and dataclasses have, and tracing never calls
    f"__{name}__"
    for names in (
        "module doc dict weakref annotations init post_init repr eq hash setattr delattr match_args replace slotnames",
        "dataclass_params dataclass_fields firstlineno static_attributes annotate_func annotations_cache",
    )
    for name in names.split()
)
_HEAP_TYPE = 1 << 9  # among a type's flags
_IMPURE_INSTRUCTIONS = {
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR"), "assigns an attribute or a global"),
    **{"PUSH_EXC_INFO": "has a `try` or a `with`", "IMPORT_NAME": "imports"},
}
_SELU = 1.6732632423543772, 1.0507009873554805


def _dropout(input: Signal, p: float = 0.5, training: bool = True, inplace: bool = False) -> Signal:
    if training and p:
        raise UntraceableError("its dropout draws random numbers")
    return input


def _as_tensor(data: object) -> Signal | Constant:
    if not isinstance(data, Signal | Constant):
        raise UntraceableError("it makes a new tensor")
    return data


def _vector_norm(x: Any, ord: object = 2, dim: object = None, keepdim: bool = False) -> Any:
    if type(dim) is not int:
        raise UntraceableError("it takes a norm over several axes")
    return x.norm(ord, dim, keepdim)


def _method(name: str) -> Callable[..., Any]:
    return lambda x, *arguments, **keywords: getattr(x, name)(*arguments, **keywords)


_FUNCTIONS: dict[object, Callable[..., Any]] = {
    **{getattr(torch, name): _method(name) for name in _METHODS},
    **dict.fromkeys((torch.cat, torch.concat), concatenated),
    torch.as_tensor: _as_tensor,
    **dict.fromkeys((torch.linalg.norm, torch.linalg.vector_norm), _vector_norm),
    age: _method("_age"),
    functional.linear: Signal.linear,
    functional.layer_norm: Signal.layer_norm,
    functional.dropout: _dropout,
    functional.tanh: _method("tanh"),
    functional.sigmoid: _method("sigmoid"),
    functional.softsign: lambda x: x.activated("softsign"),
    functional.relu: lambda x, inplace=False: x.activated("relu", inplace=inplace),
    functional.silu: lambda x, inplace=False: x.activated("silu", inplace=inplace),
    functional.mish: lambda x, inplace=False: x.activated("mish", inplace=inplace),
    functional.selu: lambda x, inplace=False: x.activated("elu", *_SELU, inplace=inplace),
    functional.elu: lambda x, alpha=1.0, inplace=False: x.activated("elu", float(alpha), inplace=inplace),
    functional.gelu: lambda x, approximate="none": x.activated({"none": "gelu", "tanh": "gelu by tanh"}[approximate]),
    functional.softplus: lambda x, beta=1.0, threshold=20.0: x.activated("softplus", float(beta), float(threshold)),
    functional.leaky_relu: lambda x, negative_slope=0.01, inplace=False: x.activated(
        "leaky_relu", float(negative_slope), inplace=inplace
    ),
    functional.hardtanh: lambda x, min_val=-1.0, max_val=1.0, inplace=False: x.activated(
        "hardtanh", float(min_val), float(max_val), inplace=inplace
    ),
}


def call_confined(function: Callable[..., Any], argument: object) -> object:
    try:
        return _stand_in(function)(argument)
    except UntraceableError:
        raise
    except Exception as error:  # if it is the function's own, the real call will raise it again
        raise UntraceableError(f"tracing it raised {error!r}") from None


def _stand_in(value: Any) -> Any:
    if type(value) in _SCALAR_TYPES or isinstance(value, Traced):
        return value
    if type(value) in (Tensor, nn.Parameter):
        return Constant(value)
    if type(value) in (tuple, list, torch.Size):
        return (_List if type(value) is list else tuple)(map(_stand_in, value))
    if isinstance(value, nn.Module):
        return _Module(value)
    if isinstance(value, types.ModuleType):
        return _Namespace(value)
    if isinstance(value, types.MethodType):
        return _Function(functools.partial(_stand_in(value.__func__), _stand_in(value.__self__)))
    if type(value) is functools.partial:
        keywords = {name: _stand_in(given) for name, given in value.keywords.items()}
        return _Function(functools.partial(_stand_in(value.func), *_stand_in(value.args), **keywords))
    if _is_plain_object(value):
        return _Object(value)
    if isinstance(value, types.BuiltinFunctionType | types.FunctionType):
        if value in _FUNCTIONS:
            return _Function(_FUNCTIONS[value])
        if isinstance(value, types.FunctionType):
            return _Function(_confined(value))
        if value.__module__ == math.__name__:
            return value
    raise UntraceableError(f"it uses {getattr(value, '__name__', None) or 'a ' + type(value).__name__}")


def _is_plain_object(value: object) -> bool:
    """An instance of a class that is written in Python, and has no operator or other special method."""
    own = (name for base in type(value).__mro__[:-1] for name in vars(base) if name.startswith("__"))
    return (
        hasattr(value, "__dict__")
        and bool(type(value).__flags__ & _HEAP_TYPE)
        and _HARMLESS_SPECIAL_NAMES.issuperset(own)
    )


@functools.lru_cache(maxsize=1024)
def _impurity(code: types.CodeType, outer: tuple[str, ...]) -> str | None:
    """`outer` names the variables of enclosing functions."""
    for before, instruction in itertools.pairwise(dis.get_instructions(code)):
        if instruction.opname == "IS_OP" and before.opname != "LOAD_CONST":
            return "compares with `is`"
        if instruction.opname in _IMPURE_INSTRUCTIONS:
            return _IMPURE_INSTRUCTIONS[instruction.opname]
        if instruction.opname in ("STORE_DEREF", "DELETE_DEREF") and instruction.argval in outer:
            return "assigns a variable of an enclosing function"
    inner = (_impurity(constant, outer) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return next(filter(None, inner), None)


def _confined(function: types.FunctionType) -> Callable[..., Any]:
    code = function.__code__
    problem = _impurity(code, code.co_freevars)
    if problem:
        raise UntraceableError(f"{function.__qualname__} {problem}")
    cells = tuple(types.CellType(_stand_in(cell.cell_contents)) for cell in function.__closure__ or ())
    copy = types.FunctionType(code, _Globals(function.__globals__), None, _stand_in(function.__defaults__), cells)
    copy.__kwdefaults__ = {name: _stand_in(value) for name, value in (function.__kwdefaults__ or {}).items()}
    return copy


class _Globals(dict[str, Any]):
    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__(__builtins__={})
        self._real = real

    def __missing__(self, name: str) -> Any:
        if name in self._real:
            return _stand_in(self._real[name])
        if name not in _BUILTINS:
            raise UntraceableError(f"it uses {name}")
        return _BUILTINS[name]


class _StandIn:
    """Comparing two would not tell whether the real things are equal."""

    def __eq__(self, other: object) -> NoReturn:
        raise UntraceableError("it compares a list, a function, a module or an object")

    __ne__ = __eq__


class _List(_StandIn, tuple[Any, ...]):
    def __iadd__(self, other: object) -> NoReturn:  # type: ignore[misc]
        raise UntraceableError("it changes a list")

    __imul__ = __iadd__


class _Function(_StandIn):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.__function = function

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.__function(*arguments, **keywords)


class _Namespace(_StandIn):
    def __init__(self, module: types.ModuleType) -> None:
        self.__module = module

    def __getattr__(self, name: str) -> Any:
        return _stand_in(getattr(self.__module, name))


class _Object(_StandIn):
    def __init__(self, instance: object) -> None:
        self.__instance = instance

    def __getattr__(self, name: str) -> Any:
        found = inspect.getattr_static(type(self.__instance), name, None)
        if isinstance(found, property) and found.fget is not None:
            return _stand_in(found.fget)(self)
        if hasattr(found, "__get__") and not isinstance(found, types.FunctionType | staticmethod):
            raise UntraceableError(f"{type(self.__instance).__name__} computes its attribute {name}")
        return _stand_in(getattr(self.__instance, name))


class _Module(_StandIn):
    def __init__(self, module: nn.Module) -> None:
        self.__module = module

    def __getattr__(self, name: str) -> Any:
        kind = type(self.__module)
        found = getattr(kind, name, None)
        if isinstance(found, property) and found.fget is not None:
            return _stand_in(found.fget)(self)
        if kind.__getattr__ is not nn.Module.__getattr__ or inspect.isdatadescriptor(found):
            raise UntraceableError(f"{kind.__name__} computes its attribute {name}")
        return _stand_in(getattr(self.__module, name))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        module = self.__module
        has_hooks = torch_internals.has_forward_hooks(module) or torch_internals.has_backward_hooks(module)
        if has_hooks or torch_internals.has_global_backward_hooks() or type(module).__call__ is not nn.Module.__call__:
            raise UntraceableError(f"a {type(module).__name__} has hooks, or a call of its own")
        if not (isinstance(module, StagedPolicy) and module._awaits_range and module._has_built_in_forward()):
            return self.forward(*arguments, **keywords)
        module._awaits_range = False  # until it is known whether its output is the action
        try:
            output = self.forward(*arguments, **keywords)
        finally:
            module._awaits_range = True
        output._network.awaiting[module] = output
        return output

    def __container(self, method: str) -> Any:
        if not any(getattr(type(self.__module), method, None) is getattr(kind, method) for kind in _CONTAINERS):
            raise UntraceableError(f"{type(self.__module).__name__} has a {method} of its own")
        return self.__module

    def __iter__(self) -> Iterator[Any]:
        return map(_stand_in, self.__container("__iter__"))

    def __len__(self) -> int:
        return len(self.__container("__len__"))

    def __bool__(self) -> bool:
        return not hasattr(self.__module, "__len__") or len(self) > 0

    def __getitem__(self, key: Any) -> Any:
        return _stand_in(self.__container("__getitem__")[key])
