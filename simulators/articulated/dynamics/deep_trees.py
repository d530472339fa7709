"""Divides by M plus a diagonal in linear time, by the articulated-body algorithm (Featherstone, 2008).

It takes the place of the matrices in a deep tree, such as a long chain, in the substeps where no constraint joins two
dofs. A `factor` has for each dof the wrench U / D that its articulated inertia passes on, and then 1 / D.
Nothing here has a gradient.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.dynamics.matrices import inverted_pivot, start_of
from difflab.simulators.articulated.spatial import bookkeeping, momentum


@bookkeeping
def choose_solver(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """The Hessian's matrix is a capacity. A substep that finds it too small asks for more, and is then run again."""
    is_diagonal = now.blocks == 0
    for row in range(p.rows_in_use):
        is_diagonal &= (now.row_stiffness[row] == 0) | (p.row_first[row + 1] - p.row_first[row] == 1)
    if not is_diagonal:
        now.hessian_needed = now.mass.shape[0]
    now.is_mass_plus_diagonal = int(is_diagonal | (now.hessian.shape[0] < now.mass.shape[0]))


@func
def factorise_tree(factor: dl.Frame, now: dl.Frame, p: dl.Frame) -> None:
    """The diagonal is `now.added`."""
    n = now.v.shape[0]
    for d in range(n + 1):
        now.articulated[d] = 0.0
    for body in range(now.inertia.shape[0]):
        for row in ti.static(range(6)):
            now.articulated[p.body_dof[body], row] += momentum(now.inertia[body], ti.Vector.unit(6, row, float))
    for back in range(n):
        k = n - 1 - back
        inertia = now.articulated[k]
        wrench = inertia @ now.axis[k]
        now.diagonal[k] = now.mass[start_of(p, k) + k] + now.added[k]
        inverse = inverted_pivot(now, p, k, now.axis[k].dot(wrench) + p.dof_armature[k] + now.added[k])
        now.articulated[p.dof_parent[k]] += inertia - inverse * wrench.outer_product(wrench)
        factor[k] = inverse * ti.Vector([*wrench, 1.0])


@func
def wrench_of(factor: dl.Frame, k: Value) -> Value:
    return ti.Vector([factor[k, i] for i in ti.static(range(6))])


@func
def substitute_tree(factor: dl.Frame, now: dl.Frame, p: dl.Frame, x: dl.Frame) -> None:
    """Replaces x by the quotient. A sum is carried along each branch, and where one begins, meets all its ancestors."""
    n = x.shape[0]
    wrench, acceleration = ti.Vector.zero(float, 6), ti.Vector.zero(float, 6)
    for back in range(n):
        k = n - 1 - back
        value, j = x[k] - now.axis[k].dot(wrench), p.dof_parent[k]
        x[k], wrench = value, wrench + value * wrench_of(factor, k)
        if j != k - 1:
            while j < n:
                x[j] -= now.axis[j].dot(wrench)
                j = p.dof_parent[j]
            wrench = ti.Vector.zero(float, 6)
    for k in range(n):
        j = p.dof_parent[k]
        if j != k - 1:
            acceleration = ti.Vector.zero(float, 6)
            while j < n:
                acceleration += x[j] * now.axis[j]
                j = p.dof_parent[j]
        value = x[k] * factor[k, 6] - wrench_of(factor, k).dot(acceleration)
        x[k], acceleration = value, acceleration + value * now.axis[k]


@bookkeeping
def find_correction(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """That of `damping.py`, where B is the joints' damping alone: (M + dt B) δ = -dt B a."""
    for d in range(now.v.shape[0]):
        now.added[d] = p.dt * p.dof_damping[d]
        now.correction[d] = -now.added[d] * now.qacc[d]
    factorise_tree(now.damped_factor, now, p)
    substitute_tree(now.damped_factor, now, p, now.correction)


@func
def by_damped_mass(now: dl.Frame, p: dl.Frame, vector: dl.Frame) -> None:
    substitute_tree(now.damped_factor, now, p, vector)
