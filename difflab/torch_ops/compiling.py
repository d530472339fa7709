"""Under `torch.compile` and `torch.func`, a rollout or a render is one opaque op that runs the eager code.

That code checks values and sizes its arrays by them, which no graph can hold. The op keeps only its inputs, so its
adjoint runs the code again. For that it also keeps the states of torch's random generators.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from difflab import torch_internals
from difflab.runtime.purity import repeats
from difflab.torch_ops import bridge, library, transforms
from difflab.torch_ops.by_duals import gradient_tangents_of, results_and_tangents_of
from difflab.torch_ops.primitive import Call, Primitive
from difflab.torch_ops.transforms import Direction, Tangents

INEXACT = ["cuda"]  # devices that do not repeat bit for bit

# Called with its constants, then the tensors and the integers. It must be a pure function of them.
Eager = Callable[..., Sequence[Tensor]]


class Batching(NamedTuple):
    """Where a function's tensors have their batch. Its last integer is then a number of copies (see `Advance`).

    Several tangents go through it at once, each with a copy of every environment.
    """

    axes: tuple[int, ...]  # of its first inputs
    parameter_count: int  # of those after them, whose first axis is 1 or the batch. Any further ones have no batch.
    result_axis: int


class NoCopiesError(Exception):
    """Copies of the environments would not have their results. So each tangent takes a run of its own."""


def opaquely(
    function: Eager,
    constants: tuple[Hashable, ...],
    inputs: Sequence[Tensor],
    examples: Sequence[Tensor],
    integers: Sequence[int] = (),
    batching: Batching | None = None,
) -> list[Tensor]:
    """What `function` returns, which has the shapes and types of `examples`."""
    if not torch.compiler.is_compiling():
        operation = _Opaque(function, constants, len(inputs), len(examples), batching)
        return bridge.results_of(operation, [*inputs, *examples], integers)
    # An id makes the compiler guard on which module it is, and not only on what the module holds.
    identities = tuple(id(constant) for constant in constants if isinstance(constant, torch.nn.Module))
    number = _handle(function, len(inputs), len(examples), identities, *constants)
    return bridge.run(number, [*inputs, *examples], integers)[: len(examples)]


@torch_internals.constant_when_compiled
def _handle(function: Eager, inputs: int, results: int, _: tuple[int, ...], *constants: Any) -> int:
    modules = [constant for constant in constants if isinstance(constant, torch.nn.Module)]
    held = tuple(weakref.ref(constant) if isinstance(constant, torch.nn.Module) else constant for constant in constants)
    return library.handle(_Opaque(function, held, inputs, results), owners=modules)


@dataclasses.dataclass(frozen=True)
class _Opaque(Primitive):
    function: Eager
    constants: tuple[Hashable, ...]  # in a compiled graph, with a weak reference for each module
    input_count: int
    result_count: int = 0
    batching: Batching | None = None

    def allocate(self, call: Call) -> list[Tensor]:
        results = [example.new_empty(example.shape) for example in call.inputs[self.input_count :]]
        return [*results, *(torch.empty(own.shape, dtype=own.dtype, device="cpu") for own in _random_states(call))]

    def forward(self, call: Call, outputs: Sequence[Tensor]) -> None:
        random_states = _random_states(call)
        with torch.no_grad():
            results = self._evaluate(call.inputs, call.integers)
        for output, result in zip(outputs, [*results, *random_states], strict=True):
            output.copy_(result)

    def backward(
        self, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor]:
        with torch_internals.autograd_inside_op(), _drawing_again(call, outputs[self.result_count :]):
            inputs = [tensor.detach().requires_grad_(want) for tensor, want in zip(call.inputs, wanted, strict=True)]
            results = self._evaluate(inputs, call.integers)
            _check_repeats(results, outputs)
            sources = [tensor for tensor in inputs if tensor.requires_grad]
            pairs = [(result, seed) for result, seed in zip(results, seeds, strict=True) if result.requires_grad]
            if not pairs:
                return [torch.zeros_like(source) for source in sources]
            reached, weights = zip(*pairs, strict=True)
            found = torch.autograd.grad(reached, sources, weights, materialize_grads=True)
        return [gradient.detach().clone() for gradient in found]

    def tangents(self, call: Call, outputs: Sequence[Tensor], tangents: Tangents) -> Tangents:
        with _drawing_again(call, outputs[self.result_count :]):
            results, found = self._evaluate_with_duals(call.inputs, tangents, call.integers)
        _check_repeats(results, outputs)
        return found

    def gradient_tangents(
        self, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool], along: Direction
    ) -> tuple[Tangents, list[Tensor]]:
        def evaluate(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
            results = self._evaluate(inputs, call.integers)
            _check_repeats([result.detach() for result in results], outputs)
            return results

        with _drawing_again(call, outputs[self.result_count :]):
            return gradient_tangents_of(evaluate, call.inputs, seeds, wanted, along)

    def push_forward(self, call: Call, tangents: Tangents) -> tuple[list[Tensor], Tangents]:
        random_states = _random_states(call)
        count, batching = max(len(own) for own in tangents if own is not None), self.batching
        batched = 0 if batching is None else len(batching.axes) + batching.parameter_count
        if batching is not None and count > 1 and all(own is None for own in tangents[batched : self.input_count]):
            with contextlib.suppress(NoCopiesError):
                results, pushed = self._push_through_copies(call, tangents, count, batching)
                return [*results, *random_states], pushed
        first = list[Tensor]()

        def push_one(own: Tangents) -> Tangents:
            _set_random_states(call, random_states)  # each tangent must meet the same random numbers
            first[:], found = self._evaluate_with_duals(call.inputs, own, call.integers)
            return found

        pushed = transforms.one_by_one(push_one, tangents)
        return [*first, *random_states], pushed

    def _push_through_copies(
        self, call: Call, tangents: Tangents, count: int, batching: Batching
    ) -> tuple[list[Tensor], Tangents]:
        inputs, copied = list(call.inputs), list(tangents)
        axis, batch = batching.result_axis, call.inputs[-1].shape[batching.result_axis]
        for place, own in enumerate([*batching.axes, *[0] * batching.parameter_count]):
            tensor, tangent = inputs[place], tangents[place]
            if place < len(batching.axes) or len(tensor) > 1 or tangent is not None:
                shape = *tensor.shape[:own], batch, count, *tensor.shape[own + 1 :]
                inputs[place] = tensor.unsqueeze(own + 1).expand(shape).flatten(own, own + 1).contiguous()
            if tangent is not None:
                copied[place] = tangent.movedim(0, own + 1).expand(shape).flatten(own, own + 1)
        results, found = self._evaluate_with_duals(inputs, copied, [*call.integers[:-1], count])
        outputs = [own.unflatten(axis, (batch, count)).select(axis + 1, 0).clone() for own in results]
        return outputs, [
            own if own is None else own.unflatten(axis, (batch, count)).movedim(axis + 1, 0) for own in found
        ]

    def _evaluate_with_duals(
        self, inputs: Sequence[Tensor], tangents: Tangents, integers: Sequence[int]
    ) -> tuple[list[Tensor], Tangents]:
        count = self.input_count
        return results_and_tangents_of(lambda duals: self._evaluate(duals, integers), inputs[:count], tangents[:count])

    def _evaluate(self, inputs: Sequence[Tensor], integers: Sequence[int]) -> Sequence[Tensor]:
        constants = (constant() if isinstance(constant, weakref.ref) else constant for constant in self.constants)
        return self.function(*constants, inputs[: self.input_count], integers)


def _random_states(call: Call) -> list[Tensor]:
    """The CPU's, and then any GPU's."""
    device = call.inputs[-1].device
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


def _set_random_states(call: Call, states: Sequence[Tensor]) -> None:
    torch.set_rng_state(states[0].clone())  # which takes no view
    for state in states[1:]:
        torch.cuda.set_rng_state(state.clone(), call.inputs[-1].device)


@contextlib.contextmanager
def _drawing_again(call: Call, states: Sequence[Tensor]) -> Iterator[None]:
    present = _random_states(call)
    _set_random_states(call, states)
    try:
        yield
    finally:
        _set_random_states(call, present)


def _check_repeats(results: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    if results[0].device.type not in INEXACT and not all(map(repeats, results, outputs)):
        raise RuntimeError(
            "A rollout or render under torch.compile or torch.func came out differently when backward() "
            "computed it again. Leave its modules, and the Python values that its stages read, alone until "
            "after backward()."
        )
