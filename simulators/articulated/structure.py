"""What decides the stages and the fields of a robot's step: its counts, its features and its solver."""

from typing import Any

import numpy as np

import difflab as dl
from difflab.simulators.articulated.model import geoms
from difflab.simulators.articulated.model.inputs import default_state, offsets
from difflab.simulators.articulated.model.loading import BOX, CYLINDER, MESH, Model
from difflab.simulators.articulated.model.topology import Tables
from difflab.simulators.articulated.phases import Names

_DEEP = 24  # from this depth on, the articulated-body algorithm is faster than the matrices


def _meeting_geoms(t: Tables) -> Any:
    """Those that may touch another tree, or the world. A robot seldom touches itself."""
    trees = t["geom_origin"][t["pair_geoms"]]
    return np.unique(t["pair_geoms"][trees[:, 0] != trees[:, 1]])


def _hessian_room(t: Tables) -> Any:
    """Islands need more as they grow. A deep tree needs that matrix only once a constraint joins two dofs."""
    if t["_by_islands"]:
        return dl.capacity("hessian_needed", expected=2 * t["_matrix_size"])
    dofs, is_likely = len(t["dof_parent"]), t["ties"] or len(_meeting_geoms(t))
    return dl.capacity("hessian_needed", expected=dofs * (dofs + 1) // 2 if is_likely else 1)


def _room(m: Model, t: Tables) -> Any:
    """For blocks. It grows as needed, unless all that could ever exist are few."""
    kinds, ties, meeting = m.geom_type[t["_geoms"]], int(t["ties"]), _meeting_geoms(t)
    likely = np.where(np.isin(kinds[meeting], (BOX, CYLINDER, MESH)), 4, 1)[t["geom_origin"][meeting] > 0].sum()
    possible = np.select([kinds == BOX, np.isin(kinds, (CYLINDER, MESH))], [8, 4], 2)[t["pair_geoms"][:, 0]].sum()
    if possible <= 2 * likely and not np.isin(t["_collider"], (geoms.CONVEX, geoms.ON_HEIGHT_FIELD)).any():
        return max(ties + int(possible), 1)
    dofs = len(m.dof_jntid)  # few robots have more contacts at once, however many geoms they have
    return dl.capacity("blocks_needed", expected=ties + int(min(likely, max(dofs * 2 // 3, 8))))


def _depth(parents: Any) -> int:
    """The most dofs between the world and a leaf. The world's number is the one past the last dof's."""
    depths = np.zeros(len(parents) + 1, int)
    for dof, parent in enumerate(parents):
        depths[dof] = depths[parent] + 1
    return int(depths.max())


class Structure:
    def __init__(self, m: Model, t: Tables) -> None:
        self.m, self.t = m, t
        self.dofs, self.bodies, self.entries = len(m.dof_jntid), len(m.body_mass), len(t["entry_dof"])
        self.rows, self.row_entries = len(t["row_kind"]), len(t["row_dof"])
        self.coordinates = len(t["plain_dof"]) + len(t["quaternion_dof"])
        self.room, self.hessian_room = _room(m, t), _hessian_room(t)
        self.by_islands = t["_by_islands"]
        self.is_deep = _depth(t["dof_parent"]) >= _DEEP and not self.by_islands and "armature_dofs" not in t
        self.solver = {"is_deep": self.is_deep, "by_islands": self.by_islands}
        self.is_elliptic = m.cone == "elliptic"
        self.is_damped_by_tree = self.is_deep and m.integrator != "implicitfast"
        self.inputs, state = offsets(m), default_state(m)
        self.actuators, self.controls = int(t["actuators"]), len(m.actuator_ctrlrange)
        self.mocaps, self.activations = (len(state.get(name, ())) for name in ("mocap_pos", "act"))
        self.has_delays = "ctrl_history" in state
        self.has_paths, self.has_drives = bool(t["_slopes"]), "act_actuator" in t
        self.has_contacts, self.has_gaps = bool(len(t["_collider"])), "_pair_gap" in t
        self.has_noslip = "noslip_iterations" in t
        self.has_activator = bool(self.activations) or "pid_actuator" in t
        self.has_lift = "body_gravcomp" in m.optional

    def count(self, table: str) -> int:
        """Of the rows of a table that only some robots have."""
        return len(self.t.get(table, ()))

    def over_blocks(self, stage: Any, names: Names) -> Any:
        return stage.over(self.room, count=names.get("blocks", "blocks"))
