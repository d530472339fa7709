"""Smooth ripples, and the measures that tell real waves from pixel noise."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import difflab as dl
from difflab.language import Array, Static, Value, func, ti
from difflab.vision.render.water_surface import mirrored

SHORTEST_WAVELENGTH = 8  # pixels
_EIGHTH_ORDER = 1 / 280, -4 / 105, 1 / 5, -4 / 5, 0.0, 4 / 5, -1 / 5, 4 / 105, -1 / 280  # a central difference


class Ripples(nn.Module):
    """Maps amplitudes to a surface made of a pool's standing waves, none shorter than `shortest` pixels.

    Amplitudes of unit variance give a root-mean-square slope of about `slope`, shared equally between the waves.
    """

    down: Tensor
    across: Tensor
    gain: Tensor
    wavenumber: Tensor  # of each amplitude, in radians a pixel

    def __init__(
        self, size: int | Sequence[int], shortest: float, slope: float = 1.0, boundary: str = "reflect"
    ) -> None:
        super().__init__()
        wavenumbers = []
        for name, side in zip(("down", "across"), (size, size) if isinstance(size, int) else size, strict=True):
            order = torch.arange(min(int(2 * side / shortest) + 1, side))
            waves = {"periodic": _periodic_waves, "fixed": _pinned_waves}.get(boundary, _standing_waves)(
                side, len(order)
            )
            self.register_buffer(name, waves.to(torch.get_default_dtype()), persistent=False)
            wavenumbers.append(math.pi / side * (order + order % 2 * (boundary == "periodic")))
        length = torch.hypot(wavenumbers[0][:, None], wavenumbers[1])
        self.register_buffer("wavenumber", length, persistent=False)
        kept = (length > 0) & (length <= 2 * math.pi / shortest)
        longest = 2 * math.pi / 64  # a swell longer than this would need great heights for its slope
        gain = kept * 2 * slope / kept.sum().sqrt() / length.clamp(min=longest)
        self.register_buffer("gain", gain, persistent=False)

    @property
    def shape(self) -> Sequence[int]:
        return self.gain.shape

    def forward(self, amplitudes: Tensor) -> Tensor:
        return self.down.T @ (self.gain * amplitudes) @ self.across

    def random(self, count: int, slope: float, generator: torch.Generator) -> Tensor:
        return self.forward(slope * torch.randn(count, *self.shape, generator=generator).to(self.gain))


def _standing_waves(side: int, count: int) -> Tensor:
    """(count, side): the modes of a pool with reflecting edges, along one axis."""
    return torch.cos(math.pi / side * torch.arange(count).double()[:, None] * (torch.arange(side) + 0.5))


def _pinned_waves(side: int, count: int) -> Tensor:
    """(count, side): those of a pool whose height is 0 just outside."""
    return torch.sin(math.pi / (side + 1) * torch.arange(count).double()[:, None] * (torch.arange(side) + 1))


def _periodic_waves(side: int, count: int) -> Tensor:
    """(count, side): a constant, and then the sine and the cosine of each whole number of waves."""
    order = torch.arange(count).double()[:, None]
    return torch.cos(math.pi / side * (order + order % 2) * torch.arange(side) - math.pi / 2 * (order % 2))


def shuffled(height: Tensor, generator: torch.Generator, is_periodic: bool = False) -> Tensor:
    """(..., rows, columns) with the sign or the phase of each wave drawn anew: the same spectrum, and nothing else."""
    if is_periodic:
        noise = torch.randn(height.shape[-2:], generator=generator, device="cpu").to(height)
        turned: Tensor = torch.fft.irfft2(torch.fft.rfft2(height) * torch.fft.rfft2(noise).sgn(), height.shape[-2:])
        return turned
    down, across = (nn.functional.normalize(_standing_waves(side, side)).to(height) for side in height.shape[-2:])
    signs = 2 * torch.randint(2, height.shape[-2:], generator=generator, device="cpu").to(height) - 1
    return down.T @ (signs * (down @ height @ across.T)) @ across


@func
def _rises(height: Static, b: Value, i: Value, j: Value, down: Static, across: Static) -> Value:
    """Along one axis: of the smooth surface, and by central and one-sided differences."""
    rows, columns = height.shape[1], height.shape[2]
    near = ti.Vector(
        [height[b, mirrored(i + k * down, rows), mirrored(j + k * across, columns)] for k in ti.static(range(-4, 5))]
    )
    place, size = (i, rows) if ti.static(down) else (j, columns)
    central = (near[5] - near[3]) * (1.0 if place == 0 or place == size - 1 else 0.5)
    smooth = near.dot(ti.Vector(_EIGHTH_ORDER)) if 4 <= place < size - 4 else central
    return ti.Vector([smooth, central, near[5] - near[4]])


@dl.op(outputs={"slope": "height"}, check_indices=False)
def _steepness(height: Array, slope: Array) -> None:
    for b, i, j in ti.ndrange(*height.shape):
        squares = _rises(height, b, i, j, 1, 0) ** 2 + _rises(height, b, i, j, 0, 1) ** 2
        slope[b, i, j] = ti.sqrt(squares.max() + 1e-12)


def steepness(height: Tensor) -> Tensor:
    """The slope at each cell of (..., rows, columns): the greatest by three kinds of differences."""
    slope: Tensor = _steepness(height.reshape(-1, *height.shape[-2:]))
    return slope.view(height.shape)


def long_wave_share(height: Tensor, wavelength: float = SHORTEST_WAVELENGTH) -> Tensor:
    """The share of the slope's energy at wavelengths of at least `wavelength`."""
    energy = torch.view_as_real(torch.fft.fft2(torch.stack(torch.gradient(height, dim=(-2, -1))))).square().sum((0, -1))
    down, across = (torch.fft.fftfreq(side, device=height.device) for side in height.shape[-2:])
    is_short = torch.hypot(down[:, None], across) > 1 / wavelength
    share: Tensor = 1 - (energy * is_short).sum((-2, -1)) / (energy.sum((-2, -1)) + 1e-12)
    return share
