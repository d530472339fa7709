"""Dense tanh layers as stages. Neurons go in blocks of `LANES`, each of which is one vector."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.nn.functional import pad

import difflab as dl
from difflab.engine import divergence
from difflab.engine.control import OBSERVATION, Control, Sensors
from difflab.engine.frames import LANES
from difflab.engine.language import Value, func, ti
from difflab.engine.program import POLICY, Product, Scratch

if TYPE_CHECKING:
    from difflab.engine.simulator import Simulator

_UNROLLED = 8  # inputs a turn; more take longer to compile and gain little


@func
def _quick_tanh(x: Value) -> Value:
    """To float32 rounding, in arithmetic that vectorises: Lambert's continued fraction at x / 2, then doubled."""
    half = ti.min(ti.max(x, -9.0), 9.0) / 2
    square = half * half
    top = half * (1 + square * (17325 / 135135 + square * (378 / 135135 + square * (1 / 135135))))
    bottom = 1 + square * (62370 / 135135 + square * (3150 / 135135 + square * (28 / 135135)))
    return 2 * top * bottom / (top * top + bottom * bottom)


@dl.stage(check_indices=False)
def weigh(now: dl.Frame, next: dl.Frame, p: dl.Frame, turn: int, block: int) -> None:
    total = ti.Vector.zero(float, LANES)
    for k in ti.static(range(_UNROLLED)):
        total += p.weights[turn * _UNROLLED + k, block] * now.inputs.flat[turn * _UNROLLED + k]
    now.sums[block] += total


@dl.stage(check_indices=False)
def activate_single(now: dl.Frame, next: dl.Frame, p: dl.Frame, block: int) -> None:
    now.outputs[block] = _quick_tanh(now.sums[block] + p.bias[block])


@dl.stage(check_indices=False)
def activate_double(now: dl.Frame, next: dl.Frame, p: dl.Frame, block: int) -> None:
    now.outputs[block] = ti.tanh(now.sums[block] + p.bias[block])


@dl.stage(check_indices=False)
def act(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    p.action[i] = now.outputs.flat[i]


def runs_as_written(policy: nn.Module, defining_class: type[nn.Module], layers: Sequence[nn.Module]) -> bool:
    """Whether calling the policy would do no more than apply these layers: no override, and no hook."""
    hooked = any(
        getattr(module, f"_{kind}_hooks")
        for module in policy.modules()
        for kind in ("forward", "forward_pre", "backward", "backward_pre")
    )
    plain = all(type(layer) is nn.Linear and layer.bias is not None for layer in layers)
    return plain and not hooked and getattr(policy.forward, "__func__", None) is defining_class.forward


def dense_control(sim: "Simulator", action_size: int, sensors: Sensors, layers: Sequence[nn.Linear]) -> Control:
    _check(sim, action_size, sensors.size, layers)
    activate = activate_single if sim.dtype == torch.float32 else activate_double
    sweeps, signals = list(sensors.sweeps), [Scratch(OBSERVATION, (sensors.size + -sensors.size % _UNROLLED,), False)]
    parameters, products = {}, []
    for number, layer in enumerate(layers):
        weights, bias, sums, outputs = (f"{POLICY}{name} {number}" for name in ("weights", "bias", "sums", "outputs"))
        (width, inputs), source = layer.weight.shape, signals[-1].name
        blocks, turns = math.ceil(width / LANES), math.ceil(inputs / _UNROLLED)
        parameters[weights] = pad(layer.weight.T, (0, -width % LANES, 0, -inputs % _UNROLLED)).reshape(
            1, -1, blocks, LANES
        )
        parameters[bias] = pad(layer.bias, (0, -width % LANES)).view(1, blocks, LANES)
        sweeps.append(weigh.over(turns, blocks)._bound(weights=weights, inputs=source, sums=sums))
        sweeps.append(activate.over(blocks)._bound(sums=sums, bias=bias, outputs=outputs))
        signals += [Scratch(sums, (blocks, LANES), False), Scratch(outputs, (blocks, LANES), False)]
        products.append(Product(weights, source, sums))
    sweeps.append(act.over(action_size)._bound(outputs=signals[-1].name))
    return Control(sweeps, signals, parameters, products)


def _check(sim: "Simulator", action_size: int, observation_size: int, layers: Sequence[nn.Linear]) -> None:
    takes, gives = [layer.weight.shape[1] for layer in layers], [layer.weight.shape[0] for layer in layers]
    if [*takes, action_size] != [observation_size, *gives]:
        raise ValueError(
            f"The policy's layers take {takes} numbers and give {gives}, but it gets {observation_size} "
            f"(the observation and any goal) and must give {action_size}. Build it with those sizes."
        )
    weights = [tensor for layer in layers for tensor in (layer.weight, layer.bias)]
    for weight in weights:
        if (weight.dtype, weight.device) != (sim.dtype, sim.device):
            raise TypeError(
                f"The policy is {weight.dtype} on {weight.device}, but the simulator is {sim.dtype} on "
                f"{sim.device}. Convert one with .to()."
            )
    if not divergence.within(weights):
        raise dl.SimulationError("The policy's weights are not finite. Lower the learning rate.", field="action")
