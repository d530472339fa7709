"""Between a particle and the 3 x 3 (x 3) nodes around it, with quadratic B-spline weights w.

A node holds four numbers, which move together: a velocity or momentum, padded with zeros, and last a mass.
A particle stands for the affine field `value + slope @ arm`, where `arm` leads from it to a node, in cells.
The adjoints of both transfers are made of the same three sums as the transfers themselves.
"""

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.mpm.sparse_grid import home_of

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
    """The blocks in particle i's reach, its first node's place in the first, and its own place from that node."""
    origin, reach = home_of(now, p, i)
    place = now.x[i] * p.cells - origin
    first = ti.select(place >= 1.5, 1, 0)
    return reach, first, place - first


@func
def weights(f: Value) -> Value:
    """For a particle `f` from its first node, (node, axis); and their derivatives."""
    w = ti.Matrix.rows([0.5 * (1.5 - f) * (1.5 - f), 0.75 - (f - 1) * (f - 1), 0.5 * (f - 0.5) * (f - 0.5)])
    return w, ti.Matrix.rows([f - 1.5, 2 - 2 * f, f - 0.5])


@func
def row(reach: Value, first: Value, b: Value, c: Value) -> Value:
    """The three nodes along x that are `b` along y from the first, and `c` along z.

    `reach` has the first node of each block in reach. Choosing among those is quicker than loading one.
    """
    y, z = first[1] + b, 0
    ends = ti.select(y < 2, reach[0:2], reach[2:4])
    if ti.static(first.n == 3):
        z = first[2] + c
        ends = ti.select(z < 2, ends, ti.select(y < 2, reach[4:6], reach[6:8]))
    left, right = ends + (2 * (y & 1) + 4 * (z & 1))
    return ti.Vector([left + first[0], ti.select(first[0] == 0, left + 1, right), right + first[0]])


@func
def node_at(now: dl.Frame, block: Value, place: Value) -> Value:
    """The node that is `place`, from 0 to 3 along each axis, from a home block's first."""
    entry, within = block * 2**place.n, 0
    for axis in ti.static(range(place.n)):
        entry += (place[axis] >> 1) << axis
        within += (place[axis] & 1) << axis
    return now.reach[entry] + within


@func
def layer(table: Value, c: Value, in_2d: Value) -> Value:
    """A weight along z."""
    if ti.static(table.m == 3):
        return table[c, 2]
    else:
        return in_2d


@func
def visit(
    task: Static, source: dl.Frame, target: dl.Frame, now: dl.Frame, p: dl.Frame, i: Value, value: Value, slope: Value
) -> Value:
    """One pass over a particle's nodes, which does whichever of these `task` names.

    - "deposit": add w (value + slope @ arm) to each node of `target`.
    - "moments": the sums over `source` of w node, and of w node arm^T.
    - "gradient": the sum over `source` of node . (value + slope @ arm) times w's gradient to the place, in cells.

    Finding the nodes and loading them is most of the cost, so an adjoint does two in one pass.
    """
    reach, first, f = stencil(now, p, i)
    w, dw = weights(f)
    start = value - widened(slope @ f, 0.0)
    total, by_a, by_b, by_c = [ti.Vector.zero(float, WIDTH) for _ in ti.static(range(4))]
    by_x, by_y, by_z = 0.0, 0.0, 0.0
    for c in range(3 ** (f.n - 2)):
        for b in range(3):
            near, share = row(reach, first, b, c), w[b, 1] * layer(w, c, 1.0)
            field = start + b * column(slope, 1) + c * column(slope, f.n - 1)
            fields = [field + a * column(slope, 0) for a in ti.static(range(3))]
            if ti.static("moments" in task):
                left, middle, right = [w[a, 0] * source[near[a]] for a in ti.static(range(3))]
                along = share * (left + middle + right)
                total, by_a = total + along, by_a + share * (middle + 2 * right)
                by_b, by_c = by_b + b * along, by_c + c * along
            if ti.static("gradient" in task):
                terms = ti.Vector([source[near[a]].dot(fields[a]) for a in ti.static(range(3))])
                summed = w[:, 0].dot(terms)
                by_x += share * dw[:, 0].dot(terms)
                by_y += dw[b, 1] * layer(w, c, 1.0) * summed
                by_z += w[b, 1] * layer(dw, c, 0.0) * summed
            if ti.static("deposit" in task):
                for a in ti.static(range(3)):
                    target[near[a]] += (share * w[a, 0]) * fields[a]
    sums = [narrowed(by_a, p), narrowed(by_b, p)] + [narrowed(by_c, p)] * (f.n - 2)
    spread = ti.Matrix.cols(sums) - narrowed(total, p).outer_product(f)
    return total, spread, ti.Vector([by_x, by_y] + [by_z] * (f.n - 2))


@func
def deposit(nodes: dl.Frame, now: dl.Frame, p: dl.Frame, i: Value, value: Value, slope: Value) -> None:
    visit(("deposit",), nodes, nodes, now, p, i, value, slope)


@func
def deposit_adjoint(seeds: dl.Frame, now: dl.Frame, p: dl.Frame, i: Value, value: Value, slope: Value) -> Value:
    """From the nodes' gradients, those of the value, the slope and the particle's place."""
    total, spread, by_weights = visit(("moments", "gradient"), seeds, seeds, now, p, i, value, slope)
    return total, spread, p.cells * (by_weights - slope.transpose() @ narrowed(total, p))


@func
def moments(nodes: dl.Frame, now: dl.Frame, p: dl.Frame, i: Value) -> Value:
    nothing = ti.Matrix.zero(float, p.dimension, p.dimension)
    total, spread, _ = visit(("moments",), nodes, nodes, now, p, i, ti.Vector.zero(float, WIDTH), nothing)
    return total, spread


@func
def moments_adjoint(
    nodes: dl.Frame, seeds: dl.Frame, now: dl.Frame, p: dl.Frame, i: Value, value: Value, slope: Value
) -> Value:
    """`value` and `slope` are the gradients of the two sums. This adds to the nodes', and gives that through w."""
    _total, _spread, by_weights = visit(("deposit", "gradient"), nodes, seeds, now, p, i, value, slope)
    return by_weights
