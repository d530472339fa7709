"""From a simulator and one rollout's parameters to what takes its steps, and what observes them."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from difflab import arguments, torch_internals
from difflab.compiler.constants import Constants
from difflab.program.control import Control, Lookahead, Plant, flat_sensors, observing
from difflab.program.program import Program
from difflab.program.state import STARTED, State, batch_of, fields_of, make_state
from difflab.program.step import TAKEN_BY_P, AssembledStep, Shapes, check_name, check_options
from difflab.quantities import as_tensor
from difflab.runtime.arrays import FrameType
from difflab.simulation.ages import observed, own_fields
from difflab.simulation.dynamics import Dynamics
from difflab.simulation.executors.clipping import ClippingExecutor
from difflab.simulation.executors.executors import Executor, Settings, StageExecutor, StepInputs
from difflab.simulation.executors.growing import GrowingExecutor
from difflab.simulation.executors.operation_executor import OperationExecutor
from difflab.simulation.executors.staggered import StaggeredExecutor, rows_of
from difflab.simulation.physical import Checked, Resolved
from difflab.simulation.sorting import Orders, sorted_by
from difflab.torch_modes import full_precision, is_traced, recordable
from difflab.torch_ops.compiling import opaquely

Values = Mapping[str, Tensor]


@dataclasses.dataclass
class _Recipe:
    """Makes the executors of one rollout."""

    sim: Dynamics
    step: AssembledStep | None  # None to run only the stages that observe
    settings: Settings
    control: Control | Lookahead | None
    goal_size: int | None  # if goals take the place of actions
    _random_key: Tensor | None = None

    def for_any_ages(self, program: Program, inputs: StepInputs, state: State) -> Executor:
        whole = functools.partial(self._drawn, inputs.batch)
        if STARTED not in vars(state):
            return self._executor(program, inputs, state, {}, whole)
        settings = self.settings
        if program.has_torch_stages:  # which may ask for one clock, and then each age has launches of its own
            self.settings = Settings(settings.name)

        def apart(group: State, rows: Tensor) -> Executor:
            own = StepInputs(program, group, rows_of(inputs.arrays, rows))
            return self._executor(program, own, group, {}, lambda: whole()[rows])

        plain, started = make_state(own_fields(state), int(vars(state)["clock"])), {STARTED: vars(state)[STARTED]}
        together = self._executor(program.memo.call(_with_start, program), inputs, plain, started, whole)
        staggered = StaggeredExecutor(together, apart)
        return ClippingExecutor(staggered, settings) if settings.clips and not self.settings.clips else staggered

    def _drawn(self, batch: int) -> Tensor:
        """What stages' random numbers follow from. It is drawn once, so that a checkpointed segment repeats them."""
        if self._random_key is None:
            self._random_key = torch.randint(-(2**63), 2**63 - 1, (batch,), device="cpu")
        return self._random_key

    def _executor(
        self, program: Program, inputs: StepInputs, state: State, more: Values, random_key: Callable[[], Tensor]
    ) -> Executor:
        sim, step, settings = self.sim, self.step, self.settings
        if step and step.operation and not (settings.name == "stepped" or settings.clips or self.control or more):
            own = OperationExecutor(step.operation, program, state, inputs.arrays, (sim.dt / sim.substeps, sim.limit))
            if own.longest_launch > 0:
                return own
        if not step or not step.capacities:
            return self._staged(inputs, more, random_key, program)
        expected: dict[str, int] = {}
        for count, given in step.capacities:
            found = arguments.count(f"The expected {count}", given(state), least=0) if callable(given) else given
            expected[count] = max(found, expected.get(count, 0))
        return GrowingExecutor(program, expected, functools.partial(self._staged, inputs, more, random_key))

    def _staged(self, inputs: StepInputs, more: Values, random_key: Callable[[], Tensor], program: Program) -> Executor:
        sim, settings = self.sim, self.settings
        if self.control is not None:
            program, more = self.control.joined_to(program), {**more, **self.control.parameters}
        given = FrameType(sim.dtype, (program.action_size if self.goal_size is None else self.goal_size,))
        reals = sim.dt, sim.limit, settings.largest_norm, settings.over_median, *settings.until_numbers
        bound = inputs.bound(program, more, given, settings.options)
        return StageExecutor(bound, {**inputs.variables, **more}, random_key, reals)


def executor_for(
    sim: Dynamics,
    state: State,
    values: Values,
    settings: Settings,
    control: Control | Lookahead | None = None,
    goal_size: int = 0,
    orders: Orders | None = None,
) -> Executor:
    step, inputs = _step_inputs(sim, values, state)
    if orders:
        inputs = StepInputs(inputs.program, state, sorted_by(orders, inputs.arrays))
    recipe = _Recipe(sim, step, settings, control, goal_size if isinstance(control, Control) else None)
    return recipe.for_any_ages(inputs.program, inputs, state)


def _with_start(program: Program) -> Program:
    return dataclasses.replace(program, parameters=(*program.parameters, STARTED))


