"""Runs the stages that make a simulator's observation."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from difflab.program.control import Plant, Sensors, flat_sensors, observing
from difflab.program.program import Program
from difflab.program.state import State, batch_of, fields_of, make_state, recordable_state, run_parameters
from difflab.simulation.action_ranges import offer_range
from difflab.simulation.ages import observed
from difflab.simulation.dynamics import Dynamics
from difflab.simulation.job import Settings
from difflab.simulation.physical import Resolved
from difflab.simulation.remembering import parameters_of
from difflab.simulation.routes import stepper_for
from difflab.simulation.step_inputs import Values, derive_inputs
from difflab.torch_modes import is_traced
from difflab.torch_ops.compiling import opaquely


class SensorsAlone(NamedTuple):
    """In place of the step's stages."""

    sensors: Sensors
    parameters: Mapping[str, Tensor] = {}

    def joined_to(self, program: Program) -> Program:
        return program.memo.call(observing, program, self.sensors)


def sense(sim: Dynamics, state: State) -> Tensor:
    """Runs the step's `observation`."""
    floats = [field for field in fields_of(state).values() if field.is_floating_point()]
    if floats and (floats[0].dtype, floats[0].device) != (sim.dtype, sim.device):
        state = state.to(sim.device, sim.dtype)
    sim._check_state(state)
    remembered = run_parameters(state)
    values = Resolved(parameters_of(sim, state)) if remembered and remembered.given else None
    seen = _sensor(sim, state, sim._values_for_run(values, batch_of(state)))(state)
    return seen.to(floats[0]) if floats else seen


def observer_for(sim: Dynamics, state: State, values: Values) -> Callable[[State], Tensor]:
    """`sim.observe`, with a rollout's parameters, and without the work that is the same at every step."""
    has_stages = sim._observe_kind(state) == "stages"
    return _sensor(sim, state, values) if has_stages else functools.partial(observed, sim.observe)


def plant_of(sim: Dynamics, state: State) -> Plant:
    step, kind = sim._assembled_step(state), sim._observe_kind(state)
    shapes = tuple((name, field.shape[1:]) for name, field in fields_of(state).items() if field.is_floating_point())
    sensors = None if kind == "torch" else step.sensors
    if kind == "fields":
        sensors = step.program.memo.call(_flat_sensors, shapes)
    offer = functools.partial(offer_range, sim)
    return Plant(sim._example, batch_of(state), step.program.action_size, sensors, step.program.memo, offer)


def _flat_sensors(shapes: Sequence[tuple[str, Sequence[int]]]) -> Sensors:
    return flat_sensors(dict(shapes))


def _sensor(sim: Dynamics, state: State, values: Values) -> Callable[[State], Tensor]:
    if is_traced():
        return functools.partial(_sense_opaquely, sim, values)
    inputs = derive_inputs(sim, values, state)
    assert inputs.step.sensors is not None
    stepper = stepper_for(sim, inputs, state, Settings(), SensorsAlone(inputs.step.sensors))
    no_goal = sim._example.new_empty(batch_of(state), 0)

    def run(state: State) -> Tensor:
        return stepper.step(recordable_state(state), no_goal)["actions"]

    return run


def _sense_opaquely(sim: Dynamics, values: Values, state: State) -> Tensor:
    example = sim._example.new_empty(batch_of(state), sim._step_sizes(state).observation or 0)
    fields = fields_of(state)
    return opaquely(_sensed, (sim, tuple(fields)), [*fields.values(), *values.values()], [example], (state.clock,))[0]


def _sensed(sim: Dynamics, names: Sequence[str], inputs: Sequence[Tensor], integers: Sequence[int]) -> list[Tensor]:
    rest = iter(inputs)
    state = make_state({name: next(rest) for name in names}, integers[0])
    values = Resolved(zip(sim._parameter_names, rest, strict=True))
    return [_sensor(sim, state, sim._values_for_run(values, batch_of(state)))(state)]
