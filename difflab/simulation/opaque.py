"""The executor of a rollout under `torch.compile` or `torch.func`."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from difflab.program.state import State, batch_of, fields_of, make_state
from difflab.simulation.dynamics import Dynamics
from difflab.simulation.executors.executors import Executor, ExecutorName, Settings
from difflab.simulation.loop import Checkpoint, Job, check_finite, run_eagerly
from difflab.simulation.physical import Resolved
from difflab.simulation.trajectory import Trajectory
from difflab.torch_ops.compiling import opaquely


class OpaqueExecutor(Executor):
    """Each launch is one op, inside which the steps run eagerly. It takes in a built-in `policy`, if given one."""

    bytes_per_step, longest_launch = 1, sys.maxsize

    def __init__(self, job: Job, policy: nn.Module | None) -> None:
        self._sim, self._values, self._policy = job.sim, job.values, policy
        self._options = job.checkpoint, job.settings.name, job.settings.largest_norm, job.settings.over_median

    def advance(self, state: State, actions: Tensor, every: int) -> dict[str, Tensor]:
        fields, policy = fields_of(state), self._policy
        examples = {name: field.new_empty(len(actions) // every, *field.shape) for name, field in fields.items()}
        if policy is not None:
            examples["actions"] = actions.new_empty(*actions.shape[:2], self._sim._step_sizes(state).action)
        inputs = [actions, *fields.values(), *self._values.values(), *(() if policy is None else policy.parameters())]
        constants = self._sim, tuple(fields), policy, *self._options
        results = opaquely(_eager, constants, inputs, list(examples.values()), (state.clock, every))
        return dict(zip(examples, results, strict=True))


def _eager(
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
    given, rest, (clock, every) = inputs[0], iter(inputs[1:]), integers
    state = make_state({name: next(rest) for name in names}, clock)
    values = sim._values_for_run(Resolved({name: next(rest) for name in sim._parameter_names}), batch_of(state))
    check_finite("action" if policy is None else "goal", given, clock)
    job = Job(sim, state, len(given), values, Settings(executor, largest_norm, over_median), every, checkpoint, given)
    if policy is None:
        path = run_eagerly(job)
        return [getattr(path, name)[1:] for name in names]
    job.actions, job.policy, job.goals = None, policy, given if given.shape[2] else None
    weights = {f"policy.{name}": next(rest) for name, _ in policy.named_parameters()}
    path = torch.func.functional_call(_Closed(policy), weights, (job,))
    return [*(getattr(path, name)[1:] for name in names), path.actions]


class _Closed(nn.Module):
    """Lets `functional_call` swap a policy's weights around a run."""

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, job: Job) -> Trajectory:
        return run_eagerly(job)
