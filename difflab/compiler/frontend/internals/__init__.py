"""Every use of Taichi's private interface. Read this folder against Taichi's source before moving the pin.

This file has the runtime's facts, and helpers that build and inspect expressions while a kernel is translated.
"""

import functools
import inspect
import itertools
import numbers
import operator
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from difflab.language import ti

core, impl, kernels, declarations = ti._lib.core, ti.lang.impl, ti.lang.kernel_impl, ti.lang.kernel_arguments
ops, Expr = ti.lang.ops, ti.lang.expr.Expr
_unobserved_atomic_max = core.expr_atomic_max

ATOMICS = ("add", "sub", "mul", "min", "max", "and", "or", "xor")
ATOMIC_EXPRESSIONS = tuple(f"bit_{name}" if name in ("and", "or", "xor") else name for name in ATOMICS)

Kind = Literal["array", "int", "float", "static"]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def current_runtime() -> object | None:
    """An object that is replaced by every `ti.init`, or None before the first."""
    runtime = impl.get_runtime()
    return runtime if runtime.prog is not None else None


def current_device_type() -> str:
    arch = impl.current_cfg().arch
    return "cpu" if arch == ti.cpu else str(core.arch_name(arch))


def is_caching() -> bool:
    return bool(impl.current_cfg().offline_cache)


def cache_folder() -> Path:
    return Path(impl.current_cfg().offline_cache_file_path)


