"""Puts secants in place of the slopes of the constraints that act in this substep.

Where a force sets in or dies away with the acceleration, its slope to the miss becomes the secant. That changes the
Hessian. What the slopes to the gap then leave of the force's change is its `jump`, which follows the time of impact.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.dynamics import newton
from difflab.simulators.articulated.dynamics.blocks import block_gap, in_world
from difflab.simulators.articulated.dynamics.islands import BLOCKS, DOFS, ROWS, block_at, count_islands, row_at, run_of
from difflab.simulators.articulated.dynamics.matrices import is_by_tree
from difflab.simulators.articulated.dynamics.newton import block_times, row_times
from difflab.simulators.articulated.dynamics.softness import block_law, row_law
from difflab.simulators.articulated.spatial import bookkeeping, change_of, quotient, stage, wrench_at
from difflab.simulators.articulated.trend import release, secants
from difflab.simulators.articulated.trend.constraints import is_resolved_contact, is_resolved_limit, pace_of, row_gap
from difflab.simulators.articulated.trend.last_substep import inertia_of, lead_of


@func
def block_secant(now: dl.Frame, p: dl.Frame, c: Value, pace: Value) -> Value:
    """Returns -df/dz for the Hessian, and leaves the rest for `add_block_secant`."""
    miss = now.present_miss[c]
    force, slope, zone = block_law(now, c, miss, p.is_elliptic)
    secant = slope
    if is_resolved_contact(now, p, c):
        pair, gap, travel = now.pair[c], block_gap(now, p, c), now.travel[c]
        softness, retreat = p.pair_softness[pair], block_times(now, p, c, now.retreat)
        last = inertia_of(p, softness) * (retreat - now.last_aref[c])
        last_force, _, last_zone = block_law(now, c, last, p.is_elliptic)
        factors = secants.gap_remainders(softness, p.pair_invweight[pair], gap, travel)
        parts = release.block_parting(now, p, c) > 0
        force_change = (1 - factors[0]) * last_force - ti.select(parts, 0, force)
        if gap >= travel:  # it begins, and keeps its slope to the miss
            last_force = force + slope @ (miss - last)
            lift, free = secants.lift_of(softness, miss[0]), miss[0] + now.aref[c, 0] + retreat[0]
            factors *= secants.clearness(p, travel, pace, lift, free)
        elif ti.static(p.is_elliptic):
            secant = secants.cone_secant(slope, miss, last, last_force - force, zone, last_zone)
        elif zone != last_zone:
            secant = now.stiffness[c] * secants.pyramid_secant(miss, last, now.friction[c], now.law[c])
        if (secant != slope).any() | secants.is_moving(softness, gap, travel) | parts:
            speedup = now.speedup[c] + lead_of(p) * retreat[0]
            now.has_secant[c], now.slope_change[c], now.force_change[c] = 1, secant - slope, force_change
            now.jump[c] = factors[0] * last_force + factors[1] * force + factors[2] * secant[:, 0]
            now.timing[c] = secants.timing(p, softness, gap, travel, speedup)
            if ti.static(p.varies_law):
                idle = secants.idle_share(miss[0], last[0], force[0], last_force[0], retreat[0])
                now.lag[c] = secants.lag(p, gap, travel, speedup, idle)
        release.note_block_loss(now, p, c, force, secant, pace)
    return secant


@func
def row_secant(now: dl.Frame, p: dl.Frame, row: Value) -> Value:
    """The same. It leaves the changes of the force's slopes to the miss, the gap and the rate."""
    miss = now.present_row_miss[row]
    force, slope, _ = row_law(now, p, row, miss)
    secant = slope
    if is_resolved_limit(now, p, row):
        gap, travel = row_gap(now, p, row), now.row_travel[row]
        softness, retreat = p.row_softness[row], row_times(now, p, row, now.retreat)
        last = inertia_of(p, softness) * (retreat - now.last_row_aref[row])
        factors = secants.gap_remainders(softness, p.row_invweight[row], gap, travel)
        if gap >= travel:
            factors *= secants.clearness(p, travel, 0.0, 0.0, miss + now.row_aref[row] + retreat)
        else:
            secant = now.row_stiffness[row] * secants.pushing_share(miss, last)
        last_force, speedup = force + secant * (miss - last), now.row_speedup[row] + lead_of(p) * retreat
        if ti.static(p.varies_law):  # noqa: SIM102
            if secants.is_moving(softness, gap, travel):
                idle = secants.idle_share(miss, last, force, -last, retreat)
                now.row_lag[row] = -secant * secants.lag(p, gap, travel, speedup, idle)
        jump = factors.dot(ti.Vector([last_force, force, secant]))
        timing = secants.timing(p, softness, gap, travel, speedup)
        now.row_slope_change[row] = ti.Vector([slope - secant, jump * timing[0], jump * timing[1]])
        release.note_row_loss(now, p, row, force, secant)
    return secant


