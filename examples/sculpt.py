"""Two tools press a lump of plasticine into a shape, in a few strokes. They are lifted between strokes.

Gradients find where each stroke comes from and where it ends, and the size of the tools. The tools start soft, so
that one which misses the lump still learns, and end hard.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

import difflab as dl
from difflab import arguments, cli
from difflab.drawing import panels
from difflab.drawing.canvas import EARTH, GOLD, INK, RED, Canvas, mixed
from difflab.experiments import experiment, run_folder
from difflab.simulators import MPM, Capsule, Sphere, Tool, shape_distance
from difflab.vision.photo import load_silhouette

_GRID, _RADIUS = {2: 56, 3: 32}, 0.15
_STEPS = {2: 40, 3: 24}  # of a stroke
_SOFTEST, _GOAL, _EVERY = 0.03, 0.85, 2
_PLUMP = 1.4  # how much thicker than round a target is in 3-D
_SQUARE = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2
# Each as lines with round ends: x and y of one end, of the other, and the radius. They are scaled to the lump's volume.
_TARGETS: dict[str, list[tuple[float, ...]]] = {
    "bone": [(-2, 0, 2, 0, 0.5), (-2, 0, -2.01, 0, 1), (2, 0, 2.01, 0, 1)],
    "boomerang": [(-2, 1, 0, -1, 0.62), (2, 1, 0, -1, 0.62)],
    "star": [
        (0, 0, 2.2 * math.sin(turn), 2.2 * math.cos(turn), 0.6) for turn in (0, 2 * math.pi / 3, -2 * math.pi / 3)
    ],
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    iterations: int = 280
    learning_rate: float = 0.06
    target: Literal["bone", "boomerang", "star"] = "star"
    """A built-in shape."""
    picture: Path | None = None
    """In its place, a figure on a plain or transparent ground."""
    strokes: int = 8
    """How many times both tools press."""
    dimension: Literal[2, 3] = 2
    """In 3-D, the target is that outline, inflated."""

    def check(self) -> None:
        super().check()
        arguments.count("--strokes", self.strokes, most=64)


class Hardening:
    """The share of the tools' softness that is left. It reaches zero before the end."""

    def __init__(self) -> None:
        self.left = 1.0

    def update(self, progress: float) -> None:
        self.left = max(1 - progress / 0.6, 0)

    def state_dict(self) -> dict[str, Any]:
        return {"left": self.left}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.left = state["left"]


