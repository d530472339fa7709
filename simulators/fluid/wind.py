"""The wind outside a box that has open sides and no inflow: the first velocity that most of those sides share.

For each cell at an open side, the state keeps what its velocity lacks of the wind, as `wind_deficit`. So a deficit of 0
suits any first velocity, however that was put into the state. Velocity plus deficit is the cell's sample of the wind.
After a substep all samples are equal, and they differ only at the start, or if the velocity has been edited.

Their mean would make a lasting wind of any puff that touches a side. A median has a kink where they are equal, and
takes the far field of an eddy for a wind. So the estimate is smooth, and is one of three things:

- The samples' mode, if they cluster tightly around it. Reweighted means find it, as for Student's t distribution.
- Else their mean, in which the far field of an eddy cancels.
- Still air, if that mean is lost in their scatter, or if much of the sides is calm.

Where the samples are nearly equal, as at rest and in a uniform wind, it is their mean, and has that derivative.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

import difflab as dl
from difflab.language import Quantity, Value, func, ti
from difflab.simulators.fluid.grid import Grid, Indices
from difflab.simulators.fluid.sides import Side

DEFICIT = "wind_deficit"

_REWEIGHTINGS = 5
_WIDTH = 2.0  # the squared distance at which a sample has a quarter of its weight, over the last variance
_LEAST_SPEED, _LEAST_SHARE = 1e-4, 0.03  # samples are nearly equal within these: cells in a substep, and of the wind
_FIRST_GUESS = 0.5  # of the mean, so that of two equal clusters the slower wins
# A difference counts half if its square is this many variances: the mode's from the mean, and the mean's from rest.
_CLEAR_OF_MEAN, _CLEAR_OF_REST = 8.0, 0.05
_CALM_SQUARE, _MOST_CALM = 0.5, 0.25  # the squared speed that begins to be calm, over the mean's; a share of the sides


def follows_first_flow(sides: tuple[Side, ...]) -> bool:
    kinds = {side.kind for side in sides}
    return "open" in kinds and "inflow" not in kinds and any(_unwalled_axes(sides))


def side_cells(grid: Grid, sides: tuple[Side, ...]) -> Indices:
    """Those at an open side, as indices into the grid without its ghosts."""
    is_at_side = np.zeros(grid.shape, bool)
    for side in (side for side in sides if side.kind == "open"):
        is_at_side.swapaxes(0, side.axis)[side.cell(grid)] = True
    return np.flatnonzero(is_at_side)


def _unwalled_axes(sides: tuple[Side, ...]) -> list[bool]:
    """No wind blows along the others."""
    return [
        {lower.kind, upper.kind} <= {"open", "periodic"} for lower, upper in zip(sides[::2], sides[1::2], strict=True)
    ]


def tables(grid: Grid, sides: tuple[Side, ...], solid: Tensor) -> dict[str, Tensor]:
    cells = side_cells(grid, sides)
    fluid = 1 - solid.flatten(1)[:, cells] + 1e-12  # solids may cover all of them
    return {
        "side_cells": torch.tensor(grid.numbers()[grid.region()].ravel()[cells])[None],
        "side_weights": fluid / fluid.sum(1, keepdim=True),
        "is_unwalled": solid.new_tensor([_unwalled_axes(sides)]),
    }


def deficit_for(wind: Quantity, grid: Grid, sides: tuple[Side, ...], velocity: Tensor) -> Tensor:
    """With which the first `velocity` has this `wind` outside."""
    given = wind if isinstance(wind, Tensor) else dl.constant("wind", wind, "Pass one tensor")
    axes = grid.dimension
    given = (given if given.dim() else given.expand(axes)).to(velocity)
    batch = len(given) if given.dim() == 2 and len(velocity) == 1 else len(velocity)
    if given.shape not in ((axes,), (1, axes), (batch, axes)):
        raise ValueError(f"wind must have shape {(axes,)} or {(batch, axes)}, not {tuple(given.shape)}.")
    for axis in (axis for axis, is_unwalled in enumerate(_unwalled_axes(sides)) if not is_unwalled):
        if given[..., axis].any():
            raise ValueError(f"No wind blows through a wall. Make wind[{axis}] 0, or open both sides of that axis.")
    return given[..., None, :] - velocity.flatten(1, -2)[:, side_cells(grid, sides)]


def measuring(cells: int, axes: int) -> dl.Step:
    """Writes `outside`, the wind."""
    stages: list[Any] = [take_samples.over(cells), find_first_guess]
    scratch: dict[str, Any] = {"samples": (cells, axes), "mean_square": (), "calm_share": ()}
    scratch |= dict.fromkeys(["sample_mean", "outside"], axes)
    for number in range(_REWEIGHTINGS + 1):
        scratch |= {f"centre_{number}": axes, f"variance_{number}": ()}
    for number in range(_REWEIGHTINGS):
        names = {name: f"{name}_{number}" for name in ("centre", "variance", "total_weight", "shift", "scatter")}
        results = {"new_centre": f"centre_{number + 1}", "new_variance": f"variance_{number + 1}"}
        stages += [weigh_samples.over(cells).bind(**names), move_centre.over(1).bind(**names, **results)]
        scratch |= {names["total_weight"]: (), names["shift"]: axes, names["scatter"]: ()}
    choose = choose_wind.over(1).bind(centre=f"centre_{_REWEIGHTINGS}", variance=f"variance_{_REWEIGHTINGS}")
    return dl.Step([*stages, sum_calm.over(cells), choose], scratch=scratch)


def observation(shapes: Mapping[str, tuple[int, ...]]) -> dl.Step:
    """Every field but the deficit, so that one policy fits the states with and without it."""
    stages, offset = [], 0
    for name, shape in shapes.items():
        if name != DEFICIT:
            stages.append(observe.over(math.prod(shape)).bind(field=name, offset=offset))
            offset += math.prod(shape)
    return dl.Step(stages, scratch={"observation": offset})


@func
def velocity_at_side(p: dl.Frame, flow: dl.Frame, k: Value) -> Value:
    return ti.Vector([flow[axis, p.side_cells[k]] for axis in ti.static(range(p.dimension))])


@func
def least_square(p: dl.Frame) -> Value:
    return (_LEAST_SPEED / p.dt) ** 2


@func
def is_clear(p: dl.Frame, difference: Value, uncertain_square: Value) -> Value:
    """From 1 for a difference that is far above its uncertainty, to 0 for one that is far below."""
    return 1 / (1 + (uncertain_square / (difference.norm_sqr() + least_square(p))) ** 2)


@dl.stage(check_indices=False)
def take_samples(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    sample = p.is_unwalled[:] * (velocity_at_side(p, now.flow_0, k) + now.wind_deficit[k])
    now.samples[k] = sample
    now.sample_mean[:] += p.side_weights[k] * sample
    now.mean_square += p.side_weights[k] * sample.norm_sqr()


@dl.stage(check_indices=False)
def find_first_guess(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    now.centre_0[:] = _FIRST_GUESS * now.sample_mean[:]
    now.variance_0 = now.mean_square - _FIRST_GUESS * (2 - _FIRST_GUESS) * now.sample_mean[:].norm_sqr()


@dl.stage(check_indices=False)
def weigh_samples(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """The sums are of offsets from the centre, so equal samples give their value with no rounding."""
    offset = now.samples[k] - now.centre[:]
    width = _WIDTH * now.variance + _LEAST_SHARE**2 * now.centre[:].norm_sqr() + least_square(p)
    weight = p.side_weights[k] / (1 + offset.norm_sqr() / width) ** 2
    now.total_weight += weight
    now.shift[:] += weight * offset
    now.scatter += weight * offset.norm_sqr()


@dl.stage(check_indices=False)
def move_centre(now: dl.Frame, next: dl.Frame, p: dl.Frame, _: int) -> None:
    shift = now.shift[:] / now.total_weight
    now.new_centre[:] = now.centre[:] + shift
    now.new_variance = now.scatter / now.total_weight - shift.norm_sqr()


@dl.stage(check_indices=False)
def sum_calm(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    limit = _CALM_SQUARE * now.sample_mean[:].norm_sqr()
    calmness = (limit - now.samples[k].norm_sqr()) / (limit + least_square(p))
    now.calm_share += p.side_weights[k] * ti.max(calmness, 0) ** 3


@dl.stage(check_indices=False)
def choose_wind(now: dl.Frame, next: dl.Frame, p: dl.Frame, _: int) -> None:
    mode, mean = now.centre[:], now.sample_mean[:]
    is_clustered = is_clear(p, mode - mean, _CLEAR_OF_MEAN * now.variance)
    is_blowing = is_clear(p, mean, _CLEAR_OF_REST * (now.mean_square - mean.norm_sqr()))
    is_blowing /= 1 + (now.calm_share / _MOST_CALM) ** 8
    now.outside[:] = mode + (1 - is_clustered) * (is_blowing * mean - mode)


@dl.stage(check_indices=False)
def store_deficit(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    next.wind_deficit[k] = now.outside[:] - velocity_at_side(p, now.flow_3, k)


@dl.stage(check_indices=False)
def observe(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    now.observation[p.offset + k] = now.field.flat[k]
