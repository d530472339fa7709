"""Runs a rollout on real tensors: moves its policy and `until` into the launch where it can, and starts the loop."""

import functools

import torch
from torch import Tensor

from difflab.program.control import Control, Lookahead
from difflab.program.state import State, fields_of
from difflab.simulation import sorting
from difflab.simulation.dynamics import Dynamics
from difflab.simulation.job import Executor, Fields, Job, Settings
from difflab.simulation.loop import TimeLoop
from difflab.simulation.observation import plant_of
from difflab.simulation.policies.predicates import trace_predicate
from difflab.simulation.policies.wiring import control_of, lookahead_for
from difflab.simulation.routes import may_split_by_age, stepper_for
from difflab.simulation.step_inputs import StepInputs, derive_inputs
from difflab.simulation.trajectory import Trajectory
from difflab.torch_modes import full_precision


def run(job: Job) -> Trajectory:
    sim, state = job.sim, job.state
    goal_size = 0 if job.goals is None else job.goals.shape[2]
    may_trace = job.has_plain_policy and (not torch.is_autocast_enabled(sim.device.type) or job.has_built_in_policy)
    with full_precision(sim.device):
        inputs = derive_inputs(sim, job.values, state, job.settings.copies)
        extension = _policy_stages(job, inputs, goal_size, may_trace)
        calls_policy = job.policy is not None and not isinstance(extension, Control)
        until = None if job.until is None or calls_policy else trace_predicate(job.until, state)
        # The default observation goes element by element, as does whatever sees the states on the way.
        sees_order = job.until is not None or calls_policy or (job.policy is not None and inputs.step.sensors is None)
        orders = {} if sees_order else sorting.orders_for(sim, state, job.steps)
        if orders:
            inputs = inputs.rearranged(state, functools.partial(sorting.sorted_by, orders))
        take_steps = functools.partial(_take_steps, sim)
        stepper = stepper_for(sim, inputs, state, job.settings, extension, goal_size, until, take_steps)
    return TimeLoop(job, stepper).run(orders)


def _take_steps(sim: Dynamics, executor: Executor, state: State, actions: Tensor, every: int) -> Fields:
    """As `executor.advance`, in as many launches and checkpoints as its memory needs."""
    path = TimeLoop(Job(sim, state, len(actions), {}, Settings(), every, "auto", actions), executor).run()
    return {name: getattr(path, name)[1:] for name in fields_of(state)}


def _policy_stages(job: Job, inputs: StepInputs, goal_size: int, may_trace: bool) -> Control | Lookahead | None:
    """The whole policy, or else the observation that it is called with."""
    if job.policy is None or job.observe is not None:
        return None
    plant = plant_of(job.sim, job.state)
    if may_trace and not may_split_by_age(inputs, job.state):
        control = control_of(job.policy, plant, goal_size)
        if control is not None:
            return control
    return lookahead_for(job.policy, plant)
