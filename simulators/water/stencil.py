"""The stages of `physics.py` again, for the CPU: in place, in wide vectors, and with no history.

Without its velocities, Verlet's method is passes of one form, `y = a x + b (y - x) + c laplacian(x)`, after each of
which `x` and `y` swap. The first turns (height, velocity) into two heights, and the last turns them back.
The Laplacian is symmetric, so the adjoint is passes of that form too, and needs no saved state.
The two scalar parameters get their gradients from a tangent that is carried forward beside the state.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.engine import simd
from difflab.language import Array, Lanes, Static, Value, func, ti
from difflab.simulators.water import physics

_LANE_BYTES = 128  # two cache lines, to which torch aligns its memory, share the arithmetic on one index
_LAUNCH_CELLS = 2**25


@func
def _laplacian(x: Static, cells: Static, n: Value, pitch: Value, lanes: Static) -> Value:
    beside = simd.run(cells, n * lanes - 1, lanes) + simd.run(cells, n * lanes + 1, lanes)
    return x[n - pitch] + x[n + pitch] + beside - 4 * x[n]


@func
def _fill_ghosts(
    x: Static, cells: Static, start: Value, size: Value, pitch: Value, lanes: Static, boundary: Static
) -> None:
    """Give the ring of cells around the grid the values that stand for its boundary."""
    kept = ti.static(boundary != "fixed")
    first = size if ti.static(boundary == "periodic") else ti.Vector([1, 1])
    last = size + 1 - first
    for n in range(pitch):
        x[start + n] = kept * x[start + first[0] * pitch + n]
        x[start + (size[0] + 1) * pitch + n] = kept * x[start + last[0] * pitch + n]
    for row in range(size[0]):
        left = (start + (row + 1) * pitch) * lanes
        cells[left], cells[left + size[1] + 1] = kept * cells[left + first[1]], kept * cells[left + last[1]]


def _propagate(
    z: Lanes,
    cells: Array,
    weights: Array,
    scale: Array,
    frames: int,
    rows: int,
    columns: int,
    pitch: int,
    lanes: Static,
    layers: Static,
    boundary: Static,
    is_alone: Static,
) -> None:
    """`z` is (batch, frames, 2, layers, padded rows, pitch), flattened, and `cells` its memory as single numbers.

    A second layer is a tangent. Each frame runs the passes, whose (a, b, c) are `weights[env, layer, count]`. Before
    that it adds the last frame's `y`, times `scale`, to its `x`, and the last frame's `x` to its `y`.
    """
    ti.loop_config(block_dim=1, serialize=is_alone)  # waking a worker thread can cost more than the work
    for env in range(weights.shape[0]):
        layer_size, passes = (rows + 2) * pitch, weights.shape[2]
        size = layers * layer_size
        for frame in range(frames):
            start = (env * frames + frame) * 2 * size
            for n in range(start, start + ti.min(frame, 1) * size):
                z[n] = z[n] + scale[env] * z[n - (1 + passes % 2) * size]  # `+=` would be atomic
                z[n + size] = z[n + size] + z[n - (2 - passes % 2) * size]
            for count in range(passes):
                x, to_y = start + count % 2 * size, (1 - count % 2 * 2) * size
                a, b, c = [weights[env, 0, count, k] for k in ti.static(range(3))]
                da, db, dc = [weights[env, layers - 1, count, k] for k in ti.static(range(3))]
                for layer in ti.static(range(layers)):
                    _fill_ghosts(z, cells, x + layer * layer_size, ti.Vector([rows, columns]), pitch, lanes, boundary)
                for n in range(x + pitch, x + (rows + 1) * pitch):
                    own, gap, curvature = z[n], z[n + to_y] - z[n], _laplacian(z, cells, n, pitch, lanes)
                    if ti.static(layers == 2):
                        m = n + layer_size
                        carried = b * (z[m + to_y] - z[m]) + c * _laplacian(z, cells, m, pitch, lanes)
                        z[m + to_y] = a * z[m] + (carried + da * own + db * gap + dc * curvature)
                    z[n + to_y] = a * own + (b * gap + c * curvature)


_KERNEL = simd.Kernel(
    _propagate, check_indices=False, settings={"real_matrix_scalarize": False, "make_cpu_multithreading_loop": False}
)


@dataclasses.dataclass(frozen=True)
class Stencil(dl.Operation):
    """Within a step, `height - lift` obeys the free wave equation, so paddles need no kernel of their own."""

    boundary: str
    substeps: int
    has_paddles: bool

    def longest(self, now: Any) -> int:
        """It pads each row to whole vectors, and has three weights a substep. The stages check their own sizes."""
        batch, rows, columns = now.height.shape
        cells = max(batch, 1) * (rows + 2) * (columns + 33)
        if not now.height.is_cpu or 2 * max(cells, 3 * max(batch, 1) * self.substeps) > arguments.MOST:
            return 0
        return 1 if self.has_paddles else max(1, _LAUNCH_CELLS // (cells * self.substeps))

    def forward(self, now: Any, p: Any, every: int) -> Mapping[str, Tensor]:
        lift = self._lift(p)
        starts = self._starts(now, lift)
        height, velocity = (field[:, :, 0] for field in self._run(p, every, starts, [self._weights(p, every)]))
        return {"height": height if lift is None else height + lift, "velocity": velocity}

    def backward(
        self, now: Any, p: Any, every: int, seeds: Mapping[str, Tensor], wanted: Collection[str]
    ) -> Mapping[str, Tensor]:
        found, by_field = {}, [seeds["height"], seeds["velocity"]]
        if set(wanted) - {"p.courant", "p.damping"}:
            # Each pass takes the factor of y from the one after it in time, and the first pass's is left over.
            a, b, c = np.moveaxis(self._weights(p, every)[:, ::-1], 2, 0)
            later = np.concatenate([np.ones_like(b[:, :1]), b[:, :-1]], axis=1)
            transposed, scale = np.stack([a - b + later, later, c], axis=2), b[:, -1]
            velocity, height = self._run(p, every, [seed.flip(0) for seed in reversed(by_field)], [transposed], scale)
            found["now.height"] = height[-1, :, 0].clone()
            found["now.velocity"] = velocity[-1, :, 0] * velocity.new_tensor(scale.copy())[:, None, None]
            found["p.action"] = torch.zeros_like(p.action)
            if self.has_paddles:  # lift[i, j] is the sum over paddles of action down[i] across[j]
                by_lift, action = seeds["height"][0] - found["now.height"], p.action[0, :, :, None]
                by_down = p.across @ by_lift.mT
                found |= {"p.action": (by_down * p.down).sum(2)[None], "p.down": action * by_down}
                found |= {"p.across": action * (p.down @ by_lift)} if "p.across" in wanted else {}
        for name in (name for name in ("courant", "damping") if f"p.{name}" in wanted):
            weights = [self._weights(p, every), self._weights(p, every, by=name)]
            layers = self._run(p, every, self._starts(now, self._lift(p)), weights)
            products = [(seed * both[:, :, 1]).sum((0, 2, 3)) for seed, both in zip(by_field, layers, strict=True)]
            found[f"p.{name}"] = products[0] + products[1]
        return found

    def _lift(self, p: Any) -> Tensor | None:
        return physics.lift(p.action[0], p.down, p.across) if self.has_paddles else None

    def _starts(self, now: Any, lift: Tensor | None) -> list[Tensor]:
        return [(now.height if lift is None else now.height - lift)[None], now.velocity[None]]

    def _weights(self, p: Any, every: int, by: str | None = None) -> NDArray[np.float64]:
        """(batch, passes, 3), or their derivative `by` a parameter. A middle pass joins two substeps' kicks."""
        dt, batch, tables = 1 / self.substeps, p.action.shape[1], []
        decay = torch.exp(p.damping / (-2 * self.substeps))
        for d, courant in zip(decay.expand(batch).tolist(), p.courant.expand(batch).tolist(), strict=True):
            k = courant**2 * dt / 2  # with d, the kick and the decay of half a substep
            factor, table = {
                None: (1, [[1 + dt * d, dt * d, dt * k], [1, -d * d, dt * (1 + d * d) * k], [0, -d / dt, d * k]]),
                "damping": (-d * dt / 2, [[dt, dt, 0], [0, -2 * d, dt * 2 * d * k], [0, -1 / dt, k]]),
                "courant": (courant * dt, [[0, 0, dt], [0, 0, dt * (1 + d * d)], [0, 0, d]]),
            }[by]
            tables.append(factor * np.array(table))
        weights = np.array(tables).reshape(-1, 3, 3)
        if by is None and p.action.dtype == torch.float32:
            # Where a = 1 + b must hold, rounding them apart would push level water ever higher.
            weights[:, :, :2] = np.round(weights[:, :, :2] * 2**22) / 2**22
        return weights.repeat([1, every * self.substeps - 1, 1], axis=1)

    def _run(
        self, p: Any, every: int, given: Sequence[Tensor], weights: Sequence[NDArray[np.float64]], scale: Any = 1.0
    ) -> list[Tensor]:
        """Pad the given frames of `x` and `y`. Returns the last `y` and `x`, (frames, batch, layers, rows, columns)."""
        example, frames = given[0], len(p.action) // every
        _, batch, rows, columns = example.shape
        lanes = _LANE_BYTES // example.element_size()
        pitch = math.ceil((columns + 2) / lanes)
        z = simd.aligned_zeros((batch, frames, 2, len(weights), rows + 2, pitch * lanes), example.dtype, example)
        inner = list(z[..., 1:-1, 1 : columns + 1].transpose(0, 2))
        for field, values in zip(inner, given, strict=True):
            field[: len(values), :, 0] = values
        table, scale = example.new_tensor(np.stack(weights, axis=1)), example.new_tensor(scale * np.ones(batch))
        sizes = frames, rows, columns, pitch, lanes, len(weights)
        _KERNEL.bind(z.view(-1, lanes), z.view(-1), table, scale, *sizes, self.boundary, batch == 1).run(
            simd.Faults(z.device)
        )
        return inner if table.shape[2] % 2 else inner[::-1]
