"""The parameters that a robot has only if it uses them, or its constructor was given them."""

from collections.abc import Collection

import numpy as np

from difflab.simulators.articulated.model.loading import Model
from difflab.simulators.articulated.model.transmission_kinds import CRANK, MUSCLE, ON_SITE, is_spatial

NAMES = (
    *("body_gravcomp", "site_pos", "site_quat"),
    *("actuator_dynprm", "actuator_lengthrange", "actuator_cranklength", "actuator_delay"),
    *("actuator_armature", "actuator_damping", "tendon_armature"),
)


def chosen(m: Model, given: Collection[str]) -> tuple[str, ...]:
    has_site_actuator = np.isin(m.actuator_trntype, (CRANK, ON_SITE)).any()
    is_used = {
        "body_gravcomp": m.body_gravcomp.any(),
        "site_pos": has_site_actuator or is_spatial(m).any(),
        "site_quat": has_site_actuator,
        "actuator_dynprm": (m.actuator_actadr >= 0).any(),
        "actuator_lengthrange": MUSCLE in m.actuator_gaintype or MUSCLE in m.actuator_biastype,
        "actuator_cranklength": CRANK in m.actuator_trntype,
        **{name: getattr(m, name).any() for name in NAMES if name.endswith(("delay", "armature", "damping"))},
    }
    return tuple(name for name in NAMES if is_used[name] or name in given)
