"""All the passes of a substep but its last. There may be a million, so they keep few grids, and replay the others.

The smoke after n passes is kept in the slot that is numbered by the zeros at the end of n in binary. So the slots still
hold it for every number that is n with some of its last ones cleared. From those, the backward pass replays about
log₂(n) / 2 passes for each that it undoes.

An explicit `dl.Solve` gives this loop its backward pass. The unknown is the slots, one below another. The residual is
the loop's inputs, negated, so that the `solution` is their gradient: three grids, for the smoke and each axis's shifts.
"""

from collections.abc import Callable
from typing import Any

import torch

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.smoke.passes import carry_cell, carry_cell_adjoint
from difflab.simulators.smoke.remap import spread
from difflab.simulators.smoke.sampling import line_beside, read

MOST_PASSES = 2**20
INPUTS = 3
# The passes end early once a doubling of their number has moved only this share of the smoke, as rounding might.
SETTLED = {torch.float32: 1e-3, torch.float64: 1e-9}
_FEWEST_TO_SETTLE = 2**12
_UNSETTLED = (
    f"the flow's strain needs more than {MOST_PASSES:,} passes in one substep, and the smoke has not settled. "
    "Speeds are in cells a step: use lower speeds and forces, or more substeps."
)
_COUNTERS = "done", "source", "target", "is_carrying", "is_comparing", "wanted", "is_undoing", "undone_source"


def early_passes(over: Callable[..., Any], rows: int, columns: int) -> dl.Step:
    """Takes `now.due_passes` of `now.duration`, and leaves the smoke at the row `now.last_source` of `now.early`."""
    room = dl.capacity("needed_rows")

    def on_cells(*stages: Any, grids: str = "early") -> list[Any]:
        """A `Repeat` runs at least once, so with no passes to take they get no rows."""
        return [over(stage, rows, "busy_rows").bind(grids=grids) for stage in stages]

    forward = [*on_cells(clear_target, carry_to_target, compare), end_pass.bind(rows=rows)]
    replay = on_cells(clear_target, carry_to_target, clear_seeds, undo_pass, grids="replayed")
    solve = dl.Solve(
        "early",
        "inputs",
        find=[begin_passes.bind(rows=rows), dl.Repeat(forward, until="is_carried", most=MOST_PASSES, alarm=_UNSETTLED)],
        stages=on_cells(negate_inputs),
        tolerance=None,
        explicit=True,
        substitute=[
            over(load_slots, room, "slot_rows"),
            *on_cells(load_seeds),
            begin_undoing.bind(rows=rows),
            dl.Repeat([*replay, end_undoing.bind(rows=rows)], until="is_undone", most=20 * MOST_PASSES),
            *on_cells(store_seeds),
        ],
    )
    return dl.Step(
        [solve],
        scratch={
            "early": (room, columns),
            **dict.fromkeys(["inputs", "replayed"], dl.transient((room, columns))),
            "seeds": dl.transient((2 * rows, columns)),  # of the smoke after an even number of passes, and an odd
            **dict.fromkeys(["moved_smoke", "all_smoke"], dl.transient(())),
            **dict.fromkeys(["taken_passes", "last_source"], dl.integers()),
            **dict.fromkeys(_COUNTERS, dl.transient(dl.integers())),
        },
    )


@func
def binary_digits(number: Value) -> Value:
    digits = 0
    while number >> digits > 0:
        digits += 1
    return digits


@func
def slot_row(passes: Value, p: dl.Frame) -> Value:
    """Where the smoke is after so many passes. After none it is negative."""
    return (binary_digits(passes & -passes) - 1) * p.rows


@func
def plan_pass(now: dl.Frame, p: dl.Frame, done: Value, is_due: Value) -> None:
    now.done, now.source, now.target = done, slot_row(done, p), slot_row(done + 1, p)
    now.is_carrying = int(is_due)


@func
def plan_comparison(now: dl.Frame, passes: Value) -> None:
    is_doubled = (passes >= _FEWEST_TO_SETTLE) & (passes & (passes - 1) == 0)
    now.is_comparing, now.moved_smoke, now.all_smoke = int(is_doubled), 0, 0


