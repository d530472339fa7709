"""Symmetric matrices over the dofs, stored by rows up to the diagonal. Nothing here has a gradient."""

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.articulated.dynamics.rounding import check_pivot, inertia_terms
from difflab.simulators.articulated.spatial import bookkeeping, epsilon, is_single, momentum

_BLOCK = 4  # rows that are eliminated in one pass over the others


@func
def start_of(row: Value) -> Value:
    return (row * (row + 1)) >> 1


@func
def index_of(i: Value, j: Value) -> Value:
    return start_of(ti.max(i, j)) + ti.min(i, j)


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
        now.mass[start_of(i) + i] = now.axis[i].dot(wrench) + p.dof_armature[i]
        if is_whole:
            while j < n:
                now.mass[start_of(i) + j] = now.axis[j].dot(wrench)
                j = p.dof_parent[j]
        if ti.static(is_single(now)):
            now.terms[i] = inertia_terms(now.composite[i], now.axis[i])


@func
def times_mass(now: dl.Frame, p: dl.Frame, vector: dl.Frame, result: dl.Frame) -> None:
    """Only a dof and its ancestors have an entry."""
    n = vector.shape[0]
    for i in range(n):
        result[i], j = now.mass[start_of(i) + i] * vector[i], p.dof_parent[i]
        while j < n:
            result[i] += now.mass[start_of(i) + j] * vector[j]
            result[j] += now.mass[start_of(i) + j] * vector[i]
            j = p.dof_parent[j]


@func
def inverted_pivot(now: dl.Frame, k: Value, pivot: Value) -> Value:
    """One that rounding has wiped out is raised to the size of that rounding."""
    check_pivot(now, pivot, now.diagonal[k] + now.terms[k])
    least = epsilon(now) * now.mass[start_of(k) + k]
    return 1 / ti.select(abs(pivot) > least, pivot, least)


@func
def factorise(A: dl.Frame, now: dl.Frame, p: dl.Frame) -> None:
    """A = Lᵀ D L, in place, with 1 / D on the diagonal. Going from the leaves, a tree's zeros stay zeros."""
    n = now.v.shape[0]
    for d in range(n * is_single(now)):
        now.diagonal[d] = A[start_of(d) + d]
    for block in range((n + _BLOCK - 1) // _BLOCK):
        low = n - (block + 1) * _BLOCK
        for back in range(low + _BLOCK - ti.max(low, 0)):
            k = low + _BLOCK - 1 - back
            A[start_of(k) + k] = inverted_pivot(now, k, A[start_of(k) + k])
            for step in range(k - ti.max(low, 0)):
                eliminate(A, k - 1 - step, k, 1)
        for step in range(low):
            eliminate(A, low - 1 - step, low, _BLOCK)


@func
def eliminate(A: dl.Frame, i: Value, first: Value, count: Static) -> None:
    """Takes from row i its share of `count` later rows, whose entries in column i become those shares."""
    rows = ti.Vector([start_of(first + k) for k in ti.static(range(count))])
    shares = ti.Vector([A[rows[k] + i] * A[rows[k] + first + k] for k in ti.static(range(count))])
    if (shares != 0).any():
        for j in range(i + 1):
            A[start_of(i) + j] -= shares.dot(ti.Vector([A[rows[k] + j] for k in ti.static(range(count))]))
        for k in ti.static(range(count)):
            A[rows[k] + i] = shares[k]


@func
def substitute(A: dl.Frame, x: dl.Frame) -> None:
    """Replaces x by A⁻¹ x, for a factorised A."""
    n = x.shape[0]
    for back in range(n):
        k = n - 1 - back
        value = x[k]
        for i in range(k):
            x[i] -= A[start_of(k) + i] * value
    for k in range(n):
        value = x[k] * A[start_of(k) + k]
        for i in range(k):
            value -= A[start_of(k) + i] * x[i]
        x[k] = value
