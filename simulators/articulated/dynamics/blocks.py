"""Constraints between two bodies: connect and weld equalities, and after them the contacts.

Each is a block of three rows, or six if any contact resists spinning. Its first three are the bodies' relative motion
along its `axes`, each body's taken at the end of its arm. Any others are their relative rotation about those axes.
"""

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.articulated.dynamics.softness import TURN, block_law, response
from difflab.simulators.articulated.spatial import (
    at_point,
    conjugate,
    joined,
    matrix,
    product,
    rotated,
    stage,
    three,
    unit,
    wrench_at,
)


@func
def along_rows(axes: Value, law: Value, linear: Value, angular: Value, size: Static) -> Value:
    """A relative motion as a block sees it. The second block of a weld sees the rotation first."""
    seen = axes @ ti.select(law == TURN, angular, linear)
    if ti.static(size == 3):
        return seen
    else:
        return joined(seen, axes @ angular)


@func
def relative(motions: dl.Frame, now: dl.Frame, c: Value, axes: Value, arm: Value, other_arm: Value) -> Value:
    own, other = motions[now.sides[c, 0]], motions[now.sides[c, 1]]
    linear, angular = at_point(own, arm) - at_point(other, other_arm), three(own - other, 0)
    return along_rows(axes, now.law[c], linear, angular, now.aref[c].n)


@func
def anchor_of(now: dl.Frame, p: dl.Frame, c: Value, side: Static) -> Value:
    """Its place, orientation and arm; its velocity and spin; and the rates of those, if no dof's rate changes."""
    body = p.tie_bodies[c, side]
    link, d = p.body_link[body], p.body_dof[body]
    place = now.xpos[link] + rotated(now.xquat[link], p.tie_anchor[c, side])
    arm, velocity, drift = place - now.xpos[p.body_origin[body]], now.velocity[d], now.drift[d]
    moving, spin = at_point(velocity, arm), three(velocity, 0)
    turn = product(now.xquat[link], p.tie_quat[c, side])
    return place, turn, arm, moving, spin, at_point(drift, arm) + spin.cross(moving), three(drift, 0)


@stage
def tie(now: dl.Frame, next: dl.Frame, p: dl.Frame, c: int) -> None:
    """A weld's second violation is the vector part of its error quaternion e, for which de/dt = ω e / 2."""
    place, turn, arm, moving, spin, drift, spin_drift = anchor_of(now, p, c, 0)
    other_place, other_turn, other_arm, other_moving, other_spin, other_drift, other_spin_drift = anchor_of(
        now, p, c, 1
    )
    error = p.tie_torque_scale[c] * product(conjugate(other_turn), turn)
    apart, twisted, turning = place - other_place, three(error, 1), spin - other_spin
    k, b, stiffness = response(p.tie_softness[c], dl.norm(joined(apart, twisted)), p.tie_invweight[c])
    axes, aref = ti.Matrix.identity(float, 3), -b * (moving - other_moving) - k * apart - (drift - other_drift)
    if p.tie_law[c] == TURN:
        w, x, y, z = error
        axes = ti.Matrix([[w, z, -y], [-z, w, x], [y, -x, w]]) @ matrix(other_turn).transpose() / 2
        bias = axes @ (spin_drift - other_spin_drift - other_spin.cross(turning)) - turning.norm_sqr() / 4 * twisted
        aref = -b * axes @ turning - k * twisted - bias
    now.axes[c], now.arms[c, 0], now.arms[c, 1], now.stiffness[c] = axes, arm, other_arm, stiffness
    for row in ti.static(range(3)):
        now.aref[c, row] = aref[row]


@func
def frame_of(normal: Value, heading: Value) -> Value:
    """The normal and two tangents, as rows. The first tangent is near `heading`, or else near y or z, as in MuJoCo."""
    usual = ti.select(abs(normal[1]) < 0.5, ti.Vector([0.0, 1.0, 0.0]), ti.Vector([0.0, 0.0, 1.0]))
    second = unit(normal.cross(ti.select(normal.cross(heading).norm_sqr() > 1e-12, heading, usual)))
    return ti.Matrix.rows([normal, second.cross(normal), second])


@func
def block_gap(now: dl.Frame, p: dl.Frame, c: Value) -> Value:
    gap = now.distance[c] - p.pair_margin[now.pair[c]]
    if ti.static(p.has_gaps):
        gap += p.pair_gap[now.pair[c]]
    return gap


@stage
def soften_contact(now: dl.Frame, next: dl.Frame, p: dl.Frame, c: int) -> None:
    if c >= p.ties:
        pair, tip, base = now.pair[c], now.geoms[c, 0], now.geoms[c, 1]
        axes, violation = frame_of(now.normal[c], now.heading[c]), block_gap(now, p, c)
        arm, other_arm = now.point[c] - now.xpos[p.geom_origin[tip]], now.point[c] - now.xpos[p.geom_origin[base]]
        k, b, stiffness = response(p.pair_softness[pair], violation, p.pair_invweight[pair])
        if ti.static(p.has_gaps):  # a contact in the gap beyond the margin has no force
            stiffness = ti.select((violation < 0) | (p.pair_gap[pair] == 0), stiffness, 0)
        rate = relative(now.velocity, now, c, axes, arm, other_arm)
        aref = -p.pair_slip_damping[pair] * rate
        aref[0] = -b * rate[0] - k * violation
        now.axes[c], now.arms[c, 0], now.arms[c, 1], now.normal_rate[c] = axes, arm, other_arm, rate[0]
        now.aref[c], now.stiffness[c], now.friction[c] = aref, stiffness, p.pair_friction[pair]


@func
def miss_of(accelerations: dl.Frame, now: dl.Frame, c: Value) -> Value:
    return relative(accelerations, now, c, now.axes[c], now.arms[c, 0], now.arms[c, 1]) - now.aref[c]


@func
def in_world(axes: Value, law: Value, rows: Value) -> Value:
    """The force and the torque on a block's first side, from the forces of its rows."""
    first = axes.transpose() @ three(rows, 0)
    force, torque = ti.select(law == TURN, 0, first), ti.select(law == TURN, first, 0)
    if ti.static(rows.n == 6):
        torque += axes.transpose() @ three(rows, 3)
    return force, torque


@func
def exert(now: dl.Frame, c: Value, rows: Value) -> None:
    force, torque = in_world(now.axes[c], now.law[c], rows)
    now.wrench[now.sides[c, 0]] -= wrench_at(now.arms[c, 0], force, torque)
    now.wrench[now.sides[c, 1]] += wrench_at(now.arms[c, 1], force, torque)


@stage
def find_block_force(now: dl.Frame, next: dl.Frame, p: dl.Frame, c: int) -> None:
    miss = miss_of(now.acceleration, now, c)
    force, _, _ = block_law(now, c, miss, p.is_elliptic)
    now.block_miss[c] = miss
    now.block_force[c] += force


@stage
def exert_block(now: dl.Frame, next: dl.Frame, p: dl.Frame, c: int) -> None:
    exert(now, c, now.block_force[c])


@stage
def add_bias(now: dl.Frame, next: dl.Frame, p: dl.Frame, d: int) -> None:
    now.force[d] += now.bias[d]
