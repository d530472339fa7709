"""The crossing into PyTorch: one `torch.library` op runs any operation, and a second runs its adjoint."""

import contextlib
import contextvars
import dataclasses
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from difflab import torch_internals
from difflab.compiler.tasks import StackOutgrownError
from difflab.torch_modes import full_precision, has_tangent
from difflab.torch_ops import transforms
from difflab.torch_ops.transforms import Direction, Tangents, are_zero, zero_gradients

_Result = TypeVar("_Result")
_records_tangents = contextvars.ContextVar("records tangents", default=False)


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

    def tangents(self, call: Call, outputs: Sequence[Tensor], tangents: Tangents) -> Tangents:
        """New ones of the results, from those of the inputs. None stands for zeros, and for integers."""
        raise NotImplementedError

    def push_forward(self, call: Call, tangents: Tangents) -> tuple[list[Tensor], Tangents]:
        """The outputs and their `tangents` at once. Here each tangent has a first axis for several."""
        outputs = _outputs(self, call)
        return outputs, transforms.one_by_one(lambda own: self.tangents(call, outputs, own), tangents)

    def gradient_tangents(
        self, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool], along: Direction
    ) -> tuple[Tangents, list[Tensor]]:
        """New tangents of the results, and of what `backward` gives. There are `outputs` only if it `needs_results`."""
        raise NotImplementedError

    def with_tangents(self, tangents: Tangents, wanted: Sequence[bool]) -> "DualPrimitive | None":
        """If it is quicker to keep what `gradient_tangents` needs of the forward pass."""
        return None

    def __call__(self, *inputs: Tensor, integers: Sequence[int] = (), reals: Sequence[float] = ()) -> list[Tensor]:
        return run(self, inputs, integers, reals)[: self.result_count]


