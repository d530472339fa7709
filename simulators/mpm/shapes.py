"""Shapes to fill with particles, or to stand in their way."""

import dataclasses
import enum
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import difflab as dl
from difflab.simulators import elements
from difflab.vision.photo import load_silhouette

MAX_PARTICLES = 2**24
Point = Sequence[float]


class Solid:
    """A shape with bounds."""

    def contains(self, points: Tensor) -> Tensor:
        """(n,) booleans for (n, 2 or 3) points."""
        raise NotImplementedError

    def _bounds(self) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def fill(self, spacing: float) -> Tensor:
        """The points inside of a lattice that all shapes share, (n, 2 or 3). MPM wants a spacing of half a cell."""
        _refuse_gradients(self, "Its points lie on a lattice. Detach it, and move the points in initial_state(x=...)")
        spacing = _number("spacing", spacing)
        return ((self._sites(spacing) + 0.5) * spacing).to(torch.get_default_dtype())

    def _sites(self, spacing: float) -> Tensor:
        if not 0 < spacing < math.inf:
            raise ValueError(f"spacing must be positive and finite, not {spacing}.")
        low, high = self._bounds()
        first, last = (low / spacing - 0.5).floor(), (high / spacing - 0.5).ceil()
        if (count := float((last - first - 1).clamp(min=1).prod())) > MAX_PARTICLES:
            raise ValueError(
                f"{self} spans {count:,.0f} particles; the limit is {MAX_PARTICLES:,}. Use a coarser grid."
            )
        ranges = [
            torch.arange(a, b + 1, dtype=torch.float64, device="cpu")
            for a, b in zip(first.tolist(), last.tolist(), strict=True)
        ]
        sites = torch.cartesian_prod(*ranges)
        # A site on a face belongs to just one of two shapes that meet there, however it rounds.
        sites = sites[self.contains((sites + 0.5 + 1e-6) * spacing)]
        if not len(sites):
            raise ValueError(f"{self} holds no particle at a spacing of {spacing:g}. Enlarge it, or use a finer grid.")
        return sites


@dataclasses.dataclass(frozen=True)
class Box(Solid):
    """A rectangle or cuboid between two corners."""

    low: Point
    high: Point

    def __post_init__(self) -> None:
        _corners(self.low, self.high)

    def contains(self, points: Tensor) -> Tensor:
        low, high = (corner.to(points) for corner in self._bounds())
        return ((points >= low) & (points < high)).all(1)

    def _bounds(self) -> tuple[Tensor, Tensor]:
        return _corners(self.low, self.high)


@dataclasses.dataclass(frozen=True)
class Sphere(Solid):
    """A disc or ball."""

    centre: Point
    radius: float

    def __post_init__(self) -> None:
        _point("centre", self.centre)
        _radius_of(self)

    def contains(self, points: Tensor) -> Tensor:
        distance: Tensor = (points - _point("centre", self.centre).to(points)).norm(dim=1)
        return distance < _radius_of(self)

    def _bounds(self) -> tuple[Tensor, Tensor]:
        return _point("centre", self.centre) - _radius_of(self), _point("centre", self.centre) + _radius_of(self)


