"""Runs a segment of a rollout without keeping its history, and again, identically, for the backward pass."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from difflab.interrupts import uninterrupted
from difflab.torch_internals import is_in_forward_mode

Result = TypeVar("Result")


def recomputed(segment: Callable[[], Result], inputs: Sequence[Tensor], modules: Sequence[nn.Module]) -> Result:
    """Call `segment` now, and again during the backward pass with the same random state, buffers and modes.

    Editing one of `inputs` or a module's parameters in between makes the backward pass raise.
    """
    parts = [part for module in modules for part in module.modules()]
    before = _snapshot(parts)
    watched = [*inputs, *(parameter for module in modules for parameter in module.parameters())]
    if is_in_forward_mode():  # in which torch 2.11 cannot save them
        watched = [tensor.detach() for tensor in watched]
    is_running = False

    def run(*_: Tensor) -> Result:
        nonlocal is_running
        try:
            is_running = True
            return segment()
        finally:
            is_running = False

    def contexts() -> tuple[Any, Any]:
        return contextlib.nullcontext(), _Rewind(parts, before)

    # Ctrl-C just before or after the segment would leave torch's hooks on every tensor that autograd saves later.
    with uninterrupted(unless=lambda: is_running), torch.utils.checkpoint.set_checkpoint_early_stop(False):
        result: Result = torch.utils.checkpoint.checkpoint(run, *watched, use_reentrant=False, context_fn=contexts)
    return result


Snapshot = list[tuple[bool, dict[str, Tensor | None]]]


def _snapshot(parts: Sequence[nn.Module]) -> Snapshot:
    return [(part.training, _copies(part._buffers)) for part in parts]


def _copies(buffers: dict[str, Tensor | None]) -> dict[str, Tensor | None]:
    return {name: b if b is None or b.requires_grad else b.clone() for name, b in buffers.items()}


class _Rewind(contextlib.AbstractContextManager[None]):
    """Puts modules back as they were, for as long as it is entered. Reusable, for `retain_graph`."""

    def __init__(self, parts: Sequence[nn.Module], earlier: Snapshot) -> None:
        self._parts, self._earlier = parts, earlier

    def __enter__(self) -> None:
        self._present = [(part.training, dict(part._buffers)) for part in self._parts]
        self._install([(training, _copies(buffers)) for training, buffers in self._earlier])

    def __exit__(self, *_: object) -> None:
        self._install(self._present)

    def _install(self, snapshot: Snapshot) -> None:
        for part, (training, buffers) in zip(self._parts, snapshot, strict=True):
            part.training = training
            part._buffers.update(buffers)
