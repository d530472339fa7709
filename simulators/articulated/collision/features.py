"""What a contact is made of, and its point, normal and distance as smooth functions of the geoms' poses and sizes.

Every geom is a polytope, its hull, swept by an ellipsoid, its `round`. A sphere is a point swept by a ball, a cylinder
a segment swept by a disc, and a box its corners swept by nothing. The hull has unit size, and `scale` stretches it.

A contact joins a `tip` geom to a `base` geom, and its normal points to the tip. On each it has a point of the hull, and
perhaps an edge along which that point may slide. Bookkeeping picks those. `locate` then finds the contact again from
them, in closed form or by Newton steps from the answer: one has its first derivatives, and two its second.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.spatial import (
    TINY,
    bookkeeping,
    conjugate,
    matrix,
    product,
    quotient,
    rotated,
    stage,
    stretched,
    unit,
)

# The bits of a contact's mode.
FACE = 1  # the normal is that of a face of the base
FLAT_TIP = 2  # the tip's point lies on its surface already, and is not swept
ACROSS = 4  # the base's point faces a face of the tip, which has the `flat_normal`
ALONG = 8  # the friction pyramid turns with the tip's z axis
LEFT, RIGHT = 16, 32  # the point is a third of the way round a rim from the deepest
TILTED = 64  # the contact moves onto the base's face, and takes the normal of the tip's, which is `flat_normal`
PINNED = 128  # the edges give the normal, but the tip's point does not slide
ON_BOX = 256  # `capsule_on_box.py` locates it

PARALLEL_SINE = 1e-3  # below which float32 cannot tell where two edges cross

# For a stage that finds contacts. The points and edges that it picks lie in the geoms' own frames.
collider = dl.bookkeeping(check_indices=False, check_order=False, second_order=True)
# The same, for one that searches within pairs, which differ between environments.
pair_collider = dl.bookkeeping(check_indices=False, check_order=False, second_order=True, diverges=True)
# The same, for a search that is still quicker in a CPU's lanes: by a third for a quadruped on rough ground.
ground_collider = dl.bookkeeping(check_indices=False, check_order=False, second_order=True, diverges="gpu")


@stage
def place_geom(now: dl.Frame, next: dl.Frame, p: dl.Frame, g: int) -> None:
    link = p.geom_link[g]
    now.geom_xpos[g] = now.xpos[link] + rotated(now.xquat[link], p.geom_pos[g])
    now.geom_xquat[g] = product(now.xquat[link], p.geom_quat[g])


@func
def pose(now: dl.Frame, g: Value) -> Value:
    return now.geom_xpos[g], matrix(now.geom_xquat[g])


@func
def relative_pose(now: dl.Frame, tip: Value, base: Value) -> Value:
    back = conjugate(now.geom_xquat[base])
    return matrix(product(back, now.geom_xquat[tip])), rotated(back, now.geom_xpos[tip] - now.geom_xpos[base])


@func
def precise_pose(now: dl.Frame, tip: Value, base: Value) -> Value:
    """The relative one, for work in float64."""
    axes, place = relative_pose(now, tip, base)
    return ti.cast(axes, ti.f64), ti.cast(place, ti.f64)


@func
def on_unit_ball(ellipsoid: Value, direction: Value) -> Value:
    """The point of the unit ball that the matrix `ellipsoid` takes farthest along a direction. A level disc gives x."""
    seen = ellipsoid.transpose() @ direction
    return unit(ti.select(seen.norm_sqr() > TINY, seen, ti.Vector([1.0, 0.0, 0.0])))


@func
def farthest(ellipsoid: Value, direction: Value) -> Value:
    return ellipsoid @ on_unit_ball(ellipsoid, direction)


@func
def swung(point: Value, mode: Value) -> Value:
    """A point of the unit disc, a third of the way round it if the mode says so."""
    u = point
    if mode & (LEFT | RIGHT):
        sine = ti.select(mode & LEFT, 1, -1) * 0.75**0.5
        u = ti.Vector([-u[0] / 2 - sine * u[1], sine * u[0] - u[1] / 2, 0.0])
    return u


@func
def radii(ellipsoid: Value, direction: Value, first: Value, second: Value) -> Value:
    """How the farthest point moves as the direction leans to two tangents: a symmetric matrix, as (11, 22, 12)."""
    seen, a, b = ellipsoid.transpose() @ direction, ellipsoid.transpose() @ first, ellipsoid.transpose() @ second
    along = unit(seen)
    a, b = a - along * along.dot(a), b - along * along.dot(b)
    return quotient(1.0, along.dot(seen)) * ti.Vector([a.norm_sqr(), b.norm_sqr(), a.dot(b)])


@func
def settled(
    guess: Value, apart: Value, tip_round: Value, base_round: Value, tip_edge: Value, base_edge: Value
) -> Value:
    """One Newton step toward the normal n at which two features' nearest points lie along n from each other.

    `apart` leads from the base's point to the tip's. n is at right angles to the edges, which are unit vectors or zero.
    """
    edge = ti.select(tip_edge.norm_sqr() > 0, tip_edge, base_edge)
    crossed = unit(tip_edge.cross(base_edge))
    has_edge, has_both = edge.norm_sqr() > 0, crossed.norm_sqr() > 0
    normal = unit(guess - edge * edge.dot(guess))
    normal = ti.select(has_both, ti.select(crossed.dot(guess) < 0, -crossed, crossed), normal)
    aside = ti.select(abs(normal[0]) < 0.5, ti.Vector([1.0, 0.0, 0.0]), ti.Vector([0.0, 1.0, 0.0]))
    first = ti.select(has_both, 0, unit(ti.select(has_edge, edge, aside).cross(normal)))
    second = ti.select(has_edge, 0, normal.cross(first))
    gap = apart + farthest(tip_round, -normal) - farthest(base_round, normal)
    k = radii(tip_round, normal, first, second) + radii(base_round, normal, first, second)
    k11, k22 = k[0] + gap.dot(normal), ti.select(has_edge, 1, k[1] + gap.dot(normal))
    along_first, along_second = gap.dot(first), gap.dot(second)
    step = (k22 * along_first - k[2] * along_second) * first + (k11 * along_second - k[2] * along_first) * second
    return unit(normal + quotient(1.0, k11 * k22 - k[2] * k[2]) * step)


@stage
def locate(now: dl.Frame, next: dl.Frame, p: dl.Frame, c: int) -> None:
    if (c >= p.ties) & (not now.mode[c] & ON_BOX):
        tip, base, mode = now.geoms[c, 0], now.geoms[c, 1], now.mode[c]
        x, axes = pose(now, tip)
        base_x, base_axes = pose(now, base)
        scale, base_scale = p.geom_scale[tip], p.geom_scale[base]
        on_tip = x + axes @ (scale * now.tip_point[c])
        on_base = base_x + base_axes @ (base_scale * now.base_point[c])
        edge, base_edge = unit(axes @ (scale * now.tip_edge[c])), unit(base_axes @ (base_scale * now.base_edge[c]))
        tip_round = stretched(axes, ti.select(mode & FLAT_TIP, 0, p.geom_round[tip]))
        normal = base_axes @ now.guess[c]
        if not mode & FACE:
            base_round = stretched(base_axes, p.geom_round[base])
            normal = settled(normal, on_tip - on_base, tip_round, base_round, edge, base_edge)
            again = settled(normal, on_tip - on_base, tip_round, base_round, edge, base_edge)
            normal += dl.second_order_term(again - normal)
            on_base += farthest(base_round, normal)
        on_tip += tip_round @ swung(on_unit_ball(tip_round, -normal), mode)
        side = ti.select(base_edge.norm_sqr() > 0, base_edge.cross(normal), edge)
        on_tip += ti.select(mode & PINNED, 0, edge) * quotient((on_base - on_tip).dot(side), edge.dot(side))
        distance = normal.dot(on_tip - on_base)
        if ti.static(p.has_overlaps):  # noqa: SIM102
            if mode & (ACROSS | TILTED):
                inward = -(axes @ now.flat_normal[c])
                if mode & ACROSS:
                    distance = (on_tip - on_base).dot(inward) / normal.dot(inward)
                    on_tip = on_base + distance * normal
                if mode & TILTED:
                    on_tip -= distance * (normal - normal.dot(inward) * inward)
                    normal, distance = inward, distance * normal.dot(inward)
        now.point[c], now.normal[c], now.distance[c] = on_tip - distance / 2 * normal, normal, distance
        now.heading[c] = ti.select(mode & ALONG, ti.Vector([axes[0, 2], axes[1, 2], axes[2, 2]]), 0)


@func
def claim(now: dl.Frame, pair: Value, tip: Value, base: Value, mode: Value, point: Value, guess: Value) -> Value:
    """Adds a contact, and returns its number. `guess` is its normal in the base's frame."""
    c = ti.min(now.blocks, now.pair.shape[0] - 1)  # a step that outgrows its room is run again
    now.blocks += 1
    now.pair[c], now.geoms[c], now.mode[c] = pair, ti.Vector([tip, base]), mode
    now.tip_point[c], now.guess[c] = point, guess
    return c


@bookkeeping
def open_list(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    now.blocks = p.ties


@bookkeeping
def close_list(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    now.blocks_needed = ti.max(now.blocks_needed, now.blocks)
    now.blocks = ti.min(now.blocks, now.pair.shape[0])
    for c in range(now.blocks):
        if c < p.ties:
            now.law[c] = p.tie_law[c]
            now.sides[c] = ti.Vector([p.body_dof[p.tie_bodies[c, 0]], p.body_dof[p.tie_bodies[c, 1]]])
        else:
            now.law[c] = p.pair_dimension[now.pair[c]]
            now.sides[c] = ti.Vector([p.geom_dof[now.geoms[c, 0]], p.geom_dof[now.geoms[c, 1]]])
