"""What the stages find in `p`, from a fluid's parameters. It is computed once a rollout, by torch."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from difflab.simulators import elements, grids
from difflab.simulators.fluid import hierarchy, partitions, solids, wind
from difflab.simulators.fluid.grid import Grid
from difflab.simulators.fluid.inflows import balanced_inflows, inflow_wind
from difflab.simulators.fluid.sides import Side, density_ghosts, open_faces, velocity_ghosts
from difflab.simulators.fluid.step import TWELFTHS

Values = Mapping[str, Tensor]


def derived(grid: Grid, sides: tuple[Side, ...], values: Values, substep: float) -> dict[str, Tensor]:
    like, regions = values["viscosity"], solids.sealed_regions(sides, values["solid"])
    fans = {
        name: grids.footprints(values["fans"], values["fan_radius"], grid.shape, axis, grid.is_periodic[axis])
        for axis, name in enumerate(("fan_slabs", "fan_rows", "fan_columns")[-grid.dimension :])
    }
    return {
        "viscosity": values["viscosity"],
        "buoyancy": values["buoyancy"],
        "source": grid.flat(values["source"]),
        "force": _on_faces(grid, values["force"]),
        "wind": grid.flat_extended(inflow_wind(grid, sides, values).movedim(-1, 1)),
        **(wind.tables(grid, sides, values["solid"]) if wind.follows_first_flow(sides) else {}),
        "cells": like.new_tensor([math.prod(grid.shape)]),
        "is_cell": grid.flat(like.new_ones(1, *grid.shape, dtype=torch.int32)),
        **fans,
        **_of_sides(grid, sides, values, regions),
        **partitions.tables(grid, values["solid"], regions),
        "has_leaks": solids.has_leaks(grid, values["solid"], regions).int(),
        **solids.gauge(grid, values["solid"], regions),
        **_of_solids(grid, sides, values["solid"], regions, values["viscosity"], substep),
    }


def _on_faces(grid: Grid, vectors: Tensor) -> Tensor:
    """From the cells' lower faces to all."""
    axes = range(grid.dimension)
    return grid.flat_faces([solids.on_both_sides(grid, vectors[..., axis], axis)[1] for axis in axes])


def _of_solids(
    grid: Grid, sides: tuple[Side, ...], solid: Tensor, regions: Tensor, viscosity: Tensor, substep: float
) -> dict[str, Tensor]:
    durations = solid.new_tensor(TWELFTHS) / 12 * substep
    mobilities, blockages, shares, normals, resistances, implicit_drags = [], [], [], [], [], []
    for axis in range(grid.dimension):
        mobility, resistance, implicit_drag = solids.drag(grid, solid, regions, axis, viscosity, durations)
        once = solids.free_faces(grid, sides, axis, solid, repeats=False)
        mobilities.append(mobility * solids.free_faces(grid, sides, axis, solid, repeats=True))
        blockages.append((1 - mobility[:, -1]) * once)
        normals.append(solids.normals(grid, sides, solid, mobility[:, -1], axis))
        shares.append(torch.add(*solids.on_both_sides(grid, solid, axis)) / 2 * once)
        resistances.append(resistance * once)
        implicit_drags.append(implicit_drag * once)
    return {
        "mobility": grid.flat_faces(mobilities),
        "resistance": grid.flat_faces(resistances),
        "implicit_drag": grid.flat_faces(implicit_drags),
        "blockage": grid.flat_faces(blockages),
        "normals": grid.flat_faces(normals),
        "face_solid": grid.flat_faces(shares),
        **hierarchy.tables(grid, mobilities),
    }


def _of_sides(grid: Grid, sides: tuple[Side, ...], values: Values, regions: Tensor) -> dict[str, Tensor]:
    ghosts, like = velocity_ghosts(grid, sides), values["viscosity"]
    velocities = {side.name: values[f"{side.name}_velocity"] for side in sides if side.has_velocity}
    entering = balanced_inflows(grid, sides, velocities, values["solid"], regions)
    for side, inflow in entering.items():
        parts = list(velocities[side.name].unbind(-1))
        parts[side.axis] = -side.outward * inflow
        velocities[side.name] = torch.stack(torch.broadcast_tensors(*parts), dim=-1)
    given = elements.joined([like.new_zeros(1, 1), *(velocity.flatten(1) for velocity in velocities.values())])
    tables = {
        "velocity_ghosts": ghosts.places,
        "ghost_factor": ghosts.factor,
        "density_ghosts": density_ghosts(grid, sides),
        "open_faces": open_faces(grid, sides),
    }
    for side in (side for side in sides if side.has_field):
        tables[f"{side.name}_faces"] = (
            side.axis * grid.size + grid.numbers()[grid.region(side.axis, side.face(grid))].ravel()
        )
    offsets = given.index_select(1, torch.tensor(ghosts.given, device=like.device)) * like.new_tensor(ghosts.weight)
    return {"ghost_offset": offsets, **{name: torch.tensor(table)[None] for name, table in tables.items()}}
