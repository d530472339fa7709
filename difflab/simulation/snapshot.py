"""Tells in microseconds that a module's tensors have not changed, even by an edit that torch does not count."""

import ctypes
import operator
from collections.abc import Sequence

from torch import Tensor, nn

_MOST_BYTES = 2**20  # with more, a run takes so long that it hardly matters how they are compared

_requires_grad = operator.attrgetter("requires_grad")


class Snapshot:
    """The addresses and bytes of the buffers and parameters with these names."""

    def __init__(self, module: nn.Module, names: Sequence[str]) -> None:
        self._buffers = [name for name in names if name in module._buffers]
        self._parameters = [name for name in names if name not in module._buffers]
        tensors = self._tensors(module)
        self._places = _places(tensors)
        self._memory = [(ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()) for tensor in tensors]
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
        """Whether they are unchanged, and if asked, whether none requires a gradient."""
        try:
            tensors = self._tensors(module)
            if _places(tensors) != self._places:  # first, since only then is that memory still theirs
                return False
        except (KeyError, TypeError, RuntimeError):  # one has been replaced by something else than a plain tensor
            return False
        return b"".join(self._memory) == self._bytes and not (without_gradients and any(map(_requires_grad, tensors)))

    def _tensors(self, module: nn.Module) -> list[Tensor]:
        buffers, parameters = module._buffers.__getitem__, module._parameters.__getitem__
        return [*map(buffers, self._buffers), *map(parameters, self._parameters)]  # type: ignore[list-item]


def _places(tensors: Sequence[Tensor]) -> list[int]:
    return [*map(Tensor.data_ptr, tensors), *map(Tensor.numel, tensors), *map(Tensor.is_contiguous, tensors)]
