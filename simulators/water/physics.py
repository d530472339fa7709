"""The damped wave equation, h'' = c^2 laplacian(h - lift) - damping h', by velocity Verlet.

`lift` is the pressure of the paddles, as the height at which it would hold still water. It enters under
the Laplacian, as surface pressure does in the linear shallow-water equations, so paddles conserve volume.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

import difflab as dl
from difflab.language import Static, Value, func, ti


@func
def source_of(index: Value, size: Value, boundary: Static) -> Value:
    """Along one axis, the cell whose value a neighbour has. One beyond the edge stands for the boundary."""
    if ti.static(boundary == "periodic"):
        return ti.select(index < 0, size - 1, ti.select(index == size, 0, index))
    else:
        return ti.min(ti.max(index, 0), size - 1)


@func
def neighbour(field: dl.Frame, p: dl.Frame, i: Value, j: Value) -> Value:
    row, column = source_of(i, field.shape[0], p.boundary), source_of(j, field.shape[1], p.boundary)
    if ti.static(p.boundary == "fixed"):
        return ti.select((row == i) & (column == j), field[row, column], 0)
    else:
        return field[row, column]


@func
def laplacian(field: dl.Frame, p: dl.Frame, i: Value, j: Value) -> Value:
    vertical = neighbour(field, p, i - 1, j) + neighbour(field, p, i + 1, j)
    return vertical + neighbour(field, p, i, j - 1) + neighbour(field, p, i, j + 1) - 4 * field[i, j]


@func
def half_kick(height: dl.Frame, now: dl.Frame, p: dl.Frame, i: Value, j: Value) -> Value:
    curvature = laplacian(height, p, i, j)
    if ti.static(p.has_paddles):
        curvature -= laplacian(now.lift, p, i, j)
    return p.dt / 2 * p.courant * p.courant * curvature


@dl.stage(check_indices=False)
def press(now: dl.Frame, next: dl.Frame, p: dl.Frame, paddle: int, i: int, j: int) -> None:
    now.lift[i, j] += p.action[paddle] * p.down[paddle, i] * p.across[paddle, j]


@dl.stage
def read_gauge(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    now.observation[p.offset + k] = now.height[p.gauges[k, 0], p.gauges[k, 1]]


@dl.stage(check_indices=False)
def kick_and_drift(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    velocity = ti.exp(-p.damping * p.dt / 2) * now.velocity[i, j] + half_kick(now.height, now, p, i, j)
    now.midway[i, j] = velocity
    next.height[i, j] = now.height[i, j] + p.dt * velocity


@dl.stage(check_indices=False)
def kick(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    velocity = now.midway[i, j] + half_kick(next.height, now, p, i, j)
    next.velocity[i, j] = ti.exp(-p.damping * p.dt / 2) * velocity


def footprints(paddles: Tensor, radius: Tensor, size: Sequence[int], boundary: str) -> list[Tensor]:
    """Each paddle's Gaussian as two factors: (1 or batch, paddles, rows), and the same for columns."""
    factors = []
    for axis, cells in enumerate(size):
        offset = torch.arange(cells, dtype=paddles.dtype, device=paddles.device) - paddles[..., axis, None]
        if boundary == "periodic":  # the chord of a circle: smooth all the way round
            offset = cells / torch.pi * torch.sin(torch.pi / cells * offset)
        exponent = (offset / radius[:, None, None]).square() / 2
        factors.append(torch.where(exponent < 36, torch.exp(-exponent), 0))  # tails would be slow denormals
    return factors
