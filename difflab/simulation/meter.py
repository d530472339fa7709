"""`dl.Meter`: runs any observation's stages on a state, or on all the states of a trajectory."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from difflab import torch_internals
from difflab.language import Quantity
from difflab.program.control import Sensors
from difflab.program.program import ACTION, GOAL
from difflab.program.state import STARTED, State, batch_of, fields_of, make_state, run_parameters
from difflab.program.step import Step, sensors_of
from difflab.quantities import as_tensor
from difflab.runtime.divergence import check_finite
from difflab.runtime.memory import budget_scale
from difflab.simulation.action_ranges import in_own_range
from difflab.simulation.ages import age, own_fields
from difflab.simulation.dynamics import Dynamics
from difflab.simulation.job import Settings
from difflab.simulation.neutral_action import neutral_action_of
from difflab.simulation.observation import SensorsAlone
from difflab.simulation.physical import Checked, Resolved
from difflab.simulation.remembering import parameters_of
from difflab.simulation.stage_executor import StageExecutor
from difflab.simulation.step_inputs import StepInputs, Values, derive_inputs
from difflab.simulation.trajectory import Trajectory
from difflab.torch_modes import full_precision, is_traced
from difflab.torch_ops.bridge import open_tape
from difflab.torch_ops.checkpoint import recomputed
from difflab.torch_ops.compiling import opaquely

Derive = Callable[[Values], Values]
Build = Callable[[Any, Any], Step | tuple[Step, Derive]]

_LAUNCH_BYTES = 2**28  # of scratch. A trajectory that needs more is read in parts, which the backward pass repeats.


class Meter:
    """Reads what follows from a state, or from each state of a trajectory, by stages that take no step.

    It keeps the states, the actions, the parameters and torch's gradient mode as they are when it is made.

    Args:
        action: What the stages find in `p.action`, (batch or 1, action_size). For a trajectory, it may also be one for
            each frame, or for each step, of which the last then holds in the last frame too. By default it is a
            trajectory's own, and for a state the `neutral_action`, or zero.
        parameters: To use in place of those of the rollout that made `run`.
    """

    def __init__(
        self,
        sim: Dynamics,
        run: State | Trajectory,
        action: Quantity | None = None,
        parameters: Mapping[str, Quantity] | None = None,
    ) -> None:
        if not isinstance(run, State | Trajectory):
            raise TypeError(
                f"Only a State or a Trajectory can be measured, not a {type(run).__name__}. Use initial_state()."
            )
        first = run[0] if isinstance(run, Trajectory) else run
        fields = {name: _converted(getattr(run, name), sim) for name in own_fields(first)}
        self._sim, self._batch, self._has_gradient = sim, batch_of(first), torch.is_grad_enabled()
        self._rows = (len(run), self._batch) if isinstance(run, Trajectory) else (self._batch,)
        self._fields, self._clock = fields, vars(first)["clock"]
        if isinstance(run, Trajectory):
            self._fields = {name: field.flatten(0, 1) for name, field in fields.items()}
            fields = {name: field[0] for name, field in fields.items()}
        start = make_state(fields, self._clock)
        sim._check_state(start)
        self._shape_key = sim._shape_key(first)
        if isinstance(run, Trajectory) or STARTED in vars(run):
            self._fields, self._clock = self._fields | {STARTED: -age(run).flatten().to(sim.device)}, 0
        size = sim._step_sizes(first).action
        if action is None:
            has_own = isinstance(run, Trajectory) and len(run.actions)
            action = run.actions if has_own else neutral_action_of(sim, start, size)
        self._actions = _actions_for(sim, run, action, (*self._rows, size))
        self._values = _values_for(sim, run, parameters, self._batch)

    def read(self, build: Build, what: Hashable = None) -> Tensor:
        """The field `observation`, (batch, size) or (frames, batch, size), of the `Step` from `build(sim, what)`.

        `build` is called once for each `what`. It may also return a pair: the step, and a function from the
        parameters' values to further tensors for `p`, which is as `derive` with `cache=True`.
        """
        sim, fields = self._sim, self._fields
        with torch.set_grad_enabled(self._has_gradient):
            if is_traced():
                size = _constant_size(sim, id(sim), self._shape_key, build, what)
                found = opaquely(
                    _read_flat,
                    (sim, build, what, tuple(fields)),
                    [self._actions, *fields.values(), *self._values.values()],
                    [self._actions.new_empty(len(self._actions), size)],
                    (self._clock, self._batch),
                )[0]
            else:
                state = make_state(fields, self._clock)
                found = _read(sim, build, what, state, self._actions, self._values, self._batch)
            return found.view(*self._rows, found.shape[1])


def _converted(field: Tensor, sim: Dynamics) -> Tensor:
    return field.to(sim.device, sim.dtype if field.is_floating_point() else field.dtype, copy=True)


def _actions_for(sim: Dynamics, run: State | Trajectory, action: Quantity, shape: tuple[int, ...]) -> Tensor:
    """With a row for each environment of each frame."""
    given = as_tensor("action", in_own_range(sim, action), sim.dtype, sim.device)
    found = tuple(given.shape)
    if isinstance(run, Trajectory) and given.dim() == 3 and (action is run.actions or len(given) != len(run)):
        clocks = run._clocks
        if len(given) == clocks[-1] - clocks[0] > 0:
            given = given[[min(clock - clocks[0], len(given) - 1) for clock in clocks]]
    if given.shape[:-2] not in ((), shape[:-2]) or given.shape[-2:] not in (shape[-2:], (1, shape[-1])):
        other = ", or one such for each frame or each step" if len(shape) == 3 else ""
        raise ValueError(f"action must have shape (batch, action_size) = {shape[-2:]}{other}, not {found}.")
    check_finite("action", given, 0)
    return given.expand(shape).clone().flatten(0, -2)


def _values_for(
    sim: Dynamics, run: State | Trajectory, parameters: Mapping[str, Quantity] | None, batch: int
) -> dict[str, Tensor]:
    """Where it can, the very ones that a rollout has checked, with all that it derived from them."""
    remembered = run_parameters(run)
    if remembered is None:
        values = sim._values_for_run(parameters, batch)
    elif not (parameters or is_traced()) and remembered.are_from(sim) and _still_serve(sim, remembered.values, batch):
        values = remembered.values  # type: ignore[assignment]
    else:
        values = parameters_of(sim, run)
        if parameters:
            given = sim.parameter_values(parameters, batch)
            values |= {name: given[name] for name in parameters}
        values = sim._values_for_run(Resolved(values), batch)
    return values if isinstance(values, Checked) else {name: value.clone() for name, value in values.items()}


def _still_serve(sim: Dynamics, values: Values, batch: int) -> bool:
    if not isinstance(values, Checked) or values.is_inference != torch.is_inference_mode_enabled():
        return False
    if open_tape.get() is not None or (torch.is_grad_enabled() and any(p.requires_grad for p in sim.parameters())):
        return False
    dtype, device = sim.dtype, sim.device
    return all(
        value.shape[0] in (1, batch) and value.device == device and value.dtype in (dtype, torch.int32)
        for value in values.values()
    )


class _Instrument(NamedTuple):
    sensors: Sensors
    derive: Derive | None


def _instrument(sim: Dynamics, key: Any, build: Build, what: Hashable) -> _Instrument:
    """For states with this `_shape_key`."""
    step = sim._assemble(key)
    kept: dict[Hashable, _Instrument] = step.program.memo.call(dict)
    if (build, what) not in kept:
        built = build(sim, what)
        observation, derive = built if isinstance(built, tuple) else (built, None)
        sensors = sensors_of(observation, step.shapes)
        sweeps = tuple(sweep.bind(**{ACTION: GOAL}) for sweep in sensors.sweeps)  # there the action is the result
        kept[build, what] = _Instrument(sensors._replace(sweeps=sweeps), derive)
    return kept[build, what]


@torch_internals.constant_when_compiled
def _constant_size(sim: Dynamics, _: int, key: Any, build: Build, what: Hashable) -> int:
    """The id makes the compiler guard on which simulator it is."""
    return _instrument(sim, key, build, what).sensors.size


def _read_flat(
    sim: Dynamics, build: Build, what: Hashable, names: Sequence[str], inputs: Sequence[Tensor], integers: Sequence[int]
) -> list[Tensor]:
    rest, (clock, batch) = iter(inputs[1:]), integers
    state = make_state({name: next(rest) for name in names}, clock)
    values = sim._values_for_run(Resolved(zip(sim._parameter_names, rest, strict=True)), batch)
    return [_read(sim, build, what, state, inputs[0], values, batch)]


def _read(
    sim: Dynamics, build: Build, what: Hashable, state: State, actions: Tensor, values: Values, batch: int
) -> Tensor:
    """The `state` has `batch` rows for each frame."""
    instrument = _instrument(sim, sim._shape_key(state), build, what)
    if not instrument.sensors.size or not len(actions):
        return actions.new_zeros(len(actions), instrument.sensors.size)
    extension = SensorsAlone(instrument.sensors)

    def executor_for(inputs: StepInputs, part: State) -> StageExecutor:
        return StageExecutor(sim, inputs, part, Settings(), extension, actions.shape[1])

    def read_rows(start: int, stop: int) -> Tensor:
        part = _rows_of(state, start, stop)
        tiled = inputs.tiled(part, batch_of(part) // batch)
        return executor_for(tiled, part).step(part, actions[start:stop])["actions"]

    with full_precision(sim.device):
        first = state if len(actions) == batch else _rows_of(state, 0, batch)
        inputs = derive_inputs(sim, values, first)
        if instrument.derive is not None:
            inputs = inputs.extended(sim, first, instrument.derive, values)
        executor = executor_for(inputs, first)
        if len(actions) == batch:
            return executor.step(state, actions)["actions"]
        rows = batch * max(1, budget_scale(sim.device) * _LAUNCH_BYTES // executor.bytes_per_step)
        parts = [functools.partial(read_rows, start, start + rows) for start in range(0, len(actions), rows)]
        used = [actions, *fields_of(state).values(), *inputs.variables.values()]
        if len(parts) > 1 and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in used):
            return torch.cat([recomputed(part, used, []) for part in parts])
        return torch.cat([part() for part in parts])


def _rows_of(state: State, start: int, stop: int) -> State:
    return make_state({name: field[start:stop] for name, field in fields_of(state).items()}, state.clock)
