"""`dl.linearise`: the Jacobians of one step, from one backward pass over a batch of copies."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from difflab import arguments
from difflab.language import Quantity
from difflab.program.state import State, batch_of, fields_of, flattened
from difflab.quantities import as_tensor
from difflab.simulation.rollout import rollout
from difflab.simulation.simulator import Simulator
from difflab.torch_modes import recordable


def linearise(
    sim: Simulator, state: State, action: Tensor | None = None, *, parameters: Mapping[str, Quantity] | None = None
) -> tuple[Tensor, Tensor]:
    """A and B, such that one step turns small changes ds and da into A ds + B da.

    s is the state's float fields, flattened and in order. The results have no gradient themselves.

    Args:
        action: (batch, action_size). Zero if omitted.
        parameters: As for `rollout`.

    Returns:
        A, (batch, n, n), and B, (batch, n, action_size).
    """
    sim._check_state(state)
    batch, action_size = batch_of(state), sim._step_sizes(state).action
    floats = [name for name, field in fields_of(state).items() if field.is_floating_point()]
    size = sum(math.prod(getattr(state, name).shape[1:]) for name in floats)
    arguments.count(f"The size of the Jacobians of {batch} states of {size:,} values", batch * size * size, least=0)
    given = as_tensor("action", [[0.0] * action_size] if action is None else action, sim.dtype, sim.device)
    if given.shape not in ((batch, action_size), (1, action_size)):
        raise ValueError(
            f"action must have shape (batch, action_size) = {batch, action_size}, not {tuple(given.shape)}."
        )

    def copies(values: Tensor) -> Tensor:
        """Copy k of an environment gives row k of its Jacobians."""
        return recordable(values.detach()).repeat_interleave(size, dim=0)

    with torch.inference_mode(False), torch.enable_grad():
        fields = {name: copies(field).requires_grad_(name in floats) for name, field in fields_of(state).items()}
        actions = copies(given.expand(batch, -1)).requires_grad_()
        values = sim._overridden(parameters, batch)  # as given: the rollout checks them
        values = {name: recordable(values[name].detach()) for name in parameters or ()}
        values = {name: value if len(value) == 1 else copies(value) for name, value in values.items()}
        after = rollout(sim, state.replace(**fields), 1, actions=actions[None], parameters=values)[-1]
        diagonal = flattened([getattr(after, name) for name in floats]).view(batch, size, size).diagonal(dim1=1, dim2=2)
        *by_state, by_action = torch.autograd.grad(
            diagonal.sum(), [*(fields[name] for name in floats), actions], materialize_grads=True
        )
    return flattened(by_state).view(batch, size, size), by_action.reshape(batch, size, action_size)
