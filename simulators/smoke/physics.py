"""One substep of Stam's stable fluids (1999) on a staggered grid: advect the velocity, add forces, project.

Row 0 is at the top, so up is along minus axis 0. The adjoints are written out because a sample's slope on a grid
line, where every sample of a fluid at rest lies, must be the mean of its two sides. The scratch is transient.
"""

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.smoke.sampling import (
    CENTRE,
    add,
    add_beside,
    add_vector_beside,
    off_wall,
    read,
    read_beside,
    sample,
    sample_adjoint,
)
from difflab.simulators.smoke.transport import carry as carry  # where the first release's pickles look for it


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


@func
def advect_face_adjoint(now: dl.Frame, p: dl.Frame, axis: Static, i: Value, j: Value, grad: dl.Frame) -> Value:
    """The gradients of the face's own component and of the other, in the nine cells around it."""
    seed, back = read(grad.now.moved, axis, i, j, p), departure(now.velocity, axis, i, j, p)
    own, pull = sample_adjoint(now.velocity, grad.now.velocity, axis, i, j, back[0], back[1], p, seed)
    other = ti.Matrix.zero(float, 3, 3)
    own[1, 1] -= p.dt * pull[axis]
    for a, b in ti.static(ti.ndrange(2, 2)):
        other[a + axis, b + 1 - axis] = -p.dt / 4 * pull[1 - axis]
    return own, other


def advect_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int, grad: dl.Frame) -> None:
    down, across_by_down = advect_face_adjoint(now, p, 0, i, j, grad)
    across, down_by_across = advect_face_adjoint(now, p, 1, i, j, grad)
    for b, a in ti.static(ti.ndrange(3, 3)):
        amount = ti.Vector([down[a, b] + down_by_across[a, b], across[a, b] + across_by_down[a, b]])
        add_vector_beside(grad.now.velocity, i, j, (a - 1, b - 1), p, amount)
    lift = -p.dt * read(grad.now.moved, 0, i, j, p)
    grad.p.buoyancy += lift * smoke_at_face(now, i, j, p)
    for a in ti.static(range(2)):
        add_beside(grad.now.density, CENTRE, i, j, (-a, 0), p, lift * p.buoyancy / 2)


@dl.stage(adjoint=advect_adjoint, check_indices=False, tangent_from_adjoint=True)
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
