"""Balances the energy of each island of touching bodies in which there is an impact.

Newton's law of restitution alone does not: a few rounds solve it only roughly, impacts at different moments of a step
are solved as one, and with friction the law itself can create energy (Kane's example). So the solver's changes of
velocity and position, du and dq, are scaled by one factor s for the island. That keeps its momentum, and changes its
energy from that of the free flight, which ends with velocity u, by

    s^2 A + s (B + P),  with  A = du.M du / 2,  B = u.M du  and  P = -g.M dq.

That is zero at s = -(B + P) / A, and is -s D, for the energy D that the contacts should take, at D / A less.
For a lone impact that gains nothing, the second is 1.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.contact import limited
from difflab.simulators.rigid.geometry import A, B, flight, own_velocity
from difflab.simulators.rigid.newton import final_change, final_impulse

SCALE, FORGOTTEN = range(2)  # the entries of an island's `adjustment`: s - 1, and the share of its loads to forget
_LARGEST_SCALE = 8


@func
def applied_change(now: dl.Frame, p: dl.Frame, i: Value) -> Value:
    """Of body i's velocity and position, once its island is balanced."""
    return (1 + now.adjustment[now.island[i], SCALE]) * final_change(now, p, i)


@dl.stage(check_indices=False)
def sum_body_energy(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    """Body i's part of A, B and P, and of the work that opposes this step's forces."""
    _, velocity = flight(now, p, i, p.dt)
    change, mass = final_change(now, p, i), 1 / p.inverse_mass[i]
    momentum = mass * change[:, 0]
    now.energy[now.island[i]] += ti.Vector(
        [
            momentum.dot(change[:, 0]) / 2,
            momentum.dot(velocity),
            -p.gravity[i].dot(mass * change[:, 1]),
            momentum.dot(own_velocity(now, i) - velocity),
        ]
    )


@dl.stage(check_indices=False)
def sum_dissipation(now: dl.Frame, next: dl.Frame, p: dl.Frame, contact: int) -> None:
    """A contact's part of D: from restitution, from friction, and from friction for each unit of it, if all slips."""
    k = p.joints.shape[0] + contact
    a, b = now.links[k, A], now.links[k, B]
    impulse, speed, slip = final_impulse(now, p, k), now.incoming[k, 0], now.incoming[k, 1]
    added_slip = now.rows[k, A, 1].dot(final_change(now, p, a)[:, 0]) - now.rows[k, B, 1].dot(
        final_change(now, p, b)[:, 0]
    )
    mean_slip = slip + added_slip / 2
    now.dissipation[now.island[a]] += ti.Vector(
        [
            (p.restitution - 1) / 2 * impulse[0] * speed,
            -impulse[1] * mean_slip,
            impulse[0] * ti.select(added_slip > now.target[k, 1, 0], mean_slip, -mean_slip),
        ]
    )


@dl.stage(check_indices=False)
def balance(now: dl.Frame, next: dl.Frame, p: dl.Frame, island: int) -> None:
    kinetic, work, lift, support = now.energy[island]
    if now.is_struck[island] and kinetic > 0:
        # An impact lifts by less than half of its work. More is an old overlap, which must come out unpaid.
        conserving = -(work + limited(lift, ti.max(-work / 2, 0))) / kinetic
        by_restitution, by_friction, by_first_friction = now.dissipation[island]
        # Where both are exactly zero, only friction's sign tells on which side of the kink below its slope lies.
        would_gain = (p.restitution == 1) & (p.friction == 0) & (by_first_friction < 0)
        dissipated = by_restitution + ti.select(would_gain, 0, by_friction)
        # The less elastic the impact, the more it keeps the solver's own s = 1.
        elastic = p.restitution * p.restitution
        shortfall = (1 - elastic) * (conserving - 1) + elastic * dissipated / kinetic
        scale = conserving - ti.select(shortfall >= 0, shortfall, 0)
        # An impact's impulse would be a harmful warm start. At rest, the work against the forces is 2 A.
        lasting = ti.math.clamp(support / kinetic, 0, 1)
        now.adjustment[island] = ti.Vector([ti.math.clamp(scale, 0, _LARGEST_SCALE) - 1, 1 - lasting])
