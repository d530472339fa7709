"""Reuses the memory of histories and their gradients: on a CPU, fresh pages cost more than many a kernel."""

import ctypes
import functools
import math
import weakref
from collections.abc import Sequence

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from difflab.runtime import cgroups

_SMALLEST, _ON_THREADS, _MOST_IDLE = 2**19, 2**23, 3 * 2**27  # bytes
_LARGE_BLOCKS, _SHARE_OF_MEMORY = 6, 1 / 16  # of the largest size, which may be idle if that is more
_ALIGNMENT = 64  # torch's own, on which vector loads rely
_NUMPY = {torch.float32: np.float32, torch.float64: np.float64, torch.int32: np.int32}

# Oldest first. A finaliser may run at any moment, so this is only changed or copied by single operations.
_idle: dict[int, NDArray[np.uint8]] = {}


def empty(shape: Sequence[int], dtype: torch.dtype, like: Tensor) -> Tensor:
    """On the device of `like`. The memory is taken back once no tensor uses it."""
    size = math.prod(shape) * dtype.itemsize
    if type(like) is Tensor and size >= _SMALLEST and like.is_cpu:
        return _lend(shape, dtype, size)
    if not shape:
        return like.new_empty((), dtype=dtype)
    return like.new_empty(*shape, dtype=dtype)  # torch takes longer over a tuple


def zeros(shape: Sequence[int], dtype: torch.dtype, like: Tensor) -> Tensor:
    tensor = empty(shape, dtype, like)
    if type(like) is not Tensor or not like.is_cpu or tensor.nbytes >= _ON_THREADS:
        return tensor.zero_()
    ctypes.memset(tensor.data_ptr(), 0, tensor.nbytes)  # torch would wake its threads, which takes longer
    return tensor


def _lend(shape: Sequence[int], dtype: torch.dtype, size: int) -> Tensor:
    fitting = (key for key, block in reversed(_idle.copy().items()) if len(block) == size + _ALIGNMENT)
    block = _idle.pop(next(fitting, 0), None)
    if block is None:
        block = np.empty(size + _ALIGNMENT, np.uint8)
    lent = block[-block.ctypes.data % _ALIGNMENT :][:size]
    shaped = lent.view(_NUMPY[dtype]).reshape(shape)
    weakref.finalize(shaped, _take_back, block, _most_ever()).atexit = False
    return torch.from_numpy(shaped)


@functools.cache
def _most_ever() -> float:
    return float(_SHARE_OF_MEMORY * min(psutil.virtual_memory().total, cgroups.free_memory()))


def _take_back(block: NDArray[np.uint8], most_ever: float) -> None:
    _idle[id(block)] = block
    blocks, held = _idle.copy(), 0
    # A checkpointed backward pass takes and returns the same few blocks over and over, however large they are.
    most = max(_MOST_IDLE, min(_LARGE_BLOCKS * max(map(len, blocks.values()), default=0), most_ever))
    for key, other in reversed(blocks.items()):
        held += len(other)
        if held > most:
            _idle.pop(key, None)
