"""Lists the contacts that may act in a step, and the order of the solver's work. Bookkeeping, with no gradient."""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.contact import FAR, time_of_impact
from difflab.simulators.rigid import elimination
from difflab.simulators.rigid.geometry import IS_IMPACT, LINK_SIZE, A, B, approach, point_velocity, seen_from, turned

REFINEMENTS = 3  # Newton steps toward each time of impact
_MARGIN = 1e-3  # of the thinner body's size: what is nearer counts as touching
_SLOP = 1e-4  # of the same: an overlap that bears no load is left alone up to this depth
_NOISE, _LEAST_NOISE = 2e-6, 1e-8  # a contact's speed is rounding: below this share of its bodies', or of a size a step
_BEARING = 0.1  # a contact may bear weight if its normal has this much along gravity


@func
def _size(p: dl.Frame, i: Value) -> Value:
    return p.half_size[i].norm() + p.radius[i]


@func
def _thickness(p: dl.Frame, a: Value, b: Value) -> Value:
    """Half that of the thinner body."""
    of_b = p.half_size[b].min() + p.radius[b] if b < p.layer.shape[0] else FAR
    return ti.min(p.half_size[a].min() + p.radius[a], of_b)


@func
def _nearest_face(now: dl.Frame, p: dl.Frame, a: Value, b: Value) -> Value:
    """The face of box b that separates it best from a, and by how much."""
    centre = seen_from(now.pose[b], now.pose[a], ti.Vector([0.0, 0.0]))
    angle = now.pose[a].z - now.pose[b].z
    shadow = (
        abs(turned(ti.Vector([1.0, 0.0]), angle)) * p.half_size[a].x
        + abs(turned(ti.Vector([0.0, 1.0]), angle)) * p.half_size[a].y
    )
    gaps, signs = abs(centre) - shadow - p.half_size[b], ti.select(centre < 0, -1, 1)
    return signs * (ti.Vector([1, 0]) if gaps.x > gaps.y else ti.Vector([0, 1])), gaps.max()


@func
def _consider(now: dl.Frame, p: dl.Frame, link: Value, quadrant: Value) -> None:
    a, b = link[A], link[B]
    normal, gap, arm_a, arm_b, velocity, falling = approach(now, p, link, 0.0)
    speed, gain, thickness = normal.dot(velocity), p.gravity[a].norm() * p.dt, _thickness(p, a, b)
    own_a, own_b = point_velocity(now.unkicked[a], arm_a), point_velocity(now.unkicked[b], arm_b)
    before = normal.dot(own_a - own_b)
    noise = _NOISE * (own_a.norm() + own_b.norm()) + _LEAST_NOISE * thickness / p.dt
    # Only a speed that the bodies brought with them bounces; one that this step's forces could give rests.
    link[IS_IMPACT] = -before > gain + abs(speed - before) + noise
    # A gap that only another impact can close is left to the next step, which goes back to when it closed.
    is_near = gap < _MARGIN * thickness + 2 * (gain + abs(speed - before) - ti.min(speed, 0)) * p.dt
    if link[IS_IMPACT]:
        spin_a, spin_b = now.velocity[a].z, now.velocity[b].z
        swing = spin_a**2 * arm_a.norm() + spin_b**2 * arm_b.norm() + 2 * abs(spin_b) * velocity.norm()
        is_near = gap <= 0 or time_of_impact(gap, speed, normal.dot(falling) - swing, 2 * p.dt) <= p.dt
    if is_near:
        k, downward = now.link_count, normal.dot(p.gravity[a][0:2]) * p.dt
        if k < now.links.shape[0]:
            upper = b if downward > _BEARING * gain and b < now.x.shape[0] else a
            now.links[k], now.slots[k], now.slack[k] = link, -1, ti.Vector([noise, _SLOP * thickness])
            now.claims[k] = ti.Vector([4 * upper + quadrant, int(abs(downward) > _BEARING * gain)])
            now.link_count += 1
        else:
            now.crowded = 1


