"""What the stages find in `p`: a robot's tables, and all that follows from its physical parameters."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from difflab.simulators import elements
from difflab.simulators.articulated.dynamics.rows import EQUALITY, FRICTION
from difflab.simulators.articulated.dynamics.softness import TURN
from difflab.simulators.articulated.model import (
    actuators,
    forest,
    geoms,
    hulls,
    mixing,
    noslip,
    optional,
    path_poses,
    paths,
    rotors,
    topology,
)
from difflab.simulators.articulated.model.invweights import invweights
from difflab.simulators.articulated.model.loading import Model
from difflab.simulators.articulated.model.poses import like, offsets, reference_poses
from difflab.simulators.articulated.model.quaternions import conjugate, product, rotated
from difflab.simulators.articulated.model.topology import UNBOUNDED, Tables, is_on
from difflab.simulators.articulated.model.transmission_kinds import is_spatial

Values = Mapping[str, Tensor]


def tables_of(m: Model) -> Tables:
    t = topology.links(m)
    for more in (
        topology.dofs,
        paths.tables,
        topology.transmissions,
        rotors.tables,
        actuators.tables,
        topology.rows,
        topology.ties,
        forest.trees,
        geoms.pairs,
        geoms.height_fields,
        hulls.hulls,
        noslip.sweeps,
        paths.adhesion,
        geoms.gaps,
    ):
        t |= more(m, t)
    return t | {
        "wind": m.wind,
        "density": m.density,
        "viscosity": m.viscosity,
        "_has_fluid": bool(m.density or m.viscosity) and (is_on(m, "spring") or is_on(m, "damper")),
        "_block_size": 6 if (t["pair_dimension"] > 3).any() else 3,
        "_doublings": math.ceil(math.log2(len(t["link_kind"]))),
    }


def derive(m: Model, t: Tables, given: Values) -> dict[str, Tensor]:
    """In float64, since a mass matrix is inverted."""
    values, epsilon = {name: value.double() for name, value in given.items()}, torch.finfo(torch.float64).eps
    values |= {name: like(values["gravity"], getattr(m, name))[None] for name in optional.NAMES if name not in values}
    values |= rotors.with_actuators(m, values)
    of_armatures = rotors.derive(t, values)
    link_pos, link_quat = offsets(t, values)
    place, turn = reference_poses(t, link_pos, link_quat)
    of_forces, of_paths = _of_forces(m, t, values), path_poses.derive(m, t, values)
    lengths, slopes = path_poses.lengths_and_slopes(t, of_paths, place, turn) if of_paths else (None, None)
    moments = _moments(t, of_forces["entry_moment"], slopes)
    of_bodies, of_coordinates, acc0 = invweights(m, t, values | of_armatures, place, turn, moments)
    # A body that turns about its centre does not yield at all. Its constraints must still be softer than rounding.
    floor = 100 * epsilon / values["body_mass"].detach().sum(1).clamp(min=epsilon)[:, None, None]
    of_bodies = torch.maximum(of_bodies, floor * like(floor, t["body_dof"] < len(m.dof_jntid))[:, None])
    found = {
        "link_pos": link_pos,
        "link_quat": link_quat,
        "body_invweight": of_bodies.detach(),
        "dof_inverse_lever": _inverse_levers(m, t, values, of_coordinates),
        **_of_bodies(m, values),
        **of_forces,
        **of_paths,
        **of_armatures,
        **_of_lift(m, values),
        **_of_readings(m, t, link_pos, lengths),
        **actuators.derive(m, t, values, acc0),
        **_of_rows(m, t, values, of_coordinates),
        **_of_ties(m, t, values, of_bodies, place, turn),
        **of_geoms(t, values),
        **mixing.of_pairs(m, t, values, of_bodies, t["_block_size"]),
    }
    if "geom_first_pair" in t:
        found["geom_bound"] = found["geom_reach"] + found["widest_margin"][:, None] / 2
    return {name: as_stages_read_it(table) for name, table in t.items() if name[0] != "_"} | found


def as_stages_read_it(table: object) -> Tensor:
    """Other integers than int32 would each be checked and converted, in every rollout with new parameters."""
    array = np.asarray(table)
    return torch.from_numpy(array.astype(np.float64 if array.dtype.kind == "f" else np.int32)[None])


def _if_on(is_enabled: bool, value: Tensor) -> Tensor:
    return value if is_enabled else 0 * value


def _inverse_levers(m: Model, t: Tables, values: Values, invweight: Tensor) -> Tensor:
    """For each dof that turns, about 1 over the radius of gyration of its own body."""
    mass = values["body_mass"][:, m.dof_bodyid] * like(invweight, ~t["dof_slides"])
    return (mass * invweight[:, : len(m.dof_jntid)]).detach().sqrt()


def _of_bodies(m: Model, values: Values) -> Values:
    mass, inertia = values["body_mass"], values["body_inertia"]
    is_massive = mass[..., None] > 1e-15
    squared = (
        1.5
        * (inertia.sum(-1, keepdim=True) - 2 * inertia).clamp(min=1e-15)
        / torch.where(is_massive, mass[..., None], 1)
    )
    return {
        **{name: values[name] for name in ("body_mass", "body_inertia", "body_ipos", "dof_armature")},
        "body_iquat": normalize(values["body_iquat"], dim=-1),
        "body_box": is_massive * squared.sqrt(),
        "gravity": _if_on(is_on(m, "gravity"), values["gravity"]),
    }


def _of_forces(m: Model, t: Tables, values: Values) -> Values:
    gears, springs, dampers = values["actuator_gear"], is_on(m, "spring"), is_on(m, "damper")
    moment = like(gears, t["_entry_weight"]) * pad(gears.flatten(1), (0, 1), value=1)[:, t["_entry_gear"]]
    stiffness = _if_on(springs, values["jnt_stiffness"])[:, m.dof_jntid]
    return {
        "entry_moment": moment,
        "entry_length": moment * like(gears, t["_entry_has_length"]),
        "gain": values["actuator_gainprm"][..., :3] * like(gears, t["_has_gain"]),
        "offset": values["actuator_biasprm"][..., :3] * like(gears, t["_has_bias"]),
        "dof_stiffness": stiffness * like(gears, t["_is_plain"]),
        "quaternion_stiffness": stiffness[:, t["quaternion_dof"]],
        "dof_damping": _if_on(dampers, values["dof_damping"]),
        "tendon_stiffness": _if_on(springs, values["tendon_stiffness"]),
        "tendon_damping": _if_on(dampers, values["tendon_damping"]),
    }


def _moments(t: Tables, entries: Tensor, slopes: Tensor | None) -> Tensor | None:
    """(batch, transmissions, dofs) in qpos0, if the robot has a path or a muscle."""
    if slopes is not None:
        entries = entries * pad(slopes, (0, 1), value=1)[:, t["entry_slope"]]
    elif not len(t.get("muscle_actuator", ())):
        return None
    shape = len(t["is_implicit"]), len(t["dof_parent"])
    return path_poses.summed(entries, t["entry_transmission"] * shape[1] + t["entry_dof"], math.prod(shape)).view(
        -1, *shape
    )


def _of_lift(m: Model, values: Values) -> Values:
    """Gravity compensation is passive, or counts among a joint's actuators. Its shares are those of `now.applied`."""
    if "body_gravcomp" not in m.optional:
        return {}
    by_actuators, gravity = m.jnt_actgravcomp[m.dof_jntid] != 0, values["gravity"]
    shares = np.c_[by_actuators & is_on(m, "actuation"), ~by_actuators]
    is_enabled = is_on(m, "gravity") and (is_on(m, "spring") or is_on(m, "damper"))
    return {
        "body_lift": -(values["body_mass"] * values["body_gravcomp"])[..., None] * gravity[:, None],
        "dof_lift_shares": like(gravity, shares * is_enabled)[None],
    }


