"""`dl.linearise`: the Jacobians of one step, in pieces, by whichever of forward and reverse mode is cheaper."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from difflab import arguments
from difflab.errors import SimulationError
from difflab.language import Quantity
from difflab.program.blocks.solve import is_substitution
from difflab.program.program import ACTION, Program, Slot
from difflab.program.state import State, batch_of, fields_of, flattened, make_state
from difflab.quantities import as_tensor
from difflab.runtime.divergence import check_finite
from difflab.runtime.jacobian_plan import lanes_for
from difflab.simulation.ages import rows_of
from difflab.simulation.job import Settings
from difflab.simulation.neutral_action import neutral_action_of
from difflab.simulation.rollout import bytes_per_step, rollout
from difflab.simulation.simulator import Simulator
from difflab.simulation.stage_executor import StageExecutor
from difflab.simulation.step_inputs import derive_inputs
from difflab.simulation.tangent_space import TangentSpace
from difflab.torch_modes import is_traced, recordable
from difflab.torch_ops.columns import Columns

_PIECE_BYTES = 2**26  # of the histories of the copies that run at once
_ROW_OVER_COLUMN = 4  # in cost, which varies from 2.6 to 7. A row needs a run of the step and its adjoint.


def linearise(
    sim: Simulator,
    state: State,
    action: Tensor | None = None,
    *,
    parameters: Mapping[str, Quantity] | None = None,
    by_parameters: Sequence[str] = (),
    tangent_space: bool = False,
) -> tuple[Tensor, ...]:
    """A and B, such that one step turns small changes ds and da into A ds + B da.

    s is the state's float fields, flattened and in order. The results have no gradient themselves.

    Args:
        action: (batch, action_size). If omitted, the `neutral_action`, or zero. A holds it constant.
        parameters: As for `rollout`.
        by_parameters: The names of physical parameters, for each of which one more Jacobian follows.
        tangent_space: Whether ds has the coordinates of the simulator's `tangent_basis`, before and after the step.
            For a robot those are MuJoCo's, as in `mjd_transitionFD`, and n is 2 nv.

    Returns:
        A, (batch, n, n), B, (batch, n, action_size), and for each of those parameters (batch, n, its size).
    """
    sim._check_state(state)
    batch, action_size = batch_of(state), sim._step_sizes(state).action
    given = as_tensor(
        "action", neutral_action_of(sim, state, action_size) if action is None else action, sim.dtype, sim.device
    )
    if given.shape not in ((batch, action_size), (1, action_size)):
        raise ValueError(
            f"action must have shape (batch, action_size) = {batch, action_size}, not {tuple(given.shape)}."
        )
    check_finite("action", given, state.clock)
    is_plain = parameters is None and not by_parameters
    values = {} if is_plain else sim._overridden(parameters, batch)  # as given: the rollout checks them
    by_parameters = [by_parameters] if isinstance(by_parameters, str) else by_parameters
    if len(set(by_parameters)) < len(by_parameters):
        raise ValueError(f"by_parameters names one twice: {list(by_parameters)}. Name each once.")
    for name in by_parameters:
        arguments.one_of("float parameter", name, [name for name in values if values[name].is_floating_point()])
    with torch.inference_mode(False), torch.no_grad():
        values = {name: values[name] for name in (*(parameters or ()), *by_parameters)}
        actions = recordable(given.detach()).expand(batch, -1)
        point = _Point(
            sim, make_state(_detached(fields_of(state)), state.clock), _detached(values), actions, by_parameters
        )
        space = TangentSpace(sim, point.state) if tangent_space else None
        try:
            found = _jacobian(point)
        except SimulationError:
            point.step(*point.inputs)  # whose error has the environment's number in the whole batch
            raise
        if space and not space.is_flat:
            found = TangentSpace(sim, point.next_state).narrow_rows(found)
        by_state, *others = found.split([point.size, *point.widths[len(point.floats) :]], dim=2)
        return space.narrow_columns(by_state) if space else by_state, *others


class _Point:
    """Where the step is linearised. The `values` have a leading axis of 1 or the batch, and some are `varied`."""

    def __init__(
        self, sim: Simulator, state: State, values: dict[str, Tensor], action: Tensor, varied: Sequence[str]
    ) -> None:
        self.sim, self.state, self.values, self.action, self.varied = sim, state, values, action, varied
        floats = {name: field for name, field in fields_of(state).items() if field.is_floating_point()}
        each = (values[name].expand(len(action), *values[name].shape[1:]) for name in varied)
        self.floats, self.inputs = list(floats), [*floats.values(), action, *each]  # by which it is differentiated
        self.widths = [math.prod(tensor.shape[1:]) for tensor in self.inputs]
        self.size = sum(self.widths[: len(floats)])

    def of_environments(self, rows: Tensor | slice) -> "_Point":
        fields = {name: field[rows] for name, field in fields_of(self.state).items()}
        state = make_state(fields, self.state.clock)
        return _Point(self.sim, state, rows_of(self.values, rows), self.action[rows], self.varied)

    @functools.cached_property
    def executor(self) -> StageExecutor:
        values = self.sim._values_for_run(self.values or None, len(self.action))
        inputs = derive_inputs(self.sim, values, self.state)
        inputs.step.check_start(self.state)
        return StageExecutor(self.sim, inputs, self.state, Settings())

    @functools.cached_property
    def next_state(self) -> State:
        return self.step(*self.inputs)

    def step(self, *inputs: Tensor) -> State:
        count = len(self.floats)
        state = self.state.replace(**dict(zip(self.floats, inputs, strict=False)))
        values = self.values | dict(zip(self.varied, inputs[count + 1 :], strict=True))
        return rollout(self.sim, state, 1, actions=inputs[count][None], parameters=values or None)[-1]


def _detached(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: recordable(tensor.detach()) for name, tensor in tensors.items()}


def _jacobian(point: _Point) -> Tensor:
    """(batch, n, all the inputs' entries)."""
    batch, size, width = len(point.action), point.size, sum(point.widths)
    arguments.count(f"The size of the Jacobians of {batch} states of {size:,} values", batch * size * width, least=0)
    if not batch * size:
        return point.action.new_empty(batch, size, width)
    if width < _ROW_OVER_COLUMN * size and _suits_forward_mode(point):
        try:
            return _by_columns(point)
        except SimulationError as error:  # only a rollout takes a step again in finer parts
            if error.field not in point.sim._assembled_step(point.state).finer_if:
                raise
    copies = max(_PIECE_BYTES * batch // bytes_per_step(point.sim, point.state, point.values), 1)
    return _in_pieces(point, _rows, size, max(copies // size, 1), copies, axis=1)


def _suits_forward_mode(point: _Point) -> bool:
    """Not through torch code, nor where a hand-written derivative is to be believed or a solve would iterate."""
    sim = point.sim
    if is_traced() or sim._is_intercepted() or (point.varied and (sim._has_hook("derive") or sim._has_own_values())):
        return False
    step = sim._assembled_step(point.state)
    return not step.operation and step.program.memo.call(_is_generated, step.program)


def _is_generated(program: Program) -> bool:
    if program.is_seen_by_torch or program.has_substitution:
        return False
    return all(own.stage.is_generated or is_substitution(own) for own in program.sweeps if own.is_differentiated)


def _in_pieces(
    point: _Point,
    find: Callable[[_Point, range], Tensor],
    lines: int,
    most_environments: int,
    most_lines: int,
    axis: int,
) -> Tensor:
    """Joins what `find` gives for some of the rows, whose `axis` is 1, or of the columns."""
    batch = len(point.action)
    if most_environments >= batch and most_lines >= lines:
        return find(point, range(lines))
    found = point.action.new_empty(batch, point.size, sum(point.widths))
    for first in range(0, batch, most_environments):
        rows = slice(first, first + most_environments)
        part = point.of_environments(rows)
        for line in range(0, lines, most_lines):
            some = range(lines)[line : line + most_lines]
            found[rows].narrow(axis, line, len(some)).copy_(find(part, some))
    return found


def _by_columns(point: _Point) -> Tensor:
    """Where tangents are lanes, only those of the state take memory in each environment."""
    executor, batch, width = point.executor, len(point.action), sum(point.widths)
    history = max(executor.bytes_per_step // batch, 1)
    columns = min(max(_PIECE_BYTES // history, 1), width)
    frames = point.size * point.action.element_size() * (point.sim.substeps + 3)
    each = history + columns * (frames if executor.planner.variant(lanes_for, columns) else history)
    return _in_pieces(point, _columns, width, max(_PIECE_BYTES // each, 1), columns, axis=2)


def _columns(point: _Point, columns: range) -> Tensor:
    """(batch, n, those columns), from one launch."""
    slots = [*(Slot("state", name) for name in point.floats), Slot("action", ACTION)]
    slots += [Slot("parameter", name) for name in point.varied]
    launch = Columns(tuple((slot, own.shape[1:]) for slot, own in zip(slots, point.inputs, strict=True)), columns)
    point.next_state = make_state(point.executor.step(point.state, point.action, launch), point.state.clock + 1)
    return launch.found.to(point.action.dtype)


@torch.enable_grad()
def _rows(point: _Point, rows: range) -> Tensor:
    """(batch, those rows, all the inputs' entries), from one backward pass over a copy of each environment for each."""
    batch, device = len(point.action), point.action.device
    copies = point.of_environments(torch.arange(batch, device=device).repeat_interleave(len(rows)))
    leaves = [tensor.clone().requires_grad_() for tensor in copies.inputs]
    after = copies.step(*leaves)
    chosen = flattened([getattr(after, name) for name in point.floats]).gather(
        1, torch.tensor(rows, device=device).repeat(batch)[:, None]
    )
    return flattened(torch.autograd.grad(chosen.sum(), leaves, materialize_grads=True)).view(batch, len(rows), -1)