@dl.bookkeeping(check_indices=False)
def begin_passes(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    plan_pass(now, p, 0, True)
    plan_comparison(now, 1)


@dl.bookkeeping(check_indices=False)
def clear_target(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    if now.is_carrying:
        now.grids[now.target + i, j] = 0


@dl.bookkeeping(check_indices=False, in_any_order=True)  # it reads one slot, and adds to another
def carry_to_target(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    if now.is_carrying:
        carry_cell(now, next, p, now.source, now.duration, i, j, now.grids, now.target)


@dl.bookkeeping(check_indices=False)
def compare(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    """The slot before has the smoke after half as many passes."""
    if now.is_comparing:
        latest = now.early[now.target + i, j]
        now.moved_smoke += abs(latest - now.early[now.target - p.rows + i, j])
        now.all_smoke += abs(latest)


@dl.bookkeeping(check_indices=False)
def end_pass(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    done = ti.min(now.done + 1, now.due_passes)
    is_settled = (now.is_comparing != 0) & (not now.moved_smoke > p.settled * now.all_smoke)
    now.is_carried = int(is_settled | (done == now.due_passes))
    now.taken_passes, now.last_source = done, slot_row(done, p)
    plan_pass(now, p, done, True)
    plan_comparison(now, done + 1)


@dl.stage(check_indices=False)
def negate_inputs(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    now.inputs[i, j] = -now.density[i, j]
    for axis in ti.static(range(2)):
        now.inputs[(1 + axis) * p.rows + i, j] = -now.duration * read(next.velocity, axis, i, j, p)


@dl.bookkeeping(check_indices=False)
def load_slots(now: dl.Frame, next: dl.Frame, p: dl.Frame, row: int, j: int) -> None:
    now.replayed[row, j], now.solution[row, j] = now.early[row, j], 0


@dl.bookkeeping(check_indices=False)
def load_seeds(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    now.seeds[(now.taken_passes & 1) * p.rows + i, j] = now.right_side[now.last_source + i, j]


@func
def plan_undoing(now: dl.Frame, p: dl.Frame, done: Value, wanted: Value) -> None:
    """To undo a pass takes the smoke before it: that after `wanted` passes, of which `done` have been replayed."""
    plan_pass(now, p, done, done < wanted)
    now.wanted, now.undone_source = wanted, slot_row(wanted, p)
    now.is_undoing = int(done + 1 >= wanted)


@dl.bookkeeping(check_indices=False)
def begin_undoing(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    plan_undoing(now, p, now.taken_passes - 1, now.taken_passes - 1)


@dl.bookkeeping(check_indices=False)
def clear_seeds(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    if now.is_undoing:
        now.seeds[(now.wanted & 1) * p.rows + i, j] = 0


@dl.bookkeeping(check_indices=False, in_any_order=True)  # it reads one grid of seeds, and adds to the other
def undo_pass(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    if now.is_undoing:
        top = (now.wanted & 1) * p.rows
        origin, by_mass, by_down, by_across = carry_cell_adjoint(
            now, next, p, now.undone_source, now.duration, i, j, now.seeds, p.rows - top
        )
        spread(now.seeds, top, 1, i, j, origin, p, by_mass)
        for face in ti.static(range(2)):
            now.solution[p.rows + line_beside(i, face, p.rows, True, p), j] += by_down[face]
            now.solution[2 * p.rows + i, line_beside(j, face, p.columns, True, p)] += by_across[face]


@dl.bookkeeping(check_indices=False)
def end_undoing(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    done, wanted = now.done + 1, now.wanted
    if now.is_undoing:
        done, wanted = wanted & (wanted - 1), wanted - 1
    now.is_undone = int(wanted < 0)
    plan_undoing(now, p, done, wanted)


@dl.bookkeeping(check_indices=False)
def store_seeds(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    now.solution[i, j] = now.seeds[i, j]