class Sculpt(experiment.Experiment):
    inputs, outputs, clip, decay = ("picture",), (run_folder.TRAJECTORY,), 1.0, 0.05
    wanted: Tensor
    target: Tensor

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        dimension, self.steps = options.dimension, _STEPS[options.dimension]
        middle, self.spacing = [0.5] * dimension, 0.5 / _GRID[dimension]
        lump = Sphere(middle, _RADIUS).fill(self.spacing)
        figure = load_silhouette(options.picture) if options.picture else drawn(_TARGETS[options.target])
        self.register_buffer("wanted", placed(figure, len(lump), round(1 / self.spacing), dimension))
        self.register_buffer("target", (self.wanted.nonzero() + 0.5) * self.spacing)
        self.sim = MPM(
            lump,
            grid=_GRID[dimension],
            material="plastic",
            youngs_modulus=20,
            poisson_ratio=0.33,
            yield_strain=0.04,
            gravity=0,
            damping=5,
            tools=[Tool(Sphere(middle, 0.05), friction=0.2)] * 2,
            dt=0.33 / _GRID[dimension],
            substeps=4,
        )
        turns = math.pi * (torch.arange(options.strokes)[:, None] * 0.382 + torch.arange(2)) + math.pi / 2
        outward = torch.stack([turns.cos(), turns.sin(), 0 * turns][:dimension], 2)
        if dimension == 3:
            outward[1::2] = 0.3 * outward[1::2] + torch.tensor([[0, 0, 1], [0, 0, -1]])
        self.outward = nn.Parameter(normalize(outward, dim=2))  # from each stroke's end to its start
        self.ends = nn.Parameter(0.8 * self.outward.detach())  # the tool's nearest point, in radii of the lump
        self.sizes = nn.Parameter(torch.zeros(options.strokes, 2))  # the logarithm of its radius over 0.07
        self.hardening = Hardening()

    def companion(self) -> Hardening:
        return self.hardening

    def sculpt(self, softness: float = 0, every: int | None = None) -> Iterator[tuple[dl.Trajectory, Tensor]]:
        """Each stroke and its tools' radii, and last a pause without them, in which the plasticine springs back."""
        state, steps, every = self.sim.initial_state(), self.steps, every or self.steps
        for outward, end, size in zip(normalize(self.outward, dim=2), self.ends, self.sizes, strict=True):
            # A stroke starts just clear of the plasticine, and goes straight to its end.
            radius = 0.07 * (1.2 * size.tanh()).exp()
            end = 0.5 + _RADIUS * end + radius[:, None] * outward
            farthest = ((state.x[0, :, None] - end) * outward).sum(2).amax(0)
            travel = (farthest + radius + self.spacing).clamp(min=0)[:, None] * outward
            action = pad(-travel / (steps * self.sim.dt), (0, self.sim.action_size // 2 - travel.shape[1]))  # no spin
            path = dl.rollout(
                self.sim,
                state.replace(tool_x=(end + travel)[None]),
                steps,
                actions=action.flatten().expand(steps, 1, -1),
                parameters={"tool_radius": radius, "tool_softness": softness},
                every=every,
            )
            state = path[-1]
            yield path, radius
        away = state.replace(tool_x=torch.full_like(state.tool_x, -1))
        yield dl.rollout(self.sim, away, steps // 2, every=every), self.sim.tool_radius

    def result(self, softness: float = 0) -> Tensor:
        return list(self.sculpt(softness))[-1][0].x[-1, 0]

    def loss(self, generator: torch.Generator) -> Tensor:
        """The first term pulls from afar, and the second fits the edge."""
        x = self.result(_SOFTEST * self.hardening.left)
        misfit = blurred(splatted(x, len(self.wanted)) - self.wanted.to(x)).square().sum() / len(x)
        return shape_distance(x, self.target) / 0.05**2 + misfit

    def overlap(self, x: Tensor) -> float:
        inside = blurred(splatted(x, len(self.wanted))) > 0.5
        return float((inside & self.wanted).sum() / (inside | self.wanted).sum())

    def measure(self) -> experiment.Metrics:
        return {"overlap": self.overlap(self.result()), "untouched_overlap": self.overlap(self.sim.default_x)}

    def verdict(self, before: experiment.Metrics, after: experiment.Metrics) -> tuple[bool, str]:
        return after["overlap"] >= _GOAL, (
            f"The intersection over union is {after['overlap']:.3f} (target: {_GOAL}). "
            f"The untouched lump's is {after['untouched_overlap']:.3f}."
        )

    def save(self, folder: Path) -> None:
        x = torch.cat([self.sim.default_x[None], *(path.x[1:, 0] for path, _ in self.sculpt(every=_EVERY))])
        run_folder.write_trajectory(folder, self.sim.dt * _EVERY, x=x, target=self.target)

    def picture(self) -> Image.Image:
        return panels.captioned(self.views(x := self.result(), x[:0], x[:0, 0]), f"overlap {self.overlap(x):.2f}")

    def frames(self) -> Iterator[Image.Image]:
        for path, radius in self.sculpt(every=_EVERY):
            yield from (self.views(x, tools, radius) for x, tools in zip(path.x[:, 0], path.tool_x[:, 0], strict=True))

    def views(self, x: Tensor, tools: Tensor, radius: Tensor) -> Image.Image:
        """From the front, and in 3-D from above too, over the target. What is nearer is brighter."""
        pictures = []
        for axes, toward in (([0, 1], 2), ([0, 2], 1))[: x.shape[1] - 1]:
            canvas, depth = Canvas((400, 400), (0.5, 0.5), 0.8), pad(x, (0, 1), value=1)[:, toward]
            for site in self.target[:, axes].unique(dim=0).cpu().numpy():
                canvas.polygon(site + self.spacing * _SQUARE, EARTH)
            shades = [mixed(INK, GOLD, share) for share in (4 * depth.sort()[0] - 1.3).clamp(0.3, 1).tolist()]
            canvas.discs(x[depth.argsort()][:, axes].cpu(), 0.6 * self.spacing, shades)
            for centre, size in zip(tools[:, axes].tolist(), radius.tolist(), strict=True):
                canvas.disc(centre, size, RED if x.shape[1] == 2 else None, RED)
            pictures.append(canvas.picture())
        return panels.in_a_row(*pictures)


def splatted(x: Tensor, side: int) -> Tensor:
    """How many particles lie at each site of the lattice, shared by multilinear weights."""
    place = (side * x - 0.5).clamp(0, side - 1.001)
    corners = torch.cartesian_prod(*[torch.arange(2, device=x.device)] * x.shape[1])
    sites = place.long()[:, None] + corners
    weights = torch.where(corners == 1, place.frac()[:, None], 1 - place.frac()[:, None]).prod(2)
    return x.new_zeros([side] * x.shape[1]).index_put(sites.unbind(2), weights, accumulate=True)


def blurred(field: Tensor) -> Tensor:
    for axis in [*range(field.dim())] * 2:
        field = (field.roll(1, axis) + 2 * field + field.roll(-1, axis)) / 4
    return field


def drawn(lines: list[tuple[float, ...]]) -> Tensor:
    """A figure, as `load_silhouette` gives one."""
    ticks = torch.linspace(-4, 4, 400)
    pixels = torch.cartesian_prod(-ticks, ticks).flip(1)
    return torch.stack([Capsule(line[:2], line[2:4], line[4]).contains(pixels) for line in lines]).any(0).view(400, 400)


def placed(figure: Tensor, sites: int, side: int, dimension: int) -> Tensor:
    """The figure on the lattice, x first, with its centre in the middle and about so many `sites`."""
    figure, ticks = figure.flip(0).T, torch.arange(side) + 0.5 - side / 2
    pixels, plane = figure.nonzero().float() + 0.5, torch.cartesian_prod(ticks, ticks)
    reach = float((pixels - pixels.mean(0)).abs().max()) + 0.5
    scale = reach / (0.45 * side)  # pixels a site: at first, as large as fits
    tries = []
    for _ in range(12):  # the lattice makes the volume jump with the scale
        at = (plane * scale + pixels.mean(0)).floor().long()
        is_seen = ((at >= 0) & (at < torch.tensor(figure.shape))).all(1)
        inside = is_seen & figure[(at * is_seen[:, None]).unbind(1)]
        if dimension == 3 and inside.any():  # the union of the largest balls that fit in the outline
            radii = torch.cdist(plane[inside], plane[~inside]).amin(1) - 0.5
            inside = (ticks / _PLUMP) ** 2 < (radii**2 - torch.cdist(plane, plane[inside]) ** 2).amax(1, keepdim=True)
        tries.append(inside)
        scale *= (int(inside.sum()) / sites) ** (0.7 / dimension)
        if reach > 0.47 * side * scale:
            raise ValueError("The figure is too thin to hold the lump and fit in the box. Draw a fatter one.")
    return min(tries, key=lambda inside: abs(int(inside.sum()) - sites)).view([side] * dimension)


if __name__ == "__main__":
    cli.run_script(Sculpt)
