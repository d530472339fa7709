"""Runs a `Legged` robot's policy in MuJoCo, on the contacts of the robot's own file."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from difflab.simulators import Legged


def play(robot: Legged, model: Any, policy: Callable[[Tensor], Tensor], goals: Tensor, seed: int) -> dict[str, Tensor]:
    """With pushes. `model` is from `Legged.mujoco_model`, and `goals` are (steps, batch, k).

    Returns `qpos`, `qvel`, the `trunk`'s velocity and spin, and the feet's `heights` and `forces`, after each step.
    """
    import mujoco

    m, draw, feet = copy.copy(model), np.random.default_rng(seed), range(len(robot.footholds))
    substeps = math.ceil(robot.dt / m.opt.timestep - 1e-6)
    m.opt.timestep = robot.dt / substeps
    runs = [mujoco.MjData(m) for _ in range(goals.shape[1])]
    for d in runs:
        mujoco.mj_resetDataKeyframe(m, d, m.key("stance").id)
        mujoco.mj_forward(m, d)

    def read(sensors: Sequence[str]) -> Tensor:
        places = np.concatenate([m.sensor(name).adr + np.arange(m.sensor(name).dim[0]) for name in sensors])
        return torch.tensor(np.stack([d.sensordata[places] for d in runs]))

    def record() -> dict[str, Tensor]:
        return {
            **{name: torch.tensor(np.stack([getattr(d, name) for d in runs])) for name in ("qpos", "qvel")},
            "trunk": read(["trunk velocity", "trunk spin"]),
            "heights": read([f"foot {k} place" for k in feet])[:, 2::3],
            "forces": read([f"foot {k} force" for k in feet]),
        }

    records = []
    for step, goal in enumerate(goals):
        with torch.no_grad():
            actions = policy(torch.cat([read(robot.observed), goal], 1)).cpu().numpy()
        is_pushed = step % robot.push_steps == robot.push_steps // 2
        for d, action in zip(runs, actions, strict=True):
            d.ctrl = action
            d.qvel[:2] += is_pushed * draw.uniform(-robot.push, robot.push, 2)
            mujoco.mj_step(m, d, substeps)
            mujoco.mj_forward(m, d)
        records.append(record())
    return {name: torch.stack([own[name] for own in records]) for name in records[0]}
