"""Arguments that the simulators on a grid share: its size, places on it, and fans."""

import math
import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from difflab import arguments
from difflab.language import Quantity
from difflab.simulators import elements

MAX_CELLS, MAX_PLACES = 2**28, 2**16
_STEPS = {2: [(math.sqrt(5) - 1) / 2], 3: [0.7548776662466927, 0.5698402909980532]}  # by the golden and plastic ratios


def places(name: str, given: Quantity, shape: Sequence[int]) -> Quantity:
    """(n, axes) positions as given, or for a count, a lattice of irrational steps: even for any n and any box."""
    if given is None or isinstance(given, numbers.Number):
        count = arguments.count(name, given or 0, least=0, most=MAX_PLACES)
        index = torch.arange(count, dtype=torch.float64, device="cpu")
        unit = torch.stack([(index + 0.5) / count, *((0.5 + index * step) % 1 for step in _STEPS[len(shape)])], dim=1)
        return (unit * (unit.new_tensor(shape) - 1)).numpy()
    places = elements.plain(name, given)
    if places.numel() and (places.dim() != 2 or places.shape[1] != len(shape)):
        axes = "(row, column)" if len(shape) == 2 else "(depth, row, column)"
        raise ValueError(f"{name} must be a count or a list of {axes}, not of shape {tuple(places.shape)}.")
    return arguments.floats(given) if places.numel() else places.reshape(0, len(shape)).numpy()


def at_centres(velocity: Tensor, upper_faces: Sequence[Tensor | None]) -> Tensor:
    """A staggered velocity, (batch, ..., axes), from each axis's last faces. None stands for the first ones."""
    parts = []
    for axis, (lower, last) in enumerate(zip(velocity.unbind(-1), upper_faces, strict=True), 1):
        last = lower.narrow(axis, 0, 1) if last is None else last.unsqueeze(axis)
        parts.append((lower + torch.cat([lower, last], axis).narrow(axis, 1, lower.shape[axis])) / 2)
    return torch.stack(parts, dim=-1)


def footprints(fans: Tensor, radius: Tensor, shape: Sequence[int], axis: int, is_periodic: bool) -> Tensor:
    """(1 or batch, fans, cells, component): one axis's factor of each fan's Gaussian, on a staggered grid's faces."""
    size = shape[axis]
    faces = torch.arange(size, dtype=fans.dtype, device=fans.device)[:, None].repeat(1, len(shape))
    faces[:, axis] -= 0.5
    offset = faces - fans[:, :, axis, None, None]
    if is_periodic:
        offset = (offset + size / 2) % size - size / 2
    return torch.exp(-0.5 * (offset / radius[:, None, None, None]) ** 2)