class DualPrimitive(Protocol):
    """An operation on inputs with certain tangents, in two halves."""

    def push_forward(self, call: Call) -> tuple[list[Tensor], Tangents, list[Tensor]]:
        """The outputs, of which one is no result; the results' tangents; and what it keeps for `pull_back`."""

    def pull_back(
        self, call: Call, kept: Sequence[Tensor], seeds: Tangents, seed_tangents: Tangents, wants_values: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The wanted gradients, if it `wants_values`, and their tangents."""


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
        return _run_transformed(_Rules(operation, list(integers), list(reals), None), tensors)
    wants_gradient = torch.is_grad_enabled() and torch_internals.any_requires_grad(*tensors)
    call, tape = Call(tensors, integers, reals, wants_gradient), open_tape.get()
    return run_untaped(operation, call) if tape is None else tape.take_over(operation, call)


def run_untaped(operation: Primitive, call: Call) -> list[Tensor]:
    wants_gradient, tensors = call.wants_gradient, call.inputs
    if wants_gradient and _records_tangents.get():
        dual = operation.with_tangents([*map(torch_internals.tangent_of, tensors)], [t.requires_grad for t in tensors])
        if dual is not None and any(map(has_tangent, tensors)):
            return list(_EagerDual.apply(dual, call, *tensors))
    if wants_gradient or operation.is_in_place:
        return run_eagerly(operation, call)
    if torch_internals.is_in_forward_mode():
        return _run_with_duals(operation, call)
    outputs = _outputs(operation, call)
    _log(operation, call)  # only now, since a launch that outgrows a capacity cannot be tried again
    return outputs


class _Rules(NamedTuple):
    """An operation with all its arguments but the tensors."""

    operation: Primitive
    integers: Sequence[int]
    reals: Sequence[float]
    notes: dict[Any, Any] | None  # None where each call has its own

    @property
    def result_count(self) -> int:
        return self.operation.result_count

    @property
    def needs_results(self) -> bool:
        return self.operation.needs_results

    def outputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return _outputs(self.operation, self._call(inputs))

    def gradients(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], seeds: Tangents, wanted: Sequence[bool]
    ) -> Sequence[Tensor]:
        def pull_back(own: Tangents) -> list[Tensor]:
            return _input_gradients(self.operation, self._call(inputs), outputs, self._filled(own, outputs), wanted)

        return _maybe_vectorised(pull_back, seeds)

    def gradient_tangents(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        seeds: Tangents,
        wanted: Sequence[bool],
        direction: Direction,
    ) -> Tangents:
        call, count = self._call([own.contiguous() for own in inputs]), len(seeds)
        outputs = [own.contiguous() for own in outputs]

        def differentiate(given: Tangents) -> Tangents:
            along = Direction(_like(inputs, given[2 * count :]), given[count : 2 * count])
            if (
                are_zero(given[count:]) and not self.operation.is_in_place
            ):  # as in two passes of `torch.autograd.functional.hvp`
                results = self.operation.allocate(call)[:count]
                return [
                    *(own.zero_() if own.is_floating_point() else None for own in results),
                    *zero_gradients(inputs, wanted),
                ]
            with full_precision(inputs[0].device), torch.no_grad():
                if are_zero(given[: 2 * count]) and not self.operation.is_in_place:
                    return [*self.operation.tangents(call, outputs, along.inputs), *zero_gradients(inputs, wanted)]
                pushed, pulled = _with_enough_stack(
                    self.operation.gradient_tangents, call, outputs, self._filled(given[:count], outputs), wanted, along
                )
            return [*pushed, *pulled]

        return _maybe_vectorised(differentiate, [*seeds, *direction.seeds, *direction.inputs])

    def _filled(self, seeds: Tangents, outputs: Sequence[Tensor]) -> Sequence[Any]:
        return _plain(_with_zeros(seeds, outputs) if self.needs_results else seeds)

    def tangents(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], tangents: Tangents) -> Tangents:
        def push_forward(own: Tangents) -> Tangents:
            with full_precision(inputs[0].device), torch.no_grad():
                return self.operation.tangents(self._call(inputs), outputs, _like(inputs, own))

        return _maybe_vectorised(push_forward, tangents)

    def outputs_and_tangents(self, inputs: Sequence[Tensor], tangents: Tangents) -> tuple[list[Tensor], Tangents]:
        with full_precision(inputs[0].device), torch.no_grad():
            return self.operation.push_forward(self._call(inputs), _like(inputs, tangents))

    def _call(self, inputs: Sequence[Tensor]) -> Call:
        return Call(_plain(inputs), self.integers, self.reals, notes={} if self.notes is None else self.notes)


def _plain(tensors: Tangents) -> Sequence[Any]:
    """Without their tangents, which any torch code in a derivative might carry along."""
    return (
        [None if own is None else own.detach() for own in tensors] if torch_internals.is_in_forward_mode() else tensors
    )


def _with_zeros(seeds: Tangents, results: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(seeds, results, strict=False)
    return [result.new_zeros(()).expand_as(result) if seed is None else seed for seed, result in pairs]


def _like(inputs: Sequence[Tensor], tangents: Tangents) -> Tangents:
    """torch lets a tangent have another type than its value."""
    pairs = zip(inputs, tangents, strict=True)
    return [None if tangent is None else tangent.to(own.device, own.dtype).contiguous() for own, tangent in pairs]


def _maybe_vectorised(function: Callable[[Sequence[Any]], Sequence[Any]], tensors: Tangents) -> Sequence[Any]:
    """For tensors that may have the hidden axis of `torch.autograd.functional.jacobian(vectorize=True)`."""
    first = next((own for own in tensors if own is not None and torch_internals.is_vectorised(own)), None)
    if first is None:
        return function(tensors)
    size = len(torch_internals.unvectorised(first))
    plain = [None if own is None else torch_internals.unvectorised(own, size).contiguous() for own in tensors]
    return [None if own is None else torch_internals.vectorised(own) for own in transforms.one_by_one(function, plain)]


def _run_transformed(rules: _Rules, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Where tangents are at hand, the operation takes them along, and so need not run again for them."""
    tangents = [torch_internals.tangent_of(own) for own in inputs] if torch_internals.is_innermost_jvp() else []
    if all(tangent is None for tangent in tangents):
        return transforms.apply(rules, inputs)
    primals = [forward_ad.unpack_dual(own).primal for own in inputs]
    return _duals(*transforms.apply_with_tangents(rules, primals, tangents))


def _run_with_duals(operation: Primitive, call: Call) -> list[Tensor]:
    """In `forward_ad`, with no gradient wanted of the results."""
    tangents = [torch_internals.tangent_of(own) for own in call.inputs]
    given = [own for own in tangents if own is not None]
    is_special = torch.is_grad_enabled() and torch_internals.any_requires_grad(*given)
    if not given or is_special or any(map(torch_internals.is_vectorised, given)):
        return run_eagerly(operation, call)
    rules, inputs = _Rules(operation, call.integers, call.reals, None), [own.detach() for own in call.inputs]
    outputs, found = rules.outputs_and_tangents(inputs, [None if own is None else own[None] for own in tangents])
    return _duals(outputs, [None if own is None else own[0] for own in found])


def _duals(outputs: Sequence[Tensor], tangents: Tangents) -> list[Tensor]:
    pairs = itertools.zip_longest(outputs, tangents)
    return [output if tangent is None else forward_ad.make_dual(output, tangent) for output, tangent in pairs]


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
    operation: Primitive, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor]:
    # Saved tensors may come back from a hook with other strides.
    call = Call([tensor.contiguous() for tensor in call.inputs], call.integers, call.reals, True, call.notes)
    with full_precision(call.inputs[0].device):
        gradients = _with_enough_stack(operation.backward, call, [own.contiguous() for own in outputs], seeds, wanted)
    return [gradient.contiguous() for gradient in gradients]


