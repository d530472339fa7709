"""`MLP`: a small tanh network."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from difflab import arguments
from difflab.controllers.layers import dense_control, runs_as_written
from difflab.engine.autograd.modes import outside_inference
from difflab.engine.model.control import Control, Plant, StagedPolicy


class MLP(StagedPolicy):
    """From (batch, observation_size) to (batch, action_size) in -1..1. `hidden` is one layer's width, or several.

    `rollout` runs it inside the simulator's own kernel, unless it or a layer has hooks or a changed call, or the
    observation is not stages.
    """

    def __init__(self, observation_size: int, action_size: int, hidden: int | Sequence[int] = 32) -> None:
        super().__init__()
        widths = [observation_size, *(hidden if isinstance(hidden, Sequence) else [hidden]), action_size]
        self._widths = [arguments.count("A layer's width", width) for width in widths]
        arguments.count("The number of weights", sum(a * b for a, b in itertools.pairwise(self._widths)), most=2**28)
        with outside_inference():
            self.layers = nn.ModuleList(itertools.starmap(nn.Linear, itertools.pairwise(self._widths)))

    def forward(self, observation: Tensor) -> Tensor:
        for layer in self.layers:
            observation = layer(observation).tanh()
        return observation

    def _arguments(self) -> list[Any]:
        return [self._widths[0], self._widths[-1], self._widths[1:-1]]

    def _is_plain(self) -> bool:
        return runs_as_written(self, _FORWARD, list(self.layers))

    def _control(self, plant: Plant, goal_size: int) -> Control | None:
        layers: list[Any] = list(self.layers)
        return None if plant.sensors is None else dense_control(plant, plant.sensors, goal_size, layers)


_FORWARD = MLP.forward
