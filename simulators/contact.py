"""What every contact shares: flight on a parabola, its time of impact, restitution and Coulomb friction.

Inside a step a body flies with constant acceleration, and an impact takes its normal and its speed at the moment
that the gap closes. That moment depends on the state, and its derivative is what makes the gradient the true one
(Zhong et al., github.com/DesmondZhong/diff_sim_grads, compare simulators on this).

`gap`, `speed` and `pull` are a distance along a contact's normal and its first two derivatives.
"""

from torch import Tensor

import difflab as dl
from difflab.language import Value, func, ti

REWIND = 0.25  # of a step: an overlap younger than this is an impact that fell on the step's boundary
STILL = 1e-4  # of the normal impulse: a slip that so little friction would stop is noise, with no direction
FAR = 1e12  # stands for infinity, whose product with zero would be NaN


@func
def fly(x: Value, v: Value, acceleration: Value, t: Value) -> Value:
    return x + t * (v + t / 2 * acceleration), v + t * acceleration


@func
def time_of_impact(gap: Value, speed: Value, pull: Value, never: Value) -> Value:
    """When the parabola first comes down through zero. Negative for an overlap that is still closing."""
    squared = speed * speed - 2 * pull * gap
    landing = ti.sqrt(ti.max(squared, 1e-30))
    is_closing = speed < 0
    # Of the two forms of the root, the one that does not cancel.
    t = ti.select(is_closing, 2 * gap, speed + landing) / ti.select(
        is_closing, landing - speed, ti.select(pull < 0, -pull, 1)
    )
    return ti.select((squared >= 0) & (is_closing | (pull < 0)), t, never)


@func
def rebounds(speed: Value, pull: Value, restitution: Value, dt: Value) -> Value:
    """A contact rests instead if it would part more slowly than the forces on it add in one step."""
    return -restitution * speed >= -pull * dt  # a tie bounces, so that restitution has its slope at zero


@func
def direction(vector: Value) -> Value:
    """A unit vector and the length; zero and zero for the zero vector."""
    length = dl.norm(vector)
    return vector / ti.select(length > 0, length, 1), length


@func
def limited(value: Value, bound: Value) -> Value:
    """`value` within `-bound..bound`. A bound of zero wins, so that no friction means no sticking."""
    return ti.select(value >= bound, bound, ti.select(value <= -bound, -bound, value))


@func
def grip(friction: Value, normal: Value, slip: Value) -> Value:
    """The coefficient of friction at a contact, where `slip` is the tangential impulse that would stop its sliding.

    The first trace of friction changes nothing for a contact that is still, so its slope at zero is zero there.
    """
    return ti.select((friction > 0) | (abs(slip) > STILL * normal), friction, 0)


def finite(value: Tensor) -> Tensor:
    return value.clamp(-FAR, FAR)


FRICTION = dl.Allowed(least=0, finite=False)


def surface(has_ground: bool) -> dict[str, dl.Allowed]:
    """The parameters of what a body lands on."""
    return {"restitution": dl.Allowed(least=0, most=1), "friction": FRICTION} | (
        {"ground": dl.Allowed()} if has_ground else {}
    )
