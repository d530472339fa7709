"""Gives the material on each side of a thin solid nodes of its own, so that neither side feels the other.

A partition is a flat solid so thin that particles on its two sides could reach the same node. A block of nodes that
they do reach is copied, once for each region into which the middle planes of its partitions divide space. A region's
number has a bit for each plane. Regions that are open to each other, as around a blade's edge or outside a cup's
corner, share one copy.

Only `home` and `reach` change. So each side meets a thin solid as it meets a thick one, with the same transfers and
adjoints, and momentum is kept.

Were a block to part at once as a blade advances, the gradient would miss when it does. So a particle that barely joins
two regions is a bridge, over which their copies exchange a share of the momentum that would make them move as one.
"""

from typing import Any

from torch import Tensor

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.contact import FAR
from difflab.simulators.mpm import boundaries, geometry
from difflab.simulators.mpm.sparse_grid import origin
from difflab.simulators.mpm.transfer import WIDTH, narrowed

MOST = 5  # partitions of one block: each region has a bit in an integer
_THICKEST = 3  # in cells: the width of a node's weight
_HALF_SUPPORT = 2  # in cells: the particles that reach a block lie in a box this far around its middle
_PAST = 0.01  # in cells: how far beyond a plane free space must reach, for the region there to be open
_WIDE = 0.2  # in cells: the room to spare with which a way across is wholly open
_DEEP = 0.5  # in cells: how far within a block's box a particle counts in full, and how far out of it its way may end
_FLUSH = 0.05  # in cells: the unit of a block's roughness, which is how far a partition may be from its plane
_ROUGHEST = 10  # in those units: by then, the particles beside a partition would be on the wrong side of its plane
_EMPTY = 1e-15  # a mass


def derive(half: Tensor, radius: Tensor, cells: int) -> dict[str, Any]:
    """`solid_across` is a partition's thin axis, among its own. It is zero for a ball, a rod or a stub."""
    half, radius = half.detach(), radius.detach()[..., None]
    is_flat = 2 * half < half.sort(2).values[..., 1:2]
    across = is_flat & (2 * (half + radius) * cells < _THICKEST)
    return {"solid_across": across.int(), "has_partitions": bool(across.any())}


@func
def is_partition(p: dl.Frame, k: Value) -> Value:
    return p.solid_across[k].any()


@func
def from_plane(now: dl.Frame, p: dl.Frame, k: Value, x: Value) -> Value:
    """The signed distance from a partition's middle plane, and that plane's normal."""
    normal = now.solid_axes[k] @ p.solid_across[k]
    return normal.dot(x - now.solid_x[k]), normal


@func
def is_before(now: dl.Frame, p: dl.Frame, k: Value, x: Value) -> Value:
    height, _normal = from_plane(now, p, k, x)
    return ti.cast(height > 0, int)


@func
def region_at(now: dl.Frame, p: dl.Frame, block: Value, x: Value) -> Value:
    region = 0
    for bit in range(now.partition_count[block]):
        region |= is_before(now, p, now.partitions[block, bit], x) << bit
    return region


@func
def copy_of(now: dl.Frame, block: Value, region: Value) -> Value:
    """The first region keeps the block itself."""
    return ti.select(region == 0, block, now.first_copy[block] + region - 1)


@func
def reached(now: dl.Frame, p: dl.Frame, home: Value, number: Value) -> Value:
    return now.reach[home * 2**p.dimension + number] >> p.dimension


@func
def bit_of(k: Value) -> Value:
    """Solids may share one, which at worst copies a block for nothing."""
    return 1 << (k % 31)


