"""Kinematics, and the recursive Newton-Euler algorithm: the forces M(q) a + c(q, v) that an acceleration a needs.

A link is the frame after one joint, or that of a body without any. Motions and wrenches have a row for each degree of
freedom (dof), which is that of whatever the dof carries, and a last row for the world.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.spatial import (
    cross_motion,
    cross_wrench,
    joined,
    logarithm,
    matrix,
    momentum,
    product,
    quaternion_at,
    rotated,
    stage,
    stretched,
    three_of,
)

FREE, BALL, SLIDE, HINGE, FIXED, WORLD = range(6)  # kinds of link. The first four are MuJoCo's numbers.


@stage
def place_link(now: dl.Frame, next: dl.Frame, p: dl.Frame, link: int) -> None:
    kind, first, parent = p.link_kind[link], p.link_qpos[link], p.link_parent[link]
    place, turn = ti.Vector([0.0, 0.0, 0.0]), ti.Vector([1.0, 0.0, 0.0, 0.0])
    if kind == FREE:
        place, turn = three_of(now.q, first), quaternion_at(now.q, first + 3)
    elif kind != WORLD:
        above, axis, anchor = now.xquat[parent], p.link_axis[link], p.link_anchor[link]
        place, turn = now.xpos[parent] + rotated(above, p.link_pos[link]), product(above, p.link_quat[link])
        if kind == SLIDE:
            place += rotated(turn, axis) * (now.q[first] - p.link_zero[link])
        elif kind != FIXED:
            own = ti.Vector([1.0, 0.0, 0.0, 0.0])
            if kind == BALL:
                own = quaternion_at(now.q, first)
            else:
                half = (now.q[first] - p.link_zero[link]) / 2
                along = ti.sin(half) * axis
                own = ti.Vector([ti.cos(half), along[0], along[1], along[2]])
            place += rotated(turn, anchor - rotated(own, anchor))
            turn = product(turn, own)
    now.xpos[link], now.xquat[link] = place, turn


@stage
def displace_plain(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """Springs, limits and tendons see one coordinate for each dof."""
    now.displacement[p.plain_dof[k]] = now.q[p.plain_qpos[k]]


@stage
def displace_ball(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    turn = logarithm(quaternion_at(now.q, p.ball_qpos[k]))
    for axis in ti.static(range(3)):
        now.displacement[p.ball_dof[k] + axis] = turn[axis]


@stage
def move_dof(now: dl.Frame, next: dl.Frame, p: dl.Frame, d: int) -> None:
    """The motion S that a unit rate of the dof makes; the velocity; and the acceleration if no rate changes."""
    link, parent = p.dof_link[d], p.dof_parent[d]
    turn = now.xquat[link]
    along = rotated(turn, p.dof_axis[d])
    pivot = now.xpos[link] + rotated(turn, p.link_anchor[link]) - now.xpos[p.dof_origin[d]]
    axis = ti.select(p.dof_slides[d], joined(0 * along, along), joined(along, pivot.cross(along)))
    now.axis[d] = axis
    now.velocity[d] = now.velocity[parent] + now.v[d] * axis
    now.drift[d] = now.drift[parent] + now.v[d] * cross_motion(now.velocity[p.dof_carrier[d]], axis)


@func
def centre_of(now: dl.Frame, p: dl.Frame, body: Value) -> Value:
    """The arm to a body's centre of mass, and its principal axes as columns."""
    link = p.body_link[body]
    turn = now.xquat[link]
    arm = now.xpos[link] - now.xpos[p.body_origin[body]] + rotated(turn, p.body_ipos[body])
    return arm, matrix(product(turn, p.body_iquat[body]))


@stage
def weigh_body(now: dl.Frame, next: dl.Frame, p: dl.Frame, body: int) -> None:
    """Its inertia I, and the wrench I (drift - g) + v x I v that it needs if no rate changes."""
    c, axes = centre_of(now, p, body)
    mass, own, d = p.body_mass[body], p.body_inertia[body], p.body_dof[body]
    scaled = stretched(axes, own)
    I = scaled @ axes.transpose() + mass * (c.norm_sqr() * ti.Matrix.identity(float, 3) - c.outer_product(c))  # noqa: E741
    inertia = ti.Vector(
        [I[0, 0], I[1, 1], I[2, 2], I[0, 1], I[0, 2], I[1, 2], mass * c[0], mass * c[1], mass * c[2], mass]
    )
    velocity, falling = now.velocity[d], joined(0 * c, p.gravity[:])
    now.inertia[body] = inertia
    now.bias_wrench[d] += momentum(inertia, now.drift[d] - falling) + cross_wrench(
        velocity, momentum(inertia, velocity)
    )


@stage
def accelerate_dof(now: dl.Frame, next: dl.Frame, p: dl.Frame, d: int) -> None:
    now.acceleration[d] = now.acceleration[p.dof_parent[d]] + now.qacc[d] * now.axis[d]
    now.force[d] += p.dof_armature[d] * now.qacc[d]


@stage
def accelerate_tendon_armature(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """One entry of the mass matrix, and its mirror image."""
    row, column = p.armature_dofs[k]
    now.force[row] += p.armature_entry[k] * now.qacc[column]
    now.force[column] += ti.select(row == column, 0, p.armature_entry[k] * now.qacc[row])


@stage
def accelerate_body(now: dl.Frame, next: dl.Frame, p: dl.Frame, body: int) -> None:
    d = p.body_dof[body]
    now.wrench[d] += momentum(now.inertia[body], now.acceleration[d])


@func
def project(wrench: dl.Frame, force: dl.Frame, now: dl.Frame, p: dl.Frame, k: Value) -> None:
    """From the leaves inward: a dof takes its share of all the wrenches beyond it."""
    d = force.shape[0] - 1 - k
    total = wrench[d]
    force[d] += now.axis[d].dot(total)
    wrench[p.dof_parent[d]] += total


@stage
def project_bias(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    project(now.bias_wrench, now.bias, now, p, k)


@stage
def project_wrench(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    project(now.wrench, now.force, now, p, k)
