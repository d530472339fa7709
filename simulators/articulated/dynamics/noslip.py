"""MuJoCo's `noslip`: sweeps of projected Gauss-Seidel make friction hard, while all other forces stay as they are.

They start from the soft solution, and end before they converge. What they change counts as a constant, so the
derivatives of a step are those of its soft solution. A `response` is M⁻¹ Jᵀ, the acceleration that a unit force causes.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.dynamics.islands import column_position, columns_of, dof_at
from difflab.simulators.articulated.dynamics.matrices import factorise, start_of, substitute
from difflab.simulators.articulated.dynamics.rows import FRICTION
from difflab.simulators.articulated.dynamics.softness import block_law, row_law
from difflab.simulators.articulated.spatial import epsilon, joined, quotient, stage, three

_ITERATIONS = 40  # for a force on its cone
_NEGLIGIBLE = 1e-10  # MuJoCo's bound there, on a response, a pivot and a rise in cost
_LOST_PIVOT = 30  # roundings of its diagonal entry
_NO_RESPONSE = 1e-15

constant = dl.bookkeeping(check_indices=False, check_order=False, second_order=True)  # to derivatives of any order


@func
def dof_of(now: dl.Frame, p: dl.Frame, columns: Value, k: Value) -> Value:
    return dof_at(now, column_position(p, columns, k), p.by_islands)


@func
def block_miss(now: dl.Frame, p: dl.Frame, c: Value) -> Value:
    count, columns = columns_of(now, p, c)
    miss = -now.aref[c]
    for k in range(count):
        d = dof_of(now, p, columns, k)
        miss += (now.soft_qacc[d] + now.qacc_change[d]) * now.jacobian[c * p.jacobian_columns + k]
    return miss


@func
def row_miss(now: dl.Frame, p: dl.Frame, row: Value) -> Value:
    miss = -now.row_aref[row]
    for entry in range(p.row_first[row], p.row_first[row + 1]):
        miss += now.jacobian_entry[entry] * (now.soft_qacc[p.row_dof[entry]] + now.qacc_change[p.row_dof[entry]])
    return miss


@func
def has_friction_loss(now: dl.Frame, p: dl.Frame, row: Value) -> Value:
    return (p.row_kind[row] == FRICTION) & (now.row_stiffness[row] > 0) & (p.row_force_range[row, 1] > 0)


@func
def respond_to_block(now: dl.Frame, p: dl.Frame, c: Value) -> None:
    """To each of its rows of friction. Only the groups of dofs that hold its two trees respond."""
    count, columns = columns_of(now, p, c)
    first, groups = c * p.jacobian_columns, ti.Vector([p.dof_group[now.sides[c, side]] for side in ti.static(range(2))])
    for k in range(count):
        now.response[first + k] = 0.0
    for row in range(1, now.law[c]):
        for k in range(count):
            now.pushed[dof_of(now, p, columns, k)] = now.jacobian[first + k, row]
        for side in range(ti.select(groups[0] == groups[1], 1, 2)):
            group = ti.select(side == 0, groups[0], groups[1])
            if group >= 0:
                begin, end = p.group_first[group], p.group_first[group + 1]
                substitute(now.mass_factor, p.matrix_rows, now, now.pushed, begin, end, False)
        for k in range(count):
            now.response[first + k, row] = now.pushed[dof_of(now, p, columns, k)]


@func
def respond_to_row(now: dl.Frame, p: dl.Frame, row: Value) -> None:
    n = now.v.shape[0]
    for d in range(n):
        now.pushed[d] = 0.0
    for entry in range(p.row_first[row], p.row_first[row + 1]):
        now.pushed[p.row_dof[entry]] += now.jacobian_entry[entry]
    substitute(now.mass_factor, p.matrix_rows, now, now.pushed, 0, n, False)
    for d in range(n):
        now.row_response[(row - p.first_friction_row) * n + d] = now.pushed[d]


@func
def start_block(now: dl.Frame, p: dl.Frame, c: Value) -> Value:
    """Notes its soft force, and the `grip` that bounds each row of a pyramid. Returns the cost of its softness."""
    miss, friction = block_miss(now, p, c), now.friction[c]
    force, _, _ = block_law(now, c, miss, p.is_elliptic)
    grip = 0 * force
    if ti.static(not p.is_elliptic):
        for k in ti.static(range(1, miss.n)):
            pushes = ti.max(-miss[0] - ti.Vector([1, -1]) * friction[k] * miss[k], 0)
            grip[k] = now.stiffness[c] * friction[k] * pushes.sum()
    now.soft_force[c], now.hard_force[c], now.grip[c] = force, force, grip
    return -force.dot(miss) / 2


@func
def sort_contacts(now: dl.Frame, p: dl.Frame) -> Value:
    """Those that can have friction, in MuJoCo's order. Returns their count."""
    count = 0
    for c in range(p.ties, now.blocks):
        if (now.law[c] > 1) & (now.soft_force[c, 0] > 0):
            k = count
            while k > 0:
                if p.pair_rank[now.pair[now.sweep_order[k - 1]]] <= p.pair_rank[now.pair[c]]:
                    break
                now.sweep_order[k] = now.sweep_order[k - 1]
                k -= 1
            now.sweep_order[k] = c
            count += 1
    return count


