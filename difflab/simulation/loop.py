"""The one time loop: cuts a rollout into checkpoint segments, and those into launches, and joins what they give."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from difflab.errors import SimulationError
from difflab.program.control import Control, StagedPolicy
from difflab.program.program import OBSERVATION
from difflab.program.state import State, batch_of, fields_of, make_state
from difflab.runtime import divergence
from difflab.runtime.memory import check_memory, first_kept, segment_length
from difflab.simulation import sorting, stepping
from difflab.simulation.ages import observed
from difflab.simulation.dynamics import Dynamics
from difflab.simulation.executors.executors import Executor, Settings
from difflab.simulation.policies.wiring import control_of, lookahead_for
from difflab.simulation.trajectory import Trajectory
from difflab.torch_internals import pytree
from difflab.torch_modes import full_precision, is_traced
from difflab.torch_ops.checkpoint import recomputed

Checkpoint = int | Literal["auto"] | None

_POLICY_CHANGED = (
    "The policy acted differently when a checkpointed segment was computed again. Keep its state "
    "in memory= or in buffers, leave its weights alone until after backward(), or pass checkpoint=None."
)
_STEP_CHANGED = (
    "The simulator's forward or hooks acted differently when a checkpointed segment was computed again. Keep what "
    "they remember in the state or in buffers, leave them in place until after backward(), or pass checkpoint=None."
)


@dataclasses.dataclass
class Piece:
    """Where a segment ended, and what it kept on the way."""

    state: State
    memory: Any
    frames: list[dict[str, Tensor]]
    actions: list[Tensor]
    extras: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)  # of each step
    is_last: bool = False  # `until` has stopped the run


@dataclasses.dataclass
class Job:
    """The arguments of a rollout, checked."""

    sim: Dynamics
    state: State
    steps: int
    values: Mapping[str, Tensor]
    settings: Settings
    every: int
    checkpoint: Checkpoint
    actions: Tensor | None  # (steps, batch, action_size), in an open loop
    policy: Callable[..., Any] | None = None
    goals: Tensor | None = None  # (steps, batch, k)
    observe: Callable[[State], Tensor] | None = None
    memory: Any = None
    until: Callable[[State], Tensor | bool] | None = None

    @property
    def may_hold_policy(self) -> bool:
        """Whether an executor may take the policy in."""
        return self.policy is not None and self.observe is None and self.memory is None

    @property
    def has_built_in_policy(self) -> bool:
        return isinstance(self.policy, StagedPolicy) and self.policy._plain_layers() is not None


def run_eagerly(job: Job) -> Trajectory:
    """With the simulator's stages, and the policy's too if it can be traced."""
    sim, state, policy = job.sim, job.state, job.policy
    control, joined, goal_size = None, None, 0 if job.goals is None else job.goals.shape[2]
    may_trace = job.may_hold_policy and (not torch.is_autocast_enabled("cpu") or job.has_built_in_policy)
    with full_precision(sim.device):
        if policy is not None and job.observe is None:
            plant = stepping.plant_of(sim, state)
            control = control_of(policy, plant, goal_size) if may_trace else None
            joined = control or lookahead_for(policy, plant)
        # The default observation goes element by element, as does whatever sees the states on the way.
        may_sort = policy is None or (control is not None and sim._assembled_step(state).sensors is not None)
        orders = sorting.orders_for(sim, state, job.steps) if may_sort and job.until is None else {}
        executor = stepping.executor_for(sim, state, job.values, job.settings, joined, goal_size, orders)
    return Run(job, executor, holds_policy=control is not None, control=control).trajectory(orders)


class Run:
    """A job and what takes its steps. That `calls_simulator` if its own `forward` or hooks must count."""

    def __init__(
        self,
        job: Job,
        executor: Executor,
        holds_policy: bool = False,
        control: Control | None = None,
        calls_simulator: bool = False,
    ) -> None:
        self.job, self.executor, self.steps, self.every, self.until = job, executor, job.steps, job.every, job.until
        self._control, self._calls_simulator = control, calls_simulator
        self.policy = None if holds_policy else job.policy  # which is called between launches
        self._batch, self._action_size = batch_of(job.state), job.sim._step_sizes(job.state).action
        given = job.goals if holds_policy else job.actions
        self.given = job.sim._example.new_empty(job.steps, self._batch, 0) if given is None else given
        if self.policy is not None:
            self.observe, self.goals = _observer(job), None if job.goals is None else job.goals.unbind()

    def trajectory(self, orders: sorting.Orders) -> Trajectory:
        job, state = self.job, self.job.state
        state = make_state(sorting.sorted_by(orders, fields_of(state)), state.clock) if orders else state
        first = {name: field.unsqueeze(0) for name, field in fields_of(state).items()}
        pieces = [Piece(state, job.memory, [first], [])]
        for start, stop, is_recomputed in self._segments():
            last = pieces[-1]
            segment = functools.partial(self.segment, last.state, last.memory, start, stop)
            pieces.append(self._checkpointed(segment, last) if is_recomputed else segment())
            if pieces[-1].is_last:
                break
        frames = {name: torch.cat([kept[name] for piece in pieces for kept in piece.frames]) for name in first}
        end, taken = pieces[-1].state.clock, [actions for piece in pieces for actions in piece.actions]
        if job.actions is not None:
            actions = job.actions if job.until is None else job.actions[: end - state.clock]
        elif taken:
            actions = torch.cat(taken) if len(taken) > 1 else taken[0]
        else:
            actions = self.given.new_empty(0, self._batch, self._action_size)
        extras = stacked([one for piece in pieces for one in piece.extras])
        clocks = [*range(state.clock, end, job.every), end]
        return Trajectory(sorting.restored(orders, frames), clocks, actions, pieces[-1].memory, extras)

    def _segments(self) -> list[tuple[int, int, bool]]:
        """Where each starts and stops, and whether the backward pass computes it again."""
        job, fields, bytes_per_step = self.job, fields_of(self.job.state).values(), self.executor.bytes_per_step
        state_bytes = sum(field.numel() * field.element_size() for field in fields)
        length = segment_length(job.checkpoint, job.steps, bytes_per_step, state_bytes)
        if not is_traced():
            sources = itertools.chain(fields, [self.given], job.values.values())
            is_recorded = torch.is_grad_enabled() and (job.policy is not None or any(s.requires_grad for s in sources))
            check_memory(job.steps, job.every, length, bytes_per_step * is_recorded, state_bytes, self.given.device)
        kept = 0 if length is None else first_kept(job.checkpoint, job.steps, bytes_per_step)
        bounds = itertools.pairwise([*range(0, kept, length or 1), kept, job.steps])
        return [(start, stop, start < kept and torch.is_grad_enabled()) for start, stop in bounds]

    def _checkpointed(self, segment: Callable[[], Piece], last: Piece) -> Piece:
        job, weights = self.job, self._control and self._control.parameters
        used = [last.state, last.memory, self.given, job.goals, job.values, weights]
        inputs = [leaf for leaf in pytree.tree_leaves(used) if isinstance(leaf, Tensor)]
        called = self.policy, job.observe, job.sim if self._calls_simulator else None
        modules = [function for function in called if isinstance(function, nn.Module)]
        return recomputed(repeatable(segment, self.policy is not None, self._calls_simulator), inputs, modules)

    def segment(self, state: State, memory: Any, start: int, stop: int) -> Piece:
        piece, step = Piece(state, memory, [], []), start
        if self.policy is not None:
            return self._with_called_policy(self.policy, piece, start, stop)
        while step < stop:
            length, stride = self._next_launch(step, stop)
            given = self.given if length == self.steps else self.given[step : step + length]
            with full_precision(given.device):
                frames = self.executor.advance(piece.state, given, stride)
            if "actions" in frames:
                piece.actions.append(frames.pop("actions"))
            step += stride * len(next(iter(frames.values())))
            if self._is_kept(step):
                piece.frames.append(frames)
            piece.state = make_state({name: kept[-1] for name, kept in frames.items()}, state.clock + step - start)
            if self._stops(piece, step):
                break
        return piece

    def _with_called_policy(self, policy: Callable[..., Any], piece: Piece, start: int, stop: int) -> Piece:
        """The policy and the simulator alternate."""
        actions, kept, seen = [], [], None
        for step in range(start, stop):
            actions.append(self._act(policy, self.observe(piece.state) if seen is None else seen, piece, step))
            fields = self.executor.step(piece.state, actions[-1])
            seen = fields.pop(OBSERVATION, None)
            kept += [fields] if self._is_kept(step + 1) else []
            piece.state = make_state(fields, piece.state.clock + 1)
            if self._stops(piece, step + 1):
                break
        piece.actions += [torch.stack(actions)] if actions else []
        piece.frames += [{name: torch.stack([fields[name] for fields in kept]) for name in kept[0]}] if kept else []
        return piece

    def _is_kept(self, step: int) -> bool:
        return step % self.every == 0 or step == self.steps

    def _stops(self, piece: Piece, step: int) -> bool:
        if self.until is not None and self._is_kept(step):
            with torch.no_grad():
                piece.is_last = bool(torch.as_tensor(self.until(piece.state)).any())
        return piece.is_last

    def _next_launch(self, start: int, stop: int) -> tuple[int, int]:
        """Its length and the steps between its frames, which are all kept ones, or else only its last."""
        most = min(stop - start, self.executor.longest_launch)
        if start % self.every == 0 and most >= self.every and (self.until is None or self.executor.stops_itself):
            return most - most % self.every, self.every
        length = min(most, self.every - start % self.every)
        return length, length

    def _act(self, policy: Callable[..., Any], seen: Tensor, piece: Piece, step: int) -> Tensor:
        if self.goals is not None:
            if seen.dim() != 2:
                raise ValueError(
                    f"A goal joins a (batch, n) observation, not one of shape {tuple(seen.shape)}. Flatten it."
                )
            seen = torch.cat([seen, self.goals[step]], dim=1)
        answer = policy(seen) if piece.memory is None else policy(seen, piece.memory)
        action, *extras = answer if isinstance(answer, tuple | list) and answer else [answer]
        if piece.memory is not None:
            if not extras:
                raise TypeError("With memory=, the policy must return (action, memory).")
            piece.memory = extras.pop(0)
        elif extras and not step and not is_traced() and _may_be_recurrent(policy):
            raise TypeError(
                "The policy returned a tuple, and takes a second argument. A recurrent one needs memory=. "
                "If that argument is no hidden state, pass `lambda seen: policy(seen)`."
            )
        piece.extras.append(tuple(extras))
        wanted = self._batch, self._action_size
        if not isinstance(action, Tensor):
            raise TypeError(
                f"The policy returned a {type(action).__name__}. Return a tensor, or a tuple that starts so."
            )
        if action.shape != wanted:
            raise ValueError(
                f"The policy must return shape (batch, action_size) = {wanted}, not {tuple(action.shape)}."
            )
        action = action.to(self.given)
        check_finite("action", action, piece.state.clock)
        return action


def _observer(job: Job) -> Callable[[State], Tensor]:
    if job.observe is not None:
        return functools.partial(observed, job.observe)
    own = job.policy._observer() if isinstance(job.policy, StagedPolicy) else None
    return own or stepping.observer_for(job.sim, job.state, job.values)


def _may_be_recurrent(policy: Callable[..., Any]) -> bool:
    """As `nn.GRU` is, whose hidden state defaults to None: it would silently start afresh at every step."""
    try:
        taken = inspect.signature(policy.forward if isinstance(policy, nn.Module) else policy).parameters.values()
    except ValueError:  # it is compiled, and does not say
        return False
    return any(p.default is None and p.kind is not p.KEYWORD_ONLY for p in list(taken)[1:2])


def stacked(extras: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
    """Tensors gain an axis of time. Anything else, such as a distribution, becomes a list."""
    if not any(extras):
        return ()
    try:
        found: tuple[Any, ...] = pytree.tree_map(
            lambda *steps: torch.stack(steps) if isinstance(steps[0], Tensor) else list(steps), *extras
        )
    except (ValueError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"The policy must return the same things, in the same shapes, at every step: {error}"
        ) from None
    return found


def repeatable(segment: Callable[[], Piece], has_policy: bool, is_called: bool) -> Callable[[], Piece]:
    """For a segment that is computed again. `is_called` if the simulator's own call takes the steps."""
    segment = _repeatable(segment, _actions_of, _POLICY_CHANGED) if has_policy else segment
    return _repeatable(segment, _end_of, _STEP_CHANGED) if is_called else segment


