"""A simulator's state, scratch and parameters, and the stages of one step."""

import math
import textwrap
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeGuard

import torch
from torch import Tensor

from difflab import arguments, torch_internals
from difflab.language import Device, Quantity
from difflab.program.program import Scratch
from difflab.program.stages import Stage, Sweep
from difflab.program.state import State, make_state
from difflab.program.step import TAKEN_BY_P, AssembledStep, Block, Declared, Shapes, Step, assemble, check_name
from difflab.quantities import as_tensor, number
from difflab.simulation import hooks
from difflab.simulation.ages import own_fields
from difflab.simulation.physical import PhysicalModule
from difflab.simulation.trajectory import Trajectory
from difflab.torch_modes import check_tracer

_TAKEN_BY_STATE = ("batch", "clock", "replace", "detach", "to", "steps", "actions", "previous_actions", "memory")
# What `observe` does: flattens the fields, runs the step's `observation`, copies that in torch, or is other torch code.
ObserveKind = Literal["fields", "stages", "copy", "torch"]
_ShapeKey = tuple[tuple[str, tuple[int, ...]], ...]


class Sizes(NamedTuple):
    action: int
    observation: int | None  # if the step has one of its own


class Dynamics(PhysicalModule):
    """All of a `Simulator` that `rollout` needs. The subclass adds the call, which is one step."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        hooks.check(cls, Dynamics)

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
        if not state or not (stages or self._has_hook("build")):
            raise ValueError("A simulator needs at least one state field, and one stage or a build() method.")
        for name in parameters:
            check_name(name, "parameter", taken=(*TAKEN_BY_P, "limit"))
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
        self._step_fields, self._step_substeps = tuple(state), arguments.count("substeps", substeps)
        self._step_given: dict[str, Any] = {
            "stages": tuple(stages),
            "scratch": {name: Scratch.of(name, given) for name, given in (scratch or {}).items()},
            "options": dict(options or {}),
            "action_size": action_size,
            "alarms": dict(alarms or {}),
        }
        self._assembled_steps: dict[_ShapeKey, AssembledStep] = {}
        if not self._has_hook("build"):  # which may need attributes that its class has yet to set
            self._assembled_step(None)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_assembled_steps": {}}

    @property
    def dt(self) -> float:
        return self._dt

    @property
    def action_size(self) -> int:
        return self._step_sizes(None).action

    @property
    def substeps(self) -> int:
        return self._step_substeps

    def observe(self, state: State) -> Tensor:
        raise NotImplementedError

    @hooks.default
    def build(self, shapes: Shapes) -> Step:
        return Step()

    @hooks.default
    def derive(self, values: Mapping[str, Tensor], shapes: Shapes) -> Mapping[str, Any]:
        return dict(values)

    @hooks.default
    def defaults(self, shapes: Shapes) -> Mapping[str, Tensor | None]:
        return {}

    @hooks.default
    def appearance(self) -> Mapping[str, Any]:
        return {}

    @hooks.default
    def body_mass(self) -> Tensor | None:
        """`mass`, which counts only if each point has its own."""
        mass = getattr(self, "mass", None)
        return mass if isinstance(mass, Tensor) else None

    @hooks.default
    def action_range(self) -> tuple[Quantity, Quantity]:
        return -1.0, 1.0

    @hooks.default
    def neutral_action(self, state: State) -> Quantity:
        return 0.0

    @hooks.default
    def sort(self, state: State) -> tuple[Tensor, Collection[str]] | None:
        return None

    @hooks.default
    def tangent_basis(self, state: State) -> Mapping[Any, Tensor]:
        return {}

    @hooks.default
    def smooth_below(self, size: float) -> None:
        pass

    @hooks.default
    def drop_surrogates(self) -> None:
        pass

    def initial_state(self, batch: int = 1, **fields: Quantity) -> State:
        """A state at step 0, from the defaults and any `fields`. A field with a batch axis sets the batch.

        One number fills a field.
        """
        check_tracer()
        if isinstance(batch, Tensor | list) and not fields:
            raise TypeError(
                f"The first argument is the batch, a whole number. Give a field by name: {self._step_fields[0]}=..."
            )
        for name, given in fields.items():
            arguments.one_of("state field", name, self._step_fields)
            fields[name] = as_tensor(name, given, getattr(self, f"default_{name}").dtype, self.device)
        defaults, values = self._defaults({name: field for name, field in fields.items() if field.dim()}), {}
        if not fields.keys() <= defaults.keys():  # one number was given for a field that a state may lack
            defaults = self._defaults({name: self._stored(f"default_{name}") for name in fields} | defaults)
        batch = arguments.count("batch", batch, least=0)
        for name, value in fields.items():
            shape = defaults[name].shape
            value = value.expand(shape).clone() if shape and not value.dim() else value
            values[name] = value = value.unsqueeze(0) if value.shape == shape else value
            batch = len(value) if batch == 1 else batch
            if value.shape not in ((1, *shape), (batch, *shape)):
                wanted = f"{(batch, *shape)}, batch first" if value.dim() > len(shape) else tuple(shape)
                raise ValueError(f"{name} must have shape {wanted}, not {tuple(value.shape)}.")
        check_batch(defaults, batch)
        for name, default in defaults.items():
            if name not in values or len(values[name]) != batch:
                values[name] = values.get(name, default).expand(batch, *default.shape).clone()
        return make_state({name: values[name] for name in defaults}, clock=0)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """`build` may have read the constants that hold indices, so it runs again if they change."""
        before = {name: kept.clone() for name, kept in self._buffers.items() if _holds_indices(kept)}
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if not all(torch.equal(kept, getattr(self, name).to(kept)) for name, kept in before.items()):
            self._assembled_steps = {}

    def _assembled_step(self, state: State | None) -> AssembledStep:
        """The step for a state of this shape, or for the default one."""
        return self._assemble(self._shape_key(state))

    def _step_sizes(self, state: State | None) -> Sizes:
        """What `torch.compile` can know of `_assembled_step`."""
        return Sizes(*_constant_sizes(self, id(self), self._shape_key(state)))

    def _shape_key(self, state: State | None) -> _ShapeKey:
        """The fields' shapes, if they can differ from those that the constructor was given."""
        if not self._has_hook("defaults"):
            return ()
        fields, first = (self._defaults({}), 0) if state is None else (own_fields(state), 1)
        return tuple([(name, tuple([int(size) for size in field.shape[first:]])) for name, field in fields.items()])

    def _assemble(self, key: _ShapeKey) -> AssembledStep:
        if key not in self._assembled_steps:
            shapes = dict(key) or {name: tuple(getattr(self, f"default_{name}").shape) for name in self._step_fields}
            try:
                own = self.build(shapes) if self._has_hook("build") else Step()
            except AttributeError as error:  # which torch would blame on the property that asked, such as action_size
                raise TypeError(f"{type(self).__name__}.build() failed: {error}") from error
            if not isinstance(own, Step):
                raise TypeError(f"{type(self).__name__}.build() must return a dl.Step, not a {type(own).__name__}.")
            whole = Step([Step(**self._step_given), own])
            self._assembled_steps[key] = assemble(whole, shapes, self._parameter_names, self.substeps)
        return self._assembled_steps[key]

    def _with_substeps(self, substeps: int) -> "Dynamics":
        """A view of it, for `derive`."""
        return torch_internals.shallow_copy(self, _step_substeps=substeps, _assembled_steps={})

    def _may_cache_derived(self) -> bool:
        """Whether what `derive` gives may be kept. Whoever overrides it must vouch for that anew."""
        return not self._has_hook("derive") or ("derive" not in vars(self) and hooks.is_cached(type(self).derive))

    def _may_sort(self) -> bool:
        """An inherited `sort` knows neither the stages of a later `build`, nor the values of a later `derive`."""
        is_outdated = any(hooks.overrides_after(type(self), name, "sort") for name in ("build", "derive"))
        return self._has_hook("sort") and not is_outdated

    def _observe_kind(self, state: State | None) -> ObserveKind:
        raise NotImplementedError

    def _is_intercepted(self) -> bool:
        """Whether `rollout` must call the module for each step."""
        return False

    def _check_state(self, state: State) -> None:
        """Refuse a state that does not belong to this simulator."""
        check_tracer()
        if isinstance(state, Trajectory):
            raise TypeError("Expected a state, not a whole Trajectory. To go on from its end, pass path[-1].")
        fields = own_fields(state) if isinstance(state, State) else {}
        defaults = self._defaults(fields)
        if list(fields) != list(defaults):
            raise TypeError(f"Expected a state with fields {', '.join(defaults)}. Make one with initial_state().")
        arguments.count("The state's clock", vars(state)["clock"], least=0)
        batch = None
        for name, field in fields.items():
            default = defaults[name]
            if not isinstance(field, Tensor) or field.dtype != default.dtype or field.device != default.device:
                found = f"{field.dtype} on {field.device}" if isinstance(field, Tensor) else type(field).__name__
                raise TypeError(
                    f"state.{name} is {found}, but the simulator needs {default.dtype} on {default.device}. "
                    "Convert the state or the simulator with .to()."
                )
            shape = field.shape
            batch = shape[0] if batch is None and shape else batch
            if shape != (batch, *default.shape):
                raise ValueError(
                    f"state.{name} has shape {tuple(shape)}. It must be the batch, the same for "
                    f"every field, and then {tuple(default.shape)}."
                )

    def _defaults(self, given: Mapping[str, Any]) -> dict[str, Tensor]:
        """Each field's default for one environment, which may take its sizes from the `given` fields."""
        defaults = {name: self._stored(f"default_{name}") for name in self._step_fields}
        if self._has_hook("defaults"):
            known = {name: field for name, field in given.items() if name in defaults and isinstance(field, Tensor)}
            shapes = {name: tuple(f.shape[max(f.dim() - defaults[name].dim(), 0) :]) for name, f in known.items()}
            for name, value in self.defaults(shapes).items():
                arguments.one_of("state field", name, self._step_fields)
                if value is None:  # this state does without the field
                    del defaults[name]
                else:
                    defaults[name] = as_tensor(name, value, defaults[name].dtype, self.device)
        return defaults

    def extra_repr(self) -> str:
        fields = ", ".join(f"{name}={tuple(default.shape)}" for name, default in self._defaults({}).items())

        def shown(name: str) -> str:
            value = getattr(self, name)
            text = f"{value.item():g}" if value.dim() == 0 and not value.is_meta else tuple(value.shape)
            return f"{name}={text}{' (learned)' * value.requires_grad}"

        parameters = textwrap.fill(
            f"parameters: {', '.join(map(shown, self._parameter_names)) or 'none'}", 100, subsequent_indent="  "
        )
        return f"{fields}, dt={self.dt:g}, substeps={self.substeps}\n{parameters}"


def _holds_indices(buffer: Tensor | None) -> TypeGuard[Tensor]:
    return buffer is not None and not buffer.is_floating_point() and not buffer.is_meta


def check_batch(defaults: Mapping[str, Tensor], batch: int) -> None:
    for name, default in defaults.items():
        arguments.count(f"The number of values in {name}, for a batch of {batch:,},", batch * default.numel(), 0)


@torch_internals.constant_when_compiled
def _constant_sizes(sim: Dynamics, _: int, key: _ShapeKey) -> tuple[int, int | None]:
    """The id makes the compiler guard on which simulator it is."""
    step = sim._assemble(key)
    return step.program.action_size, step.sensors and step.sensors.size
