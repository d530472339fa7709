"""Reads a staggered grid at any index or between cells, and sends gradients back the same way.

`axis` names a velocity component, which lies on its cell's lower face along that axis, or is `CENTRE` for a density.
"""

import difflab as dl
from difflab.language import Static, Value, func, ti

CENTRE = -1


@func
def line(k: Value, size: Value, crosses: Static, p: dl.Frame) -> Value:
    """Where an index from -1 to below twice the size is stored. Flow that `crosses` a wall is zero at it and beyond."""
    if ti.static(not p.is_walled):
        return ti.math.clamp(ti.select(k < 0, k + size, ti.select(k >= size, k - size, k)), 0, size - 1)
    else:
        return ti.select(k >= size, 0 if ti.static(crosses) else size - 1, ti.max(k, 0))


@func
def row(field: dl.Frame, axis: Static, i: Value, p: dl.Frame) -> Value:
    return line(i, field.shape[0], ti.static(axis == 0), p)


@func
def column(field: dl.Frame, axis: Static, j: Value, p: dl.Frame) -> Value:
    return line(j, field.shape[1], ti.static(axis == 1), p)


@func
def off_wall(value: Value, axis: Static, i: Value, j: Value, p: dl.Frame) -> Value:
    """Line 0 stands for both walls."""
    if ti.static(p.is_walled and axis != CENTRE):
        return ti.select((j if ti.static(axis) else i) == 0, 0, value)
    else:
        return value


@func
def read(field: dl.Frame, axis: Static, i: Value, j: Value, p: dl.Frame) -> Value:
    if ti.static(axis == CENTRE):
        return field[i, j]
    else:
        return off_wall(field[i, j, axis], axis, i, j, p)


@func
def add(field: dl.Frame, axis: Static, i: Value, j: Value, p: dl.Frame, amount: Value) -> None:
    if ti.static(axis == CENTRE):
        field[i, j] += amount
    else:
        field[i, j, axis] += off_wall(amount, axis, i, j, p)


@func
def near(field: dl.Frame, axis: Static, i: Value, j: Value, p: dl.Frame) -> Value:
    """`read`, at indices that may lie one outside."""
    return read(field, axis, row(field, axis, i, p), column(field, axis, j, p), p)


@func
def add_near(field: dl.Frame, axis: Static, i: Value, j: Value, p: dl.Frame, amount: Value) -> None:
    add(field, axis, row(field, axis, i, p), column(field, axis, j, p), p, amount)


@func
def split(index: Value, shift: Value, size: Value, p: dl.Frame) -> Value:
    """The line at or before `index + shift`, and the fraction beyond it."""
    whole = ti.floor(shift)
    near = whole
    if ti.static(p.is_walled):
        near = ti.math.clamp(whole, -size - 1, size + 1)
    else:
        near = whole - size * ti.floor((whole + 0.5) * (1 / size))
    return index + ti.math.clamp(int(near), -size - 1, size + 1), shift - whole  # NaN casts to any integer


@func
def mix(a: Value, b: Value, share: Value) -> Value:
    return a + share * (b - a)


@func
def sample(field: dl.Frame, axis: Static, i: Value, j: Value, down: Value, across: Value, p: dl.Frame) -> Value:
    """The field at (i + down, j + across), bilinearly."""
    top, s = split(i, down, field.shape[0], p)
    left, t = split(j, across, field.shape[1], p)
    i0, i1 = row(field, axis, top, p), row(field, axis, top + 1, p)
    j0, j1 = column(field, axis, left, p), column(field, axis, left + 1, p)
    upper = mix(read(field, axis, i0, j0, p), read(field, axis, i0, j1, p), t)
    return mix(upper, mix(read(field, axis, i1, j0, p), read(field, axis, i1, j1, p), t), s)


@func
def sample_adjoint(
    field: dl.Frame,
    grad: dl.Frame,
    axis: Static,
    i: Value,
    j: Value,
    down: Value,
    across: Value,
    p: dl.Frame,
    seed: Value,
) -> Value:
    """Adds to the field's gradient, and returns the shift's. On a grid line, as at rest, both slopes count half."""
    top, s = split(i, down, field.shape[0], p)
    left, t = split(j, across, field.shape[1], p)
    i0, i1 = row(field, axis, top, p), row(field, axis, top + 1, p)
    j0, j1 = column(field, axis, left, p), column(field, axis, left + 1, p)
    a, b = read(field, axis, i0, j0, p), read(field, axis, i0, j1, p)
    c, d = read(field, axis, i1, j0, p), read(field, axis, i1, j1, p)
    add(grad, axis, i0, j0, p, seed * (1 - s) * (1 - t))
    add(grad, axis, i0, j1, p, seed * (1 - s) * t)
    add(grad, axis, i1, j0, p, seed * s * (1 - t))
    add(grad, axis, i1, j1, p, seed * s * t)
    by_down, by_across = mix(c - a, d - b, t), mix(b - a, d - c, s)
    if s == 0 or t == 0:
        above, before = row(field, axis, top - 1, p), column(field, axis, left - 1, p)
        over_two_rows = mix(c - read(field, axis, above, j0, p), d - read(field, axis, above, j1, p), t)
        over_two_columns = mix(b - read(field, axis, i0, before, p), d - read(field, axis, i1, before, p), s)
        by_down = ti.select(s == 0, over_two_rows / 2, by_down)
        by_across = ti.select(t == 0, over_two_columns / 2, by_across)
    return seed * by_down, seed * by_across
