"""Meta-World's ten tasks of MT10 (Yu et al. 2020): their scenes, their goals, and a policy's score in Meta-World."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

Name = Literal[
    "reach-v3",
    "push-v3",
    "pick-place-v3",
    "door-open-v3",
    "drawer-open-v3",
    "drawer-close-v3",
    "button-press-topdown-v3",
    "peg-insert-side-v3",
    "window-open-v3",
    "window-close-v3",
]
Policy = Callable[[Tensor], Tensor]
Point = tuple[float, float, float]

OBSERVATION_SIZE, ACTION_SIZE = 39, 4
SEEN = [*range(7), 36, 37, 38]  # the hand, its opening, the object and the goal, in the observation
STATE = "qpos", "qvel", "mocap_pos", "mocap_quat"
PLACES = "body_pos", "site_pos"  # the parameters that a goal sets
_INSTALL = 'pip install "difflab[gym,robots]" && pip install --no-deps metaworld'


@dataclasses.dataclass(frozen=True)
class Problem:
    """What Meta-World observes as the object: a "body", "geom" or "site", plus an offset."""

    name: Name
    kind: str
    label: str
    offset: Point = (0, 0, 0)
    goal_site: str = "goal"

    @contextlib.contextmanager
    def environment(self, seed: int) -> Iterator[tuple[Any, list[Any]]]:
        """Meta-World's own, and 50 goals for its `set_task`."""
        try:
            import metaworld
        except ImportError as error:
            raise ImportError(f"{error}. Meta-World pins an older MuJoCo, so install it so: {_INSTALL}") from error
        benchmark = metaworld.MT1(self.name, seed=seed)
        with contextlib.closing(benchmark.train_classes[self.name]()) as env:
            yield env, benchmark.train_tasks

    def draw_starts(self, seeds: range) -> dict[str, Tensor]:
        """For each goal of these seeds: the state after a reset, and the parameters that it has set."""
        rows = []
        for seed in seeds:
            with self.environment(seed) as (env, goals):
                for goal in goals:
                    env.set_task(goal)
                    env.reset()
                    sources = dict.fromkeys(STATE, env.data) | dict.fromkeys(PLACES, env.model)
                    rows.append({name: torch.tensor(getattr(source, name)) for name, source in sources.items()})
        return {name: torch.stack([row[name] for row in rows]) for name in (*STATE, *PLACES)}

    def success_rate(self, policy: Policy, seed: int) -> float:
        """The share of the goals for which Meta-World reports `success` before the episode ends."""
        with self.environment(seed) as (env, goals):
            return float(np.mean([any(episode(env, goal, policy)) for goal in goals]))


def episode(env: Any, goal: Any, policy: Policy) -> Iterator[bool]:
    """Whether it has succeeded, after each step."""
    env.set_task(goal)
    seen, _ = env.reset()
    for _ in range(env.max_path_length):
        with torch.no_grad():
            action = policy(torch.from_numpy(seen)[None])[0].cpu().numpy()
        seen, *_, info = env.step(action)
        yield bool(info["success"])


PROBLEMS = {
    problem.name: problem
    for problem in (
        Problem("reach-v3", "body", "obj"),
        Problem("push-v3", "body", "obj"),
        Problem("pick-place-v3", "body", "obj"),
        Problem("door-open-v3", "geom", "handle"),
        Problem("drawer-open-v3", "body", "drawer_link", (0, -0.16, 0)),
        Problem("drawer-close-v3", "body", "drawer_link", (0, -0.16, 0.05)),
        Problem("button-press-topdown-v3", "body", "button", (0, 0, 0.193), goal_site="hole"),
        Problem("peg-insert-side-v3", "site", "pegGrasp"),
        Problem("window-open-v3", "site", "handleOpenStart"),
        Problem("window-close-v3", "site", "handleCloseStart"),
    )
}
