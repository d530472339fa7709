"""Takes from the velocity `free` all that would compress the fluid: `flow = free - mobility grad impulse`.

The impulse is the pressure times the stage's duration. It is the unknown of a `dl.Solve`, whose matrix is symmetric, so
the backward pass runs the same iteration. That works on a problem scaled to about 1, so that no square underflows.
"""

from typing import Any

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.fluid import multigrid, partitions
from difflab.simulators.fluid.grid import Grid, stride
from difflab.simulators.fluid.multigrid import is_live, prime
from difflab.simulators.fluid.solids import most_regions


def projection(
    grid: Grid, stage: int, guess: str, growth: tuple[int, int], impulse: str, flow: str, is_shown: bool
) -> list[Any]:
    """The solve starts from `guess` times the fraction `growth`. `is_shown` if its pressure goes into the state."""
    own = {**multigrid.tables(0), "stage": stage}
    unknown, seed, pairs = {**own, "impulse": impulse}, {"flow": "grad.free"}, len(grid.wrapping())
    find = [
        multigrid.reset,
        grid.over_faces(measure, flow="free"),
        grid.over_cells(begin, **unknown, guess=guess, grows_by=growth[0], grows_over=growth[1]),
        multigrid.iteration(grid, stage, impulse),
        *multigrid.wrapped(grid, 0, impulse),
    ]
    substitute = [
        multigrid.reset,
        *[fold.over(pairs)] * bool(pairs),
        grid.over_faces(measure_seeds, **seed),
        *[clear_totals.over(most_regions(grid)), grid.over_cells(sum_seeds, **own)] * is_shown,
        grid.over_cells(begin_adjoint, **own, **seed, is_shown=is_shown),
        multigrid.iteration(grid, stage, "solution"),
    ]
    residual = [partitions.balance.bind(**unknown, **grid.named_strides), grid.over_faces(diverge, **unknown)]
    residual[:0] = [repeat_in_ghosts.over(pairs).bind(impulse=impulse)] * bool(pairs)
    solve = dl.Solve(
        impulse, "divergence", find=find, stages=residual, tolerance=None, substitute=substitute, symmetric=True
    )
    return [solve, grid.over_faces(project, **unknown, flow=flow)]


@func
def slope(p: dl.Frame, field: dl.Frame, axis: Static, i: Value) -> Value:
    """Across a cell's lower face."""
    return field.flat[i] - field.flat[i - stride(p, axis)]


@func
def outflow(p: dl.Frame, flow: dl.Frame, i: Value) -> Value:
    total = 0.0
    for axis in ti.static(range(p.dimension)):
        total += flow[axis, i + stride(p, axis)] - flow[axis, i]
    return total


@func
def inverse_scale(now: dl.Frame, p: dl.Frame) -> Value:
    return ti.select(now.scale > p.tiny, 1 / now.scale, 0)


@func
def add_energy(now: dl.Frame, p: dl.Frame, flow: dl.Frame, i: Value, has_mobility: Static) -> None:
    """In the norm of the solve's error, a face counts the more, the less it lets through."""
    total = 0.0
    for axis in ti.static(range(p.dimension)):
        mobility = p.weights[p.stage, axis, i] if ti.static(has_mobility) else 1.0
        total += (inverse_scale(now, p) * flow[axis, i]) ** 2 / ti.select(mobility > 1e-30, mobility, 1)
    now.energy += total


@func
def add_to_region(totals: dl.Frame, region: Value, amount: Value) -> None:
    """The largest has a branch of its own, in which lanes can sum side by side."""
    if region == 1:
        totals[1] += amount
    elif region > 1:
        totals[region] += amount


@func
def of_region(totals: dl.Frame, region: Value) -> Value:
    found = 0.0
    if region == 1:
        found = totals[1]
    elif region > 1:
        found = totals[region]
    return found


