"""Where two shapes touch. A pose is (x, y, angle), and a velocity its rate.

Every shape is a box with rounded corners: a box has no radius, and a disc no sides. The world is one more body,
after the others: still, infinitely heavy, and a box whose top face is the ground.

A contact is a corner of body `a` against body `b`: against one face of it, or for a disc, its nearest point.

A body's path through a substep is a chain of legs, each a parabola: a pose, a velocity and the time of both.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.contact import FAR, direction, fly, limited

# A link is a joint or a contact, in integers. A face is its outward axis, and a corner its two signs.
A, B, FACE, CORNER, OTHER_CORNER, IS_IMPACT, LINK_SIZE = 0, 1, 2, 4, 6, 8, 9
SINCE = 6  # where a leg has its time
FREE, JOINED, FIXED = range(3)  # a body's mobility. The world is fixed, and so is what has two pins in it.
MARGIN = 1e-3  # of the thinner body's size: what is nearer counts as touching
PARALLEL = 1e-4  # radians, within which two faces count as that
_NOISE, _LEAST_NOISE = 2e-6, 1e-8  # a contact's speed is rounding: below this share of its bodies', or of a size a step


@func
def size(p: dl.Frame, i: Value) -> Value:
    """The radius of the circle around body i."""
    return p.half_size[i].norm() + p.radius[i]


@func
def half_thickness(p: dl.Frame, i: Value) -> Value:
    return p.half_size[i].min() + p.radius[i]


@func
def thickness(p: dl.Frame, a: Value, b: Value) -> Value:
    """Half that of the thinner body. Only b may be the world."""
    return ti.min(half_thickness(p, a), ti.select(b < p.layer.shape[0], half_thickness(p, b), FAR))


@func
def swing(spin: Value, p: dl.Frame, i: Value) -> Value:
    """The most that turning adds to the speed of body i's outline."""
    return abs(spin) * p.half_size[i].norm()


@func
def rounding_speed(speeds: Value, p: dl.Frame, a: Value, b: Value) -> Value:
    return _NOISE * speeds + _LEAST_NOISE * thickness(p, a, b) / p.dt


@func
def may_collide(p: dl.Frame, a: Value, b: Value) -> Value:
    """Only b may be the world."""
    may = ti.min(p.mobility[a], p.mobility[b]) < FIXED if ti.static(p.may_fix) else True
    if b == p.layer.shape[0]:
        return may
    may = may and p.layer[a] == p.layer[b]
    for k in range(p.joints.shape[0] if may else 0):
        may = may and not (p.joints[k, 0] + p.joints[k, 1] == a + b and (p.joints[k, 0] == a or p.joints[k, 1] == a))
    return may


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
def contact_rows(normal: Value, arm: Value) -> Value:
    """From a body's velocity to the speeds of a point on it, along a normal and its tangent."""
    return ti.Matrix.rows([wrench(normal, arm), wrench(ti.Vector([normal.y, -normal.x]), arm)])


@func
def response(rows: Value, p: dl.Frame, i: Value) -> Value:
    """From an impulse on a link to body i's change of velocity."""
    return ti.Matrix(
        [[p.inverse_mass[i, axis] * rows[row, axis] for row in ti.static(range(2))] for axis in ti.static(range(3))]
    )


@func
def make_leg(pose: Value, velocity: Value, t: Value) -> Value:
    return ti.Vector([pose.x, pose.y, pose.z, velocity.x, velocity.y, velocity.z, t])


@func
def unless_fixed(value: Value, p: dl.Frame, i: Value) -> Value:
    """Zero for a fixed body. The world needs none of this, as it has no weight and no inverse mass."""
    return ti.select(p.mobility[i] == FIXED, 0, value) if ti.static(p.may_fix) else value


@func
def motion(leg: Value, p: dl.Frame, i: Value, t: Value) -> Value:
    """Body i's pose and velocity at time t of a leg."""
    return fly(leg[0:3], leg[3:6], unless_fixed(p.gravity[i], p, i), t - leg[SINCE])


@func
def last_leg(now: dl.Frame, i: Value) -> Value:
    return now.legs[i + now.leg_offset[i]]


@func
def common_start(now: dl.Frame, a: Value, b: Value) -> Value:
    """From when both bodies are on their last legs."""
    return ti.max(last_leg(now, a)[SINCE], last_leg(now, b)[SINCE])


@func
def own_velocity(now: dl.Frame, i: Value) -> Value:
    """That of body i's last leg, without the springs' kick."""
    return now.unkicked[i] + (last_leg(now, i)[3:6] - now.legs[i][3:6])


