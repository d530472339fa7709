"""One substep: Shu and Osher's three Runge-Kutta stages, each an Euler step, a mix with the start, and a projection.

The second stage's flow is that of the substep's middle, and has no divergence, so it carries the density.
In this package `p.stage` is the number of the Runge-Kutta stage, from 0.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import difflab as dl
from difflab.simulators.fluid import fields, momentum, multigrid, scales, transport, wind
from difflab.simulators.fluid.grid import Grid
from difflab.simulators.fluid.projection import ask_for_float64, projection
from difflab.simulators.fluid.sides import Side, density_ghosts, fill_ghosts, open_faces, velocity_ghosts
from difflab.simulators.fluid.solids import most_regions

TWELFTHS = 12, 3, 8  # of each stage's Euler step in its mix


def substep(
    grid: Grid,
    sides: tuple[Side, ...],
    shapes: Mapping[str, tuple[int, ...]],
    fans: int,
    is_actuated: bool,
    substeps: int,
) -> dl.Step:
    dimension, ghosts, is_driven = grid.dimension, velocity_ghosts(grid, sides), bool(fans or is_actuated)
    (slabs, rows, columns), vector = (1, *grid.shape)[-3:], (dimension, grid.size)
    densities = [*(f"density_{number}" for number in range(transport.PASSES)), "carried"]

    regions, has_deficit = most_regions(grid), wind.DEFICIT in shapes

    def velocity_sides(field: str, count: int = len(ghosts.places)) -> Any:
        return fill_ghosts.over(count).bind(field=field, ghosts="velocity_ghosts", is_velocity=True)

    def density_sides(field: str) -> Any:
        count = len(density_ghosts(grid, sides))
        return fill_ghosts.over(count).bind(field=field, ghosts="density_ghosts", is_velocity=False)

    def on_outlets(stage: Any) -> list[Any]:
        names = {side: {"side": f"{side.name}_outflow", "side_faces": f"{side.name}_faces"} for side in sides}
        return [stage.over(math.prod(side.shape(grid))).bind(**names[side]) for side in sides if side.has_field]

    def runge_kutta(stage: int) -> list[Any]:
        own, is_last = {"latest": f"flow_{stage}", "stage": stage, "twelfths": TWELFTHS[stage]}, stage == 2
        guess, growth = f"impulse_{stage}" if stage else "last_impulse", (TWELFTHS[stage], (12, *TWELFTHS)[stage])
        backflow = len(open_faces(grid, sides))
        return [
            velocity_sides(f"flow_{stage}"),
            grid.over_faces(momentum.accelerate, **own, is_last=is_last),
            *[momentum.resist_backflow.over(backflow).bind(**own, has_deficit=has_deficit)] * bool(backflow),
            velocity_sides("free", ghosts.on_sides),
            *projection(grid, stage, guess, growth, f"impulse_{stage + 1}", f"flow_{stage + 1}", is_shown=is_last),
        ]

    load = [
        ask_for_float64,
        grid.over_box(fields.load),
        *on_outlets(fields.load_side),
        density_sides(densities[0]),
        grid.over_box(fields.load_guess),
        *multigrid.wrapped(grid, 0, "last_impulse"),
    ]
    drive = [
        *[grid.over_box(momentum.blow, fans, slabs=slabs)] * bool(fans),
        *[grid.over_box(momentum.actuate, offset=dimension * fans, rows=rows, columns=columns)] * is_actuated,
    ]
    carry = [grid.over_cells(transport.check_speed)]
    for old, new in itertools.pairwise(densities):
        carry += [grid.over_cells(transport.carry, old=old, new=new), density_sides(new)]
    store = [
        grid.over_cells(fields.average),
        grid.over_box(fields.store, twelfths=TWELFTHS[2]),
        *on_outlets(fields.store_side),
        *([wind.store_deficit.over(shapes[wind.DEFICIT][0])] if has_deficit else []),
    ]
    too_fast = (
        f"the fluid crossed more than {transport.MOST_COURANT} cells in a substep, even in much shorter ones than "
        f"Fluid's {substeps} to a step. Speeds are in cells a step: use lower speeds and forces, or more substeps."
    )
    first, last = runge_kutta(0), runge_kutta(2)
    measure = [scales.flow_scales(grid), scales.density_scales(grid)]
    measure += [wind.measuring(*shapes[wind.DEFICIT])] if has_deficit else []
    return dl.Step(
        [*load, *drive, first[0], *measure, *first[1:], *runge_kutta(1), last[0], *carry, *last[1:], *store],
        scratch={
            **{f"flow_{number}": vector for number in range(4)},
            **dict.fromkeys([*densities, "impulse_1", "impulse_2", "impulse_3"], grid.box),
            **({"drive": vector} if is_driven else {}),
            **dict.fromkeys(["last_impulse", "divergence"], dl.transient(grid.box)),
            **multigrid.scratch(grid),
            "free": dl.transient(vector),
            "mean_impulse": regions,
            "seed_totals": dl.transient(regions),
            **dict.fromkeys(["is_too_fast", "needs_float64"], dl.integers()),
        },
        options={"dimension": dimension, "is_driven": is_driven},
        alarms={"is_too_fast": (too_fast, "velocity")},
        float64_if="needs_float64",
        finer_if="is_too_fast",
        action_size=dimension * (fans + is_actuated * math.prod(grid.shape)),
        observation=wind.observation(shapes) if has_deficit else None,
    )
