"""Copies the state into the padded fields of `grid.py` at the start of a substep, and back at its end."""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.fluid.grid import place
from difflab.simulators.fluid.projection import add_to_region, of_region
from difflab.simulators.fluid.transport import LAST_SHARE


@func
def read(p: dl.Frame, field: dl.Frame, slab: Value, row: Value, column: Value) -> Value:
    if ti.static(p.dimension == 3):
        return field[slab, row, column]
    else:
        return field[row, column]


@func
def write(p: dl.Frame, field: dl.Frame, slab: Value, row: Value, column: Value, value: Value) -> None:
    if ti.static(p.dimension == 3):
        field[slab, row, column] = value
    else:
        field[row, column] = value


@dl.stage(check_indices=False, check_order=False)  # each cell has a place of its own
def load(now: dl.Frame, next: dl.Frame, p: dl.Frame, slab: int, row: int, column: int) -> None:
    i, velocity = place(p, slab, row, column), read(p, now.velocity, slab, row, column)
    now.density_0.flat[i] = read(p, now.density, slab, row, column)
    for axis in ti.static(range(p.dimension)):
        now.flow_0[axis, i] = velocity[axis]


@dl.bookkeeping(check_indices=False, in_any_order=True)
def load_guess(now: dl.Frame, next: dl.Frame, p: dl.Frame, slab: int, row: int, column: int) -> None:
    """The last pressure is only where the next solve starts, so it has no gradient."""
    now.last_impulse.flat[place(p, slab, row, column)] = p.dt * read(p, now.pressure, slab, row, column)


@dl.stage(check_indices=False, check_order=False)
def load_side(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    now.flow_0.flat[p.side_faces[k]] = now.side.flat[k]


@dl.stage(check_indices=False)
def store_side(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    next.side.flat[k] = now.flow_3.flat[p.side_faces[k]]


@dl.stage(check_indices=False)
def average(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    i = p.start + k
    add_to_region(now.mean_impulse, p.region[i], p.share_of_region[i] * now.impulse_3.flat[i])


@dl.stage(check_indices=False)
def store(now: dl.Frame, next: dl.Frame, p: dl.Frame, slab: int, row: int, column: int) -> None:
    i = place(p, slab, row, column)
    velocity = ti.Vector([now.flow_3[axis, i] for axis in ti.static(range(p.dimension))])
    density = now.density_0.flat[i] + LAST_SHARE * (now.carried.flat[i] - now.density_0.flat[i])
    pressure = (now.impulse_3.flat[i] - of_region(now.mean_impulse, p.region[i])) * (12 / (p.twelfths * p.dt))
    write(p, next.velocity, slab, row, column, velocity)
    write(p, next.density, slab, row, column, density)
    write(p, next.pressure, slab, row, column, p.shown[i] * pressure)
    for axis in ti.static(range(p.dimension)):
        next.solid_force[axis] += p.normals[axis, i] * pressure
