"""Teach a four-legged soft robot to walk in 3-D."""

import dataclasses

from difflab import cli
from difflab.examples import _soft_robots


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(_soft_robots.Options):
    iterations: int = 40
    learning_rate: float = 0.02
    scene: str = "quadruped"
    """quadruped, or a TOML file."""
    steps: int = 512
    """The length of the walk."""


class Elastic3D(_soft_robots.SoftWalking):
    def __init__(self, options: Options) -> None:
        super().__init__(options, target=0.3)


if __name__ == "__main__":
    cli.run_script(Elastic3D)
