"""Finds the acceleration a at which M a + bias - Jᵀ f(J a - aref) is zero. Nothing here has a gradient.

That residual is the gradient of a convex cost, whose Hessian is H = M + Jᵀ (-df/dz) J. Newton's method with a line
search finds the minimum. It starts from a = 0, so a step depends on the state alone. It leaves H factorised for the
backward pass.
"""

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.articulated.dynamics.blocks import along_rows
from difflab.simulators.articulated.dynamics.deep_trees import factorise_tree, substitute_tree
from difflab.simulators.articulated.dynamics.matrices import (
    factorise,
    index_of,
    is_by_tree,
    start_of,
    substitute,
    times_mass,
)
from difflab.simulators.articulated.dynamics.rounding import check_acceleration
from difflab.simulators.articulated.dynamics.softness import SLIDING, block_law, row_law
from difflab.simulators.articulated.spatial import at_point, bookkeeping, epsilon, is_single, three

_ITERATIONS, _TRIALS = 200, 40
_FLAT = 0.03  # a line search ends where the slope has fallen to this share


@bookkeeping
def find_jacobian(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """A dof moves a body if the body's last dof is among its descendants, whose numbers follow its own."""
    n = now.v.shape[0]
    for c in range(now.blocks):
        axes, law, own, other = now.axes[c], now.law[c], now.sides[c, 0], now.sides[c, 1]
        arm, other_arm = now.arms[c, 0], now.arms[c, 1]
        for d in range(n):
            first = ti.select((d <= own) & (own <= p.dof_last[d]), 1.0, 0.0)
            second = ti.select((d <= other) & (other <= p.dof_last[d]), 1.0, 0.0)
            share = first - second
            linear = at_point(now.axis[d], first * arm - second * other_arm) + (share - 1) * three(now.axis[d], 3)
            now.jacobian[c * n + d] = along_rows(axes, law, linear, share * three(now.axis[d], 0), now.aref[c].n)


@func
def linearise(now: dl.Frame, p: dl.Frame) -> Value:
    """Puts H in `hessian`, or H - M in `added`, and minus the residual in `descent`. Returns the constraints' work."""
    n, work = now.v.shape[0], 0.0
    if is_by_tree(now, p.is_deep):
        for d in range(n):
            now.added[d] = 0.0
    else:
        for k in range(now.mass.shape[0]):
            now.hessian[k] = now.mass[k]
    for d in range(n):
        now.descent[d] = -now.needed[d]
    for c in range(now.blocks):
        force, slope, zone = block_law(now, c, now.miss[c], p.is_elliptic)
        now.zone[c], work = zone, work - force.dot(now.miss[c])
        if slope[0, 0] > 0 and not is_by_tree(now, p.is_deep):
            for i in range(n):
                column = now.jacobian[c * n + i]
                if column.norm_sqr() > 0:
                    now.descent[i] += column.dot(force)
                    pulled = slope @ column
                    for j in range(i + 1):
                        now.hessian[start_of(i) + j] += pulled.dot(now.jacobian[c * n + j])
    for row in range(p.rows_in_use):
        if now.row_stiffness[row] > 0:
            force, slope, zone = row_law(now, p, row, now.row_miss[row])
            now.row_zone[row], work = zone, work - force * now.row_miss[row]
            for entry in range(p.row_first[row], p.row_first[row + 1]):
                i, weight = p.row_dof[entry], now.jacobian_entry[entry]
                now.descent[i] += weight * force
                if is_by_tree(now, p.is_deep):
                    now.added[i] += slope * weight * weight
                else:
                    for other in range(p.row_first[row], entry + 1):
                        now.hessian[index_of(i, p.row_dof[other])] += slope * weight * now.jacobian_entry[other]
    return work


@func
def factorise_hessian(now: dl.Frame, p: dl.Frame) -> None:
    if is_by_tree(now, p.is_deep):
        factorise_tree(now.hessian_factor, now, p)
    else:
        factorise(now.hessian, now, p)


@func
def divide(now: dl.Frame, p: dl.Frame, vector: dl.Frame, is_deep: Static) -> None:
    """By H."""
    if is_by_tree(now, is_deep):
        substitute_tree(now.hessian_factor, now, p, vector)
    else:
        substitute(now.hessian, vector)


@func
def by_hessian(now: dl.Frame, p: dl.Frame, vector: dl.Frame) -> None:
    divide(now, p, vector, False)


@func
def by_deep_hessian(now: dl.Frame, p: dl.Frame, vector: dl.Frame) -> None:
    divide(now, p, vector, True)


@func
def spread_step(now: dl.Frame, p: dl.Frame) -> None:
    """What `step` changes: M step, and J step."""
    n = now.v.shape[0]
    if is_by_tree(now, p.is_deep):
        for d in range(n):
            now.step_force[d] = now.descent[d] - now.added[d] * now.step[d]
    else:
        times_mass(now, p, now.step, now.step_force)
    for c in range(now.blocks):
        change = 0 * now.miss[c]
        for d in range(n):
            change += now.step[d] * now.jacobian[c * n + d]
        now.step_miss[c] = change
    for row in range(p.rows_in_use):
        total = 0.0
        for entry in range(p.row_first[row], p.row_first[row + 1]):
            total += now.jacobian_entry[entry] * now.step[p.row_dof[entry]]
        now.row_step_miss[row] = total


@func
def constraints_along(now: dl.Frame, p: dl.Frame, length: Value) -> Value:
    """Their part of the cost's slope and curvature at `length` times the step, and if it is quadratic that far."""
    slope, curvature, is_quadratic = 0.0, 0.0, True
    for c in range(now.blocks):
        change = now.step_miss[c]
        force, stiffness, zone = block_law(now, c, now.miss[c] + length * change, p.is_elliptic)
        slope, curvature = slope - force.dot(change), curvature + change.dot(stiffness @ change)
        is_quadratic &= (zone == now.zone[c]) & (zone != SLIDING)
    for row in range(p.rows_in_use):
        if now.row_stiffness[row] > 0:
            change = now.row_step_miss[row]
            force, stiffness, zone = row_law(now, p, row, now.row_miss[row] + length * change)
            slope, curvature = slope - force * change, curvature + stiffness * change * change
            is_quadratic &= zone == now.row_zone[row]
    return slope, curvature, is_quadratic


@func
def search_line(now: dl.Frame, p: dl.Frame, decrement: Value, is_last: Value) -> Value:
    """How much of the step to take, and whether that ends the search. The cost's slope starts at -decrement."""
    at_start, inertial = 0.0, 0.0
    for d in range(now.v.shape[0]):
        at_start += now.step[d] * now.needed[d]
        inertial += now.step[d] * now.step_force[d]
    length, low, high, is_done = 1.0, 0.0, 1e30, is_last
    for trial in range(_TRIALS):
        slope, curvature, is_quadratic = constraints_along(now, p, length)
        slope += at_start + length * inertial
        is_done |= is_quadratic & (trial == 0)
        if is_done | (abs(slope) <= _FLAT * decrement):
            break
        low, high = ti.select(slope < 0, length, low), ti.select(slope < 0, high, length)
        length -= slope / (inertial + curvature)
        is_trusted = (length > low) & (length < high) & ((trial < 4) | (trial % 2 == 0) | (high == 1e30))
        length = ti.select(is_trusted, length, ti.min((low + high) / 2, 2 * low + 1))
    return length, is_done


@bookkeeping
def find_acceleration(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """`needed` is M a + bias. The decrement is twice the fall in cost that a whole step promises."""
    n, energy, before = now.v.shape[0], 0.0, 1e30
    for d in range(n):
        now.needed[d] = now.bias[d]
    for c in range(now.blocks):
        now.miss[c] = -now.aref[c]
    for row in range(p.rows_in_use):
        now.row_miss[row] = -now.row_aref[row]
    for _ in range(_ITERATIONS):
        work, decrement = linearise(now, p), 0.0
        factorise_hessian(now, p)
        for d in range(n):
            now.step[d] = now.descent[d]
        divide(now, p, now.step, p.is_deep)
        for d in range(n):
            decrement += now.step[d] * now.descent[d]
            work += now.qacc[d] * (now.needed[d] - now.bias[d])
        energy = work + decrement
        has_stalled = (decrement < epsilon(now) ** 0.8 * energy) & (decrement > before / 2)
        is_last = has_stalled | (not decrement > epsilon(now) ** 1.2 * energy)
        spread_step(now, p)
        length, is_done = search_line(now, p, decrement, is_last)
        for d in range(n):
            now.qacc[d] += length * now.step[d]
            now.needed[d] += length * now.step_force[d]
        if is_done:
            break
        before = decrement
        for c in range(now.blocks):
            now.miss[c] += length * now.step_miss[c]
        for row in range(p.rows_in_use):
            now.row_miss[row] += length * now.row_step_miss[row]


@bookkeeping
def find_tolerance(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """The residual counts as zero if it is far below the largest of the terms that cancel in it."""
    terms = 0.0
    for d in range(now.v.shape[0]):
        terms += abs(now.bias[d]) + now.mass[start_of(d) + d] * abs(now.qacc[d])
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
        divide(now, p, now.step, p.is_deep)
        check_acceleration(now, p, now.step)
