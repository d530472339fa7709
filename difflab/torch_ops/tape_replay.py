"""A finished tape as one node of torch's graph."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from difflab.runtime.kernels.kernel import Kernel
from difflab.runtime.kernels.kernel_tracing import TracedKernel
from difflab.runtime.kernels.launch import Launch
from difflab.runtime.purity import checksum
from difflab.torch_ops.bridge import Call, Primitive
from difflab.torch_ops.tape_memory import Copy, Window


class Part(NamedTuple):
    """A tensor argument: where its values are among the blocks of memory, and its gradient among the tensors'."""

    block: int
    values: Window
    tensor: int
    gradient: Window


class Cut(NamedTuple):
    """Elements that were assigned by something whose adjoint does not know it. No gradient passes them."""

    tensor: int
    window: Window
    mask: int | None  # the number of a kept tensor, unless it is all of them


@dataclasses.dataclass(frozen=True)
class Adjoint:
    traced: TracedKernel
    written: Kernel | None
    arguments: tuple[object, ...]  # with a Part for each tensor
    check_order: bool
    random_key: int | None
    replayed: Sequence[Copy]  # what it needs as it was before the launch


class Entry(NamedTuple):
    """What undoes one launch or one edit, in this order."""

    adjoint: Adjoint | None
    cuts: Sequence[Cut]
    copies: Sequence[Copy]


@dataclasses.dataclass(frozen=True, eq=False)
class Replay(Primitive):
    """Its launches have run already. Its inputs are the tape's tensors, their blocks of memory, and what it kept."""

    entries: Sequence[Entry]
    written: Sequence[int]  # the float tensors, by number
    tensor_count: int
    block_count: int
    needed: Mapping[int, int]  # see `Memory.needed`

    is_in_place = True

    @property
    def result_count(self) -> int:
        return len(self.written)

    def allocate(self, call: Call) -> list[Tensor]:
        return [call.inputs[number] for number in self.written]

    def forward(self, call: Call, outputs: Sequence[Tensor]) -> None:
        # A kernel that runs after the tape tells torch nothing of what it overwrites.
        call.notes["checksums"] = _checksums(*self._memory(call), self.needed)

    def backward(
        self, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor]:
        blocks, kept = self._memory(call)
        if _checksums(blocks, kept, self.needed) != call.notes["checksums"]:
            raise RuntimeError(
                "A tensor that was on a tape has been changed since, and the gradient needs it as it was. "
                "Call backward() before you run more kernels on it, or give those a clone."
            )
        for number in {copy.block for entry in self.entries for copy in entry.copies}:
            blocks[number] = blocks[number].clone()
        asked = {number: tensor for number, tensor in enumerate(call.inputs) if wanted[number]}
        gradients = {number: tensor.new_zeros(tensor.numel()) for number, tensor in asked.items()}
        for number, seed in zip(self.written, seeds, strict=True):
            gradients[number] = seed.clone(memory_format=torch.contiguous_format).view(-1)
        for adjoint, cuts, copies in reversed(self.entries):
            if adjoint is not None:
                _run(adjoint, blocks, kept, gradients)
            for tensor, window, mask in cuts:
                if mask is None:
                    window.onto(gradients[tensor]).zero_()
                else:
                    window.onto(gradients[tensor]).masked_fill_(kept[mask], 0)
            for copy in reversed(copies):
                copy.restore(blocks, kept)
        return [gradients[number].view(tensor.shape) for number, tensor in asked.items()]

    def _memory(self, call: Call) -> tuple[list[Tensor], Sequence[Tensor]]:
        rest = call.inputs[self.tensor_count :]
        return list(rest[: self.block_count]), rest[self.block_count :]


def _checksums(blocks: Sequence[Tensor], kept: Sequence[Tensor], needed: Mapping[int, int]) -> list[object]:
    return [checksum(torch.where(kept[mask], blocks[number], 0)) for number, mask in needed.items()]


def _run(adjoint: Adjoint, blocks: Sequence[Tensor], kept: Sequence[Tensor], gradients: Mapping[int, Tensor]) -> None:
    for copy in adjoint.replayed:
        copy.restore(blocks, kept)
    values = tuple(
        part.values.onto(blocks[part.block]) if isinstance(part, Part) else part for part in adjoint.arguments
    )
    launch = Launch(adjoint.traced, values, adjoint.check_order, adjoint.random_key)
    parts = zip(launch.tensors, (part for part in adjoint.arguments if isinstance(part, Part)), strict=True)
    buffers = {name: part.gradient.onto(gradients[part.tensor]) for name, part in parts if part.tensor in gradients}
    if adjoint.written is None:
        launch.run_adjoint(buffers)
    else:
        adjoint.written.run_as_adjoint(launch, buffers)
