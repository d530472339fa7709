"""Taichi without its banner, and the annotations and decorators with which a simulator's source passes mypy."""

import inspect
import os
import types
from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

os.environ.setdefault("ENABLE_TAICHI_HEADER_PRINT", "False")
# Each `ti.func` asks which module its caller is in. Without this, `inspect` would search all of them every time.
vars(inspect)["modulesbyfile"].setdefault("<frozen importlib._bootstrap>", "importlib._bootstrap")

import taichi as ti  # noqa: E402
import torch  # noqa: E402

if TYPE_CHECKING:
    Array: TypeAlias = Any
    Lanes: TypeAlias = Any
    Static: TypeAlias = Any
    Value: TypeAlias = Any
else:
    Array = ti.types.ndarray()  # a tensor of any rank and precision
    Lanes = ti.types.ndarray(dtype=ti.types.vector())  # one whose last axis is loaded as a vector
    Static = ti.template()  # known at compile time, or passed by reference
    Value = inspect.Parameter.empty  # a number, vector or matrix: what Taichi takes no annotation to mean

Quantity: TypeAlias = Any  # a number, array, tensor or nn.Parameter, or nested sequences of those
Device: TypeAlias = torch.device | str | None

_Function = TypeVar("_Function", bound=Callable[..., Any])


def func(function: _Function) -> _Function:
    """`ti.func`, keeping the function's type."""
    return cast(_Function, ti.func(function))


def as_func(function: Callable[..., Any], by_value: Container[int]) -> Any:
    """A function or `ti.func` as a new `ti.func`, whatever its annotations say.

    The arguments at the places `by_value` are copied, and the others are passed by reference.
    """
    function = inspect.unwrap(function)
    bare = types.FunctionType(function.__code__, function.__globals__, function.__name__, None, function.__closure__)
    names = inspect.signature(function).parameters
    bare.__annotations__ = {name: Static for place, name in enumerate(names) if place not in by_value}
    return ti.func(bare)


def kernel(function: _Function) -> _Function:
    """`ti.kernel`, keeping the function's type, and allowing `-> None`."""
    function.__annotations__.pop("return", None)
    return cast(_Function, ti.kernel(function))


__all__ = ["Array", "Device", "Quantity", "Static", "Value", "as_func", "func", "kernel", "ti"]
