"""The tables of the geoms' hulls. `collision/features.py` and `collision/support.py` have the terms."""

import itertools
from collections.abc import Iterable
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

_RIM = 16  # corners of a cylinder's cap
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
    """Its vertices, faces and corners are numbered from 0, and -1 is none."""

    vertices: Any
    neighbours: Any = np.zeros((0, 2), int)  # pairs of vertices, sorted. Only a mesh is climbed.
    spokes: Any = np.zeros((0, 4), int)  # sorted: a vertex, a face at it, the vertex before it there, and its corner
    normals: Any = np.zeros((0, 3))
    corners: Any = np.zeros((0, 3))  # each face's, anticlockwise about its normal
    corner_counts: Any = np.zeros(0, int)


def _polytope(vertices: Any, normals: Any, rings: Any, sizes: Any, inner: Iterable[Any] = ()) -> Hull:
    """`rings` has each face's vertices, and `inner` any other vertex with its face."""
    first, face = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
    places = np.arange(len(rings))
    before = first[face] + (places - first[face] - 1) % sizes[face]
    areas = np.add.reduceat(np.cross(vertices[rings[before]], vertices[rings]), first)
    is_clockwise = (areas * normals).sum(1) < 0
    rings = rings[np.where(is_clockwise[face], 2 * first[face] + sizes[face] - 1 - places, places)]
    spokes = np.stack([rings, face, rings[before], places], 1)
    spokes = np.concatenate([spokes, integers(((vertex, own, vertex, -1) for vertex, own in inner), 4)])
    spokes = spokes[np.argsort(spokes[:, 0], kind="stable")]
    return Hull(vertices, spokes=spokes, normals=normals, corners=vertices[rings], corner_counts=sizes)


