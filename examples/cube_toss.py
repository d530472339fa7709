"""Fit the contact between a cube and a table to recordings of real tosses.

The tosses are by Pfrommer, Halm and Posa (2020): see data/CREDITS.txt. Each is simulated from its first sample alone.
Impacts make the loss rough, and least squares stops in a poor minimum. So Adam fits it, from disturbed starts.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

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
SIDE, SUBSTEPS = 0.1048, 4  # metres
NOISE = [0.02] * 3 + [0.15] * 3  # on the first velocity and spin, so that the fit does not learn each toss's luck
TARGETS = 15, 17  # per cent of the side, and degrees


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    iterations: int = 150
    learning_rate: float = 0.05


class FitCube(experiment.Experiment):
    outputs, decay, is_noisy = ("model.xml",), 0.02, True
    tosses: Tensor
    weights: Tensor

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.robot = Articulated(DATA / "cube.xml", substeps=SUBSTEPS, impacts="exact")  # its contact is gradual
        recorded = np.load(DATA / "cube_tosses.npz")
        lengths = torch.tensor(recorded["lengths"])
        tosses = nn.utils.rnn.pad_sequence(list(torch.tensor(recorded["state"]).split(lengths.tolist())))
        self.register_buffer("tosses", tosses, persistent=False)  # (samples, tosses, qpos and qvel)
        self.register_buffer("weights", (torch.arange(len(tosses))[:, None] < lengths) / lengths, persistent=False)
        self.unknowns = nn.Parameter(torch.zeros(11))

    def estimates(self, unknowns: Tensor) -> dict[str, Tensor]:
        """From (batch, 11) numbers, which are all zero for the model's own values, and keep each in its range."""
        robot, is_cube = self.robot, unknowns.new_tensor([0, 1])[:, None]
        friction, solref, impedance, width, inertia, size, rounding, weight = unknowns[:, None].split(
            [3, 2, 1, 1, 1, 1, 1, 1], 2
        )
        impedances = (robot.geom_solimp[:, :2].logit() + nn.functional.pad(2 * impedance, (1, 0))).sigmoid()
        shape = robot.geom_solimp[:, 2:] * nn.functional.pad(width, (0, 2)).exp()
        margin = 0.003 * rounding * is_cube  # a smaller box with a margin has round corners
        return {
            "geom_friction": robot.geom_friction * friction.exp(),
            "geom_size": robot.geom_size + 0.002 * size * is_cube - margin,
            "geom_margin": margin[..., 0],
            "geom_solref": robot.geom_solref * solref.exp(),
            "geom_solimp": torch.cat([impedances, shape], 2),
            "body_inertia": robot.body_inertia * (inertia / 2).exp(),
            "gravity": robot.gravity * (weight[:, 0] / 50).exp(),
        }

    def toss(self, chosen: slice, unknowns: Tensor, noise: Tensor | float = 0) -> dl.Trajectory:
        first = self.tosses[0, chosen]
        start = self.robot.initial_state(qpos=first[:, :7], qvel=first[:, 7:] + noise)
        return dl.rollout(self.robot, start, len(self.tosses) - 1, parameters=self.estimates(unknowns))

    def misses(self, chosen: slice, unknowns: Tensor, noise: Tensor | float = 0) -> tuple[Tensor, Tensor]:
        """At each sample, of the place in per cent of a side, and between the unit quaternions."""
        simulated, recorded = self.toss(chosen, unknowns, noise).qpos, self.tosses[:, chosen, :7]
        ours, theirs = (nn.functional.normalize(qpos[..., 3:], dim=2) for qpos in (simulated, recorded))
        chord = torch.where((ours * theirs).sum(2, keepdim=True) < 0, ours + theirs, ours - theirs)
        return 100 / SIDE * (simulated - recorded)[..., :3], chord

    def errors(self, chosen: slice, unknowns: Tensor, noise: Tensor | float = 0) -> tuple[Tensor, Tensor]:
        """The mean over each toss and then over tosses, of the place and of the rotation."""
        place, chord = (miss.norm(dim=2) for miss in self.misses(chosen, unknowns, noise))
        angle = 4 * (chord / 2).asin().rad2deg()
        return (self.weights[:, chosen] * place).sum(0).mean(), (self.weights[:, chosen] * angle).sum(0).mean()

    def residuals(self, values: fitting.Values) -> Tensor:
        """(samples, fitted tosses, 7), in per cent and about in degrees."""
        place, chord = self.misses(slice(0, None, 2), values["unknowns"][None])
        return torch.cat([place, 2 * chord.rad2deg()], 2)

    def reported(self, values: fitting.Values) -> fitting.Values:
        found = {name: value[0] for name, value in self.estimates(values["unknowns"][None]).items()}
        names = "friction", "torsional_friction", "rolling_friction", "time_constant", "damping_ratio"
        return dict(zip(names, [*found["geom_friction"][1], *found["geom_solref"][1]], strict=True)) | {
            "impedance": found["geom_solimp"][1, 1],
            "impedance_width": found["geom_solimp"][1, 2],
            "inertia": found["body_inertia"][1, 0],
            "side": 2 * (found["geom_size"][1, 0] + found["geom_margin"][1]),
            "corner_radius": found["geom_margin"][1],
            "gravity": -found["gravity"][2],
        }

    def fitted_parameters(self) -> experiment.Estimates:
        """With these weights the squares sum to about the loss, in which a wild toss counts for less."""
        values: fitting.Values = {"unknowns": self.unknowns}
        shares = self.weights[:, 0::2, None]
        parts = self.residuals(values).split([3, 4], 2)
        means = [(shares * part.norm(dim=2, keepdim=True)).sum(0).expand_as(part) for part in parts]
        weights = (shares / (1 + torch.cat(means, 2))).sqrt()
        return fitting.estimates_at(lambda moved: weights * self.residuals(moved), values, self.reported)

    def loss(self, generator: torch.Generator) -> Tensor:
        """A toss that just tips over an edge has a huge gradient. So each has its own copy, where that is clipped."""
        copies = self.unknowns.expand(len(self.tosses[0, 0::2]), -1)
        if torch.is_grad_enabled():
            copies.register_hook(lambda slopes: slopes.renorm(2, 0, 2 * float(slopes.norm(dim=1).median())))
        noise = torch.randn(len(copies), 6, generator=generator) * torch.tensor(NOISE)
        place, angle = self.errors(slice(0, None, 2), copies, noise.to(copies))
        return place + angle

    def measure(self) -> experiment.Metrics:
        metrics, found = dict[str, float](), self.reported({"unknowns": self.unknowns})
        for first, kind in enumerate(("fitted", "unseen")):
            place, angle = self.errors(slice(first, None, 2), self.unknowns[None])
            metrics |= {f"{kind}_percent": float(place), f"{kind}_degrees": float(angle)}
        return metrics | {name: float(found[name]) for name in ("friction", "side")}

    def verdict(self, before: experiment.Metrics, after: experiment.Metrics) -> tuple[bool, str]:
        place, angle = after["unseen_percent"], after["unseen_degrees"]
        sentence = f"On unseen tosses the place is off by {place:.1f}% of a side, and the rotation by {angle:.1f}°"
        return place <= TARGETS[0] and angle <= TARGETS[1], f"{sentence} (targets: {TARGETS[0]}% and {TARGETS[1]}°)."

    def picture(self) -> Image:
        chosen, samples = slice(1, 6, 2), int((self.weights[:, 1:6:2] > 0).sum(0).min())
        paths = self.tosses[:samples, chosen], self.toss(chosen, self.unknowns[None]).qpos[:samples]
        travels = ((path[..., :2] - path[0, :, :2]).norm(dim=2) for path in paths)
        return plots.curves("Three unseen tosses (dashed: recorded)", "sample", "metres travelled", *travels)

    def frames(self) -> Iterator[Image]:
        return film.frames(self.robot, self.toss(slice(1, 2), self.unknowns[None]), most=70)

    def save(self, folder: Path) -> None:
        self.robot.save(folder / "model.xml", self.estimates(self.unknowns[None]))


if __name__ == "__main__":
    cli.run_script(FitCube)
