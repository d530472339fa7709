"""Constraints on coordinates, with one row each: limits, joint and tendon equalities, and friction loss.

A row of J has an entry for each dof that it touches. Friction loss comes last, past `p.rows_in_use` if there is none.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.dynamics.forces import moment_of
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


@func
def quartic(c: Value, x: Value) -> Value:
    """Its value, without a constant term, and its slope."""
    return x * (c[0] + x * (c[1] + x * (c[2] + x * c[3]))), c[0] + x * (2 * c[1] + x * (3 * c[2] + x * 4 * c[3]))


@stage
def couple_joints(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """The first joint follows a quartic in the second's coordinate."""
    row = p.coupled_rows[k]
    entry = p.row_first[row] + 1
    value, slope = quartic(p.quartic[k], now.displacement[p.row_dof[entry]] - p.coupled_zero[k])
    now.violation[row] -= value
    now.jacobian_entry[entry] -= slope


@stage
def follow_tendon(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """A reading adds a quartic in a tendon's length to a row. For a limit, that is the length or its negative."""
    value, slope = quartic(p.reading_quartic[k], now.length[p.reading_transmission[k]] - p.reading_zero[k])
    now.violation[p.reading_row[k]] += value
    now.reading_slope[k] = slope


@stage
def project_reading(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    reading, entry, row_entry = p.reading_entries[k]
    now.jacobian_entry[row_entry] += now.reading_slope[reading] * moment_of(now, p, entry, p.has_paths)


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
