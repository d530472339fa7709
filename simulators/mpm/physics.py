"""One substep of MLS-MPM (Hu et al., 2018): stress, particles to grid, forces on the grid, and back.

A particle's mass is its density times its size, as `sizes.py` gives that.
`F` in a state is the deformation that the last substep used; its `C` advances it at the start of the next.
"""

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.mpm import boundaries, crowding, rotation
from difflab.simulators.mpm.materials import viscous_stress
from difflab.simulators.mpm.sizes import size_adjoint, size_of
from difflab.simulators.mpm.sparse_grid import place_of
from difflab.simulators.mpm.transfer import WIDTH, deposit, deposit_adjoint, moments, moments_adjoint, narrowed, widened

_EMPTY = 1e-15  # of the densest particle's mass. The square of a smaller one would underflow in the adjoint.


@func
def deformed(now: dl.Frame, p: dl.Frame, i: Value) -> Value:
    F = now.F[i]
    return F + p.dt * now.C[i] @ F


@func
def needs_rotation(p: dl.Frame, i: Value) -> Value:
    needs = 0
    for k in ti.static(range(len(p.materials))):
        if ti.static(p.materials[k].needs_rotation):
            needs |= ti.cast(p.material[i] == k, int)
    return needs != 0


def rotate_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, grad: dl.Frame) -> None:
    if needs_rotation(p, i):
        pull = rotation.rotation_3d_adjoint(deformed(now, p, i), now.R[i], grad.now.R[i])
        grad.now.F[i] += pull + p.dt * now.C[i].transpose() @ pull
        grad.now.C[i] += p.dt * pull @ now.F[i].transpose()


