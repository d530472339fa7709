"""The simulator and the renderer of an attack, from those that were given and their lengths."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import difflab as dl
from difflab import quantities
from difflab.interfaces.states import fields_of
from difflab.simulators import Tank, Water
from difflab.vision import WaterRenderer


def scene_of(
    photos: Tensor,
    sim: dl.Simulator | None,
    camera: WaterRenderer | None,
    pixel_size: float | None,
    depth: float | None,
    courant: float | None,
) -> tuple[dl.Simulator, WaterRenderer]:
    if sim is not None and courant is not None:
        raise ValueError("courant is for the default simulator. Leave it out, or give it to your own Water.")
    if camera is not None and (pixel_size is not None or depth is not None):
        raise ValueError("pixel_size and depth are for the default renderer. Give them to your own instead.")
    if sim is None:
        courant = quantities.size("courant", 0.5 if courant is None else courant, most=0.707)
        sim = Water(tuple(photos.shape[2:]), courant=courant, dtype=photos.dtype, device=photos.device)
    _check_simulator(sim, photos)
    given = {name: own for name, own in (("pixel_size", pixel_size), ("depth", depth)) if own is not None}
    lengths: dict[str, Any] = {name: quantities.size(name, own, may_be_zero=False) for name, own in given.items()}
    if camera is not None:
        _check_renderer(camera, photos)
    if not isinstance(sim, Tank):
        return sim, camera or WaterRenderer(photos[0], **lengths)
    matched = WaterRenderer.of(sim, photos[0])
    if camera is None:
        _check_lengths(lengths, matched, "Leave it out, and give the Tank its cell and depth.")
        return sim, matched
    _check_lengths({"pixel_size": camera.pixel_size, "depth": camera.depth}, matched, "Use WaterRenderer.of.")
    return sim, camera


def _check_lengths(lengths: Mapping[str, Any], matched: WaterRenderer, cure: str) -> None:
    for name, length in lengths.items():
        given, own = float(torch.as_tensor(length).detach()), float(getattr(matched, name))
        if abs(given - own) > 1e-4 * own:
            raise ValueError(f"The {name} is {given:g}, but over this Tank it must be {own:g} metres. {cure}")


def _check_simulator(sim: dl.Simulator, photos: Tensor) -> None:
    fields = fields_of(sim.initial_state()) if isinstance(sim, dl.Simulator) else {}
    if "height" not in fields or fields["height"].dim() != 3:
        raise TypeError(f"simulator must be one with a grid of heights, such as a Tank, not a {type(sim).__name__}.")
    _check_placement("simulator", sim, photos)


def _check_renderer(camera: WaterRenderer, photos: Tensor) -> None:
    if not isinstance(camera, WaterRenderer):
        raise TypeError(f"renderer must be a WaterRenderer, not a {type(camera).__name__}.")
    _check_placement("renderer", camera, photos)
    if camera.floor.shape != photos.shape[1:]:
        raise ValueError(
            f"The renderer's floor has shape {tuple(camera.floor.shape)}, and a photo {tuple(photos.shape[1:])}. "
            "Build it on one of the photos."
        )


def _check_placement(name: str, module: dl.Simulator | WaterRenderer, photos: Tensor) -> None:
    if (module.dtype, module.device) != (photos.dtype, photos.device):
        raise TypeError(
            f"The {name} is {module.dtype} on {module.device}, and the photos are {photos.dtype} on {photos.device}. "
            "Convert one."
        )
