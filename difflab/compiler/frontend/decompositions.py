"""`ti.svd`, `ti.sym_eig` and the 3 by 3 `ti.polar_decompose`, with gradients that hold for a solid at rest.

Each finds its factors by Jacobi rotations, with no gradient. It then adds their first-order change for a change of the
matrix that is zero, and has the matrix's gradient (Papadopoulo and Lourakis, 2000).

The change of U and V divides by the gaps between singular values, and has no limit where two meet. A function such as
U f(Σ) Vᵀ has one, which depends on the slope of f. So the adjoint alone moves equal values apart, by the square root of
the rounding error, and finds that slope as a difference. The polar rotation needs no gaps, and its gradient is exact.
It alone has second derivatives.
"""

from difflab.compiler.frontend.internals import adjoint_only, declare_factors, detach, second_order_term
from difflab.language import Static, Value, func, ti

_SMALLEST_GAP = {ti.f32: 2.0**-11, ti.f64: 2.0**-26}  # relative to the largest value
_SWEEPS = {ti.f32: 5, ti.f64: 7}  # each roughly doubles the digits
_PAIRS = {2: ((0, 1),), 3: ((0, 1), (0, 2), (1, 2))}


@func
def _jacobi_rotation(first: Value, between: Value, second: Value) -> Value:
    """The cosine and sine that make a symmetric 2 by 2 matrix diagonal, by the smaller angle."""
    half_gap = (second - first) / 2
    size = ti.max(abs(half_gap), abs(between))
    tangent = between * 0
    if size > 0:
        x, y = half_gap / size, between / size
        tangent = ti.select(x < 0, -y, y) / (abs(x) + ti.sqrt(x * x + y * y))
    cosine = 1 / ti.sqrt(1 + tangent * tangent)
    return cosine, cosine * tangent


@func
def _rotate_columns(matrix: Static, i: Static, j: Static, cosine: Value, sine: Value) -> None:
    first, second = matrix[:, i], matrix[:, j]
    matrix[:, i], matrix[:, j] = cosine * first - sine * second, sine * first + cosine * second


@func
def _swap_columns(matrix: Static, i: Static, j: Static) -> None:
    """And negate one, so that a rotation stays one."""
    matrix[:, i], matrix[:, j] = matrix[:, j], -matrix[:, i]


@func
def _magnitude(matrix: Value) -> Value:
    largest = abs(matrix).max()
    return ti.select(largest == 0, 1, largest)


@func
def _singular_factors(matrix: Value, dtype: Static) -> Value:
    """Rotations U and V, and the singular values by falling magnitude. Only the last may be negative."""
    scale = _magnitude(matrix)
    pairs = ti.static(_PAIRS[matrix.n])
    columns, right = matrix / scale, ti.Matrix.identity(dtype, matrix.n)
    for _ in range(_SWEEPS[dtype] if matrix.n == 3 else 2):
        for i, j in ti.static(pairs):
            first, second = columns[:, i], columns[:, j]
            cosine, sine = _jacobi_rotation(first.dot(first), first.dot(second), second.dot(second))
            _rotate_columns(columns, i, j, cosine, sine)
            _rotate_columns(right, i, j, cosine, sine)
    for i, j in ti.static(pairs):
        if columns[:, i].norm_sqr() < columns[:, j].norm_sqr():
            _swap_columns(columns, i, j)
            _swap_columns(right, i, j)
    # The columns are orthogonal. Givens rotations make them diagonal, and give a whole U even where some are zero.
    rows, left = columns.transpose(), ti.Matrix.identity(dtype, matrix.n)
    for i, j in ti.static(pairs):
        size = ti.max(abs(rows[i, i]), abs(rows[i, j]))
        if size > 0:
            direction = (ti.Vector([rows[i, i], rows[i, j]]) / size).normalized()
            _rotate_columns(rows, i, j, direction[0], -direction[1])
            _rotate_columns(left, i, j, direction[0], -direction[1])
    return left, scale * ti.Vector([rows[k, k] for k in ti.static(range(matrix.n))]), right


@func
def _spin(change: Value, values: Value, least: Value) -> Value:
    """How U turns against V, for the change Uᵀ dA V."""
    spin = change * 0
    for i, j in ti.static(_PAIRS[change.n]):
        spin[i, j] = (change[i, j] - change[j, i]) * adjoint_only(1 / ti.max(values[i] + values[j], least))
        spin[j, i] = -spin[i, j]
    return spin


