"""`dl.linearise`: the Jacobians of one step, in pieces, by whichever of forward and reverse mode is cheaper."""

import math
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from difflab import arguments
from difflab.language import Quantity
from difflab.program.blocks.solve import is_substitution
from difflab.program.state import State, batch_of, fields_of, flattened
from difflab.quantities import as_tensor
from difflab.simulation.rollout import bytes_per_step, rollout
from difflab.simulation.simulator import Simulator
from difflab.torch_internals import is_in_forward_mode
from difflab.torch_modes import is_traced, recordable

_PIECE_BYTES = 2**26  # of the histories of the copies that run at once
_ROW_OVER_COLUMN = 3  # in cost. A row needs a run of the step and its adjoint, and columns share one run.


def linearise(
    sim: Simulator,
    state: State,
    action: Tensor | None = None,
    *,
    parameters: Mapping[str, Quantity] | None = None,
    by_parameters: Sequence[str] = (),
) -> tuple[Tensor, ...]:
    """A and B, such that one step turns small changes ds and da into A ds + B da.

    s is the state's float fields, flattened and in order. The results have no gradient themselves.

    Args:
        action: (batch, action_size). Zero if omitted.
        parameters: As for `rollout`.
        by_parameters: The names of physical parameters, for each of which one more Jacobian follows.

    Returns:
        A, (batch, n, n), B, (batch, n, action_size), and for each of those parameters (batch, n, its size).
    """
    sim._check_state(state)
    batch, action_size = batch_of(state), sim._step_sizes(state).action
    given = as_tensor("action", [[0.0] * action_size] if action is None else action, sim.dtype, sim.device)
    if given.shape not in ((batch, action_size), (1, action_size)):
        raise ValueError(
            f"action must have shape (batch, action_size) = {batch, action_size}, not {tuple(given.shape)}."
        )
    values = sim._overridden(parameters, batch)  # as given: the rollout checks them
    by_parameters = [by_parameters] if isinstance(by_parameters, str) else by_parameters
    if len(set(by_parameters)) < len(by_parameters):
        raise ValueError(f"by_parameters names one twice: {list(by_parameters)}. Name each once.")
    for name in by_parameters:
        arguments.one_of("float parameter", name, [name for name in values if values[name].is_floating_point()])
    with torch.inference_mode(False):
        values = {name: values[name] for name in (*(parameters or ()), *by_parameters)}
        actions = recordable(given.detach()).expand(batch, -1)
        point = _Point(sim, state, _detached(fields_of(state)), _detached(values), actions, by_parameters)
        return tuple(_jacobian(point).split([point.size, *point.widths[len(point.floats) :]], dim=2))


class _Point(NamedTuple):
    """Where the step is linearised."""

    sim: Simulator
    state: State
    fields: dict[str, Tensor]
    values: dict[str, Tensor]  # with a leading axis of 1 or the batch
    action: Tensor
    varied: Sequence[str]  # among the values

    @property
    def floats(self) -> list[str]:
        return [name for name, field in self.fields.items() if field.is_floating_point()]

    @property
    def inputs(self) -> list[Tensor]:
        """Those by which it is differentiated, for each environment."""
        values = (self.values[name].expand(len(self.action), *self.values[name].shape[1:]) for name in self.varied)
        return [*(self.fields[name] for name in self.floats), self.action, *values]

    @property
    def widths(self) -> list[int]:
        return [math.prod(tensor.shape[1:]) for tensor in self.inputs]

    @property
    def size(self) -> int:
        return sum(self.widths[: len(self.floats)])

    def of_environments(self, rows: Tensor) -> "_Point":
        values = {name: value if len(value) == 1 else value[rows] for name, value in self.values.items()}
        fields = {name: field[rows] for name, field in self.fields.items()}
        return self._replace(fields=fields, values=values, action=self.action[rows])

    def step(self, *inputs: Tensor) -> Tensor:
        """The next state, flattened."""
        count = len(self.floats)
        state = self.state.replace(**self.fields | dict(zip(self.floats, inputs, strict=False)))
        values = self.values | dict(zip(self.varied, inputs[count + 1 :], strict=True))
        after = rollout(self.sim, state, 1, actions=inputs[count][None], parameters=values)[-1]
        return flattened([getattr(after, name) for name in self.floats])


def _detached(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: recordable(tensor.detach()) for name, tensor in tensors.items()}


def _jacobian(point: _Point) -> Tensor:
    """(batch, n, all the inputs' entries)."""
    batch, size, width = len(point.action), point.size, sum(point.widths)
    arguments.count(f"The size of the Jacobians of {batch} states of {size:,} values", batch * size * width, least=0)
    found = point.action.new_empty(batch, size, width)
    if not found.numel():
        return found
    is_forward = width < _ROW_OVER_COLUMN * size and _suits_forward_mode(point)
    lines, target = (width, found.mT) if is_forward else (size, found)
    with torch.no_grad():
        copies = max(_PIECE_BYTES * batch // bytes_per_step(point.sim, point.state, point.values), 1)
    for rows in torch.arange(batch, device=found.device).split(max(copies // lines, 1)):
        for some in torch.arange(lines, device=found.device).split(copies):
            part = point if len(rows) == batch else point.of_environments(rows)
            target[rows[:, None], some] = (_columns if is_forward else _rows)(part, some)
    return found


def _suits_forward_mode(point: _Point) -> bool:
    """Not if torch code may lack it, a hand-written derivative is to be believed, or a solve would iterate.

    Nor beside other threads or tangents, since torch has one level of forward mode for the whole process.
    """
    if threading.active_count() > 1 or is_in_forward_mode() or (point.varied and point.sim._has_hook("derive")):
        return False
    step = point.sim._assembled_step(point.state)
    if step.operation or point.sim._is_intercepted() or is_traced():
        return False
    sweeps = step.program.sweeps
    is_generated = all(own.stage.is_generated or is_substitution(own) for own in sweeps if own.is_differentiated)
    return is_generated and not any(own.is_iterated or own.role == "substitute" for own in sweeps)


@torch.no_grad()
def _columns(point: _Point, columns: Tensor) -> Tensor:
    """(batch, those columns, n)."""
    inputs = [tensor.contiguous() for tensor in point.inputs]
    units = torch.nn.functional.one_hot(columns, sum(point.widths)).to(point.action).split(point.widths, dim=1)
    tangents = [unit.reshape(len(columns), 1, *own.shape[1:]) for unit, own in zip(units, inputs, strict=True)]

    def push_forward(*given: Tensor) -> Tensor:
        expanded = tuple(tangent.expand_as(own) for tangent, own in zip(given, inputs, strict=True))
        tangent: Tensor = torch.func.jvp(point.step, tuple(inputs), expanded)[1]
        return tangent

    found: Tensor = torch.func.vmap(push_forward, out_dims=1)(*tangents)
    return found


@torch.enable_grad()
def _rows(point: _Point, rows: Tensor) -> Tensor:
    """(batch, those rows, all the inputs' entries), from one backward pass over a copy of each environment for each."""
    batch = len(point.action)
    copies = point.of_environments(torch.arange(batch, device=rows.device).repeat_interleave(len(rows)))
    leaves = [tensor.clone().requires_grad_() for tensor in copies.inputs]
    chosen = copies.step(*leaves).gather(1, rows.repeat(batch)[:, None])
    return flattened(torch.autograd.grad(chosen.sum(), leaves, materialize_grads=True)).view(batch, len(rows), -1)
