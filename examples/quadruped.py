"""Teach a four-legged robot to follow commands, and judge it in MuJoCo while it is pushed."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL.Image import Image
from torch import Tensor

import difflab as dl
from difflab import cli
from difflab.controllers import Actor, ActorCritic, Trot, saving
from difflab.drawing import film
from difflab.examples._legged_plant import play
from difflab.experiments import experiment
from difflab.experiments.experiment import Metrics
from difflab.simulators import Legged

SPEEDS, TURNS = (0, 1 / 3, 2 / 3, 1), (-0.6, 0, 0.6)  # each pair is an episode of the test, in m/s and rad/s
TEST_SECONDS, FILM_SECONDS = 8, 6
SPEED_ERROR, TURN_ERROR, LIFT = 0.1, 0.15, 0.1  # the targets. The last is a share of the robot's height.
FLIGHT = 0.2  # the target for the share of the time in which a foot has no contact
STEP = 0.02  # seconds between two actions
_SECOND = round(1 / STEP)  # steps


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    model: Path | None = None
    """An MJCF or URDF file of a legged robot with motors or position servos. By default, a plain one."""
    keyframe: str | None = None
    """The name of one in which it stands. By default the first. With none, it bends its legs."""
    iterations: int = 400
    """The most optimiser steps to take."""
    learning_rate: float = 0.002
    """The optimiser's step size."""
    batch: int = 64
    """The environments that run side by side."""
    horizon: int = 12
    """The steps that one gradient passes through."""

    def __post_init__(self) -> None:
        """A run resumes from any folder."""
        vars(self)["model"] = self.model and Path(self.model).expanduser().absolute()


class Quadruped(experiment.Experiment):
    outputs = (saving.FILE,)
    clip, decay, is_noisy, splits_batch, frame_rate = 1.0, 0.05, True, True, 25

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        path = options.model or Path(__file__).parent / "data" / "quadruped.xml"
        self.sim, self.task = Legged(path, keyframe=options.keyframe, dt=STEP), Trot()
        self.plant = Legged.mujoco_model(path, options.keyframe)
        inputs = self.sim.observation_size + self.task.goal_size
        self.policy = Actor(inputs, self.sim.action_size, hidden=(128, 128), action_range=self.sim.action_range())
        self.trainer = ActorCritic(
            self.sim,
            self.policy,
            self.task,
            batch=options.batch,
            horizon=options.horizon,
            discount=0.95,
            noise=(0.08, 0.03),
            critic_updates=4,
            parameters=self.sim.draw_parameters,
            seed=options.seed,
            distributed=True,
        )

    def optimiser(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.policy.parameters(), self.learning_rate, (0.8, 0.99), fused=True)

    def loss(self, generator: torch.Generator) -> Iterator[Tensor]:
        return self.trainer.losses(generator)

    def companion(self) -> ActorCritic:
        return self.trainer

    def measure(self) -> Metrics:
        """Each error is the mean over all seconds but the first, of that second's mean velocity."""
        commands = torch.tensor([(speed, 0, turn) for speed in SPEEDS for turn in TURNS], device="cpu").double()
        goals = self.task.goal_for(self.sim, commands.expand(TEST_SECONDS * _SECOND, -1, -1))
        run = play(self.sim, self.plant, self.policy, goals, self.seed)
        errors = torch.unflatten(run["trunk"][_SECOND:, :, [0, 1, 5]], 0, (-1, _SECOND)).mean(1) - commands
        heights = torch.unflatten(run["heights"][_SECOND:], 0, (-1, _SECOND))
        return {
            "speed_error": float(errors[..., :2].norm(dim=2).mean()),
            "turn_error": float(errors[..., 2].abs().mean()),
            "least_foot_lift": float((heights.amax(1) - heights.amin(1)).mean(0).min()),
            "least_foot_flight": float((run["forces"][_SECOND:] == 0).double().mean(0).min()),
            "falls": int(self.sim.has_fallen(run["qpos"]).any(0).sum()),
        }

    def verdict(self, before: Metrics, after: Metrics) -> tuple[bool, str]:
        lift = LIFT * self.sim.height
        follows = after["speed_error"] <= SPEED_ERROR and after["turn_error"] <= TURN_ERROR
        steps = after["least_foot_lift"] >= lift and after["least_foot_flight"] >= FLIGHT
        return follows and steps and not after["falls"], (
            f"In MuJoCo, with pushes, it is {after['speed_error']:.3f} m/s (target: {SPEED_ERROR}) and "
            f"{after['turn_error']:.3f} rad/s ({TURN_ERROR}) from its commands. Every foot lifts by "
            f"{100 * after['least_foot_lift']:.1f} cm ({100 * lift:.1f}), and is off the floor for "
            f"{after['least_foot_flight']:.0%} of the time ({FLIGHT:.0%}). It fell in {after['falls']} of "
            f"{len(SPEEDS) * len(TURNS)} episodes."
        )

    def save(self, folder: Path) -> None:
        saving.save_policy(self.policy, folder / saving.FILE)

    def shown(self) -> dl.Trajectory:
        """What MuJoCo simulates: it speeds up, and then turns."""
        seconds = STEP * torch.arange(FILM_SECONDS * _SECOND, device="cpu").double()[:, None]
        commands = torch.stack([(seconds / 2).clamp(max=1), 0 * seconds, 0.6 * (seconds > 3)], 2)
        run = play(self.sim, self.plant, self.policy, self.task.goal_for(self.sim, commands), self.seed)
        fields = {name: run[name].to(self.sim.device, self.sim.dtype) for name in ("qpos", "qvel")}
        return dl.Trajectory(fields, range(len(seconds)), torch.empty(0), None)

    def picture(self) -> Image:
        *_, last = film.frames(self.sim, self.shown(), most=2)
        return last

    def frames(self) -> Iterator[Image]:
        return film.frames(self.sim, self.shown(), most=FILM_SECONDS * self.frame_rate)


if __name__ == "__main__":
    cli.run_script(Quadruped)
