"""Finds a step's impacts in the order in which they happen. Bookkeeping: nothing here has a gradient.

Each ball keeps its own next impact, found among the balls whose paths `hierarchy.py` says are near. A tournament
tree yields the earliest. A forecast whose partner has since been hit is made again.
"""

from typing import Any

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.billiards import hierarchy
from difflab.simulators.billiards.physics import EVENT, FIRST, SECOND, SECOND_LEG, WALLS, impact, meeting
from difflab.simulators.contact import REWIND, rebounds, time_of_impact

_ADVANCES = 40  # toward one impact; only a graze needs more than five
_OVERLAP = 1e-3  # of a radius: any more is pushed apart
_TUNNEL = 0.5  # of a radius: an impact that would go this deep may not be put off


def scratch(balls: int, rounds: int) -> dict[str, Any]:
    bodies, capacity = balls + WALLS, balls * rounds
    return {
        "legs": (bodies + 2 * capacity, 7),
        "events": dl.integers(capacity, len(EVENT)),
        "delays": (capacity,),
        "count": dl.integers(),
        "latest": dl.integers(bodies),  # each body's last leg
        "overwhelmed": dl.integers(),
        # The search's own:
        "current": (bodies, 7),
        "spent": dl.integers(bodies),  # in halves of an impact, which two balls share
        "forecast": dl.integers(balls, len(EVENT)),
        "due": (balls, 2),  # the forecast's time, and its delay
        "tree": dl.integers(2 * balls),
        **hierarchy.scratch(balls),
    }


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
def _forecast(now: dl.Frame, p: dl.Frame, i: Value, after: Value) -> None:
    """Among the walls, and the balls whose leaves come after leaf `after`."""
    balls, own = now.x.shape[0], now.leaf_of[i]
    now.due[i, 0], severity, turn, leaf = 2 * p.dt, 0.0, 0, after
    while True:
        j, is_near = balls + turn, True
        if turn < WALLS:
            is_near, turn = now.boxes[own, turn] <= p.radius[j], turn + 1
        else:
            leaf = hierarchy.next_overlap(now, own, leaf)
            if leaf == 0:
                break
            j = hierarchy.ball_of(now, leaf)
        if is_near:
            _consider(now, p, i, j, severity)


@func
def _play_off(now: dl.Frame, node: Value) -> None:
    """The earlier of a node's two balls wins; at one time, the less served, so that a pile is swept evenly."""
    a, b = now.tree[2 * node], now.tree[2 * node + 1]
    is_first = now.due[a, 0] < now.due[b, 0] or (now.due[a, 0] == now.due[b, 0] and now.spent[a] <= now.spent[b])
    now.tree[node] = a if is_first else b


@dl.bookkeeping(check_indices=False, second_order=True)
def find_impacts(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    balls = now.x.shape[0]
    for i in range(balls + WALLS):
        now.current[i], now.latest[i] = now.legs[i], i
    hierarchy.build(now, p)
    for i in range(balls):
        now.tree[balls + i] = i
        _forecast(now, p, i, now.leaf_of[i])  # one ball of each pair is enough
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
            first, second = impact(now.current[i], now.current[j], event, now.due[i, 1], now, p)
            now.current[i], now.latest[i], now.spent[i] = first, new, now.spent[i] + 3 - touched
            if j < balls:
                now.current[j], now.latest[j], now.spent[j] = second, new + 1, now.spent[j] + 1
                hierarchy.refit(now, p, j)
            hierarchy.refit(now, p, i)
        for turn in range(touched):
            ball = i if turn == 0 else j
            _forecast(now, p, ball, 0)
            node = (balls + ball) // 2
            while node > 0:
                _play_off(now, node)
                node //= 2
