"""Springs, dampers, tendons, actuators and the surrounding fluid. Each takes its force τ off the bias, c - τ.

A transmission is a tendon or an actuator. Its length is a weighted sum of coordinates, with an entry for each, or
else that of a path (`paths.py`).
"""

import math

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.articulated.dynamics.tree import centre_of
from difflab.simulators.articulated.spatial import (
    TINY,
    at_point,
    conjugate,
    joined,
    logarithm,
    product,
    quaternion_at,
    quotient,
    stage,
    three,
    wrench_at,
)


@func
def clamped(value: Value, bounds: Value) -> Value:
    """On a bound, as a saturated control is, the value keeps its gradient."""
    return ti.select(value < bounds[0], bounds[0], ti.select(value > bounds[1], bounds[1], value))


@func
def nearest_setpoint(setpoint: Value, length: Value, period: Value) -> Value:
    """Of those that are whole periods apart. A period of 0 is none."""
    return setpoint - period * ti.round(quotient(setpoint - length, period))


@func
def moment_of(now: dl.Frame, p: dl.Frame, entry: Value, has_paths: Static) -> Value:
    """How a transmission's length changes with one dof."""
    if ti.static(has_paths):
        slope = p.entry_slope[entry]
        return p.entry_moment[entry] * ti.select(slope < 0, 1, now.slope[ti.max(slope, 0)])
    else:
        return p.entry_moment[entry]


@stage
def measure(now: dl.Frame, next: dl.Frame, p: dl.Frame, entry: int) -> None:
    k, d = p.entry_transmission[entry], p.entry_dof[entry]
    now.length[k] += p.entry_length[entry] * now.displacement[d]
    now.rate[k] += moment_of(now, p, entry, p.has_paths) * now.v[d]


@func
def cable_pull(spring: Value, damper: Value) -> Value:
    """A cable's damper takes at most all of its spring's force, or adds twice that. Also returns the slope in it."""
    pull, slope = 0.0, 0.0
    if spring > TINY**0.5:
        most = ti.select(damper > 0, 2, 1) * spring
        share = most * ti.rsqrt(most * most + damper * damper)
        pull, slope = spring + share * damper, share * share * share
    return pull, slope


@func
def stretch_of(now: dl.Frame, p: dl.Frame, tendon: Value) -> Value:
    beyond = now.length[p.actuators + tendon] - p.tendon_slack[tendon]
    return ti.select(beyond[1] >= 0, beyond[1], ti.select(beyond[0] < 0, beyond[0], 0))


@stage
def stretch_tendon(now: dl.Frame, next: dl.Frame, p: dl.Frame, tendon: int) -> None:
    """Tendons follow the actuators. A `resistance` is how fast the force falls as the rate grows."""
    k, stretch = p.actuators + tendon, stretch_of(now, p, tendon)
    spring, damping = p.tendon_stiffness[tendon] * stretch, p.tendon_damping[tendon]
    pull = spring + damping * now.rate[k]
    if ti.static(p.has_paths):  # noqa: SIM102
        if p.is_cable[tendon]:
            pull, slope = cable_pull(spring, damping * now.rate[k])
            damping *= slope
    now.tension[k], now.resistance[k] = -pull, p.is_implicit[k] * damping


@stage
def actuate(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """force = gain drive + bias, where gain and bias are affine in the length and its rate, and an `own_force`."""
    factors = p.offset[k]
    if ti.static(p.has_drives):
        factors += nearest_setpoint(now.drive[k], now.length[k], p.servo_period[k]) * p.gain[k]
    else:
        factors += clamped(p.action[k], p.control_range[k]) * p.gain[k]
    force, bounds = factors[0] + factors[1] * now.length[k] + factors[2] * now.rate[k], p.force_range[k]
    if ti.static(p.has_drives):
        force, factors[2] = force + now.own_force[k, 0], factors[2] + now.own_force[k, 1]
    now.tension[k] = clamped(force, bounds)
    now.resistance[k] = ti.select((force > bounds[0]) & (force < bounds[1]), -p.is_implicit[k] * factors[2], 0)


@stage
def transmit(now: dl.Frame, next: dl.Frame, p: dl.Frame, entry: int) -> None:
    """Actuators' forces go in column 0, since a joint may limit their sum."""
    k = p.entry_transmission[entry]
    now.applied[p.entry_dof[entry], int(k >= p.actuators)] += moment_of(now, p, entry, p.has_paths) * now.tension[k]


@stage
def lift_body(now: dl.Frame, next: dl.Frame, p: dl.Frame, body: int) -> None:
    """Gravity compensation."""
    arm, _ = centre_of(now, p, body)
    now.lift[p.body_dof[body]] += wrench_at(arm, p.body_lift[body], 0 * arm)


@stage
def project_lift(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """From the leaves inward. A joint may count it among its actuators' forces."""
    d = now.v.shape[0] - 1 - k
    total = now.lift[d]
    now.applied[d] += now.axis[d].dot(total) * p.dof_lift_shares[d]
    now.lift[p.dof_parent[d]] += total


@stage
def push_dof(now: dl.Frame, next: dl.Frame, p: dl.Frame, d: int) -> None:
    passive = p.dof_stiffness[d] * (p.dof_rest[d] - now.displacement[d]) - p.dof_damping[d] * now.v[d]
    now.bias[d] -= passive + clamped(now.applied[d, 0], p.dof_force_range[d]) + now.applied[d, 1]


@stage
def pull_quaternion(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """The spring of a ball joint, or that of a free joint's rotation."""
    turn = logarithm(product(conjugate(p.quaternion_rest[k]), quaternion_at(now.q, p.quaternion_qpos[k])))
    for axis in ti.static(range(3)):
        now.bias[p.quaternion_dof[k] + axis] += p.quaternion_stiffness[k] * turn[axis]


@func
def in_body(motion: Value, arm: Value, axes: Value) -> Value:
    """At a body's centre of mass, along its principal axes."""
    return joined(axes.transpose() @ three(motion, 0), axes.transpose() @ at_point(motion, arm))


@func
def from_body(wrench: Value, arm: Value, axes: Value) -> Value:
    return wrench_at(arm, axes @ three(wrench, 3), axes @ three(wrench, 0))


@stage
def drag_body(now: dl.Frame, next: dl.Frame, p: dl.Frame, body: int) -> None:
    """The fluid meets a box of the body's inertia, with half-sides r: Stokes's drag, and drag in the speed squared."""
    arm, axes = centre_of(now, p, body)
    r, d = p.body_box[body], p.body_dof[body]
    s, t, mean = ti.Vector([r[1], r[2], r[0]]), ti.Vector([r[2], r[0], r[1]]), r.sum() / 3
    viscous = math.pi * p.viscosity * mean * ti.Vector([8 * mean**2] * 3 + [6.0] * 3)
    speed = in_body(now.velocity[d] - joined(0 * arm, p.wind[:]), arm, axes)
    quadratic = p.density * joined(r * (s**4 + t**4) / 2, 2 * s * t) * abs(speed)
    now.bias_wrench[d] += from_body((viscous + quadratic) * speed, arm, axes)
    now.drag[body] = viscous + 2 * quadratic
