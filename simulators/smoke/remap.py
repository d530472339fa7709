"""Moves smoke along one axis, between a cell and the interval to which its two faces are shifted.

The shifts differ by less than a cell, so the interval lies within three cells. `top` is the row at which a grid starts
in a field that holds several.
"""

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.smoke.sampling import CENTRE, cell_beside, column, row, split

_NARROWEST = 0.05  # cells. Only the rounding of a shift by millions of cells makes an interval narrower.


@func
def interval(lower: Value, upper: Value) -> Value:
    """From the faces' shifts: what is left of each after a shift by whole cells, and the number of those cells."""
    whole = ti.select((abs(lower) < 1) & (abs(upper) < 1), 0, ti.floor((lower + upper + 1) / 2))
    return ti.Vector([lower - whole, upper - whole, whole])


@func
def overlaps(span: Value) -> Value:
    """The length of an interval within each of its three cells."""
    middle = 1 - ti.max(span[0], 0) - ti.max(-span[1], 0)
    return ti.Vector([ti.max(-span[0], 0), ti.max(middle, 0), ti.max(span[1], 0)])


@func
def length(span: Value) -> Value:
    return ti.max(overlaps(span).sum(), _NARROWEST)


@func
def at_ends(values: Value, span: Value) -> Value:
    """Of the three cells' values, those at an interval's ends. On a grid line, as at rest, both sides count half."""
    ends = ti.Vector([0.0, 0.0])
    for end in ti.static(range(2)):
        before, after = values[end], values[end + 1]
        ends[end] = ti.select(span[end] < 0, before, ti.select(span[end] > 0, after, (before + after) / 2))
    return ends


@func
def near_cell(axis: Static, i: Value, j: Value, offset: Static, p: dl.Frame) -> Value:
    return cell_beside(CENTRE, i, j, ti.static((0, offset) if axis else (offset, 0)), p)


@func
def far_cell(axis: Static, i: Value, j: Value, whole: Value, offset: Static, p: dl.Frame) -> Value:
    if ti.static(axis):
        return i, column(CENTRE, split(j, whole, p.columns, p)[0] + offset, p)
    else:
        return row(CENTRE, split(i, whole, p.rows, p)[0] + offset, p), j


@func
def read_three(field: dl.Frame, top: Value, axis: Static, i: Value, j: Value, span: Value, p: dl.Frame) -> Value:
    values = ti.Vector([0.0, 0.0, 0.0])
    for offset in ti.static(range(-1, 2)):
        k, m = near_cell(axis, i, j, offset, p)
        values[offset + 1] = field[top + k, m]
    if span[2] != 0:
        for offset in ti.static(range(-1, 2)):
            k, m = far_cell(axis, i, j, span[2], offset, p)
            values[offset + 1] = field[top + k, m]
    return values


@func
def spread(field: dl.Frame, top: Value, axis: Static, i: Value, j: Value, span: Value, p: dl.Frame, by: Value) -> None:
    """Adds `by` for each unit of an interval's length. The near cells are outside the branch, so need no mask."""
    amounts = by * overlaps(span)
    for offset in ti.static(range(-1, 2)):
        k, m = near_cell(axis, i, j, offset, p)
        field[top + k, m] += ti.select(span[2] != 0, 0, amounts[offset + 1])
    if span[2] != 0:
        for offset in ti.static(range(-1, 2)):
            k, m = far_cell(axis, i, j, span[2], offset, p)
            field[top + k, m] += amounts[offset + 1]
