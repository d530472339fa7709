"""From the water's first state to a loss: run it, render it, and ask the classifiers."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import difflab as dl
from difflab.attacks.limits import MAX_SLOPE, Limits
from difflab.attacks.victims import Victim
from difflab.vision import transforms
from difflab.vision.ripples import Ripples

VIEWS = 6  # of each iteration of a robust attack
_START = 0.01  # of the amplitudes. The classifier's gradient is a poor guide on water that is quite flat.
_SPARE = 0.5  # in log odds
_MARGIN = 9 / 8  # of the shortest standing wave over the limit, since a pool's edges spread its spectrum

Run = Callable[[dl.State, int, int], dl.Trajectory]  # from a state, for so many steps, keeping every so many


def ripples_within(limits: Limits) -> Ripples:
    """Their amplitudes are on one scale for any limit on the slope, so one learning rate serves all."""
    shape = tuple(limits.camera.floor.shape[1:])
    return Ripples(shape, _MARGIN * limits.wavelength, slope=min(limits.slope / MAX_SLOPE, 1))


def first_amplitudes(ripples: Ripples, generator: torch.Generator | None = None) -> Tensor:
    return _START * torch.randn(*ripples.shape, generator=generator, device="cpu")


@dataclasses.dataclass(frozen=True)
class Objective:
    """Each photo's figures depend on that photo alone."""

    limits: Limits
    victims: Sequence[Victim]
    steps: int
    is_robust: bool

    def surfaces(self, run: Run, start: dl.State) -> Tensor:
        """(frames, batch, rows, columns): the last, and for a robust attack those a step before and after it too."""
        if not self.is_robust:
            return run(start, self.steps, self.steps).height[-1:]
        return run(run(start, self.steps - 1, self.steps)[-1], 2, 1).height

    def views(self, surfaces: Tensor, floors: Tensor, generator: torch.Generator) -> Tensor:
        """(views, batch, 3, rows, columns). In a robust attack, every photo is jostled in the same ways."""
        images = torch.stack([self.limits.camera(frame, parameters={"floor": floors}) for frame in surfaces])
        return (
            transforms.jostled(images.repeat(VIEWS // len(images), 1, 1, 1, 1), generator) if self.is_robust else images
        )

    def odds_against(self, views: Tensor, photos: Tensor) -> Tensor:
        """(each view by each classifier, batch)."""
        images, numbers = views.flatten(0, 1), photos.repeat(len(views))
        return torch.cat([victim.odds_against(images, numbers).view(views.shape[:2]) for victim in self.victims])

    def penalty(self, surfaces: Tensor) -> Tensor:
        return self.limits.penalty(surfaces.flatten(0, 1)).view(surfaces.shape[:2]).mean(0)


def is_convincing(found: Tensor, confidence: float) -> Tensor:
    """With room to spare, so that rounding on another machine cannot undo it."""
    return found.logit() >= torch.tensor(confidence, dtype=torch.float64).logit() + _SPARE
