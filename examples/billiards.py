"""Find the shot that sends a rack's back corner ball to a goal.

The miss is flat wherever that ball is not hit, and jumps where the order of impacts changes, so no single start is
safe. Many aims are played as one batch, and the gradient improves the best few shots side by side.
"""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL.Image import Image
from torch import Tensor, nn

import difflab as dl
from difflab import cli
from difflab.drawing import canvas, panels, plots
from difflab.experiments import experiment, run_folder
from difflab.simulators import Billiards

RADIUS, SPACING, APEX = 0.03, 0.07, (0.5, 0.5)
STEPS, DT = 100, 0.03
RACK = [
    (APEX[0] + row * SPACING * math.sqrt(3) / 2, APEX[1] + (place - row / 2) * SPACING)
    for row in range(4)
    for place in range(row + 1)
]
AIMS, KEPT = 1024, 16  # how many are searched, and how many of those are improved
SPEED_RANGE = 64  # the fastest shot over the slowest
LANDSCAPE = "landscape.png"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    learning_rate: float = 0.002
    cue: tuple[float, float] = (0.1, 0.5)
    """Where the cue ball starts."""
    goal: tuple[float, float] = (0.9, 0.75)
    """Where the back corner ball on this side must be when time is up."""

    def check(self) -> None:
        super().check()
        for name, place in (("--cue", self.cue), ("--goal", self.goal)):
            if not math.dist(place, APEX) <= 10:
                raise ValueError(f"{name} is {place}. Give a point within 10 of the rack, which is at {APEX}.")
        if min(math.dist(self.cue, ball) for ball in RACK) <= 2 * RADIUS:
            raise ValueError(f"A cue ball at {self.cue} touches the rack. Move it with --cue.")


