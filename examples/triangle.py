"""Start here: find rest lengths that grow a triangle of springs to a given area (DiffTaichi's first example).

The physics is two plain Taichi kernels. `dl.Tape` records their calls, and torch's `backward` replays them in reverse.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL.Image import Image
from torch import Tensor, nn

import difflab as dl
from difflab import cli
from difflab.drawing import canvas, panels
from difflab.experiments import experiment, run_folder
from difflab.language import Array, kernel, ti  # `ti.types.ndarray()` and `ti.kernel`, with types for mypy

CORNERS = (0.0, 0.0), (0.1, 0.0), (0.0, 0.1)
STEPS, DT, STIFFNESS, DRAG = 100, 0.03, 100.0, 10.0
TARGET_AREA = 0.2


@kernel
def pull(t: int, x: Array, rest_length: Array, force: Array) -> None:
    for a in range(3):  # spring a joins corners a and b
        b = (a + 1) % 3
        span = ti.Vector([x[t, b, 0] - x[t, a, 0], x[t, b, 1] - x[t, a, 1]])
        tension = STIFFNESS * (span.norm() - rest_length[a]) * span.normalized()
        for axis in ti.static(range(2)):
            force[t, a, axis] += tension[axis]
            force[t, b, axis] -= tension[axis]


@kernel
def advance(t: int, force: Array, v: Array, x: Array) -> None:
    for i, axis in ti.ndrange(3, 2):
        velocity = ti.exp(-DRAG * DT) * v[t, i, axis] + DT * force[t, i, axis]
        v[t + 1, i, axis] = velocity
        x[t + 1, i, axis] = x[t, i, axis] + DT * velocity


def simulate(rest_length: Tensor) -> Tensor:
    """The corners at every step. Each step has a row of its own, because the gradient needs them all."""
    x, v, force = (rest_length.new_zeros(STEPS + 1, 3, 2) for _ in range(3))
    x[0] = x.new_tensor(CORNERS)
    with dl.Tape():
        for t in range(STEPS):
            pull(t, x, rest_length, force)
            advance(t, force, v, x)
    return x


def area(corners: Tensor) -> Tensor:
    return torch.det(corners[1:] - corners[0]).abs() / 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    learning_rate: float = 0.03


class Triangle(experiment.Experiment):
    outputs = (run_folder.TRAJECTORY,)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.rest_length = nn.Parameter(torch.tensor([0.1, 0.14, 0.1]))

    def loss(self, generator: torch.Generator) -> Tensor:
        return (area(simulate(self.rest_length)[-1]) - TARGET_AREA) ** 2

    def measure(self) -> experiment.Metrics:
        return {"area": float(area(simulate(self.rest_length)[-1])), "rest_lengths": self.rest_length.tolist()}

    def verdict(self, before: experiment.Metrics, after: experiment.Metrics) -> tuple[bool, str]:
        sentence = f"The area is {after['area']:.5f} (target: within 0.001 of {TARGET_AREA})."
        return abs(after["area"] - TARGET_AREA) <= 1e-3, sentence

    def picture(self) -> Image:
        return draw(simulate(self.rest_length)[-1])

    def frames(self) -> Iterator[Image]:
        return map(draw, simulate(self.rest_length))

    def save(self, folder: Path) -> None:
        run_folder.write_trajectory(folder, DT, x=simulate(self.rest_length))


def draw(corners: Tensor) -> Image:
    page = canvas.Canvas((320, 320), centre=(0.05, 0.05), width=1.2)
    page.polygon(corners.tolist(), canvas.GOLD, canvas.INK)
    return panels.captioned(page.picture(), f"area {area(corners):.4f}")


if __name__ == "__main__":
    cli.run_script(Triangle)
