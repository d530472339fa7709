"""A step of billiards, given its impacts, which obey Newton's law of restitution.

A ball's path through a step is a chain of legs. A leg is a parabola, (x, v, acceleration, start time) in seven
numbers, and each impact ends two legs and starts two. `events.py` finds which balls meet and roughly when; the
stages here replay those impacts in order, which is where the gradient comes from.

The four walls are bodies after the balls: still, infinitely heavy, with their place as their radius.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.contact import direction, fly

WALLS = 4
FIRST, SECOND, FIRST_LEG, SECOND_LEG, IS_TIMED, BOUNCES = EVENT = range(6)
_LIFTING = 8  # in steps of the forces on a ball: a weaker knock leaves it on its support, or piles would jitter


@func
def at(leg: Value, t: Value) -> Value:
    return fly(leg[0:2], leg[2:4], leg[4:6], t - leg[6])


@func
def meeting(first: Value, second: Value, t: Value, p: dl.Frame, i: Value, j: Value) -> Value:
    """The normal from body j to ball i at time t, and the gap, speed and pull along it."""
    x_first, v_first = at(first, t)
    x_second, v_second = at(second, t)
    apart, distance = direction(x_first - x_second)
    wall = j - (p.radius.shape[0] - WALLS)
    inward = ti.select(wall < 2, 1.0, -1.0) * ti.Vector([1 - (wall & 1), wall & 1])
    normal = ti.select(wall >= 0, inward, ti.select(distance > 0, apart, ti.Vector([1.0, 0.0])))
    gap = normal.dot(x_first - x_second) - p.radius[i] - p.radius[j]
    return normal, gap, normal.dot(v_first - v_second), normal.dot(first[4:6] - second[4:6])


@func
def _newton_step(first: Value, second: Value, t: Value, event: Value, p: dl.Frame) -> Value:
    _, miss, rate, _ = meeting(first, second, t, p, event[FIRST], event[SECOND])
    return -ti.select(event[IS_TIMED], miss, 0) / ti.select(event[IS_TIMED], rate, 1)


@func
def _shortfall(value: Value, pull: Value) -> Value:
    """What a gap or speed lacks of 0. Pressed together, bodies lose a slight excess too, so 0 is then no kink."""
    return ti.select((pull < 0) & (value == 0), -value, ti.max(-value, 0))


@func
def impact(first: Value, second: Value, event: Value, delay: Value, now: dl.Frame, p: dl.Frame) -> Value:
    """The legs that follow two legs whose bodies touch `delay` after the later one began."""
    i, j = event[FIRST], event[SECOND]
    found = ti.max(first[6], second[6]) + delay
    # A Newton step from the root moves nothing, but has the root's derivative. Two have its second too.
    t = found + _newton_step(first, second, found, event, p)
    t += dl.second_order_term(_newton_step(first, second, t, event, p))
    normal, gap, speed, pull = meeting(first, second, t, p, i, j)
    shift = ti.select(event[IS_TIMED], 0, _shortfall(gap, pull))
    impulse = (1 + ti.select(event[BOUNCES], p.restitution, 0)) * _shortfall(speed, pull)
    # A resting contact bears its load for the rest of the step.
    support = ti.select(event[BOUNCES], 0, ti.max(-pull, 0))
    change = ti.Vector([shift, impulse, support]).outer_product(normal) / (p.inverse_mass[i] + p.inverse_mass[j])
    return (
        _changed(first, t, p.inverse_mass[i] * change, now.legs[i][4:6], event[BOUNCES], p.dt),
        _changed(second, t, -p.inverse_mass[j] * change, now.legs[j][4:6], event[BOUNCES], p.dt),
    )


@func
def _changed(leg: Value, t: Value, by: Value, free: Value, bounces: Value, dt: Value) -> Value:
    """A ball that is knocked off its support falls with its `free` acceleration again, or it would gain energy."""
    x, v = at(leg, t)
    support = leg[4:6] - free
    is_lifted = by[1, :].dot(support) > _LIFTING * dt * ti.max(support.norm_sqr(), free.norm_sqr())
    falling = ti.select(is_lifted & bounces, free, leg[4:6]) + by[2, :]
    return ti.Vector([x.x + by[0, 0], x.y + by[0, 1], v.x + by[1, 0], v.y + by[1, 1], falling.x, falling.y, t])


@dl.stage(check_indices=False)
def set_out(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    x, v = now.x[i], now.v[i]
    acceleration = p.gravity[:] + p.inverse_mass[i] * ti.Vector([p.action[2 * i], p.action[2 * i + 1]])
    now.legs[i] = ti.Vector([x.x, x.y, v.x, v.y, acceleration.x, acceleration.y, 0])


@dl.stage(check_indices=False, check_order=False)  # each impact writes legs of its own
def collide(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    event, new = now.events[k], p.radius.shape[0] + 2 * k
    now.legs[new], now.legs[new + 1] = impact(
        now.legs[event[FIRST_LEG]], now.legs[event[SECOND_LEG]], event, now.delays[k], now, p
    )


@dl.stage(check_indices=False)
def arrive(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    next.x[i], next.v[i] = at(now.legs[now.latest[i]], p.dt)
