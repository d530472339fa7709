"""Opens an `MPM` that was pickled before its particles had volumes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def add_volumes(sim: Any, measure: Callable[[Tensor, int], Tensor], on_load: Callable[..., None]) -> None:
    """`measure` gives the volumes of particles on a grid of so many cells. `on_load` measures them again."""
    if "default_volume" in sim._buffers:
        return
    sim.register_constant("default_volume", measure(sim.default_x, sim.grid).cpu().numpy())
    sim.register_buffer("default_volume", sim.default_volume, persistent=False)
    sim.register_load_state_dict_post_hook(on_load)
    sim._step_fields += ("volume",)
