"""A policy as `ActorCritic` runs it: with noise, and telling what its normalisers received."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from difflab.controllers.actor import Normaliser


class Exploring(nn.Module):
    """Returns the action, any memory, a penalty (batch,), and the input of each normaliser by its name."""

    def __init__(self, policy: nn.Module, noise: float) -> None:
        super().__init__()
        self.policy, self._noise, self._received = policy, noise, dict[str, Tensor]()

    def forward(self, seen: Tensor, *memory: Any) -> tuple[Any, ...]:
        self._received, explore = {}, getattr(self.policy, "explore", None)
        if explore is not None:
            action, *later, penalty = explore(seen, *memory, noise=self._noise)
            return action, *later, penalty, self._received
        answer = self.policy(seen, *memory)
        action, *later = answer if isinstance(answer, tuple | list) else [answer]
        if len(later) < len(memory):
            raise TypeError("With memory=, the policy must return (action, memory).")
        noisy = action + self._noise * torch.randn_like(action)
        return noisy, *later[: len(memory)], action.new_zeros(len(action)), self._received

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        def listener(name: str) -> Any:
            return lambda _, inputs: self._received.update({name: inputs[0].detach()})

        with contextlib.ExitStack() as hooks:
            for name, part in self.policy.named_modules():
                if isinstance(part, Normaliser) and part.training:
                    hooks.enter_context(part.register_forward_pre_hook(listener(name)))
            yield
