"""Find ripples over a photo that make a CNN see something else.

The gradient runs from the classifier, through the renderer and every step of the water, to its first surface.
`difflab.attacks.water_attack` does the same for a batch of photos.
"""

import dataclasses

from difflab import cli
from difflab.attacks.waves import FreeWaves
from difflab.examples import CAT
from difflab.experiments import attack
from difflab.simulators import Water


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(attack.StillOptions):
    iterations: int = 300
    learning_rate: float = 0.015


class WaterAttack(attack.StillAttack):
    def __init__(self, options: Options) -> None:
        water = Water(attack.SIZE, courant=options.courant, device=options.device)
        super().__init__(options, water, CAT)
        waves = FreeWaves(water, self.limits, photos=1, seed=options.seed)
        self.amplitudes = waves.amplitudes
        self.aim(waves, options.steps, is_robust=options.robust)


if __name__ == "__main__":
    cli.run_script(WaterAttack)
