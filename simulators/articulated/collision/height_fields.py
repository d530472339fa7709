"""Any solid on a height field, in the field's frame.

Its `nodes` form a grid, and each cell is two triangles, split as in MuJoCo. One more ring of nodes lies at the foot of
the rim, and makes the walls. Three kinds of feature can touch a solid: a triangle, a `ridge`, which is a convex edge,
and a `peak`. So the seams of flat ground give no contact, and nothing catches on them.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.collision.culling import half_sides
from difflab.simulators.articulated.collision.faces import edge_of
from difflab.simulators.articulated.collision.features import (
    FACE,
    FLAT_TIP,
    LEFT,
    RIGHT,
    claim,
    collider,
    farthest,
    on_unit_ball,
    relative_pose,
    settled,
    swung,
)
from difflab.simulators.articulated.collision.mesh_on_plane import level_corners
from difflab.simulators.articulated.collision.quadrilateral import corner_of
from difflab.simulators.articulated.collision.support import NO_FACE, facing, farthest_vertex
from difflab.simulators.articulated.model.loading import CYLINDER
from difflab.simulators.articulated.spatial import epsilon, quotient, stretched, unit

_SAME = 1e-4  # of the solid's size, within which two contacts are one
_CREASE = 1e-5  # the sine of the least bend that counts
_LEEWAY = 0.03  # radians by which an edge or a face may lean the wrong way, so that it can rest on a plateau's rim
_DEEPER = 3  # times its depth in the ground, by which a rim may lie behind a triangle beside a ridge
_BISECTIONS, _POLISHING = 10, 6
_FLAT = 0.999  # the cosine from which a cylinder lies on its cap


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
def is_new(now: dl.Frame, p: dl.Frame, pair: Value, first: Value, point: Value) -> Value:
    """Whether the pair's contacts, which begin at `first`, lack this point of the field. If so, it is noted."""
    room, is_distinct = now.pair.shape[0], True
    for c in range(first, ti.min(now.blocks, room)):
        is_distinct &= (now.ground_point[c] - point).norm() > _SAME * p.geom_reach[p.pair_geoms[pair, 0]]
    if is_distinct:
        now.ground_point[ti.min(now.blocks, room - 1)] = point
        if p.geom_round[p.pair_geoms[pair, 0]].min() == 0:  # rounding would choose among a flat face's corners
            now.needs_float64 = 1
    return is_distinct


@func
def is_in_prism(now: dl.Frame, a: Value, b: Value, c: Value, axis: Value, point: Value) -> Value:
    """The one that sweeps a triangle along an axis. Its sides count, with room for rounding."""
    area = (b - a).cross(c - a).dot(axis)
    shares = ti.Vector(
        [(b - a).cross(point - a).dot(axis), (c - b).cross(point - b).dot(axis), (a - c).cross(point - c).dot(axis)]
    )
    return (area > 0) & (shares.min() >= -ti.sqrt(epsilon(now)) * 0.1 * area)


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
def meet_triangle(
    now: dl.Frame, p: dl.Frame, pair: Value, first: Value, axes: Value, place: Value, a: Value, b: Value, c: Value
) -> None:
    """The points that would touch the triangle's plane, if they are over it. A `core` is one without its rounding."""
    tip, field = p.pair_geoms[pair]
    normal, scale, tip_round = unit((b - a).cross(c - a)), p.geom_scale[tip], stretched(axes, p.geom_round[tip])
    down = -(axes.transpose() @ normal)
    vertex, lowest = farthest_vertex(p, tip, down)
    if normal.dot(place + axes @ (scale * lowest) + farthest(tip_round, -normal) - a) < p.pair_margin[pair]:
        vertices = p.geom_vertices[tip, 1] - p.geom_vertices[tip, 0]
        is_cylinder = p.geom_kind[tip] == CYLINDER
        corners, count = ti.Vector([0, 0, 0, 0]), ti.select(is_cylinder, 4, vertices)
        if vertices > 2:
            corners, count = level_corners(p, vertex, down)
        for k in range(count):
            corner = ti.select((vertices == 2) & (k == 1), -lowest, lowest)
            if (vertices > 2) & (k > 0):
                corner = p.corner[corner_of(corners, k)]
            mode = FACE | ti.select(is_cylinder & (k == 2), LEFT, 0) | ti.select(is_cylinder & (k == 3), RIGHT, 0)
            core = place + axes @ (scale * corner)
            point = core + tip_round @ swung(on_unit_ball(tip_round, -normal), mode)
            core = ti.select(is_cylinder, point, core)
            if normal.dot(point - a) < p.pair_margin[pair]:
                own, on_ground, touches = normal, a, is_in_prism(now, a, b, c, normal, point)
                if normal.dot(core - a) < 0:
                    up, above, is_pushed = way_out(p, field, core, normal, a)
                    if is_cylinder & ((up - normal).norm() > _CREASE):  # a rim's point follows the normal
                        touches &= is_pushed & (normal.dot(a - core) <= _DEEPER * up.dot(above - core))
                    else:
                        own, on_ground, touches = up, above, is_pushed
                        point = ti.select(is_cylinder, point, core + farthest(tip_round, -own))
                if touches and is_new(now, p, pair, first, point - own.dot(point - on_ground) * own):
                    now.base_point[claim(now, pair, tip, field, mode, corner, own)] = on_ground


