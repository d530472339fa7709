"""A pinhole camera at `eye` that looks at `centre`, with `up` upward and `field_of_view` degrees from left to right."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import normalize

import difflab as dl


def axes(eye: Tensor, centre: Tensor, up: Tensor) -> Tensor:
    """(..., 3, 3): the directions of columns, rows and depth."""
    ahead = normalize(centre - eye, dim=-1)
    right = normalize(torch.linalg.cross(ahead, up.expand_as(ahead)), dim=-1)
    return torch.stack([right, torch.linalg.cross(ahead, right), ahead], dim=-2)


def combined(weights: Tensor, rows: Tensor) -> Tensor:
    """`weights @ rows` for three rows. Autocast would round a matrix product, also in a backward pass."""
    (a, b, c), (first, second, third) = weights.split(1, dim=-1), rows.split(1, dim=-2)
    return torch.addcmul(torch.addcmul(a * first, b, second), c, third)


def focal_length(field_of_view: Tensor, columns: int) -> Tensor:
    """In pixels."""
    return columns / 2 / (field_of_view.deg2rad() / 2).tan()


def check(values: Mapping[str, Tensor]) -> None:
    """Each has a leading axis, and may have one for cameras after it."""
    dl.Allowed(None, least=1e-3, most=179).check("field_of_view", values["field_of_view"])
    eye, centre, up = (
        values[name] if values[name].dim() > 2 else values[name][:, None] for name in ("eye", "centre", "up")
    )
    ahead, up = torch.broadcast_tensors(normalize(centre - eye, dim=-1), normalize(up, dim=-1))
    if not (torch.linalg.cross(ahead, up).norm(dim=-1) > 1e-4).all():
        raise ValueError("A camera's eye is at its centre, or it looks along up. Move the eye, or give another up.")
