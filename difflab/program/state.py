"""The state of a batch of environments at one step."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from difflab import arguments, torch_internals
from difflab.once import once
from difflab.program.run_parameters import RunParameters
from difflab.quantities import as_tensor
from difflab.torch_internals import pytree
from difflab.torch_modes import is_traced, recordable

STARTED = "_started"  # the field that `restart` adds: see `ages.py`
_State = TypeVar("_State", bound="State")


class WithheldClock(int):
    """The clock of a staggered state, for code that would take it for every environment's."""


class NoOneClockError(Exception):
    """Something has asked for the time as one number, and the environments differ in age."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class State:
    """A simulator's fields, each a batch-first tensor, and `clock`, the number of steps taken so far.

    Made by `Simulator.initial_state`. A torch pytree whose leaves are the fields.
    """

    __slots__ = ("__dict__", "__weakref__", "_run_parameters")  # so that `vars` has only the fields and the clock

    clock: int = dataclasses.field(default=0, kw_only=True)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Tensor: ...

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields, or the clock, replaced. A list or an array takes its field's type and device."""
        fields, clock = fields_of(self), vars(self)["clock"]
        for name, given in changes.items():
            arguments.one_of("state field", name, [*fields, "clock"])
            if isinstance(given, (list, tuple, np.ndarray)) and isinstance(old := fields.get(name), Tensor):
                changes[name] = as_tensor(name, given, old.dtype, old.device)
        made = type(self)(**{**fields, "clock": clock, **changes})  # torch.compile fails on dataclasses.replace
        return _inheriting(made, self)

    def detach(self) -> Self:
        """The same state, cut from the graph that led to it."""
        made = self.replace(**{name: field.detach() for name, field in fields_of(self).items()})
        return _inheriting(made, self, Tensor.detach)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """As `nn.Module.to`: integer fields change device, but not type."""
        moved = {}
        for name, field in fields_of(self).items():
            target = field if field.is_floating_point() else torch.empty(0, device=field.device)
            target = target.to(*args, **kwargs)
            moved[name] = target if field.is_floating_point() else field.to(target.device)
        return self.replace(**moved)

    def __reduce__(self) -> tuple[Any, ...]:
        remembered = run_parameters(self)
        return make_state, (fields_of(self), self.clock, remembered and remembered.only_given())

    def __repr__(self) -> str:
        return f"State(step {int(vars(self)['clock'])}, {summary(fields_of(self))})"


def summary(fields: Mapping[str, Any]) -> str:
    """Each field's shape, and then their precision and device. It reads no value, so it suits any tensor."""
    shown = {name: field for name, field in fields.items() if name != STARTED}
    parts = [
        f"{name}={tuple(field.shape) if isinstance(field, Tensor) else repr(field)}" for name, field in shown.items()
    ]
    floats = [field for field in shown.values() if isinstance(field, Tensor) and field.is_floating_point()]
    parts += dict.fromkeys(f"{str(field.dtype).removeprefix('torch.')} on {field.device}" for field in floats)
    return ", ".join(parts + ["with gradients"] * any(field.requires_grad for field in floats))


def fields_of(state: State) -> dict[str, Tensor]:
    fields = dict(vars(state))
    del fields["clock"]
    return fields


def batch_of(state: State) -> int:
    return next(iter(fields_of(state).values())).shape[0]


def flattened(fields: Iterable[Tensor]) -> Tensor:
    """Side by side, (batch, all their values)."""
    return torch.cat([field.reshape(len(field), math.prod(field.shape[1:])) for field in fields], dim=1)


def make_state(fields: Mapping[str, Tensor], clock: int, parameters: RunParameters | None = None) -> State:
    state = _state_class(tuple(fields))(**fields, clock=clock)
    if parameters is not None:
        object.__setattr__(state, "_run_parameters", parameters)
    return state


def run_parameters(run: object) -> RunParameters | None:
    """What a state or a trajectory remembers of the rollout that made it."""
    return getattr(run, "_run_parameters", None)


def _inheriting(made: _State, source: State, convert: Callable[[Tensor], Tensor] | None = None) -> _State:
    remembered = run_parameters(source)
    if remembered is not None and remembered.given:
        object.__setattr__(made, "_run_parameters", remembered.only_given(convert))
    return made


def recordable_state(state: State) -> State:
    """With copies of any fields that were made in inference mode, if autograd may now have to save them."""
    fields = fields_of(state)
    if is_traced() or not any(map(Tensor.is_inference, fields.values())):
        return state
    return make_state({name: recordable(field) for name, field in fields.items()}, state.clock)


@torch_internals.constant_when_compiled
def _state_class(names: tuple[str, ...]) -> type[State]:
    return _new_state_class(names)


@once
def _new_state_class(names: tuple[str, ...]) -> type[State]:
    made = dataclasses.make_dataclass(
        "State", [(name, Tensor) for name in names], bases=(State,), frozen=True, eq=False, repr=False
    )

    def refuse_edit(state: State, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"A state does not change. Make another: state.replace({name}=...).")

    made.__setattr__ = refuse_edit  # type: ignore[assignment,method-assign]

    def read_clock(state: State) -> int:
        clock: int = vars(state)["clock"]
        if type(clock) is WithheldClock:
            raise NoOneClockError
        return clock

    if STARTED in names:
        made.clock = property(read_clock, lambda state, clock: vars(state).update(clock=clock))  # type: ignore[attr-defined]

    def flatten(state: State) -> tuple[list[Tensor], int]:
        return list(fields_of(state).values()), state.clock

    def flatten_with_keys(state: State) -> tuple[list[tuple[Any, Tensor]], int]:
        return [(pytree.GetAttrKey(name), field) for name, field in fields_of(state).items()], state.clock

    def unflatten(fields: Iterable[Tensor], clock: int) -> Any:
        return made(*fields, clock=clock)

    pytree.register_pytree_node(made, flatten, unflatten, flatten_with_keys_fn=flatten_with_keys)
    return made
