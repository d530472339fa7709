"""The fields of the dynamics in one search for an acceleration."""

import difflab as dl
from difflab.simulators.articulated.phases import Shapes
from difflab.simulators.articulated.structure import Structure


def kept_fields(s: Structure) -> Shapes:
    """Those with a history."""
    t, n, room, size = s.t, s.dofs, s.room, s.t["_block_size"]
    links = len(t["link_kind"])
    kept: Shapes = {
        "q": len(t["_q0"]),
        "v shift displacement bias qacc force": n,
        "xpos": (links, 3),
        "xquat": (links, 4),
        "axis": (n, 6),
        "velocity drift bias_wrench acceleration wrench": (n + 1, 6),
        "inertia": (s.bodies, 10),
        "drag": (s.bodies * t["_has_fluid"], 6),
        "length rate tension resistance": len(t["is_implicit"]),
        "applied": (n, 2),
        "jacobian_entry": s.row_entries,
        "violation row_rate row_aref row_stiffness row_acceleration": s.rows,
        "stiffness normal_rate": (room,),
        "axes": (room, 3, 3),
        "arms": (room, 2, 3),
        "aref friction block_miss block_force": (room, size),
        "hessian": t["_matrix_size"],
        "tolerance": (),
    }
    if s.has_noslip:
        kept |= {"soft_qacc qacc_change": n, "soft_force hard_force": (room, size), "hard_row_force": s.rows}
        kept |= {"sweep_order": dl.integers(room)}
    if s.by_islands:
        trees = len(t["tree_first"]) - 1
        kept |= {"hessian": s.hessian_room, "hessian_rows": dl.integers(n, 2), "dof_order": dl.integers(n)}
        kept |= {"islands": dl.integers(), "island_first": dl.integers(trees, 3)}
        kept |= {"tree_shift first_side first_entry is_placed": dl.integers(trees)}
        kept |= {"block_order": dl.integers(room), "next_side": dl.integers(2 * room)}
        kept |= {"row_order": dl.integers(s.rows), "next_entry": dl.integers(s.row_entries)}
    if s.has_paths:
        kept |= {"lever": (t["_lever_count"], 6), "slope": max(t["_slope_count"], 1)}
        kept |= {"path_length": len(t["is_implicit"])}
    if s.has_drives:
        kept |= {"drive": s.actuators, "own_force": (s.actuators, 2)}
    if s.has_activator:
        kept |= {"control": s.controls, "act_dot": s.activations}
    if s.has_lift:
        kept |= {"lift": (n + 1, 6)}
    if "reading_row" in t:
        kept |= {"reading_slope": len(t["reading_row"])}
    if s.is_deep:
        kept |= {"is_mass_plus_diagonal": dl.integers(), "hessian_factor": (n, 7), "hessian": s.hessian_room}
    return kept


def solver_fields(s: Structure) -> Shapes:
    """Those that no derivative reads."""
    t, n, room, size = s.t, s.dofs, s.room, s.t["_block_size"]
    fields: Shapes = {
        "composite": (n + 1, 10),
        "mass": t["_matrix_size"],
        "jacobian": (room * int(t["jacobian_columns"]), size),
        "needed descent step step_force terms diagonal": n,
        "miss step_miss": (room, size),
        "zone": dl.integers(room),
        "row_miss row_step_miss": s.rows,
        "row_zone": dl.integers(s.rows),
    }
    if s.has_noslip:
        fields |= {"mass_factor": fields["mass"], "pushed": n, "response": fields["jacobian"], "grip": (room, size)}
        fields |= {"row_response": (s.rows - int(t["first_friction_row"])) * n}
    if s.is_deep:
        fields |= {"articulated": (n + 1, 6, 6), "added": n}
    return fields
