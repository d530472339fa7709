"""The volume, centre and inertia of tools, in torch, so that gradients reach their sizes. Tensors have a leading axis.

Each shape has closed forms. What a shape shares with the earlier ones of its tool is summed over a lattice of cells
in it, and taken away. A cell is covered by a share that is continuous in both shapes, so the sum has a gradient.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from difflab.simulators.mpm.shapes import Kind
from difflab.simulators.mpm.solids import Pieces

_CELLS = {2: 128, 3: 32}  # along each side of the box around a shape
_BALL_VOLUME = 1, 2, math.pi, 4 / 3 * math.pi  # of a radius of 1, by its dimension
_HALF_BALL_CENTROID = 0, 1 / 2, 4 / (3 * math.pi), 3 / 8


class Bulk(NamedTuple):
    """Of each tool, at a density of 1."""

    volume: Tensor  # (B, k)
    centre: Tensor  # (B, k, D)
    inertia: Tensor  # about that centre: (B, k) or (B, k, 3, 3)
    area: Tensor  # (B, k): of the boxes around its shapes


class _Moments(NamedTuple):
    """Of shapes, in their own axes: the integrals of 1, of y, and of y y^T."""

    volume: Tensor
    first: Tensor
    second: Tensor


def bulk(kinds: Tensor, of: Pieces, owners: Sequence[int], overlapping: Sequence[bool] | None = None) -> Bulk:
    """Overlaps are looked for in the tools that `overlapping` marks, and by default in all."""
    dimension, outer = of.half.shape[2], of.half + of.radius[..., None]
    moments = _whole_shapes(kinds, of)
    for shape, tool in enumerate(owners):
        earlier = [other for other in range(shape) if owners[other] == tool]
        if earlier and (overlapping is None or overlapping[tool]):
            moments = _without_overlap(moments, kinds, of, shape, earlier)

    # With no matrix product: a backward pass under autocast would round those.
    tools = torch.tensor(owners, device=outer.device)

    def summed(each: Tensor) -> Tensor:
        return each.new_zeros(len(each), max(owners) + 1, *each.shape[2:]).index_add(1, tools, each)

    volume, first = moments.volume[..., None], _turned(of.axes, moments.first)
    second = _turned(of.axes[:, :, None], _turned(of.axes[:, :, None], moments.second).mT)
    total = summed(moments.volume)
    centre = summed(volume * of.centre + first) / total[..., None]
    arm = of.centre - centre[:, tools]
    second = summed(second + _outer_product(volume * arm + first, arm) + _outer_product(arm, first))
    polar = second.diagonal(dim1=2, dim2=3).sum(2)
    inertia = polar if dimension == 2 else polar.unsqueeze(2).expand_as(centre).diag_embed() - second
    return Bulk(total, centre, inertia, summed(((2 * outer).prod(2, keepdim=True) / outer).sum(2)))


def inverse(inertia: Tensor) -> Tensor:
    """Of symmetric 3 x 3 matrices, by cofactors. They are scaled first, or a determinant could underflow."""
    scaled = inertia / (scale := inertia.detach().amax((-2, -1), keepdim=True))
    cofactors = scaled.roll(-1, -2).cross(scaled.roll(-2, -2), dim=-1)
    return cofactors / ((scaled * cofactors).sum(-1, keepdim=True) * scale)


def _whole_shapes(kinds: Tensor, of: Pieces) -> _Moments:
    """Steiner's formula: a rounded box is its core, and on each face, edge and corner a ball across some axes.

    In 3-D, a cylinder is such a ball across two axes, with nothing on its ends.
    """
    dimension = of.half.shape[2]
    is_cylinder, core, radius = _cores(kinds, of)
    is_round = torch.tensor(list(itertools.product((False, True), repeat=dimension)), device=kinds.device)
    order = is_round.sum(1)
    core, radius = core[:, :, None], radius[:, :, None]
    powers = torch.stack([radius[..., 0] ** int(sum(axes)) for axes in itertools.product((0, 1), repeat=dimension)], 2)
    volumes = core.new_tensor(_BALL_VOLUME)[order] * powers * _product(torch.where(is_round, 1, 2 * core))
    volumes = volumes * ~(is_cylinder[:, None] & is_round[:, 0])
    centroid = (core.new_tensor(_HALF_BALL_CENTROID)[order] * radius)[..., None]
    across = core * (core + 2 * centroid) + (radius**2 / (order + 2))[..., None]
    spread = (volumes[..., None] * torch.where(is_round, across, core**2 / 3)).sum(2)
    return _Moments(volumes.sum(2), torch.zeros_like(spread), spread.diag_embed())


def _cores(kinds: Tensor, of: Pieces) -> tuple[Tensor, Tensor, Tensor]:
    """Which are cylinders in 3-D; and half-sides and radii, by which such a cylinder is its axis and a radius."""
    is_cylinder = (kinds == Kind.CYLINDER) & (of.half.shape[2] == 3)
    is_across = is_cylinder[:, None] & (torch.arange(of.half.shape[2], device=kinds.device) > 0)
    return is_cylinder, torch.where(is_across, 0, of.half), torch.where(is_cylinder, of.half[..., 1], of.radius)


def _without_overlap(moments: _Moments, kinds: Tensor, of: Pieces, shape: int, earlier: list[int]) -> _Moments:
    dimension, outer = of.half.shape[2], of.half + of.radius[..., None]
    reach = _turned(of.axes.abs(), outer)
    gaps = (of.centre - of.centre[:, shape, None]).abs() - reach - reach[:, shape, None]
    may_meet = (gaps < 0).all(2).any(0).tolist()
    if not (earlier := [other for other in earlier if may_meet[other]]):
        return moments
    ticks = (2 * torch.arange(_CELLS[dimension]).to(outer) + 1) / _CELLS[dimension] - 1
    y = torch.cartesian_prod(*[ticks] * dimension) * outer[:, shape, None]
    cell = 2 * outer[:, shape] / _CELLS[dimension]
    covers = []
    for other in (shape, *earlier):
        back = of.axes[:, other].mT
        turn = _turned(back[:, None], of.axes[:, shape].mT).mT
        shift = _turned(back, of.centre[:, shape] - of.centre[:, other])
        covers.append(_cover(kinds, of, other, _turned(turn[:, None], y) + shift[:, None], turn * cell[:, None]))
    shared = torch.minimum(covers[0], torch.stack(covers[1:]).amax(0))
    # As shares of the shape's own cells, so that one which lies wholly in another has no volume left.
    shared = shared * (moments.volume[:, shape] / covers[0].sum(1))[:, None]
    overlap = shared.sum(1), (shared[..., None] * y).sum(1), _outer_product(shared[..., None] * y, y).sum(1)
    index = torch.tensor([shape], device=y.device)
    return _Moments(*(whole.index_add(1, index, -part[:, None]) for whole, part in zip(moments, overlap, strict=True)))


def _cover(kinds: Tensor, of: Pieces, shape: int, y: Tensor, sides: Tensor) -> Tensor:
    """The share of each cell that a shape covers. In its axes, `y` has their centres, and `sides` their edges."""
    is_cylinder, core, radius = _cores(kinds, of)
    outer, widths = (of.half + of.radius[..., None])[:, shape, None], sides.norm(dim=2)[:, None]
    in_box = _product(_ramp((outer - y) / widths) - _ramp((-outer - y) / widths))
    is_flat = is_cylinder[shape] & (torch.arange(y.shape[2], device=y.device) == 0)
    beyond = torch.where(is_flat, 0, y - y.clamp(-core[:, shape, None], core[:, shape, None]))
    is_in_core = (beyond == 0).all(2)
    beyond = torch.where(is_in_core[..., None], 1, beyond)
    distance = beyond.norm(dim=2)
    width = _turned(sides.mT[:, None], beyond).norm(dim=2) / distance
    return torch.minimum(in_box, torch.where(is_in_core, 1, _ramp((radius[:, shape, None] - distance) / width)))


def _ramp(depth: Tensor) -> Tensor:
    """The share of a cell behind a plane, if its centre is `depth` widths behind it."""
    return (depth + 0.5).clamp(0, 1)


def _turned(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices * vectors[..., None, :]).sum(-1)


def _outer_product(left: Tensor, right: Tensor) -> Tensor:
    return left[..., None] * right[..., None, :]


def _product(factors: Tensor) -> Tensor:
    """Over the last axis. The gradient of `prod` looks for zeros on the host."""
    return math.prod(factors.unbind(-1), start=factors.new_ones(()))
