"""Train a network to work paddles in still water until a CNN sees something else.

The gradient runs from the classifier, through the renderer and the water, to the controller's weights.
"""

import dataclasses

import torch

from difflab import cli
from difflab.attacks.waves import DrivenWaves
from difflab.controllers import MLP
from difflab.examples import CAT
from difflab.experiments import attack
from difflab.experiments.experiment import Metrics
from difflab.optimisation import held_out
from difflab.simulators import Water

FAINT_SLOPE = 0.01  # root mean square; the trained waves have about ten times this
TRIALS = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(attack.StillOptions):
    iterations: int = 300
    learning_rate: float = 0.003
    confidence: float = 0.99
    """The probability of the target to reach, from flat water."""
    paddles: int = 144
    """How many paddles stand in the pool."""


class WaterPaddles(attack.StillAttack):
    def __init__(self, options: Options) -> None:
        water = Water(
            attack.SIZE, courant=options.courant, damping=0.004, paddles=options.paddles, device=options.device
        )
        super().__init__(options, water, CAT)
        self.policy = MLP(water.observation_size, water.action_size, hidden=64).to(self.device)
        with torch.no_grad():
            for weight in self.policy.layers[-1].parameters():
                weight.mul_(0.2)  # so that the first waves are gentle
        self.aim(DrivenWaves(water, self.limits, self.policy, FAINT_SLOPE), options.steps, is_robust=options.robust)

    def measure(self) -> Metrics:
        generator = held_out(self.seed)
        unseen = [self.clip_from(start) for _ in range(TRIALS) for start in self.waves.other_starts(generator)]
        lowest = self.search.judge(torch.cat(unseen)).confidence.min()
        return {**super().measure(), "lowest_confidence_from_unseen_ripples": float(lowest)}

    def verdict(self, before: Metrics, after: Metrics) -> tuple[bool, str]:
        reached, sentence = super().verdict(before, after)
        lowest = after["lowest_confidence_from_unseen_ripples"]
        return (reached and lowest > 0.5, f"{sentence} From {TRIALS} unseen faint starts: at least {lowest:.2%}.")


if __name__ == "__main__":
    cli.run_script(WaterPaddles)
