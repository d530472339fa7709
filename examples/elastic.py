"""Teach a soft robot to walk."""

import dataclasses

from difflab import cli
from difflab.examples import _soft_robots


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(_soft_robots.Options):
    iterations: int = 80
    learning_rate: float = 0.02
    scene: str = "biped"
    """biped, worm, or a TOML file."""
    steps: int = 1024
    """The length of the walk."""


class Elastic(_soft_robots.SoftWalking):
    def __init__(self, options: Options) -> None:
        super().__init__(options, target=0.5)


if __name__ == "__main__":
    cli.run_script(Elastic)
