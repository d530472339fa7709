"""A kernel that takes tensors: its signature, and its trace for each mix of types."""

import dataclasses
import inspect
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from difflab.compiler.constants import Constants
from difflab.compiler.frontend import internals
from difflab.compiler.frontend.outside import OutsideValues
from difflab.compiler.ir.nodes import MAX_VALUES, integer_range
from difflab.language import as_func
from difflab.runtime.arrays import PRECISIONS, TYPE_NAMES
from difflab.runtime.devices import usable_device
from difflab.runtime.kernels.kernel_tracing import Parameter, TracedKernel, trace_kernel
from difflab.runtime.kernels.launch import Launch
from difflab.runtime.kernels.recent import Recent

_KEPT_TRACES = 16


class Kernel:
    """Traced once for each precision, rank and template value, and again if a global that it reads has changed."""

    def __init__(self, function: Callable[..., Any], *, check_indices: bool = True, check_order: bool = True) -> None:
        """See `dl.op` for the checks."""
        self.function = internals.plain_function(function)
        self.name, self.check_indices, self.check_order = self.function.__name__, check_indices, check_order
        signature = inspect.signature(self.function)
        if signature.return_annotation not in (None, inspect.Signature.empty):
            raise TypeError(f"Kernel {self.name} returns a value, which gets no gradient. Write it to an array.")
        self._parameters = [self._parameter(name, own.annotation) for name, own in signature.parameters.items()]
        self.kinds = {parameter.name: parameter.kind for parameter in self._parameters}
        self._func: Any = None
        self._traces = Recent[Hashable, TracedKernel](_KEPT_TRACES)

    def _parameter(self, name: str, annotation: object) -> Parameter:
        kind = internals.kind_of(annotation)
        if kind is None:
            raise TypeError(
                f"Annotate '{name}' of kernel {self.name} as ti.types.ndarray(), int, float or ti.template(), "
                "in a file without `from __future__ import annotations`."
            )
        return Parameter(name, kind, annotation, internals.element_rank(annotation) if kind == "array" else 0)

    def check(self, name: str, value: object) -> None:
        """Refuse a value that cannot be passed as argument `name`."""
        kind = self.kinds[name]
        if kind == "static":
            fits, wanted = (isinstance(value, Hashable) and not isinstance(value, Tensor), "a hashable constant")
        elif kind == "array":
            fits, wanted = isinstance(value, Tensor), "a torch tensor"
        else:
            fits = isinstance(value, numbers.Integral if kind == "int" else numbers.Real)
            wanted = f"a Python {kind} (only ndarray arguments take tensors and get gradients)"
        if not fits:
            raise TypeError(f"'{name}' of kernel {self.name} must be {wanted}, not {type(value).__name__}.")

    def run(self, *arguments: object) -> None:
        self.bind(*arguments).run()

    def bind(self, *arguments: Any, outside: OutsideValues | None = None) -> Launch:
        """This kernel with its arguments, which must be contiguous and stay alive until it has run.

        Where it reads a Python value that is in `outside`, it takes that one, whatever has changed since.
        """
        if len(arguments) != len(self.kinds):
            raise TypeError(f"Kernel {self.name} takes ({', '.join(self.kinds)}), not {len(arguments)} arguments.")
        dtype, device = common_type([value for value in arguments if isinstance(value, Tensor)], f"kernel {self.name}")
        usable_device(device)
        key = tuple(map(self._type_of, self._parameters, arguments))
        traced = self._traces.get(key)
        if traced is None or not traced.outside.is_current_beside(outside):
            self._func = self._func or as_func(
                self.function, [n for n, kind in enumerate(self.kinds.values()) if kind in ("int", "float")]
            )
            traced = trace_kernel(
                self._func, self._parameters, arguments, TYPE_NAMES[dtype], self.check_indices, outside
            )
            self._traces.put(key, traced)
        return Launch(traced, arguments, self.check_order)

    def bind_as_adjoint(self, launch: Launch, gradient: Callable[[str, Tensor], Tensor]) -> Launch:
        """As the hand-written adjoint of a launch. `gradient` gives the buffer for each float array, by its name."""
        buffers = [gradient(name, tensor) for name, tensor in launch.tensors.items() if tensor.is_floating_point()]
        adjoint = self.bind(*launch.arguments, *buffers, outside=launch.traced.outside)
        spoilt = adjoint.footprint.writes & set(list(self.kinds)[: len(launch.arguments)])
        if spoilt:
            raise ValueError(f"Adjoint {self.name} writes to '{min(spoilt)}'. It may write only to gradients.")
        return dataclasses.replace(adjoint, check_order=launch.check_order, random_key=launch.random_key)

    def run_as_adjoint(self, launch: Launch, gradients: Mapping[str, Tensor]) -> None:
        """`gradients` are by the names of the launch's arrays. Any that is missing is not wanted."""
        self.bind_as_adjoint(
            launch, lambda name, like: gradients[name] if name in gradients else torch.zeros_like(like)
        ).run()

    def _type_of(self, parameter: Parameter, value: Any) -> Hashable:
        """All of an argument that a trace depends on."""
        name, kind, annotation, rank = parameter
        if kind == "array":
            if value.numel() > MAX_VALUES:
                raise ValueError(f"Kernel {self.name} got a tensor of over {MAX_VALUES:,} elements. Split it.")
            return value.dtype, value.dim(), value.shape[-rank:] if rank else None
        if kind == "int":
            lowest, highest = integer_range(internals.scalar_type(annotation, ""))
            if not lowest <= value <= highest:
                raise ValueError(
                    f"'{name}' of kernel {self.name} is {value:,}, which its type cannot hold. Use ti.i64."
                )
        return Constants([value]) if kind == "static" else None


def kernel_of(function: Callable[..., Any]) -> Kernel:
    """The one `Kernel` of a user's function, so that each tape finds it compiled. It goes when the function does."""
    plain = internals.plain_function(function)
    kernel: Kernel | None = vars(plain).get("_difflab_kernel")
    if kernel is None or kernel.function is not plain:  # a decorator may have copied another's attributes
        kernel = vars(plain)["_difflab_kernel"] = Kernel(plain)
    return kernel


def is_float_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def common_type(tensors: Sequence[Tensor], owner: str) -> tuple[torch.dtype, torch.device]:
    """The one precision and device of some tensors."""
    devices = {tensor.device for tensor in tensors}
    precisions = {tensor.dtype for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()}
    if len(devices) != 1:
        found = " and ".join(sorted(map(str, devices))) or "no tensor"
        raise ValueError(f"The tensors of {owner} must be on one device; found {found}.")
    if len(precisions) > 1 or not precisions.issubset(PRECISIONS):
        found = " and ".join(sorted(map(str, precisions)))
        raise TypeError(f"The tensors of {owner} must be all float32 or all float64, not {found}. Convert with .to().")
    return precisions.pop() if precisions else torch.float32, devices.pop()
