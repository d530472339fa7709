"""From accelerations to the next state. A `shift` is a change of place, with one number for each dof."""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.spatial import exponential, product, quaternion_at, stage, three_of


@stage
def start_place(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    """The dynamics read `q` and `v`, since Runge-Kutta also needs them away from the state."""
    now.q[i] = now.qpos[i]


@stage
def start_velocity(now: dl.Frame, next: dl.Frame, p: dl.Frame, d: int) -> None:
    """In a stage of its own, so that a Jacobian's columns for it pass over what depends on the place alone."""
    now.v[d] = now.qvel[d]


@stage
def kick(now: dl.Frame, next: dl.Frame, p: dl.Frame, d: int) -> None:
    """Semi-implicit Euler moves with the new velocity."""
    v = now.qvel[d] + p.dt * (now.qacc[d] + now.correction[d])
    next.qvel[d], now.shift[d] = v, p.dt * v


@func
def shifted(target: dl.Frame, now: dl.Frame, p: dl.Frame, k: Value) -> None:
    """Each plain coordinate, and then each quaternion."""
    plain = p.plain_dof.shape[0]
    if k < plain:
        target[p.plain_qpos[k]] += now.qpos[p.plain_qpos[k]] + now.shift[p.plain_dof[k]]
    else:
        first, turn = p.quaternion_qpos[k - plain], three_of(now.shift, p.quaternion_dof[k - plain])
        turned = product(quaternion_at(now.qpos, first), exponential(turn))
        for entry in ti.static(range(4)):
            target[first + entry] += turned[entry]


@stage
def move(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    shifted(next.qpos, now, p, k)


@stage
def move_on_trial(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    shifted(now.q, now, p, k)


@stage
def bend(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """A rotation vector u grows at ω + u x ω / 2 + u x (u x ω) / 12, to fourth order (Munthe-Kaas, 1998)."""
    first = p.quaternion_dof[k]
    turn = three_of(now.shift, first)
    crossed = turn.cross(three_of(now.v, first))
    extra = crossed / 2 + turn.cross(crossed) / 12
    for axis in ti.static(range(3)):
        now.bent[first + axis] += extra[axis]


@stage
def weigh_trial(now: dl.Frame, next: dl.Frame, p: dl.Frame, d: int) -> None:
    """Classical Runge-Kutta: `p.sixths` of the step follow this trial, and the next looks `p.halves` ahead."""
    rate, share, ahead = now.v[d] + now.bent[d], p.dt * p.sixths / 6, p.dt * p.halves / 2
    now.whole_shift[d] += share * rate
    next.qvel[d] += share * now.qacc[d] + ti.select(p.halves == 0, now.qvel[d], 0)
    now.following_shift[d], now.following_v[d] = ahead * rate, now.qvel[d] + ahead * now.qacc[d]