@dl.bookkeeping(check_indices=False)
def measure(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    for axis in ti.static(range(p.dimension)):
        now.scale += abs(now.flow[axis, p.start + k])


@dl.bookkeeping(check_indices=False)
def measure_seeds(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    total = abs(now.right_side.flat[p.start + k])
    for axis in ti.static(range(p.dimension)):
        total += abs(now.flow[axis, p.start + k])
    now.scale += total


@dl.bookkeeping(check_indices=False)
def begin(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    i, growth = p.start + k, ti.select(inverse_scale(now, p) > 0, p.grows_by / p.grows_over, 0)
    now.impulse.flat[i] = ti.select(is_live(p, i), growth * now.guess.flat[i], 0)
    now.direction.flat[i] = 0
    prime(now, p, i, -inverse_scale(now, p) * (outflow(p, now.free, i) + growth * multigrid.product(p, now.guess, i)))
    add_energy(now, p, now.free, i, True)


@dl.bookkeeping(check_indices=False)
def ask_for_float64(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """In float32, rounding may keep the pressure of a region that is all but sealed from being found."""
    now.needs_float64 = p.has_leaks


@dl.bookkeeping(check_indices=False, in_any_order=True)
def fold(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """A periodic ghost's gradient belongs to the cell that it repeats."""
    now.right_side.flat[p.wrapping_0[k, 1]] += now.right_side.flat[p.wrapping_0[k, 0]]


@dl.bookkeeping(check_indices=False)
def clear_totals(now: dl.Frame, next: dl.Frame, p: dl.Frame, region: int) -> None:
    now.seed_totals[region] = 0


@dl.bookkeeping(check_indices=False)
def sum_seeds(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """In a sealed region they sum to 0. The rounding of the pressure's mean spoils that, and leaves no solution."""
    i = p.start + k
    add_to_region(now.seed_totals, p.region[i], ti.select(is_live(p, i), now.right_side.flat[i], 0))


@dl.bookkeeping(check_indices=False)
def begin_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    i = p.start + k
    seed = now.right_side.flat[i]
    if ti.static(p.is_shown):
        now.energy += ti.select(is_live(p, i), inverse_scale(now, p) * seed, 0) ** 2
        seed -= p.share_of_region[i] * of_region(now.seed_totals, p.region[i])
    now.solution.flat[i], now.direction.flat[i] = 0, 0
    prime(now, p, i, inverse_scale(now, p) * seed)
    add_energy(now, p, now.flow, i, False)


def repeat_in_ghosts_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int, grad: dl.Frame) -> None:
    ghost, cell = p.wrapping_0[k, 0], p.wrapping_0[k, 1]
    grad.now.impulse.flat[cell] += grad.now.impulse.flat[ghost]
    grad.now.impulse.flat[ghost] = 0


@dl.stage(adjoint=repeat_in_ghosts_adjoint, check_indices=False, check_order=False, tangent_from_adjoint=True)
def repeat_in_ghosts(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """The solve has filled the impulse's periodic ghosts. This does the same for its tangent."""


def diverge_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int, grad: dl.Frame) -> None:
    """Only a second derivative needs the impulse's gradient from here. The solve has made the first sum to zero."""
    i = p.start + k
    for axis in ti.static(range(p.dimension)):
        seed = -slope(p, grad.now.divergence, axis, i)
        grad.now.free[axis, i] = grad.now.free[axis, i] + seed
        grad.p.mobility[p.stage, axis, i] -= seed * slope(p, now.impulse, axis, i)
        through = dl.second_order_term(seed * p.mobility[p.stage, axis, i])
        grad.now.impulse.flat[i] += -through
        grad.now.impulse.flat[i - stride(p, axis)] += through


@dl.stage(adjoint=diverge_adjoint, check_indices=False, check_order=False)  # each stage uses `free` again
def diverge(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    i = p.start + k
    now.divergence.flat[i] = ti.select(is_live(p, i), outflow(p, now.free, i) + multigrid.product(p, now.impulse, i), 0)


def project_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int, grad: dl.Frame) -> None:
    i, total = p.start + k, 0.0
    for axis in ti.static(range(p.dimension)):
        seed, above = grad.now.flow[axis, i], i + stride(p, axis)
        total += p.mobility[p.stage, axis, above] * grad.now.flow[axis, above] - p.mobility[p.stage, axis, i] * seed
        grad.now.free[axis, i] = seed
        grad.p.mobility[p.stage, axis, i] -= seed * slope(p, now.impulse, axis, i)
    grad.now.impulse.flat[i] = grad.now.impulse.flat[i] + total


@dl.stage(adjoint=project_adjoint, check_indices=False, check_order=False)
def project(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    i = p.start + k
    for axis in ti.static(range(p.dimension)):
        now.flow[axis, i] = now.free[axis, i] - p.mobility[p.stage, axis, i] * slope(p, now.impulse, axis, i)
