"""Environments of one batch that count time from different moments, since some have started again alone.

Such a state is staggered: its last field, `STARTED`, is the batch's clock at each environment's own step 0.
Kernels read that as a parameter. Torch code that asks for the time as one number runs once for each age.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from difflab.program.run_parameters import RunParameters
from difflab.program.state import (
    STARTED,
    NoOneClockError,
    State,
    WithheldClock,
    batch_of,
    fields_of,
    make_state,
    run_parameters,
)
from difflab.simulation.trajectory import Trajectory
from difflab.torch_modes import is_traced


def age(state: State | Trajectory) -> Tensor:
    """Each environment's own clock, (batch,) or (frames, batch). It is `clock` until one has been restarted."""
    if isinstance(state, Trajectory):
        if hasattr(state, STARTED):
            started: Tensor = getattr(state, STARTED)
            return state.steps.to(started)[:, None] - started
        first = age(state[0])
        return first + (state.steps - state.steps[0]).to(first)[:, None]
    fields, clock = fields_of(state), int(vars(state)["clock"])
    if STARTED in fields:
        return clock - fields[STARTED]
    return torch.full((batch_of(state),), clock, dtype=torch.int32, device=next(iter(fields.values())).device)


def restart(state: State, ended: Tensor, fresh: State) -> State:
    """`state`, with the environments that have `ended` taken from `fresh`. No gradient reaches what they were.

    The result keeps the `clock` of `state`. But each environment's `p.time`, `p.clock` and observation follow its own
    `age`, which for those that ended is that of `fresh`.

    Args:
        ended: Booleans, (batch,).
        fresh: With a batch of 1, or that of `state`.
    """
    batch, old, new = batch_of(state), own_fields(state), own_fields(fresh)
    if not isinstance(ended, Tensor) or ended.dtype != torch.bool or ended.shape != (batch,):
        found = f"{ended.dtype} of shape {tuple(ended.shape)}" if isinstance(ended, Tensor) else type(ended).__name__
        raise ValueError(f"ended must be a tensor of booleans of shape (batch,) = ({batch},), not {found}.")
    if _kinds(old) != _kinds(new) or batch_of(fresh) not in (1, batch):
        raise ValueError(
            f"The fresh state must have the fields, shapes, types and device of the state, and a batch of 1 or {batch}."
        )
    fields = {name: chosen(ended, new[name], old[name]) for name in old}
    started, remembered = state.clock - chosen(ended, age(fresh), age(state)), run_parameters(state)
    return make_state(fields | {STARTED: started}, state.clock, remembered and remembered.only_given())


def _kinds(fields: Mapping[str, Tensor]) -> dict[str, object]:
    return {name: (field.shape[1:], field.dtype, field.device) for name, field in fields.items()}


def chosen(mask: Tensor, where_set: Tensor, elsewhere: Tensor) -> Tensor:
    """Row by row."""
    return torch.where(mask.to(elsewhere.device).view(-1, *[1] * (elsewhere.dim() - 1)), where_set, elsewhere)


def rows_of(arrays: Mapping[str, Tensor], rows: Tensor | slice) -> dict[str, Tensor]:
    """Each has a leading axis of 1 or the batch."""
    return {name: array if len(array) == 1 else array[rows] for name, array in arrays.items()}


def own_fields(state: State) -> dict[str, Tensor]:
    """The simulator's."""
    fields = fields_of(state)
    fields.pop(STARTED, None)
    return fields


def with_ages(fields: Mapping[str, Tensor], ages: Tensor, parameters: RunParameters | None = None) -> State:
    """Staggered only if they differ."""
    youngest, oldest = map(int, ages.aminmax())
    started = {STARTED: (oldest - ages).to(next(iter(fields.values())).device, torch.int32)}
    return make_state({**fields, **started} if youngest < oldest else fields, oldest, parameters)


def without_clock(fields: Mapping[str, Tensor], ages: Tensor, parameters: RunParameters | None) -> State:
    """For code that may ask for `age`. Asking for the time as one number raises `NoOneClockError`."""
    return make_state({**fields, STARTED: -ages.int()}, WithheldClock(0), parameters)


def age_fields(clocks: Sequence[int], ages: Tensor, device: torch.device) -> dict[str, Tensor]:
    """What a trajectory needs for its environments to have these `ages`, (frames, batch), which are on the CPU."""
    started = torch.from_numpy(np.array(clocks))[:, None] - ages
    return {STARTED: started.to(device, torch.int32)} if started.any() else {}


def by_age(state: State) -> Iterator[tuple[Tensor, State]]:
    """The environments of each age, and their plain state."""
    ages, fields, remembered = age(state), own_fields(state), run_parameters(state)
    for clock in ages.unique().tolist():
        rows = (ages == clock).nonzero()[:, 0]
        given = RunParameters(rows_of(remembered.given, rows)) if remembered else None
        yield rows, make_state({name: field[rows] for name, field in fields.items()}, clock, given)


def in_order(parts: list[Tensor], rows: list[Tensor], axis: int) -> Tensor:
    """Joins what was found for the groups of `by_age`."""
    return torch.cat(parts, axis).index_select(axis, torch.cat(rows).argsort())


def observed(observe: Callable[[State], Tensor], state: State) -> Tensor:
    """`observe(state)`, in which `state.clock` is each environment's own."""
    if not hasattr(state, STARTED):
        return observe(state)
    if not is_traced():
        with contextlib.suppress(NoOneClockError):
            return observe(make_state(fields_of(state), WithheldClock(vars(state)["clock"]), run_parameters(state)))
    groups = list(by_age(state))
    return in_order([observe(group) for _, group in groups], [rows for rows, _ in groups], 0)
