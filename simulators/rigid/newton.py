"""Newton's method after the sequential impulses, for each island in which bodies touch each other.

A round of impulses carries a load only to the next body, so alone they leave a tall stack soft enough to sway and
fall, and let a heavy body sink into a light one. But once each contact's mode is known (open, stuck or sliding), the
rest is linear, and one solve reaches every body. Bookkeeping finds the modes by trial, starting from those that the
impulses suggest (a primal-dual active-set method). Only the last solve is differentiated.

Let J be the rows that the modes constrain, G the directions of their impulses, and r the error left in them. Then

    A = M + G^T K J,    A x = G^T K r,    A y = M x,    extra impulse = K J y.

K is a large penalty, so this is in float64. x is the change of motion that meets J x = r, and the second solve gives
the least impulses that cause it. K (r - J x) would do without it, but magnifies rounding where contacts are redundant.
All this is done twice: column 0 is for velocity, and 1 for position.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.contact import FAR, STILL
from difflab.simulators.rigid import elimination
from difflab.simulators.rigid.elimination import DIAGONAL, IDENTITY, MASS, RIGHT_SIDE, SECOND_SOLUTION, own_block
from difflab.simulators.rigid.geometry import A, B, response

KEPT, OPEN, STUCK, SLIDING = range(4)  # a link's modes. The first leaves it as the sequential impulses did.
_PENALTY = 1e7  # K, in a row's own effective masses. A float32 gradient's noise at redundant contacts grows as K^2.
_ROUNDING = 1e-6  # of a contact's load
_MOST_TRIALS, _PATIENCE = 40, 4  # the search also ends after so many trials that came no nearer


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
def _swept_impulse(now: dl.Frame, k: Value, column: Value) -> Value:
    return ti.cast(ti.Vector([now.impulses[last_turn(now, k), row, column] for row in ti.static(range(2))]), ti.f64)


@func
def _swept_change(now: dl.Frame, i: Value, column: Value) -> Value:
    return ti.cast(ti.Vector([now.changes[now.latest[i], axis, column] for axis in ti.static(range(3))]), ti.f64)


@func
def _error(now: dl.Frame, added: dl.Frame, k: Value, column: Value) -> Value:
    """What link k lacks of its target, once `added` has joined the sequential impulses' changes."""
    a, b = now.links[k, A], now.links[k, B]
    change_a = _swept_change(now, a, column) + added[a, column]
    change_b = _swept_change(now, b, column) + added[b, column]
    target = ti.Vector([now.target[k, row, column] for row in ti.static(range(2))])
    return target - now.double_rows[k, A] @ change_a + now.double_rows[k, B] @ change_b


@func
def _apply(now: dl.Frame, p: dl.Frame, changes: dl.Frame, k: Value, column: Value, impulse: Value) -> None:
    a, b = now.links[k, A], now.links[k, B]
    changes[a, column] += response(now.double_rows[k, A], p, a) @ impulse
    changes[b, column] -= response(now.double_rows[k, B], p, b) @ impulse


@func
def _lean(now: dl.Frame, p: dl.Frame, k: Value, column: Value) -> Value:
    """A sliding contact's tangential impulse, for each unit of its normal one."""
    return ti.cast(now.modes[k, column, 1] * p.friction, ti.f64)


@func
def _to_mode(now: dl.Frame, p: dl.Frame, k: Value, column: Value) -> Value:
    """The impulse that lets go of an open contact, or puts a sliding one on the edge of its cone."""
    mode, swept = now.modes[k, column, 0], _swept_impulse(now, k, column)
    on_edge = ti.Vector([0, _lean(now, p, k, column) * swept[0] - swept[1]])
    return ti.select(mode == OPEN, -swept, ti.select(mode == SLIDING, on_edge, 0))


@func
def _stiffness(now: dl.Frame, p: dl.Frame, k: Value, column: Value) -> Value:
    """From link k's error to its impulse: K for the rows that its mode constrains, along their directions."""
    mode, penalty = now.modes[k, column, 0], ti.cast(_PENALTY, ti.f64)
    normal = ti.select(mode >= STUCK, penalty / now.give[k, 0, 0], 0)
    tangent = ti.select(mode == STUCK, penalty / now.give[k, 1, 1], 0)
    return ti.Matrix([[normal, 0], [_lean(now, p, k, column) * normal, tangent]])


