"""One solve of `ILQR`: a model about the run, Riccati's recursion, and a line search, in turn."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.controllers import ilqr_box
from difflab.controllers.ilqr_cost import Cost, Points
from difflab.interfaces import states
from difflab.interfaces.policies import neutral_action_of
from difflab.language import Quantity
from difflab.quantities import as_tensor

_LENGTHS = 1, 0.5, 0.25, 0.12, 0.06, 0.025, 0.01, 0.003  # of the step, which the line search tries as one batch
_LONG, _SHORT = 0.5, 0.1  # after a step of at least the first, the damping falls. After one below the second, it rises.
_LEAST_DAMPING, _MOST_DAMPING, _DAMPING_FACTOR = 1e-3, 1e8, 8  # below the least it is 0, and at the most a search ends

Parameters = Mapping[str, Tensor] | None


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `ILQR.solve` has found. Nothing in it has a gradient.

    Attributes:
        path: The states, and `path.actions`.
        gains: (horizon, batch, action_size, n). Where the state's float fields, flattened and in order, differ from
            the path's by ds, the action should change by `gains[t] @ ds`.
        cost: (batch,).
        is_converged: (batch,). If not, the iterations ran out, or no step would lower the cost, as at a kink.
        iterations: How many were taken.
    """

    path: dl.Trajectory
    gains: Tensor
    cost: Tensor
    is_converged: Tensor
    iterations: int


class Problem(NamedTuple):
    """As `ILQR` is given it."""

    sim: dl.Simulator
    horizon: int
    cost: Cost
    final_cost: Cost | None
    limits: Tensor  # (2, action_size)
    tolerance: float
    step: Callable[[dl.State, Tensor, Parameters], dl.State]
    linearise: Callable[[dl.State, Tensor, Parameters], tuple[Tensor, ...]]


class _Run(NamedTuple):
    """Time first, and then the batch."""

    fields: dict[str, Tensor]
    actions: Tensor
    costs: Tensor  # in float64, of each step and then of the end. They are infinite where it has diverged.

    def chosen(self, rows: Tensor) -> "_Run":
        fields = {name: field[:, rows] for name, field in self.fields.items()}
        return _Run(fields, self.actions[:, rows], self.costs[:, rows])

    def where(self, mask: Tensor, other: "_Run") -> "_Run":
        def merged(own: Tensor, theirs: Tensor) -> Tensor:
            return torch.where(mask.view(-1, *[1] * (own.dim() - 2)), own, theirs)

        fields = {name: merged(field, other.fields[name]) for name, field in self.fields.items()}
        return _Run(fields, merged(self.actions, other.actions), merged(self.costs, other.costs))


class _Model(NamedTuple):
    """About a run, in float64, for z = (1, ds, da)."""

    transitions: Tensor  # (horizon, batch, ...), from z to the next (1, ds)
    costs: Tensor  # L of each step, whose cost changes by z·L z / 2
    final: Tensor  # the same for the last (1, ds)
    space: states.TangentSpace  # at all the steps


