"""`Periodic`: an open-loop gait."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

import difflab as dl
from difflab import arguments
from difflab.controllers.bounded import ActionRange, BoundedPolicy
from difflab.controllers.layers import if_plain
from difflab.interfaces.policies import Plant, Sensors
from difflab.torch_modes import outside_inference


class Periodic(BoundedPolicy):
    """Each action is a Fourier series in time, mapped onto its range, so it repeats every `period` steps.

    `rollout` gives it the sines and then the cosines of the harmonics, in place of the simulator's observation.
    A goal of `goal_size` numbers shifts the series. `action_range` is as for `MLP`.
    """

    def __init__(
        self,
        action_size: int,
        period: int,
        harmonics: int = 3,
        goal_size: int = 0,
        *,
        action_range: ActionRange | None = None,
    ) -> None:
        super().__init__()
        self._clock = dl.Clock(period, arguments.count("harmonics", harmonics))
        inputs = self._clock.size + arguments.count("goal_size", goal_size, least=0)
        arguments.count("The number of weights", inputs * arguments.count("action_size", action_size), most=2**28)
        with outside_inference():
            self.series = nn.Linear(inputs, int(action_size))
        self._init_range(action_range)

    def forward(self, harmonics: Tensor) -> Tensor:
        return self._bounded(self.series(harmonics))

    def _action_size(self) -> int:
        return self.series.out_features

    def _arguments(self) -> list[Any]:
        clock = self._clock
        return [self.series.out_features, clock.period, clock.harmonics, self.series.in_features - clock.size]

    def _observer(self) -> Callable[[dl.State], Tensor]:
        return self._clock.read

    def _sensors(self, plant: Plant) -> Sensors:
        return Sensors.of([self._clock.stage()], self._clock.size)

    def _plain_layers(self) -> list[nn.Linear] | None:
        return if_plain(self, _FORWARD, [self.series])


_FORWARD = Periodic.forward
