"""`dl.Operation`: many steps at once, with an adjoint of their own."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from difflab import torch_internals


class Operation:
    """A quicker way to what a simulator's stages compute. Subclass it, and pass one as `Step(operation=)`.

    `now` has the state's fields, (batch, ...). `p` has the options, `dt`, the first step's `clock`, each parameter with
    a leading axis of 1 or the batch, and `action`, (steps, batch, action_size). Neither may be edited.
    The stages still run for `executor="stepped"` and restarted states, and may run with a policy. If it has a
    `backward` of its own, they also run for tangents, unless it has `tangents`, and for second derivatives.
    """

    is_linear = False  # in the state and the actions. Second derivatives by those alone then need no stages.

    def longest(self, now: Any) -> int:
        """The most steps to take in one call. 0 leaves this rollout to the stages."""
        return 1024

    def forward(self, now: Any, p: Any, every: int) -> Mapping[str, Tensor]:
        """Each field after every `every`-th step, (steps // every, batch, ...). `every` divides the steps."""
        raise NotImplementedError

    def tangents(self, now: Any, p: Any, every: int, tangents: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Of what `forward` gives, from those of some inputs, such as "now.x" or "p.action"."""
        raise NotImplementedError

    def backward(
        self, now: Any, p: Any, every: int, seeds: Mapping[str, Tensor], wanted: Collection[str]
    ) -> Mapping[str, Tensor]:
        """The gradient of each `wanted` input, such as "now.x" or "p.action", from those of what `forward` gave.

        By default `forward` runs again, under autograd.
        """
        frames, leaves = {"now": copy.copy(now), "p": copy.copy(p)}, {}
        with torch_internals.autograd_inside_op():
            for name in {*wanted, *(f"now.{field}" for field in seeds)}:
                frame, _, field = name.partition(".")
                leaves[name] = getattr(frames[frame], field).detach().requires_grad_()
                setattr(frames[frame], field, leaves[name])
            found = self.forward(frames["now"], frames["p"], every)
            reached = [name for name in seeds if found[name].requires_grad]
            if not reached:
                raise RuntimeError(f"Autograd cannot follow {type(self).__name__}.forward. Give it a backward method.")
            outputs, weights = [found[name] for name in reached], [seeds[name] for name in reached]
            gradients = torch.autograd.grad(outputs, [leaves[name] for name in wanted], weights, materialize_grads=True)
        return dict(zip(wanted, gradients, strict=True))
