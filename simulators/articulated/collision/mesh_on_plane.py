"""A mesh on a plane, with MuJoCo's contacts: the lowest vertex, and up to three more of the most level face there."""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.collision.features import FACE, claim, collider
from difflab.simulators.articulated.collision.primitives import over_plane, z_axis
from difflab.simulators.articulated.collision.support import facing_spoke, farthest_vertex


@func
def ring_corner(p: dl.Frame, face: Value, anchor: Value, steps: Value) -> Value:
    """The face's corner that is some steps round from a place in its ring."""
    first = p.ring_first[face]
    return p.vertex[p.ring[first + (anchor - first + steps) % (p.ring_first[face + 1] - first)]]


@func
def quadrilateral_area(p: dl.Frame, face: Value, anchor: Value, steps: Value) -> Value:
    """Doubled. It is taken in float64, where rounding does not choose among the equal ones of a regular polygon."""
    a, b, c, d = [
        ti.cast(ring_corner(p, face, anchor, own), ti.f64) for own in ti.static((0, steps[0], steps[1], steps[2]))
    ]
    return (a - c).cross(b - d).norm()


@func
def widen_quadrilateral(p: dl.Frame, face: Value, anchor: Value) -> Value:
    """The steps from the anchor to three other corners.

    Each moves on while that adds area. After every move of the last, the second and then the first catch up.
    """
    steps, moving, area = ti.Vector([1, 2, 3]), 2, ti.cast(-1, ti.f64)
    trial = steps
    while True:
        own = quadrilateral_area(p, face, anchor, trial)
        if own > area:
            moving = ti.select((moving == 2) & (area >= 0), 1, moving)
            steps, area = trial, own
        elif moving == 2:
            break
        else:
            moving = ti.select(moving == 1, 0, 2)
        trial = steps + ti.Vector([ti.select(moving == k, 1, 0) for k in ti.static(range(3))])
    return steps


@collider
def stand_mesh(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    pair = p.first + k
    tip, base = p.pair_geoms[pair]
    height, up = over_plane(now, p, pair)
    if height + up.dot(p.geom_middle[tip]) < abs(up).dot(p.geom_extent[tip]):
        vertex, lowest = farthest_vertex(p, tip, -up)
        if height + up.dot(lowest) < 0:
            claim(now, pair, tip, base, FACE, lowest, z_axis(1.0))
            face, _, anchor = facing_spoke(p, vertex, -up)
            corners, steps = ti.select(anchor < 0, 1, p.ring_first[face + 1] - p.ring_first[face]), ti.Vector([1, 2, 3])
            if corners > 4:
                steps = widen_quadrilateral(p, face, anchor)
            for other in range(ti.min(corners, 4) - 1):
                corner = ring_corner(
                    p, face, anchor, ti.select(other == 0, steps[0], ti.select(other == 1, steps[1], steps[2]))
                )
                if (height + up.dot(corner) < 0) & (up.dot(corner) <= 0):
                    claim(now, pair, tip, base, FACE, corner, z_axis(1.0))
