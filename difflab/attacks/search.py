"""The search for each photo's ripples: what an iteration tries, what is kept, and when a photo is done."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

import difflab as dl
from difflab.attacks.objective import VIEWS, Objective, first_amplitudes, is_convincing, ripples_within
from difflab.attacks.victims import Verdict, in_8_bits, judged_by_all
from difflab.optimisation import seeded
from difflab.simulators import Water
from difflab.vision.ripples import shuffled

Loss = Callable[[Tensor], Tensor]
_PIXELS_AT_ONCE = 4 * 256**2  # more would only leave the cache


@dataclasses.dataclass(frozen=True, repr=False)
class AttackResult:
    """What `water_attack` found. A photo that was never fooled with confidence has its best try.

    Attributes:
        images: (batch, 3, rows, columns) in 0..1, rounded to 8 bits.
        heights: (batch, rows, columns), the surfaces that they show, which are within the limits.
        fooled: (batch,) booleans: whether every classifier's top class for the image is the target. With no target,
            whether it is neither the photo's nor flat water's. With only a `loss`, whether that is below zero.
        confidence: (batch,), the least sure classifier's probability of the target, or of its likeliest such class.
        classes: (batch,), the first classifier's top class. Without a classifier it is -1, and the confidence NaN.
        iterations: (batch,), how many each photo took.
        start_heights: Still water of this shape becomes `heights` in a `Water` rollout.
        baseline: (batch,), the share of random surfaces with the same spectrum that fool too. NaN without trials.
    """

    images: Tensor
    heights: Tensor
    fooled: Tensor
    confidence: Tensor
    classes: Tensor
    iterations: Tensor
    start_heights: Tensor
    baseline: Tensor

    def __repr__(self) -> str:
        return f"AttackResult({int(self.fooled.sum())} of {len(self.fooled)} fooled, images={tuple(self.images.shape)})"


class Search(nn.Module):
    """All photos start from the same amplitudes, and Adam treats each of those by itself."""

    def __init__(
        self, objective: Objective, water: Water, photos: Tensor, confidence: float, loss: Loss | None, seed: int
    ) -> None:
        super().__init__()
        self._objective, self._water, self._photos = objective, water, photos
        self._confidence, self._own_loss, self._ripples = confidence, loss, ripples_within(objective.limits).to(photos)
        start = first_amplitudes(self._ripples, seeded(seed, 0, 3)).to(photos)
        self.amplitudes = nn.Parameter(start.repeat(len(photos), 1, 1))
        self._heights, self._starts = torch.zeros_like(photos[:, 0]), torch.zeros_like(photos[:, 0])  # the best so far
        self._lowest = torch.full_like(photos[:, 0, 0, 0], math.inf)
        self._tries, self._is_done = torch.zeros_like(self._lowest).long(), torch.zeros_like(self._lowest).bool()
        self._everyone = torch.arange(len(photos), device=photos.device)

    def is_solved(self) -> bool:
        return bool(self._is_done.all())

    def loss(self, generator: torch.Generator) -> Tensor:
        """Its gradient reaches only the amplitudes: a caller's networks keep their own."""
        views, total = VIEWS if self._objective.is_robust else 1, self.amplitudes.new_zeros(())
        at_once = max(_PIXELS_AT_ONCE // (views * self._heights[0].numel()), 1)
        for some in [self._everyone] if self._own_loss else self._everyone[~self._is_done].split(at_once):
            amplitudes = self.amplitudes[some]
            losses = self._try(some, amplitudes, generator.clone_state())
            total = total + losses.detach().sum()
            if torch.is_grad_enabled() and not self._is_done[some].all():
                (gradient,) = torch.autograd.grad(losses.sum(), amplitudes)
                total = total + ((amplitudes - amplitudes.detach()) * gradient).sum()
        return total + 0 * self.amplitudes.sum()  # once all are done, there is still something to differentiate

    def _try(self, some: Tensor, amplitudes: Tensor, generator: torch.Generator) -> Tensor:
        """The water is linear, so a surface that is scaled into the limits is that of a start that is scaled too."""
        objective, start = self._objective, self._ripples(amplitudes)
        surfaces = objective.surfaces(
            lambda state, steps, every: dl.rollout(self._water, state, steps, every=every),
            self._water.initial_state(height=start),
        )
        scale = objective.limits.scale(surfaces[len(surfaces) // 2])
        views = objective.views(scale * surfaces, self._photos[some], generator)
        losses = (
            torch.stack([self._own(view) for view in views]) if self._own_loss else objective.odds_against(views, some)
        )
        self._keep(some, scale * start, scale * surfaces[len(surfaces) // 2], losses.detach().amax(0))
        if not self._tries.max() > 1 and not losses.isfinite().all():
            raise ValueError("The loss is not finite on the first, almost flat water. Check it on the photos.")
        if torch.is_grad_enabled() and not losses.requires_grad and self._tries.max() == 1 and not self.is_solved():
            raise ValueError(
                "No gradient leads from the classifier or the loss back to the images. Look for torch.no_grad, a "
                "detach, an argmax, or a step through NumPy or Pillow."
            )
        return losses.mean(0) + objective.penalty(surfaces)

    def _own(self, images: Tensor) -> Tensor:
        assert self._own_loss is not None
        if not isinstance(found := self._own_loss(images), Tensor) or found.shape != images.shape[:1]:
            what = f"shape {tuple(found.shape)}" if isinstance(found, Tensor) else f"a {type(found).__name__}"
            raise ValueError(f"loss must return one number for each photo, of shape ({len(images)},), not {what}.")
        return found.to(images)

    @torch.no_grad()
    def _keep(self, some: Tensor, starts: Tensor, heights: Tensor, losses: Tensor) -> None:
        """`losses` are each photo's worst."""
        limits, victims = self._objective.limits, self._objective.victims
        counts = ~self._is_done[some] & limits.hold(limits.measure(heights))
        is_done = counts.clone()
        if not (self._own_loss and victims):  # only then does the loss say nothing of being fooled
            is_done &= is_convincing(torch.sigmoid(-losses), self._confidence) if victims else losses < 0
        if is_done.any():
            asked = is_done.clone() if victims else torch.ones_like(is_done)  # a loss always gets the whole batch
            verdict = self._judge(self._images(heights[asked], some[asked]), some[asked])
            is_done[asked] &= verdict.fooled & (
                is_convincing(verdict.confidence, self._confidence) if victims else True
            )
        is_kept = is_done | (counts & (losses < self._lowest[some]))
        for kept, new in ((self._starts, starts), (self._heights, heights), (self._lowest, losses)):
            kept[some[is_kept]] = new[is_kept]
        self._tries[some] += ~self._is_done[some]
        self._is_done[some] |= is_done

    def _images(self, heights: Tensor, some: Tensor) -> Tensor:
        pairs = zip(heights.split(1), self._photos[some].split(1), strict=True)
        return in_8_bits(
            torch.cat([self._objective.limits.camera(one, parameters={"floor": floor}) for one, floor in pairs])
        )

    def _judge(self, images: Tensor, some: Tensor) -> Verdict:
        if self._objective.victims:
            return judged_by_all(self._objective.victims, images, some)
        losses = self._own(images)
        return Verdict(losses < 0, torch.full_like(losses, math.nan), torch.full_like(some, -1))

    @torch.no_grad()
    def result(self, pixel_size: float, trials: int, generator: torch.Generator) -> AttackResult:
        images, by_chance = self._images(self._heights, self._everyone), torch.zeros_like(self._lowest)
        for _ in range(trials):
            by_chance += self._judge(
                self._images(shuffled(self._heights, generator), self._everyone), self._everyone
            ).fooled
        return AttackResult(
            images,
            pixel_size * self._heights,
            *self._judge(images, self._everyone),
            iterations=self._tries - 1,
            start_heights=pixel_size * self._starts,
            baseline=by_chance / trials,
        )
