"""The tables of the geoms' hulls. `collision/features.py` and `collision/support.py` have the terms."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import ConvexHull

from difflab.simulators.articulated.model.loading import (
    BOX,
    CAPSULE,
    CYLINDER,
    ELLIPSOID,
    HEIGHT_FIELD,
    MESH,
    PLANE,
    SPHERE,
    Model,
)
from difflab.simulators.articulated.model.topology import Tables, floats, integers, starts

_MOST_CORNERS, _MOST_MAJOR, _RIM = 64, 8, 32  # of a face's outline; of those that may be contacts; of a cylinder's cap
_FINEST_MAP = 32  # cells along a side of a cube map
_ENDS = (0, 0, 1), (0, 0, -1)
# Which of a geom's sizes gives each axis of its `scale` and its `round`. 3 stands for zero, and 4 for one.
_SIZES = {
    PLANE: ((3, 3, 3), (3, 3, 3)),
    HEIGHT_FIELD: ((4, 4, 4), (3, 3, 3)),
    SPHERE: ((3, 3, 3), (0, 0, 0)),
    CAPSULE: ((3, 3, 1), (0, 0, 0)),
    ELLIPSOID: ((3, 3, 3), (0, 1, 2)),
    CYLINDER: ((0, 0, 1), (0, 0, 3)),
    BOX: ((0, 1, 2), (3, 3, 3)),
    MESH: ((4, 4, 4), (3, 3, 3)),
}


class Hull(NamedTuple):
    """Its vertices, faces and places in `rings` are numbered from 0, and -1 is none."""

    vertices: Any
    neighbours: Any = np.zeros((0, 2), int)  # pairs of vertices, sorted. Only a mesh is climbed.
    spokes: Any = np.zeros((0, 4), int)  # sorted: a vertex, a face at it, the next vertex there, its place in `rings`
    normals: Any = np.zeros((0, 3))
    rings: Any = np.zeros(0, int)  # each face's vertices, anticlockwise about its normal
    ring_sizes: Any = np.zeros(0, int)
    corners: Any = np.zeros((0, 4))  # each face's outline: x, y, z, and whether the corner is major
    corner_counts: Any = np.zeros(0, int)


def _outline(corners: Any, most: int) -> Any:
    """The numbers of the corners to keep. The one that spans the least area goes first (Visvalingam and Whyatt)."""
    kept = np.arange(len(corners))
    while len(kept) > most:
        own = corners[kept]
        areas = np.linalg.norm(np.cross(np.roll(own, 1, 0) - own, np.roll(own, -1, 0) - own), axis=1)
        kept = np.delete(kept, areas.argmin())
    return kept


def _polytope(vertices: Any, normals: Any, rings: Any, sizes: Any) -> Hull:
    first, face = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
    places = np.arange(len(rings))
    following = first[face] + (places - first[face] + 1) % sizes[face]
    areas = np.add.reduceat(np.cross(vertices[rings], vertices[rings[following]]), first)
    is_clockwise = (areas * normals).sum(1) < 0
    rings = rings[np.where(is_clockwise[face], 2 * first[face] + sizes[face] - 1 - places, places)]
    is_kept, is_major = np.ones((2, len(rings)), bool)
    for k in np.flatnonzero(sizes > _MOST_MAJOR):
        own = first[k] + np.arange(sizes[k])
        kept = own[_outline(vertices[rings[own]], _MOST_CORNERS)]
        is_kept[own] = np.isin(own, kept)
        is_major[own] = np.isin(own, kept[_outline(vertices[rings[kept]], _MOST_MAJOR)])
    spokes = np.stack([rings, face, rings[following], places], 1)
    # MuJoCo merges triangles that are nearly in one plane, which leaves some vertices inside a face.
    levels = np.add.reduceat((vertices[rings] * normals[face]).sum(1), first) / sizes
    inner = [(v, (normals @ vertices[v] - levels).argmax(), v, -1) for v in np.setdiff1d(range(len(vertices)), rings)]
    spokes = np.concatenate([spokes, integers(inner, 4)])
    return Hull(
        vertices,
        spokes=spokes[np.argsort(spokes[:, 0], kind="stable")],
        normals=normals,
        rings=rings,
        ring_sizes=sizes,
        corners=np.c_[vertices[rings], is_major][is_kept],
        corner_counts=np.bincount(face[is_kept]),
    )


def _mesh_hull(m: Model, mesh: int) -> Hull:
    faces = slice(m.mesh_polyadr[mesh], m.mesh_polyadr[mesh] + m.mesh_polynum[mesh])
    sizes = m.mesh_polyvertnum[faces]
    rings = m.mesh_polyvert[m.mesh_polyvertadr[faces.start] :][: sizes.sum()]
    used = np.union1d(rings, _graph_vertices(m, mesh))
    vertices = m.mesh_vert[m.mesh_vertadr[mesh] + used].astype(float)
    hull = _polytope(vertices, m.mesh_polynormal[faces], np.searchsorted(used, rings), sizes)
    return hull._replace(neighbours=_neighbours(vertices))


def _graph_vertices(m: Model, mesh: int) -> Any:
    """Those of MuJoCo's hull, before it merges triangles."""
    if m.mesh_graphadr[mesh] < 0:
        return np.zeros(0, int)
    graph = m.mesh_graph[m.mesh_graphadr[mesh] :]
    count = graph[0]
    return graph[2 + count : 2 + 2 * count]


