"""What advances a state for a rollout, and the executor that does so by launching a program's stages."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Literal, NamedTuple

from torch import Tensor

from difflab import torch_internals
from difflab.program.program import OBSERVATION, RANDOM_KEY, START, Program, Slot
from difflab.program.state import State, fields_of
from difflab.runtime.arrays import MAX_VALUES, FrameType
from difflab.runtime.launch import Binding
from difflab.runtime.layout import STEPS_TAKEN
from difflab.runtime.plan import Options, Planner, frame_types
from difflab.runtime.predicate import Predicate
from difflab.runtime.stages.traced_step import TracedStep
from difflab.torch_modes import full_precision
from difflab.torch_ops import bridge
from difflab.torch_ops.advance import Advance

ExecutorName = Literal["auto", "fused", "stepped"]

# A launch is cut short by either: Ctrl-C waits for it, and without gradients its history is all the memory used.
_LAUNCH_BYTES, _LAUNCH_ELEMENTS = 2**25, 2**24
_MOST_BINDINGS = 64


class Settings(NamedTuple):
    """What a rollout asks of its executor."""

    name: ExecutorName = "auto"
    largest_norm: float = math.inf  # `clip`
    over_median: float = math.inf  # `clip_to_median`
    until: Predicate | None = None
    until_numbers: tuple[float, ...] = ()

    @property
    def clips(self) -> bool:
        return min(self.largest_norm, self.over_median) < math.inf

    @property
    def options(self) -> Options:
        clipping = "median" if self.over_median < math.inf else "fixed" if self.largest_norm < math.inf else "none"
        return Options(self.name == "stepped", self.until, clipping)  # type: ignore[arg-type]


class Executor:
    """Advances states for one rollout."""

    bytes_per_step: int  # kept for the backward pass
    longest_launch: int  # in steps
    stops_itself = False  # if so, `advance` may end early, with the first kept state for which `until` holds

    def advance(self, state: State, actions: Tensor, every: int) -> dict[str, Tensor]:
        """Take a step for each of `actions`. Returns each field after every `every`-th, time first.

        An executor that holds the policy takes goals in their place, and returns every step's "actions" too.
        One that looks ahead returns the observation after each step.
        """
        raise NotImplementedError

    def step(self, state: State, action: Tensor) -> dict[str, Tensor]:
        """`advance` by one step, with no axis of time."""
        with full_precision(action.device):
            found = {name: frames.squeeze(0) for name, frames in self.advance(state, action.unsqueeze(0), 1).items()}
        seen = {OBSERVATION: found[OBSERVATION].clone()} if OBSERVATION in found else {}  # a policy may edit it
        return found | seen


class StepInputs:
    """A program and what its stages find in `p`, for states of one shape.

    What needs no gradient is copied. So nobody can edit it, and a launch need not look at it again.
    """

    def __init__(self, program: Program, state: State, arrays: Mapping[str, Tensor]) -> None:
        may_have_tangents = torch_internals.is_in_forward_mode()  # which the launch must see, to refuse them
        self.variables = {name: array for name, array in arrays.items() if array.requires_grad or may_have_tangents}
        self.arrays = {name: own if name in self.variables else _copy(own) for name, own in arrays.items()}
        fields = list(fields_of(state).values())
        self.program, self.batch = program, len(fields[0])
        self._state_types = tuple(map(_type_of, fields[: len(program.state)]))
        self._bound: dict[Hashable, Bound] = {}

    def bound(self, program: Program, more: Mapping[str, Tensor], goals: FrameType, options: Options) -> "Bound":
        """For a variant of the program, which has `more` parameters."""
        key = program, goals, options, *[(tensor.dtype, tensor.shape) for tensor in more.values()]
        found = self._bound.get(key)
        if found is None or not found.advance.binding.planner.traced.is_current():
            if len(self._bound) >= _MOST_BINDINGS:
                self._bound.clear()
            found = self._bound[key] = self._bind(program, more, goals, options)
        return found

    def _bind(self, program: Program, more: Mapping[str, Tensor], goals: FrameType, options: Options) -> "Bound":
        arrays = {**self.arrays, **more}

        def types(program: Program) -> tuple[FrameType, ...]:
            return *self._state_types, goals, *(_type_of(arrays[name]) for name in program.parameters)

        _frame_sizes(program, self._state_types, self.batch)
        if program.is_observation:  # which runs at every step, and reads few parameters
            program = program.memo.call(_without_unread, program, _traced(program, types(program)))
        inputs = types(program)
        shared = frozenset(Slot("parameter", name) for name in program.parameters if len(arrays[name]) == 1)
        planner = program.memo.call(Planner, _traced(program, inputs), inputs, self.batch, shared, options)
        constant = [name for name in program.parameters if name not in self.variables and name not in more]
        binding = Binding(planner, {Slot("parameter", name): arrays[name] for name in constant})
        program = planner.program
        values = sum(_frame_sizes(program, self._state_types, self.batch))
        bytes_per_step = max(values * program.substeps * goals.dtype.itemsize, 1)
        elements = max(self.batch * program.substeps * program.elements, 1)
        return Bound(
            Advance(binding),
            [slot.name for slot in binding.variables if slot.role == "parameter"],
            [*program.advanced, *("actions" if program.is_closed else slot.name for slot in program.reported)],
            bytes_per_step,
            max(1, min(_LAUNCH_BYTES // bytes_per_step, _LAUNCH_ELEMENTS // elements)),
        )


class Bound(NamedTuple):
    """All of a `StageExecutor` that outlasts a rollout."""

    advance: Advance
    variables: list[str]  # the parameters that each launch is given
    results: list[str]
    bytes_per_step: int
    longest_launch: int


class StageExecutor(Executor):
    def __init__(
        self, bound: Bound, variables: Mapping[str, Tensor], random_key: Callable[[], Tensor], reals: tuple[float, ...]
    ) -> None:
        """`reals` are those of `Advance`."""
        self._advance, self._names, self._reals = bound.advance, bound.results, reals
        self._variables = [random_key() if name == RANDOM_KEY.name else variables[name] for name in bound.variables]
        self.bytes_per_step, self.longest_launch = bound.bytes_per_step, bound.longest_launch
        self.stops_itself = bound.advance.binding.planner.options.until is not None

    def advance(self, state: State, actions: Tensor, every: int) -> dict[str, Tensor]:
        inputs = *fields_of(state).values(), actions, *self._variables
        *results, arena = bridge.run(self._advance, inputs, (state.clock, every), self._reals)
        found = dict(zip(self._names, results, strict=True))
        steps = int(arena[STEPS_TAKEN]) if self.stops_itself else len(actions)
        if steps == len(actions):
            return found
        return {name: frames[: len(frames) * steps // len(actions)] for name, frames in found.items()}

    def step(self, state: State, action: Tensor) -> dict[str, Tensor]:
        inputs = *fields_of(state).values(), action, *self._variables
        return dict(zip(self._names, bridge.run(self._advance, inputs, (state.clock, 1), self._reals), strict=False))


def _copy(array: Tensor) -> Tensor:
    return array.new_empty(array.shape).copy_(array)


def _type_of(array: Tensor) -> FrameType:
    return FrameType(array.dtype, tuple(array.shape[1:]))


def _traced(program: Program, inputs: tuple[FrameType, ...]) -> TracedStep:
    if not program.memo.call(_trace, program, inputs).is_current():
        program.memo.forget(_trace, program, inputs)
    return program.memo.call(_trace, program, inputs)


def _trace(program: Program, inputs: tuple[FrameType, ...]) -> TracedStep:
    return TracedStep(program, frame_types(program, inputs))


def _without_unread(program: Program, traced: TracedStep) -> Program:
    read = tuple(name for name in program.parameters if f"p.{name}" in traced.read_by_kernels or name == START.name)
    return dataclasses.replace(program, parameters=read)


def _frame_sizes(program: Program, state: tuple[FrameType, ...], batch: int) -> list[int]:
    """Of each array with a history, for the whole batch. Refuses what a kernel could not count."""
    sizes = [max(batch, 1) * size for size in (*(math.prod(field.shape) for field in state), *program.kept_sizes)]
    if max(sizes) * (program.substeps + 1) > MAX_VALUES:
        raise ValueError(
            f"One step holds {max(sizes) * (program.substeps + 1):,} values of one field, and the limit is "
            f"{MAX_VALUES:,}. Use a smaller batch, or fewer substeps."
        )
    return sizes
