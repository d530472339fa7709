"""The tables for collision: which geoms may touch, and their hulls. `collision/features.py` has the terms."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from difflab.simulators.articulated.model.loading import BOX, CAPSULE, CYLINDER, ELLIPSOID, MESH, PLANE, SPHERE, Model
from difflab.simulators.articulated.model.topology import Tables, floats, integers, is_on, starts

ON_PLANE, CYLINDER_ON_PLANE, MESH_ON_PLANE, CAPSULES, CONVEX = range(5)  # colliders
_MOST_CORNERS, _MOST_MAJOR, _RIM = 64, 8, 32  # of a face's outline; of those that may be contacts; of a cylinder's cap
# Which of a geom's sizes gives each axis of its `scale` and its `round`. 3 stands for zero, and 4 for one.
_SIZES = {
    PLANE: ((3, 3, 3), (3, 3, 3)),
    SPHERE: ((3, 3, 3), (0, 0, 0)),
    CAPSULE: ((3, 3, 1), (0, 0, 0)),
    ELLIPSOID: ((3, 3, 3), (0, 1, 2)),
    CYLINDER: ((0, 0, 1), (0, 0, 3)),
    BOX: ((0, 1, 2), (3, 3, 3)),
    MESH: ((4, 4, 4), (3, 3, 3)),
}


class Hull(NamedTuple):
    vertices: Any
    edges: Sequence[tuple[int, int]] = ()
    faces: Sequence[tuple[Any, Any]] = ()  # each a normal, and corners anticlockwise about it: x, y, z, is it major


def _outline(corners: Any, most: int) -> Any:
    """The numbers of the corners to keep. The one that spans the least area goes first (Visvalingam and Whyatt)."""
    kept = np.arange(len(corners))
    while len(kept) > most:
        own = corners[kept]
        areas = np.linalg.norm(np.cross(np.roll(own, 1, 0) - own, np.roll(own, -1, 0) - own), axis=1)
        kept = np.delete(kept, areas.argmin())
    return kept


def _face(normal: Any, corners: Any) -> tuple[Any, Any]:
    return normal, np.c_[corners, np.isin(np.arange(len(corners)), _outline(corners, _MOST_MAJOR))]


def _polytope(vertices: Any, normals: Any, polygons: Sequence[Any]) -> Hull:
    used, edges, faces = np.unique(np.concatenate(polygons)), set[tuple[int, int]](), []
    for normal, polygon in zip(normals, polygons, strict=True):
        ring = np.searchsorted(used, polygon)
        edges |= {(min(pair), max(pair)) for pair in zip(ring.tolist(), np.roll(ring, 1).tolist(), strict=True)}
        corners = vertices[polygon][_outline(vertices[polygon], _MOST_CORNERS)]
        is_anticlockwise = np.cross(corners, np.roll(corners, -1, 0)).sum(0) @ normal > 0
        faces.append(_face(normal, corners if is_anticlockwise else corners[::-1]))
    return Hull(vertices[used], sorted(edges), faces)


def hull_of(m: Model, kind: int, mesh: int) -> Hull:
    if kind == MESH:
        own = range(m.mesh_polyadr[mesh], m.mesh_polyadr[mesh] + m.mesh_polynum[mesh])
        polygons = [m.mesh_polyvert[m.mesh_polyvertadr[k] :][: m.mesh_polyvertnum[k]] for k in own]
        return _polytope(m.mesh_vert[m.mesh_vertadr[mesh] :].astype(float), m.mesh_polynormal[own], polygons)
    if kind == BOX:
        corners, normals = floats(itertools.product((-1, 1), repeat=3), 3), np.concatenate([np.eye(3), -np.eye(3)])
        return _polytope(corners, normals, [np.flatnonzero(corners @ normal > 0)[[0, 1, 3, 2]] for normal in normals])
    if kind in (CAPSULE, CYLINDER):
        ends, angles = floats([0, 0, 1, 0, 0, -1], 3), np.arange(_RIM) * 2 * np.pi / _RIM
        caps = [(end, end + np.stack([np.cos(angles), end[2] * np.sin(angles), 0 * angles], 1)) for end in ends]
        caps = [(end, np.c_[corners, np.arange(_RIM) % (_RIM // _MOST_MAJOR) == 0]) for end, corners in caps]
        return Hull(ends, [(0, 1)], caps if kind == CYLINDER else ())
    return Hull(np.zeros((1, 3)))


def _candidates(m: Model) -> Any:
    """Rows of two geoms and their explicit pair, or -1."""
    geoms = np.flatnonzero(m.geom_contype | m.geom_conaffinity)
    a, b = (geoms[k] for k in np.triu_indices(len(geoms), 1))
    is_kept = ((m.geom_contype[a] & m.geom_conaffinity[b]) | (m.geom_contype[b] & m.geom_conaffinity[a])) != 0
    bodies = np.sort(m.geom_bodyid[np.stack([a, b])], 0)
    is_kept &= ((m.body_contype[bodies] & m.body_conaffinity[bodies[::-1]]) != 0).any(0)
    welds = m.body_weldid[bodies]
    if is_on(m, "filterparent"):
        is_kept &= ~((m.body_weldid[m.body_parentid[welds]] == welds[::-1]).any(0) & (welds != 0).all(0))
    is_kept &= ~np.isin((bodies[0] << 16) + bodies[1], m.exclude_signature)
    explicit = np.stack([*np.sort([m.pair_geom1, m.pair_geom2], 0), np.arange(len(m.pair_dim))], 1)
    is_kept &= ~np.isin(a * len(m.geom_type) + b, explicit[:, 0] * len(m.geom_type) + explicit[:, 1])
    found = np.concatenate([np.stack([a, b, np.full(len(a), -1)], 1)[is_kept], explicit])
    welds, kinds = m.body_weldid[m.geom_bodyid[found[:, :2]]], m.geom_type[found[:, :2]]
    return found[(welds[:, 0] != welds[:, 1]) & (kinds != PLANE).any(1) & is_on(m, "constraint", "contact")]


def pairs(m: Model, t: Tables) -> Tables:
    """They are sorted by collider. Only the geoms in them have a number in the stages."""
    a, b, explicit = _candidates(m).T
    tip, base = np.where(m.geom_type[a] > m.geom_type[b], (a, b), (b, a))
    kind = m.geom_type[tip]
    on_plane = np.select([kind == CYLINDER, kind == MESH], [CYLINDER_ON_PLANE, MESH_ON_PLANE], ON_PLANE)
    collider = np.select([m.geom_type[base] == PLANE, kind <= CAPSULE], [on_plane, CAPSULES], CONVEX)
    order = np.argsort(collider, kind="stable")
    both, explicit = np.stack([tip, base], 1)[order], explicit[order]
    priority, dimension = m.geom_priority[both], m.geom_condim[both]
    mixed = np.where(priority == priority.max(1, keepdims=True), dimension, 0).max(1)
    geoms = np.unique(both)
    return {
        "pair_geoms": np.searchsorted(geoms, both),
        "pair_dimension": np.where(explicit < 0, mixed, np.append(m.pair_dim, 0)[explicit]),
        "_pair_mixes": np.where(
            priority >= priority[:, ::-1], both, both[:, ::-1]
        ),  # a higher priority mixes with itself
        "_pair_explicit": explicit,
        "_pair_both": both,
        "_collider": collider[order],
        "_geoms": geoms,
    }


def hulls(m: Model, t: Tables) -> Tables:
    geoms = t["_geoms"]
    keys = [
        (kind, mesh if kind == MESH else -1)
        for kind, mesh in zip(m.geom_type[geoms], m.geom_dataid[geoms], strict=True)
    ]
    side = Hull(np.zeros((0, 3)), faces=[_face(np.zeros(3), floats([0, 0, 1, 0, 0, -1], 3))])  # `faces.SIDE`
    shapes = {None: side} | {key: hull_of(m, *key) for key in dict.fromkeys(keys)}
    numbers = integers(map(list(shapes).index, keys))
    first = {name: starts(getattr(hull, name) for hull in shapes.values()) for name in Hull._fields}
    faces, bodies = [face for hull in shapes.values() for face in hull.faces], m.geom_bodyid[geoms]
    return {
        **{f"geom_{name}": np.stack([own[numbers], own[numbers + 1]], 1) for name, own in first.items()},
        "vertex": np.concatenate([hull.vertices for hull in shapes.values()]),
        "edge": np.concatenate(
            [integers(h.edges, 2) + k for h, k in zip(shapes.values(), first["vertices"], strict=False)]
        ),
        "face_normal": floats((normal for normal, _ in faces), 3),
        "face_first": starts(corners for _, corners in faces),
        "corner": np.concatenate([corners[:, :3] for _, corners in faces]),
        "is_major": np.concatenate([corners[:, 3] > 0 for _, corners in faces]),
        **{f"geom_{name}": t[f"body_{name}"][bodies] for name in ("link", "dof", "origin")},
        "_geom_sizes": integers((_SIZES[kind] for kind, _ in keys), 6),
        "_mesh_reach": floats(np.linalg.norm(shapes[key].vertices, axis=1).max() * (key[0] == MESH) for key in keys),
    }
