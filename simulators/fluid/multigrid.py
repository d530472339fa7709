"""Conjugate gradients for the pressure, with a multigrid V-cycle to precondition them. `hierarchy.py` has the equation.

Each level smooths with two Jacobi sweeps on the way down, and two on the way up. Their factors are the roots of a
Chebyshev polynomial, which damps the modes that the next level cannot hold. Ghosts and closed cells have an inverse
diagonal of 0, and their values are kept at 0.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.fluid import hierarchy
from difflab.simulators.fluid.grid import Grid, place, stride

_FACTORS = {2: (0.562, 1.389), 3: (0.569, 1.732)}  # by dimension
_MOST_ROUNDS, _LONGEST_LAST_STEP = 3000, 10
_FIELDS = "remainder", "rough", "correction", "leftover"  # of each level
_SUMS = "scale", "energy", "fit", "last_fit", "curvature"
_UNSOLVED = (
    f"the pressure was not found in {_MOST_ROUNDS} iterations. Narrow or nearly closed passages between solids slow "
    "the solve: widen or close them, raise tolerance=, or use float64."
)


def scratch(grid: Grid) -> dict[str, Any]:
    levels = hierarchy.levels(grid)
    fields = {f"{name}_{number}": level.box for number, level in enumerate(levels) for name in _FIELDS}
    return {
        name: dl.transient(shape)
        for name, shape in {**fields, "direction": grid.box, **dict.fromkeys(_SUMS, ())}.items()
    }


def iteration(grid: Grid, stage: int, answer: str) -> dl.Repeat:
    """Adds `scale` A⁻¹ `remainder_0` to `answer`. First `reset`, and `prime` each cell and clear its `direction`."""
    finest = {**tables(0), "stage": stage}
    stages = [
        *_cycle(hierarchy.levels(grid), 0, stage),
        grid.over_cells(turn),
        *wrapped(grid, 0, "direction"),
        grid.over_cells(bend, **finest),
        grid.over_cells(descend, **finest, answer=answer),
        conclude,
    ]
    return dl.Repeat(stages, until="pressure_is_solved", most=_MOST_ROUNDS, alarm=_UNSOLVED)


def tables(number: int) -> dict[str, str]:
    return {"weights": f"weights_{number}" if number else "mobility", "inverse_diagonal": f"inverse_diagonal_{number}"}


def wrapped(level: Grid, number: int, field: str) -> list[Any]:
    """The stage that fills a field's periodic ghosts, if it has any."""
    count = len(level.wrapping())
    return [wrap.over(count).bind(field=field, wrapping=f"wrapping_{number}")] if count else []


def _cycle(levels: Sequence[Grid], number: int, stage: int) -> Iterator[Any]:
    """From a level's `remainder`, and its first sweep in `rough`, to its `correction`."""
    level, coarse = levels[number : number + 2]
    remainder, rough, correction, leftover = (f"{name}_{number}" for name in _FIELDS)
    own = {**tables(number), "stage": stage, "remainder": remainder}
    below = {f"coarse_{name}": f"{name}_{number + 1}" for name in _FIELDS}
    transfer = {"stage": stage, "fine_ghosts": level.ghosts}
    is_last = number + 2 == len(levels)

    def sweep(old: str, new: str, is_first: bool) -> list[Any]:
        sums = is_first and number == 0
        return [
            *wrapped(level, number, old),
            level.over_cells(relax, **own, old=old, new=new, is_first=int(is_first), sums=sums),
        ]

    yield from sweep(rough, correction, False)
    yield from wrapped(level, number, correction)
    yield level.over_cells(subtract, **own, old=correction, new=leftover)
    yield coarse.over_box(restrict, **transfer, **below, **tables(number + 1), fine=leftover, is_last=is_last)
    yield from (
        [solve_directly.over(coarse.size).bind(**below, stage=stage)] if is_last else _cycle(levels, number + 1, stage)
    )
    yield coarse.over_box(prolong, **transfer, **below, **tables(number), fine=correction)
    yield from (*sweep(correction, rough, False), *sweep(rough, correction, True))


@func
def is_live(p: dl.Frame, i: Value) -> Value:
    return p.inverse_diagonal[p.stage, i] > 0


@func
def product(p: dl.Frame, x: dl.Frame, i: Value) -> Value:
    """(A x)[i]"""
    total = 0.0
    for axis in ti.static(range(p.dimension)):
        step = stride(p, axis)
        total += p.weights[p.stage, axis, i] * (x.flat[i] - x.flat[i - step])
        total += p.weights[p.stage, axis, i + step] * (x.flat[i] - x.flat[i + step])
    return total


@func
def first_sweep(p: dl.Frame, i: Value, remainder: Value) -> Value:
    """It starts from zero, so it needs no neighbours, and no pass of its own."""
    return ti.static(_FACTORS[p.dimension][0]) * p.inverse_diagonal[p.stage, i] * remainder


