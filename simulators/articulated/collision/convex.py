"""Any two convex geoms, with the contacts of MuJoCo's general collider.

Their nearest features give one contact. Where a face lies nearly flat on a face or an edge, the corners of their
overlap take its place. `alignment.py` has the terms.
"""

from typing import Any

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.collision.alignment import count_vertices, find_flat
from difflab.simulators.articulated.collision.epa import MOST_FACETS, find_penetration
from difflab.simulators.articulated.collision.faces import choose_corners, claim_corner, clip_outline, outline_face
from difflab.simulators.articulated.collision.features import (
    FACE,
    FLAT_TIP,
    PARALLEL_SINE,
    TILTED,
    claim,
    farthest,
    pair_collider,
    precise_pose,
    settled,
)
from difflab.simulators.articulated.collision.gjk import MOST_POINTS, find_separation, radius_of, weights_of
from difflab.simulators.articulated.collision.quadrilateral import corner_of
from difflab.simulators.articulated.collision.support import NO_FACE
from difflab.simulators.articulated.model.geoms import GENERAL
from difflab.simulators.articulated.model.loading import CAPSULE, CYLINDER
from difflab.simulators.articulated.spatial import stretched, unit

_POLISHING = 3  # Newton steps
_CLOSER = 1e-8  # takes cores that only just touch into each other
_SAME_SINE = 1e-6  # within which two directions are one
_PARALLEL_COSINE = 0.9999  # from which two round sides touch along a line


def search_fields() -> dict[str, Any]:
    """The scratch of `gjk.py` and `epa.py`."""
    shapes = {
        "difference": dl.doubles(MOST_POINTS, 3),
        "difference_tip": dl.doubles(MOST_POINTS, 3),
        "difference_vertices": dl.integers(MOST_POINTS, 2),
        "facet": dl.doubles(MOST_FACETS, 4),
        "facet_corners": dl.integers(MOST_FACETS, 3),
        "horizon": dl.integers(MOST_FACETS, 2),
    }
    return {name: dl.transient(shape) for name, shape in shapes.items()}


@func
def feature_of(now: dl.Frame, simplex: Value, side: Value) -> Value:
    """In order, since rounding decides that of the simplex."""
    vertices = ti.Vector([now.difference_vertices[simplex[k], side] for k in ti.static(range(3))])
    first, last = vertices.min(), vertices.max()
    middle = vertices.sum() - first - last
    return ti.Vector([first, ti.select(middle == first, last, middle), last])


@func
def has_side(p: dl.Frame, g: Value) -> Value:
    return (p.geom_kind[g] == CAPSULE) | (p.geom_kind[g] == CYLINDER)


@func
def is_on_cap(p: dl.Frame, g: Value, outward: Value) -> Value:
    return (p.geom_kind[g] == CYLINDER) & (outward[0] ** 2 + outward[1] ** 2 < _SAME_SINE**2)


@func
def witness_of(now: dl.Frame, p: dl.Frame, simplex: Value, weights: Value, side: Value) -> Value:
    """The nearest point of one side's hull, at unit size."""
    a, b, c = [p.vertex[now.difference_vertices[simplex[k], side]] for k in ti.static(range(3))]
    return a + ti.cast(weights[1] * (b - a) + weights[2] * (c - a), float)


@func
def normal_of(p: dl.Frame, feature: Value, outward: Value) -> Value:
    """That of a triangle or a cap, which `outward` is only near."""
    a, b, c = [ti.cast(p.vertex[feature[k]], ti.f64) for k in ti.static(range(3))]
    normal = ti.select(count_vertices(feature) == 3, unit((b - a).cross(c - a)), a)
    return ti.select(normal.dot(outward) < 0, -normal, normal)


