"""Solves laplacian(pressure) = divergence, by Jacobi's sweeps or one Fourier mode at a time. Walls are mirrors.

A mode on which minus the Laplacian is `e` has the pressure -divergence / e. Jacobi's method, started at zero,
has found the share 1 - (1 - e / 4)^k of that after k sweeps, so any number of sweeps costs the same two transforms.
"""

import math

import torch
from torch import Tensor

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.smoke.sampling import CENTRE, read_beside

MOST_SWEEPS = 8  # as stages; the transforms are quicker than more


@func
def around(field: dl.Frame, i: Value, j: Value, p: dl.Frame) -> Value:
    vertical = read_beside(field, CENTRE, i, j, (-1, 0), p) + read_beside(field, CENTRE, i, j, (1, 0), p)
    return vertical + read_beside(field, CENTRE, i, j, (0, -1), p) + read_beside(field, CENTRE, i, j, (0, 1), p)


def relax_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int, grad: dl.Frame) -> None:
    grad.now.guess[i, j] = around(grad.now.better, i, j, p) / 4
    grad.now.divergence[i, j] = ti.select(p.is_last != 0, 0, grad.now.divergence[i, j]) - grad.now.better[i, j] / 4


@dl.stage(adjoint=relax_adjoint, check_indices=False)
def relax(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    now.better[i, j] = (around(now.guess, i, j, p) - now.divergence[i, j]) / 4


def response(shape: tuple[int, int], is_walled: bool, sweeps: int | None) -> Tensor:
    """The pressure for a unit of divergence, for each mode of `torch.fft.rfft2`."""
    rows, columns = (side * (1 + is_walled) for side in shape)
    place: dict[str, torch.dtype | str] = {"dtype": torch.float64, "device": "cpu"}
    down, across = torch.fft.fftfreq(rows, **place), torch.fft.rfftfreq(columns, **place)
    eigenvalue: Tensor = 4 * (math.pi * down[:, None]).sin() ** 2 + 4 * (math.pi * across).sin() ** 2
    found = 1 if sweeps is None else 1 - (1 - eigenvalue / 4) ** sweeps
    return torch.where(eigenvalue > 0, -found / eigenvalue, 0)


def _solved(divergence: Tensor, p: dl.Frame) -> Tensor:
    _, rows, columns = divergence.shape
    for axis in (1, 2) if p.is_walled else ():
        divergence = torch.cat([divergence, divergence.flip(axis)], axis)
    pressure: Tensor = torch.fft.irfft2(torch.fft.rfft2(divergence) * p.response, divergence.shape[1:])
    return pressure[:, :rows, :columns]


def _solve_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, grad: dl.Frame) -> None:
    """The solve is symmetric, and so its own adjoint."""
    grad.now.divergence.copy_(_solved(grad.now.pressure, p))


@dl.array_stage(adjoint=_solve_adjoint)
def solve(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    now.pressure = _solved(now.divergence, p)
