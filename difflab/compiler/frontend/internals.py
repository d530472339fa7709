"""What the rest of difflab needs to know of Taichi's functions, kernels and annotations."""

import inspect
import types
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from torch import Tensor

from difflab.language import ti

core, impl, kernels = ti._lib.core, ti.lang.impl, ti.lang.kernel_impl
ops, Expr = ti.lang.ops, ti.lang.expr.Expr

Kind = Literal["array", "int", "float", "static"]
_Function = TypeVar("_Function", bound=Callable[..., Any])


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


def is_number_type(annotation: object) -> bool:
    return id(annotation) in ti.types.primitive_types.type_ids


def name_of_type(value: object) -> str | None:
    """Of a number's type, or of an annotation that says no more than how an argument is passed."""
    if any(value is kind for kind in (bool, int, float, inspect.Parameter.empty)):
        return repr(value)
    return "template" if isinstance(value, ti.template) else str(value) if isinstance(value, core.DataType) else None


def kind_of(annotation: object) -> Kind | None:
    """Of a kernel's argument."""
    if isinstance(annotation, ti.types.ndarray_type.NdarrayType):
        return "array"
    if isinstance(annotation, ti.template):
        return "static"
    if id(annotation) in ti.types.primitive_types.real_type_ids:
        return "float"
    if any(annotation is own for own in (int, bool, ti.i8, ti.i16, ti.i32, ti.i64, ti.u8, ti.u16, ti.u32)):
        return "int"
    return None


def scalar_type(annotation: object, precision: str) -> str:
    """The IR's type for an argument of kind "int" or "float"."""
    return "i32" if annotation is int or annotation is bool else precision if annotation is float else str(annotation)


def element_rank(annotation: Any) -> int:
    """How many of an ndarray's last axes are loaded together, as a vector or matrix."""
    return int(getattr(annotation.dtype, "ndim", 0))


def clamps_indices(annotation: Any) -> bool:
    return bool(annotation.boundary == core.BoundaryMode.CLAMP)


def check_tensor(tensor: Tensor, annotation: Any, name: str) -> None:
    """Raise Taichi's error if a tensor does not fit its ndarray's annotation."""
    if annotation.dtype is float or annotation.dtype is int:  # of any width
        if tensor.is_floating_point() != (annotation.dtype is float):
            raise ValueError(f"'{name}' is annotated {annotation.dtype.__name__}, and is a tensor of {tensor.dtype}.")
        return
    kernels.TaichiCallableTemplateMapper.extract_arg(tensor, annotation, name)


def divert_kernel_calls(destination: Callable[[], Callable[..., None] | None]) -> None:
    """From now on, send each plain `ti.kernel` call to `destination()`, whenever that is not None."""
    launch, primal = kernels.Kernel.__call__, core.AutodiffMode.NONE
    impl.PyTaichi.print_full_traceback = False  # a kernel that fails reads it, and only `ti.init` sets it

    def call(kernel: Any, *arguments: object, **keywords: object) -> object:
        receiver = None if kernel.func.__module__.startswith("taichi.") else destination()
        if receiver is None:
            return launch(kernel, *arguments, **keywords)
        if kernel.autodiff_mode is not primal and kernel.autodiff_mode != primal:  # `!=` is slow
            raise RuntimeError("Do not call kernel.grad: run the kernel in a dl.Tape, and call backward() after it.")
        if keywords or len(arguments) != len(kernel.arguments):
            arguments = kernels._process_args(kernel, arguments, keywords)
        receiver(kernel.func, *arguments)
        return None

    kernels.Kernel.__call__ = call


def has_taichi_started() -> bool:
    """By the user's own `ti.init`."""
    return isinstance(impl.get_runtime().prog, core.Program)


def inlined(function: _Function) -> _Function:
    """Let kernel source call a plain Python function, which builds expressions while the kernel is traced."""
    vars(function).update(_is_taichi_function=True, func=types.SimpleNamespace(has_print=False))
    return function


class PassedByReference:
    """A Python object that kernel source may name and hand to a `ti.func`."""

    _data_oriented = True


@inlined
def detach(value: Any) -> Any:
    """The same number, vector or matrix, to which no gradient passes."""
    return impl.get_runtime().prog.apply("detach", value)


@inlined
def adjoint_only(value: Any) -> Any:
    """Zero, except where an adjoint computes the kernel's values again. No gradient passes to it."""
    return impl.get_runtime().prog.apply("adjoint_only", value)


@inlined
def second_order_term(value: Any) -> Any:
    """Zero, with the derivatives of `value`, which is computed only for second derivatives.

    It is for a correction whose value and first derivative are zero, such as a second Newton step from a root.
    """
    return impl.get_runtime().prog.apply("second_order_term", value)


@inlined
def declare_factors(do_values_meet: Any, diagonal: Any, left: Any, right: Any) -> None:
    """Show the adjoint a decomposition's results: three matrices of one size."""
    impl.get_runtime().prog.declare_factors(do_values_meet, diagonal, left, right)


def expression(value: object) -> Any:
    """A Python number or matrix as a kernel's."""
    return Expr(value)


def entries_of(value: object) -> list[Any]:
    """Of a number, vector or matrix, row by row."""
    return list(impl.get_runtime().prog.expand_exprs([Expr(value).ptr]))
