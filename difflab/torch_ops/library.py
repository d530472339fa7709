"""For `torch.compile`: one `torch.library` op runs any operation, and a second runs its adjoint."""

import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from difflab import torch_internals
from difflab.torch_ops.primitive import Call, Primitive, input_gradients, outputs_of, save_for_adjoint, with_zeros

# A compiled graph takes only tensors and numbers, so there an operation travels as its number in this table.
_operations: dict[int, Primitive] = {}
_owners: dict[int, list[weakref.ref[Any]]] = {}
_handles: dict[Primitive, int] = {}
_unused_handles = itertools.count()
_table_lock = threading.Lock()


def handle(operation: Primitive, owners: Sequence[object] = ()) -> int:
    """A number that stands for `operation` until one of its `owners`, which it must not hold, is gone."""
    with _table_lock:
        number = _handles.get(operation)
        if number is None:
            number = _handles[operation] = next(_unused_handles)
            _operations[number] = operation
            _owners[number] = [weakref.ref(owner, lambda _: _forget(number)) for owner in owners]
        return number


def operation_of(number: int) -> Primitive:
    return _operations[number]


def _forget(number: int) -> None:
    """The collector may call this at any moment, so it takes no lock."""
    if _owners.pop(number, None) is not None:
        del _handles[_operations.pop(number)]


def _allocate(operation: int, inputs: list[Tensor], integers: list[int], reals: list[float]) -> list[Tensor]:
    return _operations[operation].allocate(Call(inputs, integers, reals))


def _forward(operation: int, inputs: list[Tensor], integers: list[int], reals: list[float]) -> list[Tensor]:
    with torch_internals.lazy_views_inside_op():
        outputs = outputs_of(_operations[operation], Call([tensor.contiguous() for tensor in inputs], integers, reals))
    # A graph that waits for its backward pass holds the outputs, and so through this the operation.
    vars(outputs[0].untyped_storage())["difflab_owners"] = [owner() for owner in _owners[operation]]
    return outputs


def _backward(
    operation: int,
    inputs: list[Tensor],
    integers: list[int],
    reals: list[float],
    outputs: list[Tensor],
    seeds: list[Tensor],
    wanted: list[bool],
) -> list[Tensor]:
    with torch_internals.lazy_views_inside_op():
        return input_gradients(_operations[operation], Call(inputs, integers, reals), outputs, seeds, wanted)


def _allocate_gradients(operation: int, inputs: list[Tensor], *rest: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, wanted in zip(inputs, rest[-1], strict=True) if wanted]


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.operation, tensors, ctx.integers, ctx.reals = inputs
    save_for_adjoint(ctx, _operations[ctx.operation], tensors, output, needs_results=True)


def _differentiate(ctx: Any, seeds: list[Tensor | None]) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "difflab has no second derivatives under torch.compile. Call it outside the compiled function."
        )
    wanted, saved = list(ctx.needs_input_grad[1]), list(ctx.saved_tensors)
    inputs, outputs = saved[: len(wanted)], saved[len(wanted) :]
    filled = with_zeros(seeds[: ctx.result_count], outputs)
    found = iter(torch.ops.difflab.backward(ctx.operation, inputs, ctx.integers, ctx.reals, outputs, filled, wanted))
    # Torch takes an empty list for a list of tensors, and wants its shape back.
    nothing: list[Any] = [None if numbers else [] for numbers in (ctx.integers, ctx.reals)]
    return None, [next(found) if want else None for want in wanted], *nothing


_CALL = "int operation, Tensor[] inputs, SymInt[] integers, float[] reals"
_TAGS = (torch.Tag.cudagraph_unsafe,) if torch_internals.CAN_COMPILE else ()  # the checks wait for the device
torch.library.define("difflab::forward", f"({_CALL}) -> Tensor[]", tags=_TAGS)
torch.library.impl("difflab::forward", "default", _forward)
torch.library.register_fake("difflab::forward", _allocate)
torch.library.register_autograd("difflab::forward", _differentiate, setup_context=_set_up)
torch.library.define(
    "difflab::backward", f"({_CALL}, Tensor[] outputs, Tensor[] seeds, bool[] wanted) -> Tensor[]", tags=_TAGS
)
torch.library.impl("difflab::backward", "default", _backward)
torch.library.register_fake("difflab::backward", _allocate_gradients)
