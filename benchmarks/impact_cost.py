"""`python -m benchmarks.impact_cost`: the time of a rollout and its gradient, over that with `impacts="exact"`."""

import functools

import torch

import difflab as dl
from benchmarks import measure
from benchmarks.robots import ROBOTS
from difflab.simulators import Articulated

_BATCH, _STEPS, _PAIRS = 64, 160, 15


def _gradient(robot: Articulated, ctrl: torch.Tensor) -> measure.Result:
    path = dl.rollout(robot, robot.initial_state(_BATCH), _STEPS, actions=ctrl)
    return [gradient.numpy() for gradient in torch.autograd.grad(path.qpos[-1].sum(), ctrl)]


def main() -> None:
    torch.manual_seed(0)
    for name, path in (ROBOTS | {"hopper": ROBOTS["ant"].with_name("hopper.xml")}).items():
        trend, exact = (Articulated(path, integrator="Euler", impacts=impacts) for impacts in ("trend", "exact"))
        ctrl = (torch.rand(_STEPS, _BATCH, trend.action_size) - 0.5).requires_grad_()
        of_exact, of_trend = (functools.partial(_gradient, robot, ctrl) for robot in (exact, trend))
        of_exact(), of_trend()
        print(f"{name}: {measure.race(of_exact, of_trend, _PAIRS)[2]:.2f} times as long")


if __name__ == "__main__":
    main()
