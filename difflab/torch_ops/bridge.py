"""The crossing into PyTorch: runs an operation as the kind of node that torch's present mode needs."""

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad

from difflab import torch_internals
from difflab.torch_modes import full_precision, has_tangent
from difflab.torch_ops import library, transforms
from difflab.torch_ops.primitive import Call, DualPrimitive, Primitive, outputs_of, save_for_adjoint, with_enough_stack
from difflab.torch_ops.rules import PrimitiveRules
from difflab.torch_ops.transforms import Tangents

_records_tangents = contextvars.ContextVar("records tangents", default=False)


def run(
    operation: Primitive | int, inputs: Sequence[Tensor], integers: Sequence[int] = (), reals: Sequence[float] = ()
) -> list[Tensor]:
    """All the outputs of an operation. Given its `handle`, `torch.compile` can trace this."""
    tensors = [tensor.contiguous() for tensor in inputs]
    if torch.compiler.is_compiling():
        outputs: list[Tensor] = torch.ops.difflab.forward(operation, tensors, list(integers), list(reals))
        return outputs
    operation = operation if isinstance(operation, Primitive) else library.operation_of(operation)
    if torch_internals.is_transforming():
        return _run_transformed(PrimitiveRules(operation, list(integers), list(reals), None), tensors)
    wants_gradient = torch.is_grad_enabled() and torch_internals.any_requires_grad(*tensors)
    call, tape = Call(tensors, integers, reals, wants_gradient), open_tape.get()
    return run_untaped(operation, call) if tape is None else tape.take_over(operation, call)


def results_of(
    operation: Primitive, inputs: Sequence[Tensor], integers: Sequence[int] = (), reals: Sequence[float] = ()
) -> list[Tensor]:
    return run(operation, inputs, integers, reals)[: operation.result_count]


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
    outputs = outputs_of(operation, call)
    _log(operation, call)  # only now, since a launch that outgrows a capacity cannot be tried again
    return outputs


def _run_transformed(rules: PrimitiveRules, inputs: Sequence[Tensor]) -> list[Tensor]:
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
    if not given:
        return run_eagerly(operation, call)
    if is_special or any(map(torch_internals.is_vectorised, given)):  # a tangent's gradient needs this forward pass
        return run_eagerly(operation, dataclasses.replace(call, wants_gradient=None))
    rules, inputs = PrimitiveRules(operation, call.integers, call.reals, None), [own.detach() for own in call.inputs]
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
call_log: contextvars.ContextVar[list[tuple[Primitive, Call]] | None] = contextvars.ContextVar("calls", default=None)


@contextlib.contextmanager
def logged_calls() -> Iterator[list[tuple[Primitive, Call]]]:
    """Collect every operation called meanwhile, so that `gradcheck` can try each alone."""
    log: list[tuple[Primitive, Call]] = []
    token = call_log.set(log)
    try:
        yield log
    finally:
        call_log.reset(token)


class _Eager(torch.autograd.Function):
    """The two ops without the dispatcher, whose handling of lists takes a tenth of a small rollout."""

    @staticmethod
    def forward(ctx: Any, operation: Primitive, call: Call, *inputs: Tensor) -> Any:
        outputs = outputs_of(operation, call)
        ctx.rules = PrimitiveRules(operation, call.integers, call.reals, call.notes)
        if operation.is_in_place:
            ctx.mark_dirty(*outputs)
        elif torch_internals.is_in_forward_mode():
            ctx.save_for_forward(*inputs, *outputs)
        save_for_adjoint(ctx, operation, inputs, outputs, operation.needs_results)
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
            pulled = with_enough_stack(ctx.dual.pull_back, call, saved[len(wanted) :], values, tangents, True)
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
