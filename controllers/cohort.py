"""Where each environment of a batch stands in its episode."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

import difflab as dl
from difflab.interfaces import states
from difflab.torch_internals import pytree


class Cohort(NamedTuple):
    """All but `memory` have the batch first, and the counters are on the CPU."""

    fields: dict[str, Tensor]
    clocks: Tensor
    taken: Tensor  # steps, since the episode began
    limits: Tensor  # of those
    keys: Tensor  # of the episode's draw
    is_over: Tensor
    goals: Tensor | None
    values: dict[str, Tensor]
    memory: Any
    last_action: Any = None  # a tensor, which is NaN before an episode's first step

    def state(self, remembered: states.RunParameters | None = None) -> dl.State:
        return states.with_ages(self.fields, self.clocks, remembered)

    def goals_at(self, rows: Tensor, moments: Tensor) -> Tensor | None:
        """Of these environments, so many steps from now. The last one of an episode holds after its end."""
        if self.goals is None:
            return None
        if self.goals.dim() == 2:
            return self.goals[rows.expand_as(moments)]
        return self.goals[rows, (self.taken[rows] + moments).clamp(max=self.goals.shape[1] - 1)]

    def next_goals(self, steps: int) -> Tensor | None:
        """(steps, batch, k)."""
        if self.goals is None or self.goals.dim() == 2:
            return None if self.goals is None else self.goals.expand(steps, -1, -1)
        rows = torch.arange(len(self.goals), device="cpu")
        return self.goals_at(rows, torch.arange(steps, device="cpu")[:, None])

    def as_given(self, goals: Tensor | None) -> Tensor | None:
        """Those of some steps, for `cost`: without an axis of time if the task gave them none."""
        return goals[0] if goals is not None and self.goals is not None and self.goals.dim() == 2 else goals

    def later(self, steps: Tensor | int, **changes: Any) -> "Cohort":
        return self._replace(clocks=self.clocks + steps, taken=self.taken + steps, **changes)

    def after(self, path: dl.Trajectory, ended: Tensor) -> "Cohort":
        steps, fields = len(path.actions), states.own_fields(path[-1])
        is_over = ended | (self.taken + steps >= self.limits)
        return self.later(steps, fields=fields, is_over=is_over, memory=path.memory, last_action=path.actions[-1])


class Rows:
    """Picks, joins and replaces the environments of cohorts. `memory` gives a recurrent policy's first state."""

    def __init__(self, memory: Callable[[int], Any] | None) -> None:
        self._memory = memory

    def taken(self, cohort: Cohort, rows: Tensor) -> Cohort:
        return self.mapped(lambda tensor: tensor[rows], cohort)

    def chosen(self, mask: Tensor, where_set: Cohort, elsewhere: Cohort) -> Cohort:
        return self.mapped(functools.partial(states.chosen, mask), where_set, elsewhere)

    def mapped(self, function: Callable[..., Tensor], *cohorts: Cohort) -> Cohort:
        """`function` takes and gives tensors with the batch first."""

        def applied(*parts: Any) -> Any:
            if isinstance(parts[0], dict):
                return {name: function(*(part[name] for part in parts)) for name in parts[0]}
            return None if parts[0] is None else function(*parts)

        mapped = Cohort(*map(applied, *(cohort._replace(memory=None) for cohort in cohorts)))
        return mapped._replace(memory=self.mapped_memory(function, *(cohort.memory for cohort in cohorts)))

    def mapped_memory(self, function: Callable[..., Tensor], *memories: Any) -> Any:
        def along(axis: int, *tensors: Tensor) -> Tensor:
            return function(*(tensor.movedim(axis, 0) for tensor in tensors)).movedim(0, axis).contiguous()

        return None if self._memory is None else each_tensor(along, self._memory_axes, *memories)

    @functools.cached_property
    def _memory_axes(self) -> Any:
        """Where each tensor has its batch: `nn.GRU` puts its layers first."""

        def batch_axis(two: Any, three: Any) -> int:
            sizes = list(zip(two.shape, three.shape, strict=True)) if isinstance(two, Tensor) else []
            if sizes.count((2, 3)) != 1:
                raise ValueError("For episodes to end alone, memory must give tensors that each have one batch axis.")
            return sizes.index((2, 3))

        assert self._memory is not None
        return each_tensor(batch_axis, self._memory(2), self._memory(3))


def each_tensor(function: Callable[..., Any], *trees: Any) -> Any:
    return pytree.tree_map(lambda *leaves: None if leaves[0] is None else function(*leaves), *trees)


def joined(*parts: Any) -> Tensor:
    """Along the first axis. One part is not copied."""
    return torch.cat(parts) if len(parts) > 1 else cast(Tensor, parts[0])
