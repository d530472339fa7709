"""Finds a substep's impacts in the order in which they happen. Bookkeeping: nothing here has a gradient.

Two bodies are followed by conservative advancement (Mirtich, 1996), so that no speed or spin takes one through the
other. Each body keeps its own next impact, and the earliest of all happens first.

The solver, which treats contacts as simultaneous, gets the rest: slow contacts of joined bodies and of the ground, what
nearly rests, and what has bounced too often. A fast impact that only it can resolve, as joints take part or a body is
jammed, is *handed over*: the bodies are brought to where they touch, and have no more events in this substep.
"""

from typing import Any

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.contact import REWIND
from difflab.simulators.rigid.geometry import (
    FIXED,
    FREE,
    JOINED,
    LINK_SIZE,
    MARGIN,
    SINCE,
    A,
    B,
    half_thickness,
    may_collide,
    motion,
    nearest_features,
    other_end,
    point_velocity,
    rounding_speed,
    size,
    swing,
    thickness,
    touch,
)
from difflab.simulators.rigid.impacts import (
    DEPTH,
    EVENT_SIZE,
    HAS_TWO_POINTS,
    IS_HANDED_OVER,
    LEG_OF_A,
    LEG_OF_B,
    TIMED_POINTS,
    impact,
    skin,
)

FAST = 0.25  # of two bodies' half thicknesses in a substep, or in radians on the ground
_LIVELY = 8  # in substeps of gravity: the solver gets a slow pair's weaker impacts
_MOST_SLOW, _MOST_JAMMED, _MOST_IMPACTS = 16, 4000, 100_000  # for one body in one substep
_MOST_ADVANCES, _HALVINGS = 100_000, 24
_PRECISION = 1e-7  # of a skin: where the halving may stop
_TIE, _INSTANT = 0.02, 1e-4  # a gap counts as closed below this share of a skin, if it closes in this of a substep

OVERWHELMED = (
    f"a body had over {_MOST_IMPACTS:,} impacts in one substep, or spun too fast to follow. Use more substeps."
)


def scratch(bodies: int, room: Any) -> dict[str, Any]:
    own: dict[str, Any] = {
        "current": (bodies + 1, 7),
        "forecast": dl.integers(bodies, EVENT_SIZE),
        "due": (bodies, 2),  # the forecast's time, and its delay
        "struck_at": (bodies + 1,),  # when each body's last impact was due, which orders those that follow at once
        "bounds": (bodies, 3),  # a circle around what is left of each body's path
        "is_stale": dl.integers(bodies + 1),
        "spent": dl.integers(bodies + 1, 2),  # each body's impacts, and those since it last flew
    }
    return {
        "legs": (2 * room + (bodies + 1), 7),
        "leg_offset": dl.integers(bodies + 1),  # from each body's first leg to its last
        "events": dl.integers(room, EVENT_SIZE),
        "delays": (room,),
        "is_held": dl.integers(bodies + 1),  # by having been handed over
        **{name: dl.transient(field) for name, field in own.items()},
    }


@func
def is_fast(leg_a: Value, leg_b: Value, p: dl.Frame, a: Value, b: Value) -> Value:
    """Whether they move too far in a substep for contacts that are chosen at its start. Only b may be the world."""
    if b == p.layer.shape[0]:
        falling = abs(leg_a[4]) / (2 * half_thickness(p, a))
        turning = ti.select(p.radius[a] > 0, 0, abs(leg_a[5]))
        return ti.max(falling, turning) * p.dt > FAST * (1 if p.mobility[a] == FREE else 2)
    speed = (leg_a[3:5] - leg_b[3:5]).norm() + swing(leg_a[5], p, a) + swing(leg_b[5], p, b)
    return speed * p.dt > FAST * (half_thickness(p, a) + half_thickness(p, b))


@func
def _top_speed(velocity: Value, p: dl.Frame, i: Value) -> Value:
    return velocity[0:2].norm() + swing(velocity.z, p, i)


