"""Carries the smoke by overlaps of intervals, so that none is lost or made, at any speed.

In a pass, a cell takes the smoke of its row from between the places where its left and right faces were. It spreads
that evenly down its column, between the places to which its top and bottom faces go. Both kinds of interval tile the
grid. Where the flow has no divergence a cell's two are equally long, so an even density stays even.

The faces must not overtake each other. That limits the strain in a pass, and not the speed. So a substep with more
strain takes early passes at the limit, and a last one for the time that is left. Their number varies, so the early
passes' results are the unknown of a `dl.Solve`: the field `early`, which holds one grid below another.
"""

from typing import Any

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.smoke.remap import at_ends, interval, length, overlaps, read_three, spread
from difflab.simulators.smoke.sampling import add_vector_beside, read, read_beside

MOST_STRAIN = 0.9  # the change in a cell's width or height in one pass
MOST_PASSES = 32
_POWER = 8  # of the norm that stands in for the largest strain, which has kinks
_COUNTS = "early_rows", "forward_rows", "backward_rows"  # at which stages stop
_COUNTER = dl.transient(dl.integers())  # which the backward pass may write


def transport(rows: int, columns: int) -> dl.Step:
    """From `now.density` to `next.density`, by `next.velocity`."""
    room = dl.capacity("needed_rows")

    def over(stage: Any, size: Any, count: str | None = None) -> Any:
        return stage.over(size, columns, count=count).bind(rows=rows, columns=columns, zero=0)

    def repeated(stage: Any, count: str, skipped: int) -> list[Any]:
        """A `Repeat` runs at least once, so with nothing to do its `count` of rows is 0."""
        rounds = dl.Repeat([over(stage, rows, count), end_round], until="is_carried", most=MOST_PASSES)
        return [begin_rounds.bind(skipped=skipped), rounds]

    early_passes = dl.Solve(
        "early",
        "mismatch",
        find=repeated(find_early, "forward_rows", skipped=0),
        stages=[over(negate_early, room, "early_rows"), over(carry_early, room, "early_rows")],
        tolerance=None,
        substitute=[over(negate_seed, room, "early_rows"), *repeated(carry_seed_back, "backward_rows", skipped=1)],
    )
    timing = [
        over(sum_squares, rows),
        count_strained_rows.bind(rows=rows),
        over(sum_powers, rows, "strained_rows"),
        divide_substep.bind(rows=rows),
    ]
    return dl.Step(
        [*timing, early_passes, over(carry, rows)],
        scratch={
            "early": (room, columns),
            "mismatch": dl.transient((room, columns)),
            **dict.fromkeys(["squares", "powers", "duration", "last_duration"], ()),
            **dict.fromkeys(["strained_rows", "early_passes", *_COUNTS], dl.integers()),
            "rounds_left": _COUNTER,
        },
    )


@func
def face_speeds(velocity: dl.Frame, axis: Static, i: Value, j: Value, p: dl.Frame) -> Value:
    """On a cell's lower and upper face."""
    return ti.Vector([read(velocity, axis, i, j, p), read_beside(velocity, axis, i, j, (1 - axis, axis), p)])


@func
def excess_strain(velocity: dl.Frame, i: Value, j: Value, p: dl.Frame) -> Value:
    """Along each axis, the passes beyond one that a cell needs."""
    down, across = face_speeds(velocity, 0, i, j, p), face_speeds(velocity, 1, i, j, p)
    return ti.max(p.dt / MOST_STRAIN * abs(ti.Vector([down[1] - down[0], across[1] - across[0]])) - 1, 0)


