"""Readings of single coordinates: those of joints, transmissions and limits. Also what moves and clips any reading."""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.dynamics.forces import clamped
from difflab.simulators.articulated.dynamics.softness import row_law
from difflab.simulators.articulated.spatial import quaternion_at, stage


@func
def report(now: dl.Frame, p: dl.Frame, k: Value, vector: Value) -> None:
    """As the k-th of several readings of its size."""
    for i in ti.static(range(vector.n)):
        now.observation[p.offset + k * vector.n + i] += vector[i]


@stage
def read_entry(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    now.observation[p.offset + k] += now.field.flat[p.first + k]


@stage
def read_chosen_entry(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    now.observation[p.offset + k] += now.field.flat[p.chosen[k]]


@stage
def read_clipped_entry(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    now.observation[p.offset + k] += clamped(now.field[k], p.bounds[:])


@stage
def read_time(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    now.observation[p.offset] += p.time


@stage
def read_quaternion(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    report(now, p, 0, quaternion_at(now.qpos, p.first))


@stage
def read_actuation(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    d = p.first + k
    now.observation[p.offset + k] += clamped(now.applied[d, 0], p.dof_force_range[d])


@func
def limit_row(now: dl.Frame, p: dl.Frame) -> Value:
    """The row of the lower limit if that acts, and else of the upper."""
    return ti.select(now.row_stiffness[p.lower] > 0, p.lower, p.upper)


@stage
def read_limit_distance(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    row = limit_row(now, p)
    if now.row_stiffness[row] > 0:
        now.observation[p.offset] += now.violation[row] - p.row_target[row]


@stage
def read_limit_rate(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    row = limit_row(now, p)
    if now.row_stiffness[row] > 0:
        now.observation[p.offset] += now.row_rate[row]


@stage
def read_limit_force(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    row = limit_row(now, p)
    if now.row_stiffness[row] > 0:
        force, _, _ = row_law(now, p, row, now.solved_row_acceleration[row] - now.row_aref[row])
        now.observation[p.offset] += force
