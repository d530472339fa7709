"""MuJoCo's `pid` actuator. Its bias has the terms in its length and rate, and this adds those in its setpoints."""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.dynamics.actuators import next_activation
from difflab.simulators.articulated.dynamics.forces import clamped, nearest_setpoint
from difflab.simulators.articulated.spatial import stage


@func
def control_or_zero(now: dl.Frame, control: Value) -> Value:
    return now.control[control] if control >= 0 else 0.0


@stage
def follow_setpoints(now: dl.Frame, next: dl.Frame, p: dl.Frame, pid: int) -> None:
    """It may have two activations: its setpoint, which then changes at a limited rate, and its error's integral."""
    k, slewed, integrated = p.pid_actuator[pid], p.pid_acts[pid, 0], p.pid_acts[pid, 1]
    integral_gain, most_integral, most_rate = p.pid_terms[pid]
    setpoint, period = control_or_zero(now, p.pid_controls[pid, 0]), p.servo_period[k]
    if ti.static(p.has_activations) and slewed >= 0:
        change = nearest_setpoint(setpoint, now.act[slewed], period) - now.act[slewed]
        change = ti.select(most_rate > 0, clamped(change, p.timestep * most_rate * ti.Vector([-1, 1])), change)
        setpoint = now.act[slewed] + change
        now.act_dot[slewed] += change / p.timestep
    setpoint = nearest_setpoint(setpoint, now.length[k], period)
    velocity, forward = control_or_zero(now, p.pid_controls[pid, 1]), control_or_zero(now, p.pid_controls[pid, 2])
    force = forward - p.offset[k, 1] * setpoint - p.offset[k, 2] * velocity
    if ti.static(p.has_activations) and integrated >= 0:
        error, integral = setpoint - now.length[k], now.act[integrated]
        is_wound_up = (most_integral > 0) & (abs(integral) >= most_integral) & (error * integral > 0)
        rate = ti.select(is_wound_up, 0, error)
        now.act_dot[integrated] += rate
        early = next_activation(now, p, integrated, rate)
        force += integral_gain * ti.select(p.act_is_early[integrated], early, integral)
    now.own_force[k, 0] += p.pid_is_enabled[pid] * force
