"""The one time loop, a segment at a time. `rollout.py` prepares it."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from difflab.errors import SimulationError
from difflab.program.program import OBSERVATION
from difflab.runtime import divergence
from difflab.simulation.executors.executors import Executor
from difflab.simulation.state import State, fields_of, make_state
from difflab.torch_internals import pytree
from difflab.torch_modes import full_precision, is_traced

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


@dataclasses.dataclass(frozen=True)
class Run:
    executor: Executor
    steps: int
    every: int
    given: Tensor  # what the executor takes at each step, unless `policy` runs between its launches
    policy: Callable[..., Any] | None
    observe: Callable[[State], Tensor]
    goals: tuple[Tensor, ...] | None
    until: Callable[[State], Tensor | bool] | None

    def segment(self, state: State, memory: Any, start: int, stop: int) -> Piece:
        piece = Piece(state, memory, [], [])
        if self.policy is not None:
            return self._in_turns(self.policy, piece, start, stop)
        for begin, end, stride in self._launches(start, stop):
            with full_precision(self.given.device):
                frames = self.executor.advance(piece.state, self.given[begin:end], stride)
            if "actions" in frames:
                piece.actions.append(frames.pop("actions"))
            if self._is_kept(end):
                piece.frames.append(frames)
            piece.state = make_state({name: kept[-1] for name, kept in frames.items()}, state.clock + end - start)
            if self._stops(piece, end):
                break
        return piece

    def _in_turns(self, policy: Callable[..., Any], piece: Piece, start: int, stop: int) -> Piece:
        """The policy and the simulator take turns."""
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

    def _launches(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Cut a segment so that each launch returns only kept frames, evenly spaced, or else only its last."""
        while start < stop:
            room = min(stop - start, self.executor.longest_launch)
            if start % self.every == 0 and room >= self.every and self.until is None:
                length, stride = room - room % self.every, self.every
            else:
                length = stride = min(room, self.every - start % self.every)
            yield start, start + length, stride
            start += length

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
        wanted = self.given.shape[1], self.given.shape[2]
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
