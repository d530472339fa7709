"""Two boxes, with MuJoCo's contacts: those of the axis that separates them most (Gottschalk, 1996).

A face's normal gives every corner of its overlap with the other box's facing face. Two edges give one contact.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.collision.culling import face_gaps
from difflab.simulators.articulated.collision.faces import claim_corner, clip_outline, outline_face
from difflab.simulators.articulated.collision.features import (
    FACE,
    PARALLEL_SINE,
    PINNED,
    claim,
    pair_collider,
    precise_pose,
)
from difflab.simulators.articulated.model.geoms import BOXES
from difflab.simulators.articulated.spatial import basis, epsilon, quotient, signs_of, unit

# A face takes the place of edges whose normal is within this cosine of its own, unless they gain this share of its gap.
_ALIKE, _LEAST_GAIN = 0.99, 0.05


@func
def largest_axis(vector: Value) -> Value:
    """The first of equal ones."""
    return ti.select(vector[2] > ti.max(vector[0], vector[1]), 2, ti.select(vector[1] > vector[0], 1, 0))


@func
def box_face(p: dl.Frame, g: Value, axis: Value, outward: Value) -> Value:
    return p.geom_faces[g, 0] + 2 * axis + int(outward.dot(basis(axis)) < 0)


@func
def meet_face(now: dl.Frame, p: dl.Frame, pair: Value, geoms: Value, axis: Value) -> None:
    """One along an axis of the second geom."""
    axes, place = precise_pose(now, geoms[0], geoms[1])
    face = box_face(p, geoms[1], axis, place)
    down = -(axes.transpose() @ p.face_normal[face])
    tip_face = box_face(p, geoms[0], largest_axis(abs(down)), down)
    corners = outline_face(now, p, tip_face)
    for k in range(clip_outline(now, p, geoms, face, corners, axes, place, p.pair_margin[pair])):
        claim_corner(now, p, pair, geoms, ti.Vector([tip_face, face]), corners, k, FACE)


@func
def meet_edges(now: dl.Frame, p: dl.Frame, pair: Value, axes: Value, place: Value, edges: Value, normal: Value) -> None:
    """Within a margin, their lines may cross beyond an end. The contact is then at that end."""
    tip, base = p.pair_geoms[pair]
    edge, base_edge, down = basis(edges % 3), basis(edges // 3), -(axes.transpose() @ normal)
    point, base_point = signs_of(down) * (1 - edge), signs_of(normal) * (1 - base_edge)
    half, base_half = axes @ (p.geom_scale[tip] * edge), p.geom_scale[base] * base_edge
    apart, crossed = place + axes @ (p.geom_scale[tip] * point) - p.geom_scale[base] * base_point, half.cross(base_half)
    base_share = ti.math.clamp(quotient(half.cross(apart).dot(crossed), crossed.norm_sqr()), -1, 1)
    share = ti.math.clamp(half.dot(base_share * base_half - apart) / half.norm_sqr(), -1, 1)
    base_share = ti.math.clamp(base_half.dot(apart + share * half) / base_half.norm_sqr(), -1, 1)
    point, base_point = point + share * edge, base_point + base_share * base_edge
    if unit(half).cross(base_edge).norm() < PARALLEL_SINE:
        now.needs_float64 = 1
    if abs(base_share) == 1:
        c = claim(now, pair, base, tip, PINNED, base_point, down)
        now.tip_edge[c], now.base_point[c], now.base_edge[c] = base_edge, point, edge
    else:
        c = claim(now, pair, tip, base, ti.select(abs(share) == 1, PINNED, 0), point, normal)
        now.tip_edge[c], now.base_point[c], now.base_edge[c] = edge, base_point, base_edge


@func
def meet_box(now: dl.Frame, p: dl.Frame, pair: Value) -> None:
    tip, base = p.pair_geoms[pair]
    axes, place = precise_pose(now, tip, base)
    half, base_half = p.geom_scale[tip], p.geom_scale[base]
    gaps, tip_gaps = face_gaps(axes, place, half, base_half)
    slack = 10 * epsilon(now) * (p.geom_reach[tip] + p.geom_reach[base])
    is_tips = tip_gaps.max() > gaps.max() + slack
    axis, face_gap = largest_axis(ti.select(is_tips, tip_gaps, gaps)), ti.max(gaps.max(), tip_gaps.max())
    gap, edges, normal = face_gap, -1, place
    for k in range(9):
        trial = basis(k // 3).cross(axes @ basis(k % 3))
        if trial.norm_sqr() > 1e-16:
            trial = unit(ti.select(trial.dot(place) < 0, -trial, trial))
            own = trial.dot(place) - abs(trial).dot(base_half) - abs(axes.transpose() @ trial).dot(half)
            if own - 1e-6 * abs(own) > gap + slack:
                gap, edges, normal = own, k, trial
    if gap < p.pair_margin[pair]:
        cosine = abs(ti.select(is_tips, axes.transpose() @ normal, normal).dot(basis(axis)))
        if (edges < 0) | ((cosine > _ALIKE) & (gap < face_gap + _LEAST_GAIN * abs(face_gap))):
            meet_face(now, p, pair, ti.select(is_tips, ti.Vector([base, tip]), ti.Vector([tip, base])), axis)
        else:
            meet_edges(now, p, pair, axes, place, edges, normal)


@pair_collider
def meet_boxes(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    for k in range(now.near_count):
        if p.pair_method[now.near[k]] == BOXES:
            meet_box(now, p, now.near[k])
