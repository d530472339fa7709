"""`WaterRenderer`: a pool seen from straight above, with a picture on its floor."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

import difflab as dl
from difflab.language import Device, Quantity
from difflab.vision.render import water_optics as optics
from difflab.vision.render.renderer import Renderer


class WaterRenderer(Renderer):
    """From heights (batch, rows, columns) to images (batch, 3, rows, columns) in 0..1. Lengths are in pixels.

    Args:
        floor: The picture under the water, (3, rows, columns) in 0..1.
        depth: Of still water.
        refractive_index: At least 1.
        refraction: Bend each pixel's ray by Snell's law.
        caustics: Let the surface focus sunlight on the floor.
        absorption: Dim each colour along its way down and up, at `attenuation` per pixel.
        reflection: Mirror the `sky` by Fresnel's equations.
        glints: Mirror the sun.
        sunlit: The share of the floor's light that comes straight from the sun, and so forms caustics.
        sky: Its colour overhead, where a white floor is 1. It brightens toward the sun.
        sun_direction: (row, column, up), of any length.
        sun_brightness: Of its centre, where a white floor is 1.
        sun_width: In radians: its own, widened by ripples too fine for the grid.
    """

    _inputs = ("height",)
    floor: Tensor

    def __init__(
        self,
        floor: Quantity,
        *,
        depth: Quantity = 60.0,
        refractive_index: Quantity = 1.333,
        refraction: bool = True,
        caustics: bool = True,
        absorption: bool = True,
        reflection: bool = True,
        glints: bool = True,
        attenuation: Quantity = (0.0022, 0.0005, 0.0001),
        sunlit: Quantity = 0.3,
        sky: Quantity = (1.5, 3.0, 4.5),
        sun_direction: Quantity = (-0.35, -0.25, 1.0),
        sun_brightness: Quantity = 50.0,
        sun_width: Quantity = 0.06,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        parameters = {
            "floor": floor,
            "depth": depth,
            "refractive_index": refractive_index,
            "attenuation": attenuation,
            "sunlit": sunlit,
            "sky": sky,
            "sun_direction": sun_direction,
            "sun_brightness": sun_brightness,
            "sun_width": sun_width,
        }
        super().__init__(parameters, dtype, device)
        self.refraction, self.caustics, self.absorption = refraction, caustics, absorption
        self.reflection, self.glints = reflection, glints
        if self.floor.dim() != 3 or len(self.floor) != 3 or not self.floor.numel():
            raise ValueError(
                f"floor must have shape (3, rows, columns), not {tuple(self.floor.shape)}. Use load_photo."
            )
        # Only here: an optimiser may step a floor a little past its range later.
        dl.Allowed(None, least=0, most=1).check("floor", self.parameter_values()["floor"])

    def forward(self, height: Tensor | dl.State, *, parameters: Mapping[str, Quantity] | None = None) -> Tensor:
        """`parameters` replaces physical parameters for this call, as in `rollout`."""
        return self._image([self._fitting(height)], parameters, (3, *self.floor.shape[1:]))

    def _draw(self, inputs: Sequence[Tensor], p: dict[str, Tensor]) -> Tensor:
        height, floor = inputs[0], p.pop("floor")
        p = _for_each(p, len(height))
        shift = self._shift(height, p)
        # Sharp interpolation overshoots at edges.
        unlit = optics.look_up(floor, shift, False) if self.refraction else floor.expand(len(height), -1, -1, -1)
        unlit = torch.where((unlit < 0) | (unlit > 1), unlit.detach().clamp(0, 1), unlit)
        if self.absorption:
            column = (p["depth"][:, None, None] + height).relu()
            path = column + (column.square() + shift.square().sum(-1) + 1e-12).sqrt()
            unlit = unlit * torch.exp(-p["attenuation"][:, :, None, None] * path[:, None])
        lit, sun = unlit, torch.nn.functional.normalize(p["sun_direction"], dim=1)
        if self.caustics:
            # Sunlight is gathered where it would fall under flat water, so that the pool casts no shadow.
            sunward = p["depth"], p["refractive_index"], sun
            slant = optics.refract(height.new_zeros(len(height), 1, 1), *sunward)
            light = optics.focus(optics.refract(height, *sunward) - slant)
            seen = optics.look_up(light[:, None], shift - slant, True)
            lit = lit * (1 + p["sunlit"][:, None, None, None] * (seen - 1))
        if self.reflection or self.glints:
            reflectance, halo, glint = (
                x[:, None] for x in optics.reflect(height, p["refractive_index"], sun, p["sun_width"])
            )
            if self.reflection:
                lit = torch.lerp(lit, p["sky"][:, :, None, None] * halo, reflectance)
            if self.glints:
                lit = lit + p["sun_brightness"][:, None, None, None] * reflectance * glint
        image: Tensor = optics.roll_off(unlit.flatten(), lit.flatten())
        return image.view(lit.shape)

    def displacement(self, height: Tensor, *, parameters: Mapping[str, Quantity] | None = None) -> Tensor:
        """How far refraction moves each pixel's view of the floor: (batch, rows, columns, 2), in axis order."""
        height = self._fitting(height)
        self._check_values([height])
        return self._shift(height, _for_each(self._values_for_run(parameters, len(height)), len(height)))

    def declare(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, dl.Allowed]:
        return {
            "floor": dl.Allowed((3, None, None)),
            "refractive_index": dl.Allowed(least=1),
            "sunlit": dl.Allowed(least=0, most=1),
            "sun_width": dl.Allowed(least=1e-6),
            "sun_direction": dl.Allowed((3,)),
            **dict.fromkeys(("depth", "sun_brightness"), dl.Allowed(least=0)),
            **dict.fromkeys(("attenuation", "sky"), dl.Allowed((3,), least=0)),
        }

    def check_parameters(self, values: Mapping[str, Tensor]) -> None:
        super().check_parameters(values)
        if (values["sun_direction"][:, 2] <= 0).any():
            raise ValueError("sun_direction is (row, column, up), and up must be positive: the sun has set.")

    def _fitting(self, height: Tensor | dl.State) -> Tensor:
        height = self._given("height", height, self.floor.shape[1:])
        self._check_size("batch x pixels x channels", *height.shape, 3)
        return height

    def _shift(self, height: Tensor, p: Mapping[str, Tensor]) -> Tensor:
        if not self.refraction:
            return height.new_zeros(*height.shape, 2)
        overhead = height.new_tensor([0, 0, 1]).expand(len(height), 3)
        shift: Tensor = optics.refract(height, p["depth"], p["refractive_index"], overhead)
        return shift


def _for_each(values: Mapping[str, Tensor], batch: int) -> dict[str, Tensor]:
    return {name: value.expand(batch, *value.shape[1:]) for name, value in values.items()}
