"""What a policy sees of a robot in place of its state, inside the launch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

import difflab as dl
from difflab.simulators.articulated.model.loading import Model
from difflab.simulators.articulated.model.topology import Tables
from difflab.simulators.articulated.sensing.instrument import Need, Values
from difflab.simulators.articulated.sensing.measurement import instrument_for
from difflab.simulators.articulated.spatial import stage


@stage
def keep_action(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    next.last_action[k] = p.action[k]


class Observation:
    """Of sensors and arrays, by their `names`. With none, it changes nothing.

    Forces depend on the action, and an observation comes before that. So it takes the last one, from the state.
    """

    def __init__(self, m: Model, t: Tables, names: Sequence[str]) -> None:
        self._instrument = instrument_for(m, t, names, moves_mocap=False) if names else None
        self._kept_actions = 0
        if self._instrument is not None and Need.FORCES in self._instrument.needs:
            self._kept_actions = self._instrument.builder.step().action_size

    @staticmethod
    def checked(names: Any) -> tuple[str, ...]:
        if isinstance(names, str) or not isinstance(names, Sequence) or not names:
            raise TypeError(f'observation is a list of names, such as ["qpos", "gyro"], not {names!r}.')
        return tuple(names)

    @property
    def fields(self) -> dict[str, Any]:
        """The defaults of those that it adds to the state."""
        return {"last_action": np.zeros(self._kept_actions)} if self._kept_actions else {}

    def added_to(self, step: dl.Step) -> dl.Step:
        if self._instrument is None:
            return step
        if not self._kept_actions:
            return dl.Step([step], observation=self._instrument.step())
        observation = self._instrument.step(action="now.last_action")
        return dl.Step([step, keep_action.over(self._kept_actions)], observation=observation)

    def derive(self, values: Values) -> dict[str, Tensor]:
        return {} if self._instrument is None else self._instrument.derive(values)
