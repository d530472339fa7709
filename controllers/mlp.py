"""`MLP`: a small tanh network."""

import itertools
from collections.abc import Sequence

from torch import Tensor, nn

from difflab import arguments


class MLP(nn.Module):
    """From (batch, observation_size) to (batch, action_size) in -1..1. `hidden` is one layer's width, or several."""

    def __init__(self, observation_size: int, action_size: int, hidden: int | Sequence[int] = 32) -> None:
        super().__init__()
        widths = [observation_size, *(hidden if isinstance(hidden, Sequence) else [hidden]), action_size]
        widths = [arguments.count("A layer's width", width) for width in widths]
        self.layers = nn.ModuleList(itertools.starmap(nn.Linear, itertools.pairwise(widths)))

    def forward(self, observation: Tensor) -> Tensor:
        for layer in self.layers:
            observation = layer(observation).tanh()
        return observation
