"""The search for each photo's waves: what an iteration tries, what is kept, and when a photo is done."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import difflab as dl
from difflab.attacks.objective import Objective, is_convincing
from difflab.attacks.victims import Verdict, in_8_bits, judged_by_all
from difflab.attacks.waves import Waves
from difflab.interfaces.states import fields_of
from difflab.vision.ripples import shuffled

Loss = Callable[[Tensor], Tensor]
_PIXELS_AT_ONCE = 4 * 256**2  # more would only leave the cache
_FURTHER_DRAWS = 8  # of views, before a photo is done: among hundreds of iterations, some draws are lucky
_SATED = 2.0  # log odds beyond the confidence, past which a view leaves the gradient to the others


@dataclasses.dataclass(frozen=True, repr=False)
class AttackResult:
    """What `water_attack` found. A photo that was never fooled with confidence has its best try within the limits.

    If no try was within them, that is flat water. A clip is judged as the renderer itself shows it. Without a
    `duration`, it has one frame.

    Attributes:
        images: (batch, 3, rows, columns) in 0..1, rounded to 8 bits: each clip's first frame.
        heights: (batch, rows, columns), the surfaces that they show.
        fooled: (batch,) booleans: whether every classifier's top class is the target in every frame. With no target,
            whether it is neither the photo's nor flat water's. With only a `loss`, whether that is below zero.
        confidence: (batch,), the least sure classifier's probability of the target, or of its likeliest such class,
            in the worst frame.
        classes: (batch,), the first classifier's top class for `images`. Without one it is -1, and the confidence NaN.
        iterations: (batch,), how many each photo took.
        start_heights: Those of `start`.
        baseline: (batch,), the `share` of random waves with the same spectrum. NaN without trials.
        clips: (frames, batch, rows, columns), the surfaces at each step. They are within the limits.
        share: (batch,), of the frames that fool.
        start: The state from which the simulator makes `clips`.
    """

    images: Tensor
    heights: Tensor
    fooled: Tensor
    confidence: Tensor
    classes: Tensor
    iterations: Tensor
    start_heights: Tensor
    baseline: Tensor
    clips: Tensor | None = None
    share: Tensor | None = None
    start: dl.State | None = None

    def __repr__(self) -> str:
        return f"AttackResult({int(self.fooled.sum())} of {len(self.fooled)} fooled, images={tuple(self.images.shape)})"


class Search:
    """Give `loss` and `is_solved` to an `Optimisation` of the waves' trained weights."""

    def __init__(
        self, waves: Waves, objective: Objective, photos: Tensor, confidence: float, loss: Loss | None = None
    ) -> None:
        self._waves, self._objective, self._photos = waves, objective, photos
        self._confidence, self._own_loss = confidence, loss
        self._everyone = torch.arange(len(photos), device=photos.device)
        self._lowest = torch.full_like(photos[:, 0, 0, 0], math.inf)
        self._tries, self._is_done = torch.zeros_like(self._everyone), torch.zeros_like(self._everyone).bool()
        # The best so far:
        self._clips = photos.new_zeros(objective.frames, len(photos), *objective.limits.size)
        self._starts = {
            name: own.detach().clone() for name, own in fields_of(waves.sim.initial_state(len(photos))).items()
        }
        self._policy_weights: list[Tensor] = []

    def is_solved(self) -> bool:
        return bool(self._is_done.all())

    def loss(self, generator: torch.Generator) -> Tensor:
        """Its gradient reaches only the waves' weights: a caller's networks keep their own."""
        total, at_once = self._lowest.new_zeros(()), _PIXELS_AT_ONCE // self._photos[0, 0].numel()
        at_once = max(at_once // self._objective.view_count, 1)
        for some in [self._everyone] if self._own_loss else self._everyone[~self._is_done].split(at_once):
            weights = self._waves.weights_of(some)
            losses = self._try(some, weights, generator.clone_state())
            total = total + losses.detach().sum()
            if torch.is_grad_enabled() and not self._is_done[some].all():
                gradients = torch.autograd.grad(losses.sum(), weights, materialize_grads=True)
                total = total + sum(((w - w.detach()) * g).sum() for w, g in zip(weights, gradients, strict=True))
        return total + 0 * self._waves.trained()[0].sum()  # once all are done, there is something to differentiate

    @torch.no_grad()
    def present_start(self) -> dl.State:
        """That of the weights as they are, scaled into the limits where the water allows."""
        start = self._waves.start(self._waves.weights_of(self._everyone))
        surfaces = self._objective.surfaces(self._waves, start)
        return self._within_limits(start, surfaces, self._objective.limits.slopes(surfaces))[0]

    @torch.no_grad()
    def _within_limits(self, start: dl.State, surfaces: Tensor, slopes: Tensor) -> tuple[dl.State, Tensor | float]:
        """The start that makes these surfaces, scaled into the limits if the water is linear; and that scale."""
        if not self._waves.is_linear:
            return start, 1.0
        scale = self._objective.limits.scale(*map(self._objective.clips, (surfaces, slopes)))
        return start.replace(**{name: scale * own for name, own in fields_of(start).items()}), scale

    def _try(self, some: Tensor, weights: Sequence[Tensor], generator: torch.Generator) -> Tensor:
        objective, start = self._objective, self._waves.start(weights)
        runs = [objective.surfaces(self._waves, own) for own in (start, *self._waves.other_starts(generator))]
        slopes = [objective.limits.slopes(surfaces) for surfaces in runs]
        start, scale = self._within_limits(start, runs[0], slopes[0])
        views = torch.cat([objective.views(scale * surfaces, self._photos[some], generator) for surfaces in runs])
        losses = self._losses(views, some)
        with torch.no_grad():
            clips = scale * objective.clips(runs[0])
            are_gentle = objective.limits.hold(objective.limits.measure(clips, scale * objective.clips(slopes[0])))
            self._keep(some, start, clips, are_gentle, losses.amax(0), generator)
        if not self._tries.max() > 1 and not losses.isfinite().all():
            raise ValueError("The loss is not finite on the first, almost flat water. Check it on the photos.")
        if torch.is_grad_enabled() and not losses.requires_grad and self._tries.max() == 1 and not self.is_solved():
            raise ValueError(
                "No gradient leads from the classifier or the loss back to the images. Look for torch.no_grad, a "
                "detach, an argmax, or a step through NumPy or Pillow."
            )
        if not self._own_loss:
            enough = math.log(max(self._confidence, 0.5) / (1 - max(self._confidence, 0.5))) + _SATED
            losses = torch.nn.functional.softplus(losses + enough) - enough
        penalties = [objective.penalty(self._waves, *run) for run in zip(runs, slopes, strict=True)]
        return losses.mean(0) + torch.stack(penalties).mean(0)

    def _losses(self, views: Tensor, some: Tensor) -> Tensor:
        if self._own_loss:
            return torch.stack([self._own(view) for view in views])
        return self._objective.odds_against(views, some)

    def _own(self, images: Tensor) -> Tensor:
        assert self._own_loss is not None
        if not isinstance(found := self._own_loss(images), Tensor) or found.shape != images.shape[:1]:
            what = f"shape {tuple(found.shape)}" if isinstance(found, Tensor) else f"a {type(found).__name__}"
            raise ValueError(f"loss must return one number for each photo, of shape ({len(images)},), not {what}.")
        return found.to(images)

    def _keep(
        self,
        some: Tensor,
        start: dl.State,
        clips: Tensor,
        are_gentle: Tensor,
        losses: Tensor,
        generator: torch.Generator,
    ) -> None:
        """`losses` are each photo's worst. Where views are drawn, a low one may be luck, and the latest try is kept."""
        victims, counts = self._objective.victims, ~self._is_done[some] & are_gentle
        is_done = counts.clone()
        if not (self._own_loss and victims):  # only then does the loss say nothing of being fooled
            is_done &= is_convincing(torch.sigmoid(-losses), self._confidence) if victims else losses < 0
            for _ in range(_FURTHER_DRAWS * self._objective.conditions.vary):
                if is_done.any():
                    is_done &= (
                        self._losses(self._objective.views(clips, self._photos[some], generator), some) < 0
                    ).all(0)
        for frame in clips.flip(0):  # waves fade, so the last is the likeliest to fail
            if not is_done.any():
                break
            asked = is_done.clone() if victims else torch.ones_like(is_done)  # a loss always gets the whole batch
            verdict = self._judge(self._images(frame[asked], some[asked]), some[asked])
            is_done[asked] &= verdict.fooled & (
                is_convincing(verdict.confidence, self._confidence) if victims else True
            )
        is_kept = is_done | (counts & ((losses < self._lowest[some]) | (self._objective.view_count > 1)))
        self._clips[:, some[is_kept]], self._lowest[some[is_kept]] = clips[:, is_kept], losses[is_kept]
        for name, own in fields_of(start).items():
            self._starts[name][some[is_kept]] = own[is_kept]
        if self._waves.policy is not None and is_kept.all():
            self._policy_weights = [weight.detach().clone() for weight in self._waves.trained()]
        self._tries[some] += ~self._is_done[some]
        self._is_done[some] |= is_done

    def _images(self, heights: Tensor, some: Tensor) -> Tensor:
        pairs = zip(heights.split(1), self._photos[some].split(1), strict=True)
        return in_8_bits(torch.cat([self._objective.render(one, floor) for one, floor in pairs]))

    def _judge(self, images: Tensor, some: Tensor) -> Verdict:
        if self._objective.victims:
            return judged_by_all(self._objective.victims, images, some)
        losses = self._own(images)
        return Verdict(losses < 0, torch.full_like(losses, math.nan), torch.full_like(some, -1))

    @torch.no_grad()
    def judge(self, clips: Tensor) -> Verdict:
        """On every frame of each photo's clip, (frames, batch)."""
        verdicts = [self._judge(self._images(frame, self._everyone), self._everyone) for frame in clips]
        return Verdict(*map(torch.stack, zip(*verdicts, strict=True)))

    @torch.no_grad()
    def result(self, trials: int, generator: torch.Generator) -> AttackResult:
        """A policy is left with the weights that give it."""
        if self._waves.policy is not None and not self._policy_weights:
            raise ValueError(
                "The policy's waves were never within the limits. Start it with smaller weights, or widen the paddles."
            )
        for weight, kept in zip(self._waves.trained(), self._policy_weights, strict=False):
            weight.copy_(kept)
        verdict, by_chance = self.judge(self._clips), torch.zeros_like(self._lowest)
        for _ in range(trials):
            by_chance += (
                self.judge(shuffled(self._clips, generator, self._waves.boundary == "periodic"))
                .fooled.to(by_chance)
                .mean(0)
            )
        return AttackResult(
            images=self._images(self._clips[0], self._everyone),
            heights=self._clips[0],
            fooled=verdict.fooled.all(0),
            confidence=verdict.confidence.amin(0),
            classes=verdict.classes[0],
            iterations=self._tries - 1,
            start_heights=self._starts["height"],
            baseline=by_chance / trials,
            clips=self._clips,
            share=verdict.fooled.to(by_chance).mean(0),
            start=self._waves.sim.initial_state(len(self._photos), **self._starts),
        )
