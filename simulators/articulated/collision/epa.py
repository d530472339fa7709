"""The shortest way out of an overlap, by the expanding polytope algorithm (van den Bergen, 2001).

A polytope within the difference grows at the `facet` that is nearest to the origin, until that is the difference's own.
Distances have signs, so it can start as the two sides of any triangle. `gjk.py` has the other terms.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.collision.gjk import MOST_POINTS, add_point, tolerance_of, weights_of
from difflab.simulators.articulated.spatial import three, unit

MOST_FACETS = 2 * MOST_POINTS
_FAR = 1e30


@func
def add_facet(now: dl.Frame, facets: Value, corners: Value, least: Value) -> Value:
    """Its corners go anticlockwise, seen from outside. Returns the new count.

    One that is nearer than `least` is a sliver that rounding has turned, and is set aside.
    """
    a, b, c = now.difference[corners[0]], now.difference[corners[1]], now.difference[corners[2]]
    outward, k = unit((b - a).cross(c - a)), ti.min(facets, MOST_FACETS - 1)
    distance = ti.select((outward.norm_sqr() > 0) & (outward.dot(a) > least), outward.dot(a), _FAR)
    now.facet[k], now.facet_corners[k] = ti.Vector([outward[0], outward[1], outward[2], distance]), corners
    return k + 1


@func
def add_to_horizon(now: dl.Frame, edges: Value, start: Value, end: Value) -> Value:
    """An edge that is there in the other direction lies between two lost facets, and goes. Returns the new count."""
    now.horizon[ti.min(edges, MOST_FACETS - 1)] = ti.Vector([start, end])
    twin = -1
    for k in range(edges):
        twin = ti.select((now.horizon[k, 0] == end) & (now.horizon[k, 1] == start), k, twin)
    if twin >= 0:
        now.horizon[twin] = now.horizon[edges - 1]
    return ti.min(edges + ti.select(twin < 0, 1, -1), MOST_FACETS)


@func
def expand_to(now: dl.Frame, facets: Value, apex: Value, distance: Value, tolerance: Value) -> Value:
    """Replaces the facets that a point sees by a cone. Returns their new count. The nearest was at a distance."""
    point, edges, count, k = now.difference[apex], 0, facets, 0
    while k < count:
        if three(now.facet[k], 0).dot(point) - now.facet[k, 3] > 1e-3 * tolerance:
            a, b, c = now.facet_corners[k]
            for _ in range(3):
                edges = add_to_horizon(now, edges, a, b)
                a, b, c = b, c, a
            count -= 1
            now.facet[k], now.facet_corners[k] = now.facet[count], now.facet_corners[count]
        else:
            k += 1
    least = ti.select(distance > tolerance, distance - tolerance, -_FAR)  # once the origin is inside, it only grows
    for edge in range(edges):
        count = add_facet(now, count, ti.Vector([now.horizon[edge, 0], now.horizon[edge, 1], apex]), least)
    return count


@func
def nearest_facet(now: dl.Frame, facets: Value) -> Value:
    nearest, least = 0, now.facet[0, 3]
    for k in range(1, facets):
        nearest = ti.select(now.facet[k, 3] < least, k, nearest)
        least = ti.min(least, now.facet[k, 3])
    return nearest


@func
def facet_under_origin(now: dl.Frame, facets: Value, simplex: Value, normal: Value) -> Value:
    """A face of the difference may be several facets. Of those, that with the origin's projection."""
    best, inside = simplex, weights_of(now, simplex).min()
    for k in range(ti.select(inside < 0, facets, 0)):
        if (three(now.facet[k], 0) + normal).norm() < 1e-7:
            own = weights_of(now, now.facet_corners[k]).min()
            if own > inside:
                best, inside = now.facet_corners[k], own
    return best


@func
def away_from_segment(now: dl.Frame) -> Value:
    """A normal along which the difference's lowest point is off the line through its first two."""
    along = unit(now.difference[1] - now.difference[0])
    aside = ti.select(abs(along[0]) < 0.5, ti.Vector([1.0, 0.0, 0.0]), ti.Vector([0.0, 1.0, 0.0]))
    away = unit(along.cross(now.difference[0])).cross(along)
    return unit(ti.select(away.norm_sqr() > 0.5, away, along.cross(aside)))


@func
def find_penetration(now: dl.Frame, p: dl.Frame, geoms: Value, axes: Value, place: Value, guess: Value) -> Value:
    """The normal, the gap and the simplex, of the facet whose way out is shortest."""
    tolerance, normal, facets = tolerance_of(p, geoms), guess, 0
    depth, simplex = ti.cast(-_FAR, ti.f64), ti.Vector([0, 1, 1])
    best_depth, best_normal, best_simplex = ti.cast(_FAR, ti.f64), guess, simplex
    for k in range(MOST_POINTS):
        way_out = -normal.dot(add_point(now, p, geoms, axes, place, k, normal))
        if (k >= 2) & ((way_out < best_depth + 2 * tolerance) | (k == 3)):
            best_depth, best_normal, best_simplex = way_out, normal, simplex
        if k < 2:
            normal = -normal if k == 0 else away_from_segment(now)
            continue
        if k == 2:
            for side in range(2):
                facets = add_facet(now, facets, ti.Vector([side, 1 - side, 2]), -_FAR)
        elif way_out - depth > tolerance:
            facets = expand_to(now, facets, k, depth, tolerance)
        else:
            break
        nearest = nearest_facet(now, facets)
        if not now.facet[nearest, 3] < best_depth + tolerance:  # by rounding, or the difference is a segment
            break
        normal, depth, simplex = -three(now.facet[nearest], 0), now.facet[nearest, 3], now.facet_corners[nearest]
    return best_normal, -best_depth, facet_under_origin(now, facets, best_simplex, best_normal)
