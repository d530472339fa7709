"""A simulator's state, scratch and parameters, and the stages of one step."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from difflab import arguments
from difflab.engine.autograd.compiling import opaquely
from difflab.engine.autograd.modes import full_precision, is_traced, recordable
from difflab.engine.backend import torch_internals
from difflab.engine.execution.executors import Executor, StageExecutor
from difflab.engine.execution.growing import GrowingExecutor
from difflab.engine.execution.operation_executor import OperationExecutor
from difflab.engine.model.control import Control, Plant, flat_sensors, observing
from difflab.engine.model.physical import Checked, PhysicalModule, Settled
from difflab.engine.model.program import Program, Scratch
from difflab.engine.model.quantities import as_tensor, number
from difflab.engine.model.stages import Stage, Sweep
from difflab.engine.model.state import State, batch_of, fields_of, flattened, make_state
from difflab.engine.model.step import (
    TAKEN_BY_P,
    Block,
    Built,
    Declared,
    Shapes,
    Step,
    assemble,
    check_name,
    check_options,
)
from difflab.language import Device, Quantity

ExecutorName = Literal["auto", "fused", "stepped"]

_TAKEN_BY_STATE = ("batch", "clock", "replace", "detach", "to", "steps", "actions", "memory")
_ShapeKey = tuple[tuple[str, tuple[int, ...]], ...]
_LARGEST_FUSED_ON_GPU = 256  # elements a substep; one GPU thread runs them all


class Dynamics(PhysicalModule):
    """All of a `Simulator` that `rollout` needs. The subclass adds the call, which is itself a rollout."""

    # What `dl.hook` puts here.
    _hook_build: Callable[[Shapes], Step] | None = None
    _hook_defaults: Callable[[Shapes], Mapping[str, Tensor]] | None = None
    _hook_derive: Callable[[Mapping[str, Tensor], Shapes], Mapping[str, Any]] | None = None
    _hook_appearance: Callable[[], Mapping[str, Any]] | None = None
    _hook_body_mass: Callable[[], Tensor] | None = None
    _caches_derive = True

    def __init__(
        self,
        *,
        state: Mapping[str, Quantity],
        stages: Sequence[Sweep | Stage | Step | Block],
        scratch: Mapping[str, Declared] | None = None,
        parameters: Mapping[str, Quantity] | None = None,
        options: Mapping[str, Hashable] | None = None,
        action_size: int = 0,
        dt: float = 1.0,
        substeps: int = 1,
        limit: float = 1e12,
        alarms: Mapping[str, str | tuple[str, str]] | None = None,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        parameters = parameters or {}
        if not state or not (stages or self._hook_build):
            raise ValueError("A simulator needs at least one state field, and one stage or a build() under @dl.hook.")
        for name in parameters:
            check_name(name, "parameter", taken=(*TAKEN_BY_P, "limit", "action_size", *dir(type(self))))
        if isinstance(dt, Tensor) and dt.requires_grad:
            raise TypeError("dt has no gradient. Pass a number.")
        dt, limit = number("dt", dt), number("limit", limit)
        if not 0 < dt < math.inf:
            raise ValueError(f"dt must be positive and finite, not {dt}.")
        super().__init__(parameters, dtype, device, others=state.values())
        for name, value in state.items():
            check_name(name, "state field", taken=_TAKEN_BY_STATE)
            self._register_fixed(f"default_{name}", value, cure=f"Pass it to initial_state({name}=...)")
        self._dt, self.limit = dt, limit
        self._fields, self._substeps = tuple(state), arguments.count("substeps", substeps)
        self._given_step: dict[str, Any] = {
            "stages": tuple(stages),
            "scratch": {name: Scratch.of(name, given) for name, given in (scratch or {}).items()},
            "options": dict(options or {}),
            "action_size": action_size,
            "alarms": dict(alarms or {}),
        }
        self._built: dict[_ShapeKey, Built] = {}
        if self._hook_build is None:  # which may need attributes that its class has yet to set
            self._build(())

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_built": {}}

    @property
    def dt(self) -> float:
        return self._dt

    @property
    def action_size(self) -> int:
        return self._action_size(None)

    @property
    def substeps(self) -> int:
        return self._substeps

    @property
    def observation_size(self) -> int:
        size = self._sensed_size(None) if self._observes_by_stages() else None
        return self.observe(self.initial_state()).shape[1] if size is None else size

    def observe(self, state: State) -> Tensor:
        """What a policy sees, (batch, observation_size): the step's `observation`, or else every float field."""
        floats = [field for field in fields_of(state).values() if field.is_floating_point()]
        if self._sensed_size(state) is None:
            return flattened(floats)
        if floats and (floats[0].dtype, floats[0].device) != (self.dtype, self.device):
            state = state.to(self.device, self.dtype)
        self._check_state(state)
        seen = self._sensor(state, self._values_for_run(None, batch_of(state)))(state)
        return seen.to(floats[0]) if floats else seen

    def initial_state(self, batch: int = 1, **fields: Quantity) -> State:
        """A state at step 0, from the defaults and any `fields`. A field with a batch axis sets the batch."""
        for name, given in fields.items():
            arguments.one_of("state field", name, self._fields)
            fields[name] = as_tensor(name, given, getattr(self, f"default_{name}").dtype, self.device)
        defaults, values = self._defaults(fields), {}
        batch = arguments.count("batch", batch, least=0)
        for name, value in fields.items():
            shape = defaults[name].shape
            values[name] = value = value.unsqueeze(0) if value.shape == shape else value
            batch = len(value) if batch == 1 and value.dim() else batch
            if value.shape not in ((1, *shape), (batch, *shape)):
                raise ValueError(f"{name} must have shape {(batch, *shape)}, batch first, not {tuple(value.shape)}.")
        for name, default in defaults.items():
            arguments.count(f"The number of values in {name}, for a batch of {batch:,},", batch * default.numel(), 0)
            if name not in values or len(values[name]) != batch:
                values[name] = values.get(name, default).expand(batch, *default.shape).clone()
        return make_state({name: values[name] for name in defaults}, clock=0)

    def _is_intercepted(self) -> bool:
        """Whether `rollout` must call the module for each step."""
        return False

    def _check_state(self, state: State) -> None:
        """Refuse a state that does not belong to this simulator."""
        fields = fields_of(state) if isinstance(state, State) else {}
        defaults = self._defaults(fields)
        if list(fields) != list(defaults):
            raise TypeError(f"Expected a state with fields {', '.join(defaults)}. Make one with initial_state().")
        arguments.count("The state's clock", state.clock, least=0)
        for (name, field), default in zip(fields.items(), defaults.values(), strict=True):
            if not isinstance(field, Tensor) or (field.dtype, field.device) != (default.dtype, default.device):
                found = f"{field.dtype} on {field.device}" if isinstance(field, Tensor) else type(field).__name__
                raise TypeError(
                    f"state.{name} is {found}, but the simulator needs {default.dtype} on {default.device}. "
                    "Convert the state or the simulator with .to()."
                )
            if field.dim() == 0 or field.shape != (batch_of(state), *default.shape):
                raise ValueError(
                    f"state.{name} has shape {tuple(field.shape)}. It must be the batch, the same for "
                    f"every field, and then {tuple(default.shape)}."
                )

    def _defaults(self, given: Mapping[str, Any]) -> dict[str, Tensor]:
        """Each field's default for one environment, which may take its sizes from the `given` fields."""
        defaults = {name: getattr(self, f"default_{name}") for name in self._fields}
        if self._hook_defaults is not None:
            known = {name: field for name, field in given.items() if name in defaults and isinstance(field, Tensor)}
            shapes = {name: tuple(f.shape[max(f.dim() - defaults[name].dim(), 0) :]) for name, f in known.items()}
            for name, value in self._hook_defaults(shapes).items():
                arguments.one_of("state field", name, self._fields)
                defaults[name] = as_tensor(name, value, defaults[name].dtype, self.device)
        return defaults

    def _key(self, state: State | None) -> _ShapeKey:
        """The fields' shapes, if they can differ from those that the constructor was given."""
        if self._hook_defaults is None:
            return ()
        fields = self._defaults({}) if state is None else fields_of(state)
        first = int(state is not None)  # past the batch
        return tuple([(name, tuple([int(size) for size in field.shape[first:]])) for name, field in fields.items()])

    def _build(self, key: _ShapeKey) -> Built:
        if key not in self._built:
            shapes = dict(key) or {name: tuple(getattr(self, f"default_{name}").shape) for name in self._fields}
            parts = [Step(**self._given_step), *([] if self._hook_build is None else [self._hook_build(shapes)])]
            self._built[key] = assemble(Step(parts), shapes, self._parameter_names, self._substeps)
        return self._built[key]

    def _action_size(self, state: State | None) -> int:
        return _sizes(self, id(self), self._key(state))[0]

    def _sensed_size(self, state: State | None) -> int | None:
        """Of the step's own observation, if it has one."""
        return _sizes(self, id(self), self._key(state))[1]

    def _observes_by_stages(self) -> bool:
        return type(self).observe is _OBSERVE and "observe" not in vars(self)

    def _plant(self, state: State) -> Plant:
        built = self._build(self._key(state))
        shapes = {name: field.shape[1:] for name, field in fields_of(state).items() if field.is_floating_point()}
        sensors = (built.sensors or flat_sensors(shapes)) if self._observes_by_stages() else None
        return Plant(self._example, built.program.action_size, sensors)

    def _sensor(self, state: State, values: Mapping[str, Tensor]) -> Callable[[State], Tensor]:
        """Runs the step's own observation with these parameters, on states of the shape of this one."""
        if is_traced():
            return functools.partial(self._sense_opaquely, values)
        built, program, arrays = self._hoisted(values, state)
        assert built.sensors is not None
        executor = self._staged(observing(program, built.sensors), "auto", state, arrays, None)
        no_goal = self._example.new_empty(1, batch_of(state), 0)

        def sense(state: State) -> Tensor:
            fields = {name: recordable(field) for name, field in fields_of(state).items()}
            return executor.advance(make_state(fields, state.clock), no_goal, 1)["actions"].squeeze(0)

        return sense

    def _sense_opaquely(self, values: Mapping[str, Tensor], state: State) -> Tensor:
        inputs = [*fields_of(state).values(), *values.values()]
        example = self._example.new_empty(batch_of(state), self._sensed_size(state) or 0)
        return opaquely(_sensed, (self,), inputs, [example], (state.clock,))[0]

    def _executor(
        self, name: ExecutorName, state: State, parameters: Mapping[str, Tensor], control: Control | None
    ) -> Executor:
        built, program, arrays = self._hoisted(parameters, state)
        if built.operation is not None and name != "stepped" and control is None:
            own = OperationExecutor(built.operation, program, state, arrays, (self.dt / self.substeps, self.limit))
            if own.longest_launch > 0:
                return own
        if not built.capacities:
            return self._staged(program, name, state, arrays, control)
        expected: dict[str, int] = {}
        for count, given in built.capacities:
            found = arguments.count(f"The expected {count}", given(state), least=0) if callable(given) else given
            expected[count] = max(found, expected.get(count, 0))
        return GrowingExecutor(program, expected, lambda sized: self._staged(sized, name, state, arrays, control))

    def _staged(
        self, program: Program, name: ExecutorName, state: State, arrays: Mapping[str, Tensor], control: Control | None
    ) -> Executor:
        parallel = (math.prod(sweep.extent) for sweep in program.sweeps if not sweep.in_order)
        prefers_fused = self._example.is_cpu or sum(parallel) <= _LARGEST_FUSED_ON_GPU
        if control is not None:
            program, arrays = control.joined_to(program), {**arrays, **control.parameters}
        return StageExecutor(
            program, state, arrays, self.dt, self.limit, name == "fused" or (name == "auto" and prefers_fused)
        )

    def _hoisted(self, values: Mapping[str, Tensor], state: State) -> tuple[Built, Program, Mapping[str, Tensor]]:
        """The program for these parameters, and what its stages find in `p`. Kept while the parameters are."""
        built = self._build(self._key(state))
        if isinstance(values, Checked) and (known := values.derived) is not None and known[0] is built:
            return built, known[1], known[2]
        with full_precision(self.device):
            derived = self._derived(values, built.shapes)
        like, batch = self._example, batch_of(state)
        arrays = {name: _as_input(name, v, like, batch) for name, v in derived.items() if isinstance(v, Tensor)}
        options = {name: value for name, value in derived.items() if name not in arrays}
        program = _with_inputs(built.program, tuple(options.items()), tuple(arrays))
        if isinstance(values, Checked) and self._caches_derive:
            # As copies, since some are views of constants that their owner may edit.
            arrays = {name: array.clone(memory_format=torch.contiguous_format) for name, array in arrays.items()}
            values.derived = built, program, arrays
        return built, program, arrays

    def _derived(self, values: Mapping[str, Tensor], shapes: Shapes) -> Mapping[str, Any]:
        values = {
            **values,
            **{name: allowed._spread(values[name]) for name, allowed in self._declared().items() if allowed.each},
        }
        if self._hook_derive is None:
            return values
        if not self._caches_derive:
            with torch_internals.autograd_inside_op():
                for name, value in self._hook_derive({n: v.detach() for n, v in values.items()}, shapes).items():
                    if isinstance(value, Tensor) and value.requires_grad:
                        raise ValueError(
                            f"derive() makes {name} from an outside tensor that requires a gradient. Make that tensor "
                            "one of the parameters, or compute a parameter from it and pass parameters= to rollout."
                        )
        return self._hook_derive(values, shapes)

    def extra_repr(self) -> str:
        fields = ", ".join(f"{name}={tuple(default.shape)}" for name, default in self._defaults({}).items())
        return f"{fields}, dt={self.dt:g}, substeps={self.substeps}"


