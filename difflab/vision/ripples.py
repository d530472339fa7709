"""Smooth ripples, and the measures that tell real waves from pixel noise."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

SHORTEST_WAVELENGTH = 8  # pixels


class Ripples(nn.Module):
    """Maps amplitudes to a surface made of a pool's standing waves, none shorter than `shortest` pixels.

    Amplitudes of unit variance give a root-mean-square slope of about `slope`, shared equally between the waves.
    """

    down: Tensor
    across: Tensor
    gain: Tensor

    def __init__(self, size: int | Sequence[int], shortest: float, slope: float = 1.0) -> None:
        super().__init__()
        sides = (size, size) if isinstance(size, int) else size
        counts = [min(int(2 * side / shortest) + 1, side) for side in sides]
        for name, side, count in zip(("down", "across"), sides, counts, strict=True):
            self.register_buffer(name, _standing_waves(side, count).to(torch.get_default_dtype()), persistent=False)
        down, across = (math.pi / side * torch.arange(count) for side, count in zip(sides, counts, strict=True))
        length = torch.hypot(down[:, None], across)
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


def shuffled(height: Tensor, generator: torch.Generator) -> Tensor:
    """(..., rows, columns) with the sign of each standing wave drawn anew: the same spectrum, and nothing else."""
    down, across = (nn.functional.normalize(_standing_waves(side, side)).to(height) for side in height.shape[-2:])
    signs = 2 * torch.randint(2, height.shape[-2:], generator=generator, device="cpu").to(height) - 1
    return down.T @ (signs * (down @ height @ across.T)) @ across


def steepness(height: Tensor) -> Tensor:
    """The slope at each cell of (..., rows, columns): the greater of central and one-sided differences."""
    central = torch.stack(torch.gradient(height, dim=(-2, -1))).square().sum(0)
    onward = (
        height.diff(dim=-2, append=height[..., -1:, :]).square() + height.diff(dim=-1, append=height[..., -1:]).square()
    )
    return (torch.maximum(central, onward) + 1e-12).sqrt()


def long_wave_share(height: Tensor, wavelength: float = SHORTEST_WAVELENGTH) -> Tensor:
    """The share of the slope's energy at wavelengths of at least `wavelength`."""
    energy = torch.view_as_real(torch.fft.fft2(torch.stack(torch.gradient(height, dim=(-2, -1))))).square().sum((0, -1))
    down, across = (torch.fft.fftfreq(side, device=height.device) for side in height.shape[-2:])
    is_short = torch.hypot(down[:, None], across) > 1 / wavelength
    share: Tensor = 1 - (energy * is_short).sum((-2, -1)) / (energy.sum((-2, -1)) + 1e-12)
    return share
