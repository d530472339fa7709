"""Where a camera above a pool has its rays, and where they meet the surface. Lengths are in the floor's pixels.

The picture is rectified: its pixels are an even grid on the level of still water, placed so that the floor fills it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from difflab.torch_modes import has_derivative
from difflab.vision.render import water_optics as optics
from difflab.vision.render import water_surface

_MARGIN = water_surface.TAPS // 2  # cells


class Rays(NamedTuple):
    """A grid of them. Along each axis, a ray has its place on the level of still water, and its lean."""

    level: Tensor  # (batch, rows, columns): the height at which it meets the surface
    down: Tensor  # the rise of that from cell to cell
    across: Tensor
    rows: Tensor  # (batch, rows, 2)
    columns: Tensor
    lens: Tensor  # (batch, 3): the cells in a unit of length down and across, and 1 over the eye's height


class View:
    """`tilt` is (batch, 2). The rest are (batch,), and `nearness` is 1 over the distance."""

    def __init__(
        self, size: tuple[int, int], tilt: Tensor, nearness: Tensor, depth: Tensor, index: Tensor, is_periodic: bool
    ) -> None:
        self._size, self._lean, self._is_periodic = size, tilt.tan(), is_periodic
        toward_eye = torch.nn.functional.normalize(torch.cat([self._lean, torch.ones_like(tilt[:, :1])], 1))
        self._offset = optics.still_offset(depth, index, toward_eye)
        self._convergence = (nearness / toward_eye[:, 2])[:, None]
        self._zoom = 1 / (1 + depth / index * nearness)[:, None]
        is_learned = has_derivative(tilt) or has_derivative(nearness)
        self._is_overhead = not (is_learned or (tilt.any() | nearness.any()))

    def rays(self, height: Tensor, count: int) -> Rays:
        """So many along each side of a pixel."""
        cells, margin = height.shape[1:], 0 if self._is_overhead else _MARGIN
        scale = [own / pixels for own, pixels in zip(cells, self._size, strict=True)]
        if not self._is_overhead:
            height = self._as_seen(height, scale)
        centres = [(_counted(pixels * count, height) + 0.5) / count for pixels in self._size]
        down, across = (centres[axis] * scale[axis] + (margin - 0.5) for axis in range(2))
        surface = water_surface.sample(height, down, across, self._is_periodic)
        rows, columns = (torch.stack(self._place_and_lean(centres[axis], axis), 2) for axis in range(2))
        lens = torch.cat([height.new_tensor(scale) / self._zoom, self._convergence], 1)
        return Rays(*surface, rows, columns, lens)

    def _as_seen(self, height: Tensor, scale: list[float]) -> Tensor:
        """The height under each cell of the picture, and of its margin."""
        places, leans = [], []
        for axis, cells in enumerate(height.shape[1:]):
            centres = (_counted(cells + 2 * _MARGIN, height) + (0.5 - _MARGIN)) / scale[axis]
            place, lean = self._place_and_lean(centres, axis)
            places.append(place * scale[axis] - 0.5)
            leans.append(lean * scale[axis])
        return water_surface.meet_rays(height, places, leans, self._is_periodic)

    def _place_and_lean(self, in_picture: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """A lean is how far a ray moves along this axis for each unit that it rises."""
        centre = self._size[axis] / 2
        outward = (in_picture - centre) * self._zoom
        return centre + self._offset[:, axis, None] + outward, self._lean[:, axis, None] - outward * self._convergence


def _counted(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)[None]
