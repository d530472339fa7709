"""Learn the walker's shape together with its policy, and race it against the walker as it is."""

import copy
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL.Image import Image
from torch import Tensor, nn

import difflab as dl
from difflab import cli, storage
from difflab.controllers import MLP, Trainer, Walk, saving
from difflab.controllers.tasks import centre_of_mass
from difflab.drawing import panels
from difflab.examples import _robots
from difflab.experiments import experiment, policy_experiment
from difflab.experiments.experiment import Metrics
from difflab.simulators import MassSpring

STEPS, GAIN = 682, 0.2  # of the walk, and over the fixed body
BODY_FILE = "body.toml"
# In lengths of the shortest spring:
REACH = 0.3  # how far a point may move along each axis, which keeps neighbours apart
BODY_RATE = 10  # the body's learning rate over the policy's


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(policy_experiment.Options):
    learning_rate: float = 0.007
    batch: int = 4
    """Episodes in each iteration."""
    truncate: int | None = 171
    """Cut the gradient after every so many steps."""


class Body(nn.Module):
    """A robot's points, each moved within a box, and then scaled so that the springs' total length stays.

    Masses, stiffnesses and actuations are untouched. A spring pushes with stiffness * actuation * length, so the
    robot's strength, the sum of those, stays too.
    """

    original: Tensor
    ends: Tensor

    def __init__(self, robot: MassSpring) -> None:
        super().__init__()
        self.register_buffer("original", robot.initial_state().x[0])
        self.register_buffer("ends", robot.springs.long())
        self.shifts = nn.Parameter(torch.zeros_like(self.original))

    def points(self) -> Tensor:
        """It stands where the original does."""
        lengths = self._lengths(self.original)
        moved = self.original + REACH * lengths.min() * self.shifts.tanh()
        scaled = moved * lengths.sum() / self._lengths(moved).sum()
        return scaled + _footing(self.original) - _footing(scaled)

    def forward(self, batch: int, generator: torch.Generator) -> dict[str, Tensor]:
        return {"rest_length": self._lengths(self.points())}

    def _lengths(self, points: Tensor) -> Tensor:
        return torch.linalg.vector_norm(points[self.ends[:, 0]] - points[self.ends[:, 1]], dim=1)  # type: ignore[no-any-return]


def _footing(points: Tensor) -> Tensor:
    return torch.stack([points[:, 0].mean(), points[:, 1].min()])


class WalkAs(Walk):
    def __init__(self, body: Body) -> None:
        super().__init__(STEPS)
        self.body = body

    def start(self, sim: dl.Simulator, batch: int, generator: torch.Generator) -> dl.State:
        return super().start(sim, batch, generator).replace(x=self.body.points().expand(batch, -1, -1))


class CoDesign(experiment.Experiment):
    outputs = (saving.FILE, BODY_FILE)
    clip, decay, splits_batch = 1.0, 0.1, True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.options, self.sim = options, MassSpring.from_scene("walker")
        self.policy = MLP(self.sim.observation_size, self.sim.action_size, options.hidden)
        self.body, self.untrained = Body(self.sim), copy.deepcopy(self.policy.state_dict())
        self.trainer = self._trainer(self.policy, WalkAs(self.body), parameters=self.body, distributed=True)

    def _trainer(
        self, policy: nn.Module, task: Walk, parameters: Body | None = None, distributed: bool = False
    ) -> Trainer:
        batch, truncate = self.options.batch, self.options.truncate
        return Trainer(
            self.sim,
            policy,
            task,
            batch=batch,
            truncate=truncate,
            seed=self.seed,
            parameters=parameters,
            distributed=distributed,
        )

    def optimiser(self) -> torch.optim.Optimizer:
        groups = [
            {"params": self.policy.parameters()},
            {"params": [self.body.shifts], "lr": BODY_RATE * self.learning_rate},
        ]
        return torch.optim.Adam(groups, self.learning_rate)

    def loss(self, generator: torch.Generator) -> experiment.Loss:
        return self.trainer.losses(generator)

    @functools.cached_property
    def fixed_distance(self) -> float:
        """Of the original body, from the same first policy, with the same settings and as many iterations."""
        policy = copy.deepcopy(self.policy)
        policy.load_state_dict(self.untrained)
        trainer, optimiser = (
            self._trainer(policy, Walk(STEPS)),
            torch.optim.Adam(policy.parameters(), self.learning_rate),
        )
        trainer.train(self.options.iterations, optimiser, clip=self.clip, decay=self.decay, progress=False)
        return -trainer.evaluate() / self.sim.width

    def measure(self) -> Metrics:
        """Both in lengths of the original body, from the same 32 unseen starts."""
        return {"body_lengths": -self.trainer.evaluate() / self.sim.width, "fixed_body_lengths": self.fixed_distance}

    def verdict(self, before: Metrics, after: Metrics) -> tuple[bool, str]:
        learned, fixed = after["body_lengths"], after["fixed_body_lengths"]
        return fixed > 0 and learned >= (1 + GAIN) * fixed, (
            f"The learned body walked {learned:.2f} lengths of the fixed one, which walked {fixed:.2f} "
            f"(target: {GAIN:.0%} further)."
        )

    def save(self, folder: Path) -> None:
        saving.save_policy(self.policy, folder / saving.FILE)
        sim = self.sim
        scene = {"points": self.body.points().tolist(), "springs": sim.springs.tolist()}
        kept = {name: getattr(sim, name).tolist() for name in sim.parameter_values() if name != "rest_length"}
        scene = {"format": 1, "simulator": "mass-spring", "dt": sim.dt, **kept, **scene}
        with storage.atomically(folder / BODY_FILE) as partial:  # Python writes these few types as TOML does
            partial.write_text("".join(f"{name} = {value!r}\n" for name, value in scene.items()))

    def shown(self) -> dl.Trajectory:
        start, lengths = self.sim.initial_state(x=self.body.points()), self.body(1, torch.Generator())
        return dl.rollout(self.sim, start, STEPS, policy=self.policy, parameters=lengths)

    def picture(self) -> Image:
        path = self.shown()
        start, end = centre_of_mass(self.sim, path.x[[0, -1], 0])[:, 0] / self.sim.width
        return panels.captioned(_robots.motion(self.sim, path).picture(), f"{end - start:.2f} body lengths")

    def frames(self) -> Iterator[Image]:
        return _robots.motion(self.sim, self.shown()).frames()


if __name__ == "__main__":
    cli.run_script(CoDesign)
