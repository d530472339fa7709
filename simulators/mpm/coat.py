"""Lets a free tool be far lighter than the material that touches it.

`touching.py` gives impulses as if the tool kept its twist. Their reaction would throw a light one back too fast,
and it would rattle. So each contact's impulse also follows the change of the tool's velocity there, linearly. For the
tool, that is a coat of added mass, which its solve includes. The material then gets the same impulses, so momentum is
kept, and a tool that does not accelerate feels no coat.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.mpm import twists
from difflab.simulators.mpm.sizes import size_of
from difflab.simulators.mpm.sparse_grid import place_of
from difflab.simulators.mpm.transfer import deposit, deposit_adjoint, narrowed, widened


@func
def point_mass(now: dl.Frame, p: dl.Frame, pair: Value, point: Value) -> Value:
    """The Jacobian at one of a contact's points, and the derivative of the impulse there by the tool's velocity.

    The points are the nodes that it rubs, and last its particle. They count as far as the tool is too light for them.
    """
    i, k, along_normal = now.contact[pair, 0], now.contact[pair, 1], now.normal[pair].outer_product(now.normal[pair])
    x, mass = now.x[i], p.retained * size_of(now, p, i) * p.density[i] * now.firmness[pair] * along_normal
    if point < now.stuck_mass.shape[1]:
        x = place_of(now, p, now.stuck_node[pair, point]) / p.cells
        mass = now.stuck_mass[pair, point] * (ti.Matrix.identity(float, p.dimension) - along_normal)
    return twists.jacobian(x - now.body_centre[p.solid_body[k]]), p.solid_lightness[k] * mass


@func
def points_of(now: dl.Frame, p: dl.Frame, pair: Value) -> Value:
    return ti.select(p.solid_lightness[now.contact[pair, 1]] > 0, now.stuck_mass.shape[1] + 1, 0)


@dl.stage(check_indices=False)
def weigh(now: dl.Frame, next: dl.Frame, p: dl.Frame, pair: int) -> None:
    for point in range(points_of(now, p, pair)):
        jacobian, mass = point_mass(now, p, pair, point)
        now.coat[p.solid_body[now.contact[pair, 1]]] += jacobian.transpose() @ mass @ jacobian


@dl.stage(check_indices=False)
def drag(now: dl.Frame, next: dl.Frame, p: dl.Frame, pair: int) -> None:
    body = p.solid_body[now.contact[pair, 1]]
    for point in range(points_of(now, p, pair)):
        jacobian, mass = point_mass(now, p, pair, point)
        impulse = mass @ (jacobian @ now.change[body])
        now.drag_wrench[body] -= jacobian.transpose() @ impulse
        if point < now.stuck_mass.shape[1]:
            now.rubbing[now.stuck_node[pair, point]] += impulse
        else:
            now.drag[pair] += impulse


@func
def as_field(now: dl.Frame, p: dl.Frame, pair: Value) -> Value:
    return widened(now.drag[pair], 0.0), ti.Matrix.zero(float, p.dimension, p.dimension)


def spread_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, pair: int, grad: dl.Frame) -> None:
    if points_of(now, p, pair) > 0:
        i = now.contact[pair, 0]
        total, _spread, by_place = deposit_adjoint(grad.now.dragged, now, p, i, *as_field(now, p, pair))
        grad.now.x[i] += by_place
        grad.now.drag[pair] += narrowed(total, p)


@dl.stage(adjoint=spread_adjoint, check_indices=False)
def spread(now: dl.Frame, next: dl.Frame, p: dl.Frame, pair: int) -> None:
    if points_of(now, p, pair) > 0:
        deposit(now.dragged, now, p, now.contact[pair, 0], *as_field(now, p, pair))
