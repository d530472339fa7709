"""Splits a scene of many trees into islands, which no constraint joins, so that its time is linear in their number.

Trees get `positions` in breadth-first order (Cuthill and McKee, 1969), which keeps an island's matrix banded.
An island is a run of positions, one of `block_order` and one of `row_order`. In a scene that is not `by_islands`,
everything is one island in the model's own order, and none of these fields exist. Nothing here has a gradient.
"""

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.articulated.spatial import bookkeeping

DOFS, BLOCKS, ROWS = range(3)  # the runs of an island
ELIMINATED = 4  # rows of a matrix that are eliminated in one pass over the others
_NONE = -1


@func
def count_islands(now: dl.Frame, p: dl.Frame) -> Value:
    return now.islands if ti.static(p.by_islands) else 1


@func
def run_of(now: dl.Frame, p: dl.Frame, island: Value, kind: Static) -> Value:
    """Where it begins and ends."""
    if ti.static(p.by_islands):
        return now.island_first[island, kind], now.island_first[island + 1, kind]
    else:
        return 0, now.v.shape[0] if ti.static(kind == DOFS) else now.blocks if ti.static(
            kind == BLOCKS
        ) else p.rows_in_use


@func
def dof_at(now: dl.Frame, position: Value, by_islands: Static) -> Value:
    return now.dof_order[position] if ti.static(by_islands) else position


@func
def block_at(now: dl.Frame, p: dl.Frame, k: Value) -> Value:
    return now.block_order[k] if ti.static(p.by_islands) else k


@func
def row_at(now: dl.Frame, p: dl.Frame, k: Value) -> Value:
    return now.row_order[k] if ti.static(p.by_islands) else k


@func
def position_of(now: dl.Frame, p: dl.Frame, d: Value) -> Value:
    return d + now.tree_shift[p.dof_tree[d]] if ti.static(p.by_islands) else d


@func
def columns_of(now: dl.Frame, p: dl.Frame, c: Value) -> Value:
    """A block's Jacobian has a column for each dof of its two trees. Returns their count, and their layout."""
    if ti.static(p.by_islands):
        a, b = p.dof_tree[now.sides[c, 0]], p.dof_tree[now.sides[c, 1]]
        first, second = p.tree_first[a] + now.tree_shift[a], p.tree_first[b] + now.tree_shift[b]
        size, other = p.tree_first[a + 1] - p.tree_first[a], p.tree_first[b + 1] - p.tree_first[b]
        lower = ti.select(first < second, size, other)
        return ti.select(a == b, size, size + other), ti.Vector(
            [lower, ti.min(first, second), ti.max(first, second) - lower]
        )
    else:
        return now.v.shape[0], 0


@func
def column_position(p: dl.Frame, columns: Value, k: Value) -> Value:
    return k + ti.select(k < columns[0], columns[1], columns[2]) if ti.static(p.by_islands) else k


@func
def link_constraints(now: dl.Frame, p: dl.Frame) -> None:
    """Gives each tree and the world a linked list of its blocks' sides, and one of its active rows' entries."""
    for tree in range(now.tree_shift.shape[0]):
        now.first_side[tree], now.first_entry[tree], now.is_placed[tree] = _NONE, _NONE, 0
    for side in range(2 * now.blocks):
        tree = p.dof_tree[now.sides[side >> 1, side & 1]]
        now.next_side[side], now.first_side[tree] = now.first_side[tree], side
    for row in range(p.rows_in_use):
        if now.row_stiffness[row] > 0:
            for entry in range(p.row_first[row], p.row_first[row + 1]):
                tree = p.dof_tree[p.row_dof[entry]]
                now.next_entry[entry], now.first_entry[tree] = now.first_entry[tree], entry


@func
def place_tree(now: dl.Frame, p: dl.Frame, tree: Value, placed: Value) -> Value:
    """After the dofs that are `placed`, unless it is among them. Returns their new count."""
    size = 0
    if not now.is_placed[tree]:
        size = p.tree_first[tree + 1] - p.tree_first[tree]
        now.is_placed[tree], now.tree_shift[tree] = 1, placed - p.tree_first[tree]
        for k in range(size):
            now.dof_order[placed + k] = p.tree_first[tree] + k
            now.hessian_rows[placed + k, 1] = placed
    return placed + size


@func
def couple_trees(now: dl.Frame, p: dl.Frame, tree: Value, position: Value) -> None:
    """The tree's rows of the Hessian reach back to that position."""
    first = p.tree_first[tree] + now.tree_shift[tree]
    for k in range(first, first + p.tree_first[tree + 1] - p.tree_first[tree]):
        now.hessian_rows[k, 1] = ti.min(now.hessian_rows[k, 1], position)


@func
def lay_out_hessian(now: dl.Frame, begin: Value, end: Value, used: Value) -> Value:
    """Elimination fills a row as far back as any later one reaches. Returns how many entries are then `used`."""
    first = end
    for block in range((end - begin + ELIMINATED - 1) // ELIMINATED):
        high = end - block * ELIMINATED
        low = ti.max(high - ELIMINATED, begin)
        for k in range(low, high):
            first = ti.min(first, now.hessian_rows[k, 1])
        for k in range(low, high):
            now.hessian_rows[k] = ti.Vector([used - first, first])
            used += k + 1 - first
    return used


@bookkeeping
def find_islands(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """The Hessian's room is a capacity. A substep that finds it too small asks for more, and is then run again."""
    link_constraints(now, p)
    world, n = now.tree_shift.shape[0] - 1, now.v.shape[0]
    islands, placed, position, blocks, rows, used = 0, 0, 0, 0, 0, 0
    now.is_placed[world], now.tree_shift[world] = 1, 0
    for seed in range(world):
        placed = place_tree(now, p, seed, placed)
        if position < placed:
            while position < placed:
                tree = p.dof_tree[now.dof_order[position]]
                side, entry = now.first_side[tree], now.first_entry[tree]
                while side != _NONE:
                    other = p.dof_tree[now.sides[side >> 1, 1 - (side & 1)]]
                    placed = place_tree(now, p, other, placed)
                    couple_trees(now, p, other, position)
                    if (side & 1 == 0) | (other == world):
                        now.block_order[blocks] = side >> 1
                        blocks += 1
                    side = now.next_side[side]
                while entry != _NONE:
                    row = p.entry_row[entry]
                    for own in range(p.row_first[row], p.row_first[row + 1]):
                        placed = place_tree(now, p, p.dof_tree[p.row_dof[own]], placed)
                        couple_trees(now, p, p.dof_tree[p.row_dof[own]], position)
                    if entry == p.row_first[row]:
                        now.row_order[rows] = row
                        rows += 1
                    entry = now.next_entry[entry]
                position += p.tree_first[tree + 1] - p.tree_first[tree]
            used = lay_out_hessian(now, now.island_first[islands, DOFS], placed, used)
            islands += 1
            now.island_first[islands] = ti.Vector([placed, blocks, rows])
    now.hessian_needed, now.islands = ti.max(now.hessian_needed, used), islands
    if used > now.hessian.shape[0]:
        now.islands = 0
        for k in range(n):
            now.hessian_rows[k] = ti.Vector([0, k])
