"""The cameras and the light under which an attack must work."""

import dataclasses
import math

import torch
from torch import Tensor

from difflab.vision.render.water_renderer import WaterRenderer


@dataclasses.dataclass(frozen=True)
class Conditions:
    """How far they may be from a renderer's own: the camera and the sun by an angle, and the exposure by a factor."""

    tilt: float = 0.0
    sun: float = 0.0
    exposure: float = 1.0

    @property
    def vary(self) -> bool:
        return self != Conditions()

    def draw(self, camera: WaterRenderer, generator: torch.Generator) -> dict[str, Tensor]:
        """Parameters for one call of the `camera`, evenly within those bounds."""
        own, drawn = {name: value.detach() for name, value in camera.parameter_values().items()}, {}
        if self.tilt:
            drawn["tilt"] = own["tilt"] + _in_disc(self.tilt, generator).to(own["tilt"])
        if self.sun:
            drawn["sun_direction"] = _turned(own["sun_direction"][0], _in_disc(self.sun, generator))
        if self.exposure != 1:
            power = 2 * float(torch.rand((), generator=generator, device="cpu")) - 1
            drawn["exposure"] = own["exposure"] * self.exposure**power
        return drawn


def _in_disc(radius: float, generator: torch.Generator) -> Tensor:
    area, turn = torch.rand(2, generator=generator, device="cpu")
    return torch.stack([torch.cos(math.tau * turn), torch.sin(math.tau * turn)]) * (radius * math.sqrt(area))


def _turned(direction: Tensor, angles: Tensor) -> Tensor:
    """By these two, across itself. It stays above the horizon."""
    unit, angles = direction / direction.norm(), angles.to(direction)
    across = torch.linalg.cross(unit, unit.new_tensor([0, 1, 0]))
    across = across / across.norm()
    sideways = angles[0] * across + angles[1] * torch.linalg.cross(unit, across)
    turned = angles.norm().cos() * unit + torch.sinc(angles.norm() / math.pi) * sideways
    return torch.cat([turned[:2], turned[2:].clamp(min=0.01)])
