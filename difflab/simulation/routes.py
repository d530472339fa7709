"""Chooses what takes a simulator's steps: launches of its stages, unless it has an `Operation` that serves."""

import functools
from collections.abc import Callable

from torch import Tensor

from difflab import torch_internals
from difflab.program.control import Control, Lookahead
from difflab.program.state import STARTED, State
from difflab.simulation.clipping import with_clipping
from difflab.simulation.dynamics import Dynamics
from difflab.simulation.job import Fields, Settings, Stepper
from difflab.simulation.operation_executor import OperationExecutor, has_tangents
from difflab.simulation.policies.predicates import TracedPredicate
from difflab.simulation.refining import RefiningExecutor
from difflab.simulation.stage_executor import Extension, StageExecutor
from difflab.simulation.staggered import StaggeredStepper
from difflab.simulation.step_inputs import StepInputs, Values


def stepper_for(
    sim: Dynamics,
    inputs: StepInputs,
    state: State,
    settings: Settings,
    extension: Extension | None = None,
    goal_size: int = 0,
    until: TracedPredicate | None = None,
    take_steps: Callable[[StageExecutor, State, Tensor, int], Fields] = StageExecutor.advance,
) -> Stepper:
    """Where it `may_split_by_age`, the `extension` must not be a policy, and `until` is left to the caller.

    `take_steps` runs the stages in place of one call of an operation.
    """

    def by_stages(arrays: Values, start: State, actions: Tensor, every: int) -> Fields:
        return take_steps(StageExecutor(sim, inputs.with_arrays(start, arrays), start, settings), start, actions, every)

    if isinstance(extension, Control | Lookahead | None):  # and not just an observation
        inputs.step.check_start(state)
    if may_split_by_age(inputs, state):
        together = StageExecutor(sim, inputs, state, Settings(settings.name, copies=settings.copies), extension)
        return with_clipping(StaggeredStepper(together, functools.partial(together.for_rows, sim)), settings)
    operation = inputs.step.operation
    if operation is not None:
        needs_stages = settings.name == "stepped" or settings.clipping != "none" or extension or STARTED in vars(state)
        if not needs_stages and (has_tangents(operation) or not torch_internals.is_in_forward_mode()):
            reals = sim.dt / sim.substeps, sim.limit
            own = OperationExecutor(operation, inputs.program, state, inputs.arrays, reals, by_stages)
            if own.longest_launch(state) > 0:
                return own
    plain = StageExecutor(sim, inputs, state, settings, extension, goal_size, until)
    return RefiningExecutor(sim, plain, inputs.step.finer_if) if inputs.step.finer_if else plain


def single_stepper(sim: Dynamics, inputs: StepInputs, state: State, settings: Settings) -> Stepper:
    """For a simulator's call. It is the last call's, if that can serve again."""
    kept = inputs.last_stepper
    if isinstance(kept, StageExecutor) and kept.serves(sim, state, settings):
        inputs.step.check_start(state)
        return kept
    stepper = stepper_for(sim, inputs, state, settings)
    inputs.last_stepper = stepper if isinstance(stepper, StageExecutor) and stepper.is_reusable else None
    return stepper


def may_split_by_age(inputs: StepInputs, state: State) -> bool:
    """Whether the environments differ in age, and a torch stage may ask for the time as one number."""
    if STARTED not in vars(state):
        return False
    sensors = inputs.step.sensors.sweeps if inputs.step.sensors else ()
    return inputs.program.has_torch_stages or any(sweep.stage.kind == "array" for sweep in sensors)
