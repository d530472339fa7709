"""Find the first velocity of a fluid that carries stripes of smoke into a picture."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torch.nn.functional import interpolate

import difflab as dl
from difflab import arguments, cli
from difflab.drawing import film, panels, plots
from difflab.experiments import experiment
from difflab.simulators import Smoke
from difflab.vision import load_photo

_STRIPES, _LEVELS = 8, 4
_BLANK = 1e-6  # a variance below which a picture shows nothing


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    iterations: int = 400
    learning_rate: float = 0.01
    picture: Path | None = None
    """The picture to form; light is smoke. By default, a yin-yang."""
    size: int = 110
    """The fluid's side, in cells."""
    steps: int = 100
    """When the picture is to appear."""
    pressure_iterations: int | None = 6
    """Jacobi sweeps, as in the paper, or None for an exact solve."""

    def check(self) -> None:
        super().check()
        arguments.count("--steps", self.steps)


class SmokePicture(experiment.Experiment):
    inputs, decay = ("picture",), 0.1
    target: Tensor
    stripes: Tensor

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        size, self.steps = options.size, options.steps
        self.fluid = Smoke(size, pressure_iterations=options.pressure_iterations)
        target = load_photo(options.picture, size).mean(0) if options.picture else yin_yang(size)
        # A flow only moves smoke about, so the stripes start with the picture's shades, in the same amounts.
        phase = ((torch.arange(size) + 0.5) * _STRIPES / size % 1 - 0.5).abs().repeat(size)
        stripes = target.flatten().sort().values[phase.argsort(stable=True).argsort()]
        self.register_buffer("target", target)
        self.register_buffer("stripes", stripes.view(size, size).mean(0).expand(size, size).clone())
        # A sum of coarse and fine grids, so that large eddies are learnt as quickly as small ones.
        self.levels = nn.ParameterList(torch.zeros(1, 2, *[max(size >> k, 1)] * 2) for k in range(_LEVELS))

    def stir(self, every: int) -> dl.Trajectory:
        velocity = torch.cat([interpolate(level, self.target.shape, mode="bilinear") for level in self.levels]).sum(0)
        start = self.fluid.initial_state(velocity=velocity.permute(1, 2, 0), density=self.stripes)
        return dl.rollout(self.fluid, start, self.steps, every=every)

    def loss(self, generator: torch.Generator | None = None) -> Tensor:
        return (self.stir(self.steps).density[-1, 0] - self.target).square().mean()

    def measure(self) -> experiment.Metrics:
        return {"mean_squared_error": float(self.loss())}

    def verdict(self, before: experiment.Metrics, after: experiment.Metrics) -> tuple[bool, str]:
        fall = before["mean_squared_error"] / max(after["mean_squared_error"], 1e-30)
        figure = f"The loss fell {fall:,.1f}-fold (target: 10-fold)."
        if self.target.var() < _BLANK or after["mean_squared_error"] >= self.target.var() / 2:
            return False, f"{figure} An even grey would match the picture about as well."
        return fall >= 10, figure

    def picture(self) -> Image.Image:
        shown = {
            "step 0": self.stripes,
            f"step {self.steps}": self.stir(self.steps).density[-1, 0],
            "target": self.target,
        }
        return panels.in_a_row(*(panel(density, caption) for caption, density in shown.items()))

    def frames(self) -> Iterator[Image.Image]:
        return film.frames(self.fluid, self.stir(max(1, self.steps // 100)))


def panel(density: Tensor, caption: str) -> Image.Image:
    return panels.captioned(plots.heat_map(density, 0, 1, "bone").resize((256, 256)), caption)


def yin_yang(size: int) -> Tensor:
    draw = ImageDraw.Draw(picture := Image.new("L", (1000, 1000), 128))
    draw.pieslice((100, 100, 900, 900), 90, 270, 255)
    draw.pieslice((100, 100, 900, 900), 270, 90, 0)
    for row, shade in ((300, 255), (700, 0)):
        draw.circle((500, row), 200, shade)
        draw.circle((500, row), 65, 255 - shade)
    return torch.tensor(list(picture.resize((size, size)).tobytes())).view(size, size) / 255


if __name__ == "__main__":
    cli.run_script(SmokePicture)
