"""`water_attack`: its arguments, and what it makes of them for the search."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import difflab as dl
from difflab import arguments, quantities
from difflab.attacks.conditions import Conditions
from difflab.attacks.limits import MAX_DISPLACEMENT, MAX_SLOPE, checked_limits
from difflab.attacks.objective import Objective
from difflab.attacks.scene import scene_of
from difflab.attacks.search import AttackResult, Loss, Search
from difflab.attacks.victims import Model, Target, Victim, as_classifier, ensemble_of, under_flat_water
from difflab.attacks.waves import DrivenWaves, FreeWaves, Waves
from difflab.optimisation import Optimisation, held_out
from difflab.simulators import Tank
from difflab.torch_modes import outside_inference
from difflab.vision import WaterRenderer
from difflab.vision.render.water_renderer import MOST_TILT
from difflab.vision.ripples import SHORTEST_WAVELENGTH

_STEPS, _RATE, _NOISY_RATE = 256, 0.015, 0.01


@outside_inference()
def water_attack(
    photos: Tensor,
    classifier: Model | Sequence[Model] | None,
    target: Target = None,
    *,
    simulator: dl.Simulator | None = None,
    renderer: WaterRenderer | None = None,
    policy: nn.Module | None = None,
    duration: float = 0.0,
    tilt_range: float = 0.0,
    sun_range: float = 0.0,
    exposure_range: float = 1.0,
    confidence: float = 0.9,
    robust: bool = False,
    loss: Loss | None = None,
    max_slope: float = MAX_SLOPE,
    shortest_wavelength: float | None = None,
    max_displacement: float | None = None,
    depth: float | None = None,
    pixel_size: float | None = None,
    iterations: int = 300,
    learning_rate: float | None = None,
    steps: int | None = None,
    courant: float | None = None,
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
        simulator: A `Water`, a `Tank`, or any with a grid of heights in `height`. By default a `Water` like the photos.
        renderer: Each photo takes the place of its floor. By default, one with the simulator's lengths.
        policy: It is trained to make the waves in still water, in place of the first state. It takes one photo.
        duration: For how long the picture must fool, in the simulator's time. Each step of it is a frame.
        tilt_range: Train for a camera that leans by up to so many radians, any way, from the renderer's own.
        sun_range: The same for the sun.
        exposure_range: Train for exposures of up to this factor above and below the renderer's.
        confidence: A photo stops once such a class has this probability in every frame.
        robust: Train on images that are turned, cropped, lit and compressed, and on the steps before and after.
        loss: To minimise in place of the classifier's: from images shaped like `photos` to one number for each.
            Without a classifier, a photo is fooled, and stops, once its number is below zero.
        max_slope: The steepest that the surface may be, as rise over run.
        shortest_wavelength: No free wave is shorter, and 90% of the slope's energy is at longer ones.
            By default 8 pixels.
        max_displacement: How far refraction may move the photo, on average. By default 2.5 pixels.
        depth: Of the water. By default 60 pixels. A `Tank` has its own.
        pixel_size: A pixel's side on the pool's floor. The three lengths above, and the heights, are in its unit.
            By default 1, or in metres over a `Tank`.
        iterations: The most steps of Adam.
        learning_rate: Its step size. By default 0.015, or 0.01 for a clip or a range, where it also falls tenfold.
        steps: How long the water runs before the first frame. By default 256, or 0 for free waves in a `Tank`.
        courant: The waves' speed, in pixels a step, if no simulator is given. By default 0.5.
        baseline_trials: How many random surfaces with the same spectrum to try for each photo.
    """
    photos = _checked(photos)
    confidence = quantities.size("confidence", confidence, below=1)
    iterations = arguments.count("iterations", iterations, least=0)
    trials = arguments.count("baseline_trials", baseline_trials, least=0)
    seed = arguments.count("seed", seed, 0, arguments.MOST_SEED)
    models = ensemble_of(classifier)
    if not models and (loss is None or target is not None):
        raise ValueError("water_attack needs a classifier, or else a loss= and no target.")

    sim, camera = scene_of(photos, simulator, renderer, pixel_size, depth, courant)
    pixel, size = float(camera.pixel_size.detach()), sim.initial_state().height.shape

    def length(name: str, given: float | None, pixels: float) -> float:
        return pixels * pixel if given is None else quantities.size(name, given, may_be_zero=False)

    wavelength = length("shortest_wavelength", shortest_wavelength, SHORTEST_WAVELENGTH)
    displacement = length("max_displacement", max_displacement, MAX_DISPLACEMENT)
    limits = checked_limits(camera, (size[1], size[2]), max_slope, wavelength, displacement)
    if steps is None:
        steps = 0 if isinstance(sim, Tank) and policy is None else _STEPS
    steps = arguments.count("steps", steps, least=int(policy is not None))
    conditions = _conditions(tilt_range, sun_range, exposure_range)
    if float(camera.tilt.detach().abs().max()) + conditions.tilt > MOST_TILT:
        raise ValueError(f"The renderer's tilt and tilt_range add up to over {MOST_TILT:.2f} radians. Lower one.")
    if policy is None:
        waves: Waves = FreeWaves(sim, limits, len(photos), seed)
    else:
        waves = DrivenWaves(sim, limits, _checked_policy(policy, sim, photos))
    flat = under_flat_water(camera, photos)
    victims = [Victim(as_classifier(model, photos), target, photos, flat) for model in models]
    objective = Objective(limits, victims, steps, frames_in(duration, sim, len(photos)), robust, conditions)
    if isinstance(waves, DrivenWaves):
        waves.calm(lambda: limits.excess(objective.surfaces(waves, sim.initial_state())))
    search, weights = Search(waves, objective, photos, confidence, loss), nn.ParameterList(waves.trained())
    rate = _NOISY_RATE if objective.varies else _RATE
    rate = quantities.size("learning_rate", rate if learning_rate is None else learning_rate, may_be_zero=False)
    optimiser = torch.optim.Adam(weights, rate)
    optimisation = Optimisation(
        weights, search.loss, optimiser, iterations=iterations, seed=seed, decay=objective.decay
    )
    optimisation.run(search.is_solved, progress=progress)
    if optimisation.ending == "interrupted":
        raise KeyboardInterrupt
    if optimisation.ending == "diverged":
        raise dl.SimulationError(f"The attack diverged. {optimisation.cause}")
    return search.result(trials, held_out(seed))


