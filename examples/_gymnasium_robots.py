"""Gymnasium's five locomotion problems (Towers et al. 2024), and a policy's score in Gymnasium itself."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

import difflab as dl

Name = Literal["HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v5"]
Policy = Callable[[Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class Problem:
    """What Gymnasium's documentation says of an environment."""

    name: Name
    is_planar: bool
    speed_reward: float = 1.0
    alive_reward: float = 1.0
    heights: tuple[float, float] = (-math.inf, math.inf)  # of the torso, outside which an episode ends
    steepest: float = math.inf  # its pitch, likewise
    fastest_seen: float = math.inf  # the observation clips velocities

    @property
    def height_index(self) -> int:
        """In `qpos`. What comes before it is the place on the floor, which the observation leaves out."""
        return 1 if self.is_planar else 2

    def observe(self, state: dl.State) -> Tensor:
        return torch.cat(
            [state.qpos[:, self.height_index :], state.qvel.clamp(-self.fastest_seen, self.fastest_seen)], 1
        )

    @contextlib.contextmanager
    def environments(self, count: int) -> Iterator[list[Any]]:
        """Gymnasium's own, whose observations have only positions and velocities."""
        try:
            import gymnasium
            import mujoco
        except ImportError as error:
            raise ImportError(f'{error}. Locomotion needs two extras: pip install "difflab[gym,robots]".') from error
        extras = {"Ant-v5": ["cfrc_ext"], "Humanoid-v5": ["cinert", "cvel", "qfrc_actuator", "cfrc_ext"]}
        options: dict[str, Any] = {f"include_{part}_in_observation": False for part in extras.get(self.name, ())}
        before = mujoco.get_mju_user_warning()
        with contextlib.ExitStack() as stack:
            try:
                mujoco.set_mju_user_warning(
                    lambda _: None
                )  # of the cheetah's old syntax, in a file that it would write
                made = [stack.enter_context(gymnasium.make(self.name, **options)) for _ in range(count)]
            finally:
                mujoco.set_mju_user_warning(before)
            yield made

    def returns(self, policy: Policy, episodes: int, first_seed: int = 0) -> list[float]:
        """Of whole episodes, from consecutive seeds."""
        with self.environments(episodes) as envs:
            seen = {number: env.reset(seed=first_seed + number)[0] for number, env in enumerate(envs)}
            totals = [0.0] * episodes
            while seen:
                for number, action in zip(list(seen), _actions(policy, list(seen.values())), strict=True):
                    seen[number], reward, terminated, truncated, _ = envs[number].step(action)
                    totals[number] += float(reward)
                    if terminated or truncated:
                        del seen[number]
        return totals

    def replay(self, policy: Policy, steps: int) -> dict[str, Tensor]:
        """`qpos` and `qvel`, (steps, 1, n), of the first episode of `returns`. It goes on after a fall."""
        with self.environments(1) as (env,):
            seen, data, kept = env.reset(seed=0)[0], env.unwrapped.data, []
            for _ in range(steps):
                kept.append((data.qpos.copy(), data.qvel.copy()))
                seen = env.unwrapped.step(_actions(policy, [seen])[0])[0]
        qpos, qvel = (torch.from_numpy(np.stack(part))[:, None] for part in zip(*kept, strict=True))
        return {"qpos": qpos, "qvel": qvel}


@torch.no_grad()
def _actions(policy: Policy, observations: list[Any]) -> Any:
    return policy(torch.from_numpy(np.stack(observations))).cpu().numpy()


PROBLEMS = {
    problem.name: problem
    for problem in (
        Problem("HalfCheetah-v5", is_planar=True, alive_reward=0),
        Problem("Hopper-v5", is_planar=True, heights=(0.7, math.inf), steepest=0.2, fastest_seen=10),
        Problem("Walker2d-v5", is_planar=True, heights=(0.8, 2), steepest=1, fastest_seen=10),
        Problem("Ant-v5", is_planar=False, heights=(0.2, 1)),
        Problem("Humanoid-v5", is_planar=False, speed_reward=1.25, alive_reward=5, heights=(1, 2)),
    )
}
