"""The nearest features of two convex geoms that are apart, by the algorithm of Gilbert, Johnson and Keerthi (1988).

Their `difference`, tip - base, is a convex set, and their gap along n is the least n · x in it. A `simplex` is the
numbers of three of its points, of which the last may repeat. All of it is in float64, and in the base's frame.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.collision.support import farthest_vertex
from difflab.simulators.articulated.spatial import quotient, unit

MOST_POINTS = 128  # of a difference
_TOLERANCE = 1e-10  # of a gap, over the smaller geom's size


@func
def tolerance_of(p: dl.Frame, geoms: Value) -> Value:
    return _TOLERANCE * ti.min(p.geom_reach[geoms[0]], p.geom_reach[geoms[1]])


@func
def radius_of(p: dl.Frame, g: Value) -> Value:
    """That of a sphere or a capsule, which the difference leaves out."""
    return ti.select(p.geom_round[g].min() == p.geom_round[g].max(), p.geom_round[g, 0], 0)


@func
def support(p: dl.Frame, g: Value, direction: Value) -> Value:
    """The number of the hull's farthest vertex, and the geom's farthest point less its radius."""
    number, vertex = farthest_vertex(p, g, direction)
    point, lengths = ti.cast(p.geom_scale[g], ti.f64) * vertex, p.geom_round[g]
    if lengths.min() < lengths.max():
        point += lengths * unit(lengths * direction)
    return number, point


@func
def add_point(now: dl.Frame, p: dl.Frame, geoms: Value, axes: Value, place: Value, k: Value, normal: Value) -> Value:
    """Makes point k the difference's lowest along a normal, and returns it. `axes` and `place` are the tip's."""
    tip_vertex, on_tip = support(p, geoms[0], -(axes.transpose() @ normal))
    base_vertex, on_base = support(p, geoms[1], normal)
    point = place + axes @ on_tip - on_base
    now.difference[k], now.difference_tip[k] = point, on_tip
    now.difference_vertices[k] = ti.Vector([tip_vertex, base_vertex])
    return point


@func
def nearest_on_segment(now: dl.Frame, k: Value, other: Value) -> Value:
    """The point nearest to the origin, and its simplex."""
    start = now.difference[k]
    along = now.difference[other] - start
    share = ti.math.clamp(quotient(-start.dot(along), along.norm_sqr()), 0, 1)
    last = ti.select(share > 0, other, k)
    return start + share * along, ti.Vector([ti.select(share < 1, k, other), last, last])


@func
def nearest_on_triangle(now: dl.Frame, k: Value, first: Value, second: Value) -> Value:
    """The same, leaving out the edge opposite to point k."""
    w, a, b = now.difference[k], now.difference[first], now.difference[second]
    up = (a - w).cross(b - w)
    is_inside = (w.cross(a).dot(up) > 0) & (a.cross(b).dot(up) > 0) & (b.cross(w).dot(up) > 0)
    point, simplex = w, ti.Vector([k, first, second])
    if is_inside & (up.norm_sqr() > 1e-20 * (a - w).norm_sqr() * (b - w).norm_sqr()):
        point = up * (up.dot(w) / up.norm_sqr())
    else:
        point, simplex = nearest_on_segment(now, k, first)
        other_point, other_simplex = nearest_on_segment(now, k, second)
        if other_point.norm_sqr() < point.norm_sqr():
            point, simplex = other_point, other_simplex
    return point, simplex


@func
def is_pierced(now: dl.Frame, simplex: Value, point: Value) -> Value:
    """Whether the line through a point and the origin passes through a triangle."""
    a, b, c = now.difference[simplex[0]], now.difference[simplex[1]], now.difference[simplex[2]]
    volumes = ti.Vector([a.cross(b).dot(point), b.cross(c).dot(point), c.cross(a).dot(point)])
    return (volumes.min() > 0) | (volumes.max() < 0)


@func
def find_separation(now: dl.Frame, p: dl.Frame, geoms: Value, axes: Value, place: Value, most: Value) -> Value:
    """The normal, the gap and the simplex. It stops at any gap over `most`. Geoms that overlap have a gap of 0."""
    tolerance = tolerance_of(p, geoms)
    normal = unit(place + ti.Vector([0.0, 0.0, tolerance]))
    distance, simplex = ti.cast(1e30, ti.f64), ti.Vector([0, 0, 0])
    for k in range(MOST_POINTS):
        point = add_point(now, p, geoms, axes, place, k, normal)
        gap, is_triangle = normal.dot(point), simplex[1] != simplex[2]
        if (gap > most) | (not distance - gap > tolerance):
            break
        if is_triangle and gap < 0 and is_pierced(now, simplex, point):
            distance = 0.0
            break
        nearest, kept = point, ti.Vector([k, k, k])
        for _ in range(ti.select(is_triangle, 3, 1)):
            trial, trial_simplex = nearest_on_triangle(now, k, simplex[0], simplex[1])
            if trial.norm_sqr() < nearest.norm_sqr():
                nearest, kept = trial, trial_simplex
            simplex = ti.select(is_triangle, ti.Vector([simplex[1], simplex[2], simplex[0]]), simplex)
        if not nearest.norm() < distance:
            distance = ti.select(gap > 0, distance, 0)
            break
        distance = nearest.norm()
        if distance < 10 * tolerance:
            distance = 0.0
            break
        normal, simplex = nearest / distance, kept
    return normal, distance, simplex


@func
def weights_of(now: dl.Frame, simplex: Value) -> Value:
    """The barycentric coordinates of the origin's projection onto a simplex."""
    a, b, c = now.difference[simplex[0]], now.difference[simplex[1]], now.difference[simplex[2]]
    up, share = (b - a).cross(c - a), quotient(a.dot(a - b), (a - b).norm_sqr())
    areas = ti.Vector([b.cross(c).dot(up), c.cross(a).dot(up), a.cross(b).dot(up)])
    is_triangle = (simplex[1] != simplex[2]) & (areas.sum() > 0)
    return ti.select(is_triangle, areas / areas.sum(), ti.Vector([1 - share, share, 0 * share]))
