"""Sums up a tensor at the speed of memory, so that a later change is noticed."""

import torch
from torch import Tensor

from difflab.compiler.ir.nodes import MAX_VALUES
from difflab.language import Array, Static, ti
from difflab.runtime.kernels.kernel import Kernel

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
_SMALLEST_FOR_KERNEL = 2**15  # elements. Fewer take less time to hash than a launch of a new size takes to plan.


def _add_checksum(words: Array, is_chosen: Array, has_choice: Static, total: Array) -> None:
    for i in words:
        word = ti.cast(words[i], ti.i64)
        if ti.static(has_choice):
            word = ti.select(is_chosen[i], word, 0)
        total[0] += (word + (word >> 32)) * (2 * ti.cast(i, ti.i64) + 1)  # the shift keeps sign bits from cancelling


_ADD_CHECKSUM = Kernel(_add_checksum, check_indices=False)  # so that the sum may wrap around


def checksum(flat: Tensor, mask: Tensor | None = None) -> int:
    """Of all elements, or of those in a mask."""
    if len(flat) < _SMALLEST_FOR_KERNEL:
        return hash((flat if mask is None else flat[mask]).cpu().numpy().tobytes())
    words, total = flat.view(_INTEGERS[flat.element_size()]), flat.new_zeros(1, dtype=torch.int64)
    for start in range(0, len(words), MAX_VALUES):
        part = slice(start, start + MAX_VALUES)
        _ADD_CHECKSUM.run(words[part], (words if mask is None else mask)[part], mask is not None, total)
    return int(total)
