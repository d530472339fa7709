"""Find ripples over a photo that make a CNN see something else.

The gradient runs from the classifier, through the renderer and every step of the water, to its first surface.
"""

import dataclasses

import torch
from torch import nn

import difflab as dl
from difflab import cli
from difflab.examples import CAT
from difflab.experiments import attack
from difflab.simulators import Water
from difflab.vision.ripples import Ripples


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(attack.Options):
    iterations: int = 300
    learning_rate: float = 0.015


class WaterAttack(attack.Attack):
    def __init__(self, options: Options) -> None:
        water = Water(attack.SIZE, courant=options.courant)
        super().__init__(options, CAT)
        self.water, self.ripples = water, Ripples(attack.SIZE, shortest=9)
        self.amplitudes = nn.Parameter(0.01 * torch.randn(*self.ripples.shape))

    def start(self, generator: torch.Generator | None = None) -> dl.State:
        return self.water.initial_state(height=self.ripples(self.amplitudes))

    def run(self, state: dl.State, steps: int, every: int) -> dl.Trajectory:
        return dl.rollout(self.water, state, steps, every=every)


if __name__ == "__main__":
    cli.run_script(WaterAttack)