def _with_enough_stack(backward: Callable[..., _Result], *arguments: object) -> _Result:
    while True:
        try:
            return backward(*arguments)
        except StackOutgrownError:
            continue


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
    ctx.result_count = operation.result_count
    others = outputs[ctx.result_count :]
    ctx.save_for_backward(*inputs, *(outputs if needs_results else others))
    ctx.mark_non_differentiable(*others)
    ctx.set_materialize_grads(False)


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.operation, tensors, ctx.integers, ctx.reals = inputs
    _save(ctx, _operations[ctx.operation], tensors, output, needs_results=True)


def _differentiate(ctx: Any, seeds: list[Tensor | None]) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "difflab has no second derivatives under torch.compile. Call it outside the compiled function."
        )
    wanted, saved = list(ctx.needs_input_grad[1]), list(ctx.saved_tensors)
    inputs, outputs = saved[: len(wanted)], saved[len(wanted) :]
    filled = _with_zeros(seeds[: ctx.result_count], outputs)
    found = iter(torch.ops.difflab.backward(ctx.operation, inputs, ctx.integers, ctx.reals, outputs, filled, wanted))
    # Torch takes an empty list for a list of tensors, and wants its shape back.
    nothing: list[Any] = [None if numbers else [] for numbers in (ctx.integers, ctx.reals)]
    return None, [next(found) if want else None for want in wanted], *nothing


class _Eager(torch.autograd.Function):
    """The two ops without the dispatcher, whose handling of lists takes a tenth of a small rollout."""

    @staticmethod
    def forward(ctx: Any, operation: Primitive, call: Call, *inputs: Tensor) -> Any:
        outputs = _outputs(operation, call)
        ctx.rules = _Rules(operation, call.integers, call.reals, call.notes)
        if operation.is_in_place:
            ctx.mark_dirty(*outputs)
        elif torch_internals.is_in_forward_mode():
            ctx.save_for_forward(*inputs, *outputs)
        _save(ctx, operation, inputs, outputs, operation.needs_results)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        wanted, saved, seeds = ctx.needs_input_grad[2:], ctx.saved_tensors, seeds[: ctx.result_count]
        inputs, outputs = saved[: len(wanted)], saved[len(wanted) :]
        if torch.is_grad_enabled() or torch_internals.is_in_forward_mode() or torch_internals.is_transforming():
            return None, None, *transforms.gradients(ctx.rules, inputs, outputs, seeds, wanted)
        found = iter(ctx.rules.gradients(inputs, outputs, seeds, wanted))
        return None, None, *[next(found) if want else None for want in wanted]

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: Tensor | None) -> Any:
        if ctx.rules.operation.is_in_place:
            return tuple(ctx.rules.operation.tangents(Call(()), (), tangents))
        return tuple(transforms.tangents_from(ctx.rules, ctx.saved_tensors, tangents))


class _EagerDual(torch.autograd.Function):
    """One pass forward and one backward, each with tangents. Only within `tangents_recorded`."""

    @staticmethod
    def forward(ctx: Any, dual: DualPrimitive, call: Call, *inputs: Tensor) -> Any:
        with full_precision(inputs[0].device):
            results, ctx.tangents, kept = dual.push_forward(call)
        ctx.dual, ctx.call = dual, dataclasses.replace(call, inputs=())
        ctx.save_for_backward(*inputs, *kept)
        ctx.mark_non_differentiable(*results[len(ctx.tangents) :])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def jvp(ctx: Any, *_: object) -> Any:
        tangents, ctx.tangents = ctx.tangents, None
        return *tangents, None

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        wanted, saved = ctx.needs_input_grad[2:], [own.detach() for own in ctx.saved_tensors]
        call, seeds = dataclasses.replace(ctx.call, inputs=saved[: len(wanted)]), seeds[:-1]
        values = [None if seed is None else seed.detach() for seed in seeds]
        tangents = [None if seed is None else torch_internals.tangent_of(seed) for seed in seeds]
        with full_precision(call.inputs[0].device):
            pulled = _with_enough_stack(ctx.dual.pull_back, call, saved[len(wanted) :], values, tangents, True)
        found = iter(_duals(*pulled))
        return None, None, *[next(found) if want else None for want in wanted]


@contextlib.contextmanager
def tangents_recorded() -> Iterator[None]:
    """For a forward pass on dual tensors whose backward pass follows within the same `dual_level`."""
    token = _records_tangents.set(True)
    try:
        yield
    finally:
        _records_tangents.reset(token)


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
