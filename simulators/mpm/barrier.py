"""Keeps every particle on its own side of every solid, at any speed.

The impulses of `touching.py` stop nearly all. For the rest: a solid is convex, so it lies behind the plane through
its point nearest to the particle, and a particle that stays before that plane can neither enter nor jump it.
The plane moves with the solid. Only places change here, so momentum is kept.

A particle between planes that close is caught, and is squeezed out sideways. Where that cannot be, it stays before
the planes as they would be if the tools stopped, and `bumps.py` holds the tools back.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.mpm import boundaries, geometry, tool_motion

# Distances from a plane, in cells. Each measure that follows another asks for less, so as not to undo it.
MARGIN = 0.05  # far more than rounding
HELD, PINNED = MARGIN / 2, MARGIN / 4
HELD_HALVINGS, RECHECKED_HALVINGS = 1, 3  # of `MARGIN`. As integers, they let both holds share their code.
_SQUEEZES = 4
_RELUCTANCE = 2e-3  # about the square of the narrowest angle out of which one squeeze takes a particle


@dl.stage(check_indices=False)
def place_ahead(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """Where solid k goes with its body's `twist`."""
    centre, axes = p.solid_offset[k], p.solid_turn[k]
    if ti.static(p.has_tools):  # noqa: SIM102
        if p.solid_body[k] < now.tool_x.shape[0]:
            pivot, turn = tool_motion.pose_ahead(now, p, p.solid_body[k])
            centre, axes = geometry.carried(p, k, pivot, turn)
    now.solid_x_ahead[k], now.solid_axes_ahead[k] = centre, axes


@func
def seen_from_solid(now: dl.Frame, p: dl.Frame, i: Value, k: Value) -> Value:
    """The particle's distance at the start; and at the end, the normal, and where it would be if fixed to the solid."""
    own = now.solid_axes[k].transpose() @ (now.x[i] - now.solid_x[k])
    distance, normal = geometry.from_solid(p, k, own)
    carried = now.solid_x_ahead[k] - now.solid_x[k] + (now.solid_axes_ahead[k] - now.solid_axes[k]) @ own
    return distance, now.solid_axes_ahead[k] @ normal, now.x[i] + carried


@func
def trespass(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: Value, k: Value) -> Value:
    """How far the particle has gone past the margin before the plane, and the plane's normal."""
    distance, normal, fixed = seen_from_solid(now, p, i, k)
    return MARGIN / p.cells - abs(distance) - normal.dot(next.x[i] - fixed), normal


@func
def is_pressing(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: Value, k: Value, margin: Value) -> Value:
    """Whether solid k comes within `margin` of a particle that is outside it."""
    distance, normal, fixed = seen_from_solid(now, p, i, k)
    return distance > 0 and distance + normal.dot(next.x[i] - fixed) < margin / p.cells


@func
def travel_of(now: dl.Frame, next: dl.Frame, i: Value) -> Value:
    """At most, relative to any solid."""
    return abs(next.x[i] - now.x[i]).sum() + now.stride


@func
def is_stopped(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: Value) -> Value:
    found = False
    if now.clearance[i] < travel_of(now, next, i) + MARGIN / p.cells:
        for k in range(p.solids):
            depth, _normal = trespass(now, next, p, i, k)
            found |= depth > 0
    return found


@func
def note_in_reach(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: Value) -> None:
    """One solid may deflect a particle into any other that is in reach."""
    for k in range(p.solids):
        if geometry.least_distance(now, p, k, now.x[i]) < travel_of(now, next, i) + 2 * MARGIN / p.cells:
            geometry.note(now, i, k)


@dl.bookkeeping(check_indices=False)
def find_stopped(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    now.is_stopped[i] = ti.cast(is_stopped(now, next, p, i), int)


@dl.bookkeeping(check_indices=False)
def find_crossings(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    if now.is_stopped[i] != 0:
        note_in_reach(now, next, p, i)


@dl.bookkeeping(check_indices=False)
def find_crossings_again(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    """For the substeps in which a tool may not have gone where it was planned to."""
    if is_stopped(now, next, p, i):
        note_in_reach(now, next, p, i)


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
    travel, allowed = next.x[i] - fixed, ti.max(abs(distance) - MARGIN / (p.cells << p.halvings), 0)
    if -normal.dot(travel) > allowed + 1e-12:
        next.x[i] = boundaries.confined(fixed - allowed / normal.dot(travel) * travel, now.x[i], p)


@dl.bookkeeping(check_indices=False)
def find_caught(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """Those that one solid has held back into another. A particle's crossings follow each other."""
    last = -1
    for pair in range(ti.min(now.crossing_count, now.crossing.shape[0])):
        i, is_caught = now.crossing[pair, 0], False
        if i != last:
            for k in range(p.solids):
                is_caught |= is_pressing(now, next, p, i, k, 0.99 * HELD)
        if is_caught:
            geometry.note(now, i, 0)
        last = i


@func
def squeezed(now: dl.Frame, p: dl.Frame, i: Value, x: Value) -> Value:
    """A step of damped least squares from `x`, towards a place before all planes and within the walls."""
    push = boundaries.confined(x, now.x[i], p) - x
    stiffness = ti.Matrix.zero(float, p.dimension, p.dimension)
    for axis in ti.static(range(p.dimension)):
        stiffness[axis, axis] = _RELUCTANCE + ti.select(push[axis] != 0, 1, 0)
    for k in range(p.solids):
        distance, normal, fixed = seen_from_solid(now, p, i, k)
        depth = HELD / p.cells - distance - normal.dot(x - fixed)
        if distance > 0 and depth > 0:
            push, stiffness = push + depth * normal, stiffness + normal.outer_product(normal)
    return x + stiffness.inverse() @ push


@dl.stage(check_indices=False)
def squeeze_out(now: dl.Frame, next: dl.Frame, p: dl.Frame, entry: int) -> None:
    """It then goes as much of that way as leaves it before every plane, if those that approach it stop."""
    i = now.caught[entry, 0]
    x = next.x[i]
    for _ in range(_SQUEEZES):
        x, earlier = squeezed(now, p, i, x), x
        if (x == earlier).all():
            break
    travel, share = boundaries.confined(x, now.x[i], p) - now.x[i], 1.0
    for k in range(p.solids):
        distance, normal, fixed = seen_from_solid(now, p, i, k)
        room = ti.max(abs(distance) - PINNED / p.cells, 0) + ti.max(normal.dot(now.x[i] - fixed), 0)
        if -share * normal.dot(travel) > room + 1e-12:
            share = -room / normal.dot(travel)
    next.x[i] = now.x[i] + share * travel
