"""What the stages need of actuators beyond a gain and a bias: delays, activations, muscles, and servos that turn."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from difflab.simulators.articulated.dynamics.muscles import LEAST
from difflab.simulators.articulated.dynamics.tree import BALL
from difflab.simulators.articulated.model import inputs
from difflab.simulators.articulated.model.loading import Model
from difflab.simulators.articulated.model.poses import like
from difflab.simulators.articulated.model.topology import UNBOUNDED, Tables, is_on
from difflab.simulators.articulated.model.transmission_kinds import (
    AFFINE,
    FIXED_GAIN,
    MUSCLE,
    ON_JOINT,
    ON_SITE,
    PID,
    pid_activations,
)
from difflab.simulators.elements import joined

Values = Mapping[str, Tensor]
_INTEGRATOR, _EXACT_FILTER, _MUSCLE_DYNAMICS = 1, 3, 4  # MuJoCo's numbers for dynamics,
_HOLD, _CUBIC = 0, 2  # and for interpolation
_PLAIN_MUSCLE = 0.75, 1.05, 0, 0, 0.5, 1.6, 1.5, 1.3, 1.2  # with no force, for a part that is no muscle
_SAME_TIME = 1e-5  # of a timestep. A delay in float32 is that far from a whole number of them.


def tables(m: Model, t: Tables) -> Tables:
    """None for a robot whose gains multiply the action itself."""
    muscles = np.flatnonzero((m.actuator_gaintype == MUSCLE) | (m.actuator_biastype == MUSCLE))
    stateful, is_pid = np.repeat(np.arange(len(m.actuator_gear)), m.actuator_actnum), m.actuator_gaintype == PID
    on_ball = (m.actuator_trntype == ON_JOINT) & np.isin(m.actuator_trnid[:, 0], np.flatnonzero(m.jnt_type == BALL))
    from_site = (m.actuator_trntype == ON_SITE) & (m.actuator_trnid[:, 1] >= 0)
    may_be_servo = (m.actuator_gaintype == FIXED_GAIN) & (m.actuator_biastype == AFFINE)
    may_turn = (is_pid | may_be_servo & (m.actuator_dyntype <= _EXACT_FILTER)) & (on_ball | from_site)
    is_plain = inputs.offsets(m).get("ctrl") == 0 and "ctrl_history" not in inputs.default_state(m)
    if not len(m.actuator_gear) or (is_plain and not (len(muscles) or len(stateful) or (may_turn | is_pid).any())):
        return {}
    dynamics, is_limited = m.actuator_dyntype[stateful], m.actuator_actlimited[stateful] & is_on(m, "actuation")
    return _pid_tables(m, t) | {
        "muscle_actuator": muscles,
        "actuator_control": m.actuator_ctrladr,
        "actuator_act": np.where(is_pid, -1, m.actuator_actadr),
        "act_is_setpoint": ~is_pid[stateful],
        "act_actuator": stateful,
        "act_is_filter": dynamics != _INTEGRATOR,
        "act_is_muscle": dynamics == _MUSCLE_DYNAMICS,
        "act_is_early": m.actuator_actearly[stateful],
        "act_range": np.where(is_limited[:, None], m.actuator_actrange[stateful], UNBOUNDED),
        "_may_turn": may_turn & is_on(m, "actuation"),
        "_turns_site": from_site,
    }


def _pid_tables(m: Model, t: Tables) -> Tables:
    """The numbers of each one's controls of position, velocity and force, and of its two activations. -1 is none."""
    own = np.flatnonzero(m.actuator_gaintype == PID)
    if not len(own):
        return {}
    has_control, has_act = m.actuator_ctrlspec[own, None] >> np.arange(3) & 1, pid_activations(m)[own]
    return {
        "timestep": m.timestep,
        "pid_actuator": own,
        "pid_controls": np.where(has_control, m.actuator_ctrladr[own, None] + has_control.cumsum(1) - 1, -1),
        "pid_acts": np.where(has_act, m.actuator_actadr[own, None] + has_act.cumsum(1) - 1, -1),
        "pid_is_enabled": t["_is_enabled"][own].astype(float),
    }


def derive(m: Model, t: Tables, values: Values, acc0: Tensor | None) -> dict[str, Tensor]:
    """`acc0` is MuJoCo's: the acceleration that each actuator's unit force causes in qpos0. Only muscles need it."""
    if "act_actuator" not in t:
        return {}
    found = {"servo_period": _servo_periods(m, t, values), **_of_activations(m, t, values)}
    if "ctrl_history" in inputs.default_state(m):
        of_controls = np.repeat(np.arange(len(m.actuator_gear)), m.actuator_ctrlnum)
        found["delay_weights"] = _delay_weights(m, values["actuator_delay"])[:, :, of_controls]
    if "pid_actuator" in t:
        terms = joined([values["actuator_gainprm"][..., :1], values["actuator_dynprm"][..., :2]], -1)
        found["pid_terms"] = terms[:, t["pid_actuator"]]
    return found if acc0 is None else found | _of_muscles(m, t, values, acc0)


