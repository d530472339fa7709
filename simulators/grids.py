"""Arguments that the simulators on a grid share: its size, and places on it."""

import math
import numbers

import torch

from difflab import arguments
from difflab.language import Quantity
from difflab.simulators import elements

MAX_CELLS, MAX_PLACES = 2**28, 2**16


def places(name: str, given: Quantity, shape: tuple[int, int]) -> Quantity:
    """(n, 2) positions as given, or for a count, a golden-ratio lattice: even for any n and any rectangle."""
    if given is None or isinstance(given, numbers.Number):
        count = arguments.count(name, given or 0, least=0, most=MAX_PLACES)
        index = torch.arange(count, dtype=torch.float64, device="cpu")
        unit = torch.stack([(index + 0.5) / count, (0.5 + index * (math.sqrt(5) - 1) / 2) % 1], dim=1)
        return (unit * (unit.new_tensor(shape) - 1)).numpy()
    places = elements.plain(name, given)
    if places.numel() and (places.dim() != 2 or places.shape[1] != 2):
        raise ValueError(f"{name} must be a count or a list of (row, column), not of shape {tuple(places.shape)}.")
    return arguments.floats(given) if places.numel() else places.reshape(0, 2).numpy()