def _of_readings(m: Model, t: Tables, example: Tensor, lengths: Tensor | None) -> Values:
    """An equality measures a tendon from its length in qpos0. `lengths` has those of paths."""
    if "reading_row" not in t:
        return {}
    rest = like(example, m.tendon_length0)[None]
    if lengths is not None:
        usual = m.recomputed.get("tendon_length0", m.tendon_length0)
        rest = rest + lengths[:, t["actuators"] :] - like(example, usual * is_spatial(m))
    is_equality = like(example, t["row_kind"][t["reading_row"]] == EQUALITY)
    return {"reading_zero": rest[:, t["reading_transmission"] - t["actuators"]] * is_equality}


def _of_rows(m: Model, t: Tables, values: Values, invweight: Tensor) -> Values:
    solref, solimp = (
        elements.joined([values[name.format(part)] for name in topology.ROW_SOURCES], 1)[:, t["_row_source"]]
        for part in ("ref", "imp")
    )
    kind, losses = t["row_kind"], [values["dof_frictionloss"], values["tendon_frictionloss"]]
    loss = elements.joined(losses, 1)[:, t["_row_scale"][:, 0], None] * like(solref, [-1, 1])
    others = like(solref, np.where(kind[:, None] == EQUALITY, UNBOUNDED, (0, UNBOUNDED[1])))
    has_friction = loss.requires_grad or bool(loss[:, kind == FRICTION].any())
    return {
        "row_softness": mixing.softness(m, solref, solimp),
        "row_invweight": pad(invweight, (0, 1))[:, t["_row_scale"]].sum(2).clamp(min=1e-15),
        "row_force_range": torch.where(like(solref, kind == FRICTION)[:, None] > 0, loss, others),
        "rows_in_use": torch.tensor([np.count_nonzero((kind != FRICTION) | has_friction)]),
    }


