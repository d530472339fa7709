"""From the water's first state to a loss: run it, render some of its frames, and ask the classifiers."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

import difflab as dl
from difflab.attacks.conditions import Conditions
from difflab.attacks.limits import Limits
from difflab.attacks.smoothing import SmoothedRelus
from difflab.attacks.victims import Victim
from difflab.attacks.waves import Waves
from difflab.vision import transforms

_VIEWS = 6  # of each iteration, where there is more than one to choose from
_FREE, _FREE_IF_SCALED = 0.8, 0.93  # of a limit: where its penalty starts
_SPARE = 0.5  # in log odds


@dataclasses.dataclass(frozen=True)
class Objective:
    """A clip has the water after `steps`, and after each further one up to so many `frames`.

    Each photo's figures depend on that photo alone.
    """

    limits: Limits
    victims: Sequence[Victim]
    steps: int
    frames: int = 1
    is_robust: bool = False
    conditions: Conditions = dataclasses.field(default_factory=Conditions)

    @property
    def varies(self) -> bool:
        """Whether views differ by more than how a picture is handled."""
        return self.frames > 1 or self.conditions.vary

    @property
    def view_count(self) -> int:
        return _VIEWS if self.is_robust or self.varies else 1

    @property
    def decay(self) -> float:
        """The share of the learning rate that is left at the end. The noise of drawn frames would use up the slope."""
        return 0.1 if self.varies else 1.0

    def surfaces(self, waves: Waves, start: dl.State) -> Tensor:
        """(frames, batch, rows, columns): the clips, and for a robust attack a step before and after them too."""
        before, after = min(self.is_robust, self.steps), self.frames - 1 + self.is_robust
        lead = waves.run(start, self.steps - before, max(self.steps - before, 1))
        return waves.run(lead[-1], before + after).height if before + after else lead.height[-1:]

    def clips(self, surfaces: Tensor) -> Tensor:
        return surfaces[min(self.is_robust, self.steps) :][: self.frames]

    def penalty(self, waves: Waves, surfaces: Tensor, slopes: Tensor) -> Tensor:
        """A clip needs all the slope that it can have. Linear waves that pass a limit are only scaled back."""
        return self.limits.penalty(surfaces, slopes, _FREE_IF_SCALED if self.varies and waves.is_linear else _FREE)

    def render(self, surface: Tensor, floors: Tensor, changes: Mapping[str, Tensor] | None = None) -> Tensor:
        images: Tensor = self.limits.camera(surface, parameters={"floor": floors, **(changes or {})})
        return images

    def views(self, surfaces: Tensor, floors: Tensor, generator: torch.Generator) -> Tensor:
        """(views, batch, 3, rows, columns), spread over the frames. Every photo is seen in the same ways."""
        count, frames = self.view_count, len(surfaces)
        drawn = (torch.arange(count, device="cpu") + torch.rand(count, generator=generator, device="cpu")) / count
        chosen = (frames * drawn).long().clamp(max=frames - 1)
        shown, places = (chosen, slice(None)) if self.conditions.vary else chosen.unique(return_inverse=True)
        camera = self.limits.camera
        images = torch.stack(
            [self.render(frame, floors, self.conditions.draw(camera, generator)) for frame in surfaces[shown]]
        )[places]
        return transforms.jostled(images, generator) if self.is_robust else images

    def odds_against(self, views: Tensor, photos: Tensor) -> Tensor:
        """(each view by each classifier, batch)."""
        images, numbers = views.flatten(0, 1), photos.repeat(len(views))
        with SmoothedRelus() if self.varies else contextlib.nullcontext():
            return torch.cat([victim.odds_against(images, numbers).view(views.shape[:2]) for victim in self.victims])


def is_convincing(found: Tensor, confidence: float) -> Tensor:
    """With room to spare, so that rounding on another machine cannot undo it."""
    return found.logit() >= torch.tensor(confidence, dtype=torch.float64).logit() + _SPARE
