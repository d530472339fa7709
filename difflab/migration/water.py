"""Opens a `WaterRenderer` from when its camera was fixed, and it summed light in sRGB."""

import math
from typing import Any

import torch
from torch import Tensor

_CAMERA = {"pixel_size": 1.0, "tilt": (0.0, 0.0), "distance": math.inf, "exposure": 1.0}
_FORMER_SKY, _SKY = (1.5, 3.0, 4.5), (0.45, 0.9, 1.35)  # the defaults


def _is_former_default(sky: Tensor) -> bool:
    return not sky.is_meta and tuple(sky.flatten().tolist()) == _FORMER_SKY


def add_camera(renderer: Any) -> None:
    if "tilt" in renderer._parameter_names:
        return
    renderer._parameter_names += tuple(_CAMERA)
    for name, value in _CAMERA.items():
        renderer.register_constant(name, value)
    if "sky" in renderer._buffers and _is_former_default(renderer.sky):
        renderer.register_constant("sky", _SKY)


def add_stored_camera(state_dict: dict[str, Tensor], prefix: str) -> None:
    if prefix + "sky" not in state_dict or any(prefix + name in state_dict for name in _CAMERA):
        return
    added = _CAMERA | ({"sky": _SKY} if _is_former_default(state_dict[prefix + "sky"]) else {})
    state_dict.update({prefix + name: torch.tensor(value, dtype=torch.float64) for name, value in added.items()})
