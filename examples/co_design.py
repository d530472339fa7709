"""Learn the walker's proportions together with its gait, and race it against the walker as it is."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

import difflab as dl
from difflab import arguments, cli, storage
from difflab.controllers import Periodic, Trainer, Walk, saving
from difflab.controllers.tasks import centre_of_mass
from difflab.drawing import panels
from difflab.examples import _robots
from difflab.experiments import experiment
from difflab.experiments.experiment import Metrics
from difflab.optimisation import Optimisation, own_random_numbers, seeded
from difflab.simulators import MassSpring

STEPS, GAIN = 682, 0.2  # of the walk, and over the fixed body
LEAST_WALK = 1.5  # body lengths, short of which a body has no gait to compare
BODY_FILE = "body.toml"
MOST_GROWTH = 1.42  # of a row or a column of cells, and the most that it may shrink by
BODY_RATE = 7  # the body's learning rate over the policy's
SETTLING = 20  # steps
GENERATION, SURVIVORS = 10, 2  # after every so many iterations, so many candidates go on
UNSELECTED = 0.2  # the share of the run in which each finds a gait alone


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    iterations: int = 150
    learning_rate: float = 0.015
    batch: int = 4
    """Each candidate's episodes in each iteration."""
    candidates: int = 5
    """How many robots train side by side, of which the best counts. The fixed body gets as many."""

    def check(self) -> None:
        super().check()
        arguments.count("--batch", self.batch)
        arguments.count("--candidates", self.candidates, most=1000)


class Body(nn.Module):
    """A lattice of springs, with a width to learn for each column of its cells and a height for each row.

    Its masses are untouched. A spring's stiffness is inverse to its length, as a rod's is. So its strength, the force
    stiffness * actuation * length of a whole action, stays too.
    """

    original: Tensor
    ends: Tensor
    stiffness: Tensor

    def __init__(self, robot: MassSpring) -> None:
        super().__init__()
        self.register_buffer("original", robot.initial_state().x[0])
        self.register_buffer("ends", robot.springs.long())
        self.register_buffer("stiffness", robot.parameter_values()["stiffness"].clone())
        self.growths = nn.ParameterList(torch.zeros(len(along.unique()) - 1) for along in self.original.T)

    def points(self) -> Tensor:
        """The lowest and leftmost stay where they are."""
        moved = []
        for along, growth in zip(self.original.T, self.growths, strict=True):
            lines, line = along.unique(return_inverse=True)
            moved.append(torch.cat([lines[:1], lines.diff() * MOST_GROWTH ** growth.tanh()]).cumsum(0)[line])
        return torch.stack(moved, 1)

    def forward(self, *_: object) -> dict[str, Tensor]:
        """The same physical parameters for every episode."""
        now, before = ((x[self.ends[:, 0]] - x[self.ends[:, 1]]).norm(dim=1) for x in (self.points(), self.original))
        return {"rest_length": now[None], "stiffness": self.stiffness * before[None] / now}


class WalkAs(Walk):
    def __init__(self, body: Body) -> None:
        super().__init__(STEPS)
        self.body = body

    def start(self, sim: dl.Simulator, batch: int, generator: torch.Generator) -> dl.State:
        return super().start(sim, batch, generator).replace(x=self.body.points().expand(batch, -1, -1))

    def cost(self, sim: dl.Simulator, path: dl.Trajectory, goal: Tensor | None) -> Tensor:
        """Where the gradient is cut, it takes the body to change shape at that moment. That lurch is no progress."""
        cost = super().cost(sim, path, goal)
        return torch.cat([cost[:SETTLING].detach(), cost[SETTLING:]])


class Candidate(nn.Module):
    def __init__(self, sim: MassSpring, options: Options, is_fixed: bool) -> None:
        super().__init__()
        self.policy = Periodic(sim.action_size, sim.clock_period, harmonics=5)
        self.body = Body(sim).requires_grad_(not is_fixed)
        settings: dict[str, Any] = {"batch": options.batch, "seed": options.seed, "distributed": not is_fixed}
        self.trainer = Trainer(sim, self.policy, WalkAs(self.body), truncate=114, parameters=self.body, **settings)


