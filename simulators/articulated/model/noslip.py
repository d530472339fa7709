"""The tables of `dynamics/noslip.py`, which only a model with `noslip_iterations` has."""

import numpy as np

from difflab.simulators.articulated.dynamics.rows import FRICTION
from difflab.simulators.articulated.model.loading import Model
from difflab.simulators.articulated.model.topology import Tables


def sweeps(m: Model, t: Tables) -> Tables:
    """MuJoCo orders contacts by their bodies, and then by their geoms, of which the earlier shape comes first."""
    options = m.settings.get("option", {})
    if options.get("noslip_iterations", 0) <= 0:
        return {}
    low, high = np.sort(t["_pair_both"], 1).T
    first, second = np.where(m.geom_type[low] <= m.geom_type[high], [low, high], [high, low])
    groups = np.searchsorted(t["group_first"], np.arange(len(m.dof_jntid)), "right") - 1
    return {
        "noslip_iterations": np.int32(options["noslip_iterations"]),
        "noslip_tolerance": np.float64(options["noslip_tolerance"]),
        "pair_rank": np.lexsort([second, first, m.geom_bodyid[high], m.geom_bodyid[low]]).argsort(),
        "first_friction_row": np.int32(np.count_nonzero(t["row_kind"] != FRICTION)),
        "dof_group": np.r_[groups, -1],
    }
