"""How gentle the ripples must be, so that it is water that fools the network, and not noise."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from difflab import quantities
from difflab.vision.render.water_renderer import WaterRenderer
from difflab.vision.ripples import SHORTEST_WAVELENGTH, long_wave_share, steepness

MAX_SLOPE, MAX_DISPLACEMENT, MIN_LONG_WAVE_SHARE = 0.4, 2.5, 0.9
_FINEST = 2.0  # pixels
_FREE, _INSIDE = 0.8, 1 - 1e-4  # of a limit: where its penalty starts, and where a surface that passes it is put


class Roughness(NamedTuple):
    """Of each surface."""

    max_slope: Tensor
    mean_displacement: Tensor
    long_wave_share: Tensor


@dataclasses.dataclass(frozen=True)
class Limits:
    """In pixels. Surfaces are (batch, rows, columns)."""

    camera: WaterRenderer
    slope: float = MAX_SLOPE
    wavelength: float = SHORTEST_WAVELENGTH
    displacement: float = MAX_DISPLACEMENT

    def measure(self, surfaces: Tensor) -> Roughness:
        slopes = steepness(surfaces).amax((1, 2))
        return Roughness(slopes, self._displacement(surfaces), long_wave_share(surfaces, self.wavelength))

    def hold(self, found: Roughness) -> Tensor:
        is_gentle = (found.max_slope <= self.slope) & (found.mean_displacement <= self.displacement)
        return is_gentle & (found.long_wave_share >= MIN_LONG_WAVE_SHARE)

    def penalty(self, surfaces: Tensor) -> Tensor:
        """It grows near each limit, and is the same for the same share of any limit."""
        return (
            4.8 * (steepness(surfaces) / self.slope - _FREE).relu().square().sum((1, 2))
            + 312.5 * (self._displacement(surfaces) / self.displacement - _FREE).relu().square()
            + 3000 * (MIN_LONG_WAVE_SHARE + 0.04 - long_wave_share(surfaces, self.wavelength)).relu().square()
        )

    @torch.no_grad()
    def scale(self, surfaces: Tensor) -> Tensor:
        """(batch, 1, 1), at most 1: what brings each within the limits on slope and displacement."""
        by_slope = (_INSIDE * self.slope / steepness(surfaces).amax((1, 2), keepdim=True)).clamp(max=1)
        # Refraction is not quite linear in the slope, so the second limit gets more room.
        by_displacement = 0.99 * self.displacement / self._displacement(by_slope * surfaces)
        return by_slope * by_displacement.clamp(max=1)[:, None, None]

    def _displacement(self, surfaces: Tensor) -> Tensor:
        distance: Tensor = self.camera.displacement(surfaces).norm(dim=-1)
        return distance.mean((1, 2))


def checked_limits(camera: WaterRenderer, slope: float, wavelength: float, displacement: float) -> Limits:
    if not _FINEST <= wavelength <= max(camera.floor.shape[1:]):
        raise ValueError(
            f"The shortest wavelength is {wavelength:g} pixels. It must be at least {_FINEST:g}, and at most the "
            f"photo's longer side, {max(camera.floor.shape[1:])}."
        )
    return Limits(camera, quantities.size("max_slope", slope, may_be_zero=False), wavelength, displacement)