@func
def lowest_point(p: dl.Frame, tip: Value, axes: Value, place: Value, normal: Value) -> Value:
    """Against a normal: the hull's vertex, and the solid's point."""
    _, vertex = farthest_vertex(p, tip, -(axes.transpose() @ normal))
    return vertex, place + axes @ (p.geom_scale[tip] * vertex) + farthest(stretched(axes, p.geom_round[tip]), -normal)


@func
def polished(guess: Value, apart: Value, tip_round: Value, tip_edge: Value, base_edge: Value) -> Value:
    """The normal of two features, and the step from the base's point to the tip's, up to a slide along their edges."""
    normal = guess
    for _ in range(_POLISHING):
        normal = settled(normal, apart, tip_round, 0 * tip_round, unit(tip_edge), unit(base_edge))
    return normal, apart + farthest(tip_round, -normal)


@func
def meet_ridge(
    now: dl.Frame,
    p: dl.Frame,
    pair: Value,
    first: Value,
    axes: Value,
    place: Value,
    start: Value,
    along: Value,
    left: Value,
    right: Value,
) -> None:
    """The normal lies between `left` and `right`, those of the ridge's triangles, where the gap is widest.

    The solid's features there are tried: its rounded end, its side, the edges of its face, and the edge across
    which the search ended.
    """
    tip, field = p.pair_geoms[pair]
    leeway = ti.select(p.geom_scale[tip].max() > 0, _LEEWAY, 0) * unit(along)
    wide_right, wide_left = unit(right - right.cross(leeway)), unit(left + left.cross(leeway))
    low, high, guess, vertex, may_touch = wide_right, wide_left, right, 0 * start, True
    low_vertex, high_vertex = vertex, vertex
    for trial in range(-2, _BISECTIONS):
        guess = ti.select(trial == -2, low, ti.select(trial == -1, high, unit(low + high)))
        vertex, point = lowest_point(p, tip, axes, place, guess)
        widens = guess.cross(along).dot(point - start) > 0  # toward the left
        may_touch = (guess.dot(point - start) < p.pair_margin[pair]) & ((trial >= 0) | (widens == (trial == -2)))
        if not may_touch:
            break
        low, high = ti.select(widens, guess, low), ti.select(widens, high, guess)
        low_vertex, high_vertex = ti.select(widens, vertex, low_vertex), ti.select(widens, high_vertex, vertex)
    if may_touch:
        scale, is_round = p.geom_scale[tip], p.geom_round[tip].max() > 0
        is_long = p.geom_vertices[tip, 1] - p.geom_vertices[tip, 0] == 2
        face, cosine = facing(p, tip, -(axes.transpose() @ guess))
        has_face = (face != NO_FACE) & ((cosine > _FLAT) | (not is_round))
        edges = ti.select(has_face, p.face_first[face + 1] - p.face_first[face] + int(not is_round), 0)
        for k in range(ti.select(has_face, 0, ti.select(is_long, -2, -1)), edges):
            corner, end = vertex, ti.select(k == -2, -vertex, vertex)
            if (k == edges - 1) & (not is_round):
                corner, end = low_vertex, high_vertex
            elif k >= 0:
                corner, end = edge_of(p, face, p.face_first[face] + k)
            tip_round, edge = stretched(axes, ti.select(k < 0, p.geom_round[tip], 0)), axes @ (scale * (end - corner))
            normal, apart = polished(guess, place + axes @ (scale * corner) - start, tip_round, edge, along)
            side = along.cross(normal)
            own_share = quotient(-apart.dot(side), edge.dot(side))
            share, distance = (apart + own_share * edge).dot(along) / along.norm_sqr(), normal.dot(apart)
            is_found = normal.cross(ti.select(k == -1, right, wide_right)).dot(along) > 0
            is_found &= (ti.select(k == -1, left, wide_left).cross(normal).dot(along) > 0) & (normal.dot(guess) > 0.9)
            is_found &= (
                (abs(share - 0.5) < 0.5 + _SAME) & (abs(own_share - 0.5) <= 0.5) & (distance < p.pair_margin[pair])
            )
            is_found &= ti.select(
                k == -1,
                (axes.transpose() @ normal).dot(scale * corner) <= 0,
                unit(edge).cross(unit(along)).norm() > 1e-3,
            )
            aside = apart + own_share * edge - share * along - distance * normal  # zero if Newton's method has ended
            is_found &= aside.norm() < _SAME * p.geom_reach[tip]
            if is_found and is_new(now, p, pair, first, start + share * along):
                c = claim(now, pair, tip, field, ti.select(k < 0, 0, FLAT_TIP), corner, normal)
                now.tip_edge[c], now.base_point[c], now.base_edge[c] = end - corner, start, along