def _of_ties(m: Model, t: Tables, values: Values, invweight: Tensor, place: Tensor, turn: Tensor) -> Values:
    bodies, source, follows = t["tie_bodies"], t["_tie_source"], like(place, t["_follows"])
    place, turn = place[:, t["body_link"][bodies]], turn[:, t["body_link"][bodies]]
    anchor, quat = like(place, t["_tie_anchor"])[None], like(place, t["_tie_quat"])[None]
    if (t["_tie_sites"] >= 0).any():
        is_site = like(place, t["_tie_sites"][..., None] >= 0)
        anchor = torch.lerp(anchor, values["site_pos"][:, t["_tie_sites"]], is_site)
        quat = torch.lerp(quat, normalize(values["site_quat"], dim=-1)[:, t["_tie_sites"]], is_site)
    opposite = (place + rotated(turn, anchor)).flip(2)
    return {
        "tie_anchor": anchor + follows * rotated(conjugate(turn), opposite - place),
        "tie_quat": torch.lerp(quat, product(product(conjugate(turn), turn.flip(2)), quat), follows),
        "tie_softness": mixing.softness(m, values["eq_solref"][:, source], values["eq_solimp"][:, source]),
        "tie_invweight": invweight[:, bodies, (t["tie_law"] == TURN)[:, None].astype(int)].sum(2),
    }


def of_geoms(t: Tables, values: Values) -> Values:
    own = t["_geoms"]
    sizes = pad(pad(values["geom_size"][:, own], (0, 1)), (0, 1), value=1)
    scale, round = sizes[:, np.arange(len(own))[:, None], t["_geom_sizes"]].split(3, -1)
    mesh = like(scale, t["_mesh_reach"])
    return {
        "geom_pos": values["geom_pos"][:, own],
        "geom_quat": normalize(values["geom_quat"][:, own], dim=-1),
        "geom_scale": scale,
        "geom_round": round,
        "geom_reach": torch.where(mesh > 0, mesh, scale.norm(dim=-1) + round.amax(-1)).detach(),
    }
