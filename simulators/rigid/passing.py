"""Asks for shorter substeps where the solver has thrown one body into another, or a jointed one turns too far.

`events.py` follows the bodies until the solver takes over. That is right only while it moves them little, or they
hardly turn. The other bodies' paths from there are checked here.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.rigid.energy import applied_change
from difflab.simulators.rigid.events import FAST, is_busy
from difflab.simulators.rigid.geometry import (
    JOINED,
    A,
    B,
    common_start,
    flight,
    half_thickness,
    may_collide,
    nearest_features,
    swing,
    touch,
)

_DEEP, _DEEPER = 0.4, 0.1  # of their half thicknesses: an overlap, and its growth. At 1, they would pass each other.
_MOST_ADVANCES = 1000
_MOST_TURNING = 0.25  # radians in a substep, of a joint's arm, along whose tangent the solver moves the body

TOO_COARSE = "jointed or jammed bodies move too fast to follow, even in much shorter substeps. Use a shorter dt."


@func
def _path(now: dl.Frame, p: dl.Frame, i: Value, start: Value) -> Value:
    """Body i's pose at `start`, and from there to its last."""
    first, _ = flight(now, p, i, start)
    last, _ = flight(now, p, i, p.dt)
    return first, last + applied_change(now, p, i)[:, 1] - first


@func
def _do_pass(now: dl.Frame, p: dl.Frame, i: Value, j: Value) -> Value:
    start, both = common_start(now, i, j), half_thickness(p, i) + half_thickness(p, j)
    first_i, travel_i = _path(now, p, i, start)
    first_j, travel_j = _path(now, p, j, start)
    travel = (travel_i - travel_j)[0:2].norm() + swing(travel_i.z, p, i) + swing(travel_j.z, p, j)
    share, limit = 0.0, -_DEEP * both
    for turn in range(_MOST_ADVANCES):
        pose_i, pose_j = first_i + share * travel_i, first_j + share * travel_j
        link, _, gap = nearest_features(pose_i, pose_j, p, i, j)
        if p.radius[link[A]] > 0:
            is_first = link[A] == i
            _, gap, _, _ = touch(ti.select(is_first, pose_i, pose_j), ti.select(is_first, pose_j, pose_i), p, link)
        if turn == 0:
            limit = ti.min(limit, gap - _DEEPER * both)
        if gap < limit:
            return True
        if not (1 - share) * travel > gap - limit:
            break
        share = ti.min(share + (gap - limit + _DEEPER * both) / travel, 1)
    return False


@dl.bookkeeping(check_indices=False)
def check_paths(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    for i in range(now.x.shape[0] if now.link_count else 0):
        change = applied_change(now, p, i)[:, 0]
        spin = ti.max(abs(change.z), abs(next.spin[i])) if change.norm_sqr() > 0 else 0
        if is_busy(now, i) or (change[0:2].norm() + swing(spin, p, i)) * p.dt > FAST * half_thickness(p, i):
            for j in range(now.x.shape[0]):
                if j != i and may_collide(p, i, j):
                    now.is_too_coarse |= _do_pass(now, p, i, j)
    for k in range(p.joints.shape[0]):
        for side in ti.static((A, B)):
            i = p.joints[k, side]
            if p.mobility[i] == JOINED and p.joint_anchors[k, side].norm_sqr() > 0:
                spin = ti.max(abs(now.legs[i, 5]), abs(next.spin[i]))
                now.is_too_coarse |= spin * p.dt > _MOST_TURNING
