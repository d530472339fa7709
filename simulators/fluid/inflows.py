"""What enters by the inflows. Where no open side is in reach, as much must leave by them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from difflab.simulators import elements
from difflab.simulators.fluid.grid import Grid
from difflab.simulators.fluid.sides import Side
from difflab.simulators.fluid.solids import wetted

_BALANCED = 1e-3  # what enters less what leaves, over their sum


def inflow_wind(grid: Grid, sides: tuple[Side, ...], values: Mapping[str, Tensor]) -> Tensor:
    """The velocity outside the open sides, (batch, ..., axes): each inflow's, straight across the box.

    Several inflows are weighted by their mean squares.
    """
    total = values["viscosity"].new_zeros(1, *grid.shape, grid.dimension)
    weights = total.new_tensor(torch.finfo(torch.float32).tiny)
    for side in (side for side in sides if side.kind == "inflow"):
        velocity = values[f"{side.name}_velocity"].unsqueeze(1 + side.axis).double()
        weight = velocity.square().mean(tuple(range(1, velocity.dim())), keepdim=True)
        total, weights = total + weight * velocity, weights + weight
    return (total / weights).to(values["viscosity"])


def balanced_inflows(
    grid: Grid, sides: tuple[Side, ...], velocities: Mapping[str, Tensor], solid: Tensor, regions: Tensor
) -> dict[Side, Tensor]:
    """The inward speed through each face, (batch, the side's cells...). A solid shuts its share of a face.

    A sealed region's small surplus is spread over its faces, since even one of rounding would leave no pressure that
    solves its equation. A larger one raises `ValueError`.
    """
    inlets = [side for side in sides if side.kind == "inflow"]
    if not inlets:
        return {}

    def beside(cells: Tensor, side: Side) -> Tensor:
        return cells.select(1 + side.axis, side.cell(grid)).flatten(1)

    parts = [-s.outward * velocities[s.name][..., s.axis].flatten(1) * wetted(beside(solid, s)) for s in inlets]
    speeds = elements.joined(parts)
    region = torch.cat([beside(regions, side) for side in inlets], dim=1).expand_as(speeds)
    none = speeds.new_zeros(len(speeds), 1 + int(region.max()) if region.numel() else 1, dtype=torch.float64)
    net, total = (none.scatter_add(1, region, some.double()).gather(1, region) for some in (speeds, speeds.abs()))
    surplus = (net / total.clamp(min=1e-100)).to(speeds) * (region > 0)
    if (surplus.abs() > _BALANCED).any():
        raise ValueError(
            "What an inflow lets in has no way out, and the fluid cannot be compressed. Leave a path between the "
            'solids to a side that is "open", or let as much leave by an inflow as enters.'
        )
    parts = list((speeds - surplus * speeds.abs()).split([part.shape[1] for part in parts], dim=1))
    return {side: part.unflatten(1, side.shape(grid)) for side, part in zip(inlets, parts, strict=True)}
