"""Gives the nodes in `transforms` a primitive's derivatives, on tensors as kernels take them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from difflab import torch_internals
from difflab.torch_modes import full_precision
from difflab.torch_ops import transforms
from difflab.torch_ops.primitive import Call, Primitive, input_gradients, outputs_of, with_enough_stack, with_zeros
from difflab.torch_ops.transforms import Direction, Tangents, are_zero, zero_gradients


class PrimitiveRules(NamedTuple):
    """An operation with all its arguments but the tensors."""

    operation: Primitive
    integers: Sequence[int]
    reals: Sequence[float]
    notes: dict[Any, Any] | None  # None where each call has its own

    @property
    def result_count(self) -> int:
        return self.operation.result_count

    @property
    def needs_results(self) -> bool:
        return self.operation.needs_results

    def outputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return outputs_of(self.operation, self._call(inputs))

    def gradients(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], seeds: Tangents, wanted: Sequence[bool]
    ) -> Sequence[Tensor]:
        def pull_back(own: Tangents) -> list[Tensor]:
            return input_gradients(self.operation, self._call(inputs), outputs, self._filled(own, outputs), wanted)

        return _maybe_vectorised(pull_back, seeds)

    def gradient_tangents(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        seeds: Tangents,
        wanted: Sequence[bool],
        direction: Direction,
    ) -> Tangents:
        call, count = self._call([own.contiguous() for own in inputs]), len(seeds)
        outputs = [own.contiguous() for own in outputs]

        def differentiate(given: Tangents) -> Tangents:
            along = Direction(_like(inputs, given[2 * count :]), given[count : 2 * count])
            if (
                are_zero(given[count:]) and not self.operation.is_in_place
            ):  # as in two passes of `torch.autograd.functional.hvp`
                results = self.operation.allocate(call)[:count]
                return [
                    *(own.zero_() if own.is_floating_point() else None for own in results),
                    *zero_gradients(inputs, wanted),
                ]
            with full_precision(inputs[0].device), torch.no_grad():
                if are_zero(given[: 2 * count]) and not self.operation.is_in_place:
                    return [*self.operation.tangents(call, outputs, along.inputs), *zero_gradients(inputs, wanted)]
                pushed, pulled = with_enough_stack(
                    self.operation.gradient_tangents, call, outputs, self._filled(given[:count], outputs), wanted, along
                )
            return [*pushed, *pulled]

        return _maybe_vectorised(differentiate, [*seeds, *direction.seeds, *direction.inputs])

    def _filled(self, seeds: Tangents, outputs: Sequence[Tensor]) -> Sequence[Any]:
        return _plain(with_zeros(seeds, outputs) if self.needs_results else seeds)

    def tangents(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], tangents: Tangents) -> Tangents:
        def push_forward(own: Tangents) -> Tangents:
            with full_precision(inputs[0].device), torch.no_grad():
                return self.operation.tangents(self._call(inputs), outputs, _like(inputs, own))

        return _maybe_vectorised(push_forward, tangents)

    def outputs_and_tangents(self, inputs: Sequence[Tensor], tangents: Tangents) -> tuple[list[Tensor], Tangents]:
        with full_precision(inputs[0].device), torch.no_grad():
            return self.operation.push_forward(self._call(inputs), _like(inputs, tangents))

    def _call(self, inputs: Sequence[Tensor]) -> Call:
        return Call(_plain(inputs), self.integers, self.reals, notes={} if self.notes is None else self.notes)


def _plain(tensors: Tangents) -> Sequence[Any]:
    """Without their tangents, which any torch code in a derivative might carry along."""
    return (
        [None if own is None else own.detach() for own in tensors] if torch_internals.is_in_forward_mode() else tensors
    )


def _like(inputs: Sequence[Tensor], tangents: Tangents) -> Tangents:
    """torch lets a tangent have another type than its value."""
    pairs = zip(inputs, tangents, strict=True)
    return [None if tangent is None else tangent.to(own.device, own.dtype).contiguous() for own, tangent in pairs]


def _maybe_vectorised(function: Callable[[Sequence[Any]], Sequence[Any]], tensors: Tangents) -> Sequence[Any]:
    """For tensors that may have the hidden axis of `torch.autograd.functional.jacobian(vectorize=True)`."""
    first = next((own for own in tensors if own is not None and torch_internals.is_vectorised(own)), None)
    if first is None:
        return function(tensors)
    size = len(torch_internals.unvectorised(first))
    plain = [None if own is None else torch_internals.unvectorised(own, size).contiguous() for own in tensors]
    return [None if own is None else torch_internals.vectorised(own) for own in transforms.one_by_one(function, plain)]
