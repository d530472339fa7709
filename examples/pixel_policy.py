"""Train a CNN that sees only pictures to steer the charged ball to a goal that it sees in them."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL.Image import Image
from torch import Tensor, nn

import difflab as dl
from difflab import arguments, cli
from difflab.controllers import saving
from difflab.drawing import panels
from difflab.experiments import experiment, policy_experiment, run_folder
from difflab.optimisation import held_out
from difflab.simulators import Electric
from difflab.vision import ParticleRenderer

_SIDE, _REACH, _FEATURES = 32, 0.6, 8
_GOAL, _BALL = (0.1, 0.9, 0.4), (1.0, 0.35, 0.1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    iterations: int = 200
    batch: int = 16
    """Episodes in each iteration, each with a start and a goal of its own."""
    steps: int = 24
    """The pictures that the policy sees in an episode."""

    def check(self) -> None:
        super().check()
        arguments.count("--batch", self.batch)
        arguments.count("--steps", self.steps)


class Pilot(nn.Module):
    """Each feature map comes down to where its peak is (Levine et al., 2016). Memory of those shows the speed."""

    def __init__(self, action_size: int) -> None:
        super().__init__()
        self.eyes = nn.Sequential(nn.Conv2d(3, _FEATURES, 4, 2, 1), nn.SiLU(), nn.Conv2d(_FEATURES, _FEATURES, 3, 1, 1))
        self.hands = nn.Sequential(nn.Linear(4 * _FEATURES, 64), nn.Tanh(), nn.Linear(64, action_size), nn.Tanh())

    def forward(self, image: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor]:
        """`earlier` is what the last call returned, or has no columns at the start."""
        maps = self.eyes(image)
        across = torch.linspace(-1, 1, maps.shape[2], dtype=maps.dtype, device=maps.device)
        places = ((8 * maps).flatten(2).softmax(2) @ torch.cartesian_prod(across, across)).flatten(1)
        motion = places - (earlier if earlier.shape[1] else places)
        return self.hands(torch.cat([places, 4 * motion], dim=1)), places


class PixelPolicy(experiment.Experiment):
    outputs, clip, decay, is_noisy, frame_rate = (saving.FILE, run_folder.TRAJECTORY), 1.0, 0.05, True, 12

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.table, self.batch, self.steps = Electric(dt=0.12, substeps=4, damping=1.5), options.batch, options.steps
        self.camera = ParticleRenderer.of(self.table, _SIDE, radius=(0.16, 0.1), colour=(_GOAL, _BALL))
        self.policy = Pilot(self.table.action_size)

    def look(self, x: Tensor, goals: Tensor) -> Tensor:
        image: Tensor = self.camera(torch.cat([goals, x], dim=1))
        return image

    def play(self, batch: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The ball's places, (steps + 1, batch, 1, 2), and the goals."""
        starts, goals = _REACH * (2 * torch.rand(2, batch, 1, 2, generator=generator) - 1).to(self.device)
        path = dl.rollout(
            self.table,
            self.table.initial_state(x=starts),
            self.steps,
            policy=self.policy,
            observe=lambda state: self.look(state.x, goals),
            memory=goals.new_empty(batch, 0),
        )
        return path.x, goals

    def loss(self, generator: torch.Generator) -> Tensor:
        x, goals = self.play(self.batch, generator)
        distance: Tensor = (x[len(x) // 3 :] - goals).norm(dim=3)
        return distance.mean()

    def measure(self) -> experiment.Metrics:
        x, goals = self.play(128, held_out(self.seed))
        return {"error": float((x[-1] - goals).norm(dim=2).mean())}

    def verdict(self, before: experiment.Metrics, after: experiment.Metrics) -> tuple[bool, str]:
        return policy_experiment.fell_fivefold("the final distance", before, after)

    def save(self, folder: Path) -> None:
        saving.save_policy(self.policy, folder / saving.FILE)
        x, goals = self.play(1, held_out(self.seed))
        run_folder.write_trajectory(folder, self.table.dt, x=x[:, 0], goal=goals[0].expand_as(x[:, 0]))

    def picture(self) -> Image:
        x, goals = self.play(5, held_out(self.seed))
        return self.row(0.35 * self.look(x[0], goals) + 0.65 * self.look(x[-1], goals), "start (faint) and end")

    def frames(self) -> Iterator[Image]:
        x, goals = self.play(5, held_out(self.seed))
        return (self.row(self.look(now, goals), f"step {step}") for step, now in enumerate(x))

    def row(self, images: Tensor, caption: str) -> Image:
        return panels.in_a_row(*(panels.enlarged(image, 192, caption) for image in images))


if __name__ == "__main__":
    cli.run_script(PixelPolicy)
