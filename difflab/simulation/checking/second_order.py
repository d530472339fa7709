"""Turns a function into its gradient, whose own derivatives are then checked like any first ones."""

import torch
from torch import Tensor

from difflab.simulation.checking.differences import Evaluate, Values, random_like, scale_of


def gradient_of(evaluate: Evaluate, values: Values) -> Evaluate:
    """Of a random loss, which is quadratic in the outputs so that their seeds vary too."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        centres = list(evaluate(values))
    seeds = [random_like(centre, generator) for centre in centres]
    sizes = [float(centre.square().mean().sqrt().nan_to_num()) or 1.0 for centre in centres]
    scales = [scale_of(value) for value in values.values()]  # so that no input's units hide another

    def gradients(moved: Values) -> list[Tensor]:
        leaves = {name: own if own.requires_grad else own.clone().requires_grad_() for name, own in moved.items()}
        keeps_graph = any(value.requires_grad for value in moved.values())
        with torch.enable_grad():
            terms = zip(evaluate(leaves), seeds, centres, sizes, strict=True)
            parts = [(seed * (own + (own - centre).square() / size)).sum() for own, seed, centre, size in terms]
            loss = torch.stack(parts).sum()
            if not loss.requires_grad:
                return [torch.zeros_like(value) for value in moved.values()]
            found = torch.autograd.grad(loss, list(leaves.values()), create_graph=keeps_graph, materialize_grads=True)
        return [scale * gradient for scale, gradient in zip(scales, found, strict=True)]

    return gradients
