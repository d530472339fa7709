"""The contacts between a face of the base and an `outline` on the tip, which is a face or an edge.

The outline is clipped by each `border` of the face in turn (Sutherland and Hodgman, 1974). That happens in MuJoCo's
order, clockwise, which decides the corners that a large overlap keeps. The `overlap` is in the base's frame.

An overlap's corner has three labels: the line that leads to it, and the two on which it lies. The outline's edge k ends
at its corner k, which lies on that alone. The border from the face's corner c has the label -1 - c.
"""

from typing import Any

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.collision.features import ACROSS, claim
from difflab.simulators.articulated.collision.quadrilateral import any_quadrilateral

_SLACK = 1e-5  # of the smaller geom's size, within which a corner is on a border
_NARROW = 1e-3  # or of the face's width, if that is less


def clipping_fields(corners: int) -> dict[str, Any]:
    """The scratch for faces of up to that many corners."""
    room = 2 * (2 * corners + 4)  # for an overlap before a border, and after it
    shapes: dict[str, Any] = {
        "outline": (corners + 2, 3),
        "overlap": dl.doubles(room, 3),
        "overlap_labels": dl.integers(room, 3),
    }
    return {name: dl.transient(shape) for name, shape in shapes.items()}


@func
def edge_of(p: dl.Frame, face: Value, corner: Value) -> Value:
    """Its two ends, at unit size. Corners go anticlockwise about the face's normal."""
    return p.corner[corner], p.corner[ti.select(corner + 1 < p.face_first[face + 1], corner + 1, p.face_first[face])]


@func
def outline_face(now: dl.Frame, p: dl.Frame, face: Value) -> Value:
    """Returns its count of corners."""
    count = p.face_first[face + 1] - p.face_first[face]
    for k in range(count):
        now.outline[k] = p.corner[p.face_first[face + 1] - 1 - k]
    return count


@func
def clip_by_border(
    now: dl.Frame, source: Value, target: Value, count: Value, start: Value, outward: Value, label: Value, slack: Value
) -> Value:
    """From one run of `overlap` to another, whose length it returns."""
    kept, last = 0, now.overlap.shape[0] // 2 - 1
    before = now.overlap[source]
    for k in range(count):
        corner = source + ti.select(k + 1 < count, k + 1, 0)
        after, labels = now.overlap[corner], now.overlap_labels[corner]
        was_out, is_out = outward.dot(before - start), outward.dot(after - start)
        if (ti.min(was_out, is_out) < -slack) & (ti.max(was_out, is_out) > slack):
            now.overlap[target + kept] = before + was_out / (was_out - is_out) * (after - before)
            now.overlap_labels[target + kept] = ti.Vector([ti.select(is_out > 0, labels[0], label), labels[0], label])
            kept = ti.min(kept + 1, last)
        elif was_out > slack:
            labels[0] = label
        if is_out <= slack:
            now.overlap[target + kept], now.overlap_labels[target + kept] = after, labels
            kept = ti.min(kept + 1, last)
        before = after
    return kept


@func
def clip_outline(
    now: dl.Frame, p: dl.Frame, geoms: Value, face: Value, corners: Value, axes: Value, place: Value, margin: Value
) -> Value:
    """Leaves the overlap's corners that are within the margin at its start, and returns their count."""
    for k in range(corners):
        now.overlap[k] = place + axes @ (p.geom_scale[geoms[0]] * now.outline[k])
        now.overlap_labels[k] = ti.Vector([k, k, k])
    first, last, normal = p.face_first[face], p.face_first[face + 1] - 1, p.face_normal[face]
    scale, half = ti.cast(p.geom_scale[geoms[1]], ti.f64), now.overlap.shape[0] // 2
    slack = _SLACK * ti.min(p.geom_reach[geoms[0]], p.geom_reach[geoms[1]])
    slack, source, count = ti.min(slack, _NARROW * p.face_width[face] * p.geom_scale[geoms[1]].max()), 0, corners
    for k in range(last + 1 - first):
        border = ti.select(last - k > first, last - k - 1, last)
        start, end = edge_of(p, face, border)
        outward = (scale * end - scale * start).cross(normal)
        count = clip_by_border(
            now, source, half - source, count, scale * start, outward, -1 - border, slack * outward.norm()
        )
        source = half - source
    kept = 0
    for k in range(source, source + count):
        if normal.dot(now.overlap[k] - scale * p.corner[last]) < margin:
            now.overlap[kept], now.overlap_labels[kept] = now.overlap[k], now.overlap_labels[k]
            kept += 1
    return kept


@func
def choose_corners(now: dl.Frame, corners: Value, count: Value, least_gain: Value) -> Value:
    """Those of the overlap that MuJoCo keeps, and their count. An edge crosses a border there and back."""
    chosen, kept = ti.Vector([0, 1, 2, 3]), ti.min(count, ti.select(corners == 2, 1, 4))
    if corners == 2:
        for k in range(1, count):
            if now.overlap_labels[k, 2] != now.overlap_labels[0, 2]:
                chosen[1], kept = k, 2
    elif count > 4:
        chosen = any_quadrilateral(now.overlap, 0, count, least_gain)
    return chosen, kept


@func
def border_at(now: dl.Frame, p: dl.Frame, base: Value, face: Value, k: Value) -> Value:
    """For a corner of the overlap: the nearer end of its border and the step to the other, or else any point and zero.

    They are at unit size, and in the plane of the face's last corner, from which a mesh's others may stray.
    """
    label, normal, on_plane = now.overlap_labels[k, 2], p.face_normal[face], p.corner[p.face_first[face + 1] - 1]
    point, along = on_plane, 0 * on_plane
    if label < 0:
        start, end = edge_of(p, face, -1 - label)
        scale = p.geom_scale[base]
        is_at_start = (now.overlap[k] - scale * (start + end) / 2).dot(scale * (end - start)) < 0
        point, along = ti.select(is_at_start, start, end), ti.select(is_at_start, end - start, start - end)
    return point - normal * normal.dot(point - on_plane), along - normal * normal.dot(along)


@func
def claim_corner(
    now: dl.Frame, p: dl.Frame, pair: Value, geoms: Value, faces: Value, corners: Value, k: Value, mode: Value
) -> None:
    """Adds the contact at a corner of the overlap. `faces` are the tip's, or `NO_FACE`, and the base's."""
    _, line, border = now.overlap_labels[k]
    own = ti.max(line, 0)
    point, before = now.outline[own], now.outline[ti.select(own > 0, own, corners) - 1]
    is_crossing = (line >= 0) & (border < 0)
    on_base, along = border_at(now, p, geoms[1], faces[1], k)
    c = claim(now, pair, geoms[0], geoms[1], mode | ti.select(line < 0, ACROSS, 0), point, p.face_normal[faces[1]])
    now.tip_edge[c], now.flat_normal[c] = ti.select(is_crossing, point - before, 0), p.face_normal[faces[0]]
    now.base_point[c], now.base_edge[c] = on_base, ti.select(is_crossing, along, 0)
