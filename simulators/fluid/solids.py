"""From each cell's solid share to the drag on each face, and to the regions of fluid that solids seal off.

Solids are a drag σ u, which each stage takes implicitly. For a face between cells of shares a and b, with m their mean:

    σ = ν (4m - 3m²) / ((1 - a)(1 - b)) + ν Σ m'² / (3 - 2m')        summed over the faces beside it

These two terms make a shear flow along a flat wall exact, wherever in a cell the wall lies. A cell that is all solid
has closed faces, and the fluid sticks to its very edge.

So that solids stop an inviscid fluid too, the first term's ν grows with the flow's speed (`scales.py`). The pressure's
matrix is made once for a rollout, so it has a ν of its own, and stages add the difference explicitly.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from difflab.simulators.fluid.grid import Grid, Indices
from difflab.simulators.fluid.sides import Side

Mask = NDArray[np.bool_]

# The matrix's least ν times the substep, on a face that is less open than `_STIFF`. It keeps the difference stable.
_LEAST_DIFFUSION, _STIFF = 0.01, 0.05
_SHUT, _AJAR = 0.001, 0.01  # the openings between which that difference fades in
# So little seeps into a solid's outermost cells that no flow shows it. But they then have the pressure that they would
# have if they began to open, which is what the gradient of a share of exactly 1 needs. None seeps from one region to
# another, or the solve would have to find the pressures that drive so faint a flow.
_SEEPAGE = 1e-13
_HIDDEN, _SHOWN = 0.01, 0.06  # the shares of fluid between which a cell's pressure fades in


class Drag(NamedTuple):
    """On the faces along an axis."""

    mobility: Tensor  # 1 / (1 + duration σ), (batch, durations, ...): 1 in the open, and 0 in a solid
    resistance: Tensor  # the first term over its ν
    implicit: Tensor  # as much of that term as the mobility has


def on_both_sides(grid: Grid, cells: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The values below and above each face along an axis."""
    return grid.pairs(grid.extended(cells, axis), axis)


def free_faces(grid: Grid, sides: tuple[Side, ...], axis: int, like: Tensor, repeats: bool) -> Tensor:
    """1 for each face along an axis that the fluid may move. A periodic side's face is there twice, if it `repeats`."""
    is_free = like.new_ones(grid.shape[axis] + 1)
    for side in sides[2 * axis : 2 * axis + 2]:
        is_free[side.face(grid)] = side.kind == "open" or (side.kind == "periodic" and (repeats or not side.is_upper))
    return is_free.view(-1, *[1] * (grid.dimension - 1 - axis))


def drag(grid: Grid, solid: Tensor, regions: Tensor, axis: int, viscosity: Tensor, durations: Tensor) -> Drag:
    """The first of the stages' `durations` is the substep."""
    below, above = on_both_sides(grid, solid, axis)
    mean, viscosity = (below + above) / 2, viscosity.view(-1, *[1] * grid.dimension)
    is_one_region = torch.eq(*on_both_sides(grid, regions, axis))
    opening = (1 - below) * (1 - above) + _SEEPAGE * (2 - 2 * mean) * is_one_region
    wall, beside = mean**2 / (3 - 2 * mean), torch.zeros_like(mean)
    for other in (other for other in range(grid.dimension) if other != axis):
        lower, upper = grid.pairs(grid.extended(wall, other), other)
        beside = beside + grid.pairs(lower, other)[0] + grid.pairs(upper, other)[1]
    least = _LEAST_DIFFUSION / durations[0] / (1 + (opening / _STIFF) ** 2)
    own_viscosity, blocked = torch.hypot(viscosity, least), blocking(mean)
    total = (
        durations.view(-1, *[1] * grid.dimension) * (own_viscosity * blocked + viscosity * beside * opening)[:, None]
    )
    resistance = _ramp(opening, _SHUT, _AJAR) * blocked / opening.clamp(min=_SHUT)
    return Drag(opening[:, None] / (opening[:, None] + total), resistance, own_viscosity * resistance)


def blocking(mean: Tensor) -> Tensor:
    """The numerator of the drag's first term."""
    return mean * (4 - 3 * mean)


def _ramp(values: Tensor, start: float, end: float) -> Tensor:
    """From 0 to 1, with no kink."""
    rise = ((values - start) / (end - start)).clamp(0, 1)
    ramp: Tensor = rise**3 * (10 + rise * (6 * rise - 15))
    return ramp


def _fade(solid: Tensor) -> Tensor:
    """From 1 to 0 as a cell closes. The pressure in one that is nearly closed may be anything."""
    return _ramp(1 - solid, _HIDDEN, _SHOWN)


def wetted(solid: Tensor) -> Tensor:
    """The share of a cell's face on a side that fluid touches."""
    return (1 - solid) * _fade(solid)


