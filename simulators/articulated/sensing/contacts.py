"""The forces of contacts and ties, and the sensors that select among contacts.

A contact sensor has a first and a second side. A contact's `sign` for it is 1 if its tip is on the second, -1 if its
base is, and 0 if it does not match.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.dynamics.blocks import in_world, miss_of
from difflab.simulators.articulated.dynamics.softness import block_law
from difflab.simulators.articulated.sensing.entries import report
from difflab.simulators.articulated.sensing.frames import velocity_at
from difflab.simulators.articulated.sensing.shapes import NEVER, first_crossing, in_frame, site_contains
from difflab.simulators.articulated.spatial import bookkeeping, joined, quotient, stage, three, wrench_at

UNSORTED, BY_DISTANCE, BY_FORCE, NET = range(4)  # MuJoCo's numbers for `reduce`
ON_FIRST, ON_SECOND = 1, 2  # the bits of a geom's `sides`
FIELD_SIZES = 1, 3, 3, 1, 3, 3, 3, 3, 3  # found, force, torque, dist, pos, normal, tangent, linvel and angvel
FORCE_FIELDS = 0b110  # the bits of force and torque among those


@stage
def find_block_wrench(now: dl.Frame, next: dl.Frame, p: dl.Frame, c: int) -> None:
    """On its first side, at the end of its arm."""
    rows, _, _ = block_law(now, c, miss_of(now.solved_acceleration, now, c), p.is_elliptic)
    force, torque = in_world(now.axes[c], now.law[c], rows)
    now.block_wrench[c] = joined(torque, force)


@stage
def read_geom_forces(now: dl.Frame, next: dl.Frame, p: dl.Frame, c: int) -> None:
    if c >= p.ties:
        force = three(now.block_wrench[c], 3)
        report(now, p, p.geom_number[now.geoms[c, 0]], force)
        report(now, p, p.geom_number[now.geoms[c, 1]], -force)


@bookkeeping
def match_touches(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """A contact of the site's body counts if the ray from it, out of that body, meets the site."""
    body = p.frame_body[p.zone]
    for c in range(p.ties, now.blocks):
        is_tip = p.geom_body[now.geoms[c, 0]] == body
        if is_tip | (p.geom_body[now.geoms[c, 1]] == body):
            origin, direction = in_frame(now, p, p.zone, now.point[c], ti.select(is_tip, -1, 1) * now.normal[c])
            distance, _ = first_crossing(p.frame_shape[p.zone], p.frame_size[p.zone], origin, direction)
            now.sign[c] = int(distance < NEVER)


@stage
def read_touch(now: dl.Frame, next: dl.Frame, p: dl.Frame, c: int) -> None:
    if now.sign[c] != 0:
        now.observation[p.offset] += now.normal[c].dot(three(now.block_wrench[c], 3))


@func
def usual_sign(now: dl.Frame, p: dl.Frame, c: Value) -> Value:
    """That of MuJoCo's own contact, whose second geom has the later shape, or else the higher number."""
    return ti.select(p.geom_order[now.geoms[c, 0]] > p.geom_order[now.geoms[c, 1]], 1, -1)


@bookkeeping
def match_contacts(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    for c in range(p.ties, now.blocks):
        tip, base = p.geom_sides[now.geoms[c, 0]], p.geom_sides[now.geoms[c, 1]]
        is_forward = ((base & ON_FIRST) != 0) & ((tip & ON_SECOND) != 0)
        is_backward = ((tip & ON_FIRST) != 0) & ((base & ON_SECOND) != 0)
        sign = ti.select(is_forward & is_backward, usual_sign(now, p, c), int(is_forward) - int(is_backward))
        if (sign != 0) & (p.zone > 0):
            sign *= int(site_contains(now, p, now.point[c]))
        now.sign[c] = sign
        now.found += abs(sign)


@func
def sorting_key(now: dl.Frame, p: dl.Frame, c: Value) -> Value:
    """What the sensor asks for; and then MuJoCo's own order, by bodies and by geoms."""
    tip, base = now.geoms[c]
    asked = ti.select(p.reduce == BY_DISTANCE, now.distance[c], 0)
    asked = ti.select(p.reduce == BY_FORCE, -now.block_wrench[c].norm_sqr(), asked)
    low, high = ti.min(tip, base), ti.max(tip, base)
    first = ti.select(usual_sign(now, p, c) > 0, base, tip)
    return ti.Vector([asked, p.geom_body[low], p.geom_body[high], first, tip + base - first, c])


@func
def comes_before(key: Value, other: Value) -> Value:
    is_before = False
    for back in ti.static(range(key.n)):
        is_before = ti.select(
            key[key.n - 1 - back] == other[key.n - 1 - back], is_before, key[key.n - 1 - back] < other[key.n - 1 - back]
        )
    return is_before


@bookkeeping
def rank_contacts(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    for c in range(p.ties, now.blocks):
        if now.sign[c] != 0:
            key, rank = sorting_key(now, p, c), 0
            for other in range(p.ties, now.blocks):
                if now.sign[other] != 0:
                    rank += int(comes_before(sorting_key(now, p, other), key))
            if rank < now.ranked.shape[0]:
                now.ranked[rank] = c


@stage
def read_contact(now: dl.Frame, next: dl.Frame, p: dl.Frame, slot: int) -> None:
    """Its frame's normal points to the second side, whose force and motion it gives in that frame."""
    if slot < now.found:
        c = now.ranked[slot]
        sign, usual, point = now.sign[c], usual_sign(now, p, c), now.point[c]
        normal, tangent = sign * now.axes[c, 0], sign * usual * now.axes[c, 1]
        seen = sign * ti.Matrix.rows([normal, tangent, usual * now.axes[c, 2]])
        spin, moving = velocity_at(now, p, p.geom_body[now.geoms[c, 0]], point)
        other_spin, other_moving = velocity_at(now, p, p.geom_body[now.geoms[c, 1]], point)
        force, torque = seen @ three(now.block_wrench[c], 3), seen @ three(now.block_wrench[c], 0)
        linear, angular = seen @ (moving - other_moving), seen @ (spin - other_spin)
        found, distance = float(now.found), now.distance[c]
        report(
            now, p, slot, ti.Vector([found, *force, *torque, distance, *point, *normal, *tangent, *linear, *angular])
        )


@stage
def centre_contacts(now: dl.Frame, next: dl.Frame, p: dl.Frame, c: int) -> None:
    """The sums of the points, each weighted by its force, and of those weights."""
    if now.sign[c] != 0:
        weighted = dl.norm(three(now.block_wrench[c], 3)) * ti.Vector([*now.point[c], 1.0])
        for i in ti.static(range(4)):
            now.weighted[i] += weighted[i]


@stage
def read_net_contact(now: dl.Frame, next: dl.Frame, p: dl.Frame, c: int) -> None:
    """Its share of one contact that stands for all, at their centre and with the world's axes."""
    if now.sign[c] != 0:
        centre = three(now.weighted[:], 0) * quotient(1.0, now.weighted[3])
        own, share = now.sign[c] * now.block_wrench[c], 1.0 / now.found
        wrench = wrench_at(now.point[c] - centre, three(own, 3), three(own, 0))
        frame = share * ti.Vector([*centre, 1.0, 0.0, 0.0, 0.0, 1.0, 0.0])
        report(now, p, 0, ti.Vector([1.0, *three(wrench, 3), *three(wrench, 0), 0.0, *frame]))
