"""The rotation R nearest to a matrix F, so that F = R S with S symmetric. It is never a reflection.

R maximises trace(R^T F). That maximum is the sum of F's singular values, the smallest taking the sign of det F.
R is undefined where two of them add up to zero: there it is one of the nearest rotations, with gradient 0.
"""

from difflab.language import Value, func, ti

_WELL_POSED = 0.02  # the product of the sums of two singular values, over the cube of the sum of all; at most 8 / 27
_UNDEFINED = 1e-12  # likewise


@func
def rotation_2d(F: Value) -> Value:
    cos, sin = F[0, 0] + F[1, 1], F[1, 0] - F[0, 1]
    squared = cos * cos + sin * sin
    is_defined = squared > _UNDEFINED
    scale = ti.select(is_defined, 1 / ti.sqrt(ti.select(is_defined, squared, 1)), 0)
    cos_, sin_ = ti.select(is_defined, cos * scale, 1), sin * scale
    return ti.Matrix([[cos_, -sin_], [sin_, cos_]])


@func
def cofactors(F: Value) -> Value:
    rows = [ti.Vector([F[k, 0], F[k, 1], F[k, 2]]) for k in ti.static(range(3))]
    return ti.Matrix.rows([rows[1].cross(rows[2]), rows[2].cross(rows[0]), rows[0].cross(rows[1])])


@func
def rotation_3d(F: Value) -> Value:
    """Markley's fast optimal attitude matrix (1993): the sum of the singular values is a quartic's largest root."""
    cof = cofactors(F)
    size, cof_size, J = F.norm_sqr(), cof.norm_sqr(), F[0, 0] * cof[0, 0] + F[0, 1] * cof[0, 1] + F[0, 2] * cof[0, 2]
    total = ti.sqrt(size + 2 * ti.sqrt(3 * cof_size))  # an upper bound, from which Newton's method descends
    pairs = (total * total - size) / 2
    for _ in range(16):
        if pairs * total - J <= _WELL_POSED * total**3:  # near a double root, where a step would be rounding alone
            break
        change = (pairs * pairs - 2 * J * total - cof_size) / (2 * (pairs * total - J))
        total -= change
        pairs = (total * total - size) / 2
        if change < 5e-7 * total:  # what is left is about its square
            break
    product = pairs * total - J
    R = ti.Matrix.identity(float, 3)
    if total > 0 and product > _WELL_POSED * total**3:
        R = ((pairs + size) * F + total * cof - F @ (F.transpose() @ F)) * (1 / product)
    else:
        R = _by_quaternion(F)
    return R


@func
def _by_quaternion(F: Value) -> Value:
    """Slower, and accurate for any F: the top eigenvector of Davenport's matrix, by Jacobi's method."""
    K, V = ti.Matrix.zero(float, 4, 4), ti.Matrix.identity(float, 4)
    K[3, 3] = F.trace()
    for i in ti.static(range(3)):
        K[i, 3] = K[3, i] = F[(i + 2) % 3, (i + 1) % 3] - F[(i + 1) % 3, (i + 2) % 3]
        for j in ti.static(range(3)):
            K[i, j] = F[i, j] + F[j, i] - (i == j) * F.trace()
    for _sweep, i, j in ti.ndrange(7, 3, 4):
        if i < j and K[i, j] != 0:
            spread = K[j, j] - K[i, i]
            angle = ti.atan2(ti.select(spread < 0, -2, 2) * K[i, j], abs(spread)) / 2
            cos, sin = ti.cos(angle), ti.sin(angle)
            for k in range(4):
                K[k, i], K[k, j] = cos * K[k, i] - sin * K[k, j], sin * K[k, i] + cos * K[k, j]
                V[k, i], V[k, j] = cos * V[k, i] - sin * V[k, j], sin * V[k, i] + cos * V[k, j]
            for k in range(4):
                K[i, k], K[j, k] = cos * K[i, k] - sin * K[j, k], sin * K[i, k] + cos * K[j, k]
    top = 3
    for k in range(3):
        top = ti.select(K[k, k] > K[top, top], k, top)
    axis, real = ti.Vector([V[0, top], V[1, top], V[2, top]]), V[3, top]
    turn = 2 * (axis.outer_product(axis) + real * cross_matrix(axis))
    return (real * real - axis.norm_sqr()) * ti.Matrix.identity(float, 3) + turn


@func
def rotation_3d_adjoint(F: Value, R: Value, grad_R: Value) -> Value:
    """A change dF turns R by the vector w that solves (trace(S) - S) w = axial(R^T dF - dF^T R)."""
    S, A = R.transpose() @ F, R.transpose() @ grad_R
    M = S.trace() * ti.Matrix.identity(float, 3) - (S + S.transpose()) / 2
    cof = cofactors(M)
    det = M[0, 0] * cof[0, 0] + M[0, 1] * cof[0, 1] + M[0, 2] * cof[0, 2]
    w = ti.Vector.zero(float, 3)
    if det > _UNDEFINED * S.trace() ** 3:
        w = cof @ ti.Vector([A[2, 1] - A[1, 2], A[0, 2] - A[2, 0], A[1, 0] - A[0, 1]]) * (1 / det)
    return R @ cross_matrix(w)


@func
def cross_matrix(w: Value) -> Value:
    return ti.Matrix([[0.0, -w[2], w[1]], [w[2], 0.0, -w[0]], [-w[1], w[0], 0.0]])
