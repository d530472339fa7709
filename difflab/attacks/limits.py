"""How gentle the waves must be, so that it is water that fools the network, and not noise."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor

from difflab import quantities
from difflab.vision.render import water_surface
from difflab.vision.render.water_renderer import WaterRenderer
from difflab.vision.ripples import long_wave_share, steepness

MAX_SLOPE, MAX_DISPLACEMENT, MIN_LONG_WAVE_SHARE = 0.4, 2.5, 0.9
_FINEST = 2.0  # cells
_INSIDE = 1 - 1e-4  # of a limit: where a clip that passes it is put


class Roughness(NamedTuple):
    """Of each clip. The last two are of its roughest frame."""

    max_slope: Tensor
    mean_displacement: Tensor
    long_wave_share: Tensor


@dataclasses.dataclass(frozen=True)
class Limits:
    """For clips of heights, (frames, batch, rows, columns). Lengths are in the camera's unit.

    Their `slopes` take time, so a caller finds them once.
    """

    camera: WaterRenderer
    size: tuple[int, int]  # of the heights' grid
    cell: float
    slope: float
    wavelength: float
    displacement: float

    def slopes(self, clips: Tensor) -> Tensor:
        """At each cell, or at each pixel if those are finer."""
        finer = math.ceil(self.camera.floor.shape[2] / self.size[1])
        if finer == 1:
            return steepness(clips / self.cell)
        rows, columns = ((torch.arange(cells * finer)[None].to(clips) + 0.5) / finer - 0.5 for cells in self.size)
        _, down, across = water_surface.sample(clips.flatten(0, 1) / self.cell, rows, columns, self.camera.periodic)
        slopes: Tensor = (down.square() + across.square() + 1e-12).sqrt().unflatten(0, clips.shape[:2])
        return slopes

    def measure(self, clips: Tensor, slopes: Tensor) -> Roughness:
        roughest = _roughest(clips, slopes)
        return Roughness(slopes.amax((0, 2, 3)), self._displacement(roughest), self._long_wave_share(roughest))

    def hold(self, found: Roughness) -> Tensor:
        is_gentle = (found.max_slope <= self.slope) & (found.mean_displacement <= self.displacement)
        return is_gentle & (found.long_wave_share >= MIN_LONG_WAVE_SHARE)

    def penalty(self, clips: Tensor, slopes: Tensor, free: float) -> Tensor:
        """It grows past the `free` share of each limit, and is the same for the same share of any limit."""
        roughest = _roughest(clips, slopes)
        return (
            4.8 * (slopes / self.slope - free).relu().square().sum((2, 3)).mean(0)
            + 312.5 * (self._displacement(roughest) / self.displacement - free).relu().square()
            + 3000 * (MIN_LONG_WAVE_SHARE + 0.04 - self._long_wave_share(roughest)).relu().square()
        )

    def excess(self, clips: Tensor) -> float:
        """The greatest share of the limits on slope and displacement that any of them takes."""
        found = self.measure(clips, self.slopes(clips))
        return float(torch.maximum(found.max_slope / self.slope, found.mean_displacement / self.displacement).max())

    @torch.no_grad()
    def scale(self, clips: Tensor, slopes: Tensor) -> Tensor:
        """(batch, 1, 1), at most 1: what brings each within the limits on slope and displacement."""
        by_slope = (_INSIDE * self.slope / slopes.amax((0, 2, 3))).clamp(max=1)[:, None, None]
        # Refraction is not quite linear in the slope, so the second limit gets more room.
        by_displacement = 0.99 * self.displacement / self._displacement(by_slope * _roughest(clips, slopes))
        return by_slope * by_displacement.clamp(max=1)[:, None, None]

    def _long_wave_share(self, surfaces: Tensor) -> Tensor:
        return long_wave_share(surfaces / self.cell, self.wavelength / self.cell)

    def _displacement(self, surfaces: Tensor) -> Tensor:
        distance: Tensor = self.camera.displacement(surfaces).norm(dim=-1)
        return distance.mean((1, 2))


def _roughest(clips: Tensor, slopes: Tensor) -> Tensor:
    frames = slopes.detach().sum((2, 3)).argmax(0)
    return clips[frames, torch.arange(len(frames), device=frames.device)]


def checked_limits(
    camera: WaterRenderer, size: tuple[int, int], slope: float, wavelength: float, displacement: float
) -> Limits:
    cell = float(camera.pixel_size.detach()) * camera.floor.shape[2] / size[1]
    if not _FINEST <= round(wavelength / cell, 4) <= max(size):
        raise ValueError(
            f"The shortest wavelength is {wavelength / cell:g} cells of the water. It must be at least {_FINEST:g}, "
            f"and at most the longer side, {max(size)}."
        )
    slope = quantities.size("max_slope", slope, may_be_zero=False)
    return Limits(camera, size, cell, slope, wavelength, displacement)