class Team(nn.Module):
    """Candidates that train side by side. Which gait one falls into is luck, and matters as much as its body."""

    def __init__(self, sim: MassSpring, options: Options, is_fixed: bool) -> None:
        super().__init__()
        with own_random_numbers(seeded(options.seed)):  # both teams start alike
            self.candidates = [Candidate(sim, options, is_fixed) for _ in range(options.candidates)]
        self.parts, self._rate = nn.ModuleList(self.candidates), options.learning_rate

    def optimiser(self) -> torch.optim.Optimizer:
        gaits = [{"params": one.policy.parameters()} for one in self.candidates]
        bodies = [{"params": one.body.parameters(), "lr": BODY_RATE * self._rate} for one in self.candidates]
        groups: list[Any] = [*gaits, *bodies]
        return torch.optim.Adam(groups, self._rate)

    def losses(self, generator: torch.Generator) -> Iterator[Tensor]:
        for candidate in self.candidates:
            yield from candidate.trainer.losses(generator)
            nn.utils.clip_grad_norm_(candidate.parameters(), 1)  # alone, so that one's stumble does not slow the rest

    def ranked(self) -> list[Candidate]:
        """The best first."""
        return sorted(self.candidates, key=lambda candidate: candidate.trainer.evaluate(4))


class Selection:
    """Now and then the worst candidates copy the best, as in population-based training (Jaderberg et al., 2017)."""

    def __init__(self, team: Team, iterations: int) -> None:
        self.team, self.iterations = team, iterations

    @torch.no_grad()
    def update(self, progress: float) -> None:
        if UNSELECTED <= progress < 1 and round(progress * self.iterations) % GENERATION == 0:
            ranked = self.team.ranked()
            for loser in ranked[SURVIVORS:]:
                loser.load_state_dict(ranked[0].state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


class CoDesign(experiment.Experiment):
    outputs = (saving.FILE, BODY_FILE)
    decay, splits_batch = 0.1, True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.options, self.sim = options, MassSpring.from_scene("walker", substeps=2)  # shortened springs are stiffer
        self.team = Team(self.sim, options, is_fixed=False)

    def optimiser(self) -> torch.optim.Optimizer:
        return self.team.optimiser()

    def loss(self, generator: torch.Generator) -> experiment.Loss:
        return self.team.losses(generator)

    def companion(self) -> Selection:
        return Selection(self.team, self.options.iterations)

    @functools.cached_property
    def fixed_distance(self) -> float:
        """Of the original body, trained in just the same way."""
        team, iterations = Team(self.sim, self.options, is_fixed=True).to(self.device), self.options.iterations
        settings: dict[str, Any] = {"seed": self.seed, "decay": self.decay, "companion": Selection(team, iterations)}
        Optimisation(team, team.losses, team.optimiser(), iterations=iterations, **settings).run(progress=False)
        return -team.ranked()[0].trainer.evaluate() / self.sim.width

    def measure(self) -> Metrics:
        """Both in lengths of the original body, from the same 32 starts that training never drew."""
        best = self.team.ranked()[0]
        gone, points = -best.trainer.evaluate() / self.sim.width, best.body.points()
        width, height = (points.amax(0) - points.amin(0)).tolist()
        return {"body_lengths": gone, "fixed_body_lengths": self.fixed_distance, "width": width, "height": height}

    def verdict(self, before: Metrics, after: Metrics) -> tuple[bool, str]:
        learned, fixed = after["body_lengths"], after["fixed_body_lengths"]
        return fixed >= LEAST_WALK and learned >= (1 + GAIN) * fixed, (
            f"The learned body walked {learned:.2f} lengths of the fixed one, which walked {fixed:.2f} "
            f"(target: {GAIN:.0%} further, and {LEAST_WALK:g} for the fixed one)."
        )

    def save(self, folder: Path) -> None:
        sim, best = self.sim, self.team.ranked()[0]
        saving.save_policy(best.policy, folder / saving.FILE)
        values = {name: value[0].tolist() for name, value in (sim.parameter_values() | best.body()).items()}
        scene = {"format": 1, "simulator": "mass-spring", "dt": sim.dt, "substeps": sim.substeps, **values}
        scene |= {"points": best.body.points().tolist(), "springs": sim.springs.tolist()}
        with storage.atomically(folder / BODY_FILE) as partial:  # Python writes these few types as TOML does
            partial.write_text("".join(f"{name} = {value!r}\n" for name, value in scene.items()))

    def shown(self) -> dl.Trajectory:
        best = self.team.ranked()[0]
        start = self.sim.initial_state(x=best.body.points())
        return dl.rollout(self.sim, start, STEPS, policy=best.policy, parameters=best.body())

    def picture(self) -> Image:
        path = self.shown()
        start, end = centre_of_mass(self.sim, path.x[[0, -1], 0])[:, 0] / self.sim.width
        return panels.captioned(_robots.motion(self.sim, path).picture(), f"{end - start:.2f} body lengths")

    def frames(self) -> Iterator[Image]:
        return _robots.motion(self.sim, self.shown()).frames()


if __name__ == "__main__":
    cli.run_script(CoDesign)
