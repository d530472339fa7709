"""Narrows the pairs of convex geoms down to those that touch, by ever dearer tests.

A `cluster` is a few geoms with consecutive numbers, and a `tile` the run of pairs between two clusters. The tests leave
a list in `near`. Tiles grow with the square of the geoms, so a crowd of free bodies starts from `dl.Neighbours`.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.collision.features import collider, relative_pose
from difflab.simulators.articulated.collision.primitives import are_near


@collider
def bound_cluster(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """A box along the world's axes, around its geoms' bounding spheres."""
    low, high = ti.Vector([1e30] * 3), ti.Vector([-1e30] * 3)
    for member in range(p.cluster_first[k], p.cluster_first[k + 1]):
        g = p.cluster_geom[member]
        reach = p.geom_reach[g] + p.widest_margin / 2
        low, high = ti.min(low, now.geom_xpos[g] - reach), ti.max(high, now.geom_xpos[g] + reach)
    now.cluster_low[k], now.cluster_high[k] = low, high


@func
def half_sides(p: dl.Frame, g: Value) -> Value:
    return p.geom_scale[g] * p.geom_extent[g] + p.geom_round[g]


@func
def face_gaps(axes: Value, apart: Value, half: Value, base_half: Value) -> Value:
    """Between two boxes, along each axis of the base and then of the tip. All is in the base's frame."""
    back = axes.transpose()
    return abs(apart) - base_half - abs(axes) @ half, abs(back @ apart) - half - abs(back) @ base_half


@func
def do_boxes_meet(now: dl.Frame, p: dl.Frame, pair: Value) -> Value:
    """Each geom's bounding box turns with it. They may meet if no face of either separates them."""
    tip, base = p.pair_geoms[pair]
    axes, place = relative_pose(now, tip, base)
    apart = place + axes @ p.geom_middle[tip] - p.geom_middle[base]
    gaps, tip_gaps = face_gaps(axes, apart, half_sides(p, tip), half_sides(p, base))
    return ti.max(gaps.max(), tip_gaps.max()) <= p.pair_margin[pair]


@collider
def list_near_pairs(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    count = 0
    for tile in range(p.tile_clusters.shape[0]):
        a, b = p.tile_clusters[tile]
        if ti.max(now.cluster_low[a] - now.cluster_high[b], now.cluster_low[b] - now.cluster_high[a]).max() <= 0:
            for pair in range(p.tile_first[tile], p.tile_first[tile + 1]):
                if are_near(now, p, pair):  # noqa: SIM102
                    if do_boxes_meet(now, p, pair):
                        now.near[count] = pair
                        count += 1
    now.near_count = count


@func
def first_pair_from(p: dl.Frame, g: Value, other: Value) -> Value:
    """In a geom's run of pairs, the first whose other geom has at least that number."""
    low, high = p.geom_first_pair[g], p.geom_first_pair[g + 1]
    while low < high:
        middle = (low + high) >> 1
        is_before = p.pair_geoms[middle].max() < other
        low, high = ti.select(is_before, middle + 1, low), ti.select(is_before, high, middle)
    return low


@collider
def list_neighbouring_pairs(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    count = 0
    for k in range(ti.min(now.neighbours_count, now.neighbours.shape[0])):
        g, other = now.neighbours[k]
        for pair in range(first_pair_from(p, g, other), p.geom_first_pair[g + 1]):
            if p.pair_geoms[pair].max() != other:
                break
            if do_boxes_meet(now, p, pair):
                now.near[ti.min(count, now.near.shape[0] - 1)] = pair
                count += 1
    now.near_count, now.near_needed = ti.min(count, now.near.shape[0]), ti.max(now.near_needed, count)
