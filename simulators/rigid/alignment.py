"""Boxes that lie flat on each other take their faces' normals from one of them, or from the ground.

Their angles differ by rounding. That would make a wedge of each, which its whole load drives out where there is no
friction: at 1e-7 radians and 100,000 times its own mass, by 0.1 m/s² on earth.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.rigid.geometry import A, B, common_start, flight, turned

_ROUNDING = 2e-6  # radians, which float32 or the solver may leave


@func
def _is_along_axis(direction: Value) -> Value:
    """But for rounding. A true tilt must still make things slide."""
    return abs(direction.x * direction.y) < _ROUNDING


@func
def _without_slope(direction: Value) -> Value:
    return ti.floor(direction * 2.0**80) * 2.0**-80


@func
def _reference(now: dl.Frame, i: Value) -> Value:
    last = i
    while now.to_reference[last]:
        last += now.to_reference[last]
    return last


@func
def find_references(now: dl.Frame, p: dl.Frame) -> None:
    """Of boxes that bear on each other's faces, the last one, which may be the world (union-find). Bookkeeping."""
    for k in range(p.joints.shape[0], now.link_count):
        a, b = now.links[k, A], now.links[k, B]
        is_loaded = now.claims[k, 1] or (now.slots[k] >= 0 and now.load[now.slots[k], 0] > 0)
        if is_loaded and not p.radius[a] > 0:
            one, other, start = _reference(now, a), _reference(now, b), common_start(now, a, b)
            if one != other:
                (pose_a, _), (pose_b, _) = flight(now, p, a, start), flight(now, p, b, start)
                if _is_along_axis(turned(ti.Vector([1.0, 0.0]), pose_a.z - pose_b.z)):
                    now.to_reference[ti.min(one, other)] = abs(one - other)
    for turn in range(now.x.shape[0]):
        i = now.x.shape[0] - 1 - turn
        now.to_reference[i] = _reference(now, i) - i


@func
def aligned(normal: Value, now: dl.Frame, p: dl.Frame, b: Value, t: Value) -> Value:
    """A normal of body b at time t, along an axis of its reference if it is nearly so. It keeps its own gradient."""
    result = normal
    if now.to_reference[b]:
        pose, _ = flight(now, p, b + now.to_reference[b], t)
        local = turned(normal, -pose.z)
        if _is_along_axis(local):
            result = turned(ti.round(local) + (local - _without_slope(local)), pose.z)
    return result
