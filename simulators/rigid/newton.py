"""Newton's method after the sequential impulses, for each island in which bodies touch each other.

A round of impulses carries a load only to the next body, so alone they leave a tall stack soft enough to sway and
fall, and let a heavy body sink into a light one. But once each contact's mode is known (open, stuck or sliding), the
rest is linear, and one solve reaches every body. `modes.py` finds the modes by trial, and `interior.py` where that
fails. Only the last solve is differentiated.

Let J be the rows that the modes constrain, G the directions of their impulses, and r the error left in them. Then

    A = M + G^T K J,    A x = G^T K r,    A y = M x,    extra impulse = K J y.

K is a large penalty, so this is in float64. x is the change of motion that meets J x = r, and the second solve gives
the least impulses that cause it. K (r - J x) would do without it, but magnifies rounding where contacts are redundant.
All this is done twice: column 0 is for velocity, and 1 for position.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.rigid import elimination
from difflab.simulators.rigid.elimination import DIAGONAL, IDENTITY, MASS, RIGHT_SIDE, SECOND_SOLUTION, own_block
from difflab.simulators.rigid.geometry import A, B, response

KEPT, OPEN, STUCK, SLIDING = range(4)  # a link's modes. The first leaves it as the sequential impulses did.
_PENALTY = 1e7  # K, in a row's own effective masses. A float32 gradient's noise at redundant contacts grows as K^2.
_LEAST_PENALTY = 1e5  # in the mass of the island's heaviest body, which the row may have to bear
_MOST_FRICTION = 100  # of a contact that slides. It multiplies K, and without a bound the solve has no digits left.
TRIED = "law_offset", "law_slope", "blocks", "mode_change", "extra_change", "extra_impulse"


@func
def last_turn(now: dl.Frame, k: Value) -> Value:
    """Link k's last entry in `impulses`."""
    return 1 + now.turn_count - now.link_count + k


@func
def final_impulse(now: dl.Frame, p: dl.Frame, k: Value) -> Value:
    """Along link k's normal and tangent."""
    impulse = now.impulses[last_turn(now, k)][:, 0]
    if ti.static(p.may_pile):
        impulse += ti.cast(now.extra_impulse[k, 0], float)
    return impulse


@func
def final_change(now: dl.Frame, p: dl.Frame, i: Value) -> Value:
    """Of body i's velocity and position, as two columns."""
    change = now.changes[now.latest[i]]
    if ti.static(p.may_pile):
        change += ti.cast(now.extra_change[i].transpose(), float)
    return change


@func
def swept_impulse(now: dl.Frame, k: Value, column: Value) -> Value:
    return ti.cast(ti.Vector([now.impulses[last_turn(now, k), row, column] for row in ti.static(range(2))]), ti.f64)


@func
def swept_change(now: dl.Frame, i: Value, column: Value) -> Value:
    return ti.cast(ti.Vector([now.changes[now.latest[i], axis, column] for axis in ti.static(range(3))]), ti.f64)


@func
def link_error(now: dl.Frame, added: dl.Frame, k: Value, column: Value) -> Value:
    """What link k lacks of its target, once `added` has joined the sequential impulses' changes."""
    a, b = now.links[k, A], now.links[k, B]
    change_a = swept_change(now, a, column) + added[a, column]
    change_b = swept_change(now, b, column) + added[b, column]
    target = ti.Vector([now.target[k, row, column] for row in ti.static(range(2))])
    return target - now.double_rows[k, A] @ change_a + now.double_rows[k, B] @ change_b


@func
def _apply(now: dl.Frame, p: dl.Frame, changes: dl.Frame, k: Value, column: Value, impulse: Value) -> None:
    a, b = now.links[k, A], now.links[k, B]
    changes[a, column] += response(now.double_rows[k, A], p, a) @ impulse
    changes[b, column] -= response(now.double_rows[k, B], p, b) @ impulse


@func
def sliding_friction(p: dl.Frame) -> Value:
    return ti.cast(ti.min(p.friction, _MOST_FRICTION), ti.f64)


@func
def _lean(now: dl.Frame, p: dl.Frame, k: Value, column: Value) -> Value:
    """A sliding contact's tangential impulse, for each unit of its normal one."""
    return now.modes[k, column, 1] * sliding_friction(p)


@func
def _to_mode(now: dl.Frame, p: dl.Frame, k: Value, column: Value) -> Value:
    """The impulse that lets go of an open contact, or puts a sliding one on the edge of its cone."""
    mode, swept = now.modes[k, column, 0], swept_impulse(now, k, column)
    on_edge = ti.Vector([0, _lean(now, p, k, column) * swept[0] - swept[1]])
    return ti.select(mode == OPEN, -swept, ti.select(mode == SLIDING, on_edge, 0))


@func
def island_of(now: dl.Frame, k: Value) -> Value:
    return now.island[ti.min(now.links[k, A], now.links[k, B])]


