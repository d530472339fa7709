"""Keeps every particle on its own side of every solid, at any speed.

The impulses of `touching.py` stop nearly all. For the rest: a solid is convex, so it lies behind the plane through
its point nearest to the particle, and a particle that stays before that plane can neither enter nor jump it.
The plane moves with the solid. Only places change here, so momentum is kept.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.mpm import boundaries, geometry

_MARGIN = 0.05  # in cells: far more than rounding


@dl.stage(check_indices=False)
def place_ahead(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    now.solid_x_ahead[k], now.solid_axes_ahead[k] = geometry.placed(next, p, k)


@func
def seen_from_solid(now: dl.Frame, p: dl.Frame, i: Value, k: Value) -> Value:
    """The particle's distance at the start; and at the end, the normal, and where it would be if fixed to the solid."""
    own = now.solid_axes[k].transpose() @ (now.x[i] - now.solid_x[k])
    distance, normal = geometry.from_solid(p, k, own)
    carried = now.solid_x_ahead[k] - now.solid_x[k] + (now.solid_axes_ahead[k] - now.solid_axes[k]) @ own
    return abs(distance), now.solid_axes_ahead[k] @ normal, now.x[i] + carried


@func
def trespass(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: Value, k: Value) -> Value:
    """How far the particle has gone past the margin before the plane, and the plane's normal."""
    distance, normal, fixed = seen_from_solid(now, p, i, k)
    return _MARGIN / p.cells - distance - normal.dot(next.x[i] - fixed), normal


@func
def travel_of(now: dl.Frame, next: dl.Frame, i: Value) -> Value:
    """At most, relative to any solid."""
    return abs(next.x[i] - now.x[i]).sum() + now.stride


@dl.bookkeeping(check_indices=False)
def find_stopped(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    is_stopped = False
    if now.clearance[i] < travel_of(now, next, i) + _MARGIN / p.cells:
        for k in range(p.solids):
            depth, _normal = trespass(now, next, p, i, k)
            is_stopped |= depth > 0
    now.is_stopped[i] = ti.cast(is_stopped, int)


@dl.bookkeeping(check_indices=False)
def find_crossings(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    """One solid may deflect a particle into any other that is in reach."""
    if now.is_stopped[i] != 0:
        for k in range(p.solids):
            if geometry.least_distance(now, p, k, now.x[i]) < travel_of(now, next, i) + 2 * _MARGIN / p.cells:
                geometry.note(now, i, k)


@dl.stage(check_indices=False)
def deflect(now: dl.Frame, next: dl.Frame, p: dl.Frame, pair: int) -> None:
    """Slide along the plane, a margin before it."""
    i = now.crossing[pair, 0]
    depth, normal = trespass(now, next, p, i, now.crossing[pair, 1])
    if depth > 0:
        next.x[i] = boundaries.confined(next.x[i] + depth * normal, now.x[i], p)


@dl.stage(check_indices=False)
def hold_back(now: dl.Frame, next: dl.Frame, p: dl.Frame, pair: int) -> None:
    """In a sharp corner, one plane deflects into another. Going only part of the way is then safe for both."""
    i, k = now.crossing[pair, 0], now.crossing[pair, 1]
    distance, normal, fixed = seen_from_solid(now, p, i, k)
    travel, allowed = next.x[i] - fixed, ti.max(distance - _MARGIN / 2 / p.cells, 0)
    if -normal.dot(travel) > allowed + 1e-12:
        next.x[i] = boundaries.confined(fixed - allowed / normal.dot(travel) * travel, now.x[i], p)
