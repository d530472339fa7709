"""What the examples with legged robots share: measuring a walk, and drawing it."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

import torch
from PIL.Image import Image

import difflab as dl
from difflab.controllers import MLP, Periodic, Walk
from difflab.controllers.tasks import centre_of_mass
from difflab.drawing import bodies, panels
from difflab.experiments import policy_experiment
from difflab.experiments.experiment import Metrics
from difflab.simulators import MassSpring, RigidBodies

Robot = MassSpring | RigidBodies
VIDEO_FRAMES = 140  # at most


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(policy_experiment.Options):
    scene: str
    steps: int
    controller: Literal["mlp", "periodic"] = "mlp"
    """A network that senses the body, or an open-loop gait."""


class Walking(policy_experiment.PolicyExperiment):
    milestones = (20,)  # where the DiffTaichi paper stops
    sim: Robot

    def __init__(self, options: Options, robot: Robot, target: float) -> None:
        check_robot(robot, options.scene)
        policy: torch.nn.Module = MLP(robot.observation_size, robot.action_size, options.hidden)
        if options.controller == "periodic":
            policy = Periodic(robot.action_size, robot.clock_period)
        super().__init__(options, robot, policy, Walk(options.steps))
        self.target = target

    def along(self, path: dl.Trajectory) -> torch.Tensor:
        """The centre of mass's x at each step, in body lengths."""
        return centre_of_mass(self.sim, path.x)[:, 0, 0] / self.sim.width

    def measure(self) -> Metrics:
        along = self.along(self.shown())
        return {
            "body_lengths": float(along[-1] - along[0]),
            "body_lengths_in_second_half": float(along[-1] - along[len(along) // 2]),
            "body_lengths_from_unseen_starts": -self.trainer.evaluate(8) / self.sim.width,
        }

    def verdict(self, before: Metrics, after: Metrics) -> tuple[bool, str]:
        whole, late = after["body_lengths"], after["body_lengths_in_second_half"]
        untrained, early = before["body_lengths"], after.get("after_20_iterations")
        sentence = (
            f"Walked {whole:.2f} body lengths (target: {self.target:g}, and twice the untrained {untrained:z.2f}), "
            f"{late:.2f} of them in the second half (target: a third)."
            + (f" After 20 iterations: {early['body_lengths']:.2f}." if early else "")
        )
        return whole >= max(self.target, 2 * untrained) and late >= whole / 3, sentence

    def picture(self) -> Image:
        path = self.shown()
        along = self.along(path)
        return panels.captioned(motion(self.sim, path).picture(), f"{along[-1] - along[0]:.2f} body lengths")

    def frames(self) -> Iterator[Image]:
        return motion(self.sim, self.shown()).frames()


def check_robot(robot: Robot, scene: str) -> None:
    if not robot.action_size or not robot.width > 0:
        raise ValueError(f"{scene}: a robot needs springs to move with, and some width along x. Add them.")


def video_steps(steps: int) -> torch.Tensor:
    """The steps that are drawn: evenly spaced, and ending with the last."""
    return torch.arange(steps, -1, -(1 + steps // VIDEO_FRAMES)).flip(0)


def motion(robot: Robot, path: dl.Trajectory) -> bodies.Motion:
    """The first environment of a trajectory that kept every step."""
    steps = video_steps(len(path) - 1)
    arrays = {"x": path.x[steps, 0], "actions": path.actions[(steps - 1).clamp(min=0), 0], "springs": robot.springs}
    if isinstance(robot, RigidBodies):
        half_size, radius = robot._outline(robot.parameter_values())
        arrays |= {"angle": path.angle[steps, 0], "half_size": half_size[0], "radius": radius[0]}
        arrays |= {name: getattr(robot, name) for name in ("layer", "spring_anchors", "joints", "joint_anchors")}
    given: dict[str, Any] = {name: array.detach().cpu().numpy() for name, array in arrays.items()}
    kind = bodies.RigidMotion if isinstance(robot, RigidBodies) else bodies.SpringMotion
    return kind(**given, ground=None if robot.ground is None else float(robot.ground), length=robot.width)
