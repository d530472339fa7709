"""Any two convex geoms. `gjk.py` gives their normal roughly, and this finds the features that make it exact.

Where a face or two parallel edges meet, there are several contacts, or a stack could not rest.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.collision.faces import clip
from difflab.simulators.articulated.collision.features import FACE, claim, collider, farthest, relative_pose, settled
from difflab.simulators.articulated.collision.gjk import penetration, radius_of, spread
from difflab.simulators.articulated.collision.support import facing, farthest_vertex, level_edge
from difflab.simulators.articulated.spatial import epsilon, stretched, unit

_POLISHING = 4  # Newton steps


@func
def meet_features(
    now: dl.Frame, p: dl.Frame, pair: Value, axes: Value, place: Value, guess: Value, face_gap: Value, least: Value
) -> Value:
    """Tries each geom's vertex and edge against the other's, and keeps the pair with the widest true gap.

    Before that, parallel edges meet at the ends of their overlap. `least` is the distance of the contacts so far.
    Returns whether the contact that has `face_gap` is still needed.
    """
    tip, base = p.pair_geoms[pair]
    scale, base_scale, margin = p.geom_scale[tip], p.geom_scale[base], p.pair_margin[pair]
    point, edge = level_edge(p, tip, -(axes.transpose() @ guess))
    base_point, base_edge = level_edge(p, base, guess)
    tip_round, base_round = (
        stretched(axes, p.geom_round[tip]),
        stretched(ti.Matrix.identity(float, 3), p.geom_round[base]),
    )
    along, base_along = axes @ (scale * edge), base_scale * base_edge
    start = place + axes @ (scale * point) - base_scale * base_point
    is_parallel = (abs(unit(along).dot(unit(base_along))) > p.parallel_cosine) & (abs(unit(along).dot(guess)) < 0.05)
    slack = 100 * epsilon(now) * (p.geom_reach[tip] + p.geom_reach[base])
    best, best_normal, best_gap = -1, guess, face_gap + slack
    for trial in range(ti.select(is_parallel & (least > margin), -4, 0), 5):
        choice = ti.select(trial == 4, best, trial)  # bit 0: the tip's edge is used; bit 1: the base's
        choice = ti.select(trial < 0, ti.select(trial < -2, 2, 1), choice)
        own_end, base_end = ti.select(trial == -3, 1.0, 0.0), ti.select(trial == -1, 1.0, 0.0)
        apart, normal, aside = (
            start + own_end * along - base_end * base_along,
            ti.select(trial == 4, best_normal, guess),
            0.0,
        )
        used, base_used = ti.select(choice & 1, along, 0), ti.select(choice & 2, base_along, 0)
        for _ in range(_POLISHING):
            normal, aside = settled(normal, apart, tip_round, base_round, unit(used), unit(base_used))
        distance = normal.dot(apart + farthest(tip_round, -normal) - farthest(base_round, normal))
        is_wanted = (trial == 4) & (best >= 0) & (distance < least - p.least_gain * abs(distance) - slack)
        if trial < 0:
            share = ti.select(
                choice == 2, apart.dot(base_along) / base_along.norm_sqr(), -apart.dot(along) / along.norm_sqr()
            )
            is_wanted = (abs(share - 0.5) < ti.select(choice == 2, 0.5001, 0.4999)) & (normal.dot(guess) > 0.9)
        elif trial < 4:
            gap = normal.dot(place + spread(p, tip, base, axes, normal)) - radius_of(p, tip) - radius_of(p, base)
            score = gap - aside - (gap < distance - slack) * (distance - gap)
            if (score > best_gap) & (normal.norm_sqr() > 0.5):
                best, best_normal, best_gap = trial, normal, score + slack
        if is_wanted & (distance < margin):
            least = ti.min(least, distance)
            c = claim(now, pair, tip, base, 0, point + own_end * edge, normal)
            now.tip_edge[c], now.base_edge[c] = ti.select(choice & 1, edge, 0), ti.select(choice & 2, base_edge, 0)
            now.base_point[c] = base_point + base_end * base_edge
    return (best < 0) & (face_gap < ti.min(margin, least - p.least_gain * abs(face_gap) - slack))


@collider
def meet_convex(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    for k in range(now.near_count):
        pair = now.near[k]
        tip, base = p.pair_geoms[pair]
        axes, place = relative_pose(now, tip, base)
        guess, gap = penetration(p, tip, base, axes, place, p.pair_margin[pair])
        if gap < p.pair_margin[pair]:
            now.needs_float64 = 1  # features are told apart by their gaps, which leaves the normal half the digits
            own, own_cosine = facing(p, tip, -(axes.transpose() @ guess))
            face, cosine = facing(p, base, guess)
            is_swapped = own_cosine > cosine + 1e-6 * (1 - cosine) + epsilon(now)  # so that the base has the face
            upper, lower = ti.select(is_swapped, base, tip), ti.select(is_swapped, tip, base)
            face, cosine = ti.select(is_swapped, own, face), ti.max(own_cosine, cosine)
            upper_axes, upper_place = relative_pose(now, upper, lower)
            normal, on_face, least = p.face_normal[face], p.corner[p.face_first[face]], 1e30
            if (cosine > p.flat_cosine) & (p.geom_vertices[upper, 1] - p.geom_vertices[upper, 0] > 1):
                least = clip(now, p, pair, upper, lower, face, upper_axes, upper_place)
            _, vertex = farthest_vertex(p, upper, -(upper_axes.transpose() @ normal))
            lowest = upper_axes @ (p.geom_scale[upper] * vertex) + farthest(
                stretched(upper_axes, p.geom_round[upper]), -normal
            )
            face_gap = ti.select(cosine > 0, normal.dot(upper_place + lowest - p.geom_scale[lower] * on_face), -1e30)
            if meet_features(now, p, pair, axes, place, guess, face_gap, least) & (cosine > 0):
                now.base_point[claim(now, pair, upper, lower, FACE, vertex, normal)] = on_face