_OBSERVE = Dynamics.observe


@torch_internals.constant_when_compiled
def _sizes(sim: Dynamics, _: int, key: _ShapeKey) -> tuple[int, int | None]:
    """Of the action and the step's own observation. The id makes the compiler guard on which simulator it is."""
    built = sim._build(key)
    return built.program.action_size, built.sensors and built.sensors.size


def _as_input(name: str, array: Tensor, like: Tensor, batch: int) -> Tensor:
    if array.shape[:1] not in ((1,), (batch,)):
        raise ValueError(
            f"derive() gives {name} the shape {tuple(array.shape)}. It needs a leading axis of 1 or the batch "
            f"({batch}): try {name}[None]."
        )
    if array.dtype in (like.dtype, torch.int32) and array.device == like.device:
        return array
    return as_tensor(name, array, like.dtype if array.is_floating_point() else torch.int32, like.device)


def _sensed(sim: Dynamics, inputs: Sequence[Tensor], integers: Sequence[int]) -> list[Tensor]:
    state = make_state(dict(zip(sim._fields, inputs, strict=False)), integers[0])
    values = Settled(zip(sim._parameter_names, inputs[len(sim._fields) :], strict=True))
    return [sim._sensor(state, sim._values_for_run(values, batch_of(state)))(state)]


@functools.lru_cache(maxsize=1024)
def _with_inputs(program: Program, options: tuple[tuple[str, Hashable], ...], parameters: tuple[str, ...]) -> Program:
    """The same object each time, which every later cache finds without comparing its stages."""
    for name in parameters:
        check_name(name, "parameter", taken=TAKEN_BY_P)
    check_options(both := dict(program.options + options), parameters)
    return dataclasses.replace(program, options=tuple(both.items()), parameters=parameters)
