"""Fit a double pendulum's masses, lengths and friction to recordings of a real one.

The clips are by Kaheman, Fasel, Bramburger, Strom, Kutz and Brunton (2022): see data/CREDITS.txt. Motion alone does not
fix every value. Doubling all masses and frictions changes nothing, for one. So the fit is one of many that move alike.
"""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn

import difflab as dl
from difflab import cli
from difflab.drawing import film, plots
from difflab.experiments import experiment
from difflab.simulators import Articulated

DATA = Path(__file__).parent / "data"
TARGET = 0.30  # degrees
SCALES, CORRECTION = (1, 1, 1, 1, 20, 20), 10  # of the unknowns, so that the loss feels them about equally
STRIDE = 8  # samples to a step of the fit. Runge-Kutta is still accurate at that.
PIECE = 12  # steps. So short a piece cannot get out of phase, which leads the fit into the right valley.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    iterations: int = 12
    learning_rate: float = 1.0


class FitPendulum(experiment.Experiment):
    outputs = ("model.xml",)
    clips: Tensor

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.robot = Articulated(DATA / "pendulum.xml", dtype=torch.float64)
        self.coarse = Articulated(DATA / "pendulum.xml", timestep=STRIDE * self.robot.dt, dtype=torch.float64)
        clips = torch.tensor(np.load(DATA / "double_pendulum.npz")["state"]).double().transpose(0, 1)
        clips[..., 1::2] -= clips[..., 0::2]  # the second hinge's angle is from the first arm
        self.register_buffer("clips", clips, persistent=False)  # (samples, clips, qpos and qvel)
        self.logarithms = nn.Parameter(torch.zeros(6, 2, dtype=torch.float64))  # of factors on the first guess
        # The recorded rates are noisy, which would bias the fit. So each fitted clip's first rates may be corrected.
        self.corrections = nn.Parameter(torch.zeros_like(clips[0, 0::2, 2:]))

    def estimates(self) -> dict[str, Tensor]:
        robot, factors = self.robot, (self.logarithms * self.logarithms.new_tensor(SCALES)[:, None]).exp()
        mass, inertia, centre, length, damping, friction = nn.functional.pad(factors, (1, 0), value=1)[
            ..., None
        ]  # after the world
        return {
            "body_mass": robot.body_mass * mass[:, 0],
            "body_inertia": robot.body_inertia * inertia,
            "body_ipos": robot.body_ipos * centre,
            "body_pos": robot.body_pos * length,
            "geom_pos": robot.geom_pos * torch.where(robot.geom_pos > 0, length[2], 1),  # only for the film
            "geom_size": robot.geom_size * length[2],
            "dof_damping": robot.dof_damping * damping[1:, 0],
            "dof_frictionloss": robot.dof_frictionloss * friction[1:, 0],
        }

    def swing(self, robot: Articulated, clips: Tensor) -> dl.Trajectory:
        start = robot.initial_state(qpos=clips[0, :, :2], qvel=clips[0, :, 2:])
        return dl.rollout(robot, start, len(clips) - 1, parameters=self.estimates())

    def squared_error(self, robot: Articulated, clips: Tensor) -> Tensor:
        """Of both arms' angles from straight up, simulated from each clip's first sample alone."""
        return (self.swing(robot, clips).qpos - clips[..., :2]).cumsum(2).square().mean()

    def loss(self, generator: torch.Generator) -> Tensor:
        seen = self.clips[::STRIDE, 0::2]
        pieces = seen.unfold(0, PIECE, 2 * PIECE).flatten(0, 1).permute(2, 0, 1)
        seen = torch.cat([seen[:1] + nn.functional.pad(CORRECTION * self.corrections, (2, 0)), seen[1:]])
        return (self.squared_error(self.coarse, seen) + 3 * self.squared_error(self.coarse, pieces)).log()

    def optimiser(self) -> torch.optim.Optimizer:
        return torch.optim.LBFGS(
            self.parameters(), self.learning_rate, max_iter=10, max_eval=20, line_search_fn="strong_wolfe"
        )

    def measure(self) -> experiment.Metrics:
        errors = (math.degrees(self.squared_error(self.robot, self.clips[:, first::2]).sqrt()) for first in (0, 1))
        return dict(zip(("fitted_degrees", "unseen_degrees"), errors, strict=True))

    def verdict(self, before: experiment.Metrics, after: experiment.Metrics) -> tuple[bool, str]:
        old, new = before["unseen_degrees"], after["unseen_degrees"]
        return new <= TARGET, f"On unseen clips the angles are off by {new:.3f}°, from {old:.1f}° (target: {TARGET}°)."

    def picture(self) -> Image:
        clip = self.clips[:, 1:2]
        recorded, simulated = (
            qpos[:, 0].cumsum(1).rad2deg() for qpos in (clip[..., :2], self.swing(self.robot, clip).qpos)
        )
        return plots.curves("An unseen clip (dashed: recorded)", "milliseconds", "degrees from up", recorded, simulated)

    def frames(self) -> Iterator[Image]:
        values: dict[str, Any] = {name: value.detach() for name, value in self.estimates().items()}
        fitted = Articulated(DATA / "pendulum.xml", **values)
        return film.frames(fitted, self.swing(self.robot, self.clips[:, 1:2]), most=80)

    def save(self, folder: Path) -> None:
        self.robot.save(folder / "model.xml", self.estimates())


if __name__ == "__main__":
    cli.run_script(FitPendulum)
