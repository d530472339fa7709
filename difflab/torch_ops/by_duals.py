"""Tangents, and those of gradients, for an operation that is torch code around other operations."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from difflab import torch_internals
from difflab.torch_modes import recordable, tangent_or_zeros
from difflab.torch_ops import bridge
from difflab.torch_ops.transforms import Direction, Tangents

Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def results_and_tangents_of(
    function: Function, inputs: Sequence[Tensor], tangents: Tangents
) -> tuple[list[Tensor], Tangents]:
    with torch.inference_mode(False), torch_internals.forward_mode_inside_op(), torch.no_grad():
        results = function([_dual(recordable(own).detach(), new) for own, new in zip(inputs, tangents, strict=True)])
        return [result.detach().contiguous() for result in results], _tangents(results)


def gradient_tangents_of(
    function: Function, inputs: Sequence[Tensor], seeds: Tangents, wanted: Sequence[bool], direction: Direction
) -> tuple[Tangents, list[Tensor]]:
    """As `Primitive.gradient_tangents`, by a backward pass on dual tensors."""
    with torch_internals.autograd_inside_op(), torch_internals.forward_mode_inside_op(), bridge.tangents_recorded():
        leaves = [recordable(own).detach().requires_grad_(want) for own, want in zip(inputs, wanted, strict=True)]
        results = function(list(map(_dual, leaves, direction.inputs)))
        sources, reached, weights = [leaf for leaf in leaves if leaf.requires_grad], [], []
        for result, seed, tangent in zip(results, seeds, direction.seeds, strict=True):
            if result.requires_grad and (seed is not None or tangent is not None):
                reached.append(result)
                weights.append(_dual(torch.zeros_like(result.detach()) if seed is None else seed.detach(), tangent))
        found: Tangents = [None] * len(sources)
        if reached:
            with torch.autograd.set_multithreading_enabled(False):  # a checkpoint must still see `tangents_recorded`
                found = torch.autograd.grad(reached, sources, weights, allow_unused=True)
        pairs = zip(found, sources, strict=True)
        pulled = [torch.zeros_like(leaf) if own is None else tangent_or_zeros(own) for own, leaf in pairs]
        return _tangents(results), pulled


def _dual(value: Tensor, tangent: Tensor | None) -> Tensor:
    return value if tangent is None else forward_ad.make_dual(value.contiguous(), recordable(tangent).detach())


def _tangents(results: Sequence[Tensor]) -> Tangents:
    return [tangent_or_zeros(own) if own.is_floating_point() else None for own in results]
