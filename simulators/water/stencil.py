"""The stages of `physics.py` again, for the CPU: in place, in wide vectors, and with no history.

Without its velocities, Verlet's method is passes of one form, `y = a x + b (y - x) + c laplacian(x)`, after each of
which `x` and `y` swap. The first turns (height, velocity) into two heights, and the last turns them back.
The Laplacian is symmetric, so the adjoint is passes of that form too, and needs no saved state.
The two scalar parameters get their gradients from a tangent that is carried forward beside the state.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import difflab as dl
from difflab.engine.autograd.bridge import Call, Operation
from difflab.engine.backend.kernel import Faults, Kernel
from difflab.engine.backend.lanes import run
from difflab.engine.backend.language import Array, Lanes, Static, Value, func, ti
from difflab.engine.execution import buffers, divergence
from difflab.simulators.water import physics

_LANE_BYTES = 128  # two cache lines, to which torch aligns its memory, share the arithmetic on one index
_LAUNCH_CELLS = 2**25


@func
def _laplacian(x: Static, cells: Static, n: Value, pitch: Value, lanes: Static) -> Value:
    beside = run(cells, n * lanes - 1, lanes) + run(cells, n * lanes + 1, lanes)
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


_KERNEL = Kernel(
    _propagate, check_indices=False, settings={"real_matrix_scalarize": False, "make_cpu_multithreading_loop": False}
)


class StencilExecutor:
    """Within a step, `height - lift` obeys the free wave equation, so paddles need no kernel of their own."""

    def __init__(
        self, state: dl.State, parameters: Mapping[str, Tensor], boundary: str, substeps: int, limit: float
    ) -> None:
        self._operation, self._limit = _Propagate(boundary, substeps), limit
        batch, *size = state.height.shape
        self._decay = torch.exp(-parameters["damping"] / (2 * substeps)).expand(batch)
        self._kick = (parameters["courant"].square() / (2 * substeps)).expand(batch)
        self._footprints: list[Tensor] = []
        if parameters["paddles"].numel():
            self._footprints = physics.footprints(parameters["paddles"], parameters["paddle_radius"], size, boundary)
        padded_cells = max(batch, 1) * (size[0] + 2) * (size[1] + 32)
        self.longest_launch = 1 if self._footprints else max(1, _LAUNCH_CELLS // (padded_cells * substeps))
        self.bytes_per_step = max(1, 3 * state.height.nbytes // self.longest_launch)

    def advance(self, state: dl.State, actions: Tensor, every: int) -> dict[str, Tensor]:
        lift = physics.lift(actions[0], *self._footprints) if self._footprints else None
        height, velocity = self._operation(
            state.height if lift is None else state.height - lift,
            state.velocity,
            self._decay,
            self._kick,
            integers=(state.clock, every, len(actions) // every),
            reals=(self._limit,),
        )
        return {"height": height if lift is None else height + lift, "velocity": velocity}


@dataclasses.dataclass(frozen=True)
class _Propagate(Operation):
    """From a free surface to its kept frames. `decay` and `kick` are the factors of half a substep."""

    boundary: str
    substeps: int

    name = "the wave stencil"
    input_names = ("height", "velocity", "decay", "kick")
    result_count = 2

    def allocate(self, call: Call) -> list[Tensor]:
        return [field.new_empty(call.integers[2], *field.shape) for field in call.inputs[:2]]

    def forward(self, call: Call, outputs: Sequence[Tensor]) -> None:
        (clock, every, _), (limit,) = call.integers, call.reals
        starts = [field[None] for field in call.inputs[:2]]
        for kept, frames in zip(outputs, self._run(call, starts, [self._weights(call)]), strict=True):
            kept.copy_(frames[:, :, 0])
        if not divergence.within([*starts, *outputs], limit):
            histories = [torch.cat(pair).transpose(0, 1) for pair in zip(starts, outputs, strict=True)]
            divergence.check_history(
                dict(zip(self.input_names, histories, strict=False)), limit, clock, Fraction(1, every)
            )

    def backward(
        self, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor]:
        found: list[Tensor] = []
        if wanted[0] or wanted[1]:
            # Each pass takes the factor of y from the one after it in time, and the first pass's is left over.
            a, b, c = np.moveaxis(self._weights(call)[:, ::-1], 2, 0)
            later = np.concatenate([np.ones_like(b[:, :1]), b[:, :-1]], axis=1)
            transposed, scale = np.stack([a - b + later, later, c], axis=2), b[:, -1]
            velocity, height = self._run(call, [seed.flip(0) for seed in reversed(seeds)], [transposed], scale)
            both = height[-1, :, 0].clone(), velocity[-1, :, 0] * velocity.new_tensor(scale.copy())[:, None, None]
            found += [gradient for gradient, want in zip(both, wanted, strict=False) if want]
        for parameter in (2, 3):
            if wanted[parameter]:
                starts = [field[None] for field in call.inputs[:2]]
                layers = self._run(
                    call, starts, [self._weights(call), self._weights(call, self.input_names[parameter])]
                )
                products = [(seed * both[:, :, 1]).sum((0, 2, 3)) for seed, both in zip(seeds, layers, strict=True)]
                found.append(products[0] + products[1])
        return found

    def _weights(self, call: Call, by: str | None = None) -> NDArray[np.float64]:
        """(batch, passes, 3), or their derivative `by` a parameter. A middle pass joins two substeps' kicks."""
        dt, tables = 1 / self.substeps, []
        for d, k in zip(call.inputs[2].tolist(), call.inputs[3].tolist(), strict=True):
            table = {
                None: [[1 + dt * d, dt * d, dt * k], [1, -d * d, dt * (1 + d * d) * k], [0, -d / dt, d * k]],
                "decay": [[dt, dt, 0], [0, -2 * d, dt * 2 * d * k], [0, -1 / dt, k]],
                "kick": [[0, 0, dt], [0, 0, dt * (1 + d * d)], [0, 0, d]],
            }
            tables.append(table[by])
        weights = np.array(tables).reshape(-1, 3, 3)
        if by is None and call.inputs[0].dtype == torch.float32:
            # Where a = 1 + b must hold, rounding them apart would push level water ever higher.
            weights[:, :, :2] = np.round(weights[:, :, :2] * 2**22) / 2**22
        return weights.repeat([1, call.integers[1] * self.substeps - 1, 1], axis=1)

    def _run(
        self, call: Call, given: Sequence[Tensor], weights: Sequence[NDArray[np.float64]], scale: Any = 1.0
    ) -> list[Tensor]:
        """Pad the given frames of `x` and `y`. Returns the last `y` and `x`, (frames, batch, layers, rows, columns)."""
        example, frames = call.inputs[0], call.integers[2]
        batch, rows, columns = example.shape
        lanes = _LANE_BYTES // example.element_size()
        pitch = math.ceil((columns + 2) / lanes)
        z = buffers.zeros((batch, frames, 2, len(weights), rows + 2, pitch * lanes), example.dtype, example)
        inner = list(z[..., 1:-1, 1 : columns + 1].transpose(0, 2))
        for field, values in zip(inner, given, strict=True):
            field[: len(values), :, 0] = values
        table, scale = example.new_tensor(np.stack(weights, axis=1)), example.new_tensor(scale * np.ones(batch))
        sizes = frames, rows, columns, pitch, lanes, len(weights)
        _KERNEL.bind(z.view(-1, lanes), z.view(-1), table, scale, *sizes, self.boundary, batch == 1).run(
            Faults(z.device)
        )
        return inner if table.shape[2] % 2 else inner[::-1]
