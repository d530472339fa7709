"""`VolumeRenderer`: a grid of density and colour, seen through pinhole cameras."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

import difflab as dl
from difflab import arguments
from difflab.language import Device, Quantity
from difflab.vision.photo import MAX_PIXELS
from difflab.vision.render import pinhole, ray_march
from difflab.vision.render.renderer import Renderer

_MOST_CHANNELS = 16


class VolumeRenderer(Renderer):
    """From a density (batch, depth, rows, columns) to images (batch, cameras, channels, rows, columns).

    The voxels are cubes. The grid's middle is that of the unit cube, and its longest side has length 1. Seen from
    along +z it stands like an image: columns run along x, rows down y, and depth away, along -z.

    Args:
        size: Of each image: n, or (rows, columns).
        eye: Each camera's place, (cameras, 3), or (3,) for one. It may lie inside the grid.
        centre: The point that it looks at. This and the next two are one value, or one for each camera.
        up: The direction that is upward in its image.
        field_of_view: Its angle from left to right, in degrees.
        background: A number, or a colour.
        samples: Along each ray's way through the grid. By default, 1.5 for each voxel of the longest side.
    """

    _inputs = ("density", "colour")

    def __init__(
        self,
        size: int | Sequence[int] = 128,
        *,
        eye: Quantity = (0.5, 0.5, 2.5),
        centre: Quantity = (0.5, 0.5, 0.5),
        up: Quantity = (0.0, 1.0, 0.0),
        field_of_view: Quantity = 40.0,
        background: Quantity = 0.0,
        samples: int | None = None,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        parameters = {"eye": eye, "centre": centre, "up": up, "field_of_view": field_of_view, "background": background}
        super().__init__(parameters, dtype, device)
        self._size = arguments.sides(size, MAX_PIXELS)
        self._samples = None if samples is None else arguments.count("samples", samples)
        self.parameter_values()

    def forward(
        self,
        density: Tensor | dl.State,
        colour: Tensor | None = None,
        *,
        parameters: Mapping[str, Quantity] | None = None,
    ) -> Tensor:
        """`density` is the rate of absorption along a unit of length.

        `colour` is (batch, channels, depth, rows, columns).
        Without a colour the volume is white in one channel, so over a background of 0 the image is its opacity.
        `parameters` replaces some for this call, as in `rollout`.
        """
        density = self._given("density", density, ("depth", "rows", "columns"))
        colour = density.new_ones(()).expand_as(density)[:, None] if colour is None else colour
        colour = self._given("colour", colour, ("channels", *density.shape[1:]))
        if len(colour) != len(density) or colour.shape[1] > _MOST_CHANNELS or 0 in colour.shape[1:]:
            raise ValueError(
                f"A volume needs a voxel or more, and a colour with its batch and 1 to {_MOST_CHANNELS} channels. "
                f"The density has shape {tuple(density.shape)}, and the colour {tuple(colour.shape)}."
            )
        eye = self.parameter_values(parameters, len(density))["eye"]
        cameras = eye.shape[1] if eye.dim() > 2 else 1
        per_pixel = colour.shape[1] + 1
        self._check_size("batch x voxels x (channels + 1)", *density.shape, per_pixel)
        self._check_size("batch x cameras x pixels x (channels + 1)", len(density), cameras, *self._size, per_pixel)
        return self._image([density, colour], parameters, (cameras, colour.shape[1], *self._size))

    def declare(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, dl.Allowed]:
        return dict.fromkeys(("eye", "centre", "up", "field_of_view", "background"), dl.Allowed(None))

    def check_parameters(self, values: Mapping[str, Tensor]) -> None:
        cameras = values["eye"].shape[1:2] if values["eye"].dim() > 2 else (1,)
        for name, shape in {"eye": (3,), "centre": (3,), "up": (3,), "field_of_view": ()}.items():
            dl.Allowed((*cameras, *shape) if values[name].dim() > len(shape) + 1 else shape).check(name, values[name])
        dl.Allowed((None,), each=True).check("background", values["background"])
        pinhole.check(values)

    def _draw(self, inputs: Sequence[Tensor], p: dict[str, Tensor]) -> Tensor:
        density, colour = inputs
        background = p["background"].view(len(p["background"]), 1, p["background"].shape[1:].numel(), 1, 1)
        if background.shape[2] not in (1, colour.shape[1]):
            raise ValueError(f"background has {background.shape[2]} channels, and the colour {colour.shape[1]}.")
        views = max(len(p[name]) for name in ("eye", "centre", "up", "field_of_view"))
        self._check_size("cameras x pixels x 7 for a ray", views, p["eye"].shape[1:-1].numel(), *self._size, 7)
        samples = self._samples or math.ceil(1.5 * max(density.shape[1:]))
        rays = self._rays(p, density.shape[1:], samples)
        grid = torch.cat([colour.movedim(1, 4), density[..., None]], dim=4)
        seen = ray_march.march(grid, rays.flatten(1, 3), samples, rays.requires_grad)
        seen = seen.unflatten(1, rays.shape[1:4]).movedim(4, 2)
        return torch.addcmul(seen[:, :, :-1], 1 - seen[:, :, -1:], background).contiguous()

    def _rays(self, p: Mapping[str, Tensor], shape: Sequence[int], samples: int) -> Tensor:
        """(1 or batch, cameras, rows, columns, 7), as `ray_march` takes them."""
        points = (p[name] if p[name].dim() > 2 else p[name][:, None] for name in ("eye", "centre", "up"))
        angle = p["field_of_view"].view(len(p["field_of_view"]), p["field_of_view"].shape[1:].numel(), 1)
        eye, centre, up, focal = torch.broadcast_tensors(*points, pinhole.focal_length(angle, self._size[1]))
        rows, columns = (torch.arange(side).to(eye) + (1 - side) / 2 for side in self._size)
        pixels = torch.cartesian_prod(rows, columns).flip(1)
        from_eye = pad(pixels / focal[:, :, None, :1], (0, 1), value=1.0)
        heading = pinhole.combined(from_eye, pinhole.axes(eye, centre, up))

        # From here on, along the grid's axes, in voxels from its middle.
        scale, half = max(shape) * eye.new_tensor([-1, -1, 1]), eye.new_tensor(shape) / 2
        origin, heading = (eye[:, :, None] - 0.5).flip(3) * scale, normalize(heading, dim=3).flip(3) * scale
        slant = torch.where(heading.abs() > 1e-9, heading, 1e-9)
        middle, reach = -origin / slant, half / slant.abs()
        enter, leave = (middle - reach).amax(3, keepdim=True).relu(), (middle + reach).amin(3, keepdim=True)
        length, enter = (leave - enter).relu() / samples, torch.where(leave > enter, enter, 0)
        rays = torch.cat([origin + enter * heading + half - 0.5, length * heading, length], dim=3)
        return rays.view(*rays.shape[:2], *self._size, 7)
