"""Reconstruct a coloured volume from pictures of it, and test it on views that were left out."""

import dataclasses
import math
from collections.abc import Iterator

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn.functional import interpolate, softplus

from difflab import arguments, cli
from difflab.drawing import panels
from difflab.experiments import experiment
from difflab.optimisation import held_out
from difflab.vision import VolumeRenderer

_UNSEEN, _BATCH = 8, 4  # views


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    iterations: int = 200
    learning_rate: float = 0.1
    views: int = 24
    """How many pictures to learn from."""
    size: int = 64
    """Their side, in pixels."""
    grid: int = 40
    """The reconstruction's side, in voxels. The true volume has half as many again."""

    def check(self) -> None:
        super().check()
        arguments.count("--views", self.views, most=1000)
        if not 4 <= self.grid <= 256:
            raise ValueError(f"--grid must be from 4 to 256, not {self.grid}.")


class Volume(experiment.Experiment):
    decay, is_noisy, frame_rate = 0.1, True, 15
    truth: Tensor
    eyes: Tensor
    pictures: Tensor

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.camera, self.views = VolumeRenderer(options.size, field_of_view=30), options.views
        seen = (torch.arange(self.views) + 0.5)[:, None] * torch.tensor([0.618034, 1 / self.views])  # evenly spread
        turns, heights = torch.cat([seen, torch.rand(_UNSEEN, 2, generator=held_out(options.seed))]).T
        self.register_buffer("truth", knot(3 * options.grid // 2))
        self.register_buffer("eyes", on_sphere(turns, 1.8 * heights - 0.9))
        self.register_buffer("pictures", self.render(self.truth, self.eyes))
        # A coarse grid under a fine one clears empty space quickly, and leaves no haze between the views.
        self.levels = nn.ParameterList(torch.zeros(1, 4, *[options.grid >> k] * 3) for k in range(3))

    def volume(self) -> Tensor:
        """(4, depth, rows, columns): density, then colour."""
        finest = self.levels[0].shape[2:]
        raw = torch.cat([interpolate(level, finest, mode="trilinear") for level in self.levels]).sum(0)
        return torch.cat([10 * softplus(raw[:1] - 3), raw[1:].sigmoid()])

    def render(self, volume: Tensor, eyes: Tensor) -> Tensor:
        images: Tensor = self.camera(volume[:1], volume[None, 1:], parameters={"eye": eyes[None]})
        return images[0]

    def error(self, views: Tensor | slice) -> Tensor:
        return (self.render(self.volume(), self.eyes[views]) - self.pictures[views]).square().mean()

    def loss(self, generator: torch.Generator) -> Tensor:
        return self.error(torch.randperm(self.views, generator=generator)[:_BATCH])

    def optimiser(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.levels, self.learning_rate, eps=1e-10)  # one voxel's gradient is tiny

    def measure(self) -> experiment.Metrics:
        parts = {"training_psnr": slice(self.views), "held_out_psnr": slice(self.views, None)}
        return {name: -10 * float(self.error(views).log10()) for name, views in parts.items()}

    def verdict(self, before: experiment.Metrics, after: experiment.Metrics) -> tuple[bool, str]:
        psnr = after["held_out_psnr"]
        return psnr >= 30, f"On {_UNSEEN} views that were left out, the PSNR is {psnr:.1f} dB (target: 30)."

    def picture(self) -> Image:
        return panels.in_a_row(*self.pairs(self.eyes[-2:]))

    def frames(self) -> Iterator[Image]:
        return self.pairs(on_sphere(torch.arange(60) / 60, torch.tensor(0.3)).to(self.eyes))

    def pairs(self, eyes: Tensor) -> Iterator[Image]:
        for found, true in zip(self.render(self.volume(), eyes), self.render(self.truth, eyes), strict=True):
            yield panels.in_a_row(panels.enlarged(found, 224, "unseen view"), panels.enlarged(true, 224, "truth"))


def on_sphere(turns: Tensor, heights: Tensor) -> Tensor:
    angle, across = 2 * math.pi * turns, (1 - heights**2).sqrt()
    return 0.5 + 2 * torch.stack([across * angle.cos(), heights.expand_as(angle), across * angle.sin()], dim=1)


def knot(side: int) -> Tensor:
    """A dense trefoil in the colours of the rainbow, around a ball of thin smoke."""
    points, t = torch.cartesian_prod(*[(torch.arange(side) + 0.5) / side - 0.5] * 3), torch.arange(128) * math.pi / 64
    curve = torch.stack([-1.5 * (3 * t).sin(), t.sin() + 2 * (2 * t).sin(), t.cos() - 2 * (2 * t).cos()], dim=1) / 8
    nearest = [torch.cdist(part, curve).min(1) for part in points.split(2**16)]
    distance, along = (torch.cat(parts) for parts in zip(*nearest, strict=True))
    tube, smoke = 60 * (80 * (0.06 - distance)).sigmoid(), 3 * (30 * (0.2 - points.norm(dim=1))).sigmoid()
    rainbow = 0.5 + 0.5 * (t[along] + 2.1 * torch.arange(3)[:, None]).cos()
    return torch.cat([(tube + smoke)[None], (tube * rainbow + smoke) / (tube + smoke + 1e-9)]).view(4, side, side, side)


if __name__ == "__main__":
    cli.run_script(Volume)
