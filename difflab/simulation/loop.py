"""The one time loop: cuts a rollout into checkpoint segments, and those into launches, and joins what they give."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from difflab.program.control import StagedPolicy
from difflab.program.program import OBSERVATION
from difflab.program.state import State, batch_of, fields_of, make_state
from difflab.runtime.divergence import check_finite
from difflab.runtime.memory import budget_scale, check_memory, first_kept, segment_length
from difflab.simulation import sorting
from difflab.simulation.action_ranges import answer_in_range
from difflab.simulation.ages import observed
from difflab.simulation.job import Executor, Fields, Job, Stepper
from difflab.simulation.observation import observer_for
from difflab.simulation.trajectory import Trajectory
from difflab.torch_internals import pytree
from difflab.torch_modes import is_traced
from difflab.torch_ops.checkpoint import recomputed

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
    frames: list[Fields]
    actions: list[Tensor]
    extras: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)  # of each step
    is_last: bool = False  # `until` has stopped the run


class TimeLoop:
    """Runs a job launch by launch if it can, and else step by step."""

    def __init__(self, job: Job, stepper: Stepper) -> None:
        self._job, self._stepper = job, stepper
        self._weights = stepper.policy_weights if isinstance(stepper, Executor) else None
        self._policy = job.policy if self._weights is None else None  # which is called before each step
        self._executor = stepper if isinstance(stepper, Executor) and self._policy is None else None
        self._batch = batch_of(job.state)
        given = job.actions if self._weights is None else job.goals
        self._given = job.sim._example.new_empty(job.steps, self._batch, 0) if given is None else given
        sources = itertools.chain(fields_of(job.state).values(), [self._given], job.values.values())
        self._is_recorded = torch.is_grad_enabled() and (
            job.policy is not None or any(s.requires_grad for s in sources)
        )
        if self._policy is not None:
            self._observe = _observer(job)
            self._goals = None if job.goals is None else job.goals.unbind()
            self._action_size = job.sim._step_sizes(job.state).action
        elif self._executor is None:
            self._actions = self._given.unbind()

    def run(self, orders: sorting.Orders | None = None) -> Trajectory:
        job, state = self._job, self._job.state
        fields = sorting.sorted_by(orders, fields_of(state)) if orders else fields_of(state)
        state = make_state(fields, state.clock, job.remembered)
        first = {name: field.unsqueeze(0) for name, field in fields.items()}
        pieces = [Piece(state, job.memory, [first], [])]
        for start, stop, is_recomputed in self._segments():
            last = pieces[-1]
            segment = functools.partial(self._segment, last.state, last.memory, start, stop)
            pieces.append(self._checkpointed(segment, last) if is_recomputed else segment())
            if pieces[-1].is_last:
                break
        frames = {name: torch.cat([kept[name] for piece in pieces for kept in piece.frames]) for name in first}
        steps = pieces[-1].state.clock - state.clock
        return Trajectory(
            sorting.restored(orders, frames) if orders else frames,
            job.kept_clocks(steps),
            self._joined_actions(pieces, steps),
            pieces[-1].memory,
            _stacked([one for piece in pieces for one in piece.extras]),
            job.remembered,
        )

    def _joined_actions(self, pieces: Sequence[Piece], steps: int) -> Tensor:
        job, taken = self._job, [actions for piece in pieces for actions in piece.actions]
        if job.actions is not None:
            return job.actions if steps == job.steps else job.actions[:steps]
        if not taken:
            return self._given.new_empty(0, self._batch, job.sim._step_sizes(job.state).action)
        return torch.cat(taken) if len(taken) > 1 else taken[0]

    def _segments(self) -> list[tuple[int, int, bool]]:
        """Where each starts and stops, and whether the backward pass computes it again."""
        job, fields, bytes_per_step = self._job, fields_of(self._job.state).values(), self._stepper.bytes_per_step
        if is_traced():  # each step is an op, which keeps only its inputs
            return [(0, job.steps, False)]
        state_bytes = sum(field.nbytes for field in fields)
        scale = budget_scale(self._given.device)
        length = segment_length(job.checkpoint, job.steps, bytes_per_step, state_bytes, scale)
        check_memory(job.steps, job.every, length, bytes_per_step * self._is_recorded, state_bytes, self._given.device)
        kept = 0 if length is None else first_kept(job.checkpoint, job.steps, bytes_per_step, scale)
        first = int(self._policy is not None and kept > 0)  # that call may give a built-in policy its range
        bounds = itertools.pairwise([*range(first), *range(first, kept, length or 1), kept, job.steps])
        return [(start, stop, first <= start < kept and torch.is_grad_enabled()) for start, stop in bounds]

    def _checkpointed(self, segment: Callable[[], Piece], last: Piece) -> Piece:
        job, calls_simulator = self._job, self._stepper.calls_simulator
        used = [last.state, last.memory, self._given, job.goals, job.values, self._weights]
        inputs = [leaf for leaf in pytree.tree_leaves(used) if isinstance(leaf, Tensor)]
        called = self._policy, job.observe, job.sim if calls_simulator else None
        modules = [function for function in called if isinstance(function, nn.Module)]
        if self._policy is not None:
            segment = _repeatable(segment, _actions_of, _POLICY_CHANGED)
        if calls_simulator:
            segment = _repeatable(segment, _end_of, _STEP_CHANGED)
        return recomputed(segment, inputs, modules)

    def _segment(self, state: State, memory: Any, start: int, stop: int) -> Piece:
        piece = Piece(state, memory, [], [])
        if self._executor is None:
            self._step_by_step(piece, start, stop)
        else:
            self._launch_by_launch(self._executor, piece, start, stop)
        return piece

    def _launch_by_launch(self, executor: Executor, piece: Piece, step: int, stop: int) -> None:
        while step < stop and not piece.is_last:
            length, stride = self._next_launch(executor, piece.state, step, stop)
            given = self._given if length == self._job.steps else self._given[step : step + length]
            frames = executor.advance(piece.state, given, stride)
            if not frames:
                continue
            if "actions" in frames:
                piece.actions.append(frames.pop("actions"))
            taken = stride * len(next(iter(frames.values())))
            step += taken
            last = {name: kept[-1] for name, kept in frames.items()}
            piece.state = make_state(last, piece.state.clock + taken, self._job.remembered)
            if self._is_kept(step):
                piece.frames.append(frames)
                piece.is_last = self._should_stop(piece.state)

    def _next_launch(self, executor: Executor, state: State, start: int, stop: int) -> tuple[int, int]:
        """Its length and the steps between its frames, which are all kept ones, or else only its last."""
        every, most = self._job.every, min(stop - start, executor.longest_launch(state, self._is_recorded))
        if start % every == 0 and most >= every and (self._job.until is None or executor.holds_until):
            return most - most % every, every
        length = min(most, every - start % every)
        return length, length

    def _step_by_step(self, piece: Piece, start: int, stop: int) -> None:
        actions, kept, seen = [], [], None
        for step in range(start, stop):
            if self._policy is None:
                action = self._actions[step]
            else:
                action = self._act(self._policy, self._observe(piece.state) if seen is None else seen, piece, step)
                actions.append(action)
            fields = self._stepper.step(piece.state, action)
            seen = fields.pop(OBSERVATION, None)
            piece.state = make_state(fields, piece.state.clock + 1, self._job.remembered)
            if self._is_kept(step + 1):
                kept.append(fields)
                piece.is_last = self._should_stop(piece.state)
            if piece.is_last:
                break
        if actions:
            piece.actions.append(torch.stack(actions))
        if kept:
            piece.frames.append({name: torch.stack([fields[name] for fields in kept]) for name in kept[0]})

    def _is_kept(self, step: int) -> bool:
        return step % self._job.every == 0 or step == self._job.steps

    def _should_stop(self, state: State) -> bool:
        if self._job.until is None:
            return False
        with torch.no_grad():
            answer = self._job.until(state)
        try:
            return bool(torch.as_tensor(answer).any())
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"until= (or a task's ends_episode) must give booleans, not {answer!r}.") from error

    def _act(self, policy: Callable[..., Any], seen: Tensor, piece: Piece, step: int) -> Tensor:
        if self._goals is not None:
            if seen.dim() != 2:
                raise ValueError(
                    f"A goal joins a (batch, n) observation, not one of shape {tuple(seen.shape)}. Flatten it."
                )
            seen = torch.cat([seen, self._goals[step]], dim=1)
        arguments = (seen,) if piece.memory is None else (seen, piece.memory)
        answer = answer_in_range(self._job.sim, policy, *arguments)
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
        action = action.to(self._given)
        check_finite("action", action, piece.state.clock)
        return action


def _observer(job: Job) -> Callable[[State], Tensor]:
    if job.observe is not None:
        return functools.partial(observed, job.observe)
    own = job.policy._observer() if isinstance(job.policy, StagedPolicy) else None
    return own or observer_for(job.sim, job.state, job.values)


def _may_be_recurrent(policy: Callable[..., Any]) -> bool:
    """As `nn.GRU` is, whose hidden state defaults to None: it would silently start afresh at every step."""
    try:
        taken = inspect.signature(policy.forward if isinstance(policy, nn.Module) else policy).parameters.values()
    except ValueError:  # it is compiled, and does not say
        return False
    return any(p.default is None and p.kind is not p.KEYWORD_ONLY for p in list(taken)[1:2])


def _stacked(extras: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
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
    """A sum that comes out near zero still has the rounding of its terms, which threads add in any order."""
    return 100 * torch.finfo(values.dtype).eps * float(values.abs().max()) if values.numel() else 0.0


def _actions_of(piece: Piece) -> tuple[Tensor, Tensor]:
    actions = torch.cat([action.detach() for action in piece.actions])
    return actions[0], actions


def _end_of(piece: Piece) -> tuple[Tensor, Tensor]:
    end = torch.cat([field.detach().flatten().double() for field in fields_of(piece.state).values()])
    return end[:0], end
