"""The impulse of one contact with Coulomb friction."""

from difflab.language import Value, func, ti
from difflab.simulators.contact import grip


@func
def within_cone(holding: Value, needed: Value, presses: Value, give: Value, friction: Value) -> Value:
    """The impulse that makes a contact stick, if Coulomb's cone holds it, or else the one on the cone's nearer edge.

    There, tangent = lean * normal and (give[0, 0] + lean * give[0, 1]) * normal = needed. Solving for the normal and
    the tangent in turn would not converge once |lean * give[0, 1]| > give[0, 0].
    """
    normal, tangent = holding[0, :], holding[1, :]
    sticks = abs(tangent) < friction * normal
    lean = ti.select(presses & (sticks == 0), ti.select(tangent < 0, -1, 1) * grip(friction, normal, tangent), 0)
    sliding = ti.select(presses, needed, 0) / (give[0, 0] + lean * give[0, 1])
    return ti.Matrix.rows(
        [ti.select(presses & sticks, normal, sliding), ti.select(presses & sticks, tangent, lean * sliding)]
    )
