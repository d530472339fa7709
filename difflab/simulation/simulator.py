"""`dl.Simulator`: dynamics as a torch module whose call is one step."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor

from difflab.program.state import State, fields_of, flattened
from difflab.simulation import hooks, observation
from difflab.simulation.calls import as_call, is_intercepted
from difflab.simulation.dynamics import Dynamics, ObserveKind
from difflab.simulation.rollout import take_step
from difflab.torch_modes import check_tracer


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

    _staged_observe: ClassVar[object] = None  # the `observe` that runs the stages, in place of an outdated copy

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for name in ("forward", "__call__"):
            method = getattr(cls, name)
            if inspect.isfunction(method) and method is not _FORWARD and method.__code__ is not _CALL.__code__:
                setattr(cls, name, as_call(method))
        if hooks.is_marked(cls.observe) and hooks.overrides_after(cls, "build", "observe"):
            cls.observe = cls._staged_observe = _by_stages_or(cls.observe)  # type: ignore[method-assign,assignment]

    def observe(self, state: State) -> Tensor:
        """What a policy sees, (batch, observation_size): the step's `observation`, or else every float field."""
        check_tracer()
        if self._step_sizes(state).observation is None:
            return flattened([field for field in fields_of(state).values() if field.is_floating_point()])
        return observation.sense(self, state)

    @property
    def observation_size(self) -> int:
        size = self._step_sizes(None).observation if self._observe_kind(None) in ("stages", "copy") else None
        return self.observe(self.initial_state()).shape[1] if size is None else size

    @as_call
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return super().__call__(*arguments, **keywords)

    def forward(self, state: State, action: Tensor | None = None) -> State:
        """One step. `action` is (batch, action_size), and if omitted the `neutral_action`, or zero.

        If it is overridden or has hooks, `rollout` calls it for each step, which is far slower than the stages alone.
        """
        return take_step(self, state, action)

    def _observe_kind(self, state: State | None) -> ObserveKind:
        observe, has_stages = type(self).observe, self._step_sizes(state).observation is not None
        if "observe" in vars(self):
            return "torch"
        if observe is _OBSERVE:
            return "stages" if has_stages else "fields"
        if has_stages and observe is type(self)._staged_observe:
            return "stages"
        return "copy" if has_stages and hooks.is_marked(observe) else "torch"

    def _is_intercepted(self) -> bool:
        return is_intercepted(self, _FORWARD, _CALL)


_FORWARD, _CALL, _OBSERVE = Simulator.forward, Simulator.__call__, Simulator.observe


def _by_stages_or(inherited: Callable[[Any, State], Tensor]) -> Callable[[Any, State], Tensor]:
    """A copy of the observation in torch was not written for a later `build`, which may give another observation."""

    def observe(self: Simulator, state: State) -> Tensor:
        has_stages = self._step_sizes(state).observation is not None
        return observation.sense(self, state) if has_stages else inherited(self, state)

    return observe
