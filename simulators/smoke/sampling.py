"""Reads a staggered grid at any index or between cells, and sends gradients back the same way.

`axis` names a velocity component, which lies on its cell's lower face along that axis, or is `CENTRE` for a density.
The grid's size is `p.rows` and `p.columns`, and not each field's shape, so that all fields share their indices.
"""

import difflab as dl
from difflab.language import Static, Value, func, ti

CENTRE = -1


@func
def stored_line(k: Value, size: Value, crosses: Static, p: dl.Frame) -> Value:
    """Where an index from -1 to below twice the size is stored. Flow that `crosses` a wall is zero at it and beyond."""
    if ti.static(not p.is_walled):
        return ti.select(k < 0, size - 1, ti.select(k >= size, k - size, k))
    else:
        return ti.select(k >= size, 0 if ti.static(crosses) else size - 1, ti.max(k, 0))


@func
def line_beside(k: Value, offset: Static, size: Value, crosses: Static, p: dl.Frame) -> Value:
    """`stored_line(k + offset)` with fewer tests, for an index on the grid and an offset of -1, 0 or 1."""
    if ti.static(offset == 0):
        return k
    elif ti.static(offset < 0):
        return ti.select(k < 1, 0 if ti.static(p.is_walled) else size - 1, k - 1)
    else:
        return ti.select(k + 1 >= size, size - 1 if ti.static(p.is_walled and not crosses) else 0, k + 1)


@func
def row(axis: Static, i: Value, p: dl.Frame) -> Value:
    return stored_line(i, p.rows, ti.static(axis == 0), p)


@func
def column(axis: Static, j: Value, p: dl.Frame) -> Value:
    return stored_line(j, p.columns, ti.static(axis == 1), p)


@func
def cell_beside(axis: Static, i: Value, j: Value, offset: Static, p: dl.Frame) -> Value:
    return (
        line_beside(i, offset[0], p.rows, ti.static(axis == 0), p),
        line_beside(j, offset[1], p.columns, ti.static(axis == 1), p),
    )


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
def read_beside(field: dl.Frame, axis: Static, i: Value, j: Value, offset: Static, p: dl.Frame) -> Value:
    k, m = cell_beside(axis, i, j, offset, p)
    return read(field, axis, k, m, p)


@func
def add_beside(field: dl.Frame, axis: Static, i: Value, j: Value, offset: Static, p: dl.Frame, amount: Value) -> None:
    k, m = cell_beside(axis, i, j, offset, p)
    add(field, axis, k, m, p, amount)


@func
def add_vector_beside(field: dl.Frame, i: Value, j: Value, offset: Static, p: dl.Frame, amount: Value) -> None:
    """`add_beside` for both components at one place, which lanes can store without a mask."""
    k, m = cell_beside(CENTRE, i, j, offset, p)
    for axis in ti.static(range(2)):
        face = cell_beside(axis, i, j, offset, p)
        field[k, m, axis] += off_wall(amount[axis], axis, face[0], face[1], p)


@func
def split(index: Value, shift: Value, size: Value, p: dl.Frame) -> Value:
    """The line at or before `index + shift`, and the fraction beyond it. The last clamp holds even a NaN's integer."""
    whole = ti.floor(shift)
    if ti.static(p.is_walled):
        lines = ti.math.clamp(int(ti.math.clamp(whole, -size - 1, size + 1)), -size - 1, size + 1)
        return index + lines, shift - whole
    else:
        lines = ti.math.clamp(int(whole - size * ti.floor((whole + 0.5) * (1 / size))), 0, size - 1)
        return index + lines, shift - whole


@func
def mix(a: Value, b: Value, share: Value) -> Value:
    return a + share * (b - a)


@func
def sample_far(field: dl.Frame, axis: Static, i: Value, j: Value, down: Value, across: Value, p: dl.Frame) -> Value:
    top, s = split(i, down, p.rows, p)
    left, t = split(j, across, p.columns, p)
    i0, i1 = row(axis, top, p), row(axis, top + 1, p)
    j0, j1 = column(axis, left, p), column(axis, left + 1, p)
    upper = mix(read(field, axis, i0, j0, p), read(field, axis, i0, j1, p), t)
    return mix(upper, mix(read(field, axis, i1, j0, p), read(field, axis, i1, j1, p), t), s)


