"""Probes, by which solids meet each other: balls in their corners and, in 3-D, along their edges and rims.

A sharp corner would not do. Where two boxes are flush, it would find the other's side nearer than its top.
A probe on an edge slides along its own stretch to where the other solid is nearest, so two thin edges cannot cross.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.contact import direction
from difflab.simulators.mpm import geometry
from difflab.simulators.mpm.shapes import Kind

_ROUNDNESS = 0.1  # a probe's radius over its solid's least half-side. A smaller one trips on a seam between solids.
_LEAST, _MOST = 0.05, 0.5  # of that radius, in cells. The least is more than solids overlap under a load.
_RIM = 12  # probes around a cylinder
_TICK = 1e-6  # in cells: along a stretch, the slope of the distance is interpolated between points so far apart
_CENTRING = 0.005  # the slope that moves a probe to the end of its stretch. Along a flat face, it stays in the middle.
_SHUNNED = 0.5  # in cells: what a probe adds to its gap, for a slope of 1


def layout(kind: Kind, along: Sequence[int]) -> Tensor:
    """(n, 2, D): each probe's middle and half its stretch, in a solid's half-sides, with so many `along` each edge."""
    with torch.device("cpu"):
        ticks = [torch.linspace(-1, 1, count, dtype=torch.float64) for count in along]
        spacing = 2 / (torch.tensor(along, dtype=torch.float64) - 1)
        if kind == Kind.CYLINDER and len(along) == 3:
            place, angle = torch.cartesian_prod(ticks[0], 2 * math.pi / _RIM * torch.arange(_RIM).double()).T
            middles = torch.stack([place, angle.cos(), angle.sin()], 1)
            around = math.tan(math.pi / _RIM) * torch.stack([0 * place, -angle.sin(), angle.cos()], 1)
            return torch.stack([middles, torch.where(place[:, None].abs() < 1, spacing * torch.eye(3)[0], around)], 1)
        if kind in (Kind.BOX, Kind.CYLINDER):
            middles = torch.cartesian_prod(*ticks)
            middles = middles[(middles.abs() < 1).sum(1) <= 1]
        else:
            middles = ticks[0][: {Kind.SPHERE: 1, Kind.HALF_SPACE: 0}.get(kind), None].expand(-1, len(along))
        return torch.stack([middles, (middles.abs() < 1) * spacing], 1)


@func
def radius_and_core(p: dl.Frame, probe: Value) -> Value:
    """The core has the half-sides of the box on which the centres of a solid's probes lie."""
    own = p.probe_solid[probe]
    thinnest = dl.minimum(p.solid_half[own])
    inset = dl.minimum(thinnest, ti.math.clamp(_ROUNDNESS * thinnest, _LEAST / p.cells, _MOST / p.cells))
    return p.solid_radius[own] + inset, p.solid_half[own] - inset


@func
def on_stretch(now: dl.Frame, p: dl.Frame, probe: Value, core: Value, share: Value) -> Value:
    """The probe's centre at a `share`, from -1 to 1, of its stretch; and the way that the stretch runs there."""
    own, way = p.probe_solid[probe], p.probe_stretch[probe]
    corner = p.probe_middle[probe] + share * way
    if ti.static(p.has_cylinders):  # noqa: SIM102
        if p.solid_is_cylinder[own] != 0:
            outward = ti.Vector([0, corner[1], corner[2]]).normalized()
            corner, way = ti.Vector([corner[0], outward[1], outward[2]]), way - way.dot(outward) * outward
    return now.solid_x[own] + now.solid_axes[own] @ (corner * core), now.solid_axes[own] @ (way * core)


@func
def slope_at(now: dl.Frame, p: dl.Frame, probe: Value, k: Value, core: Value, share: Value) -> Value:
    centre, way = on_stretch(now, p, probe, core, share)
    _distance, normal = geometry.distance_and_normal(now, p, k, centre)
    return normal.dot(way.normalized()) + _CENTRING * share


@func
def nearest_share(now: dl.Frame, p: dl.Frame, probe: Value, k: Value, core: Value) -> Value:
    """Where the slope is zero. Bisection finds the ticks around that, and the line between them has the gradient.

    Centring holds a probe as little as its radius times `_CENTRING` past an edge. Ticks must be far finer than that,
    or a sliding tool rattles over them, with a gradient that is the rattle's. So this works in float64.
    """
    share, length = 0.0, dl.norm(p.probe_stretch[probe] * core)
    if length * p.cells > _TICK:
        tick = _TICK / ti.cast(length * p.cells, ti.f64)
        high = ti.cast(1 / tick, int) + 1
        low = -high - 1
        while high - low > 1:
            middle = (low + high) // 2
            is_before = slope_at(now, p, probe, k, core, (middle + 0.5) * tick) < 0
            low, high = ti.select(is_before, middle, low), ti.select(is_before, high, middle)
        before, after = 0 * tick, 0 * tick
        for end in range(high - low + 1):  # two, in a loop, so that the slope is compiled once
            slope = slope_at(now, p, probe, k, core, (low + end + 0.5) * tick)
            before, after = before + (1 - end) * slope, after + end * slope
        rise = ti.max(after - before, _CENTRING * tick / 2)
        share = ti.cast(ti.math.clamp((low + 0.5 - before / rise) * tick, -1, 1), float)
    return share


@func
def nearest(now: dl.Frame, p: dl.Frame, probe: Value, k: Value) -> Value:
    """The probe's point that is nearest to solid k, the normal from that solid, and the gap.

    An edge that slides lengthwise must not trip. So the normal loses the tilt that centring leaves, and where it tilts
    further, which is at the end of a stretch, the gap widens: a neighbour is nearer.
    """
    (radius, core), share = radius_and_core(p, probe), 0.0
    if ti.static(p.dimension == 3):
        share = nearest_share(now, p, probe, k, core)
    centre, way = on_stretch(now, p, probe, core, share)
    distance, normal = geometry.distance_and_normal(now, p, k, centre)
    if ti.static(p.dimension == 3):
        along, _length = direction(way)
        tilt = ti.math.clamp(normal.dot(along), -_CENTRING, _CENTRING)
        distance += abs(normal.dot(along) - tilt) * _SHUNNED / p.cells
        normal = (normal - tilt * along).normalized()
    return centre - radius * normal, normal, distance - radius


@func
def is_within(now: dl.Frame, p: dl.Frame, probe: Value, k: Value, reach: Value) -> Value:
    radius, core = radius_and_core(p, probe)
    middle, _way = on_stretch(now, p, probe, core, 0.0)
    gap = geometry.least_distance(now, p, k, middle) - radius - (p.probe_stretch[probe] * core).norm()
    if gap < reach:
        _x, _normal, gap = nearest(now, p, probe, k)
    return gap < reach
