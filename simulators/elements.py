"""Arguments that several simulators share: one value or one for each element, and pairs of indices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import difflab as dl
from difflab.language import Quantity

_MOST_LABELS = 2**24


def plain(name: str, given: Quantity) -> Tensor:
    """A float64 copy to compute defaults and sizes from. An argument that goes nowhere else needs `dl.constant`."""
    with torch.no_grad():
        return dl.constant(name, given)


def positions(name: str, given: Quantity, dimensions: tuple[int, ...]) -> Tensor:
    points = plain(name, given)
    if points.dim() != 2 or points.shape[1] not in dimensions or not len(points) or not points.isfinite().all():
        wanted = " or ".join(f"(n, {dimension})" for dimension in dimensions)
        raise ValueError(f"{name} must be finite numbers of shape {wanted}, not of shape {tuple(points.shape)}.")
    return points


def pairs(name: str, given: Quantity, count: int, least: int = 0) -> Tensor:
    """(m, 2) indices from `least` to below `count`, two different ones in each row."""
    indices = dl.constant(name, given)
    indices = indices.reshape(0, 2) if not indices.numel() else indices
    if indices.dim() != 2 or indices.shape[1] != 2 or (indices != indices.round()).any():
        raise ValueError(f"{name} must be a list of pairs of indices, such as [[0, 1], [1, 2]].")
    wrong = ((indices < least) | (indices >= count)).any(1) | (indices[:, 0] == indices[:, 1])
    if wrong.any():
        row = int(wrong.nonzero()[0])
        found = indices[row].long().tolist()
        raise ValueError(f"{name}[{row}] is {found}. Give two different indices from {least} to {count - 1}.")
    return indices.int()


def labels(name: str, given: Quantity, count: int) -> Tensor:
    """(count,) indices, where -1 means none, from one for all elements or one for each."""
    return integers(name, given, count, -1, _MOST_LABELS)


def integers(name: str, given: Quantity, count: int, least: int, most: int) -> Tensor:
    """(count,), from one for all elements or one for each."""
    values = dl.constant(name, given)
    if values.shape not in ((), (count,)):
        raise ValueError(f"{name} must be one index, or one for each of {count}, not of shape {tuple(values.shape)}.")
    if (wrong := (values != values.round()) | (values < least) | (values > most)).any():
        raise ValueError(f"{name} must hold whole numbers from {least:,} to {most:,}, not {values[wrong][0]:g}.")
    return values.int().expand(count).clone()


def joined(parts: Sequence[Tensor], dim: int = 1) -> Tensor:
    """`torch.cat`, of tensors whose leading axis is 1 or the batch."""
    batch = next((len(part) for part in parts if len(part) != 1), 1)
    return torch.cat([part.expand(batch, *part.shape[1:]) for part in parts], dim)


def framing(points: Tensor, margin: float = 2.0) -> dict[str, Any]:
    """The arguments with which `ParticleRenderer` shows these points, and `margin` times as much."""
    low, high = points.detach().aminmax(dim=0)
    width = margin * float((high - low).max()) or 1.0
    return {"centre": ((low + high) / 2).tolist(), "width": width, "radius": width / 80, "link_radius": width / 250}
