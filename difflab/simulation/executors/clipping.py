"""Clips what each step passes back where a step is more than a launch, which would clip by itself."""

import math
from typing import Any

import torch
from torch import Tensor

from difflab.program.state import State, fields_of, make_state
from difflab.simulation.executors.executors import Executor, Settings


class ClippingExecutor(Executor):
    """Scales g, the gradient of one environment's state and action before a step, by min(1, bound / |g|).

    The bound is the lesser of `largest_norm` and `over_median` times the median of the batch's |g| that are not zero.
    """

    longest_launch = 1

    def __init__(self, inner: Executor, settings: Settings) -> None:
        self._inner, self.bytes_per_step = inner, inner.bytes_per_step
        self._bounds = settings.largest_norm, settings.over_median

    def advance(self, state: State, actions: Tensor, every: int) -> dict[str, Tensor]:
        return {name: found.unsqueeze(0) for name, found in self.step(state, actions[0]).items()}

    def step(self, state: State, action: Tensor) -> dict[str, Tensor]:
        fields = fields_of(state)
        names = [name for name, field in fields.items() if field.requires_grad]
        if names or action.requires_grad:
            action, *clipped = _Clip.apply(self._bounds, action, *(fields[name] for name in names))
            state = make_state(fields | dict(zip(names, clipped, strict=True)), state.clock)
        return self._inner.step(state, action)


class _Clip(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(bounds: tuple[float, float], *tensors: Tensor) -> Any:
        return tuple(tensor.view_as(tensor) for tensor in tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.bounds, action = inputs[:2]
        if not action.requires_grad:  # or the step would compute a gradient for it
            ctx.mark_non_differentiable(output[0])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (largest, over_median), batch = ctx.bounds, len(gradients[0])
        joined = torch.cat([g.reshape(batch, math.prod(g.shape[1:])) for g in gradients], 1)
        norms = torch.linalg.vector_norm(joined, dim=1, dtype=torch.float64)  # whose squares do not overflow
        norms = norms.masked_fill(norms == 0, math.nan)
        bound = largest if over_median == math.inf else (over_median * norms.nanmedian()).clamp(max=largest)
        scale = (bound / norms).clamp(max=1).nan_to_num(1).to(joined.dtype)
        return None, *(g * scale.view(-1, *[1] * (g.dim() - 1)) for g in gradients)
