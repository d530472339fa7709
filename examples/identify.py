"""Recover a soft body's Young's modulus from a video of it.

A tangent runs from its stiffness, through every step of the body and the renderer, to the pixels.
"""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

import difflab as dl
from difflab import cli
from difflab.drawing import panels
from difflab.errors import RangeError
from difflab.experiments import clips, experiment, fitting
from difflab.optimisation import held_out
from difflab.simulators import MPM
from difflab.vision import ParticleRenderer
from difflab.vision.photo import to_picture

_COLUMNS, _FRAMES, _RATE, _NOISE = 96, 24, 30, 0.05
_CLIP, _BOUNDS = "target.mp4", {"scale": (0, math.inf)}
# A fit to a user's clip must explain this share of its motion, and be this much worse at a modulus so far off.
_EXPLAINED, _WORSE, _OFF = 0.9, 1.2, 1.25


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(fitting.Options):
    scene: str = "jelly"
    """jelly, or a TOML file. Its modulus is the truth, or with --video the first guess."""
    video: Path | None = None
    """A clip of the scene: one plain body on a plain ground, from a fixed camera, starting at its release."""
    frame_rate: float | None = None
    """The clip's frames in a unit of the scene's time. By default, its frames a second."""
    view: tuple[float, float, float] = (0.5, 0.5, 1.0)
    """The x and y in the middle of the clip, and its width, in the scene's units."""

    def check(self) -> None:
        super().check()
        if self.frame_rate is not None and not 0 < self.frame_rate < math.inf:
            raise ValueError(f"--frame-rate must be a positive number, not {self.frame_rate}.")


