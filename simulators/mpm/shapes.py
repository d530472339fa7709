"""Shapes to fill with particles, or to stand in their way."""

import dataclasses
import math
import os
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import difflab as dl
from difflab.simulators import elements
from difflab.simulators.mpm import boundaries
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
        if not 0 < self._radius < math.inf:
            raise ValueError(f"A sphere's radius must be positive and finite, not {self.radius}.")

    def contains(self, points: Tensor) -> Tensor:
        distance: Tensor = (points - _point("centre", self.centre).to(points)).norm(dim=1)
        return distance < self._radius

    def _bounds(self) -> tuple[Tensor, Tensor]:
        return _point("centre", self.centre) - self._radius, _point("centre", self.centre) + self._radius

    @property
    def _radius(self) -> float:
        with torch.no_grad():
            return _number("radius", self.radius)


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


Obstacle = Box | Sphere | HalfSpace


def obstacle_arrays(obstacles: Sequence[Obstacle], dimension: int) -> tuple[Tensor, Tensor]:
    """Each one's kind, and the two vectors of `boundaries.depth_and_normal`."""
    kinds, shapes = [], torch.zeros(len(obstacles), 2, dimension, dtype=torch.float64, device="cpu")
    for index, obstacle in enumerate(obstacles):
        if isinstance(obstacle, Box):
            kind, (a, b) = boundaries.BOX, obstacle._bounds()
        elif isinstance(obstacle, Sphere):
            kind, a = boundaries.SPHERE, _point("centre", obstacle.centre)
            b = torch.full_like(a, obstacle._radius)
        elif isinstance(obstacle, HalfSpace):
            kind, a, b = boundaries.HALF_SPACE, _point("point", obstacle.point), _point("normal", obstacle.normal)
            b = b / b.norm()
        else:
            raise TypeError(f"obstacles[{index}] is {obstacle!r}. Give a Box, a Sphere or a HalfSpace.")
        if type(obstacle).contains not in (Box.contains, Sphere.contains, HalfSpace.contains):
            raise TypeError(
                f"obstacles[{index}] overrides contains(), which collisions cannot call. "
                "Build its shape from several boxes, spheres and half-spaces."
            )
        _refuse_gradients(obstacle, "An obstacle stays where it is. Detach it")
        if len(a) != dimension:
            raise ValueError(f"obstacles[{index}] is {len(a)}-D, but the particles are {dimension}-D.")
        kinds.append(kind)
        shapes[index] = torch.stack([a, b])
    return torch.tensor(kinds, dtype=torch.int32, device="cpu"), shapes


def _refuse_gradients(shape: Solid | HalfSpace, cure: str) -> None:
    for name, given in vars(shape).items():
        for tensor in (tensor for tensor in _tensors_in(given) if tensor.requires_grad):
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
