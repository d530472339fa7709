"""Tells in microseconds that a module's tensors have not changed, even by an edit that torch does not count."""

import ctypes
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from difflab.torch_internals import any_requires_grad
from difflab.torch_modes import any_has_tangent

_MOST_BYTES = 2**20  # with more, a run takes so long that it hardly matters how they are compared


class Snapshot:
    """The addresses and bytes of the buffers and parameters with these names."""

    def __init__(self, module: nn.Module, names: Sequence[str]) -> None:
        self._buffers = [name for name in names if name in module._buffers]
        self._parameters = [name for name in names if name not in module._buffers]
        self._tensors = tensors = list(self._look_up(module))
        self._arrays = [tensor for tensor in tensors if tensor.dim()]
        self._layout = self._current_layout()
        self._memory = [_memory_of(tensor) for tensor in tensors]
        self._bytes = b"".join(self._memory)

    @staticmethod
    def of(module: nn.Module, names: Sequence[str]) -> "Snapshot | None":
        """None if the module computes one of these attributes, or if they are large, or not plain CPU tensors."""
        tensors = [getattr(module, name) for name in names]
        for name, tensor in zip(names, tensors, strict=True):
            is_stored = tensor is module._buffers.get(name, module._parameters.get(name))
            if not (is_stored and type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.is_contiguous()):
                return None
        return Snapshot(module, names) if sum(tensor.nbytes for tensor in tensors) <= _MOST_BYTES else None

    def holds(self, module: nn.Module, without_gradients: bool) -> bool:
        """Whether they are unchanged, and if asked, whether none requires a gradient. None may have a tangent."""
        if not all(map(operator.is_, self._look_up(module), self._tensors)):
            return False
        if self._current_layout() != self._layout:  # first, since only then is that memory still theirs
            return False
        if (without_gradients and any_requires_grad(*self._tensors)) or any_has_tangent(self._tensors):
            return False
        return b"".join(self._memory) == self._bytes

    def _look_up(self, module: nn.Module) -> Iterator[Any]:
        return itertools.chain(map(module._buffers.get, self._buffers), map(module._parameters.get, self._parameters))

    def _current_layout(self) -> list[int]:
        """What assigning to a tensor's `data` can change."""
        addresses, sizes = map(Tensor.data_ptr, self._tensors), map(Tensor.numel, self._arrays)
        return [*addresses, *sizes, *map(Tensor.is_contiguous, self._arrays)]


def _memory_of(tensor: Tensor) -> memoryview:
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))
