"""Estimates what rounding does to a substep in float32, and asks for float64 where that is too much.

`now.rounding` has three relative errors, each the worst of the substep. In float64 none of this is compiled.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.spatial import bookkeeping, epsilon, is_single, three

OF_PIVOTS, OF_VELOCITY, OF_PLACES = range(3)
# Measured, so that 20 steps stay well within 1e-3 of float64.
_MOST_ROUNDING = 1e-3, 3e-4, 1e-4
_MOST_OF_BOTH = 1e-4  # a hard landing rounds the velocity this much once, and poor pivots do so at every substep
_LONGEST_LEVER = 0.3  # a coordinate counts as a place with a lever of this length


@func
def note_error(now: dl.Frame, kind: Value, error: Value) -> None:
    now.rounding[kind] = ti.max(now.rounding[kind], error)


@func
def inertia_terms(inertia: Value, axis: Value) -> Value:
    """The size of what is summed to give a dof's inertia. Far from the tree's origin, nearly all of it cancels."""
    return three(axis, 0).norm_sqr() * three(inertia, 0).sum() + three(axis, 3).norm_sqr() * inertia[9]


@func
def check_pivot(now: dl.Frame, pivot: Value, terms: Value) -> None:
    """A pivot is what is left of its terms, and has all their rounding. So have the solution and its gradient."""
    if ti.static(is_single(now)):
        note_error(now, OF_PIVOTS, epsilon(now) * terms / abs(pivot))


@func
def check_acceleration(now: dl.Frame, p: dl.Frame, error: dl.Frame) -> None:
    """By what its `error` adds to the velocity in a substep."""
    worst, speed = 0.0, 1.0
    for d in range(now.v.shape[0]):
        worst, speed = ti.max(worst, abs(error[d])), ti.max(speed, abs(now.v[d] + p.dt * now.qacc[d]))
    note_error(now, OF_VELOCITY, p.dt * worst / speed)


@bookkeeping
def check_places(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """Levers and gaps are differences of places, which have fewer digits left the farther out they are."""
    if ti.static(is_single(now)):
        for d in range(now.v.shape[0]):
            place = abs(now.xpos[p.dof_link[d]]).max()
            note_error(now, OF_PLACES, epsilon(now) * place * p.dof_inverse_lever[d])
        for i in range(now.q.shape[0]):
            note_error(now, OF_PLACES, epsilon(now) * abs(now.q[i]) / _LONGEST_LEVER)


@bookkeeping
def judge_rounding(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    if ti.static(is_single(now)):
        for kind in ti.static(range(3)):
            if not now.rounding[kind] <= _MOST_ROUNDING[kind]:
                now.needs_float64 = 1
        if ti.min(now.rounding[OF_PIVOTS], now.rounding[OF_VELOCITY]) > _MOST_OF_BOTH:
            now.needs_float64 = 1