@func
def _consider_pair(now: dl.Frame, p: dl.Frame, first: Value, second: Value) -> None:
    world = now.x.shape[0]
    a, b = (second if p.radius[second] > 0 else first), (first if p.radius[second] > 0 else second)
    face, corner, other, corners = ti.Vector([0, 1]), ti.Vector([1, 1]), ti.Vector([1, 1]), 1
    if b == world:
        corners = 1 if p.radius[a] > 0 else 4
    elif p.radius[a] > 0:
        face, outside = _nearest_face(now, p, a, b)
        face *= outside < 0  # only a centre inside a box has no nearest point to push from
    else:
        face, gap = _nearest_face(now, p, a, b)
        face_of_a, gap_from_a = _nearest_face(now, p, b, a)
        if gap_from_a > gap + 1e-4 * _size(p, a):  # parallel faces must not swap roles by rounding
            a, b, face = second, first, face_of_a
        # The edge of a that looks most toward that face, if any of it lies over the face.
        toward = -turned(ti.cast(face, float), now.pose[b].z - now.pose[a].z)
        corner = ti.select(toward < 0, -1, 1)
        other = corner * (ti.Vector([1, -1]) if abs(toward.x) > abs(toward.y) else ti.Vector([-1, 1]))
        along = abs(ti.Vector([face.y, face.x]))
        one = seen_from(now.pose[b], now.pose[a], corner * p.half_size[a]).dot(along)
        two = seen_from(now.pose[b], now.pose[a], other * p.half_size[a]).dot(along)
        reach = p.half_size[b].dot(along) - _MARGIN * _thickness(p, a, b)
        corners = 2 if ti.max(ti.min(one, two), -ti.max(one, two)) < reach else 0
        # Whichever body gave the edge, its ends come in one order, so that each finds its load again.
        if turned((corner - other) * p.half_size[a], now.pose[a].z).dot(ti.Vector([2.0, 1.0])) > 0:
            corner, other = other, corner
    for turn in range(corners):
        link = ti.Vector([a, b, face.x, face.y, corner.x, corner.y, other.x, other.y, 0])
        _consider(now, p, link, corner.x + 1 + (corner.y + 1) // 2 if b == world else 2 * turn)
        if b == world:
            corner = ti.Vector([-corner.y, corner.x])
            other = corner
        else:
            corner, other = other, corner


@dl.bookkeeping
def bound_reach(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    """A circle for each body. Those of two bodies overlap if `_may_touch` holds for them."""
    travel = (now.velocity[i][0:2].norm() + p.gravity[i].norm() * p.dt) * p.dt
    now.reach[i] = (1 + 2 * _MARGIN) * (_size(p, i) + 2 * travel)


@func
def _may_touch(now: dl.Frame, p: dl.Frame, a: Value, b: Value) -> Value:
    closing = (now.velocity[a] - now.velocity[b])[0:2].norm() + 2 * p.gravity[a].norm() * p.dt
    reach = (1 + _MARGIN) * (_size(p, a) + _size(p, b)) + 2 * closing * p.dt
    may = p.layer[a] == p.layer[b] and (now.x[a] - now.x[b]).norm_sqr() < reach * reach
    for k in range(p.joints.shape[0] if may else 0):
        may = may and not (p.joints[k, 0] + p.joints[k, 1] == a + b and (p.joints[k, 0] == a or p.joints[k, 1] == a))
    return may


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
    for k in range(p.joints.shape[0], now.link_count):
        island = now.island[now.links[k, A]]
        now.is_struck[island] |= now.links[k, IS_IMPACT]
        if ti.static(p.may_pile):
            now.is_piled[island] |= now.links[k, B] < world


@dl.bookkeeping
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
            b, is_candidate = world, int(p.has_ground)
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
    if ti.static(p.may_pile):  # noqa: SIM102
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
