"""Remembers which elements the adjoints on a tape will read, and keeps a copy of any that is overwritten first."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from difflab.runtime.kernels.checksum import checksum
from difflab.runtime.kernels.regions import Box

_SPARSE_FROM = 4096  # elements. A larger copy keeps only what changed, if that is little.


@dataclasses.dataclass(slots=True)
class Copy:
    """Part of a storage as it was before a write. `values` and `places` are numbers of kept tensors."""

    storage: int
    box: Box
    offset: int
    values: int
    places: int | None = None

    def restore(self, storages: Sequence[Tensor], kept: Sequence[Tensor]) -> None:
        target = self.box.onto(storages[self.storage], self.offset)
        if self.places is None:
            target.copy_(kept[self.values])
        else:
            target[kept[self.places].unbind(1)] = kept[self.values]


class Needed(NamedTuple):
    """The elements of a storage that adjoints will read."""

    storage: int
    run: slice
    mask: int | None  # the number of a kept tensor, which has any others

    def checksums(self, storages: Sequence[Tensor], kept: Sequence[Tensor]) -> tuple[int, int]:
        flat = storages[self.storage]
        return checksum(flat[self.run]), 0 if self.mask is None else checksum(flat, kept[self.mask])


class Storage:
    """What is needed of it is one run of addresses, which is all that a history takes, and flags for the rest."""

    def __init__(self, number: int, tensor: Tensor) -> None:
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        self.number, self.flat = number, tensor.detach().as_strided([count], [1], 0)
        self.address, self._dtype = self.flat.data_ptr(), tensor.dtype
        self._start = self._stop = 0
        self._flags: NDArray[np.bool_] | None = None

    @property
    def is_needed(self) -> bool:
        return self._stop > 0 or self._flags is not None

    def need(self, box: Box, address: int) -> None:
        stop = address + box.span
        if box.dtype is not self._dtype:
            self._refuse_type(box)
        if box.is_solid and address <= self._stop and stop >= self._start:
            if address < self._start:
                self._start = address
            if stop > self._stop:
                self._stop = stop
        elif box.is_solid and box.span and not self._stop:
            self._start, self._stop = address, stop
        elif box.span and not self._start <= address < stop <= self._stop:
            self._flags = np.zeros(len(self.flat), np.bool_) if self._flags is None else self._flags
            self._flags_of(box, address).fill(True)

    def needs_any(self, box: Box, address: int) -> bool:
        """It may also say so of a box whose gaps are needed."""
        if address < self._stop and address + box.span > self._start:
            return box.span > 0
        return self._flags is not None and box.span > 0 and bool(self._flags_of(box, address).any())

    def offset_of(self, box: Box, address: int) -> int:
        """In elements."""
        if box.dtype is not self._dtype:
            self._refuse_type(box)
        return (address - self.address) // self._dtype.itemsize

    def summarise(self, memory: "Memory") -> Needed:
        start, stop = (max(end - self.address, 0) // self._dtype.itemsize for end in (self._start, self._stop))
        mask = None if self._flags is None else memory.keep(torch.from_numpy(self._flags).to(self.flat.device))
        return Needed(self.number, slice(start, stop), mask)

    def _flags_of(self, box: Box, address: int) -> NDArray[np.bool_]:
        return np.ndarray(box.shape, np.bool_, self._flags, self.offset_of(box, address), box.strides)

    def _refuse_type(self, box: Box) -> None:
        if box.span:
            raise TypeError(f"A tape got the same memory as {self._dtype} and as {box.dtype}. Clone one.")


class Memory:
    """Goes by address, so it also sees a tensor through `detach()` or `.data`."""

    def __init__(self) -> None:
        self.storages: list[Storage] = []
        self.kept: list[Tensor] = []
        self._by_address: dict[int, Storage] = {}

    def find(self, tensor: Tensor) -> Storage | None:
        return self._by_address.get(tensor.untyped_storage().data_ptr()) if tensor.layout == torch.strided else None

    def storage_of(self, tensor: Tensor) -> Storage:
        storage = self.find(tensor)
        if storage is None:
            storage = Storage(len(self.storages), tensor)
            self.storages.append(storage)
            self._by_address[storage.address] = storage
        return storage

    def copy(self, storage: Storage, box: Box, address: int) -> Copy:
        """Call this before writing to the box, and `shrink` after."""
        offset = storage.offset_of(box, address)
        return Copy(storage.number, box, offset, self.keep(box.onto(storage.flat, offset).clone()))

    def shrink(self, copy: Copy) -> None:
        before = self.kept[copy.values]
        if before.numel() >= _SPARSE_FROM:
            changed = before != copy.box.onto(self.storages[copy.storage].flat, copy.offset)
            if int(changed.count_nonzero()) * (before.element_size() + 8 * before.dim()) < before.nbytes // 2:
                self.kept[copy.values], copy.places = before[changed], self.keep(changed.nonzero())

    def needed(self) -> list[Needed]:
        return [storage.summarise(self) for storage in self.storages if storage.is_needed]

    def keep(self, tensor: Tensor) -> int:
        self.kept.append(tensor)
        return len(self.kept) - 1