@func
def harden_row(now: dl.Frame, p: dl.Frame, row: Value) -> Value:
    """Returns the fall in cost."""
    n, miss, own = now.v.shape[0], row_miss(now, p, row), 0.0
    first = (row - p.first_friction_row) * n
    for entry in range(p.row_first[row], p.row_first[row + 1]):
        own += now.jacobian_entry[entry] * now.row_response[first + p.row_dof[entry]]
    bound, before = p.row_force_range[row, 1], now.hard_row_force[row]
    change = ti.math.clamp(before - quotient(miss, own), -bound, bound) - before
    now.hard_row_force[row] = before + change
    for d in range(n):
        now.qacc_change[d] += change * now.row_response[first + d]
    return -change * (miss + own * change / 2)


@func
def solve_definite(matrix: Value, vector: Value) -> Value:
    """Also returns the pivots."""
    A, x = matrix, vector
    for k in ti.static(range(x.n)):
        for i in ti.static(range(x.n)):
            if ti.static(i != k):
                share = quotient(A[i, k], A[k, k])
                x[i] -= share * x[k]
                for j in ti.static(range(k + 1, x.n)):
                    A[i, j] -= share * A[k, j]
    pivots = ti.Vector([A[k, k] for k in ti.static(range(x.n))])
    return x / ti.select(pivots > 0, pivots, 1), pivots


@func
def is_singular(now: dl.Frame, A: Value, dimension: Value) -> Value:
    """By MuJoCo's rule, which is the determinant's for up to three rows of friction; or else by rounding."""
    _, pivots = solve_definite(A, 0 * A[0, :])
    determinant, is_lost = 1.0, False
    for k in ti.static(range(A.n)):
        determinant *= pivots[k]
        is_lost |= pivots[k] < _LOST_PIVOT * epsilon(now) * A[k, k]
    return is_lost | (ti.select(dimension <= 4, determinant, pivots.min()) < _NEGLIGIBLE)


@func
def minimise_in_ball(now: dl.Frame, A: Value, b: Value, radius: Value) -> Value:
    """The x of at most that length with the least x · (A x / 2 + b), by Moré and Sorensen's method."""
    multiplier, x = 0.0, 0 * b
    for _ in range(_ITERATIONS):
        shifted = A + multiplier * ti.Matrix.identity(float, b.n)
        x, _pivots = solve_definite(shifted, -b / radius)
        if not x.norm() > 1 + 100 * epsilon(now):
            break
        slope, _pivots = solve_definite(shifted, x)
        multiplier += (x.norm() - 1) * x.norm_sqr() / x.dot(slope)
    return radius * x / ti.max(x.norm(), 1)


@func
def elliptic_change(now: dl.Frame, c: Value, A: Value, miss: Value) -> Value:
    """Where the dofs cannot slide along each row of friction, as in a planar robot, MuJoCo tries no friction at all."""
    before = now.hard_force[c]
    is_friction = ti.Vector([(k > 0) & (k < now.law[c]) for k in ti.static(range(miss.n))])
    scale = ti.select(is_friction, now.friction[c], 0)
    scaled, linear, force = A * scale.outer_product(scale), scale * (miss - A @ before), 0 * miss
    for k in ti.static(range(miss.n)):
        scaled[k, k] = ti.select(is_friction[k], ti.max(A[k, k], _NEGLIGIBLE) * scale[k] ** 2, 1)
        linear[k] = ti.select(A[k, k] > _NEGLIGIBLE, linear[k], 0)  # it would be rounding
    if not is_singular(now, scaled, now.law[c]):
        force = scale * minimise_in_ball(now, scaled, linear, before[0])
    change = ti.select(is_friction, force - before, 0)
    return ti.select(change.dot(miss + A @ change / 2) > _NEGLIGIBLE, 0, change)


