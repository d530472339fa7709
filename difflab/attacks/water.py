"""`water_attack`: its arguments, and what it makes of them for the search."""

from collections.abc import Sequence

import torch
from torch import Tensor

import difflab as dl
from difflab import arguments, quantities
from difflab.attacks.limits import MAX_DISPLACEMENT, MAX_SLOPE, checked_limits
from difflab.attacks.objective import Objective
from difflab.attacks.search import AttackResult, Loss, Search
from difflab.attacks.victims import Model, Target, Victim, as_classifier, ensemble_of, under_flat_water
from difflab.optimisation import Optimisation, held_out
from difflab.simulators import Water
from difflab.torch_modes import outside_inference
from difflab.vision import WaterRenderer
from difflab.vision.ripples import SHORTEST_WAVELENGTH

_DEPTH = 60.0  # pixels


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
    iterations = arguments.count("iterations", iterations, least=0)
    trials = arguments.count("baseline_trials", baseline_trials, least=0)
    rate = quantities.size("learning_rate", learning_rate, may_be_zero=False)
    seed = arguments.count("seed", seed, 0, arguments.MOST_SEED)
    models = ensemble_of(classifier)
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
    flat = under_flat_water(camera, photos)
    victims = [Victim(as_classifier(model, photos), target, photos, flat) for model in models]
    objective = Objective(limits, victims, arguments.count("steps", steps), robust)
    search = Search(objective, water, photos, confidence, loss, seed)
    optimiser = torch.optim.Adam([search.amplitudes], rate)
    optimisation = Optimisation(search, search.loss, optimiser, iterations=iterations, seed=seed)
    optimisation.run(search.is_solved, progress=progress)
    if optimisation.ending == "interrupted":
        raise KeyboardInterrupt
    if optimisation.ending == "diverged":
        raise dl.SimulationError(f"The attack diverged. {optimisation.cause}")
    return search.result(pixel, trials, held_out(seed))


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
