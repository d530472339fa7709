"""Traces a kernel whose arguments are ndarrays, numbers and constants."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from difflab.compiler.analysis.linear_forms import size_name
from difflab.compiler.backend import Schedule
from difflab.compiler.frontend import internals
from difflab.compiler.frontend.arrays import ArrayView
from difflab.compiler.frontend.expressions import wrap_value
from difflab.compiler.frontend.outside import OutsideValues
from difflab.compiler.frontend.tracer import Tracer
from difflab.compiler.frontend.tracing import trace
from difflab.compiler.ir.nodes import Array, values_of
from difflab.compiler.pipeline import TracedCode
from difflab.program.recent import Recent
from difflab.runtime.arrays import TYPE_NAMES
from difflab.runtime.kernels.shifts import Shift, find_shifts

RANDOM_KEY = "random key"  # a hidden argument
ELEMENT_TYPES = TYPE_NAMES | {torch.bool: "u8", torch.uint8: "u8", torch.int8: "i8", torch.int16: "i16"}


class Parameter(NamedTuple):
    name: str
    kind: internals.Kind
    annotation: object
    element_rank: int


@dataclasses.dataclass(frozen=True, eq=False)
class TracedKernel:
    name: str
    parameters: Sequence[Parameter]
    precision: str
    code: TracedCode
    outside: OutsideValues
    draws_random_numbers: bool
    shifts: Mapping[str, Shift]  # by the names of their arguments
    schedules: Recent[Hashable, Schedule] = dataclasses.field(default_factory=lambda: Recent(2**8))


def trace_kernel(
    function: Callable[..., object],
    parameters: Sequence[Parameter],
    arguments: Sequence[object],
    precision: str,
    is_guarded: bool,
    earlier: OutsideValues | None,
) -> TracedKernel:
    name, outside = function.__name__, OutsideValues(earlier)

    def call(tracer: Tracer) -> None:
        tracer.random_keys = lambda: [tracer.builder.argument(RANDOM_KEY, "i64")]
        if function(*(_argument(tracer, *pair) for pair in zip(parameters, arguments, strict=True))) is not None:
            raise TypeError(f"Kernel {name} returns a value, which gets no gradient. Write it to an array.")

    code = TracedCode.of(trace(call, f"kernel {name}", precision, is_guarded, outside))
    is_random = any(argument.detail == RANDOM_KEY for argument in values_of(code.code, "argument"))
    shifts = find_shifts(code, [parameter.name for parameter in parameters if parameter.kind == "int"])
    return TracedKernel(name, parameters, precision, code, outside, is_random, shifts)


def _argument(tracer: Tracer, parameter: Parameter, value: object) -> object:
    name, kind, annotation, element_rank = parameter
    if kind == "static":
        tracer.outside.watch(value)
        return value
    if not isinstance(value, Tensor):
        return wrap_value(tracer.builder.argument(name, internals.scalar_type(annotation, tracer.precision)))
    if value.dtype not in ELEMENT_TYPES:
        raise TypeError(f"'{name}' is a tensor of {value.dtype}, which a kernel cannot take. Convert it with .to().")
    internals.check_tensor(value, annotation, name)
    fixed = {axis: value.shape[axis] for axis in range(value.dim() - element_rank, value.dim())}
    array = Array(
        name, ELEMENT_TYPES[value.dtype], tuple(fixed.get(axis, size_name(name, axis)) for axis in range(value.dim()))
    )
    is_clamped, is_boolean = internals.clamps_indices(annotation), value.dtype == torch.bool
    return ArrayView(tracer, array, fixed, fixed.__getitem__, element_rank, is_clamped, is_boolean)
