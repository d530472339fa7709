"""Symmetric matrices over the dofs, stored by rows up to the diagonal. Nothing here has a gradient.

A table of `rows` has two numbers for each: where its column 0 would be stored, and the first column that is.
"""

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.articulated.dynamics.islands import ELIMINATED, dof_at
from difflab.simulators.articulated.dynamics.rounding import check_pivot, inertia_terms
from difflab.simulators.articulated.spatial import bookkeeping, epsilon, is_single, momentum


@func
def start_of(p: dl.Frame, row: Value) -> Value:
    """In a matrix that is stored as the mass matrix is."""
    return p.matrix_rows[row, 0]


@func
def index_of(p: dl.Frame, i: Value, j: Value) -> Value:
    return start_of(p, ti.max(i, j)) + ti.min(i, j)


@func
def is_by_tree(now: dl.Frame, is_deep: Static) -> Value:
    """Whether `deep_trees.py` serves Newton's method in this substep. It needs only the matrices' diagonals."""
    return now.is_mass_plus_diagonal != 0 if ti.static(is_deep) else False


@bookkeeping
def find_mass(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """The composite rigid body algorithm: M[i, j] = S[j] · (the inertia of all that dof i carries) S[i]."""
    n = now.v.shape[0]
    for d in range(n + 1):
        now.composite[d] = 0.0
    is_whole = not is_by_tree(now, p.is_damped_by_tree)
    if is_whole:
        for k in range(now.mass.shape[0]):
            now.mass[k] = 0.0
    for body in range(now.inertia.shape[0]):
        now.composite[p.body_dof[body]] += now.inertia[body]
    for k in range(n):
        i = n - 1 - k
        now.composite[p.dof_parent[i]] += now.composite[i]
        wrench, j = momentum(now.composite[i], now.axis[i]), p.dof_parent[i]
        now.mass[start_of(p, i) + i] = now.axis[i].dot(wrench) + p.dof_armature[i]
        if is_whole:
            while j < n:
                now.mass[start_of(p, i) + j] = now.axis[j].dot(wrench)
                j = p.dof_parent[j]
        if ti.static(is_single(now)):
            now.terms[i] = inertia_terms(now.composite[i], now.axis[i])


@bookkeeping
def add_tendon_armature(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    for k in range(p.armature_dofs.shape[0]):
        now.mass[index_of(p, p.armature_dofs[k, 0], p.armature_dofs[k, 1])] += p.armature_entry[k]


@func
def times_mass_row(now: dl.Frame, p: dl.Frame, vector: dl.Frame, result: dl.Frame, i: Value) -> None:
    """After its ancestors' rows. Only a dof and those have an entry."""
    result[i], j = now.mass[start_of(p, i) + i] * vector[i], p.dof_parent[i]
    while j < vector.shape[0]:
        result[i] += now.mass[start_of(p, i) + j] * vector[j]
        result[j] += now.mass[start_of(p, i) + j] * vector[i]
        j = p.dof_parent[j]


@func
def inverted_pivot(now: dl.Frame, p: dl.Frame, k: Value, pivot: Value) -> Value:
    """One that rounding has wiped out is raised to the size of that rounding."""
    check_pivot(now, pivot, now.diagonal[k] + now.terms[k])
    least = epsilon(now) * now.mass[start_of(p, k) + k]
    return 1 / ti.select(abs(pivot) > least, pivot, least)


@func
def factorise(
    A: dl.Frame, rows: dl.Frame, now: dl.Frame, p: dl.Frame, begin: Value, end: Value, by_islands: Static
) -> None:
    """A = Lᵀ D L, in place, with 1 / D on the diagonal, for one diagonal block. A tree's zeros stay zeros."""
    if ti.static(is_single(now)):
        for k in range(begin, end):
            now.diagonal[dof_at(now, k, by_islands)] = A[rows[k, 0] + k]
    for block in range((end - begin + ELIMINATED - 1) // ELIMINATED):
        high = end - block * ELIMINATED
        low = ti.max(high - ELIMINATED, begin)
        for back in range(high - low):
            k = high - 1 - back
            A[rows[k, 0] + k] = inverted_pivot(now, p, dof_at(now, k, by_islands), A[rows[k, 0] + k])
            for step in range(k - low):
                eliminate(A, rows, k - 1 - step, k, 1)
        for step in range(low - rows[low, 1]):
            eliminate(A, rows, low - 1 - step, low, ELIMINATED)


@func
def eliminate(A: dl.Frame, rows: dl.Frame, i: Value, first: Value, count: Static) -> None:
    """Takes from row i its share of `count` later rows, whose entries in column i become those shares."""
    own, starts = rows[i, 0], ti.Vector([rows[first + k, 0] for k in ti.static(range(count))])
    shares = ti.Vector([A[starts[k] + i] * A[starts[k] + first + k] for k in ti.static(range(count))])
    if (shares != 0).any():
        for j in range(rows[first, 1], i + 1):
            A[own + j] -= shares.dot(ti.Vector([A[starts[k] + j] for k in ti.static(range(count))]))
        for k in ti.static(range(count)):
            A[starts[k] + i] = shares[k]


@func
def substitute(
    A: dl.Frame, rows: dl.Frame, now: dl.Frame, x: dl.Frame, begin: Value, end: Value, by_islands: Static
) -> None:
    """Replaces x by A⁻¹ x, for a factorised A, within some whole diagonal blocks."""
    for back in range(end - begin):
        k = end - 1 - back
        start, first = rows[k]
        value = x[dof_at(now, k, by_islands)]
        for i in range(first, k):
            x[dof_at(now, i, by_islands)] -= A[start + i] * value
    for k in range(begin, end):
        start, first = rows[k]
        value = x[dof_at(now, k, by_islands)] * A[start + k]
        for i in range(first, k):
            value -= A[start + i] * x[dof_at(now, i, by_islands)]
        x[dof_at(now, k, by_islands)] = value