@dl.bookkeeping(check_indices=False)
def sum_squares(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    """It only scales the powers, so that they do not overflow. The norm does not depend on it."""
    now.squares += excess_strain(next.velocity, i, j, p).norm_sqr()


@dl.bookkeeping(check_indices=False)
def count_strained_rows(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    now.strained_rows = ti.select(now.squares > 0, p.rows, 0)


@dl.stage(check_indices=False)
def sum_powers(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    now.powers += ((excess_strain(next.velocity, i, j, p) / ti.sqrt(now.squares)) ** _POWER).sum()


@dl.stage(check_indices=False)
def divide_substep(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """A new pass starts with no duration, so the result has no jump. A substep that outgrows `early` is run again."""
    excess = 0.0
    if now.powers > 0:
        excess = ti.sqrt(now.squares) * now.powers ** (1 / _POWER)
    needed = ti.math.clamp(int(ti.ceil(ti.min(excess, MOST_PASSES - 1))), 0, MOST_PASSES - 1)
    passes, duration = ti.min(needed, now.early.shape[0] // p.rows), p.dt / (1 + excess)
    now.needed_rows, now.early_rows, now.early_passes = needed * p.rows, passes * p.rows, passes
    now.forward_rows, now.backward_rows = ti.select(passes > 0, p.rows, 0), ti.select(passes > 1, p.rows, 0)
    now.duration, now.last_duration = duration, duration * ti.min(1 + excess - needed, 1)


@func
def intervals(velocity: dl.Frame, duration: Value, i: Value, j: Value, p: dl.Frame) -> Value:
    """Where in its row a cell's smoke comes from, and where in its column it goes."""
    down, back = duration * face_speeds(velocity, 0, i, j, p), -duration * face_speeds(velocity, 1, i, j, p)
    return interval(back[0], back[1]), interval(down[0], down[1])


@func
def smoke_before(now: dl.Frame, number: Value, i: Value, j: Value, origin: Value, p: dl.Frame) -> Value:
    """The three densities that the pass of this number reads."""
    values = ti.Vector([0.0, 0.0, 0.0])
    if number == 0:
        values = read_three(now.density, 0, 1, i, j, origin, p)
    else:
        values = read_three(now.early, (number - 1) * p.rows, 1, i, j, origin, p)
    return values


@func
def carry_cell(
    now: dl.Frame,
    next: dl.Frame,
    p: dl.Frame,
    number: Value,
    duration: Value,
    i: Value,
    j: Value,
    result: dl.Frame,
    top: Value,
) -> None:
    origin, destination = intervals(next.velocity, duration, i, j, p)
    mass = overlaps(origin).dot(smoke_before(now, number, i, j, origin, p))
    spread(result, top, 0, i, j, destination, p, mass / length(destination))


@func
def carry_cell_adjoint(
    now: dl.Frame,
    next: dl.Frame,
    p: dl.Frame,
    grad: dl.Frame,
    number: Value,
    duration: Value,
    i: Value,
    j: Value,
    by_result: dl.Frame,
    top: Value,
) -> Value:
    """Adds to the gradients of the smoke and the velocity, and returns the duration's."""
    origin, destination = intervals(next.velocity, duration, i, j, p)
    smoke, seeds = smoke_before(now, number, i, j, origin, p), read_three(by_result, top, 0, i, j, destination, p)
    share = 1 / length(destination)
    by_mass, density = share * overlaps(destination).dot(seeds), share * overlaps(origin).dot(smoke)
    if number == 0:
        spread(grad.now.density, 0, 1, i, j, origin, p, by_mass)
    else:
        spread(grad.now.early, (number - 1) * p.rows, 1, i, j, origin, p, by_mass)
    outward = ti.Vector([-1.0, 1.0])
    by_down = outward * density * (at_ends(seeds, destination) - by_mass)
    by_across = -outward * by_mass * at_ends(smoke, origin)
    # The compiler cannot know `p.zero`, so it adds whole vectors. One component alone takes a slow, masked store.
    add_vector_beside(grad.next.velocity, i, j, (0, 0), p, duration * ti.Vector([by_down[0], by_across[0]]))
    add_vector_beside(grad.next.velocity, i, j, (1, 0), p, ti.Vector([duration * by_down[1], p.zero]))
    add_vector_beside(grad.next.velocity, i, j, (0, 1), p, ti.Vector([p.zero, duration * by_across[1]]))
    down, across = face_speeds(next.velocity, 0, i, j, p), face_speeds(next.velocity, 1, i, j, p)
    return by_down.dot(down) + by_across.dot(across)


def carry_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int, grad: dl.Frame) -> None:
    number, duration = now.early_passes, now.last_duration
    grad.now.last_duration += carry_cell_adjoint(now, next, p, grad, number, duration, i, j, grad.next.density, 0)
    grad.p.source[i, j] += p.dt * grad.next.density[i, j]


@dl.stage(adjoint=carry_adjoint, check_indices=False)
def carry(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    """The last pass, which is mostly the only one."""
    carry_cell(now, next, p, now.early_passes, now.last_duration, i, j, next.density, 0)
    next.density[i, j] += p.dt * p.source[i, j]


@dl.bookkeeping(check_indices=False)
def begin_rounds(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    now.rounds_left = now.early_passes - p.skipped


@dl.bookkeeping(check_indices=False)
def end_round(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    now.rounds_left -= 1
    now.is_carried = int(now.rounds_left <= 0)


@dl.bookkeeping(check_indices=False, in_any_order=True)  # it reads one grid, and adds to the next
def find_early(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    number = now.early_passes - now.rounds_left
    carry_cell(now, next, p, number, now.duration, i, j, now.early, number * p.rows)


@dl.stage(check_indices=False)
def negate_early(now: dl.Frame, next: dl.Frame, p: dl.Frame, row: int, j: int) -> None:
    now.mismatch[row, j] = -now.early[row, j]


def carry_early_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, row: int, j: int, grad: dl.Frame) -> None:
    number, i = row // p.rows, row % p.rows
    grad.now.duration += carry_cell_adjoint(now, next, p, grad, number, now.duration, i, j, grad.now.mismatch, row - i)


@dl.stage(adjoint=carry_early_adjoint, check_indices=False)
def carry_early(now: dl.Frame, next: dl.Frame, p: dl.Frame, row: int, j: int) -> None:
    """The residual: what each early pass makes of the grid before it, less its own grid."""
    number, i = row // p.rows, row % p.rows
    carry_cell(now, next, p, number, now.duration, i, j, now.mismatch, row - i)


@dl.bookkeeping(check_indices=False)
def negate_seed(now: dl.Frame, next: dl.Frame, p: dl.Frame, row: int, j: int) -> None:
    now.solution[row, j] = -now.right_side[row, j]


@dl.bookkeeping(check_indices=False, in_any_order=True)  # it reads one grid, and adds to the one before
def carry_seed_back(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    """The transpose of an early pass."""
    (origin, destination), top = intervals(next.velocity, now.duration, i, j, p), now.rounds_left * p.rows
    by_mass = overlaps(destination).dot(read_three(now.solution, top, 0, i, j, destination, p)) / length(destination)
    spread(now.solution, top - p.rows, 1, i, j, origin, p, by_mass)