class Identify(fitting.LeastSquares):
    inputs, outputs, frame_rate = ("scene", "video"), (_CLIP,), 12
    recorded: Tensor

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        scene, self.is_given = MPM.from_scene(options.scene), options.video is not None
        if scene.default_x.shape[1] != 2:
            raise ValueError(f"{options.scene} is 3-D. Give a 2-D scene, as the camera sees it from the side.")
        clip, rate = clips.read_clip(options.video, _COLUMNS) if options.video else (None, _RATE)
        interval = 1 / (options.frame_rate or rate)
        self.every = math.ceil(interval / scene.dt - 1e-6)
        self.body = MPM.from_scene(options.scene, dt=interval / self.every)
        size, self.count = (_COLUMNS, _FRAMES) if clip is None else (clip.shape[2:], len(clip))
        self.camera = ParticleRenderer.of(self.body, size, colour=[1], centre=options.view[:2], width=options.view[2])
        self.register_buffer("recorded", self.filmed(held_out(options.seed)) if clip is None else clip)
        self.log_scale = nn.Parameter(torch.tensor(0.0 if self.is_given else (-1) ** options.seed * math.log(3)))

    @classmethod
    def files_named_in(cls, path: Path) -> list[Path]:
        return MPM._files_named_in(path)

    @classmethod
    def copy_input(cls, option: str, source: Path, folder: Path) -> Path:
        if option != "video":
            return super().copy_input(option, source, folder)
        return clips.save_clip(*clips.read_clip(source, _COLUMNS), folder)

    def silhouettes(self, scale: Tensor | float, x: Tensor) -> Tensor:
        parameters = {"youngs_modulus": scale * self.body.get_buffer("youngs_modulus")[None]}
        start, steps = self.body.initial_state(x=x), (self.count - 1) * self.every
        images: Tensor = self.camera(
            dl.rollout(self.body, start, steps, parameters=parameters, every=self.every).x[:, 0]
        )
        return images

    def filmed(self, generator: torch.Generator) -> Tensor:
        """The true body with each particle somewhere else in the space that it stands for, in colour and noise."""
        x = (
            self.body.default_x
            + (torch.rand(self.body.default_x.shape, generator=generator) - 0.5) / self.body.grid / 2
        )
        ground, figure = torch.tensor([[0.15, 0.2, 0.3], [0.9, 0.6, 0.2]])[..., None, None]
        clean: Tensor = ground + self.silhouettes(1, x.clamp(0, 1)) * (figure - ground)
        return (clean + _NOISE * torch.randn(clean.shape, generator=generator)).clamp(0, 1)

    def predicted(self, scale: Tensor | None = None) -> Tensor:
        """The colours of the body and the ground are not known. They are those that best explain the first frame."""
        masks = self.silhouettes(self.log_scale.exp() if scale is None else scale, self.body.default_x)
        basis = torch.stack([1 - masks[0].detach().flatten(), masks[0].detach().flatten()], dim=1)
        if not basis.amax(0).gt(0.5).all():
            raise ValueError("The first frame must show both the body and some ground. Check --view.")
        ground, figure = torch.linalg.solve(basis.T @ basis, basis.T @ self.recorded[0].flatten(1).T)[..., None, None]
        return torch.lerp(ground, figure, masks)

    def loss(self, generator: torch.Generator) -> Tensor:
        return misfit(self.predicted(), self.recorded).log()

    def residuals(self, values: fitting.Values) -> Tensor:
        return blurred(self.predicted(values["scale"]) - self.recorded)[:, None]  # one recording

    def improve(self) -> bool:
        found, has_converged = self.solve(self.residuals, {"scale": self.log_scale.exp()}, bounds=_BOUNDS)
        self.log_scale.copy_(found["scale"].log())
        return has_converged

    def reported(self, values: fitting.Values) -> fitting.Values:
        return {"youngs_modulus": values["scale"] * self.body.get_buffer("youngs_modulus").mean()}

    def fitted_parameters(self) -> experiment.Estimates:
        return fitting.estimates_at(self.residuals, {"scale": self.log_scale.exp()}, self.reported)

    def modulus(self) -> float:
        return float(self.reported({"scale": self.log_scale.exp()})["youngs_modulus"])

    def measure(self) -> experiment.Metrics:
        found, predicted = {"youngs_modulus": self.modulus()}, self.predicted()
        found["pixel_error"] = float((predicted - self.recorded).square().mean().sqrt())
        if not self.is_given:
            return found | {"relative_error": abs(float(self.log_scale.exp()) - 1)}
        error, motion = (float(misfit(guess, self.recorded)) for guess in (predicted, self.recorded.mean(0)))
        found["explained_motion"] = max(1 - error / motion, 0) if motion else 0.0
        return found | {"error_ratio_nearby": min(map(self.misfit_at, (1 / _OFF, _OFF))) / max(error, 1e-12)}

    def misfit_at(self, factor: float) -> float:
        """With the modulus so many times as large. One that the scene's steps cannot take rules nothing out."""
        try:
            return float(misfit(self.predicted(factor * self.log_scale.exp()), self.recorded))
        except (dl.SimulationError, RangeError):
            return 0.0

    def verdict(self, before: experiment.Metrics, after: experiment.Metrics) -> tuple[bool, str]:
        sentence = f"Young's modulus went from {before['youngs_modulus']:.4g} to {after['youngs_modulus']:.4g}"
        if not self.is_given:
            return after["relative_error"] <= 0.02, f"{sentence}: within {after['relative_error']:.2%} (target: 2%)."
        sentence += f", which explains {after['explained_motion']:.0%} of the clip's motion (target: {_EXPLAINED:.0%})."
        if after["explained_motion"] < _EXPLAINED:
            return False, f"{sentence} Do not trust it. Check --scene, --view and --frame-rate, or run longer."
        if after["error_ratio_nearby"] < _WORSE:
            doubt = f"But one that is {_OFF:g} times as large or small may fit as well"
            return False, f"{sentence} {doubt}. Run longer, or film the body as it deforms."
        return True, sentence

    def save(self, folder: Path) -> None:
        if not self.is_given:
            panels.save_video(
                map(to_picture, self.recorded), folder / _CLIP, round(1 / self.every / self.body.dt), hold=False
            )

    def picture(self) -> Image:
        return list(self.frames())[self.count // 2]

    def frames(self) -> Iterator[Image]:
        caption = f"modulus {self.modulus():.4g}"
        for seen, guess in zip(self.recorded, self.predicted(), strict=True):
            shown = {"video": seen, caption: guess, "difference": 0.5 + (guess - seen) / 2}
            yield panels.in_a_row(*(panels.enlarged(image, 256, words) for words, image in shown.items()))


def blurred(difference: Tensor) -> Tensor:
    """So that how the particles happen to lie counts for less than where the body is."""
    return avg_pool2d(difference, 5, 1, 2)


def misfit(guess: Tensor, seen: Tensor) -> Tensor:
    return blurred(guess - seen).square().mean()


if __name__ == "__main__":
    cli.run_script(Identify)
