"""Finds a step's impacts in the order in which they happen. Bookkeeping: nothing here has a gradient.

Each ball keeps its own next impact, found among the balls that a hashed grid says are within reach. A tournament
tree yields the earliest. A forecast whose partner has since been hit is made again.
"""

from torch import Tensor

import difflab as dl
from difflab.engine.language import Value, func, ti
from difflab.engine.program import integers
from difflab.simulators.billiards.physics import EVENT, FIRST, SECOND, SECOND_LEG, WALLS, impact, meeting
from difflab.simulators.contact import REWIND, rebounds, time_of_impact

_ADVANCES = 40  # toward one impact; only a graze needs more than five
_OVERLAP = 1e-3  # of a radius: any more is pushed apart
_TUNNEL = 0.5  # of a radius: an impact that would go this deep may not be put off


def scratch(balls: int, rounds: int) -> dict[str, tuple[int, ...] | Tensor]:
    bodies, capacity = balls + WALLS, balls * rounds
    return {
        "legs": (bodies + 2 * capacity, 7),
        "events": integers(capacity, len(EVENT)),
        "delays": (capacity,),
        "count": integers(),
        "latest": integers(bodies),  # each body's last leg
        "overwhelmed": integers(),
        # The search's own:
        "current": (bodies, 7),
        "spent": integers(bodies),  # in halves of an impact, which two balls share
        "forecast": integers(balls, len(EVENT)),
        "due": (balls, 2),  # the forecast's time, and its delay
        "tree": integers(2 * balls),
        "buckets": integers(2 * balls),  # a ball's index plus one, as in `chain`
        "chain": integers(balls),
    }


@func
def _travel(now: dl.Frame, p: dl.Frame, i: Value) -> Value:
    """How far from its start ball i can get on its current leg."""
    leg = now.current[i]
    left = p.dt - leg[6]
    return (leg[0:2] - now.x[i]).norm() + left * (leg[2:4].norm() + left / 2 * leg[4:6].norm())


@func
def _cell(x: Value, side: Value) -> Value:
    return int(ti.floor(ti.min(ti.max(x / side, -1e9), 1e9)))


@func
def _bucket(now: dl.Frame, cell: Value) -> Value:
    mixed = ti.cast(cell.x, ti.u32) * ti.u32(2654435761) + ti.cast(cell.y, ti.u32) * ti.u32(40503)
    return int(mixed % ti.cast(now.buckets.shape[0], ti.u32))


@func
def _consider(now: dl.Frame, p: dl.Frame, i: Value, j: Value, severity: dl.Frame) -> None:
    """Make body j ball i's forecast, if they touch sooner; of contacts at one time, the hardest goes first."""
    first, second = now.current[i], now.current[j]
    start, delay, radius = ti.max(first[6], second[6]), 0.0, p.radius[i]
    tolerance = p.tolerance * radius
    for _ in range(_ADVANCES):
        # Along a fixed normal the gap is a parabola that never exceeds the true gap, so its root is a safe advance.
        _normal, gap, speed, pull = meeting(first, second, start + delay, p, i, j)
        left = p.dt - start - delay
        advance = 0.0 if gap < -_OVERLAP * radius else time_of_impact(ti.max(gap, 0), speed, pull, 2 * p.dt)
        if not advance <= left or start + delay + advance > now.due[i, 0]:
            break
        if advance > p.tolerance * p.dt and (gap > tolerance or speed > 0):
            delay += advance
            continue
        depth = -ti.min(speed, speed + pull * left) * p.dt + (-gap if gap < -_OVERLAP * radius else 0.0)
        if depth > tolerance:
            is_wall = j >= now.x.shape[0]
            if ti.max(now.spent[i] + is_wall, now.spent[j]) >= 2 * p.rounds:
                if -speed * left > _TUNNEL * (radius if is_wall else ti.min(radius, p.radius[j])):
                    now.overwhelmed = 1
            elif start + delay < now.due[i, 0] or depth > severity:
                bounces = speed < 0 and rebounds(speed, pull, p.restitution, p.dt)
                is_timed = (bounces or delay > 0) and abs(gap) < -REWIND * p.dt * speed
                now.forecast[i] = ti.Vector([i, j, now.latest[i], now.latest[j], int(is_timed), int(bounces)])
                now.due[i], severity = ti.Vector([start + delay, delay]), depth
        break


