"""Constraints on coordinates, with one row each: limits, joint equalities and friction loss.

A row of J has an entry for each dof that it touches. Friction loss comes last, past `p.rows_in_use` if there is none.
"""

import difflab as dl
from difflab.language import ti
from difflab.simulators.articulated.dynamics.softness import response, row_law
from difflab.simulators.articulated.spatial import stage, three_of, unit

EQUALITY, LIMIT, FRICTION = range(3)


@stage
def measure_row(now: dl.Frame, next: dl.Frame, p: dl.Frame, entry: int) -> None:
    """The part that is linear in the coordinates, which for most rows is all."""
    now.jacobian_entry[entry] += p.row_weight[entry]
    now.violation[p.entry_row[entry]] += p.row_weight[entry] * now.displacement[p.row_dof[entry]]


@stage
def limit_ball(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    row = p.ball_rows[k]
    entry = p.row_first[row]
    turn = three_of(now.displacement, p.row_dof[entry])
    along = unit(turn)
    now.violation[row] -= along.dot(turn)
    for axis in ti.static(range(3)):
        now.jacobian_entry[entry + axis] -= along[axis]


@stage
def couple_joints(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """The first joint follows a quartic in the second's coordinate."""
    row, c = p.coupled_rows[k], p.quartic[k]
    entry = p.row_first[row] + 1
    x = now.displacement[p.row_dof[entry]] - p.coupled_zero[k]
    now.violation[row] -= x * (c[0] + x * (c[1] + x * (c[2] + x * c[3])))
    now.jacobian_entry[entry] -= c[0] + x * (2 * c[1] + x * (3 * c[2] + x * 4 * c[3]))


@stage
def rate_row(now: dl.Frame, next: dl.Frame, p: dl.Frame, entry: int) -> None:
    now.row_rate[p.entry_row[entry]] += now.jacobian_entry[entry] * now.v[p.row_dof[entry]]


@stage
def soften_row(now: dl.Frame, next: dl.Frame, p: dl.Frame, row: int) -> None:
    kind = p.row_kind[row]
    violation = ti.select(kind == FRICTION, 0, now.violation[row] - p.row_target[row])
    if (row < p.rows_in_use) & ((kind != LIMIT) | (violation < 0)):
        k, b, stiffness = response(p.row_softness[row], violation, p.row_invweight[row])
        now.row_aref[row], now.row_stiffness[row] = -b * now.row_rate[row] - k * violation, stiffness


@stage
def accelerate_row(now: dl.Frame, next: dl.Frame, p: dl.Frame, entry: int) -> None:
    row = p.entry_row[entry]
    if now.row_stiffness[row] > 0:
        now.row_acceleration[row] += now.jacobian_entry[entry] * now.qacc[p.row_dof[entry]]


@stage
def exert_row(now: dl.Frame, next: dl.Frame, p: dl.Frame, entry: int) -> None:
    row = p.entry_row[entry]
    if now.row_stiffness[row] > 0:
        force, _, _ = row_law(now, p, row, now.row_acceleration[row] - now.row_aref[row])
        now.force[p.row_dof[entry]] -= now.jacobian_entry[entry] * force
