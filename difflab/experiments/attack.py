"""What the command line adds to an attack on one photo: options, trials, a verdict and pictures."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import tyro
from PIL import Image
from torch import Tensor, nn

import difflab as dl
from difflab import arguments, storage
from difflab.attacks.limits import MAX_DISPLACEMENT, MAX_SLOPE, checked_limits
from difflab.attacks.objective import Objective, is_convincing
from difflab.attacks.victims import Victim, judged_by_all, under_flat_water
from difflab.drawing import panels
from difflab.experiments import experiment
from difflab.experiments.experiment import Experiment, Metrics
from difflab.optimisation import held_out
from difflab.vision import transforms
from difflab.vision.classifier import LOCAL, Classifier, timm_name
from difflab.vision.photo import load_photo, to_picture
from difflab.vision.render.water_renderer import WaterRenderer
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
    robust: bool = False
    """Make the picture work after it is turned, cropped, lit and compressed, and a step earlier or later."""
    trials: int | None = None
    """How many altered copies to test the result on. By default 100 with --robust, and otherwise none."""
    unseen_model: str | None = None
    """A classifier that only the trials use. By default a ResNet, unless a folder is attacked; or "none"."""
    confidence: float = 0.999
    """The probability of the target to reach."""
    max_slope: float = MAX_SLOPE
    """The steepest that the surface may be, as rise over run."""
    shortest_wavelength: float = SHORTEST_WAVELENGTH
    """In pixels."""
    steps: int = 256
    """How long the water runs before its picture is taken."""
    courant: float = 0.5
    """The wave speed, in pixels a step."""

    def __post_init__(self) -> None:
        """A run may be resumed from elsewhere."""
        object.__setattr__(self, "model", tuple(map(timm_name, self.model)))
        object.__setattr__(self, "unseen_model", self.unseen_model and timm_name(self.unseen_model))

    def check(self) -> None:
        super().check()
        if not 0 < self.confidence < 1:
            raise ValueError(f"--confidence must lie between 0 and 1, as in 0.999, not {self.confidence}.")
        arguments.count("--steps", self.steps)
        arguments.count("--trials", self.trials or 0, least=0)
        if self.unseen_model in (self.model or RESNETS[:1]):
            raise ValueError(f"--unseen-model {self.unseen_model} is attacked. Name another.")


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
    """A subclass says where the surface comes from."""

    frame_rate = 20
    inputs = ("photo",)
    outputs: tuple[str, ...] = ("adversarial.png", "height.npy")  # type: ignore[misc]

    is_linear = False  # if so, a surface that passes the limits is scaled into them, with all that led to it

    def __init__(self, options: Options, default_photo: Path) -> None:
        super().__init__(options)
        self.steps, self.confidence = options.steps, options.confidence
        self.camera = WaterRenderer(load_photo(options.photo or default_photo, SIZE))
        self.limits = checked_limits(self.camera, options.max_slope, options.shortest_wavelength, MAX_DISPLACEMENT)
        self.is_robust, self.trials = options.robust, 100 * options.robust if options.trials is None else options.trials
        models = options.model or RESNETS[:1]
        spare = options.unseen_model or spare_model(models) or "none"
        photo = self.camera.floor[None]
        flat = under_flat_water(self.camera, photo)

        def victim(name: str) -> Victim:
            classifier = Classifier(name)
            try:
                return Victim(
                    classifier, None if means(options.target, NO_TARGET, classifier) else options.target, photo, flat
                )
            except ValueError as error:
                raise ValueError(f"{error} The model is {name}.") from None

        self.victims = [victim(name) for name in models]
        self.bystanders = {spare: victim(spare)} if self.trials and spare != "none" else {}
        self._moved = nn.ModuleList([*self.victims, *self.bystanders.values()])
        self.objective = Objective(self.limits, self.victims, self.steps, self.is_robust)
        self.only = torch.tensor([0])  # the number of the photo
        self.is_noisy, self._is_promising = options.robust, False

    def start(self, generator: torch.Generator | None = None) -> dl.State:
        """The water's first state. Training, which gives a generator, may add other environments after it."""
        raise NotImplementedError

    def run(self, state: dl.State, steps: int, every: int) -> dl.Trajectory:
        raise NotImplementedError

    def heights(self, every: int) -> Tensor:
        """The attack's surface over time, (frames, rows, columns)."""
        heights = self.run(self.start(), self.steps, every).height[:, 0]
        return heights * self.limits.scale(heights[-1:]) if self.is_linear else heights

    def loss(self, generator: torch.Generator) -> Tensor:
        surfaces = self.objective.surfaces(self.run, self.start(generator))
        scale = self.limits.scale(surfaces[len(surfaces) // 2]) if self.is_linear else 1
        shown = (scale * surfaces).flatten(0, 1)[:, None]  # every start is one more view of the one photo
        odds_against = self.objective.odds_against(
            self.objective.views(shown, self.camera.floor[None], generator), self.only
        )
        self._is_promising = bool(is_convincing(torch.sigmoid(-odds_against.detach().max()), self.confidence))
        return odds_against.mean() + self.objective.penalty(surfaces).mean()

    @torch.no_grad()
    def is_solved(self) -> bool:
        if not self._is_promising:
            return False
        surface = self.heights(self.steps)[-1:]
        verdict = judged_by_all(self.victims, self.camera(surface), self.only)
        is_gentle = self.limits.hold(self.limits.measure(surface))
        return bool(verdict.fooled & is_gentle & is_convincing(verdict.confidence, self.confidence))

    def measure(self) -> Metrics:
        surface = self.heights(self.steps)[-1:]
        image, roughness, first = self.camera(surface), self.limits.measure(surface), self.victims[0]
        verdict, name = judged_by_all(self.victims, image, self.only), first.classifier.class_name
        metrics = {
            "target": name(int((first.classifier.judge(to_picture(image[0])) * first.counts[0]).argmax())),
            "confidence": float(verdict.confidence),
            "fooled": bool(verdict.fooled),
            "top_class": name(int(verdict.classes)),
            "photo_class": name(int(first.photo_classes)),
            "flat_water_class": name(int(first.flat_classes)),
            **{measure: float(value) for measure, value in roughness._asdict().items()},
            "within_limits": bool(self.limits.hold(roughness)),
        }
        if self.trials:
            picture, generator = to_picture(image[0]), held_out(self.seed)
            copies = [transforms.handled(picture, generator) for _ in range(self.trials)]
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

    def judge(self, surface: Tensor) -> float:
        """The least convinced model's confidence in one surface, (1, rows, columns), from its saved picture."""
        return float(judged_by_all(self.victims, self.camera(surface), self.only).confidence)

    def picture(self) -> Image.Image:
        picture = to_picture(self.camera(self.heights(self.steps)[-1:])[0])
        return self._panel(picture, self._caption(picture))

    def frames(self) -> Iterator[Image.Image]:
        heights, caption = self.heights(max(1, self.steps // 40)), ""
        for frame, surface in enumerate(heights.split(1)):
            picture = to_picture(self.camera(surface)[0])
            if (len(heights) - 1 - frame) % 11 == 0 or not caption:  # faster than this, no one could read it
                caption = self._caption(picture)
            yield self._panel(picture, caption)

    def save(self, folder: Path) -> None:
        surface = self.heights(self.steps)[-1:]
        panels.save(to_picture(self.camera(surface)[0]), folder / "adversarial.png")
        with storage.atomically(folder / "height.npy") as partial:
            np.save(partial, surface[0].cpu().numpy())

    def _caption(self, picture: Image.Image) -> str:
        chances = (classifier := self.victims[0].classifier).judge(picture)
        return f"{classifier.class_name(int(chances.argmax()))}: {chances.max():.2%}"

    def _panel(self, picture: Image.Image, caption: str) -> Image.Image:
        return panels.captioned(picture.resize((SIZE * 3 // 2,) * 2, Image.Resampling.BICUBIC), caption)
