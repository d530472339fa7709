"""`water_attack`: ripples for each of a batch of photos."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import difflab as dl
from difflab import arguments
from difflab.attacks.limits import MAX_DISPLACEMENT, MAX_SLOPE, Limits
from difflab.attacks.objective import VIEWS, Objective, first_amplitudes, is_convincing, ripples_within
from difflab.attacks.victims import Model, Target, Verdict, Victim, as_classifier, in_8_bits, judged_by_all
from difflab.engine.autograd.modes import outside_inference
from difflab.engine.model import quantities
from difflab.optimisation import Optimisation, held_out, seeded
from difflab.simulators import Water
from difflab.vision import WaterRenderer
from difflab.vision.ripples import SHORTEST_WAVELENGTH, shuffled

Loss = Callable[[Tensor], Tensor]
_DEPTH, _FINEST = 60.0, 2.0  # pixels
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


@outside_inference()
def water_attack(
    photos: Tensor,
    classifier: Model | Sequence[Model] | None,
    target: Target = None,
    *,
    confidence: float = 0.9,
    robust: bool = False,
    loss: Loss | None = None,
    max_slope: float = MAX_SLOPE,
    shortest_wavelength: float | None = None,
    max_displacement: float | None = None,
    depth: float | None = None,
    pixel_size: float = 1.0,
    iterations: int = 300,
    learning_rate: float = 0.015,
    steps: int = 256,
    courant: float = 0.5,
    baseline_trials: int = 0,
    seed: int = 0,
    progress: bool = False,
) -> AttackResult:
    """Find ripples over each photo that fool a classifier. A photo's result does not depend on the others.

    The gradient runs from the classifier, through the renderer and every step of the water, to its first surface.

    Args:
        photos: (batch, 3, rows, columns) in 0..1.
        classifier: What `Classifier` takes, a `Classifier`, or any function from such images to logits. A list is an
            ensemble, all of which must be fooled. It may be None if there is a `loss`.
        target: A class's name or index, or one for each photo. With None, any class will do but the top one of the
            photo and that of flat water.
        confidence: A photo stops once such a class has this probability.
        robust: Train on images that are turned, cropped, lit and compressed, and on the steps before and after.
        loss: To minimise in place of the classifier's: from images shaped like `photos` to one number for each.
            Without a classifier, a photo is fooled, and stops, once its number is below zero.
        max_slope: The steepest that the surface may be, as rise over run.
        shortest_wavelength: No wave is shorter. By default 8 pixels.
        max_displacement: How far refraction may move the photo, on average. By default 2.5 pixels.
        depth: Of the water. By default 60 pixels.
        pixel_size: A pixel's side on the pool's floor. The three lengths above, and the heights, are in its unit.
        iterations: The most steps of Adam.
        steps: How long the water runs before its picture is taken.
        courant: The waves' speed, in pixels a step.
        baseline_trials: How many random surfaces with the same spectrum to try for each photo.
    """
    photos, pixel = _checked(photos), quantities.size("pixel_size", pixel_size, may_be_zero=False)
    confidence = quantities.size("confidence", confidence, below=1)
    iterations, trials = (
        arguments.count(*named, least=0) for named in (("iterations", iterations), ("baseline_trials", baseline_trials))
    )
    rate, seed = (
        quantities.size("learning_rate", learning_rate, may_be_zero=False),
        arguments.count("seed", seed, 0, arguments.MOST_SEED),
    )
    models: list[Any] = (
        []
        if classifier is None
        else list(classifier)
        if isinstance(classifier, list | tuple | nn.ModuleList)
        else [classifier]
    )
    if not models and (loss is None or target is not None):
        raise ValueError("water_attack needs a classifier, or else a loss= and no target.")

    def pixels(name: str, given: float | None, default: float) -> float:
        return default if given is None else quantities.size(name, given, may_be_zero=False) / pixel

    camera = WaterRenderer(photos[0], depth=pixels("depth", depth, _DEPTH))
    limits = checked_limits(
        camera,
        max_slope,
        pixels("shortest_wavelength", shortest_wavelength, SHORTEST_WAVELENGTH),
        pixels("max_displacement", max_displacement, MAX_DISPLACEMENT),
    )
    water = Water(
        tuple(photos.shape[2:]),
        courant=quantities.size("courant", courant, most=0.707),
        dtype=photos.dtype,
        device=photos.device,
    )
    with _modes_restored(models):
        flat = under_flat_water(camera, photos)
        victims = [Victim(as_classifier(model, photos), target, photos, flat) for model in models]
        objective = Objective(limits, victims, arguments.count("steps", steps), robust)
        search = _Search(objective, water, photos, confidence, loss, seed)
        optimiser = torch.optim.Adam([search.amplitudes], rate)
        optimisation = Optimisation(search, search.loss, optimiser, iterations=iterations, seed=seed)
        optimisation.run(search.is_solved, progress=progress)
        if optimisation.ending == "interrupted":
            raise KeyboardInterrupt
        if optimisation.ending == "diverged":
            raise dl.SimulationError(f"The attack diverged. {optimisation.cause}")
        return search.result(pixel, trials, held_out(seed))


def checked_limits(camera: WaterRenderer, slope: float, wavelength: float, displacement: float) -> Limits:
    if not _FINEST <= wavelength <= max(camera.floor.shape[1:]):
        raise ValueError(
            f"The shortest wavelength is {wavelength:g} pixels. It must be at least {_FINEST:g}, and at most the "
            f"photo's longer side, {max(camera.floor.shape[1:])}."
        )
    return Limits(camera, quantities.size("max_slope", slope, may_be_zero=False), wavelength, displacement)


def under_flat_water(camera: WaterRenderer, photos: Tensor) -> Tensor:
    return torch.cat([camera(torch.zeros_like(one[:, 0]), parameters={"floor": one}) for one in photos.split(1)])


def _checked(photos: Tensor) -> Tensor:
    if not isinstance(photos, Tensor):
        raise TypeError(
            f"photos must be a tensor, not a {type(photos).__name__}. Stack what load_photo(path, size=256) gives."
        )
    if photos.dim() != 4 or photos.shape[1] != 3 or not len(photos) or min(photos.shape[2:]) < 2:
        cure = " For one photo, pass photo[None]." * (photos.dim() == 3)
        raise ValueError(f"photos must have shape (batch, 3, rows, columns), not {tuple(photos.shape)}.{cure}")
    if not photos.is_floating_point() or not ((photos >= 0) & (photos <= 1)).all():
        raise ValueError(
            "photos must be floats in 0..1. Divide bytes by 255, and leave any normalisation to the classifier."
        )
    return photos.detach().to(torch.promote_types(photos.dtype, torch.float32), copy=True)


@contextlib.contextmanager
def _modes_restored(models: Sequence[Model]) -> Iterator[None]:
    """A `Classifier` puts its model in evaluation mode, and the caller may be training that."""
    modes = [(part, part.training) for model in models if isinstance(model, nn.Module) for part in model.modules()]
    try:
        yield
    finally:
        for part, is_training in modes:
            part.training = is_training


class _Search(nn.Module):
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
