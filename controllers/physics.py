"""The parameters that some episodes run with, and the simulator as their task sees it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

import difflab as dl
from difflab.interfaces import states
from difflab.interfaces.modules import holding, noting_reads

_Result = TypeVar("_Result")


class Physics(NamedTuple):
    """A simulator, and the `values` that replace its own, each with a leading axis of 1 or the batch."""

    sim: dl.Simulator
    values: Mapping[str, Tensor]
    scalars: Collection[str] = ()  # those that were given as one number, and have been repeated for each element

    @property
    def batch(self) -> int:
        return max(map(len, self.values.values()), default=1)

    def of_rows(self, rows: Tensor | slice) -> "Physics":
        return self._replace(values=states.rows_of(self.values, rows))

    def remembered(self) -> states.RunParameters | None:
        """For a state or a path that is put together from those of rollouts."""
        if not self.values:
            return None
        if _has_plain_parameters(self.sim):
            return states.RunParameters(self.values)
        return states.RunParameters(self.sim.parameter_values(self.values, self.batch), self.values)

    def call(
        self,
        together: Callable[[dl.Simulator], _Result],
        alone: Callable[[dl.Simulator, int], _Result],
        join: Callable[[Sequence[_Result]], _Result],
    ) -> _Result:
        """Run a task's code with a simulator whose attributes are the `values`.

        An attribute holds one environment's. So if `together` reads one that differs between environments, its result
        is dropped, and `alone` runs for each of them.
        """
        if not self.values:
            return together(self.sim)
        view, read = noting_reads(self.view())
        varying = {name for name, value in self.values.items() if len(value) > 1}
        try:
            result = together(view)
        except Exception:
            if not read & varying:
                raise
        if not read & varying:
            return result
        return join([alone(self.of_rows(slice(row, row + 1)).view(), row) for row in range(self.batch)])

    def view(self) -> dl.Simulator:
        """The simulator, with those values as its attributes that all environments share."""
        if not self.values:
            return self.sim
        shared = {name: value[0] for name, value in self.values.items() if len(value) == 1}
        shared |= {name: shared[name].flatten()[0] for name in self.scalars if name in shared}
        view = holding(self.sim, shared)

        def parameter_values(overrides: Mapping[str, Tensor] | None = None, batch: int = 1) -> dict[str, Tensor]:
            if not overrides and _has_plain_parameters(self.sim):  # a rollout checks these, which takes long
                return self.sim._overridden(self.values, max(batch, self.batch))
            return self.sim.parameter_values({**self.values, **(overrides or {})}, max(batch, self.batch))

        vars(view)["parameter_values"] = parameter_values
        return view


def _has_plain_parameters(sim: dl.Simulator) -> bool:
    return type(sim).parameter_values is dl.Simulator.parameter_values


def body_masses(sim: dl.Simulator, run: dl.State | dl.Trajectory | None) -> Tensor | None:
    """What the hook `body_mass` gives, or else `mass`, as the `run` had it: with a leading axis of 1 or the batch."""

    def mass_in(view: dl.Simulator, *_: int) -> Tensor | None:
        has_hook = isinstance(view, dl.Simulator) and view._has_hook("body_mass")
        mass = view.body_mass() if has_hook else getattr(view, "mass", None)
        return mass[None] if isinstance(mass, Tensor) else None

    remembered = states.run_parameters(run)
    if run is None or remembered is None:
        return mass_in(sim)
    is_plain = isinstance(sim, dl.Simulator) and _has_plain_parameters(sim) and not sim._has_hook("body_mass")
    if is_plain and "mass" not in remembered.given and not remembered.own_values(sim):
        return mass_in(sim)
    values = dl.parameters_of(sim, run)
    if "mass" in values and not sim._has_hook("body_mass"):
        return values["mass"]
    return Physics(sim, values).call(mass_in, mass_in, _concatenated)


def _concatenated(masses: Sequence[Tensor | None]) -> Tensor | None:
    found = [mass for mass in masses if mass is not None]
    return torch.cat(found) if found else None
