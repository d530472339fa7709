"""`python -m benchmarks.impact_tasks`: two tasks through impacts, by both gradients and by CMA-ES, from 50 starts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mujoco
import numpy as np
import torch
from torch import Tensor

import difflab as dl
from difflab.simulators import Articulated

_STARTS, _ITERATIONS = 50, 100
_POPULATION, _GENERATIONS = 6, 50  # as many rollouts as the gradients cost, at three each
_CUP_AT, _CUP_RADIUS, _RIM = (1.5, 0.3), 0.08, 0.1
_MARK = 0.5, 0.05
_SETTLING = 1500  # steps


def _bouncing_ball(has_cup: bool) -> Any:
    """The cup has eight sides, and stops the ball dead."""
    sides = f"""<body pos="{_CUP_AT[0]} {_CUP_AT[1]} 0"><geom type="cylinder" size="{_CUP_RADIUS} 0.002" priority="2"/>
      <replicate count="8" euler="0 0 45">
        <geom type="box" size="0.005 0.036 {_RIM / 2}" pos="{_CUP_RADIUS} 0 {_RIM / 2}" priority="2"/>
      </replicate></body>"""
    return mujoco.MjModel.from_xml_string(f"""<mujoco><worldbody><geom type="plane" size="5 5 1"/>{sides * has_cup}
      <body pos="0 0 1"><freejoint/><geom size="0.03" priority="1" solref="-20000 -30" friction="0.3"/></body>
    </worldbody></mujoco>""")


def _struck_box() -> Any:
    """A flat bat, which soon stops."""
    return mujoco.MjModel.from_xml_string("""<mujoco><default><geom friction="0.3"/></default><worldbody>
      <geom type="plane" size="5 5 1"/>
      <body pos="0 0 0.03">
        <joint type="slide" axis="1 0 0" damping="10"/><joint type="slide" axis="0 1 0" damping="10"/>
        <geom type="box" size="0.02 0.2 0.02" mass="1" friction="1"/>
      </body>
      <body pos="0.12 0 0.03"><freejoint/><geom type="box" size="0.06 0.06 0.03" mass="0.3"/></body>
    </worldbody></mujoco>""")


def _launch(robot: Articulated, velocity: Tensor, steps: int, every: int) -> Tensor:
    """`qpos`, for the first entries of `qvel`."""
    qvel = torch.nn.functional.pad(velocity, (0, len(robot.dof_damping) - velocity.shape[1]))
    return dl.rollout(robot, robot.initial_state(qvel=qvel), steps, every=every).qpos


def _distance(places: Tensor, point: tuple[float, ...]) -> Tensor:
    distance: Tensor = (places - torch.tensor(point)).norm(dim=-1)
    return distance


def _miss_of_cup(robot: Articulated, velocity: Tensor) -> Tensor:
    """From a point over its mouth, at a time when the ball should be coming down from its second bounce.

    The search sees only the floor, and its result is then thrown at the cup.
    """
    above = 0.98 * _CUP_AT[0], 0.98 * _CUP_AT[1], _RIM + 0.04
    return _distance(_launch(robot, velocity, 740, 740)[-1, :, :3], above)


def _is_in_cup(velocity: Tensor) -> Tensor:
    """And has bounced twice outside it."""
    places = _launch(Articulated(_bouncing_ball(has_cup=True)), velocity, _SETTLING, 1)[..., :3]
    is_inside = _distance(places[..., :2], _CUP_AT) < _CUP_RADIUS
    touches = (places[..., 2] < 0.03) & ~is_inside
    return is_inside[-1] & ((touches[1:] & ~touches[:-1]).sum(0) == 2)


def _miss_of_mark(robot: Articulated, velocity: Tensor, steps: int = 400) -> Tensor:
    return _distance(_launch(robot, velocity, steps, steps)[-1, :, 2:4], _MARK)


def _is_on_mark(velocity: Tensor) -> Tensor:
    """Within a centimetre, long after."""
    return _miss_of_mark(Articulated(_struck_box()), velocity, _SETTLING) < 0.01


class Task(NamedTuple):
    """The unknowns are a first velocity, (batch, 2 or 3). Starts are uniform between `least` and `most`."""

    model: Callable[[], Any]
    least: tuple[float, ...]
    most: tuple[float, ...]
    loss: Callable[[Articulated, Tensor], Tensor]
    succeeds: Callable[[Tensor], Tensor]

    def draw_starts(self, seed: int) -> Tensor:
        return torch.tensor(
            np.random.default_rng(seed).uniform(self.least, self.most, (_STARTS, len(self.most)))
        ).float()


TASKS = {
    "A ball bounces twice into a cup": Task(
        lambda: _bouncing_ball(has_cup=False), (0.5, -1, -1), (2.5, 1, 1), _miss_of_cup, _is_in_cup
    ),
    "A struck box stops on a mark": Task(_struck_box, (1, -0.5), (3, 0.5), _miss_of_mark, _is_on_mark),
}


def descend(task: Task, starts: Tensor, impacts: str) -> Tensor:
    """The best of Adam's iterates from each start."""
    robot, unknowns = Articulated(task.model(), impacts=impacts), starts.clone().requires_grad_()
    optimiser = torch.optim.Adam([unknowns], 0.1, betas=(0.5, 0.9))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.02 ** (1 / _ITERATIONS))
    best, least = starts.clone(), torch.full((len(starts),), torch.inf)
    for _ in range(_ITERATIONS):
        optimiser.zero_grad()
        losses = task.loss(robot, unknowns)
        best, least = torch.where((losses < least)[:, None], unknowns.detach(), best), least.minimum(losses.detach())
        torch.autograd.backward(losses.sum())
        optimiser.step()
        schedule.step()
    return best


def evolve(task: Task, starts: Tensor) -> Tensor:
    """The best point of a search from each start."""
    import cma  # of the extra `bench`, which `descend` does not need

    robot, options = Articulated(task.model()), {"popsize": _POPULATION, "verbose": -9, "seed": 1}
    searches = [cma.CMAEvolutionStrategy(start, 0.3, options) for start in starts.tolist()]
    for _ in range(_GENERATIONS):
        points = np.array([search.ask() for search in searches])
        losses = task.loss(robot, torch.tensor(points).flatten(0, 1).to(starts)).view(len(searches), -1)
        for search, own, own_losses in zip(searches, points, losses.tolist(), strict=True):
            search.tell(list(own), own_losses)
    return torch.tensor(np.array([search.result.xbest for search in searches])).to(starts)


def main() -> None:
    print("| Task | Trend | Exact | CMA-ES |\n|---|---|---|---|")
    for name, task in TASKS.items():
        starts = task.draw_starts(seed=1)
        found = descend(task, starts, "trend"), descend(task, starts, "exact"), evolve(task, starts)
        print(f"| {name} | {' | '.join(f'{task.succeeds(own).float().mean():.0%}' for own in found)} |")


if __name__ == "__main__":
    main()
