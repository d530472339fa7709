"""A policy as `ActorCritic` runs it: with noise, and telling what its normalisers received."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import difflab as dl
from difflab.controllers.actor import Normaliser
from difflab.interfaces.policies import action_range_of, answer_in_range


class Exploring(nn.Module):
    """Returns what the policy does, then a penalty (batch,) and the input of each normaliser by its name."""

    OWN_EXTRAS = 2

    def __init__(self, policy: nn.Module, noise: float, sim: dl.Simulator) -> None:
        """`noise` is in halves of the simulator's range of actions, and absolute where that is infinite."""
        super().__init__()
        self._low, self._high = action_range_of(sim).to(sim.device, sim.dtype)
        self._answer = functools.partial(answer_in_range, sim)
        self._deviation = noise * (self._high / 2 - self._low / 2).nan_to_num(posinf=1)
        self.policy, self._noise, self._received = policy, noise, dict[str, Tensor]()

    def forward(self, seen: Tensor, *memory: Any) -> tuple[Any, ...]:
        self._received, explore = {}, getattr(self.policy, "explore", None)
        if explore is not None:
            action, *later, penalty = explore(seen, *memory, noise=self._noise)
            return action, *later, penalty, self._received
        answer = self._answer(self.policy, seen, *memory)
        action, *later = answer if isinstance(answer, tuple | list) else [answer]
        if len(later) < len(memory):
            raise TypeError("With memory=, the policy must return (action, memory).")
        return self._noisy(action), *later, action.new_zeros(len(action)), self._received

    def _noisy(self, action: Tensor) -> Tensor:
        """The noise takes no action out of the range. One that the policy has put outside is the policy's affair."""
        noisy = torch.addcmul(action, self._deviation, torch.randn_like(action))
        is_inside = (self._low <= action) & (action <= self._high)
        return torch.where(is_inside, noisy.clamp(self._low, self._high), noisy)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        def listener(name: str) -> Any:
            return lambda _, inputs: self._received.update({name: inputs[0].detach()})

        with contextlib.ExitStack() as hooks:
            for name, part in self.policy.named_modules():
                if isinstance(part, Normaliser) and part.training:
                    hooks.enter_context(part.register_forward_pre_hook(listener(name)))
            yield