@func
def _forecast(now: dl.Frame, p: dl.Frame, i: Value, side: Value, others_reach: Value) -> None:
    balls, buckets = now.x.shape[0], now.buckets.shape[0]
    reach = _travel(now, p, i) + p.radius[i] + others_reach
    low, high = _cell(now.x[i] - reach, side), _cell(now.x[i] + reach, side)
    is_wide = not (2 * reach / side + 2) ** 2 < buckets
    cells = buckets if is_wide else (high.x - low.x + 1) * (high.y - low.y + 1)
    now.due[i, 0], severity = 2 * p.dt, 0.0
    cell = low
    for turn in range(ti.min(cells, buckets) + WALLS):
        j = balls + turn
        if turn >= WALLS:
            j = now.buckets[turn - WALLS if is_wide else _bucket(now, cell)] - 1
            cell = ti.Vector([low.x, cell.y + 1]) if cell.x == high.x else cell + ti.Vector([1, 0])
        while j >= 0:
            if j >= balls or (j != i and (now.x[j] - now.x[i]).norm_sqr() <= reach * reach):
                _consider(now, p, i, j, severity)
            j = now.chain[j] - 1 if j < balls else -1


@func
def _play_off(now: dl.Frame, node: Value) -> None:
    """The earlier of a node's two balls wins; at one time, the less served, so that a pile is swept evenly."""
    a, b = now.tree[2 * node], now.tree[2 * node + 1]
    is_first = now.due[a, 0] < now.due[b, 0] or (now.due[a, 0] == now.due[b, 0] and now.spent[a] <= now.spent[b])
    now.tree[node] = a if is_first else b


@dl.bookkeeping(check_indices=False)
def find_impacts(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    balls, largest, farthest, total_travel = now.x.shape[0], 0.0, 0.0, 0.0
    for i in range(balls + WALLS):
        now.current[i], now.latest[i] = now.legs[i], i
    for i in range(balls):
        travel = _travel(now, p, i)
        largest, farthest, total_travel = ti.max(largest, p.radius[i]), ti.max(farthest, travel), total_travel + travel
    side = 4 * (largest + total_travel / balls)
    for i in range(balls):
        bucket = _bucket(now, _cell(now.x[i], side))
        now.chain[i], now.buckets[bucket], now.tree[balls + i] = now.buckets[bucket], i + 1, i
    for i in range(balls):
        _forecast(now, p, i, side, largest + _travel(now, p, i))  # the faster ball of a pair will find it
    for node in range(balls - 1):
        _play_off(now, balls - 1 - node)

    while now.due[now.tree[1], 0] <= p.dt:
        event = now.forecast[now.tree[1]]
        i, j = event[FIRST], event[SECOND]
        is_current = event[SECOND_LEG] == now.latest[j]
        touched = 2 if is_current and j < balls else 1
        if is_current:
            k, new = now.count, balls + WALLS + 2 * now.count
            now.events[k], now.delays[k], now.count = event, now.due[i, 1], k + 1
            first, second = impact(now.current[i], now.current[j], event, now.due[i, 1], p)
            now.current[i], now.latest[i], now.spent[i] = first, new, now.spent[i] + 3 - touched
            if j < balls:
                now.current[j], now.latest[j], now.spent[j] = second, new + 1, now.spent[j] + 1
                farthest = ti.max(farthest, _travel(now, p, j))
            farthest = ti.max(farthest, _travel(now, p, i))
        for turn in range(touched):
            ball = i if turn == 0 else j
            _forecast(now, p, ball, side, largest + farthest)
            node = (balls + ball) // 2
            while node > 0:
                _play_off(now, node)
                node //= 2
