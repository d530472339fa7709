"""Rotations in torch. A quaternion has w first, on the last axis."""

import torch
from torch import Tensor


def cross(a: Tensor, b: Tensor) -> Tensor:
    a, b = torch.broadcast_tensors(a, b)
    return torch.cross(a, b, dim=-1)


def conjugate(q: Tensor) -> Tensor:
    return torch.cat([q[..., :1], -q[..., 1:]], -1)


def product(a: Tensor, b: Tensor) -> Tensor:
    (s, u), (t, v) = a.split([1, 3], -1), b.split([1, 3], -1)
    return torch.cat([s * t - (u * v).sum(-1, keepdim=True), s * v + t * u + cross(u, v)], -1)


def rotated(q: Tensor, vector: Tensor) -> Tensor:
    twice = 2 * cross(q[..., 1:], vector)
    return vector + q[..., :1] * twice + cross(q[..., 1:], twice)


def rates(q: Tensor) -> Tensor:
    """(..., 4, 3): how q changes as it spins about each of its own axes, which is q (0, ω) / 2."""
    w, x, y, z = (q / 2).unbind(-1)
    minus_x, minus_y, minus_z = -x, -y, -z
    entries = minus_x, minus_y, minus_z, w, minus_z, y, z, w, minus_x, minus_y, x, w
    return torch.unflatten(torch.stack(entries, -1), -1, (4, 3))
