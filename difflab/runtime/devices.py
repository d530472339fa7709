"""The devices that kernels run on."""

import functools

import torch

from difflab.compiler.backend import Backend
from difflab.compiler.cpu.backend import CpuBackend
from difflab.compiler.cuda.backend import CudaBackend
from difflab.compiler.cuda.driver import Driver


def usable_device(device: torch.device | str) -> torch.device:
    """`device` as a `torch.device`, if kernels can run on it."""
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(f"Unknown device {device!r}. Use 'cpu' or 'cuda'.") from None
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"difflab does not run on {device}. Use 'cpu' or 'cuda'.")
    if device.type == "cuda":
        _check_gpu(device)
    return device


def _check_gpu(device: torch.device) -> None:
    if not torch.cuda.is_available() or torch.version.cuda is None:
        raise ValueError(f"Device '{device}' needs an NVIDIA GPU, and a CUDA build of torch. Use device 'cpu'.")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"There is no {device}: torch sees {torch.cuda.device_count()} GPUs, which count from 0.")


def backend_of(device: torch.device) -> Backend:
    """Of a tensor's device."""
    return _backend(usable_device(device))


@functools.cache
def _backend(device: torch.device) -> Backend:
    return CudaBackend(Driver(device)) if device.type == "cuda" else CpuBackend()