# What must repeat, and what must nearly: threads add up in any order, and chaos spreads that rounding.
_Outcome = Callable[[Piece], tuple[Tensor, Tensor]]


def _repeatable(segment: Callable[[], Piece], outcome: _Outcome, why: str) -> Callable[[], Piece]:
    """`segment`, raising if a later call has another outcome than the first: its gradient would be of another run."""
    first: list[Tensor] = []

    def call() -> Piece:
        piece = segment()
        exact, rough = outcome(piece)
        if not first:
            first.extend((exact, rough))
        elif (
            not torch.allclose(exact, first[0], atol=_rounding(exact))
            or (rough - first[1]).norm() > 1e-2 * first[1].norm()
        ):
            raise RuntimeError(why)
        return piece

    return call


def _rounding(values: Tensor) -> float:
    """A sum that comes out near zero still has the rounding of its terms, which a GPU adds in any order."""
    return 100 * torch.finfo(values.dtype).eps * float(values.abs().max()) if values.numel() else 0.0


def _actions_of(piece: Piece) -> tuple[Tensor, Tensor]:
    actions = torch.cat([action.detach() for action in piece.actions])
    return actions[0], actions


def _end_of(piece: Piece) -> tuple[Tensor, Tensor]:
    end = torch.cat([field.detach().flatten().double() for field in fields_of(piece.state).values()])
    return end[:0], end


def check_finite(name: str, values: Tensor, clock: int) -> None:
    if not is_traced() and not divergence.is_finite(values):
        step, environment, _ = (~values.isfinite()).reshape(-1, *values.shape[-2:]).nonzero()[0].tolist()
        message = (
            f"The {name} at step {clock + step} is not finite in environment {environment}. "
            "Check what was passed in, or the policy and the learning rate that trained it."
        )
        raise SimulationError(message, clock + step, environment, name)
