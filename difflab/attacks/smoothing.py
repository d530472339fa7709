"""A steadier slope through a network's ReLUs, for an attack that must hold in many views.

Each view switches other units on, so the gradients of two views have little in common. Smoothing each switch estimates
the gradient of their mean, from fewer of them. The network's values are unchanged.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from difflab import torch_internals

_WIDTH = 0.25  # of a switch, in standard deviations of its channel. Both 0.17 and 0.35 gave weaker attacks.
_COPYING = torch.nn.functional.relu, torch.relu, Tensor.relu
_IN_PLACE = torch.relu_, Tensor.relu_


class SmoothedRelus(TorchFunctionMode):
    """Within it, the slope of a ReLU on feature maps is a sigmoid in place of a step."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function not in (*_COPYING, *_IN_PLACE) or not args or not _is_smoothed(args[0]):
            return function(*args, **kwargs)
        is_in_place = function in _IN_PLACE or kwargs.get("inplace", any(args[1:]))
        return _SmoothedRelu.apply(args[0], is_in_place)


def _is_smoothed(features: Tensor) -> bool:
    """A checkpointed layer would run again without this mode, and a compiled one has its slopes already."""
    is_plain = not torch.compiler.is_compiling() and not torch_internals.saves_through_hooks()
    return is_plain and torch.is_grad_enabled() and features.requires_grad and features.dim() == 4


class _SmoothedRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, is_in_place: bool) -> Tensor:
        mean = features.mean((2, 3), keepdim=True)
        power = torch.linalg.vector_norm(features, dim=(2, 3), keepdim=True).square() / features[0, 0].numel()
        spread = (power - mean.square()).clamp(min=1e-12).sqrt()
        ctx.save_for_backward((features / (_WIDTH * spread + torch.finfo(features.dtype).tiny)).sigmoid_())
        if not is_in_place:
            return features.relu()
        ctx.mark_dirty(features)
        return features.relu_()

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> Any:
        return seed * ctx.saved_tensors[0], None
