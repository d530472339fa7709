"""Write your own physics, a chain of springs, and fit its stiffness and drag to a trajectory."""

import torch

import difflab as dl
from difflab import cli
from difflab.experiments import fitting

MASSES, STEPS = 20, 1000


@dl.stage
def pull(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    """Spring i of one environment, at one step."""
    force = p.stiffness * (now.x[i + 1] - now.x[i] - p.rest_length)
    now.force[i] += force
    now.force[i + 1] -= force


@dl.stage
def advance(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    v = (1 - p.drag * p.dt) * now.v[i] + p.dt * now.force[i]
    next.v[i] = v
    next.x[i] = now.x[i] + p.dt * v


def chain(stiffness: float = 100.0, drag: float = 0.5) -> dl.Simulator:
    return dl.Simulator(
        state={"x": 0.12 * torch.arange(MASSES), "v": torch.zeros(MASSES)},  # stretched, and let go
        scratch={"force": (MASSES,)},
        parameters={"stiffness": stiffness, "drag": drag, "rest_length": 0.1},
        stages=[pull.over(MASSES - 1), advance.over(MASSES)],
        dt=0.004,
    )


class FitChain(fitting.Fit):
    """Finds the defaults of `chain` again, from its motion alone."""

    def __init__(self, options: fitting.Options) -> None:
        super().__init__(options, chain(), guess={"stiffness": 60.0, "drag": 1.5})

    def motion(self, parameters: dict[str, torch.Tensor]) -> torch.Tensor:
        return dl.rollout(self.sim, self.sim.initial_state(), STEPS, parameters=parameters).x[:, 0]


if __name__ == "__main__":
    cli.run_script(FitChain)
