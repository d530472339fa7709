"""Replays the impacts that `events.py` found, in order, which is where their gradients come from.

Each ends the legs of two bodies, and starts two more. It obeys Newton's law of restitution and Coulomb's of friction,
at one point or at both ends of an edge.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.contact import REWIND, grip
from difflab.simulators.rigid.coulomb import within_cone
from difflab.simulators.rigid.geometry import (
    LINK_SIZE,
    SINCE,
    A,
    B,
    contact_rows,
    make_leg,
    motion,
    other_end,
    point_velocity,
    response,
    thickness,
    touch,
    unless_fixed,
)

# An event is a link, and then these. It happens when the mean gap at its `TIMED_POINTS` is `DEPTH` skins below zero.
LEG_OF_A, LEG_OF_B, HAS_TWO_POINTS, TIMED_POINTS, DEPTH, IS_HANDED_OVER, EVENT_SIZE = range(LINK_SIZE, LINK_SIZE + 7)
_SKIN = 2e-3  # of the thinner body's half thickness


@func
def skin(p: dl.Frame, a: Value, b: Value) -> Value:
    """The distance below which the search does not tell touching from apart."""
    return _SKIN * thickness(p, a, b)


@func
def _give(rows: Value, other_rows: Value, p: dl.Frame, event: Value) -> Value:
    """From an impulse on one point to the change of another's speeds. Rows 0 and 1 are a's, and 2 and 3 are b's."""
    by_a = rows[0:2, :] @ response(other_rows[0:2, :], p, event[A])
    return by_a + rows[2:4, :] @ response(other_rows[2:4, :], p, event[B])


@func
def _contact(pose_a: Value, pose_b: Value, p: dl.Frame, link: Value) -> Value:
    """The normal, the gap, and the rows of both bodies."""
    normal, gap, arm_a, arm_b = touch(pose_a, pose_b, p, link)
    rows_a = unless_fixed(contact_rows(normal, arm_a), p, link[A])
    rows_b = unless_fixed(contact_rows(normal, arm_b), p, link[B])
    return normal, gap, ti.Matrix.rows([rows_a[0, :], rows_a[1, :], rows_b[0, :], rows_b[1, :]])


@func
def _speeds(rows: Value, velocity_a: Value, velocity_b: Value) -> Value:
    return rows[0:2, :] @ velocity_a - rows[2:4, :] @ velocity_b


@func
def _gap_and_rate(pose_a: Value, pose_b: Value, rate_a: Value, rate_b: Value, p: dl.Frame, link: Value) -> Value:
    normal, gap, arm_a, arm_b = touch(pose_a, pose_b, p, link)
    return gap, normal.dot(point_velocity(rate_a, arm_a) - point_velocity(rate_b, arm_b))


@func
def _adjugate_times(matrix: Value, vector: Value) -> Value:
    return ti.Matrix([[matrix[1, 1], -matrix[0, 1]], [-matrix[1, 0], matrix[0, 0]]]) @ vector


@func
def _centre_of_pressure(one: Value, two: Value, needed: Value, slip: Value, p: dl.Frame, event: Value) -> Value:
    """The share of the normal impulse that the second of two points on one face bears, as `needed` by both.

    The impulses below are all multiplied by a determinant, which is zero where the points coincide.
    """
    own, across, other = _give(one, one, p, event), _give(two, one, p, event), _give(two, two, p, event)
    normals = ti.Matrix([[own[0, 0], across[0, 0]], [across[0, 0], other[0, 0]]])
    coupling = ti.Vector([own[0, 1], across[0, 1]])
    held = normals - coupling.outer_product(coupling) / own[1, 1]
    stuck = _adjugate_times(held, needed + coupling * slip / own[1, 1])
    tangent = (-slip * held.determinant() - coupling.dot(stuck)) / own[1, 1]
    lean = ti.select(tangent < 0, -1, 1) * grip(p.friction, abs(stuck.sum()), tangent)
    sticks = abs(tangent) < p.friction * abs(stuck.sum())
    sliding = _adjugate_times(normals + ti.select(sticks, 0, lean) * coupling.outer_product(ti.Vector([1, 1])), needed)
    first, second = ti.select(sticks, stuck, sliding)
    do_both_press = (first > 0) & (second > 0)
    takes_second = (needed[1] > 0) & ((second > first) | (needed[0] <= 0))
    return ti.select(do_both_press, second / ti.select(do_both_press, first + second, 1), ti.cast(takes_second, float))


