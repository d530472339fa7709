"""`MLP`: a small tanh network."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from difflab.controllers.bounded import ActionRange, BoundedPolicy
from difflab.controllers.layers import checked_widths, if_plain
from difflab.torch_modes import outside_inference


class MLP(BoundedPolicy):
    """From (batch, observation_size) to (batch, action_size).

    Args:
        hidden: One layer's width, or several.
        action_range: The least and the greatest action. By default, those of the simulator that it first runs with.
    """

    def __init__(
        self,
        observation_size: int,
        action_size: int,
        hidden: int | Sequence[int] = 32,
        *,
        action_range: ActionRange | None = None,
    ) -> None:
        super().__init__()
        self._widths = checked_widths(
            observation_size, *(hidden if isinstance(hidden, Sequence) else [hidden]), action_size
        )
        with outside_inference():
            self.layers = nn.ModuleList(itertools.starmap(nn.Linear, itertools.pairwise(self._widths)))
        self._init_range(action_range)

    def forward(self, observation: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            observation = layer(observation).tanh()
        return self._bounded(last(observation))

    def _action_size(self) -> int:
        return self._widths[-1]

    def _arguments(self) -> list[Any]:
        return [self._widths[0], self._widths[-1], self._widths[1:-1]]

    def _plain_layers(self) -> list[nn.Linear] | None:
        return if_plain(self, _FORWARD, self.layers)


_FORWARD = MLP.forward
