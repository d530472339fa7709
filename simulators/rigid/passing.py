"""Stops a run in which the solver has thrown one body through another.

`events.py` follows the bodies until the solver takes over. What that does to them is seldom fast, unless an impact was
handed over to it, and their paths from there are checked here.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.rigid.energy import applied_change
from difflab.simulators.rigid.events import FAST
from difflab.simulators.rigid.geometry import (
    A,
    common_start,
    flight,
    half_thickness,
    may_collide,
    nearest_features,
    swing,
    touch,
)

_THROUGH = 0.75  # of their half thicknesses. At 1, they would come out on the other side.
_MOST_ADVANCES = 1000

PASSED = "an impact on joined or jammed bodies threw one through another within the same substep. Use more substeps."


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
    share = 0.0
    for turn in range(_MOST_ADVANCES):
        pose_i, pose_j = first_i + share * travel_i, first_j + share * travel_j
        link, _, gap = nearest_features(pose_i, pose_j, p, i, j)
        if p.radius[link[A]] > 0:
            is_first = link[A] == i
            _, gap, _, _ = touch(ti.select(is_first, pose_i, pose_j), ti.select(is_first, pose_j, pose_i), p, link)
        if gap < -(_THROUGH if turn else FAST) * both:
            return turn > 0  # or they overlapped before
        if not (1 - share) * travel > gap + _THROUGH * both:
            break
        share = ti.min(share + (gap + both) / travel, 1)
    return False


@dl.bookkeeping(check_indices=False)
def check_paths(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    for i in range(now.x.shape[0] if now.contact_count else 0):
        change = applied_change(now, p, i)[:, 0]
        if now.is_held[i] or (change[0:2].norm() + swing(change.z, p, i)) * p.dt > FAST * half_thickness(p, i):
            for j in range(now.x.shape[0]):
                if j != i and may_collide(p, i, j):
                    now.has_passed |= _do_pass(now, p, i, j)
