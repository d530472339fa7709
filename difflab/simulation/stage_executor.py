"""Advances a state by launches of its simulator's stages."""

import dataclasses
import logging
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from difflab import arguments
from difflab.program.capacity import Capacity, Expected
from difflab.program.control import Control, Sensors
from difflab.program.program import OBSERVATION, RANDOM_KEY, Alarm, Program
from difflab.program.state import STARTED, State, fields_of, make_state
from difflab.program.step import AssembledStep
from difflab.runtime.arrays import FrameType
from difflab.runtime.divergence import OutgrownError, RoundingError
from difflab.runtime.layout import STEPS_TAKEN
from difflab.runtime.plan import Options, Planner
from difflab.simulation.ages import rows_of
from difflab.simulation.dynamics import Dynamics
from difflab.simulation.job import Executor, Fields, Settings
from difflab.simulation.policies.predicates import TracedPredicate
from difflab.simulation.step_inputs import BoundProgram, StepInputs, converted
from difflab.torch_ops import bridge
from difflab.torch_ops.advance import Advance

_GROWTH = 1.2  # from one size of a capacity to the next. There are few, since each has plans of its own.
_SPARE = 8  # all of a capacity is cleared at every substep
# A history that is kept anyway takes no more memory in fewer launches, unless it is cut short or its gradient has one.
_LONGER_IF_RECORDED = 4

_log = logging.getLogger("difflab")
_Run = Callable[[Advance, Sequence[Tensor], Sequence[int], Sequence[float]], Sequence[Tensor]]


class Extension(Protocol):
    """Stages that join the simulator's, or replace them: those of a policy or an observation."""

    @property
    def sensors(self) -> Sensors: ...
    @property
    def parameters(self) -> Mapping[str, Tensor]: ...
    def joined_to(self, program: Program) -> Program: ...


