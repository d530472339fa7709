"""The impulses between particles and solids. Each has its reaction, and is continuous in a solid's pose and size.

A solid pushes on particles, not nodes, so it may be thinner than a cell, and slopes have no steps.
Friction acts on nodes, because only a node that stands still stops a body from creeping.
Impulses are in units of the usual particle's volume, like masses in `physics.py`.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.contact import STILL
from difflab.simulators.mpm import geometry
from difflab.simulators.mpm.sizes import size_of
from difflab.simulators.mpm.sparse_grid import corner, origin
from difflab.simulators.mpm.transfer import WIDTH, deposit, deposit_adjoint, narrowed, node_at, widened

# Lengths are in cells.
SKIN = 0.33  # the distance at which a particle first touches. Under a load it rests near its half-width.
_HALF_WIDTH = 0.25  # of a particle, at two a cell
_FIRST_STRAIN, _STIFFENING = 0.003, 0.06  # a contact bears the strain _FIRST_STRAIN (exp(overlap / _STIFFENING) - 1)
_FARTHEST = 0.35  # from a surface, of the nodes that its friction holds
_SOFT_PUSH = 0.02  # of the speed of sound: the speed that a solid's soft zone gives to what lies still in it
_SLIGHT = 1e-6  # a change of speed, in cells a substep, that is too small to share out
_LOOSE = 0.05  # beyond the skin, where a contact with a free tool has lost its firmness
_FAINT = 1e-24  # the square of an impulse that counts as none


@func
def parting_speed(now: dl.Frame, p: dl.Frame, i: Value, k: Value, normal: Value) -> Value:
    """Of the particle's skin from solid k, in cells a substep. Pinched between two, it thins while its middle rests."""
    v = now.v[i] - geometry.velocity_at(now, p, p.solid_body[k], now.x[i])
    return p.dt * normal.dot(p.cells * v - _HALF_WIDTH * now.C[i] @ normal)


@func
def reach_of(p: dl.Frame) -> Value:
    return SKIN + _LOOSE * p.has_free_tools


