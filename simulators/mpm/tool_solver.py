"""Finds how the twists of all free tools change, at once, so that a load reaches the floor through any stack.

The change u is where `mass u - wrench - J^T impulse(J u)` is zero, with the rows J of `bumps.py`. A row's impulse is
that of the solve before, less a stiffness times what the row still misses: an augmented Lagrangian. Coulomb's bound
comes from the solve before too. So each solve is convex, and Newton's method with a line search ends at any ratio
of masses. Its gradient is implicit. Nothing is kept from one substep to the next.

Newton's method works in float64: float32 would lose a light tool's mass beside the stiffness that a heavy one needs.
Fields have the simulator's precision, so each entry of the Hessian is stored as the sum of two.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.contact import STILL
from difflab.simulators.mpm import bumps, twists

UNSOLVED = "the contacts between tools were not resolved. Bring their masses nearer to each other."
_PIN_STIFFNESS = 100  # of a bump's: a pin has one solve, and less room
_ITERATIONS, _TRIALS = 200, 40
_FLAT = 0.01  # a line search ends where the slope has fallen to this share
_SLOW = 3e-6  # a distance in a substep. With the speed of a fall, it is the scale of a step where all is at rest.
_MOST_SMALL_STEPS = 6  # after which it is rounding that changes which rows act


@dl.stage(check_indices=False)
def find_miss(now: dl.Frame, next: dl.Frame, p: dl.Frame, row: int) -> None:
    """A row's relative velocity before the change, less what it must be."""
    now.miss[row] = bumps.relative_velocity(now, p, row, now.before) - now.row_parting[row] * now.row_normal[row]


@func
def row_law(now: dl.Frame, p: dl.Frame, row: Value, miss: Value) -> Value:
    """The impulse on the first body; minus its derivative; and its zone: whether it presses, and whether it slips."""
    normal, earlier, stiffness = now.row_normal[row], 0 * miss, p.bump_stiffness
    if bumps.is_pin(now, p, row):
        stiffness *= _PIN_STIFFNESS
    else:
        earlier = now.earlier[row]
    trial, earlier_load = earlier - stiffness * miss, ti.max(earlier.dot(normal), 0)
    load = trial.dot(normal)
    sticking, bound = trial - load * normal, now.row_friction[row] * earlier_load
    size = ti.sqrt(sticking.norm_sqr() + (STILL * earlier_load) ** 2 + 1e-24)
    share, slip = bound / ti.max(size, bound), ti.select(size > bound, sticking / size, 0)
    slope = stiffness * stiffness_shares(precise(normal), precise(slip), load > 0, share)
    return ti.select(load > 0, load, 0) * normal + share * sticking, slope, int(load > 0) + 2 * int(size > bound)


@func
def stiffness_shares(normal: Value, slip: Value, is_pressed: Value, share: Value) -> Value:
    """Along the normal, and across it. Neither vector is of exactly unit length, and no share may be negative."""
    along = normal.outer_product(normal) / ti.max(normal.norm_sqr(), 0.5)
    tangent = slip - along @ slip
    across = (
        ti.Matrix.identity(ti.f64, normal.n) - along - tangent.outer_product(tangent) / ti.max(tangent.norm_sqr(), 1)
    )
    return ti.select(is_pressed, along, 0) + share * across


@func
def row_impulse(now: dl.Frame, p: dl.Frame, row: Value) -> Value:
    impulse, _slope, _zone = row_law(now, p, row, now.miss[row] + bumps.relative_velocity(now, p, row, now.change))
    return impulse


@dl.stage(check_indices=False)
def add_inertia(now: dl.Frame, next: dl.Frame, p: dl.Frame, body: int) -> None:
    now.imbalance[body] += now.mass[body] @ now.change[body] - now.wrench[body]


