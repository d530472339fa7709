"""The shortest way between two points around a sphere or a cylinder, or through it, as a tendon takes it.

The way is found in a plane, where the geom is a circle: across a cylinder's axis, or through a sphere's centre.
"""

import math

import difflab as dl
from difflab.language import Array, Value, func, ti
from difflab.simulators.articulated.spatial import TINY, conjugate, rotated, unit

CYLINDER, HAS_SIDE = 1, 2  # the bits of a wrap's mode
_ITERATIONS, _TOLERANCE = 20, 1e-6  # MuJoCo's, so that the way through a geom has its digits


@func
def straight(start: Value, end: Value) -> Value:
    """The length, and the direction, which as in MuJoCo is x if there is none."""
    apart = end - start
    direction = ti.select(apart.norm_sqr() > TINY, unit(apart), ti.Vector([1.0, 0.0, 0.0]))
    return direction.dot(apart), direction


@func
def angle_between(a: Value, b: Value) -> Value:
    return ti.atan2(a.cross(b), a.dot(b))


@func
def quarter_turned(a: Value) -> Value:
    return ti.Vector([-a[1], a[0]])


@func
def around_circle(a: Value, b: Value, radius: Value, side: Value, has_side: Value) -> Value:
    """Whether the way from a to b touches the circle, its length, and its first and last direction.

    It winds about the centre as a way by the `side` does, or else by less than half a turn.
    """
    winding = angle_between(a, b)
    if has_side:
        excess = angle_between(a, side) + angle_between(side, b) - winding
        winding += 2 * math.pi * ti.select(excess > math.pi, 1, ti.select(excess < -math.pi, -1, 0))
    tangent, other_tangent = ti.sqrt(a.norm_sqr() - radius**2), ti.sqrt(b.norm_sqr() - radius**2)
    arc = abs(winding) - ti.atan2(tangent, radius) - ti.atan2(other_tangent, radius)
    lean = ti.select(winding > 0, radius, -radius)
    first = (lean * quarter_turned(a) - tangent * a) / a.norm_sqr()
    last = (lean * quarter_turned(b) + other_tangent * b) / b.norm_sqr()
    return arc > 0, tangent + radius * arc + other_tangent, first, last


@func
def through_circle(a: Value, b: Value, radius: Value) -> Value:
    """The same for a way that must pass through the circle. It bends at the rim, as a reflected ray does."""
    winding, near, other_near = angle_between(a, b), radius / a.norm(), radius / b.norm()
    incidence = math.pi / 2
    miss = ti.asin(near) + ti.asin(other_near) - math.pi + abs(winding)
    is_bent = miss < 0
    for _ in range(_ITERATIONS):  # Newton's method, for the angle at which the two legs span the winding
        if miss >= -_TOLERANCE:
            break
        sine, other_sine = near * ti.sin(incidence), other_near * ti.sin(incidence)
        slope = ti.cos(incidence) * (near * ti.rsqrt(1 - sine**2) + other_near * ti.rsqrt(1 - other_sine**2)) - 2
        incidence -= miss / slope
        miss = ti.asin(near * ti.sin(incidence)) + ti.asin(other_near * ti.sin(incidence))
        miss += abs(winding) - 2 * incidence
    leg, leg_near = ti.select(winding > 0, a, b), ti.select(winding > 0, near, other_near)
    angle = incidence - ti.asin(leg_near * ti.sin(incidence))
    bend = leg_near * (ti.cos(angle) * leg + ti.sin(angle) * quarter_turned(leg))
    first, last = unit(bend - a), unit(b - bend)
    return is_bent, first.dot(bend - a) + last.dot(b - bend), first, last


@func
def plane_through(a: Value, b: Value) -> Value:
    """Two axes of the plane of a, b and the origin, as rows. Where those are in line, it is MuJoCo's plane."""
    first, normal = unit(a), a.cross(b)
    is_y = (abs(a[1]) > abs(a[0])) & (abs(a[1]) > abs(a[2]))
    is_z = (abs(a[2]) > abs(a[0])) & (abs(a[2]) > abs(a[1]))
    aside = ti.Vector([ti.select(is_y | is_z, 1.0, 0.0), ti.select(is_y, 0.0, 1.0), ti.select(is_z, 0.0, 1.0)])
    normal = unit(ti.select(normal.norm_sqr() > TINY, normal, first.cross(aside)))
    return ti.Matrix.rows([first, normal.cross(first)])


@func
def wrapped(start: Value, end: Value, side: Value, turn: Value, radius: Value, mode: Value) -> Value:
    """The length, and the first and last direction. The three points are measured from the geom's centre."""
    length, first = straight(start, end)
    last, back = first, conjugate(turn)
    own_start, own_end, own_side = rotated(back, start), rotated(back, end), rotated(back, side)
    axes, rise = ti.Matrix([[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]), own_end[2] - own_start[2]
    if not mode & CYLINDER:
        axes, rise = plane_through(own_start, own_end), 0.0
    a, b, has_side = axes @ own_start, axes @ own_end, (mode & HAS_SIDE) != 0
    if (a.norm_sqr() > radius**2) & (b.norm_sqr() > radius**2) & (radius > 0):
        touches, flat, flat_first, flat_last = False, 0.0, 0 * a, 0 * a
        if has_side & (side.norm_sqr() < radius**2):
            touches, flat, flat_first, flat_last = through_circle(a, b, radius)
        else:
            touches, flat, flat_first, flat_last = around_circle(a, b, radius, axes @ own_side, has_side)
        if touches:  # on a cylinder, it climbs evenly
            length, up = ti.sqrt(flat**2 + rise**2), ti.Vector([0.0, 0.0, rise])
            first = rotated(turn, flat * axes.transpose() @ flat_first + up) / length
            last = rotated(turn, flat * axes.transpose() @ flat_last + up) / length
    return length, first, last


@dl.op(outputs={"length": "radius", "first": "start", "last": "start"})
def wrap_each(
    start: Array,
    end: Array,
    side: Array,
    turn: Array,
    radius: Array,
    mode: Array,
    length: Array,
    first: Array,
    last: Array,
) -> None:
    """`wrapped` for torch. Each array has an environment's and a wrap's axis first, and `mode` only the second."""
    for i, k in radius:
        points = [ti.Vector([own[i, k, axis] for axis in ti.static(range(3))]) for own in ti.static((start, end, side))]
        quaternion = ti.Vector([turn[i, k, entry] for entry in ti.static(range(4))])
        found, leaving, arriving = wrapped(points[0], points[1], points[2], quaternion, radius[i, k], mode[k])
        length[i, k] = found
        for axis in ti.static(range(3)):
            first[i, k, axis], last[i, k, axis] = leaving[axis], arriving[axis]
