"""The crossing into PyTorch: one `torch.library` op runs any operation, and a second runs its adjoint."""

import contextlib
import contextvars
import dataclasses
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from difflab import torch_internals
from difflab.compiler.tasks import StackOutgrownError
from difflab.torch_modes import full_precision
from difflab.torch_ops import transforms


@dataclasses.dataclass(slots=True)
class Call:
    """The arguments of one operation. Tensors are contiguous, and never written to."""

    inputs: Sequence[Tensor]
    integers: Sequence[int] = ()
    reals: Sequence[float] = ()
    wants_gradient: bool | None = None  # None where that is not known, as in a compiled graph
    # For the backward pass. Unlike saved tensors, no checkpoint makes them again. A compiled graph drops them.
    notes: dict[Any, Any] = dataclasses.field(default_factory=dict)


class Primitive:
    """Kernel launches that make one node of torch's graph. Hashable. One that has a `handle` holds no data."""

    is_in_place = False  # if so, its results are some of its inputs
    # If not, its results are not saved. `backward` may then get only the other outputs, and None for a seed of zeros.
    needs_results = True
    runs_torch_code = True  # in `forward`, which then needs autograd and autocast switched off

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def input_names(self) -> Sequence[str]:
        raise NotImplementedError

    @property
    def result_count(self) -> int:
        """How many outputs are results. Any after them are kept only for the adjoint."""
        raise NotImplementedError

    def allocate(self, call: Call) -> list[Tensor]:
        """The outputs, from the shapes of the inputs alone."""
        raise NotImplementedError

    def forward(self, call: Call, outputs: Sequence[Tensor]) -> None:
        raise NotImplementedError

    def backward(
        self, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor]:
        """New gradients of the `wanted` inputs. `seeds` are the gradients of the results, and read-only."""
        raise NotImplementedError

    def __call__(self, *inputs: Tensor, integers: Sequence[int] = (), reals: Sequence[float] = ()) -> list[Tensor]:
        return run(self, inputs, integers, reals)[: self.result_count]


def run(
    operation: Primitive | int, inputs: Sequence[Tensor], integers: Sequence[int] = (), reals: Sequence[float] = ()
) -> list[Tensor]:
    """All the outputs of an operation. Given its `handle`, `torch.compile` can trace this."""
    tensors = [tensor.contiguous() for tensor in inputs]
    if torch.compiler.is_compiling():
        outputs: list[Tensor] = torch.ops.difflab.forward(operation, tensors, list(integers), list(reals))
        return outputs
    operation = operation if isinstance(operation, Primitive) else _operations[operation]
    if torch_internals.is_transforming():
        return _run_transformed(operation, tensors, list(integers), list(reals))
    wants_gradient = torch.is_grad_enabled() and torch_internals.any_requires_grad(*tensors)
    call, tape = Call(tensors, integers, reals, wants_gradient), open_tape.get()
    if tape is not None:
        return tape.take_over(operation, call)
    if wants_gradient or operation.is_in_place or torch_internals.is_in_forward_mode():
        return run_eagerly(operation, call)
    outputs = _outputs(operation, call)
    _log(operation, call)  # only now, since a launch that outgrows a capacity cannot be tried again
    return outputs


def _run_transformed(
    operation: Primitive, inputs: list[Tensor], integers: list[int], reals: list[float]
) -> list[Tensor]:
    def forward(plain: Sequence[Tensor]) -> list[Tensor]:
        return _outputs(operation, Call(plain, integers, reals))

    def backward(plain: list[Tensor], outputs: list[Tensor], seeds: list[Tensor], wanted: list[bool]) -> list[Tensor]:
        return _input_gradients(operation, Call(plain, integers, reals), outputs, seeds, wanted)

    return transforms.apply(forward, backward, operation.result_count, inputs)


def run_eagerly(operation: Primitive, call: Call) -> list[Tensor]:
    outputs = list(_Eager.apply(operation, call, *call.inputs))
    _log(operation, call)
    return outputs


def _log(operation: Primitive, call: Call) -> None:
    log = call_log.get()
    if log is not None and not operation.is_in_place:
        log.append((operation, dataclasses.replace(call, notes={})))


class OpenTape(Protocol):
    def take_over(self, operation: Primitive, call: Call) -> list[Tensor]:
        """Run an operation whose inputs may not be in torch's graph yet."""


open_tape: contextvars.ContextVar[OpenTape | None] = contextvars.ContextVar("tape", default=None)


# A compiled graph takes only tensors and numbers, so there an operation travels as its number in this table.
_operations: dict[int, Primitive] = {}
_owners: dict[int, list[weakref.ref[Any]]] = {}
_handles: dict[Primitive, int] = {}
_unused_handles = itertools.count()
_table_lock = threading.Lock()
call_log: contextvars.ContextVar[list[tuple[Primitive, Call]] | None] = contextvars.ContextVar("calls", default=None)


def handle(operation: Primitive, owners: Sequence[object] = ()) -> int:
    """A number that stands for `operation` until one of its `owners`, which it must not hold, is gone."""
    with _table_lock:
        number = _handles.get(operation)
        if number is None:
            number = _handles[operation] = next(_unused_handles)
            _operations[number] = operation
            _owners[number] = [weakref.ref(owner, lambda _: _forget(number)) for owner in owners]
        return number


