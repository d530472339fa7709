"""Sums over bodies: the mass and momentum of each subtree, the wrenches between bodies, and the energies.

Each body's sums are taken about its own `xpos`, so that they lose no digits far from the world's origin.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.dynamics.forces import stretch_of
from difflab.simulators.articulated.dynamics.tree import centre_of
from difflab.simulators.articulated.sensing.entries import report
from difflab.simulators.articulated.sensing.frames import acceleration_of, pose_of, velocity_at
from difflab.simulators.articulated.spatial import (
    at_point,
    conjugate,
    cross_wrench,
    joined,
    logarithm,
    momentum,
    product,
    quaternion_at,
    rotated,
    stage,
    three,
    wrench_at,
)

_LEAST_MASS = 1e-15  # MuJoCo's


@func
def place_of(now: dl.Frame, p: dl.Frame, body: Value) -> Value:
    return now.xpos[p.body_link[body]]


@func
def shifted(wrench: Value, arm: Value) -> Value:
    """Taken about another point, from which `arm` leads to the present one."""
    return wrench_at(arm, three(wrench, 3), three(wrench, 0))


@func
def own_momentum(now: dl.Frame, p: dl.Frame, body: Value) -> Value:
    """Its centre of mass, as an arm from its tree's origin; and its angular and linear momentum about that centre."""
    arm, axes = centre_of(now, p, body)
    velocity = now.velocity[p.body_dof[body]]
    angular = axes @ (p.body_inertia[body] * (axes.transpose() @ three(velocity, 0)))
    return arm, joined(angular, p.body_mass[body] * at_point(velocity, arm))


@stage
def weigh_subtree(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """From the leaves inward. `moment` is the mass times the arm to its centre, and then the mass."""
    body = p.body_mass.shape[0] - 1 - k
    parent, lever = p.body_parent[body], rotated(now.xquat[p.body_link[body]], p.body_ipos[body])
    _, own = own_momentum(now, p, body)
    moment = now.beyond_moment[body] + p.body_mass[body] * ti.Vector([*lever, 1.0])
    whole = now.beyond_momentum[body] + shifted(own, lever)
    now.moment[body], now.momentum[body] = moment, whole
    if body > 0:
        arm = place_of(now, p, body) - place_of(now, p, parent)
        now.beyond_moment[parent] += moment + moment[3] * ti.Vector([*arm, 0.0])
        now.beyond_momentum[parent] += shifted(whole, arm)


@func
def arm_to_centre(now: dl.Frame, p: dl.Frame, body: Value) -> Value:
    """To that of its subtree's mass."""
    moment, arm = now.moment[body], rotated(now.xquat[p.body_link[body]], p.body_ipos[body])
    if moment[3] >= _LEAST_MASS:
        arm = three(moment, 0) / moment[3]
    return arm


@stage
def read_subtree_centre(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    report(now, p, k, place_of(now, p, p.first + k) + arm_to_centre(now, p, p.first + k))


@stage
def read_subtree_velocity(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    body = p.first + k
    report(now, p, k, three(now.momentum[body], 3) / ti.max(now.moment[body, 3], _LEAST_MASS))


@stage
def read_subtree_angular_momentum(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    body = p.first + k
    report(now, p, k, three(shifted(now.momentum[body], -arm_to_centre(now, p, body)), 0))


@func
def root_centre(now: dl.Frame, p: dl.Frame, body: Value) -> Value:
    """The point about which MuJoCo takes a body's `cvel` and `cfrc_ext`."""
    return place_of(now, p, p.body_root[body]) + arm_to_centre(now, p, p.body_root[body])


@stage
def read_central_velocity(now: dl.Frame, next: dl.Frame, p: dl.Frame, body: int) -> None:
    spin, moving = velocity_at(now, p, body, root_centre(now, p, body))
    report(now, p, body, joined(spin, moving))


@stage
def read_central_load(now: dl.Frame, next: dl.Frame, p: dl.Frame, body: int) -> None:
    if body > 0:
        report(now, p, body, shifted(now.load[body], place_of(now, p, body) - root_centre(now, p, body)))


@stage
def load_bodies(now: dl.Frame, next: dl.Frame, p: dl.Frame, c: int) -> None:
    """`load` is the wrench of all the contacts, connects and welds on a body."""
    for side in ti.static(range(2)):
        body = 0
        if c < p.ties:  # noqa: SIM108
            body = p.tie_bodies[c, side]
        else:
            body = p.geom_body[now.geoms[c, side]]
        arm = now.arms[c, side] + now.xpos[p.body_origin[body]] - place_of(now, p, body)
        now.load[body] += (1 - 2 * side) * shifted(now.block_wrench[c], arm)


@stage
def support_subtree(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """From the leaves inward: the wrench on a body from its parent is what its subtree needs, besides its loads."""
    body = p.body_mass.shape[0] - 1 - k
    support = now.beyond_support[body]
    if body > 0:
        inertia, velocity, place = now.inertia[body], now.velocity[p.body_dof[body]], place_of(now, p, body)
        needed = momentum(inertia, acceleration_of(now, p, body)) + cross_wrench(velocity, momentum(inertia, velocity))
        support += shifted(needed, now.xpos[p.body_origin[body]] - place) - now.load[body]
        parent = p.body_parent[body]
        now.beyond_support[parent] += shifted(support, place - place_of(now, p, parent))
    now.support[body] = support


@stage
def read_support(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """The torque and the force, at a frame and along its axes."""
    body = p.frame_body[p.first]
    place, turn = pose_of(now, p, p.first)
    wrench, back = shifted(now.support[body], place_of(now, p, body) - place), conjugate(turn)
    report(now, p, 0, joined(rotated(back, three(wrench, 0)), rotated(back, three(wrench, 3))))


@stage
def add_kinetic_energy(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    for body in range(p.body_mass.shape[0]):
        arm, own = own_momentum(now, p, body)
        velocity = now.velocity[p.body_dof[body]]
        now.observation[p.offset] += own.dot(joined(three(velocity, 0), at_point(velocity, arm))) / 2
    for d in range(now.v.shape[0]):
        now.observation[p.offset] += p.dof_armature[d] * now.v[d] ** 2 / 2


@stage
def add_tendon_energy(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """The kinetic energy of one entry of the tendons' armature."""
    row, column = p.armature_dofs[k]
    now.observation[p.offset] += ti.select(row == column, 0.5, 1) * p.armature_entry[k] * now.v[row] * now.v[column]


@stage
def add_potential_energy(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """Of gravity, and of the springs of joints and tendons."""
    for body in range(1, p.body_mass.shape[0]):
        arm, _ = centre_of(now, p, body)
        now.observation[p.offset] -= p.body_mass[body] * p.gravity[:].dot(now.xpos[p.body_origin[body]] + arm)
    for d in range(now.v.shape[0]):
        now.observation[p.offset] += p.dof_stiffness[d] * (now.displacement[d] - p.dof_rest[d]) ** 2 / 2
    for k in range(p.quaternion_dof.shape[0]):
        turn = logarithm(product(conjugate(p.quaternion_rest[k]), quaternion_at(now.q, p.quaternion_qpos[k])))
        now.observation[p.offset] += p.quaternion_stiffness[k] * turn.norm_sqr() / 2
    for tendon in range(p.tendon_stiffness.shape[0]):
        now.observation[p.offset] += p.tendon_stiffness[tendon] * stretch_of(now, p, tendon) ** 2 / 2
