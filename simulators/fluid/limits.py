"""What a fluid refuses before it runs, and how many substeps it takes by default."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.simulators.fluid.grid import Grid
from difflab.simulators.fluid.inflows import balanced_inflows
from difflab.simulators.fluid.sides import Side
from difflab.simulators.fluid.solids import sealed_regions
from difflab.simulators.fluid.transport import MOST_COURANT

MOST_CELLS = 2**25  # with the ghosts
_MOST_DIFFUSION = 0.6  # viscosity times substep times dimension. The Runge-Kutta steps are stable to 0.628.
_MOST_SUBSTEPS = 1000  # to take unasked
# The largest Courant number to expect: over a sliding wall's speed, an inflow's, and the cube root of a plume's
# buoyancy flux for each cell of depth.
_BY_WALL, _BY_INFLOW, _BY_PLUME = 1.3, 2.5, 5.0


def shape_of(size: int | Sequence[int]) -> tuple[int, ...]:
    shape = arguments.lengths(size)
    if len(shape) not in (2, 3) or Grid(shape, ()).size > MOST_CELLS:
        raise ValueError(
            f"size must be n, (rows, columns) or (depth, rows, columns), of at most {MOST_CELLS:,} cells with 4 more "
            f"along each axis, not {size}."
        )
    return shape


def tolerance_of(given: float | None) -> float | None:
    if given is None:
        return None
    dl.Allowed(above=0, below=1).check("tolerance", (found := dl.constant("tolerance", given, "Pass a number"))[None])
    return float(found)


def _diffusive_substeps(grid: Grid, viscosity: float) -> float:
    return viscosity * grid.dimension / _MOST_DIFFUSION * (1 - 1e-6)  # the limit itself is allowed, however it rounds


def substeps_for(grid: Grid, sides: Sequence[Side], values: Mapping[str, Tensor]) -> int:
    """The values have not been checked yet, so this must bear any."""

    def largest(value: Tensor) -> float:
        return float(value.nan_to_num(0, 0, 0).abs().max()) if value.numel() else 0.0

    source = torch.atleast_2d(values["source"].double())
    uneven = (source - source.mean((-2, -1), keepdim=True)).relu()  # an even source lifts nothing
    speeds = [_BY_PLUME * (largest(values["buoyancy"]) * largest(uneven.sum((-2, -1)))) ** (1 / 3)]
    for side in (side for side in sides if side.has_velocity):
        speed = largest(torch.atleast_1d(values[f"{side.name}_velocity"]).abs().sum(-1))
        speeds.append(speed * (_BY_INFLOW if side.kind == "inflow" else _BY_WALL))
    needed = max(max(speeds) / MOST_COURANT, _diffusive_substeps(grid, largest(values["viscosity"])))
    if needed > _MOST_SUBSTEPS:
        raise ValueError(
            f"This viscosity or these speeds need about {needed:.3g} substeps. Lengths are in cells, and times "
            "in steps: scale the speeds to about 0.5, and the viscosity with them. Or pass substeps= if you mean it."
        )
    return max(1, math.ceil(needed))


def check_viscosity(grid: Grid, viscosity: Tensor, substeps: int) -> None:
    if viscosity.numel() and (needed := _diffusive_substeps(grid, most := float(viscosity.max()))) > substeps:
        raise ValueError(
            f"A viscosity of {most:g} is unstable with substeps={substeps}. Build the Fluid with "
            f"substeps={math.ceil(needed)}, or keep it to {substeps * _MOST_DIFFUSION / grid.dimension:g}."
        )


def check_walls(sides: Sequence[Side], values: Mapping[str, Tensor]) -> None:
    """Only when a fluid is built. Later the component is not used, so that finite differences may move it."""
    for side in (side for side in sides if side.kind == "no-slip"):
        if values[f"{side.name}_velocity"][..., side.axis].any():
            raise ValueError(
                f"The {side.name} is a wall, which can only slide along itself, so component {side.axis} of its "
                'velocity must be 0. Rows come before columns. To let fluid through, make the side an "inflow".'
            )


def check_inflows(grid: Grid, sides: tuple[Side, ...], values: Mapping[str, Tensor]) -> None:
    """Only when a fluid is built. A rollout finds the same fault as it balances them."""
    if inlets := [side for side in sides if side.kind == "inflow"]:
        solid = arguments.each(values["solid"], *grid.shape)
        velocities = {
            s.name: arguments.each(values[f"{s.name}_velocity"], *s.shape(grid), grid.dimension) for s in inlets
        }
        balanced_inflows(grid, sides, velocities, solid, sealed_regions(sides, solid))
