"""Lists the contacts that may act in a step, and the order of the solver's work. Bookkeeping, with no gradient."""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.contact import time_of_impact
from difflab.simulators.rigid import alignment, elimination, events
from difflab.simulators.rigid.geometry import (
    CORNER,
    IS_IMPACT,
    LINK_SIZE,
    MARGIN,
    SINCE,
    A,
    B,
    approach,
    common_start,
    flight,
    last_leg,
    may_collide,
    nearest_features,
    other_end,
    own_velocity,
    point_velocity,
    rounding_speed,
    size,
    thickness,
    unless_fixed,
)

REFINEMENTS = 3  # Newton steps toward each time of impact
_SLOP = 1e-4  # of the thinner body's size: an overlap that bears no load is left alone up to this depth
_BEARING = 0.1  # a contact may bear weight if its normal has this much along gravity


@func
def _consider(now: dl.Frame, p: dl.Frame, link: Value, quadrant: Value, is_fast: Value) -> None:
    a, b = link[A], link[B]
    normal, gap, arm_a, arm_b, velocity, falling = approach(now, p, link, common_start(now, a, b))
    speed, gain, half = normal.dot(velocity), p.gravity[a].norm() * p.dt, thickness(p, a, b)
    own_a, own_b = point_velocity(own_velocity(now, a), arm_a), point_velocity(own_velocity(now, b), arm_b)
    before = normal.dot(own_a - own_b)
    noise = rounding_speed(own_a.norm() + own_b.norm(), p, a, b)
    # Only a speed that the bodies brought with them bounces; one that this step's forces could give rests.
    link[IS_IMPACT] = -before > gain + abs(speed - before) + noise
    # A gap that only another impact can close is left to the next step, which goes back to when it closed.
    is_near = gap < MARGIN * half + 2 * (gain + abs(speed - before) - ti.min(speed, 0)) * p.dt
    is_held = now.is_held[a] or now.is_held[b]
    if is_fast and not is_held:  # the search for events has found all their impacts
        link[IS_IMPACT] = 0
        is_near = is_near and -speed <= events.least_speed(now, last_leg(now, a), last_leg(now, b), p, a, b, True)
    elif is_fast and b < now.x.shape[0]:  # what is not touching yet would be met on a path that neither takes
        is_near = gap < events.FAST * half
    elif link[IS_IMPACT]:
        spin_a, spin_b = last_leg(now, a)[5], last_leg(now, b)[5]
        swing = spin_a**2 * arm_a.norm() + spin_b**2 * arm_b.norm() + 2 * abs(spin_b) * velocity.norm()
        is_near = gap <= 0 or time_of_impact(gap, speed, normal.dot(falling) - swing, 2 * p.dt) <= p.dt
    if (events.is_busy(now, a) or events.is_busy(now, b)) and not is_near and speed * p.dt > -events.FAST * half:
        link[IS_IMPACT], is_near = 0, gap < half  # the solver itself may drive them together
    if is_near:
        k, downward = now.link_count, normal.dot(p.gravity[a][0:2]) * p.dt
        now.contacts_found += 1
        if k < now.links.shape[0]:
            upper = b if downward > _BEARING * gain and b < now.x.shape[0] else a
            now.links[k], now.slots[k], now.slack[k] = link, -1, ti.Vector([noise, _SLOP * half])
            now.claims[k] = ti.Vector([4 * upper + quadrant, int(abs(downward) > _BEARING * gain)])
            now.link_count += 1
        else:  # without a limit, the list grows and this alarm is never heard
            now.crowded = 1


