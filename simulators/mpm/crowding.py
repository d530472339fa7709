"""Keeps the volume of liquid and sand, by counting their particles.

J = det F follows the divergence of the grid's velocity, which is blind to what happens within a cell. So a flow
can sweep particles into clumps, above all along walls, and lose a quarter of its volume with J still at 1.
A node's fullness is the share of its weight that particles and solids take up, and J is drawn towards 1 / fullness.
The error grows with shear, so the correction does too: what is at rest, or moves rigidly, is left alone.
"""

from typing import Any

from torch import Tensor

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.mpm import geometry
from difflab.simulators.mpm.boundaries import FLOOR
from difflab.simulators.mpm.materials import shear_rate
from difflab.simulators.mpm.sizes import size_adjoint, size_of
from difflab.simulators.mpm.sparse_grid import place_of
from difflab.simulators.mpm.transfer import WIDTH, deposit, deposit_adjoint, widened

REACH = 1.5  # of a node's weight, in cells
_RATE = 8  # how many times the error shrinks by e in one unit of shear
_TOLERATED = 1.01  # a fullness. Mixed particles are uneven, and pushing at every peak would swell them.
_LOOSEST = 1.005  # the J of a particle with room around it. It is above 1, so that voids close.
_LARGE = 1.3  # a volume, in cells. A larger particle crowds itself, so its fullness is discounted.
_CREEP = 1e-4  # of shear in a substep: below it the correction fades, so that rest is no kink


@func
def share_beyond(distance: Value) -> Value:
    """Of a node's weight, beyond a plane that is `distance` cells away: the integral of the quadratic B-spline."""
    d = ti.select(distance < 0, -distance, distance)
    share = ti.select(d < 0.5, 0.5 - 0.75 * d + d**3 / 3, ti.max(REACH - d, 0) ** 3 / 6)
    return ti.select(distance < 0, 1 - share, share)


@dl.bookkeeping(check_indices=False)
def find_shores(now: dl.Frame, next: dl.Frame, p: dl.Frame, node: int) -> None:
    """The solids that take up some of this node's weight."""
    if now.clearance[node] < REACH / p.cells and now.momentum[node, WIDTH - 1] > 0:
        for k in range(p.solids):
            if geometry.least_distance(now, p, k, place_of(now, p, node) / p.cells) < REACH / p.cells:
                geometry.note(now, node, k)


@dl.stage(check_indices=False)
def cover(now: dl.Frame, next: dl.Frame, p: dl.Frame, pair: int) -> None:
    """Solids' shares of a node join in the 4-norm: a smooth maximum, near the truth in a corner and at a seam."""
    node, k = now.shore[pair, 0], now.shore[pair, 1]
    distance, _ = geometry.distance_and_normal(now, p, k, place_of(now, p, node) / p.cells)
    now.covered[node] += share_beyond(distance * p.cells) ** 4


@func
def fullness(now: dl.Frame, p: dl.Frame, node: Value, place: Value) -> Value:
    if ti.static(p.is_loose):
        room = 1.0
        for axis in ti.static(range(p.dimension)):
            to_wall = ti.min(place[axis] - FLOOR * (axis == 1), p.cells - place[axis])
            room *= 1 - share_beyond(ti.cast(to_wall, float))
        if ti.static(p.has_solids):
            room *= 1 - ti.min(ti.sqrt(ti.sqrt(now.covered[node] + 1e-24)), 1)
        return p.volume_per_mass * mass_if_usual(now, p, node) + 1 - room
    else:
        return 0.0


def count_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, grad: dl.Frame) -> None:
    if ti.static(p.has_shortfalls):  # noqa: SIM102
        if (p.shortfall[i] != 0) | p.learns_density:
            total, _spread, by_place = deposit_adjoint(grad.now.shortfall, now, p, i, *only_mass(now, p, i))
            grad.now.x[i] += by_place
            grad.p.shortfall[i] += size_of(now, p, i) * total[WIDTH - 1]
            size_adjoint(grad, p, i, p.shortfall[i] * total[WIDTH - 1])


@dl.stage(adjoint=count_adjoint, check_indices=False, tangent_from_adjoint=True)
def count(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    """A node's mass gives the volume of the particles of the usual density. This adds what the others lack of that."""
    if ti.static(p.has_shortfalls):  # noqa: SIM102
        if p.shortfall[i] != 0:
            deposit(now.shortfall, now, p, i, *only_mass(now, p, i))


@func
def only_mass(now: dl.Frame, p: dl.Frame, i: Value) -> Value:
    mass = size_of(now, p, i) * p.shortfall[i]
    return widened(ti.Vector.zero(float, p.dimension), mass), ti.Matrix.zero(float, p.dimension, p.dimension)


@func
def mass_if_usual(now: dl.Frame, p: dl.Frame, node: Value) -> Value:
    if ti.static(p.has_shortfalls):
        return now.momentum[node, WIDTH - 1] + now.shortfall[node, WIDTH - 1]
    else:
        return now.momentum[node, WIDTH - 1]


@func
def note_volume(now: dl.Frame, p: dl.Frame, i: Value, F: Value) -> None:
    """J, and the share of its error that this substep corrects."""
    squared = p.dt**2 * shear_rate(now.C[i]).norm_sqr()
    pull = _RATE * squared / ti.sqrt(squared + _CREEP**2)
    now.dilation[i], now.pull[i] = F.determinant(), pull / (1 + pull)


@func
def volume_change(now: dl.Frame, p: dl.Frame, i: Value) -> Value:
    """No flow crowds particles twofold while this acts. Those were packed so, and are left as they are."""
    oversize = ti.max(size_of(now, p, i) / (_LARGE * 2**p.dimension), 1)
    fullness, J = now.fullness[i] / ti.sqrt(ti.sqrt(oversize)), now.dilation[i]
    trust = ti.math.clamp(2 * (2 - fullness * J), 0, 1)
    return trust * now.pull[i] * (_TOLERATED / ti.max(fullness, _TOLERATED / _LOOSEST) - J)


def derive(density: Tensor, usual: int, dimension: int) -> dict[str, Any]:
    """Particles with the density of particle `usual` cost nothing to count."""
    reference = density[:, usual, None].detach()  # any would do
    return {
        "shortfall": reference - density,
        "has_shortfalls": density.requires_grad or bool((density != reference).any()),
        "learns_density": density.requires_grad,
        "volume_per_mass": 0.5**dimension / reference[:, 0],
    }
