"""torch's modes: physics and geometry ignore autocast, and what is made in inference mode can be trained later."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from difflab import torch_internals


def check_tracer() -> None:
    """Comes early in each public call, before the code on which a tracer would fail without saying why."""
    if torch.compiler.is_compiling():
        _check_compiler()
    elif torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        raise RuntimeError(
            "torch.jit.trace cannot record difflab's kernels. Use torch.compile, or trace the rest alone."
        )


@torch_internals.constant_when_compiled
def _check_compiler() -> None:
    """The compiler runs this, where it would take a plain `raise` for a reason to break the graph."""
    if not torch_internals.CAN_COMPILE:
        raise RuntimeError(
            f"difflab needs torch 2.13 or later under torch.compile, and this is {torch.__version__}. "
            "Upgrade torch, or call difflab outside the compiled function."
        )
    if torch_internals.is_in_forward_mode():
        raise RuntimeError("difflab has no forward mode under torch.compile. Call it outside the compiled function.")


def is_traced() -> bool:
    """Whether tensors may have no values to look at, as under `torch.compile` and `torch.func`."""
    return torch.compiler.is_compiling() or torch_internals.is_transforming()


def has_tangent(tensor: Tensor) -> bool:
    return torch_internals.is_in_forward_mode() and torch_internals.tangent_of(tensor) is not None


def any_has_tangent(tensors: Iterable[Tensor]) -> bool:
    return torch_internals.is_in_forward_mode() and any(map(has_tangent, tensors))


def tangent_or_zeros(tensor: Tensor) -> Tensor:
    """Detached."""
    tangent = torch_internals.tangent_of(tensor)
    return torch.zeros_like(tensor.detach()) if tangent is None else tangent.detach()


def has_derivative(tensor: Tensor) -> bool:
    """In either mode. Work may be left out only for a tensor that has none."""
    return tensor.requires_grad or has_tangent(tensor)


class OutsideTangents(TorchFunctionMode):
    """Notes whether the torch calls under it take a tensor of `torch.func`'s, whose tangent no op's inside sees."""

    are_used = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note(args, kwargs)
        return function(*args, **(kwargs or {}))

    def note(self, *things: object) -> None:
        self.are_used |= any(map(torch_internals.is_transformed, torch_internals.pytree.tree_leaves(things)))

    def if_in_forward_mode(self) -> AbstractContextManager[object]:
        return self if torch_internals.is_in_forward_mode() else contextlib.nullcontext()


@contextlib.contextmanager
def quiet_forward_mode() -> Iterator[None]:
    """For tangents that the user did not ask for. At its first, torch warns of its own use of `torch.jit.script`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*torch\.jit\.script")
        yield


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Switches autocast off."""
    is_on = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()


def widened(value: Tensor, dtype: torch.dtype) -> Tensor:
    """In `dtype`, if autocast has narrowed it, as torch's own float32 ops take their inputs."""
    is_narrow = value.dtype in (torch.float16, torch.bfloat16)
    return value.to(dtype) if is_narrow and torch.is_autocast_enabled(value.device.type) else value


@contextlib.contextmanager
def outside_inference() -> Iterator[None]:
    """Turns inference mode into `no_grad`, whose tensors autograd accepts later."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield


@contextlib.contextmanager
def training_modes_kept(models: Iterable[object]) -> Iterator[None]:
    """Each part of the modules among `models` ends the block in the mode, training or evaluation, that it began in."""
    modes = [(part, part.training) for model in models if isinstance(model, nn.Module) for part in model.modules()]
    try:
        yield
    finally:
        for part, is_training in modes:
            part.training = is_training


def recordable(tensor: Tensor) -> Tensor:
    """A copy, if `tensor` was made in inference mode and autograd may now have to save it."""
    if is_traced() or not tensor.is_inference() or torch.is_inference_mode_enabled():
        return tensor
    return tensor.clone()