@func
def sample_far_adjoint(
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
    top, s = split(i, down, p.rows, p)
    left, t = split(j, across, p.columns, p)
    i0, i1 = row(axis, top, p), row(axis, top + 1, p)
    j0, j1 = column(axis, left, p), column(axis, left + 1, p)
    a, b = read(field, axis, i0, j0, p), read(field, axis, i0, j1, p)
    c, d = read(field, axis, i1, j0, p), read(field, axis, i1, j1, p)
    add(grad, axis, i0, j0, p, seed * (1 - s) * (1 - t))
    add(grad, axis, i0, j1, p, seed * (1 - s) * t)
    add(grad, axis, i1, j0, p, seed * s * (1 - t))
    add(grad, axis, i1, j1, p, seed * s * t)
    by_down, by_across = mix(c - a, d - b, t), mix(b - a, d - c, s)
    if s == 0 or t == 0:
        above, before = row(axis, top - 1, p), column(axis, left - 1, p)
        over_two_rows = mix(c - read(field, axis, above, j0, p), d - read(field, axis, above, j1, p), t)
        over_two_columns = mix(b - read(field, axis, i0, before, p), d - read(field, axis, i1, before, p), s)
        by_down = ti.select(s == 0, over_two_rows / 2, by_down)
        by_across = ti.select(t == 0, over_two_columns / 2, by_across)
    return seed * by_down, seed * by_across


@func
def is_short(down: Value, across: Value) -> Value:
    """Whether a shift stays among the nine cells around its start. Their indices are known, so need no gathering."""
    return (abs(down) < 1) & (abs(across) < 1)


@func
def read_patch(field: dl.Frame, axis: Static, i: Value, j: Value, p: dl.Frame) -> Value:
    return ti.Matrix([[read_beside(field, axis, i, j, (a, b), p) for b in (-1, 0, 1)] for a in (-1, 0, 1)])


@func
def mix_three(before: Value, own: Value, after: Value, shift: Value) -> Value:
    return mix(own, ti.select(shift < 0, before, after), abs(shift))


@func
def slope_of_three(before: Value, own: Value, after: Value, shift: Value) -> Value:
    return ti.select(shift < 0, own - before, ti.select(shift > 0, after - own, (after - before) / 2))


@func
def shares_of_three(shift: Value) -> Value:
    return ti.Vector([ti.max(-shift, 0), 1 - abs(shift), ti.max(shift, 0)])


@func
def sample(field: dl.Frame, axis: Static, i: Value, j: Value, down: Value, across: Value, p: dl.Frame) -> Value:
    """The field at (i + down, j + across), bilinearly."""
    patch = read_patch(field, axis, i, j, p)
    level = mix_three(patch[0, :], patch[1, :], patch[2, :], down)
    value = mix_three(level[0], level[1], level[2], across)
    if not is_short(down, across):
        value = sample_far(field, axis, i, j, down, across, p)
    return value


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
    """The gradients of the nine cells around the start, and of the shift. A far sample adds to the field's itself.

    On a grid line, as at rest, both slopes count half.
    """
    patch = read_patch(field, axis, i, j, p)
    near_seed = ti.select(is_short(down, across), seed, 0)
    level = mix_three(patch[0, :], patch[1, :], patch[2, :], down)
    upright = mix_three(patch[:, 0], patch[:, 1], patch[:, 2], across)
    by_down = seed * slope_of_three(upright[0], upright[1], upright[2], down)
    by_across = seed * slope_of_three(level[0], level[1], level[2], across)
    if not is_short(down, across):
        by_down, by_across = sample_far_adjoint(field, grad, axis, i, j, down, across, p, seed)
    by_patch = (near_seed * shares_of_three(down)).outer_product(shares_of_three(across))
    return by_patch, ti.Vector([by_down, by_across])
