"""Finds the acceleration a at which M a + bias - Jᵀ f(J a - aref) is zero. Nothing here has a gradient.

That residual is the gradient of a convex cost, whose Hessian is H = M + Jᵀ (-df/dz) J. Newton's method with a line
search finds the minimum. It starts from a = 0, so a step depends on the state alone. It leaves H factorised for the
backward pass. Each island has its own search.
"""

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.articulated.dynamics.blocks import along_rows
from difflab.simulators.articulated.dynamics.deep_trees import factorise_tree, substitute_tree
from difflab.simulators.articulated.dynamics.islands import (
    BLOCKS,
    DOFS,
    ROWS,
    block_at,
    column_position,
    columns_of,
    count_islands,
    dof_at,
    position_of,
    row_at,
    run_of,
)
from difflab.simulators.articulated.dynamics.matrices import factorise, is_by_tree, start_of, substitute, times_mass_row
from difflab.simulators.articulated.dynamics.rounding import check_acceleration
from difflab.simulators.articulated.dynamics.softness import SLIDING, block_law, row_law
from difflab.simulators.articulated.spatial import at_point, bookkeeping, epsilon, is_single, three

_ITERATIONS, _TRIALS = 200, 40
_STALLS = 4  # iterations with little gain before rounding is blamed. A light body's change of zone looks the same.
_FLAT = 0.03  # a line search ends where the slope has fallen to this share


