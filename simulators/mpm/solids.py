"""The geometry of solids in torch, so that gradients reach their sizes. Tensors have a leading axis."""

from typing import NamedTuple

import torch
from torch import Tensor

from difflab.simulators.mpm.shapes import Kind

_BEYOND = 2.0  # the half-side of the box that stands for a half-space: more than the unit cube's diagonal


class Pieces(NamedTuple):
    """As `geometry.py` describes them."""

    centre: Tensor  # (B, m, D)
    axes: Tensor  # (B, m, D, D), as columns
    half: Tensor  # (B, m, D)
    radius: Tensor  # (B, m)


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
