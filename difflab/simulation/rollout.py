"""`dl.rollout`, and the one step that a simulator's call takes: checks their arguments, and sends them on their way."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from difflab import arguments
from difflab.language import Quantity
from difflab.program.state import State, batch_of, make_state, recordable_state
from difflab.quantities import as_tensor, number
from difflab.runtime.divergence import check_finite
from difflab.simulation import calls, eager, opaque
from difflab.simulation.action_ranges import in_own_range, offer_range
from difflab.simulation.clipping import with_clipping
from difflab.simulation.dynamics import Dynamics
from difflab.simulation.job import ExecutorName, Job, Settings, Stepper
from difflab.simulation.loop import TimeLoop
from difflab.simulation.neutral_action import neutral_action_of
from difflab.simulation.remembering import remember
from difflab.simulation.routes import single_stepper, stepper_for
from difflab.simulation.step_inputs import derive_inputs
from difflab.simulation.trajectory import Trajectory
from difflab.torch_modes import is_traced, recordable

_PLAIN = Settings()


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
    executor: ExecutorName = "auto",
    until: Callable[[State], Tensor | bool] | None = None,
    clip: float | None = None,
    clip_to_median: float | None = None,
) -> Trajectory:
    """Advance `state` by `steps`, differentiably.

    Args:
        actions: Open loop, (steps, batch, action_size). With neither this nor `policy`, the first state's
            `neutral_action` is held, which by default is zero.
        policy: Closed loop, from (batch, observation_size) to (batch, action_size). It may return a tuple that starts
            with the action, and any memory. The rest is kept in the trajectory's `extras`.
        observe: A function of the state, to use instead of `sim.observe`.
        goal: (batch, k) or (steps, batch, k), appended to the observation.
        memory: A recurrent policy's first hidden state. The policy then takes it second and returns it second.
        parameters: Physical parameters for this rollout alone, each with a leading axis of 1 or the batch.
        every: Keep the first state, the one after every so many steps, and the last.
        checkpoint: Keep only every so many steps for the backward pass, and compute the rest again.
            None keeps all; "auto" keeps all of the last 512 MB, or on a GPU up to 8 GB.
        executor: "fused" runs many stages and steps in one launch, "stepped" launches each stage alone.
            "auto" is "fused".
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
    argument_count = 0  # of the simulator's call, if that is to take the steps
    if sim._is_intercepted():
        outer = calls.enclosing(sim)
        if outer is None:
            argument_count = calls.step_arguments(sim)
        else:
            parameters = {**(outer.parameters or {}), **(parameters or {})}
            executor = outer.executor if executor == "auto" else executor
    values = sim._values_for_run(parameters, batch)  # first, since `build` may rely on their checks
    shape = steps, batch, sim._step_sizes(state).action
    if argument_count == 1 and (actions is not None or policy is not None) and shape[2]:
        raise TypeError(f"{type(sim).__name__}.forward takes no action. Write forward(self, state, action=None).")
    offer_range(sim, policy)
    job = Job(
        sim=sim,
        state=recordable_state(state),
        steps=steps,
        values=values,
        settings=Settings(executor, *bounds) if torch.is_grad_enabled() else Settings(executor),
        every=every,
        checkpoint=checkpoint,
        actions=_open_loop(sim, actions, shape, state) if policy is None else None,
        policy=policy,
        goals=None if goal is None else _goals(sim, goal, steps, batch, state.clock),
        observe=observe,
        memory=memory,
        until=until,
        remembered=remember(sim, values, parameters),
    )
    if argument_count:
        return TimeLoop(job, _calling_stepper(job, calls.Enclosing(sim, parameters, executor), argument_count)).run()
    return opaque.run(job) if is_traced() else eager.run(job)


def take_step(sim: Dynamics, state: State, action: Tensor | None) -> State:
    """One step by the simulator's stages, with the parameters of any rollout that has called it."""
    sim._check_state(state)
    batch, clock, outer = batch_of(state), state.clock, calls.enclosing(sim)
    arguments.count("The number of substeps since clock 0", (clock + 1) * sim.substeps, least=0)
    values = sim._values_for_run(outer.parameters if outer else None, batch)
    settings = Settings(outer.executor) if outer else _PLAIN
    stepper: Stepper
    if is_traced():
        action_size, stepper = sim._step_sizes(state).action, opaque.OpaqueStepper(sim, values, settings)
    else:
        state, inputs = recordable_state(state), derive_inputs(sim, values, state)
        action_size, stepper = inputs.program.action_size, single_stepper(sim, inputs, state, settings)
    return make_state(stepper.step(state, _open_loop(sim, action, (batch, action_size), state)), clock + 1)


def bytes_per_step(sim: Dynamics, state: State, parameters: Mapping[str, Quantity] | None) -> int:
    """Of the history of the whole batch, which is a measure of a step's work."""
    inputs = derive_inputs(sim, sim._values_for_run(parameters, batch_of(state)), state)
    with torch.random.fork_rng(devices=[]):  # stages that draw random numbers get their key now
        return stepper_for(sim, inputs, state, _PLAIN).bytes_per_step


def _calling_stepper(job: Job, call: calls.Enclosing, argument_count: int) -> Stepper:
    """For a simulator with hooks or a `forward` of its own."""
    size = 1
    if not is_traced():  # a step of its own keeps about as much again as a step among many
        inputs = derive_inputs(job.sim, job.values, job.state)
        size = 2 * stepper_for(job.sim, inputs, job.state, Settings(call.executor)).bytes_per_step
    return with_clipping(calls.calling_stepper(call, argument_count, job.state, size), job.settings)


def _bound(name: str, given: float | None) -> float:
    if given is not None and not number(name, given) > 0:
        raise ValueError(f"{name} must be above 0, or None for no clipping, not {given}.")
    return math.inf if given is None else float(given)


def _open_loop(sim: Dynamics, actions: Tensor | None, shape: tuple[int, ...], state: State) -> Tensor:
    """`shape` has no axis of time for a single step."""
    example = sim._stored("_example")
    name, axes = ("actions", "steps, ") if len(shape) == 3 else ("action", "")
    if actions is None:
        return neutral_action_of(sim, state, shape[-1]).expand(shape)
    actions = in_own_range(sim, actions)
    if type(actions) is Tensor and actions.dtype == example.dtype and actions.device == example.device:
        actions = recordable(actions)
    else:
        actions = as_tensor(name, actions, example.dtype, example.device)
    is_whole = actions.shape == shape
    if not is_whole and actions.shape != (*shape[:-2], 1, shape[-1]):
        raise ValueError(f"{name} must have shape ({axes}batch, action_size) = {shape}, not {tuple(actions.shape)}.")
    check_finite("action", actions, state.clock)
    return actions if is_whole else actions.expand(shape)


def _goals(sim: Dynamics, goal: Tensor, steps: int, batch: int, clock: int) -> Tensor:
    goal = as_tensor("goal", goal, sim.dtype, sim.device)
    if goal.shape[:-1] not in ((batch,), (steps, batch)):
        raise ValueError(f"goal must have shape ({batch}, k) or ({steps}, {batch}, k), not {tuple(goal.shape)}.")
    goal = goal.expand(steps, batch, goal.shape[-1])
    check_finite("goal", goal, clock)
    return goal
