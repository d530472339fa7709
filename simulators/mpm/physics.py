"""One substep of MLS-MPM (Hu et al., 2018): stress, particles to grid, forces on the grid, and back.

Every particle stands for the same volume, which cancels, so its density serves as its mass.
`F` in a state is the deformation that the last substep used; its `C` advances it at the start of the next.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.mpm import boundaries, rotation
from difflab.simulators.mpm.sparse_grid import place_of
from difflab.simulators.mpm.transfer import WIDTH, deposit, moments, narrowed, weight_gradient, widened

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
    """Only in 3-D, where finding the rotation takes a loop."""
    if needs_rotation(p, i):
        now.R[i] = rotation.rotation_3d(deformed(now, p, i))


@dl.stage(check_indices=False)
def respond(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    if ti.static(len(p.materials) == 1):
        respond_as(p.materials[0], now, next, p, i)
    else:
        for k in ti.static(range(len(p.materials))):
            if p.material[i] == k:
                respond_as(p.materials[k], now, next, p, i)


@func
def respond_as(material: dl.Frame, now: dl.Frame, next: dl.Frame, p: dl.Frame, i: Value) -> None:
    """`affine` is the momentum that a node gets for each cell of its arm: from the particle's motion and stress."""
    trial = deformed(now, p, i)
    R = rotation_for(material, trial, now, i)
    F = material.keep(trial, R, p.yield_strain[i])
    stress = material.stress(F, R, p.mu[i], p.lam[i]) + muscle_stress(F, p, i)
    next.F[i] = F
    now.affine[i] = p.density[i] / p.cells * now.C[i] - 4 * p.dt * p.cells * stress


@func
def rotation_for(material: dl.Frame, F: Value, now: dl.Frame, i: Value) -> Value:
    if ti.static(not material.needs_rotation):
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
    per_mass, affine = widened(now.v[i], 1.0), now.affine[i]
    total, spread = moments(grad.now.momentum, now, p, i)
    by_weights = weight_gradient(grad.now.momentum, now, p, i, p.density[i] * per_mass, affine)
    grad.now.x[i] += p.cells * (by_weights - affine.transpose() @ narrowed(total, p))
    grad.now.v[i] += p.density[i] * narrowed(total, p)
    grad.now.affine[i] += spread
    grad.p.density[i] += total.dot(per_mass)


@dl.stage(adjoint=scatter_adjoint, check_indices=False)
def scatter(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    deposit(now.momentum, now, p, i, p.density[i] * widened(now.v[i], 1.0), now.affine[i])


@dl.stage(check_indices=False)
def accelerate(now: dl.Frame, next: dl.Frame, p: dl.Frame, node: int) -> None:
    held = now.momentum[node]
    if held[WIDTH - 1] > _EMPTY:
        free = p.retained / held[WIDTH - 1] * narrowed(held, p) + p.dt * p.gravity[:]
        sides = boundaries.inward(place_of(now, p, node), p)
        if sides.any() | touches_obstacle(now, p, node):
            now.velocity[node] = widened(boundaries.against_walls(off_obstacle(free, now, p, node), sides, p), 0.0)
        else:
            now.velocity[node] = widened(free, 0.0)


@func
def touches_obstacle(now: dl.Frame, p: dl.Frame, node: Value) -> Value:
    if ti.static(p.has_obstacles):
        return now.obstacle[node] > 0
    else:
        return False


@func
def off_obstacle(velocity: Value, now: dl.Frame, p: dl.Frame, node: Value) -> Value:
    if ti.static(p.has_obstacles):
        return boundaries.slide(velocity, now.normal[node], p.obstacle_friction[ti.max(now.obstacle[node] - 1, 0)])
    else:
        return velocity


def gather_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, grad: dl.Frame) -> None:
    moved = now.x[i] + p.dt * next.v[i]
    by_place = ti.select((moved >= 0) & (moved <= 1), grad.next.x[i], 0)
    value, slope = widened(grad.next.v[i] + p.dt * by_place, 0.0), 4 * p.cells * grad.next.C[i]
    by_weights = weight_gradient(now.velocity, now, p, i, value, slope)
    grad.now.x[i] += by_place + p.cells * (by_weights - slope.transpose() @ next.v[i])
    deposit(grad.now.velocity, now, p, i, value, slope)


@dl.stage(adjoint=gather_adjoint, check_indices=False)
def gather(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    total, spread = moments(now.velocity, now, p, i)
    next.v[i] = narrowed(total, p)
    next.x[i] = ti.math.clamp(now.x[i] + p.dt * narrowed(total, p), 0, 1)  # nodes alone let it creep into a wall
    next.C[i] = 4 * p.cells * spread


@dl.stage(check_indices=False)
def add_to_part(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    """For a policy: each part's mean place and velocity. A particle of no part has a share of 0."""
    now.part_x[p.part[i]] += p.part_share[i] * now.x[i]
    now.part_v[p.part[i]] += p.part_share[i] * now.v[i]
