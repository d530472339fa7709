"""Reshape an obstacle of fixed area and centre for the least drag, and judge it on a finer grid with a sharp edge."""

import dataclasses
import math
from collections.abc import Iterator

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

import difflab as dl
from difflab import arguments, cli
from difflab.drawing import film, panels
from difflab.experiments import experiment
from difflab.simulators import Fluid

_SPEED, _HARMONICS, _SAMPLES = 0.5, 6, 4  # cells a step; of the outline; along a cell's side, to find its solid share
_TUNNEL, _CENTRE = (8, 16), (4, 5)  # in diameters of the disc
_SETTLING, _FROM_THE_DISCS_FLOW = 40, 12  # in the times that the stream takes to pass a diameter
_AREA_ERROR = 0.1  # past this, the shape has left the tunnel or slipped between the cells


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    iterations: int = 24
    learning_rate: float = 0.07
    reynolds: float = 40.0
    """The stream's speed times the disc's diameter, over the viscosity."""
    diameter: int = 12
    """Of the disc that has the obstacle's area, in cells."""

    def check(self) -> None:
        super().check()
        arguments.count("--diameter", self.diameter, least=4, most=64)
        if not 1 <= self.reynolds <= 45:
            raise ValueError(f"--reynolds must be from 1 to 45, where the wake stays steady, not {self.reynolds}.")


class Drag(experiment.Experiment):
    decay, frame_rate = 0.2, 15

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.diameter, self.reynolds = options.diameter, options.reynolds
        self.stretch, self.harmonics = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(_HARMONICS))
        self.judged: dict[bytes, tuple[Fluid, dl.Trajectory]] = {}
        with torch.no_grad():
            self.fluid = self.tunnel(self.diameter, self.shares())
            self.round_the_disc = self.settle(self.fluid, self.diameter)[-1]

    def radius(self, angle: Tensor) -> Tensor:
        """Before the stretch. The outline is the same above and below, and high harmonics learn slowly."""
        orders = torch.arange(2, _HARMONICS + 2).to(angle)
        return ((orders * angle[..., None]).cos() @ (self.harmonics / orders)).exp()

    def level(self, points: int) -> Tensor:
        """Negative inside, at so many points to a diameter. The scale and the shift fix the area and the centroid."""
        angle = torch.arange(256).to(self.stretch) * math.pi / 128
        radius = self.radius(angle)
        scale = 0.5 / radius.square().mean().sqrt()
        centroid = 2 / 3 * scale * (radius**3 * angle.cos()).mean() / radius.square().mean()
        y, x = (
            (torch.arange(side * points).to(angle) + 0.5) / points - at
            for side, at in zip(_TUNNEL, _CENTRE, strict=True)
        )
        y, x = y[:, None] * self.stretch.exp(), x / self.stretch.exp() + centroid
        return torch.hypot(y, x) - scale * self.radius(torch.atan2(y, x))

    def shares(self) -> Tensor:
        level = self.level(_SAMPLES * self.diameter)
        distance = level / torch.stack(torch.gradient(level)).norm(dim=0).clamp(min=1e-6)
        return avg_pool2d((0.5 - distance).clamp(0, 1)[None], _SAMPLES)[0]

    def tunnel(self, diameter: int, solid: Tensor) -> Fluid:
        sides = {"boundary": {"left": "inflow", "right": "open"}, "wall_velocity": {"left": (0, _SPEED)}}
        return Fluid(solid.shape, viscosity=_SPEED * diameter / self.reynolds, solid=solid, **sides)  # type: ignore[arg-type]

    def settle(self, fluid: Fluid, diameter: int, frames: int = 1) -> dl.Trajectory:
        stream, steps = torch.tensor([0, _SPEED]).expand(*fluid.solid.shape, 2), round(_SETTLING * diameter / _SPEED)
        return dl.rollout(fluid, fluid.initial_state(velocity=stream), steps, every=max(steps // frames, 1))

    def sharp_and_fine(self) -> tuple[Fluid, dl.Trajectory]:
        """The figures, the picture and the video all come from this one run of each shape."""
        solid = self.level(2 * self.diameter) < 0
        if (key := solid.cpu().numpy().tobytes()) not in self.judged:
            fluid = self.tunnel(2 * self.diameter, solid.to(self.stretch))
            self.judged[key] = fluid, self.settle(fluid, 2 * self.diameter, frames=60)
        return self.judged[key]

    def loss(self, generator: torch.Generator | None = None) -> Tensor:
        steps, start = round(_FROM_THE_DISCS_FLOW * self.diameter / _SPEED), self.round_the_disc.to(self.stretch.device)
        path = dl.rollout(self.fluid, start, steps, every=steps, parameters={"solid": self.shares()})
        return coefficient(path, self.diameter)

    def measure(self) -> experiment.Metrics:
        fluid, path = self.sharp_and_fine()
        return {
            "drag_coefficient": float(coefficient(path, 2 * self.diameter)),
            "area_over_the_discs": float(fluid.solid.sum()) / (math.pi * self.diameter**2),
            "length_over_height": float(fluid.solid.amax(0).sum() / fluid.solid.amax(1).sum()),
        }

    def verdict(self, before: experiment.Metrics, after: experiment.Metrics) -> tuple[bool, str]:
        fall = 1 - after["drag_coefficient"] / before["drag_coefficient"]
        figure = f"On a grid twice as fine, with a sharp edge, the drag fell by {fall:.1%} (target: 10%)."
        if abs(after["area_over_the_discs"] - 1) > _AREA_ERROR:
            return False, f"{figure} But that grid finds {after['area_over_the_discs']:.0%} of the disc's area."
        return 0.1 <= fall < 1, figure

    def picture(self) -> Image:
        fluid, path = self.sharp_and_fine()
        *_, flow = film.frames(fluid, path, most=2)
        return panels.captioned(flow, f"vorticity; drag coefficient {coefficient(path, 2 * self.diameter):.3f}")

    def frames(self) -> Iterator[Image]:
        return film.frames(*self.sharp_and_fine())


def coefficient(path: dl.Trajectory, diameter: int) -> Tensor:
    force: Tensor = path.solid_force[-1, 0, 1]
    return 2 * force / (_SPEED**2 * diameter)


if __name__ == "__main__":
    cli.run_script(Drag)