def _forget(number: int) -> None:
    """The collector may call this at any moment, so it takes no lock."""
    if _owners.pop(number, None) is not None:
        del _handles[_operations.pop(number)]


@contextlib.contextmanager
def logged_calls() -> Iterator[list[tuple[Primitive, Call]]]:
    """Collect every operation called meanwhile, so that `gradcheck` can try each alone."""
    log: list[tuple[Primitive, Call]] = []
    token = call_log.set(log)
    try:
        yield log
    finally:
        call_log.reset(token)


def _allocate(operation: int, inputs: list[Tensor], integers: list[int], reals: list[float]) -> list[Tensor]:
    return _operations[operation].allocate(Call(inputs, integers, reals))


def _outputs(operation: Primitive, call: Call) -> list[Tensor]:
    if not operation.runs_torch_code:
        outputs = operation.allocate(call)
        operation.forward(call, outputs)
        return outputs
    with full_precision(call.inputs[0].device), torch.set_grad_enabled(False):
        outputs = operation.allocate(call)
        operation.forward(call, outputs)
    return outputs


def _input_gradients(
    operation: Primitive, call: Call, outputs: list[Tensor], seeds: list[Tensor], wanted: list[bool]
) -> list[Tensor]:
    # Saved tensors may come back from a hook with other strides.
    call = Call([tensor.contiguous() for tensor in call.inputs], call.integers, call.reals, True, call.notes)
    while True:
        try:
            with full_precision(call.inputs[0].device):
                gradients = operation.backward(call, [tensor.contiguous() for tensor in outputs], seeds, wanted)
        except StackOutgrownError:
            continue
        return [gradient.contiguous() for gradient in gradients]


def _forward(operation: int, inputs: list[Tensor], integers: list[int], reals: list[float]) -> list[Tensor]:
    with torch_internals.lazy_views_inside_op():
        outputs = _outputs(_operations[operation], Call([tensor.contiguous() for tensor in inputs], integers, reals))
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
        return _input_gradients(_operations[operation], Call(inputs, integers, reals), outputs, seeds, wanted)


def _allocate_gradients(operation: int, inputs: list[Tensor], *rest: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, wanted in zip(inputs, rest[-1], strict=True) if wanted]


def _save(
    ctx: Any, operation: Primitive, inputs: Sequence[Tensor], outputs: Sequence[Tensor], needs_results: bool
) -> None:
    ctx.result_count, ctx.needs_results = operation.result_count, needs_results
    others = outputs[ctx.result_count :]
    ctx.save_for_backward(*inputs, *(outputs if ctx.needs_results else others))
    ctx.mark_non_differentiable(*others)
    ctx.set_materialize_grads(False)


def refuse_second_derivatives() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(f"{transforms.NO_SECOND_DERIVATIVES} Call backward() without create_graph=True.")


def _gradients(
    ctx: Any, backward: Callable[..., list[Tensor]], wanted: list[bool], seeds: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """`backward` takes the inputs, the outputs and the seeds."""
    refuse_second_derivatives()
    saved = list(ctx.saved_tensors)
    inputs, outputs = saved[: len(wanted)], saved[len(wanted) :]
    seeds = seeds[: ctx.result_count]
    if ctx.needs_results:
        pairs = zip(outputs, seeds, strict=False)
        seeds = [result.new_zeros(()).expand_as(result) if seed is None else seed for result, seed in pairs]
    found = iter(backward(inputs, outputs, seeds))
    return [next(found) if want else None for want in wanted]


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.operation, tensors, ctx.integers, ctx.reals = inputs
    _save(ctx, _operations[ctx.operation], tensors, output, needs_results=True)


def _differentiate(ctx: Any, seeds: list[Tensor | None]) -> tuple[Any, ...]:
    def backward(inputs: list[Tensor], *rest: list[Tensor]) -> Any:
        return torch.ops.difflab.backward(ctx.operation, inputs, ctx.integers, ctx.reals, *rest, wanted)

    wanted = list(ctx.needs_input_grad[1])
    # Torch takes an empty list for a list of tensors, and wants its shape back.
    nothing: list[Any] = [None if numbers else [] for numbers in (ctx.integers, ctx.reals)]
    return None, _gradients(ctx, backward, wanted, seeds), *nothing


class _Eager(torch.autograd.Function):
    """The two ops without the dispatcher, whose handling of lists takes a tenth of a small rollout."""

    @staticmethod
    def forward(ctx: Any, operation: Primitive, call: Call, *inputs: Tensor) -> Any:
        outputs = _outputs(operation, call)
        ctx.operation, ctx.arguments = operation, (call.integers, call.reals, True, call.notes)
        if operation.is_in_place:
            ctx.mark_dirty(*outputs)
        _save(ctx, operation, inputs, outputs, operation.needs_results)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        def backward(inputs: list[Tensor], outputs: list[Tensor], filled: list[Tensor]) -> list[Tensor]:
            return _input_gradients(ctx.operation, Call(inputs, *ctx.arguments), outputs, filled, wanted)

        wanted = list(ctx.needs_input_grad[2:])
        return None, None, *_gradients(ctx, backward, wanted, seeds)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise RuntimeError(transforms.NO_FORWARD_MODE)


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
