"""The one time loop."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from difflab import arguments
from difflab.engine import calls, sorting, stepping
from difflab.engine.autograd.checkpoint import recomputed
from difflab.engine.autograd.modes import full_precision, is_traced
from difflab.engine.backend.torch_internals import pytree
from difflab.engine.dynamics import Dynamics, sizes
from difflab.engine.execution import divergence
from difflab.engine.execution.executors import Executor
from difflab.engine.execution.memory import check_memory, first_kept, segment_length
from difflab.engine.model.control import StagedPolicy
from difflab.engine.model.physical import Settled
from difflab.engine.model.program import OBSERVATION
from difflab.engine.model.quantities import as_tensor
from difflab.engine.model.state import State, batch_of, fields_of, make_state
from difflab.engine.model.trajectory import Trajectory
from difflab.engine.opaque_executor import OpaqueExecutor
from difflab.engine.policies.wiring import control_of, lookahead_for
from difflab.errors import SimulationError
from difflab.language import Quantity

_POLICY_CHANGED = (
    "The policy acted differently when a checkpointed segment was computed again. Keep its state "
    "in memory= or in buffers, leave its weights alone until after backward(), or pass checkpoint=None."
)
_STEP_CHANGED = (
    "The simulator's forward or hooks acted differently when a checkpointed segment was computed again. Keep what "
    "they remember in the state or in buffers, leave them in place until after backward(), or pass checkpoint=None."
)


def rollout(
    sim: Dynamics,
    state: State,
    steps: int,
    *,
    actions: Tensor | None = None,
    policy: Callable[..., Any] | None = None,
    observe: Callable[[State], Tensor] | None = None,
    goal: Tensor | None = None,
    memory: Any = None,
    parameters: Mapping[str, Quantity] | None = None,
    every: int = 1,
    checkpoint: int | Literal["auto"] | None = "auto",
    executor: stepping.ExecutorName = "auto",
) -> Trajectory:
    """Advance `state` by `steps`, differentiably.

    Args:
        actions: Open loop, (steps, batch, action_size). Zero if neither this nor `policy` is given.
        policy: Closed loop, from (batch, observation_size) to (batch, action_size).
        observe: A function of the state, to use instead of `sim.observe`.
        goal: (batch, k) or (steps, batch, k), appended to the observation.
        memory: A recurrent policy's first hidden state. The policy then takes it second and returns it second.
        parameters: Physical parameters for this rollout alone, each with a leading axis of 1 or the batch.
        every: Keep the first state, the one after every so many steps, and the last.
        checkpoint: Keep only every so many steps for the backward pass, and compute the rest again.
            None keeps all; "auto" keeps all of the last 512 MB.
        executor: "fused" runs many stages and steps in one launch, "stepped" launches each; "auto" picks.

    Raises:
        SimulationError: The state, an action or a parameter is NaN, or the state has blown up.
    """
    sim._check_state(state)
    steps, every, batch = arguments.count("steps", steps, least=0), arguments.count("every", every), batch_of(state)
    arguments.count("The number of substeps since clock 0", (state.clock + steps) * sim.substeps, least=0)
    arguments.one_of("executor", executor, ["auto", "fused", "stepped"])
    if policy is not None and actions is not None:
        raise ValueError("Give actions (open loop) or a policy (closed loop), not both.")
    for name, given in (("observe", observe), ("goal", goal), ("memory", memory)):
        if policy is None and given is not None:
            raise ValueError(f"{name} is only used by a policy. Give one, or leave {name} out.")
    argument_count = 0  # of the simulator's call, if that is to take the steps
    if sim._is_intercepted() and not isinstance(parameters, Settled):
        if (outer := calls.enclosing(sim)) is None:
            argument_count = calls.step_arguments(sim)
        else:
            parameters = {**(outer.parameters or {}), **(parameters or {})}
            executor = outer.executor if executor == "auto" else executor
    if argument_count == 1 and (actions is not None or policy is not None) and sizes(sim, state).action:
        raise TypeError(f"{type(sim).__name__}.forward takes no action. Write forward(self, state, action=None).")
    state = stepping.recordable_state(state)
    values = sim._values_for_run(parameters, batch)
    goals = None if goal is None else _goals(sim, goal, steps, batch, state.clock)
    shape, control, is_closed = (steps, batch, sizes(sim, state).action), None, policy is not None
    staged = policy if observe is None and memory is None and not argument_count else None  # if it may become stages
    is_built_in = isinstance(staged, StagedPolicy) and staged._plain_layers() is not None
    stepper: Executor
    orders: sorting.Orders = {}
    if is_traced():
        staged = staged if is_built_in else None
        stepper = OpaqueExecutor(rollout, sim, values, cast(Any, staged), (checkpoint, executor))
        checkpoint = None
    else:
        staged = staged if is_built_in or not torch.is_autocast_enabled(sim.device.type) else None
        with full_precision(sim.device):
            goal_size = 0 if goals is None else goals.shape[2]
            plant = (
                stepping.plant_of(sim, state) if policy is not None and observe is None and not argument_count else None
            )
            control = None if staged is None or plant is None else control_of(staged, plant, goal_size)
            if not argument_count and (policy is None or control is not None):  # nobody sees the states on the way
                orders = sorting.orders_for(sim, state, steps)
            joined = control or (plant and lookahead_for(policy, plant))
            stepper = stepping.executor_for(sim, executor, state, values, joined, orders)
            staged = None if control is None else staged
    if argument_count:
        # A step of its own keeps about as much again as a step among many.
        call = calls.Enclosing(sim, parameters, executor)
        stepper = calls.CallingExecutor(call, argument_count, 2 * stepper.bytes_per_step)
    if staged is None:
        given = _open_loop(sim, actions, shape, state.clock)
    else:
        given, policy = sim._example.new_empty(steps, batch, 0) if goals is None else goals, None
    run = _Run(
        sim=sim,
        executor=stepper,
        steps=steps,
        every=every,
        given=given,
        policy=policy,
        observe=observe or _observer(sim, policy, state, values),
        goals=None if goals is None or policy is None else goals.unbind(),
    )
    state_bytes = sum(field.numel() * field.element_size() for field in fields_of(state).values())
    length = segment_length(checkpoint, steps, stepper.bytes_per_step, state_bytes)
    sources = [*fields_of(state).values(), given, *values.values()]
    is_recorded = torch.is_grad_enabled() and (is_closed or any(source.requires_grad for source in sources))
    if not is_traced():
        check_memory(steps, every, length, stepper.bytes_per_step * is_recorded, state_bytes, sim.device)

    state = make_state(sorting.sorted_by(orders, fields_of(state)), state.clock) if orders else state
    first = {name: field.unsqueeze(0) for name, field in fields_of(state).items()}
    pieces = [_Piece(state, memory, [first], [sim._example.new_empty(0, *shape[1:])])]
    kept = 0 if length is None else first_kept(checkpoint, steps, stepper.bytes_per_step)
    for start, stop in itertools.pairwise([*range(0, kept, length or 1), kept, steps]):
        last = pieces[-1]
        segment: Callable[[], _Piece] = functools.partial(run.segment, last.state, last.memory, start, stop)
        if start >= kept or not torch.is_grad_enabled():
            pieces.append(segment())
        else:
            used = [last.state, last.memory, given, goals, values, control and control.parameters]
            inputs = [leaf for leaf in pytree.tree_leaves(used) if isinstance(leaf, Tensor)]
            called = policy, observe, sim if argument_count else None
            modules = [function for function in called if isinstance(function, nn.Module)]
            if policy is not None:
                segment = _repeatable(segment, _actions_of, _POLICY_CHANGED)
            if argument_count:
                segment = _repeatable(segment, _end_of, _STEP_CHANGED)
            pieces.append(recomputed(segment, inputs, modules))

    frames = {name: torch.cat([kept[name] for piece in pieces for kept in piece.frames]) for name in first}
    taken = torch.cat([action for piece in pieces for action in piece.actions]) if is_closed else given
    clocks = [*range(state.clock, state.clock + steps, every), state.clock + steps]
    return Trajectory(sorting.restored(orders, frames), clocks, taken, pieces[-1].memory)


@dataclasses.dataclass
class _Piece:
    """Where a segment ended, and what it kept on the way."""

    state: State
    memory: Any
    frames: list[dict[str, Tensor]]
    actions: list[Tensor]


@dataclasses.dataclass(frozen=True)
class _Run:
    sim: Dynamics
    executor: Executor
    steps: int
    every: int
    given: Tensor  # what the executor takes at each step, unless `policy` runs between its launches
    policy: Callable[..., Any] | None
    observe: Callable[[State], Tensor]
    goals: tuple[Tensor, ...] | None

    def segment(self, state: State, memory: Any, start: int, stop: int) -> _Piece:
        piece = _Piece(state, memory, [], [])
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
        return piece

    def _in_turns(self, policy: Callable[..., Any], piece: _Piece, start: int, stop: int) -> _Piece:
        """The policy and the simulator take turns."""
        actions, kept, seen = [], [], None
        for step in range(start, stop):
            actions.append(self._act(policy, self.observe(piece.state) if seen is None else seen, piece, step))
            fields = self.executor.step(piece.state, actions[-1])
            seen = fields.pop(OBSERVATION, None)
            kept += [fields] if self._is_kept(step + 1) else []
            piece.state = make_state(fields, piece.state.clock + 1)
        piece.actions += [torch.stack(actions)] if actions else []
        piece.frames += [{name: torch.stack([fields[name] for fields in kept]) for name in kept[0]}] if kept else []
        return piece

    def _is_kept(self, step: int) -> bool:
        return step % self.every == 0 or step == self.steps

    def _launches(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Cut a segment so that each launch returns only kept frames, evenly spaced, or else only its last."""
        while start < stop:
            room = min(stop - start, self.executor.longest_launch)
            if start % self.every == 0 and room >= self.every:
                length, stride = room - room % self.every, self.every
            else:
                length = stride = min(room, self.every - start % self.every)
            yield start, start + length, stride
            start += length

    def _act(self, policy: Callable[..., Any], seen: Tensor, piece: _Piece, step: int) -> Tensor:
        if self.goals is not None:
            if seen.dim() != 2:
                raise ValueError(
                    f"A goal joins a (batch, n) observation, not one of shape {tuple(seen.shape)}. Flatten it."
                )
            seen = torch.cat([seen, self.goals[step]], dim=1)
        if piece.memory is None:
            action = policy(seen)
        else:
            answer = policy(seen, piece.memory)
            if not isinstance(answer, tuple | list) or len(answer) != 2:
                raise TypeError("With memory=, the policy must return (action, memory).")
            action, piece.memory = answer
        wanted = self.given.shape[1], self.given.shape[2]
        if not isinstance(action, Tensor):
            raise TypeError(
                f"The policy returned a {type(action).__name__}, not a tensor. A recurrent one needs memory=."
            )
        if action.shape != wanted:
            raise ValueError(
                f"The policy must return shape (batch, action_size) = {wanted}, not {tuple(action.shape)}."
            )
        action = action if action.dtype == self.given.dtype else action.to(self.given.dtype)
        _check_finite("action", action, piece.state.clock)
        return action


