"""`python -m benchmarks.scaling [SYSTEM ...]` prints what ten times the steps, batch or size cost."""

import functools
import sys
from collections.abc import Callable

import torch

import difflab as dl
from benchmarks import measure
from difflab.controllers import MLP
from difflab.examples import grains
from difflab.simulators import MPM, Box, MassSpring, Smoke, Water

Build = Callable[[int], dl.Simulator]


def _jelly(times: int) -> MPM:
    return MPM(Box((0.1, 0.1), (0.1 + 0.0625 * times, 0.4906)).fill(1 / 512)[: 6400 * times], grid=256, dt=2e-4)


def _walker(times: int) -> MassSpring:
    one = MassSpring.from_scene("walker")
    springs = torch.cat([one.springs + len(one.default_x) * copy for copy in range(times)])
    return MassSpring(one.default_x.repeat(times, 1), springs, gravity=(0, -4.8), ground=0.1, stiffness=3e4, damping=15)


def _grains(times: int) -> grains.Grains:
    """A bed of them, ten deep, that has settled on the floor."""
    sim = grains.Grains(rows=10, columns=100 * times)
    start = sim.get_buffer("default_x")
    start.copy_(0.75 * (start - start.amin(0)) + start.new_tensor([1, grains.RADIUS]))
    start.copy_(dl.rollout(sim, sim.initial_state(), 60, every=60).x[-1, 0].detach())
    return sim


# How to build each at some multiple of its size, and its steps.
_SYSTEMS: dict[str, tuple[Build, int]] = {
    "wave": (lambda times: Water((256 * times, 256)), 256),
    "walker": (_walker, 682),
    "smoke": (lambda times: Smoke((110 * times, 110), pressure_iterations=6), 100),
    "soft": (_jelly, 100),
    "grains": (_grains, 10),
}


def _job(build: Build, base: int, steps: int = 1, batch: int = 1, size: int = 1) -> measure.Job:
    sim = build(size)
    name = "x" if isinstance(sim, MPM | MassSpring | grains.Grains) else "velocity"
    field = getattr(sim.initial_state(batch), name)
    field = (field + (1e-4 if name == "x" else 0.3) * torch.randn_like(field)).requires_grad_()
    policy = MLP(sim.observation_size, sim.action_size) if sim.action_size else None

    def loss() -> torch.Tensor:
        path = dl.rollout(sim, sim.initial_state(**{name: field}), base * steps, policy=policy, every=base * steps)
        last: torch.Tensor = getattr(path, name)[-1]
        return last.square().mean()

    return measure.GradientJob(loss, [field])


def main() -> None:
    torch.manual_seed(0)
    for name in sys.argv[1:] or _SYSTEMS:
        job, ratios = functools.partial(_job, *_SYSTEMS[name]), []
        for what in ("steps", "batch", "size"):
            small, large = job(), job(**{what: 10})
            small(), large()
            ratios.append(f"{what} {measure.race(small, large, 5)[2]:.1f}x")
        print(f"{name}: {', '.join(ratios)}")


if __name__ == "__main__":
    main()
