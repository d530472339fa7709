"""The pairs with a closed form: anything on a plane, and spheres and capsules with each other.

Each stage goes through its own run of the pairs, from `p.first`. A contact exists where the distance is below the
margin.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.collision.features import ALONG, FACE, LEFT, RIGHT, claim, collider
from difflab.simulators.articulated.model.geoms import NEAR_CAPSULES
from difflab.simulators.articulated.spatial import basis, conjugate, epsilon, quotient, rotated, unit


@func
def z_axis(length: Value) -> Value:
    return ti.Vector([0.0, 0.0, length])


@func
def are_near(now: dl.Frame, p: dl.Frame, pair: Value) -> Value:
    """By their bounding spheres."""
    tip, base = p.pair_geoms[pair]
    reach = p.geom_reach[tip] + p.geom_reach[base] + p.pair_margin[pair]
    return (now.geom_xpos[tip] - now.geom_xpos[base]).norm_sqr() <= reach * reach


@func
def over_plane(now: dl.Frame, p: dl.Frame, pair: Value) -> Value:
    """The height of the tip's centre above the margin, and the plane's normal in the tip's frame."""
    tip, base = p.pair_geoms[pair]
    up = rotated(now.geom_xquat[base], z_axis(1.0))
    height = up.dot(now.geom_xpos[tip] - now.geom_xpos[base]) - p.pair_margin[pair]
    return height, rotated(conjugate(now.geom_xquat[tip]), up)


@collider
def meet_plane(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """A sphere, a capsule, an ellipsoid or a box: each vertex that reaches the plane, of a box's lower four."""
    pair = p.first + k
    tip, base = p.pair_geoms[pair]
    height, up = over_plane(now, p, pair)
    if height < p.geom_reach[tip]:
        first, last = p.geom_vertices[tip]
        height -= (p.geom_round[tip] * up).norm()
        for vertex in range(first, last):
            rise = up.dot(p.geom_scale[tip] * p.vertex[vertex])
            if (height + rise < 0) & ((rise <= 0) | (last - first == 2)):
                mode = ti.select(last - first == 2, FACE | ALONG, FACE)
                claim(now, pair, tip, base, mode, p.vertex[vertex], z_axis(1.0))


@collider
def stand_cylinder(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """The lowest point of each rim, and the two that make a triangle with the lower of those."""
    pair = p.first + k
    tip, base = p.pair_geoms[pair]
    height, up = over_plane(now, p, pair)
    sag, rise = (p.geom_round[tip] * up).norm(), p.geom_scale[tip, 2] * abs(up[2])
    for point in range(4):
        if height + ti.select(point == 1, rise, -rise) + ti.select(point < 2, -sag, sag / 2) < 0:
            mode = FACE | ti.select(point == 2, LEFT, 0) | ti.select(point == 3, RIGHT, 0)
            claim(now, pair, tip, base, mode, z_axis(ti.select((up[2] > 0) == (point == 1), 1.0, -1.0)), z_axis(1.0))


@func
def nearest_on(half: Value, point: Value) -> Value:
    """On the segment from -half to half, as a number from -1 to 1."""
    return ti.math.clamp(quotient(half.dot(point), half.norm_sqr()), -1, 1)


@func
def meet_segments(now: dl.Frame, p: dl.Frame, pair: Value) -> None:
    """The nearest points of two segments, either of which may be a point. Parallel ones meet at up to two ends."""
    if are_near(now, p, pair):
        tip, base = p.pair_geoms[pair]
        apart, base_turn = now.geom_xpos[tip] - now.geom_xpos[base], now.geom_xquat[base]
        a = rotated(now.geom_xquat[tip], z_axis(p.geom_scale[tip, 2]))
        b = rotated(base_turn, z_axis(p.geom_scale[base, 2]))
        crossed, lengths = a.cross(b), a.norm_sqr() * b.norm_sqr()
        is_parallel = (lengths > 0) & (crossed.norm_sqr() < ti.max(1e-15, epsilon(now) * lengths))
        reach, found = p.geom_round[tip, 0] + p.geom_round[base, 0] + p.pair_margin[pair], 0
        for end in range(ti.select(is_parallel, 4, 1)):
            side = ti.select(end % 2 == 0, 1.0, -1.0)
            t = ti.math.clamp(quotient(a.cross(apart).dot(crossed), crossed.norm_sqr()), -1, 1)
            t = ti.select(is_parallel, side, ti.select(lengths > 0, t, nearest_on(b, apart)))
            s = ti.select(is_parallel & (end >= 2), side, nearest_on(a, t * b - apart))
            t = ti.select(is_parallel & (end < 2), t, nearest_on(b, apart + s * a))
            gap = apart + s * a - t * b
            if (gap.norm() < reach) & (found < 2):
                found += 1
                if is_parallel:  # as far as this precision can tell
                    now.needs_float64 = 1
                aside = rotated(base_turn, z_axis(1.0)).cross(rotated(now.geom_xquat[tip], z_axis(1.0)))
                aside = ti.select(aside.norm_sqr() > 1e-12, aside, rotated(base_turn, basis(0)))
                guess = rotated(conjugate(base_turn), unit(ti.select(gap.norm_sqr() > 1e-24, gap, aside)))
                c = claim(now, pair, tip, base, 0, z_axis(s), guess)
                now.base_point[c, 2] = t
                now.tip_edge[c, 2], now.base_edge[c, 2] = (
                    ti.select(abs(s) < 1, 1.0, 0.0),
                    ti.select(abs(t) < 1, 1.0, 0.0),
                )


@collider
def meet_capsule(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    meet_segments(now, p, p.first + k)


@collider
def meet_near_capsules(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    for k in range(now.near_count):
        if p.pair_method[now.near[k]] == NEAR_CAPSULES:
            meet_segments(now, p, now.near[k])
