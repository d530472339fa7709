"""Whether a face at one geom's nearest feature lies nearly flat on a face or an edge of the other, by MuJoCo's rules.

A `feature` is the numbers of three vertices of a hull, of which the last may repeat. A cylinder's rim or cap is one
vertex, and its side two. Side 0 is the tip and side 1 the base, and `outward` is the contact's normal as one sees it.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.collision.support import NO_FACE
from difflab.simulators.articulated.spatial import unit

_FLAT_COSINE, _FLAT_SINE = 0.996, 0.0888  # of about 5°


@func
def count_vertices(feature: Value) -> Value:
    return 1 + int(feature[0] != feature[1]) + int(feature[1] != feature[2])


@func
def has_vertex(p: dl.Frame, face: Value, vertex: Value) -> Value:
    is_found = False
    for spoke in range(p.spoke_first[vertex], p.spoke_first[vertex + 1]):
        is_found |= p.spoke[spoke, 0] == face
    return is_found


@func
def list_faces(now: dl.Frame, p: dl.Frame, side: Value, feature: Value) -> Value:
    """Puts the faces that have all of a feature in `faces_at`, and returns their count.

    Merged faces may overlap, so only an edge's first two count, and a triangle's first.
    """
    count, most = 0, ti.select(count_vertices(feature) == 1, now.faces_at.shape[1], 4 - count_vertices(feature))
    for spoke in range(p.spoke_first[feature[0]], p.spoke_first[feature[0] + 1]):
        face = p.spoke[spoke, 0]
        is_at = (face != NO_FACE) & (count < most)
        for k in range(1, count_vertices(feature)):
            is_at &= has_vertex(p, face, ti.select(k == 1, feature[1], feature[2]))
        if is_at:
            now.faces_at[side, count] = face
            count += 1
    return count


@func
def find_flat_faces(now: dl.Frame, p: dl.Frame, counts: Value, axes: Value, normal: Value) -> Value:
    """The tip's face and the base's that are most nearly parallel, or `NO_FACE`. `axes` are the tip's."""
    tip_face, base_face, best = NO_FACE, NO_FACE, ti.cast(_FLAT_COSINE, ti.f64)
    for k in range(counts[0]):
        inward = -(axes @ p.face_normal[now.faces_at[0, k]])
        for other in range(ti.select(inward.dot(normal) > _FLAT_SINE, counts[1], 0)):
            own = p.face_normal[now.faces_at[1, other]]
            if (own.dot(normal) > _FLAT_SINE) & (own.dot(inward) > best):
                tip_face, base_face, best = now.faces_at[0, k], now.faces_at[1, other], own.dot(inward)
    return tip_face, base_face


@func
def find_flat_edge(
    now: dl.Frame, p: dl.Frame, g: Value, feature: Value, side: Value, count: Value, axes: Value, outward: Value
) -> Value:
    """Of one side's faces on which an edge of the other geom, g, lies, the most level, or `NO_FACE`; and its far end.

    The edge starts at the first vertex of g's feature, and `axes` are g's in the side's frame.
    """
    start, face, end, best = feature[0], NO_FACE, 0, ti.cast(_FLAT_COSINE, ti.f64)
    first, is_edge = p.spoke_first[start], feature[1] != start
    for k in range(count):
        normal = p.face_normal[now.faces_at[side, k]]
        cosine = normal.dot(outward)
        if cosine > best:
            for spoke in range(first, ti.select(is_edge, first + 1, p.spoke_first[start + 1])):
                other = ti.select(is_edge, feature[1], p.spoke[spoke, 1])
                along = axes @ unit(p.geom_scale[g] * (p.vertex[other] - p.vertex[start]))
                if (cosine > best) & (other != start) & (abs(along.dot(normal)) < _FLAT_SINE):
                    face, end, best = now.faces_at[side, k], other, cosine
    return face, end


@func
def find_flat(
    now: dl.Frame, p: dl.Frame, geoms: Value, tip_feature: Value, base_feature: Value, axes: Value, normal: Value
) -> Value:
    """The side that lies on the other; its face, or `NO_FACE`, and the other's; and else its edge's two vertices.

    If nothing lies flat, the other's is `NO_FACE` too. `axes` are the tip's, and `normal` is outward of the base.
    """
    counts = ti.Vector([list_faces(now, p, 0, tip_feature), list_faces(now, p, 1, base_feature)])
    own_face, face = find_flat_faces(now, p, counts, axes, normal)
    side, edge = 0, ti.Vector([0, 0])
    for other in range(2):
        is_base = other == 0
        feature = ti.select(is_base, base_feature, tip_feature)
        if (face == NO_FACE) & (count_vertices(feature) < 3):
            g, count = ti.select(is_base, geoms[1], geoms[0]), ti.select(is_base, counts[0], counts[1])
            own_axes = ti.select(is_base, axes.transpose(), axes)
            outward = ti.select(is_base, -(own_axes @ normal), normal)
            face, end = find_flat_edge(now, p, g, feature, other, count, own_axes, outward)
            side, edge = 1 - other, ti.Vector([feature[0], end])
    return side, ti.Vector([own_face, face]), edge
