"""Dense tanh layers as stages. Neurons go in blocks of `LANES`, each of which is one vector."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import difflab as dl
from difflab import arguments
from difflab.engine import simd
from difflab.engine.backend import torch_internals
from difflab.engine.calls import Method, is_intercepted
from difflab.engine.execution import divergence
from difflab.engine.model.control import OBSERVATION, Control, Plant, Sensors, Wiring, act, with_goal
from difflab.engine.model.program import LANES, POLICY, Scratch
from difflab.language import Value, func, ti

_UNROLLED, _NEURONS = 8, 2  # inputs, and neurons, a turn; more take longer to compile and gain little
_LINEAR = nn.Linear.forward


@func
def _limited(x: Value) -> Value:
    return ti.min(ti.max(x, -9.0), 9.0)


@func
def _tanh_of_half(near: Value) -> Value:
    """To float32 rounding, in arithmetic that vectorises: Lambert's continued fraction."""
    square = near * near
    top = (near * square) * (square * (378 / 32) + 17325 / 8) + near * (
        square * square * (square * (1 / 128)) + 135135 / 2
    )
    return top / ((square * square) * (square * (28 / 64) + 3150 / 16) + (square * (62370 / 4) + 135135))


@func
def _doubled(tanh: Value) -> Value:
    return 2 * tanh / (1 + tanh * tanh)


def _weights_gradient(now: dl.Frame, next: dl.Frame, p: dl.Frame, grad: dl.Frame) -> Tensor:
    """One matrix product, which is several times faster than a sum at every step."""
    return torch.mm(now.inputs.flatten(0, 1).T, grad.now.sums.flatten(0, 1)).unsqueeze(0)


@dl.stage(finish={"weights": _weights_gradient}, check_indices=False)
def weigh(now: dl.Frame, next: dl.Frame, p: dl.Frame, turn: int, block: int) -> None:
    total = ti.Vector.zero(float, LANES)
    for k in ti.static(range(_UNROLLED)):
        total += p.weights.blocks[(turn * _UNROLLED + k) * p.row + block] * now.inputs[turn * _UNROLLED + k]
    now.sums.blocks[block] += total


@dl.stage(check_indices=False)
def weigh_by_neuron(now: dl.Frame, next: dl.Frame, p: dl.Frame, turn: int, block: int) -> None:
    """The same sums. Adding across lanes is slow: `weigh` does it in its adjoint, and this does not."""
    inputs = now.inputs.blocks[block]
    for k in ti.static(range(_NEURONS)):
        now.sums[turn * _NEURONS + k] += p.weights.blocks[(turn * _NEURONS + k) * p.row + block].dot(inputs)


@dl.stage(check_indices=False)
def activate_single(now: dl.Frame, next: dl.Frame, p: dl.Frame, block: int) -> None:
    now.outputs.blocks[block] = _doubled(_tanh_of_half(_limited(now.sums.blocks[block] + p.bias.blocks[block])))


@dl.stage(check_indices=False)
def limit_sums(now: dl.Frame, next: dl.Frame, p: dl.Frame, block: int) -> None:
    """With the next, the same as `activate_single`, whose expression is too deep for LLVM to vectorise."""
    now.outputs.blocks[block] = _limited(now.sums.blocks[block] + p.bias.blocks[block])


@dl.bookkeeping(check_indices=False, check_order=False)  # the twin of `limit_sums` has the gradient of both
def activate_limited(now: dl.Frame, next: dl.Frame, p: dl.Frame, block: int) -> None:
    now.outputs.blocks[block] = _doubled(_tanh_of_half(now.outputs.blocks[block]))


