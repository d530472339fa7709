"""Teach a soft robot to wade through liquid in 3-D. Each pushes the other."""

import dataclasses

from difflab import cli
from difflab.examples import _soft_robots


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(_soft_robots.Options):
    iterations: int = 40
    learning_rate: float = 0.02
    scene: str = "wader"
    """wader, or a TOML file."""
    steps: int = 512
    """The length of the walk."""


class Liquid(_soft_robots.SoftWalking):
    def __init__(self, options: Options) -> None:
        super().__init__(options, target=0.2)


if __name__ == "__main__":
    cli.run_script(Liquid)
