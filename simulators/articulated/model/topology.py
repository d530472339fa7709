"""Tables of how a robot's links, transmissions and constraints hang together. `dynamics/` explains the terms."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from difflab.simulators.articulated.dynamics.rows import EQUALITY, FRICTION, LIMIT
from difflab.simulators.articulated.dynamics.softness import POINT, TURN
from difflab.simulators.articulated.dynamics.tree import BALL, FIXED, FREE, HINGE, SLIDE, WORLD
from difflab.simulators.articulated.model.loading import Model
from difflab.simulators.articulated.model.quaternions import conjugate, product
from difflab.simulators.articulated.model.transmission_kinds import (
    AFFINE,
    CRANK,
    FIXED_GAIN,
    IN_PARENT,
    JOINT_WRAP,
    ON_TENDON,
    is_spatial,
)

Tables = dict[str, Any]  # of arrays. Those that start with _ are for `derived.py`, and the stages read the others.
CONNECT, WELD, COUPLING, TENDON_COUPLING = range(4)  # MuJoCo's numbers for equalities,
SITE = 6  # and for an object
UNBOUNDED = -1e30, 1e30
_DOFS = {FREE: 6, BALL: 3, SLIDE: 1, HINGE: 1}


def integers(values: Iterable[Any], *shape: int) -> Any:
    return np.array(list(values), np.int32).reshape(-1, *shape)


def floats(values: Iterable[Any], *shape: int) -> Any:
    return np.array(list(values), np.float64).reshape(-1, *shape)


def starts(lists: Iterable[Sequence[Any] | Mapping[Any, Any]]) -> Any:
    """Where each begins if they are laid end to end, and where the last ends."""
    return integers(itertools.accumulate(map(len, lists), initial=0))


def is_on(m: Model, *flags: str) -> bool:
    return bool(m.disabled.isdisjoint(flags))


def links(m: Model) -> Tables:
    rows, body_link = [(WORLD, 0, -1, 0)], [0]  # kind, parent, joint, and the body whose offset it has
    for body in range(1, len(m.body_mass)):
        parent = body_link[m.body_parentid[body]]
        for k, joint in enumerate(range(m.body_jntadr[body], m.body_jntadr[body] + m.body_jntnum[body]) or [-1]):
            rows.append((FIXED if joint < 0 else m.jnt_type[joint], parent, joint, 0 if k else body))
            parent = len(rows) - 1
        body_link.append(parent)
    kind, parents, joints, bodies = integers(rows, 4).T
    mocap, mocaps = m.body_mocapid[bodies], m.body_mocapid >= 0
    return {
        "link_kind": np.where(mocap < 0, kind, FREE),
        "link_parent": parents,
        "link_qpos": np.where(mocap < 0, m.jnt_qposadr[joints], len(m.qpos0) + 7 * mocap),
        "link_axis": m.jnt_axis[joints],
        "link_anchor": m.jnt_pos[joints] * np.isin(kind, (BALL, HINGE))[:, None],
        "link_zero": m.qpos0[m.jnt_qposadr[joints]],
        "body_link": integers(body_link),
        "_link_body": bodies,
        "_q0": np.r_[m.qpos0, np.c_[m.body_pos, m.body_quat][mocaps].ravel()],  # each mocap body's pose follows qpos
        "_joint_link": np.flatnonzero(joints >= 0),
    }


def dofs(m: Model, t: Tables) -> Tables:
    n, joint = len(m.dof_jntid), m.dof_jntid
    kind, within = m.jnt_type[joint], np.arange(n) - m.jnt_dofadr[joint]
    parent, last = np.where(m.dof_parentid < 0, n, m.dof_parentid), np.arange(n + 1)
    for d in reversed(range(n)):
        last[parent[d]] = max(last[parent[d]], last[d])
    is_triple, is_free_slide = kind <= BALL, (kind == FREE) & (within < 3)
    leader = np.arange(n) - is_triple * (within % 3)  # the first of three that move together
    weld = m.body_weldid
    body_dof = np.where(m.body_dofnum[weld] > 0, m.body_dofadr[weld] + m.body_dofnum[weld] - 1, n)
    origin = np.append(t["body_link"][m.dof_bodyid[np.unique(m.dof_treeid, return_index=True)[1][m.dof_treeid]]], 0)
    turns = np.flatnonzero(is_triple & ~is_free_slide & (within % 3 == 0))
    plain, qpos = np.flatnonzero(~is_triple | is_free_slide), m.jnt_qposadr[joint] + within
    balls = turns[kind[turns] == BALL]
    lone = np.flatnonzero((kind == FREE) & (within == 0) & (last[:n] == np.arange(n) + 5))
    lone = lone if m.integrator == "implicitfast" else lone[:0]
    return {
        "dof_link": np.where(is_free_slide, 0, t["_joint_link"][joint]),
        "dof_parent": parent,
        "dof_last": last[:n],
        "dof_carrier": parent[leader],
        "dof_origin": origin[:n],
        "dof_slides": (kind == SLIDE) | is_free_slide,
        "dof_axis": np.where(is_triple[:, None], np.eye(3)[within % 3], m.jnt_axis[joint]),
        "dof_force_range": np.where(
            m.jnt_actfrclimited[joint, None] & is_on(m, "actuation"), m.jnt_actfrcrange[joint], UNBOUNDED
        ),
        "body_dof": body_dof,
        "body_origin": origin[body_dof],
        "plain_dof": plain,
        "plain_qpos": qpos[plain],
        "quaternion_dof": turns,
        "quaternion_qpos": qpos[turns],
        "quaternion_rest": m.qpos_spring[qpos[turns, None] + np.arange(4)],
        "ball_dof": balls,
        "ball_qpos": qpos[balls],
        "dof_rest": m.qpos_spring[qpos],
        "lone_dof": lone,
        "lone_bodies": np.flatnonzero(np.isin(body_dof, lone + 5)),
        "_dof_leader": leader,
        "_is_plain": ~is_triple | is_free_slide,
    }


def tendon_weights(m: Model, tendon: int) -> dict[int, float]:
    """By dof. A spatial tendon has none."""
    weights: dict[int, float] = {}
    for part in range(m.tendon_adr[tendon], m.tendon_adr[tendon] + m.tendon_num[tendon]):
        if m.wrap_type[part] == JOINT_WRAP:
            d = int(m.jnt_dofadr[m.wrap_objid[part]])
            weights[d] = weights.get(d, 0) + m.wrap_prm[part]
    return weights


def transmissions(m: Model, t: Tables) -> Tables:
    """An entry is its dof, its weight, the gear and the slope that multiply that, and whether it adds to the length.

    A follower is a transmission, the path whose length it has, and the gear that multiplies that.
    """
    count, tendons = len(m.actuator_gear), [tendon_weights(m, k) for k in range(len(m.tendon_adr))]
    entries: list[list[tuple[int, float, int, int, bool]]] = []
    followers: list[tuple[int, int, int]] = []

    def follow(path: int, gear: int, weights: Mapping[int, float]) -> None:
        followers.extend([(len(entries), path, gear)] * (path in t["_slopes"]))
        sloped = [(d, 1.0, gear, slope, False) for d, slope in t["_slopes"].get(path, {}).items()]
        entries.append(sloped + [(d, weight, gear, -1, True) for d, weight in weights.items()])

    for k, (kind, (target, _)) in enumerate(zip(m.actuator_trntype, m.actuator_trnid, strict=True)):
        if kind == ON_TENDON:
            follow(count + target, 6 * k, tendons[target])
        elif kind > IN_PARENT:
            follow(k, 6 * k if kind == CRANK else 6 * count, {})
        else:
            first, joint = m.jnt_dofadr[target], m.jnt_type[target]
            entries.append([(first + i, 1.0, 6 * k + i, -1, joint != FREE) for i in range(_DOFS[joint])])
    for k, own in enumerate(tendons):
        follow(count + k, 6 * count, own)
    dof, weight, gear, slope, has_length = floats(itertools.chain(*entries), 5).T
    follower, follower_path, follower_gear = integers(followers, 3).T
    of_paths = {
        "entry_slope": slope.astype(np.int32),
        "follower": follower,
        "follower_path": follower_path,
        "is_cable": is_spatial(m) & (m.tendon_lengthspring[:, 0] == 0) & (m.tendon_lengthspring[:, 1] > 0),
        "_follower_gear": follower_gear,
    }
    spans = ([entry[0] for entry in own] or [0] for own in entries)
    groups, gains = m.actuator_group, m.actuator_gaintype[:, None]
    is_enabled = ~((groups >= 0) & (groups <= 30) & (m.disableactuator >> groups.clip(0, 30) & 1 == 1)) & is_on(
        m, "actuation"
    )
    is_limited = (m.actuator_ctrllimited != 0) & is_on(m, "clampctrl")
    dense = np.zeros((len(tendons), len(m.dof_jntid)))
    for row, own in zip(dense, tendons, strict=True):
        row[list(own)] = list(own.values())
    return (of_paths if followers else {}) | {
        "actuators": np.int32(count),
        "entry_transmission": integers(k for k, own in enumerate(entries) for _ in own),
        "entry_dof": dof.astype(np.int32),
        "transmission_first": starts(entries),
        # MuJoCo takes a transmission implicitly only if its dofs lie on one branch.
        "is_implicit": floats(all(max(own) <= t["dof_last"][d] for d in own) for own in spans),
        "is_on_joint": np.r_[m.actuator_trntype <= IN_PARENT, np.zeros(len(tendons), bool)],
        "control_range": np.where(is_limited[:, None], m.actuator_ctrlrange, UNBOUNDED),
        "force_range": np.where(
            (m.actuator_forcelimited & is_on(m, "actuation"))[:, None], m.actuator_forcerange, UNBOUNDED
        ),
        "tendon_slack": m.tendon_lengthspring,
        "_entry_weight": weight,
        "_entry_gear": gear.astype(np.int32),
        "_entry_has_length": has_length,
        "_has_gain": is_enabled[:, None] & ((gains == AFFINE) | ((gains == FIXED_GAIN) & (np.arange(3) == 0))),
        "_has_bias": is_enabled[:, None] & (m.actuator_biastype[:, None] == AFFINE),
        "_is_enabled": is_enabled,
        "_tendon_weights": dense,
    }


class _Row(NamedTuple):
    kind: int
    weights: Mapping[int, float]  # by dof
    target: float  # the violation is the weighted sum of coordinates, less this
    source: int  # of its solref and solimp, in the order of `ROW_SOURCES`
    scale: tuple[int, int]  # the two dofs or tendons whose invweights it adds. Tendons follow dofs; -1 is none.
    readings: Sequence[tuple[int, Any]] = ()  # tendons, each with the quartic in its length that the violation gains


ROW_SOURCES = ("eq_sol{}", "jnt_sol{}", "tendon_sol{}_lim", "dof_sol{}", "tendon_sol{}_fri")
_IDENTITY = np.array([1.0, 0, 0, 0])  # as a quartic


def _entries_of(t: Tables, tendon: int) -> range:
    k = t["actuators"] + tendon
    return range(t["transmission_first"][k], t["transmission_first"][k + 1])


def _readings(t: Tables, found: Sequence[_Row]) -> Tables:
    """Each of the `reading_entries` is a reading, an entry of its tendon, and that of its row for the same dof."""
    readings = [(number, tendon, quartic) for number, row in enumerate(found) for tendon, quartic in row.readings]
    if not readings:
        return {}
    first, entries = starts(row.weights for row in found), list[tuple[int, int, int]]()
    for reading, (number, tendon, _) in enumerate(readings):
        row_entry = {d: first[number] + place for place, d in enumerate(found[number].weights)}
        entries += [(reading, entry, row_entry[t["entry_dof"][entry]]) for entry in _entries_of(t, tendon)]
    return {
        "reading_row": integers(number for number, _, _ in readings),
        "reading_transmission": integers(t["actuators"] + tendon for _, tendon, _ in readings),
        "reading_quartic": floats((quartic for _, _, quartic in readings), 4),
        "reading_entries": integers(entries, 3),
    }


def rows(m: Model, t: Tables) -> Tables:
    n, found, balls, coupled = len(m.dof_jntid), list[_Row](), list[int](), list[tuple[int, Any]]()
    of_eq, of_joint, of_limit, of_dof, of_friction, _ = starts(getattr(m, name.format("ref")) for name in ROW_SOURCES)
    tendons = [tendon_weights(m, k) for k in range(len(m.tendon_adr))]
    for k in np.flatnonzero((m.eq_type == COUPLING) & m.eq_active0 & is_on(m, "constraint", "equality")):
        first, second = m.eq_obj1id[k], m.eq_obj2id[k]
        d, other = m.jnt_dofadr[first], m.jnt_dofadr[second] if second >= 0 else -1
        coupled += [(len(found), k)] * bool(second >= 0)
        target = m.qpos0[m.jnt_qposadr[first]] + m.eq_data[k, 0]
        found.append(_Row(EQUALITY, {d: 1.0} | ({other: 0.0} if second >= 0 else {}), target, of_eq + k, (d, other)))

    def unweighted(*own: int) -> dict[int, float]:
        """The dofs of some tendons, for a row that reads their lengths."""
        return {int(t["entry_dof"][entry]): 0.0 for k in own for entry in _entries_of(t, k)}

    for k in np.flatnonzero((m.eq_type == TENDON_COUPLING) & m.eq_active0 & is_on(m, "constraint", "equality")):
        first, second = m.eq_obj1id[k], m.eq_obj2id[k]
        readings = [(first, _IDENTITY)] + [(second, -m.eq_data[k, 1:5])] * bool(second >= 0)
        weights, scale = unweighted(*(own for own, _ in readings)), (n + first, n + second if second >= 0 else -1)
        found += [_Row(EQUALITY, weights, m.eq_data[k, 0], of_eq + k, scale, readings)] * bool(weights)

    def on_tendon(kind: int, k: Any, source: int) -> list[_Row]:
        """None if nothing changes its length."""
        readings = [] if tendons[k] else [(k, _IDENTITY)]
        weights = tendons[k] or unweighted(k)
        return [_Row(kind, weights, 0, source, (n + k, -1), readings)] * bool(weights)

    def limit(row: _Row, bounds: Any, margin: float) -> None:
        for sign, bound in zip((1, -1), bounds, strict=True):
            weights, readings = {d: sign * w for d, w in row.weights.items()}, [(k, sign * c) for k, c in row.readings]
            found.append(row._replace(weights=weights, target=sign * bound + margin, readings=readings))

    for k in np.flatnonzero(m.jnt_limited & (m.jnt_type != FREE) & is_on(m, "constraint", "limit")):
        if m.jnt_type[k] == BALL:
            d, target = m.jnt_dofadr[k], m.jnt_margin[k] - m.jnt_range[k].max()
            balls.append(len(found))
            found.append(_Row(LIMIT, dict.fromkeys(range(d, d + 3), 0.0), target, of_joint + k, (d, -1)))
        else:
            d = m.jnt_dofadr[k]
            limit(_Row(LIMIT, {d: 1.0}, 0, of_joint + k, (d, -1)), m.jnt_range[k], m.jnt_margin[k])
    for k in np.flatnonzero(m.tendon_limited & is_on(m, "constraint", "limit")):
        for row in on_tendon(LIMIT, k, of_limit + k):
            limit(row, m.tendon_range[k], m.tendon_margin[k])
    if is_on(m, "constraint", "frictionloss"):
        found += [_Row(FRICTION, {d: 1.0}, 0, of_dof + d, (d, -1)) for d in range(n)]
        found += [row for k in range(len(tendons)) for row in on_tendon(FRICTION, k, of_friction + k)]
    coupled_rows, equalities = integers(coupled, 2).T
    return _readings(t, found) | {
        "row_kind": integers(row.kind for row in found),
        "row_target": floats(row.target for row in found),
        "row_first": starts(row.weights for row in found),
        "entry_row": integers(k for k, row in enumerate(found) for _ in row.weights),
        "row_dof": integers(d for row in found for d in row.weights),
        "row_weight": floats(weight for row in found for weight in row.weights.values()),
        "ball_rows": integers(balls),
        "coupled_rows": coupled_rows,
        "quartic": m.eq_data[equalities, 1:5],
        "coupled_zero": m.qpos0[m.jnt_qposadr[m.eq_obj2id[equalities]]],
        "_row_source": integers(row.source for row in found),
        "_row_scale": integers((row.scale for row in found), 2),
    }


def ties(m: Model, t: Tables) -> Tables:
    """A connect is one block, and a weld two. A side that `_follows` is wherever the other is in qpos0.

    It is off from there by as much as the model's `eq_data` is from what `mj_setConst` makes of it.
    """
    blocks, none = list[tuple[Any, ...]](), (1.0, 0.0, 0.0, 0.0)
    for k in np.flatnonzero((m.eq_type <= WELD) & m.eq_active0 & is_on(m, "constraint", "equality")):
        objects, data, is_weld = [m.eq_obj1id[k], m.eq_obj2id[k]], m.eq_data[k], m.eq_type[k] == WELD
        usual = m.recomputed.get("eq_data", m.eq_data)[k]
        shift = data[3:6] - usual[3:6]
        if m.eq_objtype[k] == SITE:
            sides = m.site_bodyid[objects], m.site_pos[objects], m.site_quat[objects], (False, False)
        elif is_weld and data[11]:
            turn = product(conjugate(torch.from_numpy(usual[6:10])), torch.from_numpy(data[6:10])).numpy()
            sides = objects, (shift, data[:3]), (turn, none), (True, False)
        elif is_weld:
            sides = objects, (data[3:6], data[:3]), (data[6:10], none), (False, False)
        else:
            sides = objects, (data[:3], shift), (none, none), (False, True)
        if (t["body_dof"][list(sides[0])] == len(m.dof_jntid)).all():  # neither can yield
            continue
        blocks += [(k, law, data[10] * is_weld, *sides) for law in (POINT, TURN)[: 1 + is_weld]]
    source, law, scale, bodies, anchor, quat, follows = ([block[k] for block in blocks] for k in range(7))
    sites = np.c_[m.eq_obj1id, m.eq_obj2id][integers(source)]
    return {
        "_tie_sites": np.where(m.eq_objtype[integers(source), None] == SITE, sites, -1),
        "ties": np.int32(len(blocks)),
        "tie_law": integers(law),
        "tie_torque_scale": floats(scale),
        "tie_bodies": integers(bodies, 2),
        "_tie_source": integers(source),
        "_tie_anchor": floats(anchor, 2, 3),
        "_tie_quat": floats(quat, 2, 4),
        "_follows": floats(follows, 2, 1),
    }
