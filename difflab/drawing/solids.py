"""Triangle meshes in 3-D with z up, drawn with a depth buffer, and so with no display or OpenGL."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from difflab.drawing.bodies import Array
from difflab.drawing.canvas import EARTH, PAPER

Mesh = tuple[
    Array, Array, Sequence[float]
]  # vertices, triangles anticlockwise from outside, and red, green, blue in 0..1
Plane = tuple[Array, Array]  # a point and the normal

_WIDTH, _HEIGHT, _FINE = 560, 420, 2  # pixels, and samples a pixel each way
_AZIMUTH, _ELEVATION = np.radians([-65, 20])  # of the camera
_TOWARD = np.array([np.cos(_ELEVATION) * np.cos(_AZIMUTH), np.cos(_ELEVATION) * np.sin(_AZIMUTH), np.sin(_ELEVATION)])
_RIGHT = np.array([-np.sin(_AZIMUTH), np.cos(_AZIMUTH), 0])
_VIEW = np.stack([_RIGHT, np.cross(_RIGHT, _TOWARD), -_TOWARD])  # rows: right, down, away
_LIGHT = np.array([2, -3, 6]) / 7
_FAR = 1e30


def pictures(meshes_at: Callable[[int], Sequence[Mesh]], frames: int, planes: Sequence[Plane]) -> Iterator[Image.Image]:
    """The camera sees all that moves. It stands still if that stays near, and otherwise follows."""
    bounds = np.array([[(own.min(0), own.max(0)) for own, _, _ in meshes_at(frame)] for frame in range(frames)])
    if not bounds.size:
        raise ValueError("There is nothing to draw: no body has a visible shape. Choose a field= to see it as a curve.")
    moves = (bounds != bounds[0]).any((0, 2, 3))
    bounds = bounds[:, moves | ~moves.any()]
    low, high = bounds[:, :, 0].min(1), bounds[:, :, 1].max(1)
    size, whole = np.linalg.norm(high - low, axis=1).max(), np.linalg.norm(high.max(0) - low.min(0))
    if whole <= 4 * size:
        centres, height = np.tile(high.max(0) + low.min(0), (frames, 1)) / 2, 1.05 * whole
    else:
        centres, height = (low + high) / 2, 2 * size
    return (_picture(meshes_at(frame), planes, centres[frame], height) for frame in range(frames))


def _picture(meshes: Sequence[Mesh], planes: Sequence[Plane], centre: Array, height: float) -> Image.Image:
    rows, columns = _FINE * _HEIGHT, _FINE * _WIDTH
    scale = rows / height

    def on_page(points: Array) -> Any:
        return (points - centre) @ _VIEW.T * scale + (columns / 2, rows / 2, 0)

    corners = np.concatenate([vertices[triangles] for vertices, triangles, _ in meshes])
    colours = np.concatenate([np.tile(colour, (len(triangles), 1)) for _, triangles, colour in meshes])
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    normals /= np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), 1e-300)
    palette = [*(255 * colours * (0.65 + 0.35 * normals @ _LIGHT)[:, None]), PAPER]
    seen = np.flatnonzero(normals @ _TOWARD > 0)
    depth, shown = np.full(rows * columns, _FAR, np.float32), np.full(rows * columns, len(corners), np.int32)
    x, y = np.ogrid[:rows, :columns][::-1]
    for point, normal in (plane for plane in planes if plane[1] @ _TOWARD > 0.01):
        (x0, y0, z0), (a, b, c) = on_page(point), _VIEW @ normal
        dx, dy = (x - x0).astype(np.float32), (y - y0).astype(np.float32)
        dz = np.float32(-a / c) * dx + np.float32(-b / c) * dy
        side = scale * 2.0 ** np.round(np.log2(height / 4))
        first = np.cross(normal, np.eye(3)[np.abs(normal).argmin()])
        axes = (_VIEW @ np.stack([first, np.cross(normal, first)], 1) / np.linalg.norm(first) / side).astype(np.float32)
        tiles = np.add(*(np.floor(u * dx + v * dy + w * dz).astype(np.int32) for u, v, w in axes.T)) & 1
        lit = corners[(normals @ _LIGHT > 0) & ((corners - point) @ normal > 0).any(1)]
        if normal @ _LIGHT > 0.1:
            tiles.ravel()[
                _fragments(on_page(lit - ((lit - point) @ normal)[..., None] * _LIGHT / (normal @ _LIGHT)))[0]
            ] |= 2
        own = (dz + np.float32(z0)).ravel()
        shown, depth = np.where(own < depth, len(palette) + tiles.ravel(), shown), np.minimum(own, depth)
    palette += [np.multiply(EARTH, shade) for shade in (1.06, 0.98, 0.8, 0.74)]
    pixels, depths, triangles = _fragments(on_page(corners[seen]))
    np.minimum.at(depth, pixels, depths)
    shown[pixels[depths == depth[pixels]]] = seen[triangles[depths == depth[pixels]]]
    image = np.array(palette).clip(0, 255).astype(np.uint8).take(shown, axis=0).reshape(rows, columns, 3)
    return Image.fromarray(image).reduce(_FINE)


def _runs(starts: Array, stops: Array, limit: int) -> tuple[Any, Any]:
    """Each whole number below `limit` from each start to below its stop, and which of the runs it is in."""
    first, last = (np.ceil(ends).clip(0, limit).astype(int) for ends in (starts, stops))
    counts = np.maximum(last - first, 0)
    owners = np.repeat(np.arange(len(counts)), counts)
    return np.arange(len(owners)) + (first + counts - counts.cumsum())[owners], owners


def _fragments(corners: Array) -> tuple[Any, Any, Any]:
    """Each sample that a triangle on the page covers, with the depth there and the triangle."""
    corners = np.take_along_axis(corners, corners[..., 1].argsort(1)[..., None], 1)
    y, triangles = _runs(corners[:, 0, 1], corners[:, 2, 1], _FINE * _HEIGHT)
    top, middle, bottom = corners[triangles].transpose(1, 0, 2)

    def crossing(upper: Array, lower: Array) -> Any:
        return upper + (lower - upper) * ((y - upper[:, 1]) / (lower[:, 1] - upper[:, 1]))[:, None]

    is_high = (y < middle[:, 1])[:, None]
    one, other = crossing(top, bottom), crossing(np.where(is_high, top, middle), np.where(is_high, middle, bottom))
    x, spans = _runs(np.minimum(one[:, 0], other[:, 0]), np.maximum(one[:, 0], other[:, 0]), _FINE * _WIDTH)
    one, change = one[spans], (other - one)[spans]
    depths = one[:, 2] + (x - one[:, 0]) * change[:, 2] / change[:, 0]
    return y[spans] * _FINE * _WIDTH + x, depths.astype(np.float32), triangles[spans]
