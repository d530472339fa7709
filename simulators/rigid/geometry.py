"""Where two shapes touch. A pose is (x, y, angle), and a velocity its rate.

Every shape is a box with rounded corners: a box has no radius, and a disc no sides. The world is one more body,
after the others: still, infinitely heavy, and a box whose top face is the ground.

A contact is a corner of body `a` against body `b`: against one face of it, or for a disc, its nearest point.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.contact import direction, fly, limited

# A link is a joint or a contact, in integers. A face is its outward axis, and a corner its two signs.
A, B, FACE, CORNER, OTHER_CORNER, IS_IMPACT, LINK_SIZE = 0, 1, 2, 4, 6, 8, 9


@func
def turned(vector: Value, angle: Value) -> Value:
    cos, sin = ti.cos(angle), ti.sin(angle)
    return ti.Vector([cos * vector.x - sin * vector.y, sin * vector.x + cos * vector.y])


@func
def point_velocity(velocity: Value, arm: Value) -> Value:
    return ti.Vector([velocity.x - velocity.z * arm.y, velocity.y + velocity.z * arm.x])


@func
def wrench(force: Value, arm: Value) -> Value:
    """A force and its torque. For a unit force, also the row that turns a velocity into a speed along it."""
    return ti.Vector([force.x, force.y, arm.cross(force)])


@func
def response(rows: Value, p: dl.Frame, i: Value) -> Value:
    """From an impulse on a link to body i's change of velocity."""
    return ti.Matrix(
        [[p.inverse_mass[i, axis] * rows[row, axis] for row in ti.static(range(2))] for axis in ti.static(range(3))]
    )


@func
def flight(now: dl.Frame, p: dl.Frame, i: Value, t: Value) -> Value:
    """Body i's pose and velocity, t after the kick, if it meets nothing."""
    return fly(now.pose[i], now.velocity[i], p.gravity[i], t)


@func
def seen_from(frame: Value, pose: Value, point: Value) -> Value:
    """A point of the body at `pose`, in the coordinates of the body at `frame`."""
    return turned(pose[0:2] - frame[0:2], -frame.z) + turned(point, pose.z - frame.z)


@func
def touch(pose_a: Value, pose_b: Value, p: dl.Frame, link: Value) -> Value:
    """The normal from b to a, the gap along it, and the arms from both centres to the point of contact."""
    a, b = link[A], link[B]
    face, half = ti.cast(link[FACE : FACE + 2], float), p.half_size[b]
    corner = seen_from(pose_b, pose_a, link[CORNER : CORNER + 2] * p.half_size[a])
    other = seen_from(pose_b, pose_a, link[OTHER_CORNER : OTHER_CORNER + 2] * p.half_size[a])
    # A corner that overhangs the face gives way to the point where its edge crosses the face's end.
    along = abs(ti.Vector([face.y, face.x]))
    outward = ti.select(corner.dot(along) < 0, -along, along)
    overhang, span = corner.dot(outward) - half.dot(along), (corner - other).dot(outward)
    is_clipped = (overhang > 0) & (span > overhang)
    point = corner + ti.select(is_clipped, overhang, 0) / ti.select(is_clipped, span, 1) * (other - corner)

    has_face = face.norm_sqr() > 0
    away, distance = direction(point - limited(point, half))
    local_normal = ti.select(has_face, face, ti.select(distance > 0, away, ti.Vector([0.0, 1.0])))
    gap = ti.select(has_face, point.dot(face) - half.dot(abs(face)), distance) - p.radius[a] - p.radius[b]
    arm_b = turned(point - p.radius[a] * local_normal, pose_b.z)
    return turned(local_normal, pose_b.z), gap, arm_b + (pose_b[0:2] - pose_a[0:2]), arm_b


@func
def approach(now: dl.Frame, p: dl.Frame, link: Value, t: Value) -> Value:
    """`touch` at time t of the free flight, and the velocity and acceleration of a against b there."""
    pose_a, velocity_a = flight(now, p, link[A], t)
    pose_b, velocity_b = flight(now, p, link[B], t)
    normal, gap, arm_a, arm_b = touch(pose_a, pose_b, p, link)
    falling = p.gravity[link[A]] - p.gravity[link[B]]
    velocity = point_velocity(velocity_a, arm_a) - point_velocity(velocity_b, arm_b)
    return normal, gap, arm_a, arm_b, velocity, falling[0:2]
