"""Rangefinders, and whether a frame is inside a site. Bookkeeping finds what a ray meets, and a stage where."""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.model.loading import HEIGHT_FIELD, MESH, PLANE
from difflab.simulators.articulated.sensing.entries import report
from difflab.simulators.articulated.sensing.frames import pose_of
from difflab.simulators.articulated.sensing.shapes import NEVER, first_crossing, in_frame, meet_piece, site_contains
from difflab.simulators.articulated.spatial import bookkeeping, quotient, rotated, stage, unit

FIELD_SIZES = 1, 3, 3, 3, 3, 1  # of what `read_ray` gives: dist, dir, origin, point, normal and depth


@func
def ray_of(now: dl.Frame, p: dl.Frame) -> Value:
    origin, turn = pose_of(now, p, p.first)
    return origin, rotated(turn, ti.Vector([0.0, 0.0, 1.0]))


@func
def is_mesh(kind: Value) -> Value:
    return (kind == MESH) | (kind == HEIGHT_FIELD)


@func
def meet_flat(point: Value, normal: Value, origin: Value, direction: Value) -> Value:
    return quotient(normal.dot(point - origin), normal.dot(direction))


@func
def meet_triangle(p: dl.Frame, triangle: Value, origin: Value, direction: Value) -> Value:
    """From either side."""
    a, b, c = p.triangle[triangle, 0] - origin, p.triangle[triangle, 1] - origin, p.triangle[triangle, 2] - origin
    sides = ti.Vector([a.cross(b).dot(direction), b.cross(c).dot(direction), c.cross(a).dot(direction)])
    distance = NEVER
    if ((sides.min() >= 0) | (sides.max() <= 0)) & (sides.sum() != 0):
        distance = meet_flat(a, unit((b - a).cross(c - a)), 0 * a, direction)
    return distance


@func
def first_triangle(p: dl.Frame, target: Value, origin: Value, direction: Value) -> Value:
    nearest, found = NEVER, 0
    first, last = p.target_patches[target]
    for patch in range(first, last):
        if (p.patch_centre[patch] - origin).cross(direction).norm() <= p.patch_radius[patch]:
            for triangle in range(p.patch_first[patch], p.patch_first[patch + 1]):
                distance = meet_triangle(p, triangle, origin, direction)
                if (distance >= 0) & (distance < nearest):
                    nearest, found = distance, triangle
    return nearest, found


@func
def first_on_plane(size: Value, origin: Value, direction: Value) -> Value:
    """Only from above, and within its size unless that is zero."""
    distance = quotient(-origin[2], direction[2])
    is_within = (size <= 0) | (abs(origin + distance * direction) <= size)
    return ti.select((direction[2] < -1e-15) & (distance >= 0) & is_within[0] & is_within[1], distance, NEVER)


@bookkeeping
def cast_ray(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """`hit` is the frame of the geom, or 0; and the triangle or the crossing. A target is a geom that is not clear."""
    start, heading = ray_of(now, p)
    nearest = NEVER
    for target in range(p.target_frame.shape[0]):
        frame = p.target_frame[target]
        if p.frame_body[frame] != p.frame_body[p.first]:
            origin, direction = in_frame(now, p, frame, start, heading)
            kind, size, distance, part = p.frame_shape[frame], p.frame_size[frame], NEVER, 0
            if kind == PLANE:
                distance = first_on_plane(size, origin, direction)
            elif is_mesh(kind):
                distance, part = first_triangle(p, target, origin, direction)
            else:
                distance, part = first_crossing(kind, size, origin, direction)
            if distance < nearest:
                nearest, now.hit[0], now.hit[1] = distance, frame, part


@stage
def read_ray(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    start, heading = ray_of(now, p)
    frame, part = now.hit[0], now.hit[1]
    distance, seen, point, normal = -1.0, 0 * start, 0 * start, ti.Vector([0.0, 0.0, 0.0])
    if frame > 0:
        origin, direction = in_frame(now, p, frame, start, heading)
        kind, corner, own = p.frame_shape[frame], 0 * start, ti.Vector([0.0, 0.0, 1.0])
        if is_mesh(kind):
            corner = p.triangle[part, 0]
            own = unit((p.triangle[part, 1] - corner).cross(p.triangle[part, 2] - corner))
        if is_mesh(kind) | (kind == PLANE):
            distance = meet_flat(corner, own, origin, direction)
        else:
            distance, own = meet_piece(kind, p.frame_size[frame], part, origin, direction)
        _, turn = pose_of(now, p, frame)
        seen, point, normal = heading, start + distance * heading, rotated(turn, own)
    report(now, p, 0, ti.Vector([distance, *seen, *start, *point, *normal, distance]))


@bookkeeping
def find_if_inside(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    place, _ = pose_of(now, p, p.first)
    now.is_inside[0] = int(site_contains(now, p, place))
