"""Operations under `torch.func`, whose tensors are wrappers with no memory that a kernel could read.

torch unwraps them around an `autograd.Function`. So each derivative is one too, which also lets `vmap` map it, and lets
a second derivative be refused when it is taken, and not before. `vmap` is a loop over its axis, but for that of
`jacfwd`, whose tangents share one run.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

NO_SECOND_DERIVATIVES = "difflab has no second derivatives: a derivative through it cannot be differentiated again."

Tangents = Sequence[Tensor | None]


class Rules(Protocol):
    """An operation and its derivatives, on plain tensors."""

    @property
    def result_count(self) -> int: ...

    def outputs(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]: ...

    def gradients(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool]
    ) -> Sequence[Tensor]: ...

    def tangents(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], tangents: Tangents) -> Tangents: ...

    def outputs_and_tangents(self, inputs: Sequence[Tensor], tangents: Tangents) -> tuple[Sequence[Tensor], Tangents]:
        """Each tangent has a first axis for several."""


def apply(rules: Rules, inputs: Sequence[Tensor]) -> list[Tensor]:
    return list(_Operation.apply(rules, *inputs))


def apply_with_tangents(rules: Rules, inputs: Sequence[Tensor], tangents: Tangents) -> tuple[list[Tensor], Tangents]:
    """The outputs, and the tangents of the results, from one run."""
    found = _WithTangents.apply(rules, *inputs, *(None if own is None else own[None] for own in tangents))
    return list(found[rules.result_count :]), [None if own is None else own[0] for own in found[: rules.result_count]]


def derivative(function: Callable[[Sequence[Any]], Sequence[Any]], inputs: Tangents) -> Sequence[Any]:
    """`function` of plain tensors, as something that has no derivative itself."""
    found: Sequence[Any] = _Derivative.apply(function, *inputs)
    return found


def gradients(rules: Rules, saved: Sequence[Tensor], seeds: Sequence[Tensor], wanted: list[bool]) -> list[Any]:
    """Of every input, or None. `saved` has the inputs, and then the outputs."""

    def pull_back(given: Sequence[Tensor]) -> Sequence[Tensor]:
        return rules.gradients(given[: len(wanted)], given[len(wanted) : len(saved)], given[len(saved) :], wanted)

    found = iter(derivative(pull_back, [*saved, *seeds]))
    return [next(found) if want else None for want in wanted]


def tangents_from(rules: Rules, saved: Sequence[Tensor], tangents: Tangents) -> list[Tensor | None]:
    """Of every output."""

    def push_forward(given: Sequence[Any]) -> Tangents:
        return rules.tangents(given[: len(tangents)], given[len(tangents) : len(saved)], given[len(saved) :])

    found = list(derivative(push_forward, [*saved, *tangents]))
    return found + [None] * (len(saved) - len(tangents) - len(found))


def _packed(tensors: Tangents) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _looped(function: Any, info: Any, axes: Sequence[Any], first: object, inputs: Tangents) -> Any:
    """The `vmap` rule of a function whose `first` argument is no tensor."""
    if info.batch_size == 0:
        raise ValueError("vmap over an empty axis has no shapes to go by. Give the call an empty batch instead.")

    def member(index: int) -> Tangents:
        pairs = zip(inputs, axes[1:], strict=True)
        return [own if own is None or axis is None else own.select(axis, index) for own, axis in pairs]

    runs = [function.apply(first, *member(index)) for index in range(info.batch_size)]
    stacked = tuple(None if parts[0] is None else torch.stack(parts) for parts in zip(*runs, strict=True))
    return stacked, tuple(None if own is None else 0 for own in stacked)


class _Operation(torch.autograd.Function):
    @staticmethod
    def forward(rules: Rules, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(rules.outputs(_packed(inputs)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.rules, *tensors = inputs
        ctx.save_for_backward(*tensors, *output)
        ctx.save_for_forward(*tensors, *output)
        ctx.mark_non_differentiable(*output[ctx.rules.result_count :])

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> Any:
        seeds, wanted = seeds[: ctx.rules.result_count], list(ctx.needs_input_grad[1:])
        return None, *gradients(ctx.rules, ctx.saved_tensors, seeds, wanted)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        return tuple(tangents_from(ctx.rules, ctx.saved_tensors, tangents))

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], rules: Rules, *inputs: Tensor) -> Any:
        return _looped(_Operation, info, axes, rules, inputs)


class _WithTangents(torch.autograd.Function):
    """From the inputs and their tangents, to the results' tangents and the outputs. Only results have a gradient."""

    @staticmethod
    def forward(rules: Rules, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        packed = _packed(given)
        outputs, tangents = rules.outputs_and_tangents(packed[: len(given) // 2], packed[len(given) // 2 :])
        return *tangents, *outputs

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.rules, *given = inputs
        ctx.save_for_backward(*given[: len(given) // 2], *output[ctx.rules.result_count :])
        ctx.mark_non_differentiable(*output[2 * ctx.rules.result_count :])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        count, inputs = ctx.rules.result_count, len(ctx.needs_input_grad) // 2
        if any(seed is not None for seed in seeds[:count]):
            raise RuntimeError(NO_SECOND_DERIVATIVES)
        pairs = zip(seeds[count : 2 * count], ctx.saved_tensors[inputs:], strict=False)
        filled = [torch.zeros_like(result) if seed is None else seed for seed, result in pairs]
        wanted = list(ctx.needs_input_grad[1 : 1 + inputs])
        found = gradients(ctx.rules, ctx.saved_tensors, filled, wanted) if any(wanted) else [None] * inputs
        return None, *found, *[None] * inputs

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise RuntimeError(NO_SECOND_DERIVATIVES)

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], rules: Rules, *given: Tensor | None) -> Any:
        inputs, size = len(given) // 2, info.batch_size
        if not size or any(axis is not None for axis in axes[1 : 1 + inputs]):
            return _looped(_WithTangents, info, axes, rules, given)

        def merged(tangent: Tensor | None, axis: int | None) -> Tensor | None:
            if tangent is None:
                return None
            return (tangent.expand(size, *tangent.shape) if axis is None else tangent.movedim(axis, 0)).flatten(0, 1)

        found = _WithTangents.apply(rules, *given[:inputs], *map(merged, given[inputs:], axes[1 + inputs :]))
        tangents = [None if own is None else own.unflatten(0, (size, -1)) for own in found[: rules.result_count]]
        outputs = found[rules.result_count :]
        return (*tangents, *outputs), (*(None if own is None else 0 for own in tangents), *[None] * len(outputs))


class _Derivative(torch.autograd.Function):
    @staticmethod
    def forward(function: Callable[[Sequence[Any]], Sequence[Any]], *inputs: Tensor | None) -> tuple[Any, ...]:
        return tuple(function(_packed(inputs)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> NoReturn:
        raise RuntimeError(NO_SECOND_DERIVATIVES)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise RuntimeError(NO_SECOND_DERIVATIVES)

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], function: object, *inputs: Tensor | None) -> Any:
        return _looped(_Derivative, info, axes, function, inputs)


def one_by_one(function: Callable[[Sequence[Any]], Sequence[Any]], tensors: Tangents) -> list[Any]:
    """`function` of each entry along the first axis of the tensors, stacked."""
    count = max(len(tensor) for tensor in tensors if tensor is not None)
    runs = [function([None if tensor is None else tensor[k] for tensor in tensors]) for k in range(count)]
    if count == 1:
        return [None if own is None else own[None] for own in runs[0]]
    return [None if parts[0] is None else torch.stack(parts) for parts in zip(*runs, strict=True)]
