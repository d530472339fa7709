"""Takes the forces that fall with speed implicitly, as the integrators Euler and implicitfast do.

With B = -dτ/dv, the acceleration a gains the `correction` δ at which M δ + dt B (a + δ) is zero. Euler's B is the
joints' damping. That of implicitfast also has transmissions, the fluid, and the gyroscopic force of each lone free
body. Only the last is not symmetric, so each such body has a 6 x 6 inverse of its own.
"""

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.articulated.dynamics.forces import from_body, in_body, moment_of
from difflab.simulators.articulated.dynamics.matrices import factorise, index_of, start_of, substitute, times_mass_row
from difflab.simulators.articulated.dynamics.tree import centre_of
from difflab.simulators.articulated.spatial import bookkeeping, joined, momentum, stage, three


@func
def gyroscopic(inertia: Value, spin: Value, change: Value) -> Value:
    """How ω x I ω and ω x (ω x m c), the torque and the force that a spin ω needs, change with it."""
    own, added = momentum(inertia, joined(spin, 0 * spin)), momentum(inertia, joined(change, 0 * spin))
    return joined(*[change.cross(three(own, k)) + spin.cross(three(added, k)) for k in ti.static((0, 3))])


@func
def is_heeded(now: dl.Frame, p: dl.Frame, d: Value) -> Value:
    """Whether the dof's joint lets more of its actuators' force through."""
    return (now.applied[d, 0] > p.dof_force_range[d, 0]) & (now.applied[d, 0] < p.dof_force_range[d, 1])


@func
def resistance_of(now: dl.Frame, p: dl.Frame, entry: Value) -> Value:
    k = p.entry_transmission[entry]
    return ti.select(now.is_saturated[k] == 0, p.dt * now.resistance[k], 0)


@bookkeeping
def start_damping(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    for k in range(now.mass.shape[0]):
        now.damped[k] = now.mass[k]
    for d in range(now.v.shape[0]):
        now.damped[start_of(p, d) + d] += p.dt * p.dof_damping[d]


@bookkeeping
def add_transmissions(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    for entry in range(p.entry_dof.shape[0]):
        if p.is_on_joint[p.entry_transmission[entry]] and not is_heeded(now, p, p.entry_dof[entry]):
            now.is_saturated[p.entry_transmission[entry]] = 1
    for entry in range(p.entry_dof.shape[0]):
        if not p.is_implicit[p.entry_transmission[entry]]:  # the matrix may have no place for it
            continue
        pull = resistance_of(now, p, entry) * moment_of(now, p, entry, p.has_paths)
        for other in range(p.transmission_first[p.entry_transmission[entry]], entry + 1):
            moment = moment_of(now, p, other, p.has_paths)
            now.damped[index_of(p, p.entry_dof[entry], p.entry_dof[other])] += pull * moment


@bookkeeping
def add_fluid(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    for body in range(now.inertia.shape[0]):
        arm, axes = centre_of(now, p, body)
        i = p.body_dof[body]
        while i < now.v.shape[0]:
            wrench, j = from_body(p.dt * now.drag[body] * in_body(now.axis[i], arm, axes), arm, axes), i
            while j < now.v.shape[0]:
                now.damped[start_of(p, i) + j] += now.axis[j].dot(wrench)
                j = p.dof_parent[j]
            i = p.dof_parent[i]


@bookkeeping
def invert_lone_body(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """By Gauss-Jordan elimination. Its block of the symmetric matrix becomes the identity."""
    first = p.lone_dof[k]
    inertia, spin = now.composite[first + 5], three(now.velocity[first + 5], 0)
    for j in range(6):
        wrench = p.dt * gyroscopic(inertia, spin, three(now.axis[first + j], 0))
        for i in range(6):
            now.lone_inverse[k, i, j] = now.damped[index_of(p, first + i, first + j)] + now.axis[first + i].dot(wrench)
    for pivot in range(6):
        scale = 1 / now.lone_inverse[k, pivot, pivot]
        now.lone_inverse[k, pivot, pivot] = 1
        row = scale * now.lone_inverse[k, pivot]
        for i in range(6):
            share = now.lone_inverse[k, i, pivot]
            now.lone_inverse[k, i, pivot] = 0
            now.lone_inverse[k, i] -= share * row
            now.damped[index_of(p, first + i, first + pivot)] = ti.select(i == pivot, 1.0, 0.0)
        now.lone_inverse[k, pivot], now.terms[first + pivot] = row, 0


@func
def divide(now: dl.Frame, p: dl.Frame, x: dl.Frame, is_transposed: Static) -> None:
    """By M + dt B."""
    substitute(now.damped, p.matrix_rows, now, x, 0, x.shape[0], False)
    for k in range(now.lone_inverse.shape[0]):
        first, result = p.lone_dof[k], ti.Vector.zero(float, 6)
        for j in range(6):
            for i in ti.static(range(6)):
                entry = now.lone_inverse[k, j, i] if ti.static(is_transposed) else now.lone_inverse[k, i, j]
                result[i] += entry * x[first + j]
        for i in ti.static(range(6)):
            x[first + i] = result[i]


@bookkeeping
def find_correction(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """(M + dt B) (a + δ) = M a."""
    for group in range(p.group_first.shape[0] - 1):
        factorise(now.damped, p.matrix_rows, now, p, p.group_first[group], p.group_first[group + 1], False)
    for d in range(now.v.shape[0]):
        times_mass_row(now, p, now.qacc, now.correction, d)
    divide(now, p, now.correction, False)
    for d in range(now.v.shape[0]):
        now.correction[d] -= now.qacc[d]


@func
def by_damped_mass(now: dl.Frame, p: dl.Frame, vector: dl.Frame) -> None:
    divide(now, p, vector, True)


@stage
def damp_dof(now: dl.Frame, next: dl.Frame, p: dl.Frame, d: int) -> None:
    now.imbalance[d] += p.dt * p.dof_damping[d] * (now.qacc[d] + now.correction[d])


@stage
def accelerate_transmission(now: dl.Frame, next: dl.Frame, p: dl.Frame, entry: int) -> None:
    d, moment = p.entry_dof[entry], moment_of(now, p, entry, p.has_paths)
    now.rate_change[p.entry_transmission[entry]] += moment * (now.qacc[d] + now.correction[d])


@stage
def damp_transmission(now: dl.Frame, next: dl.Frame, p: dl.Frame, entry: int) -> None:
    tension = resistance_of(now, p, entry) * now.rate_change[p.entry_transmission[entry]]
    now.imbalance[p.entry_dof[entry]] += moment_of(now, p, entry, p.has_paths) * tension


@stage
def accelerate_wholly(now: dl.Frame, next: dl.Frame, p: dl.Frame, d: int) -> None:
    now.whole[d] = now.whole[p.dof_parent[d]] + (now.qacc[d] + now.correction[d]) * now.axis[d]


@stage
def damp_by_fluid(now: dl.Frame, next: dl.Frame, p: dl.Frame, body: int) -> None:
    arm, axes = centre_of(now, p, body)
    d = p.body_dof[body]
    now.correction_wrench[d] += from_body(p.dt * now.drag[body] * in_body(now.whole[d], arm, axes), arm, axes)


@stage
def damp_spin(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    body = p.lone_bodies[k]
    d = p.body_dof[body]
    now.correction_wrench[d] += p.dt * gyroscopic(now.inertia[body], three(now.velocity[d], 0), three(now.whole[d], 0))
