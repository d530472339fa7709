"""`dl.Simulator`: dynamics as a torch module whose call is one step."""

import inspect
from typing import Any

from torch import Tensor

from difflab.quantities import as_tensor
from difflab.simulation import stepping
from difflab.simulation.calls import as_call, is_intercepted
from difflab.simulation.dynamics import Dynamics, sizes
from difflab.simulation.rollout import rollout
from difflab.simulation.state import State


class Simulator(Dynamics):
    """Physics as a list of stages, with batching, fusion, checkpointing and gradients added.

    Args:
        state: The default value of each field, for one environment. An integer tensor makes an integer field.
        stages: What one substep runs, as for `Step`. It may be empty in a subclass that has a `build` hook.
        scratch: As for `Step`. An integer tensor in place of a shape makes an integer field of its shape.
        parameters: Constants or `nn.Parameter`s, which become attributes. Stages read them as `p.name`.
        options: Python constants for `ti.static`, also read as `p.name`. Each new value compiles again.
        action_size: The length of `p.action`.
        dt: The length of a whole step.
        substeps: How many times a step runs the stages, each with `p.dt = dt / substeps` and the same action.
        limit: A state value of this magnitude counts as a blow-up, and raises `SimulationError`.
        alarms: Integer scratch fields of shape (), each with a message. Setting one raises `SimulationError`.
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for name in ("forward", "__call__"):
            if inspect.isfunction(method := getattr(cls, name)) and method.__code__ is not _CALL.__code__:
                setattr(cls, name, as_call(method))

    observe = stepping.observe

    @property
    def observation_size(self) -> int:
        size = sizes(self, None).observation if stepping.is_observed_by_stages(self) else None
        return self.observe(self.initial_state()).shape[1] if size is None else size

    @as_call
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return super().__call__(*arguments, **keywords)

    @as_call
    def forward(self, state: State, action: Tensor | None = None) -> State:
        """One step. `action` is (batch, action_size), and zero if omitted.

        If it is overridden or has hooks, `rollout` calls it for each step, which is far slower than the stages alone.
        """
        actions = None if action is None else as_tensor("action", action, self.dtype, self.device).unsqueeze(0)
        return rollout(self, state, 1, actions=actions)[-1]

    def _is_intercepted(self) -> bool:
        return is_intercepted(self, _FORWARD, _CALL)


_FORWARD, _CALL = Simulator.forward, Simulator.__call__
