"""A bounding volume hierarchy of the balls' paths, whose cost does not depend on their sizes or speeds.

It is a complete binary tree, built in each substep by splitting the balls at their median. Node 1 is the root, and
node k has children 2 k and 2 k + 1. A box is (low x, low y, -high x, -high y), so that a union is a minimum.
"""

from typing import Any

import difflab as dl
from difflab.language import Value, func, ti
from difflab.simulators.contact import FAR

_MARGIN = 1.001  # on a radius, for rounding


def scratch(balls: int) -> dict[str, Any]:
    leaves = 1 << (balls - 1).bit_length()
    return {"boxes": (2 * leaves, 4), "ball_at": dl.integers(balls), "leaf_of": dl.integers(balls)}


@func
def _swept_box(now: dl.Frame, p: dl.Frame, i: Value) -> Value:
    """Around what is left of ball i's leg. A parabola stays in the triangle of its Bezier points."""
    leg = now.current[i]
    left = p.dt - leg[6]
    middle, end = left / 2 * leg[2:4], left * (leg[2:4] + left / 2 * leg[4:6])
    low, high = leg[0:2] + ti.min(0, middle, end), leg[0:2] + ti.max(0, middle, end)
    return ti.Vector([low.x, low.y, -high.x, -high.y]) - _MARGIN * p.radius[i]


@func
def _split(now: dl.Frame, first: Value, middle: Value, last: Value) -> None:
    """Put the balls before `middle` on one side of the rest, along their longer axis (Hoare's selection)."""
    least, most = now.x[now.ball_at[first]], now.x[now.ball_at[first]]
    for k in range(first + 1, last + 1):
        least, most = ti.min(least, now.x[now.ball_at[k]]), ti.max(most, now.x[now.ball_at[k]])
    axis, low, high = int((most - least).y > (most - least).x), first, last
    while low < high:
        pivot, i, j = now.x[now.ball_at[middle], axis], low, high
        while i <= j:
            while i < high and now.x[now.ball_at[i], axis] < pivot:
                i += 1
            while j > low and pivot < now.x[now.ball_at[j], axis]:
                j -= 1
            if i <= j:
                held = now.ball_at[i]
                now.ball_at[i] = now.ball_at[j]
                now.ball_at[j] = held
                i, j = i + 1, j - 1
        is_between = j < middle and middle < i
        low, high = (i if j < middle else low), (j if middle < i else high)
        if is_between:
            break


@func
def build(now: dl.Frame, p: dl.Frame) -> None:
    balls, leaves = now.x.shape[0], now.boxes.shape[0] >> 1
    for i in range(balls):
        now.ball_at[i] = i
    width = leaves
    while width > 4:  # fewer are near each other in any order
        first = 0
        while first + (width >> 1) < balls:
            _split(now, first, first + (width >> 1), ti.min(first + width, balls) - 1)
            first += width
        width >>= 1
    for k in range(leaves):
        now.boxes[leaves + k] = ti.Vector([FAR * FAR] * 4)
        if k < balls:
            now.boxes[leaves + k], now.leaf_of[now.ball_at[k]] = _swept_box(now, p, now.ball_at[k]), leaves + k
    for turn in range(leaves - 1):
        node = leaves - 1 - turn
        now.boxes[node] = ti.min(now.boxes[2 * node], now.boxes[2 * node + 1])


@func
def refit(now: dl.Frame, p: dl.Frame, i: Value) -> None:
    """After ball i has started a new leg."""
    node = now.leaf_of[i]
    now.boxes[node] = _swept_box(now, p, i)
    while node > 1:
        node >>= 1
        now.boxes[node] = ti.min(now.boxes[2 * node], now.boxes[2 * node + 1])


@func
def next_overlap(now: dl.Frame, own: Value, after: Value) -> Value:
    """The next leaf whose box meets that of leaf `own`, or 0. Start with `after` = 0."""
    leaves, box = now.boxes.shape[0] >> 1, now.boxes[own]
    bound = -ti.Vector([box[2], box[3], box[0], box[1]])
    node, is_done_with = ti.max(after, 1), after > 0
    while node > 0:
        if is_done_with:
            while node & 1:
                node >>= 1
            node, is_done_with = (node + 1 if node else 0), False
        elif (now.boxes[node] - bound).max() > 0 or node == own or node >= leaves + now.x.shape[0]:
            is_done_with = True
        elif node < leaves:
            node *= 2
        else:
            break
    return node


@func
def ball_of(now: dl.Frame, leaf: Value) -> Value:
    return now.ball_at[leaf - (now.boxes.shape[0] >> 1)]
