"""The paths that a task's cost is given."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

import difflab as dl
from difflab.controllers.physics import Physics
from difflab.interfaces import states
from difflab.torch_internals import pytree

ACTIONS = "actions"
_Value = TypeVar("_Value")


class Lazy(Mapping[str, _Value], Generic[_Value]):
    """Makes each value when it is first asked for, with gradients if those were on when this was built."""

    def __init__(self, names: Collection[str], make: Callable[[str], _Value]) -> None:
        self._names, self._make, self._has_gradients = names, make, torch.is_grad_enabled()
        self.made: dict[str, _Value] = {}

    def __getitem__(self, name: str) -> _Value:
        if name not in self.made:
            with torch.set_grad_enabled(self._has_gradients):
                self.made[name] = self._make(name)
        return self.made[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Excerpt(NamedTuple):
    """Consecutive intervals of one episode in each environment, time first."""

    series: Mapping[str, Tensor]  # each state field, and `ACTIONS`. A cost seldom reads all, so they may be lazy.
    clocks: list[int]  # the batch's, at each frame
    ages: Tensor  # (frames, batch), on the CPU
    action_before: Tensor  # (batch, action_size), and NaN where the episode begins here
    extras: tuple[Any, ...] = ()
    memory: Any = None

    def path(self, physics: Physics) -> dl.Trajectory:
        return Path(self, physics.remembered())

    def of_environment(self, row: int) -> "Excerpt":
        def column(series: Tensor) -> Tensor:
            return series[:, row : row + 1] if series.shape[1:2] == self.ages.shape[1:] else series

        series = Lazy(list(self.series), lambda name: column(self.series[name]))
        extras = pytree.tree_map_only(Tensor, column, self.extras)
        return Excerpt(series, self.clocks, column(self.ages), self.action_before[row : row + 1], extras)


def has_finite_gradient(cost: Tensor, excerpt: Excerpt) -> bool:
    """Even where the cost is dropped, and so is multiplied by zero."""
    assert isinstance(excerpt.series, Lazy)
    read = [*excerpt.series.made.values(), *pytree.tree_leaves(excerpt.extras)]
    read = [tensor for tensor in read if tensor.requires_grad]
    if not (cost.requires_grad and read):
        return True
    gradients = torch.autograd.grad(cost, read, torch.zeros_like(cost), retain_graph=True, allow_unused=True)
    return all(gradient is None or bool(gradient.sum().isfinite()) for gradient in gradients)


class Path(dl.Trajectory):
    def __init__(self, excerpt: Excerpt, remembered: states.RunParameters | None) -> None:
        before = excerpt.action_before
        hidden = states.age_fields(excerpt.clocks, excerpt.ages, before.device)
        super().__init__(hidden, excerpt.clocks, before, excerpt.memory, excerpt.extras, remembered, before)
        self._names, self._series = (*(name for name in excerpt.series if name != ACTIONS), *hidden), excerpt.series
        del self.actions

    def __getattr__(self, name: str) -> Tensor:
        if name not in vars(self).get("_series", ()):
            raise AttributeError(f"This Trajectory has no '{name}'.")
        return self._series[name]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_series": dict(self._series)}