class StageExecutor(Executor):
    """A launch that outgrows a capacity is void. The capacity grows, and the launch is made again.

    So is one that finds float32 too coarse. From its clock on, a second executor works in float64.
    """

    def __init__(
        self,
        sim: Dynamics,
        inputs: StepInputs,
        state: State,
        settings: Settings,
        extension: Extension | None = None,
        goal_size: int = 0,
        until: TracedPredicate | None = None,
        random_key: Tensor | None = None,
        precision: torch.dtype | None = None,
    ) -> None:
        self._inputs, self._settings, self._precision = inputs, settings, precision or sim.dtype
        self._device, self._until = sim.device, until
        self._sim = weakref.ref(sim)  # which may keep this executor for its next call
        self._extension, self._goal_size, self._random_key = extension, goal_size, random_key
        self._options = Options(settings.name == "stepped", until and until.predicate, settings.clipping)
        self._reals = sim.dt, sim.limit, settings.largest_norm, settings.over_median, *(until.numbers if until else ())
        self.holds_until = until is not None
        self._program, self._more = inputs.program, dict[str, Tensor]()  # parameters
        if STARTED in vars(state) and STARTED not in inputs.program.state:
            self._program = self._program.memo.call(_with_start, self._program)
            self._more[STARTED] = vars(state)[STARTED]
        if extension is not None:
            self._program = extension.joined_to(self._program)
            self._more |= extension.parameters if precision is None else converted(extension.parameters, precision)
            self.policy_weights = extension.parameters if isinstance(extension, Control) else None
        parts: list[AssembledStep | Sensors] = [] if self._program.is_observation else [inputs.step]
        parts += [] if extension is None else [extension.sensors]
        float64_if = tuple(name for part in parts for name in part.float64_if)
        capacities = [capacity for part in parts for capacity in part.capacities]
        if float64_if and self._precision != torch.float64:
            self._program = self._program.memo.call(_with_rounding_alarms, self._program, float64_if)
        self._in_float64: tuple[int, StageExecutor] | None = None  # from which clock, and what then takes the steps
        self._capacities: dict[str, int] = {}
        self._bound_at: dict[int, BoundProgram] = {}  # by the clock: a checkpointed segment must repeat its shapes
        if capacities:
            self._grow(_expected_counts(capacities, state))
        else:
            self._bind(self._program)
        self.bytes_per_step = self._latest.bytes_per_step

    @property
    def is_reusable(self) -> bool:
        """Whether it holds nothing that belongs to one run."""
        return not (self._variables or self._capacities or self._inputs.step.operation)

    @property
    def planner(self) -> Planner:
        return self._latest.advance.binding.planner

    def serves(self, sim: Dynamics, state: State, settings: Settings) -> bool:
        """Whether a new one for the same inputs would be equal to this one."""
        is_same_run = settings == self._settings and (sim.dt, sim.limit) == self._reals[:2]
        is_as_new = self._in_float64 is None and self._latest.traced.is_current()
        return is_same_run and STARTED not in vars(state) and is_as_new

    def for_rows(self, sim: Dynamics, group: State, rows: Tensor) -> "StageExecutor":
        """For some environments of the batch, whose state is `group`."""
        inputs = self._inputs.with_arrays(group, rows_of(self._inputs.arrays, rows))
        key = None if self._random_key is None else self._random_key[rows]
        return StageExecutor(sim, inputs, group, self._settings._replace(copies=1), self._extension, random_key=key)

    def variant(self, sim: Dynamics, group: State, rows: slice, parts: int) -> "StageExecutor":
        """As `for_rows`, with any policy and without `until`. It divides each substep into so many `parts`."""
        step, program = self._inputs.step, self._inputs.program
        program = program.memo.call(_with_substeps, program, parts * program.substeps) if parts > 1 else program
        inputs = StepInputs(step, program, group, rows_of(self._inputs.finer_arrays(sim, parts), rows))
        key = None if self._random_key is None else self._random_key[rows]
        return StageExecutor(
            sim, inputs, group, self._settings._replace(copies=1), self._extension, self._goal_size, random_key=key
        )

    def longest_launch(self, state: State, is_recorded: bool = False) -> int:
        if self._in_float64 and vars(state)["clock"] >= self._in_float64[0]:
            return self._in_float64[1].longest_launch(state, is_recorded)
        if self._capacities:
            return self._bound_at.get(state.clock, self._latest).longest_launch
        may_be_longer = is_recorded and not (self.holds_until or self._program.is_seen_by_torch)
        return self._latest.longest_launch * (_LONGER_IF_RECORDED if may_be_longer else 1)

    def step(self, state: State, action: Tensor, run: _Run = bridge.run) -> Fields:
        """`run` makes the launch, and gives something for each of its results."""
        fields: Fields = {}
        while not fields:
            fields = self._launch(state, action, 1, run)
        if OBSERVATION in fields:
            fields[OBSERVATION] = fields[OBSERVATION].clone()  # a policy may edit it
        if STARTED in self._more:
            fields[STARTED] = self._more[STARTED]
        return fields

    def advance(self, state: State, actions: Tensor, every: int) -> Fields:
        frames = self._launch(state, actions, every)
        if frames and STARTED in self._more:
            frames[STARTED] = self._more[STARTED].expand(len(next(iter(frames.values()))), -1)
        return frames

    def _launch(self, state: State, actions: Tensor, every: int, run: _Run = bridge.run) -> Fields:
        """Nothing, if a capacity or the precision had to grow."""
        fields, clock = fields_of(state), int(vars(state)["clock"])
        if self._in_float64 and clock >= self._in_float64[0]:
            found = self._in_float64[1]._launch(_in_float64(state), actions.double(), every, run)
            return converted(found, self._precision)
        if STARTED not in self._program.state:
            fields.pop(STARTED, None)
        bound = self._bound_at.setdefault(clock, self._latest) if self._capacities else self._latest
        inputs = *fields.values(), actions, *self._variables
        try:
            outputs = run(bound.advance, inputs, (clock, every, self._settings.copies), self._reals)
        except OutgrownError as error:
            self._grow(error.needed)
            del self._bound_at[clock]
            return {}
        except RoundingError:
            _log.debug("From step %d on, the stages work in float64.", clock)
            self._in_float64 = clock, self._executor_in_float64(_in_float64(state))
            return {}
        results = dict(zip(bound.results, outputs, strict=False))
        if not self.holds_until:
            return results
        steps = int(outputs[-1][STEPS_TAKEN])
        if steps == len(actions):
            return results
        return {name: frames[: len(frames) * steps // len(actions)] for name, frames in results.items()}

    def _executor_in_float64(self, state: State) -> "StageExecutor":
        sim, inputs = self._sim(), self._inputs.in_float64(state)
        assert sim is not None
        same = self._settings, self._extension, self._goal_size, self._until, self._random_key
        return StageExecutor(sim, inputs, state, *same, precision=torch.float64)

    def _grow(self, needed: Mapping[str, int]) -> None:
        for name, count in needed.items():
            size = math.ceil(_GROWTH ** math.ceil(math.log(_GROWTH * count + _SPARE, _GROWTH)))
            self._capacities[name] = max(size, self._capacities.get(name, 0))
        self._bind(self._program.memo.call(_with_capacities, self._program, tuple(self._capacities.items())))

    def _bind(self, program: Program) -> None:
        given = FrameType(self._precision, (self._goal_size if program.is_closed else program.action_size,))
        self._latest = self._inputs.bind(program, self._more, given, self._options)
        self._variables = [self._variable(name) for name in self._latest.variables]

    def _variable(self, name: str) -> Tensor:
        if name != RANDOM_KEY.name:
            return self._more[name] if name in self._more else self._inputs.variables[name]
        if self._random_key is None:  # it is drawn once, so that a checkpointed segment repeats its random numbers
            copies = self._settings.copies
            key = torch.randint(-(2**63), 2**63 - 1, (self._inputs.batch // copies,), device="cpu")
            key = key.repeat_interleave(copies)
            self._random_key = key.to(self._device, non_blocking=True)
        return self._random_key


def _expected_counts(capacities: Iterable[tuple[str, Expected]], state: State) -> dict[str, int]:
    expected: dict[str, int] = {}
    for count, given in capacities:
        found = arguments.count(f"The expected {count}", given(state), least=0) if callable(given) else given
        expected[count] = max(found, expected.get(count, 0))
    return expected


def _in_float64(state: State) -> State:
    return make_state(converted(fields_of(state), torch.float64), vars(state)["clock"])


def _with_rounding_alarms(program: Program, names: tuple[str, ...]) -> Program:
    alarms = (Alarm(name, "", asks_for_float64=True) for name in names)
    return dataclasses.replace(program, alarms=(*alarms, *program.alarms))


def _with_substeps(program: Program, substeps: int) -> Program:
    return dataclasses.replace(program, substeps=substeps)


def _with_start(program: Program) -> Program:
    return dataclasses.replace(program, parameters=(*program.parameters, STARTED))


def _with_capacities(program: Program, capacities: tuple[tuple[str, int], ...]) -> Program:
    def whole(sizes: Iterable[Any]) -> tuple[int, ...]:
        return tuple(n.scale * dict(capacities)[n.count] + n.offset if isinstance(n, Capacity) else n for n in sizes)

    return dataclasses.replace(
        program,
        scratch=tuple(dataclasses.replace(field, shape=whole(field.shape)) for field in program.scratch),
        signals=tuple(dataclasses.replace(field, shape=whole(field.shape)) for field in program.signals),
        sweeps=tuple(dataclasses.replace(sweep, extent=whole(sweep.extent)) for sweep in program.sweeps),
        alarms=(*(Alarm(name, "", capacity=size) for name, size in capacities), *program.alarms),
    )
