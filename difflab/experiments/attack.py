"""The part that both water attacks share: render a surface, ask the classifier, and keep the waves gentle."""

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
from difflab.drawing import panels
from difflab.experiments import experiment
from difflab.experiments.experiment import Experiment, Metrics
from difflab.optimisation import held_out
from difflab.vision import transforms
from difflab.vision.classifier import LOCAL, Classifier, timm_name
from difflab.vision.photo import load_photo, to_picture
from difflab.vision.render.water_renderer import WaterRenderer
from difflab.vision.ripples import long_wave_share, steepness

SIZE = 256
MAX_SLOPE, MAX_MEAN_DISPLACEMENT, MIN_LONG_WAVE_SHARE = 0.4, 2.5, 0.9
_RESNETS = "resnet18.a1_in1k", "resnet50.a1_in1k"
_VIEWS = 6  # of each iteration of a robust attack
_SURVIVAL = 0.95


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    photo: Path | None = None
    """The picture on the pool's floor. By default, a cat."""
    target: str = "goldfish"
    """The class to be seen: a name in any letter case, or an index."""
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
        if self.unseen_model in (self.model or _RESNETS[:1]):
            raise ValueError(f"--unseen-model {self.unseen_model} is attacked. Name another.")


class Victim:
    """A classifier, and the class that it is to see."""

    def __init__(self, name: str, target: str) -> None:
        self.name, self.classifier = name, Classifier(name)
        try:
            self.target = self.classifier.class_index(target)
        except ValueError as error:
            raise ValueError(f"{error} The model is {name}.") from None
        with torch.no_grad():
            classes = self.classifier(torch.zeros(1, 3, SIZE, SIZE)).shape[1]
        if self.target >= classes:
            raise ValueError(f"{name} has {classes} classes, and so no class {self.target}. Check --target.")

    def odds_against(self, images: Tensor) -> Tensor:
        logits: Tensor = self.classifier(images)
        others = logits.index_fill(1, torch.tensor([self.target], device=logits.device), -torch.inf)
        return others.logsumexp(1) - logits[:, self.target]

    def confidence(self, picture: Image.Image) -> float:
        return float(self.classifier.judge(picture)[self.target])

    def success_rate(self, pictures: Sequence[Image.Image]) -> float:
        return statistics.fmean(int(self.classifier.judge(picture).argmax()) == self.target for picture in pictures)

    def sees(self, picture: Image.Image) -> tuple[str, float]:
        chances = self.classifier.judge(picture)
        return self.classifier.class_name(int(chances.argmax())), float(chances.max())


