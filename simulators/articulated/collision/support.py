"""A hull's farthest vertex along a direction, and the faces and edges there, in a time that its size hardly changes.

A cube map of directions gives a vertex near the farthest, and a climb from neighbour to neighbour ends at it. A vertex
has a `spoke` for each face around it: that face, the far end of one edge, and the vertex's number as a `corner`, or -1.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.spatial import TINY

NO_FACE = 0


@func
def cell_of(slope: Value, rows: Value) -> Value:
    """Of a slope from -1 to 1. NaN gives the first."""
    place = (slope + 1) * rows / 2
    return int(ti.select(place > 0, ti.min(place, rows - 1), 0))


@func
def mapped_vertex(p: dl.Frame, g: Value, direction: Value) -> Value:
    first, rows = p.geom_map[g]
    x, y, z = direction
    axis = ti.select(abs(z) >= ti.max(abs(x), abs(y)), 2, ti.select(abs(y) >= abs(x), 1, 0))
    out, row, column = ti.select(axis == 2, ti.Vector([z, x, y]), ti.select(axis == 1, ti.Vector([y, z, x]), direction))
    side, inverse = 2 * axis + ti.select(out < 0, 1, 0), 1 / (abs(out) + TINY)
    return p.map_vertex[first + (side * rows + cell_of(row * inverse, rows)) * rows + cell_of(column * inverse, rows)]


@func
def farthest_vertex(p: dl.Frame, g: Value, direction: Value) -> Value:
    """The number and the place, at unit size, of the hull's farthest vertex along a direction in its own frame."""
    stretched = p.geom_scale[g] * direction
    best, before = mapped_vertex(p, g, stretched), -1
    height = p.vertex[best].dot(stretched)
    while best != before:
        before = best
        for k in range(p.neighbour_first[before], p.neighbour_first[before + 1]):
            own = p.vertex[p.neighbour[k]].dot(stretched)
            best, height = ti.select(own > height, p.neighbour[k], best), ti.select(own > height, own, height)
    return best, p.vertex[best]


@func
def facing_spoke(p: dl.Frame, vertex: Value, direction: Value) -> Value:
    """Of the faces at a vertex, that whose normal is nearest to a direction: it, their cosine, and its corner."""
    best, cosine, place = NO_FACE, -1.0, -1
    for spoke in range(p.spoke_first[vertex], p.spoke_first[vertex + 1]):
        own = p.face_normal[p.spoke[spoke, 0]].dot(direction)
        if (own > cosine) & (p.spoke[spoke, 0] != NO_FACE):
            best, cosine, place = p.spoke[spoke, 0], own, p.spoke[spoke, 2]
    return best, cosine, place


@func
def facing(p: dl.Frame, g: Value, direction: Value) -> Value:
    """The face at the farthest vertex whose normal is nearest to a direction in the geom's frame, and their cosine."""
    vertex, _ = farthest_vertex(p, g, direction)
    face, cosine, _ = facing_spoke(p, vertex, direction)
    return face, cosine