def plain_function(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The Python function behind a `ti.kernel` or `ti.func`."""
    wrapped = hasattr(kernel, "_is_wrapped_kernel") or hasattr(kernel, "_is_taichi_function")
    return inspect.unwrap(kernel) if wrapped else kernel


def has_own_attributes(function: object) -> bool:
    """Whether a `ti.func` has any that Taichi did not give it."""
    return bool(vars(function).keys() - {"__wrapped__", "_is_taichi_function", "_is_real_function", "func"})


def is_inlined_func(function: object) -> bool:
    """A plain `ti.func`, whose source Taichi translates, and never runs as Python."""
    held = getattr(function, "func", None)
    return isinstance(held, kernels.Func) and not (held.pyfunc or held.is_real_function or held.classfunc)


def name_of_type(value: object) -> str | None:
    """Of a number's type, or of an annotation that says no more than how an argument is passed."""
    if any(value is kind for kind in (bool, int, float, inspect.Parameter.empty)):
        return repr(value)
    return "template" if isinstance(value, ti.template) else str(value) if isinstance(value, core.DataType) else None


def front_end_settings() -> tuple[object, ...]:
    """What a translation depends on besides the source."""
    return ti.__version__, impl.current_cfg().debug, impl.get_runtime().short_circuit_operators


def kind_of(annotation: object) -> Kind | None:
    if isinstance(annotation, ti.types.ndarray_type.NdarrayType):
        return "array"
    if isinstance(annotation, ti.template):
        return "static"
    if id(annotation) in ti.types.primitive_types.real_type_ids:
        return "float"
    if annotation is int or any(annotation is signed for signed in (ti.i8, ti.i16, ti.i32, ti.i64)):
        return "int"
    return None


def integer_range(annotation: object) -> range:
    """The values of an argument of kind "int"."""
    bits = next((bits for bits in (8, 16, 64) if annotation is getattr(ti, f"i{bits}")), 32)
    return range(-(2 ** (bits - 1)), 2 ** (bits - 1))


def divert_kernel_calls(destination: Callable[[], Callable[..., None] | None]) -> None:
    """From now on, send each plain `ti.kernel` call to `destination()`, whenever that is not None."""
    launch = kernels.Kernel.__call__

    def call(kernel: Any, *arguments: object, **keywords: object) -> object:
        receiver = destination()
        if receiver is None or kernel.func.__module__.startswith("taichi."):
            return launch(kernel, *arguments, **keywords)
        if kernel.autodiff_mode != core.AutodiffMode.NONE:
            raise RuntimeError("Do not call kernel.grad inside a Tape: call backward() on the loss after it.")
        receiver(kernel.func, *kernels._process_args(kernel, arguments, keywords))
        return None

    kernels.Kernel.__call__ = call


def inlined(function: _Function) -> _Function:
    """Let kernel source call a plain Python function, which builds expressions while the kernel compiles."""
    vars(function).update(_is_taichi_function=True, func=types.SimpleNamespace(has_print=False))
    return function


class PassedByReference:
    """A Python object that kernel source may name and hand to a `ti.func`."""

    _data_oriented = True


class Assignable(PassedByReference):
    """A Python object that may stand on the left of `=` and `+=` in kernel source."""

    def store(self, value: Any, operator: str | None) -> None:
        raise NotImplementedError

    def _assign(self, value: Any) -> None:
        self.store(value, None)

    def _augassign(self, value: Any, operator: str) -> None:
        self.store(value, operator)


def store(target: Any, value: Any, update: str | None = None) -> None:
    """Emit `target = value`, or an atomic update named as in `ast` ("Add")."""
    target._augassign(value, update) if update else target._assign(value)


def subscript(value: Any, *indices: Any) -> Any:
    return impl.subscript(None, value, *indices)


def variable(value: Any) -> Any:
    """Evaluate an expression here and now; Taichi otherwise repeats it wherever it is used."""
    return impl.expr_init(value)


def matrix(entries: list[Any]) -> Any:
    return ti.lang.matrix.make_matrix(entries)


def shaped(flat: list[Any], shape: Sequence[int]) -> Any:
    """A number, vector or matrix from its entries, row by row."""
    if len(shape) == 2:
        return matrix([flat[row : row + shape[1]] for row in range(0, len(flat), shape[1])])
    return matrix(flat) if shape else flat[0]


def entries(value: Any, shape: Sequence[int]) -> list[Any]:
    """Row by row. A number stands for each entry."""
    indices = itertools.product(*map(range, shape))
    return [subscript(value, *index) if shape_of(value) else value for index in indices]


def expression(value: Any) -> Any:
    return Expr(value)


def guarded(
    is_safe: Any, value: Any, stand_in: int, flag: Callable[[], Any], code: int, conditions: Sequence[Any]
) -> Any:
    """One expression: `value`, or else `stand_in`, and then it raises `flag()` to `code` if the conditions hold."""
    zero = ti.min(Expr(_unobserved_atomic_max(flag().ptr, Expr(code, dtype=ti.i32).ptr)), 0)
    for condition in conditions:
        zero = ops.ifte(condition, zero, 0)  # unlike `ti.select`, it evaluates one side only
    return ops.ifte(is_safe, value, ti.cast(zero + stand_in if stand_in else zero, value.element_type()))


def matrix_product(left: Any, right: Any) -> Any:
    """`left @ right` as plain sums. Taichi's own adds into a local matrix, which is slow to differentiate."""
    left, right = variable(left), variable(right)
    shapes = shape_of(left), shape_of(right)
    if len(shapes[0]) != 2 or shapes[1][:1] != shapes[0][1:]:
        return ti.lang.matrix_ops.matmul(left, right)
    rows, inner = shapes[0]

    def entry(row: int, *column: int) -> Any:
        return functools.reduce(
            operator.add, (subscript(left, row, k) * subscript(right, k, *column) for k in range(inner))
        )

    if len(shapes[1]) == 1:
        return variable(matrix([entry(row) for row in range(rows)]))
    return variable(matrix([[entry(row, column) for column in range(shapes[1][1])] for row in range(rows)]))


def shape_of(value: Any) -> tuple[int, ...]:
    """The shape of a vector or matrix expression; () for anything else."""
    return tuple(value.get_shape()) if isinstance(value, ti.lang.expr.Expr) and value.is_tensor() else ()


def is_expression(value: object) -> bool:
    return isinstance(value, ti.lang.expr.Expr)


def is_float(value: Any) -> bool:
    return bool(core.is_real(value.element_type()))


def is_array(value: object) -> bool:
    return isinstance(value, ti.lang.any_array.AnyArray)


def is_integer(value: Any) -> bool:
    """Whether it is a whole number, or a vector or matrix expression of them."""
    return bool(core.is_integral(value.element_type())) if is_expression(value) else isinstance(value, numbers.Integral)


def is_truth(value: Any) -> bool:
    """Whether it is what a comparison gives, which has one bit."""
    return is_expression(value) and value.element_type() == ti.u1


def is_number(value: object) -> bool:
    return isinstance(value, Expr | numbers.Real)


def is_index_type(value: Any) -> bool:
    return is_expression(value) and bool(value.element_type() == ti.i32)


def address(value: object) -> int | None:
    """Identifies an expression, which Taichi may wrap in several Python objects."""
    return int(value.ptr.get_raw_address()) if isinstance(value, Expr) else None
