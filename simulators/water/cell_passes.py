"""The op of `passes.py` for a GPU, whose threads share the cells of each pass, and then wait for each other.

The work arrays `x` and `y` are (batch, layers, rows, columns), with spare rows whose values reach no cell.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

import difflab as dl
from difflab.language import Array, Static, Value, func, ti
from difflab.simulators.water.passes import read_weights, results_shape, weigh_terms
from difflab.simulators.water.physics import source_of

_STRIP = 4  # rows that one thread takes at once, so that it has many loads under way


@func
def _read_cell(x: Static, pool: Value, layer: Static, place: Value, size: Value, boundary: Static) -> Value:
    row, column = source_of(place[0], size[0], boundary), source_of(place[1], size[1], boundary)
    is_open = ((row == place[0]) & (column == place[1])) | ti.static(boundary != "fixed")
    return ti.select(is_open, x[pool, layer, row, column], 0)


@func
def _read_terms(x: Static, y: Static, pool: Value, layer: Static, place: Value, size: Value, boundary: Static) -> Value:
    own, up, down, left, right = [
        _read_cell(x, pool, layer, place + ti.Vector(step), size, boundary)
        for step in ti.static(((0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)))
    ]
    return ti.Vector([own, y[pool, layer, place[0], place[1]] - own, (up + down) + (left + right) - 4 * own])


@func
def _run_pass(
    x: Static, y: Static, size: Value, weights: Static, count: Value, layers: Static, boundary: Static
) -> None:
    for pool, strip, j in ti.ndrange(x.shape[0], x.shape[2] // _STRIP, size[1]):
        own, values = read_weights(weights, pool, count, layers), ti.Matrix.zero(float, _STRIP, layers)
        for k in ti.static(range(_STRIP)):
            place = ti.Vector([_STRIP * strip + k, j])
            terms = ti.Matrix.rows([_read_terms(x, y, pool, layer, place, size, boundary) for layer in range(layers)])
            values[k, :] = weigh_terms(own, terms)
        for k, layer in ti.static(ti.ndrange(_STRIP, layers)):
            y[pool, layer, _STRIP * strip + k, j] = values[k, layer]


def _work_shape(weights: Tensor, *inputs: Any) -> Sequence[int]:
    rows, columns = inputs[-1].shape[2:]
    return *weights.shape[:2], _STRIP * math.ceil(rows / _STRIP) + 1, columns


@dl.op(
    outputs={"x": _work_shape, "y": _work_shape, "x_results": results_shape, "y_results": results_shape},
    check_indices=False,
)
def _run_frames(
    weights: Array,
    scales: Array,
    layers: Static,
    boundary: Static,
    frames: int,
    kept_frames: int,
    x_inputs: Array,
    y_inputs: Array,
    x: Array,
    y: Array,
    x_results: Array,
    y_results: Array,
) -> None:
    for frame in range(frames):
        batch, rows, columns, passes = x.shape[0], x_inputs.shape[2], x_inputs.shape[3], weights.shape[2]
        given, kept = x_inputs.shape[0] - 1 - frame, frame - (frames - kept_frames)
        if given >= 0:
            for pool, i, j in ti.ndrange(batch, rows, columns):
                x[pool, 0, i, j] = scales[pool] * x[pool, 0, i, j] + x_inputs[given, pool, i, j]
                y[pool, 0, i, j] = y[pool, 0, i, j] + y_inputs[given, pool, i, j]
        for count in range(passes):
            if count % 2 == 0:
                _run_pass(x, y, ti.Vector([rows, columns]), weights, count, layers, boundary)
            else:
                _run_pass(y, x, ti.Vector([rows, columns]), weights, count, layers, boundary)
        if passes % 2 == 0:
            for pool, layer, i, j in ti.ndrange(batch, layers, rows, columns):
                x[pool, layer, i, j], y[pool, layer, i, j] = y[pool, layer, i, j], x[pool, layer, i, j]
        if kept >= 0:
            for pool, i, j in ti.ndrange(batch, rows, columns):
                x_results[kept, pool, i, j] = scales[pool] * x[pool, layers - 1, i, j]
                y_results[kept, pool, i, j] = y[pool, layers - 1, i, j]


def run_frames(
    boundary: str, inputs: Sequence[Tensor], weights: Tensor, scales: Tensor, frames: int, kept_frames: int
) -> Sequence[Tensor]:
    """As `passes.run_frames`."""
    _, _, x, y = _run_frames(weights, scales, weights.shape[1], boundary, frames, kept_frames, *inputs)
    return x, y
