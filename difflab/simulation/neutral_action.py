"""The action that a simulator takes when it is given none."""

from torch import Tensor

from difflab.program.state import State, batch_of
from difflab.quantities import as_tensor
from difflab.runtime.divergence import check_finite
from difflab.simulation.dynamics import Dynamics


def neutral_action_of(sim: Dynamics, state: State, action_size: int) -> Tensor:
    """(batch, action_size), with any gradient to the state. Its rows may share their memory."""
    shape = batch_of(state), action_size
    example: Tensor = sim._stored("_example")
    if not sim._has_hook("neutral_action"):
        return example.new_zeros(()).expand(shape)
    name = f"{type(sim).__name__}.neutral_action()"
    action = as_tensor(name, sim.neutral_action(state), example.dtype, example.device)
    if action.shape not in ((), shape[1:], (1, action_size), shape):
        raise ValueError(
            f"{name} must give a number, (action_size,) or (batch, action_size) = {shape}, not {tuple(action.shape)}."
        )
    action = action.clone().expand(shape)  # a trajectory keeps it, and it may be a view of the state
    check_finite("action", action, state.clock)
    return action
