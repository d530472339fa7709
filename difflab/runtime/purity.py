"""Code that runs again for its gradient must do what it did the first time. These notice when it does not."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from difflab import torch_internals
from difflab.torch_internals import pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])
_IN_PLACE = {"__setitem__"} | {
    f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor")
}
_FLAGS = ("requires_grad_", "detach_", "share_memory_")


def repeats(again: Tensor, first: Tensor) -> bool:
    """Whether two results differ by no more than another order of their sums would explain."""
    again = again.detach()
    if torch.equal(again, first):
        return True
    if not first.is_floating_point():
        return False
    slack = torch.finfo(first.dtype).eps ** 0.5 * float(first.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(again, first, rtol=0, atol=slack, equal_nan=True)


class Origin(NamedTuple):
    """Two hashes of how a value came about."""

    calls: int
    values: int  # the numbers and outside tensors that went into them

    def contradicts(self, other: "Origin") -> bool:
        """Other calls may only mean that a cache has filled."""
        return self.calls == other.calls and self.values != other.values


class Origins(TorchFunctionMode):
    """Follows the torch calls made under it. Equal results do not show equal gradients: think of `x * k` at x = 0."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Tensor, Origin]] = {}  # by id, which holding the tensor keeps from others

    def of(self, *things: object) -> Origin:
        parts = [self._of_leaf(leaf) for leaf in pytree.tree_leaves(things)]
        return Origin(hash(tuple(part.calls for part in parts)), hash(tuple(part.values for part in parts)))

    def exempt(self, function: _Function) -> _Function:
        """`function`, which is not followed, and whose tensors are given and so not from outside."""

        def call(*arguments: object) -> Any:
            with torch_internals.without_torch_function():
                result = function(*arguments)
            if isinstance(result, Tensor):
                self._known.setdefault(id(result), (result, Origin(0, 0)))
            return result

        return cast(_Function, call)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = getattr(function, "__name__", ""), self.of(args, kwargs)
        result = function(*args, **(kwargs or {}))
        origin = Origin(hash((name, given.calls)), given.values)
        changed = pytree.tree_leaves(result)
        if args and isinstance(args[0], Tensor) and edits_in_place(name):
            changed += [args[0], torch_internals.base_of(args[0])]
        self._known.update((id(tensor), (tensor, origin)) for tensor in changed if isinstance(tensor, Tensor))
        return result

    def _of_leaf(self, leaf: object) -> Origin:
        if id(leaf) in self._known:
            return self._known[id(leaf)][1]
        if isinstance(leaf, Tensor | np.ndarray):
            return Origin(1, hash(checksum(leaf)))
        return Origin(2, hash(repr(leaf)) if isinstance(leaf, numbers.Number | str | slice) else 0)


def edits_in_place(name: str) -> bool:
    """Whether the torch function of this name writes to its first argument."""
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__") and name not in _FLAGS)


def checksum(values: Any) -> object:
    """Changes with nearly any edit of a tensor or an array."""
    if isinstance(values, np.ndarray):
        return hash(values.tobytes())
    with torch_internals.without_torch_function():
        flat = values.detach()
        flat = flat.coalesce().values() if flat.is_sparse else flat if flat.layout == torch.strided else flat.values()
        flat = flat.resolve_conj().resolve_neg().flatten().contiguous()
        words = flat.view(torch.int32 if flat.element_size() >= 4 else torch.uint8)
        return len(words), int(words.sum()), int(words[::3].sum())
