"""The op that runs the passes of `stencil.py` for many frames, in place, with one tile for each thread of a CPU.

A frame is all the passes from one kept state to the next. A tile is a whole pool, or a band of its rows with a halo.
A tile's edges are treated as the pool's boundary. Where they are not, the error moves one row in each pass, and so
stays within the halo.

The work arrays `x` and `y` are (tiles, layers, cells). A second layer is a tangent. The rows lie end to end, with ghost
cells around them that stand for the boundary, so that a pass is one long loop.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import difflab as dl
from difflab.language import Array, Static, Value, func, ti

_ALIGNMENT = 16  # cells, so that each row is whole vectors and starts on a cache line
_LEAST_BAND_CELLS = 2**14


def padded(shape: Sequence[int]) -> tuple[int, int]:
    rows, columns = shape
    return rows + 2, _ALIGNMENT * math.ceil((columns + 2) / _ALIGNMENT)


class _Tiling(NamedTuple):
    bands: int  # of each pool
    tile_rows: int  # with the halo
    row_stride: int
    band_rows: int  # without it


def _choose_tiling(batch: int, rows: int, columns: int, halo: int, boundary: str) -> _Tiling:
    threads = torch.get_num_threads() // max(batch, 1)
    bands = max(1, min(threads, rows // (2 * halo), rows * columns // _LEAST_BAND_CELLS))
    band_rows = math.ceil(rows / bands)
    if boundary == "periodic" and bands > 1:
        tile_rows = band_rows + 2 * halo
    else:
        tile_rows = min(band_rows + min(bands - 1, 2) * halo, rows)
    return _Tiling(bands, tile_rows, padded((rows, columns))[1], band_rows)


@func
def _cell(i: Value, j: Value, shape: Value) -> Value:
    """Where a tile's row i and column j lie. `shape` is the tile's rows, its columns, and the stride of its rows."""
    return (i + 1) * shape[2] + j


@func
def _fill_ghosts(x: Static, tile: Value, layer: Static, shape: Value, boundary: Static) -> None:
    rows, columns = shape[0], shape[1]
    left, right = (columns - 1, 0) if ti.static(boundary == "periodic") else (0, columns - 1)
    top, bottom = (rows - 1, 0) if ti.static(boundary == "periodic") else (0, rows - 1)
    for i in range(rows):
        for ghost, source in ti.static(((-1, left), (columns, right))):
            value = 0 if ti.static(boundary == "fixed") else x[tile, layer, _cell(i, source, shape)]
            x[tile, layer, _cell(i, ghost, shape)] = value
    if ti.static(boundary != "fixed"):  # there the ghost rows stay zero
        for j in range(columns):
            for ghost, source in ti.static(((-1, top), (rows, bottom))):
                x[tile, layer, _cell(ghost, j, shape)] = x[tile, layer, _cell(source, j, shape)]


@func
def _read_terms(x: Static, y: Static, tile: Value, layer: Static, cell: Value, row_stride: Value) -> Value:
    own = x[tile, layer, cell]
    vertical = x[tile, layer, cell - row_stride] + x[tile, layer, cell + row_stride]
    horizontal = x[tile, layer, cell - 1] + x[tile, layer, cell + 1]
    return ti.Vector([own, y[tile, layer, cell] - own, vertical + horizontal - 4 * own])


@func
def weigh_terms(weights: Value, terms: Value) -> Value:
    """The new `y` in each layer. Both have a row for each: of (a, b, c), and of x, y - x and laplacian(x)."""
    a, b, c = weights[0, 0], weights[0, 1], weights[0, 2]
    value = a * terms[0, 0] + (b * terms[0, 1] + c * terms[0, 2])
    if ti.static(weights.n == 1):
        return ti.Vector([value])
    else:
        by_weights = weights[1, :].dot(terms[0, :])
        return ti.Vector([value, a * terms[1, 0] + (b * terms[1, 1] + c * terms[1, 2] + by_weights)])


@func
def read_weights(weights: Static, pool: Value, count: Value, layers: Static) -> Value:
    return ti.Matrix([[weights[pool, layer, count, k] for k in range(3)] for layer in range(layers)])


@func
def _run_pass(x: Static, y: Static, tile: Value, shape: Value, weights: Value, boundary: Static) -> None:
    """What is computed between the rows reaches no cell."""
    for layer in ti.static(range(weights.n)):
        _fill_ghosts(x, tile, layer, shape, boundary)
    for cell in range(_cell(0, 0, shape), _cell(shape[0], 0, shape)):
        terms = ti.Matrix.rows([_read_terms(x, y, tile, layer, cell, shape[2]) for layer in range(weights.n)])
        values = weigh_terms(weights, terms)
        for layer in ti.static(range(weights.n)):
            y[tile, layer, cell] = values[layer]


@func
def _run_frame(
    x: Static, y: Static, tile: Value, shape: Value, weights: Static, pool: Value, layers: Static, boundary: Static
) -> None:
    """Leaves in `x` what the last pass read, and in `y` what it wrote."""
    passes = weights.shape[2]
    for count in range(passes):
        own = read_weights(weights, pool, count, layers)
        if count % 2 == 0:
            _run_pass(x, y, tile, shape, own, boundary)
        else:
            _run_pass(y, x, tile, shape, own, boundary)
    if passes % 2 == 0:
        for cell in range(x.shape[2]):
            for layer in ti.static(range(layers)):
                x[tile, layer, cell], y[tile, layer, cell] = y[tile, layer, cell], x[tile, layer, cell]


def _work_shape(weights: Tensor, bands: int, tile_rows: int, row_stride: int, *_: object) -> Sequence[int]:
    batch, layers = weights.shape[:2]
    return batch * bands, layers, (tile_rows + 2) * row_stride


def results_shape(*inputs: Any) -> Sequence[int]:
    *_, kept_frames, x_inputs, _ = inputs
    return kept_frames, *x_inputs.shape[1:]


@dl.op(
    outputs={"x": _work_shape, "y": _work_shape, "x_results": results_shape, "y_results": results_shape},
    check_indices=False,
    check_order=False,  # no two tiles write one row of the results
)
def _run_frames(
    weights: Array,
    bands: int,
    tile_rows: int,
    row_stride: int,
    band_rows: int,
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
    for tile in range(x.shape[0]):
        rows, columns = x_inputs.shape[2], x_inputs.shape[3]
        pool, band_top = tile // bands, tile % bands * band_rows
        tile_top = band_top - (tile_rows - band_rows) // 2
        if ti.static(boundary != "periodic"):
            tile_top = ti.math.clamp(tile_top, 0, rows - tile_rows)
        shape, scale = ti.Vector([tile_rows, columns, row_stride]), scales[pool]
        for frame in range(frames):
            given, kept = x_inputs.shape[0] - 1 - frame, frame - (frames - kept_frames)
            for i in range(tile_rows if given >= 0 else 0):
                row = (tile_top + i) % rows
                for j in range(columns):
                    cell = _cell(i, j, shape)
                    x[tile, 0, cell] = scale * x[tile, 0, cell] + x_inputs[given, pool, row, j]
                    y[tile, 0, cell] = y[tile, 0, cell] + y_inputs[given, pool, row, j]
            _run_frame(x, y, tile, shape, weights, pool, layers, boundary)
            for row in range(band_top, ti.min(band_top + band_rows, rows) if kept >= 0 else 0):
                for j in range(columns):
                    cell = _cell(row - tile_top, j, shape)
                    x_results[kept, pool, row, j] = scale * x[tile, layers - 1, cell]
                    y_results[kept, pool, row, j] = y[tile, layers - 1, cell]


def run_frames(
    boundary: str, inputs: Sequence[Tensor], weights: Tensor, scales: Tensor, frames: int, kept_frames: int
) -> Sequence[Tensor]:
    """`x` and `y` after each of the last `kept_frames`, both (kept_frames, batch, rows, columns).

    Args:
        inputs: What is added to `x` and to `y`, which start as zeros, before the first frames. The last comes first.
        weights: Each pass's (a, b, c): (batch, layers, passes, 3). With a second layer, the tangents are returned.
        scales: For each pool, a factor of `x` after a frame. It must be 1 unless every frame has an input.
    """
    (_, batch, rows, columns), (_, layers, passes, _) = inputs[0].shape, weights.shape
    tiling = _choose_tiling(batch, rows, columns, frames * passes, boundary)
    _, _, x, y = _run_frames(weights, *tiling, scales, layers, boundary, frames, kept_frames, *inputs)
    return x, y