@dl.stage(check_indices=False)
def widen_rows(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """The rows' gradient gets terms of the size of K, which must cancel before it is rounded to float32."""
    for side in ti.static((A, B)):
        now.double_rows[k, side] = ti.cast(now.rows[k, side], ti.f64)


@func
def adopt_mode(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: Value, column: Value) -> None:
    _apply(now, p, now.mode_change, k, column, _to_mode(now, p, k, column))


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
    weighted = own.transpose() @ _stiffness(now, p, k, column)
    now.blocks[own_block(i, DIAGONAL), column] += weighted @ own
    now.blocks[now.block_of[i, now.links[k, 1 - side]], column] -= weighted @ now.double_rows[k, 1 - side]
    pushed = (1 - 2 * side) * (weighted @ _error(now, now.mode_change, k, column))
    for axis in ti.static(range(3)):
        now.blocks[own_block(i, RIGHT_SIDE), column, axis, 0] += pushed[axis]


@func
def _minus_y(now: dl.Frame, i: Value, column: Value) -> Value:
    return ti.Vector([now.blocks[own_block(i, SECOND_SOLUTION), column, axis, 0] for axis in ti.static(range(3))])


@func
def apply_solution(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: Value, column: Value) -> None:
    a, b = now.links[k, A], now.links[k, B]
    strain = now.double_rows[k, B] @ _minus_y(now, b, column) - now.double_rows[k, A] @ _minus_y(now, a, column)
    impulse = _to_mode(now, p, k, column) + _stiffness(now, p, k, column) @ strain
    now.extra_impulse[k, column] = impulse
    _apply(now, p, now.extra_change, k, column, impulse)


@func
def _update_mode(now: dl.Frame, p: dl.Frame, k: Value, column: Value) -> Value:
    """Give contact k the mode that it would take if it alone were solved again, and return whether that matters.

    It keeps its mode unless that is wrong by more than rounding.
    """
    impulse = _swept_impulse(now, k, column) + now.extra_impulse[k, column]
    error, give = _error(now, now.extra_change, k, column), ti.cast(now.give[k], ti.f64)
    old, old_sign = now.modes[k, column]
    needed = (give @ impulse + error)[0]
    normal, tangent = impulse + give.inverse() @ error
    slack = now.slack[k, column] + _ROUNDING * abs(needed)
    least = -slack if old >= STUCK else slack
    if old == KEPT:  # high in a stack, the first step's load has not arrived yet: a support is active unless it parts
        is_support = now.claims[k, 1] and now.target[k, 0, column] > -slack
        least = -FAR if is_support or impulse[0] > 0 else slack
    beyond_cone = (abs(tangent) - p.friction * ti.max(normal + slack / give[0, 0], 0)) * give[1, 1]
    sign = -1 if tangent < 0 else 1
    gain = p.gravity[now.links[k, A]].norm() * p.dt * (p.dt if column else 1)
    mode, was_still = SLIDING, abs(now.target[k, 1, column]) < gain
    if not needed > least:
        mode, sign = OPEN, 0
    elif p.friction == 0:
        sign = sign if abs(tangent) > STILL * normal else 0  # for the slope, as in `contact.grip`
    elif old == SLIDING and old_sign * error[1] > -slack:
        sign = old_sign
    elif old == SLIDING or beyond_cone < slack or (old == KEPT and was_still):
        mode, sign = STUCK, 0
    now.modes[k, column] = ti.Vector([mode, sign])
    return mode != old


@func
def _clear_trial(now: dl.Frame) -> None:
    for column in range(2):
        for block in range(own_block(now.x.shape[0] + 1, now.coupling_count)):
            now.blocks[block, column] = ti.Matrix.zero(ti.f64, 3, 3)
        for i in range(now.x.shape[0] + 1):
            now.mode_change[i, column] = now.extra_change[i, column] = ti.Vector.zero(ti.f64, 3)
        for k in range(now.link_count):
            now.extra_impulse[k, column] = ti.Vector.zero(ti.f64, 2)


@func
def _solve_trial(now: dl.Frame, next: dl.Frame, p: dl.Frame, column: Value) -> None:
    for k in range(now.link_count):
        adopt_mode(now, next, p, k, column)
    for i in range(now.x.shape[0]):
        assemble_mass(now, next, p, i, column)
    for end in range(2 * now.link_count):
        assemble_link(now, next, p, end, column)
    for operation in range(now.operation_count):
        elimination.eliminate(now, next, p, 2 * operation + column)
    for k in range(now.link_count):
        apply_solution(now, next, p, k, column)


@func
def _island(now: dl.Frame, k: Value) -> Value:
    return now.island[ti.min(now.links[k, A], now.links[k, B])]


@dl.bookkeeping(check_indices=False)
def find_modes(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """Its float fields are bound to copies. An island whose modes do not settle keeps its sequential impulses."""
    for column in range(2 if now.piled_links else 0):
        trial, fewest, best_trial = 0, now.link_count + 1, 0
        while fewest > 0 and trial < ti.min(_MOST_TRIALS, best_trial + _PATIENCE + 1):
            _clear_trial(now)
            if trial > 0:
                _solve_trial(now, next, p, column)
            switches = 0
            for k in range(now.link_count):
                island = _island(now, k)
                if now.is_piled[island] and k < p.joints.shape[0]:
                    now.modes[k, column, 0] = STUCK
                elif now.is_piled[island] and _update_mode(now, p, k, column):
                    switches += 1
                    now.last_switch[island, column] = trial
            if switches < fewest:
                fewest, best_trial = switches, trial
            trial += 1
        for k in range(now.link_count):
            if now.last_switch[_island(now, k), column] == trial - 1:
                now.modes[k, column] = ti.Vector([KEPT, 0])


ADOPT_MODE, ASSEMBLE_MASS, ASSEMBLE_LINK, APPLY_SOLUTION = (
    dl.stage(function, check_indices=False) for function in (adopt_mode, assemble_mass, assemble_link, apply_solution)
)
