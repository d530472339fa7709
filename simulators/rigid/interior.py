"""Finds the contacts' modes in an island where `modes.py` went round in circles, by an interior-point method.

Bookkeeping: nothing here has a gradient. A contact's impulse is (b0 + b1, friction (b0 - b1)). With its slack s along
the normal, and z0 - z1 = 2 friction slip, Signorini's and Coulomb's laws say that these five are not negative, and that

    (b0 + b1) s = b0 z0 = b1 z1 = 0.

Newton's method follows the path on which the three products equal a small number, as that falls to zero (as in Dojo;
Howell et al., 2022). Each of its steps gives every contact a linear law, so the solve is that of `newton.py`.
"""

from typing import Any

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.rigid.elimination import SOLUTION, own_block
from difflab.simulators.rigid.newton import (
    KEPT,
    OPEN,
    SLIDING,
    STUCK,
    island_of,
    link_error,
    penalties,
    set_law,
    sliding_friction,
    solve_trial,
    swept_change,
    swept_impulse,
)

# What each island keeps. `AIM` is the products' next value, and `LAST_AIM` that at which the modes are plain.
SPEED, MASS, CONTACTS, PRODUCTS, AIM, LAST_AIM, STRIDE, MISS, MOTION, _ISLAND_SIZE = range(10)
_MOST_STEPS = 50
_CENTRING, _FALL = 0.1, 1e-11  # of the products: in a whole step, and in all
_TO_BOUNDARY = 0.99
_MOST_MOTION = 10  # in an island's speeds. More is a wedge that an overlap would shoot out.


def scratch(bodies: int, links: Any) -> dict[str, Any]:
    own = {
        "path": dl.doubles(bodies, _ISLAND_SIZE),
        **dict.fromkeys(("point", "next_point"), dl.doubles(links, 5)),  # b0, b1, z0, z1 and s
        "interior_change": dl.doubles(bodies + 1, 2, 3),
    }
    return {name: dl.transient(field) for name, field in own.items()}


@func
def _is_unsettled(now: dl.Frame, p: dl.Frame, k: Value, column: Value) -> Value:
    return k >= p.joints.shape[0] and now.modes[k, column, 0] == KEPT and now.is_piled[island_of(now, k)]


@func
def _start(now: dl.Frame, p: dl.Frame, column: Value) -> Value:
    """Well inside the bounds, at the scale of each island's problem. Returns whether there is any."""
    for i in range(now.x.shape[0]):
        now.path[i] = ti.Vector.zero(ti.f64, _ISLAND_SIZE)
        now.path[now.island[i], MASS] += 1 / p.inverse_mass[i, 0]
    has_any = False
    for k in range(now.link_count):
        if _is_unsettled(now, p, k, column):
            island, has_any = island_of(now, k), True
            now.path[island, SPEED] = ti.max(now.path[island, SPEED], now.target[k, 0, column], now.slack[k, column])
            now.path[island, CONTACTS] += 1
    for k in range(now.link_count):
        island = island_of(now, k)
        if _is_unsettled(now, p, k, column):
            speed, slip = now.path[island, SPEED], -2 * sliding_friction(p) * now.target[k, 1, column]
            product, slack = now.path[island, MASS] * speed * speed, speed - ti.min(now.target[k, 0, column], 0)
            half = product / slack / 2
            now.point[k] = ti.Vector([half, half, slack + ti.max(slip, 0), slack + ti.max(-slip, 0), slack])
            now.path[island, AIM], now.path[island, LAST_AIM] = _CENTRING * product, _FALL * product
        elif k < p.joints.shape[0] and now.path[island, CONTACTS] > 0:
            now.modes[k, column, 0] = STUCK
    return has_any


@func
def _edge_laws(now: dl.Frame, k: Value) -> Value:
    """After a whole step, b = intercept - slope z."""
    b, z = now.point[k][0:2], now.point[k][2:4]
    return b + now.path[island_of(now, k), AIM] / z, b / z


@func
def _set_interior_law(now: dl.Frame, p: dl.Frame, k: Value, column: Value) -> None:
    """Like the modes' laws, it is no stiffer than the penalty."""
    load, slack, friction = now.point[k, 0] + now.point[k, 1], now.point[k, 4], sliding_friction(p)
    penalty = penalties(now, k)
    softened = slack + load / penalty[0]
    normal, normal_slope = (load * slack + now.path[island_of(now, k), AIM]) / softened, load / softened
    intercepts, slopes = _edge_laws(now, k)
    lean = (slopes[0] - slopes[1]) / slopes.sum()
    tangent = intercepts[0] - intercepts[1] + lean * (normal - intercepts.sum())
    tangent_slope = 4 * friction * slopes[0] * slopes[1] / slopes.sum()
    grip = friction / (1 + friction * tangent_slope / penalty[1])
    now.law_offset[k, column] = ti.Vector([normal, grip * tangent]) - swept_impulse(now, k, column)
    now.law_slope[k, column] = ti.Matrix([[normal_slope, 0], [grip * lean * normal_slope, grip * tangent_slope]])