@dataclasses.dataclass(frozen=True)
class _Rod(Solid):
    start: Point
    end: Point
    radius: float

    def __post_init__(self) -> None:
        _radius_of(self)
        start, end = _point("start", self.start), _point("end", self.end)
        if start.shape != end.shape or torch.equal(start, end):
            raise ValueError(f"start and end must be two different points, not {start.tolist()} and {end.tolist()}.")

    def _bounds(self) -> tuple[Tensor, Tensor]:
        low, high = torch.stack([_point("start", self.start), _point("end", self.end)]).aminmax(dim=0)
        return low - _radius_of(self), high + _radius_of(self)

    def _from_axis(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each is between the ends, and its distance from the line between them."""
        start, end = _point("start", self.start).to(points), _point("end", self.end).to(points)
        share = (points - start) @ (end - start) / (end - start).square().sum()
        return (share >= 0) & (share < 1), (points - start.lerp(end, share.clamp(0, 1)[:, None])).norm(dim=1)


class Capsule(_Rod):
    """All within `radius` of the line from `start` to `end`."""

    def contains(self, points: Tensor) -> Tensor:
        return self._from_axis(points)[1] < _radius_of(self)


class Cylinder(_Rod):
    """With flat ends, whose centres are `start` and `end`. In 2-D it is a rectangle at any angle."""

    def contains(self, points: Tensor) -> Tensor:
        is_between, distance = self._from_axis(points)
        return is_between & (distance < _radius_of(self))


@dataclasses.dataclass(frozen=True)
class Silhouette(Solid):
    """The figure in a picture, as large as fits between two corners, centred and standing on the lower edge.

    In 3-D it is as thick as the corners say. The figure is what is opaque or, in a picture with no transparency,
    what contrasts with the border.
    """

    path: str | os.PathLike[str]
    low: Point
    high: Point

    def __post_init__(self) -> None:
        _corners(self.low, self.high)

    def contains(self, points: Tensor) -> Tensor:
        figure, (low, high) = load_silhouette(self.path).flip(0).T.to(points.device), self._bounds()
        size = low.new_tensor(figure.shape)
        pixel = float(((high - low)[:2] / size).min())
        start = torch.stack([(low[0] + high[0] - pixel * size[0]) / 2, low[1]])
        at = ((points[:, :2] - start.to(points)) / pixel).floor()
        inside = Box(self.low, self.high).contains(points) & ((at >= 0) & (at < size.to(points))).all(1)
        at = torch.where(inside[:, None], at, 0).long()
        return inside & figure[at[:, 0], at[:, 1]]

    def _bounds(self) -> tuple[Tensor, Tensor]:
        return _corners(self.low, self.high)


@dataclasses.dataclass(frozen=True)
class HalfSpace:
    """An obstacle: everything behind the line or plane through `point`. A slope, say."""

    point: Point
    normal: Point

    def __post_init__(self) -> None:
        normal = _point("normal", self.normal)
        if normal.shape != _point("point", self.point).shape or not normal.any():
            raise ValueError(f"A half-space's normal must have as many numbers as its point, not all 0: {self}.")

    def contains(self, points: Tensor) -> Tensor:
        point, normal = _point("point", self.point).to(points), _point("normal", self.normal).to(points)
        return ((points - point) * normal).sum(-1) < 0


Convex = Box | Sphere | Capsule | Cylinder
Obstacle = Convex | HalfSpace


class Kind(enum.IntEnum):
    """A `state_dict` holds these numbers."""

    BOX, SPHERE, HALF_SPACE, CAPSULE, CYLINDER = range(5)


def outline(shape: Obstacle) -> tuple[Kind, Any, Any, Any]:
    """Its kind, two points and a radius, as they were given. A half-space's second point is its normal."""
    match shape:
        case Box():
            return Kind.BOX, shape.low, shape.high, 0.0
        case Sphere():
            return Kind.SPHERE, shape.centre, shape.centre, shape.radius
        case HalfSpace():
            return Kind.HALF_SPACE, shape.point, shape.normal, 0.0
    return Kind.CAPSULE if isinstance(shape, Capsule) else Kind.CYLINDER, shape.start, shape.end, shape.radius


def described(name: str, given: Sequence[Obstacle], dimension: int) -> tuple[Tensor, Tensor, Tensor]:
    """The outlines of shapes that collide, in float64: kinds (m,), ends (m, 2, D) and radii (m,)."""
    kinds = torch.zeros(len(given), dtype=torch.int32, device="cpu")
    ends = torch.zeros(len(given), 2, dimension, dtype=torch.float64, device="cpu")
    radii = ends.new_zeros(len(given))
    for index, shape in enumerate(given):
        own = name.format(index)
        if not isinstance(shape, Obstacle):
            raise TypeError(f"{own} is {shape!r}. Give a Box, a Sphere, a Capsule, a Cylinder or a HalfSpace.")
        if type(shape).contains not in [kind.contains for kind in (Box, Sphere, Capsule, Cylinder, HalfSpace)]:
            raise TypeError(
                f"{own} overrides contains(), which collisions cannot call. "
                "Build its shape from several boxes, spheres and half-spaces."
            )
        kind, start, end, radius = outline(shape)
        points = torch.stack([_point("a point", start), _point("a point", end)])
        if points.shape[1] != dimension:
            raise ValueError(f"{own} is {points.shape[1]}-D, but the particles are {dimension}-D.")
        kinds[index], ends[index], radii[index] = kind, points, float(elements.plain("radius", radius))
    return kinds, ends, radii


def obstacle_constants(obstacles: Sequence[Obstacle], dimension: int) -> dict[str, Any]:
    """As a `state_dict` has them: a sphere's radius fills its second point, and only rods need the third array."""
    kinds, ends, radii = described("obstacles[{}]", obstacles, dimension)
    for obstacle in obstacles:
        _refuse_gradients(obstacle, "An obstacle stays where it is. Detach it, or make it a Tool")
    is_sphere, is_plane = kinds == Kind.SPHERE, kinds == Kind.HALF_SPACE
    ends[is_sphere, 1] = radii[is_sphere, None]
    ends[is_plane, 1] /= ends[is_plane, 1].norm(dim=1, keepdim=True)
    rods = {"_obstacle_radii": radii.numpy()} if (kinds >= Kind.CAPSULE).any() else {}
    return {"_obstacle_kinds": kinds, "_obstacle_shapes": ends.numpy(), **rods}


def stored_obstacles(kinds: Tensor, ends: Tensor, radii: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """From `obstacle_constants` back to outlines."""
    is_sphere = kinds == Kind.SPHERE
    radii = torch.where(is_sphere, ends[:, 1, 0], 0 if radii is None else radii)
    return kinds, torch.where(is_sphere[:, None, None], ends[:, :1], ends), radii


def as_stored(given: tuple[Obstacle, ...], kinds: Tensor, ends: Tensor, radii: Tensor) -> tuple[Obstacle, ...]:
    """`given`, but for those that a `state_dict` has replaced by others."""
    found = []
    for shape, kind, (start, end), radius in zip(given, kinds.tolist(), ends.tolist(), radii.tolist(), strict=True):
        stored: Obstacle
        if kind in (Kind.BOX, Kind.HALF_SPACE):
            stored = (Box if kind == Kind.BOX else HalfSpace)(start, end)
        elif kind == Kind.SPHERE:
            stored = Sphere(start, radius)
        else:
            stored = (Capsule if kind == Kind.CAPSULE else Cylinder)(start, end, radius)
        own, other = (obstacle_constants([one], len(start)).values() for one in (shape, stored))
        is_same = all(torch.as_tensor(a).allclose(torch.as_tensor(b)) for a, b in zip(own, other, strict=False))
        found.append(shape if is_same else stored)
    return tuple(found)


def _radius_of(shape: Sphere | _Rod) -> float:
    with torch.no_grad():
        radius = _number("radius", shape.radius)
    if not 0 < radius < math.inf:
        raise ValueError(f"A {type(shape).__name__.lower()}'s radius must be positive and finite, not {shape.radius}.")
    return radius


def _refuse_gradients(shape: Solid | HalfSpace, cure: str) -> None:
    for name, given in vars(shape).items():
        for tensor in _tensors_in(given):
            dl.constant(f"The {name} of a {type(shape).__name__}", tensor, cure)


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for item in value if isinstance(value, list | tuple) else ():
        yield from _tensors_in(item)


def _number(name: str, given: float) -> float:
    if (found := dl.constant(name, given, cure="Pass a number")).numel() != 1:
        raise TypeError(f"{name} must be one number, not an array of shape {tuple(found.shape)}.")
    return float(found)


def _point(name: str, given: Point) -> Tensor:
    point = elements.plain(name, given)
    if point.shape not in ((2,), (3,)) or not point.isfinite().all():
        raise ValueError(f"{name} must be two or three finite numbers, not {given}.")
    return point


def _corners(low: Point, high: Point) -> tuple[Tensor, Tensor]:
    first, second = _point("low", low), _point("high", high)
    if first.shape != second.shape or not (first < second).all():
        raise ValueError(f"low must be below high along every axis, not {list(low)} and {list(high)}.")
    return first, second


def obstacle_points(obstacles: Sequence[Obstacle], grid: int, dimension: int) -> Tensor:
    """Obstacles, to draw like particles. An upright plane in 3-D would hide the scene, and is left out."""
    count = min(2 * grid, math.floor(2 ** (20 / dimension)))
    shown = [o for o in obstacles if not isinstance(o, HalfSpace) or dimension == 2 or o.normal[1] > 0]
    if not shown:
        return torch.empty(0, dimension)
    points = torch.cartesian_prod(*[(torch.arange(count) + 0.5) / count] * dimension)
    return points[torch.stack([obstacle.contains(points) for obstacle in shown]).any(0)]