@dl.bookkeeping(check_indices=False)
def find_sides(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    """The bits of the solids that a particle is behind, and of those that it is before. This has lanes."""
    if ti.static(p.has_partitions):
        behind, before = 0, 0
        for k in range(p.solids):
            side = is_before(now, p, k, now.x[i])
            behind, before = behind | (1 - side) * bit_of(k), before | side * bit_of(k)
        now.behind_bits[i], now.before_bits[i] = behind, before


@dl.bookkeeping(check_indices=False, in_any_order=True)
def gather_sides(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    """For each block, of all particles that reach it. One leaves that to the particle before, if that is alike."""
    if ti.static(p.has_partitions):
        home, behind, before, last = now.home[i], now.behind_bits[i], now.before_bits[i], ti.max(i - 1, 0)
        if i == 0 or home != now.home[last] or behind != now.behind_bits[last] or before != now.before_bits[last]:
            for number in ti.static(range(2**p.dimension)):
                ti.atomic_or(now.any_behind[reached(now, p, home, number)], behind)
                ti.atomic_or(now.any_before[reached(now, p, home, number)], before)


@func
def is_near(now: dl.Frame, p: dl.Frame, block: Value, k: Value) -> Value:
    """Whether solid k may lie where a way between a block's regions does: no axis of either separates their boxes."""
    axes, offset = now.solid_axes[k], (origin(now, p, block) + 0.5) / p.cells - now.solid_x[k]
    reach = ti.Vector.one(float, p.dimension) * (_HALF_SUPPORT + _DEEP) / p.cells
    along_own = abs(axes.transpose() @ offset) - abs(axes.transpose()) @ reach - p.solid_half[k]
    along_grid = abs(offset) - reach - abs(axes) @ p.solid_half[k]
    return ti.max(along_own, along_grid).max() < p.solid_radius[k]


@func
def is_flush(now: dl.Frame, p: dl.Frame, block: Value, count: Value, k: Value, roughness: Value) -> Value:
    """Whether one of a block's first `count` planes can stand for partition k."""
    found = False
    for bit in range(count):
        height, normal = from_plane(now, p, now.partitions[block, bit], now.solid_x[k])
        extent = p.solid_half[k] * (1 - p.solid_across[k])
        found |= (abs(height) + abs(now.solid_axes[k].transpose() @ normal).dot(extent)) * p.cells < _FLUSH * roughness
    return found


@func
def list_partitions(now: dl.Frame, p: dl.Frame, block: Value) -> Value:
    """Returns their number, or 0 if none has the block's particles on both sides.

    Where there are too many, as along a curved wall of short pieces, one plane stands for those that are nearly in it.
    """
    count, is_parted, straddled = 0, False, now.any_behind[block] & now.any_before[block]
    for roughness in range(ti.select(straddled == 0, 0, _ROUGHEST + 1)):
        count, now.roughness[block] = 0, roughness
        for k in range(p.solids):
            if is_partition(p, k) and is_near(now, p, block, k):
                is_parted |= straddled & bit_of(k) != 0
                now.partitions[block, ti.min(count, MOST)] = k
                count += ti.cast(not is_flush(now, p, block, ti.min(count, MOST), k, roughness), int)
        if count <= MOST or not is_parted:
            break
    return ti.select(is_parted, ti.min(count, MOST), 0)


@dl.bookkeeping(check_indices=False, in_any_order=True)
def copy_blocks(now: dl.Frame, next: dl.Frame, p: dl.Frame, block: int) -> None:
    """Copies follow all other blocks."""
    if ti.static(p.has_partitions):
        count = list_partitions(now, p, block)
        now.partition_count[block], now.resident[block] = 0, -1
        if count > 0:
            copies = (1 << count) - 1
            end = now.blocks + ti.atomic_add(now.copies, copies) + copies
            ti.atomic_max(now.blocks_needed, end)
            if end <= now.key.shape[0]:
                ti.atomic_max(now.nodes, end * 2**p.dimension)
                ti.atomic_max(now.to_rehome, now.x.shape[0])
                ti.atomic_max(now.to_relink, now.blocks)
                now.partition_count[block], now.first_copy[block], now.open_to[block] = count, end - copies, 0
                for copy in range(end - copies, end):
                    now.key[copy], now.open_to[copy], now.resident[copy] = now.key[block], 0, -1


@func
def room_to_spare(p: dl.Frame, free: Value, length: Value, roughness: Value) -> Value:
    """In cells. A plane that stands for several solids may pass just outside one."""
    return (free - length) * p.cells - _FLUSH * roughness


@func
def openness(now: dl.Frame, p: dl.Frame, block: Value, x: Value, beyond: Value, spare: Value) -> Value:
    """From 0 to 1: how firmly the way from `x` to `beyond`, with so much room to `spare`, joins regions of a block."""
    middle = origin(now, p, block) + 0.5
    depth = _HALF_SUPPORT - ti.max(abs(x * p.cells - middle), abs(beyond * p.cells - middle) - _DEEP)
    share = ti.math.clamp(spare / _WIDE, 0, 1)
    for axis in ti.static(range(p.dimension)):
        share *= ti.math.clamp(depth[axis] / _DEEP, 0, 1)
    return share * share


@func
def way_across(now: dl.Frame, p: dl.Frame, k: Value, x: Value) -> Value:
    """Its length, and its end, a little beyond partition k's middle plane."""
    height, normal = from_plane(now, p, k, x)
    way = height + ti.select(height > 0, _PAST, -_PAST) / p.cells
    return abs(way), x - way * normal


@func
def join_regions(now: dl.Frame, p: dl.Frame, i: Value, k: Value, nearest: Value, free: Value) -> None:
    """If a plane is nearer to a particle than the `nearest` solid, which is `free` away, the way across it is open."""
    x = now.x[i]
    length, beyond = way_across(now, p, k, x)
    if length < free and (boundaries.confined(beyond, x, p) == beyond).all():
        for number in range(2**p.dimension):
            block = reached(now, p, now.home[i], number)
            here, there = region_at(now, p, block, x), region_at(now, p, block, beyond)
            spare = room_to_spare(p, free, length, now.roughness[block])
            share = ti.select(here == there, 0, openness(now, p, block, x, beyond, spare))
            if share >= 1:
                ti.atomic_or(now.open_to[copy_of(now, block, here)], 1 << there)
                ti.atomic_or(now.open_to[copy_of(now, block, there)], 1 << here)
            elif share > 0:
                entry = ti.atomic_add(now.bridge_count, 1)
                if entry < now.bridge.shape[0]:
                    now.bridge[entry] = ti.Vector([i, k, nearest, block, now.roughness[block]])
                    now.bridged[entry] = ti.Vector([here, there])


@dl.bookkeeping(check_indices=False, in_any_order=True)
def rehome(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    """A particle joins the regions that are open to it, and moves to the copy for its own."""
    if ti.static(p.has_partitions):
        home, x, count = now.home[i], now.x[i], 0
        for number in range(2**p.dimension):
            count += now.partition_count[reached(now, p, home, number)]
        if count > 0:
            nearest, free = 0, FAR
            for k in range(p.solids):
                distance, _normal = geometry.distance_and_normal(now, p, k, x)
                nearest, free = ti.select(distance < free, k, nearest), ti.min(free, distance)
            for k in range(p.solids):
                if is_partition(p, k):
                    join_regions(now, p, i, k, nearest, free)
            now.home[i] = copy_of(now, home, region_at(now, p, home, x))
            ti.atomic_max(now.resident[now.home[i]], i)
    else:
        now.bridge_count = 0  # a list must have a stage that counts it


@func
def first_joined(now: dl.Frame, block: Value, region: Value) -> Value:
    """The lowest of the regions that this one is open to, directly or through others."""
    joined, earlier, first = 1 << region, 0, region
    while joined != earlier and now.partition_count[block] > 0:
        earlier = joined
        for other in range(1 << now.partition_count[block]):
            if (joined >> other) & 1 != 0:
                joined, first = joined | now.open_to[copy_of(now, block, other)], ti.min(first, other)
    return first


@dl.bookkeeping(check_indices=False, in_any_order=True)
def relink(now: dl.Frame, next: dl.Frame, p: dl.Frame, home: int) -> None:
    """Each copy of a home reaches the copies for one of its `resident` particles. All read the first's links."""
    if ti.static(p.has_partitions):
        regions = 1 << now.partition_count[home]
        for from_last in range(regions):
            own = copy_of(now, home, regions - 1 - from_last)
            if now.resident[own] >= 0:
                for number in range(2**p.dimension):
                    block = reached(now, p, home, number)
                    region = first_joined(now, block, region_at(now, p, block, now.x[now.resident[own]]))
                    now.reach[own * 2**p.dimension + number] = copy_of(now, block, region) * 2**p.dimension


@dl.bookkeeping(check_indices=False, in_any_order=True)
def find_bridged(now: dl.Frame, next: dl.Frame, p: dl.Frame, entry: int) -> None:
    """Replaces the two regions of a bridge by the copies that they use."""
    if ti.static(p.has_partitions):
        block = now.bridge[entry, 3]
        for end in range(2):
            now.bridged[entry, end] = copy_of(now, block, first_joined(now, block, now.bridged[entry, end]))


@dl.stage(check_indices=False)
def weigh_bridge(now: dl.Frame, next: dl.Frame, p: dl.Frame, entry: int) -> None:
    if ti.static(p.has_partitions):
        (i, k, nearest, block, roughness), (a, b) = now.bridge[entry], now.bridged[entry]
        if a != b:
            free, _normal = geometry.distance_and_normal(now, p, nearest, now.x[i])
            length, beyond = way_across(now, p, k, now.x[i])
            share = openness(now, p, block, now.x[i], beyond, room_to_spare(p, free, length, roughness))
            now.openness[entry] = share
            now.total_openness[a] += share
            now.total_openness[b] += share


@dl.stage(check_indices=False)
def cross_bridge(now: dl.Frame, next: dl.Frame, p: dl.Frame, entry: int) -> None:
    """Each node of one copy hits that of the other, with no bounce. A bridge passes its share of that impulse."""
    if ti.static(p.has_partitions):
        a, b = now.bridged[entry]
        if a != b:
            share = p.retained * now.openness[entry] / ti.max(now.total_openness[a], now.total_openness[b], 1)
            for number in range(2**p.dimension):
                first, second = a * 2**p.dimension + number, b * 2**p.dimension + number
                ours, theirs = now.momentum[first], now.momentum[second]
                closing = narrowed(ours[WIDTH - 1] * theirs - theirs[WIDTH - 1] * ours, p)
                impulse = share / (ours[WIDTH - 1] + theirs[WIDTH - 1] + _EMPTY) * closing
                now.rubbing[first] += impulse
                now.rubbing[second] -= impulse
