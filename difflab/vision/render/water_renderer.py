"""`WaterRenderer`: a pool seen from above, with a picture on its floor."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

import difflab as dl
from difflab import quantities
from difflab.errors import RangeError
from difflab.interfaces.states import run_parameters
from difflab.language import Device, Quantity
from difflab.migration import water as migration
from difflab.vision.render import caustics
from difflab.vision.render import water_shading as shading
from difflab.vision.render.renderer import Renderer
from difflab.vision.render.water_view import View

_DEPTH, _ATTENUATION = 60.0, (0.0022, 0.0005, 0.0001)  # in pixels
_ATTENUATION_IN_METRES = 2.2, 0.5, 0.1
_FOLLOWED = "pixel_size", "depth", "periodic"
MOST_TILT = math.radians(70)
_FEWEST_RAYS, _MOST_RAYS = 2, 4  # along a pixel's side


class WaterRenderer(Renderer):
    """From heights (batch, rows, columns) to images in sRGB, (batch, 3, rows, columns) like the floor, in 0..1.

    The heights cover the floor, with more or fewer cells than it has pixels. Light is summed linearly.

    Args:
        floor: The picture under the water, (3, rows, columns) in sRGB, in 0..1.
        pixel_size: The side of the floor's pixels. Heights and all other lengths are in its unit.
        depth: Of still water. By default 60 pixels.
        refractive_index: At least 1.
        refraction: Bend each pixel's rays by Snell's law.
        caustics: Let the surface focus sunlight on the floor.
        absorption: Dim each colour along its way down and up.
        reflection: Mirror the `sky` by Fresnel's equations.
        glints: Mirror the sun.
        attenuation: Of each colour, per unit of length. By default (0.0022, 0.0005, 0.0001) a pixel, or over a
            `Tank` so much a millimetre.
        sunlit: The share of the floor's light that comes straight from the sun, and so forms caustics.
        sky: Its colour in linear light, where a white floor is 1.
        sun_direction: (row, column, up), of any length.
        sun_brightness: Of its centre, where a white floor is 1.
        sun_width: In radians: its own, widened by ripples too fine for the grid.
        tilt: The radians by which the camera leans toward the last row, and toward the last column.
        distance: From the camera to the surface. If it is finite, the picture has perspective.
        exposure: A factor on all light.
        periodic: The surface and the floor go on past each side from the opposite one. Otherwise walls mirror them.
    """

    _inputs = ("height",)
    _tanks: tuple[dl.Simulator, ...] = ()  # the one that `of` follows, which is no submodule
    periodic = False
    floor: Tensor

    def __init__(
        self,
        floor: Quantity,
        *,
        pixel_size: Quantity = 1.0,
        depth: Quantity | None = None,
        refractive_index: Quantity = 1.333,
        refraction: bool = True,
        caustics: bool = True,
        absorption: bool = True,
        reflection: bool = True,
        glints: bool = True,
        attenuation: Quantity | None = None,
        sunlit: Quantity = 0.3,
        sky: Quantity = (0.45, 0.9, 1.35),
        sun_direction: Quantity = (-0.35, -0.25, 1.0),
        sun_brightness: Quantity = 50.0,
        sun_width: Quantity = 0.06,
        tilt: Quantity = (0.0, 0.0),
        distance: Quantity = math.inf,
        exposure: Quantity = 1.0,
        periodic: bool = False,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        pixel = quantities.size("pixel_size", _detached(pixel_size), may_be_zero=False)
        parameters = {
            "floor": floor,
            "depth": _DEPTH * pixel if depth is None else depth,
            "refractive_index": refractive_index,
            "attenuation": [rate / pixel for rate in _ATTENUATION] if attenuation is None else attenuation,
            "sunlit": sunlit,
            "sky": sky,
            "sun_direction": sun_direction,
            "sun_brightness": sun_brightness,
            "sun_width": sun_width,
            "pixel_size": pixel_size,
            "tilt": tilt,
            "distance": distance,
            "exposure": exposure,
        }
        super().__init__(parameters, dtype, device)
        self.refraction, self.caustics, self.absorption = refraction, caustics, absorption
        self.reflection, self.glints, self.periodic = reflection, glints, periodic
        if self.floor.dim() != 3 or len(self.floor) != 3 or not self.floor.numel():
            raise ValueError(
                f"floor must have shape (3, rows, columns), not {tuple(self.floor.shape)}. Use load_photo."
            )
        # Only here: an optimiser may step a floor a little past its range later.
        dl.Allowed(None, least=0, most=1).check("floor", self.parameter_values()["floor"])

    @classmethod
    def of(cls, tank: dl.Simulator, floor: Quantity, **keywords: Any) -> Self:
        """For the heights of a `Tank`, in metres. Its `cell` and `depth` are followed: those of a state's own run."""
        if not isinstance(tank, dl.Simulator) or not {"cell", "depth"} <= tank.parameter_values().keys():
            raise TypeError(f"WaterRenderer.of takes a Tank, not a {type(tank).__name__}. Use WaterRenderer(floor).")
        if taken := keywords.keys() & _FOLLOWED:
            raise ValueError(f"{min(taken)} follows from the tank. Leave it out.")
        keywords.setdefault("dtype", tank.dtype)
        keywords.setdefault("device", tank.device)
        keywords.setdefault("attenuation", _ATTENUATION_IN_METRES)
        cell = float(tank.parameter_values()["cell"].detach())  # until the floor's size is known
        renderer = cls(floor, pixel_size=cell, periodic=getattr(tank, "boundary", None) == "periodic", **keywords)
        flat = tank.initial_state().height
        renderer._check_proportions(flat)
        for name, length in renderer._lengths(tank.parameter_values(), flat).items():
            setattr(renderer, name, float(length.detach()))
        renderer._tanks = (tank,)
        return renderer

    def __setattr__(self, name: str, value: Any) -> None:
        if self._tanks and name in _FOLLOWED:
            raise AttributeError(f"{name} follows from the tank. Change that, or pass parameters= to a call.")
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        migration.add_camera(self)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        migration.add_stored_camera(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def forward(self, height: Tensor | dl.State, *, parameters: Mapping[str, Quantity] | None = None) -> Tensor:
        """`parameters` replaces physical parameters for this call, as in `rollout`."""
        return self._image([self._fitting(height)], self._with_tank(height, parameters), (3, *self.floor.shape[1:]))

    def _draw(self, inputs: Sequence[Tensor], p: dict[str, Tensor]) -> Tensor:
        floor, size = p.pop("floor"), self._size()
        height, p = _in_pixels(inputs[0], p)
        water = torch.stack([p["depth"], p["refractive_index"]], 1)
        toward_sun, finer = torch.nn.functional.normalize(p["sun_direction"]), self._cells_in_pixel(height)
        sunlight = (
            caustics.sunlight(height, size, finer, water, toward_sun, bool(self.periodic)) if self.caustics else height
        )
        lit = shading.light_floor(floor, sunlight, p["sunlit"], bool(self.caustics))
        count = max(finer, _FEWEST_RAYS)
        sun = torch.cat([toward_sun, p["sun_brightness"][:, None], p["sun_width"][:, None]], 1)
        effects = shading.Effects(
            *map(bool, (self.refraction, self.absorption, self.reflection, self.glints, self.periodic))
        )
        rays = self._view(p).rays(height, count)
        light = shading.shade(lit, *rays, water, p["attenuation"], p["sky"], sun, count, effects)
        has_highlights = bool(self.caustics or self.reflection or self.glints)
        image: Tensor = shading.develop(light.flatten(1), p["exposure"], has_highlights)
        return image.view(light.shape)

    def displacement(self, height: Tensor | dl.State, *, parameters: Mapping[str, Quantity] | None = None) -> Tensor:
        """How far the waves move each pixel's view of the floor: (batch, rows, columns, 2), in axis order."""
        height, parameters = self._fitting(height), self._with_tank(height, parameters)
        self._check_values([height])
        if not self.refraction:
            return height.new_zeros(len(height), *self._size(), 2)
        height, p = _in_pixels(height, self._values_for_run(parameters, len(height)))
        water = torch.stack([p["depth"], p["refractive_index"]], 1)
        shift: Tensor = shading.displace(*self._view(p).rays(height, 1), water)
        return shift * p["pixel_size"][:, None, None, None]

    def declare(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, dl.Allowed]:
        return {
            "floor": dl.Allowed((3, None, None)),
            "refractive_index": dl.Allowed(least=1),
            "sunlit": dl.Allowed(least=0, most=1),
            "sun_width": dl.Allowed(least=1e-6),
            "sun_direction": dl.Allowed((3,)),
            "pixel_size": dl.Allowed(above=0),
            "tilt": dl.Allowed((2,)),
            "distance": dl.Allowed(above=0, finite=False),
            **dict.fromkeys(("depth", "sun_brightness", "exposure"), dl.Allowed(least=0)),
            **dict.fromkeys(("attenuation", "sky"), dl.Allowed((3,), least=0)),
        }

    def check_parameters(self, values: Mapping[str, Tensor]) -> None:
        super().check_parameters(values)
        if (values["sun_direction"][:, 2] <= 0).any():
            raise RangeError("sun_direction is (row, column, up), and up must be positive: the sun has set.")
        if (values["tilt"].abs() > MOST_TILT).any():
            raise RangeError(f"tilt is in radians, and at most {MOST_TILT:.2f}. Convert degrees with math.radians.")
        if (values["distance"] < values["pixel_size"]).any():
            raise RangeError("distance is less than a pixel. It is in the unit of pixel_size, which is 1 by default.")

    def _with_tank(
        self, height: Tensor | dl.State, parameters: Mapping[str, Quantity] | None
    ) -> Mapping[str, Quantity] | None:
        """A state that a tank's rollout made has that run's lengths."""
        run, heights = run_parameters(height), self._field("height", height)
        run = run if run is not None and {"cell", "depth", "tension"} <= run.values.keys() else None
        for tank in self._tanks:
            values = dl.parameters_of(tank, height) if isinstance(height, dl.State) else tank.parameter_values()
            is_another_tanks = run is not None and not run.own_values(tank)
            return {**self._lengths(run.values if run and is_another_tanks else values, heights), **(parameters or {})}
        counts_pixels = run and "pixel_size" not in (parameters or {}) and self.pixel_size == 1
        if run and counts_pixels and (self._lengths(run.values, heights)["pixel_size"] != 1).any():
            raise ValueError(
                "This state is a Tank's, in metres, and the renderer counts in pixels. "
                "Build it with WaterRenderer.of(tank, floor)."
            )
        return parameters

    def _lengths(self, tank: Mapping[str, Tensor], heights: Tensor) -> dict[str, Tensor]:
        return {"pixel_size": tank["cell"] * (heights.shape[2] / self.floor.shape[2]), "depth": tank["depth"]}

    def _size(self) -> tuple[int, int]:
        return self.floor.shape[1], self.floor.shape[2]

    def _view(self, p: Mapping[str, Tensor]) -> View:
        return View(self._size(), p["tilt"], p["nearness"], p["depth"], p["refractive_index"], bool(self.periodic))

    def _cells_in_pixel(self, height: Tensor) -> int:
        return min(math.ceil(height.shape[2] / self.floor.shape[2]), _MOST_RAYS)

    def _fitting(self, height: Tensor | dl.State) -> Tensor:
        height = self._given("height", height, ("rows", "columns"))
        self._check_proportions(height)
        rays = max(self._cells_in_pixel(height), _FEWEST_RAYS) ** 2
        padded = (side + 2 * caustics.MARGIN + 1 for side in self._size())
        self._check_size("batch x pixels x rays x channels", len(height), *padded, rays, 3)
        return height

    def _check_proportions(self, height: Tensor) -> None:
        (rows, columns), (_, down, across) = self._size(), height.shape
        if not down * across or abs(down * columns - across * rows) >= max(rows, columns):
            raise ValueError(
                f"height must have shape (batch, {rows}, {columns}), or those proportions, not {tuple(height.shape)}. "
                "Crop the floor to the shape of the pool."
            )


def _detached(value: Quantity) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _in_pixels(height: Tensor, values: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    """With every parameter for each environment."""
    p = {name: value.expand(len(height), *value.shape[1:]) for name, value in values.items()}
    pixel = p["pixel_size"]
    lengths = {"depth": p["depth"] / pixel, "attenuation": p["attenuation"] * pixel[:, None]}
    return height / pixel[:, None, None], p | lengths | {"nearness": pixel / p["distance"]}