@bookkeeping
def find_jacobian(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """A dof moves a body if the body's last dof is among its descendants, whose numbers follow its own."""
    for c in range(now.blocks):
        axes, law, own, other = now.axes[c], now.law[c], now.sides[c, 0], now.sides[c, 1]
        arm, other_arm = now.arms[c, 0], now.arms[c, 1]
        count, columns = columns_of(now, p, c)
        for k in range(count):
            d = dof_at(now, column_position(p, columns, k), p.by_islands)
            first = ti.select((d <= own) & (own <= p.dof_last[d]), 1.0, 0.0)
            second = ti.select((d <= other) & (other <= p.dof_last[d]), 1.0, 0.0)
            share = first - second
            linear = at_point(now.axis[d], first * arm - second * other_arm) + (share - 1) * three(now.axis[d], 3)
            column = along_rows(axes, law, linear, share * three(now.axis[d], 0), now.aref[c].n)
            now.jacobian[c * p.jacobian_columns + k] = column


@func
def hessian_start(now: dl.Frame, p: dl.Frame, position: Value) -> Value:
    return now.hessian_rows[position, 0] if ti.static(p.by_islands) else start_of(p, position)


@func
def start_hessian(now: dl.Frame, p: dl.Frame, begin: Value, end: Value) -> None:
    """As M."""
    if ti.static(p.by_islands):
        for k in range(begin, end):
            d = now.dof_order[k]
            start, first = now.hessian_rows[k]
            own = k - d + p.matrix_rows[d, 1]
            for j in range(first, own):
                now.hessian[start + j] = 0.0
            for j in range(own, k + 1):
                now.hessian[start + j] = now.mass[start_of(p, d) + d - k + j]
    elif is_by_tree(now, p.is_deep):
        for d in range(begin, end):
            now.added[d] = 0.0
    else:
        for k in range(now.mass.shape[0]):
            now.hessian[k] = now.mass[k]


@func
def add_block(now: dl.Frame, p: dl.Frame, c: Value, force: Value, slope: Value) -> None:
    count, columns = columns_of(now, p, c)
    first = c * p.jacobian_columns
    for i in range(count):
        column = now.jacobian[first + i]
        if column.norm_sqr() > 0:
            position, pulled = column_position(p, columns, i), slope @ column
            now.descent[dof_at(now, position, p.by_islands)] += column.dot(force)
            start = hessian_start(now, p, position)
            for j in range(i + 1):
                now.hessian[start + column_position(p, columns, j)] += pulled.dot(now.jacobian[first + j])


@func
def add_row(now: dl.Frame, p: dl.Frame, row: Value, force: Value, slope: Value) -> None:
    for entry in range(p.row_first[row], p.row_first[row + 1]):
        d, weight = p.row_dof[entry], now.jacobian_entry[entry]
        now.descent[d] += weight * force
        if is_by_tree(now, p.is_deep):
            now.added[d] += slope * weight * weight
        else:
            for other in range(p.row_first[row], entry + 1):
                i, j = position_of(now, p, d), position_of(now, p, p.row_dof[other])
                at = hessian_start(now, p, ti.max(i, j)) + ti.min(i, j)
                now.hessian[at] += slope * weight * now.jacobian_entry[other]


@func
def linearise(now: dl.Frame, p: dl.Frame, island: Value) -> Value:
    """Puts H in `hessian`, or H - M in `added`, and minus the residual in `descent`. Returns the constraints' work."""
    begin, end = run_of(now, p, island, DOFS)
    start_hessian(now, p, begin, end)
    for k in range(begin, end):
        d = dof_at(now, k, p.by_islands)
        now.descent[d] = -now.needed[d]
    work = 0.0
    first, last = run_of(now, p, island, BLOCKS)
    for k in range(first, last):
        c = block_at(now, p, k)
        force, slope, zone = block_law(now, c, now.miss[c], p.is_elliptic)
        now.zone[c], work = zone, work - force.dot(now.miss[c])
        if slope[0, 0] > 0 and not is_by_tree(now, p.is_deep):
            add_block(now, p, c, force, slope)
    first_row, last_row = run_of(now, p, island, ROWS)
    for k in range(first_row, last_row):
        row = row_at(now, p, k)
        if now.row_stiffness[row] > 0:
            force, slope, zone = row_law(now, p, row, now.row_miss[row])
            now.row_zone[row], work = zone, work - force * now.row_miss[row]
            add_row(now, p, row, force, slope)
    return work


@func
def factorise_hessian(now: dl.Frame, p: dl.Frame, begin: Value, end: Value) -> None:
    if ti.static(p.by_islands):
        factorise(now.hessian, now.hessian_rows, now, p, begin, end, True)
    elif is_by_tree(now, p.is_deep):
        factorise_tree(now.hessian_factor, now, p)
    else:
        factorise(now.hessian, p.matrix_rows, now, p, begin, end, False)


@func
def divide(
    now: dl.Frame, p: dl.Frame, vector: dl.Frame, begin: Value, end: Value, is_deep: Static, by_islands: Static
) -> None:
    """By H."""
    if ti.static(by_islands):
        substitute(now.hessian, now.hessian_rows, now, vector, begin, end, True)
    elif is_by_tree(now, is_deep):
        substitute_tree(now.hessian_factor, now, p, vector)
    else:
        substitute(now.hessian, p.matrix_rows, now, vector, begin, end, False)


@func
def by_hessian(now: dl.Frame, p: dl.Frame, vector: dl.Frame) -> None:
    divide(now, p, vector, 0, vector.shape[0], False, False)


@func
def by_deep_hessian(now: dl.Frame, p: dl.Frame, vector: dl.Frame) -> None:
    divide(now, p, vector, 0, vector.shape[0], True, False)


@func
def by_islands_hessian(now: dl.Frame, p: dl.Frame, vector: dl.Frame) -> None:
    divide(now, p, vector, 0, vector.shape[0], False, True)


@func
def block_times(now: dl.Frame, p: dl.Frame, c: Value, vector: dl.Frame) -> Value:
    """A block's Jacobian times a vector over the dofs."""
    count, columns = columns_of(now, p, c)
    total = 0 * now.aref[c]
    for k in range(count):
        d = dof_at(now, column_position(p, columns, k), p.by_islands)
        total += vector[d] * now.jacobian[c * p.jacobian_columns + k]
    return total


@func
def row_times(now: dl.Frame, p: dl.Frame, row: Value, vector: dl.Frame) -> Value:
    total = 0.0
    for entry in range(p.row_first[row], p.row_first[row + 1]):
        total += now.jacobian_entry[entry] * vector[p.row_dof[entry]]
    return total


@func
def spread_step(now: dl.Frame, p: dl.Frame, island: Value) -> None:
    """What `step` changes: M step, and J step."""
    begin, end = run_of(now, p, island, DOFS)
    if is_by_tree(now, p.is_deep):
        for d in range(begin, end):
            now.step_force[d] = now.descent[d] - now.added[d] * now.step[d]
    else:
        for k in range(begin, end):
            times_mass_row(now, p, now.step, now.step_force, dof_at(now, k, p.by_islands))
    first, last = run_of(now, p, island, BLOCKS)
    for k in range(first, last):
        c = block_at(now, p, k)
        now.step_miss[c] = block_times(now, p, c, now.step)
    first_row, last_row = run_of(now, p, island, ROWS)
    for k in range(first_row, last_row):
        row = row_at(now, p, k)
        now.row_step_miss[row] = row_times(now, p, row, now.step)


@func
def constraints_along(now: dl.Frame, p: dl.Frame, island: Value, length: Value) -> Value:
    """Their part of the cost's slope and curvature at `length` times the step, and if it is quadratic that far."""
    slope, curvature, is_quadratic = 0.0, 0.0, True
    first, last = run_of(now, p, island, BLOCKS)
    for k in range(first, last):
        c = block_at(now, p, k)
        change = now.step_miss[c]
        force, stiffness, zone = block_law(now, c, now.miss[c] + length * change, p.is_elliptic)
        slope, curvature = slope - force.dot(change), curvature + change.dot(stiffness @ change)
        is_quadratic &= (zone == now.zone[c]) & (zone != SLIDING)
    first_row, last_row = run_of(now, p, island, ROWS)
    for k in range(first_row, last_row):
        row = row_at(now, p, k)
        if now.row_stiffness[row] > 0:
            change = now.row_step_miss[row]
            force, stiffness, zone = row_law(now, p, row, now.row_miss[row] + length * change)
            slope, curvature = slope - force * change, curvature + stiffness * change * change
            is_quadratic &= zone == now.row_zone[row]
    return slope, curvature, is_quadratic


@func
def search_line(now: dl.Frame, p: dl.Frame, island: Value, decrement: Value, is_last: Value) -> Value:
    """How much of the step to take, and whether that ends the search. The cost's slope starts at -decrement."""
    at_start, inertial = 0.0, 0.0
    begin, end = run_of(now, p, island, DOFS)
    for k in range(begin, end):
        d = dof_at(now, k, p.by_islands)
        at_start += now.step[d] * now.needed[d]
        inertial += now.step[d] * now.step_force[d]
    length, low, high, is_done = 1.0, 0.0, 1e30, is_last
    for trial in range(_TRIALS):
        slope, curvature, is_quadratic = constraints_along(now, p, island, length)
        slope += at_start + length * inertial
        is_done |= is_quadratic & (trial == 0)
        if is_done | (abs(slope) <= _FLAT * decrement):
            break
        low, high = ti.select(slope < 0, length, low), ti.select(slope < 0, high, length)
        length -= slope / (inertial + curvature)
        is_trusted = (length > low) & (length < high) & ((trial < 4) | (trial % 2 == 0) | (high == 1e30))
        length = ti.select(is_trusted, length, ti.min((low + high) / 2, 2 * low + 1))
    return length, is_done


@func
def advance_misses(now: dl.Frame, p: dl.Frame, island: Value, length: Value) -> None:
    first, last = run_of(now, p, island, BLOCKS)
    for k in range(first, last):
        c = block_at(now, p, k)
        now.miss[c] += length * now.step_miss[c]
    first_row, last_row = run_of(now, p, island, ROWS)
    for k in range(first_row, last_row):
        row = row_at(now, p, k)
        now.row_miss[row] += length * now.row_step_miss[row]


@func
def solve_island(now: dl.Frame, p: dl.Frame, island: Value) -> None:
    """`needed` is M a + bias. The decrement is twice the fall in cost that a whole step promises."""
    begin, end = run_of(now, p, island, DOFS)
    before, stalls = 1e30, 0
    for _ in range(_ITERATIONS):
        work, decrement = linearise(now, p, island), 0.0
        factorise_hessian(now, p, begin, end)
        for k in range(begin, end):
            d = dof_at(now, k, p.by_islands)
            now.step[d] = now.descent[d]
        divide(now, p, now.step, begin, end, p.is_deep, p.by_islands)
        for k in range(begin, end):
            d = dof_at(now, k, p.by_islands)
            decrement += now.step[d] * now.descent[d]
            work += now.qacc[d] * (now.needed[d] - now.bias[d])
        energy = work + decrement
        stalls += int((decrement < epsilon(now) ** 0.8 * energy) & (decrement > before / 2))
        is_last = (stalls >= _STALLS) | (not decrement > epsilon(now) ** 1.2 * energy)
        spread_step(now, p, island)
        length, is_done = search_line(now, p, island, decrement, is_last)
        for k in range(begin, end):
            d = dof_at(now, k, p.by_islands)
            now.qacc[d] += length * now.step[d]
            now.needed[d] += length * now.step_force[d]
        if is_done:
            break
        before = decrement
        advance_misses(now, p, island, length)


@bookkeeping
def find_acceleration(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    for d in range(now.v.shape[0]):
        now.needed[d] = now.bias[d]
    for c in range(now.blocks):
        now.miss[c] = -now.aref[c]
    for row in range(p.rows_in_use):
        now.row_miss[row] = -now.row_aref[row]
    for island in range(count_islands(now, p)):
        solve_island(now, p, island)


@bookkeeping
def find_tolerance(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """The residual counts as zero if it is far below the largest of the terms that cancel in it."""
    terms = 0.0
    for d in range(now.v.shape[0]):
        terms += abs(now.bias[d]) + now.mass[start_of(p, d) + d] * abs(now.qacc[d])
    for c in range(now.blocks):
        terms += now.stiffness[c] * abs(now.aref[c]).sum() * (1 + abs(now.arms[c]).sum())
    for row in range(p.rows_in_use):
        terms += now.row_stiffness[row] * abs(now.row_aref[row])
    now.tolerance = 30 * ti.sqrt(epsilon(now)) * terms + 1e-20


@bookkeeping
def check_residual(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """Inverse dynamics rounds otherwise than the search did. So a Newton step from its residual is like the error."""
    if ti.static(is_single(now)):
        for d in range(now.v.shape[0]):
            now.step[d] = now.force[d]
            if not abs(now.force[d]) <= now.tolerance:
                now.needs_float64 = 1
        divide(now, p, now.step, 0, now.v.shape[0], p.is_deep, p.by_islands)
        check_acceleration(now, p, now.step)
