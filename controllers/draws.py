"""Draws new episodes: their starts, goals and physical parameters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import difflab as dl
from difflab import migration
from difflab.controllers.physics import Physics
from difflab.controllers.tasks import Task
from difflab.interfaces import states
from difflab.interfaces.modules import noting_reads
from difflab.language import Quantity
from difflab.optimisation import seeded
from difflab.quantities import as_tensor, tensors_in

Values = Mapping[str, Quantity]
Parameters = Values | Callable[[int, torch.Generator], Values] | None


class Draw(NamedTuple):
    start: dl.State
    goals: Tensor | None  # (batch, steps, k), or (batch, k) if they never change
    values: dict[str, Tensor]  # the parameters, if each episode has its own: each with a row for every environment


class Draws:
    """Each key has a draw of its own, which can be made again. That of key 0 advances `generator`.

    Every draw is of the whole batch, so that an episode does not depend on which process runs it, or on which
    others start with it. Only `part` is returned.
    """

    def __init__(
        self, sim: dl.Simulator, task: Task, parameters: Parameters, batch: int, part: slice, generator: torch.Generator
    ) -> None:
        self._sim, self._task, self._parameters, self._batch, self._part = sim, task, parameters, batch, part
        self._unused: torch.Generator | None = generator
        self._first = generator.get_state()
        self._seed = int(torch.randint(2**62, (), generator=torch.Generator().set_state(self._first), device="cpu"))
        # A function gives each episode values to keep, unless its first call shows them learned and not random.
        self._are_drawn: bool | None = None if callable(parameters) else False
        self._scalars = set[str]()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migration.draws_state(state))

    def __getitem__(self, key: int) -> Draw:
        generator = seeded(self._seed, key) if key else self._unused or torch.Generator().set_state(self._first)
        self._unused = self._unused if key else None
        sim, read = (self._sim, set[str]()) if self._parameters is None else noting_reads(self._sim)
        random_state = generator.get_state()
        start, goals = self._start_and_goals(sim, generator)
        found, values = dict[str, Tensor](), {}
        if self._are_drawn is not False:
            found, is_random = self._evaluated(generator)
            self._are_drawn = self._are_drawn or is_random or not any(value.requires_grad for value in found.values())
            values = {n: v.expand(self._batch, *v.shape[1:])[self._part] for n, v in found.items() if self._are_drawn}
        elif read.intersection(self._sim._parameter_names):
            found, _ = self._evaluated(torch.Generator())
        if read.intersection(found):
            start, goals = self._start_and_goals_with(self.physics(found), random_state)
        is_whole = self._part == slice(0, self._batch)
        return Draw(*((start, goals) if is_whole else _rows_of(start, goals, self._part)), values)

    def fixed_values(self) -> dict[str, Tensor]:
        """The parameters as they are now, unless each episode has its own."""
        if self._are_drawn is not False or self._parameters is None:
            return {}
        values, is_random = self._evaluated(torch.Generator())
        if is_random:
            raise ValueError(
                "parameters drew no random number at first, and does now. Always draw, and scale by 0 at first."
            )
        return states.rows_of(values, self._part)

    def physics(self, values: Mapping[str, Tensor]) -> Physics:
        return Physics(self._sim, values, self._scalars)

    def _start_and_goals(
        self, sim: dl.Simulator, generator: torch.Generator, remembered: states.RunParameters | None = None
    ) -> tuple[dl.State, Tensor | None]:
        start = self._task.start(sim, self._batch, generator)
        self._sim._check_state(start)
        if states.batch_of(start) != self._batch:
            raise ValueError(
                f"{type(self._task).__name__}.start must give a batch of {self._batch}, not {states.batch_of(start)}."
            )
        if remembered is not None:
            start = states.with_ages(states.own_fields(start), dl.age(start), remembered)
        goals = self._task.goal(sim, start, generator)
        return start, None if goals is None else self._batch_first(goals)

    def _start_and_goals_with(self, physics: Physics, random_state: Tensor) -> tuple[dl.State, Tensor | None]:
        """Again from the same random numbers, for a task that reads parameters which were drawn after it."""

        def together(sim: dl.Simulator, given: Physics = physics) -> tuple[dl.State, Tensor | None]:
            return self._start_and_goals(sim, torch.Generator().set_state(random_state), given.remembered())

        def alone(sim: dl.Simulator, row: int) -> tuple[dl.State, Tensor | None]:
            rows = slice(row, row + 1)
            return _rows_of(*together(sim, physics.of_rows(rows)), rows)

        return physics.call(together, alone, _joined)

    def _batch_first(self, goals: Quantity) -> Tensor:
        sim = self._sim
        found = goals.to(sim.device) if isinstance(goals, Tensor) else as_tensor("goal", goals, sim.dtype, sim.device)
        if found.shape[:-1] == (self._batch,):
            return found
        if found.dim() != 3 or len(found) < self._task.steps or found.shape[1] != self._batch:
            raise ValueError(
                f"{type(self._task).__name__}.goal must have shape (steps, batch, k) = "
                f"({self._task.steps}, {self._batch}, k), not {tuple(found.shape)}."
            )
        return found.transpose(0, 1)

    def _evaluated(self, generator: torch.Generator) -> tuple[dict[str, Tensor], bool]:
        """And whether they drew from `generator`."""
        sim, given, unused = self._sim, self._parameters, generator.get_state()
        if callable(given):
            before = torch.get_rng_state()
            given = given(self._batch, generator)
            if not torch.equal(before, torch.get_rng_state()):
                raise ValueError("parameters must draw from the generator that it is given: torch.rand(generator=...).")
        if not isinstance(given, Mapping):
            raise TypeError(f"parameters must give a dict from names to values, not a {type(given).__name__}.")
        values = {name: value for name, value in sim._overridden(given, self._batch).items() if name in given}
        # One value for each environment must not pass for one for each element, in a smaller batch of that size.
        spread = {name: allowed for name, allowed in sim._declarations().items() if allowed.each and name in values}
        self._scalars = {name for name in spread if values[name].dim() == 1}
        values |= {name: allowed._spread(values[name]) for name, allowed in spread.items()}
        return values, not torch.equal(unused, generator.get_state())


def _rows_of(start: dl.State, goals: Tensor | None, rows: slice) -> tuple[dl.State, Tensor | None]:
    fields = {name: field[rows] for name, field in states.fields_of(start).items()}
    return start.replace(**fields), None if goals is None else goals[rows]


def _joined(parts: Sequence[tuple[dl.State, Tensor | None]]) -> tuple[dl.State, Tensor | None]:
    starts, goals = zip(*parts, strict=True)
    fields = {name: torch.cat([getattr(start, name) for start in starts]) for name in states.fields_of(starts[0])}
    return starts[0].replace(**fields), None if goals[0] is None else torch.cat(goals)


def learned(parameters: Parameters) -> nn.Module:
    """Holds whatever training may change among them."""
    if isinstance(parameters, nn.Module):
        return parameters
    if not isinstance(parameters, Mapping):
        if parameters is not None and not callable(parameters):
            raise TypeError(f"parameters must be a dict or a function, not a {type(parameters).__name__}.")
        return nn.Module()
    found = [(name, tensor) for name, value in parameters.items() for _, tensor in tensors_in(value)]
    for name in (name for name, tensor in found if tensor.requires_grad and not isinstance(tensor, nn.Parameter)):
        raise ValueError(
            f"parameters['{name}'] requires a gradient, and would go stale after one backward pass. Wrap it in "
            "nn.Parameter, or compute it in a module's forward(batch, generator), and pass that module."
        )
    return nn.ParameterList(tensor for _, tensor in found if isinstance(tensor, nn.Parameter))
