"""The devices that kernels run on."""

import functools

import torch

from difflab.compiler.backend import Backend
from difflab.compiler.cpu.backend import CpuBackend


def usable_device(device: torch.device | str) -> torch.device:
    """`device` as a `torch.device`, if kernels can run on it."""
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(f"Unknown device {device!r}. Use 'cpu'.") from None
    if device.type != "cpu":
        raise ValueError(f"difflab does not run on {device}: its compiler has no back end for it. Use 'cpu'.")
    return device


def backend_of(device: torch.device) -> Backend:
    """Of a tensor's device."""
    return _backend(usable_device(device))


@functools.cache
def _backend(device: torch.device) -> Backend:
    return CpuBackend()
