"""The secant of a constraint that will be gone in the next substep, which cannot know of it.

Its force then drops to nothing, sooner or later as its gap opens. The `release` is what that does to the acceleration,
under the other constraints. It joins the next velocity, and moves nothing in this substep.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.dynamics import newton
from difflab.simulators.articulated.dynamics.blocks import block_gap, exert, relative
from difflab.simulators.articulated.dynamics.islands import (
    BLOCKS,
    DOFS,
    ROWS,
    block_at,
    count_islands,
    dof_at,
    row_at,
    run_of,
)
from difflab.simulators.articulated.dynamics.matrices import is_by_tree
from difflab.simulators.articulated.dynamics.newton import block_times, row_times
from difflab.simulators.articulated.dynamics.softness import block_law, row_law
from difflab.simulators.articulated.spatial import bookkeeping, change_of, stage
from difflab.simulators.articulated.trend.constraints import is_resolved_contact, is_resolved_limit, row_gap
from difflab.simulators.articulated.trend.secants import clearness, lead, lift_of, parting, softness_changes


@func
def block_parting(now: dl.Frame, p: dl.Frame, c: Value) -> Value:
    ahead = 0.0
    if is_resolved_contact(now, p, c) and now.normal_force[c] > 0:
        ahead = parting(p, block_gap(now, p, c), now.travel[c], now.present_miss[c, 0] + now.aref[c, 0])
    return ahead


@func
def row_parting(now: dl.Frame, p: dl.Frame, row: Value) -> Value:
    ahead = 0.0
    if is_resolved_limit(now, p, row) and now.present_row_miss[row] < 0:
        ahead = parting(p, row_gap(now, p, row), now.row_travel[row], now.present_row_miss[row] + now.row_aref[row])
    return ahead


@func
def has_parting(now: dl.Frame, p: dl.Frame, island: Value) -> Value:
    found = False
    first, last = run_of(now, p, island, BLOCKS)
    for k in range(first, last):
        found |= block_parting(now, p, block_at(now, p, k)) > 0
    first_row, last_row = run_of(now, p, island, ROWS)
    for k in range(first_row, last_row):
        found |= row_parting(now, p, row_at(now, p, k)) > 0
    return found


@func
def factorise_remaining(now: dl.Frame, p: dl.Frame, island: Value) -> None:
    """The Hessian without the parting constraints. It leaves their forces in `descent`."""
    begin, end = run_of(now, p, island, DOFS)
    newton.start_hessian(now, p, begin, end)
    for k in range(begin, end):
        now.descent[dof_at(now, k, p.by_islands)] = 0.0
    first, last = run_of(now, p, island, BLOCKS)
    for k in range(first, last):
        c = block_at(now, p, k)
        force, slope, _ = block_law(now, c, now.present_miss[c], p.is_elliptic)
        parts = ti.select(block_parting(now, p, c) > 0, 1.0, 0.0)
        if slope[0, 0] > 0 and not is_by_tree(now, p.is_deep):
            newton.add_block(now, p, c, parts * force, (1 - parts) * slope)
    first_row, last_row = run_of(now, p, island, ROWS)
    for k in range(first_row, last_row):
        row = row_at(now, p, k)
        if now.row_stiffness[row] > 0:
            force, slope, _ = row_law(now, p, row, now.present_row_miss[row])
            parts = ti.select(row_parting(now, p, row) > 0, 1.0, 0.0)
            newton.add_row(now, p, row, parts * force, (1 - parts) * slope)
    newton.factorise_hessian(now, p, begin, end)


@bookkeeping
def find_partings(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """The acceleration that the parting constraints give is `upheld`."""
    for island in range(count_islands(now, p)):
        if has_parting(now, p, island):
            begin, end = run_of(now, p, island, DOFS)
            factorise_remaining(now, p, island)
            newton.divide(now, p, now.descent, begin, end, p.is_deep, p.by_islands)
            for k in range(begin, end):
                d = dof_at(now, k, p.by_islands)
                now.upheld[d] = now.descent[d]


@func
def note_block_loss(now: dl.Frame, p: dl.Frame, c: Value, force: Value, secant: Value, pace: Value) -> None:
    """A `loss` is a force's slope to the next gap. It also overcomes the constraint's own part of the Hessian."""
    ahead, miss = block_parting(now, p, c), now.present_miss[c]
    if ahead > 0:
        upheld, softness = block_times(now, p, c, now.upheld), p.pair_softness[now.pair[c]]
        share = clearness(p, ahead, pace, lift_of(softness, miss[0]), miss[0] + now.aref[c, 0] - upheld[0])
        if share > 0:
            now.loss[c], now.released_dofs = share / ahead * (force + secant @ upheld), now.v.shape[0]
            if ti.static(p.varies_law):
                now.lead[c] = lead(p, softness, block_gap(now, p, c), now.travel[c], ahead, upheld[0] - miss[0])


@func
def note_row_loss(now: dl.Frame, p: dl.Frame, row: Value, force: Value, secant: Value) -> None:
    ahead = row_parting(now, p, row)
    if ahead > 0:
        upheld = row_times(now, p, row, now.upheld)
        share = clearness(p, ahead, 0.0, 0.0, now.present_row_miss[row] + now.row_aref[row] - upheld)
        if share > 0:
            now.row_loss[row], now.released_dofs = share / ahead * (force + secant * upheld), now.v.shape[0]
            now.released_entries = now.jacobian_entry.shape[0]
            if ti.static(p.varies_law):
                gap, pressure = row_gap(now, p, row), upheld - now.present_row_miss[row]
                now.row_lead[row] = lead(p, p.row_softness[row], gap, now.row_travel[row], ahead, pressure)


@bookkeeping
def find_release(now: dl.Frame, next: dl.Frame, p: dl.Frame, d: int) -> None:
    now.release[d] = 0.0


@func
def by_hessian_if_released(now: dl.Frame, p: dl.Frame, vector: dl.Frame) -> None:
    if now.released_dofs:
        newton.divide(now, p, vector, 0, vector.shape[0], p.is_deep, p.by_islands)


@stage
def release_block(now: dl.Frame, next: dl.Frame, p: dl.Frame, c: int) -> None:
    if now.loss[c, 0] != 0:
        gap = block_gap(now, p, c)
        acceleration = relative(now.acceleration, now, c, now.axes[c], now.arms[c, 0], now.arms[c, 1])[0]
        opening = change_of(gap + p.dt * (now.normal_rate[c] + p.dt * acceleration))
        if ti.static(p.varies_law):
            opening += dl.detach(now.lead[c]).dot(softness_changes(p.pair_softness[now.pair[c]], gap))
        exert(now, c, -dl.detach(now.loss[c]) * opening)


@stage
def release_row(now: dl.Frame, next: dl.Frame, p: dl.Frame, entry: int) -> None:
    row = p.entry_row[entry]
    if now.row_loss[row] != 0:
        gap = row_gap(now, p, row)
        opening = change_of(gap + p.dt * (now.row_rate[row] + p.dt * now.row_acceleration[row]))
        if ti.static(p.varies_law):
            opening += dl.detach(now.row_lead[row]).dot(softness_changes(p.row_softness[row], gap))
        now.force[p.row_dof[entry]] += dl.detach(now.jacobian_entry[entry] * now.row_loss[row]) * opening


@stage
def add_release(now: dl.Frame, next: dl.Frame, p: dl.Frame, d: int) -> None:
    next.qvel[d] += p.dt * p.sixths / 6 * now.release[d]
