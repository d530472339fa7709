"""The lengths that are not linear in the coordinates: those of spatial tendons, of sites and of slider-cranks.

Each is a path. Its Jacobian has a `slope` for each dof that it involves, and is that of the wrenches which a unit
tension exerts. Those are its levers, taken about the world's origin. A term adds one lever's share to one slope.
An anchor is a site, or a geom that a tendon wraps. The slopes of adhesion come from the contacts.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.dynamics.wrapping import straight, wrapped
from difflab.simulators.articulated.spatial import (
    at_point,
    conjugate,
    joined,
    logarithm,
    product,
    rotated,
    stage,
    three,
    wrench_at,
)


@func
def anchor_pose(now: dl.Frame, p: dl.Frame, anchor: Value) -> Value:
    link = p.anchor_link[anchor]
    turn = now.xquat[link]
    return now.xpos[link] + rotated(turn, p.anchor_pos[anchor]), product(turn, p.anchor_quat[anchor])


@stage
def stretch_segment(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """A straight part of a tendon, of which a pulley may let only a share count. It has one lever."""
    start, _ = anchor_pose(now, p, p.segment_anchors[k, 0])
    end, _ = anchor_pose(now, p, p.segment_anchors[k, 1])
    length, direction = straight(start, end)
    now.path_length[p.segment_path[k]] += p.segment_share[k] * length
    now.lever[k] = p.segment_share[k] * joined(start.cross(direction), direction)


@stage
def wrap_segment(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """A part with a geom between its sites. It has two levers, and those of all such parts begin at `p.first`."""
    start, _ = anchor_pose(now, p, p.wrap_anchors[k, 0])
    centre, turn = anchor_pose(now, p, p.wrap_anchors[k, 1])
    end, _ = anchor_pose(now, p, p.wrap_anchors[k, 2])
    side, _ = anchor_pose(now, p, p.wrap_anchors[k, 3])
    length, first, last = wrapped(start - centre, end - centre, side - centre, turn, p.wrap_radius[k], p.wrap_mode[k])
    now.path_length[p.wrap_path[k]] += p.wrap_share[k] * length
    now.lever[p.first + 2 * k] = p.wrap_share[k] * joined(start.cross(first), first)
    on_last = ti.select((first == last).all(), start, end)  # a geom that it passes by then feels exactly nothing
    now.lever[p.first + 2 * k + 1] = p.wrap_share[k] * joined(on_last.cross(last), last)


@stage
def push_site(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """Its gear is a wrench in the frame of the reference site. Without one, the site is its own, and has no length."""
    place, turn = anchor_pose(now, p, p.push_anchors[k, 0])
    reference, reference_turn = anchor_pose(now, p, p.push_anchors[k, 1])
    linear, angular = three(p.push_gear[k], 0), three(p.push_gear[k], 3)
    force, torque = rotated(reference_turn, linear), rotated(reference_turn, angular)
    if p.push_anchors[k, 0] != p.push_anchors[k, 1]:
        twist = logarithm(product(conjugate(reference_turn), turn))
        now.path_length[p.push_path[k]] += force.dot(place - reference) + angular.dot(twist)
    now.lever[p.first + 2 * k] = wrench_at(place, force, torque)
    now.lever[p.first + 2 * k + 1] = wrench_at(reference, force, torque)


@stage
def turn_crank(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """A rod joins the crank's pin to a slider on the z axis of a site. One that is too short counts as across that."""
    pin, _ = anchor_pose(now, p, p.crank_anchors[k, 0])
    base, turn = anchor_pose(now, p, p.crank_anchors[k, 1])
    axis, apart = rotated(turn, ti.Vector([0.0, 0.0, 1.0])), pin - base
    length, force = axis.dot(apart), axis
    across = apart - length * axis
    squared = p.crank_rod[k] ** 2 - across.norm_sqr()
    if squared > 0:
        length, force = length - ti.sqrt(squared), axis + across * ti.rsqrt(squared)
    now.path_length[p.crank_path[k]] += length
    now.lever[p.first + k] = joined(pin.cross(force), force)


@stage
def project_lever(now: dl.Frame, next: dl.Frame, p: dl.Frame, term: int) -> None:
    d, lever = p.term_dof[term], now.lever[p.term_lever[term]]
    force = three(lever, 3)
    torque = three(lever, 0) - now.xpos[p.dof_origin[d]].cross(force)
    now.slope[p.term_slope[term]] += p.term_sign[term] * now.axis[d].dot(joined(torque, force))


@stage
def adhere(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int, d: int) -> None:
    """Adhesion pulls along the normals of a body's contacts, with an equal share for each."""
    total, count = 0.0, 0
    for c in range(p.ties, now.blocks):
        if p.is_adhesive[k, now.geoms[c, 0]] | p.is_adhesive[k, now.geoms[c, 1]]:
            count += 1
            for side in ti.static(range(2)):
                if (d <= now.sides[c, side]) & (now.sides[c, side] <= p.dof_last[d]):
                    total += (2 * side - 1) * now.normal[c].dot(at_point(now.axis[d], now.arms[c, side]))
    now.slope[p.adhesion_slope[k] + d] += total / ti.max(count, 1)


@stage
def measure_path(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """For each transmission that follows one."""
    now.length[p.follower[k]] += p.follower_gear[k] * now.path_length[p.follower_path[k]]
