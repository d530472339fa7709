"""The range of a simulator's actions, which a built-in policy takes when they first meet."""

import math

import torch
from torch import Tensor, nn

from difflab import torch_internals
from difflab.program.control import StagedPolicy
from difflab.quantities import constant
from difflab.simulation.dynamics import Dynamics


def checked_range(name: str, given: object, size: int) -> Tensor:
    """The least and the greatest of each of `size` actions, (2, size), as float64 on the CPU."""
    cure = f"{name} must give the least and the greatest action, each a number or of shape ({size},)"
    if not hasattr(given, "__len__") or not hasattr(given, "__iter__") or len(given) != 2:
        raise TypeError(f"{cure}, not {given!r}.")
    low, high = (constant(name, bound) for bound in given)
    if any(bound.shape not in ((), (1,), (size,)) for bound in (low, high)):
        raise ValueError(f"{cure}, not of shapes {tuple(low.shape)} and {tuple(high.shape)}.")
    if not ((low <= high) & (low < math.inf) & (high > -math.inf)).all():
        raise ValueError(f"{cure}. No action lies from {low.tolist()} to {high.tolist()}.")
    return torch.stack([low.expand(size), high.expand(size)])


@torch.no_grad()
def action_range_of(sim: Dynamics) -> Tensor:
    given = sim.action_range() if sim._has_hook("action_range") else (-1.0, 1.0)
    return checked_range(f"{type(sim).__name__}.action_range()", given, sim.action_size)


def offer_range(sim: Dynamics, policy: object) -> None:
    """To the module whose output is the action, if that is a built-in policy which has yet to act."""
    while type(policy) is nn.Sequential and len(policy):
        policy = policy[-1]
    if isinstance(policy, StagedPolicy) and policy._awaits_range:
        _hand_over(sim, policy)


@torch_internals.constant_when_compiled
def _hand_over(sim: Dynamics, policy: StagedPolicy) -> None:
    with torch_internals.without_transforms():  # the policy's buffers outlive them
        policy._adopt_range(action_range_of(sim))
