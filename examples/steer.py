"""Train one policy to walk left, walk right or stand, on a command that changes mid-run."""

import dataclasses
from collections.abc import Iterator

import torch
from PIL.Image import Image
from torch import Tensor

from difflab import cli
from difflab.controllers import MLP, Steer
from difflab.controllers.tasks import centre_of_mass
from difflab.drawing import panels, plots
from difflab.examples import _robots
from difflab.experiments import policy_experiment
from difflab.experiments.experiment import Metrics
from difflab.simulators import MassSpring

STRIDES = 6  # in an episode
WORDS = {-1: "← walk left", 0: "stand", 1: "walk right →"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(policy_experiment.Options):
    iterations: int = 250
    learning_rate: float = 0.005
    batch: int = 6
    """Episodes in each iteration."""
    scene: str = "walker"
    """A robot of springs: walker, crawler, wheel, quadruped, or a TOML file."""
    speed: float = 0.4
    """The commanded speed, in body lengths a second."""


class Steering(policy_experiment.PolicyExperiment):
    sim: MassSpring
    task: Steer

    def __init__(self, options: Options) -> None:
        robot = MassSpring.from_scene(options.scene)
        _robots.check_robot(robot, options.scene)
        task = Steer(STRIDES * robot.clock_period, speed=options.speed * robot.width, interval=robot.clock_period)
        policy = MLP(robot.observation_size + task.goal_size, robot.action_size, options.hidden)
        super().__init__(options, robot, policy, task)

    def shown_goal(self) -> Tensor:
        """Twice as long as any episode of the training."""
        commands = torch.tensor([1.0, 0.0, -1.0, 1.0], device=self.device)
        return commands.repeat_interleave(self.task.steps // 2)[:, None, None]

    def measure(self) -> Metrics:
        return {"error": self.trainer.evaluate()}

    def verdict(self, before: Metrics, after: Metrics) -> tuple[bool, str]:
        return policy_experiment.fell_fivefold("the error of the velocity, as a share of the speed,", before, after)

    def picture(self) -> Image:
        along = centre_of_mass(self.sim, self.shown().x[:, 0])[:, :1]
        asked = self.task.speed * self.sim.dt * self.shown_goal()[:, 0].cumsum(0)
        curves = asked / self.sim.width, (along[1:] - along[0]) / self.sim.width
        return plots.curves("right, stand, left, right (dashed: commanded)", "step", "body lengths", *curves)

    def frames(self) -> Iterator[Image]:
        commands = self.shown_goal().flatten()
        steps = (_robots.video_steps(len(commands)) - 1).clamp(min=0)
        for picture, step in zip(_robots.motion(self.sim, self.shown()).frames(), steps, strict=True):
            yield panels.captioned(picture, WORDS[int(commands[step])])


if __name__ == "__main__":
    cli.run_script(Steering)
