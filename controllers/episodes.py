"""A batch of episodes, each of which ends and starts again alone."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.controllers.draws import Draws, Parameters
from difflab.controllers.tasks import Task
from difflab.interfaces import states
from difflab.torch_internals import pytree

OnDivergence = Literal["raise", "end"]
_Result = TypeVar("_Result")


class Setting(NamedTuple):
    """What the episodes of a trainer or an environment have in common."""

    sim: dl.Simulator
    task: Task
    parameters: Parameters
    observe: Callable[[dl.State], Tensor] | None
    on_divergence: OnDivergence
    memory: Callable[[int], Any] | None = None

    def checked(self) -> "Setting":
        arguments.one_of("on_divergence", self.on_divergence, ("raise", "end"))
        if not hasattr(self.task, "steps") or not hasattr(self.task, "interval"):
            raise TypeError(
                f"{type(self.task).__name__} has no steps. A task's __init__ must call super().__init__(steps)."
            )
        return self

    def check_actions(self) -> None:
        if not self.sim.action_size:
            raise ValueError(f"This {type(self.sim).__name__} takes no actions, so there is nothing to control.")

    def seen(self, state: dl.State, goal: Tensor | None) -> Tensor:
        """The observation, flat, and then the goal."""
        observation = states.observed(self.observe or self.sim.observe, state).flatten(1)
        return observation if goal is None else torch.cat([observation, goal.to(observation)], 1)

    def cost(self, path: dl.Trajectory, goal: Tensor | None) -> Tensor:
        cost, wanted = self.task.cost(self.sim, path, goal), (len(path) - 1, path.actions.shape[1])
        if cost.shape != wanted:
            raise ValueError(
                f"{type(self.task).__name__}.cost must have shape (intervals, batch) = {wanted}, "
                f"not {tuple(cost.shape)}."
            )
        return cost

    @property
    def can_end(self) -> bool:
        method = getattr(self.task, "ends_episode", None)
        return method is not None and getattr(method, "__func__", None) is not Task.ends_episode

    @torch.no_grad()
    def ended(self, state: dl.State) -> Tensor:
        """(batch,), on the CPU."""
        wanted = dl.age(state).shape
        found = self.task.ends_episode(self.sim, state) if self.can_end else torch.zeros(wanted, dtype=torch.bool)
        if not isinstance(found, Tensor) or found.dtype != torch.bool or found.shape != wanted:
            given = f"{found.dtype} of shape {tuple(found.shape)}" if isinstance(found, Tensor) else repr(found)
            raise ValueError(
                f"{type(self.task).__name__}.ends_episode must give booleans of shape {tuple(wanted)}, not {given}."
            )
        return found.cpu()


class Cohort(NamedTuple):
    """Where some environments are. All but `memory` have the batch first, and the counters are on the CPU."""

    fields: dict[str, Tensor]
    clocks: Tensor
    taken: Tensor  # steps, since the episode began
    limits: Tensor  # of those
    keys: Tensor  # of the episode's draw
    is_over: Tensor
    goals: Tensor | None
    values: dict[str, Tensor]
    memory: Any

    def state(self) -> dl.State:
        return states.with_ages(self.fields, self.clocks)

    def next_goals(self, steps: int) -> Tensor | None:
        """(steps, batch, k). The last one of an episode holds after its end."""
        if self.goals is None:
            return None
        if self.goals.dim() == 2:
            return self.goals.expand(steps, -1, -1)
        moments = (self.taken + torch.arange(steps, device="cpu")[:, None]).clamp(max=self.goals.shape[1] - 1)
        return self.goals[torch.arange(len(self.goals), device="cpu"), moments]

    def as_given(self, goals: Tensor | None) -> Tensor | None:
        """Those of some steps, for `cost`: without an axis of time if the task gave them none."""
        return self.goals if self.goals is None or self.goals.dim() == 2 else goals

    def after(self, path: dl.Trajectory, ended: Tensor) -> "Cohort":
        steps = len(path.actions)
        return self._replace(
            fields=states.own_fields(path[-1]),
            clocks=self.clocks + steps,
            taken=self.taken + steps,
            is_over=ended | (self.taken + steps >= self.limits),
            memory=path.memory,
        )


class Stretch(NamedTuple):
    """Whole intervals, in which no episode ends before the last step."""

    path: dl.Trajectory
    goals: Tensor | None  # of each step, and of the one after
    cost: Tensor
    has_ended: Tensor  # by the task's `ends_episode`
    is_over: Tensor  # or by its length


class Window(NamedTuple):
    rows: Tensor  # the environments that did not diverge, and are in the stretches
    stretches: list[Stretch]


class Episodes:
    """An episode that is over keeps its last state until more steps are asked for."""

    def __init__(self, setting: Setting, batch: int, generator: torch.Generator, part: slice | None = None) -> None:
        self._setting, self._part = setting, part or slice(0, batch)
        self._draws = Draws(setting.sim, setting.task, setting.parameters, batch, self._part, generator)
        self._rows = torch.arange(self._part.stop - self._part.start, device="cpu")
        self.key = 0  # of the next draw. It counts steps, which are the same in every process.
        self.cohort, self._is_fresh = self._fresh(0), True
        self.diverged, self.cause = 0, ""

    def are_of(self, sim: dl.Simulator, task: Task) -> bool:
        return self._setting.sim is sim and self._setting.task is task

    def run(self, policy: Callable[..., Any], steps: int, **keywords: Any) -> Window:
        """Take these steps in every environment but those that diverge, with `keywords` for `rollout`.

        No gradient reaches an earlier call.
        """
        setting, first_key = self._setting, self.key
        if not self._is_fresh:
            self._cut()
        self._is_fresh, fixed = False, self._draws.fixed_values()
        keywords = {"policy": policy, "observe": setting.observe, "every": setting.task.interval} | keywords
        keywords["until"] = functools.partial(setting.task.ends_episode, setting.sim) if setting.can_end else None

        def play(cohort: Cohort, rows: Tensor) -> tuple[Cohort, list[Stretch]]:
            stretches, done, own = [], 0, states.rows_of(fixed, rows)
            while done < steps:
                cohort = self._restarted(cohort, cohort.is_over, rows, first_key + done)
                length = min(steps - done, int((cohort.limits - cohort.taken).min()))
                goals = cohort.next_goals(length + 1)
                path = dl.rollout(
                    setting.sim,
                    cohort.state(),
                    length,
                    goal=None if goals is None else goals[:-1],
                    memory=cohort.memory,
                    parameters=own | cohort.values or None,
                    **keywords,
                )
                length, ended = len(path.actions), setting.ended(path[-1])
                cohort, done = cohort.after(path, ended), done + length
                cost = setting.cost(path, cohort.as_given(None if goals is None else goals[:length]))
                stretches.append(
                    Stretch(path, goals if goals is None else goals[: length + 1], cost, ended, cohort.is_over)
                )
            return cohort, stretches

        self.key += steps
        rows, stretches = self._surviving(play, self._rows)
        if stretches is None:
            raise dl.SimulationError(f"Every environment diverged. {self.cause}")
        return Window(rows, stretches)

    def step(self, actions: Tensor) -> Tensor:
        """One step in each episode that is not over, without asking the task. Returns which have diverged."""
        fixed, before = self._draws.fixed_values(), self.cohort.is_over

        def play(cohort: Cohort, rows: Tensor) -> tuple[Cohort, None]:
            values = states.rows_of(fixed, rows) | cohort.values or None
            path = dl.rollout(self._setting.sim, cohort.state(), 1, actions=actions[None, rows], parameters=values)
            return cohort.after(path, cohort.is_over), None

        self.key += 1
        return (~before).index_fill(0, self._surviving(play, self._rows[~before])[0], False)

    def seen(self) -> Tensor:
        """What a policy would see next."""
        goals = self.cohort.next_goals(1)
        return self._setting.seen(self.cohort.state(), None if goals is None else goals[0])

    def restart(self, mask: Tensor) -> None:
        self.key += 1
        self.cohort = self._restarted(self.cohort, mask, self._rows, self.key)

    def snapshot(self) -> dict[str, Any]:
        """All that cannot be drawn again."""
        cohort = self.cohort._replace(goals=None, values={}, memory=pytree.tree_leaves(self.cohort.memory))
        kept = pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), cohort._asdict())
        return {"cohort": kept, "key": self.key, "diverged": self.diverged}

    def restore(self, snapshots: Sequence[Mapping[str, Any]]) -> None:
        """From those of all processes, in order. There may have been another number of them."""
        layout, device = pytree.tree_structure(self.cohort.memory), self._setting.sim.device
        parts = [Cohort(**snapshot["cohort"]) for snapshot in snapshots]
        parts = [part._replace(memory=pytree.tree_unflatten(part.memory, layout)) for part in parts]
        cohort = self._mapped(lambda *rows: torch.cat(rows)[self._part], *parts)
        fields, memory = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), (cohort.fields, cohort.memory))
        self.cohort = cohort._replace(fields=fields, memory=memory, goals=self.cohort.goals, values=self.cohort.values)
        self.key, self._is_fresh = snapshots[0]["key"], False
        self.diverged = sum(snapshot["diverged"] for snapshot in snapshots) * (self._part.start == 0)
        self._draw_again()

    def _surviving(
        self, play: Callable[[Cohort, Tensor], tuple[Cohort, _Result]], rows: Tensor
    ) -> tuple[Tensor, _Result | None]:
        """Plays these rows, and again without each that diverges: then nothing of it is in the others' graph."""
        while len(rows):
            is_whole = len(rows) == len(self._rows)
            try:
                cohort, result = play(self.cohort if is_whole else self._taken(self.cohort, rows), rows)
            except dl.SimulationError as error:
                if self._setting.on_divergence == "raise" or error.environment is None:
                    raise
                failed = rows[error.environment]
                self.cohort = self.cohort._replace(is_over=self.cohort.is_over.index_fill(0, failed, True))
                rows, self.diverged, self.cause = rows[rows != failed], self.diverged + 1, str(error)
                continue
            self.cohort = cohort if is_whole else self._mapped(functools.partial(_put, rows), self.cohort, cohort)
            return rows, result
        return rows, None

    def _fresh(self, key: int) -> Cohort:
        with torch.enable_grad():  # so that `_cut` can tell what depends on learned weights
            start, goals, values = self._draws[key]
        none, memory = torch.zeros_like(self._rows), self._setting.memory and self._setting.memory(len(self._rows))
        counters = dl.age(start).cpu().long(), none, none + self._setting.task.steps, none + key, none.bool()
        return Cohort(states.own_fields(start), *counters, goals, values, memory)

    def _restarted(self, cohort: Cohort, mask: Tensor, rows: Tensor, key: int) -> Cohort:
        if not mask.any():
            return cohort
        fresh = self._fresh(key) if len(rows) == len(self._rows) else self._taken(self._fresh(key), rows)
        return fresh if mask.all() else self._mapped(functools.partial(states.chosen, mask), fresh, cohort)

    def _cut(self) -> None:
        """A backward pass has freed the graph, and a step may have changed the weights that it started from."""
        fields, memory = pytree.tree_map_only(Tensor, Tensor.detach, (self.cohort.fields, self.cohort.memory))
        self.cohort = cohort = self.cohort._replace(fields=fields, memory=memory)
        if any(drawn is not None and drawn.requires_grad for drawn in (cohort.goals, *cohort.values.values())):
            self._draw_again()

    def _draw_again(self) -> None:
        cohort, drawn = self.cohort, None
        with torch.enable_grad():
            for key in cohort.keys.unique().tolist():
                found, mask = self._draws[key][1:], cohort.keys == key
                drawn = found if drawn is None else _each(functools.partial(states.chosen, mask), found, drawn)
        assert drawn is not None
        self.cohort = cohort._replace(goals=drawn[0], values=drawn[1])

    def _taken(self, cohort: Cohort, rows: Tensor) -> Cohort:
        return self._mapped(lambda tensor: tensor[rows], cohort)

    def _mapped(self, function: Callable[..., Tensor], *cohorts: Cohort) -> Cohort:
        """`function` takes and gives tensors with the batch first."""

        def along(axis: int, *tensors: Tensor) -> Tensor:
            return function(*(tensor.movedim(axis, 0) for tensor in tensors)).movedim(0, axis).contiguous()

        mapped: Cohort = _each(function, *(cohort._replace(memory=None) for cohort in cohorts))
        if self._setting.memory is None:
            return mapped
        return mapped._replace(memory=_each(along, self._memory_axes, *(cohort.memory for cohort in cohorts)))

    @functools.cached_property
    def _memory_axes(self) -> Any:
        """Where each tensor has its batch: `nn.GRU` puts its layers first."""

        def batch_axis(two: Any, three: Any) -> int:
            sizes = list(zip(two.shape, three.shape, strict=True)) if isinstance(two, Tensor) else []
            if sizes.count((2, 3)) != 1:
                raise ValueError("For episodes to end alone, memory must give tensors that each have one batch axis.")
            return sizes.index((2, 3))

        assert self._setting.memory is not None
        return _each(batch_axis, self._setting.memory(2), self._setting.memory(3))


def _each(function: Callable[..., Any], *trees: Any) -> Any:
    return pytree.tree_map(lambda *leaves: None if leaves[0] is None else function(*leaves), *trees)


def _put(rows: Tensor, whole: Tensor, part: Tensor) -> Tensor:
    return whole.index_copy(0, rows.to(whole.device), part.to(whole.dtype))
