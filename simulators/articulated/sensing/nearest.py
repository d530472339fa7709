"""The nearest points of two shapes, which are those of their least distant contact if its margin is wide.

The stages of `collision/` find them, on pairs, hulls and fields of their own.
"""

import difflab as dl
from difflab.language import ti
from difflab.simulators.articulated.collision.features import FACE, claim, collider
from difflab.simulators.articulated.collision.primitives import over_plane, z_axis
from difflab.simulators.articulated.collision.support import farthest_vertex
from difflab.simulators.articulated.sensing.entries import report
from difflab.simulators.articulated.spatial import bookkeeping, stage

DISTANCE, NORMAL, SEGMENT = range(1), range(1, 4), range(4, 10)  # the parts of what `read_nearest` gives


@collider
def list_pairs(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """A pair with a plane has its one contact at once. The others are left in `near`."""
    count = 0
    for pair in range(p.pair_geoms.shape[0]):
        if p.is_on_plane[pair]:
            tip, base = p.pair_geoms[pair]
            _, up = over_plane(now, p, pair)
            _, vertex = farthest_vertex(p, tip, -up)
            claim(now, pair, tip, base, FACE, vertex, z_axis(1.0))
        else:
            now.near[count] = pair
            count += 1
    now.near_count = count


@bookkeeping
def close_list(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    now.blocks_needed = now.blocks
    now.blocks = ti.min(now.blocks, now.pair.shape[0])


@bookkeeping
def choose_nearest(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """Among the pairs from `p.first` to `p.last`, or -1 if none is within their margin."""
    least, chosen = p.cutoff, -1
    for c in range(now.blocks):
        if (now.pair[c] >= p.first) & (now.pair[c] < p.last) & (now.distance[c] < least):
            least, chosen = now.distance[c], c
    now.chosen = chosen


@stage
def read_nearest(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    """The distance; the direction from the first shape's point to the second's; and those two points."""
    c = now.chosen
    if c < 0:
        now.observation[p.offset] += p.cutoff
    else:
        distance, middle = now.distance[c], now.point[c]
        normal = ti.select(now.geoms[c, 1] == p.pair_first[now.pair[c]], 1, -1) * now.normal[c]
        start, end = middle - distance / 2 * normal, middle + distance / 2 * normal
        report(now, p, 0, ti.Vector([distance, *(ti.select(distance < 0, -1, 1) * normal), *start, *end]))