def _neighbours(vertices: Any) -> Any:
    """Along the edges of the exact hull, on which a climb cannot end short of the top."""
    triangles = ConvexHull(vertices, qhull_options="Qt QbB").simplices.astype(np.int64)
    ends = np.stack([triangles, np.roll(triangles, 1, 1)], -1).reshape(-1, 2)
    keys = np.unique(np.concatenate([ends, ends[:, ::-1]]) @ [len(vertices), 1])
    return np.stack(np.divmod(keys, len(vertices)), 1)


def hull_of(m: Model, kind: int, mesh: int) -> Hull:
    if kind == MESH:
        return _mesh_hull(m, mesh)
    if kind == BOX:
        corners = floats(itertools.product((-1, 1), repeat=3), 3)[:, ::-1]  # in MuJoCo's order
        normals = np.concatenate([np.eye(3), -np.eye(3)])
        rings = [np.flatnonzero(corners @ normal > 0)[[0, 1, 3, 2]] for normal in normals]
        return _polytope(corners, normals, np.concatenate(rings), np.full(6, 4))
    ends = floats(_ENDS, 3)
    if kind == CAPSULE:
        return Hull(ends, spokes=integers([(0, -1, 1, -1), (1, -1, 0, -1)], 4))
    if kind == CYLINDER:
        angles, is_major = np.arange(_RIM) * 2 * np.pi / _RIM, np.arange(_RIM) % (_RIM // _MOST_MAJOR) == 0
        rims = [np.stack([np.cos(angles), z * np.sin(angles), z + 0 * angles, is_major], 1) for z in ends[:, 2]]
        return Hull(
            ends,
            spokes=integers([(0, 0, 1, -1), (1, 1, 0, -1)], 4),
            normals=ends,
            ring_sizes=np.zeros(2, int),
            corners=np.concatenate(rims),
            corner_counts=np.full(2, _RIM),
        )
    return Hull(np.zeros((1, 3)))


def _cube_map(hull: Hull) -> Any:
    """The farthest vertex toward the middle of each cell, as (side of the cube, row, column).

    The rows are even in number. So no cell spans two octants, and the map of a box or a segment needs no climb.
    """
    rows = min(2 * int(np.ceil(len(hull.vertices) ** 0.5 / 3)), _FINEST_MAP)
    middles = (2 * np.arange(rows) + 1) / rows - 1
    first, second = np.meshgrid(middles, middles, indexing="ij")
    usable = np.unique(hull.neighbours) if len(hull.neighbours) else np.arange(len(hull.vertices))
    sides = (
        np.roll(np.stack([sign + 0 * first, first, second], -1), axis, -1) for axis in range(3) for sign in (1, -1)
    )
    return np.stack([usable[(directions @ hull.vertices[usable].T).argmax(-1)] for directions in sides])


def _offset(numbers: Any, first: int, none: int) -> Any:
    return np.where(numbers < 0, none, numbers + first)


def _firsts(counts: Any) -> Any:
    return np.r_[0, np.cumsum(np.concatenate(counts))]


def hulls(m: Model, t: Tables) -> Tables:
    geoms = t["_geoms"]
    keys = [
        (kind, mesh if kind == MESH else -1)
        for kind, mesh in zip(m.geom_type[geoms], m.geom_dataid[geoms], strict=True)
    ]
    side = Hull(  # `faces.SIDE`
        np.zeros((1, 3)),
        normals=np.zeros((1, 3)),
        ring_sizes=np.zeros(1, int),
        corners=np.c_[_ENDS, np.ones(2)],
        corner_counts=np.array([2]),
    )
    numbered = {key: number for number, key in enumerate(dict.fromkeys(keys), 1)}
    shapes, numbers = [side, *(hull_of(m, *key) for key in numbered)], integers(map(numbered.get, keys))
    maps, each = [_cube_map(hull) for hull in shapes], Hull(*zip(*shapes, strict=True))
    vertex, face, ring = starts(each.vertices), starts(each.normals), starts(each.rings)
    spokes = [
        np.stack([_offset(own[:, 1], face[k], 0), own[:, 2] + vertex[k], _offset(own[:, 3], ring[k], -1)], 1)
        for k, own in enumerate(each.spokes)
    ]
    corners, bodies = np.concatenate(each.corners), m.geom_bodyid[geoms]
    bounds = floats(((own.min(0), own.max(0)) for own in each.vertices), 2, 3)[numbers]
    reach = floats(np.linalg.norm(own, axis=1).max() for own in each.vertices)[numbers]
    return {
        "geom_vertices": np.stack([vertex[numbers], vertex[numbers + 1]], 1),
        "geom_faces": np.stack([face[numbers], face[numbers + 1]], 1),
        "geom_map": np.stack([starts(own.ravel() for own in maps)[:-1], [own.shape[1] for own in maps]], 1)[numbers],
        "geom_is_box": m.geom_type[geoms] == BOX,
        "geom_middle": bounds.mean(1),
        "geom_extent": (bounds[:, 1] - bounds[:, 0]) / 2,
        "map_vertex": np.concatenate([own.ravel() + vertex[k] for k, own in enumerate(maps)]),
        "vertex": np.concatenate(each.vertices),
        "neighbour_first": _firsts([np.bincount(h.neighbours[:, 0], minlength=len(h.vertices)) for h in shapes]),
        "neighbour": np.concatenate([own[:, 1] + vertex[k] for k, own in enumerate(each.neighbours)]),
        "spoke_first": _firsts([np.bincount(h.spokes[:, 0], minlength=len(h.vertices)) for h in shapes]),
        "spoke": np.concatenate(spokes),
        "ring_first": _firsts(each.ring_sizes),
        "ring": np.concatenate([own + vertex[k] for k, own in enumerate(each.rings)]),
        "face_normal": np.concatenate(each.normals),
        "face_first": _firsts(each.corner_counts),
        "corner": corners[:, :3],
        "is_major": corners[:, 3] > 0,
        **{f"geom_{name}": t[f"body_{name}"][bodies] for name in ("link", "dof", "origin")},
        "_geom_sizes": integers((_SIZES[kind] for kind, _ in keys), 6),
        "_mesh_reach": reach * (m.geom_type[geoms] == MESH),
    }
