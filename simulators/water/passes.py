"""Runs the passes of `stencil.py`, as a small simulator whose step is all the passes from one kept frame to the next.

It works in place on two scratch fields, (layers, rows, columns), whose ghost cells stand for the boundary.
A second layer is a tangent. The (a, b, c) of each layer and pass are `p.weights[layer, count]`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import difflab as dl
from difflab.language import Static, Value, func, ti

_LEFT = 16  # ghost columns on each side, so that rows start on a cache line


def padded(shape: Sequence[int]) -> tuple[int, int]:
    return shape[0] + 2, shape[1] + 2 * _LEFT


@dl.bookkeeping(check_indices=False)
def load(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    """In the adjoint, each frame also takes in its seeds."""
    for layer in ti.static(range(p.layers)):
        x, y = now.first[layer, i, j], now.second[layer, i, j]
        if ti.static(p.is_adjoint):
            rows, columns = now.first.shape[1:]
            x, y = p.scale * x + p.action[i * columns + j], y + p.action[(rows + i) * columns + j]
        now.x[layer, i + 1, j + _LEFT], now.y[layer, i + 1, j + _LEFT] = x, y


@func
def _ghosts(x: dl.Frame, p: dl.Frame, size: Value, before: Value, step: Value) -> None:
    """At both ends of a line of `size` cells, which starts one `step` after the cell `before`."""
    first, last = (size, 1) if ti.static(p.boundary == "periodic") else (1, size)
    for layer in ti.static(range(p.layers)):
        for ghost, source in ti.static(((0, first), (size + 1, last))):
            x[layer, before + ghost * step] = (
                0 if ti.static(p.boundary == "fixed") else x[layer, before + source * step]
            )


@dl.bookkeeping(check_indices=False)
def fill_ghosts(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    rows, columns = now.first.shape[1:]
    for i in range(rows):
        _ghosts(now.x, p, columns, ti.Vector([i + 1, _LEFT - 1]), ti.Vector([0, 1]))
    for j in range(columns):
        _ghosts(now.x, p, rows, ti.Vector([0, j + _LEFT]), ti.Vector([1, 0]))


@func
def _terms(now: dl.Frame, layer: Static, i: Value, j: Value) -> Value:
    """x, y - x and laplacian(x)."""
    own, beside = now.x[layer, i, j], now.x[layer, i, j - 1] + now.x[layer, i, j + 1]
    return own, now.y[layer, i, j] - own, now.x[layer, i - 1, j] + now.x[layer, i + 1, j] + beside - 4 * own


@dl.bookkeeping(check_indices=False)
def propagate(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    a, b, c = p.weights[0, p.count]
    own, gap, curvature = _terms(now, 0, i + 1, j + _LEFT)
    if ti.static(p.layers == 2):
        da, db, dc = p.weights[1, p.count]
        d_own, d_gap, d_curvature = _terms(now, 1, i + 1, j + _LEFT)
        carried = b * d_gap + c * d_curvature
        now.y[1, i + 1, j + _LEFT] = a * d_own + (carried + da * own + db * gap + dc * curvature)
    now.y[0, i + 1, j + _LEFT] = a * own + (b * gap + c * curvature)


@dl.bookkeeping(check_indices=False)
def store(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int, j: int) -> None:
    for layer in ti.static(range(p.layers)):
        next.first[layer, i, j] = now.y[layer, i + 1, j + _LEFT]
        next.second[layer, i, j] = now.x[layer, i + 1, j + _LEFT]


@functools.lru_cache(maxsize=16)
def _simulator(
    boundary: str, shape: tuple[int, ...], passes: int, is_adjoint: bool, dtype: torch.dtype
) -> dl.Simulator:
    layers, rows, columns = shape
    roles: list[dict[str, Any]] = [{"x": "x", "y": "y"}, {"x": "y", "y": "x"}]
    stages = [load.over(rows, columns)]
    for count in range(passes):
        stages += [fill_ghosts.bind(**roles[count % 2])] if boundary != "fixed" or count < 2 else []
        stages.append(propagate.over(rows, columns).bind(count=count, **roles[count % 2]))
    with torch.inference_mode(False):
        return dl.Simulator(
            state=dict.fromkeys(("first", "second"), torch.zeros(shape, device="cpu")),
            scratch=dict.fromkeys(("x", "y"), dl.transient((layers, *padded((rows, columns))))),
            parameters={"weights": np.zeros((layers, passes, 3)), "scale": 1.0},
            options={"boundary": boundary, "layers": layers, "is_adjoint": is_adjoint},
            stages=[*stages, store.over(rows, columns).bind(**roles[passes % 2])],
            action_size=2 * rows * columns * is_adjoint,
            limit=float("inf"),
            dtype=dtype,
            device="cpu",
        )


def run(boundary: str, starts: Sequence[Tensor], weights: NDArray[np.float64], frames: int) -> Sequence[Tensor]:
    """From the first `x` and `y` to the last `y` and `x` of each frame, (frames, batch, layers, rows, columns)."""
    _, layers, passes, _ = weights.shape
    first, second = (
        torch.stack([start, torch.zeros_like(start)], 1) if layers == 2 else start[:, None] for start in starts
    )
    sim = _simulator(boundary, tuple(first.shape[1:]), passes, False, first.dtype)
    try:
        path = dl.rollout(sim, sim.initial_state(first=first, second=second), frames, parameters={"weights": weights})
    except dl.SimulationError:  # the pool's own check then names the field that was not finite
        return [first.new_full((frames, *first.shape), torch.nan)] * 2
    return path.first[1:], path.second[1:]


def run_back(boundary: str, seeds: Sequence[Tensor], weights: NDArray[np.float64], scale: Tensor) -> Sequence[Tensor]:
    """The last frame comes first. Each starts from its seeds, plus the last `y` times `scale`, and the last `x`."""
    frames, batch, *shape = seeds[0].shape
    sim = _simulator(boundary, (1, *shape), weights.shape[1], True, scale.dtype)
    actions = torch.stack([seed.flip(0) if frames > 1 else seed for seed in seeds], 2).flatten(2)
    given = {"weights": weights[:, None], "scale": scale}
    try:
        end = dl.rollout(sim, sim.initial_state(batch), frames, actions=actions, parameters=given, every=frames)
    except dl.SimulationError:  # a seed was not finite
        return [scale.new_full((batch, *shape), torch.nan)] * 2
    return end.first[-1, :, 0], end.second[-1, :, 0]
