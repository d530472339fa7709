"""Runs a user's network in evaluation mode, and in another precision or place, and leaves it as it was."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from difflab.torch_internals import shallow_copy

_LOANS = threading.RLock()  # so that no thread takes another's changes for the network's own state


def evaluate(network: nn.Module, images: Tensor, like: Tensor | None, is_frozen: bool) -> Any:
    """With its floats in the type of `like`, and all its tensors on that one's device.

    Gradients reach its own, unless it `is_frozen`.
    """
    if torch.compiler.is_compiling():
        with _lent(network, like, is_frozen):
            return network(images)
    with _LOANS:
        if like is not None or is_frozen or any(part.training for part in network.modules()):
            with _lent(network, like, is_frozen):
                return _snapshot(network)(images)
    return network(images)


@contextlib.contextmanager
def _lent(network: nn.Module, like: Tensor | None, is_frozen: bool) -> Iterator[None]:
    """It sets flags and does not call `train`, which may be overridden to do more."""
    training = [part for part in network.modules() if part.training]
    tables: list[Any] = [table for part in network.modules() for table in (part._parameters, part._buffers)]
    is_replaced = is_frozen or like is not None
    tensors = [(table, name, own) for table in tables if is_replaced for name, own in table.items() if own is not None]
    try:
        for part in training:
            part.training = False
        for table, name, own in tensors:
            lent = own.detach() if is_frozen else own
            table[name] = (
                lent if like is None else lent.to(like.device, like.dtype if own.is_floating_point() else None)
            )
        yield
    finally:
        for part in training:
            part.training = True
        for table, name, own in tensors:
            table[name] = own


def _snapshot(part: nn.Module) -> nn.Module:
    """A copy with the same tensors, which is still as it was lent when backward() runs a checkpointed layer again."""
    if isinstance(part, torch.jit.ScriptModule):
        return part
    parts = {name: None if own is None else _snapshot(own) for name, own in part._modules.items()}
    return shallow_copy(part, _modules=parts, _parameters=dict(part._parameters), _buffers=dict(part._buffers))
