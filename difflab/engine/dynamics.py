"""A simulator's state, scratch and parameters, and the stages of one step."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from difflab import arguments
from difflab.engine.backend.runtime import DeviceLike
from difflab.engine.execution.executors import Executor, StageExecutor
from difflab.engine.model.control import Control, Sensors, flat_sensors
from difflab.engine.model.physical import Checked, PhysicalModule
from difflab.engine.model.program import ACTION, GOAL, Alarm, Program, Scratch
from difflab.engine.model.quantities import Quantity, as_tensor, number, tensors_in
from difflab.engine.model.stages import Stage, Sweep
from difflab.engine.model.state import State, batch_of, fields_of, flattened, make_state

ExecutorName = Literal["auto", "fused", "stepped"]

_TAKEN_BY_STATE = ("batch", "clock", "replace", "detach", "to", "steps", "actions", "memory")
_TAKEN_BY_P = (ACTION, GOAL, "dt", "time", "clock")
_LARGEST_FUSED_ON_GPU = 256  # elements a substep; one GPU thread runs them all


class Dynamics(PhysicalModule):
    """All of a `Simulator` that `rollout` needs. The subclass adds the call, which is itself a rollout."""

    def __init__(
        self,
        *,
        state: Mapping[str, Quantity],
        stages: Sequence[Sweep | Stage],
        scratch: Mapping[str, int | Sequence[int] | Tensor] | None = None,
        parameters: Mapping[str, Quantity] | None = None,
        options: Mapping[str, Hashable] | None = None,
        action_size: int = 0,
        dt: float = 1.0,
        substeps: int = 1,
        limit: float = 1e12,
        alarms: Mapping[str, str] | None = None,
        dtype: torch.dtype | None = None,
        device: DeviceLike = None,
    ) -> None:
        scratch, parameters, options = scratch or {}, parameters or {}, options or {}
        if not state or not stages:
            raise ValueError("A simulator needs at least one state field and one stage.")
        for name in parameters:
            self._check_name(name, "parameter", taken=(*_TAKEN_BY_P, "limit", "action_size", *dir(type(self))))
        for name, option in options.items():
            self._check_name(name, "simulator option", taken=(*_TAKEN_BY_P, *parameters))
            if any(tensors_in(option)) or not isinstance(option, Hashable):
                raise TypeError(f"Option {name} must be a hashable constant. Tensors go in parameters.")
        for name in scratch:
            self._check_name(name, "scratch field", taken=state)
        if isinstance(dt, Tensor) and dt.requires_grad:
            raise TypeError("dt has no gradient. Pass a number.")
        dt, limit = number("dt", dt), number("limit", limit)
        if not 0 < dt < math.inf:
            raise ValueError(f"dt must be positive and finite, not {dt}.")
        super().__init__(parameters, dtype, device, others=state.values())
        for name, value in state.items():
            self._check_name(name, "state field", taken=_TAKEN_BY_STATE)
            self._register_fixed(f"default_{name}", value, cure=f"Pass it to initial_state({name}=...)")
        self._dt, self.limit = dt, limit
        self._program = Program(
            state=tuple(state),
            scratch=tuple(Scratch.of(name, given) for name, given in scratch.items()),
            parameters=tuple(parameters),
            options=tuple(options.items()),
            sweeps=tuple(map(_sweep, stages)),
            substeps=arguments.count("substeps", substeps),
            action_size=arguments.count("action_size", action_size, least=0),
            alarms=tuple(Alarm(*alarm) for alarm in (alarms or {}).items()),
        )
        counters = [field.name for field in self._program.scratch if field.is_integer and not field.shape]
        for name in [sweep.count for sweep in self._program.sweeps if sweep.count] + list(alarms or ()):
            arguments.one_of("count or alarm (an integer scratch field of shape ())", name, counters)

    @property
    def dt(self) -> float:
        return self._dt

    @property
    def action_size(self) -> int:
        return self._program.action_size

    @property
    def substeps(self) -> int:
        return self._program.substeps

    @property
    def observation_size(self) -> int:
        return self.observe(self.initial_state()).shape[1]

    def observe(self, state: State) -> Tensor:
        """What a policy sees, (batch, observation_size). Unless overridden: every float field, flattened."""
        return flattened([field for field in fields_of(state).values() if field.is_floating_point()])

    def initial_state(self, batch: int = 1, **fields: Quantity) -> State:
        """A state at step 0, from the defaults and any `fields`. A field with a batch axis sets the batch."""
        defaults, values = self._defaults(fields), {}
        batch = arguments.count("batch", batch, least=0)
        for name, given in fields.items():
            arguments.one_of("state field", name, defaults)
            value, shape = as_tensor(name, given, defaults[name].dtype, self.device), defaults[name].shape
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

    def _executor(
        self, name: ExecutorName, state: State, parameters: Mapping[str, Tensor], control: Control | None
    ) -> Executor:
        """A subclass may return a hand-written equivalent of its stages."""
        program, arrays = self._hoisted(parameters, state)
        return self._staged(program, name, state, arrays, control)

    def _hoisted(self, values: Mapping[str, Tensor], state: State) -> tuple[Program, Mapping[str, Tensor]]:
        """The program for these parameters, and what its stages find in `p`. Kept while the parameters are."""
        plain = self._program_for(state)
        if isinstance(values, Checked) and (known := values.derived) is not None and known[0] is plain:
            return known[1], known[2]
        arrays, options = self._stage_parameters(values, state), (*plain.options, *self._options_for(values).items())
        program = _with_inputs(plain, options, tuple(arrays))
        if isinstance(values, Checked):  # as copies, since some are views of constants that their owner may edit
            arrays = {name: array.clone(memory_format=torch.contiguous_format) for name, array in arrays.items()}
            values.derived = plain, program, arrays
        return program, arrays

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

    def _stage_parameters(self, values: Mapping[str, Tensor], state: State) -> Mapping[str, Tensor]:
        """What stages find in `p`. A subclass may derive it from parameters, constants and `_program_for`'s sizes."""
        return values

    def _options_for(self, values: Mapping[str, Tensor]) -> Mapping[str, Hashable]:
        """A subclass may add options that leave out terms which these parameters make zero."""
        return {}

    def _program_for(self, state: State) -> Program:
        """A subclass may take its sizes from the state."""
        return self._program

    def _defaults(self, given: Mapping[str, Quantity]) -> dict[str, Tensor]:
        """Each field's default for one environment. A subclass may take its sizes from the `given` fields."""
        return {name: getattr(self, f"default_{name}") for name in self._program.state}

    def _sensors(self, state: State) -> Sensors:
        """`observe` as stages. It counts only in the class that defines `observe`."""
        return flat_sensors(state)

    def extra_repr(self) -> str:
        fields = ", ".join(f"{name}={tuple(default.shape)}" for name, default in self._defaults({}).items())
        return f"{fields}, dt={self.dt:g}, substeps={self.substeps}"


@functools.lru_cache(maxsize=1024)
def _with_inputs(program: Program, options: tuple[tuple[str, Hashable], ...], parameters: tuple[str, ...]) -> Program:
    """The same object each time, which every later cache finds without comparing its stages."""
    return dataclasses.replace(program, options=options, parameters=parameters)


def _sweep(given: Sweep | Stage) -> Sweep:
    if not isinstance(given, Sweep | Stage):
        raise TypeError(f"{given!r} is not a stage. Decorate it with @dl.stage, @dl.array_stage or @dl.bookkeeping.")
    return given if isinstance(given, Sweep) else given.over()