class Search:
    """One solve."""

    def __init__(
        self, problem: Problem, state: dl.State, goal: Quantity | None, parameters: Mapping[str, Quantity] | None
    ) -> None:
        if isinstance(state, Tensor):
            raise TypeError(
                "ILQR needs a whole State, and no observation. In a rollout, add observe=lambda state: state."
            )
        self._problem, self._sim, self._horizon = problem, (sim := problem.sim), problem.horizon
        sim._check_state(state)
        self._start = {name: field.detach() for name, field in states.own_fields(state).items()}
        self._batch, self._ages = arguments.count("The batch", states.batch_of(state)), dl.age(state)
        values = sim._overridden(parameters, self._batch) if parameters else {}
        self._parameters = {name: values[name].detach() for name in parameters or ()}
        self._goals = None if goal is None else self._checked_goals(goal)
        self._neutral = neutral_action_of(sim, state, sim.action_size)
        self._low, self._high = problem.limits.to(sim.device, sim.dtype)

    def first_guess(self, actions: Quantity | None) -> _Run:
        sim, shape = self._sim, (self._horizon, self._batch, self._sim.action_size)
        given = as_tensor("actions", self._neutral.expand(shape) if actions is None else actions, sim.dtype, sim.device)
        if given.shape not in (shape, (shape[0], 1, shape[2])):
            raise ValueError(
                f"actions must have shape (horizon, batch, action_size) = {shape}, not {tuple(given.shape)}."
            )
        run = self._simulate(given.detach().expand(shape)[:, :, None], None, None)
        if not run.costs.isfinite().all():
            step, environment = (~run.costs.isfinite()).nonzero()[0].tolist()
            raise ValueError(
                f"The cost of the first guess is not finite at step {step} of the horizon, in environment "
                f"{environment}. Guard its roots and divisions, or give other actions."
            )
        return run

    def continued(self, plan: Plan) -> _Run | None:
        """The rest of an earlier plan, whose last action is held: with its feedback or without, whichever is better."""
        path = plan.path
        if len(path.actions) != self._horizon or _types(states.own_fields(path[0])) != _types(self._start):
            return None
        actions = torch.cat([path.actions[1:], path.actions[-1:]])[:, :, None].expand(-1, -1, 2, -1)
        gains = torch.cat([plan.gains[1:], torch.zeros_like(plan.gains[:1])])
        weights = gains.new_tensor([[1], [0]])
        along = self._flattened({name: getattr(path, name)[1:] for name in self._start})
        try:
            run, _ = self._best(self._simulate(actions, along, lambda t, offset: weights * (offset @ gains[t].mT)))
        except dl.SimulationError:  # the state itself is at fault, and a first guess will say how
            return None
        is_usable = run.costs.sum(0).isfinite()
        return run if is_usable.all() else run.where(is_usable, self.first_guess(None))

    def improve(self, run: _Run, most: int) -> Plan:
        """Improves a run, in at `most` so many iterations."""
        problem, precision = self._problem, torch.finfo(self._sim.dtype).eps
        damping, rounding = torch.zeros_like(run.costs[0]), (100 * precision) ** 2 * run.costs.abs().sum(0)
        is_converged, is_going = (torch.full_like(damping, value, dtype=torch.bool) for value in (False, True))
        gains = run.actions.new_zeros(*run.actions.shape, self._flattened(run.fields).shape[2])
        model, taken = None, 0
        while taken < most and is_going.any():
            model, taken = model or self._model(run), taken + 1
            changes, found, promised = self._backward(model, run, damping)
            gains = torch.where(is_going[:, None, None], found, gains)
            enough = max(problem.tolerance, precision) * run.costs.abs().sum(0) + rounding
            is_converged |= is_going & (promised * (1 + damping) <= enough)
            is_going &= ~is_converged
            if not is_going.any():
                break
            trial, length = self._line_search(run, changes * is_going[:, None], gains)
            is_better = is_going & (trial.costs.sum(0) < run.costs.sum(0))
            if is_better.any():
                run, model = trial.where(is_better, run), None
            damping = _adapted(damping, length * is_better)
            is_going &= damping < _MOST_DAMPING
        return Plan(self._trajectory(run), gains, run.costs.sum(0).to(self._sim.dtype), is_converged, taken)

    def _model(self, run: _Run) -> _Model:
        problem, sim, (steps, end) = self._problem, self._sim, self._points(run.fields, run.actions)
        assert steps.action is not None
        state, space = states.with_ages(steps.fields, steps.ages), states.TangentSpace(sim, steps.state)
        try:
            jacobians = problem.linearise(state, steps.action, steps.parameters or None)
        except dl.SimulationError as error:
            if error.environment is not None:
                step, error.environment = divmod(error.environment, self._batch)
                error.add_note(f"That is step {step} of the horizon, in environment {error.environment} of the batch.")
            raise
        count, n, m = len(steps.action), space.size, sim.action_size
        if [tuple(own.shape) for own in jacobians] != [(count, n, n), (count, n, m)]:
            found = " and ".join(str(tuple(own.shape)) for own in jacobians)
            raise ValueError(f"linearise must give A and B of shapes {count, n, n} and {count, n, m}, not {found}.")
        transitions = run.costs.new_zeros(count, 1 + n, 1 + n + m)
        transitions[:, 0, 0], transitions[:, 1:, 1:] = 1, torch.cat(list(jacobians), 2)
        costs, final = problem.cost.quadratic(sim, steps, space), transitions.new_zeros(self._batch, 1 + n, 1 + n)
        if problem.final_cost:
            final = problem.final_cost.quadratic(sim, end, states.TangentSpace(sim, end.state))
        by_step = self._horizon, self._batch
        return _Model(torch.unflatten(transitions, 0, by_step), torch.unflatten(costs, 0, by_step), final, space)

    def _backward(self, model: _Model, run: _Run, damping: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Riccati's recursion. The actions' changes, their gains, and the fall in cost that they promise."""
        value, laws, n = model.final, [], model.space.size
        lows, highs = (self._low - run.actions).double(), (self._high - run.actions).double()
        for F, L, low, high in reversed(list(zip(model.transitions, model.costs, lows, highs, strict=True))):
            Q = torch.baddbmm(L, F.mT, value @ F)
            laws.append(G := ilqr_box.feedback(Q, low, high, damping))
            value = G.mT @ Q @ G
        found = torch.stack(laws[::-1])[:, :, 1 + n :].to(self._sim.dtype).nan_to_num(0, 0, 0)
        gains = model.space.times_inverse(found[..., 1:].flatten(0, 1))
        return found[..., 0], torch.unflatten(gains, 0, found.shape[:2]), value[:, 0, 0].abs() / 2

    def _line_search(self, run: _Run, changes: Tensor, gains: Tensor) -> tuple[_Run, Tensor]:
        """Each environment's best trial, and the length of its step."""
        lengths, transposed = changes.new_tensor(_LENGTHS), gains.mT.unbind()
        actions = run.actions[:, :, None] + lengths[:, None] * changes[:, :, None]
        best, which = self._best(self._simulate(actions, self._flattened(run.fields), lambda t, ds: ds @ transposed[t]))
        return best, lengths[which]

    def _best(self, trials: _Run) -> tuple[_Run, Tensor]:
        totals = trials.costs.sum(0).view(self._batch, -1)
        which = totals.argmin(1)
        return trials.chosen(which + totals.shape[1] * torch.arange(self._batch, device=which.device)), which

    def _simulate(self, actions: Tensor, along: Tensor | None, correct: Callable[[int, Tensor], Tensor] | None) -> _Run:
        """Several trials of each environment, from actions (horizon, batch, trials, m), as one batch.

        Each action gains what `correct` makes of the step's number and the state's offset from `along`. A trial that
        diverges goes on from its start, with an infinite cost. Without `correct`, it raises.
        """
        trials = actions.shape[2]
        start = {name: field.repeat_interleave(trials, 0) for name, field in self._start.items()}
        state, parameters = states.with_ages(start, self._ages.repeat_interleave(trials)), self._spread(1, trials)
        floats = [name for name, field in start.items() if field.is_floating_point()]
        kept, taken, diverged = [state], [], set[int]()
        for t, action in enumerate(actions):
            if correct and along is not None:
                flat = states.flattened([getattr(state, name) for name in floats]).view(self._batch, trials, -1)
                action = action + correct(t, flat - along[t, :, None])
            action = action.clamp(self._low, self._high).flatten(0, 1)
            state = self._step(state, action, parameters or None, start if correct else None, diverged)
            kept.append(state)
            taken.append(action)
        fields = {name: torch.stack([getattr(state, name) for state in kept]) for name in start}
        run = _Run(fields, applied := torch.stack(taken), self._costs(fields, applied))
        run.costs[:, sorted(diverged)] = math.inf
        return run

    def _step(
        self,
        state: dl.State,
        action: Tensor,
        parameters: Parameters,
        start: Mapping[str, Tensor] | None,
        diverged: set[int],
    ) -> dl.State:
        replaced = set[int]()
        while True:
            try:
                return self._problem.step(state, action, parameters)
            except dl.SimulationError as error:
                if start is None or error.environment is None or error.environment in replaced:
                    raise
                replaced.add(row := error.environment)
            diverged.add(row)
            is_row = torch.arange(len(action), device=action.device) == row
            state = state.replace(**{name: states.chosen(is_row, start[name], getattr(state, name)) for name in start})
            action[row] = torch.zeros_like(self._low).clamp(self._low, self._high)

    def _costs(self, fields: Mapping[str, Tensor], actions: Tensor) -> Tensor:
        problem, (steps, end) = self._problem, self._points(fields, actions)
        running = problem.cost.values(steps).double().reshape(actions.shape[:2])
        final = problem.final_cost.values(end).double() if problem.final_cost else torch.zeros_like(running[0])
        return torch.cat([running, final[None]]).nan_to_num(math.inf, math.inf, math.inf)

    def _points(self, fields: Mapping[str, Tensor], actions: Tensor) -> tuple[Points, Points]:
        """Those before each step, and those after the last."""
        trials, steps = actions.shape[1] // self._batch, self._horizon
        ages = self._ages.repeat_interleave(trials) + torch.arange(steps + 1).to(self._ages)[:, None]
        goals = None if self._goals is None else self._goals.repeat_interleave(trials, 1)

        def at(times: slice, count: int, action: Tensor | None) -> Points:
            own = {name: field[times].flatten(0, 1) for name, field in fields.items()}
            goal = None if goals is None else goals[times].flatten(0, 1)
            return Points(own, ages[times].flatten(), self._spread(count, trials), action, goal)

        return at(slice(steps), steps, actions.flatten(0, 1)), at(slice(steps, None), 1, None)

    def _spread(self, steps: int, trials: int) -> dict[str, Tensor]:
        """The parameters, for so many steps of so many trials."""

        def spread(value: Tensor) -> Tensor:
            return value if len(value) == 1 else torch.cat([value.repeat_interleave(trials, 0)] * steps)

        return {name: spread(value) for name, value in self._parameters.items()}

    def _flattened(self, fields: Mapping[str, Tensor]) -> Tensor:
        """(time, batch, n)."""
        floats = [field for field in fields.values() if field.is_floating_point()]
        return torch.unflatten(states.flattened(field.flatten(0, 1) for field in floats), 0, floats[0].shape[:2])

    def _trajectory(self, run: _Run) -> dl.Trajectory:
        ages = self._ages.cpu() + torch.arange(self._horizon + 1, device="cpu")[:, None]
        clocks = ages.amax(1).tolist()
        fields = run.fields | states.age_fields(clocks, ages, self._sim.device)
        return dl.Trajectory(fields, clocks, run.actions, None, (), states.RunParameters(self._parameters))

    def _checked_goals(self, goal: Quantity) -> Tensor:
        frames, batch = self._horizon + 1, self._batch
        found = as_tensor("goal", goal, self._sim.dtype, self._sim.device).detach()
        if found.shape[:-1] not in ((batch,), (frames, batch)):
            raise ValueError(
                f"goal must have shape (batch, k) = ({batch}, k) or (horizon + 1, batch, k) = ({frames}, {batch}, k), "
                f"not {tuple(found.shape)}."
            )
        return found.expand(frames, batch, -1)


def _types(fields: Mapping[str, Tensor]) -> dict[str, object]:
    return {name: (field.shape, field.dtype, field.device) for name, field in fields.items()}


def _adapted(damping: Tensor, length: Tensor) -> Tensor:
    """After a step of this length, which is 0 if none was better."""
    lowered, raised = damping / _DAMPING_FACTOR, (damping * _DAMPING_FACTOR).clamp(min=_LEAST_DAMPING)
    lowered, raised = lowered * (lowered >= _LEAST_DAMPING), torch.where(length > 0, raised, raised * _DAMPING_FACTOR)
    return torch.where(length >= _LONG, lowered, torch.where(length < _SHORT, raised, damping))
