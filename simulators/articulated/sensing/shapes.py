"""Points and rays against the shapes of geoms and sites, each in its own frame.

The surface of a solid has up to three pieces, on each of which |scale * (x - centre)| is 1. Zeros in the scale make a
tube, or two parallel planes. A capsule is the union of its pieces, and any other solid their intersection.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.model.loading import BOX, CAPSULE, CYLINDER, ELLIPSOID, SPHERE
from difflab.simulators.articulated.sensing.frames import pose_of
from difflab.simulators.articulated.spatial import TINY, conjugate, quotient, rotated, unit

NEVER = 1e30  # how far away a surface is that a ray misses


@func
def in_frame(now: dl.Frame, p: dl.Frame, frame: Value, point: Value, direction: Value) -> Value:
    place, turn = pose_of(now, p, frame)
    return rotated(conjugate(turn), point - place), rotated(conjugate(turn), direction)


@func
def piece_of(kind: Value, size: Value, piece: Value) -> Value:
    """Its scale and its centre. One that the shape lacks has a scale of zero."""
    inverse = ti.Vector([quotient(1.0, size[i]) for i in ti.static(range(3))])
    scale, centre = 0 * size, 0 * size
    if kind == BOX:
        scale = inverse * ti.Vector([ti.select(piece == i, 1.0, 0.0) for i in ti.static(range(3))])
    elif piece == 0:
        scale = ti.select(kind == ELLIPSOID, inverse, inverse[0] * ti.Vector([1, 1, ti.select(kind == SPHERE, 1, 0)]))
    elif kind == CAPSULE:
        scale, centre = scale + inverse[0], ti.Vector([0.0, 0.0, (3 - 2 * piece) * size[1]])
    elif (kind == CYLINDER) & (piece == 1):
        scale = ti.Vector([0.0, 0.0, inverse[1]])
    return scale, centre


@func
def is_within_others(kind: Value, size: Value, point: Value, piece: Value) -> Value:
    """Whether a point is inside all the pieces but one."""
    is_within = True
    for other in range(3):
        scale, centre = piece_of(kind, size, other)
        is_within &= (other == piece) | ((scale * (point - centre)).norm_sqr() < 1)
    return is_within


@func
def contains(kind: Value, size: Value, point: Value) -> Value:
    beside_axis = ti.Vector([point[0], point[1], ti.max(abs(point[2]) - size[1], 0)])
    return ti.select(kind == CAPSULE, beside_axis.norm() < size[0], is_within_others(kind, size, point, -1))


@func
def meet_piece(kind: Value, size: Value, crossing: Value, origin: Value, direction: Value) -> Value:
    """How far along a line it enters a piece, `crossing // 2`, or if that number is odd leaves it; and the normal."""
    scale, centre = piece_of(kind, size, crossing // 2)
    start, heading = scale * (origin - centre), scale * direction
    middle = quotient(-start.dot(heading), heading.norm_sqr())
    squared = quotient(1 - (start + middle * heading).norm_sqr(), heading.norm_sqr())
    distance, normal = NEVER, 0 * origin
    if squared > TINY:
        distance = middle + (crossing % 2 * 2 - 1) * ti.sqrt(squared)
        normal = unit(scale * (start + distance * heading))
    return distance, normal


@func
def first_crossing(kind: Value, size: Value, origin: Value, direction: Value) -> Value:
    """How far along a ray it first meets a solid's surface, and by which crossing."""
    nearest, first = NEVER, 0
    for crossing in range(6):
        distance, _ = meet_piece(kind, size, crossing, origin, direction)
        if (distance >= 0) & (distance < nearest):
            point, piece = origin + distance * direction, crossing // 2
            is_on_capsule = ti.select(piece == 0, abs(point[2]) <= size[1], (3 - 2 * piece) * point[2] >= size[1])
            if ti.select(kind == CAPSULE, is_on_capsule, is_within_others(kind, size, point, piece)):
                nearest, first = distance, crossing
    return nearest, first


@func
def site_contains(now: dl.Frame, p: dl.Frame, point: Value) -> Value:
    """Of the site whose frame is `p.zone`."""
    own, _ = in_frame(now, p, p.zone, point, point)
    return contains(p.frame_shape[p.zone], p.frame_size[p.zone], own)
