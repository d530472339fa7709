"""Recover the floor of a pool, and its moving surface, from a clip that looks down through waves.

The floor and every frame's surface are fitted through the renderer, from coarse pictures to fine. The surfaces should
also obey the waves of a `Tank`, whose scale and depth are fitted too.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import tyro
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

import difflab as dl
from difflab import cli
from difflab.drawing import panels
from difflab.experiments import clips, experiment, run_folder
from difflab.experiments.experiment import Experiment, Metrics
from difflab.simulators import Tank
from difflab.vision import WaterRenderer
from difflab.vision.photo import to_picture
from difflab.vision.ripples import Ripples

# Lengths are in cells of the surface. The pool goes on beyond the picture, whose edges are no walls.
CELLS, MARGIN, SHORTEST, DEPTH = 72, 4, 6, 40.0
LEVEL_ENDS = 0.45, 0.9  # of the run: until when a cell has one pixel, and then two. After that it has all.
SMOOTHNESS, WAVE_WEIGHT = (500.0, 150.0, 45.0), 25.0  # the first for each level
MOST_PIXELS, PIXELS_AT_ONCE, EXPLAINED = 2**25, 2**20, 0.8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    video: tyro.conf.Positional[Path]
    """From a fixed camera, of a second or more."""
    iterations: int = 330
    learning_rate: float = 0.03
    wave_physics: bool = True
    """Hold the surfaces to the waves of a tank."""


class Progress:
    """How far the run has got, from 0 to 1. It is saved with the weights."""

    share = 0.0

    def update(self, progress: float) -> None:
        self.share = progress

    def state_dict(self) -> dict[str, Any]:
        return {"share": self.share}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.share = state["share"]


def resized(images: Tensor, size: list[int]) -> Tensor:
    return interpolate(images, size, mode="bilinear", antialias=True)


def check_size(frames: Tensor) -> None:
    count, _, rows, columns = frames.shape
    if count < 8 or min(rows, columns) < 32 or count * rows * columns > MOST_PIXELS:
        raise ValueError(
            f"The clip has {count} frames of {columns} x {rows} pixels. It needs at least 8 of 32 x 32, and at "
            f"most {MOST_PIXELS:,} pixels in all. Cut it or scale it, to about 100 frames of 400 x 300."
        )


def grid_of(size: list[int]) -> list[int]:
    """The cells of the surface in a picture of this size. Each has three pixels or more along a side."""
    along_longer = min(CELLS, max(size) // 3)
    return [max(round(pixels * along_longer / max(size)), 1) for pixels in size]


class Level(nn.Module):
    """The clip at one `size`, and a camera for it and its margin."""

    clip: Tensor

    def __init__(self, frames: Tensor, size: list[int], grid: list[int]) -> None:
        super().__init__()
        self.register_buffer("clip", resized(frames, size).contiguous(), persistent=False)
        self.margin = round(MARGIN * max(size) / max(grid))
        self.padded = [pixels + 2 * self.margin for pixels in size]
        unlit: dict[str, Any] = dict.fromkeys(("caustics", "absorption", "reflection", "glints"), False)
        self.camera = WaterRenderer(
            torch.zeros(3, *self.padded), pixel_size=max(grid) / max(size), depth=DEPTH, **unlit
        )

    def forward(self, floor: Tensor, heights: Tensor) -> Tensor:
        images: Tensor = self.camera(heights, parameters={"floor": resized(floor[None], self.padded)})
        return images[..., self.margin : -self.margin, self.margin : -self.margin]

    def parts(self) -> Iterator[slice]:
        at_once = max(PIXELS_AT_ONCE // math.prod(self.padded), 1)
        return (slice(first, first + at_once) for first in range(0, len(self.clip), at_once))


class SeeThrough(Experiment):
    inputs, outputs = ("video",), ("floor.png", "heights.npy")
    decay = 0.15
    window: Tensor

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        frames, rate = clips.read_clip(options.video)
        check_size(frames)
        count, size = len(frames), list(frames.shape[2:])
        self.change = float(frames.var(0, correction=0).mean().sqrt())  # the unit of errors, whatever the contrast
        if self.change < 1e-4:
            raise ValueError("Nothing moves in the clip, so any of its frames shows the floor.")
        grid = grid_of(size)
        self.levels = [Level(frames, own, grid).to(self.device) for own in (grid, [2 * n for n in grid], size)]
        self.floor = nn.Parameter(pad(frames.mean(0), [self.levels[-1].margin] * 4, "replicate").contiguous())
        self.tank = Tank([cells + 2 * MARGIN for cells in grid], dt=1 / rate, gauges=0)
        self.ripples = Ripples(self.tank.size, SHORTEST)
        self.amplitudes = nn.Parameter(torch.zeros(count, *self.ripples.shape))
        self.log_lengths = nn.Parameter(torch.tensor([0.003, 0.1]).log())  # of a cell and of the depth, in metres
        window = torch.sin(math.pi * (torch.arange(count) + 1) / (count + 1))
        self.register_buffer("window", window / window.sum())
        self.has_physics, self.progress, self.frame_rate = options.wave_physics, Progress(), min(round(rate), 30) or 1

    @classmethod
    def copy_input(cls, option: str, source: Path, folder: Path) -> Path:
        frames, rate = clips.read_clip(source)
        check_size(frames)
        return clips.save_clip(frames, rate, folder)

    def optimiser(self) -> torch.optim.Optimizer:
        groups: list[dict[str, Any]] = [{"params": [self.amplitudes, self.log_lengths]}]
        groups.append({"params": [self.floor], "lr": self.learning_rate / 12})
        return torch.optim.Adam(groups, self.learning_rate, betas=(0.9, 0.99))

    def companion(self) -> Progress:
        return self.progress

    def centred(self) -> Tensor:
        """Water is flat on average. A window that fades out keeps the waves that the clip cuts short from the mean."""
        return self.amplitudes - torch.einsum("t,tij->ij", self.window, self.amplitudes)

    def heights(self, part: slice = slice(None)) -> Tensor:
        heights: Tensor = self.ripples(self.centred()[part])
        return heights

    def wave_error(self) -> Tensor:
        """Of any free waves, the frames before and after sum to twice what a step from rest gives."""
        heights, (cell, depth) = self.heights(), self.log_lengths.exp()
        start = self.tank.initial_state(height=heights[1:-1])
        from_rest = dl.rollout(self.tank, start, 1, parameters={"cell": cell, "depth": depth}).height[-1]
        error = (heights[2:] + heights[:-2] - 2 * from_rest)[:, MARGIN - 1 : 1 - MARGIN, MARGIN - 1 : 1 - MARGIN]
        return error.diff(dim=1).square().mean() + error.diff(dim=2).square().mean()

    def loss(self, generator: torch.Generator) -> Iterator[Tensor]:
        number = sum(self.progress.share >= end for end in LEVEL_ENDS)
        level = self.levels[number]
        for part in level.parts():
            error = level(self.floor, self.heights(part)) - level.clip[part]
            yield ((error / self.change).square() + 0.2).sqrt().sum() / level.clip.numel()  # a glint counts for little
        yield SMOOTHNESS[number] * (self.centred() * self.ripples.wavenumber).square().mean()
        if self.has_physics:
            yield WAVE_WEIGHT * self.wave_error()

    def fitted(self) -> Tensor:
        level = self.levels[-1]
        return torch.cat([level(self.floor, self.heights(part)) for part in level.parts()])

    def still_floor(self) -> Image.Image:
        """As the camera would see it through flat water."""
        return to_picture(self.levels[-1](self.floor, torch.zeros_like(self.heights(slice(1))))[0])

    def measure(self) -> Metrics:
        unexplained = (self.fitted() - self.levels[-1].clip).square().mean() / self.change**2
        return {"explained": max(1 - float(unexplained), 0.0)}

    def verdict(self, before: Metrics, after: Metrics) -> tuple[bool, str]:
        sentence = f"The waves explain {after['explained']:.1%} of what changes in the clip (target: {EXPLAINED:.0%})."
        return after["explained"] >= EXPLAINED, sentence

    def picture(self) -> Image.Image:
        return panels.captioned(self.still_floor(), "The floor")

    def frames(self) -> Iterator[Image.Image]:
        for given, fitted in zip(self.levels[-1].clip, self.fitted(), strict=True):
            yield panels.captioned(to_picture(torch.cat([given, fitted], 1)), "The clip, and below it the fit")

    def save(self, folder: Path) -> None:
        panels.save(self.still_floor(), folder / "floor.png")
        run_folder.write_array(folder / "heights.npy", self.heights()[:, MARGIN:-MARGIN, MARGIN:-MARGIN])


if __name__ == "__main__":
    cli.run_script(SeeThrough)
