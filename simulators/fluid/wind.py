"""The wind outside a box that has open sides and no inflow. It is the first flow at those sides, and never changes.

The state keeps it as `wind_deficit`: what the mean velocity at the open sides lacks of the wind. So a deficit of 0
suits any first velocity, however that was put into the state.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import difflab as dl
from difflab.language import ti
from difflab.simulators.fluid.grid import Grid
from difflab.simulators.fluid.sides import Side

DEFICIT = "wind_deficit"


def follows_first_flow(sides: tuple[Side, ...]) -> bool:
    kinds = {side.kind for side in sides}
    return "open" in kinds and "inflow" not in kinds


def side_weights(grid: Grid, sides: tuple[Side, ...], solid: Tensor) -> Tensor:
    """Each velocity's weight in the mean at the open sides, (batch, axes, flat). No wind blows through a wall."""
    is_at_side, passes = solid.new_zeros(grid.shape), solid.new_ones(grid.dimension, 1)
    for side in sides:
        if side.kind == "open":
            is_at_side.select(side.axis, side.cell(grid)).fill_(1)
        elif side.kind != "periodic":
            passes[side.axis] = 0
    fluid = grid.flat(is_at_side * (1 - solid))[:, None]
    return passes * fluid / fluid.sum(2, keepdim=True).clamp(min=torch.finfo(solid.dtype).eps)


def measuring(grid: Grid) -> dl.Step:
    """Writes `outside`, the wind."""
    stages = [grid.over_cells(sum_at_sides, flow="flow_0", mean="first_mean"), find_wind.over(grid.dimension)]
    return dl.Step(stages, scratch=dict.fromkeys(["first_mean", "last_mean", "outside"], grid.dimension))


def storing(grid: Grid) -> list[Any]:
    return [grid.over_cells(sum_at_sides, flow="flow_3", mean="last_mean"), store_deficit.over(grid.dimension)]


def observation(shapes: Mapping[str, tuple[int, ...]]) -> dl.Step:
    """Every field but the deficit, so that one policy fits the states with and without it."""
    stages, offset = [], 0
    for name, shape in shapes.items():
        if name != DEFICIT:
            stages.append(observe.over(math.prod(shape)).bind(field=name, offset=offset))
            offset += math.prod(shape)
    return dl.Step(stages, scratch={"observation": offset})


@dl.stage(check_indices=False)
def sum_at_sides(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    i = p.start + k
    for axis in ti.static(range(p.dimension)):
        now.mean[axis] += p.side_weights[axis, i] * now.flow[axis, i]


@dl.stage(check_indices=False)
def find_wind(now: dl.Frame, next: dl.Frame, p: dl.Frame, axis: int) -> None:
    now.outside[axis] = now.first_mean[axis] + now.wind_deficit[axis]


@dl.stage(check_indices=False)
def store_deficit(now: dl.Frame, next: dl.Frame, p: dl.Frame, axis: int) -> None:
    """The two means are near each other, so their difference is exact, and rounding hardly moves the wind."""
    next.wind_deficit[axis] = now.wind_deficit[axis] + (now.first_mean[axis] - now.last_mean[axis])


@dl.stage(check_indices=False)
def observe(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    now.observation[p.offset + k] = now.field.flat[k]
