"""MuJoCo's muscle: force = -peak (activation FL(L) FV(V) + FP(L)), for a scaled length L and rate V.

The curves are those of "Muscles" in MuJoCo's documentation, each pieced together from parabolas.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.dynamics.forces import clamped
from difflab.simulators.articulated.spatial import stage

LEAST = 1e-15  # MuJoCo's bound on a divisor


@func
def activation_rate(control: Value, act: Value, times: Value) -> Value:
    """`times` has the time constants of rising and falling, and the width over which one gives way to the other."""
    rising, falling, width = times
    excess = clamped(control, ti.Vector([0.0, 1.0])) - act
    level = 0.5 + 1.5 * ti.math.clamp(act, 0, 1)  # a muscle at rest is on this kink, and gets the mean slope
    share = ti.select(excess > 0, 1.0, 0.0)
    if 2 * abs(excess) < width:
        x = excess / width + 0.5
        share = x * x * x * (10 + x * (6 * x - 15))
    return excess / (share * rising * level + (1 - share) * falling / level)


@func
def force_length(length: Value, shortest: Value, longest: Value) -> Value:
    """A bump, which is 1 at a length of 1."""
    reach = ti.select(length <= 1, 1 - shortest, longest - 1)
    force = 0.0
    if abs(length - 1) < reach:
        x = abs(length - 1) / reach
        force = ti.select(x < 0.5, 1 - 2 * x * x, 2 * (1 - x) * (1 - x))
    return force


@func
def force_velocity(rate: Value, most: Value) -> Value:
    """It rises from 0 at a rate of -1 to `most`. Also returns its slope."""
    force, slope, surplus = most, 0.0, most - 1
    if rate <= 0:
        x = ti.select(rate > -1, rate + 1, 0)
        force, slope = x * x, 2 * x
    elif rate < surplus:
        x = 1 - rate / surplus
        force, slope = most - surplus * x * x, 2 * x
    return force, slope


@func
def passive_force(length: Value, longest: Value) -> Value:
    """A parabola from a length of 1, and then a line."""
    force = 0.0
    if length > 1:
        x = (length - 1) / ti.max((longest - 1) / 2, LEAST)
        force = ti.select(x <= 1, x * x / 2, x - 0.5)
    return force


@stage
def contract_muscle(now: dl.Frame, next: dl.Frame, p: dl.Frame, muscle: int) -> None:
    """Its force, and how that grows with the rate. The active and the passive part have their own parameters."""
    k = p.muscle_actuator[muscle]
    peak, offset, scale, shortest, longest, rate_scale, most = p.muscle_active[muscle]
    passive_peak, passive_offset, passive_scale, passive_longest = p.muscle_passive[muscle]
    active = peak * now.drive[k] * force_length(offset + scale * now.length[k], shortest, longest)
    passive = passive_peak * passive_force(passive_offset + passive_scale * now.length[k], passive_longest)
    factor, slope = force_velocity(rate_scale * now.rate[k], most)
    now.own_force[k] += ti.Vector([-active * factor - passive, -active * slope * rate_scale])
