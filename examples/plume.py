"""Steer a rising plume in 3-D until its rendered picture matches a target."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate

import difflab as dl
from difflab import arguments, cli
from difflab.drawing import panels
from difflab.experiments import experiment
from difflab.simulators import Fluid
from difflab.vision import VolumeRenderer, load_photo

_PIXELS, _KEYFRAMES, _LEVELS = 64, 6, (8, 4)  # the levels are cells between the force's knots
_STRONGEST, _FASTEST = 0.04, 1.0  # the force; and the speed past which the loss objects, both for a side of 32
_ABSORPTION = 25.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    iterations: int = 70
    learning_rate: float = 0.08
    picture: Path | None = None
    """The picture to form; light is smoke. By default, a heart."""
    size: int = 32
    """The box's height and width, in cells. It is half as deep."""
    steps: int = 60
    """When the picture is to appear."""

    def check(self) -> None:
        super().check()
        arguments.count("--size", self.size, least=8, most=128)
        arguments.count("--steps", self.steps, most=1000)


class Plume(experiment.Experiment):
    inputs, decay, frame_rate = ("picture",), 0.1, 15
    target: Tensor

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        size, self.steps, self.scale = options.size, options.steps, options.size / 32
        self.shape = (size // 2, size, size)
        places = torch.cartesian_prod(*((torch.arange(side) + 0.5 - side / 2) / size for side in self.shape))
        nozzle = (1 - (places - torch.tensor([0, 0.38, 0])).square().sum(1) / 0.1**2).relu().view(self.shape)
        self.fluid = Fluid(
            self.shape,
            viscosity=0.03,
            boundary=dict.fromkeys(["top", "left", "right", "front", "back"], "open"),
            source=0.3 * nozzle,
            buoyancy=0.01 * self.scale,
            actuated=True,
            substeps=math.ceil(1.5 * self.scale),
        )
        self.camera = VolumeRenderer(_PIXELS, eye=(0.5, 0.5, 3.5), field_of_view=20)
        self.register_buffer("target", load_photo(options.picture, _PIXELS).mean(0) if options.picture else heart())
        # A sum of coarse and fine grids, so that broad winds are learnt as quickly as small ones.
        knots = ([max(side // spacing, 1) + 1 for side in self.shape] for spacing in _LEVELS)
        self.levels = nn.ParameterList(torch.zeros(_KEYFRAMES, 3, *sides) for sides in knots)

    def rise(self, every: int) -> dl.Trajectory:
        keys = torch.stack([interpolate(k, self.shape, mode="trilinear", align_corners=True) for k in self.levels]).sum(
            0
        )
        times = torch.linspace(0, _KEYFRAMES - 1, self.steps).to(keys)
        blend = (1 - (times[:, None] - torch.arange(_KEYFRAMES).to(keys)).abs()).relu()
        forces = blend @ (_STRONGEST * self.scale * keys.tanh()).movedim(1, -1).flatten(1)
        return dl.rollout(self.fluid, self.fluid.initial_state(), self.steps, actions=forces[:, None], every=every)

    def render(self, density: Tensor, eye: tuple[float, ...] | None = None) -> Tensor:
        images: Tensor = self.camera(_ABSORPTION * density, parameters=eye and {"eye": eye})
        return images[:, 0, 0]

    def loss(self, generator: torch.Generator | None = None) -> Tensor:
        path = self.rise(every=10)
        difference = self.render(path.density[-1]) - self.target
        blurred = sum(avg_pool2d(difference, side).square().mean() for side in (1, 4, 16))  # pulls from further off
        haste: Tensor = (path.velocity.abs().sum(-1) / self.scale - _FASTEST).relu().square().mean()
        return blurred + 10 * haste

    def measure(self) -> experiment.Metrics:
        picture = self.render(self.rise(self.steps).density[-1])
        return {"mean_squared_error": float((picture - self.target).square().mean())}

    def verdict(self, before: experiment.Metrics, after: experiment.Metrics) -> tuple[bool, str]:
        fall = before["mean_squared_error"] / max(after["mean_squared_error"], 1e-30)
        figure = f"The picture's error fell {fall:,.1f}-fold (target: 10-fold)."
        if after["mean_squared_error"] >= self.target.var() / 2:  # as when the smoke is only blown out of sight
            return False, f"{figure} An even grey would match the picture about as well."
        return fall >= 10, figure

    def picture(self) -> Image.Image:
        return self.views(self.rise(self.steps).density[-1])

    def frames(self) -> Iterator[Image.Image]:
        return map(self.views, self.rise(max(1, self.steps // 60)).density)

    def views(self, density: Tensor) -> Image.Image:
        shown = {
            "from the side": self.render(density, (3.5, 0.5, 0.5)),
            "plume": self.render(density),
            "target": self.target[None],
        }
        return panels.in_a_row(*(panels.enlarged(image.expand(3, -1, -1), 192, name) for name, image in shown.items()))


def heart() -> Tensor:
    """Its outline, with the tip at the nozzle."""
    turns = [math.tau * k / 200 for k in range(203)]
    heights = [13 * math.cos(t) - 5 * math.cos(2 * t) - 2 * math.cos(3 * t) - math.cos(4 * t) for t in turns]
    outline = [(320 + 200 * math.sin(t) ** 3, 320 - 13 * height) for t, height in zip(turns, heights, strict=True)]
    draw = ImageDraw.Draw(picture := Image.new("L", (640, 640)))
    for point in outline:
        draw.circle(point, 45, 230)
    return torch.tensor(list(picture.resize((_PIXELS, _PIXELS)).tobytes())).view(_PIXELS, _PIXELS) / 255


if __name__ == "__main__":
    cli.run_script(Plume)
