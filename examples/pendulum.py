"""Fit a double pendulum's masses, lengths and friction to recordings of a real one.

The clips are by Kaheman, Fasel, Bramburger, Strom, Kutz and Brunton (2022): see data/CREDITS.txt. Motion alone does not
fix every value. Doubling all masses and frictions changes nothing, for one. So the fit is one of many that move alike,
and only lengths and ratios have standard errors.
"""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn

import difflab as dl
from difflab import cli
from difflab.drawing import film, plots
from difflab.experiments import experiment, fitting
from difflab.simulators import Articulated

DATA = Path(__file__).parent / "data"
TARGET = 0.5  # degrees
# The rows of factors on the first guess are mass, inertia, centre, offset, damping and friction. A column is an arm.
SCALES, CORRECTION = (1, 1, 1, 1, 20, 20), 10  # the units of the weights
STRIDE = 8  # samples to a step of the fit. Runge-Kutta is still accurate at that.
PIECE = 12  # steps. So short a piece cannot get out of phase, which leads the fit into the right valley.
ASTRAY = 5  # degrees, beyond which whole clips may lead elsewhere
# The least of each factor in a fit, or HELD. Pieces are too short to show friction. Whole clips are as well explained
# with the masses and one centre held, and their fit is then nearly linear. A bound that it never meets would slow it.
HELD, LEAST, FREE = math.nan, 1e-6, -math.inf
BY_PIECES = [[LEAST, LEAST], [LEAST, LEAST], [LEAST, LEAST], [HELD, LEAST], [HELD, HELD], [HELD, HELD]]
BY_CLIPS = [[HELD, HELD], [FREE, FREE], [FREE, HELD], [HELD, FREE], [LEAST, LEAST], [LEAST, LEAST]]


class FitPendulum(fitting.LeastSquares):
    outputs, tolerance = ("model.xml",), 2e-3
    clips: Tensor

    def __init__(self, options: fitting.Options) -> None:
        super().__init__(options)
        self.robot = Articulated(DATA / "pendulum.xml", dtype=torch.float64)
        self.coarse = Articulated(DATA / "pendulum.xml", timestep=STRIDE * self.robot.dt, dtype=torch.float64)
        clips = torch.tensor(np.load(DATA / "double_pendulum.npz")["state"]).double().transpose(0, 1)
        clips[..., 1::2] -= clips[..., 0::2]  # the second hinge's angle is from the first arm
        self.register_buffer("clips", clips, persistent=False)  # (samples, clips, qpos and qvel)
        self.logarithms = nn.Parameter(torch.zeros(6, 2, dtype=torch.float64))  # of factors on the first guess
        # The recorded rates are noisy, which would bias the fit. So each fitted clip's first rates may be corrected.
        self.corrections = nn.Parameter(torch.zeros_like(clips[0, 0::2, 2:]))

    def unknowns(self) -> fitting.Values:
        factors = (self.logarithms * self.logarithms.new_tensor(SCALES)[:, None]).exp()
        return {"factors": factors, "corrections": CORRECTION * self.corrections}

    def estimates(self, factors: Tensor | None = None) -> dict[str, Tensor]:
        robot, factors = self.robot, self.unknowns()["factors"] if factors is None else factors
        with_world = nn.functional.pad(factors, (1, 0), value=1)[..., None]
        mass, inertia, centre, length, damping, friction = with_world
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

    def swing(self, robot: Articulated, clips: Tensor, factors: Tensor | None = None) -> dl.Trajectory:
        start = robot.initial_state(qpos=clips[0, :, :2], qvel=clips[0, :, 2:])
        return dl.rollout(robot, start, len(clips) - 1, parameters=self.estimates(factors))

    def misses(self, robot: Articulated, clips: Tensor, factors: Tensor | None = None) -> Tensor:
        """Of both arms' angles from straight up, simulated from each clip's first sample alone."""
        return (self.swing(robot, clips, factors).qpos - clips[..., :2]).cumsum(2)

    def residuals(self, unknowns: fitting.Values) -> Tensor:
        seen = self.clips[::STRIDE, 0::2]
        seen = torch.cat([seen[:1] + nn.functional.pad(unknowns["corrections"], (2, 0)), seen[1:]])
        return self.misses(self.coarse, seen, unknowns["factors"])

    def residuals_of_pieces(self, unknowns: fitting.Values) -> Tensor:
        pieces = self.clips[::STRIDE, 0::2].unfold(0, PIECE, 4 * PIECE).flatten(0, 1).permute(2, 0, 1)
        return self.misses(self.coarse, pieces, unknowns["factors"])

    def loss(self, generator: torch.Generator) -> Tensor:
        return self.residuals(self.unknowns()).square().mean().log()

    def improve(self) -> bool:
        if degrees(self.residuals(self.unknowns())) > ASTRAY:
            self.move(self.residuals_of_pieces, BY_PIECES, {}, tolerance=0.1)
        return self.move(self.residuals, BY_CLIPS, {"corrections": self.unknowns()["corrections"]})

    def move(
        self, residuals: Callable[..., Tensor], least: list[list[float]], of_clips: fitting.Values, **keywords: Any
    ) -> bool:
        """Fit the factors that are not held, and some unknowns of each clip. Returns whether that has converged."""
        unknowns, low = self.unknowns(), self.logarithms.new_tensor(least)
        is_free = ~low.isnan()

        def completed(values: fitting.Values) -> fitting.Values:
            return unknowns | values | {"factors": unknowns["factors"].index_put((is_free,), values["factors"])}

        found, has_converged = self.solve(
            lambda values: residuals(completed(values)),
            {"factors": unknowns["factors"].maximum(low)[is_free]} | of_clips,
            bounds={"factors": (low[is_free], math.inf)},
            per_recording=list(of_clips),
            **keywords,
        )
        found = completed(found)
        self.logarithms.copy_(found["factors"].log() / self.logarithms.new_tensor(SCALES)[:, None])
        self.corrections.copy_(found["corrections"] / CORRECTION)
        return has_converged

    def reported(self, unknowns: fitting.Values) -> fitting.Values:
        """In SI units. Motion determines the hinges' losses only as ratios to a moment of mass."""
        values = self.estimates(unknowns["factors"])
        mass, inertia, centre = values["body_mass"][1:], values["body_inertia"][1:, 1], values["body_ipos"][1:, 2]
        moment = mass[1] * centre[1]  # the second arm's first moment of mass
        pairs = {"mass": mass, "inertia": inertia, "centre": centre}
        pairs |= {"damping_per_moment": values["dof_damping"] / moment}
        pairs |= {"friction_per_moment": values["dof_frictionloss"] / moment}
        found = {f"{arm}_{name}": pair[k] for name, pair in pairs.items() for k, arm in enumerate(("first", "second"))}
        # That of a simple pendulum with the second arm's period.
        equivalent = centre[1] + inertia[1] / moment
        return found | {"first_length": values["body_pos"][2, 2], "second_equivalent_length": equivalent}

    def fitted_parameters(self) -> experiment.Estimates:
        keywords = {"bounds": {"factors": (0, math.inf)}, "per_recording": ["corrections"]}
        return fitting.estimates_at(self.residuals, self.unknowns(), self.reported, **keywords)

    def measure(self) -> experiment.Metrics:
        errors = (degrees(self.misses(self.robot, self.clips[:, first::2])) for first in (0, 1))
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


def degrees(misses: Tensor) -> float:
    return math.degrees(misses.square().mean().sqrt())


if __name__ == "__main__":
    cli.run_script(FitPendulum)