@func
def flight(now: dl.Frame, p: dl.Frame, i: Value, t: Value) -> Value:
    """Body i's pose and velocity, t after the kick, if it meets nothing more."""
    return motion(last_leg(now, i), p, i, t)


@func
def seen_from(frame: Value, pose: Value, point: Value) -> Value:
    """A point of the body at `pose`, in the coordinates of the body at `frame`."""
    return turned(pose[0:2] - frame[0:2], -frame.z) + turned(point, pose.z - frame.z)


@func
def _nearest_face(pose_a: Value, pose_b: Value, p: dl.Frame, a: Value, b: Value) -> Value:
    """The face of box b that separates it best from a, and by how much."""
    centre = seen_from(pose_b, pose_a, ti.Vector([0.0, 0.0]))
    angle = pose_a.z - pose_b.z
    shadow = (
        abs(turned(ti.Vector([1.0, 0.0]), angle)) * p.half_size[a].x
        + abs(turned(ti.Vector([0.0, 1.0]), angle)) * p.half_size[a].y
    )
    gaps, signs = abs(centre) - shadow - p.half_size[b], ti.select(centre < 0, -1, 1)
    return signs * (ti.Vector([1, 0]) if gaps.x > gaps.y else ti.Vector([0, 1])), gaps.max()


@func
def nearest_features(pose_first: Value, pose_second: Value, p: dl.Frame, first: Value, second: Value) -> Value:
    """The link by which two bodies would touch, its number of points, and for two boxes the gap along its normal.

    The second point is the link's `other_end`. Only `second` may be the world.
    """
    is_swapped = p.radius[second] > 0
    a, b = (second if is_swapped else first), (first if is_swapped else second)
    pose_a, pose_b = ti.select(is_swapped, pose_second, pose_first), ti.select(is_swapped, pose_first, pose_second)
    face, corner, other, points, gap = ti.Vector([0, 1]), ti.Vector([1, 1]), ti.Vector([1, 1]), 1, FAR
    if b < p.layer.shape[0]:
        face, outside = _nearest_face(pose_a, pose_b, p, a, b)
        if p.radius[a] > 0:
            face *= outside < 0  # only a centre inside a box has no nearest point to push from
        else:
            face_of_a, gap_from_a = _nearest_face(pose_b, pose_a, p, b, a)
            gap = outside
            if gap_from_a > gap + PARALLEL * size(p, a):  # parallel faces must not swap roles by rounding
                a, b, face, gap, pose_a, pose_b = second, first, face_of_a, gap_from_a, pose_second, pose_first
    if not p.radius[a] > 0:
        # The edge of a that looks most toward that face, if any of it lies over the face.
        toward = -turned(ti.cast(face, float), pose_b.z - pose_a.z)
        corner = ti.select(toward < 0, -1, 1)
        other = corner * (ti.Vector([1, -1]) if abs(toward.x) > abs(toward.y) else ti.Vector([-1, 1]))
        along = abs(ti.Vector([face.y, face.x]))
        one = seen_from(pose_b, pose_a, corner * p.half_size[a]).dot(along)
        two = seen_from(pose_b, pose_a, other * p.half_size[a]).dot(along)
        reach = p.half_size[b].dot(along) - MARGIN * thickness(p, a, b)
        points = 2 if ti.max(ti.min(one, two), -ti.max(one, two)) < reach else 0
        # Whichever body gave the edge, its ends come in one order, so that each finds its load again.
        if turned((corner - other) * p.half_size[a], pose_a.z).dot(ti.Vector([2.0, 1.0])) > 0:
            corner, other = other, corner
    return ti.Vector([a, b, face.x, face.y, corner.x, corner.y, other.x, other.y, 0]), points, gap


@func
def other_end(link: Value) -> Value:
    """The link at the other end of the same edge."""
    order = ti.static((A, B, FACE, FACE + 1, OTHER_CORNER, OTHER_CORNER + 1, CORNER, CORNER + 1, IS_IMPACT))
    return ti.Vector([link[k] for k in ti.static(order)])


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
    """`touch` at time t of their last legs, and the velocity and acceleration of a against b there."""
    pose_a, velocity_a = flight(now, p, link[A], t)
    pose_b, velocity_b = flight(now, p, link[B], t)
    normal, gap, arm_a, arm_b = touch(pose_a, pose_b, p, link)
    falling = unless_fixed(p.gravity[link[A]], p, link[A]) - unless_fixed(p.gravity[link[B]], p, link[B])
    velocity = point_velocity(velocity_a, arm_a) - point_velocity(velocity_b, arm_b)
    return normal, gap, arm_a, arm_b, velocity, falling[0:2]
