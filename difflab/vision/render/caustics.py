"""The sunlight on the floor of a pool, over that under still water. Lengths are in the floor's pixels.

The sun shines through each cell of the surface as a beam, which lights a box of the floor evenly. Neighbouring boxes
share their edges, so light that is spread out has no stripes. A box of any size adds to four corners of a table, whose
running sums are the light.
"""

import torch
from torch import Tensor

import difflab as dl
from difflab.language import Array, Static, Value, func, ti
from difflab.vision.render import water_optics as optics
from difflab.vision.render import water_surface

MARGIN = 8  # pixels around the floor whose beams are followed too. Light that leaves those is mirrored back.
_NARROWEST = 0.25  # of a box, in pixels


@dl.op(outputs={"landing": lambda level, *_: (len(level), 3, *level.shape[1:])}, check_indices=False)
def _refract(level: Array, down: Array, across: Array, scale: Array, water: Array, sun: Array, landing: Array) -> None:
    """How far from its place under still water each ray lands, and how much more light it brings.

    `scale` makes a slope of a rise, and `water` has the depth and the refractive index.
    """
    for b, i, j in ti.ndrange(*level.shape):
        depth, index, toward_sun = water[b, 0], water[b, 1], ti.Vector([sun[b, 0], sun[b, 1], sun[b, 2]])
        normal = optics.normal_of(ti.Vector([scale[0] * down[b, i, j], scale[1] * across[b, i, j]]))
        still = depth * optics.drift(toward_sun, ti.Vector([0.0, 0.0, 1.0]), index)
        moved = ti.max(depth + level[b, i, j], 0.0) * optics.drift(toward_sun, normal, index) - still
        cosine = optics.cos_incidence(toward_sun, normal)
        entering = cosine / normal[2] * (1 - optics.reflectance(cosine, index))
        landing[b, 0, i, j], landing[b, 1, i, j] = moved[0], moved[1]
        landing[b, 2, i, j] = entering / ti.max(toward_sun[2] * (1 - optics.reflectance(toward_sun[2], index)), 1e-12)


@func
def _corners(landing: Static, b: Value, which: Static, i: Value, j: Value) -> Value:
    return ti.Vector([landing[b, which, i + m, j + n] for m, n in ti.static(ti.ndrange(2, 2))])


@func
def _edges(corners: Value, size: Value) -> Value:
    """Of the box with the centre and the spread of a beam's corners, along one axis."""
    down, across = corners.dot(ti.Vector([-0.5, -0.5, 0.5, 0.5])), corners.dot(ti.Vector([-0.5, 0.5, -0.5, 0.5]))
    half_width = ti.sqrt(ti.max(down * down + across * across, _NARROWEST**2)) / 2
    centre = corners.sum() / 4
    centre = ti.min(abs(centre - 2 * size * ti.floor(centre / (2 * size) + 0.5)), size)
    return ti.Vector([ti.max(centre - half_width, 0.0), ti.min(centre + half_width, size)])


@func
def _steps(edges: Value, size: Value) -> Value:
    """Four cells, and the steps there whose running sum is the share of a box in each cell."""
    cells = ti.min(ti.floor(edges), size - 1.0)
    beyond, (first, last) = edges - cells, ti.math.clamp(int(cells), 0, size - 1)
    steps = ti.Vector([1 - beyond[0], beyond[0], beyond[1] - 1, -beyond[1]]) / (edges[1] - edges[0])
    return ti.Vector([first, first + 1, last, last + 1]), steps


@dl.op(
    outputs={"table": lambda landing, beams: (len(landing), *((side - 1) // beams + 1 for side in landing.shape[2:]))},
    check_indices=False,
)
def _mark_boxes(landing: Array, beams: Static, table: Array) -> None:
    for b, i, j in ti.ndrange(landing.shape[0], landing.shape[2] - 1, landing.shape[3] - 1):
        height, width = table.shape[1] - 1, table.shape[2] - 1
        down = _corners(landing, b, 0, i, j) + (i + ti.Vector([0.0, 0.0, 1.0, 1.0])) / beams
        across = _corners(landing, b, 1, i, j) + (j + ti.Vector([0.0, 1.0, 0.0, 1.0])) / beams
        rows, by_row = _steps(_edges(down, height), height)
        columns, by_column = _steps(_edges(across, width), width)
        light = _corners(landing, b, 2, i, j).sum() / (4 * beams**2)
        for m, n in ti.static(ti.ndrange(4, 4)):
            table[b, rows[m], columns[n]] += light * by_row[m] * by_column[n]


def sunlight(
    height: Tensor, size: tuple[int, int], beams: int, water: Tensor, sun: Tensor, is_periodic: bool
) -> Tensor:
    """(batch, rows, columns) for a floor of this `size` and its `MARGIN`, with `beams` along a pixel's side.

    `water` has each environment's depth and refractive index, and `sun` its direction.
    """
    scale = [cells / pixels for cells, pixels in zip(height.shape[1:], size, strict=True)]
    slant = optics.still_offset(water[:, 0], water[:, 1], sun)
    places = []
    for axis, pixels in enumerate(size):
        edges = torch.arange((pixels + 2 * MARGIN) * beams + 1, dtype=height.dtype, device=height.device) / beams
        places.append((edges - MARGIN + slant[:, axis, None]) * scale[axis] - 0.5)
    landing = _refract(
        *water_surface.sample(height, places[0], places[1], is_periodic), height.new_tensor(scale), water, sun
    )
    table: Tensor = _mark_boxes(landing.double(), beams)  # a running sum gathers the rounding of all before it
    return table[:, :-1, :-1].cumsum(2).cumsum(1).to(height.dtype)
