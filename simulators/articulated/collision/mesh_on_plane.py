"""A mesh on a plane, with MuJoCo's contacts: the lowest vertex, and up to three more of the most level face there."""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.collision.features import FACE, claim, collider
from difflab.simulators.articulated.collision.primitives import over_plane, z_axis
from difflab.simulators.articulated.collision.quadrilateral import corner_of, quadrilateral_at
from difflab.simulators.articulated.collision.support import facing_spoke, farthest_vertex


@func
def level_corners(p: dl.Frame, vertex: Value, down: Value) -> Value:
    """The numbers of the corners that may touch with a hull's lowest vertex, which is the first, and their count."""
    face, _, anchor = facing_spoke(p, vertex, down)
    first, count = p.face_first[face], p.face_first[face + 1] - p.face_first[face]
    return first + quadrilateral_at(p.corner, first, count, ti.max(anchor - first, 0)), ti.min(count, 4)


@collider
def stand_mesh(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    pair = p.first + k
    tip, base = p.pair_geoms[pair]
    height, up = over_plane(now, p, pair)
    if height + up.dot(p.geom_middle[tip]) < abs(up).dot(p.geom_extent[tip]):
        vertex, lowest = farthest_vertex(p, tip, -up)
        if height + up.dot(lowest) < 0:
            claim(now, pair, tip, base, FACE, lowest, z_axis(1.0))
            corners, count = level_corners(p, vertex, -up)
            for other in range(1, count):
                corner = p.corner[corner_of(corners, other)]
                if (height + up.dot(corner) < 0) & (up.dot(corner) <= 0):
                    claim(now, pair, tip, base, FACE, corner, z_axis(1.0))
