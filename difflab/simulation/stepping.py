"""From a simulator and one rollout's parameters to what takes its steps, and what observes them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from difflab import arguments, torch_internals
from difflab.compiler.constants import Constants
from difflab.program.control import Control, Lookahead, Plant, flat_sensors, observing
from difflab.program.program import Program
from difflab.program.step import TAKEN_BY_P, AssembledStep, Shapes, check_name, check_options
from difflab.quantities import as_tensor
from difflab.runtime.kernels.kernel import may_be_native
from difflab.runtime.planning import Route
from difflab.simulation.ages import observed, own_fields
from difflab.simulation.dynamics import Dynamics
from difflab.simulation.executors.executors import Executor, StageExecutor
from difflab.simulation.executors.growing import GrowingExecutor
from difflab.simulation.executors.operation_executor import OperationExecutor
from difflab.simulation.executors.staggered import StaggeredExecutor, rows_of
from difflab.simulation.physical import Checked, Resolved
from difflab.simulation.sorting import Orders, sorted_by
from difflab.simulation.state import STARTED, State, batch_of, fields_of, make_state
from difflab.torch_modes import full_precision, is_traced, recordable
from difflab.torch_ops.compiling import opaquely

ExecutorName = Literal["auto", "fused", "stepped"]
Values = Mapping[str, Tensor]

# Estimates: the elements that one GPU thread runs while Python makes a launch, and the threads that fill a GPU.
_ELEMENTS_A_LAUNCH, _GPU_THREADS = 128, 2**15


def executor_for(
    sim: Dynamics,
    name: ExecutorName,
    state: State,
    values: Values,
    control: Control | Lookahead | None,
    orders: Orders | None = None,
) -> Executor:
    step, program, arrays = _hoisted(sim, values, state)
    arrays = sorted_by(orders or {}, arrays)

    def made(program: Program, state: State, arrays: Values) -> Executor:
        if step.operation is not None and name != "stepped" and control is None and STARTED not in arrays:
            own = OperationExecutor(step.operation, program, state, arrays, (sim.dt / sim.substeps, sim.limit))
            if own.longest_launch > 0:
                return own
        staged = functools.partial(_staged, sim, name, state, arrays, control)
        expected: dict[str, int] = {}
        for count, given in step.capacities:
            found = arguments.count(f"The expected {count}", given(state), least=0) if callable(given) else given
            expected[count] = max(found, expected.get(count, 0))
        return GrowingExecutor(program, expected, staged) if expected else staged(program)

    return _for_any_ages(made, program, state, arrays)


def _for_any_ages(
    made: Callable[[Program, State, Values], Executor], program: Program, state: State, arrays: Values
) -> Executor:
    if not hasattr(state, STARTED):
        return made(program, state, arrays)
    plain, started = make_state(own_fields(state), int(vars(state)["clock"])), fields_of(state)[STARTED]
    together = made(_with_start(program), plain, {**arrays, STARTED: started.contiguous()})
    return StaggeredExecutor(together, lambda group, rows: made(program, group, rows_of(arrays, rows)))


@functools.lru_cache(maxsize=1024)
def _with_start(program: Program) -> Program:
    return dataclasses.replace(program, parameters=(*program.parameters, STARTED))


def _staged(
    sim: Dynamics,
    name: ExecutorName,
    state: State,
    arrays: Values,
    control: Control | Lookahead | None,
    program: Program,
) -> Executor:
    if control is not None:
        program, arrays = control.joined_to(program), {**arrays, **control.parameters}
    route: Route = "native" if may_be_native(sim.device) else "fused"
    if name == "stepped" or (name == "auto" and route == "fused" and not _fuses_on_gpu(program, batch_of(state))):
        route = "stepped"
    return StageExecutor(program, state, arrays, sim.dt, sim.limit, route)


def _fuses_on_gpu(program: Program, batch: int) -> bool:
    """Whether a thread for each environment is sooner done than a launch for each stage, the policy's included."""
    parallel = sum(math.prod(sweep.extent) for sweep in program.sweeps if not sweep.in_order)
    return parallel * (1 - batch / _GPU_THREADS) <= _ELEMENTS_A_LAUNCH * len(program.sweeps)


def _hoisted(sim: Dynamics, values: Values, state: State) -> tuple[AssembledStep, Program, Values]:
    """The program for these parameters, and what its stages find in `p`. Kept while the parameters are."""
    step, like, batch = sim._assembled_step(state), sim._example, batch_of(state)
    if isinstance(values, Checked) and (known := values.derived) and known[0] is step and known[1] == batch:
        return step, known[2], known[3]
    with full_precision(like.device):
        derived = _derived(sim, values, step.shapes)
    arrays = {name: _as_input(name, value, like, batch) for name, value in derived.items() if isinstance(value, Tensor)}
    options = Constants((name, value) for name, value in derived.items() if name not in arrays)
    check_options(dict(options), ())
    program = _with_inputs(step.program, options, tuple(arrays))
    if isinstance(values, Checked) and sim._may_cache_derived():
        # As copies, since some are views of constants that their owner may edit.
        arrays = {name: array.clone(memory_format=torch.contiguous_format) for name, array in arrays.items()}
        values.derived = step, batch, program, arrays
    return step, program, arrays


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


@functools.lru_cache(maxsize=1024)
def _with_inputs(program: Program, options: tuple[tuple[str, Hashable], ...], parameters: tuple[str, ...]) -> Program:
    """The same object each time, which every later cache finds without comparing its stages."""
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
    step, program, arrays = _hoisted(sim, values, state)
    assert step.sensors is not None

    def made(program: Program, state: State, arrays: Values) -> Executor:
        return _staged(sim, "auto", state, arrays, None, program)

    executor = _for_any_ages(made, observing(program, step.sensors), state, arrays)
    no_goal = sim._example.new_empty(batch_of(state), 0)

    def run(state: State) -> Tensor:
        return executor.step(recordable_state(state), no_goal)["actions"].clone()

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
