"""Train a network to work paddles in still water until a CNN sees something else.

The gradient runs from the classifier, through the renderer and the water, to the controller's weights.
"""

import dataclasses

import torch

import difflab as dl
from difflab import cli
from difflab.controllers import MLP
from difflab.examples import CAT
from difflab.experiments import attack
from difflab.experiments.experiment import Metrics
from difflab.optimisation import held_out
from difflab.simulators import Water
from difflab.vision.ripples import Ripples

FAINT_SLOPE = 0.01  # root mean square; the trained waves have about ten times this
TRIALS = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(attack.Options):
    iterations: int = 300
    learning_rate: float = 0.003
    confidence: float = 0.99
    """The probability of the target to reach, from flat water."""
    paddles: int = 144
    """How many paddles stand in the pool."""


class WaterPaddles(attack.Attack):
    def __init__(self, options: Options) -> None:
        water = Water(attack.SIZE, courant=options.courant, damping=0.004, paddles=options.paddles)
        super().__init__(options, CAT)
        self.water, self.ripples = water, Ripples(attack.SIZE, shortest=9)
        self.policy = MLP(water.observation_size, water.action_size, hidden=64)
        with torch.no_grad():
            for weight in self.policy.layers[-1].parameters():
                weight.mul_(0.2)  # so that the first waves are gentle

    def start(self, generator: torch.Generator | None = None) -> dl.State:
        if generator is None:
            return self.water.initial_state()
        faint = self.ripples.random(1, FAINT_SLOPE, generator)
        return self.water.initial_state(height=torch.cat([torch.zeros_like(faint), faint]))

    def run(self, state: dl.State, steps: int, every: int) -> dl.Trajectory:
        return dl.rollout(self.water, state, steps, policy=self.policy, every=every, checkpoint=None)

    def measure(self) -> Metrics:
        unseen = self.water.initial_state(height=self.ripples.random(TRIALS, FAINT_SLOPE, held_out(self.seed)))
        trials = map(self.judge, self.run(unseen, self.steps, self.steps).height[-1].split(1))
        return {**super().measure(), "lowest_confidence_from_unseen_ripples": min(trials)}

    def verdict(self, before: Metrics, after: Metrics) -> tuple[bool, str]:
        reached, sentence = super().verdict(before, after)
        lowest = after["lowest_confidence_from_unseen_ripples"]
        return (reached and lowest > 0.5, f"{sentence} From {TRIALS} unseen faint starts: at least {lowest:.2%}.")


if __name__ == "__main__":
    cli.run_script(WaterPaddles)
