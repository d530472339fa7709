"""The secants of a constraint's force, from the last substep to this one.

That force is D(g) φ(z), for its gap g and its miss z = J a + b J v + k(g) g. Its `travel` is the change of g.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.dynamics.softness import SLIDING, raised, response
from difflab.simulators.articulated.spatial import TINY, change_of, quotient

_LEAST_TRAVEL = 0.003  # of solimp's width. Below that a secant is the slope, but for its rounding.
_LEAST_TURN = 0.01  # the same for the change of a sliding contact's miss, over that miss
# For `clearness`, and tuned on half of `benchmarks.impacts`. The first is a share of a lift, and the others substeps.
_FASTEST_HOP, _SHORTEST_FLIGHT, _GRAZING = 0.8, 2.0, 0.1


@func
def impedance_slope(softness: Value, gap: Value) -> Value:
    """Of d(g), where g is negative."""
    _, _, least, most, width, middle, power = softness
    x, slope = -gap / width, 0.0
    if (x > 0) & (x < 1):
        slope = power * raised(ti.select(x <= middle, x / middle, (1 - x) / (1 - middle)), power - 1)
    return slope * (least - most) / width


@func
def is_moving(softness: Value, gap: Value, travel: Value) -> Value:
    return (gap >= travel) | (abs(travel) > _LEAST_TRAVEL * softness[4])


@func
def gap_remainders(softness: Value, invweight: Value, gap: Value, travel: Value) -> Value:
    """What the slopes to the gap leave of the force's change.

    That is the sum of the last force, of the present one, and of -df/dz along the normal, each times an entry of this.
    """
    k, _, stiffness = response(softness, gap, invweight)
    last_k, _, last_stiffness = response(softness, gap - travel, invweight)
    factors = ti.Vector([0.0, 0.0, 0.0])
    if is_moving(softness, gap, travel):
        rise = impedance_slope(softness, gap) * travel
        factors[0] = 1 - ti.select(gap < travel, last_stiffness / stiffness, 0)
        factors[1] = -rise * (1 + stiffness * invweight) ** 2 / (stiffness * invweight)
        factors[2] = softness[0] * rise * gap + (last_k - k) * (gap - travel)
    return factors


@func
def timing(p: dl.Frame, softness: Value, gap: Value, travel: Value, speedup: Value) -> Value:
    """How many substeps sooner the gap passes where D rises, for a change of the gap and for one of its rate.

    `speedup` is how much that rate has grown since the last substep.
    """
    _, _, least, most, width, middle, _ = softness
    since = p.dt * ti.math.clamp(quotient(gap + width * middle * (1 - least / most), travel), 0, 1)
    since = ti.select(2 * abs(since * speedup) < abs(travel), since, 0)
    return quotient(1.0, travel - since * speedup) * ti.Vector([1.0, -since])


@func
def softness_changes(softness: Value, gap: Value) -> Value:
    """Zero, with the derivatives to `softness` of what a miss gains for each unit of its gap, and of its rate."""
    k, b, stiffness = response(softness, dl.detach(gap), 1.0)
    impedance = stiffness / (1 + stiffness)
    return change_of(impedance * ti.Vector([k, b])) / dl.detach(impedance)


@func
def lag(p: dl.Frame, gap: Value, travel: Value, speedup: Value, idle: Value) -> Value:
    """What the gap and its rate lack of their means over the last substep, while the constraint pushed.

    Slopes to the softness are taken there, since they must lag as the secants do, or stiffness would seem to damp.
    It was `idle` for this share at the substep's end, or for minus that at its start.
    """
    present, begins = ti.Vector([gap, travel / p.dt]), gap >= travel
    share = ti.select(begins, quotient(gap, travel), 1)
    back = ti.select(begins, share, 1 + ti.math.clamp(idle, -1, 1)) / 2
    return share * (present - back * ti.Vector([travel, speedup])) - present


@func
def idle_share(miss: Value, last: Value, force: Value, last_force: Value, retreat: Value) -> Value:
    """For `lag`. A miss changes as its reference acceleration does, but for the constraint's own answer."""
    return quotient(ti.select(force > 0, 0, miss) - ti.select(last_force > 0, 0, last), abs(retreat - last + miss))


