"""Measures the flow and the density at the start of each substep. Stages compare with these, so units do not matter.

A typical size is a mean of squares that is weighted by those squares, so that calm or clear cells do not lower it.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.fluid.grid import Grid, stride

_TINY = 1e-30  # keeps 0 / 0 at 0
_BY_SPEED = 0.0125  # cells: the viscosity with which solids stop an inviscid fluid, over its typical speed
# A difference in density is flat below these shares of the typical difference, and of the density itself.
_FLAT_BY_DIFFERENCE, _FLAT_BY_DENSITY = 1e-4, 1e-7


def flow_scales(grid: Grid) -> dl.Step:
    """Writes `solid_viscosity`."""
    stages = [grid.over_cells(sum_speeds), find_solid_viscosity]
    return dl.Step(stages, scratch=dict.fromkeys(["speed_squares", "speed_fourths", "solid_viscosity"], ()))


def density_scales(grid: Grid) -> dl.Step:
    """Writes `per_density`, over which densities are near 1, and in that unit `flat_square`."""
    stages = [grid.over_cells(sum_density), find_unit, grid.over_cells(sum_differences), find_flat]
    sums = "gross_density", "density_squares", "difference_squares", "difference_fourths"
    return dl.Step(stages, scratch=dict.fromkeys([*sums, "per_density", "least_flat", "flat_square"], ()))


@func
def of_cell(p: dl.Frame, i: Value, value: Value) -> Value:
    return ti.select(p.is_cell[i], value, 0)


@dl.stage(check_indices=False)
def sum_speeds(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    i, square = p.start + k, 0.0
    for axis in ti.static(range(p.dimension)):
        square += of_cell(p, i, now.flow_0[axis, i]) ** 2
    now.speed_squares += square
    now.speed_fourths += square**2


@dl.stage(check_indices=False)
def find_solid_viscosity(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    typical_square = now.speed_fourths / (now.speed_squares + _TINY)
    now.solid_viscosity = ti.sqrt(p.viscosity**2 + _BY_SPEED**2 * typical_square + _TINY)


@dl.bookkeeping(check_indices=False)
def sum_density(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    i = p.start + k
    now.gross_density += abs(of_cell(p, i, now.density_0.flat[i])) + abs(p.dt * p.source[i])


@dl.bookkeeping(check_indices=False, second_order=True)
def find_unit(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """The unit only keeps squares from underflowing, and no result depends on it."""
    mean = now.gross_density / p.cells
    now.per_density = ti.select(mean > p.tiny, 1 / mean, 0)
    now.least_flat = ti.min(p.linear_below * now.per_density, 1e15)


@dl.stage(check_indices=False)
def sum_differences(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    i = p.start + k
    own, added = now.per_density * now.density_0.flat[i], now.per_density * p.dt * p.source[i]
    square = added**2
    for axis, way in ti.static([(axis, way) for axis in range(p.dimension) for way in (-1, 1)]):
        square += (now.per_density * now.density_0.flat[i + way * stride(p, axis)] - own) ** 2
    now.density_squares += of_cell(p, i, own**2)
    now.difference_squares += of_cell(p, i, square)
    now.difference_fourths += of_cell(p, i, square) ** 2


@dl.stage(check_indices=False)
def find_flat(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    by_density = _FLAT_BY_DENSITY**2 * now.density_squares / p.cells + _TINY
    typical_square = now.difference_fourths / (now.difference_squares + by_density)
    now.flat_square = _FLAT_BY_DIFFERENCE**2 * typical_square + by_density + now.least_flat**2