@dl.stage(check_indices=False)
def activate_double(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    now.outputs[i] = ti.tanh(now.sums[i] + p.bias[i])


def runs_as_written(policy: nn.Module, forward: Method, layers: Sequence[nn.Module]) -> bool:
    """Whether calling the policy would do no more than its built-in `forward` on these plain layers."""
    if is_intercepted(policy, forward) or torch_internals.has_global_backward_hooks():
        return False
    return all(
        type(layer) is nn.Linear and layer.bias is not None and not is_intercepted(layer, _LINEAR) for layer in layers
    )


def dense_control(plant: Plant, sensors: Sensors, goal_size: int, layers: Sequence[nn.Linear]) -> Control:
    pairs = [(layer.weight, layer.bias) for layer in layers]
    shapes = tuple(weight.shape for weight, _ in pairs)
    _check_sizes(shapes, sensors.size + goal_size, plant.action_size)
    _check_values(plant.example, [tensor for pair in pairs for tensor in pair])
    wiring = _wiring(sensors, goal_size, shapes, plant.example.dtype)
    parameters: dict[str, Tensor] = {}
    for number, (weight, bias) in enumerate(pairs):
        whole = _padded(_padded(weight.unsqueeze(0), 1), 2)
        laid_out = whole.transpose(1, 2), whole.detach(), _padded(bias.unsqueeze(0), 1)
        parameters.update(zip(_names(number, "weights", "rows", "bias"), laid_out, strict=True))
    return Control(wiring, parameters)


@functools.lru_cache(maxsize=256)
def _wiring(sensors: Sensors, goal_size: int, shapes: Sequence[torch.Size], dtype: torch.dtype) -> Wiring:
    """For layers of these (neurons, inputs)."""
    sweeps = with_goal(sensors, goal_size)
    signals = [*sensors.scratch, Scratch(OBSERVATION, (LANES * _blocks(shapes[0][1]),), False)]
    for number, (width, inputs) in enumerate(shapes):
        weights, rows, bias, sums, outputs = _names(number, "weights", "rows", "bias", "sums", "outputs")
        source, blocks = signals[-1].name, _blocks(width)
        arguments.count(f"The number of a layer's weights, in blocks of {LANES},", blocks * _blocks(inputs) * LANES**2)
        forward = weigh.over(math.ceil(inputs / _UNROLLED), blocks)
        forward = forward.bind(weights=weights, row=blocks, inputs=source, sums=sums)
        twin = weigh_by_neuron.over(math.ceil(width / _NEURONS), _blocks(inputs))
        twin = twin.bind(weights=rows, row=_blocks(inputs), inputs=source, sums=sums)
        whole, first, rest, exact = (
            stage.over(width if stage is activate_double else blocks).bind(sums=sums, bias=bias, outputs=outputs)
            for stage in (activate_single, limit_sums, activate_limited, activate_double)
        )
        activate = [simd.with_twin(first, whole), rest] if dtype == torch.float32 else [exact]
        sweeps += [simd.with_twin(forward, twin), *activate]
        signals += [Scratch(name, (LANES * blocks,), False) for name in (sums, outputs)]
    return Wiring([*sweeps, act.over(shapes[-1][0]).bind(outputs=signals[-1].name)], signals)


def _names(layer: int, *parts: str) -> list[str]:
    return [f"{POLICY}{part} {layer}" for part in parts]


def _blocks(size: int) -> int:
    return math.ceil(size / LANES)


def _padded(tensor: Tensor, axis: int) -> Tensor:
    """With zeros, to whole blocks along an axis."""
    missing = list(tensor.shape)
    missing[axis] = -missing[axis] % LANES
    return torch.cat([tensor, tensor.new_zeros(missing)], axis) if missing[axis] else tensor


def _check_sizes(shapes: Sequence[torch.Size], observation_size: int, action_size: int) -> None:
    takes, gives = [shape[1] for shape in shapes], [shape[0] for shape in shapes]
    if [*takes, action_size] != [observation_size, *gives]:
        raise ValueError(
            f"The policy's layers take {takes} numbers and give {gives}, but it gets {observation_size} "
            f"(the observation and any goal) and must give {action_size}. Build it with those sizes."
        )


def _check_values(sim: Tensor, weights: Sequence[Tensor]) -> None:
    wanted = sim.dtype, sim.device
    for weight in weights:
        if (weight.dtype, weight.device) != wanted:
            raise TypeError(
                f"The policy is {weight.dtype} on {weight.device}, but the simulator is {sim.dtype} on "
                f"{sim.device}. Convert one with .to()."
            )
    if not divergence.within(weights):
        raise dl.SimulationError("The policy's weights are not finite. Lower the learning rate.", field="action")