@dl.stage(check_indices=False)
def add_row(now: dl.Frame, next: dl.Frame, p: dl.Frame, row: int) -> None:
    impulse, (a, b) = row_impulse(now, p, row), bumps.bodies_of(now, p, row)
    now.imbalance[a] -= moved_by(now, p, row, 0, a).transpose() @ impulse
    now.imbalance[b] -= moved_by(now, p, row, 1, b).transpose() @ impulse


@dl.stage(check_indices=False)
def keep_impulse(now: dl.Frame, next: dl.Frame, p: dl.Frame, row: int) -> None:
    now.impulse[row] = row_impulse(now, p, row)


@func
def moved_by(now: dl.Frame, p: dl.Frame, row: Value, side: Value, body: Value) -> Value:
    """The row's Jacobian to one of its bodies. That to a body which is not free is zero."""
    return ti.select(twists.is_free(p, body), 1 - 2 * side, 0) * twists.jacobian(now.row_arms[row, side])


@func
def rows_in_use(now: dl.Frame) -> Value:
    return ti.min(now.row_count, now.row.shape[0])


@func
def entry(now: dl.Frame, r: Value, c: Value) -> Value:
    return precise(now.hessian[r, c, 0]) + now.hessian[r, c, 1]


@func
def set_entry(now: dl.Frame, r: Value, c: Value, value: Value) -> None:
    rounded = ti.cast(value, float)
    now.hessian[r, c, 0], now.hessian[r, c, 1] = rounded, ti.cast(value - rounded, float)


@func
def add_block(now: dl.Frame, top: Value, left: Value, block: Value) -> None:
    for r, c in ti.static(ti.ndrange(block.n, block.m)):
        set_entry(now, top + r, left + c, entry(now, top + r, left + c) + block[r, c])


@func
def precise(value: Value) -> Value:
    return ti.cast(value, ti.f64)


@func
def precise_rate(now: dl.Frame, p: dl.Frame, row: Value, of: dl.Frame) -> Value:
    """The row's relative velocity from the free bodies' twists."""
    a, b = bumps.bodies_of(now, p, row)
    return moved_by(now, p, row, 0, a) @ precise(of[a]) + moved_by(now, p, row, 1, b) @ precise(of[b])


@func
def linearise(now: dl.Frame, p: dl.Frame) -> Value:
    """Fills `hessian`, and `step` with minus the residual. Returns a hash of the rows' zones."""
    size, width = now.hessian.shape[1], ti.static(twists.SIZE[p.dimension])  # a last row sums up the step
    for r in range(size + 1):
        for c in range(size):
            now.hessian[r, c, 0], now.hessian[r, c, 1] = 0, 0
    for body in range(now.change.shape[0]):
        add_block(now, body * width, body * width, now.mass[body])
        add_block(now, size, body * width, ti.Matrix.rows([now.wrench[body] - now.mass[body] @ now.change[body]]))
    zones = 0
    for row in range(rows_in_use(now)):
        impulse, slope, zone = row_law(now, p, row, now.miss[row] + precise_rate(now, p, row, now.change))
        zones, (a, b) = (5 * zones + zone) % 1000003, bumps.bodies_of(now, p, row)
        sides = 2 * int(impulse.any() or slope.any())
        for side in range(sides):
            body = ti.select(side == 0, a, b)
            if twists.is_free(p, body):
                own = moved_by(now, p, row, side, body).transpose()
                add_block(now, size, body * width, ti.Matrix.rows([own @ impulse]))
                for other_side in range(sides):
                    other = ti.select(other_side == 0, a, b)
                    if other <= body:
                        block = own @ slope @ moved_by(now, p, row, other_side, other)
                        add_block(now, body * width, other * width, block)
    for c in range(size):
        now.step.flat[c] = now.hessian[size, c, 0]
    return zones


@func
def factorise(now: dl.Frame) -> None:
    """Cholesky's factor, in place of the lower triangle. It skips the zeros between tools that do not touch."""
    for r in range(now.hessian.shape[1]):
        first = 0
        while first < r and entry(now, r, first) == 0:
            first += 1
        for c in range(first, r + 1):
            whole = entry(now, r, c)
            rest = whole
            for inner in range(first, c):
                rest -= entry(now, r, inner) * entry(now, c, inner)
            set_entry(now, r, c, rest / entry(now, c, c) if c < r else ti.sqrt(ti.max(rest, 1e-14 * whole)))


