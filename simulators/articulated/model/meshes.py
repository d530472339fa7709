"""A robot's geoms as triangles, for films."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from difflab.simulators.articulated.model.loading import (
    BOX,
    CAPSULE,
    CYLINDER,
    ELLIPSOID,
    HEIGHT_FIELD,
    MESH,
    SPHERE,
    Model,
)

_SIDES, _MOST_TRIANGLES = 20, 3000
_SHOWN_GROUPS = 3  # as in MuJoCo's viewer


def _turned(radii: Any, heights: Any, sides: int = _SIDES) -> tuple[Any, Any]:
    """A profile from the bottom up, turned about z."""
    angles = (np.arange(sides) + 0.5) * 2 * np.pi / sides
    vertices = np.stack(
        [np.outer(radii, np.cos(angles)), np.outer(radii, np.sin(angles)), np.outer(heights, 1 + 0 * angles)], -1
    )
    here = np.arange(len(radii) * sides).reshape(-1, sides)
    beside = np.roll(here, -1, 1)
    triangles = np.stack([here[:-1], beside[:-1], beside[1:], here[:-1], beside[1:], here[1:]], -1)
    return vertices.reshape(-1, 3), triangles.reshape(-1, 3)


def _coarsened(vertices: Any, triangles: Any) -> tuple[Any, Any]:
    """The vertices in one cell of a grid become one, on ever larger cells."""
    cell = np.ptp(vertices, axis=0).max() / 64
    while len(triangles) > _MOST_TRIANGLES:
        _, kept, merged = np.unique(vertices // cell, axis=0, return_index=True, return_inverse=True)
        vertices, triangles, cell = vertices[kept], merged.ravel()[triangles], 1.5 * cell
        triangles = np.unique(triangles[(triangles != np.roll(triangles, 1, 1)).all(1)], axis=0)
    return vertices, triangles


def _terrain(m: Model, field: int) -> tuple[Any, Any]:
    rows, columns, (x, y, z, _) = m.hfield_nrow[field], m.hfield_ncol[field], m.hfield_size[field]
    heights = z * m.hfield_data[m.hfield_adr[field] :][: rows * columns].reshape(rows, columns)
    vertices = np.stack([*np.meshgrid(np.linspace(-x, x, columns), np.linspace(-y, y, rows)), heights], -1)
    first = np.arange(rows * columns).reshape(rows, columns)[:-1, :-1].reshape(-1, 1, 1)
    triangles = first + np.array([[0, 1, columns + 1], [0, columns + 1, columns]])
    return vertices.reshape(-1, 3), triangles.reshape(-1, 3)


def _mesh(m: Model, g: int, size: Any) -> tuple[Any, Any]:
    kind, quarter = m.geom_type[g], np.linspace(0, np.pi / 2, 6)
    if kind == HEIGHT_FIELD:
        return _coarsened(*_terrain(m, m.geom_dataid[g]))
    if kind == MESH:
        k = m.geom_dataid[g]
        return _coarsened(
            m.mesh_vert[m.mesh_vertadr[k] :][: m.mesh_vertnum[k]], m.mesh_face[m.mesh_faceadr[k] :][: m.mesh_facenum[k]]
        )
    if kind in (BOX, CYLINDER):
        vertices, triangles = _turned([0, 1, 1, 0], [-1, -1, 1, 1], 4 if kind == BOX else _SIDES)
        return vertices * (size * [2**0.5, 2**0.5, 1] if kind == BOX else size[[0, 0, 1]]), triangles
    half, heights = size[1] * (kind == CAPSULE), np.r_[-np.cos(quarter), np.sin(quarter)]
    vertices, triangles = _turned(np.r_[np.sin(quarter), np.cos(quarter)], heights)
    ends = np.repeat([-half, half], len(vertices) // 2)[:, None] * [0, 0, 1]
    return vertices * (size if kind == ELLIPSOID else size[0]) + ends, triangles


def visible(m: Model, sizes: Any) -> Iterator[tuple[int, Any, Any]]:
    """Each geom that MuJoCo's viewer shows at first, or all if it would show none, with its vertices and triangles."""
    is_solid = np.isin(m.geom_type, (HEIGHT_FIELD, SPHERE, CAPSULE, ELLIPSOID, CYLINDER, BOX, MESH))
    is_solid &= (m.geom_type != HEIGHT_FIELD) | bool(m.names["hfield"])  # an older pickle has no heights
    is_shown = is_solid & (m.geom_group < _SHOWN_GROUPS) & (m.geom_colour[:, 3] > 0)
    return ((g, *_mesh(m, g, sizes[g])) for g in np.flatnonzero(is_shown if is_shown.any() else is_solid).tolist())
