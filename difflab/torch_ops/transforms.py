"""Operations under `torch.func`, whose tensors are wrappers with no memory that a kernel could read.

torch unwraps them around an `autograd.Function`. So the adjoint is one too, which also lets `vmap` map it (`jacrev`),
and lets a second derivative be refused when it is taken, and not before. `vmap` is a loop over its axis.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

NO_SECOND_DERIVATIVES = "difflab has no second derivatives: a gradient through it cannot be differentiated again."
NO_FORWARD_MODE = "difflab has no forward-mode derivatives (jvp, jacfwd, hessian). Use backward(), grad, vjp or jacrev."

Forward = Callable[[Sequence[Tensor]], Sequence[Tensor]]
# From the inputs, the outputs, the results' seeds and which inputs are wanted, to the gradients of those.
Backward = Callable[[list[Tensor], list[Tensor], list[Tensor], list[bool]], Sequence[Tensor]]


def apply(forward: Forward, backward: Backward, result_count: int, inputs: Sequence[Tensor]) -> list[Tensor]:
    return list(_Transformable.apply(forward, (backward, result_count), *inputs))


class _Transformable(torch.autograd.Function):
    """Calls a function of plain tensors. An `adjoint` of None marks a function that is itself one."""

    @staticmethod
    def forward(function: Forward, adjoint: tuple[Backward, int] | None, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(function([tensor.contiguous() for tensor in inputs]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _, ctx.adjoint, *tensors = inputs
        if ctx.adjoint is not None:
            ctx.save_for_backward(*tensors, *output)
            ctx.mark_non_differentiable(*output[ctx.adjoint[1] :])

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> Any:
        if ctx.adjoint is None:
            raise RuntimeError(NO_SECOND_DERIVATIVES)
        (backward, result_count), wanted = ctx.adjoint, list(ctx.needs_input_grad[2:])

        def pull_back(given: Sequence[Tensor]) -> Sequence[Tensor]:
            inputs, outputs, seeds = given[: len(wanted)], given[len(wanted) : -result_count], given[-result_count:]
            return list(backward(list(inputs), list(outputs), list(seeds), wanted))

        found = iter(_Transformable.apply(pull_back, None, *ctx.saved_tensors, *seeds[:result_count]))
        return None, None, *(next(found) if want else None for want in wanted)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise RuntimeError(NO_FORWARD_MODE)

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], function: Forward, adjoint: Any, *inputs: Tensor) -> Any:
        if info.batch_size == 0:
            raise ValueError("vmap over an empty axis has no shapes to go by. Give the call an empty batch instead.")

        def member(index: int) -> Sequence[Tensor]:
            return [x if axis is None else x.select(axis, index) for x, axis in zip(inputs, axes[2:], strict=True)]

        runs = [_Transformable.apply(function, adjoint, *member(index)) for index in range(info.batch_size)]
        return tuple(map(torch.stack, zip(*runs, strict=True))), (0,) * len(runs[0])
