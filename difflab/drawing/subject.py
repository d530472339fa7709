"""One environment of a trajectory, as a film and an export see it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.interfaces.states import batch_of, fields_of, own_fields
from difflab.vision.render.appearance import appearance_of, in_environment

_POSITIONS, _SCALARS = ("x", "positions", "position", "pos"), ("density", "height")
_NUMERIC = "radius", "box", "is_liquid", "link_anchors", "fixed", "ground", "walls"


class Form(NamedTuple):
    """What a field of one environment is, to judge by its name and its shape."""

    kind: Literal["points", "grid", "numbers"]
    elements: tuple[int, ...]  # the shape of its points, cells or numbers
    components: int | None = None  # the axis of its vectors, if it has one for each element

    @classmethod
    def of(cls, name: str, shape: tuple[int, ...]) -> "Form":
        axes, may_be_vectors = len(shape) - 1, name not in _SCALARS
        if may_be_vectors and shape[-1:] in ((2,), (3,)) and (axes == 1 or name in _POSITIONS):
            return cls("points", shape[:-1], axes)
        if axes < 1:
            return cls("numbers", shape)
        if may_be_vectors and shape[-1] == axes > 1:
            return cls("grid", shape[:-1], axes)
        if may_be_vectors and shape[0] == axes > 1:
            return cls("grid", shape[1:], 0)
        return cls("grid", shape[-3:])


class Subject:
    """`names` has the fields that the simulator computes to be shown, and then its own: integers and numbers last.

    `parameters` and `appearance` are as the rollout had them, in this environment.
    """

    def __init__(self, sim: dl.Simulator, path: dl.Trajectory, environment: int) -> None:
        if not isinstance(sim, dl.Simulator):
            raise TypeError(f"The simulator comes first, and then its trajectory. This is a {type(sim).__name__}.")
        if not isinstance(path, dl.Trajectory):
            raise TypeError(f"This takes the Trajectory that rollout returns, not a {type(path).__name__}.")
        if list(own_fields(path[0])) != list(sim._defaults(own_fields(path[0]))):
            raise TypeError(f"This {type(sim).__name__} did not make {path}. Pass the simulator that did.")
        sim._check_state(path[0])
        self._path = path
        self._environment = arguments.count("environment", environment, least=0, most=batch_of(path[0]) - 1)
        with torch.no_grad():
            sim = in_environment(sim, dl.parameters_of(sim, path), self._environment)
            self.appearance = appearance_of(sim) or {}
            self.parameters = {name: value[0] for name, value in sim.parameter_values().items()}
        looks = self.parameters | self.appearance
        self._numbers = {name: array(looks[name]) for name in _NUMERIC if name in looks}
        self.computed = self.appearance.get("fields", {})
        fields = own_fields(path[0])
        ranked = sorted(fields, key=lambda name: (fields[name].dim() == 1, not fields[name].is_floating_point()))
        self.names = list(dict.fromkeys([*self.computed, *ranked]))

    def likeliest(self, names: Sequence[str]) -> str | None:
        """The main field. A fluid that carries no density shows what it computes instead."""
        usual = [name for name in (*_POSITIONS, *_SCALARS) if name in names]
        if self.computed:
            usual = [name for name in usual if name in self.computed or self.history(name).any()]
        return next(iter([*usual, *names]), None)

    def state(self, frame: int) -> dl.State:
        """It remembers no run, so the hooks of `appearance` read it with this environment's parameters."""
        state = self._path[frame]
        fields: dict[str, Any] = {name: own[self._environment, None].detach() for name, own in fields_of(state).items()}
        return dataclasses.replace(state, **fields)

    def history(self, name: str) -> Tensor:
        """One of the state's own fields, time first."""
        field: Tensor = getattr(self._path, name)
        return field[:, self._environment].detach()

    def given(self, name: str, *shape: int) -> Any:
        """What the appearance, or else a parameter, has of this name and shape, which one value may stand for.

        None, if there is nothing or it is something else of that name.
        """
        found = self._numbers.get(name)
        return np.broadcast_to(found, shape) if found is not None and found.shape in (shape, shape[1:], ()) else None

    def fixed_points(self, dimension: int) -> Any:
        """Of the scenery, (m, dimension)."""
        found = self._numbers.get("fixed")
        return found if found is not None and found.shape[1:] == (dimension,) else np.zeros((0, dimension))

    def walls(self) -> Any:
        """x0, y0, x1, y1, or None."""
        found = self._numbers.get("walls")
        return found if found is not None and found.shape == (4,) else None

    def field(self, name: str, state: dl.State) -> Tensor:
        found: Tensor = self.computed[name](state) if name in self.computed else getattr(state, name)
        return found.detach().cpu()


def array(given: Any) -> Any:
    return torch.as_tensor(given).detach().cpu().numpy()
