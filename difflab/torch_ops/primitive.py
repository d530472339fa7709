"""What an operation must give to be one node of torch's graph, and how it is evaluated."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from difflab.compiler.tasks import StackOutgrownError
from difflab.torch_modes import full_precision
from difflab.torch_ops import transforms
from difflab.torch_ops.transforms import Direction, Tangents

_Result = TypeVar("_Result")


@dataclasses.dataclass(slots=True)
class Call:
    """The arguments of one operation. Tensors are contiguous, and never written to."""

    inputs: Sequence[Tensor]
    integers: Sequence[int] = ()
    reals: Sequence[float] = ()
    wants_gradient: bool | None = None  # None where that is not known, as in a compiled graph
    # For the backward pass. Unlike saved tensors, no checkpoint makes them again. A compiled graph drops them.
    notes: dict[Any, Any] = dataclasses.field(default_factory=dict)


class Primitive:
    """Kernel launches that make one node of torch's graph. Hashable. One that has a `handle` holds no data."""

    is_in_place = False  # if so, its results are some of its inputs
    # If not, its results are not saved. `backward` may then get only the other outputs, and None for a seed of zeros.
    needs_results = True
    runs_torch_code = True  # in `forward`, which then needs autograd and autocast switched off

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def input_names(self) -> Sequence[str]:
        raise NotImplementedError

    @property
    def result_count(self) -> int:
        """How many outputs are results. Any after them are kept only for the adjoint."""
        raise NotImplementedError

    def allocate(self, call: Call) -> list[Tensor]:
        """The outputs, from the shapes of the inputs alone."""
        raise NotImplementedError

    def forward(self, call: Call, outputs: Sequence[Tensor]) -> None:
        raise NotImplementedError

    def backward(
        self, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor]:
        """New gradients of the `wanted` inputs. `seeds` are the gradients of the results, and read-only."""
        raise NotImplementedError

    def tangents(self, call: Call, outputs: Sequence[Tensor], tangents: Tangents) -> Tangents:
        """New ones of the results, from those of the inputs. None stands for zeros, and for integers."""
        raise NotImplementedError

    def push_forward(self, call: Call, tangents: Tangents) -> tuple[list[Tensor], Tangents]:
        """The outputs and their `tangents` at once. Here each tangent has a first axis for several."""
        outputs = outputs_of(self, call)
        return outputs, transforms.one_by_one(lambda own: self.tangents(call, outputs, own), tangents)

    def gradient_tangents(
        self, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool], along: Direction
    ) -> tuple[Tangents, list[Tensor]]:
        """New tangents of the results, and of what `backward` gives. There are `outputs` only if it `needs_results`."""
        raise NotImplementedError

    def with_tangents(self, tangents: Tangents, wanted: Sequence[bool]) -> "DualPrimitive | None":
        """If it is quicker to keep what `gradient_tangents` needs of the forward pass."""
        return None


class DualPrimitive(Protocol):
    """An operation on inputs with certain tangents, in two halves."""

    def push_forward(self, call: Call) -> tuple[list[Tensor], Tangents, list[Tensor]]:
        """The outputs, of which one is no result; the results' tangents; and what it keeps for `pull_back`."""

    def pull_back(
        self, call: Call, kept: Sequence[Tensor], seeds: Tangents, seed_tangents: Tangents, wants_values: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The wanted gradients, if it `wants_values`, and their tangents."""


def with_zeros(seeds: Tangents, results: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(seeds, results, strict=False)
    return [result.new_zeros(()).expand_as(result) if seed is None else seed for seed, result in pairs]


def outputs_of(operation: Primitive, call: Call) -> list[Tensor]:
    if not operation.runs_torch_code:
        outputs = operation.allocate(call)
        operation.forward(call, outputs)
        return outputs
    with full_precision(call.inputs[0].device), torch.set_grad_enabled(False):
        outputs = operation.allocate(call)
        operation.forward(call, outputs)
    return outputs


def input_gradients(
    operation: Primitive, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor]:
    # Saved tensors may come back from a hook with other strides.
    call = Call([tensor.contiguous() for tensor in call.inputs], call.integers, call.reals, True, call.notes)
    with full_precision(call.inputs[0].device):
        gradients = with_enough_stack(operation.backward, call, [own.contiguous() for own in outputs], seeds, wanted)
    return [gradient.contiguous() for gradient in gradients]


def with_enough_stack(backward: Callable[..., _Result], *arguments: object) -> _Result:
    while True:
        try:
            return backward(*arguments)
        except StackOutgrownError:
            continue


def save_for_adjoint(
    ctx: Any, operation: Primitive, inputs: Sequence[Tensor], outputs: Sequence[Tensor], needs_results: bool
) -> None:
    ctx.result_count = operation.result_count
    others = outputs[ctx.result_count :]
    ctx.save_for_backward(*inputs, *(outputs if needs_results else others))
    ctx.mark_non_differentiable(*others)
    ctx.set_materialize_grads(False)
