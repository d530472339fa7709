"""The shape of a height field, in its own frame.

Its `nodes` form a grid, and each cell is two triangles, split as in MuJoCo. One more ring of nodes lies at the foot of
the rim, and makes the walls.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.spatial import quotient, unit

_ON_RIM = 1e-5  # of the field's size, within which a point is over its rim


@func
def node(p: dl.Frame, field: Value, index: Value) -> Value:
    """Of a column and a row."""
    first, columns, rows = p.geom_grid[field]
    size, last = p.geom_grid_size[field], ti.Vector([columns - 1, rows - 1])
    own = ti.max(ti.min(index, last), 0)
    height = ti.select((own == index).all(), size[2] * p.elevation[first + own[1] * columns + own[0]], -size[3])
    return ti.Vector([size[0] * (2 * own[0] / float(last[0]) - 1), size[1] * (2 * own[1] / float(last[1]) - 1), height])


@func
def neighbour_step(k: Value) -> Value:
    """To each of a node's six neighbours, anticlockwise from the next column."""
    own = (k + 6) % 6
    sign = ti.select(own < 3, 1, -1)
    return sign * ti.Vector([ti.select(own % 3 == 2, 0, 1), ti.select(own % 3 == 0, 0, 1)])


@func
def cell_at(p: dl.Frame, field: Value, point: Value) -> Value:
    """The column and the row of its first node. Beyond the rim, or for NaN, that of a wall."""
    last = ti.Vector([p.geom_grid[field, 1] - 1, p.geom_grid[field, 2] - 1])
    size = p.geom_grid_size[field]
    place = (ti.Vector([point[0] / size[0], point[1] / size[1]]) + 1) / 2 * last
    return int(ti.floor(ti.select(place > -1, ti.min(place, last), -1)))


@func
def ground_above(p: dl.Frame, field: Value, point: Value) -> Value:
    """The normal and a node of the triangle that is right above or below a point."""
    index = cell_at(p, field, point)
    here, across = node(p, field, index), node(p, field, index + 1)
    is_lower = (across - here).cross(point - here)[2] < 0
    normal = (across - here).cross(node(p, field, index + neighbour_step(ti.select(is_lower, 0, 2))) - here)
    return unit(ti.select(is_lower, -normal, normal)), here


@func
def way_out(p: dl.Frame, field: Value, point: Value, normal: Value, a: Value) -> Value:
    """For a point behind a triangle: the normal and a node of the triangle that pushes it out, and whether one does.

    That is the one right above it, or else the given one if that is a nearer wall.
    """
    size = p.geom_grid_size[field]
    up, above = ground_above(p, field, point)
    to_wall, depth = ti.min(size[0] - abs(point[0]), size[1] - abs(point[1])), quotient(up.dot(above - point), up[2])
    is_inside, is_upward = (depth > 0) & (to_wall > 0) & (point[2] > -size[3]), depth <= to_wall
    is_by_wall = (normal[2] == 0) & (normal.dot(a - point) < 1.001 * to_wall)
    return ti.select(is_upward, up, normal), ti.select(is_upward, above, a), is_inside & (is_upward | is_by_wall)


@func
def depth_under_surface(p: dl.Frame, field: Value, point: Value) -> Value:
    """Measured straight up. It is negative in the air, and zero beyond the rim."""
    half = ti.Vector([p.geom_grid_size[field, 0], p.geom_grid_size[field, 1], 1e30])
    inner = ti.math.clamp(point, -(1 - _ON_RIM) * half, (1 - _ON_RIM) * half)
    up, above = ground_above(p, field, inner)
    return ti.select((abs(point) <= (1 + _ON_RIM) * half).all(), quotient(up.dot(above - point), up[2]), 0)


@func
def spacing_of(p: dl.Frame, field: Value) -> Value:
    _, columns, rows = p.geom_grid[field]
    return 2 * ti.Vector([p.geom_grid_size[field, 0] / (columns - 1), p.geom_grid_size[field, 1] / (rows - 1)])


@func
def way_out_aside(p: dl.Frame, field: Value, point: Value, normal: Value, a: Value) -> Value:
    """The normal and a node of a given triangle, or else of one in a next cell that is far nearer, as a cliff is."""
    best, on_best, least = normal, a, normal.dot(a - point) / 2
    for k in range(ti.select(least > 0, 6, 0)):
        own, on_own = ground_above(p, field, point + ti.Vector([*(spacing_of(p, field) * neighbour_step(k)), 0.0]))
        depth = own.dot(on_own - point)
        if 0 < depth < least and depth_under_surface(p, field, point + 1.01 * depth * own) < 0:
            best, on_best, least = own, on_own, depth
    return best, on_best


@func
def burial_of(p: dl.Frame, field: Value, start: Value, edge: Value, near: Value) -> Value:
    """How far a segment must rise to clear the ground `near` a point.

    It is deepest at an end, or under one of the three lines of the grid that pass through the nearest node.
    """
    spacing = spacing_of(p, field)
    nearest, depth = node(p, field, cell_at(p, field, near + ti.Vector([*spacing, 0.0]) / 2)), 0.0
    for k in range(5):
        line = spacing * neighbour_step(k)
        across = ti.Vector([-line[1], line[0], 0.0])
        share = ti.select(k < 3, quotient(across.dot(nearest - start), across.dot(edge)), k - 3)
        depth = ti.max(depth, depth_under_surface(p, field, start + ti.math.clamp(share, 0, 1) * edge))
    return depth