@func
def by_hessian(now: dl.Frame, p: dl.Frame, vector: dl.Frame) -> None:
    """Replaces `vector` by the inverse of the factorised Hessian times it."""
    size = now.hessian.shape[1]
    for r in range(size):
        rest = precise(vector.flat[r])
        for c in range(r):
            rest -= entry(now, r, c) * vector.flat[c]
        vector.flat[r] = ti.cast(rest / entry(now, r, r), float)
    for from_end in range(size):
        c = size - 1 - from_end
        rest = precise(vector.flat[c])
        for r in range(c + 1, size):
            rest -= entry(now, r, c) * vector.flat[r]
        vector.flat[c] = ti.cast(rest / entry(now, c, c), float)


@func
def along_step(now: dl.Frame, p: dl.Frame, length: Value) -> Value:
    """The slope and the curvature of the cost, at `length` times the step."""
    slope, curvature = precise(0.0), precise(0.0)
    for body in range(now.change.shape[0]):
        step = precise(now.step[body])
        inertial = step.dot(now.mass[body] @ step)
        slope += step.dot(now.mass[body] @ now.change[body] - now.wrench[body]) + length * inertial
        curvature += inertial
    for row in range(rows_in_use(now)):
        miss, rate = now.miss[row] + precise_rate(now, p, row, now.change), precise_rate(now, p, row, now.step)
        impulse, stiffness, _zone = row_law(now, p, row, miss + length * rate)
        slope, curvature = slope - impulse.dot(rate), curvature + rate.dot(stiffness @ rate)
    return ti.cast(slope, float), ti.cast(curvature, float)


@func
def search_line(now: dl.Frame, p: dl.Frame) -> Value:
    """How much of the step to take: Newton's method on the slope, kept within a bracket."""
    length, low, high, descent = 0.0, 0.0, 1e30, 0.0
    for trial in range(_TRIALS):
        slope, curvature = along_step(now, p, length)
        descent = ti.select(trial == 0, -slope, descent)
        if not (descent > 0 and abs(slope) > _FLAT * descent and high - low > 1e-4 * high):
            break
        low, high = ti.select(slope < 0, length, low), ti.select(slope < 0, high, length)
        length -= slope / curvature
        is_trusted = (length > low) & (length < high) & ((trial < 4) | (trial % 2 == 0) | (high == 1e30))
        length = ti.select(is_trusted, length, ti.min((low + high) / 2, 2 * low + 1))
    return length


@dl.bookkeeping(check_indices=False)
def find_change(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """It ends once a small step has left each row in its zone, with the Hessian factorised for the backward pass."""
    for body in range(now.change.shape[0]):
        now.change[body] = now.guess[body]
    zones, small_steps, was_small = -1, 0, False
    for iteration in range(_ITERATIONS + 1):
        earlier_zones, zones = zones, linearise(now, p)
        factorise(now)
        if was_small and (zones == earlier_zones or small_steps >= _MOST_SMALL_STEPS):
            break
        if iteration == _ITERATIONS:
            now.is_unsolved = 1
        by_hessian(now, p, now.step)
        length, moved, speed = search_line(now, p), 0.0, p.dt * abs(p.gravity[:]).sum() + _SLOW / p.dt
        for body in range(now.change.shape[0]):
            now.change[body] += length * now.step[body]
            moved += abs(ti.min(length, 1) * now.step[body]).sum()
            speed += abs(now.change[body]).sum() + 0.01 * abs(now.before[body]).sum()
        was_small = rows_in_use(now) == 0 or not moved > ti.sqrt(p.rounding) * speed
        small_steps = ti.select(was_small, small_steps + 1, 0)
