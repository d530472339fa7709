"""A step of rigid bodies: springs kick, the bodies fly under gravity, and joints and contacts correct the flight.

The impacts that `events.py` takes one at a time come first. What follows corrects each body's last leg after those.

Each link asks for a change of relative velocity and a change of relative position, along its normal and its
tangent. Sequential impulses (projected Gauss-Seidel; Catto, "Iterative dynamics with temporal coherence", 2005) find
both at once, as the two columns of each matrix. For a lone impact the second is the first times the time left, so
the flight after it is exact; for a resting contact it is the parabola of a steady force; and an overlap is pushed
out without gaining speed. After an impact, `energy.py` scales the result.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.body_sense import GAIN
from difflab.simulators.contact import FAR, REWIND, time_of_impact
from difflab.simulators.rigid.alignment import aligned
from difflab.simulators.rigid.contacts import REFINEMENTS
from difflab.simulators.rigid.coulomb import within_cone
from difflab.simulators.rigid.energy import FORGOTTEN, applied_change
from difflab.simulators.rigid.geometry import (
    IS_IMPACT,
    A,
    B,
    approach,
    common_start,
    contact_rows,
    flight,
    make_leg,
    own_velocity,
    point_velocity,
    response,
    turned,
    unless_fixed,
    wrench,
)
from difflab.simulators.rigid.newton import final_impulse
from difflab.simulators.springs.physics import tension

_LONGEST_REWIND = 1 + REWIND  # in steps: an impact that another one caused is found a step late
_PATIENCE = 16  # an overlap that a bounce ends by itself within so many steps is not pushed out


@dl.stage(check_indices=False)
def gather(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    now.pose[i] = ti.Vector([now.x[i, 0], now.x[i, 1], now.angle[i]])
    now.unkicked[i] = ti.Vector([now.v[i, 0], now.v[i, 1], now.spin[i]])


@dl.stage(check_indices=False)
def pull(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    a, b = p.springs[k, 0], p.springs[k, 1]
    arm_a, arm_b = turned(p.spring_anchors[k, 0], now.pose[a].z), turned(p.spring_anchors[k, 1], now.pose[b].z)
    span = (now.pose[a] - now.pose[b])[0:2] + arm_a - arm_b
    force = tension(span, point_velocity(now.unkicked[a], arm_a) - point_velocity(now.unkicked[b], arm_b), p, k)
    now.force[a] -= wrench(force, arm_a)
    now.force[b] += wrench(force, arm_b)


@dl.stage(check_indices=False)
def kick(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    pose, velocity = now.pose[i], ti.exp(-p.damping * p.dt) * now.unkicked[i] + p.dt * p.inverse_mass[i] * now.force[i]
    now.legs[i] = make_leg(pose, unless_fixed(velocity, p, i), 0)


@func
def set_rows(now: dl.Frame, p: dl.Frame, k: Value, rows_a: Value, rows_b: Value) -> None:
    """How link k's speeds follow from its bodies' velocities, and from an impulse on it."""
    now.rows[k, A], now.rows[k, B] = rows_a, rows_b
    now.give[k] = rows_a @ response(rows_a, p, now.links[k, A]) + rows_b @ response(rows_b, p, now.links[k, B])


@dl.stage(check_indices=False)
def aim_joint(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    pose_a, velocity_a = flight(now, p, p.joints[k, 0], p.dt)
    pose_b, velocity_b = flight(now, p, p.joints[k, 1], p.dt)
    arm_a, arm_b = turned(p.joint_anchors[k, 0], pose_a.z), turned(p.joint_anchors[k, 1], pose_b.z)
    parting = point_velocity(velocity_a, arm_a) - point_velocity(velocity_b, arm_b)
    apart = (pose_a - pose_b)[0:2] + arm_a - arm_b
    now.target[k] = -ti.Matrix([[parting.y, apart.y], [parting.x, apart.x]])
    # The impulse acts at the middle of the step. At either end, a pendulum would gain or lose energy.
    midway_a, midway_b = turned(arm_a, -p.dt / 2 * velocity_a.z), turned(arm_b, -p.dt / 2 * velocity_b.z)
    up = ti.Vector([0.0, 1.0])
    set_rows(now, p, k, contact_rows(up, midway_a), contact_rows(up, midway_b))


@dl.stage(check_indices=False, check_order=False)  # each turn writes a time of its own
def refine_time(now: dl.Frame, next: dl.Frame, p: dl.Frame, turn: int) -> None:
    k, done = p.joints.shape[0] + turn // REFINEMENTS, turn % REFINEMENTS
    if now.links[k, IS_IMPACT]:
        start = common_start(now, now.links[k, A], now.links[k, B])
        t = ti.select(done == 0, start, now.times[k, done])
        normal, gap, _, _, velocity, falling = approach(now, p, now.links[k], t)
        better = t + time_of_impact(gap, normal.dot(velocity), normal.dot(falling), ti.select(gap > 0, 2 * p.dt, 0))
        is_too_old = better < start - _LONGEST_REWIND * p.dt
        now.times[k, done + 1] = ti.select(better > p.dt, p.dt, ti.select(is_too_old, start, better))


@dl.stage(check_indices=False)
def aim_contact(now: dl.Frame, next: dl.Frame, p: dl.Frame, contact: int) -> None:
    k = p.joints.shape[0] + contact
    link = now.links[k]
    t = ti.select(link[IS_IMPACT], now.times[k, REFINEMENTS], common_start(now, link[A], link[B]))
    normal, gap, arm_a, arm_b, velocity, falling = approach(now, p, link, t)
    if ti.static(p.may_pile):
        normal = aligned(normal, now, p, link[B], t)
    rows_a, rows_b = contact_rows(normal, arm_a), contact_rows(normal, arm_b)
    set_rows(now, p, k, unless_fixed(rows_a, p, link[A]), unless_fixed(rows_b, p, link[B]))
    left, tangent = p.dt - t, ti.Vector([normal.y, -normal.x])
    speed, pull, slip = normal.dot(velocity), normal.dot(falling), tangent.dot(velocity)
    free = ti.Vector([speed + pull * left, gap + left * (speed + left / 2 * pull)])
    if link[IS_IMPACT]:
        rebound = p.restitution * ti.max(-speed, 0)
        parting = ti.Vector([rebound + pull * left, left * (rebound + left / 2 * pull)])
        wanted = ti.select(parting >= 0, parting, 0)  # a tie parts, so that restitution has its slope at zero
        is_missed = (t >= p.dt) & (gap > 0)
        now.target[k] = ti.Matrix.rows([ti.select(is_missed, -FAR, wanted - free), -slip * ti.Vector([1, left])])
        now.incoming[k] = ti.Vector([speed, slip])
    else:
        # A gap that this step cannot close leaves room to keep approaching.
        gain = p.dt * dl.norm(p.gravity[link[A]])
        room = ti.max(gap - p.dt * (gain + ti.max(-speed, 0)), 0)
        # Newton's law holds for a parting contact too (Moreau), or a jammed body could obey none.
        own = point_velocity(own_velocity(now, link[A]), arm_a) - point_velocity(own_velocity(now, link[B]), arm_b)
        is_leaving = normal.dot(own) - gain > now.slack[k, 0]
        leaving = p.restitution * ti.select(is_leaving, normal.dot(own) - gain, 0)
        # At rest both bounds are 0, and their tie would give the gap a slope that it does not have.
        overlap = ti.select(is_leaving, ti.min(ti.max(-gap, 0), _PATIENCE * p.dt * leaving), 0)
        allowed = ti.Vector([room / p.dt + leaving, overlap])
        drift = tangent.dot(falling) * left
        now.target[k] = ti.Matrix.rows([-allowed - free, -ti.Vector([slip + drift, left * (slip + drift / 2)])])
        now.incoming[k] = ti.Vector([speed, slip + drift / 2])


@dl.stage(check_indices=False)
def recall(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """The solver starts from what a link bore in the last step, so a load that lasts is solved over many."""
    if now.slots[k] >= 0:
        now.guess[k] = now.load[now.slots[k]]


@dl.stage(check_indices=False, check_order=False)  # no two links share a slot
def remember(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    if now.slots[k] >= 0:
        island = now.island[ti.min(now.links[k, A], now.links[k, B])]
        next.load[now.slots[k]] = (1 - now.adjustment[island, FORGOTTEN]) * final_impulse(now, p, k)


@dl.stage(check_indices=False, check_order=False)  # each turn writes entries of its own
def push(now: dl.Frame, next: dl.Frame, p: dl.Frame, turn: int) -> None:
    """One link's turn in one round; the first round applies the guesses.

    Entry 0 of `changes` and of `impulses` stays zero."""
    k = turn % now.link_count
    rows_a, rows_b, give = now.rows[k, A], now.rows[k, B], now.give[k]
    change_a = now.changes[ti.max(2 * turn + 1 - now.back[k, A], 0)]
    change_b = now.changes[ti.max(2 * turn + 1 - now.back[k, B], 0)]
    old = now.impulses[ti.max(turn + 1 - now.link_count, 0)]
    error = now.target[k] - rows_a @ change_a + rows_b @ change_b
    to_hold = give.inverse() @ error
    needed = give[0, 0] * old[0, :] + give[0, 1] * old[1, :] + error[0, :]
    # Bodies that only rounding presses together stay free, as they are with the least restitution.
    presses = needed > ti.select(needed[0] > now.slack[k, 0], 0, now.slack[k])
    in_contact = within_cone(old + to_hold, needed, presses, give, p.friction)
    step = ti.select(k < p.joints.shape[0], to_hold, in_contact - old)
    step = ti.select(turn < now.link_count, now.guess[k].outer_product(ti.Vector([1, p.dt / 2])), step)
    now.impulses[turn + 1] = old + step
    now.changes[2 * turn + 1] = change_a + response(rows_a, p, now.links[k, A]) @ step
    now.changes[2 * turn + 2] = change_b - response(rows_b, p, now.links[k, B]) @ step


@dl.stage(check_indices=False)
def land(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    pose, velocity = flight(now, p, i, p.dt)
    change = applied_change(now, p, i)
    next.x[i], next.angle[i] = pose[0:2] + change[0:2, 1], pose.z + change[2, 1]
    next.v[i], next.spin[i] = velocity[0:2] + change[0:2, 0], velocity.z + change[2, 0]


@dl.stage(check_indices=False)
def sense_turning(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    now.observation[p.offset + 3 * i] = GAIN * ti.sin(now.angle[i])
    now.observation[p.offset + 3 * i + 1] = GAIN * ti.cos(now.angle[i])
    now.observation[p.offset + 3 * i + 2] = GAIN * GAIN * now.spin[i]