@func
def meet_peak(now: dl.Frame, p: dl.Frame, pair: Value, first: Value, axes: Value, place: Value, index: Value) -> None:
    """A node pushes on the solid's nearest face, or on its rounded part, if no neighbour lies farther that way."""
    tip, field = p.pair_geoms[pair]
    peak, scale, margin = node(p, field, index), p.geom_scale[tip], p.pair_margin[pair]
    inside = axes.transpose() @ (peak - place)
    if (abs(inside - p.geom_middle[tip]) - half_sides(p, tip)).max() < margin:
        nearest, distance, normal = NO_FACE, -1e30, 0 * peak
        for face in range(p.geom_faces[tip, 0], p.geom_faces[tip, 1]):
            own = p.face_normal[face].dot(inside - scale * p.corner[p.face_first[face]])
            if own > distance:
                nearest, distance, normal = face, own, -(axes @ p.face_normal[face])
        radii, along = p.geom_round[tip], quotient(inside[2], scale[2])
        is_beside = (scale[2] > 0) & ((abs(along) < 1) | (radii[2] == 0))
        corner, edge = (
            ti.Vector([0.0, 0.0, ti.math.clamp(along, -1, 1)]),
            ti.Vector([0.0, 0.0, ti.select(is_beside, 1.0, 0.0)]),
        )
        if radii.max() > 0:
            outward = (inside - scale * corner) * ti.Vector([quotient(1.0, radii[k] ** 2) for k in ti.static(range(3))])
            apart = place + axes @ (scale * corner) - peak
            own_normal, gap = polished(-(axes @ unit(outward)), apart, stretched(axes, radii), axes @ edge, 0 * edge)
            if (own_normal.dot(gap) > distance) & (own_normal.norm_sqr() > 0.5):
                nearest, distance, normal = NO_FACE, own_normal.dot(gap), own_normal
        is_peak = (distance < margin) & (normal.norm_sqr() > 0.5)
        for k in range(3):
            rise = normal.dot(unit(node(p, field, index + neighbour_step(k)) - peak))
            opposite = normal.dot(unit(node(p, field, index - neighbour_step(k)) - peak))
            is_peak &= (rise + opposite < -_CREASE) & (
                ti.max(rise, opposite) < ti.select(nearest == NO_FACE, 0, _LEEWAY)
            )
        if is_peak and is_new(now, p, pair, first, peak):
            if nearest == NO_FACE:
                c = claim(now, pair, tip, field, 0, corner, normal)
                now.tip_edge[c], now.base_point[c] = edge, peak
            else:
                c = claim(now, pair, field, tip, FACE, peak, p.face_normal[nearest])
                now.base_point[c] = p.corner[p.face_first[nearest]]


@collider
def meet_height_field(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """Each node has the two triangles of its cell, and the three edges that lead into it."""
    pair, first = p.first + k, now.blocks
    tip, field = p.pair_geoms[pair]
    axes, place = relative_pose(now, tip, field)
    size, middle = p.geom_grid_size[field], place + axes @ p.geom_middle[tip]
    half = abs(axes) @ (p.geom_scale[tip] * p.geom_extent[tip]) + p.geom_round[tip].max() + p.pair_margin[pair]
    low, high = middle - half, middle + half
    if (low < ti.Vector([size[0], size[1], p.geom_top[field]])).all() & (
        -high < ti.Vector([size[0], size[1], size[3]])
    ).all():
        begin, end = cell_at(p, field, low), cell_at(p, field, high) + 1
        for row in range(begin[1], end[1]):
            for column in range(begin[0], end[0]):
                index = ti.Vector([column, row])
                here = node(p, field, index)
                heights = [node(p, field, index + neighbour_step(own))[2] for own in ti.static(range(3))]
                if ti.max(here[2], ti.Vector(heights).max()) > low[2]:
                    for own in range(3):
                        before, there, after = [
                            node(p, field, index + neighbour_step(own + by)) for by in ti.static((-1, 0, 1))
                        ]
                        along = there - here
                        left, right = unit(along.cross(after - here)), unit((before - here).cross(along))
                        if (own < 2) & (left.norm_sqr() > 0):
                            meet_triangle(now, p, pair, first, axes, place, here, there, after)
                        if left.cross(right).dot(unit(along)) > _CREASE:
                            meet_ridge(now, p, pair, first, axes, place, here, along, left, right)
                    meet_peak(now, p, pair, first, axes, place, index)
