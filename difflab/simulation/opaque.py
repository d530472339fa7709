"""Runs a rollout under `torch.compile` or `torch.func`, whose tensors have no values that a launch could read.

The whole rollout is one op, with the time loop inside it. If the user's code runs between steps, each step is one.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from difflab.program.state import State, batch_of, fields_of, make_state
from difflab.runtime.divergence import check_finite
from difflab.simulation import eager
from difflab.simulation.dynamics import Dynamics
from difflab.simulation.job import Checkpoint, ExecutorName, Fields, Job, Settings, Stepper
from difflab.simulation.loop import TimeLoop
from difflab.simulation.physical import Resolved
from difflab.simulation.routes import stepper_for
from difflab.simulation.step_inputs import derive_inputs
from difflab.simulation.trajectory import Trajectory
from difflab.torch_ops.compiling import Batching, opaquely


def run(job: Job) -> Trajectory:
    calls_policy = job.policy is not None and not (job.has_plain_policy and job.has_built_in_policy)
    if calls_policy or job.until is not None or not job.steps:
        return TimeLoop(job, OpaqueStepper(job.sim, job.values, job.settings)).run()
    sim, fields, batch = job.sim, fields_of(job.state), batch_of(job.state)
    policy = job.policy if isinstance(job.policy, nn.Module) else None
    given = job.actions if policy is None else job.goals
    given = sim._example.new_empty(job.steps, batch, 0) if given is None else given
    clocks = job.kept_clocks(job.steps)
    examples = [field.new_empty(len(clocks), *field.shape) for field in fields.values()]
    inputs = [given, *fields.values(), *job.values.values()]
    if policy is not None:
        examples.append(given.new_empty(job.steps, batch, sim._step_sizes(job.state).action))
        inputs += policy.parameters()
    constants = sim, tuple(fields), policy, job.checkpoint, *job.settings[:3]
    batching = Batching((1, *[0] * len(fields)), len(job.values), result_axis=1)
    results = opaquely(_whole_rollout, constants, inputs, examples, (job.state.clock, job.every, 1), batching)
    actions = given if policy is None else results[-1]
    return Trajectory(dict(zip(fields, results, strict=False)), clocks, actions, None, (), job.remembered)


class OpaqueStepper(Stepper):
    bytes_per_step = 1

    def __init__(self, sim: Dynamics, values: Mapping[str, Tensor], settings: Settings) -> None:
        self._sim, self._values, self._settings = sim, values, settings

    def step(self, state: State, action: Tensor) -> Fields:
        fields = fields_of(state)
        examples = [field.new_empty(field.shape) for field in fields.values()]
        inputs = [action, *fields.values(), *self._values.values()]
        constants, batching = (
            (self._sim, tuple(fields), *self._settings[:3]),
            Batching((0,) * (1 + len(fields)), len(self._values), 0),
        )
        results = opaquely(_one_step, constants, inputs, examples, (state.clock, 1), batching)
        return dict(zip(fields, results, strict=True))


def _one_step(
    sim: Dynamics,
    names: Sequence[str],
    executor: ExecutorName,
    largest_norm: float,
    over_median: float,
    inputs: Sequence[Tensor],
    integers: Sequence[int],
) -> list[Tensor]:
    action, (clock, copies) = inputs[0], integers
    state, values = _state_and_values(sim, names, iter(inputs[1:]), clock)
    check_finite("action", action, clock)
    settings = Settings(executor, largest_norm, over_median, copies)
    stepper = stepper_for(sim, derive_inputs(sim, values, state, copies), state, settings)
    return list(stepper.step(state, action).values())


def _whole_rollout(
    sim: Dynamics,
    names: Sequence[str],
    policy: nn.Module | None,
    checkpoint: Checkpoint,
    executor: ExecutorName,
    largest_norm: float,
    over_median: float,
    inputs: Sequence[Tensor],
    integers: Sequence[int],
) -> list[Tensor]:
    given, rest, (clock, every, copies) = inputs[0], iter(inputs[1:]), integers
    state, values = _state_and_values(sim, names, rest, clock)
    check_finite("action" if policy is None else "goal", given, clock)
    settings = Settings(executor, largest_norm, over_median, copies)
    job = Job(sim, state, len(given), values, settings, every, checkpoint, given)
    if policy is None:
        path = eager.run(job)
        return [getattr(path, name) for name in names]
    job.actions, job.policy, job.goals = None, policy, given if given.shape[2] else None
    weights = {f"policy.{name}": next(rest) for name, _ in policy.named_parameters()}
    path = torch.func.functional_call(_ClosedLoop(policy), weights, (job,))
    return [*(getattr(path, name) for name in names), path.actions]


def _state_and_values(
    sim: Dynamics, names: Sequence[str], tensors: Iterator[Tensor], clock: int
) -> tuple[State, Mapping[str, Tensor]]:
    state = make_state({name: next(tensors) for name in names}, clock)
    return state, sim._values_for_run(Resolved({name: next(tensors) for name in sim._parameter_names}), batch_of(state))


class _ClosedLoop(nn.Module):
    """Lets `functional_call` swap a policy's weights around a run."""

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, job: Job) -> Trajectory:
        return eager.run(job)
