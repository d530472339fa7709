"""A step of iLQR's backward pass: the best change of an action within its limits, and the feedback gains.

It is the projected Newton method of Tassa, Mansard and Todorov (2014), for each environment by itself.
"""

from torch import Tensor

import difflab as dl
from difflab.language import Array, Static, Value, func, kernel, ti

_ITERATIONS, _HALVINGS = 100, 60
_ARMIJO = 0.1  # the least share of the fall that the slope promises
_LEAST_DAMPING = 1e-12  # which keeps a pivot above its rounding
_X, _SLOPE, _IS_FREE, _STEP, _DAMPING, _VECTORS = range(6)  # the rows of `work`


def feedback(quadratic: Tensor, low: Tensor, high: Tensor, damping: Tensor) -> Tensor:
    """The matrix G, (batch, 1 + n + m, 1 + n), that takes (1, ds) to (1, ds, da) with the best da.

    Args:
        quadratic: Q, positive semidefinite past its first row and column. The cost of z = (1, ds, da) is z·Q z / 2.
        low: The least da, (batch, m), which is at most 0. An action that ends on a limit gets no feedback.
        high: The greatest, likewise.
        damping: (batch,). Each action's curvature grows by this share, as in Marquardt's method.
    """
    found: Tensor = _solve(quadratic, low, high, damping)[0]
    return found


@func
def _hessian(Q: Static, work: Static, b: Value, i: Value, j: Value) -> Value:
    first = Q.shape[1] - work.shape[2]
    return Q[b, first + ti.max(i, j), first + ti.min(i, j)] + ti.select(i == j, work[b, _DAMPING, i], 0)


@func
def _damp(Q: Static, low: Static, high: Static, damping: Static, work: Static, b: Value) -> None:
    """Where there is little curvature, a damping of 1 lets an action cross its range at most."""
    m, largest = work.shape[2], 1e-100
    first = Q.shape[1] - m
    for i in range(m):
        width = high[b, i] - low[b, i]
        width = ti.select((width > 0) & (width < 1e300), width, 1)
        work[b, _DAMPING, i] = ti.max(Q[b, first + i, first + i], abs(Q[b, first + i, 0]) / width)
        largest = ti.max(largest, work[b, _DAMPING, i])
    for i in range(m):
        work[b, _DAMPING, i] = (damping[b] + _LEAST_DAMPING) * ti.max(work[b, _DAMPING, i], 1e-16 * largest)


@func
def _free_actions(Q: Static, low: Static, high: Static, work: Static, b: Value) -> Value:
    """Finds the slope, and frees each action that it does not press against a limit. Whether that changes any."""
    m, has_changed = work.shape[2], False
    for i in range(m):
        x, slope = work[b, _X, i], Q[b, Q.shape[1] - m + i, 0]
        for j in range(m):
            slope += _hessian(Q, work, b, i, j) * work[b, _X, j]
        is_held = ((x <= low[b, i]) & (slope > 0)) | ((x >= high[b, i]) & (slope < 0)) | (low[b, i] == high[b, i])
        has_changed |= is_held == (work[b, _IS_FREE, i] == 1)
        work[b, _SLOPE, i], work[b, _IS_FREE, i] = slope, ti.select(is_held, 0.0, 1.0)
    return has_changed


@func
def _factorise(Q: Static, work: Static, L: Static, b: Value) -> None:
    """Cholesky's factor for the free actions, with its diagonal inverted. The others have zeros."""
    for i in range(work.shape[2]):
        for j in range(i + 1):
            rest = _hessian(Q, work, b, i, j)
            for k in range(j):
                rest -= L[b, i, k] * L[b, j, k]
            scaled = rest * L[b, j, j] if j < i else ti.rsqrt(ti.max(rest, work[b, _DAMPING, i]))
            L[b, i, j] = work[b, _IS_FREE, i] * scaled


@func
def _divide_step(work: Static, L: Static, b: Value) -> None:
    """By the free actions' Hessian."""
    m = work.shape[2]
    for i in range(m):
        rest = work[b, _STEP, i]
        for k in range(i):
            rest -= L[b, i, k] * work[b, _STEP, k]
        work[b, _STEP, i] = rest * L[b, i, i]
    for back in range(m):
        i = m - 1 - back
        rest = work[b, _STEP, i]
        for k in range(i + 1, m):
            rest -= L[b, k, i] * work[b, _STEP, k]
        work[b, _STEP, i] = rest * L[b, i, i]


@func
def _moved(low: Static, high: Static, work: Static, b: Value, i: Value, length: Value) -> Value:
    return ti.min(ti.max(work[b, _X, i] + length * work[b, _STEP, i], low[b, i]), high[b, i])


@func
def _search_line(Q: Static, low: Static, high: Static, work: Static, b: Value) -> Value:
    """Takes as much of the step as lowers the cost enough. Whether that was all of it, or none."""
    m, length, is_settled = work.shape[2], 1.0, True
    for _ in range(_HALVINGS):
        promised, curvature, is_whole = 0.0, 0.0, length == 1
        for i in range(m):
            moved = _moved(low, high, work, b, i, length)
            is_whole &= moved == work[b, _X, i] + work[b, _STEP, i]
            promised += work[b, _SLOPE, i] * (moved - work[b, _X, i])
            for j in range(m):
                other = _moved(low, high, work, b, j, length) - work[b, _X, j]
                curvature += (moved - work[b, _X, i]) * _hessian(Q, work, b, i, j) * other
        if promised + curvature / 2 < _ARMIJO * promised and promised < 0:
            for i in range(m):
                work[b, _X, i] = _moved(low, high, work, b, i, length)
            is_settled = is_whole
            break
        length /= 2
    return is_settled


@dl.op(
    outputs={
        "G": lambda Q, low, *_: (*Q.shape[:2], Q.shape[1] - low.shape[1]),
        "work": lambda Q, low, *_: (len(Q), _VECTORS, low.shape[1]),
        "L": lambda Q, low, *_: (*low.shape, low.shape[1]),
    },
    check_indices=False,
    check_order=False,
)
@kernel
def _solve(Q: Array, low: Array, high: Array, damping: Array, G: Array, work: Array, L: Array) -> None:
    for b in range(Q.shape[0]):
        m, first, is_settled = low.shape[1], G.shape[2], False
        _damp(Q, low, high, damping, work, b)
        for _ in range(_ITERATIONS):
            if _free_actions(Q, low, high, work, b):
                _factorise(Q, work, L, b)
            elif is_settled:
                break
            for i in range(m):
                work[b, _STEP, i] = -work[b, _SLOPE, i]
            _divide_step(work, L, b)
            is_settled = _search_line(Q, low, high, work, b)
        for i in range(m):
            G[b, first + i, 0] = work[b, _X, i]
        G[b, 0, 0] = 1.0
        for column in range(1, first):
            for i in range(m):
                work[b, _STEP, i] = -Q[b, first + i, column]
            _divide_step(work, L, b)
            G[b, column, column] = 1.0
            for i in range(m):
                G[b, first + i, column] = work[b, _STEP, i]