@dl.bookkeeping(check_indices=False)
def find_near(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    """Whether a particle's skin can reach any solid. This has lanes, which a list's appending has not."""
    travel = p.dt * (abs(now.v[i]).sum() + _HALF_WIDTH / p.cells * abs(now.C[i]).sum()) + now.stride
    now.is_near[i] = ti.cast(now.clearance[i] < reach_of(p) / p.cells + travel, int)


@dl.bookkeeping(check_indices=False)
def find_contacts(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    """A particle's first contact is the leader of all its own, which holds their sums."""
    if now.is_near[i] != 0:
        leader = -1
        for k in range(p.solids):
            distance, normal = geometry.distance_and_normal(now, p, k, now.x[i])
            closing = ti.min(parting_speed(now, p, i, k, normal), 0)
            if (distance - p.solid_softness[k]) * p.cells + closing < reach_of(p):
                pair = ti.atomic_add(now.contact_count, 1)
                if pair < now.contact.shape[0]:
                    leader = ti.select(leader < 0, pair, leader)
                    now.contact[pair, 0], now.contact[pair, 1], now.leader[pair] = i, k, leader


@dl.stage(check_indices=False)
def press(now: dl.Frame, next: dl.Frame, p: dl.Frame, pair: int) -> None:
    """The change of speed along the normal that one solid asks of one particle, in cells a substep.

    A gap may close within the substep, but no faster. An overlap is a spring that stiffens with its load, and fades
    inside the solid, so that what began there is not shot out. A stiff one would not damp a sliding body's ringing,
    which friction feeds, and on which a block walks down a slope that should hold it.
    """
    i, k = now.contact[pair, 0], now.contact[pair, 1]
    distance, normal = geometry.distance_and_normal(now, p, k, now.x[i])
    parting = parting_speed(now, p, i, k, normal)
    gap, overlap = distance * p.cells - SKIN, ti.max(SKIN - abs(distance) * p.cells, 0)
    spring = 2 * p.courant_squared[i] * _FIRST_STRAIN * (ti.exp(overlap / _STIFFENING) - 1)
    change = ti.max(ti.select(gap > 0, -gap, ti.min(spring, overlap / 2)) - parting, 0)
    if ti.static(p.has_tools):
        courant = ti.sqrt(p.courant_squared[i] + _FAINT)
        share = cushioning(courant, p.solid_softness[k] * p.cells, gap)
        change += share * ti.max(_SOFT_PUSH * courant - parting, 0)
        if ti.static(p.has_free_tools):  # the most by which the change follows the tool's speed
            now.firmness[pair] = share + 1 - ti.math.smoothstep(0, _LOOSE, gap + ti.min(parting, 0))
    now.normal[pair], now.change[pair] = normal, change
    now.total_change[now.leader[pair]] += change * normal
    now.squared_changes[now.leader[pair]] += change * change


@func
def cushioning(courant: Value, softness: Value, gap: Value) -> Value:
    """A drag that fades to nothing `softness` cells out. In all, it is about a quarter of the material's impedance."""
    nearness = ti.select(gap <= 0, 1, ti.max(1 - gap / ti.select(softness > 0, softness, 1), 0) * (softness > 0))
    return courant * softness / (softness + 1) ** 2 * nearness**3


@func
def footing(now: dl.Frame, p: dl.Frame, pair: Value) -> Value:
    """The cell in which a contact touches: its home block, its first node there, and each corner's share of friction.

    The shares are multilinear weights, but for nodes out in the material: if those stuck, a no-slip wall would
    seem most of a cell thicker.
    """
    i, normal = now.contact[pair, 0], now.normal[pair]
    place = now.x[i] * p.cells - origin(now, p, now.home[i]) - _HALF_WIDTH * normal
    first = ti.min(ti.max(ti.cast(place, int), 0), 2)
    within = place - first
    shares = ti.Vector([corner_share(corner(k, p.dimension), within, normal) for k in ti.static(range(2**p.dimension))])
    return now.home[i], first, shares * (1 / shares.sum())


@func
def corner_share(side: Value, within: Value, normal: Value) -> Value:
    share = ti.max(_FARTHEST - normal.dot(side - within), 0)
    for axis in ti.static(range(side.n)):
        share *= ti.select(side[axis] == 1, within[axis], 1 - within[axis])
    return share


@func
def react(now: dl.Frame, p: dl.Frame, body: Value, impulse: Value, moment: Value) -> None:
    """`moment` is about the body's centre."""
    if ti.static(p.has_tools):
        now.body_impulse[body] -= impulse
        now.body_moment[body] -= moment


@func
def arm_to(now: dl.Frame, p: dl.Frame, body: Value, x: Value) -> Value:
    if ti.static(p.has_tools):
        return x - now.body_centre[body]
    else:
        return x


@dl.stage(check_indices=False)
def share_out(now: dl.Frame, next: dl.Frame, p: dl.Frame, pair: int) -> None:
    """Each contact's normal impulse, and the most friction that it allows at each node.

    Solids that overlap would each ask for the same change. Of a particle's changes c, |sum c|² / sum |c|² is n for n
    equal ones, and 1 for those at right angles. They are divided by a little less, so that 1 is no kink.
    """
    i, k, leader = now.contact[pair, 0], now.contact[pair, 1], now.leader[pair]
    alike = now.total_change[leader].norm_sqr() / (now.squared_changes[leader] + _SLIGHT**2)
    impulse = size_of(now, p, i) * p.density[i] * now.change[pair] / (ti.max(alike - 0.05, 1) * p.dt * p.cells)
    now.impulse[pair] = impulse
    load = p.retained * impulse  # drag slows what the nodes get, so the reaction must match
    push = load * now.normal[pair]
    react(now, p, p.solid_body[k], push, arm_to(now, p, p.solid_body[k], now.x[i]).cross(push))
    block, first, shares = footing(now, p, pair)
    for number in ti.static(range(2**p.dimension)):
        side = corner(number, p.dimension)
        now.grip[node_at(now, block, first + side)] += p.solid_friction[k] * load * shares[number]


@func
def at_surface(impulse: Value, normal: Value) -> Value:
    """A normal impulse as an affine field, centred on the particle's skin. At its middle, a liquid would stir."""
    return widened(impulse * normal, 0.0), -4 * _HALF_WIDTH * impulse * normal.outer_product(normal)


def push_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, pair: int, grad: dl.Frame) -> None:
    i, impulse, normal = now.contact[pair, 0], now.impulse[pair], now.normal[pair]
    value, slope = at_surface(impulse, normal)
    wide, spread, by_place = deposit_adjoint(grad.now.momentum, now, p, i, value, slope)
    total = narrowed(wide, p)
    grad.now.x[i] += by_place
    grad.now.impulse[pair] += normal.dot(total - 4 * _HALF_WIDTH * spread @ normal)
    grad.now.normal[pair] += impulse * (total - 4 * _HALF_WIDTH * (spread + spread.transpose()) @ normal)


@dl.stage(adjoint=push_adjoint, check_indices=False)
def push(now: dl.Frame, next: dl.Frame, p: dl.Frame, pair: int) -> None:
    value, slope = at_surface(now.impulse[pair], now.normal[pair])
    deposit(now.momentum, now, p, now.contact[pair, 0], value, slope)


@dl.stage(check_indices=False)
def rub(now: dl.Frame, next: dl.Frame, p: dl.Frame, pair: int) -> None:
    """Coulomb's law at each node: stop its slip if its grip allows, and share that among the contacts that gave it."""
    k, normal = now.contact[pair, 1], now.normal[pair]
    block, first, shares = footing(now, p, pair)
    body, start = p.solid_body[k], origin(now, p, block) + first
    total, moment = 0 * normal, 0 * normal.cross(normal)
    for number in ti.static(range(2**p.dimension)):
        side = corner(number, p.dimension)
        node, x = node_at(now, block, first + side), (start + side) / p.cells
        held, load = now.momentum[node], p.retained * now.impulse[pair] * shares[number]
        carried = p.dt * p.gravity[:] - geometry.velocity_at(now, p, body, x)
        relative = p.retained * narrowed(held, p) + held[WIDTH - 1] * carried
        slip = relative - relative.dot(normal) * normal
        size = ti.sqrt(slip.norm_sqr() + (STILL * load) ** 2 + _FAINT)
        stopped = p.solid_friction[k] * load / ti.max(size, now.grip[node])
        friction = -stopped * slip
        if ti.static(p.has_free_tools):
            now.stuck_node[pair, number], now.stuck_mass[pair, number] = node, stopped * held[WIDTH - 1]
        now.rubbing[node] += friction
        total, moment = total + friction, moment + arm_to(now, p, body, x).cross(friction)
    react(now, p, body, total, moment)