@func
def least_speed(now: dl.Frame, leg_a: Value, leg_b: Value, p: dl.Frame, a: Value, b: Value, fast: Value) -> Value:
    """Of an event. What this substep's forces could give is left to rest."""
    kicks = _top_speed(now.legs[a][3:6] - now.unkicked[a], p, a) + _top_speed(now.legs[b][3:6] - now.unkicked[b], p, b)
    gain = p.dt * p.gravity[a].norm()
    noise = rounding_speed(_top_speed(leg_a[3:6], p, a) + _top_speed(leg_b[3:6], p, b), p, a, b)
    if fast:
        return noise + gain + ti.min(kicks + skin(p, a, b) / p.dt, FAST * thickness(p, a, b) / p.dt)
    return noise + _LIVELY * gain + kicks


@func
def _may_meet(now: dl.Frame, p: dl.Frame, i: Value, j: Value, start: Value) -> Value:
    """Whether the circles around them do, in what is left of the substep."""
    pose_i, velocity_i = motion(now.current[i], p, i, start)
    pose_j, velocity_j = motion(now.current[j], p, j, start)
    apart, travel = (pose_i - pose_j)[0:2], (p.dt - start) * (velocity_i - velocity_j)[0:2]
    reach = size(p, i) + p.gravity[i].norm() * p.dt * p.dt
    if j == now.x.shape[0]:
        return apart.y + ti.min(travel.y, 0) - p.half_size[j].y < reach
    nearest = ti.math.clamp(-apart.dot(travel) / ti.max(travel.norm_sqr(), 1e-30), 0, 1)
    return (apart + nearest * travel).norm() < reach + size(p, j)


@func
def _closing_speed(normal: Value, velocity_a: Value, velocity_b: Value, arm_a: Value, arm_b: Value) -> Value:
    return normal.dot(point_velocity(velocity_b, arm_b) - point_velocity(velocity_a, arm_a))


@func
def _follow_pair(now: dl.Frame, p: dl.Frame, owner: Value, i: Value, j: Value, fast: Value, least: Value) -> None:
    """Make their next impact the owner's forecast, if it comes sooner.

    Bodies that touch without closing, as one that slides while it turns, next meet at a depth of a few skins.
    """
    start, margin = ti.max(now.current[i, SINCE], now.current[j, SINCE]), skin(p, i, j)
    span = ti.min(p.dt, now.due[owner, 0]) - start
    delay, before, after, halvings, depth = 0.0, 0.0, 0.0, 0, 0
    for turn in range(_MOST_ADVANCES):
        now.overwhelmed |= turn == _MOST_ADVANCES - 1
        pose_i, velocity_i = motion(now.current[i], p, i, start + delay)
        pose_j, velocity_j = motion(now.current[j], p, j, start + delay)
        link, points, apart = nearest_features(pose_i, pose_j, p, i, j)
        pose_a, pose_b = ti.select(link[A] == i, pose_i, pose_j), ti.select(link[A] == i, pose_j, pose_i)
        velocity_a = ti.select(link[A] == i, velocity_i, velocity_j)
        velocity_b = ti.select(link[A] == i, velocity_j, velocity_i)
        normal, gap, arm_a, arm_b = touch(pose_a, pose_b, p, link)
        speed = _closing_speed(normal, velocity_a, velocity_b, arm_a, arm_b)
        _, other_gap, arm_a, arm_b = touch(pose_a, pose_b, p, other_end(link))
        other_speed = _closing_speed(normal, velocity_a, velocity_b, arm_a, arm_b)
        # An impact leaves a gap of zero, and rounding must not decide what follows from that.
        tie = ti.min(_TIE * margin, _INSTANT * p.dt * ti.max(speed, other_speed, 0))
        is_due, is_other_due = speed > least and gap <= tie, other_speed > least and other_gap <= tie
        if is_other_due if turn == 0 and is_due != is_other_due else other_gap < gap:
            link, gap, other_gap, speed, other_speed = other_end(link), other_gap, gap, other_speed, speed
        closes, is_within = speed > least, points > 0 and gap + depth * margin <= 0
        is_hit, is_touching = False, False
        if turn == 0:
            is_hit = points > 0 and gap <= tie and closes
            is_touching = points > 0 and gap < margin and not closes
        elif is_within or halvings > 0:
            before, after = (before if is_within else delay), (delay if is_within else after)
            halvings += 1
            if not is_within or (gap + (depth + _PRECISION) * margin < 0 and halvings <= _HALVINGS):
                delay = (before + after) / 2 if halvings < _HALVINGS else after
                continue
            is_hit, is_touching, halvings = closes, True, 0
        if is_hit:
            event = ti.Vector([link[k] for k in ti.static(range(LINK_SIZE))] + [0] * (EVENT_SIZE - LINK_SIZE))
            event[HAS_TWO_POINTS], event[DEPTH] = points > 1 and other_gap < margin, depth
            may_rewind = ti.max(now.spent[i, 0], now.spent[j, 0]) < _MOST_SLOW
            if turn > 0 or (may_rewind and -gap < ti.min(margin, REWIND * p.dt * speed)):
                is_flat = points > 1 and other_speed > least and other_gap - gap < _TIE * margin
                event[TIMED_POINTS] = 2 if is_flat else 1
            due = start + delay if turn > 0 else ti.max(now.struck_at[i], now.struck_at[j])
            if due < now.due[owner, 0]:
                now.forecast[owner], now.due[owner] = event, ti.Vector([due, delay])
            break
        distance = ti.min(apart, gap)
        if is_touching:
            depth = 2 + int(ti.math.clamp(-gap / margin, 0, 1e6))
        elif distance > margin:
            depth = 0
        # Along this normal, no part of one nears the other faster.
        rate = normal.dot((velocity_b - velocity_a)[0:2]) + swing(velocity_i.z, p, i) + swing(velocity_j.z, p, j)
        rate += p.dt * p.gravity[i].norm() if ti.max(p.mobility[i], p.mobility[j]) == FIXED else 0
        room = distance + depth * margin
        if (is_touching and not fast) or not rate * (span - delay) > ti.max(room, 0):
            break
        before, delay = delay, ti.min(ti.max(delay + ti.max(room, margin) / rate, (1 + 1e-6) * delay), span)


