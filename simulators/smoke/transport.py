"""Carries the smoke for a substep, in as many passes as that takes.

The faces must not overtake each other. That limits the strain in a pass, and not the speed. So a substep with more
strain takes early passes at the limit, and a last one for the time that is left.
"""

from typing import Any

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.smoke.early_passes import INPUTS, MOST_PASSES, binary_digits, early_passes
from difflab.simulators.smoke.passes import carry_cell, carry_cell_adjoint, face_speeds
from difflab.simulators.smoke.remap import spread
from difflab.simulators.smoke.sampling import add_vector_beside

MOST_STRAIN = 0.9  # the change in a cell's width or height in one pass
_POWER = 8  # of the norm that stands in for the largest strain, which has kinks


def transport(rows: int, columns: int) -> dl.Step:
    """From `now.density` to `next.density`, by `next.velocity`."""

    def over(stage: Any, size: Any, count: str | None = None) -> Any:
        return stage.over(size, columns, count=count).bind(rows=rows, columns=columns, zero=0)

    timing = [
        over(sum_squares, rows),
        count_strained_rows.bind(rows=rows),
        over(sum_powers, rows, "strained_rows"),
        divide_substep.bind(rows=rows),
    ]
    return dl.Step(
        [*timing, early_passes(over, rows, columns), over(carry, rows).bind(grids="early")],
        scratch={
            **dict.fromkeys(["squares", "powers", "duration", "last_duration"], ()),
            **dict.fromkeys(["strained_rows", "due_passes", "slot_rows", "busy_rows"], dl.integers()),
        },
    )


@func
def excess_strain(velocity: dl.Frame, i: Value, j: Value, p: dl.Frame) -> Value:
    """Along each axis, the passes beyond one that a cell needs."""
    down, across = face_speeds(velocity, 0, i, j, p), face_speeds(velocity, 1, i, j, p)
    return ti.max(p.dt / MOST_STRAIN * abs(ti.Vector([down[1] - down[0], across[1] - across[0]])) - 1, 0)


@dl.bookkeeping(check_indices=False, second_order=True)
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
    needed = ti.math.clamp(int(ti.ceil(ti.min(excess, MOST_PASSES + 1))), 0, MOST_PASSES + 1)
    needed_rows = ti.select(needed > 0, ti.max(binary_digits(needed), INPUTS) * p.rows, 0)
    is_busy, duration = (needed > 0) & (needed_rows <= now.early.shape[0]), p.dt / (1 + excess)
    now.needed_rows, now.slot_rows = needed_rows, ti.select(is_busy, needed_rows, 0)
    now.due_passes, now.busy_rows = ti.select(is_busy, needed, 0), ti.select(is_busy, p.rows, 0)
    now.duration, now.last_duration = duration, duration * ti.min(1 + excess - needed, 1)


def carry_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int, grad: dl.Frame) -> None:
    source, duration = now.last_source, now.last_duration
    origin, by_mass, by_down, by_across = carry_cell_adjoint(now, next, p, source, duration, i, j, grad.next.density, 0)
    if source < 0:
        spread(grad.now.density, 0, 1, i, j, origin, p, by_mass)
    else:  # only after early passes does its duration vary
        spread(grad.now.grids, source, 1, i, j, origin, p, by_mass)
        down, across = face_speeds(next.velocity, 0, i, j, p), face_speeds(next.velocity, 1, i, j, p)
        grad.now.last_duration += by_down.dot(down) + by_across.dot(across)
    # The compiler cannot know `p.zero`, so it adds whole vectors. One component alone takes a slow, masked store.
    add_vector_beside(grad.next.velocity, i, j, (0, 0), p, duration * ti.Vector([by_down[0], by_across[0]]))
    add_vector_beside(grad.next.velocity, i, j, (1, 0), p, ti.Vector([duration * by_down[1], p.zero]))
    add_vector_beside(grad.next.velocity, i, j, (0, 1), p, ti.Vector([p.zero, duration * by_across[1]]))
    grad.p.source[i, j] += p.dt * grad.next.density[i, j]


@dl.stage(adjoint=carry_adjoint, check_indices=False, tangent_from_adjoint=True)
def carry(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    """The last pass, which is mostly the only one."""
    carry_cell(now, next, p, now.last_source, now.last_duration, i, j, next.density, 0)
    next.density[i, j] += p.dt * p.source[i, j]