# What must repeat, and what must nearly: threads add up in any order, and chaos spreads that rounding.
_Outcome = Callable[[_Piece], tuple[Tensor, Tensor]]


def _repeatable(segment: Callable[[], _Piece], outcome: _Outcome, why: str) -> Callable[[], _Piece]:
    """`segment`, raising if a later call has another outcome than the first: its gradient would be of another run."""
    first: list[Tensor] = []

    def call() -> _Piece:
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


def _actions_of(piece: _Piece) -> tuple[Tensor, Tensor]:
    actions = torch.cat([action.detach() for action in piece.actions])
    return actions[0], actions


def _end_of(piece: _Piece) -> tuple[Tensor, Tensor]:
    end = torch.cat([field.detach().flatten().double() for field in fields_of(piece.state).values()])
    return end[:0], end


def _open_loop(sim: Dynamics, actions: Tensor | None, shape: tuple[int, int, int], clock: int) -> Tensor:
    if actions is None:
        return torch.zeros((), dtype=sim.dtype, device=sim.device).expand(shape)
    actions = as_tensor("actions", actions, sim.dtype, sim.device)
    if actions.shape not in (shape, (shape[0], 1, shape[2])):
        raise ValueError(f"actions must have shape (steps, batch, action_size) = {shape}, not {tuple(actions.shape)}.")
    _check_finite("action", actions, clock)
    return actions.expand(shape)


