"""Remembers which elements the adjoints on a tape will read, and keeps a copy of any that is overwritten first."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_SPARSE_FROM = 4096  # elements. A larger copy keeps only what changed, if that is little.


class Window(NamedTuple):
    """Where a tensor lies in a flat array."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int

    @staticmethod
    def of(tensor: Tensor, origin: int = 0) -> "Window":
        return Window(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()) - origin)

    def onto(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, int(flat.storage_offset()) + self.start)


@dataclasses.dataclass
class Copy:
    """Part of a block of memory as it was before a write. `values` and `places` are numbers of kept tensors."""

    block: int
    window: Window
    values: int
    places: int | None = None

    def restore(self, blocks: Sequence[Tensor], kept: Sequence[Tensor]) -> None:
        target = self.window.onto(blocks[self.block])
        if self.places is None:
            target.copy_(kept[self.values])
        else:
            target[kept[self.places].unbind(1)] = kept[self.values]


class Memory:
    """Goes by address, so it also sees a tensor through `detach()` or `.data`."""

    def __init__(self) -> None:
        self.blocks: list[Tensor] = []  # each whole storage, flat
        self.kept: list[Tensor] = []
        self._numbers: dict[int, int] = {}
        self._needed: dict[int, NDArray[np.bool_]] = {}  # by block

    def block_of(self, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._numbers:
            self._numbers[storage.data_ptr()] = len(self.blocks)
            self.blocks.append(tensor.detach().as_strided([storage.nbytes() // tensor.element_size()], [1], 0))
        return self._numbers[storage.data_ptr()]

    def is_needed(self, tensor: Tensor) -> bool:
        """Whether an adjoint will read any of its storage."""
        is_plain = tensor.layout == torch.strided
        return is_plain and self._numbers.get(tensor.untyped_storage().data_ptr()) in self._needed

    def need(self, tensor: Tensor, box: Any = ...) -> None:
        if tensor.numel():
            self._flags(tensor)[box] = True

    def copy_if_needed(self, tensor: Tensor, box: Any = ...) -> Copy | None:
        """Call this before writing to a box of `tensor`, and `shrink` after."""
        if not (tensor.numel() and self.is_needed(tensor) and self._flags(tensor)[box].any()):
            return None
        return self.copy(tensor, box)

    def copy(self, tensor: Tensor, box: Any) -> Copy:
        part = tensor.detach()[box]
        return Copy(self.block_of(tensor), Window.of(part), self.keep(part.clone()))

    def shrink(self, copy: Copy) -> None:
        before, after = self.kept[copy.values], copy.window.onto(self.blocks[copy.block])
        if before.numel() >= _SPARSE_FROM:
            changed = before != after
            if int(changed.sum()) * (before.element_size() + 8 * before.dim()) < before.nbytes // 2:
                self.kept[copy.values], copy.places = before[changed], self.keep(changed.nonzero())

    def needed(self) -> dict[int, int]:
        """For each block that an adjoint will read, a kept mask of those elements."""
        return {n: self.keep(torch.from_numpy(flags).to(self.blocks[n].device)) for n, flags in self._needed.items()}

    def keep(self, tensor: Tensor) -> int:
        self.kept.append(tensor)
        return len(self.kept) - 1

    def _flags(self, tensor: Tensor) -> NDArray[np.bool_]:
        number = self.block_of(tensor)
        if self.blocks[number].dtype != tensor.dtype:
            raise TypeError(
                f"A tape got the same memory as {self.blocks[number].dtype} and as {tensor.dtype}. Clone one."
            )
        if number not in self._needed:
            self._needed[number] = np.zeros(len(self.blocks[number]), np.bool_)
        return np.ndarray(tensor.shape, np.bool_, self._needed[number], int(tensor.storage_offset()), tensor.stride())
