"""Keeps a rollout's parameters with its results, and gives them to whatever reads those."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from difflab.program.run_parameters import RunParameters
from difflab.program.state import State, batch_of, run_parameters
from difflab.simulation.physical import Checked, PhysicalModule
from difflab.simulation.trajectory import Trajectory
from difflab.torch_internals import shallow_copy
from difflab.torch_modes import is_traced

_Module = TypeVar("_Module", bound=PhysicalModule)


def remember(sim: PhysicalModule, values: Mapping[str, Tensor], given: Collection[str] | None) -> RunParameters | None:
    """With copies of the `values`, which an optimiser may change in place."""
    if is_traced():  # where nothing can change the simulator before the run is read
        return RunParameters({name: values[name].clone() for name in given}) if given else None
    copies = values if isinstance(values, Checked) else {name: value.clone() for name, value in values.items()}
    return RunParameters(copies, given or (), sim)


def parameters_of(sim: PhysicalModule, run: State | Trajectory) -> dict[str, Tensor]:
    """Every physical parameter as the rollout that made `run` had it, with a leading axis of 1 or the batch.

    They have their gradients. For a state that no rollout made, they are the simulator's own.
    """
    if not isinstance(run, State | Trajectory):
        raise TypeError(f"parameters_of takes a simulator, and a state or a trajectory, not a {type(run).__name__}.")
    values, remembered = sim.parameter_values(), run_parameters(run)
    if remembered is None:
        return values
    for name, value in remembered.own_values(sim).items():
        now = values[name]
        has_lost_gradient = now.requires_grad and not value.requires_grad  # it ran under no_grad
        if not (has_lost_gradient and torch.equal(now, value.to(now))):
            values[name] = value.to(now, copy=True)
    batch = batch_of(run[0] if isinstance(run, Trajectory) else run)
    for name, value in remembered.given.items():
        if len(value) not in (1, batch):
            raise ValueError(
                f"This state has a batch of {batch}, but comes from a run with {len(value)} values of '{name}'. "
                "To take some environments alone, make their state with initial_state, and pass their parameters."
            )
        if name in values:
            values[name] = value.to(values[name], copy=True)
    return values


def holding(sim: _Module, values: Mapping[str, Tensor]) -> _Module:
    """A shallow copy whose attributes are these `values` of one environment, for hooks that read attributes."""
    learned = {name: value for name, value in sim._parameters.items() if name not in values}
    entries = {name: places for name, places in sim._entries.items() if name not in values}
    view = shallow_copy(sim, _buffers={**sim._buffers, **values}, _parameters=learned, _entries=entries, _checked=None)
    if type(sim).parameter_values is not PhysicalModule.parameter_values:  # whose work the values have been through
        vars(view)["parameter_values"] = PhysicalModule.parameter_values.__get__(view)
    return view


def noting_reads(sim: _Module) -> tuple[_Module, set[str]]:
    """A shallow copy, and a set that gathers the names of the tensors which are read as its attributes."""
    read = set[str]()
    return shallow_copy(sim, _buffers=_Noting(sim._buffers, read), _parameters=_Noting(sim._parameters, read)), read


class _Noting(dict[str, Any]):
    def __init__(self, tensors: Mapping[str, Any], read: set[str]) -> None:
        super().__init__(tensors)
        self._read = read

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return super().__getitem__(name)
