"""A capsule or a sphere on a box, with MuJoCo's contacts: those of a ball at up to two `stations` on its axis.

The first is the nearest to a face or an edge. The second is as far on from there as the axis stays over the box.
All is in the box's frame, where the axis is `place` + station * `half`, for stations from -1 to 1.

A contact keeps its station as a sum of three terms: an end, in `tip_point`; the station that is nearest to the box's
`base_point` along the axes in `tip_edge`; and the travel across the box along the axis in `base_edge`. Its `guess` has
the signs of the faces that push the ball.

A capsule whose axis pierces the box is first lifted along the shortest `way_out`, until it just touches. Its contacts
there are then deepened by that lift.
"""

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.articulated.collision.boxes import largest_axis
from difflab.simulators.articulated.collision.features import (
    ON_BOX,
    PARALLEL_SINE,
    claim,
    pair_collider,
    precise_pose,
    relative_pose,
)
from difflab.simulators.articulated.model.geoms import CAPSULE_ON_BOX
from difflab.simulators.articulated.spatial import basis, quotient, rotated, signs_of, stage, unit

_AT_FACE, _AT_EDGE, _AT_CORNER = range(3)


@func
def station_of(place: Value, half: Value, size: Value, end: Value, point: Value, mask: Value, across: Value) -> Value:
    nearest = quotient((size * point - place).dot(mask * half), half.dot(mask * half))
    return end + nearest + quotient(2 * size.dot(across), abs(half.dot(across)))


@func
def gap_along(place: Value, half: Value, size: Value, normal: Value) -> Value:
    """Between the axis and the box."""
    return normal.dot(place) - abs(normal).dot(size) - abs(normal.dot(half))


@func
def find_way_out(place: Value, half: Value, size: Value) -> Value:
    """The normal of a face, or that of an edge and the axis. It is zero if the axis is outside the box."""
    gaps, slack = abs(place) - size - abs(half), 1e-6 * half.norm()
    normal, gap = signs_of(place) * ti.cast(basis(largest_axis(gaps)), ti.f64), gaps.max()
    for k in range(ti.select(gap < slack, 3, 0)):
        trial = basis(k).cross(half)
        if trial.norm_sqr() > 1e-10 * half.norm_sqr():
            trial = unit(ti.select(trial.dot(place) < 0, -trial, trial))
            if gap_along(place, half, size, trial) > gap + 1e-12 * size.sum():
                normal, gap = trial, gap_along(place, half, size, trial)
    return ti.select((gap < slack) & (half.norm_sqr() > 0), normal, 0)


@func
def lift_of(place: Value, half: Value, size: Value, radius: Value, way_out: Value) -> Value:
    """Its direction, which for an edge follows the axis, and its length."""
    along = ti.select(way_out == 0, 1.0, 0.0)
    crossed = unit(along.cross(half))
    normal = ti.select(along.sum() == 1, ti.select(crossed.dot(way_out) < 0, -crossed, crossed), way_out)
    return normal, ti.select(along.sum() < 3, radius - gap_along(place, half, size, normal), 0)


@func
def nearest_to_edge(place: Value, half: Value, size: Value, middle: Value, along: Value) -> Value:
    """The station; the point of the box's edge, at unit size; and the edge's end that was reached, or 0."""
    apart, length, aside = place - size * middle, size.dot(along), half * (1 - along)
    share = (apart + half * quotient(-apart.dot(aside), aside.norm_sqr())).dot(along) / length
    reached = ti.select(abs(share) > 1, ti.select(share > 0, 1.0, -1.0), 0)
    share = ti.math.clamp(share, -1, 1)
    station = half.dot(share * length * along - apart) / half.norm_sqr()
    if abs(station) > 1:
        station = ti.math.clamp(station, -1, 1)
        share = (apart + station * half).dot(along) / length
        reached = ti.select(abs(share) > 1, ti.select(share > 0, 1.0, -1.0), reached)
    return station, middle + ti.math.clamp(share, -1, 1) * along, reached


@func
def find_first_station(place: Value, half: Value, size: Value) -> Value:
    """It, and what is nearest there: its kind, its signs, and for an edge or a corner its direction.

    The signs of a face are zeros if the station is inside the box.
    """
    least, station = ti.cast(1e30, ti.f64), ti.cast(0, ti.f64)
    kind, signs, along = _AT_FACE, ti.Vector([0.0, 0.0, 0.0]), ti.Vector([0.0, 0.0, 0.0])
    for k in range(2):
        point = place + (2 * k - 1) * half
        beyond = ti.max(abs(point) - size, 0)
        if (ti.select(beyond > 0, 1, 0).sum() < 2) & (beyond.norm_sqr() < least):
            least, station, signs = beyond.norm_sqr(), 2 * k - 1, ti.select(beyond > 0, signs_of(point), 0)
    for k in range(12):
        axis = k // 4
        low, high = basis(ti.select(axis == 0, 1, 0)), basis(ti.select(axis == 2, 1, 2))
        middle = (2 * (k & 1) - 1) * low + ((k & 2) - 1) * high
        if (half * (1 - basis(axis))).norm_sqr() > 1e-10 * half.norm_sqr():
            own, point, reached = nearest_to_edge(place, half, size, middle, basis(axis))
            squared = (place + own * half - size * point).norm_sqr()
            if squared < least - 1e-12 * least:
                least, station, along = squared, own, basis(axis)
                kind, signs = ti.select(reached == 0, _AT_EDGE, _AT_CORNER), middle + reached * along
    return station, kind, signs, along


