"""Carries the density by fluxes through the faces, so that its sum is kept. It makes no new highs or lows.

A face takes the value that its upwind cell's limited slope gives there (van Leer's MUSCL). Such a step is bounded
while a cell loses at most 0.59 of its fluid. Four of a third of a substep, mixed 3 to 1 with the start, are of second
order (Spiteri and Ruuth, 2002), and so allow a Courant number of 1.77.
"""

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.fluid.grid import stride

PASSES, LAST_SHARE = 4, 0.75
MOST_COURANT = 1.5  # which the momentum's Runge-Kutta steps bear too, with any viscosity that is allowed


@func
def half_slope(now: dl.Frame, i: Value, step: Value) -> Value:
    """The central slope, fading smoothly to none where the two sides disagree. It is at most 1.36 times the lesser.

    A difference that is flat has no slope either, which leaves an even density with a derivative.
    """
    below, above = now.old.flat[i] - now.old.flat[i - step], now.old.flat[i + step] - now.old.flat[i]
    a, b = now.per_density * below, now.per_density * above
    agreement = ti.max(2 * a * b, 0) / (a**2 + b**2 + now.flat_square)
    return (below + above) / 4 * agreement**2 * (3 - 2 * agreement)


@func
def flux(speed: Value, below: Value, above: Value) -> Value:
    """Upwind. At rest its derivative is the mean of both sides."""
    return (speed * (below + above) - abs(speed) * (above - below)) / 2


@func
def gain(now: dl.Frame, p: dl.Frame, axis: Static, i: Value) -> Value:
    step, own = stride(p, axis), now.old.flat[i]
    half = half_slope(now, i, step)
    below = now.old.flat[i - step] + half_slope(now, i - step, step)
    above = now.old.flat[i + step] - half_slope(now, i + step, step)
    return flux(now.flow_2[axis, i], below, own - half) - flux(now.flow_2[axis, i + step], own + half, above)


@dl.stage(check_indices=False)
def carry(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    i = p.start + k
    rate = p.source[i]
    for axis in ti.static(range(p.dimension)):
        rate += gain(now, p, axis, i)
    now.new.flat[i] = ti.select(p.is_cell[i], now.old.flat[i] + p.dt / (PASSES - 1) * rate, 0)


@dl.bookkeeping(check_indices=False)
def check_speed(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    i, outflow = p.start + k, 0.0
    for axis in ti.static(range(p.dimension)):
        outflow += ti.max(now.flow_2[axis, i + stride(p, axis)], 0) - ti.min(now.flow_2[axis, i], 0)
    if (p.is_cell[i] != 0) & (p.dt * outflow > MOST_COURANT):
        now.is_too_fast = 1
