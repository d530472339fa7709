"""A kernel that takes tensors: its signature, and its trace for each mix of types."""

import inspect
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from difflab.compiler.constants import Constants
from difflab.compiler.frontend import internals
from difflab.compiler.frontend.outside import OutsideValues
from difflab.compiler.ir.nodes import MAX_VALUES
from difflab.language import as_func
from difflab.program.recent import Recent
from difflab.runtime.arrays import PRECISIONS, TYPE_NAMES
from difflab.runtime.devices import usable_device
from difflab.runtime.kernels.kernel_tracing import Parameter, TracedKernel, trace_kernel
from difflab.runtime.kernels.launch import Dispatcher, Launch
from difflab.runtime.kernels.plan import Plan

_KEPT_TRACES, _KEPT_DISPATCHERS, _KEPT_PLANS = 16, 2**8, 2**13
_USUAL_TYPES = {"array": Tensor, "int": int, "float": float, "static": int}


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
        self.names_by_kind = {
            kind: [name for name in self.kinds if self.kinds[name] == kind] for kind in get_args(internals.Kind)
        }
        self._func: Any = None
        self._traces = Recent[Hashable, TracedKernel](_KEPT_TRACES)
        self._dispatchers = Recent[Hashable, Dispatcher](_KEPT_DISPATCHERS)
        self._plans = Recent[Hashable, Plan](_KEPT_PLANS)
        self._statics = [place for place, kind in enumerate(self.kinds.values()) if kind == "static"]

    def _parameter(self, name: str, annotation: object) -> Parameter:
        is_self = name == "self" and annotation is inspect.Parameter.empty  # of a `ti.data_oriented` class
        kind = "static" if is_self else internals.kind_of(annotation)
        if kind is None:
            raise TypeError(
                f"Annotate '{name}' of kernel {self.name} as ti.types.ndarray(), int, float or ti.template(), "
                "in a file without `from __future__ import annotations`."
            )
        return Parameter(name, kind, annotation, internals.element_rank(annotation) if kind == "array" else 0)

    def check(self, name: str, value: object) -> None:
        """Refuse a value that cannot be passed as argument `name`."""
        kind = self.kinds[name]
        if type(value) is _USUAL_TYPES[kind]:  # abstract types are slow to test
            return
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
        types = [(own.dtype, own.shape, own.device) if isinstance(own, Tensor) else type(own) for own in arguments]
        try:
            constants = Constants([arguments[place] for place in self._statics]) if self._statics else None
            key: tuple[object, ...] = constants, *types
            dispatcher = self._dispatchers.get(key)
        except (IndexError, TypeError):  # an argument is missing, or has no hash
            self._check_all(arguments)
            raise
        if dispatcher is None or not dispatcher.traced.outside.is_current_beside(outside):
            self._check_all(arguments)
            dispatcher = Dispatcher(self._trace(arguments, outside), arguments, self.check_order, self._plans)
            self._dispatchers.put(key, dispatcher)
        return dispatcher.bind(arguments)

    def _check_all(self, arguments: Sequence[object]) -> None:
        if len(arguments) != len(self.kinds):
            raise TypeError(f"Kernel {self.name} takes ({', '.join(self.kinds)}), not {len(arguments)} arguments.")
        for name, value in zip(self.kinds, arguments, strict=True):
            self.check(name, value)

    def _trace(self, arguments: Sequence[object], outside: OutsideValues | None) -> TracedKernel:
        dtype, device = common_type([value for value in arguments if isinstance(value, Tensor)], f"kernel {self.name}")
        usable_device(device)
        key = tuple(map(self._type_of, self._parameters, arguments))
        traced = self._traces.get(key)
        if traced is not None and traced.outside.is_current_beside(outside):
            return traced
        if traced is not None or len(self._traces) == _KEPT_TRACES:  # one is dropped, and nothing may keep its code
            self._dispatchers.clear()
            self._plans.clear()
        by_value = [place for place, kind in enumerate(self.kinds.values()) if kind in ("int", "float")]
        self._func = self._func or as_func(self.function, by_value)
        traced = trace_kernel(self._func, self._parameters, arguments, TYPE_NAMES[dtype], self.check_indices, outside)
        return self._traces.put(key, traced)

    def bind_as_adjoint(self, launch: Launch, gradients: Sequence[Tensor]) -> Launch:
        """As the hand-written adjoint of a launch, with a gradient for each of its float arrays."""
        adjoint = self.bind(*launch.arguments, *gradients, outside=launch.plan.traced.outside)
        spoilt = adjoint.plan.footprint.writes.intersection(list(self.kinds)[: len(launch.arguments)])
        if spoilt:
            raise ValueError(f"Adjoint {self.name} writes to '{min(spoilt)}'. It may write only to gradients.")
        adjoint.random_key = launch.random_key
        return adjoint

    def _type_of(self, parameter: Parameter, value: Any) -> Hashable:
        """All of an argument that a trace depends on."""
        _, kind, _, rank = parameter
        if kind == "array":
            if value.numel() > MAX_VALUES:
                raise ValueError(f"Kernel {self.name} got a tensor of over {MAX_VALUES:,} elements. Split it.")
            return value.dtype, value.dim(), value.shape[-rank:] if rank else None
        return Constants([value]) if kind == "static" else None


def kernel_of(function: Callable[..., Any]) -> Kernel:
    """The one `Kernel` of a user's function, so that each tape finds it compiled. It goes when the function does."""
    kernel: Kernel | None = getattr(function, "_difflab_kernel", None)
    if kernel is not None and kernel.function is function:  # a decorator may have copied another's attributes
        return kernel
    plain = internals.plain_function(function)
    if plain is not function:
        return kernel_of(plain)
    kernel = vars(plain)["_difflab_kernel"] = Kernel(plain)
    return kernel


def is_float_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def common_type(tensors: Sequence[Tensor], owner: str) -> tuple[torch.dtype, torch.device]:
    """The one precision and device of some tensors."""
    types = {(tensor.dtype, tensor.device) for tensor in tensors}
    if len(types) == 1 and tensors[0].dtype in PRECISIONS:
        return types.pop()
    devices = {tensor.device for tensor in tensors}
    precisions = {tensor.dtype for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()}
    if len(devices) != 1:
        found = " and ".join(sorted(map(str, devices))) or "no tensor"
        raise ValueError(f"The tensors of {owner} must be on one device; found {found}.")
    if len(precisions) > 1 or not precisions.issubset(PRECISIONS):
        found = " and ".join(sorted(map(str, precisions)))
        raise TypeError(f"The tensors of {owner} must be all float32 or all float64, not {found}. Convert with .to().")
    return precisions.pop() if precisions else torch.float32, devices.pop()