@func
def _shear(change: Value, spread: Value) -> Value:
    """How U and V turn together."""
    shear = change * 0
    for i, j in ti.static(_PAIRS[change.n]):
        shear[i, j] = (change[i, j] + change[j, i]) * adjoint_only(0.5 / (spread[j] - spread[i]))
        shear[j, i] = -shear[i, j]
    return shear


@func
def _svd(given: Value, dtype: Static) -> Value:
    matrix = ti.cast(given, dtype)
    fixed = detach(matrix)
    left, values, right = _singular_factors(fixed, dtype)
    least, spread = _SMALLEST_GAP[dtype] * _magnitude(fixed), values
    for k in ti.static(range(given.n - 2, -1, -1)):
        spread[k] = ti.max(spread[k], abs(spread[k + 1]) + least)
    change = left.transpose() @ (matrix - fixed) @ right
    shear, spin = _shear(change, spread), _spin(change, values, least) / 2
    left, right = left + left @ (shear + spin), right + right @ (shear - spin)
    diagonal = ti.Matrix.zero(dtype, given.n, given.n)
    for k in ti.static(range(given.n)):
        diagonal[k, k] = values[k] + adjoint_only(spread[k] - values[k]) + change[k, k] * adjoint_only(1.0)
    if ti.static(given.n == 2):  # as in Taichi, a plane's reflection goes into U
        sign = ti.select(values[1] < 0, -1, 1)
        left[:, 1], diagonal[1, 1] = sign * left[:, 1], sign * diagonal[1, 1]
    declare_factors(any(spread > values), diagonal, left, right)
    return left, diagonal, right


@func
def _polar_decompose(given: Value, dtype: Static) -> Value:
    matrix = ti.cast(given, dtype)
    fixed = detach(matrix)
    left, values, right = _singular_factors(fixed, dtype)
    change = left.transpose() @ (matrix - fixed) @ right
    least = _SMALLEST_GAP[dtype] * _magnitude(fixed)
    spin = _spin(change, values, least)
    turn = spin + spin @ spin / 2
    rest = change + turn.transpose() @ left.transpose() @ matrix @ right  # whose skew part is of second order
    spin += second_order_term(spin @ spin / 2 + _spin(rest, values, least))
    rotation = (left + left @ spin) @ right.transpose()
    stretch = rotation.transpose() @ matrix
    return rotation, (stretch + stretch.transpose()) / 2


@func
def _sym_eig(given: Value, dtype: Static) -> Value:
    """Of the symmetric part. As in Taichi, three values rise, and two fall."""
    order = ti.static(1 if given.n == 3 else -1)
    pairs = ti.static(_PAIRS[given.n])
    matrix = ti.cast(given + given.transpose(), dtype) * (order / 2)
    fixed = detach(matrix)
    diagonal, vectors = fixed, ti.Matrix.identity(dtype, given.n)
    for _ in range(_SWEEPS[dtype] if given.n == 3 else 1):
        for i, j in ti.static(pairs):
            cosine, sine = _jacobi_rotation(diagonal[i, i], diagonal[i, j], diagonal[j, j])
            _rotate_columns(diagonal, i, j, cosine, sine)
            diagonal = diagonal.transpose()
            _rotate_columns(diagonal, i, j, cosine, sine)
            _rotate_columns(vectors, i, j, cosine, sine)
    values = ti.Vector([diagonal[k, k] for k in ti.static(range(given.n))])
    for i, j in ti.static(pairs):
        if values[j] < values[i]:
            values[i], values[j] = values[j], values[i]
            _swap_columns(vectors, i, j)
    least, spread = _SMALLEST_GAP[dtype] * _magnitude(fixed), values
    for k in ti.static(range(1, given.n)):
        spread[k] = ti.max(spread[k], spread[k - 1] + least)
    change = vectors.transpose() @ (matrix - fixed) @ vectors
    diagonal, zero = ti.Matrix.zero(dtype, given.n, given.n), ti.Matrix.zero(dtype, given.n, given.n)
    for k in ti.static(range(given.n)):
        diagonal[k, k] = order * (values[k] + adjoint_only(spread[k] - values[k]) + change[k, k] * adjoint_only(1.0))
    vectors += vectors @ _shear(change, spread)
    declare_factors(any(spread > values), diagonal, vectors, zero)
    return ti.Vector([diagonal[k, k] for k in ti.static(range(given.n))]), vectors


# For the functions of `taichi._funcs` that the public ones call.
REPLACEMENTS = {
    "_svd2d": _svd,
    "_svd3d": _svd,
    "_polar_decompose3d": _polar_decompose,
    "_sym_eig2x2": _sym_eig,
    "_sym_eig3x3": _sym_eig,
}
