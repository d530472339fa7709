"""`Actor`, a policy for `ActorCritic`, and the `Normaliser` that keeps its observations' statistics."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from difflab import arguments
from difflab.controllers.bounded import ActionRange, BoundedPolicy
from difflab.controllers.layers import checked_widths
from difflab.quantities import number
from difflab.torch_modes import outside_inference

_LEAST_VARIANCE = 1e-8  # so that rounding in a constant input is not taken for a signal
_FARTHEST, _WILDEST = 10.0, 100.0  # in deviations
_SATURATION_COST = 3e-4


class Normaliser(nn.Module):
    """(x - mean) / deviation, clamped to ±10, by the statistics of all that `update` was given.

    They are buffers, and so are saved. `ActorCritic` updates each one in its policy with what that has received.
    """

    track_running_stats = True
    mean: Tensor
    variance: Tensor
    count: Tensor

    @outside_inference()
    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(arguments.count("size", size)))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / (self.variance + _LEAST_VARIANCE).sqrt()).clamp(-_FARTHEST, _FARTHEST)

    def _tamed(self, samples: Tensor) -> Tensor:
        """A blow-up may take several iterations, and its values on the way must not swamp all others."""
        reach = torch.where(
            (self.variance > _LEAST_VARIANCE**2) & (self.count > 0), _WILDEST * self.variance.sqrt(), math.inf
        )
        return samples.to(self.mean).clamp(self.mean - reach, self.mean + reach)

    @torch.no_grad()
    def update(self, samples: Tensor) -> None:
        """Add (..., size) to the statistics (Chan et al. 1979)."""
        if samples.shape[-1:] != self.mean.shape or not samples.numel() or not samples.isfinite().all():
            raise ValueError(f"A Normaliser({len(self.mean)}) needs some finite rows, not {tuple(samples.shape)}.")
        samples = samples.reshape(-1, len(self.mean)).to(self.mean)
        variance, mean = torch.var_mean(samples, 0, correction=0)
        share, shift = len(samples) / int(self.count.add_(len(samples))), mean - self.mean
        self.variance.lerp_(variance, share).add_(share * (1 - share) * shift**2)
        self.mean.lerp_(mean, share)


def network(inputs: int, hidden: Sequence[int], outputs: int) -> nn.Sequential:
    """Each hidden layer is normalised (Ba et al. 2016), which bounds the slopes that a gradient passes through."""
    widths = checked_widths(inputs, *hidden, outputs)
    layers = [(nn.Linear(a, b), nn.LayerNorm(b), nn.SiLU()) for a, b in itertools.pairwise(widths[:-1])]
    return nn.Sequential(*itertools.chain(*layers), nn.Linear(widths[-2], widths[-1]))


class Actor(BoundedPolicy):
    """From (batch, observation_size), through a `Normaliser`, to (batch, action_size).

    `action_range` is as for `MLP`, and `limit` is short for the range -limit..limit.
    """

    @outside_inference()
    def __init__(
        self,
        observation_size: int,
        action_size: int,
        hidden: int | Sequence[int] = (128, 64),
        limit: float | None = None,
        *,
        action_range: ActionRange | None = None,
    ) -> None:
        super().__init__()
        if limit is not None and action_range is not None:
            raise ValueError("Give limit or action_range, not both.")
        self._hidden = list(hidden) if isinstance(hidden, Sequence) else [hidden]
        self._limit = 1.0 if limit is None else number("limit", limit)
        if not 0 < self._limit < math.inf:
            raise ValueError(f"limit must be positive and finite, not {limit}.")
        self.layers = network(observation_size, self._hidden, action_size)
        self.normaliser = Normaliser(observation_size)
        with torch.no_grad():  # it starts by doing almost nothing
            for weight in self.layers[-1].parameters():
                weight.mul_(0.01)
        self._init_range(action_range if limit is None else (-1, 1))

    def forward(self, observation: Tensor) -> Tensor:
        """`observation` may be an array, and of any precision, as Gymnasium's are."""
        return self._limited(self._bounded(self._drive(observation)))

    def explore(self, observation: Tensor, noise: float) -> tuple[Tensor, Tensor]:
        """An action with normal noise before its tanh, and a small penalty that keeps the tanh from going flat."""
        drive = self._drive(observation)
        action = self._bounded(drive.add(torch.randn_like(drive), alpha=noise))
        if self._is_open:  # towards an infinite bound, nothing goes flat
            drive = drive - drive.relu() * self._open_above + (-drive).relu() * self._open_below
        return self._limited(action), _SATURATION_COST * drive.square().mean(-1)

    def _limited(self, action: Tensor) -> Tensor:
        return action if self._limit == 1 else self._limit * action

    def _drive(self, observation: Tensor) -> Tensor:
        mean = self.normaliser.mean
        observation = torch.as_tensor(observation).to(mean)
        if observation.shape[-1:] != mean.shape:
            raise ValueError(
                f"This Actor takes {len(mean)} numbers, the observation and any goal, not {tuple(observation.shape)}."
            )
        drive: Tensor = self.layers(self.normaliser(observation))
        return drive

    def _plain_layers(self) -> None:
        return None

    def _action_size(self) -> int:
        return cast(nn.Linear, self.layers[-1]).out_features

    def _arguments(self) -> list[Any]:
        return [len(self.normaliser.mean), self._action_size(), list(map(int, self._hidden)), self._limit]
