"""The range of a simulator's actions, which a built-in policy takes when its output is first that one's action.

Until then the policy gives -1..1. Code that changes such an output on its way to the simulator has chosen the scale
itself, and the policy stays as it is.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from difflab import torch_internals
from difflab.program.control import StagedPolicy
from difflab.quantities import constant
from difflab.simulation.dynamics import Dynamics
from difflab.torch_modes import has_derivative, is_traced


class _Output(NamedTuple):
    drive: Tensor  # what its last operation was given
    action: Tensor


_latest_outputs = weakref.WeakKeyDictionary[StagedPolicy, _Output]()  # of the policies that await a range
_MADE_BY = "_difflab_made_by"  # an attribute of such an output, where tensors have no values to tell it by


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
    """To the module whose output is sure to be the action, if that is a built-in policy which awaits one."""
    while type(policy) is nn.Sequential and len(policy):
        policy = policy[-1]
    if isinstance(policy, StagedPolicy) and policy._awaits_range and policy._has_built_in_forward():
        _hand_over(sim, policy)


def note_output(policy: StagedPolicy, drive: Tensor, action: Tensor) -> None:
    """Of a policy that awaits a range, so that a simulator knows the `action` if it gets it."""
    if is_traced():
        setattr(action, _MADE_BY, (policy, drive))
    else:
        _latest_outputs[policy] = _Output(drive, action)


def forget_output(policy: StagedPolicy) -> None:
    _latest_outputs.pop(policy, None)


def in_own_range(sim: Dynamics, action: Any, is_copy: bool = False) -> Any:
    """If a policy that awaits a range gave `action`: what it gives in its place, once it has that of `sim`.

    One that `is_copy`, as after a way through NumPy, is known by its values alone.
    """
    made_by = getattr(action, _MADE_BY, None)
    if made_by is not None and torch.compiler.is_compiling():
        if _has_other_range(sim):  # unless the graph must be whole, torch now runs this function as it is
            raise RuntimeError(
                "A policy within another function cannot take the simulator's range in a compiled graph. Build it "
                "with action_range=sim.action_range(), or run the function once before you compile it."
            )
        return action
    if made_by is not None and torch_internals.was_edited(action):
        return action
    if made_by is None and not is_traced() and _latest_outputs:
        found = [(part, own.drive) for part, own in _latest_outputs.items() if _is_unchanged(action, own, is_copy)]
        made_by = found[-1] if found else None
    if made_by is None:
        return action
    policy, drive = made_by
    _hand_over(sim, policy)
    bounded = policy._bounded(drive).reshape(action.shape).to(action)
    return bounded if has_derivative(action) else bounded.detach()


def answer_in_range(sim: Dynamics, policy: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a policy for an action of `sim`. The built-in ones within it await no range afterwards."""
    earlier = {} if is_traced() or not _latest_outputs else dict(_latest_outputs)
    answer = policy(*arguments)
    if isinstance(answer, tuple | list) and answer:
        answer = in_own_range(sim, answer[0]), *answer[1:]
    else:
        answer = in_own_range(sim, answer)
    if not is_traced() and _latest_outputs:
        for part in [part for part, output in _latest_outputs.items() if earlier.get(part) is not output]:
            part._set_range(None)
    return answer


@torch.no_grad()
def _is_unchanged(action: object, output: _Output, is_copy: bool) -> bool:
    """A tensor that is equal to it may be its product with a gain which is 1 for now, and zeros may be any product."""
    if not isinstance(action, Tensor) or action.numel() != output.action.numel():
        return False
    is_copy |= (action.dtype, action.device) != (output.action.dtype, output.action.device)
    if not is_copy and action.data_ptr() != output.action.data_ptr():
        return False
    is_equal = torch.equal(action.flatten(), output.drive.tanh().flatten().to(action))  # it may be edited in place
    return is_equal and (not is_copy or bool(action.any()))


@torch_internals.constant_when_compiled
def _has_other_range(sim: Dynamics) -> bool:
    low, high = action_range_of(sim)
    return bool((low != -1).any() or (high != 1).any())


@torch_internals.constant_when_compiled
def _hand_over(sim: Dynamics, policy: StagedPolicy) -> None:
    with torch_internals.without_transforms():  # the policy's buffers outlive them
        policy._adopt_range(action_range_of(sim))