def _goals(sim: Dynamics, goal: Tensor, steps: int, batch: int, clock: int) -> Tensor:
    goal = as_tensor("goal", goal, sim.dtype, sim.device)
    if goal.shape[:-1] not in ((batch,), (steps, batch)):
        raise ValueError(f"goal must have shape ({batch}, k) or ({steps}, {batch}, k), not {tuple(goal.shape)}.")
    goal = goal.expand(steps, batch, goal.shape[-1])
    _check_finite("goal", goal, clock)
    return goal


def _observer(sim: Dynamics, policy: object, state: State, values: Mapping[str, Tensor]) -> Callable[[State], Tensor]:
    if isinstance(policy, StagedPolicy) and (own := policy._observer()) is not None:
        return own
    return sim.observe if policy is None else stepping.observer_for(sim, state, values)


def _check_finite(name: str, values: Tensor, clock: int) -> None:
    if not is_traced() and not divergence.is_finite(values):
        step, environment, _ = (~values.isfinite()).reshape(-1, *values.shape[-2:]).nonzero()[0].tolist()
        message = (
            f"The {name} at step {clock + step} is not finite in environment {environment}. "
            "Check what was passed in, or the policy and the learning rate that trained it."
        )
        raise SimulationError(message, clock + step, environment, name)
