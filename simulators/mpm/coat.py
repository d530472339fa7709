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
from difflab.simulators.mpm.transfer import deposit, deposit_adjoint, narrowed, widened


@func
def contact_mass(now: dl.Frame, p: dl.Frame, pair: Value) -> Value:
    """The derivative of a contact's impulse by the tool's velocity, as far as the tool is too light to bear it."""
    i, k, along_normal = now.contact[pair, 0], now.contact[pair, 1], now.normal[pair].outer_product(now.normal[pair])
    pressed = p.retained * size_of(now, p, i) * p.density[i] * now.firmness[pair]
    across = ti.Matrix.identity(float, p.dimension) - along_normal
    return p.solid_lightness[k] * (pressed * along_normal + now.stuck_mass[pair] * across)


@func
def contact_jacobian(now: dl.Frame, p: dl.Frame, pair: Value) -> Value:
    body = p.solid_body[now.contact[pair, 1]]
    return body, twists.jacobian(now.x[now.contact[pair, 0]] - now.body_centre[body])


@func
def fall(now: dl.Frame, p: dl.Frame, body: Value) -> Value:
    """What gravity has already added to a free tool's twist in this substep."""
    return twists.joined(p.dt * p.gravity[:], 0 * now.body_moment[body])


@dl.stage(check_indices=False)
def weigh(now: dl.Frame, next: dl.Frame, p: dl.Frame, pair: int) -> None:
    body, jacobian = contact_jacobian(now, p, pair)
    if twists.is_free(p, body):
        now.coat[body] += jacobian.transpose() @ contact_mass(now, p, pair) @ jacobian


@dl.stage(check_indices=False)
def drag(now: dl.Frame, next: dl.Frame, p: dl.Frame, pair: int) -> None:
    body, jacobian = contact_jacobian(now, p, pair)
    if twists.is_free(p, body):
        now.drag[pair] = contact_mass(now, p, pair) @ (jacobian @ (now.change[body] + fall(now, p, body)))
        now.drag_wrench[body] -= jacobian.transpose() @ now.drag[pair]


@func
def as_field(now: dl.Frame, p: dl.Frame, pair: Value) -> Value:
    return widened(now.drag[pair], 0.0), ti.Matrix.zero(float, p.dimension, p.dimension)


def spread_adjoint(now: dl.Frame, next: dl.Frame, p: dl.Frame, pair: int, grad: dl.Frame) -> None:
    if twists.is_free(p, p.solid_body[now.contact[pair, 1]]):
        i = now.contact[pair, 0]
        total, _spread, by_place = deposit_adjoint(grad.now.dragged, now, p, i, *as_field(now, p, pair))
        grad.now.x[i] += by_place
        grad.now.drag[pair] += narrowed(total, p)


@dl.stage(adjoint=spread_adjoint, check_indices=False)
def spread(now: dl.Frame, next: dl.Frame, p: dl.Frame, pair: int) -> None:
    if twists.is_free(p, p.solid_body[now.contact[pair, 1]]):
        deposit(now.dragged, now, p, now.contact[pair, 0], *as_field(now, p, pair))
