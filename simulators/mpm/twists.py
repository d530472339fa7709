"""A twist is a body's velocity and then its spin, as one vector. A wrench is an impulse and then its moment."""

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.mpm.rotation import cross_matrix

SIZE = {2: 3, 3: 6}


@func
def joined(linear: Value, angular: Value) -> Value:
    if ti.static(linear.n == 2):
        return ti.Vector([linear[0], linear[1], angular])
    else:
        return ti.Vector([linear[0], linear[1], linear[2], angular[0], angular[1], angular[2]])


@func
def parted(twist: Value) -> Value:
    if ti.static(twist.n == 3):
        return twist[0:2], twist[2]
    else:
        return twist[0:3], twist[3:6]


@func
def jacobian(arm: Value) -> Value:
    """The matrix from a twist to the velocity at `arm` from the centre. Its transpose gives an impulse's wrench."""
    if ti.static(arm.n == 2):
        return ti.Matrix([[1.0, 0.0, -arm[1]], [0.0, 1.0, arm[0]]])
    else:
        spin = -cross_matrix(arm)
        return ti.Matrix([[1.0 * (r == c) if c < 3 else spin[r, c - 3] for c in range(6)] for r in range(3)])


@func
def mass_matrix(mass: Value, inertia: Value, dimension: Static) -> Value:
    matrix = mass * ti.Matrix.identity(float, SIZE[dimension])
    if ti.static(dimension == 2):
        matrix[2, 2] = inertia
    else:
        for row, column in ti.static(ti.ndrange(3, 3)):
            matrix[3 + row, 3 + column] = inertia[row, column]
    return matrix


@func
def is_free(p: dl.Frame, body: Value) -> Value:
    return p.body_is_free[body] != 0
