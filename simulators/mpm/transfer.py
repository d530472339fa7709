"""Between a particle and the 3 x 3 (x 3) nodes around it, with quadratic B-spline weights w.

A node holds four numbers, which move together: a velocity or momentum, padded with zeros, and last a mass.
A particle stands for the affine field `value + slope @ arm`, where `arm` leads from it to a node, in cells.
The adjoints of both transfers are made of the same three sums as the transfers themselves.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.mpm.sparse_grid import origin

WIDTH = 4


@func
def widened(vector: Value, last: Value) -> Value:
    return ti.Vector([vector[k] for k in ti.static(range(vector.n))] + [0.0] * (WIDTH - 1 - vector.n) + [last])


@func
def narrowed(wide: Value, p: dl.Frame) -> Value:
    return ti.Vector([wide[k] for k in ti.static(range(p.dimension))])


@func
def column(matrix: Value, axis: dl.Frame) -> Value:
    return widened(ti.Vector([matrix[k, axis] for k in ti.static(range(matrix.n))]), 0.0)


@func
def stencil(now: dl.Frame, p: dl.Frame, i: Value) -> Value:
    """Particle i's home block, its first node's place in that block, and its own place from that node."""
    block = now.home[i]
    place = now.x[i] * p.cells - origin(now, p, block)
    first = ti.select(place >= 1.5, 1, 0)
    return block, first, place - first


@func
def weights(f: Value) -> Value:
    """For a particle `f` from its first node, (node, axis); and their derivatives."""
    w = ti.Matrix.rows([0.5 * (1.5 - f) * (1.5 - f), 0.75 - (f - 1) * (f - 1), 0.5 * (f - 0.5) * (f - 0.5)])
    return w, ti.Matrix.rows([f - 1.5, 2 - 2 * f, f - 0.5])


@func
def row(now: dl.Frame, block: Value, first: Value, b: Value, c: Value) -> Value:
    """The three nodes along x that are `b` along y from the first, and `c` along z."""
    y, z = first[1] + b, 0
    if ti.static(first.n == 3):
        z = first[2] + c
    entry, within = block * 2**first.n + (y & 2) + 2 * (z & 2), 2 * (y & 1) + 4 * (z & 1)
    left, right = now.reach[entry] + within, now.reach[entry + 1] + within
    return ti.Vector([left + first[0], ti.select(first[0] == 0, left + 1, right), right + first[0]])


@func
def layer(table: Value, c: Value, in_2d: Value) -> Value:
    """A weight along z."""
    if ti.static(table.m == 3):
        return table[c, 2]
    else:
        return in_2d


@func
def at_first_node(value: Value, slope: Value, f: Value) -> Value:
    return value - widened(slope @ f, 0.0)


@func
def deposit(nodes: dl.Frame, now: dl.Frame, p: dl.Frame, i: Value, value: Value, slope: Value) -> None:
    """Add w (value + slope @ arm) to each node."""
    block, first, f = stencil(now, p, i)
    w, _ = weights(f)
    start = at_first_node(value, slope, f)
    for c in range(3 ** (f.n - 2)):
        for b in range(3):
            near, share = row(now, block, first, b, c), w[b, 1] * layer(w, c, 1.0)
            field = start + b * column(slope, 1) + c * column(slope, f.n - 1)
            for a in ti.static(range(3)):
                nodes[near[a]] += (share * w[a, 0]) * (field + a * column(slope, 0))


@func
def moments(nodes: dl.Frame, now: dl.Frame, p: dl.Frame, i: Value) -> Value:
    """The sums over nodes of w node, and of w node arm^T."""
    block, first, f = stencil(now, p, i)
    w, _ = weights(f)
    total, by_a, by_b, by_c = [ti.Vector.zero(float, WIDTH) for _ in ti.static(range(4))]
    for c in range(3 ** (f.n - 2)):
        for b in range(3):
            near, share = row(now, block, first, b, c), w[b, 1] * layer(w, c, 1.0)
            left, middle, right = [w[a, 0] * nodes[near[a]] for a in ti.static(range(3))]
            along = share * (left + middle + right)
            total, by_a = total + along, by_a + share * (middle + 2 * right)
            by_b, by_c = by_b + b * along, by_c + c * along
    sums = [narrowed(by_a, p), narrowed(by_b, p)] + [narrowed(by_c, p)] * (f.n - 2)
    return total, ti.Matrix.cols(sums) - narrowed(total, p).outer_product(f)


@func
def weight_gradient(nodes: dl.Frame, now: dl.Frame, p: dl.Frame, i: Value, value: Value, slope: Value) -> Value:
    """The sum over nodes of node . (value + slope @ arm) times the gradient of w to the particle's place, in cells."""
    block, first, f = stencil(now, p, i)
    w, dw = weights(f)
    start = at_first_node(value, slope, f)
    by_x, by_y, by_z = [ti.Vector.zero(float, WIDTH) for _ in ti.static(range(3))]
    for c in range(3 ** (f.n - 2)):
        for b in range(3):
            near = row(now, block, first, b, c)
            field = start + b * column(slope, 1) + c * column(slope, f.n - 1)
            terms = [nodes[near[a]] * (field + a * column(slope, 0)) for a in ti.static(range(3))]
            along = w[0, 0] * terms[0] + w[1, 0] * terms[1] + w[2, 0] * terms[2]
            across = dw[0, 0] * terms[0] + dw[1, 0] * terms[1] + dw[2, 0] * terms[2]
            by_x += (w[b, 1] * layer(w, c, 1.0)) * across
            by_y += (dw[b, 1] * layer(w, c, 1.0)) * along
            by_z += (w[b, 1] * layer(dw, c, 0.0)) * along
    return ti.Vector([by_x.sum(), by_y.sum()] + [by_z.sum()] * (f.n - 2))
