"""The executor of a rollout under `torch.compile` or `torch.func`."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from difflab.simulation.dynamics import Dynamics
from difflab.simulation.executors.executors import Executor
from difflab.simulation.physical import Resolved
from difflab.simulation.state import State, fields_of, make_state
from difflab.torch_ops.compiling import opaquely


class OpaqueExecutor(Executor):
    """Each launch is an eager `rollout` with these `options`. It takes in a built-in `policy`, if given one."""

    bytes_per_step, longest_launch = 1, sys.maxsize

    def __init__(
        self,
        rollout: Any,
        sim: Dynamics,
        values: Mapping[str, Tensor],
        policy: nn.Module | None,
        options: tuple[Any, Any],
    ) -> None:
        self._rollout = rollout
        self._sim, self._values, self._policy, self._options = sim, values, policy, options

    def advance(self, state: State, actions: Tensor, every: int) -> dict[str, Tensor]:
        fields, policy = fields_of(state), self._policy
        examples = {name: field.new_empty(len(actions) // every, *field.shape) for name, field in fields.items()}
        if policy is not None:
            examples["actions"] = actions.new_empty(*actions.shape[:2], self._sim._step_sizes(state).action)
        inputs = [actions, *fields.values(), *self._values.values(), *(() if policy is None else policy.parameters())]
        constants = self._rollout, self._sim, tuple(fields), policy, *self._options
        results = opaquely(_eager, constants, inputs, list(examples.values()), (state.clock, every))
        return dict(zip(examples, results, strict=True))


def _eager(
    rollout: Any,
    sim: Dynamics,
    names: Sequence[str],
    policy: Any,
    checkpoint: Any,
    executor: Any,
    inputs: Sequence[Tensor],
    integers: Sequence[int],
) -> list[Tensor]:
    given, rest, (clock, every) = inputs[0], iter(inputs[1:]), integers
    state = make_state({name: next(rest) for name in names}, clock)
    keywords = {"every": every, "checkpoint": checkpoint, "executor": executor}
    keywords["parameters"] = Resolved({name: next(rest) for name in sim._parameter_names})
    if policy is None:
        path = rollout(sim, state, len(given), actions=given, **keywords)
        return [getattr(path, name)[1:] for name in fields_of(state)]
    weights = {f"policy.{name}": next(rest) for name, _ in policy.named_parameters()}
    keywords["goal"] = given if given.shape[2] else None
    path = torch.func.functional_call(_Closed(policy), weights, (rollout, sim, state, len(given)), keywords)
    return [*(getattr(path, name)[1:] for name in fields_of(state)), path.actions]


class _Closed(nn.Module):
    """Lets `functional_call` swap a policy's weights around a rollout."""

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, rollout: Any, *arguments: Any, **keywords: Any) -> Any:
        return rollout(*arguments, policy=self.policy, **keywords)
