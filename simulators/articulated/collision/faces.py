"""The contacts between a face of the base and the tip's facing polygon: the corners of their overlap.

A cylinder's cap counts as a polygon, and its side or a capsule as one with two corners. Of a face with many corners,
only the major ones become contacts.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.collision.features import ACROSS, FACE, FLAT_TIP, claim, farthest
from difflab.simulators.articulated.collision.support import SIDE, facing
from difflab.simulators.articulated.spatial import stretched, unit

_SLACK = 1e-4  # of a geom's size, or of an edge's length, within which two corners are one


@func
def edge_of(p: dl.Frame, face: Value, corner: Value) -> Value:
    """Its two ends, at unit size. Corners go anticlockwise about the face's normal."""
    return p.corner[corner], p.corner[ti.select(corner + 1 < p.face_first[face + 1], corner + 1, p.face_first[face])]


@func
def outside_by(p: dl.Frame, g: Value, face: Value, corner: Value, point: Value) -> Value:
    """How far a point in the geom's frame is beyond one edge of a face."""
    start, end = edge_of(p, face, corner)
    return unit((p.geom_scale[g] * (end - start)).cross(p.face_normal[face])).dot(point - p.geom_scale[g] * start)


@func
def clip(
    now: dl.Frame, p: dl.Frame, pair: Value, tip: Value, base: Value, face: Value, axes: Value, place: Value
) -> Value:
    """Adds the contacts, and returns their least distance. `axes` and `place` are the tip's, in the base's frame."""
    normal, scale, margin = p.face_normal[face], p.geom_scale[tip], p.pair_margin[pair]
    other, cosine = facing(p, tip, -(axes.transpose() @ normal))
    is_side = (p.geom_vertices[tip, 1] - p.geom_vertices[tip, 0] == 2) & (cosine < 0.7)
    other, mode = ti.select(is_side, SIDE, other), ti.select(is_side, FACE, FACE | FLAT_TIP)
    place += ti.select(is_side, farthest(stretched(axes, p.geom_round[tip]), -normal), 0)
    on_face, least = p.corner[p.face_first[face]], 1e30
    level, slack = normal.dot(p.geom_scale[base] * on_face), _SLACK * ti.min(p.geom_reach[tip], p.geom_reach[base])
    for corner in range(p.face_first[other], p.face_first[other + 1]):
        start, end = edge_of(p, other, corner)
        a, b = place + axes @ (scale * start), place + axes @ (scale * end)
        enters, leaves, entry, way_out = 0.0, 1.0, -1, -1
        for border in range(p.face_first[face], p.face_first[face + 1]):
            from_a, from_b = outside_by(p, base, face, border, a), outside_by(p, base, face, border, b)
            share = ti.select((from_a > slack) & (from_b > slack), 2.0, from_a / (from_a - from_b))
            if (from_a > slack) & (share > enters):
                enters, entry = share, border
            elif (from_a <= slack) & (from_b > slack) & (share < leaves):
                leaves, way_out = ti.max(share, 0), border
        for is_leaving in range(2):
            share, border = ti.select(is_leaving, leaves, enters), ti.select(is_leaving, way_out, entry)
            exists = ti.select(
                is_leaving, (way_out >= 0) & (leaves - enters > _SLACK) & (not is_side), enters < 1 - _SLACK
            )
            distance = normal.dot(a + share * (b - a)) - level
            exists &= (border >= 0) | (p.is_major[corner] != 0)
            if exists & (enters <= leaves) & (distance < margin):
                least = ti.min(least, distance)
                c = claim(now, pair, tip, base, mode, start, normal)
                now.base_point[c] = on_face
                if (border >= 0) & (share > 0):
                    first, second = edge_of(p, face, border)
                    now.tip_edge[c], now.base_point[c], now.base_edge[c] = end - start, first, second - first
    other_normal, on_other = axes @ p.face_normal[other], p.corner[p.face_first[other]]
    for corner in range(p.face_first[face], ti.select(is_side, 0, p.face_first[face + 1])):
        point = p.geom_scale[base] * p.corner[corner]
        distance = (place + axes @ (scale * on_other) - point).dot(other_normal) / normal.dot(other_normal)
        opposite, is_inside = axes.transpose() @ (point + distance * normal - place), distance < margin
        for border in range(p.face_first[other], p.face_first[other + 1]):
            is_inside &= outside_by(p, tip, other, border, opposite) < -slack
        if is_inside & (p.is_major[corner] != 0):
            least = ti.min(least, distance)
            c = claim(now, pair, tip, base, mode | ACROSS, on_other, normal)
            now.tip_edge[c], now.base_point[c] = p.face_normal[other], p.corner[corner]
    return least