def _step_inputs(sim: Dynamics, values: Values, state: State) -> tuple[AssembledStep, StepInputs]:
    """The program for these parameters, and what its stages find in `p`. Kept while the parameters are."""
    step, batch = sim._assembled_step(state), batch_of(state)
    known = values.derived if isinstance(values, Checked) else None
    if known and known[0] is step and known[1].batch == batch:
        return step, known[1]
    like = sim._example
    if not like.is_cpu:
        raise NotImplementedError(f"difflab runs simulators only on the CPU, not on {like.device}. Use .to('cpu').")
    with full_precision(like.device):
        derived = _derived(sim, values, step.shapes)
    arrays = {name: _as_input(name, value, like, batch) for name, value in derived.items() if isinstance(value, Tensor)}
    options = Constants((name, value) for name, value in derived.items() if name not in arrays)
    check_options(dict(options), ())
    inputs = StepInputs(step.program.memo.call(_with_inputs, step.program, options, tuple(arrays)), state, arrays)
    if isinstance(values, Checked) and sim._may_cache_derived():
        values.derived = step, inputs
    return step, inputs


def _derived(sim: Dynamics, values: Values, shapes: Shapes) -> Mapping[str, Any]:
    spread = {name: allowed._spread(values[name]) for name, allowed in sim._declarations().items() if allowed.each}
    values = {**values, **spread}
    if not sim._has_hook("derive"):
        return values
    if not sim._may_cache_derived():
        with torch_internals.autograd_inside_op():
            alone = sim.derive({name: value.detach().clone() for name, value in values.items()}, shapes)
        for name in (name for name, value in alone.items() if isinstance(value, Tensor) and value.requires_grad):
            raise ValueError(
                f"derive() makes {name} from an outside tensor that requires a gradient. Take that tensor from "
                "`values`, as one of the parameters, or compute a parameter from it and pass parameters= to rollout."
            )
    derived: Mapping[str, Any] = sim.derive(values, shapes)
    return derived


def _as_input(name: str, array: Tensor, like: Tensor, batch: int) -> Tensor:
    if array.shape[:1] not in ((1,), (batch,)):
        raise ValueError(
            f"derive() gives {name} the shape {tuple(array.shape)}. It needs a leading axis of 1 or the batch "
            f"({batch}): try {name}[None]."
        )
    if array.dtype in (like.dtype, torch.int32) and array.device == like.device:
        return array
    return as_tensor(name, array, like.dtype if array.is_floating_point() else torch.int32, like.device)


def _with_inputs(program: Program, options: tuple[tuple[str, Hashable], ...], parameters: tuple[str, ...]) -> Program:
    for name in parameters:
        check_name(name, "parameter", taken=(*TAKEN_BY_P, *dict(program.options)))
    return dataclasses.replace(
        program, options=Constants(dict(program.options + options).items()), parameters=parameters
    )


def sense(sim: Dynamics, state: State) -> Tensor:
    """Runs the step's `observation`."""
    floats = [field for field in fields_of(state).values() if field.is_floating_point()]
    if floats and (floats[0].dtype, floats[0].device) != (sim.dtype, sim.device):
        state = state.to(sim.device, sim.dtype)
    sim._check_state(state)
    seen = _sensor(sim, state, sim._values_for_run(None, batch_of(state)))(state)
    return seen.to(floats[0]) if floats else seen


def observer_for(sim: Dynamics, state: State, values: Values) -> Callable[[State], Tensor]:
    """`sim.observe`, with a rollout's parameters, and without the work that is the same at every step."""
    has_stages = sim._observe_kind(state) == "stages"
    return _sensor(sim, state, values) if has_stages else functools.partial(observed, sim.observe)


def plant_of(sim: Dynamics, state: State) -> Plant:
    step, kind = sim._assembled_step(state), sim._observe_kind(state)
    shapes = {name: field.shape[1:] for name, field in fields_of(state).items() if field.is_floating_point()}
    sensors = flat_sensors(shapes) if kind == "fields" else None if kind == "torch" else step.sensors
    return Plant(sim._example, batch_of(state), step.program.action_size, sensors)


def _sensor(sim: Dynamics, state: State, values: Values) -> Callable[[State], Tensor]:
    if is_traced():
        return functools.partial(_sense_opaquely, sim, values)
    step, inputs = _step_inputs(sim, values, state)
    assert step.sensors is not None
    program = inputs.program.memo.call(observing, inputs.program, step.sensors)
    executor = _Recipe(sim, None, Settings(), None, goal_size=0).for_any_ages(program, inputs, state)
    no_goal = sim._example.new_empty(batch_of(state), 0)

    def run(state: State) -> Tensor:
        return executor.step(recordable_state(state), no_goal)["actions"]

    return run


def recordable_state(state: State) -> State:
    fields = fields_of(state)
    if is_traced() or not any(map(Tensor.is_inference, fields.values())):
        return state
    return make_state({name: recordable(field) for name, field in fields.items()}, state.clock)


def _sense_opaquely(sim: Dynamics, values: Values, state: State) -> Tensor:
    example = sim._example.new_empty(batch_of(state), sim._step_sizes(state).observation or 0)
    fields = fields_of(state)
    return opaquely(_sensed, (sim, tuple(fields)), [*fields.values(), *values.values()], [example], (state.clock,))[0]


def _sensed(sim: Dynamics, names: Sequence[str], inputs: Sequence[Tensor], integers: Sequence[int]) -> list[Tensor]:
    rest = iter(inputs)
    state = make_state({name: next(rest) for name in names}, integers[0])
    values = Resolved(zip(sim._parameter_names, rest, strict=True))
    return [_sensor(sim, state, sim._values_for_run(values, batch_of(state)))(state)]
