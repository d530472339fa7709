"""The four corners of a convex polygon that MuJoCo keeps: those of a large quadrilateral, found greedily.

The polygon is a run of `points`, and corners are counted from its first. Areas are doubled, and in float64.
"""

import difflab as dl
from difflab.language import Value, func, ti


@func
def area_of(points: dl.Frame, first: Value, corners: Value) -> Value:
    a, b, c, d = [ti.cast(points[first + corners[k]], ti.f64) for k in ti.static(range(4))]
    return (a - c).cross(b - d).norm()


@func
def widen(points: dl.Frame, first: Value, count: Value, corners: Value, area: Value, least_gain: Value) -> Value:
    """Moves the last three corners on, while that adds a share to an area. Returns them and the new area.

    After every move of the fourth, the third and then the second catch up.
    """
    moving, best, most = 3, corners, area
    while True:
        trial = best + ti.Vector([ti.select(moving == k, 1, 0) for k in ti.static(range(4))])
        trial = ti.select(trial == count, 0, trial)
        own = area_of(points, first, trial)
        if own > most + least_gain * most:
            best, most, moving = trial, own, ti.min(moving, 2)
        elif moving == 3:
            break
        else:
            moving = ti.select(moving == 2, 1, 3)
    return best, most


@func
def quadrilateral_at(points: dl.Frame, first: Value, count: Value, anchor: Value) -> Value:
    """One with a given first corner. Of a smaller polygon, corners repeat."""
    corners = (anchor + ti.Vector([0, 1, 2, 3])) % count
    if count > 4:
        corners, _ = widen(points, first, count, corners, area_of(points, first, corners), 0.0)
    return corners


@func
def any_quadrilateral(points: dl.Frame, first: Value, count: Value, least_gain: Value) -> Value:
    """Of more than four corners. Each is tried as the first, and pushes on any others that it reaches."""
    corners = ti.Vector([0, 1, 2, 3])
    best, area = corners, area_of(points, first, corners)
    for anchor in range(count):
        corners[0] = anchor
        is_pushed = True
        for k in ti.static(range(1, 4)):
            is_pushed &= corners[k] == corners[k - 1]
            corners[k] = ti.select(is_pushed, (corners[k] + 1) % count, corners[k])
        corners, wider = widen(points, first, count, corners, area, least_gain)
        best, area = ti.select(wider > area, corners, best), wider
    return best


@func
def corner_of(corners: Value, k: Value) -> Value:
    return ti.select(k < 2, ti.select(k == 0, corners[0], corners[1]), ti.select(k == 2, corners[2], corners[3]))
