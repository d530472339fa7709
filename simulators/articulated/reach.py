"""A gradient before touching: geoms within reach of each other have the derivatives of a weak contact, and no force.

It is the spring of their own `solref`, times a share that falls from `_STRENGTH` where they touch to 0 at the end of
their reach. That is so weak that the force may be explicit. The idea is that of DiffMJX (Paulus et al., 2025).
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.language import ti
from difflab.simulators.articulated.collision.search import ContactSearch
from difflab.simulators.articulated.model.loading import Model
from difflab.simulators.articulated.model.poses import like
from difflab.simulators.articulated.model.topology import Tables
from difflab.simulators.articulated.phases import Names, Shapes, Stages, as_surrogates
from difflab.simulators.articulated.spatial import at_point, change_of, quotient, stage, wrench_at

_STRENGTH = 0.01
_LEAST_SHARE = 0.1  # of how readily a geom's farthest point yields by turning. A compact free body yields more anyway.
_PREFIX = "reach_"  # of the fields of its own list of contacts
_ROOM = f"{_PREFIX}blocks_needed"


def reaches_of_bodies(m: Model, reach: float | Mapping[str, float]) -> np.ndarray:
    names = m.names["body"]
    if not isinstance(reach, Mapping):
        return np.full(len(names), _checked(reach))
    for name in reach:
        arguments.one_of("body in reach", name, [known for known in names if known])
    reaches = np.array([_checked(reach.get(name, 0.0)) for name in names])
    if np.count_nonzero(reaches) == 1:
        raise ValueError('A pair has the lesser reach of its two bodies, so name at least two. The floor is "world".')
    return reaches


def _checked(reach: float) -> float:
    distance = dl.constant("reach", reach, "Pass a distance, or a dict of them by bodies' names")
    dl.Allowed(least=0).check("reach", distance[None])
    return float(distance)


def _pair_masses(m: Model, t: Tables, found: Mapping[str, Tensor]) -> Tensor:
    """An invweight is that of a body's centre. A seesaw's is 0, and a force by that would blow up at its ends."""
    bodies = m.geom_bodyid[t["_geoms"]]
    of_centre, of_turn = found["body_invweight"][:, bodies].unbind(2)
    lever = (found["geom_pos"] - found["body_ipos"][:, bodies]).norm(dim=2) + found["geom_reach"]
    of_turn = torch.minimum(3 * of_turn, 1 / found["body_inertia"][:, bodies].amax(2))  # it is a mean over three axes
    invweight = torch.maximum(of_centre, _LEAST_SHARE * of_turn * lever**2)[:, t["pair_geoms"]].sum(2)
    return torch.where(invweight > 0, 1 / invweight, 0)


def derive_reach(m: Model, t: Tables, found: Mapping[str, Tensor], reaches: np.ndarray) -> dict[str, Tensor]:
    """From all else that the stages find in `p`. The bounds of geoms widen, since they serve both lists."""
    reach = like(found["pair_margin"], reaches[m.geom_bodyid[t["_pair_both"]]].min(1))[None]
    margin = (found["pair_margin"] - found.get("pair_gap", 0) + reach).detach()
    widest = torch.maximum(found["widest_margin"], margin.amax(1))
    k, b, _, most, *_ = found["pair_softness"].unbind(2)
    springs = _STRENGTH * torch.stack([k * most**2, b * most], 2) * _pair_masses(m, t, found)[..., None]
    derived = {"pair_reach": reach, "reach_margin": margin, "reach_spring": springs.detach(), "widest_margin": widest}
    if "geom_bound" in found:
        derived["geom_bound"] = found["geom_reach"] + widest[:, None] / 2
    return derived


@stage
def repel(now: dl.Frame, next: dl.Frame, p: dl.Frame, c: int) -> None:
    pair, own, other = now.pair[c], now.sides[c, 0], now.sides[c, 1]
    depth, reach = p.pair_margin[pair] - now.distance[c], p.pair_reach[pair]
    if (depth > 0) & (depth <= reach):
        arm = now.point[c] - now.xpos[p.geom_origin[now.geoms[c, 0]]]
        other_arm = now.point[c] - now.xpos[p.geom_origin[now.geoms[c, 1]]]
        rate = now.normal[c].dot(at_point(now.velocity[own], arm) - at_point(now.velocity[other], other_arm))
        stiffness, damping = p.reach_spring[pair]
        nearness = quotient(depth, reach)
        push = stiffness * nearness * depth / 2 - damping * dl.detach(nearness) * change_of(rate)
        force, torque = push * now.normal[c], ti.Vector([0.0, 0.0, 0.0])
        now.bias_wrench[own] -= change_of(wrench_at(arm, force, torque))
        now.bias_wrench[other] += change_of(wrench_at(other_arm, force, torque))


class ReachPhase:
    """It has a list of its own, since wider margins would change which contacts the motion has."""

    def __init__(self, search: ContactSearch) -> None:
        self._search, self._room = search, dl.capacity(_ROOM, expected=8)
        self._shapes = search.list_fields(self._room) | {"needs_float64": dl.integers()}

    def stages(self, names: Names) -> Stages:
        count = f"{_PREFIX}blocks"
        sweeps = [
            *self._search.list_contacts(names, self._room, count),
            repel.over(self._room, count=names.get(count, count)),
        ]
        own = {name: _PREFIX + name for name in self._shapes} | {"pair_margin": "reach_margin", "blocks_needed": _ROOM}
        return as_surrogates([sweep.bind(**own, ties=0) for sweep in sweeps], names, "reach=0")

    def fields(self) -> Shapes:
        return {_PREFIX + name: shape for name, shape in self._shapes.items()}

    def shared_fields(self) -> Shapes:
        return {_ROOM: dl.integers()}
