"""The part that both water attacks share: render a surface, ask the classifier, and keep the waves gentle."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from difflab import experiment, storage
from difflab.drawing import panels
from difflab.experiment import Experiment, Metrics
from difflab.vision.classifier import Classifier
from difflab.vision.photo import load_photo, to_picture
from difflab.vision.ripples import long_wave_share, steepness
from difflab.vision.water_renderer import WaterRenderer

SIZE = 256
MAX_SLOPE, MAX_MEAN_DISPLACEMENT, MIN_LONG_WAVE_SHARE = 0.4, 2.5, 0.9


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    photo: Path | None = None
    """The picture on the pool's floor. By default, a cat."""
    target: str = "goldfish"
    """The class to be seen: a name in any letter case, or an index."""
    model: str = "resnet18.a1_in1k"
    """The classifier: any timm model name."""
    confidence: float = 0.999
    """The probability of the target to reach."""
    steps: int = 256
    """How long the water runs before its picture is taken."""
    courant: float = 0.5
    """The wave speed, in pixels a step."""

    def check(self) -> None:
        super().check()
        if not 0 < self.confidence < 1:
            raise ValueError(f"--confidence must lie between 0 and 1, as in 0.999, not {self.confidence}.")
        if self.steps < 1:
            raise ValueError(f"--steps must be at least 1, not {self.steps}.")


class Attack(Experiment):
    """A subclass says where the surface comes from."""

    frame_rate = 20
    inputs = ("photo",)
    outputs: tuple[str, ...] = ("adversarial.png", "height.npy")  # type: ignore[misc]

    def __init__(self, options: Options, default_photo: Path) -> None:
        super().__init__(options)
        self.steps, self.confidence = options.steps, options.confidence
        self.camera = WaterRenderer(load_photo(options.photo or default_photo, SIZE))
        self.classifier = Classifier(options.model)
        self.target = self.classifier.class_index(options.target)
        self._is_promising = False

    def heights(self, every: int) -> Tensor:
        """The attack's surface over time, (frames, rows, columns)."""
        raise NotImplementedError

    def surface_loss(self, surfaces: Tensor) -> Tensor:
        """The log odds against the target, which keep their slope at any confidence, and a penalty near the limits."""
        logits = self.classifier(self.camera(surfaces))
        others = logits.index_fill(1, torch.tensor([self.target], device=logits.device), -torch.inf)
        odds_against = others.logsumexp(1) - logits[:, self.target]
        self._is_promising = self.is_convincing(float(torch.sigmoid(-odds_against.detach().max())))
        penalty = (
            30 * (steepness(surfaces) - 0.8 * MAX_SLOPE).relu().square().sum((1, 2))
            + 50 * (self._mean_displacement(surfaces) - 0.8 * MAX_MEAN_DISPLACEMENT).relu().square()
            + 3000 * (MIN_LONG_WAVE_SHARE + 0.04 - long_wave_share(surfaces)).relu().square()
        )
        loss: Tensor = (odds_against + penalty).mean()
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
        return self._measure_surface()

    def _measure_surface(self) -> Metrics:
        surface = self.heights(self.steps)[-1:]
        seen, flat = self.judge(surface), self.judge(torch.zeros_like(surface))
        slope, share = float(steepness(surface).max()), float(long_wave_share(surface))
        displacement = float(self._mean_displacement(surface))
        return {
            "target": self.classifier.class_name(self.target),
            "confidence": float(seen[self.target]),
            "top_class": self.classifier.class_name(int(seen.argmax())),
            "photo_class": self.classifier.class_name(
                int(self.classifier.judge(to_picture(self.camera.floor)).argmax())
            ),
            "flat_water_class": self.classifier.class_name(int(flat.argmax())),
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
        return after["confidence"] >= self.confidence and after["within_limits"], sentence

    def judge(self, surface: Tensor) -> Tensor:
        """Class probabilities for one surface, (1, rows, columns), as they would be from its saved picture."""
        return self.classifier.judge(to_picture(self.camera(surface)[0]))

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
        seen = self.classifier.judge(picture)
        return f"{self.classifier.class_name(int(seen.argmax()))}: {float(seen.max()):.2%}"

    def _panel(self, picture: Image.Image, caption: str) -> Image.Image:
        return panels.captioned(picture.resize((SIZE * 3 // 2,) * 2, Image.Resampling.BICUBIC), caption)
