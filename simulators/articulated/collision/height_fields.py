"""Any solid on a height field, in the field's frame.

Three kinds of feature of `terrain.py` can touch a solid: a triangle, a `ridge`, which is a convex edge, and a `peak`.
So the seams of flat ground give no contact, and nothing catches on them.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.collision.culling import half_sides
from difflab.simulators.articulated.collision.faces import edge_of
from difflab.simulators.articulated.collision.features import (
    FACE,
    FLAT_TIP,
    LEFT,
    PARALLEL_SINE,
    RIGHT,
    claim,
    farthest,
    ground_collider,
    on_unit_ball,
    relative_pose,
    settled,
    swung,
)
from difflab.simulators.articulated.collision.mesh_on_plane import level_corners
from difflab.simulators.articulated.collision.primitives import z_axis
from difflab.simulators.articulated.collision.quadrilateral import corner_of
from difflab.simulators.articulated.collision.support import NO_FACE, facing, farthest_vertex
from difflab.simulators.articulated.collision.terrain import (
    burial_of,
    cell_at,
    neighbour_step,
    node,
    way_out,
    way_out_aside,
)
from difflab.simulators.articulated.model.loading import CYLINDER
from difflab.simulators.articulated.spatial import basis, epsilon, quotient, stretched, unit

_SAME = 1e-4  # of the solid's size, within which two contacts are one
_CREASE = 1e-5  # the sine of the least bend that counts
_LEEWAY = 0.03  # radians by which an edge or a face may lean the wrong way, so that it can rest on a plateau's rim
_DEEPER = 3  # times the shortest way out, which bounds the depth of a contact that takes another
_ARCS = 4  # into which the search along a ridge's normals is split, for a solid with sharp edges
_BURIED = 1.5  # times the rise that would free an edge, which bounds the depth of its contact
_RIM_CHORD = 0.5  # of a cylinder's radius: the length over which its rim counts as a straight edge
_SIDE_SLACK = 0.05  # of that radius, by which its side may lie deeper than the line of contact does
_BISECTIONS, _POLISHING = 10, 6
_FLAT = 0.999  # the cosine from which a cylinder lies on its cap


@func
def is_sharp(p: dl.Frame, g: Value) -> Value:
    """A box, a mesh or a cylinder."""
    return p.geom_round[g].min() == 0


@func
def is_new(now: dl.Frame, p: dl.Frame, pair: Value, first: Value, point: Value) -> Value:
    """Whether the pair's contacts, which begin at `first`, lack this point of the field. If so, it is noted."""
    room, is_distinct = now.pair.shape[0], True
    for c in range(first, ti.min(now.blocks, room)):
        is_distinct &= (now.ground_point[c] - point).norm() > _SAME * p.geom_reach[p.pair_geoms[pair, 0]]
    if is_distinct:
        now.ground_point[ti.min(now.blocks, room - 1)] = point
        if is_sharp(p, p.pair_geoms[pair, 0]):  # rounding would choose among a flat face's corners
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
def rim_chord(p: dl.Frame, cylinder: Value, axes: Value, outward: Value) -> Value:
    """The straight edge that stands for its rim on one side."""
    return _RIM_CHORD * p.geom_round[cylinder, 0] * unit(axes[:, 2].cross(outward))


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
                        chord = rim_chord(p, tip, axes, point - place)
                        burial = burial_of(p, field, point - chord / 2, chord, point)
                        deepest = ti.min(_BURIED, _DEEPER * normal[2]) * burial
                        deepest = ti.max(deepest, ti.select(is_pushed, _DEEPER * up.dot(above - point), 0))
                        touches &= normal.dot(a - point) <= deepest
                    else:
                        own, on_ground, touches = up, above, is_pushed
                        point = ti.select(is_cylinder, point, core + farthest(tip_round, -own))
                foot = point - own.dot(point - on_ground) * own
                if touches & is_sharp(p, tip):
                    aside, on_aside = way_out_aside(p, field, point, own, on_ground)
                    if is_cylinder:  # a far nearer triangle has a point of its own on the rim
                        touches = own.dot(on_ground - point) <= _DEEPER * aside.dot(on_aside - point)
                        touches |= own.dot(on_ground - point) <= 0
                    else:
                        own, on_ground = aside, on_aside
                if touches and is_new(now, p, pair, first, foot):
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
def is_between(normal: Value, along: Value, left: Value, right: Value) -> Value:
    return (normal.cross(right).dot(along) > 0) & (left.cross(normal).dot(along) > 0)


