"""An operation's derivatives as nodes of torch's graph, so that they can be mapped and differentiated in their turn.

`torch.func`'s tensors are wrappers with no memory that a kernel could read, and torch unwraps them around an
`autograd.Function`. `vmap` is a loop over its axis, but for that of `jacfwd`, whose tangents share one run.

With J the Jacobian, u the seeds and H the Hessian of ⟨u, results⟩, every second derivative comes from one map:
(v, u̇) to (J v, H v + Jᵀ u̇). That is the tangent of the gradient, and it is its own transpose.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from difflab import torch_internals

NO_THIRD_DERIVATIVES = "difflab has no third derivatives: a second derivative through it cannot be differentiated."
_NO_TANGENT_OF_TANGENT = (
    "difflab has no forward mode over forward mode. Use torch.func.hessian, or make one of the two jacrev, vjp or grad."
)

Tangents = Sequence[Tensor | None]


class Direction(NamedTuple):
    """The tangents of all that a gradient depends on. None stands for zeros."""

    inputs: Tangents
    seeds: Tangents


class Rules(Protocol):
    """An operation and its derivatives, on plain tensors."""

    @property
    def result_count(self) -> int: ...

    @property
    def needs_results(self) -> bool: ...

    def outputs(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]: ...

    def gradients(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], seeds: Tangents, wanted: Sequence[bool]
    ) -> Sequence[Tensor]: ...

    def tangents(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], tangents: Tangents) -> Tangents: ...

    def outputs_and_tangents(self, inputs: Sequence[Tensor], tangents: Tangents) -> tuple[Sequence[Tensor], Tangents]:
        """Each tangent has a first axis for several."""

    def gradient_tangents(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        seeds: Tangents,
        wanted: Sequence[bool],
        direction: Direction,
    ) -> Tangents:
        """Those of the results, and then those of the wanted gradients."""


class _Point(NamedTuple):
    """Where a derivative is taken. A node gets its inputs, then its outputs, and then any seeds and tangents."""

    rules: Rules
    input_count: int
    output_count: int
    wanted: Sequence[bool] = ()

    def split(self, tensors: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        end = self.input_count + self.output_count
        return tensors[: self.input_count], tensors[self.input_count : end], tensors[end:]


def apply(rules: Rules, inputs: Sequence[Tensor]) -> list[Tensor]:
    return list(_Operation.apply(rules, *inputs))


def apply_with_tangents(rules: Rules, inputs: Sequence[Tensor], tangents: Tangents) -> tuple[list[Tensor], Tangents]:
    """The outputs, and the tangents of the results, from one run."""
    found = _WithTangents.apply(rules, *inputs, *(None if own is None else own[None] for own in tangents))
    return list(found[rules.result_count :]), [None if own is None else own[0] for own in found[: rules.result_count]]


def gradients(
    rules: Rules, inputs: Sequence[Tensor], outputs: Sequence[Tensor], seeds: Tangents, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Of every input, or None."""
    if not any(wanted) or all(seed is None for seed in seeds):
        return [None] * len(inputs)
    point = _point_at(rules, inputs, outputs, wanted)
    return _spread(_Gradient.apply(point, *inputs, *_detached(outputs), *seeds), wanted)


def tangents_from(rules: Rules, saved: Sequence[Tensor], tangents: Tangents) -> list[Tensor | None]:
    """Of every output. `saved` has the inputs, and then the outputs."""
    inputs, outputs = saved[: len(tangents)], saved[len(tangents) :]
    found = list(_Tangent.apply(_point_at(rules, inputs, outputs), *inputs, *_detached(outputs), *tangents))
    return found + [None] * (len(outputs) - len(found))


def without_derivative(tensors: Tangents, why: str) -> list[Any]:
    """The same tensors. A derivative that is taken through them raises, and one that is not taken does not."""
    are_floats = [own is not None and own.is_floating_point() for own in tensors]
    found = iter(_Refusal.apply(why, *(own for own, is_float in zip(tensors, are_floats, strict=True) if is_float)))
    return [next(found) if is_float else own for own, is_float in zip(tensors, are_floats, strict=True)]


