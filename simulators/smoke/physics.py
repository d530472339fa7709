"""One substep of Stam's stable fluids (1999) on a staggered grid: advect, add forces, project, carry the smoke.

Row 0 is at the top, so up is along minus axis 0. The adjoints are written out because a sample's slope on a grid
line, where every sample of a fluid at rest lies, must be the mean of its two sides. The scratch is transient.
"""

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.smoke.sampling import (
    CENTRE,
    add,
    add_beside,
    off_wall,
    read,
    read_beside,
    sample,
    sample_adjoint,
)


@func
def departure(velocity: dl.Frame, axis: Static, i: Value, j: Value, p: dl.Frame) -> Value:
    """Where the fluid on a face was a substep ago. Its other component is the mean of the four around it."""
    own = -p.dt * read(velocity, axis, i, j, p)
    corners = [
        read_beside(velocity, ti.static(1 - axis), i, j, (a - 1 + axis, b - axis), p)
        for a, b in ti.static(ti.ndrange(2, 2))
    ]
    other = -p.dt / 4 * (corners[0] + corners[1] + corners[2] + corners[3])
    return (other, own) if ti.static(axis) else (own, other)


@func
def smoke_at_face(now: dl.Frame, i: Value, j: Value, p: dl.Frame) -> Value:
    return (now.density[i, j] + read_beside(now.density, CENTRE, i, j, (-1, 0), p)) / 2


def advect_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int, grad: dl.Frame) -> None:
    for axis in ti.static(range(2)):
        seed, back = read(grad.now.moved, axis, i, j, p), departure(now.velocity, axis, i, j, p)
        pull = sample_adjoint(now.velocity, grad.now.velocity, axis, i, j, back[0], back[1], p, seed)
        add(grad.now.velocity, axis, i, j, p, -p.dt * pull[axis])
        for a, b in ti.static(ti.ndrange(2, 2)):
            add_beside(
                grad.now.velocity, ti.static(1 - axis), i, j, (a - 1 + axis, b - axis), p, -p.dt / 4 * pull[1 - axis]
            )
    lift = -p.dt * read(grad.now.moved, 0, i, j, p)
    grad.p.buoyancy += lift * smoke_at_face(now, i, j, p)
    for a in ti.static(range(2)):
        add_beside(grad.now.density, CENTRE, i, j, (-a, 0), p, lift * p.buoyancy / 2)


@dl.stage(adjoint=advect_adjoint, check_indices=False)
def advect(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    force = -p.buoyancy * smoke_at_face(now, i, j, p), 0.0
    for axis in ti.static(range(2)):
        down, across = departure(now.velocity, axis, i, j, p)
        carried = sample(now.velocity, axis, i, j, down, across, p)
        now.moved[i, j, axis] = off_wall(carried + p.dt * force[axis], axis, i, j, p)


@dl.stage(check_indices=False)
def blow(now: dl.Frame, next: dl.Frame, p: dl.Frame, fan: int, i: int, j: int) -> None:
    for axis in ti.static(range(2)):
        reach = p.fan_rows[fan, i, axis] * p.fan_columns[fan, j, axis]
        now.moved[i, j, axis] += p.dt * p.action[2 * fan + axis] * reach


def diverge_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int, grad: dl.Frame) -> None:
    for axis in ti.static(range(2)):
        add(grad.now.moved, axis, i, j, p, -slope(grad.now.divergence, axis, i, j, p))


@dl.stage(adjoint=diverge_adjoint, check_indices=False)
def diverge(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    now.divergence[i, j] = outflow(now.moved, i, j, p)


@func
def outflow(velocity: dl.Frame, i: Value, j: Value, p: dl.Frame) -> Value:
    along_rows = read_beside(velocity, 0, i, j, (1, 0), p) - read(velocity, 0, i, j, p)
    return along_rows + read_beside(velocity, 1, i, j, (0, 1), p) - read(velocity, 1, i, j, p)


@func
def slope(field: dl.Frame, axis: Static, i: Value, j: Value, p: dl.Frame) -> Value:
    """Across a cell's lower face. Minus this is the transpose of `outflow`."""
    return field[i, j] - read_beside(field, CENTRE, i, j, (axis - 1, -axis), p)


def project_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int, grad: dl.Frame) -> None:
    grad.now.pressure[i, j] = outflow(grad.next.velocity, i, j, p)
    for axis in ti.static(range(2)):
        grad.now.moved[i, j, axis] = read(grad.next.velocity, axis, i, j, p)


@dl.stage(adjoint=project_adjoint, check_indices=False)
def project(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    for axis in ti.static(range(2)):
        next.velocity[i, j, axis] = read(now.moved, axis, i, j, p) - slope(now.pressure, axis, i, j, p)


@func
def departure_of_centre(velocity: dl.Frame, i: Value, j: Value, p: dl.Frame) -> Value:
    down = read(velocity, 0, i, j, p) + read_beside(velocity, 0, i, j, (1, 0), p)
    return -p.dt / 2 * down, -p.dt / 2 * (read(velocity, 1, i, j, p) + read_beside(velocity, 1, i, j, (0, 1), p))


def carry_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int, grad: dl.Frame) -> None:
    seed, back = grad.next.density[i, j], departure_of_centre(next.velocity, i, j, p)
    pull = sample_adjoint(now.density, grad.now.density, CENTRE, i, j, back[0], back[1], p, seed)
    grad.p.source[i, j] += p.dt * seed
    for axis in ti.static(range(2)):
        add(grad.next.velocity, axis, i, j, p, -p.dt / 2 * pull[axis])
        add_beside(grad.next.velocity, axis, i, j, (1 - axis, axis), p, -p.dt / 2 * pull[axis])


@dl.stage(adjoint=carry_adjoint, check_indices=False)
def carry(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    down, across = departure_of_centre(next.velocity, i, j, p)
    next.density[i, j] = sample(now.density, CENTRE, i, j, down, across, p) + p.dt * p.source[i, j]
