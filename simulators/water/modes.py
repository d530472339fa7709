"""The standing waves of a rectangle, and the transform of a grid into their amplitudes.

Along an axis of n cells there are 2 (n // 2 + 1) amplitudes: the real and imaginary parts of a Fourier transform.
Between walls they are those of the cosine transform, in Makhoul's (1980) order. A grid's modes have columns first.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def wavenumbers(cells: int, is_walled: bool, like: Tensor) -> Tensor:
    """Of each amplitude along an axis, in radians a cell."""
    count = torch.arange(cells // 2 + 1, dtype=like.dtype, device=like.device)
    half_waves = (count, cells - count) if is_walled else (2 * count, 2 * count)
    return math.pi / cells * torch.stack(half_waves, 1).flatten()


def _twiddle(cells: int, like: Tensor) -> Tensor:
    angle = -math.pi / (2 * cells) * torch.arange(cells // 2 + 1, dtype=like.dtype, device=like.device)
    return torch.complex(angle.cos(), angle.sin())


def along_axis(values: Tensor, is_walled: bool) -> Tensor:
    """The amplitudes along the last axis."""
    if not is_walled:
        return torch.view_as_real(torch.fft.rfft(values)).flatten(-2)
    reordered = torch.cat([values[..., ::2], values[..., 1::2].flip(-1)], -1)
    return torch.view_as_real(torch.fft.rfft(reordered) * _twiddle(values.shape[-1], values)).flatten(-2)


def _back_along_axis(amplitudes: Tensor, cells: int, is_walled: bool) -> Tensor:
    spectrum = torch.view_as_complex(amplitudes.unflatten(-1, (-1, 2)).contiguous())
    if not is_walled:
        values: Tensor = torch.fft.irfft(spectrum, cells)
        return values
    reordered = torch.fft.irfft(spectrum * _twiddle(cells, amplitudes).conj(), cells)
    half = (cells + 1) // 2
    return torch.stack([reordered[..., :half], reordered[..., -half:].flip(-1)], -1).flatten(-2)[..., :cells]


def of_grid(grid: Tensor, is_walled: bool) -> Tensor:
    return along_axis(along_axis(grid, is_walled).mT, is_walled)


def to_grid(modes: Tensor, size: Sequence[int], is_walled: bool) -> Tensor:
    return _back_along_axis(_back_along_axis(modes, size[0], is_walled).mT, size[1], is_walled)