@func
def gap_to_ridge(p: dl.Frame, tip: Value, axes: Value, place: Value, ridge: Value, normal: Value) -> Value:
    """From its line to the solid, along a normal; whether that widens toward the left; and the hull's lowest vertex."""
    vertex, point = lowest_point(p, tip, axes, place, normal)
    apart = point - ridge[0, :]
    return normal.dot(apart), normal.cross(ridge[1, :]).dot(apart) > 0, vertex


@func
def is_buried(p: dl.Frame, field: Value, ridge: Value, share: Value, start: Value, edge: Value, depth: Value) -> Value:
    """Whether an edge that crosses a ridge, at a share of its length, is about that deep in the ground.

    Behind a steep ridge it may be in the air. Near the end of one it may have a far shorter way out past that end.
    """
    crossing = ridge[0, :] + share * ridge[1, :]
    shift = ti.select(share < 0.5, -depth, depth) / _DEEPER * unit(ridge[1, :])
    is_deep = depth < _BURIED * burial_of(p, field, start, edge, crossing)
    return is_deep & (burial_of(p, field, start + shift, edge, crossing) > 0)


@func
def cross_ridge(
    now: dl.Frame,
    p: dl.Frame,
    pair: Value,
    first: Value,
    axes: Value,
    place: Value,
    ridge: Value,
    arc: Value,
    guess: Value,
    vertices: Value,
    least: Value,
) -> None:
    """Tries the solid's features that are lowest along a guess of the normal.

    Those are its rounded end, its side, the edges of its face, and the edge between two `vertices`. An edge that
    cuts a peak may pass the ridges there beyond their ends, by up to half its depth: the `overshoot`. No
    distance below the `least` counts.
    """
    tip, field = p.pair_geoms[pair]
    start, along, vertex = ridge[0, :], ridge[1, :], vertices[0, :]
    scale, is_round = p.geom_scale[tip], p.geom_round[tip].max() > 0
    is_long = p.geom_vertices[tip, 1] - p.geom_vertices[tip, 0] == 2
    face, cosine = facing(p, tip, -(axes.transpose() @ guess))
    has_face = (face != NO_FACE) & ((cosine > _FLAT) | (not is_round))
    edges = ti.select(has_face, p.face_first[face + 1] - p.face_first[face] + int(not is_round), 0)
    for k in range(ti.select(has_face, 0, ti.select(is_long, -2, -1)), edges):
        is_side, is_end = k == -2, k == -1
        corner, end = vertex, ti.select(is_end, vertex, -vertex)
        if (k == edges - 1) & (not is_round):
            end = vertices[1, :]
        elif k >= 0:
            corner, end = edge_of(p, face, p.face_first[face] + k)
        tip_round, edge = stretched(axes, ti.select(k < 0, p.geom_round[tip], 0)), axes @ (scale * (end - corner))
        normal, apart = polished(guess, place + axes @ (scale * corner) - start, tip_round, edge, along)
        side = along.cross(normal)
        own_share = quotient(-apart.dot(side), edge.dot(side))
        share, distance = (apart + own_share * edge).dot(along) / along.norm_sqr(), normal.dot(apart)
        left, right = ti.select(is_end, ridge[2, :], arc[0, :]), ti.select(is_end, ridge[3, :], arc[1, :])
        is_found = is_between(normal, along, left, right) & (normal.dot(guess) > 0.9) & (distance < p.pair_margin[pair])
        overshoot = ti.select(is_sharp(p, tip), ti.max(-distance, 0) / 2, 0) / along.norm()
        is_found &= (abs(share - 0.5) < 0.5 + _SAME + overshoot) & (abs(own_share - 0.5) <= 0.5) & (distance > least)
        is_lower_end = (axes.transpose() @ normal).dot(scale * corner) <= 0
        is_found &= ti.select(is_end, is_lower_end, unit(edge).cross(unit(along)).norm() > PARALLEL_SINE)
        aside = apart + own_share * edge - share * along - distance * normal  # zero if Newton's method has ended
        is_found &= aside.norm() < _SAME * p.geom_reach[tip]
        slack = ti.select(is_side, _SIDE_SLACK * p.geom_round[tip, 0], _SAME * p.geom_reach[tip])
        if is_found & is_sharp(p, tip) & (distance < -slack):
            chord = ti.select(is_end, rim_chord(p, tip, axes, normal), 0)
            is_found = is_buried(p, field, ridge, share, start + apart - chord / 2, edge + chord, -distance - slack)
        if is_found and is_new(now, p, pair, first, start + share * along):
            c = claim(now, pair, tip, field, ti.select(k < 0, 0, FLAT_TIP), corner, normal)
            now.tip_edge[c], now.base_point[c], now.base_edge[c] = end - corner, start, along


