"""The geometry and mass of solids in torch, so that gradients reach their sizes. Tensors have a leading axis."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from difflab.simulators.mpm.shapes import Kind

_BEYOND = 2.0  # the half-side of the box that stands for a half-space: more than the unit cube's diagonal
_RIM = 12  # probes around each end of a cylinder


class Pieces(NamedTuple):
    """As `geometry.py` describes them."""

    centre: Tensor  # (B, m, D)
    axes: Tensor  # (B, m, D, D), as columns
    half: Tensor  # (B, m, D)
    radius: Tensor  # (B, m)


class Bulk(NamedTuple):
    """Of each tool, at a density of 1. Where its shapes overlap, both count."""

    volume: Tensor  # (B, k)
    centre: Tensor  # (B, k, D)
    inertia: Tensor  # about that centre: (B, k) or (B, k, 3, 3)
    area: Tensor  # (B, k): of the boxes around its shapes


def pieces(kinds: Tensor, ends: Tensor, radius: Tensor) -> Pieces:
    """From what `shapes.outline` gives of each shape: `ends` is (B, m, 2, D), and `radius` (B, m)."""
    (start, end), radius = ends.unbind(2), radius[..., None]
    eye = torch.eye(ends.shape[3], dtype=ends.dtype, device=ends.device)
    is_box, is_cylinder, is_plane = (kinds[:, None] == kind for kind in (Kind.BOX, Kind.CYLINDER, Kind.HALF_SPACE))
    is_long = is_cylinder | (kinds[:, None] == Kind.CAPSULE)
    along = torch.where(is_long, end - start, torch.where(is_plane, end, eye[0]))
    length = along.norm(dim=2, keepdim=True)
    along = along / length
    # Householder's reflection takes the first axis to ±along. The solids are symmetric, so the sign does not matter.
    mirror = along + torch.where(along[..., :1] < 0, -1, 1) * eye[0]
    axes = eye - 2 * mirror[..., None] * mirror[..., None, :] / mirror.square().sum(2)[..., None, None]
    half = is_box * (end - start) / 2 + is_long * length / 2 * eye[0] + is_cylinder * radius * (1 - eye[0])
    behind = 0.5 + ((start - 0.5) * along).sum(2, keepdim=True).clamp(max=_BEYOND / 2) * along - _BEYOND * along
    centre = torch.where(is_plane, behind, (start + end) / 2)
    return Pieces(centre, axes, torch.where(is_plane, _BEYOND, half), (radius * ~is_cylinder)[..., 0])


def pieces_of(kinds: Tensor, ends: Tensor, radius: Tensor) -> Pieces:
    """For one environment, from what `shapes.described` gives."""
    return pieces(kinds, ends[None], radius[None])


def bulk(kinds: Tensor, of: Pieces, owners: Sequence[int]) -> Bulk:
    dimension, outer = of.half.shape[2], of.half + of.radius[..., None]
    eye = torch.eye(dimension, dtype=outer.dtype, device=outer.device)
    # A capsule is a rod and two half balls. `spread` is the integral of each of a piece's own coordinates, squared.
    length, width = of.half[..., 0], outer[..., 1]
    rod = 2 * length * (2 * width if dimension == 2 else math.pi * width**2)
    ball = (1 if dimension == 2 else 4 / 3) * math.pi * of.radius**dimension
    to_cap = (4 / (3 * math.pi) if dimension == 2 else 3 / 8) * of.radius  # from a half ball's face to its centroid
    around = ball * of.radius**2 / (dimension + 2)
    axial = rod * length**2 / 3 + ball * length * (length + 2 * to_cap) + around
    spread = axial[..., None] * eye[0] + (rod * width**2 / (dimension + 1) + around)[..., None] * (1 - eye[0])
    box, is_box = (2 * outer).prod(2), kinds == Kind.BOX
    volume = torch.where(is_box, box, rod + ball)
    spread = torch.where(is_box[:, None], box[..., None] * outer**2 / 3, spread)

    # With no matrix product: a backward pass under autocast would round those.
    tool = torch.tensor(owners, device=outer.device)

    def summed(each: Tensor) -> Tensor:
        return each.new_zeros(len(each), max(owners) + 1, *each.shape[2:]).index_add(1, tool, each)

    total = summed(volume)
    centre = summed(volume[..., None] * of.centre) / total[..., None]
    arm = of.centre - centre[:, tool]
    own = (of.axes[..., None, :] * of.axes[..., None, :, :] * spread[..., None, None, :]).sum(4)
    second = summed(own + volume[..., None, None] * arm[..., None] * arm[..., None, :])
    polar = second.diagonal(dim1=2, dim2=3).sum(2)
    inertia = polar if dimension == 2 else polar[..., None, None] * eye - second
    return Bulk(total, centre, inertia, summed((box[..., None] / outer).sum(2)))


def inverse(inertia: Tensor) -> Tensor:
    """Of symmetric 3 x 3 matrices, by cofactors. They are scaled first, or a determinant could underflow."""
    scaled = inertia / (scale := inertia.detach().amax((-2, -1), keepdim=True))
    cofactors = scaled.roll(-1, -2).cross(scaled.roll(-2, -2), dim=-1)
    return cofactors / ((scaled * cofactors).sum(-1, keepdim=True) * scale)


def probes(kind: Kind, along: Sequence[int]) -> Tensor:
    """(n, D): where a solid's probes lie, as shares of its half-sides, with so many `along` each of its edges."""
    with torch.device("cpu"):
        ticks = [torch.linspace(-1, 1, count, dtype=torch.float64) for count in along]
        if kind == Kind.CYLINDER and len(along) == 3:
            place, angle = torch.cartesian_prod(ticks[0], 2 * math.pi / _RIM * torch.arange(_RIM).double()).T
            return torch.stack([place, angle.cos(), angle.sin()], 1)
        if kind in (Kind.BOX, Kind.CYLINDER):
            points = torch.cartesian_prod(*ticks)
            return points[(points.abs() < 1).sum(1) <= 1]
        return ticks[0][: {Kind.SPHERE: 1, Kind.HALF_SPACE: 0}.get(kind), None].expand(-1, len(along))
