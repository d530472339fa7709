"""The stages of `physics.py` again, for the CPU: in place, a cache line at a time, and with no history.

Verlet's kicks and drifts are all passes of one form, `y = a y + b laplacian(x); x = c x + d y`. The Laplacian
is symmetric, so the adjoint is the same passes in reverse with `x` and `y` swapped, and needs no saved state.
The two scalar parameters get their gradients from a tangent that is carried forward beside the state.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import torch
from torch import Tensor

import difflab as dl
from difflab.engine import divergence
from difflab.engine.bridge import Call, Operation
from difflab.engine.kernel import Faults, Kernel
from difflab.engine.language import Array, Lanes, Static, Value, func, ti
from difflab.simulators.water import physics

_LANE_BYTES = 64  # vector loads are aligned, and torch aligns its memory to this
_BLOCK = 4  # vectors a turn of the inner loop
_SPARE_ROWS = 2 + _BLOCK  # two of ghosts, and room for the last block to run over
_LAUNCH_CELLS = 2**25


@func
def _laplacian(x: Static, n: Value, pitch: Value, lanes: Static) -> Value:
    before, centre, after = x[n - 1], x[n], x[n + 1]
    left = ti.Vector([before[lanes - 1]] + [centre[k] for k in ti.static(range(lanes - 1))])
    right = ti.Vector([centre[k + 1] for k in ti.static(range(lanes - 1))] + [after[0]])
    return x[n - pitch] + x[n + pitch] + left + right - 4 * centre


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
    x: Lanes,
    y: Lanes,
    x_cells: Array,
    weights: Array,
    frames: int,
    substeps: int,
    rows: int,
    columns: int,
    pitch: int,
    lanes: Static,
    layers: Static,
    boundary: Static,
    is_alone: Static,
) -> None:
    """`x` and `y` are (batch, frames, layers, padded rows, pitch), flattened. A second layer is a tangent.

    Each frame adds the one before it to itself, and runs the passes: `weights[env, layer, kind]` holds
    (a, b, c, d) for the first, every middle and the last. `x_cells` is `x`'s memory as single numbers.
    """
    ti.loop_config(block_dim=1, serialize=is_alone)  # waking a worker thread can cost more than the work
    for env in range(weights.shape[0]):
        layer_size = (rows + _SPARE_ROWS) * pitch
        for frame in range(frames):
            start = (env * frames + frame) * layers * layer_size
            for n in range(ti.min(frame, 1) * layers * layer_size):
                x[start + n] = x[start + n] + x[start + n - layers * layer_size]  # `+=` would be atomic
                y[start + n] = y[start + n] + y[start + n - layers * layer_size]
            for count in range(substeps + 1):
                kind = ti.select(count == substeps, 2, ti.min(count, 1))
                a, b, c, d = [weights[env, 0, kind, k] for k in ti.static(range(4))]
                da, db = [weights[env, layers - 1, kind, k] for k in ti.static(range(2))]
                for layer in ti.static(range(layers)):
                    size = ti.Vector([rows, columns])
                    _fill_ghosts(x, x_cells, start + layer * layer_size, size, pitch, lanes, boundary)
                for block in range(((rows + 1) * pitch + _BLOCK - 1) // _BLOCK):
                    n = start + pitch + block * _BLOCK
                    curvature = [_laplacian(x, n + k, pitch, lanes) for k in ti.static(range(_BLOCK))]
                    for k in ti.static(range(_BLOCK)):
                        if ti.static(layers == 2):
                            m = n + k + layer_size
                            y[m] = a * y[m] + b * _laplacian(x, m, pitch, lanes) + da * y[n + k] + db * curvature[k]
                        y[n + k] = a * y[n + k] + b * curvature[k]
                    for layer, k in ti.static(ti.ndrange(layers, _BLOCK)):
                        behind = n + k + layer * layer_size - pitch  # no stencil of this pass looks there again
                        x[behind] = c * x[behind] + d * y[behind]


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
        padded_cells = max(batch, 1) * (size[0] + _SPARE_ROWS) * (size[1] + 16)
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
            # A drift follows each kick but the last, whichever way time runs.
            a, b, c, d = self._weights(call).unbind(-1)
            transposed = torch.stack([c, b.flip(1), a.flip(1), d], dim=-1)
            velocity, height = self._run(call, [seed.flip(0) for seed in reversed(seeds)], [transposed])
            found += [field[-1, :, 0].clone() for field, want in zip((height, velocity), wanted, strict=False) if want]
        for parameter in (2, 3):
            if wanted[parameter]:
                starts = [field[None] for field in call.inputs[:2]]
                layers = self._run(call, starts, [self._weights(call), self._rates(call, self.input_names[parameter])])
                products = [(seed * both[:, :, 1]).sum((0, 2, 3)) for seed, both in zip(seeds, layers, strict=True)]
                found.append(products[0] + products[1])
        return found

    def _weights(self, call: Call) -> Tensor:
        """(batch, 3, 4). A middle pass joins the kicks that end one substep and start the next."""
        dt = 1 / self.substeps
        table = [
            [[decay, kick, 1, dt], [decay**2, (1 + decay**2) * kick, 1, dt], [decay, decay * kick, 1, 0]]
            for decay, kick in zip(call.inputs[2].tolist(), call.inputs[3].tolist(), strict=True)
        ]
        return call.inputs[0].new_tensor(table).view(-1, 3, 4)

    def _rates(self, call: Call, parameter: str) -> Tensor:
        """The derivative of `_weights`."""
        table = [
            [[1, 0, 0, 0], [2 * decay, 2 * decay * kick, 0, 0], [1, kick, 0, 0]]
            if parameter == "decay"
            else [[0, 1, 0, 0], [0, 1 + decay**2, 0, 0], [0, decay, 0, 0]]
            for decay, kick in zip(call.inputs[2].tolist(), call.inputs[3].tolist(), strict=True)
        ]
        return call.inputs[0].new_tensor(table).view(-1, 3, 4)

    def _run(self, call: Call, given: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        """Pad the given frames of `x` and `y`. Returns (frames, batch, layers, rows, columns)."""
        example, (_, every, frames) = call.inputs[0], call.integers
        batch, rows, columns = example.shape
        lanes = _LANE_BYTES // example.element_size()
        pitch = math.ceil((columns + 2) / lanes)
        x, y = (example.new_zeros(batch, frames, len(weights), rows + _SPARE_ROWS, pitch * lanes) for _ in range(2))
        inner = [padded[..., 1 : rows + 1, 1 : columns + 1].transpose(0, 1) for padded in (x, y)]
        for field, values in zip(inner, given, strict=True):
            field[: len(values), :, 0] = values
        _KERNEL.bind(
            x.view(-1, lanes),
            y.view(-1, lanes),
            x.view(-1),
            torch.stack(list(weights), dim=1),
            frames,
            every * self.substeps,
            rows,
            columns,
            pitch,
            lanes,
            len(weights),
            self.boundary,
            batch == 1,
        ).run(Faults(example.device))
        return inner
