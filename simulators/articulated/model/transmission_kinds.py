"""MuJoCo's numbers for the kinds of actuator, and for the parts of a tendon."""

from typing import Any

import numpy as np

ON_JOINT, IN_PARENT, CRANK, ON_TENDON, ON_SITE, ADHESION = range(6)  # transmissions
FIXED_GAIN, AFFINE, MUSCLE = range(3)  # gains. The last two are also biases.
PID = 5  # a gain
JOINT_WRAP, PULLEY_WRAP, SITE_WRAP, SPHERE_WRAP, CYLINDER_WRAP, SPOOL_WRAP = range(1, 7)
INTRICATE = "a tendon with a spool, a wrapping chain or capstan friction"


def pid_activations(m: Any) -> Any:
    """For each actuator: whether it has a `pid`'s activation for its setpoint, and that for its integral."""
    has_any = (m.actuator_gaintype == PID) & (m.actuator_actnum > 0)
    return has_any[:, None] & (np.c_[m.actuator_dynprm[:, 1], m.actuator_gainprm[:, 0]] > 0)


def is_spatial(m: Any) -> Any:
    """For each tendon."""
    return m.wrap_type[m.tendon_adr] != JOINT_WRAP


def is_intricate(m: Any) -> Any:
    """For each tendon: whether it is `INTRICATE`. A chain is geoms with no site between them."""
    is_geom = m.wrap_type >= SPHERE_WRAP
    is_beyond = (m.wrap_type == SPOOL_WRAP) | (m.wrap_capstan != 0) | (is_geom & np.roll(is_geom, 1))
    return np.isin(np.arange(len(m.tendon_adr)), np.searchsorted(m.tendon_adr, np.flatnonzero(is_beyond), "right") - 1)
