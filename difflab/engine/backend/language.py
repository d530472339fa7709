"""Taichi without its banner, and the annotations and decorators that kernel source needs to pass mypy."""

import inspect
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

os.environ.setdefault("ENABLE_TAICHI_HEADER_PRINT", "False")

import taichi as ti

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

_Function = TypeVar("_Function", bound=Callable[..., Any])


def func(function: _Function) -> _Function:
    """`ti.func`, keeping the function's type."""
    return cast(_Function, ti.func(function))


def kernel(function: _Function) -> _Function:
    """`ti.kernel`, keeping the function's type, and allowing `-> None`."""
    function.__annotations__.pop("return", None)
    return cast(_Function, ti.kernel(function))


__all__ = ["Array", "Lanes", "Static", "Value", "func", "kernel", "ti"]