@dl.stage(adjoint=rotate_adjoint, check_indices=False)
def rotate(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    """Only in 3-D, where the rotation is found by iteration. Its adjoint solves for the gradient, and repeats none."""
    if needs_rotation(p, i):
        now.R[i] = rotation.rotation_3d(deformed(now, p, i))


@dl.stage(check_indices=False)
def respond(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    """`affine` is the momentum that a node gets for each cell of its arm: from the particle's motion and stress."""
    trial, C = deformed(now, p, i), now.C[i]
    R, F, stress = rotation_for(trial, now, p, i), trial, 0 * C
    for k in ti.static(range(len(p.materials))):
        if is_of(k, p, i):
            F = p.materials[k].keep(trial, R, p.yield_strain[i])
            stress = p.materials[k].stress(F, R, p.mu[i], p.lam[i])
    stress += muscle_stress(F, p, i)
    if ti.static(p.is_viscous):
        stress += viscous_stress(C, p.viscosity[i])
    if ti.static(p.is_loose):
        crowding.note_volume(now, p, i, trial)
    next.F[i] = F
    now.affine[i] = size_of(now, p, i) * (p.density[i] / p.cells * C - 4 * p.dt * p.cells * stress)


@func
def is_of(material: Static, p: dl.Frame, i: Value) -> Value:
    if ti.static(len(p.materials) == 1):
        return True
    else:
        return p.material[i] == material


@func
def rotation_for(F: Value, now: dl.Frame, p: dl.Frame, i: Value) -> Value:
    if ti.static(not p.is_rotated):
        return 0.0
    elif ti.static(F.n == 2):
        return rotation.rotation_2d(F)
    else:
        return now.R[i]


@func
def muscle_stress(F: Value, p: dl.Frame, i: Value) -> Value:
    """A tension along the deformed fibre."""
    if ti.static(p.has_muscles):
        fibre = F @ p.fibre[i]
        return (p.muscle_strength[i] * p.action[p.muscle[i]] * fibre).outer_product(fibre)
    else:
        return 0.0


def scatter_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, grad: dl.Frame) -> None:
    per_mass, size = widened(now.v[i], 1.0), size_of(now, p, i)
    mass = size * p.density[i]
    total, spread, by_place = deposit_adjoint(grad.now.momentum, now, p, i, mass * per_mass, now.affine[i])
    grad.now.x[i] += by_place
    grad.now.v[i] += mass * narrowed(total, p)
    grad.now.affine[i] += spread
    grad.p.density[i] += size * total.dot(per_mass)
    size_adjoint(grad, p, i, p.density[i] * total.dot(per_mass))


@dl.stage(adjoint=scatter_adjoint, check_indices=False)
def scatter(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    deposit(now.momentum, now, p, i, size_of(now, p, i) * p.density[i] * widened(now.v[i], 1.0), now.affine[i])


@dl.stage(check_indices=False)
def accelerate(now: dl.Frame, next: dl.Frame, p: dl.Frame, node: int) -> None:
    """A node's velocity, and last how full it is."""
    held = now.momentum[node]
    if held[WIDTH - 1] > _EMPTY:
        free = (p.retained * narrowed(held, p) + friction_at(now, p, node)) / held[WIDTH - 1] + p.dt * p.gravity[:]
        place = place_of(now, p, node)
        sides, fullness = boundaries.inward(place, p), crowding.fullness(now, p, node, place)
        if sides.any():
            now.velocity[node] = widened(boundaries.against_walls(free, sides, p), fullness)
        else:
            now.velocity[node] = widened(free, fullness)


@func
def friction_at(now: dl.Frame, p: dl.Frame, node: Value) -> Value:
    if ti.static(p.has_free_tools):
        return now.rubbing[node] + narrowed(now.dragged[node], p)
    elif ti.static(p.has_solids):
        return now.rubbing[node]
    else:
        return 0.0


@func
def fullness_gradient(grad: dl.Frame, p: dl.Frame, i: Value) -> Value:
    if ti.static(p.is_loose):
        return grad.now.fullness[i]
    else:
        return 0.0


def gather_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, grad: dl.Frame) -> None:
    moved, lowest = now.x[i] + p.dt * next.v[i], boundaries.lowest_place(now.x[i], p)
    by_place = ti.select((moved >= lowest) & (moved <= 1), grad.next.x[i], 0)
    value = widened(grad.next.v[i] + p.dt * by_place, fullness_gradient(grad, p, i))
    slope = 4 * p.cells * grad.next.C[i]
    by_weights = moments_adjoint(now.velocity, grad.now.velocity, now, p, i, value, slope)
    stays_as_deep = (moved[1] < lowest[1]) & (now.x[i, 1] < boundaries.FLOOR / p.cells)
    by_place[1] += ti.select(stays_as_deep, grad.next.x[i, 1], 0)
    grad.now.x[i] += by_place + p.cells * (by_weights - slope.transpose() @ next.v[i])


@dl.stage(adjoint=gather_adjoint, check_indices=False)
def gather(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    total, spread = moments(now.velocity, now, p, i)
    next.v[i] = narrowed(total, p)
    next.x[i] = boundaries.confined(now.x[i] + p.dt * narrowed(total, p), now.x[i], p)
    next.C[i] = 4 * p.cells * spread
    if ti.static(p.is_loose):
        now.fullness[i] = total[WIDTH - 1]


@dl.stage(check_indices=False)
def correct_volume(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    """A liquid's F is diag(J, 1, 1). Sand's grows evenly."""
    for k in ti.static(range(len(p.materials))):
        change = ti.select(is_of(k, p, i), crowding.volume_change(now, p, i), 0)
        if ti.static(p.materials[k].memory == "volume"):
            next.F[i, 0, 0] += change
        elif ti.static(p.materials[k].is_loose):
            next.F[i] += change / (p.dimension * ti.max(now.dilation[i], 0.5)) * deformed(now, p, i)


@dl.stage(check_indices=False)
def add_to_part(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    """For a policy: each part's mean place and velocity. A particle of no part has a share of 0."""
    now.part_x[p.part[i]] += p.part_share[i] * now.x[i]
    now.part_v[p.part[i]] += p.part_share[i] * now.v[i]
