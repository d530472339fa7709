"""Clips in torch what a step passes back, where a step is more than one launch. A launch clips by itself."""

import math
from typing import Any

import torch
from torch import Tensor

from difflab.program.state import State, fields_of, make_state
from difflab.runtime.second_order_plan import CLIPPED
from difflab.simulation.job import Fields, Settings, Stepper
from difflab.torch_internals import is_in_forward_mode
from difflab.torch_ops.transforms import without_derivative


def with_clipping(stepper: Stepper, settings: Settings) -> Stepper:
    return stepper if settings.clipping == "none" else _ClippingStepper(stepper, settings)


class _ClippingStepper(Stepper):
    """Scales g, the gradient of one environment's state and action before a step, by min(1, bound / |g|).

    The bound is the lesser of `largest_norm` and `over_median` times the median of the batch's |g| that are not zero.
    """

    def __init__(self, inner: Stepper, settings: Settings) -> None:
        self._inner, self._bounds = inner, (settings.largest_norm, settings.over_median)
        self.bytes_per_step, self.calls_simulator = inner.bytes_per_step, inner.calls_simulator

    def step(self, state: State, action: Tensor) -> Fields:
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
        if not action.requires_grad and not is_in_forward_mode():  # or the step would compute a gradient for it
            ctx.mark_non_differentiable(output[0])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> Any:
        """Only gradients are clipped."""
        return tuple(tangent.view_as(tangent) for tangent in tangents)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (largest, over_median), batch = ctx.bounds, len(gradients[0])
        joined = torch.cat([g.reshape(batch, math.prod(g.shape[1:])) for g in gradients], 1)
        norms = torch.linalg.vector_norm(joined, dim=1, dtype=torch.float64)  # whose squares do not overflow
        norms = norms.masked_fill(norms == 0, math.nan)
        bound = largest if over_median == math.inf else (over_median * norms.nanmedian()).clamp(max=largest)
        scale = (bound / norms).clamp(max=1).nan_to_num(1).to(joined.dtype)
        return None, *without_derivative([g * scale.view(-1, *[1] * (g.dim() - 1)) for g in gradients], CLIPPED)
