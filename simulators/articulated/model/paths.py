"""The tables of spatial tendons, site transmissions, slider-cranks and adhesion. `dynamics/paths.py` has the terms."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from difflab.simulators.articulated.dynamics.wrapping import CYLINDER, HAS_SIDE
from difflab.simulators.articulated.model.loading import Model
from difflab.simulators.articulated.model.topology import Tables, floats, integers
from difflab.simulators.articulated.model.transmission_kinds import (
    ADHESION,
    CRANK,
    CYLINDER_WRAP,
    ON_SITE,
    PULLEY_WRAP,
    SITE_WRAP,
    is_intricate,
    is_spatial,
)

_ENDS = ("segment", (0,)), ("wrap", (0, 1))  # where among a part's anchors each of its levers begins


class _Part(NamedTuple):
    """Of a path. Anchors are numbered as the sites and then the geoms, and paths as the transmissions."""

    path: int
    anchors: Sequence[int]
    share: float = 1.0
    mode: int = 0


def _tendon_parts(m: Model, tendon: int) -> Iterator[_Part]:
    """Each runs from a site to the next, perhaps by a geom. Then its anchors are start, geom, end and side."""
    share, path, first = 1.0, len(m.actuator_gear) + tendon, m.tendon_adr[tendon]
    for k in range(first, first + m.tendon_num[tendon] - 1):
        kind, following, objects = m.wrap_type[k], m.wrap_type[k + 1], m.wrap_objid[k : k + 3]
        if kind == PULLEY_WRAP:
            share = 1 / m.wrap_prm[k]
        elif kind == following == SITE_WRAP:
            yield _Part(path, objects[:2], share)
        elif kind == SITE_WRAP and following != PULLEY_WRAP:
            geom, side = len(m.site_bodyid) + objects[1], round(m.wrap_prm[k + 1])
            mode = CYLINDER * (following == CYLINDER_WRAP) + HAS_SIDE * (side >= 0)
            yield _Part(path, (objects[0], geom, objects[2], side if side >= 0 else geom), share, mode)


def _parts(m: Model) -> dict[str, list[_Part]]:
    of_tendons = [part for k in np.flatnonzero(is_spatial(m) & ~is_intricate(m)) for part in _tendon_parts(m, int(k))]
    sites = np.where(m.actuator_trnid < 0, m.actuator_trnid[:, :1], m.actuator_trnid)
    return {
        "segment": [part for part in of_tendons if len(part.anchors) == 2],
        "wrap": [part for part in of_tendons if len(part.anchors) == 4],
        "push": [_Part(int(k), sites[k]) for k in np.flatnonzero(m.actuator_trntype == ON_SITE)],
        "crank": [_Part(int(k), sites[k]) for k in np.flatnonzero(m.actuator_trntype == CRANK)],
    }


def _levers(m: Model, t: Tables, parts: dict[str, list[_Part]]) -> Iterator[tuple[int, Any]]:
    """Each one's path, and the sign with which each dof feels it. One that carries both its ends does not."""
    last = t["body_dof"][np.r_[m.site_bodyid, m.geom_bodyid]]

    def carrying(anchor: int) -> Any:
        return ((np.arange(len(m.dof_jntid)) <= last[anchor]) & (last[anchor] <= t["dof_last"])).astype(int)

    def between(start: int, end: int) -> Any:
        return carrying(end) - carrying(start)

    for path, (start, end), *_ in parts["segment"]:
        yield path, between(start, end)
    for path, (start, geom, end, _), *_ in parts["wrap"]:
        yield path, between(start, geom)
        yield path, between(geom, end)
    for path, (site, reference), *_ in parts["push"]:
        signs = between(reference, site) if m.actuator_trnid[path, 1] >= 0 else carrying(site)
        yield path, signs.clip(min=0)
        yield path, signs.clip(max=0)
    for path, (pin, slider), *_ in parts["crank"]:
        yield path, between(slider, pin)


def tables(m: Model, t: Tables) -> Tables:
    """`_slopes` has for each path the number of each dof's slope. A robot without a path gets only that."""
    parts, adhesions = _parts(m), np.flatnonzero(m.actuator_trntype == ADHESION)
    if not (any(parts.values()) or len(adhesions)):
        return {"_slopes": {}}
    levers = list(_levers(m, t, parts))
    terms = [
        (lever, path, int(d), signs[d]) for lever, (path, signs) in enumerate(levers) for d in np.flatnonzero(signs)
    ]
    entries = {(path, d) for _, path, d, _ in terms} | {(int(k), d) for k in adhesions for d in range(len(m.dof_jntid))}
    slopes: dict[int, dict[int, int]] = {path: {} for path, _ in levers} | {int(k): {} for k in adhesions}
    for number, (path, d) in enumerate(sorted(entries)):
        slopes[path][d] = number
    anchors = np.unique(integers(anchor for own in parts.values() for part in own for anchor in part.anchors))
    found = {
        "anchor_link": t["body_link"][np.r_[m.site_bodyid, m.geom_bodyid][anchors]],
        "wrap_mode": integers(part.mode for part in parts["wrap"]),
        "term_lever": integers(lever for lever, *_ in terms),
        "term_dof": integers(d for _, _, d, _ in terms),
        "term_slope": integers(slopes[path][d] for _, path, d, _ in terms),
        "term_sign": floats(sign for *_, sign in terms),
        "adhesion_slope": integers(slopes[int(k)][0] for k in adhesions),
        "_anchors": anchors,
        "_slopes": slopes,
        "_slope_count": len(entries),
        "_lever_count": len(levers),
    }
    bodies = np.r_[m.site_bodyid, m.geom_bodyid]
    ends = [
        (part.path, *bodies[list(part.anchors[k : k + 2])]) for kind, ks in _ENDS for part in parts[kind] for k in ks
    ]
    found["_tendon_levers"] = integers(ends, 3)  # the first of all: each one's path, and the bodies at its two ends
    for kind, own in parts.items():
        found[f"{kind}_path"] = integers(part.path for part in own)
        found[f"{kind}_share"] = floats(part.share for part in own)
        named = integers((part.anchors for part in own), 4 if kind == "wrap" else 2)
        found[f"{kind}_anchors"] = np.searchsorted(anchors, named)
    return found


def adhesion(m: Model, t: Tables) -> Tables:
    """For each actuator of that kind, which of the geoms that collide are its body's."""
    bodies = m.actuator_trnid[m.actuator_trntype == ADHESION, :1]
    return {"is_adhesive": bodies == m.geom_bodyid[t["_geoms"]]} if len(bodies) else {}