class Shot(experiment.Experiment):
    """A shot is two numbers from -1 to 1: an aim across the rack, and a speed on a logarithmic scale."""

    outputs = (LANDSCAPE, run_folder.TRAJECTORY)
    decay = 0.01
    balls: Tensor
    goal: Tensor
    starts: Tensor

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.table = Billiards(radius=RADIUS, restitution=0.8, dt=DT, rounds=8)
        self.register_buffer("balls", torch.tensor([options.cue, *RACK]))
        self.register_buffer("goal", torch.tensor(options.goal))
        self.corner = 10 if options.goal[1] >= APEX[1] else 7
        offsets = torch.view_as_complex(self.balls[1:] - self.balls[0])
        self.heading, distances = float(offsets.mean().angle()), offsets.abs()
        self.spread = float(((offsets / offsets.mean()).angle().abs() + (2 * RADIUS / distances).asin()).max())
        # Just enough to go by the rack to the goal in time, if no impact took any speed.
        self.slowest = float(distances.min() + (self.goal - self.balls[self.corner]).norm()) / (STEPS * DT)
        self.register_buffer("starts", self.search())
        self.shots = nn.Parameter(self.starts.clone())

    def search(self) -> Tensor:
        """The best shots, one from each dip in the miss."""
        shots = torch.stack([torch.linspace(-1, 1, AIMS), torch.zeros(AIMS)], dim=1)
        # With no drag, speed only rescales time. So one shot tells, for its aim, the speed that passes nearest.
        probe = self.play(shots)[-1]
        x, v = probe.x[:, self.corner], probe.v[:, self.corner]
        stretch = 1 + ((self.goal - x) * v).sum(1) / (v.square().sum(1) * STEPS * DT + 1e-12)
        shots[:, 1] = (2 * stretch.clamp(min=1e-6).log() / math.log(SPEED_RANGE)).clamp(-1, 1)
        misses = self.misses(shots)
        is_dip = misses == -nn.functional.max_pool1d(-misses[None], 5, stride=1, padding=2)[0]
        return shots[misses.where(is_dip, math.inf).argsort(stable=True)[:KEPT]]

    def polar(self, shots: Tensor) -> tuple[Tensor, Tensor]:
        """Each shot's angle and speed."""
        return self.heading + self.spread * shots[..., 0], self.slowest * SPEED_RANGE ** ((1 + shots[..., 1]) / 2)

    def play(self, shots: Tensor, every: int = STEPS) -> dl.Trajectory:
        angle, speed = self.polar(shots)
        cue = speed[:, None, None] * torch.stack([angle.cos(), angle.sin()], dim=-1)[:, None]
        start = self.table.initial_state(x=self.balls, v=nn.functional.pad(cue, (0, 0, 0, len(RACK))))
        return dl.rollout(self.table, start, STEPS, every=every)

    def misses(self, shots: Tensor) -> Tensor:
        """In radii."""
        miss: Tensor = (self.play(shots).x[-1, :, self.corner] - self.goal).norm(dim=-1) / RADIUS
        return miss

    def loss(self, generator: torch.Generator) -> Tensor:
        """The best shot's miss, but every shot follows its own gradient."""
        misses = self.misses(self.shots)
        return misses.min().detach() + (misses - misses.detach()).sum()

    def best(self) -> Tensor:
        return self.shots[self.misses(self.shots).argmin(), None]

    def measure(self) -> experiment.Metrics:
        angle, speed = map(float, self.polar(self.best()))
        return {
            "miss": float(self.misses(self.best())),
            "miss_of_best_start": float(self.misses(self.starts).min()),
            "velocity": [speed * math.cos(angle), speed * math.sin(angle)],
        }

    def verdict(self, before: experiment.Metrics, after: experiment.Metrics) -> tuple[bool, str]:
        start = f"The best of {AIMS} aims without the gradient missed by {after['miss_of_best_start']:.3f}."
        return after["miss"] <= 1, f"Missed by {after['miss']:.3f} radii (target: 1). {start}"

    def save(self, folder: Path) -> None:
        run_folder.write_trajectory(folder, DT, x=self.play(self.best(), every=1).x[:, 0])
        shots = torch.cartesian_prod(torch.linspace(-1, 1, 192), torch.linspace(-1, 1, 20)).to(self.device)
        misses = torch.cat([self.misses(part) for part in shots.split(64)]).view(192, 20)

        def placed(shots: Tensor) -> Tensor:
            angle, speed = self.polar(shots)
            return torch.stack([angle.rad2deg(), speed], dim=-1)

        marks = {"best starts": placed(self.starts), "result": placed(self.best())}
        panels.save(
            plots.landscape(
                "miss, in radii", "aim, in degrees", "speed", placed(shots).view(192, 20, 2), misses, marks
            ),
            folder / LANDSCAPE,
        )

    def picture(self) -> Image:
        return self.draw(self.play(self.best(), every=1).x[:, 0])

    def frames(self) -> Iterator[Image]:
        x = self.play(self.best(), every=1).x[:, 0]
        return (self.draw(x[: step + 1]) for step in range(len(x)))

    def draw(self, x: Tensor) -> Image:
        low, high = torch.cat([self.balls, self.goal[None]]).aminmax(dim=0)
        page = canvas.Canvas((440, 440), ((low + high) / 2).tolist(), 0.3 + float((high - low).max()))
        page.disc(self.goal.tolist(), 1.3 * RADIUS, None, canvas.RED)
        for ball, trail in enumerate(x.transpose(0, 1).tolist()):
            colour = {0: canvas.GOLD, self.corner: canvas.RED}.get(ball, canvas.GREY)
            page.line(trail, canvas.mixed(canvas.PAPER, colour, 0.5), 1.5)
            page.disc(trail[-1], RADIUS, colour, canvas.INK)
        miss = (x[-1, self.corner] - self.goal).norm() / RADIUS
        return panels.captioned(page.picture(), f"{miss:.2f} radii from the goal")


if __name__ == "__main__":
    cli.run_script(Shot)
