"""Finds each contact's mode by trial, from those that the sequential impulses suggest: a primal-dual active-set method.

Bookkeeping: nothing here has a gradient. One trial confirms the modes of a pile at rest.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.contact import FAR, STILL
from difflab.simulators.rigid.geometry import A
from difflab.simulators.rigid.newton import (
    KEPT,
    OPEN,
    SLIDING,
    STUCK,
    island_of,
    link_error,
    set_law,
    solve_trial,
    swept_impulse,
)

_ROUNDING = 1e-6  # of a contact's load
_MOST_TRIALS, _PATIENCE = 16, 3  # the search also ends after so many trials that came no nearer


@func
def _update_mode(now: dl.Frame, p: dl.Frame, k: Value, column: Value) -> Value:
    """Give contact k the mode that it would take if it alone were solved again, and return whether that matters.

    It keeps its mode unless that is wrong by more than rounding.
    """
    impulse = swept_impulse(now, k, column) + now.extra_impulse[k, column]
    error, give = link_error(now, now.extra_change, k, column), ti.cast(now.give[k], ti.f64)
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


@dl.bookkeeping(check_indices=False)
def find_modes(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """An island whose modes do not settle is left `KEPT`."""
    for column in range(2 if now.piled_links else 0):
        for i in range(now.x.shape[0] + 1):
            now.extra_change[i, column] = ti.Vector.zero(ti.f64, 3)
        for k in range(now.link_count):
            now.extra_impulse[k, column] = ti.Vector.zero(ti.f64, 2)
        trial, fewest, best_trial = 0, now.link_count + 1, 0
        while fewest > 0 and trial < ti.min(_MOST_TRIALS, best_trial + _PATIENCE + 1):
            if trial > 0:
                for k in range(now.link_count):
                    set_law(now, p, k, column)
                solve_trial(now, next, p, column, True)
            switches = 0
            for k in range(now.link_count):
                island = island_of(now, k)
                if now.is_piled[island] and k < p.joints.shape[0]:
                    now.modes[k, column, 0] = STUCK
                elif now.is_piled[island] and _update_mode(now, p, k, column):
                    switches += 1
                    now.last_switch[island, column] = trial
            if switches < fewest:
                fewest, best_trial = switches, trial
            trial += 1
        for k in range(now.link_count if fewest > 0 else 0):
            if now.last_switch[island_of(now, k), column] == trial - 1:
                now.modes[k, column] = ti.Vector([KEPT, 0])
