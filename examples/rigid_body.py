"""Teach a robot of jointed rigid bodies to walk."""

import dataclasses

from difflab import cli
from difflab.examples import _robots
from difflab.simulators import RigidBodies


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(_robots.Options):
    truncate: int | None = 512
    """Cut the gradient after every so many steps. Over a whole walk, one chaotic footfall can swamp it."""
    scene: str = "strider"
    """strider, inchworm, or a TOML file."""
    steps: int = 2048
    """The length of the walk."""


class RigidWalk(_robots.Walking):
    def __init__(self, options: Options) -> None:
        super().__init__(options, RigidBodies.from_scene(options.scene), target=1)


if __name__ == "__main__":
    cli.run_script(RigidWalk)
