"""Poses the last substep's search for an acceleration again, since the state does not hold its result.

Its unknown is the `retreat` from the present acceleration to the last. The Jacobians and the inertia are the present
ones, and only contacts and limits are moved back. A trial of Runge-Kutta looks back to the same trial.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.dynamics.blocks import block_gap
from difflab.simulators.articulated.dynamics.newton import block_times, row_times
from difflab.simulators.articulated.dynamics.softness import block_law, response
from difflab.simulators.articulated.spatial import TINY, bookkeeping
from difflab.simulators.articulated.trend.constraints import is_resolved_contact, is_resolved_limit, row_gap


@func
def lead_of(p: dl.Frame) -> Value:
    """How much of the time to look back lies before this substep."""
    return p.dt * (1 - p.moment / 2)


@func
def inertia_of(p: dl.Frame, softness: Value) -> Value:
    """The slope of the last miss to the retreat: a larger acceleration then means a lower velocity then."""
    return 1 - softness[1] * lead_of(p)


@func
def move_back(softness: Value, invweight: Value, gap: Value, travel: Value) -> Value:
    """How much larger k(g) g was, and D as it was."""
    k, _, _ = response(softness, gap, invweight)
    last_k, _, last_stiffness = response(softness, gap - travel, invweight)
    return last_k * (gap - travel) - k * gap, ti.select(gap < travel, last_stiffness, 0)


@func
def swing_of(p: dl.Frame, softness: Value, gap: Value, travel: Value, acceleration: Value) -> Value:
    """About the most that a contact travels in a substep of its bounce. It is small under a steady load."""
    frequency = ti.sqrt(softness[0] + TINY)
    return abs(travel) + p.dt * ti.min(frequency * abs(gap), abs(acceleration) / frequency)


@func
def pose_block(now: dl.Frame, p: dl.Frame, c: Value) -> None:
    acceleration = block_times(now, p, c, now.qacc)
    miss = acceleration - now.aref[c]
    last, stiffness, inertia = miss, now.stiffness[c], 1.0
    if is_resolved_contact(now, p, c):
        pair, gap = now.pair[c], block_gap(now, p, c)
        softness, travel = p.pair_softness[pair], block_times(now, p, c, now.dof_travel)[0]
        speedup = lead_of(p) * acceleration
        if ti.static(p.is_trial):
            speedup += block_times(now, p, c, now.dof_speedup)
        spring, stiffness = move_back(softness, p.pair_invweight[pair], gap, travel)
        last, inertia = miss - p.pair_slip_damping[pair] * speedup, inertia_of(p, softness)
        last[0] = miss[0] - softness[1] * speedup[0] + spring
        force, _, _ = block_law(now, c, miss, p.is_elliptic)
        now.travel[c], now.speedup[c] = travel, speedup[0]
        now.normal_force[c], now.swing[c] = force[0], swing_of(p, softness, gap, travel, acceleration[0])
    now.present_miss[c], now.last_aref[c], now.last_stiffness[c] = miss, -last / inertia, inertia * stiffness


@func
def pose_row(now: dl.Frame, p: dl.Frame, row: Value) -> None:
    acceleration, stiffness, inertia = 0.0, now.row_stiffness[row], 1.0
    if stiffness > 0:
        acceleration = row_times(now, p, row, now.qacc)
    miss = acceleration - now.row_aref[row]
    last = miss
    if is_resolved_limit(now, p, row):
        softness, travel = p.row_softness[row], row_times(now, p, row, now.dof_travel)
        speedup = lead_of(p) * acceleration + row_times(now, p, row, now.dof_speedup)
        spring, stiffness = move_back(softness, p.row_invweight[row], row_gap(now, p, row), travel)
        last, inertia = miss - softness[1] * speedup + spring, inertia_of(p, softness)
        now.row_travel[row], now.row_speedup[row] = travel, speedup
    now.present_row_miss[row] = miss
    now.last_row_aref[row], now.last_row_stiffness[row] = -last / inertia, inertia * stiffness


@bookkeeping
def pose_last_substep(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """A `speedup` is the change of a velocity since then, if the acceleration was the present one."""
    for d in range(now.v.shape[0]):
        now.dof_travel[d], now.dof_speedup[d] = lead_of(p) * now.qvel[d], now.v[d] - now.qvel[d]
        if ti.static(p.is_trial):
            now.dof_travel[d] += now.shift[d]
        now.last_bias[d], now.retreat[d] = now.needed[d], 0.0
    for c in range(now.blocks):
        pose_block(now, p, c)
    for row in range(p.rows_in_use):
        pose_row(now, p, row)
