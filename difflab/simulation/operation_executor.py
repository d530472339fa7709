"""Advances a state by a simulator's own `Operation`, with the checks that stages get."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from fractions import Fraction
from types import SimpleNamespace

import torch
from torch import Tensor

from difflab.program.operation import Operation
from difflab.program.program import ACTION, Program
from difflab.program.state import State, fields_of, make_state
from difflab.runtime import divergence
from difflab.simulation.job import Executor, Fields
from difflab.torch_ops import bridge
from difflab.torch_ops.by_duals import Function, gradient_tangents_of, results_and_tangents_of
from difflab.torch_ops.primitive import Call, Primitive
from difflab.torch_ops.transforms import Direction, Tangents

# As `Executor.advance`, but with the arrays of `p` first, and for any number of steps. It gives second derivatives.
ByStages = Callable[[Mapping[str, Tensor], State, Tensor, int], Fields]


class OperationExecutor(Executor):
    def __init__(
        self,
        operation: Operation,
        program: Program,
        state: State,
        parameters: Mapping[str, Tensor],
        reals: tuple[float, float],
        by_stages: ByStages,
    ) -> None:
        """`reals` are the length of a substep, and the magnitude that counts as a blow-up."""
        labels = [f"now.{name}" for name in program.state] + [f"p.{name}" for name in (ACTION, *parameters)]
        self._node = _Node(operation, program.options, tuple(labels), len(program.state), by_stages)
        self._parameters, self._reals, self._longest = parameters, reals, operation.longest(state)
        kept = 3 * sum(field.nbytes for field in fields_of(state).values())  # its start and end, and a working copy
        self.bytes_per_step = max(1, kept // 2 // max(self._longest, 1))

    def longest_launch(self, state: State, is_recorded: bool = False) -> int:
        return self._longest

    def step(self, state: State, action: Tensor) -> Fields:
        return {name: frames.squeeze(0) for name, frames in self.advance(state, action.unsqueeze(0), 1).items()}

    def advance(self, state: State, actions: Tensor, every: int) -> Fields:
        fields = fields_of(state)
        inputs = *fields.values(), actions, *self._parameters.values()
        return dict(zip(fields, bridge.results_of(self._node, inputs, (state.clock, every), self._reals), strict=True))


def has_tangents(operation: Operation) -> bool:
    """Whether it gives them, or torch can follow its `forward`."""
    return _overrides(operation, "tangents") or not _overrides(operation, "backward")


def _overrides(operation: Operation, method: str) -> bool:
    return getattr(type(operation), method) is not getattr(Operation, method)


@dataclasses.dataclass(frozen=True)
class _Node(Primitive):
    operation: Operation
    options: tuple[tuple[str, Hashable], ...]
    input_names: tuple[str, ...] = ()
    result_count: int = 0
    by_stages: ByStages | None = dataclasses.field(default=None, compare=False)

    @property
    def name(self) -> str:
        return f"operation {type(self.operation).__name__}"

    def allocate(self, call: Call) -> list[Tensor]:
        frames = len(call.inputs[self.result_count]) // call.integers[1]
        return [field.new_empty(frames, *field.shape) for field in call.inputs[: self.result_count]]

    def forward(self, call: Call, outputs: Sequence[Tensor]) -> None:
        self._store(call, self.operation.forward(*self._frames(call), call.integers[1]), outputs)

    def push_forward(self, call: Call, tangents: Tangents) -> tuple[list[Tensor], Tangents]:
        if _overrides(self.operation, "tangents") or any(len(own) > 1 for own in tangents if own is not None):
            return super().push_forward(call, tangents)
        given, outputs = [None if own is None else own[0] for own in tangents], self.allocate(call)
        results, pushed = results_and_tangents_of(self._for_torch(call), call.inputs, given)
        self._store(call, dict(zip(self._named(call.inputs)[0], results, strict=True)), outputs)
        return outputs, [None if own is None else own[None] for own in pushed]

    def _store(self, call: Call, found: Mapping[str, Tensor], outputs: Sequence[Tensor]) -> None:
        (clock, every), starts = call.integers, self._named(call.inputs)[0]
        for name, output in zip(starts, outputs, strict=True):
            output.copy_(self._taken(found, name, [output.shape], "forward"))
        limit = call.reals[1]
        if not divergence.within([*starts.values(), *outputs], limit):
            pairs = zip(starts.items(), outputs, strict=True)
            histories = {name: torch.cat([start[None], rest]).transpose(0, 1) for (name, start), rest in pairs}
            divergence.check_history(histories, limit, clock, Fraction(1, every))

    def backward(
        self, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor]:
        (now, p), batch = self._frames(call), len(call.inputs[0])
        asked = {name: given for name, given, want in zip(self.input_names, call.inputs, wanted, strict=True) if want}
        found = self.operation.backward(now, p, call.integers[1], dict(zip(vars(now), seeds, strict=True)), list(asked))
        return [
            self._taken(found, name, [given.shape, (batch, *given.shape[1:])], "backward").sum_to_size(given.shape)
            for name, given in asked.items()
        ]

    def tangents(self, call: Call, outputs: Sequence[Tensor], tangents: Tangents) -> Tangents:
        if not _overrides(self.operation, "tangents"):
            return results_and_tangents_of(self._for_torch(call), call.inputs, tangents)[1]
        given = {name: own for name, own in zip(self.input_names, tangents, strict=True) if own is not None}
        now, p = self._frames(call)
        found = self.operation.tangents(now, p, call.integers[1], given)
        pairs = zip(vars(now), outputs, strict=True)
        return [
            self._taken(found, name, [own.shape], "tangents") if own.is_floating_point() else None
            for name, own in pairs
        ]

    def gradient_tangents(
        self, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool], along: Direction
    ) -> tuple[Tangents, list[Tensor]]:
        of_parameters = slice(self.result_count + 1, None)
        by_parameters = any(wanted[of_parameters]) or any(own is not None for own in along.inputs[of_parameters])
        if by_parameters or not self.operation.is_linear:
            return gradient_tangents_of(self._for_torch(call), call.inputs, seeds, wanted, along)
        pushed = self.tangents(call, outputs, along.inputs)
        if all(seed is None for seed in along.seeds):
            return pushed, [torch.zeros_like(own) for own, want in zip(call.inputs, wanted, strict=True) if want]
        filled = [
            torch.zeros_like(own) if seed is None else seed for own, seed in zip(outputs, along.seeds, strict=True)
        ]
        return pushed, self.backward(call, outputs, filled, wanted)

    def _for_torch(self, call: Call) -> Function:
        """The same steps, in a form that torch can differentiate in every way."""
        (clock, every), by_stages = call.integers, self.by_stages

        def advance(inputs: Sequence[Tensor]) -> list[Tensor]:
            fields, parameters = self._named(inputs)
            if by_stages is not None and _overrides(self.operation, "backward"):
                actions = parameters.pop(ACTION)
                found: Mapping[str, Tensor] = by_stages(parameters, make_state(fields, clock), actions, every)
            else:
                found = self.operation.forward(*self._frames(dataclasses.replace(call, inputs=inputs)), every)
            return [found[name] for name in fields]

        return advance

    def _named(self, inputs: Sequence[Tensor]) -> tuple[Fields, Fields]:
        """The state's fields, and the arrays of `p`."""
        named = [(label.partition(".")[2], given) for label, given in zip(self.input_names, inputs, strict=True)]
        return dict(named[: self.result_count]), dict(named[self.result_count :])

    def _frames(self, call: Call) -> tuple[SimpleNamespace, SimpleNamespace]:
        constants = {**dict(self.options), "dt": call.reals[0], "clock": call.integers[0]}
        fields, parameters = self._named(call.inputs)
        return SimpleNamespace(**fields), SimpleNamespace(**parameters, **constants)

    def _taken(self, found: Mapping[str, Tensor], name: str, shapes: Sequence[Sequence[int]], method: str) -> Tensor:
        value = found.get(name)
        if not isinstance(value, Tensor) or value.shape not in shapes:
            given = f"one of shape {tuple(value.shape)}" if isinstance(value, Tensor) else "none"
            raise ValueError(
                f"{method}() of {self.name} must give {name!r} a tensor of shape {tuple(shapes[0])}, not {given}."
            )
        return value
