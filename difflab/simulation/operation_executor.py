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
from difflab.torch_ops.bridge import Call
from difflab.torch_ops.second_order import gradient_tangents_of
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
        return dict(zip(fields, self._node(*inputs, integers=(state.clock, every), reals=self._reals), strict=True))


@dataclasses.dataclass(frozen=True)
class _Node(bridge.Primitive):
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
        (clock, every), (now, p) = call.integers, self._frames(call)
        found, starts = self.operation.forward(now, p, every), vars(now)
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

    def gradient_tangents(
        self, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool], along: Direction
    ) -> tuple[Tangents, list[Tensor]]:
        (clock, every), by_stages = call.integers, self.by_stages
        assert by_stages is not None

        def advance(inputs: Sequence[Tensor]) -> list[Tensor]:
            fields, parameters = self._named(inputs)
            actions = parameters.pop(ACTION)
            return list(by_stages(parameters, make_state(fields, clock), actions, every).values())

        return gradient_tangents_of(advance, call.inputs, seeds, wanted, along)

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
