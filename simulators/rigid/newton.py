"""One Newton step after the sequential impulses, for each island in which bodies touch each other.

A round of impulses carries a load only to the next body, so alone they leave a tall stack soft enough to sway and
fall, and let a heavy body sink into a light one. But they do find which rows J of the links are active: the contacts
that press, and those that stick. For the error r that is left in those, the augmented Lagrangian step

    (M + J^T K J) x = J^T K r,    extra impulse = K (r - J x),

reaches every body at once. K is large, but finite, since contacts are often redundant. The step is cut short where
a contact would begin to pull or to slip. All this is done twice: column 0 is for velocity, and 1 for position.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.rigid.elimination import DIAGONAL, IDENTITY, RIGHT_SIDE, SOLUTION, own_block
from difflab.simulators.rigid.geometry import A, B, response

_PENALTY = 1e4  # K, in a row's own effective masses. Any more would drown those masses in float32's rounding.
_STUCK = 0.999  # of Coulomb's bound


@func
def last_turn(now: dl.Frame, k: Value) -> Value:
    """Link k's last entry in `impulses`."""
    return 1 + now.turn_count - now.link_count + k


@func
def final_impulse(now: dl.Frame, p: dl.Frame, k: Value) -> Value:
    """Along link k's normal and tangent."""
    impulse = now.impulses[last_turn(now, k)][:, 0]
    if ti.static(p.may_pile):
        impulse += now.extra_impulse[k, 0]
    return impulse


@func
def final_change(now: dl.Frame, p: dl.Frame, i: Value) -> Value:
    """Of body i's velocity and position, as two columns."""
    change = now.changes[now.latest[i]]
    if ti.static(p.may_pile):
        change += now.extra_change[i].transpose()
    return change


@func
def _swept_impulse(now: dl.Frame, k: Value, column: Value) -> Value:
    return ti.Vector([now.impulses[last_turn(now, k), row, column] for row in ti.static(range(2))])


@func
def _swept_change(now: dl.Frame, i: Value, column: Value) -> Value:
    return ti.Vector([now.changes[now.latest[i], axis, column] for axis in ti.static(range(3))])


@dl.stage(check_indices=False)
def assemble_mass(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, column: int) -> None:
    for axis in ti.static(range(3)):
        now.blocks[own_block(i, DIAGONAL), column, axis, axis] += 1 / p.inverse_mass[i, axis]
        now.blocks[IDENTITY, column, axis, axis] += ti.select(i == 0, 1.0, 0.0)


@dl.stage(check_indices=False)
def find_error(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int, column: int) -> None:
    """r and K."""
    a, b = now.links[k, A], now.links[k, B]
    normal, tangent = _swept_impulse(now, k, column)
    reached = now.rows[k, A] @ _swept_change(now, a, column) - now.rows[k, B] @ _swept_change(now, b, column)
    # High in a stack, the first step's load has not arrived yet: a support there is active unless it parts.
    is_support = now.claims[k, 1] & (abs(now.target[k, 0, column] - reached[0]) <= now.slack[k, column])
    for row in ti.static(range(2)):
        holds = abs(tangent) < _STUCK * p.friction * normal if ti.static(row) else (normal > 0) | is_support
        is_active = (holds | (k < p.joints.shape[0])) & (now.is_piled[now.island[ti.min(a, b)]] > 0)
        now.error[k, column, row] = ti.select(is_active, now.target[k, row, column] - reached[row], 0)
        now.penalty[k, column, row] = ti.select(is_active, _PENALTY / now.give[k, row, row], 0)


@dl.stage(check_indices=False)
def assemble_link(now: dl.Frame, next: dl.Frame, p: dl.Frame, end: int, column: int) -> None:
    """The three blocks that a link adds to the equation of the body at one of its ends."""
    k, side = end >> 1, end & 1
    own, penalty = now.rows[k, side], now.penalty[k, column]
    weighted = ti.Matrix.cols([penalty[0] * own[0, :], penalty[1] * own[1, :]])
    i = now.links[k, side]
    now.blocks[own_block(i, DIAGONAL), column] += weighted @ own
    now.blocks[now.block_of[i, now.links[k, 1 - side]], column] -= weighted @ now.rows[k, 1 - side]
    pushed = (1 - 2 * side) * (weighted @ now.error[k, column])
    for axis in ti.static(range(3)):
        now.blocks[own_block(i, RIGHT_SIDE), column, axis, 0] += pushed[axis]


@func
def _solution(now: dl.Frame, i: Value, column: Value) -> Value:
    return ti.Vector([now.blocks[own_block(i, SOLUTION), column, axis, 0] for axis in ti.static(range(3))])


@dl.stage(check_indices=False)
def propose(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int, column: int) -> None:
    """The whole step's impulse on link k, and the share of it that keeps the link inside its friction cone."""
    a, b = now.links[k, A], now.links[k, B]
    reached = now.rows[k, A] @ _solution(now, a, column) - now.rows[k, B] @ _solution(now, b, column)
    step = now.penalty[k, column] * (now.error[k, column] - reached)
    # A contact that sticks has the cone's two edges for bounds, and one that slips has only that it must not pull.
    lean = ti.select(now.penalty[k, column, 1] > 0, 1 / ti.max(p.friction, 1e-12), 0)
    edges = ti.Matrix([[1, lean], [1, -lean]])
    inside, rate = edges @ _swept_impulse(now, k, column), edges @ step
    leaves = (inside + rate < 0) & (rate < 0) & (k >= p.joints.shape[0])
    shares = ti.select(leaves, inside, 1) / ti.select(leaves, -rate, 1)
    now.proposal[k, column], now.share[k, column] = step, ti.min(shares[0], shares[1])


@dl.bookkeeping(check_indices=False)
def find_blockers(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """In each island, the link that allows the least of the step, plus one."""
    for k in range(now.piled_links):
        island = now.island[ti.min(now.links[k, A], now.links[k, B])]
        for column in range(2):
            blocker = now.blocker[island, column]
            if blocker == 0 or now.share[k, column] < now.share[blocker - 1, column]:
                now.blocker[island, column] = k + 1


@dl.stage(check_indices=False)
def accept(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int, column: int) -> None:
    a, b = now.links[k, A], now.links[k, B]
    step = now.share[now.blocker[now.island[ti.min(a, b)], column] - 1, column] * now.proposal[k, column]
    now.extra_impulse[k, column] = step
    now.extra_change[a, column] += response(now.rows[k, A], p, a) @ step
    now.extra_change[b, column] -= response(now.rows[k, B], p, b) @ step
