"""What the command line adds to an attack on one photo: options, trials, a verdict and pictures."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import tyro
from PIL import Image
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.attacks.conditions import Conditions
from difflab.attacks.limits import MAX_DISPLACEMENT, MAX_SLOPE, checked_limits
from difflab.attacks.objective import Objective
from difflab.attacks.scene import scene_of
from difflab.attacks.search import Search
from difflab.attacks.victims import Victim, under_flat_water
from difflab.attacks.waves import Waves
from difflab.drawing import panels
from difflab.experiments import experiment, run_folder
from difflab.experiments.experiment import Experiment, Metrics
from difflab.optimisation import held_out
from difflab.vision import transforms
from difflab.vision.classifier import LOCAL, Classifier, timm_name
from difflab.vision.photo import load_photo, to_picture
from difflab.vision.ripples import SHORTEST_WAVELENGTH

SIZE = 256
RESNETS, NO_TARGET = ("resnet18.a1_in1k", "resnet50.a1_in1k"), "none"
_SURVIVAL = 0.95


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    photo: Path | None = None
    """The picture on the pool's floor. By default, a cat."""
    target: str = "goldfish"
    """The class to be seen: a name in any letter case, or an index. With "none", any but the photo's own."""
    model: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """A classifier: a timm model's name, or a folder. Repeat it to fool several. By default, ResNet-18."""
    unseen_model: str | None = None
    """A classifier that is only tested. By default a ResNet, unless a folder is attacked; or "none"."""
    confidence: float = 0.999
    """The probability of the target to reach."""
    max_slope: float = MAX_SLOPE
    """The steepest that the surface may be, as rise over run."""
    shortest_wavelength: float = SHORTEST_WAVELENGTH
    """In pixels."""

    def __post_init__(self) -> None:
        """A run may be resumed from elsewhere."""
        object.__setattr__(self, "model", tuple(map(timm_name, self.model)))
        object.__setattr__(self, "unseen_model", self.unseen_model and timm_name(self.unseen_model))

    def check(self) -> None:
        super().check()
        if not 0 < self.confidence < 1:
            raise ValueError(f"--confidence must lie between 0 and 1, as in 0.999, not {self.confidence}.")
        if self.unseen_model in (self.model or RESNETS[:1]):
            raise ValueError(f"--unseen-model {self.unseen_model} is attacked. Name another.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class StillOptions(Options):
    robust: bool = False
    """Make the picture work after it is turned, cropped, lit and compressed, and a step earlier or later."""
    trials: int | None = None
    """How many altered copies to test the result on. By default 100 with --robust, and otherwise none."""
    steps: int = 256
    """How long the water runs before its picture is taken."""
    courant: float = 0.5
    """The wave speed, in pixels a step."""

    def check(self) -> None:
        super().check()
        arguments.count("--steps", self.steps)
        arguments.count("--trials", self.trials or 0, least=0)


def spare_model(attacked: Sequence[str]) -> str | None:
    """A ResNet that is not attacked. A model in a folder may have other classes, so it gets none."""
    spares = () if any(name.startswith(LOCAL) for name in attacked) else RESNETS
    return next((name for name in spares if name not in attacked), None)


def means(target: str, word: str, classifier: Classifier) -> bool:
    """Whether --target is this word, and no class of that name."""
    names = (name.strip().casefold() for label in classifier.labels for name in label.split(","))
    return target.casefold() == word and word not in names


def _success_rate(victim: Victim, pictures: Sequence[Image.Image]) -> float:
    return statistics.fmean(bool(victim.counts[0, victim.classifier.judge(picture).argmax()]) for picture in pictures)


class Attack(Experiment):
    """Runs the search of `water_attack`. A subclass holds the weights of its waves, and then calls `aim`."""

    frame_rate = 20
    inputs = ("photo",)

    def __init__(self, options: Options, sim: dl.Simulator, default_photo: Path, has_bystander: bool) -> None:
        super().__init__(options)
        self.confidence = options.confidence
        self.photo = load_photo(options.photo or default_photo, SIZE)[None].to(self.device)
        _, self.camera = scene_of(self.photo, sim, None, None, None, None)
        pixel = float(self.camera.pixel_size)
        lengths = pixel * options.shortest_wavelength, pixel * MAX_DISPLACEMENT
        self.limits = checked_limits(self.camera, (SIZE, SIZE), options.max_slope, *lengths)
        models, flat = options.model or RESNETS[:1], under_flat_water(self.camera, self.photo)
        spare = options.unseen_model or spare_model(models) or "none"

        def victim(name: str) -> Victim:
            classifier = Classifier(name).to(self.device)
            try:
                target = None if means(options.target, NO_TARGET, classifier) else options.target
                return Victim(classifier, target, self.photo, flat)
            except ValueError as error:
                raise ValueError(f"{error} The model is {name}.") from None

        self.victims = [victim(name) for name in models]
        self.bystanders = {spare: victim(spare)} if has_bystander and spare != "none" else {}
        self.only = torch.tensor([0], device=self.device)  # the number of the photo

    def aim(
        self, waves: Waves, steps: int, frames: int = 1, is_robust: bool = False, conditions: Conditions | None = None
    ) -> None:
        self.waves = waves
        self.objective = Objective(self.limits, self.victims, steps, frames, is_robust, conditions or Conditions())
        self.search = Search(waves, self.objective, self.photo, self.confidence)
        self.is_noisy, self.decay = self.objective.view_count > 1, self.objective.decay

    def loss(self, generator: torch.Generator) -> Tensor:
        return self.search.loss(generator)

    def is_solved(self) -> bool:
        return self.search.is_solved()

    def clip_from(self, start: dl.State | None = None) -> Tensor:
        """(frames, 1, rows, columns), by default from the attack's own start."""
        return self.objective.clips(self.objective.surfaces(self.waves, start or self.search.present_start()))

    def describe(self, clip: Tensor) -> Metrics:
        """What the classifiers make of it, and how rough it is."""
        verdict, first = self.search.judge(clip), self.victims[0]
        roughness = self.limits.measure(clip, self.limits.slopes(clip))
        chances, name = first.classifier.judge(self.picture_of(clip[0])), first.classifier.class_name
        return {
            "target": name(int((chances * first.counts[0]).argmax())),
            "confidence": float(verdict.confidence.min()),
            "fooled": bool(verdict.fooled.all()),
            **({"share": float(verdict.fooled.float().mean())} if len(clip) > 1 else {}),
            "top_class": name(int(verdict.classes[0])),
            "photo_class": name(int(first.photo_classes)),
            "flat_water_class": name(int(first.flat_classes)),
            **{measure: float(value) for measure, value in roughness._asdict().items()},
            "within_limits": bool(self.limits.hold(roughness)),
        }

    def picture_of(self, surface: Tensor) -> Image.Image:
        """Of (1, rows, columns)."""
        return to_picture(self.camera(surface)[0])

    def picture(self) -> Image.Image:
        picture = self.picture_of(self.clip_from()[-1])
        return self.panel(picture, self.caption(picture))

    def caption(self, picture: Image.Image) -> str:
        chances = (classifier := self.victims[0].classifier).judge(picture)
        return f"{classifier.class_name(int(chances.argmax()))}: {chances.max():.2%}"

    def panel(self, picture: Image.Image, caption: str) -> Image.Image:
        return panels.captioned(picture.resize((SIZE * 3 // 2,) * 2, Image.Resampling.BICUBIC), caption)


class StillAttack(Attack):
    """One picture must fool, and may have to survive handling."""

    outputs: tuple[str, ...] = ("adversarial.png", "height.npy")  # type: ignore[misc]

    def __init__(self, options: StillOptions, sim: dl.Simulator, default_photo: Path) -> None:
        trials = 100 * options.robust if options.trials is None else options.trials
        super().__init__(options, sim, default_photo, has_bystander=trials > 0)
        self.is_robust, self.trials = options.robust, trials

    def measure(self) -> Metrics:
        metrics = {**self.describe(clip := self.clip_from())}
        if self.trials:
            image, generator = self.camera(clip[0]), held_out(self.seed)
            copies = [transforms.handled(to_picture(image[0]), generator) for _ in range(self.trials)]
            metrics["success_rate"] = min(_success_rate(victim, copies) for victim in self.victims)
            for model, other in self.bystanders.items():
                figures = {
                    "confidence": float(other.judge(image, self.only).confidence),
                    "success_rate": _success_rate(other, copies),
                }
                metrics["unseen_model"] = {"name": model, **figures}
        return metrics

    def verdict(self, before: Metrics, after: Metrics) -> tuple[bool, str]:
        sentence = (
            f"Under flat water the classifier sees '{after['flat_water_class']}'; under these ripples "
            f"'{after['target']}' has {after['confidence']:.3%} (target: {self.confidence:.1%})."
        )
        if not after["fooled"]:
            sentence += " It is not the top class" + " of every model" * (len(self.victims) > 1) + "."
        if not after["within_limits"]:
            sentence += " The ripples are steeper or finer than the limits allow."
        if self.trials:
            sentence += f" It holds in {after['success_rate']:.0%} of {self.trials} altered copies"
            sentence += f" (target: {_SURVIVAL:.0%})." if self.is_robust else "."
        if other := after.get("unseen_model"):
            sentence += f" {other['name']}, which was not attacked, is fooled by {other['success_rate']:.0%} of them."
        survives = not self.is_robust or after.get("success_rate", 1) >= _SURVIVAL
        is_convinced = after["fooled"] and after["confidence"] >= self.confidence
        return is_convinced and after["within_limits"] and survives, sentence

    def frames(self) -> Iterator[Image.Image]:
        steps, caption = self.objective.steps, ""
        heights = self.waves.run(self.search.present_start(), steps, max(1, steps // 40)).height
        for frame, surface in enumerate(heights):
            picture = self.picture_of(surface)
            if (len(heights) - 1 - frame) % 11 == 0 or not caption:  # faster than this, no one could read it
                caption = self.caption(picture)
            yield self.panel(picture, caption)

    def save(self, folder: Path) -> None:
        (surface,) = self.clip_from()
        panels.save(self.picture_of(surface), folder / "adversarial.png")
        run_folder.write_array(folder / "height.npy", surface[0])
