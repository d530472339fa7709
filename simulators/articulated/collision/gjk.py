"""The direction in which two convex geoms are farthest apart, or overlap least.

Their difference, tip - base, is a convex set, and the gap along n is the least n · x in it. The algorithm of Gilbert,
Johnson and Keerthi (1988) finds the set's nearest point to an origin outside it. Geoms that overlap are first pulled
apart along the best direction so far, which gives a better one. All of it is in float64, and in the base's frame.
"""

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.articulated.collision.support import farthest_vertex
from difflab.simulators.articulated.spatial import quotient, unit

_ROUNDS, _STEPS = 12, 48
_SHRUNK = 0.8  # geoms that overlap a little are apart at this size, and face each other much as before


@func
def support(p: dl.Frame, g: Value, direction: Value) -> Value:
    """The farthest point of a geom, less the radius of a sphere or a capsule."""
    _, vertex = farthest_vertex(p, g, direction)
    lengths = p.geom_round[g] - p.geom_round[g].min()
    lengths = ti.select(lengths.max() > 0, p.geom_round[g], 0)
    return p.geom_scale[g] * vertex + lengths * unit(lengths * direction)


@func
def radius_of(p: dl.Frame, g: Value) -> Value:
    """What `support` leaves out."""
    return ti.select(p.geom_round[g].min() == p.geom_round[g].max(), p.geom_round[g, 0], 0)


@func
def spread(p: dl.Frame, tip: Value, base: Value, axes: Value, normal: Value) -> Value:
    """The difference's lowest point along `normal`, if both geoms were at the origin. `axes` are the tip's."""
    return axes @ support(p, tip, -(axes.transpose() @ normal)) - support(p, base, normal)


@func
def nearest_on_triangle(w: Value, a: Value, b: Value) -> Value:
    """To the origin, leaving out the edge from a to b."""
    u, v = a - w, b - w
    on_u = w + u * ti.math.clamp(quotient(-w.dot(u), u.norm_sqr()), 0, 1)
    on_v = w + v * ti.math.clamp(quotient(-w.dot(v), v.norm_sqr()), 0, 1)
    up = u.cross(v)
    is_inside = (w.cross(a).dot(up) > 0) & (a.cross(b).dot(up) > 0) & (b.cross(w).dot(up) > 0)
    is_inside &= up.norm_sqr() > 1e-20 * u.norm_sqr() * v.norm_sqr()
    along = unit(up)
    return ti.select(is_inside, along * along.dot(w), ti.select(on_u.norm_sqr() < on_v.norm_sqr(), on_u, on_v))


@func
def candidate(axes: Value, apart: Value, k: Value) -> Value:
    """The 15 directions that can separate two boxes, each facing the tip."""
    own = ti.Vector([ti.select(k % 3 == i, 1.0, 0.0) for i in ti.static(range(3))])
    other = axes @ ti.Vector([ti.select(k // 3 % 3 == i, 1.0, 0.0) for i in ti.static(range(3))])
    direction = unit(ti.select(k < 9, own.cross(other), ti.select(k < 12, axes @ own, own)))
    return ti.select(direction.dot(apart) < 0, -direction, direction)


@func
def search(
    p: dl.Frame, tip: Value, base: Value, tip_axes: Value, tip_place: Value, margin: Value, first: Value, rounds: Static
) -> Value:
    """The first round is exact if the geoms are apart."""
    axes, apart = ti.cast(tip_axes, ti.f64), ti.cast(tip_place, ti.f64)
    radii, size = radius_of(p, tip) + radius_of(p, base), ti.min(p.geom_reach[tip], p.geom_reach[base])
    best, gap = unit(apart + ti.Vector([0.0, 0.0, 1e-9 * size])), ti.cast(-1e30, ti.f64)
    are_boxes = (p.geom_is_box[tip] != 0) & (p.geom_is_box[base] != 0)
    a, b, c = 0 * apart, 0 * apart, 0 * apart  # the simplex, about the difference's centre, which a next round keeps
    for attempt in range(first, rounds):
        share, before = ti.select(attempt == 1, _SHRUNK, 1.0), gap
        centre = apart + ti.select(attempt > 1, 1e-6 * size - 1.1 * gap, 0) * best
        normal, nearest = best, ti.cast(1e30, ti.f64)
        a, b, c = centre + share * a, centre + share * b, centre + share * c
        is_exact = are_boxes & (attempt == 1)
        for step in range(ti.select(attempt == 1, -15, 0), ti.select(is_exact, 0, _STEPS)):
            if step <= 0:
                normal = ti.select(step < 0, candidate(axes, apart, step + 15), best)
            reach = spread(p, tip, base, axes, normal)
            if (normal.dot(apart + reach) > gap) & (normal.norm_sqr() > 0.5):
                best, gap = normal, normal.dot(apart + reach)
            w = centre + share * reach
            if (gap > margin + radii) | ((step > 0) & (nearest - normal.dot(w) < 1e-10 * size)):
                break
            if step >= 0:
                point, one, other = w, w, w
                for _ in range(ti.select((step == 0) & (attempt < 2), 0, 3)):
                    trial = nearest_on_triangle(w, a, b)
                    if trial.norm_sqr() < point.norm_sqr():
                        point, one, other = trial, a, b
                    a, b, c = b, c, a
                if not (point.norm() < nearest) & (point.norm() > 1e-12 * size):
                    break
                normal, nearest, a, b, c = unit(point), point.norm(), w, one, other
        a, b, c = (a - centre) / share, (b - centre) / share, (c - centre) / share
        if is_exact | (gap > ti.min(margin + radii, 0)) | ((attempt > 1) & (gap - before < 1e-10 * size)):
            break
    return ti.cast(best, float), ti.cast(gap, float) - radii


@func
def separation(p: dl.Frame, tip: Value, base: Value, tip_axes: Value, tip_place: Value, margin: Value) -> Value:
    """The normal and the gap. Once a gap is found to be over the margin, any such one."""
    return search(p, tip, base, tip_axes, tip_place, margin, 0, _ROUNDS)


@func
def are_apart(p: dl.Frame, tip: Value, base: Value, tip_axes: Value, tip_place: Value, margin: Value) -> Value:
    """Whether they are sure to have no contact."""
    _, gap = search(p, tip, base, tip_axes, tip_place, margin, 0, 1)
    return gap >= margin


@func
def penetration(p: dl.Frame, tip: Value, base: Value, tip_axes: Value, tip_place: Value, margin: Value) -> Value:
    """The `separation` of geoms that are known to be within the margin."""
    do_overlap = margin + radius_of(p, tip) + radius_of(p, base) <= 0
    return search(p, tip, base, tip_axes, tip_place, margin, ti.select(do_overlap, 1, 0), _ROUNDS)