@func
def _consider(now: dl.Frame, p: dl.Frame, owner: Value, partner: Value) -> None:
    i, j = ti.min(owner, partner), ti.max(owner, partner)
    first, second = now.current[i], now.current[j]
    fast, spent = is_fast(first, second, p, i, j), ti.max(now.spent[i, 0], now.spent[j, 0])
    are_unjoined = p.mobility[i] != JOINED and p.mobility[j] != JOINED
    if fast or (are_unjoined and spent < _MOST_SLOW and (j < now.x.shape[0] or spent > 0)):
        start = ti.max(first[SINCE], second[SINCE])
        soonest = ti.min(start, ti.max(now.struck_at[i], now.struck_at[j]))
        is_held = now.is_held[i] or now.is_held[j]
        if not is_held and soonest < now.due[owner, 0] and _may_meet(now, p, i, j, start) and may_collide(p, i, j):
            least = least_speed(now, first, second, p, i, j, fast)
            falling = p.dt * p.gravity[i].norm()
            if fast or _top_speed(first[3:6], p, i) + _top_speed(second[3:6], p, j) + 2 * falling > least:
                _follow_pair(now, p, owner, i, j, fast, least)


@func
def _forecast(now: dl.Frame, p: dl.Frame, i: Value, known: Value) -> None:
    """Among the first `known` bodies, and the ground. A stale one will consider body i itself."""
    world, own = now.x.shape[0], now.bounds[i]
    now.due[i, 0], j = 2 * p.dt, 0
    while j <= world:
        while j < known:
            other = now.bounds[j]
            if (own - other)[0:2].norm_sqr() < (own.z + other.z) ** 2 and not now.is_stale[j]:
                break
            j += 1
        j = j if j < known else world
        if j < world or (p.has_ground and own.y - own.z < p.half_size[world].y):
            _consider(now, p, i, j)
        j += 1
    now.is_stale[i] = 0


