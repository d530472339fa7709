"""The tables for collision: which geoms may touch. `collision/culling.py` has the terms."""

from typing import Any

import numpy as np

from difflab.simulators.articulated.model.loading import BOX, CAPSULE, CYLINDER, HEIGHT_FIELD, MESH, PLANE, Model
from difflab.simulators.articulated.model.topology import Tables, is_on

ON_PLANE, CYLINDER_ON_PLANE, MESH_ON_PLANE, ON_HEIGHT_FIELD, CAPSULES, CONVEX = range(6)  # colliders
GENERAL, BOXES, CAPSULE_ON_BOX = range(3)  # methods of the convex collider
_CLUSTER = 8  # geoms


def _candidates(m: Model) -> Any:
    """Rows of two geoms and their explicit pair, or -1."""
    geoms = np.flatnonzero(m.geom_contype | m.geom_conaffinity)
    a, b = (geoms[k] for k in np.triu_indices(len(geoms), 1))
    is_kept = ((m.geom_contype[a] & m.geom_conaffinity[b]) | (m.geom_contype[b] & m.geom_conaffinity[a])) != 0
    bodies = np.sort(m.geom_bodyid[np.stack([a, b])], 0)
    is_kept &= ((m.body_contype[bodies] & m.body_conaffinity[bodies[::-1]]) != 0).any(0)
    welds = m.body_weldid[bodies]
    if is_on(m, "filterparent"):
        is_kept &= ~((m.body_weldid[m.body_parentid[welds]] == welds[::-1]).any(0) & (welds != 0).all(0))
    is_kept &= ~np.isin((bodies[0] << 16) + bodies[1], m.exclude_signature)
    explicit = np.stack([*np.sort([m.pair_geom1, m.pair_geom2], 0), np.arange(len(m.pair_dim))], 1)
    is_kept &= ~np.isin(a * len(m.geom_type) + b, explicit[:, 0] * len(m.geom_type) + explicit[:, 1])
    found = np.concatenate([np.stack([a, b, np.full(len(a), -1)], 1)[is_kept], explicit])
    welds, kinds = m.body_weldid[m.geom_bodyid[found[:, :2]]], m.geom_type[found[:, :2]]
    can_move = (welds[:, 0] != welds[:, 1]) & m.body_dofnum[welds].any(1)
    return found[can_move & (kinds > HEIGHT_FIELD).any(1) & is_on(m, "constraint", "contact")]


def pairs(m: Model, t: Tables) -> Tables:
    """They are sorted by collider, and then by tile. Only the geoms in them have a number in the stages."""
    a, b, explicit = _candidates(m).T
    tip, base = np.where(m.geom_type[a] > m.geom_type[b], (a, b), (b, a))
    kind = m.geom_type[tip]
    on_plane = np.select([kind == CYLINDER, kind == MESH], [CYLINDER_ON_PLANE, MESH_ON_PLANE], ON_PLANE)
    cases = [m.geom_type[base] == PLANE, m.geom_type[base] == HEIGHT_FIELD, kind <= CAPSULE]
    collider = np.select(cases, [on_plane, ON_HEIGHT_FIELD, CAPSULES], CONVEX)
    is_convex, other = collider == CONVEX, m.geom_type[base]
    method = np.select(
        [~is_convex, kind != BOX, other == BOX, other <= CAPSULE], [-1, GENERAL, BOXES, CAPSULE_ON_BOX], GENERAL
    )
    members = np.unique([tip[is_convex], base[is_convex]])
    clusters = np.sort(np.searchsorted(members, [tip, base]) // _CLUSTER * is_convex, 0)
    order = np.lexsort([*clusters, collider])
    tiles, tile_first = np.unique(clusters[::-1, order][:, is_convex[order]], axis=1, return_index=True)
    both, explicit = np.stack([tip, base], 1)[order], explicit[order]
    priority, dimension = m.geom_priority[both], m.geom_condim[both]
    mixed = np.where(priority == priority.max(1, keepdims=True), dimension, 0).max(1)
    geoms = np.unique(both)
    return {
        "pair_geoms": np.searchsorted(geoms, both),
        "cluster_geom": np.searchsorted(geoms, members),
        "cluster_first": np.r_[0 : len(members) : _CLUSTER, len(members)],
        "tile_clusters": tiles.T,
        "tile_first": np.r_[tile_first + np.count_nonzero(collider < CONVEX), np.count_nonzero(collider <= CONVEX)],
        "pair_method": method[order],
        "pair_dimension": np.where(explicit < 0, mixed, np.append(m.pair_dim, 0)[explicit]),
        "_pair_mixes": np.where(
            priority >= priority[:, ::-1], both, both[:, ::-1]
        ),  # a higher priority mixes with itself
        "_pair_explicit": explicit,
        "_pair_both": both,
        "_collider": collider[order],
        "_geoms": geoms,
    }


def gaps(m: Model, t: Tables) -> Tables:
    """Within a pair's gap, contacts have no force. They are looked for only where adhesion or a sensor counts them."""
    explicit = t["_pair_explicit"]
    gap = np.where(explicit < 0, m.geom_gap[t["_pair_both"]].sum(1), np.append(m.pair_gap, 0)[explicit])
    if not (m.names["sensor"] and {"contact", "tactile"} & {*m.sensor_kinds}):
        gap = gap * t["is_adhesive"].any(0)[t["pair_geoms"]].any(1) if "is_adhesive" in t else gap[:0]
    return {"_pair_gap": gap} if gap.any() else {}


def height_fields(m: Model, t: Tables) -> Tables:
    """Rows for each geom, which mean something for a height field."""
    if ON_HEIGHT_FIELD not in t["_collider"]:
        return {}
    own = np.where(m.geom_type[t["_geoms"]] == HEIGHT_FIELD, m.geom_dataid[t["_geoms"]], 0)
    return {
        "geom_grid": np.stack([m.hfield_adr, m.hfield_ncol, m.hfield_nrow], 1)[own],
        "geom_grid_size": m.hfield_size[own],
        "geom_top": (np.maximum.reduceat(m.hfield_data, m.hfield_adr) * m.hfield_size[:, 2])[own],
        "elevation": m.hfield_data,
    }
