"""What the stages find in `p` about solids: the tools' shapes, then the obstacles, then for free tools the walls."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from difflab import arguments
from difflab.simulators import contact, elements
from difflab.simulators.mpm import mass_properties, partitions, probes, shapes, solids
from difflab.simulators.mpm.boundaries import FLOOR
from difflab.simulators.mpm.shapes import Kind
from difflab.simulators.mpm.tools import Toolkit

_SHELL = 2.5  # cells. A free tool lighter than such a coat of the material needs `coat.py`, or it rattles.
_STIFFNESS = 30  # of a bump, in masses of all free tools and their coats together
_PROBE_SPACING, _MOST_PROBES = 1, 32  # along an edge of a free tool: in cells, and in number


def tool_pieces(kit: Toolkit, values: Mapping[str, Tensor]) -> tuple[Tensor, solids.Pieces]:
    """Each shape's kind, and its piece about its tool's pivot. `values` has the pivots beside the parameters."""
    ends, radius = values["tool_ends"], arguments.each(values["tool_radius"], len(kit.kinds))
    kinds, pivots = torch.tensor(kit.kinds, device=ends.device), values["tool_pivots"][list(kit.owners)]
    batch = len(ends) if len(ends) != 1 else len(radius)
    return kinds, solids.pieces(kinds, (ends - pivots[:, None]).expand(batch, -1, -1, -1), radius.expand(batch, -1))


def derive(
    kit: Toolkit,
    obstacles: tuple[Tensor, Tensor, Tensor],
    values: Mapping[str, Tensor],
    cells: int,
    unit_mass: Tensor,
    first_action: int,
) -> dict[str, Any]:
    """`obstacles` are as `shapes.described` gives them, and `unit_mass`, (B,), is what the stages call 1."""
    kinds, ends, radius = obstacles
    friction = [arguments.each(values["obstacle_friction"], len(kinds))]
    if any(kit.is_free):
        walls = [own.to(like) for own, like in zip(_walls(kit.dimension, cells), obstacles, strict=True)]
        kinds, ends, radius = (torch.cat(pair) for pair in zip(obstacles, walls, strict=True))
        friction += [values["friction"][:, None], arguments.each(values["wall_friction"], 2 * kit.dimension - 1)]
    pieces, bodies = [solids.pieces_of(kinds, ends, radius)], [len(kit)] * len(kinds)
    softness, lightness, tables = [0 * radius[None]], [0 * radius[None]], dict[str, Any]()
    if kit:
        owners, (own_kinds, own) = list(kit.owners), tool_pieces(kit, values)
        bulk = mass_properties.bulk(own_kinds, own, owners, kit.is_free)
        tables, tool_lightness = _tool_tables(kit, bulk, values, cells, unit_mass)
        kinds, pieces, bodies = torch.cat([own_kinds, kinds]), [own, *pieces], owners + bodies
        friction.insert(0, arguments.each(values["tool_friction"], len(kit))[:, owners])
        softness.insert(0, arguments.each(values["tool_softness"], len(kit))[:, owners])
        lightness.insert(0, tool_lightness[:, owners])
        tables["tool_action"] = _integers(kit.first_actions(first_action), ends)
    if any(kit.is_free):
        tables |= _probe_tables(kit, kinds, pieces[0].half, cells)
    names = "solid_offset", "solid_turn", "solid_half", "solid_radius"
    tables |= {name: elements.joined(parts) for name, parts in zip(names, zip(*pieces, strict=True), strict=True)}
    return tables | {
        **partitions.derive(tables["solid_half"], tables["solid_radius"], cells),
        "solid_body": _integers(bodies, ends),
        "solid_is_cylinder": (kinds == Kind.CYLINDER).int()[None],
        "solid_friction": contact.finite(elements.joined(friction)),
        "solid_softness": elements.joined(softness),
        "solid_lightness": elements.joined(lightness),
        "has_cylinders": kit.dimension == 3 and bool((kinds == Kind.CYLINDER).any()),
    }


def _tool_tables(
    kit: Toolkit, bulk: mass_properties.Bulk, values: Mapping[str, Tensor], cells: int, unit_mass: Tensor
) -> tuple[dict[str, Any], Tensor]:
    """And the share of a coat of the material by which each tool is lighter than that."""
    is_free = torch.tensor(kit.is_free, device=unit_mass.device)
    density = arguments.each(values.get("tool_density", unit_mass.new_ones(1)), len(kit))
    weight = density / unit_mass[:, None]
    mass = weight * bulk.volume
    if kit.dimension == 2:
        inertia = weight * bulk.inertia
        inverse_inertia = 1 / inertia
    else:
        inertia = weight[..., None, None] * bulk.inertia
        inverse_inertia = mass_properties.inverse(inertia)
    densities = values["density"]
    peak = densities.detach().amax(1, keepdim=True)
    heavy = peak * ((densities / peak) ** 8).mean(1, keepdim=True) ** (1 / 8)  # a maximum without ties
    coat = heavy * bulk.area * _SHELL / cells / unit_mass[:, None]
    return {
        "tool_centre": is_free[:, None] * bulk.centre,
        "tool_inertia": inertia,
        "tool_inverse_inertia": inverse_inertia,
        "tool_mass": mass,
        "body_is_free": _integers([*kit.is_free, False], mass),
        "bump_stiffness": _STIFFNESS * (is_free * (mass + coat)).sum(1),
        "rounding": torch.finfo(mass.dtype).eps,
        "unit_mass": unit_mass,
    }, is_free * (1 - mass / coat).clamp(min=0)


def _probe_tables(kit: Toolkit, kinds: Tensor, tool_half: Tensor, cells: int) -> dict[str, Tensor]:
    """In 3-D each edge has a probe, since edges can cross where no corner touches. A free tool's rests on several."""
    counts = [[2, 2] if kit.dimension == 2 else [3, 3, 3]] * len(kinds)
    if kit.dimension == 3 and len(tool_half):
        lengths = (2 * cells / _PROBE_SPACING * tool_half.detach()).ceil().clamp(2, _MOST_PROBES).int() + 1
        for shape in (shape for shape, tool in enumerate(kit.owners) if kit.is_free[tool]):
            counts[shape] = lengths[:, shape].amax(0).tolist()
    layouts = [probes.layout(Kind(kind), along) for kind, along in zip(kinds.tolist(), counts, strict=True)]
    middles, stretches = torch.cat(layouts).to(tool_half)[None].unbind(2)
    owners = [k for k, own in enumerate(layouts) for _ in range(len(own))]
    return {"probe_middle": middles, "probe_stretch": stretches, "probe_solid": _integers(owners, tool_half)}


def _walls(dimension: int, cells: int) -> tuple[Tensor, Tensor, Tensor]:
    """The floor comes first."""
    units = torch.eye(dimension, dtype=torch.float64, device="cpu").roll(-1, 0)
    planes = [shapes.HalfSpace((FLOOR / cells * units[0]).tolist(), unit.tolist()) for unit in units]
    planes += [shapes.HalfSpace(unit.tolist(), (-unit).tolist()) for unit in units]
    return shapes.described("walls", planes, dimension)


def _integers(numbers: Sequence[int], like: Tensor) -> Tensor:
    return torch.tensor([numbers], dtype=torch.int32, device=like.device)
