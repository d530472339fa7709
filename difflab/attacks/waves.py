"""What an attack learns: the water's first state, or a policy that works its paddles."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import difflab as dl
from difflab.attacks.limits import MAX_SLOPE, Limits
from difflab.optimisation import seeded
from difflab.simulators import Tank, Water
from difflab.vision.ripples import Ripples

_START = 0.01  # of the amplitudes. The classifier's gradient is a poor guide on water that is quite flat.
_GENTLE, _MOST_HALVINGS = 0.25, 16  # the first is a share of the limits
# The shortest standing wave over the limit, at most. A pool's edges spread its spectrum, by one wave in its width.
_MARGIN = 9 / 8


class Waves:
    """Those of a simulator with a `height`, for each photo. `some` has the numbers of the photos that are meant."""

    is_linear = False  # if so, waves that pass the limits are scaled into them, with all that led to them
    policy: nn.Module | None = None

    def __init__(self, sim: dl.Simulator, limits: Limits) -> None:
        self.sim, self._cell = sim, limits.cell
        self.boundary = getattr(sim, "boundary", "reflect")
        # Their amplitudes are on one scale for any limit on the slope, so one learning rate serves all.
        self._unit_slope = min(limits.slope / MAX_SLOPE, 1)
        shortest = limits.wavelength / limits.cell
        margin = min(1 + shortest / min(limits.size), _MARGIN) if isinstance(sim, Tank) else _MARGIN
        ripples = Ripples(limits.size, margin * shortest, self._unit_slope, self.boundary)
        self._ripples = ripples.to(sim.device, sim.dtype)

    def trained(self) -> list[nn.Parameter]:
        raise NotImplementedError

    def weights_of(self, some: Tensor) -> list[Tensor]:
        """The part of `trained` on which these photos depend."""
        raise NotImplementedError

    def start(self, weights: Sequence[Tensor]) -> dl.State:
        raise NotImplementedError

    def other_starts(self, generator: torch.Generator) -> list[dl.State]:
        """From which training must succeed too."""
        return []

    def run(self, state: dl.State, steps: int, every: int = 1) -> dl.Trajectory:
        return dl.rollout(self.sim, state, steps, policy=self.policy, every=every)


class FreeWaves(Waves):
    """They start as standing waves, with the same amplitudes for all photos. Those of a `Tank` also start to move."""

    def __init__(self, sim: dl.Simulator, limits: Limits, photos: int, seed: int) -> None:
        super().__init__(sim, limits)
        self.is_linear, self._photos = type(sim) in (Tank, Water), photos
        self._frequency = (
            sim.frequency(self._ripples.wavenumber / self._cell).detach() if isinstance(sim, Tank) else None
        )
        shape = 1 if self._frequency is None else 2, *self._ripples.shape
        first = _START * torch.randn(shape, generator=seeded(seed, 0, 3), device="cpu").to(sim.device, sim.dtype)
        self.amplitudes = nn.Parameter(first.repeat(photos, 1, 1).squeeze(0))

    def trained(self) -> list[nn.Parameter]:
        return [self.amplitudes]

    def weights_of(self, some: Tensor) -> list[Tensor]:
        return [self.amplitudes.view(self._photos, -1, *self._ripples.shape)[some]]

    def start(self, weights: Sequence[Tensor]) -> dl.State:
        amplitudes = self._cell * weights[0]
        if self._frequency is None:
            return self.sim.initial_state(height=self._ripples(amplitudes[:, 0]))
        velocity = self._ripples(self._frequency * amplitudes[:, 1])
        return self.sim.initial_state(height=self._ripples(amplitudes[:, 0]), velocity=velocity)


class DrivenWaves(Waves):
    """A policy makes them in still water, over one photo. It may also train on random ripples of a `faint_slope`."""

    policy: nn.Module

    def __init__(self, sim: dl.Simulator, limits: Limits, policy: nn.Module, faint_slope: float = 0.0) -> None:
        super().__init__(sim, limits)
        self.policy, self._faint_slope = policy, faint_slope / self._unit_slope

    def trained(self) -> list[nn.Parameter]:
        return [weight for weight in self.policy.parameters() if weight.requires_grad]

    def weights_of(self, some: Tensor) -> list[Tensor]:
        return list(self.trained())

    def start(self, weights: Sequence[Tensor]) -> dl.State:
        return self.sim.initial_state()

    @torch.no_grad()
    def calm(self, excess: Callable[[], float]) -> None:
        """Halves the policy's last layer, if the first waves have an `excess` over the limits, to gentle ones."""
        layers = [part for part in self.policy.modules() if isinstance(part, nn.Linear) and part.weight.requires_grad]
        if excess() <= 1:
            return
        for _ in range(_MOST_HALVINGS if layers else 0):
            for weight in layers[-1].parameters():
                weight.mul_(0.5)
            if excess() <= _GENTLE:
                return
        if excess() > 1:
            raise ValueError(
                f"The policy's first waves are {excess():.3g} times as steep as the limits allow. "
                "Start it with smaller actions, or widen the paddles."
            )

    def other_starts(self, generator: torch.Generator) -> list[dl.State]:
        if not self._faint_slope:
            return []
        return [self.sim.initial_state(height=self._cell * self._ripples.random(1, self._faint_slope, generator))]