@bookkeeping
def factorise_secants(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    for island in range(count_islands(now, p)):
        begin, end = run_of(now, p, island, DOFS)
        newton.start_hessian(now, p, begin, end)
        pace = pace_of(now, p, island)
        first, last = run_of(now, p, island, BLOCKS)
        for k in range(first, last):
            c = block_at(now, p, k)
            secant = block_secant(now, p, c, pace)
            if secant[0, 0] > 0 and not is_by_tree(now, p.is_deep):
                newton.add_block(now, p, c, 0 * now.aref[c], secant)
        first_row, last_row = run_of(now, p, island, ROWS)
        for k in range(first_row, last_row):
            row = row_at(now, p, k)
            if now.row_stiffness[row] > 0:
                newton.add_row(now, p, row, 0.0, row_secant(now, p, row))
        newton.factorise_hessian(now, p, begin, end)


@stage
def add_block_secant(now: dl.Frame, next: dl.Frame, p: dl.Frame, c: int) -> None:
    """A change of the contact's place and axes meets the last force, which differs by `force_change`."""
    if now.has_secant[c]:
        force, torque = in_world(now.axes[c], now.law[c], dl.detach(now.force_change[c]))
        now.wrench[now.sides[c, 0]] -= change_of(wrench_at(now.arms[c, 0], force, torque))
        now.wrench[now.sides[c, 1]] += change_of(wrench_at(now.arms[c, 1], force, torque))
        miss, gap, slope_change = now.block_miss[c], block_gap(now, p, c), dl.detach(now.slope_change[c])
        delay = dl.detach(now.timing[c]).dot(change_of(ti.Vector([gap, now.normal_rate[c]])))
        rows = dl.detach(now.jump[c]) * delay
        if ti.static(p.varies_law):
            _, slope, _ = block_law(now, c, miss, p.is_elliptic)
            lagging = dl.detach(now.lag[c]).dot(secants.softness_changes(p.pair_softness[now.pair[c]], gap))
            rows -= dl.detach(slope + slope_change)[:, 0] * lagging
            leaning = dl.detach(quotient(miss, now.friction[c])) * now.friction[c]
            leaning[0] = 0
            miss += leaning  # the cone leans with its friction, so more of that counts as more slip
        now.block_force[c] += rows - slope_change @ change_of(miss)


@stage
def exert_row_secant(now: dl.Frame, next: dl.Frame, p: dl.Frame, entry: int) -> None:
    row = p.entry_row[entry]
    if now.row_stiffness[row] > 0:
        motion = ti.Vector([now.row_acceleration[row] - now.row_aref[row], row_gap(now, p, row), now.row_rate[row]])
        force = dl.detach(now.row_slope_change[row]).dot(change_of(motion))
        if ti.static(p.varies_law):
            force += dl.detach(now.row_lag[row]).dot(secants.softness_changes(p.row_softness[row], motion[1]))
        now.force[p.row_dof[entry]] -= dl.detach(now.jacobian_entry[entry]) * force
