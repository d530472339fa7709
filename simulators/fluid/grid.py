"""How the stages see a grid: flat, with layers of ghost cells around it, so that a neighbour is a fixed stride away.

One stage then serves every size, both dimensions and all kinds of side, and its lanes meet no edges. A scalar field has
the shape `Grid.box` and is read through `.flat`. A vector field is (component, flat), each on its cell's lower face.
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

import difflab as dl
from difflab.language import Static, Value, func, ti

Indices = NDArray[np.int64]


@dataclasses.dataclass(frozen=True)
class Grid:
    shape: tuple[int, ...]
    is_periodic: tuple[bool, ...]
    ghosts: int = 2  # layers on each side

    @property
    def dimension(self) -> int:
        return len(self.shape)

    @property
    def padded(self) -> tuple[int, ...]:
        return tuple(side + 2 * self.ghosts for side in self.shape)

    @property
    def box(self) -> tuple[int, ...]:
        """The padded slabs, rows and columns. A 2-D grid is one slab."""
        return (1, *self.padded)[-3:]

    @property
    def size(self) -> int:
        return math.prod(self.padded)

    @property
    def strides(self) -> list[int]:
        return [math.prod(self.padded[axis + 1 :]) for axis in range(self.dimension)]

    def coarser(self) -> "Grid":
        return Grid(tuple((side + 1) // 2 for side in self.shape), self.is_periodic, ghosts=1)

    def over_cells(self, stage: Any, margin: int = 0, /, **names: Hashable) -> Any:
        """For a stage of one index k, whose cell is `p.start + k`: from the first cell to the last, ghosts included."""
        start = self.ghosts * sum(self.strides) - margin
        return stage.over(self.size - 2 * start).bind(start=start, **self.named_strides, **names)

    def over_faces(self, stage: Any, /, **names: Hashable) -> Any:
        """The same with one more layer, which has the upper sides' faces."""
        return self.over_cells(stage, self.strides[0], **names)

    def over_box(self, stage: Any, copies: int = 1, /, **names: Hashable) -> Any:
        """For a stage of (slab, row, column), which finds its cell by `place`. There may be `copies` of each slab."""
        slabs, rows, columns = (1, *self.shape)[-3:]
        origin = self.ghosts * sum(self.strides)
        return stage.over(copies * slabs, rows, columns).bind(origin=origin, **self.named_strides, **names)

    @property
    def named_strides(self) -> dict[str, int]:
        return {"row_stride": self.strides[-2], "slab_stride": self.box[1] * self.box[2]}

    def flat(self, values: Tensor) -> Tensor:
        """Zeros around the last axes, flattened. An axis may have one more entry than cells, as its faces do."""
        sizes = zip(values.shape[-self.dimension :], self.padded, strict=True)
        widths = [(self.ghosts, padded - self.ghosts - size) for size, padded in sizes]
        return pad(values, [width for pair in reversed(widths) for width in pair]).flatten(-self.dimension)

    def flat_extended(self, values: Tensor) -> Tensor:
        """As `flat`, but the ghosts have the values of the far end if that is periodic, and else the nearest."""
        for axis, side in enumerate(self.shape):
            index = torch.arange(-self.ghosts, side + self.ghosts, device=values.device)
            index = index % side if self.is_periodic[axis] else index.clamp(0, side - 1)
            values = values.index_select(axis - self.dimension, index)
        return values.flatten(-self.dimension)

    def flat_faces(self, components: Sequence[Tensor]) -> Tensor:
        return torch.stack([self.flat(component) for component in components], dim=-2)

    def numbers(self) -> Indices:
        """Each padded cell's flat index."""
        return np.arange(self.size).reshape(self.padded)

    def region(self, axis: int = -1, layer: int = 0, faces: int = -1) -> tuple[Any, ...]:
        """Indexes padded arrays: all the cells, or the faces along the axis `faces`; but along `axis`, one layer."""
        spans = (slice(self.ghosts, self.ghosts + side + (a == faces)) for a, side in enumerate(self.shape))
        return tuple(self.ghosts + layer if a == axis else span for a, span in enumerate(spans))

    def wrapping(self, layers: int = 1) -> Indices:
        """Rows of (a ghost, the cell that it repeats) across the periodic sides."""
        numbers, pairs = self.numbers(), [np.empty((0, 2), np.int64)]
        for axis in (axis for axis, is_periodic in enumerate(self.is_periodic) if is_periodic):
            side = self.shape[axis]
            for layer in (*range(-layers, 0), *range(side, side + layers)):
                pairs.append(np.stack([numbers[self.region(axis, k)].ravel() for k in (layer, layer % side)], axis=1))
        return np.concatenate(pairs)

    def extended(self, values: Tensor, axis: int) -> Tensor:
        """With one more layer at each end of an axis: from the other end if it is periodic, and else repeated."""
        axis -= self.dimension
        first, last = values.narrow(axis, 0, 1), values.narrow(axis, -1, 1)
        return torch.cat([last, values, first] if self.is_periodic[axis] else [first, values, last], axis)

    def pairs(self, values: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """Each entry but the last along an axis, and each but the first."""
        axis -= self.dimension
        return values.narrow(axis, 0, values.shape[axis] - 1), values.narrow(axis, 1, values.shape[axis] - 1)


@func
def stride(p: dl.Frame, axis: Static) -> Value:
    if ti.static(axis == p.dimension - 1):
        return 1
    else:
        return p.row_stride if ti.static(axis == p.dimension - 2) else p.slab_stride


@func
def place(p: dl.Frame, slab: Value, row: Value, column: Value) -> Value:
    return p.origin + slab * p.slab_stride + row * p.row_stride + column
