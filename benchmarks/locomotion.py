"""`python -m benchmarks.locomotion` sets `difflab run locomotion` beside Stable-Baselines3's PPO and SAC."""

import json
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from PIL import Image
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from difflab import cli
from difflab.drawing import panels, plots
from difflab.examples._gymnasium_robots import PROBLEMS, Name

Point = tuple[int, float, float]  # environment steps, seconds of training, return

# RL Baselines3 Zoo's settings (Raffin 2020), version 2.9.
_NETWORK = {"log_std_init": -2, "ortho_init": False, "activation_fn": torch.nn.ReLU, "net_arch": [256, 256]}
_PPO_NAMES = "batch_size gamma learning_rate ent_coef clip_range n_epochs gae_lambda max_grad_norm vf_coef"
_PPO: dict[Name, tuple[float, ...]] = {
    "HalfCheetah-v5": (64, 0.98, 2.0633e-05, 0.000401762, 0.1, 20, 0.92, 0.8, 0.58096),
    "Hopper-v5": (32, 0.999, 9.80828e-05, 0.00229519, 0.2, 5, 0.99, 0.7, 0.835671),
}


def by_difflab(folder: Path, task: Name, seed: int) -> list[Point]:
    """Its seconds include compiling, and scoring on the way."""
    cli.main(["run", "locomotion", "--task", task, "--seed", str(seed), "--out", str(folder), "--no-video"])
    result = json.loads((folder / "result.json").read_text())
    on_the_way = [(result["metrics"][name], seconds) for name, seconds in result["milestone_seconds"].items()]
    points = [(result["initial_metrics"], 0.0), *on_the_way, (result["metrics"], result["seconds"])]
    return [(metrics["environment_steps"], seconds, metrics["return"]) for metrics, seconds in points]


def by_peer(name: str, task: Name, seed: int, seconds: float) -> list[Point]:
    """Its seconds leave scoring out."""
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

    def score(episodes: int) -> float:
        return statistics.fmean(PROBLEMS[task].returns(policy, episodes))

    curve: list[Point] = [(0, 0.0, score(3))]

    class Scoring(BaseCallback):  # type: ignore[misc]
        started = time.perf_counter()

        def _on_step(self) -> bool:
            spent = curve[-1][1] + time.perf_counter() - self.started
            if spent >= len(curve) * seconds / 10:
                curve.append((model.num_timesteps, spent, score(20 if spent >= seconds else 3)))
                self.started = time.perf_counter()
            return spent < seconds

    model.learn(10**9, Scoring())
    return curve


def main(out: Path = Path("runs/locomotion"), seeds: tuple[int, ...] = (102, 103), seconds: float = 600) -> None:
    """On one thread, with one seed for each peer. A curve that is already in `out` is not made again."""
    torch.set_num_threads(1)
    out.mkdir(parents=True, exist_ok=True)
    rows = []
    for task in _PPO:
        both = [plots.new_axes(task, label, "return") for label in ("environment steps", "seconds")]
        runs = [("PPO", 0, "C1"), ("SAC", 0, "C2"), *(("difflab", seed, "C0") for seed in seeds)]
        for number, (name, seed, colour) in enumerate(runs):
            if not (file := out / f"{name}-{task}-{seed}.json").exists():
                is_ours = name == "difflab"
                found = by_difflab(file.with_suffix(""), task, seed) if is_ours else by_peer(name, task, seed, seconds)
                file.write_text(json.dumps(found))
            *across, returns = zip(*json.loads(file.read_text()), strict=True)
            print(f"{task}, {name}: {returns[-1]:,.0f} after {across[0][-1]:,} steps and {across[1][-1]:.0f} s")
            for axes, along in zip(both, across, strict=True):
                axes.plot(along, returns, colour, marker=".", label=name if number < 3 else None)
        both[0].legend()
        rows.append(np.array(panels.in_a_row(*map(plots.picture_of, both))))
    panels.save(Image.fromarray(np.concatenate(rows)), out / "locomotion.png")


if __name__ == "__main__":
    tyro.cli(main)
