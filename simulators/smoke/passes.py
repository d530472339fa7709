"""One pass, which carries the smoke by overlaps of intervals, so that none is lost or made.

A cell takes the smoke of its row from between the places where its left and right faces were. It spreads that evenly
down its column, between the places to which its top and bottom faces go. Both kinds of interval tile the grid. Where
the flow has no divergence a cell's two are equally long, so an even density stays even.

A pass reads the grid that starts at the row `source` of `now.grids`, or if that is negative, the substep's first smoke.
"""

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.smoke.remap import at_ends, interval, length, overlaps, read_three, spread
from difflab.simulators.smoke.sampling import read, read_beside


@func
def face_speeds(velocity: dl.Frame, axis: Static, i: Value, j: Value, p: dl.Frame) -> Value:
    """On a cell's lower and upper face."""
    return ti.Vector([read(velocity, axis, i, j, p), read_beside(velocity, axis, i, j, (1 - axis, axis), p)])


@func
def intervals(velocity: dl.Frame, duration: Value, i: Value, j: Value, p: dl.Frame) -> Value:
    """Where in its row a cell's smoke comes from, and where in its column it goes."""
    down, back = duration * face_speeds(velocity, 0, i, j, p), -duration * face_speeds(velocity, 1, i, j, p)
    return interval(back[0], back[1]), interval(down[0], down[1])


@func
def smoke_before(now: dl.Frame, source: Value, i: Value, j: Value, origin: Value, p: dl.Frame) -> Value:
    """The three densities that a cell reads."""
    values = ti.Vector([0.0, 0.0, 0.0])
    if source < 0:
        values = read_three(now.density, 0, 1, i, j, origin, p)
    else:
        values = read_three(now.grids, source, 1, i, j, origin, p)
    return values


@func
def carry_cell(
    now: dl.Frame,
    next: dl.Frame,
    p: dl.Frame,
    source: Value,
    duration: Value,
    i: Value,
    j: Value,
    result: dl.Frame,
    top: Value,
) -> None:
    origin, destination = intervals(next.velocity, duration, i, j, p)
    mass = overlaps(origin).dot(smoke_before(now, source, i, j, origin, p))
    spread(result, top, 0, i, j, destination, p, mass / length(destination))


@func
def carry_cell_adjoint(
    now: dl.Frame,
    next: dl.Frame,
    p: dl.Frame,
    source: Value,
    duration: Value,
    i: Value,
    j: Value,
    by_result: dl.Frame,
    top: Value,
) -> Value:
    """The cell's origin, and the gradients of the mass in it, and of its faces' shifts down and across."""
    origin, destination = intervals(next.velocity, duration, i, j, p)
    smoke, seeds = smoke_before(now, source, i, j, origin, p), read_three(by_result, top, 0, i, j, destination, p)
    share = 1 / length(destination)
    by_mass, density = share * overlaps(destination).dot(seeds), share * overlaps(origin).dot(smoke)
    outward = ti.Vector([-1.0, 1.0])
    by_down = outward * density * (at_ends(seeds, destination) - by_mass)
    return origin, by_mass, by_down, -outward * by_mass * at_ends(smoke, origin)
