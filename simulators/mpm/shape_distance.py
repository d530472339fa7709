"""A loss between two shapes that are given as points."""

import math

import torch
from torch import Tensor

from difflab import arguments

_GOLDEN = (math.sqrt(5) - 1) / 2


def shape_distance(points: Tensor, target: Tensor, directions: int = 32) -> Tensor:
    """The squared sliced Wasserstein distance (Rabin et al., 2011), scaled so that a shift by t gives about |t|².

    Along each direction, both shapes are sorted and equal shares of them are paired. So no point needs a partner,
    the counts may differ, and shapes pull each other however far apart they are. It takes time n log n.

    Args:
        points: (..., n, 2 or 3), such as a state's `x`. The result has the leading axes of both, broadcast.
        target: (..., m, 2 or 3), such as a shape's `fill`.
        directions: More see finer detail.
    """
    for name, given in (("points", points), ("target", target)):
        if not isinstance(given, Tensor) or not given.is_floating_point():
            raise TypeError(f"{name} must be a tensor of floats, such as state.x or Box(...).fill(spacing).")
        if given.dim() < 2 or given.shape[-1] not in (2, 3) or not given.shape[-2]:
            raise ValueError(f"{name} must have shape (..., n, 2 or 3) with n above 0, not {tuple(given.shape)}.")
    (n, dimension), m = points.shape[-2:], target.shape[-2]
    if target.shape[-1] != dimension:
        raise ValueError(f"points are {dimension}-D, but target is {target.shape[-1]}-D. Give both the same.")
    batches = zip(reversed(points.shape[:-2]), reversed(target.shape[:-2]), strict=False)
    if any(ours != theirs and 1 not in (ours, theirs) for ours, theirs in batches):
        shapes = f"points {tuple(points.shape)} and target {tuple(target.shape)}"
        raise ValueError(f"{shapes} must have the same batch, or one of them none.")
    lines = _directions(arguments.count("directions", directions, least=dimension), dimension).to(points)
    with torch.autocast(points.device.type, enabled=False):
        ours, theirs = ((lines @ shape.to(points).mT).sort().values for shape in (points, target))
    # Each is a staircase in the share of points passed. These are the steps of either, in units of 1 / (n m).
    steps = torch.cat([m * torch.arange(n, device=points.device), n * torch.arange(m, device=points.device)]).sort()[0]
    widths = steps.diff(append=steps.new_full((1,), n * m)).to(points) / (n * m)
    return dimension * ((ours[..., steps // m] - theirs[..., steps // n]).square() * widths).sum(-1).mean(-1)


def _directions(count: int, dimension: int) -> Tensor:
    """Evenly over half a circle or sphere, and along no row of a lattice, where points would tie."""
    turns = torch.arange(count, dtype=torch.float64, device="cpu") + _GOLDEN
    if dimension == 2:
        return torch.stack([(math.pi * turns / count).cos(), (math.pi * turns / count).sin()], 1)
    height, around = (turns + 0.5 - _GOLDEN) / count, 2 * math.pi * _GOLDEN * turns
    ring = (1 - height**2).sqrt()
    return torch.stack([ring * around.cos(), height, ring * around.sin()], 1)