@func
def lead(p: dl.Frame, softness: Value, gap: Value, travel: Value, ahead: Value, pressure: Value) -> Value:
    """The same for the part of the next substep in which a parting constraint pushes, as a shift of its next gap.

    `pressure` is minus the miss that it would have if it did not push.
    """
    k, b, _ = response(softness, gap, 1.0)
    change = ti.Vector([ahead, (ahead - travel) / p.dt])
    relief = ti.max(change.dot(ti.Vector([k, b])), quotient(pressure * ahead, -gap))
    return quotient(ahead, relief) * (ti.Vector([gap, travel / p.dt]) + quotient(pressure, relief) / 2 * change)


@func
def parting(p: dl.Frame, gap: Value, travel: Value, acceleration: Value) -> Value:
    """The next travel, if that opens the gap. Otherwise 0."""
    ahead = travel + p.dt * p.dt * acceleration
    return ti.select(gap + ahead >= 0, ahead, 0)


@func
def ramp(value: Value, least: Value) -> Value:
    """From 0 at `least` to 1 at twice that."""
    return ti.math.clamp(value / (least + TINY) - 1, 0, 1)


@func
def lift_of(softness: Value, normal_miss: Value) -> Value:
    """The speed at which a sliding contact throws its sides apart: about its slip times its friction."""
    return quotient(ti.max(normal_miss, 0), softness[1])


@func
def clearness(p: dl.Frame, travel: Value, pace: Value, lift: Value, free: Value) -> Value:
    """1 where a constraint begins or ends in an impact, and 0 where it only chatters, as a sliding contact does.

    Chatter is chaotic, so secants through it grow without bound, whereas the exact derivative is near the trend.
    It is chatter if it is slower than sliding's `lift`, or if the `free` acceleration would soon turn its travel round.
    But it is part of an impact if that sets the `pace` of its island.
    """
    falling = p.dt * p.dt * ti.max(-free, 0)
    least = _FASTEST_HOP * p.dt * lift + _SHORTEST_FLIGHT * falling
    return ramp(ti.max(abs(travel), pace), least) * ramp(abs(travel), _GRAZING * falling)


@func
def pushing_share(miss: Value, last: Value) -> Value:
    """Of the way between two misses of a row that can only push."""
    is_crossing = (miss < 0) != (last < 0)
    share = -ti.min(miss, last) / ti.select(is_crossing, abs(miss - last), 1)
    return ti.select(is_crossing, share, ti.select(miss < 0, 1.0, 0.0))


@func
def pyramid_secant(miss: Value, last: Value, friction: Value, dimension: Value) -> Value:
    """The mean of the slope -dφ/dz between two misses."""
    secant, normal = ti.Matrix.zero(float, miss.n, miss.n), ti.Vector.unit(miss.n, 0, float)
    for k in ti.static(range(1, miss.n)):
        for sign in ti.static((-1, 1)):
            edge = normal + sign * friction[k] * ti.Vector.unit(miss.n, k, float)
            share = ti.select(k < ti.max(dimension, 2), pushing_share(edge.dot(miss), edge.dot(last)), 0)
            secant += share * edge.outer_product(edge)
    return secant


@func
def rank_one(change: Value, step: Value) -> Value:
    """The symmetric matrix that takes `step` to `change`, unless they are at right angles."""
    work = change.dot(step)
    is_sound = work > 1e-5 * change.norm() * step.norm() + TINY
    return ti.select(is_sound, 1 / ti.select(is_sound, work, 1), 0) * change.outer_product(change)


@func
def cone_secant(slope: Value, miss: Value, last: Value, fall: Value, zone: Value, last_zone: Value) -> Value:
    """The slope, with the BFGS update by which the force has this `fall` between two misses. It stays positive."""
    step, secant = miss - last, slope
    if (zone != last_zone) | ((zone == SLIDING) & (step.norm_sqr() > _LEAST_TURN**2 * miss.norm_sqr())):
        secant += rank_one(fall, step) - rank_one(slope @ step, step)
    return secant
