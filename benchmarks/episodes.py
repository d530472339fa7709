"""`python -m benchmarks.episodes` times training while episodes end, over the same training without ends."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import tyro
from torch import Tensor

import difflab as dl
from difflab.controllers import MLP, Trainer, Walk
from difflab.optimisation import seeded
from difflab.simulators import MassSpring

_LIFT, _STEPS = 0.05, 256


class Drop(Walk):
    """The walker starts in the air, up to `height` above where its episode ends."""

    def __init__(self, robot: MassSpring, height: float, is_local: bool) -> None:
        super().__init__(_STEPS, shove=min(0.05, 30 * height))
        self.height, self.is_local = height, is_local
        self.lowest = float(robot.default_x[:, 1].mean()) + 0.99 * _LIFT

    def start(self, sim: dl.Simulator, batch: int, generator: torch.Generator) -> dl.State:
        start, lift = super().start(sim, batch, generator), torch.zeros(batch, 1, 2)
        lift[..., 1] = _LIFT + self.height * torch.rand(batch, 1, generator=generator)
        return start.replace(x=start.x + lift)

    def cost(self, sim: dl.Simulator, path: dl.Trajectory, goal: Tensor | None) -> Tensor:
        cost = super().cost(sim, path, goal)
        return cost if self.is_local else cost / len(cost)


class Traced(Drop):
    def ends_episode(self, sim: dl.Simulator, state: dl.State) -> Tensor:
        return state.x[:, :, 1].mean(1) < self.lowest


class Untraced(Drop):
    def ends_episode(self, sim: dl.Simulator, state: dl.State) -> Tensor:
        return state.x[:, :, 1].mean(1).sub(self.lowest).signbit()


def _dampings(batch: int, generator: torch.Generator) -> dict[str, Tensor]:
    return {"damping": 10 + 10 * torch.rand(batch, generator=generator)}


def _masses(batch: int, generator: torch.Generator) -> dict[str, Tensor]:
    return {"mass": 1 + torch.rand(batch, generator=generator) / 5}


class Case(NamedTuple):
    options: dict[str, Any]
    kind: type[Drop] = Traced
    height: float = 0.06  # for episodes of about 40 steps
    is_local: bool = True


CASES = {
    "batch 64": Case({}),
    "batch 256": Case({"batch": 256}),
    "batch 16": Case({"batch": 16}),
    "truncate=32": Case({"truncate": 32}),
    "drawn damping": Case({"parameters": _dampings}),
    "drawn masses": Case({"parameters": _masses}),
    "a cost that is not local": Case({}, is_local=False),
    "episodes of 5 steps": Case({}, height=0.0003),
    "an ending that is not traced": Case({}, Untraced),
}


def _iteration(case: Case, kind: type[Drop]) -> Callable[[int], float]:
    """From a seed to the processor time of one iteration. The weights stay, and so does the length of episodes."""
    torch.manual_seed(0)
    robot = MassSpring.from_scene("walker")
    policy = MLP(robot.observation_size, robot.action_size)
    trainer = Trainer(robot, policy, kind(robot, case.height, case.is_local), **{"batch": 64, **case.options})
    optimiser = torch.optim.Adam(policy.parameters(), 0)

    def seconds(seed: int) -> float:
        started = time.process_time()
        optimiser.zero_grad()
        for loss in trainer.losses(seeded(seed)):
            torch.autograd.backward(loss)
        optimiser.step()
        return time.process_time() - started

    return seconds


def main(pairs: int = 30) -> None:
    """On one thread. Each ratio is the median of so many pairs, after a third as many that are not counted."""
    torch.set_num_threads(1)
    for name, case in CASES.items():
        whole, ending = _iteration(case, Drop), _iteration(case, case.kind)
        times = [(whole(seed), ending(seed)) for seed in range(pairs + pairs // 3)][-pairs:]
        ratio, base = statistics.median(b / a for a, b in times), statistics.median(a for a, _ in times)
        print(f"{name}: {ratio:.2f} times {1e3 * base:.1f} ms")


if __name__ == "__main__":
    tyro.cli(main)