@func
def polish(p: dl.Frame, geoms: Value, axes: Value, apart: Value, edge: Value, base_edge: Value, guess: Value) -> Value:
    """The exact normal of two features, and their distance. All is in the base's frame, as `settled` takes it."""
    tip_round = stretched(axes, p.geom_round[geoms[0]])
    base_round = stretched(ti.Matrix.identity(ti.f64, 3), p.geom_round[geoms[1]])
    normal = guess
    for _ in range(_POLISHING):
        normal = settled(normal, apart, tip_round, base_round, edge, base_edge)
    return normal, normal.dot(apart + farthest(tip_round, -normal) - farthest(base_round, normal))


@func
def meet_nearest(now: dl.Frame, p: dl.Frame, pair: Value, simplex: Value, side: Value, outward: Value) -> None:
    """Adds the contact of the nearest features. Its tip is one side of the pair, and only its base may have a face."""
    tip, base = p.pair_geoms[pair, side], p.pair_geoms[pair, 1 - side]
    axes, place = precise_pose(now, tip, base)
    feature, base_feature = feature_of(now, simplex, side), feature_of(now, simplex, 1 - side)
    weights, scale, base_scale = weights_of(now, simplex), p.geom_scale[tip], p.geom_scale[base]
    point, base_point = witness_of(now, p, simplex, weights, side), witness_of(now, p, simplex, weights, 1 - side)
    c = claim(now, pair, tip, base, 0, point, outward)
    now.base_point[c] = base_point
    if (count_vertices(base_feature) == 3) | is_on_cap(p, base, outward):
        now.mode[c], now.guess[c] = FACE, normal_of(p, base_feature, outward)
        if is_on_cap(p, tip, axes.transpose() @ outward):  # of two caps, the pair's own tip is this one
            a, b, last = [now.difference_tip[simplex[k]] for k in ti.static(range(3))]
            now.mode[c] = FACE | FLAT_TIP
            now.tip_point[c] = (weights[0] * a + weights[1] * b + weights[2] * last) / scale
    else:
        edge = p.vertex[feature[1]] - p.vertex[feature[0]]
        base_edge = p.vertex[base_feature[1]] - p.vertex[base_feature[0]]
        along, base_along = unit(axes @ (scale * edge)), unit(ti.cast(base_scale * base_edge, ti.f64))
        sine = ti.select(along.norm_sqr() * base_along.norm_sqr() > 0, along.cross(base_along).norm(), 1)
        now.tip_edge[c], now.base_edge[c] = ti.select(sine < _SAME_SINE, 0, edge), base_edge
        if sine < PARALLEL_SINE:
            now.needs_float64 = 1
        if p.geom_round[tip].max() + p.geom_round[base].max() > 0:
            apart = place + axes @ (scale * point) - base_scale * base_point
            along = ti.select(sine < _SAME_SINE, 0, along)
            normal, _ = polish(p, ti.Vector([tip, base]), axes, apart, along, base_along, outward)
            now.guess[c] = normal


@func
def meet_flat(now: dl.Frame, p: dl.Frame, pair: Value, side: Value, faces: Value, edge: Value) -> Value:
    """Adds the contacts of what `find_flat` found, and returns whether there are any."""
    geoms = ti.Vector([p.pair_geoms[pair, side], p.pair_geoms[pair, 1 - side]])
    axes, place = precise_pose(now, geoms[0], geoms[1])
    corners, mode = 2, FACE
    if faces[0] == NO_FACE:
        now.outline[0], now.outline[1] = p.vertex[edge[0]], p.vertex[edge[1]]
        place += farthest(stretched(axes, p.geom_round[geoms[0]]), -p.face_normal[faces[1]])
    else:
        corners, mode = outline_face(now, p, faces[0]), FACE | FLAT_TIP | TILTED
    count = clip_outline(now, p, geoms, faces[1], corners, axes, place, p.pair_margin[pair])
    # A cap's corners give quadrilaterals of equal area, among which rounding must not choose.
    has_ties = (p.geom_kind[geoms[0]] == CYLINDER) | (p.geom_kind[geoms[1]] == CYLINDER)
    chosen, count = choose_corners(now, corners, count, ti.select(has_ties, 1e-6, 1e-12))
    for k in range(count):
        claim_corner(now, p, pair, geoms, faces, corners, corner_of(chosen, k), mode)
    return count > 0