@func
def find_way_on(half: Value, station: Value, kind: Value, signs: Value, along: Value) -> Value:
    """The direction of the second station, or 0; the axes along which it may cross the box; and those of its exits."""
    inward = ti.select((signs != 0) & ((half > 0) != (signs > 0)), 1.0, 0.0)  # as the station grows
    direction, crossed, left = 0.0, 0 * along, 0 * along
    if kind == _AT_FACE:
        direction, left = ti.select(station < 0, 1.0, -1.0) * abs(signs).sum(), 1 - abs(signs)
    elif kind == _AT_EDGE:
        following = ti.Vector([along[2], along[0], along[1]])
        last = 1 - along - following
        crossed, left = ti.select(abs(half).dot(following) > abs(half).dot(last), following, last), along
        direction = ti.select(inward.sum() == 1, 2 * inward.dot(crossed) - 1, 0)
    elif abs(inward.sum() - 1.5) < 1:
        lone = ti.select(inward.sum() == 1, inward, 1 - inward)
        crossed = ti.select(2 * half.dot(lone) ** 2 > half.norm_sqr(), lone, 1 - lone)
        direction = ti.select(inward.dot(crossed) > 0, 1.0, -1.0)
    return direction, crossed, left


@func
def touch_ball(now: dl.Frame, p: dl.Frame, pair: Value, centre: Value, lift: Value, terms: Value) -> None:
    """`terms` has as rows those of the station, and the way out."""
    box, capsule = p.pair_geoms[pair]
    beyond = abs(centre) - p.geom_scale[box]
    if ti.max(beyond, 0).norm() - lift < p.geom_round[capsule, 0] + p.pair_margin[pair]:
        pushing = ti.select(beyond.max() > 0, ti.select(beyond > 0, 1.0, 0.0), basis(largest_axis(beyond)))
        c = claim(now, pair, capsule, box, ON_BOX, terms[0, :], -signs_of(-centre) * pushing)
        now.base_point[c], now.tip_edge[c], now.base_edge[c] = terms[1, :], terms[2, :], terms[3, :]
        now.way_out[c] = terms[4, :]


@func
def meet_capsule_on_box(now: dl.Frame, p: dl.Frame, pair: Value) -> None:
    box, capsule = p.pair_geoms[pair]
    axes, place = precise_pose(now, capsule, box)
    half, size = axes @ p.geom_scale[capsule], ti.cast(p.geom_scale[box], ti.f64)
    way_out = find_way_out(place, half, size)
    outward, lift = lift_of(place, half, size, p.geom_round[capsule, 0], way_out)
    place += lift * outward
    station, kind, signs, along = ti.cast(0, ti.f64), _AT_FACE, 0 * p.geom_scale[box], 0 * p.geom_scale[box]
    if half.norm_sqr() > 0:
        station, kind, signs, along = find_first_station(place, half, size)
    is_between = (kind != _AT_FACE) & (abs(station) < 1)
    end, point, across = ti.cast(ti.select(is_between, 0, station), float), signs, 0 * signs
    mask, first = ti.select(is_between, abs(signs), 0), now.blocks
    touch_ball(
        now, p, pair, place + station * half, lift, ti.Matrix.rows([end * basis(2), point, mask, across, way_out])
    )
    if is_between & (now.blocks > first) & ((mask * half).norm() < PARALLEL_SINE * half.norm()):
        now.needs_float64 = 1
    direction, crossed, left = find_way_on(half, station, kind, signs, along)
    if direction != 0:
        heading, travel = direction * half, 1 - direction * station
        to_cross = ti.select(crossed * abs(half) > 0, 2 * size / abs(half), 1e30)
        to_leave = ti.select(left * abs(half) > 0, (signs_of(heading) * size - place - station * half) / heading, 1e30)
        if to_cross.min() < ti.min(travel, to_leave.min()):
            travel, across = to_cross.min(), direction * basis(largest_axis(-to_cross))
        elif to_leave.min() < travel:
            travel, end, point, mask = to_leave.min(), 0.0, signs_of(heading), basis(largest_axis(-to_leave))
        else:
            end, mask = direction, 0 * mask
        terms = ti.Matrix.rows([end * basis(2), point, mask, across, way_out])
        touch_ball(now, p, pair, place + station * half + travel * heading, lift, terms)


@pair_collider
def meet_capsules_on_boxes(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    for k in range(now.near_count):
        if p.pair_method[now.near[k]] == CAPSULE_ON_BOX:
            meet_capsule_on_box(now, p, now.near[k])


@stage
def locate_on_box(now: dl.Frame, next: dl.Frame, p: dl.Frame, c: int) -> None:
    if now.mode[c] & ON_BOX:
        capsule, box = now.geoms[c]
        axes, place = relative_pose(now, capsule, box)
        half, size, signs = axes @ p.geom_scale[capsule], p.geom_scale[box], now.guess[c]
        radius, turn = p.geom_round[capsule, 0], now.geom_xquat[box]
        outward, lift = lift_of(place, half, size, radius, now.way_out[c])
        place += lift * outward
        terms = now.tip_point[c, 2], now.base_point[c], now.tip_edge[c], now.base_edge[c]
        centre = place + station_of(place, half, size, *terms) * half
        apart = centre * abs(signs) - size * signs
        normal = ti.select(signs.norm_sqr() == 1, signs, unit(apart))
        distance = normal.dot(apart) - radius
        point = centre - (radius + distance / 2) * normal - lift / 2 * outward
        now.point[c] = now.geom_xpos[box] + rotated(turn, point)
        now.normal[c], now.distance[c] = rotated(turn, normal), distance - lift
