"""The gradient to a solid cell that parts two regions of fluid.

If that cell alone begins to open, nothing passes from one region to the other, since one of them is sealed. Its
pressure shifts until as much flows out by the cell's faces as in. The solve leaves an arbitrary constant in its place.
So the backward pass takes the mean out of the seeds in each group: the faces of one solid cell with one other region.
"""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import difflab as dl
from difflab.language import ti
from difflab.simulators.fluid.grid import Grid, stride
from difflab.simulators.fluid.solids import blocking


@torch.no_grad()
def tables(grid: Grid, solid: Tensor, regions: Tensor) -> dict[str, Tensor]:
    """For each group, its cell and the cells beside that; and each face's share of what the group will let through."""
    cells = torch.from_numpy(grid.numbers()[grid.region()]).to(solid.device)
    steps = cells.new_tensor([way * step for step in grid.strides for way in (-1, 1)])
    wrapped, cells = grid.flat_extended(cells), cells.flatten()
    places, shares = [], []
    for share, region in zip(grid.flat_extended(solid), grid.flat_extended(regions), strict=True):
        own = cells[share[cells] == 1, None]
        beside = wrapped[own + steps]
        other = torch.where((share[beside] == 1) | (region[beside] == region[own]), -1, region[beside])
        is_alike = (other[:, :, None] == other[:, None]) & (other[:, None] >= 0)
        cell, first = (is_alike.any(2) & ~is_alike.tril(-1).any(2)).nonzero().unbind(1)
        mobility = is_alike[cell, first] * (1 - share[beside[cell]]) / blocking((1 + share[beside[cell]]) / 2)
        places.append(torch.cat([beside, own], 1)[cell])
        shares.append(mobility / mobility.sum(1, keepdim=True))
    return {"group_cells": _padded(places).int(), "group_shares": _padded(shares)}


def _padded(rows: list[Tensor]) -> Tensor:
    """With zeros, to one length."""
    length = 1 << max(map(len, rows), default=0).bit_length()  # each length needs a plan
    return pad_sequence([*rows, rows[0].new_zeros(length, rows[0].shape[1])], batch_first=True)[:-1]


def balance_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, grad: dl.Frame) -> None:
    for group in range(p.group_cells.shape[0]):
        own, mean = p.group_cells[group, 2 * p.dimension], 0.0
        for axis, is_upper in ti.static(ti.ndrange(p.dimension, 2)):
            if p.group_shares[group, 2 * axis + is_upper] > 0:
                face = own + is_upper * stride(p, axis)
                twin = p.group_cells[group, 2 * axis + is_upper] + (1 - is_upper) * stride(p, axis)  # if periodic
                seed = grad.now.free[axis, face] + ti.select(twin == face, 0, grad.now.free[axis, twin])
                mean += p.group_shares[group, 2 * axis + is_upper] * (2 * is_upper - 1) * seed
        for axis, is_upper in ti.static(ti.ndrange(p.dimension, 2)):
            if p.group_shares[group, 2 * axis + is_upper] > 0:
                face, beside = own + is_upper * stride(p, axis), p.group_cells[group, 2 * axis + is_upper]
                grad.now.free[axis, face] -= (2 * is_upper - 1) * mean
                grad.p.mobility[p.stage, axis, face] += mean * (now.impulse.flat[beside] - now.impulse.flat[own])


@dl.stage(adjoint=balance_adjoint, check_indices=False, check_order=False, tangent_from_adjoint=True)
def balance(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """The faces are shut, so it changes only their gradient."""
