"""Springs, dashpots and drag kick each point's velocity; the point then flies under gravity and meets the ground.

Each spring is a Kelvin-Voigt element: Hooke's law beside a dashpot. As in the DiffTaichi paper, an action changes
its rest length. The ground has Newton's restitution and Coulomb's friction.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.contact import REWIND, direction, fly, rebounds, time_of_impact


@func
def tension(span: Value, rate: Value, p: dl.Frame, k: Value) -> Value:
    """The force with which spring k pulls its second end toward its first, `span` away and leaving at `rate`."""
    squared = span.norm_sqr()
    inverse = ti.rsqrt(ti.select(squared > 0, squared, 1))  # `direction` divides, which is most of a spring's time
    along, length = inverse * span, inverse * squared
    rest_length = p.rest_length[k] * (1 + p.actuation[k] * p.action[k])
    drag = p.dashpot[k] * rate.dot(along) if ti.static(p.has_dashpots) else 0
    return (p.stiffness[k] * (length - rest_length) + drag) * along


@dl.stage(check_indices=False)
def pull(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    a, b = p.springs[k, 0], p.springs[k, 1]
    force = tension(now.x[a] - now.x[b], now.v[a] - now.v[b], p, k)
    now.force[a] -= force
    now.force[b] += force


@dl.stage(check_indices=False)
def move(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    x, gravity = now.x[i], p.gravity[:]
    own = p.retained * now.v[i]
    v = own + p.dt * p.inverse_mass[i] * now.force[i]
    if ti.static(not p.has_ground):  # noqa: SIM114
        next.x[i], next.v[i] = fly(x, v, gravity, p.dt)
    elif is_airborne(x.y, v.y, gravity.y, p):
        next.x[i], next.v[i] = fly(x, v, gravity, p.dt)
    elif is_planted(x, v, own, gravity, p):
        up = ti.Vector.unit(v.n, 1)
        next.x[i] = (1 - up) * x + p.ground * up
    else:
        meet_ground(x, v, own, gravity, next, p, i)


@func
def is_airborne(height: Value, speed: Value, gravity: Value, p: dl.Frame) -> Value:
    """Whether a point is too high to reach the ground in this step, or rises throughout it."""
    fall = p.dt * ti.min(gravity, 0)
    is_high = height + p.dt * (ti.min(speed, 0) + fall / 2) > p.ground
    return is_high | ((height >= p.ground) & (speed + fall >= 0))


@func
def is_pressed(gap: Value, v: Value, own: Value, gravity: Value, p: dl.Frame) -> Value:
    """A point that lay on the ground is only pressed by its springs, and must not bounce from that."""
    last_speed = v.y + p.dt * gravity.y
    return (own.y >= 0) & (last_speed < 0) & (gap <= -1e-3 * p.dt * last_speed)


@func
def is_planted(x: Value, v: Value, own: Value, gravity: Value, p: dl.Frame) -> Value:
    """Whether it was at rest, and friction holds it. That is the commonest case of `meet_ground`, and the simplest."""
    level, last_velocity = 1 - ti.Vector.unit(v.n, 1), v + p.dt * gravity
    is_held = (level * last_velocity).norm_sqr() < (p.friction * last_velocity.y) ** 2
    return is_pressed(x.y - p.ground, v, own, gravity, p) & is_held & ((level * own).norm_sqr() == 0)


@func
def meet_ground(start: Value, v: Value, own: Value, gravity: Value, next: dl.Frame, p: dl.Frame, i: Value) -> None:
    """One step of a point that is near the ground. `own` is its velocity before the kick."""
    up = ti.Vector.unit(v.n, 1)
    gap = start.y - p.ground
    stays = is_pressed(gap, v, own, gravity, p)
    lift = ti.select(stays | (gap < REWIND * p.dt * ti.min(v.y, 0)), -gap, 0)
    t = ti.select(stays, 0, time_of_impact(gap + lift, v.y, gravity.y, 2 * p.dt))
    x, arriving = fly(start + lift * up, v, gravity, ti.min(t, p.dt))
    left, level = p.dt - t, 1 - up
    on_ground = level * x + p.ground * up
    if t > p.dt:
        next.x[i], next.v[i] = x, arriving
    elif not stays and rebounds(arriving.y, gravity.y, p.restitution, p.dt):
        sliding = slowed(level * arriving, -p.friction * (1 + p.restitution) * arriving.y)
        next.x[i], next.v[i] = fly(on_ground, sliding - p.restitution * arriving.y * up, gravity, left)
    else:
        # The speed that friction can take: at once, from the landing, and over the time left, from the weight.
        by_landing, by_weight = -p.friction * arriving.y, -p.friction * gravity.y * left
        heading, speed = direction(level * (arriving + left * gravity))
        if speed >= by_landing + by_weight:
            mean_velocity = level * (arriving + left / 2 * gravity) - (by_landing + by_weight / 2) * heading
            next.x[i] = on_ground + left * mean_velocity
            next.v[i] = level * (arriving + left * gravity) - (by_landing + by_weight) * heading
        else:
            # It stops within the step. A kick that friction can hold must not make it creep.
            skid = slowed(level * ti.select(stays, own, arriving), ti.max(by_landing, 0))
            skid_time = left * dl.norm(skid) / (dl.norm(skid) + (by_landing + by_weight - speed))
            next.x[i] = on_ground + skid_time / 2 * skid


@func
def slowed(velocity: Value, loss: Value) -> Value:
    heading, speed = direction(velocity)
    return ti.select(speed >= loss, velocity - loss * heading, 0)
