"""What a simulator's `appearance` hook may say of it."""

from typing import Any

from difflab import arguments
from difflab.engine.simulator import Simulator

RENDERED = ("centre", "width", "radius", "box", "links", "link_anchors", "link_radius")  # as for `ParticleRenderer`
_FILMED = ("fixed", "ground", "walls", "is_liquid", "hulls", "meshes", "planes", "fields", "solid")


def appearance_of(sim: Simulator) -> dict[str, Any] | None:
    if (hook := getattr(sim, "_hook_appearance", None)) is None:
        return None
    appearance = dict(hook())
    for key in appearance:
        arguments.one_of("key of an appearance", key, RENDERED + _FILMED)
    return appearance
