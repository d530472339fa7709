"""From an action to what each actuator's gain multiplies, its `drive`: through a delay, a range and an activation.

A row of `ctrl_history` has a control's earlier values, the latest first.
"""

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.articulated.dynamics.forces import clamped, nearest_setpoint
from difflab.simulators.articulated.dynamics.muscles import activation_rate
from difflab.simulators.articulated.spatial import stage


@func
def given_control(p: dl.Frame, k: Value, has_control: Static) -> Value:
    return p.action[p.first + k] if ti.static(has_control) else 0.0


@stage
def read_control(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    now.control[k] = clamped(given_control(p, k, p.has_control), p.control_range[k])


@stage
def read_delayed_control(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """A weighted sum of the present control and the earlier ones, `p.moment` half timesteps into the substep."""
    control = p.delay_weights[p.moment, k, 0] * given_control(p, k, p.has_control)
    for age in range(now.ctrl_history.shape[1]):
        control += p.delay_weights[p.moment, k, age + 1] * now.ctrl_history[k, age]
    now.control[k] = clamped(control, p.control_range[k])


@stage
def record_control(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    next.ctrl_history[k, 0] = given_control(p, k, p.has_control)
    for age in range(1, now.ctrl_history.shape[1]):
        next.ctrl_history[k, age] = now.ctrl_history[k, age - 1]


@func
def next_activation(now: dl.Frame, p: dl.Frame, a: Value, rate: Value) -> Value:
    """An exact filter has a shorter `act_timestep` than the others, and a disabled actuator none."""
    return clamped(now.act[a] + p.act_timestep[a] * rate, p.act_range[a])


@stage
def activate(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    a, drive = p.actuator_act[k], now.control[p.actuator_control[k]]
    if ti.static(p.has_activations) and a >= 0:
        act, times = now.act[a], p.act_times[a]
        rate = ti.select(p.act_is_filter[a], (nearest_setpoint(drive, act, p.servo_period[k]) - act) / times[0], drive)
        if p.act_is_muscle[a]:
            rate = activation_rate(drive, act, times)
        now.act_dot[a] += rate
        drive = ti.select(p.act_is_early[a], next_activation(now, p, a, rate), act)
    now.drive[k] = drive


@stage
def weigh_activation(now: dl.Frame, next: dl.Frame, p: dl.Frame, a: int) -> None:
    """As `integration.weigh_trial` does."""
    now.whole_act_dot[a] += p.sixths * now.act_dot[a] / 6
    now.following_act[a] = now.act[a] + p.dt * p.halves / 2 * now.act_dot[a]


@stage
def advance_activation(now: dl.Frame, next: dl.Frame, p: dl.Frame, a: int) -> None:
    act = next_activation(now, p, a, now.act_dot[a])
    k = p.act_actuator[a]
    next.act[a] = nearest_setpoint(act, now.length[k], ti.select(p.act_is_setpoint[a], p.servo_period[k], 0))