@func
def meet_ridge(now: dl.Frame, p: dl.Frame, pair: Value, first: Value, axes: Value, place: Value, ridge: Value) -> None:
    """The rows of a `ridge` are its start, the step to its end, and the normals of its left and right triangles.

    A contact's normal lies in the `arc` between those, where the gap is at its widest. A solid with sharp edges may
    have several such places, of which the best is taken.
    """
    tip, margin = p.pair_geoms[pair, 0], p.pair_margin[pair]
    leeway = ti.select(p.geom_scale[tip].max() > 0, _LEEWAY, 0) * unit(ridge[1, :])
    left, right = unit(ridge[2, :] + ridge[2, :].cross(leeway)), unit(ridge[3, :] - ridge[3, :].cross(leeway))
    parts = ti.select(is_sharp(p, tip), _ARCS, 1)
    before, vertex_before, did_widen = right, 0 * right, False
    widest, best_gap, best, vertices = -1e30, -1e30, right, ti.Matrix.zero(float, 2, 3)
    for part in range(parts + 1):
        after = unit((parts - part) * right + part * left)
        gap, widens, vertex_after = gap_to_ridge(p, tip, axes, place, ridge, after)
        widest = ti.max(widest, gap)
        if did_widen & (not widens):
            low, high, low_vertex, high_vertex, guess = before, after, vertex_before, vertex_after, after
            for _ in range(_BISECTIONS):
                if not widest < margin:
                    break
                guess = unit(low + high)
                gap, is_low, vertex = gap_to_ridge(p, tip, axes, place, ridge, guess)
                low, high, widest = ti.select(is_low, guess, low), ti.select(is_low, high, guess), ti.max(widest, gap)
                low_vertex, high_vertex = ti.select(is_low, vertex, low_vertex), ti.select(is_low, high_vertex, vertex)
            if gap > best_gap:
                best_gap, best, vertices = gap, guess, ti.Matrix.rows([low_vertex, high_vertex])
        if not widest < margin:
            break
        before, vertex_before, did_widen = after, vertex_after, widens
    if (widest < margin) & (best_gap > -1e30):
        least = _DEEPER * ti.min(widest, 0) - _SAME * p.geom_reach[tip]
        cross_ridge(now, p, pair, first, axes, place, ridge, ti.Matrix.rows([left, right]), best, vertices, least)


