"""The smooth surface through a grid of heights, mirrored at the pool's walls, or else periodic.

Heights are (batch, rows, columns). A place on the grid is in cells, and is 0 at the first cell's centre.
"""

import torch
from torch import Tensor

import difflab as dl
from difflab.language import Array, Static, Value, func, ti

TAPS = 8  # of Lagrange's polynomial. On a wave 8 cells long, its slope is right to 0.01%.
_NEWTON_STEPS = 3
_LEAST_GRAZE = 0.2  # a wave that would hide what is behind it is seen at a graze instead


@func
def split(place: Value, size: Value) -> Value:
    """The cell at or before a place, and the fraction beyond it. The mirrored pool repeats after twice its size."""
    near = place - 2 * size * ti.floor(place / (2 * size) + 0.25)
    near = ti.min(ti.max(near, -1.0 * size), 2.0 * size)
    cell = ti.floor(near)
    return int(cell), near - cell


@func
def mirrored(cell: Value, size: Value) -> Value:
    folded = ti.max(cell, -1 - cell)
    folded = ti.min(folded, 2 * size - 1 - folded)
    return ti.min(ti.max(folded, -1 - folded), size - 1)


@func
def inside(cell: Value, size: Value, is_periodic: Static) -> Value:
    return cell % size if ti.static(is_periodic) else mirrored(cell, size)


@func
def _lagrange(t: Value, tap: Static, is_slope: Static) -> Value:
    """The weight of one tap, for the value or the slope at `t` beyond the last tap of the first half."""
    weight, slope = 1.0, 0.0
    for other in ti.static(range(TAPS)):
        if ti.static(other != tap):
            factor = (t + (TAPS // 2 - 1 - other)) * (1 / (tap - other))
            weight, slope = weight * factor, slope * factor + weight * (1 / (tap - other))
    return slope if ti.static(is_slope) else weight


@dl.op(
    outputs={"found": lambda values, places, *_: (len(values), places.shape[1], values.shape[2])}, check_indices=False
)
def _interpolate_rows(values: Array, places: Array, is_slope: Static, is_periodic: Static, found: Array) -> None:
    for b, i, j in ti.ndrange(*found.shape):
        row, t = split(places[b, i], values.shape[1])
        total = 0.0
        for tap in ti.static(range(TAPS)):
            near = inside(row + tap + 1 - TAPS // 2, values.shape[1], is_periodic)
            total += _lagrange(t, tap, is_slope) * values[b, near, j]
        found[b, i, j] = total


def sample(height: Tensor, rows: Tensor, columns: Tensor, is_periodic: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The height, and its rise per cell down and across, at these (batch, count) places along each axis."""
    rows, columns = (places.expand(len(height), -1) for places in (rows, columns))
    by_columns = height.mT.contiguous()

    def interpolate(values: Tensor, places: Tensor, is_slope: bool) -> Tensor:
        found: Tensor = _interpolate_rows(values, places, is_slope, is_periodic)
        return found

    level, across = (interpolate(by_columns, columns, is_slope).mT.contiguous() for is_slope in (False, True))
    return interpolate(level, rows, False), interpolate(level, rows, True), interpolate(across, rows, False)


@func
def _catmull_rom(t: Value) -> Value:
    """The weights of four taps for the value, and for the slope."""
    s = 1 - t
    of_value = ti.Vector([-t * s * s, s * (2 + t * (2 - 3 * t)), t * (2 + s * (2 - 3 * s)), -s * t * t])
    of_slope = ti.Vector([s * (3 * t - 1), t * (9 * t - 10), s * (10 - 9 * s), t * (1 - 3 * s)])
    return of_value / 2, of_slope / 2


@dl.op(
    outputs={"met": lambda height, rows, columns, _: (len(height), rows.shape[1], columns.shape[1])},
    check_indices=False,
)
def _meet(height: Array, rows: Array, columns: Array, is_periodic: Static, met: Array) -> None:
    for b, i, j in ti.ndrange(*met.shape):
        level = 0.0
        for _ in ti.static(range(_NEWTON_STEPS)):
            row, down = split(rows[b, i, 0] + level * rows[b, i, 1], height.shape[1])
            column, across = split(columns[b, j, 0] + level * columns[b, j, 1], height.shape[2])
            (by_row, by_row_slope), (by_column, by_column_slope) = _catmull_rom(down), _catmull_rom(across)
            near = ti.Matrix.zero(float, 4, 4)
            for m, n in ti.static(ti.ndrange(4, 4)):
                own_row = inside(row + m - 1, height.shape[1], is_periodic)
                near[m, n] = height[b, own_row, inside(column + n - 1, height.shape[2], is_periodic)]
            line = near @ by_column
            rise = rows[b, i, 1] * by_row_slope.dot(line) + columns[b, j, 1] * by_row.dot(near @ by_column_slope)
            level += (by_row.dot(line) - level) / ti.max(1 - rise, _LEAST_GRAZE)
        met[b, i, j] = level


def meet_rays(height: Tensor, places: list[Tensor], leans: list[Tensor], is_periodic: bool) -> Tensor:
    """The height at which each ray of a grid meets the surface.

    For the rows and then the columns, (batch, count): the `places` at which rays pass the level of still water, and
    their `leans`, the cells that they move for each unit of height.
    """
    rays = [
        torch.stack([place, lean], 2).expand(len(height), -1, -1) for place, lean in zip(places, leans, strict=True)
    ]
    met: Tensor = _meet(height, *rays, is_periodic)
    return met