def frames_in(duration: float, sim: dl.Simulator, photos: int) -> int:
    frames = math.floor(quantities.size("duration", duration) / sim.dt + 0.5) + 1
    if duration and frames == 1:
        raise ValueError(
            f"A duration of {duration:g} is less than one step, of {sim.dt:g}. For seconds, pass simulator=Tank()."
        )
    arguments.count("The clips' frames times their cells", frames * photos * sim.initial_state().height.numel())
    return frames


def _conditions(tilt: float, sun: float, exposure: float) -> Conditions:
    if quantities.size("exposure_range", exposure) < 1:
        raise ValueError(f"exposure_range is a factor of at least 1, as in 1.2 for 20% either way, not {exposure}.")
    tilt, sun = (
        quantities.size(f"{name}_range, in radians,", own, most=1) for name, own in (("tilt", tilt), ("sun", sun))
    )
    return Conditions(tilt, sun, float(exposure))


def _checked_policy(policy: nn.Module, sim: dl.Simulator, photos: Tensor) -> nn.Module:
    if not isinstance(policy, nn.Module) or not any(weight.requires_grad for weight in policy.parameters()):
        raise TypeError("policy must be a module with weights to train, such as an MLP or a Periodic.")
    if not sim.action_size:
        raise ValueError("A policy needs paddles. Pass a simulator that has them, such as Tank(256, paddles=256).")
    if len(photos) > 1:
        raise ValueError(f"A policy makes waves for one photo, and there are {len(photos)}. Attack each with its own.")
    return policy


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
