"""The devices that kernels run on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from difflab.compiler.backend import Backend
from difflab.compiler.cpu.backend import CpuBackend
from difflab.compiler.cuda.backend import CudaBackend
from difflab.compiler.cuda.driver import Driver
from difflab.once import once

_KINDS = "cpu", "cuda"


def usable_device(device: torch.device | str) -> torch.device:
    """`device` as a `torch.device`, if kernels can run on it."""
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(f"Unknown device {device!r}. Use 'cpu' or 'cuda'.") from None
    if device.type not in _KINDS:
        raise ValueError(f"difflab does not run on {device}. Use 'cpu' or 'cuda'.")
    if device.type == "cuda":
        _check_gpu(device)
    return device


def _check_gpu(device: torch.device) -> None:
    if not torch.cuda.is_available() or torch.version.cuda is None:
        raise ValueError(f"Device '{device}' needs an NVIDIA GPU, and a CUDA build of torch. Use device 'cpu'.")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"There is no {device}: torch sees {torch.cuda.device_count()} GPUs, which count from 0.")


def are_equal(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    """Of pairs that have one shape, type and device. On a GPU it takes a few kernels, and waits once."""
    if len({tensor.device for tensor in tensors}) != 1 or tensors[0].is_cpu:
        return all(map(torch.equal, tensors, others))

    def joined(some: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        return torch.cat([tensor.detach().flatten() for tensor in some if tensor.dtype == dtype])

    types = {tensor.dtype for tensor in tensors}
    return bool(torch.stack([(joined(tensors, dtype) == joined(others, dtype)).all() for dtype in types]).all())


def backend_of(device: torch.device) -> Backend:
    """Of a tensor's device."""
    return _backend(usable_device(device))


@once
def _backend(device: torch.device) -> Backend:
    return CudaBackend(Driver(device)) if device.type == "cuda" else CpuBackend()
