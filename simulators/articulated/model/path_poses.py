"""Paths in torch: their anchors from a robot's parameters, and their lengths and slopes in qpos0.

MuJoCo takes a tendon's invweight from those, its length at rest in an equality, and a muscle's peak force.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from difflab.simulators.articulated.dynamics.wrapping import wrap_each
from difflab.simulators.articulated.model.loading import Model
from difflab.simulators.articulated.model.poses import like
from difflab.simulators.articulated.model.quaternions import cross, product, rotated
from difflab.simulators.articulated.model.topology import Tables
from difflab.simulators.articulated.spatial import TINY
from difflab.simulators.elements import joined

Values = Mapping[str, Tensor]


def derive(m: Model, t: Tables, values: Values) -> dict[str, Tensor]:
    if not t["_slopes"]:
        return {}
    gears, anchors = values["actuator_gear"], t["_anchors"]
    return {
        "anchor_pos": joined([values["site_pos"], values["geom_pos"]])[:, anchors],
        "anchor_quat": normalize(joined([values["site_quat"], values["geom_quat"]])[:, anchors], dim=-1),
        "wrap_radius": values["geom_size"][:, anchors[t["wrap_anchors"][:, 1]] - len(m.site_bodyid), 0],
        "push_gear": gears[:, t["push_path"]],
        "crank_rod": values["actuator_cranklength"][:, t["crank_path"]],
        "follower_gear": pad(gears.flatten(1), (0, 1), value=1)[:, t["_follower_gear"]],
    }


def lengths_and_slopes(t: Tables, p: Values, place: Tensor, turn: Tensor) -> tuple[Tensor, Tensor]:
    """The tendons' lengths, numbered as the transmissions, and all slopes. `place` and `turn` are the links'."""
    batch, links = max(len(own) for own in (*p.values(), place, turn)), t["anchor_link"]
    places = (place[:, links] + rotated(turn[:, links], p["anchor_pos"])).expand(batch, -1, -1)
    turns = product(turn[:, links], p["anchor_quat"]).expand(batch, -1, -1)
    straight_lengths, of_segments = _segments(t, places)
    wrapped_lengths, of_wraps = _wraps(t, p, places, turns)
    lengths = summed(straight_lengths, t["segment_path"], len(t["is_implicit"]))
    lengths = lengths + summed(wrapped_lengths, t["wrap_path"], len(t["is_implicit"]))
    levers = torch.cat([of_segments, of_wraps, _pushes(t, p, places, turns), _cranks(t, p, places, turns)], 1)
    torque, force = levers[:, t["term_lever"]].split(3, -1)
    link, slides = t["dof_link"][t["term_dof"]], like(place, t["dof_slides"][t["term_dof"], None])
    axis = rotated(turn[:, link], like(place, t["dof_axis"][t["term_dof"]]))
    pivot = place[:, link] + rotated(turn[:, link], like(place, t["link_anchor"][link]))
    terms = (axis * torch.lerp(torque - cross(pivot, force), force, slides)).sum(-1) * like(place, t["term_sign"])
    return lengths, summed(terms, t["term_slope"], t["_slope_count"])


def summed(parts: Tensor, targets: object, count: int) -> Tensor:
    """(batch, count), in which each part is added to its target."""
    return parts.new_zeros(len(parts), count).index_add(1, torch.as_tensor(targets, device=parts.device).long(), parts)


def _wrench(point: Tensor, force: Tensor, torque: Tensor | float = 0.0) -> Tensor:
    return torch.cat(torch.broadcast_tensors(cross(point, force) + torque, force), -1)


def _segments(t: Tables, places: Tensor) -> tuple[Tensor, Tensor]:
    start, end = places[:, t["segment_anchors"]].unbind(2)
    is_apart = (end - start).square().sum(-1, keepdim=True) > TINY
    force = normalize(torch.where(is_apart, end - start, like(start, [1, 0, 0])), dim=-1, eps=0)
    force = force * like(force, t["segment_share"][:, None])
    return (force * (end - start)).sum(-1), _wrench(start, force)


def _wraps(t: Tables, p: Values, places: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
    if not len(t["wrap_path"]):
        return places.new_zeros(len(places), 0), places.new_zeros(len(places), 0, 6)
    start, centre, end, side = places[:, t["wrap_anchors"]].unbind(2)
    radius, mode = p["wrap_radius"].expand(len(places), -1), torch.as_tensor(t["wrap_mode"], device=places.device)
    geom_turn, share = turns[:, t["wrap_anchors"][:, 1]], like(places, t["wrap_share"])
    length, first, last = wrap_each(start - centre, end - centre, side - centre, geom_turn, radius, mode)
    levers = torch.stack([_wrench(start, first), _wrench(end, last)], 2) * share[:, None, None]
    return length * share, levers.flatten(1, 2)


def _pushes(t: Tables, p: Values, places: Tensor, turns: Tensor) -> Tensor:
    reference = turns[:, t["push_anchors"][:, 1]]
    force, torque = (rotated(reference, own)[:, :, None] for own in p["push_gear"].split(3, -1))
    return _wrench(places[:, t["push_anchors"]], force, torque).flatten(1, 2)


def _cranks(t: Tables, p: Values, places: Tensor, turns: Tensor) -> Tensor:
    pin, base = places[:, t["crank_anchors"]].unbind(2)
    axis = rotated(turns[:, t["crank_anchors"][:, 1]], like(places, [0, 0, 1]))
    across = pin - base - axis * (axis * (pin - base)).sum(-1, keepdim=True)
    squared = (p["crank_rod"].square() - across.square().sum(-1))[..., None]
    return _wrench(pin, axis + (squared > 0) * across * torch.where(squared > 0, squared, 1).rsqrt())
