"""`dl.rollout`: checks its arguments, chooses what takes the steps, and runs `loop.py` over the segments."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from difflab import arguments
from difflab.language import Quantity
from difflab.program.control import StagedPolicy
from difflab.quantities import as_tensor, number
from difflab.runtime.memory import check_memory, first_kept, segment_length
from difflab.simulation import calls, sorting, stepping
from difflab.simulation.ages import observed
from difflab.simulation.dynamics import Dynamics
from difflab.simulation.executors.clipping import ClippingExecutor
from difflab.simulation.executors.executors import Executor
from difflab.simulation.executors.opaque_executor import OpaqueExecutor
from difflab.simulation.loop import Piece, Run, check_finite, repeatable, stacked
from difflab.simulation.physical import Resolved
from difflab.simulation.policies.wiring import control_of, lookahead_for
from difflab.simulation.state import State, batch_of, fields_of, make_state
from difflab.simulation.trajectory import Trajectory
from difflab.torch_internals import pytree
from difflab.torch_modes import full_precision, is_traced
from difflab.torch_ops.checkpoint import recomputed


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
    until: Callable[[State], Tensor | bool] | None = None,
    clip: float | None = None,
    clip_to_median: float | None = None,
) -> Trajectory:
    """Advance `state` by `steps`, differentiably.

    Args:
        actions: Open loop, (steps, batch, action_size). Zero if neither this nor `policy` is given.
        policy: Closed loop, from (batch, observation_size) to (batch, action_size). It may return a tuple that starts
            with the action, and any memory. The rest is kept in the trajectory's `extras`.
        observe: A function of the state, to use instead of `sim.observe`.
        goal: (batch, k) or (steps, batch, k), appended to the observation.
        memory: A recurrent policy's first hidden state. The policy then takes it second and returns it second.
        parameters: Physical parameters for this rollout alone, each with a leading axis of 1 or the batch.
        every: Keep the first state, the one after every so many steps, and the last.
        checkpoint: Keep only every so many steps for the backward pass, and compute the rest again.
            None keeps all; "auto" keeps all of the last 512 MB.
        executor: "fused" runs many stages and steps in one launch, "stepped" launches each; "auto" picks.
        until: Stop at the first kept state, after the start, for which this is true in any environment.
        clip: The largest norm of the gradient that a step passes back to one environment's state and action.
            Clipping biases the gradient.
        clip_to_median: The same, as a multiple of that norm's median over the batch at that step.

    Raises:
        SimulationError: The state, an action or a parameter is NaN, or the state has blown up.
    """
    if not isinstance(sim, Dynamics):
        found = (
            f"the class {sim.__name__}, and not one that it built"
            if isinstance(sim, type)
            else f"a {type(sim).__name__}"
        )
        raise TypeError(f"rollout takes a simulator, a state and a number of steps. The first is {found}.")
    sim._check_state(state)
    steps, every, batch = arguments.count("steps", steps, least=0), arguments.count("every", every), batch_of(state)
    arguments.count("The number of substeps since clock 0", (state.clock + steps) * sim.substeps, least=0)
    arguments.one_of("executor", executor, ["auto", "fused", "stepped"])
    if policy is not None and actions is not None:
        raise ValueError("Give actions (open loop) or a policy (closed loop), not both.")
    for name, given in (("observe", observe), ("goal", goal), ("memory", memory)):
        if policy is None and given is not None:
            raise ValueError(f"{name} is only used by a policy. Give one, or leave {name} out.")
    bounds = _bound("clip", clip), _bound("clip_to_median", clip_to_median)
    is_clipped = min(bounds) < math.inf and torch.is_grad_enabled()
    argument_count = 0  # of the simulator's call, if that is to take the steps
    if sim._is_intercepted() and not isinstance(parameters, Resolved):
        if (outer := calls.enclosing(sim)) is None:
            argument_count = calls.step_arguments(sim)
        else:
            parameters = {**(outer.parameters or {}), **(parameters or {})}
            executor = outer.executor if executor == "auto" else executor
    if argument_count == 1 and (actions is not None or policy is not None) and sim._step_sizes(state).action:
        raise TypeError(f"{type(sim).__name__}.forward takes no action. Write forward(self, state, action=None).")
    state = stepping.recordable_state(state)
    values = sim._values_for_run(parameters, batch)
    goals = None if goal is None else _goals(sim, goal, steps, batch, state.clock)
    shape, control, is_closed = (steps, batch, sim._step_sizes(state).action), None, policy is not None
    is_alone = observe is None and memory is None and not argument_count and not is_clipped
    staged = policy if is_alone else None  # if it may become stages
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
            # The default observation goes element by element, as does whatever sees the states on the way.
            may_sort = policy is None or (control is not None and sim._assembled_step(state).sensors is not None)
            if may_sort and not argument_count and until is None:
                orders = sorting.orders_for(sim, state, steps)
            joined = control or (plant and lookahead_for(policy, plant))
            stepper = stepping.executor_for(sim, executor, state, values, joined, orders)
            staged = None if control is None else staged
    if argument_count:
        # A step of its own keeps about as much again as a step among many.
        call = calls.Enclosing(sim, parameters, executor)
        stepper = calls.calling(call, argument_count, state, 2 * stepper.bytes_per_step)
    stepper = ClippingExecutor(stepper, *bounds) if is_clipped else stepper
    if staged is None:
        given = _open_loop(sim, actions, shape, state.clock)
    else:
        given, policy = sim._example.new_empty(steps, batch, 0) if goals is None else goals, None
    run = Run(
        executor=stepper,
        steps=steps,
        every=every,
        given=given,
        policy=policy,
        observe=_observer(sim, policy, observe, state, values),
        goals=None if goals is None or policy is None else goals.unbind(),
        until=until,
    )
    state_bytes = sum(field.numel() * field.element_size() for field in fields_of(state).values())
    length = segment_length(checkpoint, steps, stepper.bytes_per_step, state_bytes)
    sources = [*fields_of(state).values(), given, *values.values()]
    is_recorded = torch.is_grad_enabled() and (is_closed or any(source.requires_grad for source in sources))
    if not is_traced():
        check_memory(steps, every, length, stepper.bytes_per_step * is_recorded, state_bytes, sim.device)

    state = make_state(sorting.sorted_by(orders, fields_of(state)), state.clock) if orders else state
    first = {name: field.unsqueeze(0) for name, field in fields_of(state).items()}
    pieces = [Piece(state, memory, [first], [sim._example.new_empty(0, *shape[1:])])]
    kept = 0 if length is None else first_kept(checkpoint, steps, stepper.bytes_per_step)
    for start, stop in itertools.pairwise([*range(0, kept, length or 1), kept, steps]):
        if (last := pieces[-1]).is_last:
            break
        segment: Callable[[], Piece] = functools.partial(run.segment, last.state, last.memory, start, stop)
        if start >= kept or not torch.is_grad_enabled():
            pieces.append(segment())
        else:
            used = [last.state, last.memory, given, goals, values, control and control.parameters]
            inputs = [leaf for leaf in pytree.tree_leaves(used) if isinstance(leaf, Tensor)]
            called = policy, observe, sim if argument_count else None
            modules = [function for function in called if isinstance(function, nn.Module)]
            pieces.append(recomputed(repeatable(segment, policy is not None, argument_count > 0), inputs, modules))

    frames = {name: torch.cat([kept[name] for piece in pieces for kept in piece.frames]) for name in first}
    taken = torch.cat([action for piece in pieces for action in piece.actions]) if is_closed else given
    end = pieces[-1].state.clock
    taken = taken if until is None else taken[: end - state.clock]
    extras = stacked([one for piece in pieces for one in piece.extras])
    clocks = [*range(state.clock, end, every), end]
    return Trajectory(sorting.restored(orders, frames), clocks, taken, pieces[-1].memory, extras)


def _bound(name: str, given: float | None) -> float:
    if given is not None and not number(name, given) > 0:
        raise ValueError(f"{name} must be above 0, or None for no clipping, not {given}.")
    return math.inf if given is None else float(given)


def _open_loop(sim: Dynamics, actions: Tensor | None, shape: tuple[int, int, int], clock: int) -> Tensor:
    if actions is None:
        return torch.zeros((), dtype=sim.dtype, device=sim.device).expand(shape)
    actions = as_tensor("actions", actions, sim.dtype, sim.device)
    if actions.shape not in (shape, (shape[0], 1, shape[2])):
        raise ValueError(f"actions must have shape (steps, batch, action_size) = {shape}, not {tuple(actions.shape)}.")
    check_finite("action", actions, clock)
    return actions.expand(shape)


def _goals(sim: Dynamics, goal: Tensor, steps: int, batch: int, clock: int) -> Tensor:
    goal = as_tensor("goal", goal, sim.dtype, sim.device)
    if goal.shape[:-1] not in ((batch,), (steps, batch)):
        raise ValueError(f"goal must have shape ({batch}, k) or ({steps}, {batch}, k), not {tuple(goal.shape)}.")
    goal = goal.expand(steps, batch, goal.shape[-1])
    check_finite("goal", goal, clock)
    return goal


def _observer(
    sim: Dynamics, policy: object, observe: Callable[[State], Tensor] | None, state: State, values: Mapping[str, Tensor]
) -> Callable[[State], Tensor]:
    if observe is not None:
        return functools.partial(observed, observe)
    if isinstance(policy, StagedPolicy) and (own := policy._observer()) is not None:
        return own
    return sim.observe if policy is None else stepping.observer_for(sim, state, values)
