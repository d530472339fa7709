"""Finds where a run first went wrong."""

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import NoReturn

import torch
from torch import Tensor

from difflab.errors import SimulationError
from difflab.program.program import Slot, Workspace
from difflab.runtime.kernels.kernel import Faults

_FEW = 256  # numbers, which Python looks through sooner than torch does


def is_finite(values: Tensor) -> bool:
    is_small = values.dim() == 2 and values.numel() <= _FEW
    return (is_small and math.isfinite(sum(map(sum, values.tolist())))) or within([values])


def within(tensors: Iterable[Tensor], limit: float = math.inf) -> bool:
    """Whether every value is a number of magnitude below `limit`. Waits for the device once."""
    floats = [t.detach() if t.requires_grad else t for t in tensors if t.is_floating_point() and t.numel()]
    extremes = [end for tensor in floats for end in torch.aminmax(tensor)]
    values = torch.stack(extremes).tolist() if floats and floats[0].is_cuda else map(Tensor.item, extremes)
    return all(abs(value) < limit for value in values)


def first_outside(histories: Mapping[str, Tensor], limit: float) -> tuple[int, int, str, float] | None:
    """The earliest frame with a value not `within` the limit, and its environment, field and value."""
    found = []
    for name, history in histories.items():
        flat = history.reshape(*history.shape[:2], -1).transpose(0, 1)
        outside = ~(flat.abs() < limit)
        if outside.any():
            frame, environment, entry = map(int, torch.unravel_index(outside.byte().argmax(), outside.shape))
            found.append((frame, environment, name, float(flat[frame, environment, entry])))
    return min(found, key=lambda place: place[:2], default=None)


def check_history(histories: Mapping[str, Tensor], limit: float, clock: int, frames_per_step: int | Fraction) -> None:
    """Raise if a (batch, frames, ...) history that starts at step `clock` has diverged."""
    if within(histories.values(), limit) or (place := first_outside(histories, limit)) is None:
        return
    frame, environment, name, value = place
    step = clock + math.ceil(frame / frames_per_step)
    cure = "Check the state and actions passed in" if frame == 0 else "Use more substeps, or smaller forces"
    if math.isfinite(value):
        cure += f", or raise the simulator's `limit` of {limit:g} if such values are meant"
    message = (
        f"The simulation diverged at step {step}: '{name}' reached {value:g} in environment {environment}. {cure}."
    )
    raise SimulationError(message, step, environment, name)


class OutgrownError(Exception):
    """A run is void, since it `needed` more room for some counts."""

    def __init__(self, needed: Mapping[str, int]) -> None:
        super().__init__(needed)
        self.needed = needed


def check_run(histories: Mapping[str, Tensor], run: Workspace, limit: float, faults: Faults) -> None:
    """Raise for whichever came first: a divergence, a count past its room, or an alarm. Then for a fault."""
    rung, substeps = [], run.program.substeps
    for alarm in run.program.alarms:
        values = run.arrays[Slot("scratch", alarm.name)]
        if (flags := values if alarm.room is None else values > alarm.room).any():
            substep, environment = flags.T.nonzero()[0].tolist()
            rung.append((substep, environment, alarm, int(values[:, substep].max())))
    if not rung:
        check_history(histories, limit, run.clock, substeps)
        return faults.check()
    substep, environment, alarm, count = min(rung, key=lambda found: found[0])  # capacities are listed first
    check_history({name: history[:, : substep + 1] for name, history in histories.items()}, limit, run.clock, substeps)
    if alarm.room is not None:
        raise OutgrownError({alarm.name: count})
    step = run.clock + substep // substeps + 1
    message = f"At step {step}, in environment {environment}, {alarm.message}"
    for solve in {sweep.solve for sweep in run.program.sweeps if sweep.solve and sweep.solve.unknown == alarm.field}:
        message += f" Its magnitude is {run.view(f'now.{solve.residual}', substep)[environment].abs().max():.2g}."
    try:
        if all(other.room is None for *_, other, _ in rung):  # a count past its room leaves a fault that means nothing
            faults.check()
    except (IndexError, ZeroDivisionError) as fault:  # which may be the cause, or have followed from it
        message += f" But first see to this: {fault}"
    raise SimulationError(message, step, environment, alarm.field or alarm.name)


def check_backward(run: Workspace) -> None:
    """Raise for an alarm that a solve's substitution has set. The backward pass reached the latest one first."""
    for alarm in (alarm for alarm in run.program.alarms if alarm.room is None):
        if len(rung := run.arrays[Slot("scratch", alarm.name)].T.nonzero()):
            substep, environment = rung[-1].tolist()
            step = run.clock + substep // run.program.substeps + 1
            message = f"In the backward pass of step {step}, in environment {environment}, {alarm.message}"
            raise SimulationError(message, step, environment, alarm.field or alarm.name)


def report_gradient(histories: Mapping[str, Tensor], clock: int, substeps: int) -> NoReturn:
    """Say where a backward pass, given the histories of its state gradients, stopped being finite."""
    cure = "Use dl.norm for lengths that can be zero, guard roots and divisions, or take a shorter rollout."
    place = first_outside({name: history.flip(1) for name, history in histories.items()}, math.inf)
    if place is None:
        raise SimulationError(f"The gradient of a parameter or action is not finite. {cure}")
    frames_back, environment, name, value = place
    step = clock + (histories[name].shape[1] - 1 - frames_back) // substeps
    message = f"The gradient of '{name}' became {value:g} at step {step}, in environment {environment}. {cure}"
    raise SimulationError(message, step, environment, name)
