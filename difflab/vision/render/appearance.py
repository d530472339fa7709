"""What a simulator's `appearance` hook may say of it."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.interfaces.modules import holding

RENDERED = ("centre", "width", "radius", "box", "links", "link_anchors", "link_radius")  # as for `ParticleRenderer`
_FILMED = ("fixed", "ground", "walls", "is_liquid", "hulls", "meshes", "planes", "fields", "solid")


def suited_renderer(shapes: Mapping[str, Sequence[int]]) -> str:
    """A sentence on what draws a state whose fields have these shapes, without the batch."""
    if "height" in shapes:
        return "A water surface needs a WaterRenderer."
    if len(shapes.get("density", ())) == 3:
        return "A density in 3-D needs a VolumeRenderer."
    if "density" in shapes:
        return "A density in 2-D is an image already: take state.density[:, None]."
    if "qpos" in shapes:
        return (
            "dl.film draws a robot. For a gradient, give a ParticleRenderer(size, eye=...) its bodies' poses(state)[0]."
        )
    return "Points need a ParticleRenderer(size, radius=...), which takes (batch, n, 2 or 3). dl.film draws any field."


def appearance_of(sim: dl.Simulator) -> dict[str, Any] | None:
    if not isinstance(sim, dl.Simulator) or not sim._has_hook("appearance"):
        return None
    appearance = dict(sim.appearance())
    for key in appearance:
        arguments.one_of("key of an appearance", key, RENDERED + _FILMED)
    return appearance


def in_environment(sim: dl.Simulator, values: Mapping[str, Tensor], environment: int) -> dl.Simulator:
    """A stand-in for `sim` that holds one environment's share of what `dl.parameters_of` gave."""
    return holding(sim, {name: value[environment if len(value) > 1 else 0] for name, value in values.items()})
