"""MuJoCo's soft constraints: the force with which each answers an acceleration.

A constraint with Jacobian J and violation r wants the reference acceleration aref = -b J v - k d(r) r, where the
impedance d lies between 0 and 1. Its force is -D z for the miss z = J a - aref, projected onto the forces that it can
exert. The stiffness is D = d / ((1 - d) w), where w, its `invweight`, estimates the acceleration that a unit force
causes.
"""

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.articulated.spatial import TINY

POINT, TURN = 0, -1  # the laws of an equality's block. A contact's is its dimension.
SLIDING = -1  # a zone in which a law is not linear
_LEAST_BASE = 1e-12  # derivatives of `raised` divide by its base and by its square, which must not overflow


@func
def raised(base: Value, power: Value) -> Value:
    """For a positive base. A CPU has these two functions in lanes, and not `**`."""
    return ti.exp(power * ti.log(base))


@func
def response(softness: Value, violation: Value, invweight: Value) -> Value:
    """k d(r), b and D. `softness` has k, b and the five numbers of solimp."""
    k, b, least, most, width, middle, power = softness
    x = abs(violation) / width
    share = ti.select(x >= 1, 1.0, 0.0)
    if (x > _LEAST_BASE) & (x < 1):
        part = ti.select(x <= middle, middle, 1 - middle)
        rise = part * raised(ti.select(x <= middle, x, 1 - x) / part, power)
        share = ti.select(x <= middle, rise, 1 - rise)
    impedance = least + share * (most - least)
    return k * impedance, b, impedance / ((1 - impedance) * invweight)


@func
def row_law(now: dl.Frame, p: dl.Frame, row: Value, miss: Value) -> Value:
    """The force of a constraint with one row, its slope -df/dz, and which linear piece it is on."""
    force, bounds = -now.row_stiffness[row] * miss, p.row_force_range[row]
    zone = ti.select(force <= bounds[0], 1, ti.select(force >= bounds[1], 2, 0))
    bound = ti.select(force == 0, 0, ti.select(zone == 1, bounds[0], bounds[1]))  # no friction loss moves a still dof
    return ti.select(zone == 0, force, bound), ti.select(zone == 0, now.row_stiffness[row], 0), zone


@func
def block_law(now: dl.Frame, c: Value, miss: Value, is_elliptic: Static) -> Value:
    """The same for a block of rows: a contact, or three rows of an equality. The slope is a matrix."""
    force, slope, zone, law = 0 * miss, ti.Matrix.zero(float, miss.n, miss.n), 0, now.law[c]
    if law <= POINT:
        for k in ti.static(range(3)):
            force[k], slope[k, k] = -miss[k], 1
    elif ti.static(is_elliptic):
        force, slope, zone = elliptic(miss, now.friction[c])
    else:
        force, slope, zone = pyramidal(miss, now.friction[c], law)
    return now.stiffness[c] * force, now.stiffness[c] * slope, zone


@func
def pyramidal(miss: Value, friction: Value, dimension: Value) -> Value:
    """Each edge of the pyramid, normal ± μ tangent, pushes by itself. Without friction, two edges are the normal."""
    force, slope, zone = 0 * miss, ti.Matrix.zero(float, miss.n, miss.n), 0
    for k in ti.static(range(1, miss.n)):
        for sign in ti.static((-1, 1)):
            lean = sign * friction[k]
            along = miss[0] + lean * miss[k]
            is_pushing = (along < 0) & (k < ti.max(dimension, 2))
            push, weight = ti.select(is_pushing, -along, 0), ti.select(is_pushing, 1.0, 0.0)
            force[0] += push
            force[k] += lean * push
            slope[0, 0] += weight
            slope[0, k] += weight * lean
            slope[k, k] += weight * lean * lean
            zone = 2 * zone + ti.select(is_pushing, 1, 0)
        slope[k, 0] = slope[0, k]
    return force, slope, zone


@func
def elliptic(miss: Value, friction: Value) -> Value:
    """Scaled by `friction`, whose first entry is μ, the cone is round. The force is the nearest point in it."""
    mu, normal, is_tangent = friction[0], friction[0] * miss[0], 1 - ti.Vector.unit(miss.n, 0, float)
    tangent = is_tangent * friction * miss
    length = ti.sqrt(tangent.norm_sqr() + TINY)
    force, slope, zone = 0 * miss, ti.Matrix.zero(float, miss.n, miss.n), 0
    if mu * normal + length <= 0:
        force, slope, zone = -friction * miss, ti.Matrix.identity(float, miss.n), 1
    elif normal < mu * length:
        heading, push = tangent / length, (mu * length - normal) / (1 + mu * mu)
        edge = 1 - is_tangent - mu * heading
        across = ti.Matrix.identity(float, miss.n) * is_tangent.outer_product(is_tangent) - heading.outer_product(
            heading
        )
        force, slope, zone = (
            push * edge,
            edge.outer_product(edge) / (1 + mu * mu) + push * mu / length * across,
            SLIDING,
        )
    return friction * force, friction.outer_product(friction) * slope, zone