def normals(grid: Grid, sides: tuple[Side, ...], solid: Tensor, mobility: Tensor, axis: int) -> Tensor:
    """Along one axis, the force on solids of a unit of each cell's pressure: how much more its upper face blocks."""
    faces = list(mobility.split([1, grid.shape[axis] - 1, 1], 1 + axis))
    for side in (side for side in sides[2 * axis : 2 * axis + 2] if side.kind not in ("open", "periodic")):
        faces[2 * side.is_upper] = wetted(solid.narrow(1 + axis, side.cell(grid), 1)).expand_as(faces[0])
    return -torch.cat(faces, 1 + axis).diff(dim=1 + axis)


def most_regions(grid: Grid) -> int:
    """Those of a chequerboard, and the open one."""
    return (math.prod(grid.shape) + 1) // 2 + 1


def sealed_regions(sides: tuple[Side, ...], solid: Tensor) -> Tensor:
    """Each cell's region, or for a solid the nearest: 0 if an open side reaches it, else from 1, largest first."""
    regions = [_regions(fluid > _HIDDEN, fluid > 0, sides) for fluid in (1 - solid.detach()).cpu().numpy()]
    return torch.tensor(np.array(regions, np.int64).reshape(solid.shape), device=solid.device)


def has_leaks(grid: Grid, solid: Tensor, regions: Tensor) -> Tensor:
    """For each environment, whether cells that are all but solid join two regions."""
    leaks = [
        (torch.maximum(*on_both_sides(grid, solid, axis)) < 1) & torch.ne(*on_both_sides(grid, regions, axis))
        for axis in range(grid.dimension)
    ]
    return torch.cat([faces.flatten(1) for faces in leaks], dim=1).any(1)


def gauge(grid: Grid, solid: Tensor, regions: Tensor) -> dict[str, Tensor]:
    """What turns the solver's pressure into the state's: zero in solids, and of mean zero where no side fixes it."""
    shown, regions = grid.flat(_fade(solid)), grid.flat(regions)
    totals = shown.new_zeros(len(shown), most_regions(grid), dtype=torch.float64).scatter_add(
        1, regions, shown.double()
    )
    shares = shown * (regions > 0) / totals.clamp(min=1e-20).to(shown).gather(1, regions)
    return {"shown": shown, "region": regions.int(), "share_of_region": shares}


def _regions(is_fluid: Mask, is_ajar: Mask, sides: tuple[Side, ...]) -> Indices:
    """A cell that is only ajar must be in a region that it reaches: another's pressure has another constant."""
    regions = _connected_parts(is_fluid, sides)
    if not regions.any() or is_fluid.all():
        return regions
    regions = _of_nearest_fluid(regions, is_fluid, sides)
    if (is_ajar == is_fluid).all():
        return regions
    parts = _connected_parts(is_ajar, sides)
    part_of, region_of = np.zeros(regions.max() + 1, np.int64), np.zeros(parts.max() + 1, np.int64)
    part_of[regions[is_fluid]] = parts[is_fluid]
    for cells in (is_ajar, is_fluid):
        region_of[parts[cells]] = regions[cells]
    region_of[0] = 0
    return np.where(is_ajar & (part_of[regions] != parts), region_of[parts], regions)


def _of_nearest_fluid(values: Indices, is_fluid: Mask, sides: tuple[Side, ...]) -> Indices:
    from scipy import ndimage

    margins = [(int(side.kind == "periodic"),) * 2 for side in sides[::2]]
    is_solid, wrapped = np.pad(~is_fluid, margins, "wrap"), np.pad(values, margins, "wrap")
    places = ndimage.distance_transform_edt(is_solid, return_distances=False, return_indices=True)
    nearest: Indices = wrapped[tuple(places)]
    return nearest[tuple(slice(by, by + side) for (by, _), side in zip(margins, values.shape, strict=True))]


def _connected_parts(is_fluid: Mask, sides: tuple[Side, ...]) -> Indices:
    """0 for solids and for what an open side reaches, and else from 1, largest first."""
    from scipy import ndimage, sparse  # here, since it takes as long to import as all the simulators

    labels, count = ndimage.label(is_fluid)
    links = [np.zeros((2, 1), labels.dtype)]
    for side in sides:
        near, far = (labels.take(layer, side.axis).ravel() for layer in ((-1, 0) if side.is_upper else (0, -1)))
        if side.kind == "open":
            links.append(np.stack([near, 0 * near]))
        elif side.kind == "periodic":
            links.append(np.stack([near, far])[:, (near > 0) & (far > 0)])
    ends = np.concatenate(links, axis=1)
    graph = sparse.coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(count + 1, count + 1))
    merged = sparse.csgraph.connected_components(graph, directed=False)[1]
    sizes = np.bincount(merged, np.bincount(labels.ravel(), minlength=count + 1))
    sizes[merged[0]] = np.inf
    ranks: Indices = np.argsort(-sizes, kind="stable").argsort()[merged][labels]
    return ranks
