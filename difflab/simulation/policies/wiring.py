"""Decides whether a policy can run as stages, and builds them."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from difflab.errors import SimulationError
from difflab.program.control import Control, Lookahead, Plant, Sensors, StagedPolicy
from difflab.runtime import divergence
from difflab.simulation.policies.network import Network, Signal, UntraceableError
from difflab.simulation.policies.tracing import call_confined

# In one step of the whole batch. Beyond that, calling torch's matrix products is faster.
_MOST_PRODUCTS_ON_A_CPU, _MOST_PRODUCTS_ON_A_GPU = 2**21, 2**27

_log = logging.getLogger("difflab")


def control_of(policy: Callable[..., Any], plant: Plant, goal_size: int) -> Control | None:
    """None if it has to be called at every step, which is also how any mistake in it is reported."""
    sensors = _sensors_of(policy, plant)
    try:
        return _trace_policy(policy, plant, sensors, goal_size)
    except UntraceableError as error:
        _log.debug("The policy is called at every step, since %s.", error)
    layers = policy._plain_layers() if isinstance(policy, StagedPolicy) else None
    if sensors is not None and layers:
        _check_layers(layers, plant, sensors.size + goal_size)
    return None


def lookahead_for(policy: object, plant: Plant) -> Lookahead | None:
    sensors = _sensors_of(policy, plant)
    return None if sensors is None else Lookahead(sensors)


def _sensors_of(policy: object, plant: Plant) -> Sensors | None:
    return policy._sensors(plant) if isinstance(policy, StagedPolicy) else plant.sensors


def _trace_policy(policy: Callable[..., Any], plant: Plant, sensors: Sensors | None, goal_size: int) -> Control:
    if sensors is None:
        raise UntraceableError("its observation is not made of stages")
    network = Network(plant.example, sensors, goal_size)
    action = call_confined(policy, network.observation)
    if not isinstance(action, Signal):
        raise UntraceableError("it returns something else than a function of its observation")
    if action._width != plant.action_size:
        raise UntraceableError(f"it gives {action._width} numbers, and not {plant.action_size}")
    if network.awaiting:
        for part, output in network.awaiting.items():
            if output is action:
                plant.offer_range(part)
            else:
                part._set_range(None)
        return _trace_policy(policy, plant, sensors, goal_size)
    most = _MOST_PRODUCTS_ON_A_CPU if plant.example.is_cpu else _MOST_PRODUCTS_ON_A_GPU
    if plant.batch * sum(map(torch.numel, network.parameters.values())) > most:
        raise UntraceableError("torch is faster for a network and a batch this large")
    if not divergence.within(network.parameters.values()):
        if isinstance(policy, StagedPolicy):
            raise SimulationError("The policy's weights are not finite. Lower the learning rate.", field="action")
        raise UntraceableError("its weights are not finite")
    return network.control(action, plant.memo)


def _check_layers(layers: Sequence[nn.Linear], plant: Plant, observation_size: int) -> None:
    takes, gives = ([layer.weight.shape[axis] for layer in layers] for axis in (1, 0))
    if [*takes, plant.action_size] != [observation_size, *gives]:
        raise ValueError(
            f"The policy's layers take {takes} numbers and give {gives}, but it gets {observation_size} "
            f"(the observation and any goal) and must give {plant.action_size}. Build it with those sizes."
        )
    example = plant.example
    for weight in (tensor for layer in layers for tensor in (layer.weight, layer.bias)):
        if (weight.dtype, weight.device) != (example.dtype, example.device):
            raise TypeError(
                f"The policy is {weight.dtype} on {weight.device}, but the simulator is {example.dtype} on "
                f"{example.device}. Convert one with .to()."
            )
