"""The tables of what rays can meet. The triangles of a mesh or a height field lie in patches, each within a ball."""

import itertools
import math
from typing import Any

import numpy as np

from difflab.simulators.articulated.model.loading import HEIGHT_FIELD, MESH, Model
from difflab.simulators.articulated.model.topology import Tables, floats, integers, starts
from difflab.simulators.articulated.sensing.tables import GEOM, frames_of

_LEAST_PATCH = 16  # triangles


def visible_geoms(m: Model) -> Any:
    """Those that are not wholly clear."""
    alpha, has_material = m.geom_rgba[:, 3].copy(), m.geom_matid >= 0
    alpha[has_material] = m.mat_rgba[m.geom_matid[has_material], 3]
    return np.flatnonzero(alpha != 0)


def _halved(grid: Any) -> Any:
    """Two triangles for each cell of a grid of points."""
    a, b, c, d = grid[:-1, :-1], grid[:-1, 1:], grid[1:, 1:], grid[1:, :-1]
    return np.stack([a, b, c, a, c, d], 2).reshape(-1, 3, 3)


def _terrain(m: Model, field: int) -> Any:
    """Its top, its walls down to its base, and that base's underside."""
    rows, columns, (x, y, top, base) = m.hfield_nrow[field], m.hfield_ncol[field], m.hfield_size[field]
    heights = m.hfield_data[m.hfield_adr[field] :][: rows * columns].reshape(rows, columns).astype(float)
    grid = np.stack([*np.meshgrid(np.linspace(-x, x, columns), np.linspace(-y, y, rows)), top * heights], 2)
    rim = np.concatenate([grid[0], grid[1:, -1], grid[-1, -2::-1], grid[-2::-1, 0]])
    under = floats([-x, y, -base, x, y, -base, -x, -y, -base, x, -y, -base], 2, 3)
    walls = np.stack([rim * [1, 1, 0] - [0, 0, base], rim])
    return np.concatenate([_halved(grid), _halved(walls), _halved(under)])


def _triangles(m: Model, kind: int, asset: int) -> Any:
    if kind == MESH:
        faces = m.mesh_face[m.mesh_faceadr[asset] :][: m.mesh_facenum[asset]]
        return m.mesh_vert[m.mesh_vertadr[asset] + faces].astype(float)
    return _terrain(m, asset) if kind == HEIGHT_FIELD else np.zeros((0, 3, 3))


def _patches(triangles: Any, most: int) -> list[Any]:
    """They are halved across their longest side, until each has at `most` so many."""
    if len(triangles) <= most:
        return [triangles] * bool(len(triangles))
    centres = triangles.mean(1)
    halves = np.array_split(triangles[centres[:, np.ptp(centres, axis=0).argmax()].argsort()], 2)
    return [patch for half in halves for patch in _patches(half, most)]


def ray_tables(m: Model) -> Tables:
    geoms = visible_geoms(m)
    keys = list(zip(m.geom_type[geoms].tolist(), m.geom_dataid[geoms].tolist(), strict=True))
    surfaces = {key: _triangles(m, *key) for key in dict.fromkeys(keys)}
    split = {key: _patches(own, max(math.isqrt(len(own)), _LEAST_PATCH)) for key, own in surfaces.items()}
    spans = dict(zip(split, itertools.pairwise(starts(split.values())), strict=True))
    patches = list(itertools.chain(*split.values()))
    centres = floats((patch.mean((0, 1)) for patch in patches), 3)
    radii = floats(np.linalg.norm(own - centre, axis=2).max() for own, centre in zip(patches, centres, strict=True))
    return {
        "target_frame": frames_of(m, GEOM).start + geoms,
        "target_patches": integers((spans[key] for key in keys), 2),
        "patch_first": starts(patches),
        "patch_centre": centres,
        "patch_radius": 1.01 * radii,
        "triangle": np.concatenate([np.zeros((0, 3, 3)), *patches]),
    }