@func
def _propose(now: dl.Frame, p: dl.Frame, k: Value, column: Value) -> None:
    """Contact k's point after a whole step, and the stride that keeps it inside the bounds."""
    error, island = link_error(now, now.interior_change, k, column), island_of(now, k)
    impulse = swept_impulse(now, k, column) + now.law_offset[k, column] + now.law_slope[k, column] @ error
    slack, slip = impulse / penalties(now, k) - error
    intercepts, slopes = _edge_laws(now, k)
    leaning = sliding_friction(p) * slip * ti.Vector([1, -1])
    z = (intercepts.sum() - impulse[0] - slopes.dot(leaning)) / slopes.sum() + leaning
    b = intercepts - slopes * z
    now.next_point[k] = ti.Vector([b[0], b[1], z[0], z[1], slack])
    fall = (1 - now.next_point[k] / now.point[k]).max()
    now.path[island, STRIDE] = ti.min(now.path[island, STRIDE], _TO_BOUNDARY / ti.max(fall, _TO_BOUNDARY))


@func
def _advance(now: dl.Frame, p: dl.Frame, column: Value) -> Value:
    """Take the step that was just solved. Returns whether every island has arrived."""
    for i in range(now.x.shape[0]):
        solution = ti.Vector([now.blocks[own_block(i, SOLUTION), column, axis, 0] for axis in ti.static(range(3))])
        now.interior_change[i, column] = now.mode_change[i, column] + solution
        now.path[i, STRIDE], now.path[i, PRODUCTS] = 1, 0
    for k in range(now.link_count):
        if _is_unsettled(now, p, k, column):
            _propose(now, p, k, column)
    for k in range(now.link_count):
        if _is_unsettled(now, p, k, column):
            island = island_of(now, k)
            point = now.point[k] + now.path[island, STRIDE] * (now.next_point[k] - now.point[k])
            now.point[k] = point
            now.path[island, PRODUCTS] += point[0:2].dot(point[2:4] + point[4])
    have_arrived = True
    for i in range(now.x.shape[0]):
        if now.path[i, CONTACTS] > 0:
            mean, shortfall = now.path[i, PRODUCTS] / (3 * now.path[i, CONTACTS]), 1 - now.path[i, STRIDE]
            now.path[i, AIM] = ti.max(mean * ti.max(_CENTRING, shortfall * shortfall), now.path[i, LAST_AIM])
            have_arrived = have_arrived and mean < 10 * now.path[i, LAST_AIM]
    return have_arrived


@func
def _nearest_mode(now: dl.Frame, k: Value) -> Value:
    """Of each two factors, the smaller is the one that tends to zero."""
    b, z, slack = now.give[k, 0, 0] * now.point[k][0:2], now.point[k][2:4], now.point[k, 4]
    mode, sign = SLIDING, 1 if b[0] > b[1] else -1
    if b.sum() < slack:
        mode, sign = OPEN, 0
    elif (b - z).min() > 0:
        mode, sign = STUCK, 0
    return mode, sign


@func
def _drop_misses(now: dl.Frame, p: dl.Frame, column: Value) -> None:
    """An island keeps its sequential impulses unless its modes take it much nearer to the end of its path."""
    for i in range(now.x.shape[0]):
        mass, wanted = 1 / p.inverse_mass[i], now.interior_change[i, column]
        miss = (mass * (now.extra_change[i, column] - wanted) ** 2).sum()
        now.path[now.island[i], MISS] += 4 * miss - (mass * wanted**2).sum()
        now.path[now.island[i], MOTION] += (mass * (swept_change(now, i, column) + wanted) ** 2).sum()
    for k in range(now.link_count):
        path = now.path[island_of(now, k)]
        is_calm = path[MOTION] < path[MASS] * (_MOST_MOTION * path[SPEED]) ** 2
        if path[CONTACTS] > 0 and not (path[MISS] < 0 and is_calm and path[AIM] < _FALL**-0.5 * path[LAST_AIM]):
            now.modes[k, column] = ti.Vector([KEPT, 0])


@dl.bookkeeping(check_indices=False)
def settle_modes(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    for column in range(2 if now.piled_links else 0):
        if _start(now, p, column):
            now.interior_change[now.x.shape[0], column] = ti.Vector.zero(ti.f64, 3)
            is_last = False
            for step in range(_MOST_STEPS + 1):
                for k in range(now.link_count):
                    if is_last and _is_unsettled(now, p, k, column):
                        mode, sign = _nearest_mode(now, k)
                        now.modes[k, column] = ti.Vector([mode if p.friction > 0 or mode == OPEN else SLIDING, sign])
                    if _is_unsettled(now, p, k, column):
                        _set_interior_law(now, p, k, column)
                    else:
                        set_law(now, p, k, column)
                solve_trial(now, next, p, column, is_last)
                if is_last:
                    break
                is_last = _advance(now, p, column) or step == _MOST_STEPS - 1
            _drop_misses(now, p, column)
