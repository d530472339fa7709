"""A finished tape as one node of torch's graph."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from difflab.engine.autograd.bridge import refuse_second_derivatives
from difflab.engine.autograd.purity import checksum
from difflab.engine.autograd.tape_memory import Copy, Window
from difflab.engine.backend.kernel import Faults, Kernel
from difflab.engine.backend.launch_order import Remedy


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
    kernel: Kernel
    written: Kernel | None
    remedy: Remedy
    arguments: tuple[object, ...]  # with a Part for each tensor
    journal: int | None


class Entry(NamedTuple):
    """What undoes one launch or one edit, in this order."""

    adjoint: Adjoint | None
    cuts: Sequence[Cut]
    copies: Sequence[Copy]


class Recording(NamedTuple):
    entries: Sequence[Entry]
    written: Sequence[int]  # the float tensors, by number
    blocks: Sequence[Tensor]
    kept: Sequence[Tensor]
    needed: Mapping[int, int]  # see `Memory.needed`


class Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.entries, ctx.written, ctx.block_count = recording.entries, recording.written, len(recording.blocks)
        # A kernel that runs after the tape tells torch nothing of what it overwrites.
        ctx.needed, ctx.checksums = recording.needed, _checksums(recording.blocks, recording.kept, recording.needed)
        results = tuple(tensors[number] for number in recording.written)
        ctx.mark_dirty(*results)
        ctx.save_for_backward(*tensors, *recording.blocks, *recording.kept)
        return results

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        wanted, saved = ctx.needs_input_grad[1:], ctx.saved_tensors
        tensors, rest = saved[: len(wanted)], [tensor.contiguous() for tensor in saved[len(wanted) :]]
        blocks, kept = rest[: ctx.block_count], rest[ctx.block_count :]
        if _checksums(blocks, kept, ctx.needed) != ctx.checksums:
            raise RuntimeError(
                "A tensor that was on a tape has been changed since, and the gradient needs it as it was. "
                "Call backward() before you run more kernels on it, or give those a clone."
            )
        for number in {copy.block for entry in ctx.entries for copy in entry.copies}:
            blocks[number] = blocks[number].clone()
        gradients = {
            number: tensor.new_zeros(tensor.numel()) for number, tensor in enumerate(tensors) if wanted[number]
        }
        for number, seed in zip(ctx.written, seeds, strict=True):
            gradients[number] = seed.clone(memory_format=torch.contiguous_format).view(-1)
        faults: dict[torch.device, Faults] = {}
        for adjoint, cuts, copies in reversed(ctx.entries):
            if adjoint is not None:
                _run(adjoint, blocks, kept, gradients, faults)
            for tensor, window, mask in cuts:
                window.onto(gradients[tensor]).masked_fill_(torch.tensor(True) if mask is None else kept[mask], 0)
            for copy in reversed(copies):
                copy.restore(blocks, kept)
        for found in faults.values():
            found.check()
        return None, *(gradients[n].view(tensors[n].shape) if want else None for n, want in enumerate(wanted))


def _checksums(blocks: Sequence[Tensor], kept: Sequence[Tensor], needed: Mapping[int, int]) -> list[object]:
    return [checksum(torch.where(kept[mask], blocks[number], 0)) for number, mask in needed.items()]


def _run(
    adjoint: Adjoint,
    blocks: Sequence[Tensor],
    kept: Sequence[Tensor],
    gradients: Mapping[int, Tensor],
    faults: dict[torch.device, Faults],
) -> None:
    arguments = adjoint.arguments
    launch = adjoint.kernel.bind(*(a.values.onto(blocks[a.block]) if isinstance(a, Part) else a for a in arguments))
    parts = {slot: part for slot, part in enumerate(arguments) if isinstance(part, Part) and part.tensor in gradients}
    buffers = {slot: part.gradient.onto(gradients[part.tensor]) for slot, part in parts.items()}
    # Taichi takes two arguments for two memories, and would lose some of the sums into one.
    apart = {
        slot: torch.zeros_like(buffers[slot])
        for slot in buffers
        if any(overlap(buffers[slot], buffers[s]) for s in buffers if s < slot)
    }
    if adjoint.written is None:
        adjoint.remedy.run_adjoint(launch, buffers | apart, None if adjoint.journal is None else kept[adjoint.journal])
    else:
        launch.run_written_adjoint(
            adjoint.written, buffers | apart, faults.setdefault(launch.device, Faults(launch.device))
        )
    for slot, gradient in apart.items():
        buffers[slot] += gradient


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two contiguous tensors share memory."""
    a, b = first.data_ptr(), second.data_ptr()
    return max(a, b) < min(a + first.nbytes, b + second.nbytes)
