"""A particle's size in kernels: its volume over that of the usual particle, which is half a cell wide.

Stages count mass in those volumes. Sizes come from the state's `volume`, or else from a table of the simulator's own.
Among solids of one size that meet no tool, it cancels, and is left out.
"""

from typing import Any

from torch import Tensor

import difflab as dl
from difflab.language import Value, func, ti


@func
def size_of(now: dl.Frame, p: dl.Frame, i: Value) -> Value:
    if ti.static(p.sizes_from == "state"):
        return now.volume[i] * (2.0 * p.cells) ** p.dimension
    elif ti.static(p.sizes_from == "table"):
        return p.particle_size[i]
    else:
        return 1.0


@func
def size_adjoint(grad: dl.Frame, p: dl.Frame, i: Value, by_size: Value) -> None:
    if ti.static(p.sizes_from == "state"):
        grad.now.volume[i] += by_size * (2.0 * p.cells) ** p.dimension


@dl.stage(check_indices=False)
def keep_volume(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    next.volume[i] = now.volume[i]


def usual_volume(cells: int, dimension: int) -> float:
    return (0.5 / cells) ** dimension


def derive(own: Tensor, usual: float, is_in_state: bool, is_needed: bool) -> dict[str, Any]:
    """`own` has the simulator's volumes."""
    if is_in_state or not (is_needed or (own != own[0]).any()):
        return {"sizes_from": "state" if is_in_state else "nowhere"}
    return {"sizes_from": "table", "particle_size": own[None] / usual}