@func
def _consider_pair(now: dl.Frame, p: dl.Frame, first: Value, second: Value) -> None:
    is_ground = second == now.x.shape[0]
    link, points = ti.Vector([first, second, 0, 1, 1, 1, 1, 1, 0]), 1 if p.radius[first] > 0 else 4
    is_fast = events.is_fast(last_leg(now, first), last_leg(now, second), p, first, second)
    if not is_ground:
        start = common_start(now, first, second)
        pose_first, _ = flight(now, p, first, start)
        pose_second, _ = flight(now, p, second, start)
        link, points, _ = nearest_features(pose_first, pose_second, p, first, second)
    for turn in range(points):
        x, y = link[CORNER], link[CORNER + 1]
        _consider(now, p, link, x + 1 + (y + 1) // 2 if is_ground else 2 * turn, is_fast)
        link = ti.Vector([first, second, 0, 1, -y, x, -y, x, 0]) if is_ground else other_end(link)


@dl.bookkeeping
def bound_reach(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    """A circle for each body. Those of two bodies overlap if `_may_touch` holds for them."""
    leg = last_leg(now, i)
    travel = (leg[3:5].norm() + p.gravity[i].norm() * p.dt) * (p.dt - leg[SINCE])
    now.centre[i], now.reach[i] = leg[0:2], (1 + 2 * MARGIN) * (size(p, i) + 2 * travel)


@func
def _may_touch(now: dl.Frame, p: dl.Frame, a: Value, b: Value) -> Value:
    start = common_start(now, a, b)
    pose_a, velocity_a = flight(now, p, a, start)
    pose_b, velocity_b = flight(now, p, b, start)
    closing = (velocity_a - velocity_b)[0:2].norm() + 2 * p.gravity[a].norm() * p.dt
    reach = (1 + MARGIN) * (size(p, a) + size(p, b)) + 2 * closing * p.dt
    return (pose_a - pose_b)[0:2].norm_sqr() < reach * reach and may_collide(p, a, b)


@func
def _assign_slots(now: dl.Frame, p: dl.Frame) -> None:
    """Give each contact a row of `load`, the same one for as long as the same contacts last.

    Each body has four rows, for what it stands on. Those left over go to its further supports, then to the rest.
    """
    joints, rows = p.joints.shape[0], 4 * now.x.shape[0]
    for turn in range(3):
        for k in range(joints, now.link_count):
            wanted, is_bearing = now.claims[k]
            tries, probe = 4 if turn == 0 else rows, 0
            while now.slots[k] < 0 and (is_bearing or turn == 2) and probe < tries:
                row = (wanted & -4) + (probe & -4) + ((wanted + probe) & 3)
                slot = joints + (row if row < rows else row - rows)
                if not now.taken[slot]:
                    now.slots[k], now.taken[slot] = slot, 1
                probe += 1


@func
def _root(now: dl.Frame, i: Value) -> Value:
    root = i
    while now.island[root] != root:
        root = now.island[root]
    return root


@func
def _find_islands(now: dl.Frame, p: dl.Frame) -> None:
    """Name the bodies that links connect, other than through the world, by the first of them (union-find)."""
    world = now.x.shape[0]
    for i in range(world):
        now.island[i] = i
    for k in range(now.link_count):
        if ti.max(now.links[k, A], now.links[k, B]) < world:
            one, other = _root(now, now.links[k, A]), _root(now, now.links[k, B])
            now.island[ti.max(one, other)] = ti.min(one, other)
    for i in range(world):
        now.island[i] = now.island[now.island[i]]
        if ti.static(p.may_pile):
            mass = unless_fixed(1 / p.inverse_mass[i, 0], p, i)
            now.heaviest[now.island[i]] = ti.max(now.heaviest[now.island[i]], mass)
    for k in range(p.joints.shape[0], now.link_count):
        island = now.island[now.links[k, A]]
        now.is_struck[island] |= now.links[k, IS_IMPACT]
        if ti.static(p.may_pile):
            now.is_piled[island] |= now.links[k, B] < world


@dl.bookkeeping(second_order=True)  # its floats are thresholds and penalties
def find_contacts(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    world, joints = now.x.shape[0], p.joints.shape[0]
    for k in range(joints):
        now.links[k] = ti.Vector([p.joints[k, 0], p.joints[k, 1]] + [0] * (LINK_SIZE - 2))
        now.slots[k] = k
    now.link_count = joints
    row, rows = 0, ti.min(now.pairs_count, now.pairs.shape[0])
    for a in range(world):
        b = a
        while b < world:  # each neighbour of a, and then the ground
            b, is_candidate = world, int(p.has_ground and may_collide(p, a, world))
            if row < rows and now.pairs[row, 0] == a:
                b, row = now.pairs[row, 1], row + 1
                is_candidate = _may_touch(now, p, a, b)
            if is_candidate:
                _consider_pair(now, p, a, b)
    links = now.link_count
    now.contact_count, now.refinement_count = links - joints, REFINEMENTS * (links - joints)
    now.turn_count = p.rounds * links
    _assign_slots(now, p)
    has_impact, has_pile = 0, 0
    for k in range(joints, links):
        has_impact, has_pile = has_impact | now.links[k, IS_IMPACT], has_pile | int(now.links[k, B] < world)
    if has_impact or has_pile:
        _find_islands(now, p)
    if has_impact:
        now.balanced_bodies, now.balanced_contacts = world, links - joints
    if ti.static(p.may_pile):
        if has_pile:
            alignment.find_references(now, p)
        if has_pile and elimination.plan(now):
            now.piled_bodies, now.piled_links, now.piled_ends = world, links, 2 * links
            now.elimination_count = 2 * now.operation_count

    # Turn k of the solver writes changes 2k + 1 and 2k + 2. Each link notes how far back its bodies' last ones lie;
    # the first pass finds where a round leaves them.
    for k in range(2 * links):
        for side in ti.static((A, B)):
            body = now.links[k % links, side]
            now.back[k % links, side] = 2 * k + 1 - now.latest[body]
            now.latest[body] = 2 * k + 1 + side
    for i in range(world):
        if now.latest[i] > 0:
            now.latest[i] += 2 * links * (p.rounds - 2)