class Attack(Experiment):
    """A subclass says where the surface comes from."""

    frame_rate = 20
    inputs = ("photo",)
    outputs: tuple[str, ...] = ("adversarial.png", "height.npy")  # type: ignore[misc]

    def __init__(self, options: Options, default_photo: Path) -> None:
        super().__init__(options)
        self.steps, self.confidence = options.steps, options.confidence
        self.camera = WaterRenderer(load_photo(options.photo or default_photo, SIZE))
        self.is_robust, self.trials = options.robust, 100 * options.robust if options.trials is None else options.trials
        models = options.model or _RESNETS[:1]
        spares = () if any(name.startswith(LOCAL) for name in models) else _RESNETS  # theirs may have other classes
        spare = options.unseen_model or next((name for name in spares if name not in models), "none")
        self.victims = [Victim(name, options.target) for name in models]
        self.bystanders = [Victim(spare, options.target)] if self.trials and spare != "none" else []
        self._moved = nn.ModuleList(victim.classifier for victim in self.victims + self.bystanders)
        self.is_noisy, self._is_promising = options.robust, False

    def start(self, generator: torch.Generator | None = None) -> dl.State:
        """The water's first state. Training, which gives a generator, may add other environments after it."""
        raise NotImplementedError

    def run(self, state: dl.State, steps: int, every: int) -> dl.Trajectory:
        raise NotImplementedError

    def heights(self, every: int) -> Tensor:
        """The attack's surface over time, (frames, rows, columns)."""
        return self.run(self.start(), self.steps, every).height[:, 0]

    def loss(self, generator: torch.Generator) -> Tensor:
        """The log odds against the target, which keep their slope at any confidence, and a penalty near the limits."""
        if self.is_robust:
            earlier = self.run(self.start(generator), self.steps - 1, self.steps)[-1]
            surfaces = self.run(earlier, 2, 1).height.flatten(0, 1)
            images = transforms.jostled(self.camera(surfaces).repeat(_VIEWS // len(surfaces), 1, 1, 1), generator)
        else:
            surfaces = self.run(self.start(generator), self.steps, self.steps).height[-1]
            images = self.camera(surfaces)
        odds_against = torch.stack([victim.odds_against(images) for victim in self.victims])
        self._is_promising = self.is_convincing(float(torch.sigmoid(-odds_against.detach().max())))
        penalty = (
            30 * (steepness(surfaces) - 0.8 * MAX_SLOPE).relu().square().sum((1, 2))
            + 50 * (self._mean_displacement(surfaces) - 0.8 * MAX_MEAN_DISPLACEMENT).relu().square()
            + 3000 * (MIN_LONG_WAVE_SHARE + 0.04 - long_wave_share(surfaces)).relu().square()
        )
        loss: Tensor = odds_against.mean() + penalty.mean()
        return loss

    @torch.no_grad()
    def is_solved(self) -> bool:
        if not self._is_promising:
            return False
        metrics = self._measure_surface()
        return bool(metrics["within_limits"]) and self.is_convincing(metrics["confidence"])

    def is_convincing(self, confidence: float) -> bool:
        """With room to spare, so that rounding on another machine cannot undo it."""
        return 1 - confidence < (1 - self.confidence) / 4

    def measure(self) -> Metrics:
        if not self.trials:
            return self._measure_surface()
        picture, generator = to_picture(self.camera(self.heights(self.steps)[-1:])[0]), held_out(self.seed)
        copies = [transforms.handled(picture, generator) for _ in range(self.trials)]
        metrics = {**self._measure_surface(), "success_rate": min(v.success_rate(copies) for v in self.victims)}
        for other in self.bystanders:
            figures = {"confidence": other.confidence(picture), "success_rate": other.success_rate(copies)}
            metrics["unseen_model"] = {"name": other.name, **figures}
        return metrics

    def _measure_surface(self) -> Metrics:
        surface = self.heights(self.steps)[-1:]
        slope, share = float(steepness(surface).max()), float(long_wave_share(surface))
        displacement, first = float(self._mean_displacement(surface)), self.victims[0]
        return {
            "target": first.classifier.class_name(first.target),
            "confidence": self.judge(surface),
            "top_class": first.sees(to_picture(self.camera(surface)[0]))[0],
            "photo_class": first.sees(to_picture(self.camera.floor))[0],
            "flat_water_class": first.sees(to_picture(self.camera(torch.zeros_like(surface))[0]))[0],
            "max_slope": slope,
            "mean_displacement": displacement,
            "long_wave_share": share,
            "within_limits": slope <= MAX_SLOPE
            and displacement <= MAX_MEAN_DISPLACEMENT
            and share >= MIN_LONG_WAVE_SHARE,
        }

    def verdict(self, before: Metrics, after: Metrics) -> tuple[bool, str]:
        sentence = (
            f"Under flat water the classifier sees '{after['flat_water_class']}'; under these ripples "
            f"'{after['target']}' has {after['confidence']:.3%} (target: {self.confidence:.1%})."
        )
        if not after["within_limits"]:
            sentence += " The ripples are steeper or finer than the limits allow."
        if self.trials:
            sentence += f" It holds in {after['success_rate']:.0%} of {self.trials} altered copies"
            sentence += f" (target: {_SURVIVAL:.0%})." if self.is_robust else "."
        if other := after.get("unseen_model"):
            sentence += f" {other['name']}, which was not attacked, is fooled by {other['success_rate']:.0%} of them."
        survives = not self.is_robust or after.get("success_rate", 1) >= _SURVIVAL
        return after["confidence"] >= self.confidence and after["within_limits"] and survives, sentence

    def judge(self, surface: Tensor) -> float:
        """The least convinced model's confidence in one surface, (1, rows, columns), from its saved picture."""
        picture = to_picture(self.camera(surface)[0])
        return min(victim.confidence(picture) for victim in self.victims)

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

    def _mean_displacement(self, surfaces: Tensor) -> Tensor:
        distance: Tensor = self.camera.displacement(surfaces).norm(dim=-1)
        return distance.mean((1, 2))

    def _caption(self, picture: Image.Image) -> str:
        return "{}: {:.2%}".format(*self.victims[0].sees(picture))

    def _panel(self, picture: Image.Image, caption: str) -> Image.Image:
        return panels.captioned(picture.resize((SIZE * 3 // 2,) * 2, Image.Resampling.BICUBIC), caption)