@func
def meet_parallel_sides(now: dl.Frame, p: dl.Frame, pair: Value, axes: Value, place: Value, guess: Value) -> Value:
    """Adds a contact at each end of their overlap, if both touch, and returns whether they do.

    MuJoCo has only the deeper one, on which a body rocks.
    """
    geoms = p.pair_geoms[pair]
    half, base_half = p.geom_scale[geoms[0], 2], p.geom_scale[geoms[1], 2]
    is_touching = (abs(axes[2, 2]) > _PARALLEL_COSINE) & (guess[2] ** 2 < 1 - _PARALLEL_COSINE**2)
    is_touching &= abs(place[2]) < half + base_half
    for trial in range(ti.select(is_touching, 4, 0)):  # two that look, and two that add
        end, axis = ti.select(trial % 2 == 0, 1.0, -1.0), ti.Vector([0.0, 0.0, 1.0])
        is_own = end * place[2] + half < base_half
        point, base_point = ti.select(axes[2, 2] > 0, end, -end) * axis, end * axis
        edge, base_edge = ti.select(is_own, 0, axis), ti.select(is_own, axis, 0)
        apart = place + half * axes @ point - base_half * base_point
        normal, distance = polish(p, geoms, axes, apart, axes @ edge, ti.cast(base_edge, ti.f64), guess)
        is_touching &= distance < p.pair_margin[pair]
        if is_touching & (trial >= 2):
            c = claim(now, pair, geoms[0], geoms[1], 0, point, normal)
            now.tip_edge[c], now.base_point[c], now.base_edge[c] = edge, base_point, base_edge
    return is_touching


@func
def meet_features(
    now: dl.Frame, p: dl.Frame, pair: Value, simplex: Value, axes: Value, place: Value, normal: Value
) -> None:
    geoms, tip_outward = p.pair_geoms[pair], -(axes.transpose() @ normal)
    tip_feature, base_feature = feature_of(now, simplex, 0), feature_of(now, simplex, 1)
    is_met = False
    if ti.static(p.has_flats):
        side, faces, edge = find_flat(now, p, geoms, tip_feature, base_feature, axes, normal)
        if faces[1] != NO_FACE:
            is_met = meet_flat(now, p, pair, side, faces, edge)
    if ti.static(p.has_sides):  # noqa: SIM102
        if has_side(p, geoms[0]) & has_side(p, geoms[1]) & (not is_met):
            is_met = meet_parallel_sides(now, p, pair, axes, place, normal)
    if not is_met:
        is_tip_face = (count_vertices(tip_feature) == 3) & (count_vertices(base_feature) < 3)
        is_swapped = (is_tip_face | is_on_cap(p, geoms[0], tip_outward)) & (not is_on_cap(p, geoms[1], normal))
        meet_nearest(now, p, pair, simplex, int(is_swapped), ti.select(is_swapped, tip_outward, normal))


@pair_collider
def meet_convex(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    for k in range(now.near_count):
        pair = now.near[k]
        if p.pair_method[pair] == GENERAL:
            geoms = p.pair_geoms[pair]
            axes, place = precise_pose(now, geoms[0], geoms[1])
            most = p.pair_margin[pair] + radius_of(p, geoms[0]) + radius_of(p, geoms[1])
            normal, gap, simplex = find_separation(now, p, geoms, axes, place, most)
            if gap == 0:
                normal, gap, simplex = find_penetration(now, p, geoms, axes, place - _CLOSER * place, normal)
            if gap < most:
                meet_features(now, p, pair, simplex, axes, place, normal)