def _box_hull() -> Hull:
    """Its vertices, faces, corners and edges are in MuJoCo's order, which decides among equal ones."""
    vertices = floats(itertools.product((-1, 1), repeat=3), 3)[:, ::-1]
    normals = np.kron(np.eye(3), [[1], [-1]])
    rings = integers([(5, 1, 3, 7), (0, 4, 6, 2), (6, 7, 3, 2), (0, 1, 5, 4), (4, 5, 7, 6), (1, 0, 2, 3)], 4)
    hull = _polytope(vertices, normals, rings.ravel(), np.full(6, 4))
    hull.spokes[:, 2] = hull.spokes[:, 0] ^ (1 << hull.spokes[:, 1] // 2)
    return hull


def _mesh_hull(m: Model, mesh: int) -> Hull:
    if not m.mesh_polynum[mesh]:
        raise ValueError(
            f"The mesh {m.names['mesh'][mesh]!r} has no hull, since it could touch nothing when it was compiled. "
            "Set its geom's contype in the file or the MjSpec, and compile that again."
        )
    faces = slice(m.mesh_polyadr[mesh], m.mesh_polyadr[mesh] + m.mesh_polynum[mesh])
    sizes = m.mesh_polyvertnum[faces]
    rings = m.mesh_polyvert[m.mesh_polyvertadr[faces.start] :][: sizes.sum()]
    used = np.union1d(rings, _graph_vertices(m, mesh))
    vertices = m.mesh_vert[m.mesh_vertadr[mesh] + used].astype(float)
    inner = [  # MuJoCo merges triangles that are nearly in one plane, which leaves some vertices inside a face
        (k, m.mesh_polymap[m.mesh_polymapadr[vertex]] if m.mesh_polymapnum[vertex] else -1)
        for k in np.flatnonzero(~np.isin(used, rings))
        for vertex in [m.mesh_vertadr[mesh] + used[k]]
    ]
    hull = _polytope(vertices, m.mesh_polynormal[faces], np.searchsorted(used, rings), sizes, inner)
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
        return _box_hull()
    ends = floats(_ENDS, 3)
    if kind == CAPSULE:
        return Hull(ends, spokes=integers([(0, -1, 1, -1), (1, -1, 0, -1)], 4))
    if kind == CYLINDER:
        angles = np.arange(1, _RIM + 1) * 2 * np.pi / _RIM
        rims = [np.stack([np.cos(angles), z * np.sin(angles), z + 0 * angles], 1) for z in ends[:, 2]]
        spokes = integers([(0, 0, 1, 0), (1, 1, 0, _RIM)], 4)
        return Hull(ends, spokes=spokes, normals=ends, corners=np.concatenate(rims), corner_counts=np.full(2, _RIM))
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


def _widths(corners: Any, counts: Any) -> Any:
    """About those of the faces: twice the area over the perimeter."""
    first = np.cumsum(counts) - counts
    following = np.arange(1, len(corners) + 1)
    following[first + counts - 1] = first
    areas = np.linalg.norm(np.add.reduceat(np.cross(corners, corners[following]), first), axis=1)
    perimeters = np.add.reduceat(np.linalg.norm(corners[following] - corners, axis=1), first)
    return areas / np.where(perimeters > 0, perimeters, 1)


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
    none = Hull(np.zeros((1, 3)), normals=np.zeros((1, 3)), corners=np.zeros((1, 3)), corner_counts=np.ones(1, int))
    numbered = {key: number for number, key in enumerate(dict.fromkeys(keys), 1)}
    shapes, numbers = [none, *(hull_of(m, *key) for key in numbered)], integers(map(numbered.get, keys))
    maps, each = [_cube_map(hull) for hull in shapes], Hull(*zip(*shapes, strict=True))
    vertex, face, corner = starts(each.vertices), starts(each.normals), starts(each.corners)
    spokes = [
        np.stack([_offset(own[:, 1], face[k], 0), own[:, 2] + vertex[k], _offset(own[:, 3], corner[k], -1)], 1)
        for k, own in enumerate(each.spokes)
    ]
    bodies = m.geom_bodyid[geoms]
    bounds = floats(((own.min(0), own.max(0)) for own in each.vertices), 2, 3)[numbers]
    reach = floats(np.linalg.norm(own, axis=1).max() for own in each.vertices)[numbers]
    return {
        "geom_vertices": np.stack([vertex[numbers], vertex[numbers + 1]], 1),
        "geom_faces": np.stack([face[numbers], face[numbers + 1]], 1),
        "geom_map": np.stack([starts(own.ravel() for own in maps)[:-1], [own.shape[1] for own in maps]], 1)[numbers],
        "geom_kind": m.geom_type[geoms],
        "geom_middle": bounds.mean(1),
        "geom_extent": (bounds[:, 1] - bounds[:, 0]) / 2,
        "map_vertex": np.concatenate([own.ravel() + vertex[k] for k, own in enumerate(maps)]),
        "vertex": np.concatenate(each.vertices),
        "neighbour_first": _firsts([np.bincount(h.neighbours[:, 0], minlength=len(h.vertices)) for h in shapes]),
        "neighbour": np.concatenate([own[:, 1] + vertex[k] for k, own in enumerate(each.neighbours)]),
        "spoke_first": _firsts([np.bincount(h.spokes[:, 0], minlength=len(h.vertices)) for h in shapes]),
        "spoke": np.concatenate(spokes),
        "face_normal": np.concatenate(each.normals),
        "face_width": _widths(np.concatenate(each.corners), np.concatenate(each.corner_counts)),
        "face_first": _firsts(each.corner_counts),
        "corner": np.concatenate(each.corners),
        **{f"geom_{name}": t[f"body_{name}"][bodies] for name in ("link", "dof", "origin")},
        "_most_corners": int(np.concatenate(each.corner_counts).max()),
        "_most_spokes": max(int(np.bincount(own[:, 0], minlength=1).max()) for own in each.spokes),
        "_geom_sizes": integers((_SIZES[kind] for kind, _ in keys), 6),
        "_mesh_reach": reach * (m.geom_type[geoms] == MESH),
    }
