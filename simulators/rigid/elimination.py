"""Sparse Gaussian elimination on 3 x 3 blocks, one row of blocks for each body.

Bookkeeping orders the bodies by minimum degree and lists the operations, which all have one form:
`target -= left @ inverse(pivot) @ right`. An ordered stage carries them out. Each block is complete before
it is read, so the generated adjoint is right. A vector is the first column of a block.

A second system with the same matrix follows. Its right side is minus the first solution, times the block `MASS`.
"""

from typing import Any

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.rigid.geometry import A, B

# Block 0 takes what is added for the world, and is never read. Each body's own blocks follow the identity.
IDENTITY = 1
DIAGONAL, MASS, RIGHT_SIDE, REDUCED, SOLUTION, _SECOND_RIGHT_SIDE, _, SECOND_SOLUTION, _OWN_BLOCKS = range(9)
_OPERATIONS_PER_LINK, _COUPLINGS_PER_LINK = 4, 1  # enough for the fill of a small pile


def operation_room(links: int) -> Any:
    return dl.capacity("operation_count", expected=_OPERATIONS_PER_LINK * links)


def block_room(bodies: int, links: int) -> Any:
    return dl.capacity("coupling_count", expected=_COUPLINGS_PER_LINK * links) + (2 + _OWN_BLOCKS * (bodies + 1))


@func
def own_block(i: Value, which: Value) -> Value:
    return 2 + _OWN_BLOCKS * i + which


@func
def _body_of(block: Value) -> Value:
    return (block - own_block(0, 0)) // _OWN_BLOCKS


@func
def _is_vector(now: dl.Frame, block: Value) -> Value:
    return _body_of(block) < now.x.shape[0] and block >= own_block(_body_of(block), RIGHT_SIDE)


@func
def _couple(now: dl.Frame, i: Value, j: Value) -> None:
    if now.block_of[i, j] == 0:
        now.block_of[i, j] = own_block(now.x.shape[0] + 1, now.coupling_count)
        now.coupling_count += 1
        now.degree[i] += 1


@func
def _list(now: dl.Frame, target: Value, left: Value, pivot: Value, right: Value) -> None:
    if now.operation_count < now.operations.shape[0]:
        now.operations[now.operation_count] = ti.Vector([target, left, pivot, right])
    now.operation_count += 1


@func
def _next_pivot(now: dl.Frame) -> Value:
    """The remaining body with the fewest neighbours, or -1."""
    best = -1
    for i in range(now.x.shape[0]):
        if now.is_piled[now.island[i]] and now.rank[i] == 0 and (best < 0 or now.degree[i] < now.degree[best]):
            best = i
    return best


@func
def plan(now: dl.Frame) -> Value:
    """List the operations for the piled islands, and return whether there is room. If not, it grows for a rerun."""
    world, done = now.x.shape[0], 0
    for k in range(now.link_count):
        a, b = now.links[k, A], now.links[k, B]
        if ti.max(a, b) < world and now.is_piled[now.island[a]]:
            _couple(now, a, b)
            _couple(now, b, a)
    while True:
        i = _next_pivot(now)
        if i < 0:
            break
        now.order[done], now.rank[i] = i, done + 1
        done += 1
        pivot = own_block(i, DIAGONAL)
        for row in range(world):
            if now.block_of[row, i] and now.rank[row] == 0:
                now.degree[row] -= 1
                _list(now, own_block(row, RIGHT_SIDE), now.block_of[row, i], pivot, own_block(i, RIGHT_SIDE))
                for j in range(world):
                    if now.block_of[i, j] and now.rank[j] == 0:
                        if j != row:
                            _couple(now, row, j)
                        target = own_block(row, DIAGONAL) if j == row else now.block_of[row, j]
                        _list(now, target, now.block_of[row, i], pivot, now.block_of[i, j])
    for turn in range(done):  # back substitution, in which REDUCED is minus the diagonal times the solution
        i = now.order[done - 1 - turn]
        _list(now, own_block(i, REDUCED), IDENTITY, IDENTITY, own_block(i, RIGHT_SIDE))
        for j in range(world):
            if now.block_of[i, j] and now.rank[j] > now.rank[i]:
                _list(now, own_block(i, REDUCED), now.block_of[i, j], own_block(j, DIAGONAL), own_block(j, REDUCED))
        _list(now, own_block(i, SOLUTION), IDENTITY, own_block(i, DIAGONAL), own_block(i, REDUCED))
    now.first_count = ti.min(now.operation_count, now.operations.shape[0])
    for turn in range(done):
        i = now.order[turn]
        _list(now, own_block(i, _SECOND_RIGHT_SIDE), own_block(i, MASS), IDENTITY, own_block(i, SOLUTION))
    for turn in range(now.first_count):  # the operations on vectors again
        target, left, pivot, right = now.operations[turn]
        if _is_vector(now, target):
            shift = _SECOND_RIGHT_SIDE - RIGHT_SIDE
            _list(now, target + shift, left, pivot, right + shift)
    has_blocks = own_block(world + 1, now.coupling_count) <= now.blocks.shape[0]
    return has_blocks and now.operation_count <= now.operations.shape[0]


