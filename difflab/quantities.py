"""The one conversion of a user's numbers. A gradient or a fraction is kept or refused by name, and never dropped."""

import math
import numbers
import os
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from difflab import torch_internals
from difflab.language import Quantity
from difflab.torch_modes import has_tangent, recordable

Index = tuple[int, ...]

_CPU = torch.device("cpu")
_FLAT = (numbers.Number, np.ndarray, np.generic, str, bytes, range, Mapping)
_DEEPEST = 16  # a list may hold itself


def tensors_in(value: Quantity, at: Index = ()) -> Iterator[tuple[Index, Tensor]]:
    """Every tensor, and where it lies in the nested sequences."""
    if isinstance(value, Tensor):
        yield at, value
    elif len(at) < _DEEPEST and _is_sequence(value):
        for place, part in enumerate(value):
            if not isinstance(part, (float, int)):
                yield from tensors_in(part, (*at, place))


def as_tensor(name: str, value: Quantity, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`value` converted. Each tensor in it keeps its place in the graph, and integers must come out unchanged."""
    if not dtype.is_floating_point:
        return _whole(name, value, dtype, device)
    if isinstance(value, str | os.PathLike):
        cure = "A scene's name or file goes to from_scene, and a picture's to load_photo."
        raise TypeError(f"{name} must be a number or an array of numbers, not the text {str(value)!r}. {cure}")
    if hasattr(value, "fill") and hasattr(value, "contains"):
        raise TypeError(f"{name} must be an array of numbers, not a shape. Its fill(spacing) gives points.")
    try:
        return _joined(value, dtype, device)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise TypeError(f"{name} must be a number or an array of numbers: {error}.") from None


def constant(name: str, value: Quantity, cure: str = "Detach it") -> Tensor:
    """Any numbers as float64 on the CPU. If they require a gradient, an error gives `name` and `cure`."""
    refuse_gradient(name, value, cure)
    return as_tensor(name, value, torch.float64, _CPU).detach()


def number(name: str, value: Quantity) -> float:
    """For an argument that is one number, and has no gradient."""
    if isinstance(value, numbers.Real):
        return float(value)
    if (found := constant(name, value, cure="Pass a number")).numel() != 1:
        raise TypeError(f"{name} must be one number, not an array of shape {tuple(found.shape)}.")
    return float(found)


def size(
    name: str, value: Quantity, below: float = math.inf, most: float = math.inf, may_be_zero: bool = True
) -> float:
    """A `number` that is finite and not negative."""
    found = number(name, value)
    if not (0 <= found < below and found <= most) or (found == 0 and not may_be_zero):
        upper = f"at most {most:g}" if most < math.inf else f"below {below:g}" if below < math.inf else "finite"
        raise ValueError(f"{name} must be {upper} and {'at least' if may_be_zero else 'above'} 0, not {found}.")
    return found


def refuse_gradient(name: str, value: Quantity, cure: str) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for _, tensor in tensors_in(value)):
        raise ValueError(f"{name} requires a gradient, and would get none. {cure}.")
    if any(has_tangent(tensor) for _, tensor in tensors_in(value)):
        raise ValueError(f"{name} has a tangent, which would be lost. {cure}.")


def _is_sequence(value: object) -> bool:
    """By torch's own loose test, which `nn.ParameterList` passes too."""
    if isinstance(value, (list, tuple)):
        return True
    return not isinstance(value, _FLAT) and hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__")


def _joined(value: Quantity, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        if value.is_complex():
            raise TypeError("it is complex")
        return recordable(value.to(device, dtype))
    if isinstance(value, np.ndarray) and not torch.compiler.is_compiling():
        if np.iscomplexobj(value):
            raise TypeError("it is complex")
        value = value.copy() if min(value.strides, default=0) < 0 else value  # flipped, which torch cannot view
    if isinstance(value, list) and any(isinstance(part, np.ndarray) and not part.ndim for part in value):
        value = [part.item() if isinstance(part, np.ndarray) and not part.ndim else part for part in value]
    if not list(tensors_in(value)):
        return torch.as_tensor(value, dtype=dtype, device=device)
    parts = [_joined(part, dtype, device) for part in value]
    # As in `torch.tensor`, a tensor of one element counts as a number. Matrices alone, such as actions, stay so.
    are_numbers = [part.dim() == 0 or _is_single(given) for part, given in zip(parts, value, strict=True)]
    if all(are_numbers) and any(part.dim() < 2 for part in parts):
        return torch.stack([part.reshape(()) for part in parts])
    return torch.stack(parts)


def _is_single(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


def _whole(name: str, value: Quantity, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(value, Tensor) and value.dtype == dtype:
        return recordable(value.to(device))
    cure = "If it is meant to be a float, build it from floats: torch.tensor(2.0), not torch.tensor(2)"
    refuse_gradient(f"{name} holds whole numbers, but what was given", value, cure)
    exact = as_tensor(name, value, torch.float64, device).detach()
    whole = exact.to(dtype)
    if torch.compiler.is_compiling():
        torch_internals.assert_in_graph((whole == exact).all(), f"{name} must hold whole numbers of 32 bits.")
    elif (changed := whole != exact).any():
        raise ValueError(f"{name} holds whole numbers of 32 bits, and {exact[changed][0]:g} is not one. {cure}.")
    return whole