def _servo_periods(m: Model, t: Tables, values: Values) -> Tensor:
    """A position servo on a rotation takes its setpoint to within half a turn. The others' period is 0."""
    linear, angular = values["actuator_gear"].split(3, -1)
    turns_site = torch.as_tensor(t["_turns_site"], device=linear.device)
    squared = torch.where(turns_site, angular.square().sum(-1) * ~linear.any(-1), linear.square().sum(-1))
    is_servo = values["actuator_gainprm"][..., 0] == -values["actuator_biasprm"][..., 1]
    is_servo = is_servo | torch.as_tensor(m.actuator_gaintype == PID, device=linear.device)
    turns = is_servo & (squared * like(squared, t["_may_turn"]) > 0)
    return turns * torch.where(turns, squared, 1).sqrt() * (2 * math.pi)


def _of_activations(m: Model, t: Tables, values: Values) -> dict[str, Tensor]:
    own, dt = t["act_actuator"], float(m.timestep)
    given = values["actuator_dynprm"][:, own, :3]
    dynamics = torch.as_tensor(m.actuator_dyntype[own], device=given.device)
    constants = torch.where(dynamics[:, None] == _INTEGRATOR, 1, given[..., :2].clamp(min=LEAST))
    time = constants[..., 0]
    timestep = torch.where(dynamics == _EXACT_FILTER, -time * torch.expm1(-dt / time), dt)
    return {
        "act_times": torch.cat([constants, given[..., 2:]], -1),
        "act_timestep": timestep * like(given, t["_is_enabled"][own]),
    }


def _of_muscles(m: Model, t: Tables, values: Values, acc0: Tensor) -> dict[str, Tensor]:
    own = t["muscle_actuator"]
    low, high = values["actuator_lengthrange"][:, own].unbind(-1)

    def part(name: str) -> list[Tensor]:
        """The peak force, the scaled length at a length of 0, its slope, and the curves' five numbers."""
        is_muscle = (getattr(m, f"actuator_{name}type") == MUSCLE) & t["_is_enabled"]
        given = values[f"actuator_{name}prm"][:, own, :9]
        numbers = torch.where(like(given, is_muscle[own, None]) > 0, given, like(given, _PLAIN_MUSCLE))
        shortest, longest, force, scale, *curves = numbers.unbind(-1)
        slope = 1 / ((high - low) / (longest - shortest).clamp(min=LEAST)).clamp(min=LEAST)
        peak = torch.where(force < 0, scale / acc0[:, own].clamp(min=LEAST), force)
        return [peak, shortest - low * slope, slope, *curves]

    peak, offset, slope, lmin, lmax, vmax, _, fvmax = part("gain")
    active = peak, offset, slope, lmin, lmax, slope / vmax.clamp(min=LEAST), fvmax
    peak, offset, slope, _, lmax, _, fpmax, _ = part("bias")
    passive = peak * fpmax, offset, slope, lmax
    return {
        "muscle_active": torch.stack(torch.broadcast_tensors(*active), -1),
        "muscle_passive": torch.stack(torch.broadcast_tensors(*passive), -1),
    }


def _delay_weights(m: Model, delay: Tensor) -> Tensor:
    """(batch, 3, actuators, 1 + samples): of the present and earlier controls, at a substep's start, middle and end.

    Between samples, the control is held, or linear, or Catmull-Rom's cubic. Beyond them it is that of the nearest.
    """
    counts, interpolation = torch.as_tensor(m.actuator_history, device=delay.device).long().unbind(1)
    size, oldest = int(m.actuator_history[:, 0].max()), (counts - 1).clamp(min=0)
    age = delay[:, None] / float(m.timestep) - 1 - like(delay, [0, 0.5, 1])[:, None]
    age = torch.where(age < 0, 0, torch.where(age > oldest, oldest, age))
    later = (age.detach() + _SAME_TIME).floor().long()
    x = (age - later)[..., None]

    def sample(shift: int) -> Tensor:
        return like(delay, one_hot((later + shift).clamp(min=0).minimum(oldest), size))

    slope = (sample(1) - sample(-1)) / 2 * ((later > 0) & (later < oldest))[..., None]
    earlier_slope = (sample(2) - sample(0)) / 2 * (later + 1 < oldest)[..., None]
    cubic = torch.lerp(sample(0), sample(1), x * x * (3 - 2 * x)) + x * (1 - x) * ((1 - x) * slope - x * earlier_slope)
    smooth = torch.where(interpolation[:, None] == _CUBIC, cubic, torch.lerp(sample(0), sample(1), x))
    weights = torch.where(interpolation[:, None] == _HOLD, torch.where(x > _SAME_TIME, sample(1), sample(0)), smooth)
    is_delayed = ((delay > 0) & (counts > 0))[:, None, :, None]
    return torch.where(is_delayed, pad(weights, (1, 0)), like(delay, np.arange(size + 1) == 0))