def are_zero(tensors: Tangents) -> bool:
    return not any(torch_internals.is_vectorised(own) or own.any() for own in tensors if own is not None)


def zero_gradients(inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
    return [own.new_zeros(own.shape) for own, want in zip(inputs, wanted, strict=True) if want]


def one_by_one(function: Callable[[Sequence[Any]], Sequence[Any]], tensors: Tangents) -> list[Any]:
    """`function` of each entry along the first axis of the tensors, stacked."""
    count = max(len(tensor) for tensor in tensors if tensor is not None)
    runs = [function([None if tensor is None else tensor[k] for tensor in tensors]) for k in range(count)]
    if count == 1:
        return [None if own is None else own[None] for own in runs[0]]
    return [None if parts[0] is None else torch.stack(parts) for parts in zip(*runs, strict=True)]


def _gradient_tangents(
    rules: Rules,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    seeds: Tangents,
    wanted: Sequence[bool],
    direction: Direction,
) -> tuple[Tangents, Tangents]:
    """The tangents of the results, and of every input's gradient."""
    if all(own is None for own in (*direction.inputs, *direction.seeds)):
        return [None] * len(seeds), [None] * len(inputs)
    outputs = _detached(outputs) if rules.needs_results else ()
    fixed = without_derivative([*inputs, *seeds], NO_THIRD_DERIVATIVES)
    given = *fixed[: len(inputs)], *outputs, *fixed[len(inputs) :], *direction.inputs, *direction.seeds
    found = _GradientTangent.apply(_point_at(rules, inputs, outputs, wanted), *given)
    return found[: len(seeds)], _spread(found[len(seeds) :], wanted)


def _tangent_gradients(
    rules: Rules, inputs: Sequence[Tensor], outputs: Sequence[Tensor], tangents: Tangents, seeds: Tangents, wanted: Any
) -> list[Tensor | None]:
    """From the seeds of the results' tangents, the gradients of the inputs, and then of their tangents."""
    count, direction = len(inputs), Direction(tangents, [None] * len(seeds))
    by_inputs: Tangents = [None] * count
    if any(wanted[:count]) and any(seed is not None for seed in seeds):
        by_inputs = _gradient_tangents(rules, inputs, outputs, seeds, wanted[:count], direction)[1]
    return [*by_inputs, *gradients(rules, inputs, outputs, seeds, wanted[count:])]


def _point_at(rules: Rules, inputs: Sequence[Tensor], outputs: Sequence[Tensor], wanted: Sequence[bool] = ()) -> _Point:
    return _Point(rules, len(inputs), len(outputs), tuple(wanted))


def _spread(found: Tangents, wanted: Sequence[bool]) -> list[Tensor | None]:
    rest: Iterator[Tensor | None] = iter(found)
    return [next(rest) if want else None for want in wanted]


def _wanted_only(tensors: Tangents, wanted: Sequence[bool]) -> list[Tensor | None]:
    return [own if want else None for own, want in zip(tensors, wanted, strict=True)]


def _needed(ctx: Any, given: Sequence[object]) -> list[bool]:
    """For each of a node's tensors. An argument that is None needs no gradient."""
    return [own is not None and bool(need) for own, need in zip(given, ctx.needs_input_grad[1:], strict=True)]


def _detached(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Each derivative is of the whole operation, by its inputs."""
    return [output.detach() for output in outputs]


def _packed(tensors: Tangents) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _sum(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


def _looped(function: Any, info: Any, axes: Sequence[Any], first: object, inputs: Tangents) -> Any:
    """The `vmap` rule of a function whose `first` argument is no tensor."""
    if info.batch_size == 0:
        raise ValueError("vmap over an empty axis has no shapes to go by. Give the call an empty batch instead.")

    def member(index: int) -> Tangents:
        pairs = zip(inputs, axes[1:], strict=True)
        return [own if own is None or axis is None else own.select(axis, index) for own, axis in pairs]

    runs = [function.apply(first, *member(index)) for index in range(info.batch_size)]
    stacked = tuple(None if parts[0] is None else torch.stack(parts) for parts in zip(*runs, strict=True))
    return stacked, tuple(None if own is None else 0 for own in stacked)


def _keep(ctx: Any, point: _Point, tensors: Tangents) -> None:
    ctx.point = point
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    ctx.set_materialize_grads(False)


class _Operation(torch.autograd.Function):
    @staticmethod
    def forward(rules: Rules, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(rules.outputs(_packed(inputs)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        rules, *tensors = inputs
        _keep(ctx, _point_at(rules, tensors, output), [*tensors, *output])
        ctx.mark_non_differentiable(*output[rules.result_count :])

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        rules, (inputs, outputs, _) = ctx.point.rules, ctx.point.split(ctx.saved_tensors)
        return None, *gradients(rules, inputs, outputs, seeds[: rules.result_count], ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        return tuple(tangents_from(ctx.point.rules, ctx.saved_tensors, tangents))

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], rules: Rules, *inputs: Tensor) -> Any:
        return _looped(_Operation, info, axes, rules, inputs)


class _WithTangents(torch.autograd.Function):
    """From the inputs and several tangents of each, to the results' tangents and the outputs."""

    @staticmethod
    def forward(rules: Rules, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        packed = _packed(given)
        outputs, tangents = rules.outputs_and_tangents(packed[: len(given) // 2], packed[len(given) // 2 :])
        return *tangents, *outputs

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        rules, *given = inputs
        count, outputs = len(given) // 2, output[rules.result_count :]
        _keep(ctx, _Point(rules, count, len(outputs)), [*given[:count], *outputs, *given[count:]])
        ctx.mark_non_differentiable(*outputs[rules.result_count :])

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        rules, (inputs, outputs, tangents) = ctx.point.rules, ctx.point.split(ctx.saved_tensors)
        wanted, count = _needed(ctx, [*inputs, *tangents]), len(inputs)
        of_tangents, of_results = seeds[: rules.result_count], seeds[rules.result_count : 2 * rules.result_count]
        by_inputs, by_tangents = gradients(rules, inputs, outputs, of_results, wanted[:count]), [None] * count

        def pull_back(own: Tangents) -> Tangents:
            return _tangent_gradients(rules, inputs, outputs, own[:count], own[count:], wanted)

        if any(seed is not None for seed in of_tangents):
            found = one_by_one(pull_back, [*tangents, *of_tangents])
            sums = (None if own is None else own.sum(0) for own in found[:count])
            by_inputs, by_tangents = list(map(_sum, by_inputs, sums)), found[count:]
        return None, *by_inputs, *by_tangents

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise RuntimeError(_NO_TANGENT_OF_TANGENT)

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], rules: Rules, *given: Tensor | None) -> Any:
        inputs, size = len(given) // 2, info.batch_size
        if not size or any(axis is not None for axis in axes[1 : 1 + inputs]):
            return _looped(_WithTangents, info, axes, rules, given)

        def merged(tangent: Tensor | None, axis: int | None) -> Tensor | None:
            if tangent is None:
                return None
            return (tangent.expand(size, *tangent.shape) if axis is None else tangent.movedim(axis, 0)).flatten(0, 1)

        found = _WithTangents.apply(rules, *given[:inputs], *map(merged, given[inputs:], axes[1 + inputs :]))
        tangents = [None if own is None else own.unflatten(0, (size, -1)) for own in found[: rules.result_count]]
        outputs = found[rules.result_count :]
        return (*tangents, *outputs), (*(None if own is None else 0 for own in tangents), *[None] * len(outputs))


class _Derivative(torch.autograd.Function):
    """A node whose first argument is a `_Point`."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _keep(ctx, inputs[0], inputs[1:])

    @classmethod
    def vmap(cls, info: Any, axes: Sequence[Any], point: _Point, *given: Tensor | None) -> Any:
        return _looped(cls, info, axes, point, given)


class _Tangent(_Derivative):
    """From the inputs, the outputs and the inputs' tangents, to the results' tangents."""

    @staticmethod
    def forward(point: _Point, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(point.rules.tangents(*point.split(_packed(given))))

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        inputs, outputs, tangents = ctx.point.split(ctx.saved_tensors)
        of_inputs, _, of_tangents = ctx.point.split(_needed(ctx, [*inputs, *outputs, *tangents]))
        found = _tangent_gradients(ctx.point.rules, inputs, outputs, tangents, seeds, [*of_inputs, *of_tangents])
        return None, *found[: len(inputs)], *[None] * len(outputs), *found[len(inputs) :]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise RuntimeError(_NO_TANGENT_OF_TANGENT)


class _Gradient(_Derivative):
    """From the inputs, the outputs and the seeds, to the wanted gradients."""

    @staticmethod
    def forward(point: _Point, *given: Tensor | None) -> tuple[Tensor, ...]:
        inputs, outputs, seeds = point.split(given)
        if are_zero(seeds):
            return tuple(zero_gradients(inputs, point.wanted))
        found = point.rules.gradients(inputs, outputs, seeds, point.wanted)
        return tuple(own.detach() for own in found)  # a view would need a tangent with its own layout

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        point = inputs[0]
        own, outputs, seeds = point.split(inputs[1:])
        _keep(ctx, point, [*own, *(outputs if point.rules.needs_results else [None] * len(outputs)), *seeds])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        point, (inputs, outputs, seeds) = ctx.point, ctx.point.split(ctx.saved_tensors)
        of_inputs, _, of_seeds = point.split(_needed(ctx, [*inputs, *outputs, *seeds]))
        direction = Direction(_spread(cotangents, point.wanted), [None] * len(seeds))
        by_seeds, by_inputs = _gradient_tangents(point.rules, inputs, outputs, seeds, of_inputs, direction)
        return None, *by_inputs, *[None] * len(outputs), *_wanted_only(by_seeds, of_seeds)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        point, (inputs, outputs, seeds) = ctx.point, ctx.point.split(ctx.saved_tensors)
        of_inputs, _, of_seeds = point.split(tangents)
        found = _gradient_tangents(point.rules, inputs, outputs, seeds, point.wanted, Direction(of_inputs, of_seeds))[1]
        return tuple(own for own, want in zip(found, point.wanted, strict=True) if want)


class _GradientTangent(_Derivative):
    """From the inputs, the outputs, the seeds and a `Direction`, to the tangents of the results and gradients."""

    @staticmethod
    def forward(point: _Point, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, outputs, rest = point.split(given)
        seeds, direction = _seeds_and_direction(point, rest)
        return tuple(point.rules.gradient_tangents(inputs, outputs, seeds, point.wanted, direction))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        """To the direction alone, in which it is linear. `torch.autograd.functional.hvp` takes that."""
        point, saved = ctx.point, ctx.saved_tensors
        (inputs, outputs, rest), count = point.split(saved), point.rules.result_count
        needed = _seeds_and_direction(point, point.split(_needed(ctx, saved))[2])[1]
        direction = Direction(_spread(cotangents[count:], point.wanted), cotangents[:count])
        by_seeds, by_inputs = _gradient_tangents(point.rules, inputs, outputs, rest[:count], needed.inputs, direction)
        return None, *[None] * (len(inputs) + len(outputs) + count), *by_inputs, *_wanted_only(by_seeds, needed.seeds)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise RuntimeError(NO_THIRD_DERIVATIVES)


def _seeds_and_direction(point: _Point, rest: Sequence[Any]) -> tuple[Tangents, Any]:
    count = point.rules.result_count
    return rest[:count], Direction(rest[count : count + point.input_count], rest[count + point.input_count :])


class _Refusal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(why: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.view_as(tensor) for tensor in tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.why = inputs[0]

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> NoReturn:
        raise RuntimeError(ctx.why)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise RuntimeError(ctx.why)
