"""Tools, obstacles, grounds and walls as triangles, for an export."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from difflab.drawing.subject import Subject, array

Array = NDArray[Any]
Mesh = tuple[Array, Array]  # vertices in 2-D or 3-D, and triangles
_SQUARE, _SQUARE_TRIANGLES = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]), np.array([[0, 1, 2], [0, 2, 3]])
_THICKNESS = 0.05  # of a wall in 2-D, as a share of the scene's size


def convex_mesh(points: Array) -> Mesh:
    """Their convex hull: filled in 2-D, and in 3-D its surface, anticlockwise from outside."""
    from scipy.spatial import ConvexHull

    points = np.unique(points.astype(np.float64), axis=0)
    if len(points) <= points.shape[1]:
        return points, np.arange(3)[None] % len(points)
    hull = ConvexHull(points, qhull_options="QJ")  # which joggles its own copy, and so takes a flat shape too
    if points.shape[1] == 2:
        fan = np.arange(1, len(hull.vertices) - 1)
        return points[hull.vertices], np.stack([0 * fan, fan, fan + 1], axis=1)
    first, second, third = points[hull.simplices].swapaxes(0, 1)
    is_outward = (np.cross(second - first, third - first) * hull.equations[:, :3]).sum(1) >= 0
    return points, np.where(is_outward[:, None], hull.simplices, hull.simplices[:, ::-1])


def bounds(subject: Subject, points: Array) -> list[Mesh]:
    """The ground, walls and planes, which have no end, as rectangles that reach past these points."""
    low, high = points.min(0), points.max(0)
    middle, size = (low + high) / 2, float(np.linalg.norm(high - low)) or 1.0
    planes = [(array(point), array(normal)) for point, normal in subject.appearance.get("planes", ())]
    planes, axes = planes * (len(middle) == 3), np.eye(len(middle))
    if (ground := subject.given("ground")) is not None and np.isfinite(ground):
        planes.append((ground * axes[1], axes[1]))
    if (walls := subject.walls()) is not None and len(middle) == 2:
        sides = zip(walls, (0, 1, 0, 1), (1, 1, -1, -1), strict=True)
        planes += [(edge * axes[axis], inward * axes[axis]) for edge, axis, inward in sides if np.isfinite(edge)]
    return [_rectangle(point, normal / np.linalg.norm(normal), middle, size) for point, normal in planes]


def _rectangle(point: Array, normal: Array, middle: Array, size: float) -> Mesh:
    """In 3-D it lies in the plane. In 2-D it is a slab behind the line."""
    centre = middle - (middle - point) @ normal * normal
    if len(normal) == 2:
        sides = size * np.stack([[normal[1], -normal[0]], _THICKNESS / 2 * normal])
        return centre - sides[1] + _SQUARE @ sides, _SQUARE_TRIANGLES
    along = np.cross(normal, np.eye(3)[np.abs(normal).argmin()])
    sides = size * np.stack([along, np.cross(normal, along)]) / np.linalg.norm(along)
    return centre + _SQUARE @ sides, _SQUARE_TRIANGLES