@func
def penalties(now: dl.Frame, k: Value) -> Value:
    """K, along link k's normal and tangent."""
    give = ti.cast(ti.Vector([now.give[k, 0, 0], now.give[k, 1, 1]]), ti.f64)
    return ti.max(_PENALTY / give, _LEAST_PENALTY * now.heaviest[island_of(now, k)])


@func
def _stiffness(now: dl.Frame, p: dl.Frame, k: Value, column: Value) -> Value:
    """From link k's error to its impulse: K for the rows that its mode constrains, along their directions."""
    mode, penalty = now.modes[k, column, 0], penalties(now, k)
    normal, tangent = ti.select(mode >= STUCK, penalty[0], 0), ti.select(mode == STUCK, penalty[1], 0)
    return ti.Matrix([[normal, 0], [_lean(now, p, k, column) * normal, tangent]])


@dl.stage(check_indices=False)
def widen_rows(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """The rows' gradient gets terms of the size of K, which must cancel before it is rounded to float32."""
    for side in ti.static((A, B)):
        now.double_rows[k, side] = ti.cast(now.rows[k, side], ti.f64)


@func
def set_law(now: dl.Frame, p: dl.Frame, k: Value, column: Value) -> None:
    """Link k's extra impulse is its offset, plus its slope times its error."""
    now.law_offset[k, column], now.law_slope[k, column] = _to_mode(now, p, k, column), _stiffness(now, p, k, column)


@func
def assemble_mass(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: Value, column: Value) -> None:
    for axis in ti.static(range(3)):
        mass = 1 / ti.cast(p.inverse_mass[i, axis], ti.f64)
        now.blocks[own_block(i, DIAGONAL), column, axis, axis] += mass
        now.blocks[own_block(i, MASS), column, axis, axis] += mass
        now.blocks[IDENTITY, column, axis, axis] += ti.select(i == 0, 1.0, 0.0)


@func
def assemble_link(now: dl.Frame, next: dl.Frame, p: dl.Frame, end: Value, column: Value) -> None:
    """The three blocks that a link adds to the equation of the body at one of its ends."""
    k, side = end >> 1, end & 1
    i, own = now.links[k, side], now.double_rows[k, side]
    weighted = own.transpose() @ now.law_slope[k, column]
    now.blocks[own_block(i, DIAGONAL), column] += weighted @ own
    now.blocks[now.block_of[i, now.links[k, 1 - side]], column] -= weighted @ now.double_rows[k, 1 - side]
    pushed = (1 - 2 * side) * (weighted @ link_error(now, now.mode_change, k, column))
    for axis in ti.static(range(3)):
        now.blocks[own_block(i, RIGHT_SIDE), column, axis, 0] += pushed[axis]


@func
def _minus_y(now: dl.Frame, i: Value, column: Value) -> Value:
    return ti.Vector([now.blocks[own_block(i, SECOND_SOLUTION), column, axis, 0] for axis in ti.static(range(3))])


@func
def apply_solution(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: Value, column: Value) -> None:
    a, b = now.links[k, A], now.links[k, B]
    strain = now.double_rows[k, B] @ _minus_y(now, b, column) - now.double_rows[k, A] @ _minus_y(now, a, column)
    impulse = now.law_offset[k, column] + now.law_slope[k, column] @ strain
    now.extra_impulse[k, column] = impulse
    _apply(now, p, now.extra_change, k, column, impulse)


@func
def _clear(now: dl.Frame, column: Value) -> None:
    for block in range(own_block(now.x.shape[0] + 1, now.coupling_count)):
        now.blocks[block, column] = ti.Matrix.zero(ti.f64, 3, 3)
    for i in range(now.x.shape[0] + 1):
        now.mode_change[i, column] = now.extra_change[i, column] = ti.Vector.zero(ti.f64, 3)


@func
def solve_trial(now: dl.Frame, next: dl.Frame, p: dl.Frame, column: Value, needs_impulses: Value) -> None:
    """What the stages do with each link's law, for bookkeeping whose `TRIED` fields are bound to copies."""
    _clear(now, column)
    for k in range(now.link_count):
        _apply(now, p, now.mode_change, k, column, now.law_offset[k, column])
    for i in range(now.x.shape[0]):
        assemble_mass(now, next, p, i, column)
    for end in range(2 * now.link_count):
        assemble_link(now, next, p, end, column)
    elimination.eliminate_in_place(now, column, now.operation_count if needs_impulses else now.first_count)
    for k in range(now.link_count if needs_impulses else 0):
        apply_solution(now, next, p, k, column)


@dl.stage(check_indices=False)
def adopt_mode(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int, column: int) -> None:
    set_law(now, p, k, column)
    _apply(now, p, now.mode_change, k, column, _to_mode(now, p, k, column))


ASSEMBLE_MASS, ASSEMBLE_LINK, APPLY_SOLUTION = (
    dl.stage(function, check_indices=False) for function in (assemble_mass, assemble_link, apply_solution)
)
