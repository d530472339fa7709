"""Quaternions (w first) and spatial vectors (Featherstone, 2008), for stages.

A motion is (angular, linear) velocity or acceleration, and a wrench is (torque, force). Both have the world's axes and
are taken about the origin of their tree's first body, so that a robot far from the world's origin loses no digits.
An inertia about that point is ten numbers: xx, yy, zz, xy, xz, yz, the mass times its centre, and the mass.
"""

import difflab as dl
from difflab.language import Static, Value, func, ti

stage = dl.stage(check_indices=False, check_order=False)
bookkeeping = dl.bookkeeping(check_indices=False, check_order=False)

TINY = 1e-30  # a squared length that counts as zero


@func
def is_single(now: dl.Frame) -> Value:
    """Whether the stage works in float32. It is known when that compiles."""
    return ti.static(now.qpos[0].element_type() == ti.f32)


@func
def epsilon(now: dl.Frame) -> Value:
    """The spacing of the stage's floats at 1."""
    return ti.static(2.0**-23 if is_single(now) else 2.0**-52)


@func
def three(vector: Value, first: Static) -> Value:
    return ti.Vector([vector[first], vector[first + 1], vector[first + 2]])


@func
def three_of(field: dl.Frame, first: Value) -> Value:
    return ti.Vector([field[first], field[first + 1], field[first + 2]])


@func
def joined(a: Value, b: Value) -> Value:
    return ti.Vector([a[0], a[1], a[2], b[0], b[1], b[2]])


@func
def unit(vector: Value) -> Value:
    """Zero stays zero."""
    squared = vector.norm_sqr()
    return vector * ti.select(squared > TINY, ti.rsqrt(ti.select(squared > TINY, squared, 1)), 0)


@func
def basis(axis: Value) -> Value:
    return ti.Vector([ti.select(axis == k, 1.0, 0.0) for k in ti.static(range(3))])


@func
def signs_of(vector: Value) -> Value:
    """Zero counts as positive."""
    return ti.select(vector < 0, -1.0, 1.0)


@func
def quotient(a: Value, b: Value) -> Value:
    """a / b, or 0 if b is."""
    return ti.select(b * b > TINY, a / ti.select(b * b > TINY, b, 1), 0)


@func
def change_of(value: Value) -> Value:
    """Zero, with the derivatives of `value`."""
    return value - dl.detach(value)


@func
def quaternion_at(qpos: dl.Frame, first: Value) -> Value:
    """Normalised. As in MuJoCo, all zeros are no rotation."""
    q = unit(ti.Vector([qpos[first], qpos[first + 1], qpos[first + 2], qpos[first + 3]]))
    return ti.Vector([ti.select(q.norm_sqr() == 0, 1, q[0]), q[1], q[2], q[3]])


@func
def conjugate(q: Value) -> Value:
    return ti.Vector([q[0], -q[1], -q[2], -q[3]])


@func
def product(a: Value, b: Value) -> Value:
    return ti.Vector(
        [
            a[0] * b[0] - a[1] * b[1] - a[2] * b[2] - a[3] * b[3],
            a[0] * b[1] + a[1] * b[0] + a[2] * b[3] - a[3] * b[2],
            a[0] * b[2] + a[2] * b[0] + a[3] * b[1] - a[1] * b[3],
            a[0] * b[3] + a[3] * b[0] + a[1] * b[2] - a[2] * b[1],
        ]
    )


@func
def rotated(q: Value, vector: Value) -> Value:
    axis = ti.Vector([q[1], q[2], q[3]])
    twice = 2 * axis.cross(vector)
    return vector + q[0] * twice + axis.cross(twice)


@func
def matrix(q: Value) -> Value:
    w, x, y, z = q
    return ti.Matrix(
        [
            [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
            [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
            [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
        ]
    )


@func
def stretched(axes: Value, lengths: Value) -> Value:
    return ti.Matrix([[axes[i, j] * lengths[j] for j in ti.static(range(3))] for i in ti.static(range(3))])


@func
def exponential(turn: Value) -> Value:
    """The quaternion of a rotation vector. Near zero, its series has the gradient that the root lacks."""
    squared = turn.norm_sqr()
    is_small = squared < 1e-8
    angle = ti.sqrt(ti.select(is_small, 1, squared))
    axis = turn * ti.select(is_small, 0.5 - squared / 48, ti.sin(angle / 2) / angle)
    return ti.Vector([ti.select(is_small, 1 - squared / 8, ti.cos(angle / 2)), axis[0], axis[1], axis[2]])


@func
def logarithm(q: Value) -> Value:
    """The rotation vector of a quaternion, at most π long."""
    axis = three(q, 1) * ti.select(q[0] < 0, -1, 1)
    squared = axis.norm_sqr()
    is_small = squared < 1e-8
    sine = ti.sqrt(ti.select(is_small, 1, squared))
    return axis * ti.select(is_small, 2 + squared / 3, 2 * ti.atan2(sine, abs(q[0])) / sine)


@func
def at_point(motion: Value, arm: Value) -> Value:
    """The linear part of a motion, `arm` away from the point that it is taken about."""
    return three(motion, 3) + three(motion, 0).cross(arm)


@func
def wrench_at(arm: Value, force: Value, torque: Value) -> Value:
    return joined(torque + arm.cross(force), force)


@func
def cross_motion(velocity: Value, motion: Value) -> Value:
    """The rate at which a motion changes that is fixed in a body with this velocity."""
    spin, turn = three(velocity, 0), three(motion, 0)
    return joined(spin.cross(turn), spin.cross(three(motion, 3)) + three(velocity, 3).cross(turn))


@func
def cross_wrench(velocity: Value, wrench: Value) -> Value:
    spin, force = three(velocity, 0), three(wrench, 3)
    return joined(spin.cross(three(wrench, 0)) + three(velocity, 3).cross(force), spin.cross(force))


@func
def momentum(inertia: Value, motion: Value) -> Value:
    xx, yy, zz, xy, xz, yz = inertia[0], inertia[1], inertia[2], inertia[3], inertia[4], inertia[5]
    spin, linear, moment = three(motion, 0), three(motion, 3), three(inertia, 6)
    angular = ti.Matrix([[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]]) @ spin + moment.cross(linear)
    return joined(angular, inertia[9] * linear + spin.cross(moment))