@func
def prime(now: dl.Frame, p: dl.Frame, i: Value, remainder: Value) -> None:
    now.remainder_0.flat[i] = ti.select(is_live(p, i), remainder, 0)
    now.rough_0.flat[i] = first_sweep(p, i, remainder)


@func
def is_close(now: dl.Frame, p: dl.Frame) -> Value:
    """`fit` is r · M r, nearly r · A⁻¹ r: the sum of the squares of the velocity's errors, before this round."""
    return not abs(now.fit) > p.tolerance**2 * now.energy


@dl.bookkeeping(check_indices=False)
def reset(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    now.scale, now.energy, now.fit, now.last_fit, now.curvature = 0, 0, 0, 0, 0


@dl.bookkeeping(check_indices=False, in_any_order=True)
def wrap(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    now.field.flat[p.wrapping[k, 0]] = now.field.flat[p.wrapping[k, 1]]


@dl.bookkeeping(check_indices=False)
def relax(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    i, factors = p.start + k, ti.Vector(_FACTORS[p.dimension])
    step = ti.select(p.is_first, factors[0], factors[1]) * p.inverse_diagonal[p.stage, i]
    better = ti.select(is_live(p, i), now.old.flat[i] + step * (now.remainder.flat[i] - product(p, now.old, i)), 0)
    now.new.flat[i] = better
    if ti.static(p.sums):
        now.fit += better * now.remainder.flat[i]


@dl.bookkeeping(check_indices=False)
def subtract(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """What the sweeps have left for the coarser levels."""
    i = p.start + k
    now.new.flat[i] = ti.select(is_live(p, i), now.remainder.flat[i] - product(p, now.old, i), 0)


@dl.bookkeeping(check_indices=False)
def restrict(now: dl.Frame, next: dl.Frame, p: dl.Frame, slab: int, row: int, column: int) -> None:
    """A last cell along an odd side has a ghost for a child."""
    deep = ti.static(p.dimension - 2)
    total = 0.0
    for a, b, c in ti.static(ti.ndrange(1 + deep, 2, 2)):
        total += now.fine[
            deep * p.fine_ghosts + 2 * slab + a, p.fine_ghosts + 2 * row + b, p.fine_ghosts + 2 * column + c
        ]
    now.coarse_remainder[slab + deep, row + 1, column + 1] = total
    if ti.static(not p.is_last):
        now.coarse_rough[slab + deep, row + 1, column + 1] = first_sweep(p, place(p, slab, row, column), total)


@dl.bookkeeping(check_indices=False)
def solve_directly(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    total = 0.0
    for cell in range(p.coarsest_cells.shape[0]):
        total += p.coarsest_inverse[p.stage, cell, i] * now.coarse_remainder.flat[p.coarsest_cells[cell]]
    now.coarse_correction.flat[i] = total


@dl.bookkeeping(check_indices=False)
def prolong(now: dl.Frame, next: dl.Frame, p: dl.Frame, slab: int, row: int, column: int) -> None:
    deep = ti.static(p.dimension - 2)
    correction = now.coarse_correction[slab + deep, row + 1, column + 1]
    for a, b, c in ti.static(ti.ndrange(1 + deep, 2, 2)):
        z, y, x = deep * p.fine_ghosts + 2 * slab + a, p.fine_ghosts + 2 * row + b, p.fine_ghosts + 2 * column + c
        now.fine[z, y, x] += ti.select(is_live(p, (z * now.fine.shape[1] + y) * now.fine.shape[2] + x), correction, 0)


@dl.bookkeeping(check_indices=False)
def turn(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """The new direction is conjugate to the last."""
    i = p.start + k
    kept = ti.select(now.last_fit > 0, now.fit / now.last_fit, 0) * now.direction.flat[i]
    now.direction.flat[i] = now.correction_0.flat[i] + kept


@dl.bookkeeping(check_indices=False)
def bend(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """A times the direction, and so how the energy curves along it."""
    i = p.start + k
    change = ti.select(is_live(p, i), product(p, now.direction, i), 0)
    now.leftover_0.flat[i] = change
    now.curvature += change * now.direction.flat[i]


@dl.bookkeeping(check_indices=False)
def descend(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """If rounding is all that is left, it may point along a sealed region's constant, and ask for a huge step."""
    is_sound = now.curvature > ti.select(is_close(now, p), abs(now.fit) / _LONGEST_LAST_STEP, 0)
    i, length = p.start + k, ti.select(is_sound, now.fit / now.curvature, 0)
    now.answer.flat[i] = now.answer.flat[i] + ti.select(is_live(p, i), length * now.scale * now.direction.flat[i], 0)
    prime(now, p, i, now.remainder_0.flat[i] - length * now.leftover_0.flat[i])


@dl.bookkeeping(check_indices=False)
def conclude(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    now.pressure_is_solved = int(is_close(now, p))
    if now.last_fit == 0:
        now.energy += now.fit
    now.last_fit = now.fit
    now.fit, now.curvature = 0, 0
