"""The op of `passes.py` for a GPU, whose threads share the cells of each pass, and then wait for each other.

The work arrays `x` and `y` are (batch, layers, rows, columns).
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

import difflab as dl
from difflab.language import Array, Static, Value, func, ti
from difflab.simulators.water.passes import read_weights, results_shape, weigh_terms
from difflab.simulators.water.physics import source_of


@func
def _neighbour(x: Static, pool: Value, layer: Static, i: Value, j: Value, boundary: Static) -> Value:
    row, column = source_of(i, x.shape[2], boundary), source_of(j, x.shape[3], boundary)
    is_open = ((row == i) & (column == j)) | ti.static(boundary != "fixed")
    return ti.select(is_open, x[pool, layer, row, column], 0)


@func
def _read_terms(x: Static, y: Static, pool: Value, layer: Static, i: Value, j: Value, boundary: Static) -> Value:
    own = x[pool, layer, i, j]
    vertical = _neighbour(x, pool, layer, i - 1, j, boundary) + _neighbour(x, pool, layer, i + 1, j, boundary)
    horizontal = _neighbour(x, pool, layer, i, j - 1, boundary) + _neighbour(x, pool, layer, i, j + 1, boundary)
    return ti.Vector([own, y[pool, layer, i, j] - own, vertical + horizontal - 4 * own])


@func
def _run_pass(x: Static, y: Static, weights: Static, count: Value, layers: Static, boundary: Static) -> None:
    for pool, i, j in ti.ndrange(x.shape[0], x.shape[2], x.shape[3]):
        terms = ti.Matrix.rows([_read_terms(x, y, pool, layer, i, j, boundary) for layer in range(layers)])
        values = weigh_terms(read_weights(weights, pool, count, layers), terms)
        for layer in ti.static(range(layers)):
            y[pool, layer, i, j] = values[layer]


def _work_shape(weights: Tensor, *inputs: Any) -> Sequence[int]:
    return *weights.shape[:2], *inputs[-1].shape[2:]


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
        batch, rows, columns, passes = x.shape[0], x.shape[2], x.shape[3], weights.shape[2]
        given, kept = x_inputs.shape[0] - 1 - frame, frame - (frames - kept_frames)
        if given >= 0:
            for pool, i, j in ti.ndrange(batch, rows, columns):
                x[pool, 0, i, j] = scales[pool] * x[pool, 0, i, j] + x_inputs[given, pool, i, j]
                y[pool, 0, i, j] = y[pool, 0, i, j] + y_inputs[given, pool, i, j]
        for count in range(passes):
            if count % 2 == 0:
                _run_pass(x, y, weights, count, layers, boundary)
            else:
                _run_pass(y, x, weights, count, layers, boundary)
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
