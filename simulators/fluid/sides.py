"""What lies beyond each side of the box, and the ghost values that say so to the stages.

Every ghost velocity is `factor * (a real one) + offset`. A periodic side copies from the far end, and a slip wall or an
open side from next door. At a no-slip wall or an inflow, the ghost and its neighbour average to the side's velocity.
"""

import functools
from collections.abc import Mapping
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

import difflab as dl
from difflab import arguments
from difflab.language import ti
from difflab.simulators.fluid.grid import Grid, Indices

Kind = Literal["periodic", "walled", "no-slip", "inflow", "open"]
_NAMES = (("front", "back"), ("top", "bottom"), ("left", "right"))


class Side(NamedTuple):
    name: str
    kind: str
    axis: int
    is_upper: bool

    @property
    def has_velocity(self) -> bool:
        return self.kind in ("no-slip", "inflow")

    @property
    def has_field(self) -> bool:
        """Whether its faces are free to move, and are no cell's lower ones."""
        return self.kind == "open" and self.is_upper

    @property
    def outward(self) -> int:
        return 1 if self.is_upper else -1

    def shape(self, grid: Grid) -> tuple[int, ...]:
        return grid.shape[: self.axis] + grid.shape[self.axis + 1 :]

    def face(self, grid: Grid) -> int:
        return grid.shape[self.axis] * self.is_upper

    def cell(self, grid: Grid) -> int:
        """The layer next to it."""
        return self.face(grid) - self.is_upper


