"""Write a granular flow on the neighbour search, and learn the ramp that throws its grains through a hoop.

Each grain is a disc. Where it overlaps another, the ramp or the floor by d, a spring pushes it out with the force
k d (1 - c u), where u is the speed at which they part (Hunt and Crossley, 1975). That fades to zero with d, so
contacts come and go without a jump. They are soft and well damped, since lively grains make the gradient chaotic.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

import difflab as dl
from difflab import cli
from difflab.drawing import film
from difflab.experiments import experiment, run_folder
from difflab.language import Value, func, ti

RADIUS, GRAVITY, STIFFNESS, DAMPING = 0.008, 9.81, 5e3, 15.0  # for a grain of unit mass
RAMP_END, DEGREE, FADE = 0.6, 4, 0.05  # the ramp is a Bezier curve over 0..RAMP_END, and its push fades past the end
HOOP, STEPS = 0.08, 100  # its radius


@func
def push(overlap: Value, parting: Value) -> Value:
    return STIFFNESS * dl.maximum(overlap, 0) * dl.maximum(1 - DAMPING * parting, 0)


@func
def ramp(p: dl.Frame, x: Value) -> Value:
    """Its height and slope."""
    t, height, slope = x / RAMP_END, 0.0, 0.0
    points = p.points[:]
    for k in ti.static(range(DEGREE)):
        weight = ti.static(math.comb(DEGREE - 1, k)) * t**k * (1 - t) ** (DEGREE - 1 - k)
        height += weight * ((1 - t) * points[k] + t * points[k + 1])
        slope += weight * DEGREE / RAMP_END * (points[k + 1] - points[k])
    return height, slope


@dl.stage
def collide(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    i, j = now.pairs[k]
    distance = dl.norm(now.x[i] - now.x[j])
    normal = (now.x[i] - now.x[j]) / dl.maximum(distance, 1e-9)
    force = push(p.radius[i] + p.radius[j] - distance, normal.dot(now.v[i] - now.v[j])) * normal
    now.force[i] += force
    now.force[j] -= force


@dl.stage
def move(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    x, v = now.x[i], now.v[i]
    height, slope = ramp(p, dl.clamp(x.x, -FADE, RAMP_END + FADE))
    normal = ti.Vector([-slope, 1]).normalized()
    share = dl.clamp(1 - (x.x - RAMP_END) / FADE, 0, 1)
    by_ramp = share * push(p.radius[i] - (x.y - height) * normal.y, normal.dot(v)) * normal
    by_floor = push(p.radius[i] - x.y, v.y) * ti.Vector([-ti.tanh(v.x), 1])  # which is rough
    after = v + p.dt * (now.force[i] + by_ramp + by_floor - ti.Vector([0, GRAVITY]))
    next.x[i], next.v[i] = x + p.dt * after, after


class Grains(dl.Simulator):
    """A block of grains above the top of a straight ramp."""

    top: Tensor
    heights: Tensor

    def __init__(self, rows: int = 6, columns: int = 8, goal: Sequence[float] = (0, 0)) -> None:
        place = 2.3 * RADIUS * torch.cartesian_prod(torch.arange(columns), torch.arange(rows))
        x = place + torch.tensor([0.03, 0.82]) + 0.2 * RADIUS * torch.rand(place.shape)
        near = dl.Neighbours("x", radius="radius")
        super().__init__(
            state={"x": x, "v": torch.zeros_like(x)},
            scratch={"force": x.shape},
            parameters={
                "radius": RADIUS * (0.7 + 0.3 * torch.rand(len(x))),
                "heights": nn.Parameter(torch.linspace(0.8, 0.2, DEGREE + 1)[2:]),
                "top": [0.8, 0.65],  # of the curve's control points, those that stay
            },
            stages=[near, collide.over(near.size), move.over(len(x))],
            dt=0.01,
            substeps=16,
        )
        self.goal = goal

    @dl.hook
    def derive(self, values: Mapping[str, Tensor], shapes: object) -> dict[str, Tensor]:
        points = torch.cat([values["top"].expand(len(values["heights"]), -1), values["heights"]], dim=1)
        return {"radius": values["radius"], "points": points}

    @dl.hook
    def appearance(self) -> dict[str, Any]:
        t, k = torch.linspace(0, 1, 80).to(self.heights)[:, None], torch.arange(DEGREE + 1).to(self.heights)
        weights = t.new_tensor([math.comb(DEGREE, n) for n in range(DEGREE + 1)]) * t**k * (1 - t) ** (DEGREE - k)
        hoop = t.new_tensor(self.goal) + HOOP * torch.cat(
            [(2 * math.pi * t[::3]).cos(), (2 * math.pi * t[::3]).sin()], dim=1
        )
        curve = torch.stack([RAMP_END * t[:, 0], weights @ torch.cat([self.top, self.heights]) - RADIUS], dim=1)
        return {"fixed": torch.cat([curve, hoop]), "ground": 0.0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    iterations: int = 100
    learning_rate: float = 0.01
    goal: tuple[float, float] = (1.1, 0.35)
    """The x and y of the hoop. The grains start at (0.1, 0.9), and the ramp ends at an x of 0.6."""

    def check(self) -> None:
        super().check()
        if not (RAMP_END < self.goal[0] <= 2 and 0.1 <= self.goal[1] <= 1):
            raise ValueError(f"--goal must have an x from {RAMP_END} to 2 and a y from 0.1 to 1, not {self.goal}.")


class LearnRamp(experiment.Experiment):
    outputs, clip, decay = (run_folder.TRAJECTORY,), 1.0, 0.1

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.sim = Grains(goal=options.goal)

    def pour(self) -> dl.Trajectory:
        return dl.rollout(self.sim, self.sim.initial_state(), STEPS)

    def distances(self) -> Tensor:
        """(steps, grains), from the middle of the hoop, until they land. The pile on the floor is chaotic."""
        x = self.pour().x[:, 0]
        has_landed = x[..., 1].cummin(0).values < 4 * RADIUS
        return torch.where(has_landed, 9, (x - x.new_tensor(self.sim.goal)).norm(dim=2))

    def loss(self, generator: torch.Generator) -> Tensor:
        return self.distances().amin(0).mean()

    def measure(self) -> experiment.Metrics:
        return {"share_in_goal": float((self.distances().amin(0) < HOOP).float().mean())}

    def verdict(self, before: experiment.Metrics, after: experiment.Metrics) -> tuple[bool, str]:
        old, new = before["share_in_goal"], after["share_in_goal"]
        return new >= 0.8, f"The share of grains through the hoop went from {old:.0%} to {new:.0%} (target: 80%)."

    def save(self, folder: Path) -> None:
        run_folder.write_trajectory(folder, self.sim.dt, x=self.pour().x[:, 0])

    def picture(self) -> Image:
        return list(self.frames())[int(self.distances().mean(1).argmin())]

    def frames(self) -> Iterator[Image]:
        return film.frames(self.sim, self.pour())


if __name__ == "__main__":
    cli.run_script(LearnRamp)