@func
def _set_leg(now: dl.Frame, p: dl.Frame, i: Value, leg: Value) -> None:
    half_way = (p.dt - leg[SINCE]) / 2 * leg[3:5]
    centre, sag = leg[0:2] + half_way, p.gravity[i].norm() * p.dt * p.dt
    radius = (1 + MARGIN) * size(p, i) + half_way.norm() + sag
    now.current[i], now.bounds[i], now.is_stale[i] = leg, ti.Vector([centre.x, centre.y, radius]), 1


@func
def _begin_leg(now: dl.Frame, p: dl.Frame, i: Value, leg: Value, row: Value, is_jammed: Value) -> None:
    _set_leg(now, p, i, leg)
    now.spent[i] = ti.Vector([now.spent[i, 0] + 1, now.spent[i, 1] + 1 if is_jammed else 0])
    now.overwhelmed |= now.spent[i, 0] > _MOST_IMPACTS
    if row < now.legs.shape[0]:
        now.leg_offset[i] = row - i


@func
def is_busy(now: dl.Frame, i: Value) -> Value:
    """Whether the search has left impacts of body i to the solver."""
    return now.is_held[i] or now.spent[i, 0] >= _MOST_SLOW


@func
def _hold_jam(now: dl.Frame, p: dl.Frame, t: Value) -> None:
    """The solver must get all of a jam at once: each busy body that has hardly moved since its last impact."""
    for i in range(now.x.shape[0]):
        travel = (t - now.current[i, SINCE]) * _top_speed(now.current[i][3:6], p, i)
        if is_busy(now, i) and travel < FAST * half_thickness(p, i):
            now.is_held[i] = 1
    for i in range(now.x.shape[0]):
        now.is_stale[i] |= now.due[i, 0] < 1.5 * p.dt


@func
def _carry_out(now: dl.Frame, p: dl.Frame, owner: Value) -> None:
    event, delay, k = now.forecast[owner], now.due[owner, 1], now.event_count
    a, b = event[A], event[B]
    event[LEG_OF_A], event[LEG_OF_B] = a + now.leg_offset[a], b + now.leg_offset[b]
    has_joints = p.mobility[a] == JOINED or p.mobility[b] == JOINED
    event[IS_HANDED_OVER] = has_joints or ti.max(now.spent[a, 1], now.spent[b, 1]) >= _MOST_JAMMED
    if k < now.events.shape[0]:
        now.events[k], now.delays[k] = event, delay
    now.event_count += 1
    travel = delay * _top_speed(now.current[a][3:6], p, a) + delay * _top_speed(now.current[b][3:6], p, b)
    leg_a, leg_b = impact(now.current[a], now.current[b], event, delay, p)
    # Of a free body and a joined one, only the first is held, so that others can still find the second.
    moving = ti.min(p.mobility[a], p.mobility[b])
    for side in range(2):
        i = b if side else a
        if p.mobility[i] == moving:
            row = now.x.shape[0] + 1 + 2 * k + side
            _begin_leg(now, p, i, ti.select(side, leg_b, leg_a), row, int(travel < skin(p, a, b)))
            now.is_held[i], now.struck_at[i] = event[IS_HANDED_OVER], now.due[owner, 0]
    if event[IS_HANDED_OVER] and not has_joints:
        _hold_jam(now, p, leg_a[SINCE])
    for i in range(now.x.shape[0]):
        if now.due[i, 0] < 1.5 * p.dt:
            for side in ti.static((A, B)):
                body = now.forecast[i, side]
                now.is_stale[i] |= ((body == a) | (body == b)) & (p.mobility[body] == moving)


@dl.bookkeeping(check_indices=False, second_order=True)
def find_impacts(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    world = now.x.shape[0]
    for i in range(world + 1):
        now.spent[i], now.struck_at[i] = ti.Vector([0, 0]), 0
    for i in range(world):
        _set_leg(now, p, i, now.legs[i])
    now.current[world], now.is_stale[world] = now.legs[world], 0
    while not now.overwhelmed:
        earliest = 0
        for i in range(world):
            if now.is_stale[i]:
                _forecast(now, p, i, world if now.event_count else i)
            earliest = i if now.due[i, 0] < now.due[earliest, 0] else earliest
        if not now.due[earliest, 0] < 1.5 * p.dt:
            break
        _carry_out(now, p, earliest)