@func
def _impulse(give: Value, speeds: Value, p: dl.Frame) -> Value:
    """Along the normal and the tangent. With friction the laws can create energy, and it is then scaled down."""
    needed = -ti.Vector([(1 + p.restitution) * speeds[0], speeds[1]])
    holding = give.inverse() @ needed
    impulse = within_cone(ti.Matrix.cols([holding]), needed[0:1], needed[0:1] > 0, give, p.friction)[:, 0]
    change = give @ impulse
    kinetic, mean_slip = impulse.dot(change) / 2, speeds[1] + change[1] / 2
    by_friction = impulse[1] * mean_slip
    gain = by_friction + (1 - p.restitution) / 2 * impulse[0] * speeds[0]
    # Where both parts are exactly zero, only friction's sign tells on which side of the kink its slope lies.
    would_gain = (p.restitution == 1) & (p.friction == 0) & (holding[1] * mean_slip > 0)
    excess = ti.select(would_gain, by_friction, ti.select(gain > 0, gain, 0))
    return impulse * (1 - excess / ti.select(kinetic > 0, kinetic, 1))


@func
def _newton_step(leg_a: Value, leg_b: Value, event: Value, depth: Value, t: Value, p: dl.Frame) -> Value:
    """From t toward the time at which the bodies overlap by `depth`."""
    place_a, rate_a = motion(leg_a, p, event[A], t)
    place_b, rate_b = motion(leg_b, p, event[B], t)
    miss, rate = _gap_and_rate(place_a, place_b, rate_a, rate_b, p, event)
    if event[TIMED_POINTS] > 1:
        other_miss, other_rate = _gap_and_rate(place_a, place_b, rate_a, rate_b, p, other_end(event))
        miss, rate = (miss + other_miss) / 2, (rate + other_rate) / 2
    return -(miss + depth) / rate


@func
def impact(leg_a: Value, leg_b: Value, event: Value, delay: Value, p: dl.Frame) -> Value:
    """The legs that follow two legs whose bodies touch `delay` after the later one began."""
    a, b, start = event[A], event[B], ti.max(leg_a[SINCE], leg_b[SINCE])
    depth, t = event[DEPTH] * skin(p, a, b), start + delay
    if event[TIMED_POINTS]:  # a Newton step from the root moves nothing, but has its derivative, and two its second
        step = _newton_step(leg_a, leg_b, event, depth, t, p)
        t += ti.math.clamp(step, -REWIND * p.dt, REWIND * p.dt)
        if abs(step) < REWIND * p.dt:
            t += dl.second_order_term(_newton_step(leg_a, leg_b, event, depth, t, p))
    pose_a, velocity_a = motion(leg_a, p, a, t)
    pose_b, velocity_b = motion(leg_b, p, b, t)
    if not event[IS_HANDED_OVER]:
        normal, _, rows = _contact(pose_a, pose_b, p, event)
        speeds = _speeds(rows, velocity_a, velocity_b)
        if event[HAS_TWO_POINTS]:
            _, _, other_rows = _contact(pose_a, pose_b, p, other_end(event))
            needed = -(1 + p.restitution) * ti.Vector([speeds[0], _speeds(other_rows, velocity_a, velocity_b)[0]])
            rows += _centre_of_pressure(rows, other_rows, needed, speeds[1], p, event) * (other_rows - rows)
        impulse = _impulse(_give(rows, rows, p, event), _speeds(rows, velocity_a, velocity_b), p)
        velocity_a += response(rows[0:2, :], p, a) @ impulse
        velocity_b -= response(rows[2:4, :], p, b) @ impulse
        ease_a, ease_b = unless_fixed(p.inverse_mass[a, 0], p, a), unless_fixed(p.inverse_mass[b, 0], p, b)
        push = depth / (ease_a + ease_b) * ti.Vector([normal.x, normal.y, 0])
        pose_a, pose_b = pose_a + ease_a * push, pose_b - ease_b * push
    return make_leg(pose_a, velocity_a, t), make_leg(pose_b, velocity_b, t)


@dl.stage(check_indices=False, check_order=False)  # each impact writes legs of its own
def collide(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    event, new = now.events[k], now.x.shape[0] + 1 + 2 * k
    now.legs[new], now.legs[new + 1] = impact(
        now.legs[event[LEG_OF_A]], now.legs[event[LEG_OF_B]], event, now.delays[k], p
    )
