"""The tables for collision: which geoms may touch. `collision/culling.py` has the terms."""

from typing import Any

import numpy as np

from difflab.simulators.articulated.model.loading import BOX, CAPSULE, CYLINDER, HEIGHT_FIELD, MESH, PLANE, Model
from difflab.simulators.articulated.model.topology import Tables, is_on

ON_PLANE, CYLINDER_ON_PLANE, MESH_ON_PLANE, ON_HEIGHT_FIELD, CAPSULES, CONVEX = range(6)  # colliders
GENERAL, BOXES, CAPSULE_ON_BOX, NEAR_CAPSULES = range(4)  # methods of the convex collider
_CLUSTER = 8  # geoms
_CROWD = 100  # from this many free bodies, and as many pairs for each, a grid finds the near ones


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


def _by_tiles(solids: Any, is_convex: Any) -> tuple[Any, Tables]:
    """Two keys by which to sort the pairs, which come after those of other colliders, and the tables of that order."""
    members = np.unique(solids[is_convex])
    clusters = np.sort(np.searchsorted(members, solids) // _CLUSTER * is_convex[:, None], 1)[:, ::-1]
    tiles, sizes = np.unique(clusters[is_convex], axis=0, return_counts=True)
    return clusters, {
        "cluster_geom": members,
        "cluster_first": np.r_[0 : len(members) : _CLUSTER, len(members)],
        "tile_clusters": tiles,
        "tile_first": np.count_nonzero(~is_convex) + np.r_[0, np.cumsum(sizes)],
    }


def _by_geoms(solids: Any, is_convex: Any) -> tuple[Any, Tables]:
    """The same for a crowd, where each geom has a run of the pairs in which its number is the lower."""
    ends = np.sort(solids, 1) * is_convex[:, None]
    sizes = np.bincount(ends[is_convex, 0], minlength=solids.max() + 1)
    return ends, {"geom_first_pair": np.count_nonzero(~is_convex) + np.r_[0, np.cumsum(sizes)]}


def pairs(m: Model, t: Tables) -> Tables:
    """They are sorted by collider, and then for the search. Only the geoms in them have a number in the stages."""
    a, b, explicit = _candidates(m).T
    both: Any = np.where((m.geom_type[a] > m.geom_type[b])[:, None], np.c_[a, b], np.c_[b, a])  # the tip and the base
    (kind, other), geoms = m.geom_type[both].T, np.unique(both)
    trees = len(t["tree_first"]) - 2
    is_crowd = trees >= _CROWD and 2 * len(both) >= _CROWD * trees
    on_plane = np.select([kind == CYLINDER, kind == MESH], [CYLINDER_ON_PLANE, MESH_ON_PLANE], ON_PLANE)
    cases = [other == PLANE, other == HEIGHT_FIELD, (kind <= CAPSULE) & (not is_crowd)]
    collider = np.select(cases, [on_plane, ON_HEIGHT_FIELD, CAPSULES], CONVEX)
    cases = [collider != CONVEX, kind <= CAPSULE, kind != BOX, other == BOX, other <= CAPSULE]
    method = np.select(cases, [-1, NEAR_CAPSULES, GENERAL, BOXES, CAPSULE_ON_BOX], GENERAL)
    keys, search = (_by_geoms if is_crowd else _by_tiles)(np.searchsorted(geoms, both), collider == CONVEX)
    order = np.lexsort([keys[:, 1], keys[:, 0], collider])
    both, explicit = both[order], explicit[order]
    priority, dimension = m.geom_priority[both], m.geom_condim[both]
    mixed = np.where(priority == priority.max(1, keepdims=True), dimension, 0).max(1)
    return search | {
        "pair_geoms": np.searchsorted(geoms, both),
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
