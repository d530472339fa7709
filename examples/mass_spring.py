"""Teach a robot of springs to walk."""

import dataclasses

from difflab import cli
from difflab.examples import _robots
from difflab.simulators import MassSpring


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(_robots.Options):
    learning_rate: float = 0.007
    batch: int = 4
    """Episodes in each iteration."""
    truncate: int | None = 171
    """Cut the gradient after every so many steps. Over a whole walk, one chaotic footfall can swamp it."""
    scene: str = "walker"
    """walker, crawler, wheel, quadruped, or a TOML file."""
    steps: int = 682
    """The length of the walk."""


class SpringWalk(_robots.Walking):
    def __init__(self, options: Options) -> None:
        robot = MassSpring.from_scene(options.scene)
        super().__init__(options, robot, target=1.5 if options.scene == "walker" else 1)


if __name__ == "__main__":
    cli.run_script(SpringWalk)
