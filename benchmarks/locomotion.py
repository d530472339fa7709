"""`python -m benchmarks.locomotion` sets `difflab run locomotion` beside Stable-Baselines3's PPO and SAC."""

import time
from typing import Any, Literal

import gymnasium
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

Point = tuple[int, float, float]  # environment steps, seconds of training, return

# RL Baselines3 Zoo's settings (Raffin 2020), version 2.9.
_NETWORK = {"log_std_init": -2, "ortho_init": False, "activation_fn": torch.nn.ReLU, "net_arch": [256, 256]}
_PPO_NAMES = "batch_size gamma learning_rate ent_coef clip_range n_epochs gae_lambda max_grad_norm vf_coef"
_PPO = {
    "HalfCheetah-v5": (64, 0.98, 2.0633e-05, 0.000401762, 0.1, 20, 0.92, 0.8, 0.58096),
    "Hopper-v5": (32, 0.999, 9.80828e-05, 0.00229519, 0.2, 5, 0.99, 0.7, 0.835671),
}


def score(task, policy, episodes):
    env, total = gymnasium.make(task), 0.0
    for episode in range(episodes):
        seen, done = env.reset(seed=episode)[0], False
        while not done:
            seen, reward, a, b, _ = env.step(policy(torch.from_numpy(seen)[None])[0].numpy())
            total, done = total + reward, a or b
    return total / episodes


def by_peer(name: Literal["PPO", "SAC"], task: str, seed: int, seconds: float) -> list[Point]:
    env: Any = make_vec_env(task, seed=seed)
    if name == "PPO":
        settings = dict(zip(_PPO_NAMES.split(), _PPO[task], strict=True))
        env = VecNormalize(env, gamma=settings["gamma"])
        model = PPO("MlpPolicy", env, n_steps=512, policy_kwargs=_NETWORK, seed=seed, device="cpu", **settings)
    else:
        model = SAC("MlpPolicy", env, learning_starts=10_000, seed=seed, device="cpu")

    def policy(seen: torch.Tensor) -> torch.Tensor:
        given = env.normalize_obs(seen.numpy()) if name == "PPO" else seen.numpy()
        return torch.from_numpy(model.predict(given, deterministic=True)[0])

    curve: list[Point] = [(0, 0.0, score(task, policy, 3))]

    class Scoring(BaseCallback):  # type: ignore[misc]
        started = time.perf_counter()

        def _on_step(self) -> bool:
            spent = curve[-1][1] + time.perf_counter() - self.started
            if spent >= len(curve) * seconds / 10:
                curve.append((model.num_timesteps, spent, score(task, policy, 20 if spent >= seconds else 3)))
                self.started = time.perf_counter()
            return spent < seconds

    model.learn(10**9, Scoring())
    return curve
