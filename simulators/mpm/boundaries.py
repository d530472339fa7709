"""The floor, the walls and obstacles, which act on the velocity of the grid's nodes."""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.contact import direction
from difflab.simulators.mpm.sparse_grid import place_of

FLOOR = 2  # its height in cells. The walls and the ceiling are the sides of the box.
BOX, SPHERE, HALF_SPACE = range(3)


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
def depth_and_normal(kind: Value, a: Value, b: Value, x: Value) -> Value:
    """Of a box from `a` to `b`, a sphere at `a` of radius `b[0]`, or the half-space behind `a` with normal `b`."""
    depth, normal = (a - x).dot(b), b
    if kind == SPHERE:
        outward, distance = direction(x - a)
        depth, normal = b[0] - distance, outward
    elif kind == BOX:
        to_face = ti.min(x - a, b - x)
        outward, _ = direction(ti.select(to_face <= to_face.min() + 1e-6, ti.select(x - a < b - x, -1.0, 1.0), 0))
        depth, normal = to_face.min(), outward
    return depth, normal


@dl.bookkeeping(check_indices=False)
def find_obstacle(now: dl.Frame, next: dl.Frame, p: dl.Frame, node: int) -> None:
    """The normal of the obstacle that this node is deepest in. It stays zero outside them all."""
    x, deepest = place_of(now, p, node) / p.cells, -1e-6  # a node on a surface is inside, however it rounds
    for k in range(p.obstacle_kinds.shape[0]):
        depth, normal = depth_and_normal(p.obstacle_kinds[k], p.obstacle_shapes[k, 0], p.obstacle_shapes[k, 1], x)
        if depth > deepest:
            deepest, now.normal[node] = depth, normal
            now.obstacle[node] = k + 1
