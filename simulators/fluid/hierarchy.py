"""The coarser and coarser forms of the pressure's equation, for multigrid. Nothing here has a gradient.

The equation is `(A x)[i] = Σ weight (x[i] - x[neighbour])` over a cell's faces. A coarse cell is 2 fine ones along each
axis. Its face's weight is the sum of the fine faces that it covers, times the fine distance across it over the coarse.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from difflab.simulators.fluid.grid import Grid

_LARGEST_DENSE = 64  # cells
_NULL = 1e-6  # an eigenvalue, over the diagonal. Below it lies the constant pressure of a sealed region.
# A coarse cell whose diagonal is below this share of its fine cells' holds only sealed pockets. It is left out, since
# it would turn the rounding of their remainders into a huge pressure.
_SEALED = {torch.float32: 1e-4, torch.float64: 1e-8}


def levels(grid: Grid) -> list[Grid]:
    """The finest first. The last is solved directly."""
    found = [grid, grid.coarser()]
    while math.prod(found[-1].shape) > _LARGEST_DENSE:
        found.append(found[-1].coarser())
    return found


@torch.no_grad()
def tables(grid: Grid, weights: Sequence[Tensor]) -> dict[str, Tensor]:
    """What the multigrid stages find in `p`, from the finest faces' weights: (batch, stage, ...) for each axis."""
    *smoothed, last = levels(grid)
    found, widths = dict[str, Tensor](), [weights[0].new_ones(side) for side in grid.shape]
    least = weights[0].new_zeros(())
    for number, level in enumerate(smoothed):
        diagonal = _diagonal(level, weights)
        found[f"inverse_diagonal_{number}"] = level.flat(_reciprocal(diagonal, least))
        found[f"wrapping_{number}"] = torch.from_numpy(level.wrapping())[None]
        found |= {f"weights_{number}": level.flat_faces(weights)} if number else {}
        weights, widths = _coarsened(level, weights, widths)
        least = _SEALED[diagonal.dtype] * functools.reduce(_in_pairs, range(-level.dimension, 0), diagonal)
    places = torch.from_numpy(last.numbers()[last.region()].ravel())[None]
    return found | {"coarsest_inverse": _pseudo_inverse(last, weights, least), "coarsest_cells": places}


def _reciprocal(values: Tensor, least: Tensor) -> Tensor:
    """0 for a cell whose diagonal is below its `least`, or so small that the square of this would overflow."""
    return torch.where(values > least.clamp(min=math.sqrt(torch.finfo(values.dtype).tiny)), 1 / values, 0)


def _diagonal(level: Grid, weights: Sequence[Tensor]) -> Tensor:
    """One cell between periodic sides is its own neighbour, which adds nothing."""
    sums = [torch.add(*level.pairs(weight, axis)) for axis, weight in enumerate(weights)]
    return torch.stack([own * (level.shape[a] > 1 or not level.is_periodic[a]) for a, own in enumerate(sums)]).sum(0)


def _in_pairs(values: Tensor, axis: int) -> Tensor:
    """The sums of neighbours along an axis, which counts from the end."""
    if values.shape[axis] % 2:
        values = torch.cat([values, torch.zeros_like(values.narrow(axis, 0, 1))], axis)
    return torch.add(*values.unflatten(axis, (-1, 2)).unbind(axis))


def _coarsened(level: Grid, weights: Sequence[Tensor], widths: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """`widths` are the cells', along each axis. The pressure is zero half a finest cell beyond an open side."""
    coarse, wider = list[Tensor](), [_in_pairs(width, -1) for width in widths]

    def distances(width: Tensor, axis: int) -> Tensor:
        ends = (width[-1:], width[:1]) if level.is_periodic[axis] else (width.new_ones(1), width.new_ones(1))
        return torch.cat([ends[0], width]) + torch.cat([width, ends[1]])

    for axis, weight in enumerate(weights):
        kept = torch.arange(0, level.shape[axis] + 2, 2, device=weight.device).clamp(max=level.shape[axis])
        weight = weight.index_select(axis - level.dimension, kept)
        for other in (other for other in range(level.dimension) if other != axis):
            weight = _in_pairs(weight, other - level.dimension)
        ratio = distances(widths[axis], axis)[kept] / distances(wider[axis], axis)
        coarse.append(weight * ratio.view(-1, *[1] * (level.dimension - 1 - axis)))
    return coarse, wider


def _pseudo_inverse(level: Grid, weights: Sequence[Tensor], least: Tensor) -> Tensor:
    """(batch, stage, cell, padded cell)."""
    count = math.prod(level.shape)
    units = torch.eye(count, dtype=torch.float64, device=weights[0].device).view(count, *level.shape)
    matrix = units.new_zeros(())
    for axis, weight in enumerate(weights):
        beyond = level.extended(units, axis)
        if not level.is_periodic[axis]:
            beyond.index_fill_(axis + 1, torch.tensor([0, level.shape[axis] + 1], device=units.device), 0)
        matrix = matrix - (weight[:, :, None] * beyond.diff(dim=axis + 1)).diff(dim=axis - level.dimension)
    matrix = matrix.flatten(3)
    scale = _reciprocal(matrix.diagonal(dim1=2, dim2=3).to(weights[0]), least.flatten(2)).double().sqrt()
    values, vectors = torch.linalg.eigh(scale[..., None] * matrix * scale[..., None, :])
    vectors = scale[..., None] * vectors
    inverse = (vectors * torch.where(values > _NULL, 1 / values, 0)[..., None, :]) @ vectors.mT
    return level.flat(inverse.unflatten(3, level.shape)).to(weights[0])