def sides_of(boundary: str | Mapping[str, str], dimension: int) -> tuple[Side, ...]:
    """In order of their axes, the lower first."""
    pairs = _NAMES[-dimension:]
    names = [name for pair in pairs for name in pair]
    if not isinstance(boundary, Mapping):
        arguments.one_of("boundary for all sides", boundary, [kind for kind in get_args(Kind) if kind != "inflow"])
        boundary = dict.fromkeys(names, boundary)
    for name, kind in boundary.items():
        arguments.one_of(f"side of a {dimension}-D fluid", name, names)
        arguments.one_of(f"boundary for the {name}", kind, get_args(Kind))
    kinds = {name: boundary.get(name, "walled") for name in names}
    for lower, upper in pairs:
        if (kinds[lower] == "periodic") != (kinds[upper] == "periodic"):
            raise ValueError(f'The {lower} and the {upper} must both be "periodic", or neither.')
    return tuple(Side(name, kinds[name], number // 2, number % 2 == 1) for number, name in enumerate(names))


class Ghosts(NamedTuple):
    """Places count through a whole vector field. The first `on_sides` lie on the sides, and cross them."""

    places: Indices  # rows of (ghost, source)
    factor: NDArray[np.float64]
    given: Indices  # of the offset, among a zero and then the sides' velocities, flattened
    weight: NDArray[np.float64]  # of that in the offset
    on_sides: int


@functools.lru_cache(maxsize=16)
def velocity_ghosts(grid: Grid, sides: tuple[Side, ...]) -> Ghosts:
    shape, dimension = (grid.dimension, *grid.padded), grid.dimension
    own = np.arange(dimension * grid.size).reshape(shape)
    source, factor, given, weight = own.copy(), np.ones(shape), np.zeros(shape, np.int64), np.zeros(shape)
    rank = np.zeros(shape, np.int8)  # 1 on the sides, and 2 beyond them
    numbers, start = dict[str, Indices](), 1
    for side in (side for side in sides if side.has_velocity):
        count = int(np.prod(side.shape(grid))) * dimension
        numbers[side.name], start = np.arange(start, start + count).reshape(*side.shape(grid), dimension), start + count

    def copy(component: int, axis: int, ghost: int, real: int, order: int = 2) -> tuple[object, ...]:
        to, out_of = ((component, *grid.region(axis, layer, faces=component)) for layer in (ghost, real))
        for table in (source, factor, given, weight):
            table[to] = table[out_of]
        rank[to] = order
        return to

    for side in sides:  # the component that crosses it
        axis, face, last = side.axis, side.face(grid), grid.shape[side.axis] - 1
        if side.kind == "periodic":
            copy(axis, axis, *((face, 0, 1) if side.is_upper else (-1, last, 2)))
        elif side.kind == "open":
            copy(axis, axis, face + side.outward, face)
        else:
            at = (axis, *grid.region(axis, face))
            source[at], factor[at], rank[at] = 0, 0, 1
            if side.kind == "inflow":
                given[at], weight[at] = numbers[side.name][..., axis], 1
    for side in sides:  # the components along it
        ghost = side.cell(grid) + side.outward
        for component in (other for other in range(dimension) if other != side.axis):
            real = ghost % grid.shape[side.axis] if side.kind == "periodic" else side.cell(grid)
            beyond: tuple[int, ...] = copy(component, side.axis, ghost, real)  # type: ignore[assignment]
            if side.has_velocity:
                widths = [(0, int(axis == component)) for axis in range(dimension) if axis != side.axis]
                profile = np.pad(
                    numbers[side.name][..., component], widths, "wrap" if grid.is_periodic[component] else "edge"
                )
                factor[beyond], given[beyond], weight[beyond] = -factor[beyond], profile, 2
    listed = np.concatenate([own[rank == 1], own[rank == 2]])
    places = np.stack([listed, source.flat[listed]], axis=1)
    return Ghosts(places, factor.flat[listed], given.flat[listed], weight.flat[listed], int((rank == 1).sum()))


@functools.lru_cache(maxsize=16)
def density_ghosts(grid: Grid, sides: tuple[Side, ...]) -> Indices:
    """Rows of (ghost, source). Beyond an inflow or an open side the density stays zero, so clear fluid comes in."""
    numbers, pairs = grid.numbers(), [grid.wrapping(layers=2)]
    for side in (side for side in sides if side.kind in ("walled", "no-slip")):
        layers = side.cell(grid) + side.outward, side.cell(grid)
        pairs.append(np.stack([numbers[grid.region(side.axis, layer)].ravel() for layer in layers], axis=1))
    return np.concatenate(pairs)


@functools.lru_cache(maxsize=16)
def open_faces(grid: Grid, sides: tuple[Side, ...]) -> Indices:
    """For each velocity at an open side: component, cell, two places of the flow across, the way out and its axis."""
    numbers, rows = grid.numbers(), [np.empty((0, 6), np.int64)]
    for side in (side for side in sides if side.kind == "open"):
        for component, step in enumerate(grid.strides):
            is_along = component != side.axis
            across = numbers[grid.region(side.axis, side.face(grid), faces=component)].ravel()
            cells, across = (
                across - grid.strides[side.axis] * (is_along and side.is_upper),
                across + side.axis * grid.size,
            )
            columns = component, cells, across, across - step * is_along, side.outward, side.axis
            rows.append(np.stack(np.broadcast_arrays(*columns), 1))
    return np.concatenate(rows)


def fill_ghosts_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int, grad: dl.Frame) -> None:
    ghost, source = p.ghosts[k, 0], p.ghosts[k, 1]
    seed = grad.now.field.flat[ghost]
    grad.now.field.flat[ghost] = 0
    if ti.static(p.is_velocity):
        grad.p.ghost_offset[k] += seed
        seed *= p.ghost_factor[k]
    grad.now.field.flat[source] += seed


@dl.stage(adjoint=fill_ghosts_adjoint, check_indices=False, check_order=False)  # no ghost is the source of another
def fill_ghosts(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    value = now.field.flat[p.ghosts[k, 1]]
    if ti.static(p.is_velocity):
        value = p.ghost_factor[k] * value + p.ghost_offset[k]
    now.field.flat[p.ghosts[k, 0]] = value