@func
def harden_block(now: dl.Frame, p: dl.Frame, c: Value) -> Value:
    """A pyramid's rows take turns, and an ellipse's go together. Returns the fall in cost."""
    count, columns = columns_of(now, p, c)
    miss, before, grip, first = block_miss(now, p, c), now.hard_force[c], now.grip[c], c * p.jacobian_columns
    A, change = ti.Matrix.zero(float, miss.n, miss.n), 0 * miss
    for k in range(count):
        A += now.jacobian[first + k].outer_product(now.response[first + k])
    if ti.static(p.is_elliptic):
        change = elliptic_change(now, c, A, miss)
    else:
        for k in ti.static(range(1, miss.n)):
            wanted = ti.select(A[k, k] > _NO_RESPONSE, before[k] - quotient((miss + A @ change)[k], A[k, k]), 0)
            change[k] = ti.math.clamp(wanted, -grip[k], grip[k]) - before[k]
    now.hard_force[c] = before + change
    for k in range(count):
        now.qacc_change[dof_of(now, p, columns, k)] += now.response[first + k].dot(change)
    return -change.dot(miss + A @ change / 2)


@constant
def suppress_slip(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """The sweeps end early once the cost hardly falls. The first also counts the softness that it leaves out."""
    fall, trace = 0.0, 0.0
    for k in range(now.mass.shape[0]):
        now.mass_factor[k] = now.mass[k]
    for group in range(p.group_first.shape[0] - 1):
        factorise(now.mass_factor, p.matrix_rows, now, p, p.group_first[group], p.group_first[group + 1], False)
    for d in range(now.v.shape[0]):
        trace += now.mass[start_of(p, d) + d]
    for c in range(now.blocks):
        fall += start_block(now, p, c)
    for row in range(p.rows_in_use):
        if now.row_stiffness[row] > 0:
            force, _, _ = row_law(now, p, row, row_miss(now, p, row))
            now.hard_row_force[row] = force
            fall += force * force / (2 * now.row_stiffness[row])
            if has_friction_loss(now, p, row):
                respond_to_row(now, p, row)
    contacts = sort_contacts(now, p)
    for k in range(contacts):
        respond_to_block(now, p, now.sweep_order[k])
    for _ in range(p.noslip_iterations):
        for row in range(p.first_friction_row, p.rows_in_use):
            if has_friction_loss(now, p, row):
                fall += harden_row(now, p, row)
        for k in range(contacts):
            fall += harden_block(now, p, now.sweep_order[k])
        if fall < p.noslip_tolerance * trace:
            break
        fall = 0.0


@constant
def find_wrench_change(now: dl.Frame, next: dl.Frame, p: dl.Frame, c: int) -> None:
    """On a block's first side, for sensors."""
    change, back = now.hard_force[c] - now.soft_force[c], now.axes[c].transpose()
    now.wrench_change[c] = joined(
        back @ three(change, 3) if ti.static(change.n == 6) else 0 * three(change, 0), back @ three(change, 0)
    )


@constant
def find_row_change(now: dl.Frame, next: dl.Frame, p: dl.Frame, row: int) -> None:
    """What a row's acceleration lacks for its soft law to give the hard force, for sensors."""
    if has_friction_loss(now, p, row):
        wanted = now.row_aref[row] - now.hard_row_force[row] / now.row_stiffness[row]
        now.row_change[row] = wanted - now.solved_row_acceleration[row]


@stage
def add_acceleration_change(now: dl.Frame, next: dl.Frame, p: dl.Frame, d: int) -> None:
    now.qacc[d] = now.soft_qacc[d] + now.qacc_change[d]


@stage
def add_wrench_change(now: dl.Frame, next: dl.Frame, p: dl.Frame, c: int) -> None:
    now.block_wrench[c] += now.wrench_change[c]


@stage
def add_row_change(now: dl.Frame, next: dl.Frame, p: dl.Frame, row: int) -> None:
    now.solved_row_acceleration[row] += now.row_change[row]
