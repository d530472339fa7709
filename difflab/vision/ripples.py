"""Smooth ripples, and the measures that tell real waves from pixel noise."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

SHORTEST_WAVELENGTH = 8  # pixels


class Ripples(nn.Module):
    """Maps amplitudes to a surface made of a square pool's standing waves, none shorter than `shortest` pixels.

    Amplitudes of unit variance give a root-mean-square slope of about 1, shared equally between the waves.
    """

    basis: Tensor
    gain: Tensor

    def __init__(self, size: int, shortest: float) -> None:
        super().__init__()
        wavenumber = math.pi / size * torch.arange(int(2 * size / shortest) + 1)
        self.register_buffer("basis", torch.cos(wavenumber[:, None] * (torch.arange(size) + 0.5)), persistent=False)
        length = torch.hypot(wavenumber[:, None], wavenumber)
        kept = (length > 0) & (length <= 2 * math.pi / shortest)
        longest = 2 * math.pi / 64  # a swell longer than this would need great heights for its slope
        self.register_buffer("gain", kept * 2 / kept.sum().sqrt() / length.clamp(min=longest), persistent=False)

    @property
    def shape(self) -> Sequence[int]:
        return self.gain.shape

    def forward(self, amplitudes: Tensor) -> Tensor:
        return self.basis.T @ (self.gain * amplitudes) @ self.basis

    def random(self, count: int, slope: float, generator: torch.Generator) -> Tensor:
        return self.forward(slope * torch.randn(count, *self.shape, generator=generator).to(self.gain))


def steepness(height: Tensor) -> Tensor:
    """The slope at each cell of (..., rows, columns): the greater of central and one-sided differences."""
    central = torch.stack(torch.gradient(height, dim=(-2, -1))).square().sum(0)
    onward = (
        height.diff(dim=-2, append=height[..., -1:, :]).square() + height.diff(dim=-1, append=height[..., -1:]).square()
    )
    return (torch.maximum(central, onward) + 1e-12).sqrt()


def long_wave_share(height: Tensor) -> Tensor:
    """The share of the slope's energy at wavelengths of at least `SHORTEST_WAVELENGTH`."""
    energy = torch.view_as_real(torch.fft.fft2(torch.stack(torch.gradient(height, dim=(-2, -1))))).square().sum((0, -1))
    down, across = (torch.fft.fftfreq(side, device=height.device) for side in height.shape[-2:])
    is_short = torch.hypot(down[:, None], across) > 1 / SHORTEST_WAVELENGTH
    share: Tensor = 1 - (energy * is_short).sum((-2, -1)) / (energy.sum((-2, -1)) + 1e-12)
    return share
