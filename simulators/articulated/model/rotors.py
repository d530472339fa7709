"""The armature and damping of actuators, which count as their joint's or tendon's; and the armature of fixed tendons.

A tendon adds its armature times Jᵀ J to the mass matrix. As in MuJoCo, only dofs on one branch are coupled so.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from difflab.simulators.articulated.model.loading import Model
from difflab.simulators.articulated.model.poses import like
from difflab.simulators.articulated.model.topology import Tables, floats, integers
from difflab.simulators.articulated.model.transmission_kinds import IN_PARENT, ON_TENDON

Values = Mapping[str, Tensor]


def _driven_tendons(m: Model) -> Any:
    """(actuators, tendons)."""
    return (m.actuator_trntype == ON_TENDON)[:, None] & (m.actuator_trnid[:, :1] == np.arange(len(m.tendon_adr)))


def tables(m: Model, t: Tables) -> Tables:
    """An entry of the mass matrix is a row and a column that is not beyond it. Most robots have none."""
    may_have_armature = np.full(len(m.tendon_adr), "tendon_armature" in m.optional)
    may_have_armature |= _driven_tendons(m).any(0) & ("actuator_armature" in m.optional)
    entries = [
        (tendon, row, column, t["_tendon_weights"][tendon, [row, column]].prod())
        for tendon in np.flatnonzero(may_have_armature)
        for row in np.flatnonzero(t["_tendon_weights"][tendon])
        for column in np.flatnonzero(t["_tendon_weights"][tendon, : row + 1])
        if row <= t["dof_last"][column]
    ]
    if not entries:
        return {}
    return {
        "armature_dofs": integers((entry[1:3] for entry in entries), 2),
        "_armature_tendon": integers(entry[0] for entry in entries),
        "_armature_weight": floats(entry[3] for entry in entries),
    }


def with_actuators(m: Model, values: Values) -> dict[str, Tensor]:
    """The armature and damping of dofs and tendons, with their actuators' times the gear squared."""
    on_dofs = (m.actuator_trntype <= IN_PARENT)[:, None] & (m.actuator_trnid[:, :1] == m.dof_jntid)
    found = {}
    for name in ("armature", "damping"):
        if f"actuator_{name}" in m.optional:
            geared = values[f"actuator_{name}"] * values["actuator_gear"][..., 0] ** 2
            for kind, is_driven in (("dof", on_dofs), ("tendon", _driven_tendons(m))):
                found[f"{kind}_{name}"] = values[f"{kind}_{name}"] + geared @ like(geared, is_driven)
    return found


def derive(t: Tables, values: Values) -> dict[str, Tensor]:
    if "armature_dofs" not in t:
        return {}
    armature = values["tendon_armature"][:, t["_armature_tendon"]]
    return {"armature_entry": armature * like(armature, t["_armature_weight"])}
