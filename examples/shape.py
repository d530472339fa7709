"""Train a soft disc's muscles until its silhouette is a picture, with and without a prior against specks and necks.

The prior is the silhouette's white top-hat: whatever a small disc cannot reach from inside.
"""

import copy
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, pad

import difflab as dl
from difflab import arguments, cli
from difflab.controllers import MLP
from difflab.drawing import panels
from difflab.experiments import experiment
from difflab.simulators import MPM, Sphere
from difflab.vision import ParticleRenderer, morphology
from difflab.vision.photo import load_silhouette

_SIDE, _GRID, _RADIUS, _PATCH = 96, 48, 0.2, 0.05
_WIDEST_NECK = 9  # pixels
_VARIANTS = "with the prior", "without"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    iterations: int = 120
    picture: Path | None = None
    """A figure on a plain or transparent ground. By default, a fish."""
    prior: float = 2.0
    """The weight of the prior."""
    steps: int = 160
    """When the shape is to appear."""

    def check(self) -> None:
        super().check()
        arguments.count("--steps", self.steps)
        if not 0 <= self.prior < math.inf:
            raise ValueError(f"--prior must be a number of at least 0, not {self.prior}.")


class Shape(experiment.Experiment):
    inputs, decay = ("picture",), 0.1
    target: Tensor
    probe: Tensor

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.steps, self.weights = options.steps, (options.prior, 0)
        self.body = muscular_disc()
        self.camera = ParticleRenderer.of(self.body, _SIDE, colour=[1], radius=0.55 / _GRID)
        area = float(self.camera(self.body.initial_state()).sum())
        self.register_buffer("target", placed(load_silhouette(options.picture) if options.picture else fish(), area))
        offsets = (torch.arange(_WIDEST_NECK) - _WIDEST_NECK // 2).float()
        self.register_buffer("probe", offsets.hypot(offsets[:, None]) < _WIDEST_NECK / 2)
        first = MLP(self.body.observation_size, self.body.action_size)
        nn.init.zeros_(first.get_parameter("layers.1.weight"))
        nn.init.zeros_(first.get_parameter("layers.1.bias"))
        self.policies = nn.ModuleList([first, copy.deepcopy(first)])

    def silhouettes(self, every: int) -> Tensor:
        """(frames, variants, rows, columns)"""
        start = self.body.initial_state()
        paths = (dl.rollout(self.body, start, self.steps, policy=policy, every=every) for policy in self.policies)
        return torch.cat([self.camera(path.x[:, 0]) for path in paths], dim=1)

    def slivers(self, silhouettes: Tensor) -> Tensor:
        return morphology.white_tophat(silhouettes[None], footprint=self.probe)[0]

    def loss(self, generator: torch.Generator) -> Tensor:
        """The two policies share nothing, so each follows its own term. Coarser scales pull from farther away."""
        last = self.silhouettes(self.steps)[-1]
        misfit = sum(avg_pool2d(last - self.target, k, 1, k // 2).square().sum() for k in (1, 5, 13))
        return (misfit + self.slivers(last).sum((1, 2)) @ last.new_tensor(self.weights)) / self.target.sum()

    def measure(self) -> experiment.Metrics:
        inside, wanted = self.silhouettes(self.steps)[-1] > 0.5, self.target > 0.5
        overlaps = ((inside & wanted).sum((1, 2)) / (inside | wanted).sum((1, 2))).tolist()
        thin = self.slivers(inside.to(self.target)).sum((1, 2)).tolist()
        both = [{"iou": iou, "thin_pixels": int(pixels)} for iou, pixels in zip(overlaps, thin, strict=True)]
        return both[0] | {"without_prior": both[1]}

    def verdict(self, before: experiment.Metrics, after: experiment.Metrics) -> tuple[bool, str]:
        plain = after["without_prior"]
        return after["iou"] >= 0.85, (
            f"The intersection over union is {after['iou']:.3f} (target: 0.85), with {after['thin_pixels']} pixels in "
            f"specks and necks. Without the prior: {plain['iou']:.3f}, and {plain['thin_pixels']}."
        )

    def picture(self) -> Image.Image:
        return self.row(self.silhouettes(self.steps)[-1])

    def frames(self) -> Iterator[Image.Image]:
        return map(self.row, self.silhouettes(max(1, self.steps // 80)))

    def row(self, silhouettes: Tensor) -> Image.Image:
        """What the prior dislikes is red."""
        images = torch.cat([silhouettes, self.target[None]])
        shown = images[:, None] - self.slivers(images)[:, None] * images.new_tensor([0, 0.8, 0.8])[:, None, None]
        return panels.in_a_row(*map(panels.enlarged, shown, [288] * 3, (*_VARIANTS, "picture")))


def muscular_disc() -> MPM:
    """In each square patch, the particles take turns at pulling in four directions."""
    x = Sphere((0.5, 0.5), _RADIUS).fill(0.5 / _GRID)
    patch = (x / _PATCH).floor().unique(dim=0, return_inverse=True)[1]
    turn = (2 * _GRID * x).long() % 2 @ torch.tensor([1, 2])
    fibre = torch.stack([(turn * math.pi / 4).cos(), (turn * math.pi / 4).sin()], dim=1)
    quarter = (x > 0.5).long() @ torch.tensor([1, 2])
    return MPM(
        x,
        grid=_GRID,
        material="plastic",
        youngs_modulus=10,
        yield_strain=0.02,
        poisson_ratio=0.25,
        muscle=4 * patch + turn,
        muscle_strength=2,
        fibre=fibre,
        part=quarter,
        gravity=0,
        damping=15,
        dt=0.003,
        clock_period=1000,
    )


def placed(figure: Tensor, area: float) -> Tensor:
    """The figure at the body's area, or as large as fits, with its centre of mass in the middle of the image."""
    centre = figure.nonzero().float().mean(0) + 0.5
    reach = float(torch.maximum(centre, torch.tensor(figure.shape) - centre).max())
    scale = min(math.sqrt(area / int(figure.sum())), 0.45 * _SIDE / reach)
    size = [max(1, round(side * scale)) for side in figure.shape]
    small = interpolate(figure[None, None].float(), size, mode="bilinear", antialias=True)[0, 0]
    top, left = (_SIDE / 2 - scale * centre).round().int().tolist()
    return pad(small, (left, _SIDE - left - size[1], top, _SIDE - top - size[0]))


def fish() -> Tensor:
    """With a thin neck before its tail, and bubbles."""
    draw = ImageDraw.Draw(picture := Image.new("L", (600, 400)))
    draw.ellipse((170, 60, 540, 340), 1)
    draw.polygon([(200, 200), (30, 90), (50, 200), (30, 310)], 1)
    for centre in ((540, 90), (565, 40)):
        draw.circle(centre, 20, 1)
    return torch.tensor(list(picture.tobytes())).view(400, 600).bool()


if __name__ == "__main__":
    cli.run_script(Shape)