@func
def _factored(matrix: Value) -> Value:
    """L below the diagonal, and U above it and inverted on it. Cofactors would cancel to nothing."""
    first = 1 / matrix[0, 0]
    l10, l20 = first * matrix[1, 0], first * matrix[2, 0]
    second, u12 = 1 / (matrix[1, 1] - l10 * matrix[0, 1]), matrix[1, 2] - l10 * matrix[0, 2]
    l21 = second * (matrix[2, 1] - l20 * matrix[0, 1])
    third = 1 / (matrix[2, 2] - l20 * matrix[0, 2] - l21 * u12)
    return ti.Matrix([[first, matrix[0, 1], matrix[0, 2]], [l10, second, u12], [l20, l21, third]])


@func
def _solved(factors: Value, right: Value) -> Value:
    """inverse(matrix) @ right."""
    y1 = right[1, :] - factors[1, 0] * right[0, :]
    x2 = factors[2, 2] * (right[2, :] - factors[2, 0] * right[0, :] - factors[2, 1] * y1)
    x1 = factors[1, 1] * (y1 - factors[1, 2] * x2)
    return ti.Matrix.rows([factors[0, 0] * (right[0, :] - factors[0, 1] * x1 - factors[0, 2] * x2), x1, x2])


@dl.stage(check_indices=False, check_order=False)  # no block changes once it was read
def eliminate(now: dl.Frame, next: dl.Frame, p: dl.Frame, turn: int) -> None:
    """One operation, for one of two matrices with the same pattern."""
    target, left, pivot, right = now.operations[turn >> 1]
    column = turn & 1
    solved = _solved(_factored(now.blocks[pivot, column]), now.blocks[right, column])
    now.blocks[target, column] -= now.blocks[left, column] @ solved


@func
def eliminate_in_place(now: dl.Frame, column: Value, count: Value) -> None:
    """So many of the operations, faster and with no gradient. A pivot's factors take its place."""
    for i in range(now.x.shape[0]):
        now.is_factored[i] = 0
    for operation in range(count):
        target, left, pivot, right = now.operations[operation]
        if pivot != IDENTITY and not now.is_factored[_body_of(pivot)]:
            now.blocks[pivot, column], now.is_factored[_body_of(pivot)] = _factored(now.blocks[pivot, column]), 1
        factors = now.blocks[pivot, column]
        if _is_vector(now, target):
            change = now.blocks[left, column] @ _solved(factors, now.blocks[right, column][:, 0:1])
            for axis in ti.static(range(3)):
                now.blocks[target, column, axis, 0] -= change[axis, 0]
        else:
            now.blocks[target, column] -= now.blocks[left, column] @ _solved(factors, now.blocks[right, column])
