"""Whether calling a module does more than its own `forward`, and a rollout that calls such a simulator at each step."""

import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from difflab import torch_internals
from difflab.language import Quantity
from difflab.program.state import STARTED, State, batch_of, fields_of
from difflab.simulation.ages import rows_of
from difflab.simulation.dynamics import Dynamics
from difflab.simulation.job import ExecutorName, Fields, Stepper
from difflab.simulation.staggered import StaggeredStepper
from difflab.torch_modes import check_tracer

Method = Callable[..., Any]


def is_intercepted(module: nn.Module, forward: Method, call: Method = nn.Module.__call__) -> bool:
    """Whether it has another `forward` or `__call__` than these, a hook, or a global forward hook."""
    return bool(
        type(module).forward is not forward
        or type(module).__call__ is not call
        or "forward" in vars(module)
        or torch_internals.has_forward_hooks(module)
        or torch_internals.has_backward_hooks(module)
    )


@dataclasses.dataclass(frozen=True)
class Enclosing:
    """A call of a simulator that is under way, and what the rollout that made it was given."""

    sim: Dynamics
    parameters: Mapping[str, Quantity] | None = None
    executor: ExecutorName = "auto"

    def run(self, function: Method, *arguments: Any, **keywords: Any) -> Any:
        outer = _thread.calls
        try:
            _thread.calls = (self, *outer)
            return function(*arguments, **keywords)
        finally:
            _thread.calls = outer


class _Thread(threading.local):  # which torch.compile can trace, unlike a context variable
    def __init__(self) -> None:
        self.calls: tuple[Enclosing, ...] = ()


_thread = _Thread()


def enclosing(sim: Dynamics) -> Enclosing | None:
    for call in _thread.calls:
        if call.sim is sim:
            return call
    return None


def as_call(method: Method) -> Method:
    """For `forward` and `__call__`: a rollout that starts inside one runs the stages, and does not call it again."""

    @functools.wraps(method)
    def call(self: Dynamics, *arguments: Any, **keywords: Any) -> Any:
        check_tracer()
        if self._is_intercepted() and enclosing(self) is None:
            return Enclosing(self).run(method, self, *arguments, **keywords)
        return method(self, *arguments, **keywords)

    return call


@torch_internals.constant_when_compiled
def step_arguments(sim: Dynamics) -> int:
    """How many of (state, action) its call takes. 0 if it needs others, and so is something else than a step."""
    for count in (2, 1):
        try:
            for method in (sim.__call__, sim.forward):
                inspect.signature(method).bind(*[None] * count)
        except TypeError:
            continue
        return count
    return 0


def calling_stepper(call: Enclosing, argument_count: int, state: State, bytes_per_step: int) -> Stepper:
    """A simulator's own `forward` may read the clock, so it is called once for each age."""
    whole = _CallingStepper(call, argument_count, bytes_per_step)
    if not hasattr(state, STARTED):
        return whole
    values = call.sim._overridden(call.parameters, batch_of(state))
    given = {name: values[name] for name in call.parameters or ()}

    def apart(_: State, rows: Tensor) -> Stepper:
        return dataclasses.replace(whole, call=dataclasses.replace(call, parameters=rows_of(given, rows)))

    return StaggeredStepper(whole, apart, must_split=True)


@dataclasses.dataclass(frozen=True)
class _CallingStepper(Stepper):
    """Calls the simulator for each step, so that its hooks and its own `forward` count."""

    call: Enclosing
    argument_count: int
    bytes_per_step: int
    calls_simulator = True

    def step(self, state: State, action: Tensor) -> Fields:
        sim = self.call.sim
        if torch.is_grad_enabled() and torch_internals.has_backward_hooks(sim):
            raise TypeError(
                f"This {type(sim).__name__} has a backward hook, which torch never calls for a State. "
                "Use register_hook on a field of the state, in a forward hook."
            )
        try:
            after = self.call.run(sim, *(state, action)[: self.argument_count])
            sim._check_state(after)
            if batch_of(after) != batch_of(state):
                raise ValueError(f"A step turned a batch of {batch_of(state)} into one of {batch_of(after)}.")
        except (TypeError, ValueError, AttributeError) as error:
            error.add_note(
                f"rollout calls this {type(sim).__name__} at each step, since it has hooks or its own forward. "
                "That must take (state, action) and return the next state; give any other method another name."
            )
            raise
        return fields_of(after)
