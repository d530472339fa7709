"""`MLP`: a small tanh network."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from difflab.controllers.layers import checked_widths, if_plain
from difflab.interfaces.policies import StagedPolicy
from difflab.torch_modes import outside_inference


class MLP(StagedPolicy):
    """From (batch, observation_size) to (batch, action_size) in -1..1. `hidden` is one layer's width, or several."""

    def __init__(self, observation_size: int, action_size: int, hidden: int | Sequence[int] = 32) -> None:
        super().__init__()
        self._widths = checked_widths(
            observation_size, *(hidden if isinstance(hidden, Sequence) else [hidden]), action_size
        )
        with outside_inference():
            self.layers = nn.ModuleList(itertools.starmap(nn.Linear, itertools.pairwise(self._widths)))

    def forward(self, observation: Tensor) -> Tensor:
        for layer in self.layers:
            observation = layer(observation).tanh()
        return observation

    def _arguments(self) -> list[Any]:
        return [self._widths[0], self._widths[-1], self._widths[1:-1]]

    def _plain_layers(self) -> list[nn.Linear] | None:
        return if_plain(self, _FORWARD, self.layers)


_FORWARD = MLP.forward
