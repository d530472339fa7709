"""`python -m benchmarks.meta_world`: Stable-Baselines3's SAC on the tasks of `difflab run manipulation`."""

import random
import time
from typing import Any

import gymnasium
import torch
import tyro
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import ConvertCallback

from difflab.examples._meta_world import PROBLEMS, Name
from difflab.examples.manipulation import TEST_SEED, TRAINING_SEEDS


class _DrawnGoals(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A new goal for each episode."""

    def __init__(self, env: Any, goals: list[Any]) -> None:
        super().__init__(env)
        self._set_task, self._goals, self._random = env.set_task, goals, random.Random(0)
        self._set_task(goals[0])
        self.observation_space = env.sawyer_observation_space  # which now has room for the goal

    def reset(self, **options: Any) -> Any:
        self._set_task(self._random.choice(self._goals))
        return super().reset(**options)


def by_sac(task: Name, seconds: float) -> tuple[float, int]:
    """Its success rate, and the steps that it took."""
    problem = PROBLEMS[task]
    with problem.environment(TRAINING_SEEDS[0]) as (env, goals):
        model = SAC("MlpPolicy", _DrawnGoals(env, goals), learning_starts=5_000, seed=0, device="cpu")
        deadline = time.process_time() + seconds
        model.learn(10**9, ConvertCallback(lambda *_: time.process_time() < deadline))

    def policy(seen: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(model.predict(seen.numpy(), deterministic=True)[0])

    return problem.success_rate(policy, TEST_SEED), model.num_timesteps


def main(tasks: tuple[Name, ...] = ("reach-v3", "door-open-v3", "pick-place-v3"), seconds: float = 600) -> None:
    """On one thread, for so many seconds of its time."""
    torch.set_num_threads(1)
    for task in tasks:
        rate, steps = by_sac(task, seconds)
        print(f"{task}: {rate:.0%} after {steps:,} steps", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
