"""Finds where a run first went wrong."""

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import NoReturn

import torch
from torch import Tensor

from difflab.errors import SimulationError
from difflab.program.program import TANGENT, Alarm, Slot, Workspace
from difflab.torch_modes import is_traced

_CURE = "Use dl.norm for lengths that can be zero, guard roots and divisions, or take a shorter rollout."
_FEW = 256  # numbers, which Python looks through sooner than torch does


def is_finite(values: Tensor) -> bool:
    if values.numel() <= _FEW and values.dim() == 2:
        total: float = sum(map(sum, values.tolist()))
    else:
        total = float(values.detach().sum())
    return math.isfinite(total) or within([values])  # a sum may overflow


def check_finite(name: str, values: Tensor, clock: int) -> None:
    if not is_traced() and not is_finite(values):
        step, environment, _ = (~values.isfinite()).reshape(-1, *values.shape[-2:]).nonzero()[0].tolist()
        message = (
            f"The {name} at step {clock + step} is not finite in environment {environment}. "
            "Check what was passed in, or the policy and the learning rate that trained it."
        )
        raise SimulationError(message, clock + step, environment, name)


def within(tensors: Iterable[Tensor], limit: float = math.inf) -> bool:
    """Whether every value is a number of magnitude below `limit`. Waits for the device once."""
    floats = [t.detach() for t in tensors if t.is_floating_point() and t.numel()]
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
    place = first_outside(histories, limit)
    if place is None:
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
    """A run is void, since it `needed` a larger capacity for some counts."""

    def __init__(self, needed: Mapping[str, int]) -> None:
        super().__init__(needed)
        self.needed = needed


class RoundingError(Exception):
    """A run is void, since a stage has found float32 too coarse."""


def raise_for_substep(run: Workspace, substep: int, limit: float, fault: Exception | None) -> NoReturn:
    """Say why a forward pass stopped in this substep: a count past its capacity, an alarm, a divergence or a fault.

    Each of those may bring about the ones after it.
    """
    program = run.program
    histories = {name: run.arrays[Slot("state", name)] for name in program.advanced}
    tangents = {name: histories.pop(name)[:, : substep + 2] for name in program.advanced if name.startswith(TANGENT)}
    check_history(
        {name: kept[:, : substep + 1] for name, kept in histories.items()}, limit, run.clock, program.substeps
    )
    for alarm in program.alarms:  # capacities are listed first, and then those that ask for float64
        values = run.view(f"now.{alarm.name}", substep)
        if alarm.asks_for_float64 and values.any():
            raise RoundingError
        if alarm.capacity is None and values.any():
            raise _alarm_error(run, alarm, substep, int(values.nonzero()[0]), fault)
        if alarm.capacity is not None and values.max() > alarm.capacity:
            raise OutgrownError({alarm.name: int(values.max())})
    check_history(
        {name: kept[:, : substep + 2] for name, kept in histories.items()}, limit, run.clock, program.substeps
    )
    step = run.clock + substep // program.substeps + 1
    if fault is None and (place := first_outside(tangents, math.inf)):
        step = run.clock + math.ceil(
            place[0] / program.substeps
        )  # tangents are checked only in the frames that are kept
        environment, name = place[1], place[2].removeprefix(TANGENT)
        message = f"The tangent of '{name}' became {place[3]:g} at step {step}, in environment {environment}. {_CURE}"
        raise SimulationError(message, step, environment, name)
    raise fault or SimulationError(f"At step {step}, the count of a capacity is negative. Only add to it.", step)


def _alarm_error(run: Workspace, alarm: Alarm, substep: int, environment: int, fault: Exception | None) -> Exception:
    step = run.clock + substep // run.program.substeps + 1
    message = f"At step {step}, in environment {environment}, {alarm.message}"
    for solve in {sweep.solve for sweep in run.program.sweeps if sweep.solve and sweep.solve.unknown == alarm.field}:
        message += f" Its magnitude is {run.view(f'now.{solve.residual}', substep)[environment].abs().max():.2g}."
    if fault is not None:  # which may be the cause, or have followed from it
        message += f" But first see to this: {fault}"
    return SimulationError(message, step, environment, alarm.field or alarm.name)


def check_backward_alarms(run: Workspace, substep: int) -> None:
    """Raise for an alarm that a solve's substitution or inverse has set in this substep."""
    for alarm in (alarm for alarm in run.program.alarms if alarm.capacity is None):
        values = run.view(f"now.{alarm.name}", substep)
        if values.any():
            step, environment = run.clock + substep // run.program.substeps + 1, int(values.nonzero()[0])
            message = f"In the backward pass of step {step}, in environment {environment}, {alarm.message}"
            raise SimulationError(message, step, environment, alarm.field or alarm.name)


def report_gradient(histories: Mapping[str, Tensor], clock: int, substeps: int) -> NoReturn:
    """Say where a backward pass, given the histories of its state gradients, stopped being finite."""
    place = first_outside({name: history.flip(1) for name, history in histories.items()}, math.inf)
    if place is None:
        raise SimulationError(f"The gradient of a parameter or action is not finite. {_CURE}")
    frames_back, environment, name, value = place
    step = clock + (histories[name].shape[1] - 1 - frames_back) // substeps
    message = f"The gradient of '{name}' became {value:g} at step {step}, in environment {environment}. {_CURE}"
    raise SimulationError(message, step, environment, name)
