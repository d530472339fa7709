"""The cost still to come after an observation, learned from recent experience."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from difflab.controllers.actor import Normaliser, network

_MOST_KEPT = 2**25  # numbers of the observations in memory, before and after alike
_RUN, _MINIBATCH = 8, 256  # the intervals in a row that make one return, and those of one update
_UNIT = 0.2  # of the network's output, in deviations of the cost


class Experience(NamedTuple):
    """Each is (intervals, batch, ...)."""

    before: Tensor  # the observation
    after: Tensor  # the next, in the same episode
    cost: Tensor
    has_ended: Tensor  # so nothing more is to come
    is_over: Tensor  # the next interval is another episode's
    is_real: Tensor  # and not the gap that a diverged environment leaves


def returns(cost: Tensor, following: Tensor, is_last: Tensor, discount: float, trace: float) -> Tensor:
    """TD(λ): G[t] = c[t] + γ ((1 - λ) V[t+1] + λ G[t+1]), and c[t] + γ V[t+1] where a run of intervals ends."""
    found, later = [], following[-1]
    for t in reversed(range(len(cost))):
        later = cost[t] + discount * torch.where(is_last[t], following[t], following[t].lerp(later, trace))
        found.append(later)
    return torch.stack(found[::-1])


class Critic(nn.Module):
    """V = (m + 0.2 s f(observation)) / (1 - γ), where costs have had the mean m and deviation s.

    So the network f has the same job, whatever the task's units.
    """

    def __init__(
        self, example: Tensor, hidden: Sequence[int], discount: float, trace: float, learning_rate: float, replay: int
    ) -> None:
        """`example` is a batch of observations."""
        super().__init__()
        (batch, size), self._discount, self._trace, self._rate = example.shape, discount, trace, learning_rate
        self.observations, self.costs, self.layers = Normaliser(size), Normaliser(1), network(size, hidden, 1)
        self.to(example)
        self._optimiser = torch.optim.Adam(self.layers.parameters(), learning_rate, betas=(0.9, 0.99), fused=True)
        self._room = max(min(replay, _MOST_KEPT // size) // batch, _RUN)
        self._ring: list[Tensor] = []
        self._count = 0  # of all the intervals that have been put in it
        self.requires_grad_(False)  # except while it learns

    @property
    def cost_scale(self) -> float:
        """s. A cost that never varies still matters, since an episode's end stops it."""
        return max(float(self.costs.variance.sqrt()), 0.1 * abs(float(self.costs.mean))) or 1.0

    def forward(self, observation: Tensor) -> Tensor:
        output: Tensor = self.layers(self.observations(observation))[..., 0]
        return (self.costs.mean + _UNIT * self.cost_scale * output) / (1 - self._discount)

    @torch.no_grad()
    def remember(self, experience: Experience) -> None:
        experience = experience._replace(cost=self.costs._tamed(experience.cost))
        self.observations.update(self.observations._tamed(experience.before)[experience.is_real])
        self.costs.update(experience.cost[experience.is_real][:, None])
        self._ring = self._ring or [part.new_zeros(self._room, *part.shape[1:]) for part in experience]
        places = torch.arange(self._count, self._count + len(experience.cost), device="cpu") % self._room
        for kept, part in zip(self._ring, experience, strict=True):
            kept[places[-self._room :]] = part[-self._room :]
        self._count += len(places)

    def learn(self, updates: int, share_of_rate: float) -> None:
        """The returns are computed anew, so old experience teaches the values of today."""
        with torch.no_grad():
            length, count = min(_RUN, self._count), updates * _MINIBATCH // _RUN
            starts = torch.randint(max(self._count - self._room, 0), self._count - length + 1, (count,), device="cpu")
            moments = (starts + torch.arange(length, device="cpu")[:, None]) % self._room
            environments = torch.randint(self._ring[0].shape[1], (count,), device="cpu")
            drawn = Experience(*(kept[moments, environments] for kept in self._ring))
            following = self(drawn.after).masked_fill(drawn.has_ended, 0)
            is_last = drawn.is_over | ~drawn.is_real.roll(-1, 0)
            targets = returns(drawn.cost, following, is_last, self._discount, self._trace)[drawn.is_real]
            wanted = (targets * (1 - self._discount) - self.costs.mean) / (_UNIT * self.cost_scale)
            seen = self.observations(drawn.before[drawn.is_real])
        self._optimiser.param_groups[0]["lr"] = self._rate * share_of_rate
        self.layers.requires_grad_(True)
        for chosen in torch.randperm(len(seen), device="cpu").chunk(updates) if len(seen) else ():
            nn.functional.mse_loss(self.layers(seen[chosen])[:, 0], wanted[chosen]).backward()
            self._optimiser.step()
            self._optimiser.zero_grad()
        self.layers.requires_grad_(False)

    def get_extra_state(self) -> dict[str, Any]:
        ring = [kept[: self._count] for kept in self._ring]
        return {"optimiser": self._optimiser.state_dict(), "ring": ring, "count": self._count}

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        self._optimiser.load_state_dict(state["optimiser"])
        ring = (kept.to(self.costs.mean.device) for kept in state["ring"])
        self._ring = [torch.cat([kept, kept.new_zeros(self._room - len(kept), *kept.shape[1:])]) for kept in ring]
        self._count = state["count"]