@func
def bends_at(p: dl.Frame, field: Value, index: Value, normal: Value) -> Value:
    """Seen along a normal: how far each line of the grid bends up at a node, and how steeply any neighbour rises."""
    here, bends, steepest = node(p, field, index), 0 * normal, -1.0
    for k in range(3):
        rise = normal.dot(unit(node(p, field, index + neighbour_step(k)) - here))
        opposite = normal.dot(unit(node(p, field, index - neighbour_step(k)) - here))
        bends, steepest = bends + (rise + opposite) * basis(k), ti.max(steepest, rise, opposite)
    return bends, steepest


@func
def gap_at_peak(distance: Value, normal: Value, is_vertical: Value) -> Value:
    """To a plane of the solid: its distance, or else the way straight down to it."""
    return ti.select(is_vertical, ti.select(normal[2] > 0, distance / normal[2], -1e30), distance)


@func
def meet_peak(now: dl.Frame, p: dl.Frame, pair: Value, first: Value, axes: Value, place: Value, index: Value) -> None:
    """A node pushes on the solid's nearest face, or on its rounded part, if no neighbour lies farther that way.

    Failing that, a peak or a saddle within a sharp solid pushes on what is straight below it, unless that is far.
    """
    tip, field = p.pair_geoms[pair]
    peak, scale, margin = node(p, field, index), p.geom_scale[tip], p.pair_margin[pair]
    inside = axes.transpose() @ (peak - place)
    if (abs(inside - p.geom_middle[tip]) - half_sides(p, tip)).max() < margin:
        radii, along = p.geom_round[tip], quotient(inside[2], scale[2])
        is_beside = (scale[2] > 0) & ((abs(along) < 1) | (radii[2] == 0))
        corner, edge = z_axis(ti.math.clamp(along, -1, 1)), z_axis(ti.select(is_beside, 1.0, 0.0))
        round_distance, round_normal = -1e30, 0 * peak
        if radii.max() > 0:
            outward = (inside - scale * corner) * ti.Vector([quotient(1.0, radii[k] ** 2) for k in ti.static(range(3))])
            apart = place + axes @ (scale * corner) - peak
            round_normal, gap = polished(-(axes @ unit(outward)), apart, stretched(axes, radii), axes @ edge, 0 * edge)
            round_distance = ti.select(round_normal.norm_sqr() > 0.5, round_normal.dot(gap), -1e30)
        is_found, nearest = False, 0.0
        for attempt in range(ti.select(is_sharp(p, tip), 2, 1)):
            chosen, distance, normal = NO_FACE, round_distance, round_normal
            widest = gap_at_peak(distance, normal, attempt == 1)
            for face in range(p.geom_faces[tip, 0], p.geom_faces[tip, 1]):
                own = p.face_normal[face].dot(inside - scale * p.corner[p.face_first[face]])
                inward = -(axes @ p.face_normal[face])
                if gap_at_peak(own, inward, attempt == 1) > widest:
                    chosen, distance, normal, widest = face, own, inward, gap_at_peak(own, inward, attempt == 1)
            bends, steepest = bends_at(p, field, index, normal)
            if attempt == 0:
                is_peak = (bends.max() < -_CREASE) & (steepest < ti.select(chosen == NO_FACE, 0, _LEEWAY))
                is_found, nearest = is_peak & (distance < margin) & (normal.norm_sqr() > 0.5), distance
            else:
                is_found = (bends.min() < -_CREASE) & (abs(bends).min() > _CREASE) & (distance > _DEEPER * nearest)
            if is_found and is_new(now, p, pair, first, peak):
                if chosen == NO_FACE:
                    c = claim(now, pair, tip, field, 0, corner, normal)
                    now.tip_edge[c], now.base_point[c] = edge, peak
                else:
                    c = claim(now, pair, field, tip, FACE, peak, p.face_normal[chosen])
                    now.base_point[c] = p.corner[p.face_first[chosen]]
            if is_found | (distance >= 0):
                break


@ground_collider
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
                            meet_ridge(now, p, pair, first, axes, place, ti.Matrix.rows([here, along, left, right]))
                    meet_peak(now, p, pair, first, axes, place, index)
