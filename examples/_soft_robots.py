"""What the examples with soft robots share: building one at either size, measuring its walk, and drawing it."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL.Image import Image

import difflab as dl
from difflab.controllers import MLP, Walk, saving
from difflab.controllers.tasks import centre_of_mass
from difflab.drawing import canvas, panels
from difflab.drawing.particles import ParticleMotion
from difflab.experiments import policy_experiment, run_folder
from difflab.experiments.experiment import Metrics
from difflab.simulators import MPM
from difflab.simulators.mpm.boundaries import FLOOR
from difflab.simulators.mpm.shapes import obstacle_points

_FRAMES = 128  # at least, if there are as many steps


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(policy_experiment.Options):
    scene: str
    steps: int
    batch: int = 1
    """Episodes in each iteration."""
    full: bool = False
    """Twice the grid and substeps, which gives the paper's numbers of particles. Meant for a GPU."""


class SoftWalking(policy_experiment.PolicyExperiment):
    sim: MPM

    def __init__(self, options: Options, target: float) -> None:
        robot = MPM.from_scene(options.scene)
        if options.full:
            robot = MPM.from_scene(options.scene, grid=2 * robot.grid, substeps=2 * robot.substeps)
        if not robot.action_size or not robot.width > 0:
            raise ValueError(f"{options.scene}: a robot needs some width along x, and a body with `muscle = 0`.")
        task = Walk(options.steps, shove=0.02 * (options.batch > 1), interval=options.truncate or options.steps)
        super().__init__(options, robot, MLP(robot.observation_size, robot.action_size, options.hidden), task)
        self.target = target
        self.every = max(n for n in range(1, options.steps // _FRAMES + 2) if options.steps % n == 0)

    @classmethod
    def files_named_in(cls, path: Path) -> list[Path]:
        return MPM._files_named_in(path)

    def shown(self) -> dl.Trajectory:
        return dl.rollout(self.sim, self.sim.initial_state(), self.task.steps, policy=self.policy, every=self.every)

    def body_lengths(self, path: dl.Trajectory) -> float:
        along = centre_of_mass(self.sim, path.x[[0, -1], 0])[:, 0]
        return float(along[1] - along[0]) / self.sim.width

    def measure(self) -> Metrics:
        return {"body_lengths": self.body_lengths(self.shown()), "particles": len(self.sim.part)}

    def verdict(self, before: Metrics, after: Metrics) -> tuple[bool, str]:
        gone, untrained = after["body_lengths"], before["body_lengths"]
        sentence = (
            f"Went {gone:.2f} body lengths (target: {self.target:g}, and three times the untrained {untrained:.2f})."
        )
        return gone >= max(self.target, 3 * abs(untrained)), sentence

    def save(self, folder: Path) -> None:
        saving.save_policy(self.policy, folder / saving.FILE)
        x, is_body = self.shown().x[:, 0], self.sim.part >= 0
        rest = {} if is_body.all() else {"surroundings": x[:, ~is_body]}
        run_folder.write_trajectory(folder, self.sim.dt * self.every, x=x[:, is_body], **rest)

    def picture(self) -> Image:
        path = self.shown()
        return panels.captioned(motion(self.sim, path).picture(), f"{self.body_lengths(path):.2f} body lengths")

    def frames(self) -> Iterator[Image]:
        return motion(self.sim, self.shown()).frames()


def motion(sim: MPM, path: dl.Trajectory) -> ParticleMotion:
    """The first environment. A muscle is blue while it pulls and red while it pushes."""
    x, muscle, fixed = (
        path.x[:, 0].cpu(),
        sim.muscle.cpu(),
        obstacle_points(sim.obstacles, sim.grid, sim.default_x.shape[1]),
    )
    actions = path.actions[(path.steps - path.steps[0] - 1).clamp(min=0), 0].cpu()
    shades = torch.tensor(
        [[*(canvas.signed(-a, (205, 205, 210)) for a in row), canvas.GOLD] for row in actions.tolist()]
    )
    return ParticleMotion(
        x=torch.cat([x, fixed.expand(len(x), -1, -1)], 1),
        colours=torch.cat([shades[:, muscle], torch.tensor(canvas.GREY).expand(len(x), len(fixed), 3)], 1),
        is_liquid=torch.cat([sim.is_liquid.cpu(), torch.zeros(len(fixed), dtype=torch.bool)]),
        spacing=0.5 / sim.grid,
        floor=FLOOR / sim.grid,
        start=float(centre_of_mass(sim, path.x[0, 0])[0]),
        length=max(sim.width, 1 / 16),
    )
