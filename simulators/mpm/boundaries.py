"""The floor and the walls, which lie on the grid's nodes and act on their velocity."""

import difflab as dl
from difflab.language import Value, func, ti

FLOOR = 2  # its height in cells. The walls and the ceiling are the sides of the box.


@func
def slide(velocity: Value, normal: Value, friction: Value) -> Value:
    """Take away the speed into a surface, and by Coulomb's law up to `friction` times as much along it."""
    into = ti.min(velocity.dot(normal), 0)
    along = velocity - into * normal
    speed, loss = dl.norm(along), -friction * into
    # Without friction, what meets a wall head-on is still free to slide.
    kept = ti.select(speed >= loss, 1 - loss / ti.select(speed > 0, speed, 1), 0)
    return ti.select(velocity.dot(normal) < 0, kept * along, velocity)


@func
def inward(place: Value, p: dl.Frame) -> Value:
    """For each axis, 1 or -1 if this node is in a wall, and otherwise 0."""
    lowest = FLOOR * ti.Vector.unit(p.dimension, 1, int)
    return ti.select(place <= lowest, 1, ti.select(place >= p.cells, -1, 0))


@func
def against_walls(velocity: Value, sides: Value, p: dl.Frame) -> Value:
    result = velocity
    for axis in ti.static(range(p.dimension)):
        friction = ti.select((axis == 1) & (sides[axis] == 1), p.friction, p.wall_friction)
        result = slide(result, sides[axis] * ti.Vector.unit(p.dimension, axis, float), friction)
    return result


@func
def lowest_place(before: Value, p: dl.Frame) -> Value:
    """The lower corner of where a particle may go from `before`. One that began in the floor may stay as deep."""
    return ti.min(before[1], FLOOR / p.cells) * ti.Vector.unit(p.dimension, 1, float)


@func
def confined(x: Value, before: Value, p: dl.Frame) -> Value:
    """The nodes alone would let a particle creep half a cell into a wall."""
    return ti.min(ti.max(lowest_place(before, p), x), 1)
