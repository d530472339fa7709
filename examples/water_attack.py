"""Find ripples over a photo that make a CNN see something else.

The gradient runs from the classifier, through the renderer and every step of the water, to its first surface.
`difflab.attacks.water_attack` does the same for a batch of photos.
"""

import dataclasses

import torch
from torch import nn

import difflab as dl
from difflab import cli
from difflab.attacks.objective import first_amplitudes, ripples_within
from difflab.examples import CAT
from difflab.experiments import attack
from difflab.simulators import Water


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(attack.Options):
    iterations: int = 300
    learning_rate: float = 0.015


class WaterAttack(attack.Attack):
    is_linear = True

    def __init__(self, options: Options) -> None:
        water = Water(attack.SIZE, courant=options.courant)
        super().__init__(options, CAT)
        self.water, self.ripples = water, ripples_within(self.limits)
        self.amplitudes = nn.Parameter(first_amplitudes(self.ripples))

    def start(self, generator: torch.Generator | None = None) -> dl.State:
        return self.water.initial_state(height=self.ripples(self.amplitudes))

    def run(self, state: dl.State, steps: int, every: int) -> dl.Trajectory:
        return dl.rollout(self.water, state, steps, every=every)


if __name__ == "__main__":
    cli.run_script(WaterAttack)
